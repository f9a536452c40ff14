"""Action wrappers that give Stable-Baselines3 discrete or continuous action spaces."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorActionWrapper, VectorEnv
from gymnasium.vector.utils import batch_space

from icitris_envs.actions import validate_array
from icitris_envs.errors import InputError

_MAX_SUBSET_VARIABLES = 16


class DiscreteTargets(gymnasium.ActionWrapper, RecordConstructorArgs):
    """Action 0 targets no variable, and action i + 1 targets variable i.

    Args:
        env: An environment whose actions are `MultiBinary(K)`.
        subsets: Use all 2^K sets of targets instead: bit i of the action targets variable i.
    """

    def __init__(self, env: gymnasium.Env, subsets: bool = False) -> None:
        RecordConstructorArgs.__init__(self, subsets=subsets)
        gymnasium.ActionWrapper.__init__(self, _check_single_env(env))
        self._target_table = _build_target_table(env.action_space, subsets)
        self.action_space = spaces.Discrete(len(self._target_table))

    def action(self, action: Any) -> np.ndarray:
        return _look_up_targets(self._target_table, action, ())


class BoxTargets(gymnasium.ActionWrapper, RecordConstructorArgs):
    """Actions are K numbers from -1 to 1, and each positive one targets its variable."""

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gymnasium.ActionWrapper.__init__(self, _check_single_env(env))
        self.action_space = _build_targets_box(env.action_space)

    def action(self, action: Any) -> np.ndarray:
        return _threshold_action(action, self.action_space)


class BoxValues(gymnasium.ActionWrapper, RecordConstructorArgs):
    """The flat form of `actions="values"`: K + F numbers from -1 to 1.

    Each positive one of the first K targets its variable. The other F map linearly onto the
    ranges of the factor values.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gymnasium.ActionWrapper.__init__(self, _check_single_env(env))
        self.action_space = _build_values_box(env.action_space)

    def action(self, action: Any) -> dict[str, np.ndarray]:
        return _unflatten_action(action, self.action_space, self.env.action_space)


class VectorDiscreteTargets(VectorActionWrapper):
    """`DiscreteTargets` for a vector environment."""

    def __init__(self, env: VectorEnv, subsets: bool = False) -> None:
        super().__init__(env)
        self._target_table = _build_target_table(env.single_action_space, subsets)
        self.single_action_space = spaces.Discrete(len(self._target_table))
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def actions(self, actions: Any) -> np.ndarray:
        return _look_up_targets(self._target_table, actions, (self.num_envs,))


class VectorBoxTargets(VectorActionWrapper):
    """`BoxTargets` for a vector environment."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.single_action_space = _build_targets_box(env.single_action_space)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def actions(self, actions: Any) -> np.ndarray:
        return _threshold_action(actions, self.action_space)


class VectorBoxValues(VectorActionWrapper):
    """`BoxValues` for a vector environment."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.single_action_space = _build_values_box(env.single_action_space)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def actions(self, actions: Any) -> dict[str, np.ndarray]:
        return _unflatten_action(actions, self.action_space, self.env.single_action_space)


def _check_single_env(env: gymnasium.Env) -> gymnasium.Env:
    if isinstance(env, VectorEnv):
        raise InputError(
            "for a vector environment, use VectorDiscreteTargets, VectorBoxTargets or "
            "VectorBoxValues"
        )
    return env


def get_variable_count(space: spaces.Space) -> int:
    if not isinstance(space, spaces.MultiBinary) or len(space.shape) != 1:
        raise InputError(
            f"this wrapper needs MultiBinary targets, not {space}; "
            'make the environment with actions="targets" and wrap it once, or use BoxValues'
        )
    return space.shape[0]


def _build_target_table(space: spaces.Space, subsets: bool) -> np.ndarray:
    target_count = get_variable_count(space)
    if not subsets:
        return np.eye(target_count + 1, target_count, k=-1, dtype=np.int8)
    if target_count > _MAX_SUBSET_VARIABLES:
        raise InputError(
            f"subsets=True supports at most {_MAX_SUBSET_VARIABLES} variables, not {target_count}; "
            "use subsets=False"
        )
    return (np.arange(2**target_count)[:, None] >> np.arange(target_count) & 1).astype(np.int8)


def _look_up_targets(target_table: np.ndarray, action: Any, batch: tuple[int, ...]) -> np.ndarray:
    index = validate_array("the action", action, batch)
    if index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= len(target_table):
        raise InputError(
            f"the action must be an integer from 0 to {len(target_table) - 1}, not {action}"
        )
    return target_table.take(index, axis=0)


def _build_targets_box(space: spaces.Space) -> spaces.Box:
    return spaces.Box(-1, 1, (get_variable_count(space),), np.float32)


def _build_values_box(space: spaces.Space) -> spaces.Box:
    if not isinstance(space, spaces.Dict) or space.keys() != {"targets", "values"}:
        raise InputError(
            f"this wrapper needs a Dict of targets and values, not {space}; "
            'make the environment with actions="values" and wrap it once'
        )
    return spaces.Box(-1, 1, (spaces.flatdim(space),), np.float32)


def _unflatten_action(action: Any, box: spaces.Space, dict_space: Any) -> dict[str, np.ndarray]:
    target_part, value_part = np.split(_validate_box(action, box), dict_space["targets"].shape, -1)
    low, high = dict_space["values"].low, dict_space["values"].high
    fraction = (value_part.astype(np.float64) + 1) / 2
    values = (1 - fraction) * low + fraction * high
    return {"targets": (target_part > 0).astype(np.int8), "values": values.astype(np.float32)}


def _threshold_action(action: Any, space: spaces.Space) -> np.ndarray:
    return (_validate_box(action, space) > 0).astype(np.int8)


def _validate_box(action: Any, space: spaces.Space) -> np.ndarray:
    array = validate_array("the action", action, space.shape or ())
    if not (np.abs(array) <= 1).all():
        raise InputError(f"the action must have values from -1 to 1, not {array}; clip it")
    return array
