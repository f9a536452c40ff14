"""Which file of an image directory belongs to each row of its table."""

import re
import statistics
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise, zip_longest
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from icitris_learn.errors import DataError
from icitris_learn.readers.columns import EPISODE, UNDECIDED, UNNAMED
from icitris_learn.readers.table import Table
from icitris_learn.readers.values import create_cell_error

IMAGE_SUFFIXES = ".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"
# A minus sign begins a name or follows `_` or `=`. A number with two points is a date or a version.
DECIMAL_PATTERN = r"((?:(?<![^_=])-)?(?:(?<!\d\.)\d+(?:[.,p]\d+)?(?:e[-+]\d\d?)?(?!\.?\d)|\d+))"
# `1.25`, `1_25` or `1s25`, which is one decimal number or two integers. `1_2_3` has two such pairs.
PAIR_PATTERN = (
    r"(?<!\d)(?<!\d[.,p])(?<!e[-+])((?:(?<![^_=])-)?\d+)([-_.,ps])(?=(\d+)(?![.,p]?\d|e[-+]))"
)
YEAR_LAST_PATTERN = r"(?<![\d.])(\d\d)[-._](\d\d[-._]20\d\d)(?!\d)"
FILE_COLUMN_PATTERN = "(?i)image|img|file|frame|path|photo|picture|name"


def iterate_image_files(directory: Path) -> Iterator[Path]:
    """Yield the relative paths of all images but hidden ones, subdirectories included."""
    files = (
        p.relative_to(directory) for p in directory.rglob("*") if p.suffix.lower() in IMAGE_SUFFIXES
    )
    return (file for file in files if not any(part.startswith(".") for part in file.parts))


def order_images(directory: Path, table: Table) -> list[Path]:
    """Return the images that a column lists, or else all of them in natural order."""
    names = [file.as_posix() for file in iterate_image_files(directory)]
    separators = _infer_separators(names)
    index = _FileIndex(directory, names, separators.replace("?", "_"))
    if listed := _find_listed_files(index, table):
        return listed
    dates = {date for name in names for date in re.findall(YEAR_LAST_PATTERN, name)}
    if len({month_and_year for _, month_and_year in dates}) > 1:
        raise DataError(
            f"the image names in {directory} hold dates whose day may precede or follow the month; "
            "add a column that lists each row's image"
        )
    as_decimals = separators.replace("?", ".")
    if "?" in separators and _FileIndex(directory, names, as_decimals).files != index.files:
        raise DataError(
            f"image names such as {max(names, key=len)!r} in {directory} may hold one decimal "
            "number or two integers; add a column that lists each row's image"
        )
    for column in table.select_columns(EPISODE):  # its labels may name the subdirectories
        ranks = {label: rank for rank, label in enumerate(column.astype("str").unique())}
        if {file.parent.name for file in index.files} == ranks.keys():
            return sorted(index.files, key=lambda file: ranks[file.parent.name])
    return index.files


def _infer_separators(names: list[str]) -> str:
    """Return `_infer_separator` of the last pair of numbers in `names`, the one before, etc."""
    positions = zip_longest(*(re.findall(PAIR_PATTERN, name.lower())[::-1] for name in names))
    return "".join(_infer_separator({*filter(None, pairs)}) for pairs in positions)


def _infer_separator(pairs: set[tuple[str, str, str]]) -> str:
    """Return "." if `pairs` are decimal numbers, "_" if they are integers, and "?" if ambiguous.

    Both give one order unless the second parts differ in length. Then fractions have no trailing
    zeros, and integers have no leading ones beyond a common width. If both or neither fit, a point
    is a decimal point, and for other separators one reading must give regular steps.
    """
    endings = {digits for *_, digits in pairs}
    widths = {*map(len, endings)}
    has_point = any(separator not in "-_s" for _, separator, _ in pairs)
    if len(widths) == 1:
        return "." if has_point or any(whole[0] == "-" for whole, *_ in pairs) else "_"
    is_decimal = not any(digits[-1] == "0" for digits in endings - {"0"})
    is_integer = not any(len(digits) > min(widths) and digits[0] == "0" for digits in endings)
    if is_decimal == is_integer:
        if has_point:
            return "."
        decimals = sorted(Decimal(f"{whole}.{digits}") for whole, _, digits in pairs)
        integers = sorted((int(whole), int(digits)) for whole, _, digits in pairs)
        is_decimal = _is_regular([b - a for a, b in pairwise(decimals)])
        is_integer = _is_regular([b[1] - a[1] for a, b in pairwise(integers) if a[0] == b[0]])
    return "?" if is_decimal == is_integer else "." if is_decimal else "_"


