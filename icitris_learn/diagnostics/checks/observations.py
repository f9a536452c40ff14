"""Checks of the observations alone."""

import math
from collections.abc import Iterator

import numpy as np

from icitris_learn.data import TransitionDataset, get_chunk_size
from icitris_learn.diagnostics.checks.findings import Finding, format_names
from icitris_learn.limits import is_image
from icitris_learn.outliers import find_outliers, sample_sensor_rows

MAX_IMAGE_VALUES_READ = 2**24
MIN_IMAGES_READ = 64
MIN_RELATIVE_RANGE = 1e-4
GAP_REMEDY = "Fill them in, or remove those rows and start a new episode after each gap"

# Magnitudes that loggers write for a missing reading: nines, and the limits of integer types.
NINES = [round(10**digits - step, 3) for digits in range(2, 11) for step in (1, 0.1, 0.01, 0.001)]
INTEGER_LIMITS = [2**bits - step for bits in (7, 8, 15, 16, 31, 32, 63) for step in (0, 1)]
SENTINELS = np.array([*NINES, *INTEGER_LIMITS, 999.25, 3276.7, 3276.8, 6553.5], float)
MIN_FILL_VALUE = 1e15  # such as netCDF's 9.97e36
# A sentinel's distance from the other readings, in multiples of their range.
MIN_GAP = 0.5
MIN_SMALL_SENTINEL_GAP = 5.0
MAX_SMALL_SENTINEL = 256


def check_observations(data: TransitionDataset) -> Iterator[Finding]:
    """Sensors are read whole, and large sets of images are sampled."""
    shape, size = data.observation_shape, math.prod(data.observation_shape)
    count = max(MIN_IMAGES_READ, MAX_IMAGE_VALUES_READ // size) if is_image(shape) else math.inf
    frames = data.get_evenly_spaced_frames(int(min(count, data.frame_count)))
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    for indices, rows in _iterate_rows(data, frames):
        if rows.dtype.kind == "f" and (is_missing := ~(abs(rows) <= np.finfo("f4").max)).any():
            row, column = np.argwhere(is_missing)[0]
            names = () if is_image(shape) else _get_names(data, np.flatnonzero(is_missing.any(0)))
            cause = (
                f"there are missing, NaN or infinite values in "
                f"{format_names(names or ['the images'])}, first "
                f"{_format_location(data, indices[row], column)}"
            )
            yield Finding("error", "missing_values", names, cause, GAP_REMEDY)
            return
        low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))

    is_constant = low == high
    if is_constant.all():
        cause = "the observations never change, so there is nothing to learn from them"
        yield Finding("error", "constant_observations", (), cause, "Check the camera or sensors")
    elif not is_image(shape):
        if names := _get_names(data, np.flatnonzero(is_constant)):
            cause = f"the readings of {format_names(names)} never change"
            remedy = "Training ignores them; check the sensors if they should vary"
            yield Finding("note", "constant_sensors", names, cause, remedy)
        yield from _check_precision(data, low, high)
        yield from [*_check_sentinels(data, low, high)] or _check_outliers(data)


def _check_precision(
    data: TransitionDataset, low: np.ndarray, high: np.ndarray
) -> Iterator[Finding]:
    is_too_fine = (low < high) & (high - low < MIN_RELATIVE_RANGE * np.maximum(-low, high))
    if is_too_fine.any() and not np.can_cast(data.observation_dtype, np.float32):
        names, first = _get_names(data, np.flatnonzero(is_too_fine)), is_too_fine.argmax()
        cause = (
            f"the readings of {format_names(names)} vary too finely for float32, such as by "
            f"{high[first] - low[first]:.3g} around {low[first]:.6g}"
        )
        yield Finding("error", "too_fine", names, cause, "From each, subtract its mean")


def _check_sentinels(
    data: TransitionDataset, low: np.ndarray, high: np.ndarray
) -> Iterator[Finding]:
    """A sentinel is a customary code for a missing value, far from a column's other readings."""
    columns = np.flatnonzero(_is_sentinel(low) | _is_sentinel(high))
    if not len(columns):
        return
    sample, sentinels = sample_sensor_rows(data), {}
    for column in columns:
        readings = sample[~_is_sentinel(sample[:, column]), column]
        if not len(readings) or readings.min() == readings.max():  # a switch, such as 0 or 255
            continue
        bottom, top = np.quantile(readings, (0.001, 0.999))
        for value, gap in ((low[column], bottom - low[column]), (high[column], high[column] - top)):
            min_gap = MIN_SMALL_SENTINEL_GAP if abs(value) <= MAX_SMALL_SENTINEL else MIN_GAP
            is_isolated = not (abs(readings - value) < gap / 2).any()
            if _is_sentinel(value) and is_isolated and gap > min_gap * (top - bottom) > 0:
                sentinels[column] = value
    if not sentinels:
        return
    (column, value), names = next(iter(sentinels.items())), _get_names(data, np.array([*sentinels]))
    chunks = _iterate_rows(data, np.arange(data.frame_count))
    matches = np.concatenate([indices[rows[:, column] == value] for indices, rows in chunks])
    cause = (
        f"the readings of {format_names(names)} hold a code for a missing value: {value:.10g} in "
        f"{len(matches):,} of {data.frame_count:,} rows, first "
        f"{_format_location(data, matches[0], int(column))}"
    )
    remedy = f"{GAP_REMEDY}. If they are real readings, train with --force (force=True)"
    yield Finding("error", "sentinel_values", names, cause, remedy)


def _is_sentinel(values: np.ndarray) -> np.ndarray:
    """Compare in float32, which may have been the logger's precision."""
    magnitudes = np.abs(values).astype(np.float32)
    return np.isin(magnitudes, SENTINELS.astype(np.float32)) | (magnitudes >= MIN_FILL_VALUE)


def _check_outliers(data: TransitionDataset) -> Iterator[Finding]:
    if len(frames := np.flatnonzero(find_outliers(data))):
        cause = (
            f"{len(frames):,} of {data.frame_count:,} rows lie far from all others, first "
            f"{_format_location(data, frames[0])}"
        )
        yield Finding("note", "outliers", (), cause, "Training leaves out such rows")


def _iterate_rows(
    data: TransitionDataset, frames: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield chunks of the indices in `frames`, with their flattened observations."""
    size = get_chunk_size(data.observation_shape)
    for indices in np.split(frames, range(size, len(frames), size)):
        yield indices, data.read(indices).reshape(len(indices), -1)


def _format_location(data: TransitionDataset, frame: int, column: int | None = None) -> str:
    location = f"in row {frame + 1} of the data (index {frame})"
    if column is None or is_image(data.observation_shape):
        return location
    return f"{location}, in {_get_names(data, np.array([column]))[0]}"


def _get_names(data: TransitionDataset, columns: np.ndarray) -> tuple[str, ...]:
    names = data.observation_names
    return tuple(names[i] if names else f"column {i}" for i in columns)
