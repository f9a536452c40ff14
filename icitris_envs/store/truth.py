"""Ground truth, for evaluation only. Nothing that trains imports this module."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from icitris_envs.causal import FactorColumns, TruthSchema
from icitris_envs.causal3d.system import CAUSAL3D_SYSTEM
from icitris_envs.errors import InputError
from icitris_envs.pinball.system import PINBALL_SYSTEM
from icitris_envs.store.buffer import resolve_indices
from icitris_envs.store.causal3d_arrays import RAW_FACTORS, is_causal3d
from icitris_envs.store.files import PathLike, create_corruption_error, read_json
from icitris_envs.store.layout import get_truth_dtype
from icitris_envs.store.manifest import FACTORS, SYSTEM, Manifest
from icitris_envs.store.npz import Archive
from icitris_envs.store.published import open_images, read_factors, read_names, read_targets
from icitris_envs.store.reader import (
    DiskBuffer,
    as_dataset_path,
    get_split_path,
    is_recorded_buffer,
)
from icitris_envs.store.system_json import read_graph, system_from_json
from icitris_envs.voronoi.system import build_voronoi_system

SETTINGS = "settings.json"
EVALUATION_SPLITS = tuple(
    split + kind for kind in ("", "_indep", "_triplets") for split in ("val", "test")
)


class LazyFrames:
    """Frames that are read when indexed along their first axis. `np.asarray` reads them all."""

    def __init__(
        self,
        read: Callable[[NDArray[np.int64]], np.ndarray],
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> None:
        self._read = read
        self.shape = shape
        self.dtype = dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: ArrayLike | slice) -> np.ndarray:
        frame_indices = resolve_indices(indices, len(self))
        frames = (
            self._read(frame_indices.ravel()) if frame_indices.size else np.empty(0, self.dtype)
        )
        return frames.reshape(frame_indices.shape + self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class Triplets(NamedTuple):
    """Frames A and B, and a third frame whose variables are taken from one or the other.

    Attributes:
        frames: (N, 3, ...).
        factors: (N, 3, F).
        from_second: (N, K), true where the third frame takes a variable from B.
    """

    frames: LazyFrames
    factors: np.ndarray
    from_second: NDArray[np.bool_]


class Truth(ABC):
    """The causal system behind a dataset, and the true factors of its frames in raw units.

    A missing `test` split is replaced by its `val` counterpart, and vice versa.
    """

    system: TruthSchema

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()

    def factors(self, split: str = "train") -> np.ndarray:
        """Return the (frames, F) factors of `open_buffer(path, split)`, by frame index."""
        return self._read_factors(self._find_split(split))

    @abstractmethod
    def applied_targets(self, split: str = "train") -> NDArray[np.bool_] | None:
        """Return the (frames, K) interventions that took effect; None if they are not stored."""

    def independent(self, split: str = "test") -> tuple[LazyFrames, np.ndarray]:
        """Return the frames with independently sampled factors, and those (N, F) factors."""
        path = self._find_split(f"{split}_indep", f"{_get_other_split(split)}_indep")
        return self._open_frames(path), self._read_factors(path)

    def triplets(self, split: str = "test") -> Triplets:
        return self._open_triplets(
            self._find_split(f"{split}_triplets", f"{_get_other_split(split)}_triplets")
        )

    def has_split(self, split: str) -> bool:
        """Return whether the dataset has exactly this `split`, such as `val_indep`."""
        return get_split_path(self.directory, split).exists()

    def _find_split(self, *splits: str) -> Path:
        for split in splits:
            if self.has_split(split):
                return get_split_path(self.directory, split)
        raise InputError(
            f"{self.directory} has no {' or '.join(splits)} split. `icitris record` writes the "
            "evaluation splits last; with --append --frames 0 it adds those that are missing"
        )

    @abstractmethod
    def _read_factors(self, path: Path) -> np.ndarray: ...

    @abstractmethod
    def _open_frames(self, path: Path) -> LazyFrames: ...

    @abstractmethod
    def _open_triplets(self, path: Path) -> Triplets: ...


class RecordedTruth(Truth):
    """The ground truth of a recorded buffer."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        if not has_recorded_truth(directory):
            raise InputError(
                f"{directory} holds no ground truth, so it can be trained on but not scored against"
            )
        self.system = system_from_json(read_json(directory / SYSTEM), directory / SYSTEM)

    def applied_targets(self, split: str = "train") -> NDArray[np.bool_] | None:
        if isinstance(self.system, FactorColumns):
            return None
        return self.read_rows(self._find_split(split))["applied_targets"].copy()

    def read_rows(self, path: Path) -> np.ndarray:
        """Return the ground truth row of each frame of the buffer at `path`."""
        manifest, row_dtype = Manifest.read(path), get_truth_dtype(self.system)
        if FACTORS not in manifest.files or (
            manifest.files[FACTORS].size != manifest.frame_count * row_dtype.itemsize
        ):
            raise create_corruption_error(
                path, f"{FACTORS} does not match {self.directory / SYSTEM}"
            )
        return manifest.read_rows(path, FACTORS, row_dtype)

    def _read_factors(self, path: Path) -> np.ndarray:
        return self.read_rows(path)["factors"].copy()

    def _open_frames(self, path: Path) -> LazyFrames:
        buffer = DiskBuffer(path)
        shape = buffer.frame_count, *buffer.observation_shape
        return LazyFrames(buffer.frames, shape, buffer.observation_dtype)

    def _open_triplets(self, path: Path) -> Triplets:
        sequence_path = self._find_split(path.name.removesuffix("_triplets"))
        sequence, mixed = DiskBuffer(sequence_path), DiskBuffer(path)
        sources = mixed.steps["action"]

        def read(indices: NDArray[np.int64]) -> np.ndarray:
            return np.hstack([sequence.frames(sources[indices]), mixed.frames(indices[:, None])])

        shape = mixed.frame_count, 3, *mixed.observation_shape
        return Triplets(
            LazyFrames(read, shape, mixed.observation_dtype),
            np.hstack(
                [self._read_factors(sequence_path)[sources], self._read_factors(path)[:, None]]
            ),
            mixed.steps["targets"].copy(),
        )


