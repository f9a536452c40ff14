"""A CSV, xlsx or Parquet file, or a DataFrame, as a DataFrame of unconverted cells."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from isal import igzip

from icitris_learn.errors import DataError
from icitris_learn.limits import MAX_FRAMES, require_supported_counts
from icitris_learn.readers.arrays import report_decoding_errors
from icitris_learn.readers.columns import name_columns, score_header
from icitris_learn.readers.options import FileOptions
from icitris_learn.readers.values import SAMPLE_ROW_COUNT, detect_decimal_mark

MAX_HEADER_LINE = 50
CHUNK_BYTES = 2**20
MAX_LINE_BYTES = 2**23
# Inferred types that pandas would hold as Python objects. The cast of bytes validates UTF-8.
CONVERTED_TYPES = {
    pa.null(): pa.float64(),
    pa.date32(): pa.timestamp("s"),
    pa.time32("s"): pa.string(),
    pa.binary(): pa.string(),
}


def load_cells(source: Path | pd.DataFrame, options: FileOptions) -> tuple[pd.DataFrame, str]:
    """Return the cells below the header, indexed by line or row, and the decimal mark or ""."""
    if isinstance(source, pd.DataFrame):
        require_supported_counts(frames=len(source))
        header = [name if name != "" else None for name in (*source.index.names, *source.columns)]
        cells = source.reset_index(allow_duplicates=True).rename_axis("row")
        return cells.set_axis(name_columns(header, options), axis=1), ""
    readers = {".xlsx": _read_workbook, ".parquet": _read_parquet}
    with report_decoding_errors("it"):
        return readers.get(source.suffix.lower(), _read_csv)(source, options)


def _read_parquet(path: Path, options: FileOptions) -> tuple[pd.DataFrame, str]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        require_supported_counts(frames=file.metadata.num_rows)
        name_columns(file.schema_arrow.names, options)  # checks the limits before reading
        return load_cells(file.read().to_pandas(), options)


def _read_workbook(path: Path, options: FileOptions) -> tuple[pd.DataFrame, str]:
    import openpyxl  # takes 0.2 s, which other formats do not need

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        tables = {}
        for sheet in (s for s in workbook.worksheets if options.sheet in (None, s.title)):
            sheet.reset_dimensions()  # some writers store a wrong size
            rows = enumerate(islice(sheet.values, MAX_HEADER_LINE), 1)
            line, header = max(rows, key=lambda r: score_header(r[1], options), default=(0, ()))
            if score_header(header, options) > (0, 0, 0):
                tables[sheet.title] = line + 1, header
        if len(tables) != 1:
            raise DataError(
                f"{len(tables)} of the sheets {workbook.sheetnames} have a header with a target "
                f"column {options.target_prefix}NAME; give --sheet or --target-prefix"
            )
        [(title, (line, header))] = tables.items()
        names = name_columns(header, options)
        body = workbook[title].iter_rows(line, max_col=len(names), values_only=True)
        cells = pd.DataFrame(body, columns=names, dtype=object)
    return cells.set_axis(pd.RangeIndex(line, line + len(cells), name="row")), ""


def _read_csv(path: Path, options: FileOptions) -> tuple[pd.DataFrame, str]:
    """Parse the file as it is if each line is one complete record, and else a normalized copy."""
    is_gzip = path.suffix.lower() == ".gz"
    file: Any
    with (igzip.open if is_gzip else open)(path, "rb") as file:
        head = (file.read(CHUNK_BYTES) + file.readline(MAX_LINE_BYTES)).splitlines(keepends=True)
        header, header_line, delimiter = _find_header(head[:MAX_HEADER_LINE], options)
        first_line = header_line - "".join(header).count("\n")
        _require_closed_quotes(header, max(first_line, 1), delimiter, len(header))
        names = name_columns(header, options)
        offset = file.seek(sum(map(len, head[:header_line])))
        line_count = _count_lines(file)
        sample = head[header_line : header_line + SAMPLE_ROW_COUNT]
        decimal_mark = options.decimal or _detect_sample_mark(sample, delimiter)

        def open_records() -> pa.NativeFile:
            stream = pa.input_stream(path, "gzip" if is_gzip else None)
            stream.read(offset)
            return stream

        with suppress(pa.ArrowInvalid):
            cells = _parse_records(open_records, names, delimiter, decimal_mark, has_newlines=False)
            if len(cells) == line_count:
                return cells.set_axis((cells.index + header_line + 1).rename("line")), decimal_mark
        file.seek(offset)
        lines, records = _normalize_records(file, header, header_line, delimiter)
    if not lines:
        return pd.DataFrame(columns=names), decimal_mark
    cells = _parse_records(lambda: records, names, delimiter, decimal_mark, has_newlines=True)
    return cells.set_axis(pd.Index(lines, name="line")), decimal_mark


def _count_lines(file: Any) -> int:
    """Return the line count, unless it or a line's length exceeds the limit."""
    line_count, line_bytes, chunk = 0, 0, b""
    for chunk in iter(lambda: file.read(CHUNK_BYTES), b""):
        count = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == 10)) or chunk.count(b"\r")
        line_count, line_bytes = line_count + count, 0 if count else line_bytes + len(chunk)
        if line_count > MAX_FRAMES or line_bytes > MAX_LINE_BYTES:
            raise DataError(
                f"it exceeds the limit of {MAX_FRAMES:,} rows, or of {MAX_LINE_BYTES:,} bytes in "
                "one; remove rows or columns"
            )
    return line_count + (not chunk.endswith((b"\r", b"\n")))