def _is_regular(steps: list) -> bool:
    """Return whether most `steps`, and at least two, are within a tenth of their median."""
    median = statistics.median(steps or [0])
    return sum(abs(step - median) <= median / 10 for step in steps) >= max(2, 0.6 * len(steps))


class _FileIndex:
    """The sorted files, and a lookup by path, name, stem, or the only number in the stem."""

    def __init__(self, directory: Path, names: list[str], separators: str) -> None:
        self.directory, self._separators = directory, separators
        entries = sorted((_split_path(name, separators), directory / name) for name in names)
        self.files = [file for _, file in entries]
        self._aliases: dict[tuple, list[Path]] = {}
        for key, file in entries:
            for alias in {key, key[-1:], (("", *key[-1][1::2], ""),)}:
                self._aliases.setdefault(alias, []).append(file)

    def find_file(self, name: str) -> Path | None:
        if name.lower().endswith(IMAGE_SUFFIXES) and (self.directory / name).is_file():
            return self.directory / name
        key = _split_path(name.replace("\\", "/"), self._separators)
        suffixes = (key[start:] for start in range(len(key)))
        matches = next(filter(None, map(self._aliases.get, suffixes)), [])
        return matches[0] if len(matches) == 1 else None


def _find_listed_files(index: _FileIndex, table: Table) -> list[Path]:
    """Return the files that a column lists, or none. A column of full names takes precedence."""
    labels = [c for c in table.select_columns(EPISODE) if c.dtype == "str" and c.is_unique]
    columns = table.select_columns(UNDECIDED) + labels
    texts = [column.astype("str").fillna("").str.strip(" \t'\"") for column in columns]
    path_columns = [c for c in texts if c.str.lower().str.endswith(IMAGE_SUFFIXES).any()]
    listings = {}
    for column in path_columns or texts:
        files = [*map(index.find_file, column)] if path_columns else _resolve_stems(index, column)
        if None in files:
            problem = f", which is not one image in {index.directory}; correct that row"
            raise create_cell_error(column, files.index(None), problem)
        if files:
            listings[column.name], table.roles[column.name] = [*filter(None, files)], "image file"
    if len({*map(tuple, listings.values())}) > 1:
        raise DataError(f"the columns {[*listings]} list different images; --ignore all but one")
    return next(iter(listings.values()), [])


def _resolve_stems(index: _FileIndex, column: pd.Series) -> list[Path | None]:
    """Return each row's file, or an empty list if `column` has another meaning."""
    is_likely = re.search(FILE_COLUMN_PATTERN, column.name) or column.str.match("[a-zA-Z]").all()
    if not column.is_unique or (column.name.startswith(UNNAMED) and not is_likely):
        return []
    if not (is_likely or all(map(index.find_file, column))):
        return []
    files = [*map(index.find_file, column)]
    found = [*filter(None, files)]
    is_in_order = found == [*filter({*found}.__contains__, index.files)]
    # A frame counter may begin at another number than the names do.
    is_counter = is_in_order and (len(files) == len(index.files) or not is_likely)
    return [] if is_counter or len(found) <= len(files) / 2 else files


def _split_path(path: str, separators: str) -> tuple:
    """Return a key in which numbers compare by value, without letter case and image suffix."""
    path = normalize("NFC", path).lower()
    stem = path.rpartition(".")[0] if path.endswith(IMAGE_SUFFIXES) else path
    for pair, separator in zip([*re.finditer(PAIR_PATTERN, stem)][::-1], separators, strict=False):
        stem = stem[: pair.start(2)] + separator + stem[pair.end(2) :]
    parts = (re.split(DECIMAL_PATTERN, part) for part in stem.split("/"))
    return tuple(
        tuple(Decimal(re.sub("[,p]", ".", s)) if i % 2 else s for i, s in enumerate(tokens))
        for tokens in parts
    )
