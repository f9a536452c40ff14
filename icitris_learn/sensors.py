"""Matching a table's columns to the sensors that a model was trained on."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from icitris_learn.errors import DataError


def normalize_category(label: str) -> str:
    """Return one key for words that differ only in case or a final period."""
    return label.casefold().rstrip(".") if len(label) > 2 else label


def select_sensors(table: Any, names: tuple[str, ...]) -> Any:
    """Return the columns `names` of a data frame, structured array or mapping; else `table`.

    An indicator `NAME=VALUE` comes from the text column NAME, or from the table's own indicators,
    which need not include every category.
    """
    if isinstance(table, np.ndarray):
        keys = table.dtype.names or ()
    else:
        keys = table if isinstance(table, Mapping) else getattr(table, "columns", ())
    columns = {" ".join(key.split()): table[key] for key in keys if isinstance(key, str)}
    if not (names and columns):
        return table
    names = tuple(" ".join(name.split()) for name in names)
    for prefix in {name.partition("=")[0] for name in names if "=" in name} - set(names):
        columns |= _match_indicators(columns, prefix, names)
    if missing := [name for name in names if name not in columns]:
        raise DataError(
            f"the observations lack the columns {missing}; the model was trained on {list(names)}. "
            "Rename the columns, or give the options that training had"
        )
    return np.column_stack([columns[name] for name in names])


def _match_indicators(
    columns: dict[str, Any], prefix: str, names: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Return the indicators in `names` of the sensor `prefix`, unless `columns` have just those."""
    expected, actual = (
        {name: name.partition("=")[2] for name in group if name.startswith(f"{prefix}=")}
        for group in (names, columns)
    )
    is_stacked = any(name.endswith("[t-1]") for name in expected)
    if expected == actual or is_stacked or not (actual or prefix in columns):
        return {}
    if actual:
        labels = np.array([*actual.values()])
        indicators = np.column_stack([columns[name] for name in actual])
        if not (indicators.sum(1) == 1).all():
            return {}  # they are not one-hot, so an absent one need not be 0
        codes = indicators.argmax(1)
    else:
        labels, codes = np.unique(np.asarray(columns[prefix], str), return_inverse=True)

    def get_key(label: str) -> str:
        return normalize_category(" ".join(unicodedata.normalize("NFKC", label).split()))

    keys = np.array([get_key(label) for label in labels], str)[codes]
    matched = {name: keys == get_key(label) for name, label in expected.items()}
    for row in np.flatnonzero(~np.any([*matched.values()], 0)):
        raise DataError(
            f"{prefix!r} is {str(labels[codes[row]])!r} in row {row} (counted from 0), but the "
            f"model was trained on the categories {[*expected.values()]}"
        )
    return matched
