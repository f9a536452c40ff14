"""Which columns are clocks or indices, and where they have gaps."""

import re

import numpy as np
import pandas as pd

from icitris_learn.readers import times
from icitris_learn.readers.columns import ROLE_REMEDY, UNNAMED, split_words
from icitris_learn.readers.values import MAX_CATEGORY_COUNT, SAMPLE_ROW_COUNT, create_cell_error

# These match the lower-case words of a name: `sim time ms` or `frame id`, but not `frame temp`.
CLOCK_NAME_PATTERN = (
    r"^(time|timestamps?|date|datetime|elapsed)\b"
    r"|\b(t|time(stamp|step)?s?|date(time)?|steps?|frames?|index|idx|row|tick|elapsed|trial"
    r"|seq(uence)?)( ([mun]?s|secs?|seconds|min|h|utc|id|no|nr|num|number|count(er)?))?$"
)
COUNTER_NAME_PATTERN = (
    r"\b((time)?steps?|frames?|index|idx|row|seq|trial|sample|id|no|nr|num|number|count(er)?)$"
)
MIN_RISE_COUNT = 20  # a sensor may rise a few times in a row by chance
MIN_DOUBLE_STEP_COUNT = 10  # fewer may be evenly spaced by chance


def has_clock_name(name: str) -> bool:
    return bool(re.search(CLOCK_NAME_PATTERN, split_words(name))) or name.startswith(UNNAMED)


def is_counter(column: pd.Series) -> bool:
    """Return whether `column`, if it is a clock, counts rows and so cannot be rounded."""
    is_index = column.name.startswith(UNNAMED) and column.dtype.kind in "iuf"
    return is_index or bool(re.search(COUNTER_NAME_PATTERN, split_words(column.name)))


def find_clock_gaps(
    column: pd.Series,
    values: np.ndarray | None,
    starts: np.ndarray,
    known_gaps: np.ndarray,
    holds_times: bool,
) -> np.ndarray | None:
    """Return (N,) bool, true after each gap, or None if `column` is no clock or index.

    A clock holds times, or rises on every step, or has a fixed step in nine rows of ten, or is
    named like a clock and never falls.

    Args:
        column: The cells.
        values: Their numbers, or their seconds if `holds_times`. None for other text.
        starts: (N,) true where an episode starts.
        known_gaps: (N,) the gaps of other clocks.
        holds_times: The cells are dates, times of day or durations.

    Raises:
        DataError: Rows are out of order, episodes are not marked, or the gaps are ambiguous.
    """
    if values is None or (column.dtype == "str" and holds_times and _resembles_categories(column)):
        return None
    is_named = holds_times or has_clock_name(column.name)
    first_steps = np.diff(values[:SAMPLE_ROW_COUNT].astype(float))[~starts[1:SAMPLE_ROW_COUNT]]
    if not is_named and (first_steps <= 0).sum() > len(first_steps) / 10:
        return None
    if not holds_times and values.dtype != bool:
        time_formats = () if is_counter(column) else times.PACKED_TIME_FORMATS
        values = times.unpack_times(values, times.PACKED_DATE_FORMATS + time_formats)
    all_steps = np.diff(values.astype(float, copy=False), prepend=np.nan)
    if is_named and len(values) > 1 and all_steps[1] > 0 and (all_steps[1:] == all_steps[1]).all():
        return np.zeros_like(starts)  # the usual case, in one pass
    is_step = ~starts & np.isfinite(all_steps)
    steps = all_steps[is_step]
    rises, fall_count = steps[steps > 0], int(np.count_nonzero(steps < 0))
    if not is_named and len(rises) < MIN_RISE_COUNT:
        return None
    if not is_named and len(rises) < len(steps):
        fixed_step_fraction = np.isclose(steps, np.median(rises), rtol=0.01, atol=0).mean()
        if fixed_step_fraction <= 0.9:
            return None
    if fall_count:
        # `T` may be a temperature, which has no fixed step and does not keep one direction.
        has_fixed_step = (tick := np.median(steps)) and np.isclose(steps, tick).mean() > 0.6
        is_permutation = len(steps) >= MIN_RISE_COUNT and (np.diff(np.sort(values)) == 1).all()
        is_monotonic = max(len(rises), fall_count) > 0.98 * len(steps)
        if holds_times or has_fixed_step or is_permutation or is_monotonic:
            problem = ", so this clock goes back. Sort the rows by time, and label episodes. "
            index = ((all_steps < 0) & ~starts).argmax()
            raise create_cell_error(column, index, problem + ROLE_REMEDY)
    if fall_count or not len(rises):
        return (
            np.zeros_like(starts) if holds_times or (is_counter(column) and starts.all()) else None
        )
    period, max_step = _estimate_period(rises, is_named)
    gaps = ~starts & ~(all_steps <= max_step)
    if period and period != times.DAY_SECONDS and gaps.any() and not is_counter(column):
        ticks = np.where(is_step, (all_steps / period).round(), np.nan)
        if _is_rounded(column, ticks, period, known_gaps):
            gaps &= ticks != 2
    if len(rises) < len(steps) and gaps.any():
        gaps &= ~_find_packet_steps(np.where(is_step, all_steps, np.nan))
    return gaps


