"""Precomputation of each Voronoi cell's coverage of each pixel."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from icitris_envs.voronoi.kernels import Array

BOARD_SIZE = 32
OUTLINE_PIXELS = 50 / 72
_SUBSAMPLE_COUNT = 16  # along each side of a pixel


class Canvas(NamedTuple):
    """Most pixels have the same coverage, so frames are indexed into a small palette of blends.

    Attributes:
        blends: (1, K + 1, S) the weight of each cell's color, then of white, in pixel levels.
        pixels: (H · W,) the blend index of each pixel.
    """

    blends: Array
    pixels: NDArray[np.uint32]


def sample_sites(site_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (K, 2) sites, y up: the first candidate with a spacing of 10, else the widest."""
    candidates = rng.uniform(4, BOARD_SIZE - 4, (1000, site_count, 2))
    first, second = np.triu_indices(site_count, 1)
    min_distances = np.linalg.norm(candidates[:, first] - candidates[:, second], axis=-1).min(
        axis=1
    )
    return candidates[np.minimum(min_distances, 10).argmax()]


def build_canvas(sites: np.ndarray, height: int, width: int) -> Canvas:
    """Fill and outline each cell in turn over white, as a vector renderer would."""
    centers = np.stack(
        [(1 - sites[:, 1] / BOARD_SIZE) * height, sites[:, 0] / BOARD_SIZE * width], axis=1
    )
    pixels = np.indices((height, width)).reshape(2, -1).T + 0.5
    subsample_grid = np.indices((_SUBSAMPLE_COUNT, _SUBSAMPLE_COUNT)).reshape(2, -1).T + 0.5
    samples = subsample_grid / _SUBSAMPLE_COUNT - 0.5
    weights = np.zeros((len(pixels), len(sites) + 1), np.float32)
    weights[:, -1] = 255
    for cell in range(len(sites)):
        distances = _compute_signed_distance(pixels, centers, cell)
        is_near_edge = np.abs(distances) < 1.5
        sample_distances = _compute_signed_distance(
            pixels[is_near_edge, None] + samples, centers, cell
        )
        fill, outline = (distances < 0).astype(np.float32), np.zeros(len(pixels), np.float32)
        fill[is_near_edge] = _compute_coverage(sample_distances, 0)
        outline[is_near_edge] = _compute_coverage(np.abs(sample_distances), OUTLINE_PIXELS / 2)
        weights *= 1 - fill[:, None]
        weights[:, cell] += 255 * fill
        weights *= 1 - outline[:, None]
    # The published frames have a faint border.
    grid = weights.reshape(height, width, -1)
    grid[[0, -1]] *= 254 / 255
    grid[:, [0, -1]] *= 254 / 255
    blends, index = np.unique(weights, axis=0, return_inverse=True)
    return Canvas(np.ascontiguousarray(blends.T[None]), index.ravel().astype(np.uint32))


def _compute_signed_distance(points: np.ndarray, centers: np.ndarray, cell: int) -> np.ndarray:
    """Return the signed distance of `points` from `cell` in pixels; negative inside."""
    others = np.delete(centers, cell, axis=0)
    normals = others - centers[cell]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    offsets = ((others + centers[cell]) / 2 * normals).sum(axis=1)
    return (points @ normals.T - offsets).max(axis=-1)


def _compute_coverage(samples: np.ndarray, limit: float) -> np.ndarray:
    """Return the antialiased fraction of each pixel's `samples` that lie below `limit`."""
    return np.clip((limit - samples) * _SUBSAMPLE_COUNT + 0.5, 0, 1).mean(axis=1)
