"""Fills the page's template. It escapes every value, so any name stays text."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import PureWindowsPath
from typing import Any

import jinja2
import numpy as np

from icitris_learn.config import TrainingConfig
from icitris_learn.diagnostics.held_out import verdicts as thresholds
from icitris_learn.diagnostics.held_out.verdicts import Verdicts
from icitris_learn.diagnostics.report import svg
from icitris_learn.diagnostics.report.actions import create_target_tables
from icitris_learn.diagnostics.report.headline import (
    find_descendants,
    find_mixed_pairs,
    list_outcomes,
)
from icitris_learn.diagnostics.report.views import ImageView, create_view, traverse_block
from icitris_learn.evaluation.scores import Scores
from icitris_learn.model import Model
from icitris_learn.readers.options import FileOptions
from icitris_learn.validation import Curve, ValidationSample

# The loss of each stage that has a single term. The other stages record their terms' names.
LOSS_NAMES = {
    "autoencoder": "reconstruction error and feature penalty",
    "decoder": "reconstruction error",
    "denoiser": "denoising error",
    "dynamics": "negative log-likelihood",
    "encoder": "contrastive loss",
    "gates": "negative log-likelihood",
    "graphs": "negative log-likelihood",
    "imitation": "squared error",
    "joint": "negative log-likelihood and auxiliary losses",
    "plain VAE": "negative ELBO",
    "prior": "loss of the prior alone",
    "shear": "squared error",
    "targets": "contrastive loss under gates",
}


def render_page(
    model: Model,
    verdicts: Verdicts,
    frames: np.ndarray,
    sample: ValidationSample,
    scores: Scores | None,
    notes: Sequence[str],
) -> str:
    """Return the whole page. `frames` are some consecutive observations."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    view, names = create_view(model, frames), model.variable_names
    latents, traversals = sample.get_training_transitions().latents, []
    for variable in (*range(len(names)), -1):
        if latents[:, model.assignment == variable].any():
            observations, is_closed = traverse_block(model, latents, variable)
            name = names[variable] if variable >= 0 else None
            traversals.append((name, view.render_traversal(observations), is_closed))
    return templates.get_template("page.html").render(
        model=model,
        verdicts=verdicts,
        thresholds=thresholds,
        svg=svg,
        outcomes=[*list_outcomes(model, verdicts, view.r2, scores)],
        run=_describe_run(model, sample.provenance),
        descendants=find_descendants(model),
        mixed_pairs=find_mixed_pairs(model, verdicts),
        nodes=dict(zip(names, svg.arrange_nodes(len(names)), strict=True)),
        has_images=isinstance(view, ImageView),
        traversals=traversals,
        reconstructions=view.render_reconstructions(),
        plots=[(curve["stage"], _plot_curve(curve)) for curve in sample.curves if curve["losses"]],
        target_tables=create_target_tables(model, sample),
        scores=scores,
        notes=notes,
    )


def remove_directories(text: str, paths: Sequence[str]) -> str:
    """Return `text` with only the base names of `paths`, and of the files beside or in them."""
    for path in sorted(paths, key=len, reverse=True):
        if directory := re.sub(r"[^\\/]*[\\/]*$", "", path, count=1):
            text = re.sub(rf"(?<![\w.]){re.escape(directory)}", "", text)
    return text


def _describe_run(model: Model, provenance: dict[str, Any]) -> dict[str, str]:
    """Return the table of the run. Of a path it has the base name alone, on any system."""
    options = TrainingConfig().get_options() | model.options | provenance["config"]
    defaults = asdict(FileOptions())
    for name, value in provenance.get("options", {}).items():
        if value not in (defaults.get(name), []):
            options[name] = PureWindowsPath(value).name if name == "targets" else value
    shape = " × ".join(map(str, model.observation_shape))
    source = PureWindowsPath(provenance["path"]).name if "path" in provenance else "given in memory"
    return {
        "Data": source,
        "Observations": f"{shape} values of {model.observation_dtype}",
        "Method": options.pop("method"),
        "Seed": str(options.pop("seed")),
        "Options": ", ".join(f"{k}={v!r}" for k, v in (options | {"stack": model.stack}).items()),
    }


def _plot_curve(curve: Curve) -> svg.Plot:
    terms = {name: values for name, values in curve.get("terms", {}).items() if any(values)}
    total_name = "total" if terms else LOSS_NAMES.get(curve["stage"], "loss")
    return svg.create_plot(curve["steps"], {total_name: curve["losses"]} | terms)
