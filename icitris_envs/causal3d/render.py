"""Causal3DIdent's frames: a rasterizer for the published scene, with direct light only.

The object is rasterized three times: from the sun and the spotlight for their shadow maps, then
from the camera at 3 × 3 samples per pixel. The floor is shaded once per pixel, since all its edges
are soft. Points are stored as (3, N), and shading is split into short loops that vectorize. The
scene's constants are defined here because the kernel cache does not track other files.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from icitris_envs.causal3d.meshes import LONGEST_SIDE, Mesh
from icitris_envs.causal3d.system import POSITION_LIMIT
from icitris_envs.jit import inlined_kernel, kernel

Vector = tuple[float, float, float]
Axes = tuple[Vector, Vector, Vector]
Grid = NDArray[np.float32]
Faces = NDArray[np.uint32]
Pixels = NDArray[np.uint8]
Index = int | np.uint32  # unsigned indices skip numba's negative-index check

_CAMERA, _TAN_HALF_FOV = (8.0, 0.0, 8.0), 25 / 35  # a 35 mm lens on a 50 mm sensor
_ORIGIN, _UP = (0.0, 0.0, 0.0), (0.0, 0.0, 1.0)
# An intensity is the radiance of a white diffuse surface that faces the light, at distance 1 for
# the lamps. They follow Blender's units: a sun of 0.5, and lamps of 3,000 W and 50 W.
_SUN_INTENSITY = 0.5 / math.pi
_SPOT_INTENSITY = 3000 / (4 * math.pi**2)
_PANEL_INTENSITY = 50 / (4 * math.pi)
_SUN_DISTANCE, _SUN_DIAMETER = 1000.0, 1000 * math.radians(11.4)
_SPOT_ORBIT, _SPOT_HEIGHT, _SPOT_DIAMETER = 4.0, 6.0, 1.0
# The cone of 35°. Its edge blend and the lamp's diameter soften it by about 3°.
_CONE_INSIDE, _CONE_OUTSIDE = math.cos(math.radians(15.5)), math.cos(math.radians(18.5))
_PANEL_CENTER = 0.0, 0.0, 7.0
_SPECULAR_WEIGHT = 0.04
_SUBSAMPLE_COUNT = 3
_MIN_FRAMES_PER_THREAD = 4  # starting a thread takes about as long as half a frame
_LEVEL_COUNT = 2**14  # of linear light; the darkest step of sRGB spans five


class View(NamedTuple):
    """A pinhole camera. `right` and `down` are scaled to the cells of its grid."""

    eye: Vector
    forward: Vector
    right: Vector
    down: Vector
    rows: int
    columns: int


class Light(NamedTuple):
    """A light's shadow maps: the object's `inverse_depth`, and its soft `shadow` on the floor."""

    camera: View
    inverse_depth: Grid
    shadow: Grid
    cell_size: float


class Renderer:
    """Renders one of the meshes, with the lights and the floor."""

    def __init__(self, meshes: Sequence[Mesh], height: int, width: int) -> None:
        self._size = height, width
        self._meshes = [
            (mesh.vertices.T.copy(), mesh.faces, mesh.normals, mesh.radius) for mesh in meshes
        ]
        self._shadow_map_size = min(max(48, max(height, width) * 3 // 4), 256)
        light = np.linspace(0, 1, _LEVEL_COUNT)
        srgb = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        self._srgb = (255 * srgb).round().astype(np.uint8)

    @cached_property
    def _floor(self) -> tuple[Grid, Grid]:
        """Computed lazily, so that `observation="factors"` compiles no rendering kernels."""
        return _compute_floor(-LONGEST_SIDE, *self._size)

    def draw(self, factors: NDArray[np.float32]) -> Pixels:
        """Return (N, H, W, 3) frames of (N, 10) `factors`, with positions and shapes clipped."""
        frames = np.empty((len(factors), *self._size, 3), np.uint8)
        scene = LONGEST_SIDE, POSITION_LIMIT, self._shadow_map_size, *self._floor, self._srgb
        indices = iter(range(len(factors)))  # shared by the threads, which balances their work

        def draw_remaining() -> None:
            for index in indices:
                shape = min(max(round(float(factors[index, -1])), 0), len(self._meshes) - 1)
                vertices, faces, normals, radius = self._meshes[shape]
                _render_frame(
                    frames[index], factors[index], vertices, faces, normals, radius, *scene
                )

        max_thread_count = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
        thread_count = min(max_thread_count, len(factors) // _MIN_FRAMES_PER_THREAD)
        if thread_count < 2:
            draw_remaining()
            return frames
        # `_render_frame` releases the GIL. No thread outlives the call, so the process can fork.
        with ThreadPoolExecutor(thread_count - 1) as executor:
            futures = [executor.submit(draw_remaining) for _ in range(thread_count - 1)]
            draw_remaining()
        for future in futures:
            future.result()
        return frames


@kernel
def _render_frame(
    frame: Pixels,
    factors: NDArray[np.float32],
    vertices: Grid,
    faces: Faces,
    normals: Grid,
    radius: float,
    object_size: float,
    limit: float,
    shadow_map_size: int,
    floor: Grid,
    floor_panel: Grid,
    srgb: Pixels,
) -> None:
    x, y, z, alpha, beta, angle, object_hue, spot_hue, floor_hue, _ = factors.astype(np.float64)
    origin = (
        _clip(x, -limit, limit),
        _clip(y, -limit, limit),
        _clip(z, -limit, limit) + object_size / 2,
    )
    axes = _compute_rotation(alpha, beta)
    world_vertices = _transform_points(vertices, axes, origin)
    lamp = _SPOT_ORBIT * math.sin(angle), _SPOT_ORBIT * math.cos(angle), _SPOT_HEIGHT + object_size
    sun_position = _add_scaled(origin, _UP, _SUN_DISTANCE)
    spot = _build_light(
        lamp, _SPOT_DIAMETER, world_vertices, faces, origin, radius, -object_size, shadow_map_size
    )
    sun = _build_light(
        sun_position,
        _SUN_DIAMETER,
        world_vertices,
        faces,
        origin,
        radius,
        -object_size,
        shadow_map_size,
    )
    tint = _convert_hsv(spot_hue, 0.8)

    height, width, _ = frame.shape
    camera = _build_view(
        _CAMERA, _ORIGIN, _TAN_HALF_FOV, _SUBSAMPLE_COUNT * height, _SUBSAMPLE_COUNT * width
    )
    cells, local_normals = _find_visible_samples(camera, world_vertices, faces, normals)
    points = _unproject(camera, cells)
    world_normals = _transform_points(local_normals, axes, _ORIGIN)
    object_light = _shade_object(
        points, world_normals, sun, spot, tint, _convert_hsv(object_hue, 1.0)
    )
    image = _shade_floor(floor, floor_panel, sun, spot, tint, _convert_hsv(floor_hue, 0.6))
    _composite_object(image, object_light, cells, height, width)
    _encode_srgb(image, srgb, frame.reshape(-1, 3))


@kernel
def _build_light(
    source: Vector,
    diameter: float,
    world_vertices: Grid,
    faces: Faces,
    origin: Vector,
    radius: float,
    floor_level: float,
    map_size: int,
) -> Light:
    distance = math.sqrt(_dot(_subtract(origin, source), _subtract(origin, source)))
    # The std of the penumbra that a disc casts on the floor, at the distance of the object.
    penumbra_std = diameter / 4 * (origin[2] - floor_level) / (source[2] - floor_level)
    half_extent = radius / math.sqrt(1 - (radius / distance) ** 2) + 2 * penumbra_std
    view = _build_view(source, origin, half_extent / distance, map_size, map_size)
    inverse_depth, _ = _rasterize(_project(view, world_vertices), faces, map_size, map_size)
    cell_size = 2 * half_extent / map_size
    return Light(
        view, inverse_depth, _blur_silhouette(inverse_depth, penumbra_std / cell_size), cell_size
    )


@kernel
def _find_visible_samples(
    camera: View, world_vertices: Grid, faces: Faces, normals: Grid
) -> tuple[Grid, Grid]:
    """Return the (column, row, inverse depth) and the normal of each sample on the object."""
    corners = _project(camera, world_vertices)
    left, right = _get_index_range(corners[0].min(), corners[0].max(), camera.columns)
    top, bottom = _get_index_range(corners[1].min(), corners[1].max(), camera.rows)
    for i in range(corners.shape[1]):
        corners[0, i] -= left
        corners[1, i] -= top
    inverse_depth, face_indices = _rasterize(
        corners, faces, max(bottom - top, 0), max(right - left, 0)
    )
    count = (inverse_depth > 0).sum()
    cells, blended = np.empty((3, count), np.float32), np.empty((3, count), np.float32)
    sample = np.uint32(0)
    for row in range(inverse_depth.shape[0]):
        for column in range(inverse_depth.shape[1]):
            if inverse_depth[row, column] > 0:
                face = face_indices[row, column]
                a, b, c = _get_face_corners(corners, faces, face)
                first, second, third = _compute_barycentric(a, b, c, column, row)
                for axis in range(3):
                    blended[axis, sample] = (
                        first * normals[face, 0, axis]
                        + second * normals[face, 1, axis]
                        + third * normals[face, 2, axis]
                    )
                cells[0, sample], cells[1, sample] = left + column, top + row
                cells[2, sample] = inverse_depth[row, column]
                sample += np.uint32(1)
    return cells, blended


@kernel
def _shade_object(
    points: Grid, normals: Grid, sun: Light, spot: Light, tint: Vector, color: Vector
) -> Grid:
    for i in range(points.shape[1]):
        _set_point(normals, i, _normalize(_get_point(normals, i)))
    sunlit = _compute_visibility(sun, points, normals)
    spotlit = _compute_visibility(spot, points, normals)
    light, lamp = np.empty_like(points), spot.camera
    for i in range(points.shape[1]):
        point, normal = _get_point(points, i), _get_point(normals, i)
        white = _compute_panel_light(point, normal) + _SUN_INTENSITY * max(normal[2], 0) * sunlit[i]
        colored, to_lamp = _compute_spot_light(lamp, point, normal)
        colored *= spotlit[i]
        halfway = _add_scaled(to_lamp, _normalize(_CAMERA), 1.0)
        specular = (
            _SPECULAR_WEIGHT * colored * (_dot(normal, halfway) ** 2 / _dot(halfway, halfway)) ** 8
        )
        _set_point(
            light, i, _add_scaled(_reflect_light(color, white, tint, colored), tint, specular)
        )
    return light


@kernel
def _compute_floor(level: float, height: int, width: int) -> tuple[Grid, Grid]:
    """Return the floor's position at each pixel, and the panel's irradiance there."""
    camera = _build_view(_CAMERA, _ORIGIN, _TAN_HALF_FOV, height, width)
    points, panel = np.empty((3, height * width), np.float32), np.empty(height * width, np.float32)
    for i in range(len(panel)):
        ray = _compute_ray(camera, i % width, i // width)
        point = _add_scaled(_CAMERA, ray, (level - _CAMERA[2]) / ray[2])
        _set_point(points, i, point)
        panel[i] = _compute_panel_light(point, _UP)
    return points, panel


@kernel
def _shade_floor(
    points: Grid, panel: Grid, sun: Light, spot: Light, tint: Vector, color: Vector
) -> Grid:
    sun_shadow = _sample_grid(sun.shadow, _project(sun.camera, points), None)
    spot_shadow = _sample_grid(spot.shadow, _project(spot.camera, points), None)
    light, lamp = np.empty_like(points), spot.camera
    for i in range(len(panel)):
        white = panel[i] + _SUN_INTENSITY * (1 - sun_shadow[i])
        colored = _compute_spot_light(lamp, _get_point(points, i), _UP)[0] * (1 - spot_shadow[i])
        _set_point(light, i, _reflect_light(color, white, tint, colored))
    return light


@kernel
def _composite_object(image: Grid, light: Grid, cells: Grid, height: int, width: int) -> None:
    """Composite the object's samples over the floor's (3, H * W) `image` with a tent filter."""
    layer = np.zeros((height + 2, width + 2, 4), np.float32)  # light and coverage, with a border
    for sample in range(cells.shape[1]):
        x, y = _convert_to_pixel(cells[0, sample]), _convert_to_pixel(cells[1, sample])
        left, top = np.uint32(x), np.uint32(y)
        rgba = light[0, sample], light[1, sample], light[2, sample], np.float32(1)
        for row, row_weight in ((top, top + 1.0 - y), (np.uint32(top + 1), y - top)):
            for column, column_weight in ((left, left + 1.0 - x), (np.uint32(left + 1), x - left)):
                weight = np.float32(row_weight * column_weight * (1 / _SUBSAMPLE_COUNT**2))
                for channel in range(4):
                    layer[row, column, channel] += weight * rgba[channel]
    for i in range(height):
        for j in range(width):
            coverage = layer[i + 1, j + 1, 3]
            if coverage > 0:
                foreground = layer[i + 1, j + 1, 0], layer[i + 1, j + 1, 1], layer[i + 1, j + 1, 2]
                background = _get_point(image, i * width + j)
                _set_point(image, i * width + j, _add_scaled(foreground, background, 1 - coverage))


@inlined_kernel
def _convert_to_pixel(cell: float) -> float:
    """Convert a coordinate of the sample grid to one of the padded pixel grid."""
    return (cell + 0.5) * (1 / _SUBSAMPLE_COUNT) + 0.5


@kernel
def _encode_srgb(image: Grid, srgb: Pixels, pixels: Pixels) -> None:
    light = image.ravel()
    levels = np.empty(len(light), np.uint16)
    for i in range(len(light)):
        levels[i] = np.int32(_clip(light[i], 0, 1) * (_LEVEL_COUNT - 1) + 0.5)
    for i in range(len(pixels)):
        for channel in range(3):
            pixels[i, channel] = srgb[levels[channel * len(pixels) + i]]


@inlined_kernel
def _reflect_light(color: Vector, white: float, tint: Vector, colored: float) -> Vector:
    red, green, blue = _add_scaled((white, white, white), tint, colored)
    return color[0] * red, color[1] * green, color[2] * blue


@inlined_kernel
def _compute_panel_light(point: Vector, normal: Vector) -> float:
    direction = _subtract(_PANEL_CENTER, point)
    # The panel's own area keeps the light finite close to it.
    return (
        _PANEL_INTENSITY
        * max(direction[2], 0)
        * max(_dot(direction, normal), 0)
        / (_dot(direction, direction) + 1 / 3) ** 2
    )


@inlined_kernel
def _compute_spot_light(lamp: View, point: Vector, normal: Vector) -> tuple[float, Vector]:
    """Return the spotlight's unoccluded intensity at `point`, and the direction to it."""
    direction = _subtract(lamp.eye, point)
    inverse_distance = 1 / math.sqrt(_dot(direction, direction))
    direction = _scale(direction, inverse_distance)
    edge = (-_dot(direction, lamp.forward) - _CONE_OUTSIDE) * (1 / (_CONE_INSIDE - _CONE_OUTSIDE))
    edge = _clip(edge, 0, 1)
    return _SPOT_INTENSITY * edge**2 * (3 - 2 * edge) * max(
        _dot(direction, normal), 0
    ) * inverse_distance**2, direction


