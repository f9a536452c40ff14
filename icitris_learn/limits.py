"""The sizes that the learner supports. Readers test them before they read a whole file."""

import math

import numpy as np
from numpy.typing import ArrayLike

from icitris_learn.errors import DataError

MAX_FRAMES, MAX_VARIABLES = 10_000_000, 32
MAX_IMAGE_VALUES, MAX_CHANNELS, MAX_SENSORS = 2**20, 16, 2**14
MAX_ACTION_VALUES = 256


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3)


def to_unmasked_array(values: ArrayLike, name: str) -> np.ndarray:
    """As `np.asarray`, which would expose whatever lies under a masked array's mask."""
    parts = values if isinstance(values, list | tuple) else [values]
    if any(map(np.ma.is_masked, parts)):
        mask = np.atleast_1d(np.ma.getmaskarray(np.ma.asarray(values)))
        row, *position = np.unravel_index(mask.argmax(), mask.shape)
        location = f"row {row}" + (f", column {position[0]}" if len(position) == 1 else "")
        raise DataError(
            f"the {name} have masked values, first at {location} (counted from 0); fill them in, "
            "or remove those rows and start a new episode after each gap"
        )
    return np.asarray(values)


def require_supported_counts(frames: int = 0, variables: int = 0) -> None:
    for count, most, what in (
        (frames, MAX_FRAMES, "frames"),
        (variables, MAX_VARIABLES, "variables"),
    ):
        if count > most:
            raise DataError(f"the data have {count:,} {what}; reduce them to {most:,} or fewer")


def require_supported_observation(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise DataError(
            f"the observations are {dtype}, not plain numbers; give numbers, or record them "
            "through gymnasium.wrappers.FlattenObservation"
        )
    too_deep = len(shape) == 3 and shape[2] > MAX_CHANNELS
    most = MAX_IMAGE_VALUES if is_image(shape) else MAX_SENSORS
    if too_deep or not 0 < math.prod(shape) <= most:
        raise DataError(
            f"observations of shape {shape} are not supported. Give images as (height, width, "
            f"channels), with at most {MAX_CHANNELS} channels, stacked ones included, and "
            f"{MAX_IMAGE_VALUES:,} values (icitris_learn.shrink makes them smaller), or else "
            f"1 to {MAX_SENSORS:,} numbers"
        )
