"""Features of a fixed count, in which each new model is aligned with the previous one."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.limits import is_image
from icitris_learn.model import Model
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.linalg import compute_covariance
from icitris_learn.nn.transforms import Affine
from icitris_learn.training.blocks import MAX_BLOCK_SIZE


def create_untrained_model(shape: tuple[int, ...], names: tuple[str, ...], stack: int = 1) -> Model:
    """Return the model before any training: all its features are 0, and it has no edges."""
    assignment = np.repeat([*range(len(names)), -1], MAX_BLOCK_SIZE)
    transforms = (
        PCAEncoder(math.prod(shape), 1),
        Affine.from_matrix(torch.zeros(1, len(assignment))),
    )
    dtype = np.dtype(np.uint8 if is_image(shape) else np.float32)
    no_edges = np.zeros((len(names), len(names)))
    return Model(transforms, shape, dtype, names, assignment, no_edges, no_edges, stack=stack)


def align_model(model: Model, previous: Model, observations: np.ndarray) -> Model:
    """Return `model` with the assignment of `previous`. Unused features are 0.

    Each block is whitened, and rotated to agree with its previous features on `observations`
    (orthogonal Procrustes). Training towards those features would preserve their leaks.
    """
    new, old = (torch.from_numpy(m.encode(observations)).double() for m in (model, previous))
    matrix = torch.zeros(new.shape[1], old.shape[1], dtype=torch.float64)
    for block in np.unique(model.assignment):
        rows, columns = (np.flatnonzero(m.assignment == block) for m in (model, previous))
        variances, axes = torch.linalg.eigh(compute_covariance(new[:, rows]))
        whitening = (axes * variances.clamp(min=1e-3).rsqrt()) @ axes.T
        rotation = _find_rotation(new[:, rows] @ whitening, old[:, columns])
        matrix[rows[:, None], columns] = whitening @ rotation
    assert model.dynamics is not None
    return replace(
        model,
        transforms=(*model.transforms, Affine.from_matrix(matrix.float())),
        assignment=previous.assignment,
        # A learner must be able to follow float images whose scale drifts.
        peak_range=None if model.observation_dtype.kind == "f" else model.peak_range,
        dynamics=model.dynamics.behind(torch.linalg.pinv(matrix).float()),
    )


def _find_rotation(new: Tensor, old: Tensor) -> Tensor:
    """Return orthonormal rows that map `new` to the nonzero `old` features, or more if needed."""
    feature_count = max(new.shape[1], int(old.any(0).sum()))
    cross_covariance = (new - new.mean(0)).T @ old[:, :feature_count] / len(new)
    left, _, right = torch.linalg.svd(
        cross_covariance + 1e-6 * torch.eye(*cross_covariance.shape), False
    )
    return F.pad(left @ right, (0, old.shape[1] - feature_count))
