"""How to read a user's files. It is the source of the commands' options, so it imports little."""

from dataclasses import dataclass
from pathlib import Path

from icitris_learn.errors import DataError

LONGEST_SIDE = 128


@dataclass(frozen=True)
class FileOptions:
    """How to read a table, a video or an image directory.

    Attributes:
        targets: The table of targets for a video or an image directory.
        longest_side: The frames of a video or a directory are shrunk to fit this many pixels.
        target_prefix: Begins the name of each target column.
        truth_prefix: Begins the name of each ground-truth column.
        episode_column: Marks sequences. By default a column named like `episode` or `trial`.
        sensors: The observation columns, in order. By default all that have no other role.
        ignore: Columns to leave out.
        decimal: The decimal mark, a point or a comma, where the numbers leave it open.
        sheet: The worksheet of an xlsx file that holds several tables.
        actions: Read `action_NAME` columns as actions even beside target columns.
        early_targets: Each row holds the targets and the action chosen after its observation, as
            most logs of an agent do. They are moved down one row. This applies to any data.
    """

    targets: Path | None = None
    longest_side: int = LONGEST_SIDE
    target_prefix: str = "do_"
    truth_prefix: str = "true_"
    episode_column: str | None = None
    sensors: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    decimal: str | None = None
    sheet: str | None = None
    actions: bool = False
    early_targets: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if len({"", self.target_prefix.casefold(), self.truth_prefix.casefold()}) < 3:
            raise DataError("the prefixes of targets and of ground truth must differ, and be given")
        for name in ("sensors", "ignore"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
