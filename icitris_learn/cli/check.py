"""`icitris check`."""

from dataclasses import asdict
from json import dumps
from pathlib import Path

from icitris_learn.cli.files import DEFAULT_FILES, Files
from icitris_learn.cli.tables import format_check_table, format_read_summary


def check(data: Path, /, json: bool = False, stack: int = 1, files: Files = DEFAULT_FILES) -> int:
    """Find defects that keep data from identifying the variables. Exit status 1 on an error.

    Args:
        data: Any data that `icitris train` accepts.
        json: Print one JSON object in place of the text.
        stack: Join this many consecutive frames into each observation.
    """
    import icitris_learn
    from icitris_learn.readers.arrays import SUMMARIES, ReadSummary

    buffer = icitris_learn.open_data(data, **asdict(files) | {"early_targets": False})
    column_roles, gap_count = SUMMARIES.get(buffer, ReadSummary({}, 0))
    episode_count = buffer.frame_count - len(buffer) - gap_count
    result = icitris_learn.check(buffer, stack=stack, early_targets=files.early_targets)
    if json:
        summary = {"columns": column_roles, "episodes": episode_count, "gaps": gap_count}
        print(dumps(result.as_dict() | summary))
    else:
        print(format_read_summary(column_roles, episode_count, gap_count))
        print(format_check_table(result))
    return 0 if result.ok else 1
