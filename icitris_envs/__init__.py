"""Gymnasium environments whose actions are interventions, and recorders for any environment.

Importing the package registers the environments. Every other name loads on first use.
"""

import importlib
from typing import Any

import gymnasium

from icitris_envs.errors import InputError

_ENVIRONMENTS = {
    "voronoi": ("Voronoi-v0", "icitris_envs.voronoi.simulator:VoronoiSimulator"),
    "pinball": ("CausalPinball-v0", "icitris_envs.pinball.simulator:PinballSimulator"),
    "causal3d": ("Causal3DIdent-v0", "icitris_envs.causal3d.simulator:Causal3DSimulator"),
}
ENV_IDS = {name: f"icitris_envs:{env_id}" for name, (env_id, _) in _ENVIRONMENTS.items()}


def register(env_id: str, simulator: str) -> None:
    """Register a `Simulator`, given as `"module:Class"`, with `gymnasium.make` and `make_vec`."""
    gymnasium.register(
        env_id,
        entry_point="icitris_envs.env:CausalEnv",
        vector_entry_point="icitris_envs.vector:CausalVectorEnv",
        max_episode_steps=200,
        kwargs={"simulator": simulator},
    )


for _entry in _ENVIRONMENTS.values():
    register(*_entry)

_EXPORTS = {
    "causal": ("CausalSystem", "Factor", "FactorColumns"),
    "config": ("Config",),
    "env": ("CausalEnv",),
    "play": ("play_in_window",),
    "policies": ("GroupedTargets", "IndependentTargets", "SingleTargets", "TargetPolicy"),
    "recorders.dataset": ("record_dataset",),
    "recorders.minari_export": ("export_minari",),
    "recorders.single": ("RecordTransitions",),
    "recorders.vector": ("RecordVectorTransitions",),
    "simulator": ("Simulator",),
    "store.buffer": ("Buffer", "Windows"),
    "store.export": ("export_published",),
    "store.merge": ("merge_buffers",),
    "store.reader": ("DiskBuffer", "open_buffer"),
    "store.ring": ("RingBuffer",),
    "store.truth": ("Triplets", "Truth", "open_truth"),
    "store.writer": ("BufferWriter",),
    "vector": ("CausalVectorEnv",),
    "video": ("VideoWriter", "record_video"),
    "wrappers.actions": (
        "BoxTargets",
        "BoxValues",
        "DiscreteTargets",
        "VectorBoxTargets",
        "VectorBoxValues",
        "VectorDiscreteTargets",
    ),
    "wrappers.exploration": ("ExploreTargets", "VectorExploreTargets"),
    "wrappers.interventions": ("InjectInterventions", "VectorInjectInterventions"),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = ["ENV_IDS", "InputError", "register", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
