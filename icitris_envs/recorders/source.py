"""Descriptions that identify the environment of a buffer."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from icitris_envs.recorders.spaces import get_space_dtype, space_to_json
from icitris_envs.store.layout import Layout

# Options that affect neither the observations nor the dynamics.
_NEUTRAL_OPTIONS = {
    "autoreset_mode",
    "max_episode_steps",
    "num_envs",
    "render_mode",
    "vector_kwargs",
    "vectorization_mode",
    "wrappers",
}
_NEUTRAL_WRAPPERS = ("Record", "HumanRendering", "RenderCollection", "Autoreset", "Monitor")


def get_env_attribute(env: gymnasium.Env | VectorEnv, name: str) -> Any:
    """Return `name` from the outermost layer or the first sub-environment that has it, or None."""
    env = next((layer for layer in iterate_layers(env) if hasattr(layer, name)), env.unwrapped)
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and env.call("has_wrapper_attr", name)[0]:
        return env.get_attr(name)[0]
    return getattr(env, name, None)


def build_layout(env: gymnasium.Env | VectorEnv, variable_names: tuple[str, ...]) -> Layout:
    """Return the layout of a recording of `env`, or of one of its sub-environments."""
    if isinstance(env, VectorEnv):
        observation_space, action_space = env.single_observation_space, env.single_action_space
    else:
        observation_space, action_space = env.observation_space, env.action_space
    dtypes = get_space_dtype(observation_space), get_space_dtype(action_space)
    source = {
        "environment": _describe_env(env),
        "observation_space": space_to_json(observation_space),
        "action_space": space_to_json(action_space),
    }
    return Layout(*dtypes, variable_names, source)


def _describe_env(env: gymnasium.Env | VectorEnv) -> dict[str, Any]:
    """Return the id, options and wrappers as JSON, equal for an environment and its vector."""
    core = env.unwrapped
    spec, name = env.spec, type(core).__name__
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        spec = core.get_attr("spec")[0]
        # A worker process reports its class only as text: "<Wrapper<Name instance>>".
        if match := re.search(r"<(\w+) instance>", core.call("__str__")[0]):
            name = match[1]
    wrappers = [(w.name, w.kwargs) for w in (spec.additional_wrappers if spec else ())]
    wrappers += [
        (type(w).__name__, None) for w in iterate_layers(env) if isinstance(w, VectorWrapper)
    ]
    # A config has every option, so that explicit and implicit defaults compare equal.
    config = get_env_attribute(core, "config")
    if dataclasses.is_dataclass(config):
        options = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    else:
        options = spec.kwargs if spec else {}
    description = {
        "id": spec.id if spec else name,
        "options": {key: value for key, value in options.items() if key not in _NEUTRAL_OPTIONS},
        "wrappers": [entry for entry in wrappers if not entry[0].startswith(_NEUTRAL_WRAPPERS)],
    }
    return json.loads(
        json.dumps(description, default=_convert_to_json, skipkeys=True), parse_constant=str
    )


def iterate_layers(env: gymnasium.Env | VectorEnv) -> Iterator[gymnasium.Env | VectorEnv]:
    """Yield the wrappers from the outermost to the innermost, then the environment."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(fingerprint := getattr(value, "fingerprint", None), str):  # such as a mesh's
        return fingerprint
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    # Unlike its repr, a name is the same in the next process.
    return getattr(value, "__qualname__", type(value).__qualname__)