class PublishedTruth(Truth):
    """The ground truth of a directory in the published layout."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        archives = (
            Archive(get_split_path(directory, split))
            for split in ("test_indep", "train", *EVALUATION_SPLITS)
            if self.has_split(split)
        )
        archive = next((a for a in archives if "latents" in a or RAW_FACTORS in a), None)
        if archive is None:
            raise InputError(
                f"{directory} holds no ground truth ('latents' or {RAW_FACTORS!r} in its .npz "
                "files), so it can be trained on but not scored against"
            )
        self.system = _read_published_system(archive, directory / SETTINGS)

    def applied_targets(self, split: str = "train") -> None:
        return None

    def _read_factors(self, path: Path, leading_axes: int = 1) -> np.ndarray:
        return read_factors(Archive(path), self.system.factor_names, leading_axes)

    def _open_frames(self, path: Path) -> LazyFrames:
        images = open_images(Archive(path))
        return LazyFrames(images.read, images.leading_shape + images.image_shape, np.dtype("u1"))

    def _open_triplets(self, path: Path) -> Triplets:
        archive = Archive(path)
        images = open_images(archive, leading_axes=2)
        masks = read_targets(archive, is_triplet_mask=True)
        count, variable_count = len(masks), get_truth_dtype(self.system)["applied_targets"].shape[0]
        if images.leading_shape != (count, 3) or masks.shape[1] != variable_count:
            raise InputError(f"{path} needs 3 images and {variable_count} targets for each triplet")
        frames = LazyFrames(
            lambda indices: images.read((3 * indices[:, None] + np.arange(3)).ravel()),
            (count, 3, *images.image_shape),
            np.dtype("u1"),
        )
        return Triplets(frames, self._read_factors(path, leading_axes=2), masks)


def open_truth(path: PathLike) -> Truth:
    """Open the ground truth of a recorded buffer or of a directory in the published layout.

    Raises:
        InputError: The ground truth is missing or corrupt.
    """
    directory = as_dataset_path(path)
    return RecordedTruth(directory) if is_recorded_buffer(directory) else PublishedTruth(directory)


def has_recorded_truth(directory: Path) -> bool:
    """Return whether a buffer was recorded with ground truth that has not been deleted."""
    return FACTORS in Manifest.read(directory).files and (directory / SYSTEM).exists()


def _get_other_split(split: str) -> str:
    if split not in ("val", "test"):
        raise InputError(f"there is no evaluation split {split!r}; choose val or test")
    return "val" if split == "test" else "test"


def _read_published_system(archive: Archive, settings_path: Path) -> TruthSchema:
    if is_causal3d(archive):
        return CAUSAL3D_SYSTEM
    settings = read_json(settings_path) if settings_path.exists() else {}
    if "causal_system" in settings:  # written by our export
        return system_from_json(settings["causal_system"], settings_path)
    # The authors store no graph for Pinball; its columns identify it.
    if read_names(archive, "keys") == PINBALL_SYSTEM.factor_names:
        return PINBALL_SYSTEM
    if "causal_graph" not in settings:
        raise InputError(
            f"the true graphs are unknown: the data are not Causal Pinball, and {settings_path} "
            "is missing or has no 'causal_graph'. Copy it from the original dataset"
        )
    variable_count = read_targets(archive).shape[1]
    return build_voronoi_system(
        read_graph(settings, "causal_graph", variable_count, settings_path),
        read_graph(settings, "temporal_causal_graph", variable_count, settings_path),
    )
