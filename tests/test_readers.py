"""Properties of the readers: data round-trip exactly, and corrupt files raise our errors."""

import csv
import shutil
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import icitris_envs
import icitris_learn
from icitris_envs.causal3d.obj import read_obj

TESTS = Path(__file__).parent
TRIAL_COUNT = 100
seeded_settings = settings(max_examples=30, deadline=None, derandomize=True)
SENSORS = st.tuples(st.integers(1, 3))
IMAGES = array_shapes(min_dims=3, max_dims=3, max_side=4)


@st.composite
def draw_sequence(draw, dtype, shapes, elements=None):
    """Observations, targets and episode labels."""
    row_count = draw(st.integers(2, 15))
    observations = draw(arrays(dtype, (row_count, *draw(shapes)), elements=elements))
    targets = draw(arrays(bool, (row_count, draw(st.integers(1, 3)))))
    return observations, targets, draw(arrays(bool, row_count)).cumsum()


def assert_transitions_equal(buffer, observations, targets, episodes):
    after = 1 + np.flatnonzero(np.diff(episodes) == 0)
    expected = observations[after - 1], observations[after], targets[after]
    for actual, values in zip(buffer[:], expected, strict=True):
        np.testing.assert_array_equal(actual, values, strict=True)


@seeded_settings
@given(
    draw_sequence(float, SENSORS, st.floats(allow_nan=False, allow_infinity=False)),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_round_trips(tmp_path_factory, sequence, delimiter, decimal, quoting):
    observations, targets, episodes = sequence
    columns = {f"do_v{n}": values.astype(int) for n, values in enumerate(targets.T)}
    for n, values in enumerate(observations.T.tolist()):
        columns[f"s{n}"] = [repr(value).replace(".", decimal) for value in values]
    columns["episode"] = episodes
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([list(columns), *zip(*columns.values(), strict=True)])
    assert_transitions_equal(icitris_learn.open_data(path, decimal=decimal), *sequence)


@seeded_settings
@given(draw_sequence(np.uint8, IMAGES | SENSORS), st.sampled_from([np.savez, np.savez_compressed]))
def test_any_archive_round_trips(tmp_path_factory, sequence, save):
    path = tmp_path_factory.mktemp("archive") / "arrays.npz"
    save(path, **dict(zip(("observations", "targets", "episodes"), sequence, strict=True)))
    buffer = icitris_learn.open_data(path)
    assert_transitions_equal(buffer, *sequence)
    if len(buffer):
        assert_transitions_equal(icitris_learn.from_transitions(*buffer[:]), *sequence)


@seeded_settings
@given(draw_sequence(np.uint8, IMAGES), st.sampled_from([np.savez, np.savez_compressed]), st.data())
def test_published_directory_supports_random_access(tmp_path_factory, sequence, save, data):
    (images, targets, _), directory = sequence, tmp_path_factory.mktemp("published")
    save(directory / "train.npz", images=images, targets=targets[1:])
    buffer = icitris_envs.open_buffer(directory)
    assert_transitions_equal(buffer, images, targets, np.zeros(len(images)))
    indices = data.draw(st.lists(st.integers(-len(images), len(images) - 1)))
    np.testing.assert_array_equal(buffer.frames(indices), images[indices])


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("samples"), np.random.default_rng(0)
    shutil.copytree(TESTS / "store/example-v1", directory / "buffer")
    shutil.copytree(TESTS / "learn/example-v1", directory / "model")
    shutil.copy(directory / "model/learner.safetensors", directory)
    icitris_envs.export_published(directory / "buffer", directory / "published", episode=0)
    images, targets = rng.integers(256, size=(2, 4, 4, 3), dtype=np.uint8), np.eye(2)
    np.savez(directory / "arrays.npz", observations=images, targets=targets)
    for name in ("table.csv", "table.csv.gz", "clip.csv", "images.csv"):
        np.savetxt(directory / name, targets, "%g", ",", header="a,do_b", comments="")
    pd.read_csv(directory / "table.csv").to_excel(directory / "table.xlsx")
    pd.read_csv(directory / "table.csv").to_parquet(directory / "table.parquet")
    (directory / "images").mkdir()
    for name, image in zip(("1.png", "2.bmp"), images, strict=True):
        iio.imwrite(directory / "images" / name, image)
    iio.imwrite(directory / "clip.gif", images)
    (directory / "mesh.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0.5\nf 1/1 2/2 -1/3\n")
    return directory


def read_data(path):
    return icitris_learn.open_data(path)[:]


def read_dataset(path):
    truth = icitris_envs.open_truth(path)
    return read_data(path), truth.factors(), truth.independent()[0][:], truth.triplets().frames[:]


READERS = {
    "arrays.npz": read_data,
    "buffer/buffer.json": read_dataset,
    "buffer/frames.zst": read_dataset,
    "buffer/truth/system.json": read_dataset,
    "clip.gif": read_data,
    "images/1.png": read_data,
    "images/2.bmp": read_data,
    "learner.safetensors": icitris_learn.OnlineLearner.load,
    "mesh.obj": read_obj,
    "model/model.json": icitris_learn.load,
    "published/settings.json": read_dataset,
    "published/train.npz": read_dataset,
    "table.csv": read_data,
    "table.csv.gz": read_data,
    "table.parquet": read_data,
    "table.xlsx": read_data,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_truncated_or_corrupt_file_is_read_or_rejected_by_name(sample_directory, name):
    path, source = sample_directory / name, sample_directory / name.partition("/")[0]
    content, rng, messages = path.read_bytes(), np.random.default_rng(0), []
    READERS[name](source)
    for trial, offset in enumerate(rng.integers(len(content), size=TRIAL_COUNT)):
        corrupt_suffix = bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :]
        path.write_bytes(content[:offset] + (corrupt_suffix if trial % 4 else b""))
        try:
            READERS[name](source)
        except (icitris_envs.InputError, icitris_learn.DataError) as error:
            messages.append(str(error))
        finally:
            path.write_bytes(content)
    assert len(messages) > TRIAL_COUNT / 10
    assert not [message for message in messages if source.name not in message]