@kernel
def _compute_visibility(light: Light, points: Grid, normals: Grid) -> Grid:
    """Return the fraction of `light` that reaches each of the object's `points`."""
    offset_points = np.empty_like(points)
    for i in range(points.shape[1]):
        # An offset along the normal prevents shadow acne.
        _set_point(
            offset_points,
            i,
            _add_scaled(_get_point(points, i), _get_point(normals, i), 1.5 * light.cell_size),
        )
    cells = _project(light.camera, offset_points)
    return np.float32(1) - _sample_grid(light.inverse_depth, cells, cells[2])


@kernel
def _sample_grid(grid: Grid, cells: Grid, thresholds: Grid | None) -> Grid:
    """Interpolate `grid`, or `grid > thresholds`, bilinearly at `cells`; 0 outside the grid."""
    values = np.zeros(cells.shape[1], np.float32)
    rows, columns = grid.shape
    for index in range(len(values)):
        x, y = cells[0, index], cells[1, index]
        if (x >= 0) & (y >= 0) & (x < columns - 1) & (y < rows - 1):
            i, j, one = np.uint32(y), np.uint32(x), np.uint32(1)
            a, b, c, d = grid[i, j], grid[i, j + one], grid[i + one, j], grid[i + one, j + one]
            if thresholds is not None:
                threshold = thresholds[index]
                a, b = np.float32(a > threshold), np.float32(b > threshold)
                c, d = np.float32(c > threshold), np.float32(d > threshold)
            x_fraction, y_fraction = x - np.float32(j), y - np.float32(i)
            upper, lower = a + x_fraction * (b - a), c + x_fraction * (d - c)
            values[index] = upper + y_fraction * (lower - upper)
    return values


