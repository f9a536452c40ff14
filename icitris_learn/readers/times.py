"""Columns of dates, times of day and durations, as seconds."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from icitris_learn.readers.values import SAMPLE_ROW_COUNT, normalize_text

DAY_SECONDS = 86_400
TIME_PATTERN = (
    r"(?i)\d([-/.]\d+[-/.]|:\d|[- ][a-z]{3,9},?[- ])\d|^[a-z]{3,9} \d+,? \d{4}|^\d{4}-\d\d$"
    r"|^\d{8}[-T_ ]\d{6}"
)
PACKED_DATE_FORMATS = (
    *("%Y%m", "%Y%j", "%Y%m%d", "%y%m%d", "%d%m%Y", "%m%d%Y"),
    *("%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M%S"),
)
PACKED_TIME_FORMATS = "%H%M", "%H%M%S"


def parse_times(column: pd.Series) -> np.ndarray | None:
    """Return dates, durations or times of day in seconds, or None if `column` holds other text."""
    if column.dtype.kind in "mM":
        times = column.to_numpy(f"{column.dtype.kind}8[{getattr(column.array, 'unit', 'ns')}]")
        return (times - times[np.isnat(times).argmin()]) / np.timedelta64(1, "s")
    first = "".join(normalize_text((column.dropna() if column.hasnans else column).iloc[:1]))
    if not re.search(TIME_PATTERN, first):
        return None
    if re.search(r":\d\d,\d+$", first):
        column, first = column.str.replace(",", "."), first.replace(",", ".")
    if re.fullmatch(r"\d\d?:\d\d\.\d+", first):  # minutes and seconds
        column, first = "00:" + column.str.strip(), f"00:{first}"
    if re.match(r"\d\d?:\d\d", first):
        seconds = _parse_dates("1970-01-01 " + column.str.strip(), f"1970-01-01 {first}")
        if seconds is not None:
            return _unwrap_midnight(seconds)
    if re.match(r"\d+ days?|\d+:\d\d", first):  # elapsed time, which may exceed 24 hours
        with suppress(ValueError):
            return parse_times(pd.to_timedelta(column + ":00" * (first.count(":") == 1)))
    return _parse_dates(column, first)


def unpack_times(values: np.ndarray, time_formats: tuple[str, ...]) -> np.ndarray:
    """Return seconds if the digits of `values` spell times, as 20260131 does, and else `values`.

    One of `time_formats` must fit every value, with or without three digits of milliseconds, and
    make the steps more regular.
    """

    def parse_digits(packed: np.ndarray, time_format: str, scale: int) -> np.ndarray:
        whole, fraction = np.divmod(packed, scale)
        digits = pa.array(whole, from_pandas=True).cast(pa.int64()).cast(pa.string())
        digits = pc.ascii_lpad(
            digits, len(time_format.replace("%Y", "YYYY").replace("%j", "jjj")), "0"
        )
        seconds = _parse_with_arrow(digits, time_format) + fraction / scale
        return _unwrap_midnight(seconds) if time_format in PACKED_TIME_FORMATS else seconds

    def count_irregular_steps(times: np.ndarray) -> int:
        steps = (steps := np.diff(times.astype(float)))[abs(steps) > 0]
        return len(steps) and int((abs(steps - np.median(steps)) > np.median(steps) / 4).sum())

    candidates, sample = [values], values[_select_sample(len(values))]
    for time_format, scale in ((each, scale) for each in time_formats for scale in (1, 1000)):
        with suppress(ValueError), np.errstate(invalid="ignore"):
            if np.ptp(sample[np.isfinite(sample)] // scale) > 40:  # the least step at a carry
                parse_digits(sample, time_format, scale)
                candidates.append(parse_digits(values, time_format, scale))
    return min(candidates, key=count_irregular_steps) if candidates[1:] else values


def _select_sample(row_count: int) -> np.ndarray:
    return np.linspace(0, row_count - 1, min(row_count, SAMPLE_ROW_COUNT)).round().astype(int)


def _unwrap_midnight(seconds: np.ndarray) -> np.ndarray:
    """Add a day after each step back by over an hour."""
    return seconds + DAY_SECONDS * np.cumsum(np.diff(seconds, prepend=np.nan) < -3600)


def _parse_dates(column: pd.Series, first: str) -> np.ndarray | None:
    """Try parsers in order of speed. `first` is the first cell that is not empty."""
    for time_type in (pa.timestamp("us"), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):  # ISO
        with suppress(pa.ArrowInvalid):
            pa.scalar(first).cast(time_type)
            return parse_times(pa.array(column).cast(time_type).to_pandas())
    sample = pd.Series([*map(column.array.__getitem__, _select_sample(len(column)))], dtype="str")
    with warnings.catch_warnings(action="ignore"):
        time_formats = _guess_formats(first)
        for parse, candidates in (
            (_parse_with_arrow, time_formats),
            (_parse_with_pandas, time_formats),
            (_parse_with_pandas, ["month-first", "day-first"]),
        ):
            deviations = {}  # only steps are used, so the most regular field order is right
            for candidate in candidates:
                with suppress(ValueError, OverflowError):
                    deviations[candidate] = np.nanstd(np.diff(parse(sample, candidate)))
            for candidate in sorted(deviations, key=deviations.__getitem__):
                with suppress(ValueError, OverflowError):
                    return parse(column, candidate)
    return None


def _guess_formats(text: str) -> list[str]:
    """Return the `strptime` formats of `text`. pandas misses PM, short years and `_`."""
    if match := re.fullmatch(r"(?:19|20)\d\d" + r"(\D?)[0-5]\d" * 5 + r"(\.\d+)?", text):
        return ["%Y{}%m{}%d{}%H{}%M{}%S".format(*match.groups()) + ".%f" * bool(match[6])]
    text = re.sub(r"(?i)\d\d?(:[\d:.]+ ?)[AP]M", r"11\1AM", text)
    templates = {text: "%Y"}
    if match := re.fullmatch(r"(\d\d?[-/. ]\w+[-/. ])(\d\d\b.*)", text):
        templates = {f"{match[1]}20{match[2]}": "%y", f"20{text}": "%y"}
    time_formats = (
        (guess_datetime_format(template, day_first) or "").replace("%Y", year)
        for template, year in templates.items()
        for day_first in (False, True)
    )
    return [*dict.fromkeys(filter(None, time_formats))]


def _parse_with_arrow(column: pd.Series | pa.Array, time_format: str) -> np.ndarray:
    """Return seconds. Arrow has no `%f`, so a final fraction is parsed as a number."""
    texts, fraction = pa.array(column), np.zeros(1)
    if time_format.endswith(".%f"):
        parts = pc.split_pattern(texts, ".", max_splits=1, reverse=True)
        texts, digits = pc.list_element(parts, 0), pc.list_element(parts, 1)
        fraction = np.asarray(pc.binary_replace_slice(digits, 0, 0, ".").cast(pa.float64()))
    times = pc.strptime(texts, time_format.removesuffix(".%f"), "s")
    return np.asarray(times.cast(pa.int64()), float) + fraction


def _parse_with_pandas(column: pd.Series, time_format: str) -> np.ndarray:
    """Return seconds. A `time_format` that names only a field order lets each cell differ."""
    options = {"format": time_format if "%" in time_format else "mixed", "utc": True}
    times = pd.to_datetime(normalize_text(column), dayfirst=time_format == "day-first", **options)
    return (times - times.min()).dt.total_seconds().to_numpy()
