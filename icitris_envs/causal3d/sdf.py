"""Meshing a smooth union of capsules through its signed distance field."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from icitris_envs.causal3d.meshes import Mesh, normalize_vectors

Sphere = tuple[float, float, float, float]
"""x, y, z and a radius."""
Limb = Sequence[Sphere]
"""The volume swept by a sphere that is interpolated linearly between these spheres."""

_CELL_SIZE = 0.28  # about a pixel; a limb's radius must not be much less
_BLEND_RADIUS = 0.1


def build_mesh(limbs: Sequence[Limb]) -> Mesh:
    """Return the surface of the smooth union of `limbs`, by surface nets (Gibson, 1998).

    Each cell of a grid that the surface crosses gets a vertex, and each crossed edge a quad.
    """
    spheres = np.concatenate(limbs)
    extents = spheres[:, 3:] + 2 * _CELL_SIZE
    low, high = (spheres[:, :3] - extents).min(axis=0), (spheres[:, :3] + extents).max(axis=0)
    grid_shape = ((high - low) / _CELL_SIZE).astype(int) + 1
    nodes = low + _CELL_SIZE * np.moveaxis(np.indices(grid_shape), 0, -1)
    is_inside = _compute_signed_distance(limbs, nodes) < 0
    quads = []
    for axis, u, v in np.eye(3, dtype=int)[[[0, 1, 2], [1, 2, 0], [2, 0, 1]]]:
        crossings = is_inside.astype(int) - np.roll(is_inside, -axis, (0, 1, 2))
        cell_offsets = np.array([-u - v, -v, 0 * v, -u])
        for sign in (1, -1):
            quads.append(np.argwhere(crossings == sign)[:, None] + cell_offsets[::sign])
    cells, vertex_indices = np.unique(
        np.concatenate(quads).reshape(-1, 3), axis=0, return_inverse=True
    )
    vertices = _project_onto_surface(limbs, low + _CELL_SIZE * (cells + 0.5))
    return Mesh(vertices, vertex_indices.reshape(-1, 4)[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


def _compute_signed_distance(limbs: Sequence[Limb], points: np.ndarray) -> np.ndarray:
    """Return the approximate signed distance of `points` from the surface; negative inside."""
    distances = []
    for limb in limbs:
        capsules = pairwise(np.array([*limb, limb[-1]]))
        distances.append(np.min([_compute_capsule_distance(points, *ends) for ends in capsules], 0))
    return -_BLEND_RADIUS * np.logaddexp.reduce(np.array(distances) / -_BLEND_RADIUS)


def _compute_capsule_distance(points: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    direction = end - start
    squared_length = max(np.square(direction[:3]).sum(), 1e-12)
    fraction = ((points - start[:3]) * direction[:3]).sum(axis=-1) / squared_length
    nearest = start + fraction.clip(0, 1)[..., None] * direction
    return np.linalg.norm(points - nearest[..., :3], axis=-1) - nearest[..., 3]


def _project_onto_surface(limbs: Sequence[Limb], points: np.ndarray) -> np.ndarray:
    offsets = 0.01 * np.vstack([np.zeros(3), np.eye(3)])
    for _ in range(3):
        distances, *offset_distances = _compute_signed_distance(limbs, points + offsets[:, None])
        points = points - distances[:, None] * normalize_vectors((offset_distances - distances).T)
    return points
