"""The paper's metrics for a model: R², Spearman and the errors of both graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from icitris_learn.errors import DataError
from icitris_learn.evaluation.probe import Column, run_probe

Graph = NDArray[np.bool_]


class CausalStructure(Protocol):
    """The scored attributes of a model: each latent's variable, or -1, and both (K, K) graphs."""

    @property
    def assignment(self) -> NDArray[np.int64]: ...
    @property
    def instant_graph(self) -> Graph: ...
    @property
    def temporal_graph(self) -> Graph: ...


class TrueSystem(NamedTuple):
    """The ground truth. `unscored` masks the temporal edges to ignore; a table has no graphs."""

    variable_names: tuple[str, ...]
    columns: Sequence[Column]
    instant_graph: Graph | None = None
    temporal_graph: Graph | None = None
    unscored: Graph | None = None
    independent_factors: bool = True


@dataclass(frozen=True, eq=False)
class GraphScores:
    """A predicted graph and the true one. The metrics ignore the edges in `unscored`."""

    predicted: Graph
    true: Graph
    unscored: Graph

    def _get_scored_edges(self) -> tuple[Graph, Graph]:
        return self.predicted & ~self.unscored, self.true & ~self.unscored

    @property
    def shd(self) -> int:
        """Missing and extra edges. A reversed edge counts once."""
        predicted, true = self._get_scored_edges()
        extra, missing = predicted & ~true, true & ~predicted
        return int(extra.sum() + missing.sum() - (extra & missing.T).sum())

    @property
    def precision(self) -> float:
        predicted, true = self._get_scored_edges()
        return float(true[predicted].mean()) if predicted.any() else 1.0

    @property
    def recall(self) -> float:
        predicted, true = self._get_scored_edges()
        return float(predicted[true].mean()) if true.any() else 1.0


@dataclass(frozen=True, eq=False)
class Scores:
    """Scores over the variables that have latents: those that were ever intervened on.

    Attributes:
        variable_names: Of the rows and columns of every matrix.
        r2: [i, j] is the R² of true variable j from variable i's latents, averaged over columns.
        spearman: The same for rank correlation.
        instant: None if the true graph is unknown, as is `temporal`.
        unassigned_r2: For each variable without latents, the unassigned block's R² for it.
        mcc: The mean correlation coefficient between factor columns and their matched latents.
        independent_factors: False if the frames are a recording's own. Its variables are
            correlated, so one predicts another even in a perfect model.
        matches: For a model that inferred its targets, the true name of each of its variables, or
            None for a surplus one.
        target_f1: For such a model, the F1 of each variable's targets, if the true ones are known.
    """

    variable_names: tuple[str, ...]
    r2: np.ndarray
    spearman: np.ndarray
    instant: GraphScores | None
    temporal: GraphScores | None
    unassigned_r2: dict[str, float]
    mcc: float
    independent_factors: bool = True
    matches: dict[str, str | None] | None = None
    target_f1: np.ndarray | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return all metrics as JSON-serializable values."""
        metrics: dict[str, Any] = {}
        for name, matrix in (("r2", self.r2), ("spearman", self.spearman)):
            metrics |= {f"{name}_diag": compute_diag(matrix), f"{name}_sep": compute_sep(matrix)}
        for name, graph in (("instant", self.instant), ("temporal", self.temporal)):
            metrics |= {
                f"{key}_{name}": graph and getattr(graph, key)
                for key in ("shd", "precision", "recall")
            }
        if self.matches is not None:
            metrics["matches"] = self.matches
        if self.target_f1 is not None:
            metrics["target_f1"] = float(self.target_f1.mean())
            metrics["target_f1_per_variable"] = self.target_f1.tolist()
        return metrics | {
            "mcc": self.mcc,
            "variable_names": list(self.variable_names),
            "r2_matrix": self.r2.tolist(),
            "spearman_matrix": self.spearman.tolist(),
            "unassigned_r2": self.unassigned_r2,
            "independent_factors": self.independent_factors,
        }


def compute_diag(matrix: np.ndarray) -> float:
    return float(matrix.diagonal().mean())


def compute_sep(matrix: np.ndarray) -> float:
    """Return the mean over rows of the largest entry off the diagonal."""
    if len(matrix) == 1:
        return 0.0
    return float(np.where(np.eye(len(matrix)), -np.inf, matrix).max(1).mean())


def compute_mcc(latents: np.ndarray, factors: np.ndarray) -> float:
    """Return the mean |Pearson correlation| of the best matching; an unmatched factor has 0."""
    latents, factors = (
        (x - x.mean(0)) / x.std(0).clip(min=1e-6) for x in (latents.astype(float), factors)
    )
    correlations = np.abs(latents.T @ factors) / len(factors)
    matched = correlations[linear_sum_assignment(correlations, maximize=True)]
    return float(matched.sum() / factors.shape[1])


def find_best_assignment(
    latents: np.ndarray, truth: TrueSystem, progress: bool
) -> NDArray[np.int64]:
    """Assign each latent to the variable of the factor column that it predicts best."""
    r2 = run_probe(latents, np.eye(latents.shape[1]), truth.columns, progress)[0]
    return np.array([column.variable for column in truth.columns])[r2.argmax(1)]


def compute_scores(
    model: CausalStructure,
    latents: np.ndarray,
    truth: TrueSystem,
    progress: bool = False,
    scored: NDArray[np.int64] | None = None,
) -> Scores:
    """Score the model's `latents` of the frames whose factors are `truth.columns`.

    The `scored` variables count even if they have no latents; by default, those that have some.
    """
    variables = np.arange(len(truth.variable_names))
    active_blocks = model.assignment[
        latents.any(0)
    ]  # an online learner's model is padded with zeros
    evaluated = np.intersect1d(variables, active_blocks) if scored is None else scored
    if not len(evaluated):
        raise DataError("no variable has any latents; let the learner finish its first round")
    groups = np.union1d(active_blocks, evaluated)
    matrices = run_probe(latents, groups[:, None] == model.assignment, truth.columns, progress)
    column_mask = np.array([column.variable for column in truth.columns])[:, None] == variables
    r2, spearman = (matrix @ column_mask / column_mask.sum(0).clip(min=1) for matrix in matrices)
    rows, pairs = np.ix_(np.isin(groups, evaluated), evaluated), np.ix_(evaluated, evaluated)

    def compare_graphs(
        predicted: Graph, true: Graph | None, unscored: Graph | None
    ) -> GraphScores | None:
        if true is None:
            return None
        unscored = np.zeros_like(true) if unscored is None else unscored
        return GraphScores(predicted[pairs], true[pairs], unscored[pairs])

    return Scores(
        tuple(truth.variable_names[i] for i in evaluated),
        r2[rows],
        spearman[rows],
        compare_graphs(model.instant_graph, truth.instant_graph, None),
        compare_graphs(model.temporal_graph, truth.temporal_graph, truth.unscored),
        {
            truth.variable_names[i]: float(r2[0, i]) if groups[0] < 0 else 0.0
            for i in np.setdiff1d(variables, evaluated)
            if column_mask[:, i].any()
        },
        compute_mcc(latents, np.stack([column.values for column in truth.columns], 1)),
        truth.independent_factors,
    )