@kernel
def _blur_silhouette(inverse_depth: Grid, std: float) -> Grid:
    """Return the mask of the covered cells, blurred by a Gaussian with `std`."""
    map_size, radius = len(inverse_depth), int(3 * std) + 1
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / std) ** 2).astype(np.float32)
    weights /= weights.sum()
    # The image is flattened, so that each pass is one long loop. The light's view has an empty
    # margin.
    size, padding = map_size * map_size, radius * map_size
    image = np.zeros(size + 2 * padding, np.float32)
    blurred = np.zeros(size, np.float32)
    flat = inverse_depth.ravel()
    for index in range(size):
        blurred[index] = flat[index] > 0
    for stride in (1, map_size):
        for index in range(size):
            image[np.uint32(padding + index)], blurred[index] = blurred[index], 0
        for tap, weight in enumerate(weights):
            shifted = image[padding + (tap - radius) * stride :]
            for index in range(size):
                blurred[index] += weight * shifted[index]
    return blurred.reshape(map_size, map_size)


@kernel
def _rasterize(corners: Grid, faces: Faces, rows: int, columns: int) -> tuple[Grid, Faces]:
    """Return per cell the inverse depth of the nearest front face, or 0, and that face's index."""
    # Collecting the front faces first avoids an unpredictable branch.
    front_faces, count = np.empty(len(faces), np.uint32), 0
    for face in range(len(faces)):
        a, b, c = _get_face_corners(corners, faces, face)
        front_faces[count] = face
        count += _cross(_subtract(b, a), _subtract(c, a))[2] < 0
    inverse_depth = np.zeros((rows, columns), np.float32)
    face_indices = np.zeros((rows, columns), np.uint32)
    for front in front_faces[:count]:
        a, b, c = _get_face_corners(corners, faces, front)
        top, bottom = _get_index_range(min(a[1], b[1], c[1]), max(a[1], b[1], c[1]), rows)
        left, right = _get_index_range(min(a[0], b[0], c[0]), max(a[0], b[0], c[0]), columns)
        for row in range(top, bottom):
            for column in range(left, right):
                weights = _compute_barycentric(a, b, c, column, row)
                if min(weights[0], weights[1], weights[2]) > -1e-9:
                    face_inverse_depth = _dot(weights, (a[2], b[2], c[2]))
                    i, j = np.uint32(row), np.uint32(column)
                    if face_inverse_depth > inverse_depth[i, j]:
                        inverse_depth[i, j], face_indices[i, j] = face_inverse_depth, front
    return inverse_depth, face_indices


