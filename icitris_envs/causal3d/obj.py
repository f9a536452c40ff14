"""Reading the geometry of Wavefront OBJ files.

trimesh is not used: it reports no line numbers, accepts some invalid faces, misreads relative
indices, and triangulates quads in another order, which would change the stored fingerprints.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from icitris_envs.causal3d.meshes import Mesh
from icitris_envs.errors import InputError

MAX_BYTES = 16 * 2**20
MAX_TRIANGLES = 100_000
_SIMPLIFY_HINT = "simplify the mesh, as a frame shows no more than a few thousand triangles"
_EXPORT_HINT = "export it again as a Wavefront OBJ file"


def read_obj(path: Path) -> Mesh:
    """Return the mesh of the file's `v` and `f` statements. The y axis points up, as usual in OBJ.

    Raises:
        InputError: The file is missing, too large or invalid.
    """
    vertices: list[list[float]] = []
    faces: list[tuple[int, int, int]] = []
    for line_number, (keyword, *fields) in _iterate_statements(_read_text(path)):
        try:
            if keyword == "v":
                vertices.append(_parse_vertex(fields))
            elif keyword == "f":
                first, *others = _parse_face(fields, len(vertices))
                faces += ((first, *pair) for pair in pairwise(others))
        except ValueError as error:
            excerpt = " ".join([keyword, *fields])[:60]
            raise InputError(
                f"{path}, line {line_number} ({excerpt!r}): {error}; {_EXPORT_HINT}"
            ) from None
        if len(faces) > MAX_TRIANGLES:
            raise InputError(f"{path} has more than {MAX_TRIANGLES:,} triangles; {_SIMPLIFY_HINT}")
    if not faces:
        raise InputError(f"{path} has no faces (lines such as 'f 1 2 3', in UTF-8); {_EXPORT_HINT}")
    x, y, z = np.array(vertices).T
    try:
        return Mesh(np.column_stack([x, -z, y]), np.array(faces))
    except ValueError as error:
        raise InputError(f"{path} is invalid, because {error}; {_EXPORT_HINT}") from None


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file; check the path")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES // 2**20} MiB; {_SIMPLIFY_HINT}")
        return path.read_text("utf-8-sig", errors="replace")  # names may be non-UTF-8
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the file") from None


def _iterate_statements(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each statement's last line number and tokens. A backslash continues a line."""
    tokens: list[str] = []
    for line_number, line in enumerate([*text.split("\n"), ""], 1):
        content = line.partition("#")[0].rstrip()
        tokens += content.removesuffix("\\").split()
        if tokens and not content.endswith("\\"):
            yield line_number, tokens
            tokens = []


def _parse_vertex(fields: list[str]) -> list[float]:
    """Return the coordinates in `fields`, ignoring a trailing weight or color."""
    try:
        point = [float(field) for field in fields[:3]]
    except ValueError:
        point = []
    if len(point) < 3 or not all(map(math.isfinite, point)):
        raise ValueError("a vertex needs three finite numbers, such as 'v 1.5 0 -2'")
    return point


def _parse_face(fields: list[str], vertex_count: int) -> list[int]:
    """Return 0-based vertex indices. OBJ indices are 1-based, or negative from the last vertex."""
    try:
        indices = [int(field.partition("/")[0]) for field in fields]
    except ValueError:
        indices = []
    if len(indices) < 3:
        raise ValueError("a face needs three or more vertex indices, such as 'f 1 2 3'")
    for index in indices:
        if not 0 < abs(index) <= vertex_count:
            raise ValueError(
                f"there is no vertex {index} among the {vertex_count:,} before this line"
            )
    return [index - 1 if index > 0 else vertex_count + index for index in indices]
