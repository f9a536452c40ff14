"""Values of a block in the order of its variable, along the curve or the circle that they fill."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial.distance import cdist

LANDMARK_COUNT = 40
MAX_ROW_COUNT = 4000
MIN_INNER_RADIUS = 0.5  # of a circle's median radius
MAX_ANGULAR_GAP = np.pi / 4


class Path(NamedTuple):
    """(stops, D) rows of a block. If `is_closed`, the first follows the last."""

    values: np.ndarray
    is_closed: bool


def find_path(values: np.ndarray, stop_count: int) -> Path:
    """Return rows of the (N, D) `values`, evenly spaced along their manifold.

    A straight line through several latents would leave the values that the variable can have, and
    would fold a curve onto itself. So cluster centers are embedded by geodesic distance (Isomap).
    """
    values = values[:: 1 + len(values) // MAX_ROW_COUNT].astype(float)
    landmarks = _find_landmarks(values)
    points = _embed_landmarks(landmarks, values)
    angles, radii = np.angle(points), abs(points)
    gaps = np.diff(np.sort(angles), append=angles.min() + 2 * np.pi)
    is_closed = radii.min() > MIN_INNER_RADIUS * np.median(radii) and gaps.max() < MAX_ANGULAR_GAP
    if is_closed:
        stops = np.median(radii) * np.exp(2j * np.pi * np.arange(stop_count) / stop_count)
    else:
        stops = np.linspace(points.real.min(), points.real.max(), stop_count)
    selected = landmarks[abs(points - stops[:, None]).argmin(1)]
    return Path(values[cdist(selected, values).argmin(1)], bool(is_closed))


def _find_landmarks(values: np.ndarray) -> np.ndarray:
    """Return the centers of k-means clusters, without those of a few stray rows."""
    count = min(LANDMARK_COUNT, len(np.unique(values, axis=0)))
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is dropped below
        centers, labels = kmeans2(values, count, minit="++", rng=0)
    return centers[np.bincount(labels, minlength=count) > 0.1 * len(values) / count]


def _embed_landmarks(landmarks: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return complex coordinates, whose real part is the principal one."""
    if len(landmarks) < 2:
        return np.zeros(len(landmarks), complex)
    distances = cdist(landmarks, landmarks)
    # Two landmarks are adjacent if they are the nearest two of some row.
    is_adjacent = minimum_spanning_tree(distances).toarray() > 0
    is_adjacent[*cdist(values, landmarks).argsort(1)[:, :2].T] = True
    squares = shortest_path(distances * is_adjacent, directed=False) ** 2
    centering = np.eye(len(landmarks)) - 1 / len(landmarks)
    variances, axes = np.linalg.eigh(-0.5 * centering @ squares @ centering)
    return (axes[:, -2:] * np.sqrt(variances[-2:].clip(min=0))) @ np.array([1j, 1])