@inlined_kernel
def _get_face_corners(corners: Grid, faces: Faces, face: Index) -> Axes:
    return (
        _get_point(corners, faces[face, 0]),
        _get_point(corners, faces[face, 1]),
        _get_point(corners, faces[face, 2]),
    )


@inlined_kernel
def _compute_barycentric(a: Vector, b: Vector, c: Vector, x: float, y: float) -> Vector:
    """Return the barycentric coordinates of (`x`, `y`) in the projected triangle."""
    to_b = _subtract(b, a)
    to_c = _subtract(c, a)
    direction = _subtract((float(x), float(y), 0.0), a)
    scale = 1 / _cross(to_b, to_c)[2]
    second, third = _cross(direction, to_c)[2] * scale, _cross(to_b, direction)[2] * scale
    return 1 - second - third, second, third


@inlined_kernel
def _get_index_range(low: float, high: float, count: int) -> tuple[int, int]:
    """Return the range of the integers in [0, `count`) that lie between `low` and `high`."""
    return max(math.ceil(low), 0), min(math.floor(high) + 1, count)


@kernel
def _build_view(eye: Vector, target: Vector, tan_half_fov: float, rows: int, columns: int) -> View:
    """Return a camera. `tan_half_fov` sets the field of view, and world y points right."""
    forward = _normalize(_subtract(target, eye))
    down = _normalize(_cross(forward, (0.0, 1.0, 0.0)))
    right = _cross(down, forward)
    return View(
        eye,
        forward,
        _scale(right, columns / 2 / tan_half_fov),
        _scale(down, rows / 2 / tan_half_fov),
        rows,
        columns,
    )


