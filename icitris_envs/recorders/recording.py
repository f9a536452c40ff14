"""Shared by the single and the vector recorder: the destination and the validation of values."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from icitris_envs.causal import CausalSystem, FactorColumns, TruthSchema
from icitris_envs.errors import InputError
from icitris_envs.recorders.autoreset import PartialInfo
from icitris_envs.recorders.factors import FactorFunction, compute_factors
from icitris_envs.recorders.monitor import StateMonitor, observe_current_state
from icitris_envs.recorders.source import build_layout, get_env_attribute
from icitris_envs.recorders.spaces import ConversionError, convert_value, widen_floats
from icitris_envs.store.files import PathLike
from icitris_envs.store.layout import Layout, get_default_names
from icitris_envs.store.sink import Sink
from icitris_envs.store.writer import BufferWriter

TargetFunction = Callable[[Any, dict[str, Any]], Any]
"""From a step's action and `info` to its 0/1 targets; for a vector environment, all batched."""

_BINARY = frozenset((0, 1))


class UnknownObservationError(InputError, gymnasium.error.ResetNeeded):
    """A step cannot be stored, because the observation before it is unknown."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "the recorder lacks the observation before this step: it has not been reset, the last "
            "step raised, or reset or set_state was called below it. Call reset on the recorder; "
            "to start from a chosen state, set it in the reset of a wrapper below the recorder"
        )


class Recording:
    """Connects an environment to a sink.

    Attributes:
        layout: None until the variables and factors are known, which may take the first step.
        observation_type: The stored type. Until a frame is stored, a float type widens to that of
            the observations, since many environments declare float32 and return float64.
        system: What the ground truth holds, if it is recorded.
    """

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        destination: PathLike | Sink,
        targets: TargetFunction | Literal[False] | None,
        variable_names: Sequence[str] | None,
        append: bool,
        truth: bool,
        factors: FactorFunction | None,
    ) -> None:
        if not (targets is None or targets is False or callable(targets)):
            raise InputError(f"`targets` must be a function, False or None, not {targets!r}")
        if targets is False and variable_names is not None:
            raise InputError("targets=False stores no variables; leave out `variable_names`")
        if factors is not None and not (callable(factors) and truth):
            raise InputError("`factors` must be a function of `info`, and needs truth=True")
        self._env = env
        self._batch = (env.num_envs,) if isinstance(env, VectorEnv) else ()
        self._declared_layout = build_layout(env, get_default_names(1))
        self.observation_type = self._declared_layout.observation
        self._action_type = self._declared_layout.action
        self._exact_integers = range(0)  # the Python integers that need no conversion
        if self._action_type.kind in "iu" and not self._batch:
            limits = np.iinfo(self._action_type)
            self._exact_integers = range(limits.min, limits.max + 1)
        self._has_targets = targets is not False
        self._target_function, self._factor_function = targets or None, factors
        # Other targets or names describe other variables than those of the environment's truth.
        uses_env_variables = not targets and variable_names is None
        uses_env_truth = truth and uses_env_variables and factors is None
        system = get_env_attribute(env, "system") if uses_env_truth else None
        self.system: TruthSchema | None = system if isinstance(system, CausalSystem) else None
        names = get_env_attribute(env, "variable_names") if uses_env_variables else variable_names
        names = names if self._has_targets else ()
        self._names = None if names is None else tuple(map(str, names))
        self.layout: Layout | None = None
        self._writer = None
        if not isinstance(destination, Sink):
            destination = self._writer = BufferWriter(destination, append)
        self.sink = destination
        try:
            self._adopt_stored_precision()
            if self._names is not None and factors is None:
                self._begin_sink(self._names)
            self.monitor = StateMonitor(env)
        except BaseException:
            if self._writer:
                self._writer.close()
            raise

    def close(self) -> None:
        """Stop monitoring, and close the writer unless the caller supplied it."""
        self.monitor.close()
        if self._writer:
            self._writer.close()

    def copy_action(self, action: Any) -> tuple[Any, Any]:
        """Return `action` in the stored type, and in its own type for the targets function.

        Both are copies, because the environment may modify `action` in place.
        """
        if type(action) is int and action in self._exact_integers:
            return action, action
        try:
            stored = convert_value(action, self._action_type, self._batch, round_floats=True).copy()
        except ConversionError as error:
            raise InputError(f"the action does not fit action_space: {error}") from None
        if self._target_function is None or isinstance(action, np.generic):
            return stored, action
        return stored, action.copy() if type(action) is np.ndarray else copy.deepcopy(action)

    def convert_observation(self, observation: Any) -> np.ndarray:
        """Return `observation` in the stored type, without loss. It may share its memory."""
        dtype = self.observation_type
        if (
            type(observation) is np.ndarray
            and observation.dtype == dtype.base
            and observation.shape == self._batch + dtype.shape
        ):
            return observation
        try:
            if not self.sink.frames_added:
                self._set_observation_type(widen_floats(dtype, observation))
            return convert_value(observation, self.observation_type, self._batch)
        except ConversionError as error:
            raise InputError(
                f"the observation does not fit observation_space: {error}; correct the space"
            ) from None

    def get_targets(self, action: Any, info: dict[str, Any]) -> np.ndarray:
        """Return the validated targets of a step: (K,), or (N, K) for a vector environment."""
        if not self._has_targets:
            targets = np.zeros((*self._batch, 0), bool)
        elif self._target_function:
            targets = np.asarray(self._target_function(action, info))
        elif "targets" in info or isinstance(info, PartialInfo):
            targets = np.asarray(info["targets"])
        else:
            raise create_missing_targets_error()
        if self._batch and targets.dtype == object:
            targets = _stack_rows(targets)
        if self.layout is None and self._names is not None:
            self._begin_sink(self._names)
        elif self.layout is None and targets.ndim == len(self._batch) + 1:
            self._begin_sink(get_default_names(targets.shape[-1]))
        if self.layout is None or targets.shape != self._targets_shape:
            count = len(self.layout.variable_names) if self.layout else "K"
            suffix = " in each environment" if self._batch else ""
            raise InputError(
                f"targets need one entry for each of {count} variables{suffix}, "
                f"but their shape is {targets.shape}"
            )
        if targets.dtype.kind != "b" and not _BINARY.issuperset(targets.ravel().tolist()):
            raise InputError(f"targets must be 0 or 1, but they are {targets}")
        return targets

    def get_truth(self, info: dict[str, Any], is_start: bool = False) -> tuple[Any, Any] | None:
        """Return the factors and the applied targets, if ground truth is recorded.

        Call it before `get_targets`. If `is_start`, `info` is that of an episode's first frame.
        """
        if self._factor_function:
            return self._compute_user_factors(self._factor_function, info, is_start), ()
        if self.system is None:
            return None
        try:
            return info["factors"], info["applied_targets"]
        except KeyError as key:
            raise InputError(
                f"info lacks the ground truth {key}; let wrappers pass it on, or set truth=False"
            ) from None

    def recover_observation(self) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the observation and `info` of a state that no `reset` or `step` has shown.

        Raises:
            UnknownObservationError: The environment cannot observe its state without stepping.
        """
        if (result := observe_current_state(self._env)) is None:
            raise UnknownObservationError
        try:
            frame = self.convert_observation(result[0])
        except InputError:
            raise UnknownObservationError from None
        names = self.system.variable_names if isinstance(self.system, CausalSystem) else ()
        applied = np.zeros(len(names), bool)
        return frame, {"factors": result[1], "applied_targets": applied}

    def verify_recovery(self, frame: np.ndarray) -> None:
        """Raise unless `recover_observation` reproduces `frame`, which `step` just returned."""
        if not np.array_equal(self.recover_observation()[0], frame):
            raise UnknownObservationError

    def _compute_user_factors(
        self, function: FactorFunction, info: dict[str, Any], is_start: bool
    ) -> np.ndarray | float:
        try:
            columns = compute_factors(function, info, self._batch)
        except KeyError as key:
            if is_start:  # many environments report their state in `step` alone
                return np.nan
            raise InputError(f"`factors` reads {key}, which the info of a step lacks") from key
        self.system = self.system or FactorColumns(tuple(columns))
        if columns.keys() != set(names := self.system.factor_names):
            raise InputError(
                f"`factors` returned the columns {list(columns)} after {list(names)}; return the "
                "same names and shapes in every step"
            )
        return np.stack([columns[name] for name in names], -1)

    def _adopt_stored_precision(self) -> None:
        stored, key = self.sink.get_stored_layout(), "observation_space"
        if stored and stored.source.get(key) == self._declared_layout.source[key]:
            self.observation_type = widen_floats(
                self.observation_type, np.zeros((), stored.observation)
            )

    def _set_observation_type(self, dtype: np.dtype) -> None:
        if dtype != self.observation_type:
            self.observation_type = dtype
            if self.layout:
                self._begin_sink(self.layout.variable_names)

    def _begin_sink(self, names: tuple[str, ...]) -> None:
        layout = replace(
            self._declared_layout, observation=self.observation_type, variable_names=names
        )
        self.sink.begin(layout, self.system)
        self.layout = layout
        self._targets_shape = (*self._batch, len(names))


def create_missing_targets_error() -> InputError:
    return InputError(
        'a step has no info["targets"]; give the recorder targets=lambda action, info: ..., '
        "which returns a 0 or 1 for each variable, or targets=False to store the actions alone"
    )


def create_unreported_reset_error() -> InputError:
    return InputError(
        "the environment was reset during step and the last observation of its episode was not "
        "returned, so that step cannot be stored; put the recorder below the wrapper that resets"
    )


def _stack_rows(targets: np.ndarray) -> np.ndarray:
    """Gymnasium batches lists as an (N,) object array, with None or 0 for an absent entry."""
    rows = targets.tolist() if targets.ndim == 1 else []
    shapes = {np.shape(row) for row in rows} - {()}
    if len(shapes) != 1:
        return targets
    zeros = np.zeros(shapes.pop(), bool)
    return np.array([row if np.ndim(row) else zeros for row in rows])
