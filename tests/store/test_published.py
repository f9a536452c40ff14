import json
import tracemalloc

import numpy as np
import pytest

from icitris_envs.errors import InputError
from icitris_envs.store.reader import open_buffer
from icitris_envs.store.truth import open_truth

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(50, 30, 30, 3), dtype=np.uint8)
TARGETS = RNG.integers(2, size=(49, 2)).astype(np.float32)
LATENTS = RNG.normal(size=(50, 2)).astype(np.float32)
GRAPHS = {"causal_graph": [[0.0, 1.0], [0.0, 0.0]], "temporal_causal_graph": [[1, 0], [1, 1]]}


@pytest.mark.parametrize("name", ["pinball", "voronoi"])
def test_published_datasets_match_numpy(shared_data, name):
    directory = shared_data / "published" / name
    truth = open_truth(directory)
    for split in ("train", "val"):
        arrays, buffer = np.load(directory / f"{split}.npz"), open_buffer(directory, split)
        before, after, targets = buffer[:]
        np.testing.assert_array_equal(before, arrays["images"][:-1])
        np.testing.assert_array_equal(after, arrays["images"][1:])
        np.testing.assert_array_equal(targets, arrays["targets"])
        np.testing.assert_array_equal(truth.factors(split), arrays["latents"])
        assert buffer.variable_names == truth.system.variable_names
    for split, actual in (("indep", truth.independent()), ("triplets", truth.triplets())):
        arrays = np.load(directory / f"test_{split}.npz")
        for values, key in zip(actual, ("images", "latents", "targets"), strict=False):
            np.testing.assert_array_equal(values, arrays[key])


def test_pinball_targets_belong_to_the_frame_that_they_produced(shared_data):
    directory = shared_data / "published" / "pinball"
    buffer = open_buffer(directory)
    before, after = (open_truth(directory).factors()[frames, 9] for frames in buffer.pairs())
    # A paddle rises only when it is targeted.
    assert (after > before).sum() > 20
    assert buffer.targets()[after > before, buffer.variable_names.index("paddle_left")].all()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_only_images_and_targets_are_required(tmp_path, snapshot_files, save):
    save(tmp_path / "train.npz", images=IMAGES, targets=np.asfortranarray(TARGETS))
    files = snapshot_files(tmp_path)
    buffer, indices = open_buffer(tmp_path), np.array([48, 3, 4, 5, 3, 0, 30])
    expected = IMAGES[indices], IMAGES[indices + 1], TARGETS[indices]
    for actual_array, expected_array in zip(buffer[indices], expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)
    assert buffer.variable_names == ("c0", "c1")
    assert snapshot_files(tmp_path) == files
    with pytest.raises(InputError, match="no ground truth"):
        open_truth(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_image_reads_use_bounded_memory(tmp_path, save):
    images = np.zeros((2000, 64, 64, 4), np.uint8)
    save(tmp_path / "train.npz", images=images, targets=np.zeros((1999, 1)))
    tracemalloc.start()
    open_buffer(tmp_path)[[0, 1998]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 8


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": None}, "no array 'images'; it holds targets"),
        ({"targets": None}, "no array 'targets'"),
        ({"targets": np.zeros((50, 2))}, "50 images and 50 rows.*needs 49"),
        ({"targets": TARGETS[:, 0]}, "shape \\(steps, variables\\)"),
        ({"targets": TARGETS * np.nan}, "must be 0 or 1.*nan"),
        ({"targets": TARGETS.astype(object)}, "pickled"),
        ({"images": IMAGES / 255}, "uint8.*float64"),
        ({"images": IMAGES[..., 0]}, "4 axes"),
        ({"images": np.asfortranarray(IMAGES)}, "column-major"),
        ({"images": IMAGES[:1], "targets": TARGETS[:0]}, "needs two"),
        ({"keys_targets": ["a", "b", "c"]}, "names 3 variables"),
    ],
)
def test_inconsistent_arrays_are_rejected(tmp_path, arrays, message):
    arrays = {"images": IMAGES, "targets": TARGETS} | arrays
    np.savez(tmp_path / "train.npz", **{k: v for k, v in arrays.items() if v is not None})
    with pytest.raises(InputError, match=message):
        open_buffer(tmp_path)


def test_missing_and_corrupt_files_are_rejected(tmp_path):
    path = tmp_path / "train.npz"
    with pytest.raises(InputError, match="does not exist"):
        open_buffer(tmp_path / "absent")
    with pytest.raises(InputError, match="holds neither"):
        open_buffer(tmp_path)
    np.savez_compressed(path, images=IMAGES, targets=TARGETS)
    with pytest.raises(InputError, match="is a file"):
        open_buffer(path)
    with pytest.raises(InputError, match="no val split"):
        open_buffer(tmp_path, "val")
    content = path.read_bytes()
    for corrupt_content in (b"", content[:-30], content[:70_000] + bytes(50) + content[70_050:]):
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match="truncated, corrupt"):
            open_buffer(tmp_path)[0]


@pytest.fixture
def truth_directory(tmp_path):
    np.savez(tmp_path / "val_indep.npz", images=IMAGES, latents=LATENTS, targets=np.ones((50, 2)))
    (tmp_path / "settings.json").write_text(json.dumps(GRAPHS), encoding="utf-8-sig")
    return tmp_path


def test_missing_test_split_falls_back_to_val(truth_directory):
    truth = open_truth(truth_directory)
    frames, factors = truth.independent()
    assert len(frames) == 50
    np.testing.assert_array_equal(frames[45:99], IMAGES[45:])
    np.testing.assert_array_equal(factors, LATENTS)
    assert truth.system.instant_graph.tolist() == GRAPHS["causal_graph"]
    assert truth.system.temporal_graph.tolist() == GRAPHS["temporal_causal_graph"]
    with pytest.raises(InputError, match="no test_triplets or val_triplets"):
        truth.triplets()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "graphs are unknown"),
        (json.dumps(GRAPHS | {"causal_graph": [[0, 1], [0]]}), "'causal_graph'.*2 lists of 2"),
        (json.dumps(GRAPHS | {"causal_graph": [[0, 0.5], [0, 0]]}), "each 0 or 1"),
        (json.dumps(GRAPHS | {"temporal_causal_graph": None}), "'temporal_causal_graph'"),
    ],
)
def test_invalid_settings_are_rejected(truth_directory, settings, message):
    (truth_directory / "settings.json").write_text(settings)
    with pytest.raises(InputError, match=message):
        open_truth(truth_directory)


@pytest.mark.parametrize("latents", [LATENTS[:-1], LATENTS[:, :1], LATENTS + np.inf])
def test_invalid_factors_are_rejected(truth_directory, latents):
    np.savez(truth_directory / "val_indep.npz", images=IMAGES, latents=latents, targets=TARGETS)
    with pytest.raises(InputError, match="'latents'"):
        open_truth(truth_directory).independent()
