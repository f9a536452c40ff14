"""Which rows start an episode, by the columns that label or flag episodes."""

import re

import numpy as np
import pandas as pd

from icitris_learn.errors import DataError
from icitris_learn.readers.columns import END, EPISODE, ROLE_REMEDY, START, split_words
from icitris_learn.readers.values import (
    SAMPLE_ROW_COUNT,
    create_cell_error,
    factorize_text,
    try_parse_numbers,
)

# Names that may mark episodes, but may also be sensors.
LABEL_NAME_PATTERN = (
    r"\b(id|episode|trial|subject|participant|take|batch|block|cycle|clip|video|file|seed"
    r"|rep(etition|licate)?)$"
)
FLAG_NAME_PATTERN = (
    r"(is |env |episode )?(resets?|first|last|start|end|ended|finished)|not done|step type"
)
MIN_LABEL_COUNT = 10
MIN_RUN_LENGTH = 20  # of labels that are fewer than `MIN_LABEL_COUNT`


def find_episode_starts(
    cells: dict[str, pd.Series], roles: dict[str, str], row_count: int
) -> np.ndarray:
    """Return (N,) bool from the episode labels and the start and end flags.

    Several label columns must be nested, as trials are in sessions.
    """
    starts = np.append(True, np.zeros(row_count - 1, bool))
    codes = {}
    for name, role in roles.items():
        if role == EPISODE:
            codes[name] = _encode_labels(cells[name])
        elif role in (END, START):
            flags, is_invalid = try_parse_numbers(cells[name], ".")
            if (is_invalid := is_invalid | ((np.nan_to_num(flags) != 0) & (flags != 1))).any():
                problem = f", but an {role} is 0 or 1. {ROLE_REMEDY}"
                raise create_cell_error(cells[name], is_invalid.argmax(), problem)
            starts |= np.roll(flags == 1, role == END)
    if not codes:
        return starts
    changes = {name: _find_changes(values) for name, values in codes.items()}
    label_starts = np.any([*changes.values()], 0)
    finest = max(changes, key=lambda name: np.count_nonzero(changes[name]))
    rows = np.flatnonzero(label_starts)
    run_labels = pd.DataFrame({name: values[rows] for name, values in codes.items()}, rows)
    if (is_repeated := run_labels.duplicated()).any():
        problem = f" again, so that episode is not contiguous. Sort the rows. {ROLE_REMEDY}"
        raise create_cell_error(cells[finest], int(is_repeated.idxmax()), problem)
    if np.count_nonzero(changes[finest]) < len(rows):
        raise DataError(f"the columns {[*codes]} mark different episodes. {ROLE_REMEDY}")
    return starts | label_starts


def _encode_labels(column: pd.Series) -> np.ndarray:
    """Return (N,) integers that are equal where the episode labels are."""
    if column.dtype == np.int64:
        return column.to_numpy()
    codes, labels = factorize_text(column)
    if labels[0] == "":
        raise create_cell_error(column, codes.argmin(), ". Give every row its episode")
    return codes


def _find_changes(values: np.ndarray) -> np.ndarray:
    return np.append(True, values[1:] != values[:-1])


def resembles_flag(column: pd.Series) -> bool:
    """Return whether the name and values of `column` suggest that it flags episode boundaries."""
    is_named = re.fullmatch(FLAG_NAME_PATTERN, split_words(column.name))
    return bool(is_named) and column.nunique() in (2, 3)


def resembles_labels(
    column: pd.Series,
    numbers: np.ndarray | None,
    starts: np.ndarray,
    is_intervened: np.ndarray | bool = False,
) -> bool:
    """Return whether `column` holds runs of integers or texts of which none returns.

    Args:
        column: The cells.
        numbers: Their values, or None for text.
        starts: (N,) true where an episode is known to start. A change there does not count.
        is_intervened: (N,) true where a row has a target. A setpoint changes only there.
    """
    head = pd.factorize((column.array if numbers is None else numbers)[:SAMPLE_ROW_COUNT])[0]
    if head.max() > SAMPLE_ROW_COUNT / 2 or (np.diff(head) < 0).any():
        return False
    codes = pd.factorize(column)[0] if numbers is None else numbers
    is_change = _find_changes(codes)
    labels, label_count = codes[is_change], (is_change & ~starts).sum() + 1
    if label_count > len(codes) / 2 or len(np.unique(labels)) < len(labels):
        return False
    if label_count > 1 and re.search(LABEL_NAME_PATTERN, split_words(column.name)):
        return True
    is_numbered = column[is_change].astype("str").str.contains(r"\d").all()
    has_long_runs = is_numbered and 3 <= label_count <= len(codes) / MIN_RUN_LENGTH
    is_level = (labels % 1 != 0).any() or (labels[1:] < labels[:-1]).all()
    is_ascending = (labels[1:] > labels[:-1]).all()
    is_setpoint = not is_ascending and (starts | is_intervened)[is_change].all()
    return bool((label_count >= MIN_LABEL_COUNT or has_long_runs) and not (is_level or is_setpoint))
