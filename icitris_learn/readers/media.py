"""A video or an image directory, with a table of targets, as a buffer."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from icitris_envs.store.buffer import Buffer
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_observation
from icitris_learn.readers import arrays
from icitris_learn.readers.decoding import decode_images, decode_video
from icitris_learn.readers.image_order import order_images
from icitris_learn.readers.options import FileOptions
from icitris_learn.readers.shrinking import shrink
from icitris_learn.readers.table import open_table

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"


def find_targets_file(path: Path, options: FileOptions) -> Path:
    """Return `clip.csv` for `clip.mp4`, and `frames/targets.csv` or `frames.csv` for `frames`."""
    if options.targets is not None:
        return Path(options.targets)
    stems = [path / "targets", path.resolve()] if path.is_dir() else [path.with_suffix("")]
    suffixes = ".csv", ".csv.gz", ".tsv", ".xlsx", ".parquet"
    files = [Path(f"{stem}{suffix}") for stem in stems for suffix in suffixes]
    if file := next(filter(Path.is_file, files), None):
        return file
    raise DataError(f"{path} has no targets; save them as {files[0]}, or give them with --targets")


def read_media(path: Path, table_file: Path | pd.DataFrame, options: FileOptions) -> Buffer:
    """Shrink the frames one at a time into a temporary buffer. A subdirectory starts an episode."""
    with open_table(table_file, options, has_sensors=False) as table:
        files = order_images(path, table) if path.is_dir() else []
        if files and len(files) != table.row_count:
            raise _create_count_error(path, f"{len(files):,}", table.row_count)
        starts = [i for i, (a, b) in enumerate(pairwise(files), 1) if a.parent != b.parent]
        is_sharded = len(starts) >= len({file.parent for file in files})  # a directory returns
        table.parse(() if is_sharded else starts)
    row_count = table.row_count
    with closing(decode_images(files) if files else decode_video(path)) as frames:
        if (first_frame := next(frames, None)) is None:
            raise _create_count_error(path, "no", row_count)
        (resized,) = shrink([first_frame], options.longest_side)
        require_supported_observation(resized.shape, resized.dtype)
        if resized.shape != first_frame.shape:
            message = (
                "frames are shrunk from %s to %s; give the model icitris_learn.shrink(frames, %d)"
            )
            logger.warning(message, first_frame.shape, resized.shape, options.longest_side)
        layout = arrays.create_layout(resized, table.variable_names, table.actions)
        steps = arrays.create_steps(layout, table.targets, table.starts, table.actions)

        def iterate_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            progress_bar = tqdm(
                chain([first_frame], frames),
                "reading",
                row_count,
                unit="frame",
                delay=2,
                disable=None,
            )
            for index, frame in enumerate(progress_bar):
                if index == row_count:
                    raise _create_count_error(path, f"more than {index:,}", row_count)
                if (frame.shape, frame.dtype.name) != (first_frame.shape, first_frame.dtype.name):
                    raise DataError(
                        f"{files[index] if files else path} has a frame of shape {frame.shape} and "
                        f"type {frame.dtype.name}, but the first has {first_frame.shape} and "
                        f"{first_frame.dtype.name}; convert all frames to one size and bit depth"
                    )
                yield shrink([frame], options.longest_side), steps[index : index + 1]
            if index + 1 < row_count:
                raise _create_count_error(path, f"{index + 1:,}", row_count)

        buffer = arrays.TemporaryBuffer(layout, iterate_batches())
    arrays.SUMMARIES[buffer] = arrays.ReadSummary(table.roles, int(table.gaps.sum()))
    return buffer


def _create_count_error(path: Path, frame_count: str, row_count: int) -> DataError:
    return DataError(
        f"{path} has {frame_count} frames, but its targets have {row_count:,} rows. Give one row "
        "for each frame, the first included, with the interventions that produced it"
    )
