"""Named columns as ground truth: a table's `true_` columns, or a recorder's `factors`."""

import numpy as np
from numpy.typing import ArrayLike

from icitris_learn.errors import DataError
from icitris_learn.evaluation.probe import Column
from icitris_learn.evaluation.scores import TrueSystem

MIN_ROWS = 200
MAX_ROWS = 40_000


def select_scored_rows(truth: dict[str, np.ndarray]) -> np.ndarray:
    """Return at most `MAX_ROWS` evenly spaced indices of the rows that have every true value."""
    rows = np.flatnonzero(np.isfinite(list(truth.values())).all(0))
    if len(rows) < MIN_ROWS:
        raise DataError(f"{len(rows)} rows have every true value; scoring needs {MIN_ROWS}")
    return rows[:: -(-len(rows) // MAX_ROWS)]


def create_table_system(
    variable_names: tuple[str, ...], assignment: ArrayLike, truth: dict[str, np.ndarray]
) -> TrueSystem:
    """Assign `ball` and `ball_x` to the variable `ball`, and other columns to untargeted ones."""
    names, columns = list(variable_names), []
    for name, values in truth.items():
        if not np.ptp(values):
            raise DataError(f"the true {name} never changes; leave its column out with --ignore")
        variable = _find_variable(name, variable_names)
        if variable is None:
            variable = len(names)
            names.append(name)
        standardized = (values - values.mean()) / values.std()
        columns.append(Column(variable, standardized, 2 * np.abs(standardized).max()))
    if missing := set(np.ravel(assignment).tolist()) - {
        -1,
        *(column.variable for column in columns),
    }:
        raise DataError(
            f"the variable {names[min(missing)]} has no ground-truth column; add one, named like "
            "its target column but for the prefix"
        )
    return TrueSystem(tuple(names), columns, independent_factors=False)


def _find_variable(column: str, variables: tuple[str, ...]) -> int | None:
    if column in variables:
        return variables.index(column)
    matches = [
        i for i, name in enumerate(variables) if f"{column}_".lower().startswith(f"{name}_".lower())
    ]
    return max(matches, key=lambda i: len(variables[i]), default=None)
