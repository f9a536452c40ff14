"""A user's table, with one row for each time step."""

import logging
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from icitris_envs.store.buffer import Buffer
from icitris_learn.errors import DataError
from icitris_learn.readers import columns, episodes, times, values
from icitris_learn.readers.arrays import SUMMARIES, ReadSummary, from_arrays
from icitris_learn.readers.clocks import find_clock_gaps, has_clock_name, is_counter
from icitris_learn.readers.columns import (
    ACTION,
    CLOCK,
    EPISODE,
    IGNORED,
    SENSOR,
    TARGET,
    TRUTH,
    UNDECIDED,
    UNNAMED,
)
from icitris_learn.readers.options import FileOptions
from icitris_learn.readers.table_files import load_cells

logger = logging.getLogger(__name__)

NOTE_PATTERN = r"(?i)(note|comment|remark|description)s?"
NUMERAL_PATTERN = r"(?i)\s*([-+.,]*\d[\d.,e+-]*|true|false)\s*"
TOTAL_PATTERN = r"(?i)((grand )?totals?|sum|mean|average):?"
NUMBER_REMEDY = "Correct the cell, or leave the column out with --ignore"
TARGET_REMEDY = (
    "Write 1 or TRUE where the variable was intervened on, and 0 or FALSE elsewhere; if the column "
    "is a sensor, list it in --sensors"
)