@kernel
def _project(view: View, points: Grid) -> Grid:
    """Return columns, rows and inverse depths. Integer coordinates are cell centers."""
    cells = np.empty_like(points)
    for i in range(points.shape[1]):
        direction = _subtract(_get_point(points, i), view.eye)
        inverse_depth = 1 / _dot(direction, view.forward)
        x = _dot(direction, view.right) * inverse_depth + (view.columns - 1) / 2
        y = _dot(direction, view.down) * inverse_depth + (view.rows - 1) / 2
        _set_point(cells, i, (x, y, inverse_depth))
    return cells


@kernel
def _unproject(view: View, cells: Grid) -> Grid:
    points = np.empty_like(cells)
    for i in range(cells.shape[1]):
        x, y, inverse_depth = _get_point(cells, i)
        _set_point(points, i, _add_scaled(view.eye, _compute_ray(view, x, y), 1 / inverse_depth))
    return points


@inlined_kernel
def _compute_ray(view: View, column: float, row: float) -> Vector:
    """Return the ray from the eye through the center of a cell, scaled to a depth of 1."""
    x = (column - (view.columns - 1) / 2) * (1 / _dot(view.right, view.right))
    y = (row - (view.rows - 1) / 2) * (1 / _dot(view.down, view.down))
    return _add_scaled(_add_scaled(view.forward, view.right, x), view.down, y)


