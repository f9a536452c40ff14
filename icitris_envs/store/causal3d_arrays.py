"""The arrays of the published Causal3DIdent files, which differ from the other benchmarks'.

`imgs` (n, H, W, 3 or 4) identifies such a file, and its first three channels are read. There are
twelve factor columns: ten in `raw_latents` and two in `shape_latents`. Two of them, a third
rotation (column 5) and the material (the last), are constant and are dropped. `interventions` has
the same twelve columns, and a variable is targeted if any of its columns is. Triplets come from
`*_triplets_coarse.npz`. The graphs are built in, so `settings.json` is not needed.
"""

import numpy as np
from numpy.typing import NDArray

from icitris_envs.causal3d.system import CAUSAL3D_SYSTEM, ROT, SHAPE_COUNT
from icitris_envs.errors import InputError
from icitris_envs.store.npz import Archive

IMAGES = "imgs"
TARGETS = "interventions"
RAW_FACTORS = "raw_latents"
SHAPE_FACTORS = "shape_latents"
FACTOR_COLUMNS = {RAW_FACTORS: 10, SHAPE_FACTORS: 2}
CHANNELS = 3
COARSE_SUFFIX = "_coarse"
"""The file name suffix of triplets that mix whole variables, not single columns."""

_COLUMN_COUNT, _THIRD_ROTATION = 12, 5
_VARYING_COLUMNS = [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
_FACTOR_VARIABLES = np.array([factor.variable for factor in CAUSAL3D_SYSTEM.factors])


def is_causal3d(archive: Archive) -> bool:
    return IMAGES in archive


def reduce_target_columns(
    archive: Archive, columns: NDArray[np.bool_], is_triplet_mask: bool
) -> NDArray[np.bool_]:
    """Return (N, 7) targets of (N, 12) `columns`. A triplet mask must be constant per variable."""
    if columns.shape[1] != _COLUMN_COUNT:
        raise InputError(
            f"{TARGETS!r} in {archive.path} must have {_COLUMN_COUNT} columns, not "
            f"{columns.shape[1]}"
        )
    varying = columns[:, _VARYING_COLUMNS]
    targets = varying @ (_FACTOR_VARIABLES[:, None] == np.unique(_FACTOR_VARIABLES))
    if is_triplet_mask and (targets[:, _FACTOR_VARIABLES] != varying).any():
        raise InputError(
            f"the triplets of {archive.path} mix single columns, not whole variables; "
            f"add the original dataset's file whose name ends in {COARSE_SUFFIX}.npz"
        )
    return targets


def select_varying_factors(
    archive: Archive, raw: np.ndarray, shapes: np.ndarray
) -> NDArray[np.float32]:
    """Return the (..., 10) factors of the validated arrays `RAW_FACTORS` and `SHAPE_FACTORS`."""
    if not np.isin(shapes[..., 0], range(SHAPE_COUNT)).all():
        raise InputError(
            f"the first column of {SHAPE_FACTORS!r} in {archive.path} must contain integers from 0 "
            f"to {SHAPE_COUNT - 1}; replace the file"
        )
    return np.concatenate([raw, shapes], axis=-1, dtype=np.float32)[..., _VARYING_COLUMNS]


def build_target_arrays(targets: np.ndarray) -> dict[str, np.ndarray]:
    columns = _pad_columns(targets[:, _FACTOR_VARIABLES], np.uint8)
    columns[:, _THIRD_ROTATION] = targets[:, ROT]
    return {TARGETS: columns}


def build_factor_arrays(factors: np.ndarray) -> dict[str, np.ndarray]:
    raw, shapes = np.split(
        _pad_columns(factors, np.float32), [FACTOR_COLUMNS[RAW_FACTORS]], axis=-1
    )
    return {RAW_FACTORS: raw, SHAPE_FACTORS: shapes.astype(np.uint8)}


def _pad_columns(varying: np.ndarray, dtype: type) -> np.ndarray:
    columns: np.ndarray = np.zeros((*varying.shape[:-1], _COLUMN_COUNT), dtype)
    columns[..., _VARYING_COLUMNS] = varying
    return columns
