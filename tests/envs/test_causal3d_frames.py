"""Causal3DIdent's frames, against an independent ray tracer."""

import colorsys
import itertools

import gymnasium
import numpy as np
import pytest
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.transform import Rotation

from icitris_envs import ENV_IDS
from icitris_envs.causal3d.meshes import Mesh
from icitris_envs.causal3d.shapes import get_built_in_shapes

OBJECT_SIZE, CAMERA = 4.44, np.array([8, 0, 8])
FORWARD, RIGHT, UP = np.array([[-1, 0, -1], [0, 2**0.5, 0], [-1, 0, 1]]) / 2**0.5
BOX = np.array(list(itertools.product((-1, 1), repeat=3))) * [0.8, 2.22, 1.2]
CYAN = np.pi


def make_env(**options):
    return gymnasium.make(ENV_IDS["causal3d"], **options).unwrapped


def build_convex_hull(points):
    hull = ConvexHull(points)
    a, b, c = points[hull.simplices.T]
    outwards = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(axis=1, keepdims=True) > 0
    return points, np.where(outwards, hull.simplices, hull.simplices[:, ::-1])


def decode_srgb(frames):
    values = frames / 255
    return np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def convert_hsv(hue, saturation):
    return np.array(colorsys.hsv_to_rgb(hue / (2 * np.pi), saturation, 1))


def compute_rays(height=64, width=64):
    down, across = np.meshgrid(
        *((np.arange(n) + 0.5) / n * 2 - 1 for n in (height, width)), indexing="ij"
    )
    return FORWARD + np.tan(np.radians(71.1 / 2)) * (
        across[..., None] * RIGHT - down[..., None] * UP
    )


def normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class BoxScene:
    """A ray tracer for one box."""

    def __init__(self, factors):
        self.origin = np.add(factors[:3], [0, 0, OBJECT_SIZE / 2])
        self.rotation = Rotation.from_euler("xy", factors[3:5]).as_matrix()
        self.lamp = np.array([4 * np.sin(factors[5]), 4 * np.cos(factors[5]), 6 + OBJECT_SIZE])

    def intersects(self, starts, directions):
        starts, directions = (starts - self.origin) @ self.rotation, directions @ self.rotation
        planes = np.array([(side * BOX[-1] - starts) / directions for side in (-1, 1)])
        return planes.min(axis=0).max(axis=-1) < planes.max(axis=0).min(axis=-1)

    def compute_floor_light(self, hues, rng):
        """Return the floor's radiance, averaged over samples of the lamp and of the sun."""
        directions = compute_rays()
        points = CAMERA + directions * (-OBJECT_SIZE - 8) / directions[..., 2:]
        white = 50 / 4 * (7 + OBJECT_SIZE) ** 2 / np.square(points - [0, 0, 7]).sum(axis=2) ** 2
        aim, spot, count = normalize(self.origin - self.lamp), 0, 100
        for offset in normalize(rng.normal(size=(count, 3))):
            to_sun = [0, 0, 1] + offset * np.radians(11.4 / 2)
            white = white + 0.5 / count * ~self.intersects(points, to_sun)
            direction = self.lamp + 0.5 * offset - points
            lit = (-normalize(direction) @ aim > np.cos(np.radians(17))) & ~self.intersects(
                points, direction
            )
            spot += (
                lit
                * 3000
                / (4 * np.pi * count)
                * normalize(direction)[..., 2]
                / np.square(direction).sum(axis=2)
            )
        light = white[..., None] + spot[..., None] * convert_hsv(hues[0], 0.8)
        return convert_hsv(hues[1], 0.6) * light / np.pi


@pytest.fixture(scope="module")
def box_meshes():
    return [Mesh(*build_convex_hull(BOX))] * 7


@pytest.mark.parametrize("size", [(64, 64), (48, 96)])
def test_silhouette_matches_ray_traced_box(box_meshes, size):
    env = make_env(meshes=box_meshes, size=size)
    factors = env.sample_independent_factors(6, 0)
    factors[:, 6:9] = CYAN, CYAN, 0  # only the floor is red, apart from a faint specular term
    for row, frame in zip(factors, decode_srgb(env.render_factors(factors)), strict=True):
        subsamples = BoxScene(row).intersects(CAMERA, compute_rays(4 * size[0], 4 * size[1]))
        coverage = subsamples.reshape(size[0], 4, size[1], 4).mean(axis=(1, 3))
        covered = frame[..., 0] < 0.015
        assert (coverage[covered] > 0.5).all() and covered.sum() > 0.75 * (coverage == 1).sum() > 30