@kernel
def _transform_points(points: Grid, axes: Axes, origin: Vector) -> Grid:
    transformed = np.empty_like(points)
    for i in range(points.shape[1]):
        _set_point(transformed, i, _add_scaled(origin, _rotate(axes, _get_point(points, i)), 1.0))
    return transformed


@kernel
def _compute_rotation(alpha: float, beta: float) -> Axes:
    """Return the axes after a rotation by `alpha` about x, then by `beta` about the world's y."""
    sin_a, cos_a, sin_b, cos_b = math.sin(alpha), math.cos(alpha), math.sin(beta), math.cos(beta)
    return (
        (cos_b, 0.0, -sin_b),
        (sin_a * sin_b, cos_a, sin_a * cos_b),
        (cos_a * sin_b, -sin_a, cos_a * cos_b),
    )


@kernel
def _convert_hsv(hue: float, saturation: float) -> Vector:
    """Return the linear RGB of an HSV color with value 1. `hue` is in radians."""
    sixths = hue / math.tau % 1 * 6
    red, green, blue = 2 - abs(sixths - 3), abs(sixths - 2) - 1, abs(sixths - 4) - 1
    complement = _clip(red, 0, 1), _clip(green, 0, 1), _clip(blue, 0, 1)
    return _add_scaled((1.0, 1.0, 1.0), complement, -saturation)


@inlined_kernel
def _get_point(points: Grid, index: Index) -> Vector:
    return np.float64(points[0, index]), np.float64(points[1, index]), np.float64(points[2, index])


@inlined_kernel
def _set_point(points: Grid, index: Index, v: Vector) -> None:
    points[0, index], points[1, index], points[2, index] = v


@inlined_kernel
def _rotate(axes: Axes, v: Vector) -> Vector:
    return _add_scaled(_add_scaled(_scale(axes[0], v[0]), axes[1], v[1]), axes[2], v[2])


@inlined_kernel
def _add_scaled(start: Vector, direction: Vector, length: float) -> Vector:
    return (
        start[0] + length * direction[0],
        start[1] + length * direction[1],
        start[2] + length * direction[2],
    )


@inlined_kernel
def _subtract(a: Vector, b: Vector) -> Vector:
    return _add_scaled(a, b, -1.0)


@inlined_kernel
def _scale(v: Vector, factor: float) -> Vector:
    return factor * v[0], factor * v[1], factor * v[2]


@inlined_kernel
def _normalize(v: Vector) -> Vector:
    return _scale(v, 1 / math.sqrt(_dot(v, v) + 1e-30))


@inlined_kernel
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined_kernel
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined_kernel
def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
