"""Reading the layout that the authors of iCITRIS publish: a directory of `.npz` files.

`train.npz`, `val.npz`, `test.npz`
    `images` (n, H, W, C) uint8; `targets` (n - 1, K), of which row t produced image t + 1;
    `latents` (n, F); and the names `keys` (of the factors) and `keys_targets`.
`val_indep.npz`, `test_indep.npz`
    `images` and `latents`.
`val_triplets.npz`, `test_triplets.npz`
    `images` (n, 3, H, W, C), `latents` (n, 3, F), and the mask `targets` (n, K).
`settings.json`
    Voronoi's `causal_graph` and `temporal_causal_graph`. `export_published` adds `causal_system`,
    the content of `truth/system.json`, and omits the settings of the authors' generators.

Causal Pinball is identified by its `keys`. `causal3d_arrays` describes Causal3DIdent's arrays.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from icitris_envs.causal3d.system import CAUSAL3D_SYSTEM
from icitris_envs.errors import InputError
from icitris_envs.store import causal3d_arrays as causal3d
from icitris_envs.store.buffer import Buffer
from icitris_envs.store.layout import NO_ACTION, Layout, get_array_dtype, get_default_names
from icitris_envs.store.npz import Archive, ArchivedImages


class PublishedBuffer(Buffer):
    """One episode: n `images`, and n - 1 `targets` of which row t produced image t + 1.

    The layout has no actions, rewards or episode ends.
    """

    def __init__(self, path: Path) -> None:
        archive = Archive(path)
        self._images = open_images(archive)
        (count,) = self._images.leading_shape
        if count < 2:
            raise InputError(f"{path} holds {count} images, and a transition needs two")
        targets = read_targets(archive)
        if len(targets) != count - 1:
            raise InputError(
                f"{path} has {count:,} images and {len(targets):,} rows of targets. It needs "
                f"{count - 1:,}: row t is the intervention that produced image t + 1"
            )
        observation = get_array_dtype(np.uint8, self._images.image_shape)
        self.layout = Layout(
            observation, NO_ACTION, _read_variable_names(archive, targets.shape[1])
        )
        self._steps = np.zeros(count, self.layout.step)
        self._steps["previous"] = np.arange(count) - 1
        self._steps["targets"][1:] = targets

    @property
    def steps(self) -> np.ndarray:
        return self._steps

    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        return self._images.read(indices)


def open_images(archive: Archive, leading_axes: int = 1) -> ArchivedImages:
    if causal3d.is_causal3d(archive):
        return ArchivedImages(archive, causal3d.IMAGES, leading_axes, causal3d.CHANNELS)
    return ArchivedImages(archive, "images", leading_axes)


def read_targets(archive: Archive, is_triplet_mask: bool = False) -> NDArray[np.bool_]:
    """Return the (N, K) interventions of a sequence, or the masks of triplets."""
    if causal3d.is_causal3d(archive):
        return causal3d.reduce_target_columns(
            archive, _read_binary_array(archive, causal3d.TARGETS), is_triplet_mask
        )
    return _read_binary_array(archive, "targets")


def read_factors(archive: Archive, names: tuple[str, ...], leading_axes: int = 1) -> np.ndarray:
    """Return the factors of each image, in the columns `names`."""
    rows = open_images(archive, leading_axes).leading_shape
    if (keys := read_names(archive, "keys")) not in (names, ()):
        raise InputError(f"'keys' in {archive.path} must name the columns {names}, not {keys}")
    if not causal3d.is_causal3d(archive):
        return _read_numeric_array(archive, "latents", (*rows, len(names)))
    widths = causal3d.FACTOR_COLUMNS
    parts = (_read_numeric_array(archive, key, (*rows, width)) for key, width in widths.items())
    return causal3d.select_varying_factors(archive, *parts)


def _read_numeric_array(archive: Archive, key: str, shape: tuple[int, ...]) -> np.ndarray:
    values = archive.read(key)
    if values.shape != shape or values.dtype.kind not in "iuf":
        raise InputError(
            f"{key!r} in {archive.path} must be numbers of shape {shape} to match its images and "
            f"the causal system, but it is {values.dtype} of shape {values.shape}"
        )
    if not np.isfinite(values).all():
        raise InputError(
            f"{key!r} in {archive.path} holds NaN or infinite values; replace the file"
        )
    return values


def _read_binary_array(archive: Archive, key: str) -> NDArray[np.bool_]:
    targets = archive.read(key)
    if targets.ndim != 2 or targets.dtype.kind not in "biuf":
        raise InputError(
            f"{key!r} in {archive.path} must be numbers of shape (steps, variables), "
            f"but it is {targets.dtype} of shape {targets.shape}"
        )
    if len(invalid_indices := np.argwhere((targets != 0) & (targets != 1))):
        row, column = invalid_indices[0]
        raise InputError(
            f"{key!r} in {archive.path} must be 0 or 1, but row {row}, column {column} "
            f"is {targets[row, column]}"
        )
    return targets.astype(bool)


def read_names(archive: Archive, key: str) -> tuple[str, ...]:
    """Return the names in the array `key`, or () if it is absent."""
    return tuple(archive.read(key).astype(str).ravel().tolist()) if key in archive else ()


def _read_variable_names(archive: Archive, count: int) -> tuple[str, ...]:
    if causal3d.is_causal3d(archive):
        return CAUSAL3D_SYSTEM.variable_names
    if names := read_names(archive, "keys_targets"):
        if len(names) != count:
            raise InputError(
                f"{archive.path} names {len(names)} variables in 'keys_targets', "
                f"but 'targets' has {count} columns"
            )
        return names
    # `keys` names the factor columns, which are the variables when each has one column.
    columns = read_names(archive, "keys")
    return columns if len(columns) == count else get_default_names(count)