class Table:
    """The data rows of a table, and each column's role. `parse` sets the attributes below.

    Args:
        source: A file or a DataFrame.
        options: How to read it.
        has_sensors: False for the targets of a video or an image directory.

    Attributes:
        targets: (N, K) the interventions that produced each row.
        actions: (N, A), or None.
        starts: (N,) true where no transition leads to a row.
        gaps: (N,) those of the `starts` that lie inside an episode.
        sensors: (N,) values by name.
    """

    def __init__(
        self, source: Path | pd.DataFrame, options: FileOptions, has_sensors: bool
    ) -> None:
        cells, decimal_mark = load_cells(source, options)
        self.options, self._has_sensors = options, has_sensors
        self._is_text: dict[Hashable, bool] = {}
        self._numbers: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.roles = columns.assign_roles(list(cells), options, has_sensors)
        self._positions = self._find_data_rows(cells)
        if not len(self._positions):
            raise DataError("there are no rows below the header; give one for each time step")
        self.row_count = len(self._positions)
        cells = cells if self.row_count == len(cells) else cells.iloc[self._positions]
        self.cells = {str(name): values.infer_type(column) for name, column in cells.items()}
        numeric = self.select_columns(TARGET, ACTION, SENSOR, UNDECIDED, TRUTH)
        self.decimal_mark = options.decimal or decimal_mark or values.detect_decimal_mark(numeric)

    def parse(self, known_starts: Sequence[int] = ()) -> None:
        """Convert the cells. The rows at `known_starts` begin an episode, whatever they hold."""
        for name, role in self.roles.items():
            if role in (TARGET, EPISODE) and self._contradicts_name(name):
                self.roles[name] = UNDECIDED
        episode_starts = episodes.find_episode_starts(self.cells, self.roles, self.row_count)
        episode_starts[list(known_starts)] = True
        self._parse_targets(episode_starts)
        self.gaps = self._parse_clocks(episode_starts) & ~episode_starts
        self._parse_sensors(episode_starts)
        self.starts = episode_starts | self.gaps
        if self.gaps.any():
            logger.warning("%d gaps in time; no transition spans them", self.gaps.sum())
        actions = [v for c in self.select_columns(ACTION) for v in self.convert_column(c).values()]
        self.actions = np.stack(actions, 1) if actions else None

    def select_columns(self, *roles: str) -> list[pd.Series]:
        return [self.cells[name] for name, role in self.roles.items() if role in roles]

    def convert_column(self, column: pd.Series, separator: str = "=") -> dict[str, np.ndarray]:
        """Return a column's numbers, or one indicator for each category of a text column."""
        name = str(column.name)
        if not self._holds_text(column):
            return {name: values.parse_numbers(column, self.decimal_mark, NUMBER_REMEDY)}
        codes, labels = values.factorize_categories(column)
        if len(labels) > min(values.MAX_CATEGORY_COUNT, max(2, len(codes) / 2)):
            problem = f", one of {len(labels):,} texts: too many for categories. {NUMBER_REMEDY}"
            raise values.create_cell_error(column, codes.argmax(), problem)
        self.roles[name] += f", categorical: {', '.join(map(repr, filter(None, labels)))}"
        missing = np.where(labels == "", np.nan, 0)[codes] if labels[0] == "" else False
        return {
            name + separator + label: (codes == code) + missing
            for code, label in enumerate(labels)
            if label
        }

    def _holds_text(self, column: pd.Series) -> bool:
        if column.name not in self._is_text:
            self._is_text[column.name] = values.is_text(column, self.decimal_mark)
        return self._is_text[column.name]

    def _parse_column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._numbers:
            self._numbers[name] = values.try_parse_numbers(self.cells[name], self.decimal_mark)
        return self._numbers[name]

    def _find_data_rows(self, cells: pd.DataFrame) -> np.ndarray:
        """Return the positions of all rows but empty ones, one of units and one of totals."""
        names = [name for name, role in self.roles.items() if role in (TARGET, ACTION)]
        others = [name for name, role in self.roles.items() if role not in (TARGET, ACTION)]
        sensors = [n for n in others if self.roles[n] != EPISODE and not has_clock_name(n)]
        is_empty = np.ones(len(cells), bool)  # a row with only a time and an episode is empty too
        for name in names + (sensors if sensors and self._has_sensors else others):
            if is_empty.any():
                is_empty &= values.is_blank(cells[name])
        rows = np.flatnonzero(~is_empty)
        if len(rows) < 3 or all(dtype.kind != "O" for dtype in cells.dtypes):
            return rows
        first, second, last = (cells.iloc[row].fillna("").tolist() for row in rows[[0, 1, -1]])

        def is_number(cell: object) -> bool:
            return bool(re.fullmatch(NUMERAL_PATTERN, str(cell)))

        has_units = not any(map(is_number, first)) and any(
            str(unit).strip() and is_number(cell) for unit, cell in zip(first, second, strict=True)
        )
        has_totals = any(
            re.fullmatch(TOTAL_PATTERN, str(cell).strip()) and (cells[name] == cell).sum() == 1
            for name, cell in zip(cells, last, strict=True)
        )
        return rows[int(has_units) : len(rows) - has_totals]

    def _contradicts_name(self, name: str) -> bool:
        """Return whether `DO_mg_L` holds measurements, not flags, or `trial` counts single rows."""
        if self.roles[name] == TARGET and name.startswith(self.options.target_prefix):
            return False
        if self.roles[name] == EPISODE and (
            self.options.episode_column or not has_clock_name(name)
        ):
            return False
        numbers = self._parse_column(name)[0].astype(float)
        if self.roles[name] == EPISODE:
            return bool((np.diff(numbers) > 0).sum() > 0.9 * len(numbers))
        return bool(np.mean((numbers < -1) | (numbers > 2) | (numbers % 1 > 0)) > 0.5)

    def _parse_targets(self, starts: np.ndarray) -> None:
        """The first row of an episode may leave its targets empty; of early targets, the last."""
        is_unused = np.roll(starts, -1) if self.options.early_targets else starts
        selected, prefix = self.select_columns(TARGET), self.options.target_prefix
        self.variable_names = tuple(columns.remove_prefix(str(c.name), prefix) for c in selected)
        self.targets = np.zeros((len(starts), len(selected)), bool, order="F")
        for index, column in enumerate(selected):
            flags = values.parse_numbers(column, self.decimal_mark, TARGET_REMEDY)
            self.targets[:, index] = flags == 1
            rows = np.flatnonzero(flags != self.targets[:, index])  # neither 0 nor 1
            if len(rows := rows[~(is_unused[rows] & np.isnan(flags[rows]))]):
                raise values.create_cell_error(column, rows[0], f". {TARGET_REMEDY}")
        self._is_intervened = self.targets.any(1)

    def _parse_clocks(self, starts: np.ndarray) -> np.ndarray:
        """Find the clocks among the undecided columns, and return the (N,) gaps."""

        def may_label_rows(column: pd.Series) -> bool:  # as after sorting by another column
            is_index = column.name.rstrip() == UNNAMED + "0"
            return is_index and not column.is_monotonic_increasing and column.is_unique

        clock_values: list[np.ndarray] = []
        gaps, undecided = np.zeros_like(starts), self.select_columns(UNDECIDED)
        for column in sorted(undecided, key=lambda c: (may_label_rows(c), not is_counter(c))):
            name, holds_text = column.name, self._holds_text(column)
            numbers = times.parse_times(column) if holds_text else self._parse_column(name)[0]
            if (clock_values or numbers is None) and may_label_rows(column):
                self.roles[name] = CLOCK
                continue
            clock_gaps = find_clock_gaps(column, numbers, starts, gaps, holds_text)
            if numbers is not None and clock_gaps is not None:
                self.roles[name], gaps = CLOCK, gaps | clock_gaps
                clock_values.append(numbers)
                is_expected = holds_text or name.rstrip() == UNNAMED + "0" or self.options.sensors
                if self._has_sensors and not is_expected:
                    logger.warning(
                        "%r is a clock or index, not a sensor; --sensors can keep it", name
                    )
        # A dropped empty row is a gap, unless all rows are spaced or a clock shows otherwise.
        has_empty_rows = self._positions[-1] - self._positions[0] >= self.row_count
        if has_empty_rows and not any((np.diff(c)[~starts[1:]] > 0).all() for c in clock_values):
            spacing = np.diff(self._positions)
            gaps[1:] |= spacing > spacing.min()
        return gaps

    def _parse_sensors(self, starts: np.ndarray) -> None:
        self.sensors: dict[str, np.ndarray] = {}
        for name in self.options.sensors if self._has_sensors else ():
            column = self.cells[columns.find_columns([*self.roles], name)[0]]
            self.sensors |= self.convert_column(column)
        for column in self.select_columns(UNDECIDED):
            if self.options.sensors or not self._has_sensors:
                self.roles[column.name] = IGNORED
            else:
                self._add_sensor(column, starts)

    def _add_sensor(self, column: pd.Series, starts: np.ndarray) -> None:
        name = str(column.name)
        has_numbers = not (self._holds_text(column) or self._parse_column(name)[1].any())
        numbers = self._parse_column(name)[0] if has_numbers else None
        is_note = re.fullmatch(NOTE_PATTERN, name) and (numbers is None or np.isnan(numbers).all())
        may_be_empty = not self._holds_text(column) and (numbers is None or np.isnan(numbers[0]))
        if is_note or (may_be_empty and values.is_blank(column).all()):
            self.roles[name] = f"{IGNORED}: no numeric values"
            if not name.startswith(UNNAMED):
                logger.warning("%r holds no numeric values and is ignored", name)
        elif name.startswith(UNNAMED):
            raise DataError(
                f"column {[*self.roles].index(name) + 1} has values but no name; name it, or "
                f"give --ignore {name!r}"
            )
        elif episodes.resembles_flag(column) and starts.sum() == 1:
            raise DataError(
                f"the column {name!r} may mark episodes. Name it `is_first` if it flags their "
                "first rows, or `done` if their last; otherwise list it in --sensors or --ignore"
            )
        elif episodes.resembles_labels(column, numbers, starts, self._is_intervened):
            raise DataError(
                f"the column {name!r} may label episodes. Give it as --episode-column, or list it "
                "in --sensors or --ignore"
            )
        else:
            self.roles[name] = SENSOR
            self.sensors |= self.convert_column(column) if numbers is None else {name: numbers}


