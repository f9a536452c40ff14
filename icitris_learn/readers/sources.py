"""Dispatch from the kind of data to its reader."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.files import PathLike
from icitris_envs.store.manifest import LOCK, MANIFEST
from icitris_envs.store.reader import open_buffer
from icitris_learn.errors import DataError
from icitris_learn.readers import media
from icitris_learn.readers.alignment import AlignedBuffer
from icitris_learn.readers.arrays import from_arrays, from_transitions
from icitris_learn.readers.datasets import read_archive, read_minari
from icitris_learn.readers.image_order import iterate_image_files
from icitris_learn.readers.options import FileOptions
from icitris_learn.readers.stacking import StackedBuffer
from icitris_learn.readers.table import read_table

if TYPE_CHECKING:
    from minari import MinariDataset

type Data = Buffer | PathLike | tuple[Any, ...] | pd.DataFrame | MinariDataset
TABLE_SUFFIXES = ".csv", ".tsv", ".txt", ".gz", ".xlsx", ".parquet"


def open_data(data: Data, *, stack: int = 1, **options: Any) -> Buffer:
    """Any supported data as a buffer, which never holds ground truth.

    Args:
        data: A buffer, a pandas DataFrame or a Minari dataset; the path of a buffer, a directory in
            the published layout, a Minari dataset, a table, an `.npz` file, a video or an image
            directory; or arrays, as `(observations, targets)` or `(before, after, targets)`.
        stack: Join this many consecutive frames into each observation.
        **options: The fields of `FileOptions`, for a table, a video or an image directory;
            `early_targets` is for any data.
    """
    file_options = FileOptions(**options)
    if (table_and_media := find_table(data, file_options)) is None:
        buffer = _open_without_options(data)
        require_no_options(file_options)
    elif (media_path := table_and_media[1]) is None:
        buffer = read_table(table_and_media[0], file_options)
    else:
        buffer = media.read_media(media_path, table_and_media[0], file_options)
    if file_options.early_targets:
        buffer = AlignedBuffer(buffer)
    return buffer if stack == 1 else StackedBuffer(buffer, stack)


def find_table(data: Data, options: FileOptions) -> tuple[Path | pd.DataFrame, Path | None] | None:
    """Return the table in `data` and the video or image directory that it describes, if any."""
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if isinstance(data, pd.DataFrame) or (path and _has_suffix(path, TABLE_SUFFIXES)):
        if options.targets is not None:
            raise DataError("a table holds its own targets; omit --targets")
        return path or data, None
    if path is None or any((path / name).exists() for name in (MANIFEST, LOCK, "train.npz")):
        return None
    if _has_suffix(path, media.VIDEO_SUFFIXES) or any(iterate_image_files(path)):
        return media.find_targets_file(path, options), path
    return None


def require_no_options(options: FileOptions) -> None:
    if options != FileOptions(early_targets=options.early_targets):
        raise DataError(
            "options for columns, targets and frame size apply only to a table, a video or an "
            "image directory; omit them"
        )


def _open_without_options(data: Any) -> Buffer:
    if isinstance(data, Buffer):
        return data
    if isinstance(data, tuple) and len(data) in (2, 3):
        return from_arrays(*data) if len(data) == 2 else from_transitions(*data)
    if "minari" in sys.modules and isinstance(data, sys.modules["minari"].MinariDataset):
        return read_minari(data)
    if not isinstance(data, str | os.PathLike):
        raise DataError(
            "the data must be a buffer, a path, a DataFrame, a Minari dataset, (observations, "
            f"targets) or (before, after, targets), not {type(data).__name__}. Record an "
            "environment with icitris_envs.RecordTransitions first"
        )
    if _has_suffix(path := Path(data), (".npz",)):
        return read_archive(path)
    if path.is_file():
        suffixes = ", ".join((*TABLE_SUFFIXES, ".npz", *media.VIDEO_SUFFIXES))
        raise DataError(
            f"{path} has an unsupported suffix. Give a directory, or a file: {suffixes}"
        )
    return (
        read_minari(path / "data") if (path / "data/metadata.json").is_file() else open_buffer(path)
    )


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.suffix.lower() in suffixes and path.is_file()
