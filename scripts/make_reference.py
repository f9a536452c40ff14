#!/usr/bin/env python3
"""Rewrite docs/api.md from the signatures and docstrings of the public names."""

import annotationlib
import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

import icitris_envs
import icitris_learn
from icitris_learn.cli.main import COMMANDS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
# These get a table row, in this order. The rest of each module's `__all__` is listed by name.
MAIN_NAMES = {
    icitris_envs: """
        CausalEnv DiscreteTargets BoxTargets ExploreTargets InjectInterventions SingleTargets
        RecordTransitions record_dataset record_video open_buffer Buffer open_truth merge_buffers
        export_published export_minari Simulator register InputError""",
    icitris_learn: """
        open_data from_arrays from_transitions check fit load Model judge report to_networkx to_dot
        evaluate score_encoder discover_graphs OnlineLearner LatentObservations WorldModel
        WorldModelEnv VectorWorldModelEnv select_reward_variables DataError TrainingError""",
    icitris_learn.sb3: """
        make_vec_env policy_kwargs VecLatentObservations RepresentationCallback save_checkpoint
        load_checkpoint""",
}
MAIN_METHODS = {
    "Buffer": "actions episodes frames refresh targets window_starts windows",
    "CausalEnv": "counterfactual default_policy do get_state render_factors set_state",
    "Model": "decode encode front_end infer_targets module save",
    "OnlineLearner": "close coverage follow from_env load observe save update wait",
    "WorldModel": "intervene predict starts step",
}
CLASSES_WITHOUT_SIGNATURE = "Buffer", "CausalEnv", "Model", "Simulator"
INTRODUCTION = """# API reference

`help(name)` and `icitris COMMAND --help` describe the arguments; `…` stands for the optional ones.
`scripts/make_reference.py` generates this page.

## Commands

Results go to standard output, and progress to standard error. The exit status is 2 for invalid
input, 130 after Ctrl-C, and 1 if training fails or `check` finds an error.

| Command | Description |
|---|---|
"""
MODULES_SECTION = """
## `icitris_learn.modules`

{}: see [Torch modules](research.md#torch-modules).
"""


def get_summary(value: Any) -> str:
    return " ".join((value.__doc__ or "").partition("\n\n")[0].split()).replace("|", "\\|")


def format_names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))


def format_signature(function: Any) -> str:
    """Return the required parameters in parentheses, with `…` if there are others."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    return f"({', '.join(required + ['…'] * (len(required) < len(parameters)))})"


def format_row(module: ModuleType, name: str) -> str:
    value = getattr(module, name)
    signature, description = "", get_summary(value)
    if not inspect.isclass(value):
        signature = format_signature(value)
    elif name not in CLASSES_WITHOUT_SIGNATURE and not issubclass(value, Exception):
        signature = format_signature(value.__init__)
    if name in MAIN_METHODS:
        methods = [getattr(value, method).__name__ for method in MAIN_METHODS[name].split()]
        description += f" Methods: {format_names(methods)}."
    return f"| `{name}{signature}` | {description} |\n"


def format_section(module: ModuleType) -> str:
    names = MAIN_NAMES[module].split()
    rows = "".join(format_row(module, name) for name in names)
    others = format_names([name for name in module.__all__ if name not in names])
    return (
        f"\n## `{module.__name__}`\n\n| Name | Description |\n|---|---|\n{rows}\nAlso: {others}.\n"
    )


def format_page() -> str:
    commands = (f"| `icitris {c.__name__}` | {get_summary(c)} |\n" for c in COMMANDS)
    modules = MODULES_SECTION.format(format_names(icitris_learn.modules.__all__))
    return "".join([INTRODUCTION, *commands, *map(format_section, MAIN_NAMES), modules])


if __name__ == "__main__":
    PAGE.write_text(format_page(), "utf-8")
