"""Detecting `reset` and `set_state` calls below a wrapper.

Gymnasium reports neither to the outer wrappers, and a step after an episode end may be a reset or
a real step. So the monitor intercepts both methods on the environment instance.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import NormalizeObservation
from gymnasium.wrappers.vector import NormalizeObservation as VectorNormalizeObservation
from numpy.typing import NDArray

from icitris_envs.base_env import BaseCausalEnv
from icitris_envs.recorders.source import iterate_layers

Mask = NDArray[np.bool_]
Events = set[tuple[str, int]]
"""Pairs of a method name and the index of the sub-environment on which it was called."""

_REMOTE_CALL = "call"


class StateMonitor:
    """Logs the calls that replace the state of `env` or of its sub-environments.

    Attributes:
        events: The calls since the last `pop_calls`. It is empty after most steps.
    """

    def __init__(self, env: gymnasium.Env | VectorEnv) -> None:
        self.events: Events = set()
        self._core = core = env.unwrapped
        self._env_count = core.num_envs if isinstance(core, VectorEnv) else 1
        self._hooks: list[tuple[Any, str, Any]] = []
        self._restore_counts = None
        indices = range(self._env_count)
        if isinstance(core, AsyncVectorEnv):
            if _has_causal_workers(core):
                self._restore_counts = np.array(core.get_attr("restore_count"))
            self._install_hook(core, "reset_async", _log_call, "reset", indices)
            self._install_hook(core, "call_async", _log_remote_call, indices)
        elif isinstance(core, SyncVectorEnv):
            for index, sub_env in enumerate(core.envs):
                self._monitor_layers(sub_env, range(index, index + 1))
        self._monitor_layers(env, indices)

    def pop_calls(self) -> tuple[Mask, Mask]:
        """Return the (N,) masks of the logged resets and `set_state` calls, and clear the log."""
        masks = {
            name: np.zeros(self._env_count, bool) for name in ("reset", "set_state", _REMOTE_CALL)
        }
        for name, index in self.events:
            masks[name][index] = True
        if self._restore_counts is not None and masks[_REMOTE_CALL].any():
            # A wrapper method of any name may have called `set_state` in the worker process.
            assert isinstance(self._core, AsyncVectorEnv)
            counts = np.array(self._core.get_attr("restore_count"))
            masks["set_state"], self._restore_counts = counts != self._restore_counts, counts
        self.events.clear()
        return masks["reset"], masks["set_state"]

    def close(self) -> None:
        """Remove each hook that no later hook wraps."""
        while self._hooks:
            target, name, hook = self._hooks.pop()
            if vars(target).get(name) is hook:
                delattr(target, name)
                if getattr(target, name, None) != (method := hook.args[-1]):
                    setattr(target, name, method)

    def _monitor_layers(self, env: gymnasium.Env | VectorEnv, indices: range) -> None:
        if not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            self._install_hook(env.unwrapped, "reset", _log_call, "reset", indices)
        for layer in iterate_layers(env):
            if callable(getattr(layer, "set_state", None)):
                self._install_hook(layer, "set_state", _log_call, "set_state", indices)

    def _install_hook(
        self, target: Any, name: str, handler: Callable[..., Any], *args: Any
    ) -> None:
        hook = intercept_method(target, name, handler, self.events, *args)
        self._hooks.append((target, name, hook))


def intercept_method(target: Any, name: str, handler: Callable[..., Any], *args: Any) -> Any:
    """Route `target.name(...)` to `handler(*args, original_method, ...)`, and return the hook.

    The hook is a `partial`, not a closure, so that `target` can still be copied and pickled.
    """
    hook = partial(handler, *args, getattr(target, name))
    setattr(target, name, hook)
    return hook


def observe_current_state(env: gymnasium.Env | VectorEnv) -> tuple[Any, np.ndarray] | None:
    """Return the observation and factors of an icitris environment's state; None for any other.

    Only stateless observation wrappers are applied, so the caller must verify the result against
    an observation that `env` itself returns.
    """
    core, sub_results = env.unwrapped, None
    if isinstance(core, SyncVectorEnv):
        sub_results = [observe_current_state(sub_env) for sub_env in core.envs]
    elif isinstance(core, AsyncVectorEnv) and _has_causal_workers(core):
        sub_results = list(core.call("observe_state"))
    observation: Any
    if isinstance(core, BaseCausalEnv):
        observation, factors = core.observe_state()
    elif sub_results and all(sub_results):
        observation, factors = map(np.stack, zip(*sub_results, strict=True))
    else:
        return None
    for layer in reversed(list(iterate_layers(env))):
        if isinstance(layer, NormalizeObservation | VectorNormalizeObservation):
            return None
        if isinstance(layer, gymnasium.ObservationWrapper):
            observation = layer.observation(observation)
        elif isinstance(layer, gymnasium.vector.VectorObservationWrapper):
            observation = layer.observations(observation)
    return observation, factors


def _has_causal_workers(envs: AsyncVectorEnv) -> bool:
    names = "observe_state", "restore_count"
    return all(all(envs.call("has_wrapper_attr", name)) for name in names)


def _log_call(
    events: Events,
    name: str,
    indices: range,
    method: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    options = kwargs.get("options")
    is_masked = len(indices) > 1 and isinstance(options, dict) and "reset_mask" in options
    selected = np.flatnonzero(kwargs["options"]["reset_mask"]).tolist() if is_masked else indices
    events.update((name, index) for index in selected if index in indices)
    return method(*args, **kwargs)


def _log_remote_call(
    events: Events,
    indices: range,
    method: Callable[..., Any],
    name: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    events.update((name if name == "set_state" else _REMOTE_CALL, index) for index in indices)
    return method(name, *args, **kwargs)
