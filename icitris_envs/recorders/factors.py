"""The user's own ground truth: from the result of a `factors` function to rows of columns."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from icitris_envs.errors import InputError

FactorFunction = Callable[[dict[str, Any]], Mapping[str, Any]]
"""From an `info` to named numbers or vectors; for a vector environment, all batched."""


class _AccessLog(dict[str, Any]):
    """An `info` that records the keys which are read from it."""

    def __init__(self, info: dict[str, Any]) -> None:
        super().__init__(info)
        self.read_keys: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return super().__getitem__(key)


def compute_factors(
    function: FactorFunction, info: dict[str, Any], batch: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Return one float64 array of shape `batch` for each column. A vector gives `name_0`, ...

    A sub-environment whose `info` lacks an entry that `function` reads gets NaN.
    """
    logged_info = _AccessLog(info)
    factors = function(logged_info)
    is_reported = np.ones(batch, bool)
    for key in logged_info.read_keys if batch else ():
        is_reported &= info.get(f"_{key}", True)
    columns = {}
    try:
        for name, value in factors.items():
            values = np.array(value, float)
            if values.shape[: len(batch)] != batch:
                raise ValueError(f"{name} has shape {values.shape}, for {batch[0]} environments")
            parts = np.moveaxis(values.reshape(*batch, -1), -1, 0)
            for index, part in enumerate(parts):
                column = f"{name}_{index}" if len(parts) > 1 else str(name)
                if column in columns:
                    raise ValueError(f"the column {column} is repeated")
                columns[column] = np.where(is_reported, part, np.nan)
        if not columns:
            raise ValueError("it is empty")
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"`factors` must return a dictionary of numbers or vectors, but returned "
            f"{reprlib.repr(factors)} ({error})"
        ) from None
    return columns
