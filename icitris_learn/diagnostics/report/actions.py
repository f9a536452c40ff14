"""Which actions hit which variable, as a table of rates over the one or two decisive columns."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from icitris_learn.model import Model
from icitris_learn.validation import ValidationSample

INTERVAL_COUNT = 12
MIN_RELATIVE_VARIANCE = 0.2  # of the best column's, for a second one to be shown


class Axis(NamedTuple):
    """One action column, with a label for each of its bins and the (T,) bin of each step."""

    name: str
    labels: list[str]
    bins: NDArray[np.int64]


class TargetTable(NamedTuple):
    """`rates[i][j]` is the fraction of hits in bin i of `rows` and j of `columns`; NaN if empty."""

    variable: str
    uses_state: bool
    rows: Axis | None
    columns: Axis
    rates: list[list[float]]


def create_target_tables(model: Model, sample: ValidationSample) -> list[TargetTable]:
    """Return a table for each inferred variable that the held-out steps hit."""
    if model.target_predictor is None or model.action_encoder is None:
        return []
    actions, targets = (
        sample.get_held_out_actions(),
        sample.get_held_out_transitions(np.zeros(0, "f")).targets,
    )
    if not len(actions):
        return []
    values, config = actions.reshape(len(actions), -1).T.astype(float), model.action_encoder.config
    axes = [
        _create_axis(f"action[{index}]" if len(values) > 1 else "action", column, is_numeric)
        for index, (column, is_numeric) in enumerate(zip(values, config["is_numeric"], strict=True))
    ]
    gates = model.target_predictor.config
    return [
        _create_table(model.variable_names[variable], uses_state, axes, targets[:, variable])
        for variable, uses_state in sorted(
            zip(gates["variables"], gates["uses_state"], strict=True)
        )
    ]


def _create_axis(name: str, values: np.ndarray, is_numeric: bool) -> Axis:
    levels, bins = np.unique(values, return_inverse=True)
    if is_numeric and len(levels) > INTERVAL_COUNT:
        edges = np.linspace(levels[0], levels[-1], INTERVAL_COUNT + 1)
        levels, bins = (edges[1:] + edges[:-1]) / 2, np.digitize(values, edges[1:-1])
    return Axis(name, [f"{level:z.3g}" for level in levels], bins)


def _create_table(
    name: str, uses_state: bool, axes: list[Axis], is_targeted: NDArray[np.bool_]
) -> TargetTable:
    variances = [_compute_rates(a.bins, is_targeted, len(a.labels))[a.bins].var() for a in axes]
    first, *others = np.argsort(variances)[::-1]
    is_pair = len(axes) == 2 or (
        others and variances[others[0]] > MIN_RELATIVE_VARIANCE * variances[first]
    )
    if not is_pair:
        rates = _compute_rates(axes[first].bins, is_targeted, len(axes[first].labels))
        return TargetTable(name, uses_state, None, axes[first], [rates.tolist()])
    columns, rows = (axes[index] for index in sorted((first, others[0])))
    shape = len(rows.labels), len(columns.labels)
    rates = _compute_rates(rows.bins * shape[1] + columns.bins, is_targeted, math.prod(shape))
    return TargetTable(name, uses_state, rows, columns, rates.reshape(shape).tolist())


def _compute_rates(
    bins: NDArray[np.int64], is_targeted: NDArray[np.bool_], count: int
) -> np.ndarray:
    sizes = np.bincount(bins, minlength=count)
    return np.bincount(bins, is_targeted, count) / np.where(sizes, sizes, np.nan)
