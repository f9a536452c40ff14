import copy
import shutil

import gymnasium
import numpy as np
import pytest

from icitris_envs import ENV_IDS, InputError, open_buffer, record_dataset
from icitris_envs.causal3d import obj
from icitris_envs.causal3d.obj import read_obj
from icitris_envs.recorders import dataset
from icitris_learn.cli.record import record

CORNERS = "v 0 0 0\nv 2 0 0\nv 2 0 1\nv 0 0 1\nv 0 4 0\n"
FACES = "f 1 2 3 4\nf 2 1 5\nf 3 2 5\nf 4 3 5\nf 1 4 5\n"
PYRAMID = CORNERS + FACES


def make_env(meshes):
    return gymnasium.make(ENV_IDS["causal3d"], meshes=meshes).unwrapped


def render_silhouettes(meshes):
    """Return the red channel of frames in which only the floor is red."""
    env = make_env(meshes)
    factors = env.sample_independent_factors(20, 0)
    factors[:, 6:9] = np.pi, np.pi, 0
    return env.render_factors(factors)[..., 0].astype(int)


@pytest.fixture
def write_obj(tmp_path):
    def write_obj(content, name="mesh.obj"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_obj


@pytest.fixture
def mesh_directory(write_obj):
    paths = [write_obj(PYRAMID.replace("v 0 4", f"v {i} 4"), f"meshes/{i}.OBJ") for i in range(7)]
    return paths[0].parent


def test_mesh_is_centered_scaled_and_converted_to_z_up(write_obj):
    mesh = read_obj(write_obj(PYRAMID))
    assert mesh.vertices.max(axis=0) == pytest.approx([1.11, 0.555, 2.22])
    assert mesh.vertices[mesh.vertices[:, 2].argmax()] == pytest.approx([-1.11, 0.555, 2.22])
    assert len(mesh.faces) == 6


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PYRAMID.replace("\n", " \r\n").replace(" ", "\t"),
        b"# W\xfcrfel\nmtllib a.mtl\no W\xfcrfel\nvn 0 0 1\nvt 0 0\ns off\n" + PYRAMID.encode(),
        PYRAMID.replace("f 2 1 5", "f 2/1/1 1//1 5/1 # a side").rstrip(),
        PYRAMID.replace("f 2 1 5", "f -4 \\\n -5 -1"),
        PYRAMID.replace("v 2 0 1", "v 2.0e0 -0 +1. 0.5 0.5 0.5") + "v 99 99 99\nl 1 6\n",
    ],
)
def test_equivalent_obj_syntax_gives_equal_meshes(write_obj, content):
    assert read_obj(write_obj(content, "other.obj")) == read_obj(write_obj(PYRAMID))


@pytest.mark.parametrize(
    "faces",
    [
        "f 1 4 3 2\nf 1 2 5\nf 2 3 5\nf 3 4 5\nf 4 1 5\n",
        FACES.replace("f 2 1 5", "f 1 2 5"),
        FACES + "f 1 1 2\n",
    ],
    ids=["inside out", "one face flipped", "a face without area"],
)
def test_face_winding_does_not_change_silhouette(write_obj, faces):
    expected, actual = (
        render_silhouettes([write_obj(CORNERS + text)] * 7) for text in (FACES, faces)
    )
    assert np.abs(expected - actual).max() < 40 < expected.mean() - expected.min()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no faces"),
        (CORNERS, "no faces"),
        (bytes(range(256)), "no faces"),
        (PYRAMID.encode("utf-16"), "UTF-8"),
        (PYRAMID.replace("v 2 0 0", "v 2,5 0 0"), "line 2 .*2,5.*three finite numbers"),
        (PYRAMID.replace("v 2 0 0", "v 2 0"), "line 2 .*three finite"),
        (PYRAMID.replace("v 2 0 0", "v 2 nan 0"), "line 2 .*three finite"),
        (PYRAMID + "f 1 2", "line 11 .*three or more"),
        (PYRAMID + "f 1 2 x", "line 11 .*three or more"),
        *((PYRAMID + f"f 1 2 {number}", f"no vertex {number} among") for number in (0, 6, -6)),
        ("v 1 1 1\nf 1 1 1", "zero area"),
        ("v 0 0 0\nv 1 1 1\nv 2 2 2\nf 1 2 3", "zero area"),
    ],
)
def test_invalid_obj_error_names_file_and_line(write_obj, content, message):
    with pytest.raises(InputError, match=f"mesh.obj.*{message}"):
        read_obj(write_obj(content))


def test_oversized_obj_is_rejected(write_obj):
    path = write_obj(CORNERS + "f 1 2 3 4\n" * (obj.MAX_TRIANGLES // 2 + 1))
    with pytest.raises(InputError, match="100,000 triangles; simplify"):
        read_obj(path)
    with path.open("ab") as file:
        file.truncate(obj.MAX_BYTES + 1)
    with pytest.raises(InputError, match="16 MiB; simplify"):
        read_obj(path)


def test_meshes_option_requires_seven_files(mesh_directory):
    paths = sorted(mesh_directory.iterdir())
    assert make_env(mesh_directory).config == make_env([str(path) for path in paths]).config
    for meshes, message in (
        (paths[0], "is not a directory"),
        (mesh_directory.parent, "holds 0"),
        (paths[:6], "not 6 files"),
        ([*paths[:6], mesh_directory / "absent.obj"], "absent.obj is not a file"),
        (7, "not 7"),
        ([None] * 7, r"not \[None"),
    ):
        with pytest.raises(InputError, match=message):
            make_env(meshes)


def test_env_copy_does_not_need_mesh_files(mesh_directory):
    env = make_env(mesh_directory)
    shutil.rmtree(mesh_directory)
    assert np.array_equal(copy.deepcopy(env).reset(seed=0)[0], env.reset(seed=0)[0])


def test_recording_identifies_meshes_by_geometry(mesh_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_MIN_SPLIT_BASE_FRAMES", 20)
    output_directory = tmp_path / "buffer"
    record("causal3d", output_directory, 5, meshes=mesh_directory)
    moved = mesh_directory.rename(tmp_path / "moved")
    record("causal3d", output_directory, 5, append=True, meshes=moved)
    (moved / "3.OBJ").write_text(PYRAMID)
    for meshes in (moved, None):
        with pytest.raises(InputError, match="meshes is"):
            record_dataset(ENV_IDS["causal3d"], output_directory, 5, append=True, meshes=meshes)
    assert open_buffer(output_directory).frame_count == 10


def test_scanned_and_modeled_meshes_are_rendered(shared_data):
    env = make_env(shared_data / "meshes")
    # The counts of their README. The second mesh is open, so its faces count twice.
    counts = [15_894, 2 * 16_719, 1886, 7116, 6720, 1654, 9438]
    assert [len(mesh.faces) for mesh in env.config.meshes] == counts
    frames = env.render_factors([[0, 0, 0, 0, 5.5, 1, 0, 0, np.pi, shape] for shape in range(7)])
    red = frames[..., 0] > 2.0 * frames[..., 1]
    assert (red.sum(axis=(1, 2)) > 25).all() and not red[:, 40:].any()
    assert len(np.unique(red, axis=0)) == 7
