#!/usr/bin/env python3
"""Compare the wall time of `open_data` with that of `pandas.read_csv`, on generated CSV files.

Usage: python scripts/benchmark_readers.py [ROW_COUNT ...]
"""

import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from icitris_learn import open_data

REPEAT_COUNT = 3


def generate_tables(row_count: int) -> Iterator[tuple[str, dict]]:
    """Yield a file name and its columns: three targets, four sensors and any others."""
    rng = np.random.default_rng(0)
    targets = {f"do_{name}": rng.binomial(1, 0.15, row_count) for name in "abc"}
    floats = {f"s{index}": rng.normal(size=row_count).round(5) for index in range(4)} | targets
    times = pa.array(np.datetime64("2026-01-01T00:00:00") + 60 * np.arange(row_count))
    modes = rng.choice(["idle", "run", "purge"], row_count)
    yield "floats.csv", floats
    yield "floats.csv.gz", floats
    yield "integers.csv", {f"s{i}": rng.integers(1024, size=row_count) for i in range(4)} | targets
    yield "iso-dates-and-category.csv", {"time": times, "mode": modes} | floats
    day_first = pyarrow.compute.strftime(times, "%d/%m/%Y %H:%M:%S")
    yield "day-first-dates.csv", {"time": day_first} | floats
    month_first = pyarrow.compute.strftime(times, "%m/%d/%Y %H:%M")
    unpadded = pyarrow.compute.replace_substring_regex(month_first, r"(^|[/ ])0", r"\1")
    yield "unpadded-dates.csv", {"time": unpadded} | floats
    fast_times = pa.array(np.datetime64("2026-01-01T00:00:00.000") + 20 * np.arange(row_count))
    milliseconds = pyarrow.compute.strftime(fast_times, "%d.%m.%Y %H:%M:%S")
    yield "dates-with-milliseconds.csv", {"time": milliseconds} | floats
    yield "times-of-day.csv", {"time": pyarrow.compute.strftime(times, "%H:%M:%S")} | floats


def write_csv(path: Path, columns: dict) -> None:
    with pa.output_stream(path) as stream:
        pyarrow.csv.write_csv(pa.table(columns), stream, pa.csv.WriteOptions(quoting_style="none"))


def measure_seconds(path: Path) -> np.ndarray:
    """Return the minimum wall times of `open_data` and `pandas.read_csv`, which take turns."""
    calls = (lambda: open_data(path), lambda: pd.read_csv(path))
    timers = [timeit.Timer(call) for call in calls]
    return np.min([[timer.timeit(1) for timer in timers] for _ in range(REPEAT_COUNT)], 0)


def main() -> None:
    for row_count in map(int, sys.argv[1:] or (150_000, 1_500_000)):
        for name, columns in generate_tables(row_count):
            with tempfile.TemporaryDirectory() as directory:
                write_csv(path := Path(directory, name), columns)
                seconds, pandas_seconds = measure_seconds(path)
            print(f"{row_count:>9,} {name:<27} {seconds:.3f} s {seconds / pandas_seconds:.2f}x")


if __name__ == "__main__":
    main()