def _find_header(lines: list[bytes], options: FileOptions) -> tuple[list[str], int, str]:
    """Return the best header's cells, its last line number and its delimiter."""
    candidates: list[tuple[list[str], int, str]] = [([], 0, ",")]
    for delimiter in (d for d in ",;\t|" if d == "," or d.encode() in b"".join(lines)):
        # `numpy.savetxt` writes the header as a comment.
        text = (line.decode("utf-8-sig").removeprefix("#") for line in lines)
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # with a wrong delimiter, a cell can exceed the size limit
            for row in reader:
                candidates.append((row, reader.line_num, delimiter))
    return max(candidates, key=lambda candidate: score_header(candidate[0], options))


def _detect_sample_mark(lines: list[bytes], delimiter: str) -> str:
    """Return the decimal mark that `lines` show, or "" if they leave it open."""
    rows = csv.reader(map(bytes.decode, lines), delimiter=delimiter, skipinitialspace=True)
    cells = [*chain.from_iterable(rows)]
    if delimiter == "," and not any("," in cell for cell in cells):
        return "."
    return detect_decimal_mark([pd.Series(cells, dtype="str")], is_sample=True)


def _parse_records(
    open_records: Callable[[], Any],
    names: list[str],
    delimiter: str,
    decimal_mark: str,
    has_newlines: bool,
) -> pd.DataFrame:
    """Return the cells. If `decimal_mark` is "", decimal numbers remain text."""
    # A record must fit in a block, and a short block has a fixed cost for each column.
    block_size = MAX_LINE_BYTES if has_newlines or len(names) > 100 else CHUNK_BYTES

    def read_columns(text_names: list[str]) -> pa.Table:
        return pyarrow.csv.read_csv(
            open_records(),
            pyarrow.csv.ReadOptions(block_size=block_size, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=has_newlines, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(text_names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=decimal_mark or ".",
            ),
        )

    table = read_columns([])
    if not decimal_mark and (floats := [f.name for f in table.schema if f.type == pa.float64()]):
        table = read_columns(floats)
    schema = pa.schema((f.name, CONVERTED_TYPES.get(f.type, f.type)) for f in table.schema)
    table = table.cast(schema)
    return table.to_pandas(split_blocks=True, self_destruct=True, use_threads=False)


def _normalize_records(
    file: Any, header: Sequence[str], header_line: int, delimiter: str
) -> tuple[list[int], pa.Buffer]:
    """Return each record's line number, and the records with exactly the header's cell count."""
    min_count = max(index for index, name in enumerate(header, 1) if name.strip())
    repaired = _remove_unclosed_quotes(io.TextIOWrapper(file, "utf-8"), delimiter, min_count)
    reader = csv.reader(repaired, delimiter=delimiter, skipinitialspace=True)
    output = io.TextIOWrapper(pa.BufferOutputStream(), "utf-8", newline="")
    writer, lines, next_line = csv.writer(output, delimiter=delimiter), [], header_line + 1
    for row in reader:
        line, next_line = next_line, header_line + reader.line_num + 1
        if len(row) < 2 and not re.search(r"\w", "".join(row)):
            row = [""] * len(header)
        if next_line > line + 1:
            _require_closed_quotes(row, line, delimiter, min_count)
        if len(row) < min_count or any(map(str.strip, row[len(header) :])):
            raise DataError(
                f"line {line} has {len(row)} cells, but the header has {min_count}. Complete or "
                f"remove that line, and quote any cell that holds {delimiter!r}"
            )
        writer.writerow(row[: len(header)] + [""] * (len(header) - len(row)))
        lines.append(line)
    return lines, output.detach().getvalue()


def _require_closed_quotes(row: list[str], line: int, delimiter: str, cell_count: int) -> None:
    if any("\n" in cell and cell.count(delimiter) >= cell_count for cell in row):
        raise DataError(f"line {line} opens a quote that spans other rows; close or remove it")


def _remove_unclosed_quotes(lines: Iterable[str], delimiter: str, cell_count: int) -> Iterator[str]:
    """A quote is unclosed, not a multi-line cell, if its line and the next are complete rows."""
    opening_quote, is_quoted = rf'(^|[{delimiter}]) *"(?=[^"]*$)', False
    for line, next_line in pairwise(chain(lines, [delimiter * cell_count])):
        if line.count('"') % 2:
            if is_quoted or min(line.count(delimiter), next_line.count(delimiter)) < cell_count - 1:
                is_quoted = not is_quoted
            else:
                line = re.sub(opening_quote, r"\1", line)
        yield line
