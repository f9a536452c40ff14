"""Gymnasium vector environments behind Stable-Baselines3's own interface."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from icitris_envs import InputError, VectorExploreTargets
from icitris_envs.recorders.autoreset import (
    MASKED_RESET_CLASSES,
    Autoreset,
    find_wrapped_workers,
    get_final_observation,
    get_step_info,
    is_final_key,
)
from icitris_envs.recorders.monitor import Mask, StateMonitor, intercept_method
from icitris_envs.recorders.source import iterate_layers

_USE_SYNC = 'create it with gymnasium.make_vec(..., vectorization_mode="sync")'


class MaskedResetError(InputError):
    """The vector environment cannot reset some of its sub-environments alone."""


class VecEnvAdapter(VecEnv):
    """Lets SB3 train on a Gymnasium vector environment with array or `Dict` observations.

    SB3 resets an episode in the step that ends it. Unless `envs` does the same, the adapter
    calls `reset` with `options["reset_mask"]`.

    `get_attr`, `set_attr` and `env_method` reach the sub-environments of a `SyncVectorEnv` or an
    `AsyncVectorEnv`; the last two take a subset of `indices` only for a `SyncVectorEnv`. In a
    native vector environment they act on the one shared object.

    Raises:
        InputError: `envs` or one of its wrappers cannot reset single sub-environments. An unknown
            class is tested with one step and two resets.
    """

    def __init__(self, envs: VectorEnv) -> None:
        if not isinstance(envs, VectorEnv):
            raise InputError(f"`envs` must be a Gymnasium VectorEnv, not {type(envs).__name__}")
        space = envs.single_observation_space
        entries = space.values() if isinstance(space, gymnasium.spaces.Dict) else [space]
        if any(entry.shape is None for entry in entries):
            raise InputError("VecEnvAdapter needs arrays or a Dict of arrays; flatten them first")
        self.envs, self._unwrapped = envs, envs.unwrapped
        self._autoreset = Autoreset(envs)
        if self._autoreset.mode != AutoresetMode.SAME_STEP:
            _require_masked_reset(envs, self._autoreset)
            for layer in list(iterate_layers(envs))[1:]:
                intercept_method(layer, "reset", _reset_with_copied_options)
        self._monitor = StateMonitor(envs)
        self._reset_keys: set[str] = set()
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata["render_fps"] = envs.metadata.get("render_fps", 30)

    def reset(self) -> VecEnvObs:
        if any(options != self._options[0] for options in self._options):
            raise InputError("the sub-environments reset together; give set_options one dictionary")
        seed: Any = None
        if self._seeds[0] is not None:
            # `VecEnv.seed` gives consecutive seeds, which is also the meaning of one integer.
            seeds = np.array(self._seeds).tolist()
            seed = seeds if isinstance(self._unwrapped, MASKED_RESET_CLASSES) else seeds[0]
        observations, info = self.envs.reset(seed=seed, options=dict(self._options[0]) or None)
        self.reset_infos = _split_info(info, self.num_envs)
        self._reset_keys = set(info)
        self._reset_seeds()
        self._reset_options()
        return _map_arrays(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)  # SB3 stores its own array after the step

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        # Copies, because the environment may reuse each of its arrays.
        observations, rewards = _map_arrays(np.array, observations), np.array(rewards, np.float32)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        dones, infos = terminated | truncated, _split_info(info, self.num_envs)
        if indices := np.flatnonzero(dones).tolist():
            if self._autoreset.is_same_step(info):
                step_info = dict(get_step_info(info, dones, self._reset_keys))
                step_infos = _split_info(step_info, self.num_envs)
                for index in indices:
                    self.reset_infos[index], infos[index] = infos[index], step_infos[index]
                    final = get_final_observation(info, index)
                    final = _map_arrays(
                        lambda batch, x: np.array(x, batch.dtype), observations, final
                    )
                    infos[index]["terminal_observation"] = final
            else:
                for index in indices:
                    infos[index]["terminal_observation"] = _map_arrays(
                        partial(np.take, indices=index, axis=0), observations
                    )
                self._reset_masked(dones, observations)
        for entry, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            entry["TimeLimit.truncated"] = timed_out
        return observations, rewards, dones, infos

    def close(self) -> None:
        self._monitor.close()
        self.envs.close()

    def get_images(self) -> list[np.ndarray | None]:
        images: Any = self.envs.render()
        return list(images or [None] * self.num_envs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        owner = self._get_owner(attr_name)
        if self._has_sub_env_attribute(attr_name):
            # Gymnasium's `get_attr` would call a callable attribute.
            values = owner.call("get_wrapper_attr", attr_name)
        else:
            values = [getattr(owner, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        owner = self._get_owner(attr_name)
        is_vector_attribute = hasattr(owner, attr_name) and not self._has_sub_env_attribute(
            attr_name
        )
        if isinstance(owner, SyncVectorEnv) and not is_vector_attribute:
            for index in self._get_indices(indices):
                owner.envs[index].set_wrapper_attr(attr_name, value)
            return
        self._require_all_indices(indices)
        if isinstance(owner, AsyncVectorEnv) and not is_vector_attribute:
            owner.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(owner, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        owner = self._get_owner(method_name)
        is_sub_env_method = self._has_sub_env_attribute(method_name)
        if is_sub_env_method and isinstance(owner, SyncVectorEnv):
            return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]
        self._require_all_indices(indices)
        if is_sub_env_method:
            results = owner.call(method_name, *args, **kwargs)
            return [results[index] for index in self._get_indices(indices)]
        return [getattr(owner, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        results = [False] * self.num_envs
        if isinstance(self._unwrapped, SyncVectorEnv):
            results = [is_wrapped(sub_env, wrapper_class) for sub_env in self._unwrapped.envs]
        elif isinstance(self._unwrapped, AsyncVectorEnv):
            results = find_wrapped_workers(self._unwrapped, wrapper_class)
        return [results[index] for index in self._get_indices(indices)]

    def _reset_masked(self, mask: Mask, observations: Any) -> None:
        """Reset the sub-environments in `mask`, and replace their rows of `observations`."""
        self._monitor.events.clear()
        reset_observations, info = self.envs.reset(options={"reset_mask": mask.copy()})
        if (self._monitor.pop_calls()[0] & ~mask).any():
            raise MaskedResetError(
                'a wrapper did not pass on options["reset_mask"], so running episodes were reset; '
                "pass `options` to the inner reset, or use same-step autoreset"
            )

        def replace_rows(batch: np.ndarray, reset_batch: Any) -> None:
            batch[mask] = np.asarray(reset_batch)[mask]

        _map_arrays(replace_rows, observations, reset_observations)
        reset_infos = _split_info(info, self.num_envs)
        for index in np.flatnonzero(mask):
            self.reset_infos[index] = reset_infos[index]

    def _has_sub_env_attribute(self, name: str) -> bool:
        unwrapped = self._unwrapped
        return isinstance(unwrapped, SyncVectorEnv | AsyncVectorEnv) and all(
            unwrapped.call("has_wrapper_attr", name)
        )

    def _get_owner(self, name: str) -> Any:
        """Return the outermost layer with the attribute `name`, unless sub-environments have it."""
        if self._has_sub_env_attribute(name):
            return self._unwrapped
        layers = iterate_layers(self.envs)
        return next((layer for layer in layers if hasattr(layer, name)), self._unwrapped)

    def _require_all_indices(self, indices: VecEnvIndices) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise InputError(
                f"{type(self._unwrapped).__name__} cannot apply this to some sub-environments "
                f"alone; leave out indices, or {_USE_SYNC}"
            )


def make_vec_env(
    env_id: str, n_envs: int = 1, seed: int | None = None, explore: float = 0.0, **options: Any
) -> VecEnv:
    """Create a vector environment that SB3 can train on, with episode returns logged.

    It is the native one, if `env_id` has one that the adapter supports, and else a `SyncVectorEnv`.

    Args:
        env_id: Such as `icitris_envs:Voronoi-v0`.
        n_envs: The number of sub-environments.
        seed: Takes effect at the first reset.
        explore: The fraction of the steps that `VectorExploreTargets` replaces.
        **options: The environment's options.
    """
    envs = gymnasium.make_vec(env_id, n_envs, **options)
    if "vectorization_mode" not in options and not _supports_adapter(envs.unwrapped):
        envs.close()
        envs = gymnasium.make_vec(env_id, n_envs, "sync", **options)
    adapter = VecEnvAdapter(VectorExploreTargets(envs, explore) if explore else envs)
    if seed is not None:
        adapter.seed(seed)
    return VecMonitor(adapter)


def _map_arrays(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply `function` to array observations, or to each entry of `Dict` observations."""
    if isinstance(observations[0], dict):
        return {key: function(*(x[key] for x in observations)) for key in observations[0]}
    return function(*observations)


