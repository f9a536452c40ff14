"""The ground truth of a causal system: its variables, factor columns and graphs."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from icitris_envs.config import check_integer
from icitris_envs.errors import InputError

FactorKind = Literal["continuous", "categorical", "angle"]


@dataclass(frozen=True)
class Factor:
    """One column of true values, and how the paper's protocol scores it.

    Attributes:
        name: The column's name.
        variable: Index of the causal variable that it belongs to.
        kind: How a probe predicts it. An angle is in radians, and ignores `bound`.
        centre: A continuous value is scored as `(value - centre) * gain`.
        gain: See `centre`.
        bound: The limit of a probe's prediction of the scaled value; for a category, the number
            of classes.
    """

    name: str
    variable: int
    kind: FactorKind = "continuous"
    centre: float = 0.0
    gain: float = 1.0
    bound: float = 1.0

    def __post_init__(self) -> None:
        scale = self.centre, self.gain, self.bound
        if self.kind not in get_args(FactorKind) or not all(map(math.isfinite, scale)):
            raise InputError(
                f"{self} needs a kind from {get_args(FactorKind)}, and a centre, gain and bound "
                "without NaN or infinite values"
            )


@dataclass(frozen=True, eq=False)
class CausalSystem:
    """The ground truth of an environment. In every graph, `[i, j]` is true when i causes j.

    Attributes:
        variable_names: One name for each of the K intervention targets.
        factors: The F columns of true values.
        instant_graph: (K, K) edges within a step.
        temporal_graph: (K, K) edges from one step to the next.
        unscored_temporal: (K, K) ambiguous temporal edges, which evaluation ignores.
    """

    variable_names: tuple[str, ...]
    factors: tuple[Factor, ...]
    instant_graph: NDArray[np.bool_]
    temporal_graph: NDArray[np.bool_]
    unscored_temporal: NDArray[np.bool_] | None = None

    def __post_init__(self) -> None:
        variable_count = len(self.variable_names)
        factor_variables = [
            check_integer("a factor's variable", f.variable, 0) for f in self.factors
        ]
        if set(factor_variables) != set(range(variable_count)):
            raise InputError(
                f"each factor needs a variable from 0 to {variable_count - 1}, and each variable "
                "needs a factor"
            )
        if {np.shape(self.instant_graph), np.shape(self.temporal_graph)} != {
            (variable_count, variable_count)
        }:
            raise InputError(
                f"instant_graph and temporal_graph must be {variable_count} × {variable_count}"
            )

    @property
    def factor_names(self) -> tuple[str, ...]:
        return tuple(factor.name for factor in self.factors)


@dataclass(frozen=True)
class FactorColumns:
    """The ground truth that a recorder's `factors` function gives: named columns, and no graphs."""

    factor_names: tuple[str, ...]


type TruthSchema = CausalSystem | FactorColumns


def freeze_graph(graph: ArrayLike) -> NDArray[np.bool_]:
    """Return a read-only copy of `graph`, which environments can share."""
    copy = np.array(graph, bool)
    copy.flags.writeable = False
    return copy


def build_graph(variable_count: int, *edges: tuple[int, int]) -> NDArray[np.bool_]:
    """Return the read-only adjacency matrix of the (cause, effect) pairs in `edges`."""
    return freeze_graph(
        [[(i, j) in edges for j in range(variable_count)] for i in range(variable_count)]
    )
