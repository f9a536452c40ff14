"""Opening a buffer on disk."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icitris_envs.errors import InputError
from icitris_envs.store.blocks import BLOCK_ROW, BlockFile
from icitris_envs.store.buffer import Buffer
from icitris_envs.store.causal3d_arrays import COARSE_SUFFIX
from icitris_envs.store.files import PathLike, create_corruption_error
from icitris_envs.store.layout import NO_FRAME
from icitris_envs.store.manifest import BLOCKS, FRAMES, LOCK, MANIFEST, SPLITS, STEPS, Manifest
from icitris_envs.store.published import PublishedBuffer

SEQUENCE_SPLITS = ("train", "val", "test")


class DiskBuffer(Buffer):
    """The committed part of a recorded buffer. `refresh` follows a running writer."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self._load_commits(None)

    @property
    def steps(self) -> np.ndarray:
        return self._steps

    def refresh(self) -> int:
        previous_count = len(self)
        self._load_commits(self.manifest if self.frame_count else None)
        return len(self) - previous_count

    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        return self.blocks.read(indices)

    def _load_commits(self, since: Manifest | None) -> None:
        manifest = Manifest.read(self.path)
        if since == manifest:
            return
        manifest.check_size(self.path, FRAMES)
        steps = manifest.read_rows(self.path, STEPS, manifest.layout.step, since)
        index = manifest.read_rows(self.path, BLOCKS, BLOCK_ROW, since)
        indices = np.arange(manifest.frame_count - len(steps), manifest.frame_count)
        if np.any((steps["previous"] < NO_FRAME) | (steps["previous"] >= indices)):
            raise create_corruption_error(
                self.path, f"{STEPS} links a frame to one that does not precede it"
            )
        if since:
            steps = np.concatenate([self._steps, steps])
            index = np.concatenate([self.blocks.index, index])
        if index["frames"].sum() != manifest.frame_count:
            raise create_corruption_error(
                self.path, f"{BLOCKS} does not list {manifest.frame_count:,} frames"
            )
        self.manifest = manifest
        self.layout = manifest.layout
        self.blocks: BlockFile = BlockFile(self.path / FRAMES, self.layout.observation, index)
        self._steps: np.ndarray = steps
        self._invalidate_step_cache()


def open_buffer(path: PathLike, split: str = "train") -> Buffer:
    """Open a recorded buffer, or a directory in the published iCITRIS layout.

    Args:
        path: The directory.
        split: The sequence to open: `train`, `val` or `test`.

    Raises:
        InputError: The data are missing, corrupt or inconsistent, or have a newer format.
    """
    directory = as_dataset_path(path)
    if split not in SEQUENCE_SPLITS:
        raise InputError(
            f"there is no sequence {split!r}; choose from {', '.join(SEQUENCE_SPLITS)}"
        )
    is_recorded = is_recorded_buffer(directory)
    split_location = get_split_path(directory, split)
    if not split_location.exists():
        raise InputError(f"{directory} has no {split} split: {split_location} is missing")
    return DiskBuffer(split_location) if is_recorded else PublishedBuffer(split_location)


def as_dataset_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"expected the path of a recorded or published dataset, got {type(path).__name__}"
        )
    return Path(path)


def is_recorded_buffer(directory: Path) -> bool:
    """Return True for a recorded buffer and False for the published layout; otherwise raise."""
    if not directory.exists():
        raise InputError(f"{directory} does not exist; check the path, or run `icitris record`")
    if not directory.is_dir():
        raise InputError(f"{directory} is a file; pass the directory that contains the data")
    if (directory / MANIFEST).exists():
        return True
    if any(directory.glob("*.npz")):
        return False
    if (directory / LOCK).exists():
        raise InputError(
            f"{directory} has no {MANIFEST}: its recording has committed nothing. Wait for the "
            "writer, or if it has stopped, record again"
        )
    raise InputError(
        f"{directory} holds neither a recorded buffer ({MANIFEST}) nor a published dataset "
        "(train.npz); check the path"
    )


def get_split_path(directory: Path, split: str) -> Path:
    """Return the path of `split` in either format. It may not exist."""
    if not is_recorded_buffer(directory):
        coarse = directory / f"{split}{COARSE_SUFFIX}.npz"
        return coarse if coarse.exists() else directory / f"{split}.npz"
    return directory if split == "train" else directory / SPLITS / split
