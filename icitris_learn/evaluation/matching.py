"""Scores of a model whose variables were inferred from actions, and so have no true order."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from icitris_learn.evaluation.probe import run_probe
from icitris_learn.evaluation.scores import Graph, Scores, TrueSystem, compute_scores
from icitris_learn.model import Model

MIN_GROUPING_R2 = 0.5


class TargetSample(NamedTuple):
    """The model's (T, K) targets of some transitions, and the (T, true K) true ones."""

    inferred: NDArray[np.bool_]
    true: NDArray[np.bool_]


class _Reordered(NamedTuple):
    assignment: NDArray[np.int64]
    instant_graph: Graph
    temporal_graph: Graph


def score_matched(
    model: Model,
    latents: np.ndarray,
    truth: TrueSystem,
    targeted: NDArray[np.int64] | None,
    targets: TargetSample | None = None,
    progress: bool = False,
) -> Scores:
    """Pair the blocks with true variables by maximum total R², and score them in the true order.

    A true variable without a block scores 0, and a surplus block counts as unassigned.

    Args:
        model: A model with inferred variables.
        latents: Its latents of the frames whose factors are `truth.columns`.
        truth: The true system.
        targeted: The true variables to match. With None, each column is a variable of its own
            until it is paired, and an unpaired column joins a block that predicts it.
        targets: The inferred and true targets, for the F1 scores.
        progress: Show the probes' bars.
    """
    blocks = np.unique(model.assignment[model.assignment >= 0])
    r2 = run_probe(latents, blocks[:, None] == model.assignment, truth.columns, progress)[0]
    if targeted is None:
        truth, targeted = _group_columns(truth, r2)
    column_mask = np.array([column.variable for column in truth.columns])[:, None] == targeted
    rows, columns = linear_sum_assignment(
        r2 @ column_mask / column_mask.sum(0).clip(min=1), maximize=True
    )
    sources, matches = blocks[rows], targeted[columns]
    permutation = np.zeros((len(model.variable_names), len(truth.variable_names)), bool)
    permutation[sources, matches] = True
    new_indices = np.full(len(permutation) + 1, -1)
    new_indices[sources] = matches
    reordered = _Reordered(
        new_indices[model.assignment],
        permutation.T @ model.instant_graph @ permutation,
        permutation.T @ model.temporal_graph @ permutation,
    )
    names = dict.fromkeys(model.variable_names) | {
        model.variable_names[source]: truth.variable_names[match]
        for source, match in zip(sources, matches, strict=True)
    }
    f1_scores = targets and compute_f1_scores(
        (targets.inferred @ permutation)[:, targeted], targets.true[:, targeted]
    )
    scores = compute_scores(reordered, latents, truth, progress, scored=targeted)
    return replace(scores, matches=names, target_f1=f1_scores)


def compute_f1_scores(actual: NDArray[np.bool_], expected: NDArray[np.bool_]) -> np.ndarray:
    """Return the (K,) F1 scores of (T, K) targets."""
    return 2 * (actual & expected).sum(0) / (actual.sum(0) + expected.sum(0)).clip(min=1)


def _group_columns(truth: TrueSystem, r2: np.ndarray) -> tuple[TrueSystem, NDArray[np.int64]]:
    """Return the system whose first variables hold the columns of each block, and their indices."""
    block_count, column_count = r2.shape
    assignment = np.where(
        r2.max(0) > MIN_GROUPING_R2, r2.argmax(0), block_count + np.arange(column_count)
    )
    rows, paired = linear_sum_assignment(r2, maximize=True)
    assignment[paired] = rows
    groups, assignment = np.unique(assignment, return_inverse=True)
    names = np.array(truth.variable_names)
    grouped = truth._replace(
        variable_names=tuple("+".join(names[assignment == index]) for index in range(len(groups))),
        columns=[
            c._replace(variable=int(i)) for c, i in zip(truth.columns, assignment, strict=True)
        ],
    )
    return grouped, np.flatnonzero(groups < block_count)
