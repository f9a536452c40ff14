"""iCITRIS: causal variables and their graphs, learned from observations and intervention targets.

Names load on first use, so that the command line starts quickly.
"""

import importlib
from typing import Any

_MODULE_OF = {
    "CheckResult": "diagnostics.checks.findings",
    "DataError": "errors",
    "Finding": "diagnostics.checks.findings",
    "LatentObservations": "gym.latents",
    "Model": "model",
    "OnlineLearner": "online.learner",
    "RewardVariables": "selection",
    "Scores": "evaluation.scores",
    "TrainingError": "errors",
    "VectorLatentObservations": "gym.latents",
    "VectorWorldModelEnv": "gym.world_env",
    "Verdicts": "diagnostics.held_out.verdicts",
    "WorldModel": "world",
    "WorldModelEnv": "gym.world_env",
    "check": "api",
    "discover_graphs": "protocol",
    "embed": "readers.embedding",
    "evaluate": "api",
    "fit": "api",
    "from_arrays": "readers.arrays",
    "from_transitions": "readers.arrays",
    "judge": "review",
    "load": "model",
    "open_data": "readers.sources",
    "report": "review",
    "score_encoder": "protocol",
    "select_reward_variables": "selection",
    "select_variables": "selection",
    "shrink": "readers.shrinking",
    "stack_frames": "readers.stacking",
    "targets_suffice": "diagnostics.checks.targets",
    "to_dot": "diagnostics.report.graphs",
    "to_networkx": "diagnostics.report.graphs",
    "triplet_distance": "protocol",
}
__all__ = [*_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name in ("modules", "sb3"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
