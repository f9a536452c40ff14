"""The outcome of every test on the page, for its headline."""

from collections.abc import Iterator
from typing import NamedTuple

import networkx
import numpy as np
from numpy.typing import NDArray

from icitris_learn.diagnostics.checks.findings import format_names
from icitris_learn.diagnostics.held_out.verdicts import (
    CONFIDENT,
    MAX_DISCRIMINATOR_ACCURACY,
    MAX_PREDICTABILITY,
    Verdicts,
)
from icitris_learn.evaluation.scores import Scores
from icitris_learn.model import Model

MIN_RECONSTRUCTION_R2 = 0.8
MIN_TRUE_R2 = 0.8
MAX_OTHER_R2 = 0.3


class Outcome(NamedTuple):
    """One test. `passed` is None if it could not run, and `section` is an element's id."""

    title: str
    section: str
    passed: bool | None
    text: str


def find_descendants(model: Model) -> NDArray[np.bool_]:
    """Return (K, K): `[i, j]` is true if j descends from i in the instantaneous graph."""
    closure = networkx.transitive_closure(networkx.DiGraph(model.instant_graph))
    return networkx.to_numpy_array(closure, range(len(closure)), weight=None) > 0


def find_mixed_pairs(model: Model, verdicts: Verdicts) -> NDArray[np.bool_]:
    """Return (K, K): block j predicts the targeted block i, though it is not i's descendant."""
    return (verdicts.predictability > MAX_PREDICTABILITY) & ~find_descendants(model)


def list_outcomes(
    model: Model, verdicts: Verdicts, reconstruction_r2: float, scores: Scores | None
) -> Iterator[Outcome]:
    statuses = {variable.status for variable in verdicts.variables}
    passed = False if "doubtful" in statuses else None if "untested" in statuses else True
    yield Outcome("Variables", "verdicts", passed, verdicts.summary)

    unassigned = verdicts.unassigned
    passed = None if statuses == {"untested"} else not unassigned.parents
    yield Outcome("Unassigned block", "verdicts", passed, unassigned.reason)

    accuracy = verdicts.discriminator_accuracy
    passed = None if accuracy is None else accuracy <= MAX_DISCRIMINATOR_ACCURACY
    yield Outcome("Discriminator", "verdicts", passed, verdicts.discriminator_summary)

    names, pairs = model.variable_names, np.argwhere(find_mixed_pairs(model, verdicts))
    if mixed := [f"{names[j]} predicts {names[i]}" for i, j in pairs]:
        text = f"While the latter is targeted, {format_names(mixed)}."
        yield Outcome("Block predictions", "predictions", False, text)
    elif np.isfinite(verdicts.predictability).any():
        text = "No block predicts a targeted one, except that one's descendants."
        yield Outcome("Block predictions", "predictions", True, text)

    count = len(verdicts.edges)
    confident_count = sum(edge.confidence >= CONFIDENT for edge in verdicts.edges)
    text = f"{confident_count} of {count} have a confidence of {CONFIDENT} or more."
    yield Outcome("Edges", "graphs", confident_count == count, text)

    passed = reconstruction_r2 >= MIN_RECONSTRUCTION_R2
    text = f"R² {reconstruction_r2:z.3f}." + ("" if passed else " The traversals are approximate.")
    yield Outcome("Reconstructions", "reconstructions", passed, text)

    if scores is not None:
        yield _compare_with_truth(scores)


def _compare_with_truth(scores: Scores) -> Outcome:
    own = scores.r2.diagonal()
    is_wrong = own < MIN_TRUE_R2
    if scores.independent_factors:
        is_wrong |= (scores.r2 - np.diag(own)).max(1) > MAX_OTHER_R2
    wrong_names = [scores.variable_names[i] for i in np.flatnonzero(is_wrong)]
    text = f"The lowest R² is {own.min():z.3f}."
    text += f" Incomplete or mixed: {format_names(wrong_names)}." if wrong_names else ""
    distances = [graph.shd for graph in (scores.instant, scores.temporal) if graph]
    text += f" Wrong edges: {sum(distances)}." if distances else ""
    return Outcome("Ground truth", "scores", not (wrong_names or any(distances)), text)
