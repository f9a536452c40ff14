"""Triangle meshes, preprocessed for the renderer."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

LONGEST_SIDE = 4.44  # of the published teapot
_CREASE_COSINE = math.cos(math.radians(50))


class Mesh:
    """A surface, centered on its bounding box and scaled so that its longest side is fixed.

    Args:
        vertices: (V, 3) points, with z up.
        faces: (T, 3) vertex indices, with either winding. The surface may be open.

    Attributes:
        vertices: (V, 3) float32.
        radius: The maximum distance of a vertex from the center.
        faces: (T, 3), counterclockwise from outside. An open surface has each face in both
            windings.
        normals: (T, 3, 3) at each corner of each face: smooth, except at sharp edges.
        fingerprint: A hash of the input geometry, used in comparisons and stored in recordings.

    Raises:
        ValueError: Every face has zero area.
    """

    def __init__(self, vertices: NDArray[np.float64], faces: NDArray[np.int64]) -> None:
        corners = vertices[faces].reshape(-1, 3) + 0.0  # makes -0 equal to 0 in the hash
        self.fingerprint = hashlib.sha256(corners.astype("<f8").tobytes()).hexdigest()[:16]
        vertices, vertex_indices = np.unique(corners, axis=0, return_inverse=True)
        faces = vertex_indices.reshape(-1, 3)
        low, high = vertices.min(axis=0) / 2, vertices.max(axis=0) / 2  # halves cannot overflow
        vertices = (vertices - (low + high)) / ((high - low).max() or 1) * LONGEST_SIDE / 2
        areas = _compute_area_vectors(vertices, faces)
        if np.abs(areas).max() < 1e-12:
            raise ValueError("every face has zero area")
        if (areas * vertices[faces[:, 0]]).sum() < 0:  # a negative volume: inside out
            faces, areas = faces[:, ::-1], -areas
        normals = _compute_corner_normals(faces, areas)
        if not _is_closed(faces):
            faces = np.concatenate([faces, faces[:, ::-1]])
            normals = np.concatenate([normals, -normals[:, ::-1]])
        self.vertices = vertices.astype(np.float32)
        self.radius = float(np.linalg.norm(vertices, axis=1).max())
        self.faces = faces.astype(np.uint32, order="C")
        self.normals = normals.astype(np.float32, order="C")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and other.fingerprint == self.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"<Mesh {self.fingerprint}>"


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-30)


def _compute_area_vectors(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    first, second, third = vertices[faces.T]
    return np.cross(second - first, third - first)


def _compute_corner_normals(faces: np.ndarray, areas: np.ndarray) -> np.ndarray:
    sums = np.zeros((faces.max() + 1, 3))
    np.add.at(sums, faces, areas[:, None])
    smooth, flat = normalize_vectors(sums)[faces], normalize_vectors(areas)[:, None]
    return np.where((smooth * flat).sum(axis=2, keepdims=True) > _CREASE_COSINE, smooth, flat)


def _is_closed(faces: np.ndarray) -> bool:
    """Return whether every edge is traversed equally often in both directions."""
    starts, ends, vertex_count = faces.ravel(), np.roll(faces, 1, axis=1).ravel(), faces.max() + 1
    return np.array_equal(
        np.sort(starts * vertex_count + ends), np.sort(ends * vertex_count + starts)
    )
