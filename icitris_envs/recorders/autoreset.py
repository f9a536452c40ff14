"""How vector environments end episodes, for the vector recorder and the SB3 adapter."""

import copy
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from icitris_envs.errors import InputError
from icitris_envs.recorders.monitor import Mask, intercept_method
from icitris_envs.recorders.source import iterate_layers
from icitris_envs.vector import CausalVectorEnv

MASKED_RESET_CLASSES = SyncVectorEnv, AsyncVectorEnv, CausalVectorEnv
"""These honor `options["reset_mask"]` and take a list of seeds. `VectorEnv` requires neither."""


class Autoreset:
    """The autoreset behavior of the vector environment `envs`.

    Attributes:
        mode: The declared mode. An environment that declares none has Gymnasium's default,
            `NEXT_STEP`, until `is_same_step` sees a final observation.
        persists_after_reset: Whether a pending autoreset still happens after an explicit reset.
    """

    def __init__(self, envs: VectorEnv) -> None:
        if any(isinstance(layer, DictInfoToList) for layer in iterate_layers(envs)):
            raise InputError("info must be a dictionary; apply DictInfoToList as the last wrapper")
        core = envs.unwrapped
        self._is_declared = "autoreset_mode" in envs.metadata
        self.mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        # Gymnasium's worker clears its autoreset flag only in the shared-memory branch of reset.
        self.persists_after_reset = (
            self.mode == AutoresetMode.NEXT_STEP
            and isinstance(core, AsyncVectorEnv)
            and not core.shared_memory
        )
        if (
            self.mode == AutoresetMode.DISABLED
            and isinstance(core, AsyncVectorEnv)
            and all(find_wrapped_workers(core, gymnasium.wrappers.Autoreset))
        ):
            self.mode = AutoresetMode.NEXT_STEP
        if self.mode == AutoresetMode.SAME_STEP and isinstance(core, SyncVectorEnv):
            for sub_env in core.envs:
                intercept_method(sub_env, "step", _copy_final_observation)

    def is_same_step(self, info: dict[str, Any]) -> bool:
        """Return whether the step that gave `info` also reset the episodes that it ended."""
        if not self._is_declared and "final_obs" in info:
            self.mode = AutoresetMode.SAME_STEP
        return self.mode == AutoresetMode.SAME_STEP


class PartialInfo(dict[str, Any]):
    """The entries of an episode's last `info` that remain when `final_info` is absent."""

    def __missing__(self, key: str) -> NoReturn:
        raise InputError(
            f'info["{key}"] of the last step of an episode is unavailable: the environment reset '
            'in that step and gave no info["final_info"]. Use another autoreset mode, or give the '
            "recorder a targets function that reads only the action"
        )

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


def find_wrapped_workers(envs: AsyncVectorEnv, wrapper_class: type) -> list[bool]:
    """Return for each sub-environment whether it has a wrapper of `wrapper_class`."""
    # A worker reports its wrappers only as text: "<Outer<Inner<Name instance>>>".
    return [f"<{wrapper_class.__name__}<" in text for text in envs.call("__str__")]


def get_final_observation(info: dict[str, Any], index: int) -> Any:
    """Return the last observation of sub-environment `index` under same-step autoreset."""
    if "final_obs" not in info or (observation := info["final_obs"][index]) is None:
        raise InputError(
            f"sub-environment {index} ended an episode under same-step autoreset, but "
            'info["final_obs"] lacks its last observation; use another autoreset mode'
        )
    return observation


def get_step_info(info: dict[str, Any], ended: Mask, reset_keys: Collection[str]) -> dict[str, Any]:
    """Return the batched `info` of a same-step autoreset step, without the reset's entries.

    Args:
        info: The `info` that `step` returned.
        ended: The (N,) mask of the episodes that ended.
        reset_keys: The keys of the `info` of `reset`. Any other key that `final_info` lacks
            describes the step, as when a vector wrapper adds it.
    """
    current = {key: value for key, value in info.items() if not is_final_key(key)}
    final = info.get("final_info", {})
    final = final | {
        key: value
        for key, value in current.items()
        if key not in final
        and key not in reset_keys
        and np.asarray(info.get(f"_{key}", ended))[ended].all()
    }
    if "final_info" not in info:
        return PartialInfo(final)
    return _select_entries(ended, final, current)


def is_final_key(key: str) -> bool:
    return key in {"final_obs", "_final_obs", "final_info", "_final_info"}


def _select_entries(ended: Mask, final: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return `final` for the sub-environments in `ended` and `current` for the others."""
    selected: dict[str, Any] = {}
    for key in current.keys() | final.keys():
        value: Any = final.get(key, current.get(key))
        if isinstance(value, dict):
            selected[key] = _select_entries(ended, final.get(key, {}), current.get(key, {}))
        elif np.shape(value)[:1] == ended.shape:
            zeros = np.zeros_like(value)
            final_rows, rows = (np.asarray(source.get(key, zeros)) for source in (final, current))
            selected[key] = rows.astype(np.result_type(final_rows, rows))
            selected[key][ended] = final_rows[ended]
        else:
            selected[key] = value
    return selected


def _copy_final_observation(step: Callable[[Any], Any], action: Any) -> Any:
    """`SyncVectorEnv` keeps a reference in `final_obs`, which `reset` may then overwrite."""
    observation, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        observation = copy.deepcopy(observation)
    return observation, reward, terminated, truncated, info
