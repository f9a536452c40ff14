"""Columns of cells as numbers and labels."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from icitris_learn.errors import DataError
from icitris_learn.sensors import normalize_category

SAMPLE_ROW_COUNT = 100
MAX_CATEGORY_COUNT = 32
WORD_VALUES = (
    dict.fromkeys(("true", "yes", "on"), "1")
    | dict.fromkeys(("false", "no", "off"), "0")
    | dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none", "#div/0!", "#value!", "#num!"), "nan")
)
PLAIN_TEXT_PATTERN = r".*\d[:/].*|(?!nan|inf)[a-z]+"
GROUP_MARKS = {".": ",", ",": "."}  # the thousands separator for each decimal mark
NUMBER_PATTERNS = {
    point: rf"[-+]?((\d+|[1-9]\d?\d?([{group} '’]\d{{3}})+)(\{point}\d*)?|\{point}\d+)(e[-+]?\d+)?"
    "|[-+]?(nan|inf|infinity)"
    for point, group in GROUP_MARKS.items()
}


def create_cell_error(column: pd.Series, index: int | np.integer, problem: str) -> DataError:
    text = normalize_text(column.iloc[[index]]).iloc[0]
    location = f"{column.index.name} {column.index[index]}, column {column.name!r}"
    return DataError(f"{location} {f'holds {text[:40]!r}' if text else 'is empty'}{problem}")


def normalize_text(column: pd.Series) -> pd.Series:
    """Return the cells as trimmed NFKC text, with "" for an empty cell."""
    return column.astype("str").fillna("").str.normalize("NFKC").str.strip(' \t\r\n\0"')


def is_blank(column: pd.Series) -> np.ndarray:
    is_missing = np.asarray(column.array.isna())
    if column.dtype.kind != "O":
        return is_missing
    return is_missing | column.astype("str").str.isspace().to_numpy(bool)


def factorize_text(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's index into the sorted distinct normalized texts, and those texts."""
    raw_codes, raw_labels = pd.factorize(column, use_na_sentinel=False)
    codes, labels = pd.factorize(normalize_text(pd.Series(raw_labels)), sort=True)
    return codes[raw_codes], labels.to_numpy()


def factorize_categories(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """As `factorize_text`, but words that differ in case or a final period share one label."""
    codes, labels = factorize_text(column)
    keys = [normalize_category(label) for label in labels]
    codes_by_key = {keys[code]: code for code in np.argsort(-np.bincount(codes), stable=True)[::-1]}
    most_frequent = [codes_by_key[key] for key in keys]
    kept_codes, merged_codes = np.unique(most_frequent, return_inverse=True)
    return merged_codes[codes], labels[kept_codes]


def infer_type(column: pd.Series) -> pd.Series:
    """Return `column` as numbers, times or text. A float among text keeps its exact value."""
    if (column := column.infer_objects()).dtype == object:
        column = column.map(
            lambda cell: f"{cell:.17e}" if isinstance(cell, float | Decimal) else cell, "ignore"
        )
    return column if column.dtype.kind in "biufmM" else column.astype("str")


def detect_decimal_mark(columns: list[pd.Series], is_sample: bool = False) -> str:
    """Return the decimal mark that most numbers require, or "" if a sample does not show it."""
    columns = [column for column in columns if column.dtype == "str"]
    cells = pd.concat([*columns, pd.Series(dtype="str")], ignore_index=True)
    texts = _normalize_numbers(cells[cells.str.contains("[.,]")])
    fits_point, fits_comma = (
        texts.str.fullmatch(NUMBER_PATTERNS[decimal_mark]) for decimal_mark in ".,"
    )
    if (fits_point != fits_comma).any():
        return "." if fits_point.sum() >= fits_comma.sum() else ","
    if fits_point.any() and not is_sample:
        column_index, index = divmod(int(fits_point.idxmax()), len(columns[0]))
        problem = ", whose mark may separate decimals or thousands. Give --decimal . or --decimal ,"
        raise create_cell_error(columns[column_index], index, problem)
    return "" if is_sample else "."


def try_parse_numbers(column: pd.Series, decimal_mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the values, NaN where one is missing, and a mask of cells that are no number."""
    if column.dtype.kind in "biuf":
        column = column if isinstance(column.dtype, np.dtype) else column.astype(float)
        return column.to_numpy(), np.zeros(len(column), bool)
    codes, labels = pd.factorize(column, use_na_sentinel=False)
    texts = _normalize_numbers(pd.Series(labels)).replace(WORD_VALUES)
    is_number = texts.str.fullmatch(NUMBER_PATTERNS[decimal_mark])
    digits = texts.where(is_number).str.replace(f"[ '’{GROUP_MARKS[decimal_mark]}]", "", regex=True)
    numbers = np.asarray(pa.array(digits.str.replace(",", ".")).cast(pa.float64()))
    return numbers[codes], ~is_number.to_numpy()[codes]


def parse_numbers(column: pd.Series, decimal_mark: str, remedy: str) -> np.ndarray:
    values, is_invalid = try_parse_numbers(column, decimal_mark)
    if is_invalid.any():
        problem = f", which is not a number with the decimal mark {decimal_mark!r}. {remedy}"
        raise create_cell_error(column, is_invalid.argmax(), problem)
    return values


def is_text(column: pd.Series, decimal_mark: str) -> bool:
    """Return whether, in a sample, text outnumbers numerals or is a frequent one of few values."""
    if column.dtype.kind in "biufmM":
        return column.dtype.kind in "mM"
    column = column.dropna() if column.hasnans else column
    head = [text.lower() for text in column.iloc[:SAMPLE_ROW_COUNT].unique()]
    if head and all(re.fullmatch(PLAIN_TEXT_PATTERN, t) and t not in WORD_VALUES for t in head):
        return True  # a shortcut for times and plain words
    counts = column.iloc[:: 1 + len(column) // (10 * SAMPLE_ROW_COUNT)].value_counts()
    labels = _normalize_numbers(counts.index.to_series())
    is_number = labels.str.fullmatch(NUMBER_PATTERNS[decimal_mark])
    number_count = counts[is_number].sum()
    text_count = counts[~is_number & ~labels.isin(WORD_VALUES)].sum()
    is_category = len(counts) <= MAX_CATEGORY_COUNT and text_count >= max(10, number_count / 10)
    return bool(text_count > number_count or is_category)


def _normalize_numbers(column: pd.Series) -> pd.Series:
    """Return lower-case text in which a negative number has a leading hyphen."""
    texts = normalize_text(column).str.lower().str.replace("−", "-")
    return texts.str.replace(r"^\((\d.*)\)$|^(\d.*)-$", r"-\1\2", regex=True)
