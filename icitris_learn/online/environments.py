"""The frame space and the variable names of a Gymnasium environment or an SB3 `VecEnv`."""

from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from icitris_envs.recorders.source import get_env_attribute
from icitris_learn.errors import DataError


def get_frame_space(env: Any, key: str | None) -> tuple[spaces.Space, str | None, int]:
    """Return the space of one frame, its key in a `Dict`, and the count of a `VecFrameStack`."""
    stack, layer = 1, env
    while hasattr(layer, "venv"):  # SB3 is optional, so its wrappers are known by attribute
        if (stacked := vars(layer).get("stacked_obs")) is not None:
            stack *= stacked.n_stack
        if "stacked_obs" in vars(layer) or "skip" in vars(layer):  # or a `VecTransposeImage`
            env = layer.venv
        layer = layer.venv
    name = "single_observation_space" if isinstance(env, VectorEnv) else "observation_space"
    if not isinstance(space := getattr(env, name, None), spaces.Space):
        raise DataError(
            f"`env` must be a Gymnasium environment or an SB3 VecEnv, not {type(env).__name__}"
        )
    if isinstance(space, spaces.Dict):
        images = [name for name, entry in space.items() if len(entry.shape or ()) == 3]
        key = images[0] if key is None and len(images) == 1 else key
        if key is None or key not in space.spaces:
            raise DataError(f"`key` must name the entry to encode, one of {list(space)}; got {key}")
        space = space[key]
    if not space.shape:
        raise DataError(f"observations must be arrays or a Dict of arrays, not {space}")
    is_gymnasium = isinstance(env, gymnasium.Env | VectorEnv)
    if (
        is_gymnasium
        and len(space.shape) > 1
        and get_env_attribute(env, "stack_size") == space.shape[0]
    ):
        raise DataError(
            f"FrameStackObservation gives the shape {space.shape}, with time on the first axis; "
            f"record the environment below that wrapper, and give stack={space.shape[0]}"
        )
    return space, key, stack


def get_variable_names(env: Any) -> tuple[str, ...]:
    if isinstance(env, gymnasium.Env | VectorEnv):
        names = get_env_attribute(env, "variable_names")
    else:
        names = env.get_attr("variable_names", 0)[0] if env.has_attr("variable_names") else None
    if names is None:
        raise DataError(
            "the environment has no `variable_names`; give them, wrap it in InjectInterventions, "
            "or give a variable_count to infer the targets from the actions"
        )
    return tuple(names)