def test_floor_lighting_and_shadows_match_ray_tracer(box_meshes):
    env, rng = make_env(meshes=box_meshes), np.random.default_rng(0)
    factors = env.sample_independent_factors(4, 1)
    for row, frame in zip(factors, decode_srgb(env.render_factors(factors)), strict=True):
        scene = BoxScene(row)
        shifts = 0.05 * np.array([0 * UP, UP, -UP, RIGHT, -RIGHT])
        clear = ~scene.intersects(CAMERA, compute_rays() + shifts[:, None, None]).any(axis=0)
        errors = np.abs(frame - scene.compute_floor_light(row[7:9], rng))[clear]
        # The sun gives 0.16, and the spotlight up to 0.4.
        assert errors.mean() < 0.0025 and errors.max() < 0.1


def test_sphere_shading_matches_analytic_lighting():
    sphere = Mesh(*build_convex_hull(normalize(np.random.default_rng(0).normal(size=(3000, 3)))))
    factors = [0, 0, 0, 1, 2, 0.5, 1.3, 4.0, 0, 0]
    frame = decode_srgb(make_env(meshes=[sphere] * 7).render_factors([factors])[0])
    center = np.array([0, 0, OBJECT_SIZE / 2])
    radius = OBJECT_SIZE / 2
    directions = normalize(compute_rays())
    along = directions @ (center - CAMERA)
    chord = radius**2 - np.square(center - CAMERA).sum() + along**2
    inner = chord > 0.3 * radius**2
    points = CAMERA + directions[inner] * (along[inner] - np.sqrt(chord[inner]))[:, None]
    normals = normalize(points - center)

    def compute_irradiance(source):
        direction = source - points
        return (normals * normalize(direction)).sum(axis=1).clip(0) / np.square(direction).sum(
            axis=1
        )

    panel = 50 / 4 * compute_irradiance([0, 0, 7]) * normalize([0, 0, 7] - points)[:, 2]
    white = 0.5 * normals[:, 2].clip(0) + panel
    spot = 3000 / 4 / np.pi * compute_irradiance(BoxScene(factors).lamp)
    expected = (
        convert_hsv(1.3, 1) * (white[:, None] + spot[:, None] * convert_hsv(4.0, 0.8)) / np.pi
    )
    errors = np.abs(frame[inner] - expected.clip(max=1))
    assert inner.sum() > 200 and errors.mean() < 0.012 and errors.max() < 0.08


def test_object_casts_shadow_on_itself():
    """A slab under a roof is shadowed where the camera still sees it."""
    slab, faces = build_convex_hull(BOX / BOX[-1] * [2.22, 2.22, 0.05])
    lift, both = np.array([0, 0, 1.5]), np.vstack([faces, faces + 8])
    roofed = Mesh(np.vstack([slab - lift, slab + lift]), both)
    tiny_roof = Mesh(np.vstack([slab - lift, slab / 100 + lift]), both)
    env = make_env(meshes=[roofed, tiny_roof] + [roofed] * 5)
    frames = decode_srgb(
        env.render_factors([[0, 0, 0, 0, 0, 4.7, 0, 0, 0, shape] for shape in (0, 1)])
    )
    shaded, lit = frames[:, 31:33, 30:34, 0].mean(axis=(1, 2))
    assert shaded < 0.12 and lit > 0.6  # the panel casts no shadows


def test_subpixel_motion_changes_frames_smoothly():
    env = make_env()
    factors = np.tile(env.sample_independent_factors(1, 3), (30, 1))
    factors[:, 1] = np.arange(30) * 0.02
    frames = env.render_factors(factors).astype(int)
    differences = np.abs(np.diff(frames, axis=0))
    assert differences.max(axis=(1, 2, 3)).min() > 3
    assert differences.max() < 0.4 * np.abs(frames[0] - frames[-1]).max()


def test_shapes_are_asymmetric_and_distinct():
    def align_principal_axes(mesh):
        centered = mesh.vertices - mesh.vertices.mean(axis=0)
        return centered @ np.linalg.eigh(centered.T @ centered)[1]

    # A symmetry would map the principal axes onto each other.
    symmetries = [
        np.diag(signs)[list(order)]
        for order in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    ]
    clouds = [align_principal_axes(mesh) for mesh in get_built_in_shapes()]
    assert len(clouds) == 7
    for first, second in itertools.combinations_with_replacement(clouds, 2):
        others = np.array(symmetries[first is second :])
        distances = KDTree(first).query(second[::3] @ others)[0].max(axis=1)
        assert distances.min() > 0.3  # more than a pixel


def test_out_of_range_factors_are_clipped():
    extreme_frame, clipped_frame = make_env().render_factors(
        [[1e30, -9, 3, 0, 0, 0, 0, 0, 0, 99], [2, -2, 2, *[0] * 6, 6]]
    )
    assert np.array_equal(extreme_frame, clipped_frame)
    assert make_env(size=16).render_factors([[-3e38] * 10, [3e38] * 10]).std(axis=(1, 2)).all()


def test_threaded_rendering_matches_serial_rendering(monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 3)
    env = make_env()
    factors = env.sample_independent_factors(25, np.random.default_rng(0))
    expected = np.concatenate([env.simulator.draw(row[None]) for row in factors])
    np.testing.assert_array_equal(env.simulator.draw(factors), expected)