@contextmanager
def open_table(
    source: Path | pd.DataFrame, options: FileOptions, has_sensors: bool = True
) -> Iterator[Table]:
    """Errors inside the block get the file's name."""
    name = source if isinstance(source, Path) else "the DataFrame"
    try:
        yield Table(source, options, has_sensors)
    except DataError as error:
        raise DataError(f"{name}: {error}") from None


def read_table(source: Path | pd.DataFrame, options: FileOptions) -> Buffer:
    """Return the sensors, targets and actions. The cells of ground truth are not converted."""
    with open_table(source, options) as table:
        table.parse()
        if not table.sensors:
            raise DataError(
                "no column holds an observation. Add the sensors; if these are the targets of a "
                "video or of an image directory, give that as the data"
            )
        buffer = from_arrays(
            np.stack([*table.sensors.values()], dtype=float).T,
            table.targets if table.variable_names else None,
            table.starts.cumsum(),
            actions=table.actions,
            variable_names=table.variable_names,
            observation_names=[*table.sensors],
        )
    SUMMARIES[buffer] = ReadSummary(table.roles, int(table.gaps.sum()))
    return buffer


def read_truth(
    source: Path | pd.DataFrame, options: FileOptions, has_sensors: bool
) -> dict[str, np.ndarray]:
    """Return the ground-truth columns by name without the prefix, for evaluation only."""
    with open_table(source, options, has_sensors) as table:
        if not (selected := table.select_columns(TRUTH)):
            raise DataError(
                f"there is no {options.truth_prefix}NAME column, so the data can be trained on "
                "but not scored against"
            )
        return {
            columns.remove_prefix(name, options.truth_prefix): numbers.astype(float)
            for column in selected
            for name, numbers in table.convert_column(column, "_").items()
        }