def _require_masked_reset(envs: VectorEnv, autoreset: Autoreset) -> None:
    if autoreset.persists_after_reset:
        raise MaskedResetError(
            "AsyncVectorEnv(shared_memory=False) resets twice under next-step autoreset; use "
            'shared_memory=True, or autoreset_mode="SameStep"'
        )
    for layer in iterate_layers(envs):
        if envs.num_envs > 1 and isinstance(layer, NormalizeObservation | NormalizeReward):
            raise MaskedResetError(
                f"Gymnasium's vector {type(layer).__name__} does not support partial resets; "
                "remove it, and wrap the adapter in SB3's VecNormalize"
            )
    if not _supports_adapter(envs.unwrapped):
        raise MaskedResetError(
            f'{type(envs.unwrapped).__name__} ignores options["reset_mask"], so the end of one '
            f"episode would reset all of them; {_USE_SYNC}"
        )


def _supports_adapter(unwrapped: VectorEnv) -> bool:
    """Return whether `unwrapped` can reset one sub-environment alone.

    Gymnasium has no metadata for this, so an unknown class takes one step and one masked reset.
    """
    if isinstance(unwrapped, MASKED_RESET_CLASSES) or unwrapped.num_envs == 1:
        return True
    autoreset = Autoreset(unwrapped)
    if autoreset.mode == AutoresetMode.SAME_STEP:
        return True
    action_space = copy.deepcopy(unwrapped.action_space)
    action_space.seed(0)
    unwrapped.reset()
    observations, *_, info = unwrapped.step(action_space.sample())
    expected = list(iterate(unwrapped.observation_space, copy.deepcopy(observations)))
    observations, _ = unwrapped.reset(options={"reset_mask": np.arange(unwrapped.num_envs) == 0})
    actual = list(iterate(unwrapped.observation_space, observations))
    return autoreset.is_same_step(info) or data_equivalence(actual[1:], expected[1:], exact=True)


def _reset_with_copied_options(reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gymnasium pops `reset_mask` from `options`, which hides it from the outer wrappers."""
    if kwargs.get("options"):
        kwargs["options"] = dict(kwargs["options"])
    return reset(*args, **kwargs)


def _split_info(info: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """Return one dictionary for each sub-environment, with copies of its rows of `info`."""
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in info.items():
        if is_final_key(key) or (key.startswith("_") and key[1:] in info):
            continue
        rows: Any
        if isinstance(values, dict):
            rows = _split_info(values, count)
        else:
            is_batched = isinstance(values, list | tuple) or np.shape(values)[:1] == (count,)
            rows = copy.deepcopy(values if is_batched else [values] * count)
        for index in np.flatnonzero(info.get(f"_{key}", np.ones(count))).tolist():
            infos[index][key] = rows[index]
    return infos