def _resembles_categories(column: pd.Series) -> bool:
    """Return whether a few times, such as the starts of shifts, repeat and return."""
    changes = np.diff(codes := pd.factorize(column.iloc[:SAMPLE_ROW_COUNT])[0])
    is_cyclic = codes.max() < MAX_CATEGORY_COUNT and (changes < 0).any() and (changes == 0).any()
    return is_cyclic and codes.min() == 0 and not has_clock_name(column.name)


def _estimate_period(rises: np.ndarray, is_named: bool) -> tuple[float | None, float]:
    """Return a clock's fixed period or None, and its largest step that is no gap."""
    sample = rises[np.random.default_rng(0).integers(len(rises), size=10_000)]
    sample = rises if len(rises) < len(sample) else sample
    period = np.median(sample[sample < 1.45 * np.quantile(sample, 0.1)])
    if np.mean(abs(sample / period - (sample / period).round()) < 0.25) > 0.9:
        return period, 1.51 * period  # 1.5 is no gap: a period of 2.1 rounds to 2 or 3
    median = np.median(sample)  # the clock has jitter, or no fixed period
    deviation = np.median(abs(sample - median))
    if not is_named and deviation > 0.3 * median:  # may be a cumulative sensor, such as an odometer
        return None, 20 * median
    return None, median + max(0.51 * median, 3 * deviation)


def _find_packet_steps(steps: np.ndarray) -> np.ndarray:
    """Return which `steps` are as long as the rows that share a value before or after them take.

    The samples of a packet often share its arrival time, and packets differ in size.
    """
    rows = np.flatnonzero(steps != 0)
    sizes = np.diff(rows, append=len(steps))
    is_explained, rows = np.zeros(len(steps), bool), rows[1:]
    for size in (sizes[:-1], sizes[1:]):
        ratios = steps[rows] / size
        ratios /= np.nanmedian(ratios)
        if np.mean(abs(ratios - 1) < 0.25) > 0.8:
            is_explained[rows] |= (size > 1) & (ratios < 1.25)
    return is_explained


def _is_rounded(column: pd.Series, ticks: np.ndarray, tick: float, known_gaps: np.ndarray) -> bool:
    """Return whether the steps of two `ticks` are due to rounding, as in 0, 1, 3, 4, 5, 7, 8."""
    double_rows = np.flatnonzero(ticks == 2)
    if known_gaps[double_rows].all():
        return False
    if len(double_rows) < max(MIN_DOUBLE_STEP_COUNT, (ticks == 0).sum() / 10):
        return False
    if not any(_is_steady(ticks[ticks <= limit]) for limit in (2, 3)):
        return False
    interval = np.median(intervals := np.diff(np.flatnonzero(ticks[ticks <= 2] == 2)))
    if interval == 1 or np.mean(intervals == interval) < 0.9:
        return True
    # Dropping every k-th row gives the same values as rounding to a decimal place or a minute.
    if tick == 60 or abs(np.log10(tick) - np.log10(tick).round()) < 1e-3:
        problem = (
            f", and this clock skips a tick every {interval:.0f} rows: either it is rounded, or "
            "rows are missing. If it is rounded, list it in --ignore; otherwise rename it `step`"
        )
        raise create_cell_error(column, double_rows[0], problem)
    return False


def _is_steady(ticks: np.ndarray) -> bool:
    """Return whether the sum of any W consecutive `ticks` varies by only about one tick.

    Rounding errors do not accumulate. With rows missing at random, the variance grows with W.
    """
    window, elapsed = max(1, int(min(len(ticks) / 3, 10 / (ticks.var() or 1)))), ticks.cumsum()
    return (elapsed[window:] - elapsed[:-window]).var() < max(0.3, 0.08 * window * ticks.var())
