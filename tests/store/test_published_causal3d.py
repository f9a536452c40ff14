"""The authors' Causal3DIdent files, as mocks built from the description of their generator."""

import numpy as np
import pytest

from icitris_envs import (
    ENV_IDS,
    InputError,
    export_published,
    open_buffer,
    open_truth,
    record_dataset,
)
from icitris_envs.recorders import dataset

RNG = np.random.default_rng(0)
# A row for each column of the authors' that varies, and the variable that it belongs to.
INTERVENTIONS = np.eye(12, dtype=np.int64)[[0, 1, 2, 3, 4, 6, 7, 8, 9, 10]]
TARGETS = np.eye(7, dtype=bool)[[0, 0, 0, 1, 1, 2, 3, 4, 5, 6]]


def create_mock_arrays(*rows, channels=4):
    raw = RNG.uniform(0, 2, (*rows, 10))
    raw[..., 5] = 0
    return {
        "imgs": RNG.integers(256, size=(*rows, 8, 8, channels), dtype=np.uint8),
        "raw_latents": raw,
        "shape_latents": RNG.integers([7, 1], size=(*rows, 2)).astype(np.uint8),
    }


def get_factors(arrays):
    columns = np.delete(arrays["raw_latents"], 5, axis=-1), arrays["shape_latents"][..., :1]
    return np.concatenate(columns, axis=-1).astype(np.float32)


@pytest.mark.parametrize(
    ("save", "channels"), [(np.savez, 4), (np.savez_compressed, 4), (np.savez, 3)]
)
def test_a_sequence_has_three_channels_seven_targets_and_ten_factors(tmp_path, save, channels):
    arrays = create_mock_arrays(11, channels=channels)
    save(tmp_path / "train.npz", interventions=INTERVENTIONS, **arrays)
    buffer, truth, rgb = open_buffer(tmp_path), open_truth(tmp_path), arrays["imgs"][..., :3]
    for actual_array, expected_array in zip(buffer[:], (rgb[:-1], rgb[1:], TARGETS), strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
    np.testing.assert_array_equal(truth.factors(), get_factors(arrays), strict=True)
    assert buffer.observation_shape == (8, 8, 3)
    assert buffer.variable_names == truth.system.variable_names
    assert truth.system.instant_graph.sum() == 8


@pytest.mark.parametrize("target_rows", [5, 6])
def test_independent_split_accepts_either_target_row_count(tmp_path, target_rows):
    arrays = create_mock_arrays(6)
    np.savez(tmp_path / "test_indep.npz", interventions=np.ones((target_rows, 12)), **arrays)
    frames, factors = open_truth(tmp_path).independent("val")
    np.testing.assert_array_equal(frames, arrays["imgs"][..., :3])
    np.testing.assert_array_equal(factors, get_factors(arrays))


def test_triplets_come_from_the_coarse_file(tmp_path):
    np.savez(
        tmp_path / "test_triplets.npz", interventions=INTERVENTIONS, **create_mock_arrays(10, 3)
    )
    with pytest.raises(InputError, match=r"single columns.*_coarse"):
        open_truth(tmp_path).triplets()
    arrays = create_mock_arrays(2, 3)
    masks = [[1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0], [0] * 3 + [1] * 4 + [0] * 5]
    np.savez(tmp_path / "test_triplets_coarse.npz", interventions=masks, **arrays)
    frames, factors, from_second = open_truth(tmp_path).triplets()
    np.testing.assert_array_equal(frames, arrays["imgs"][..., :3])
    np.testing.assert_array_equal(factors, get_factors(arrays))
    assert from_second.tolist() == [[1, 0, 0, 0, 0, 0, 1], [0, 1, 1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"interventions": TARGETS}, "12 columns, not 7"),
        ({"interventions": 2 * INTERVENTIONS}, "'interventions'.*0 or 1"),
        ({"imgs": np.zeros((11, 8, 8, 3))}, "'imgs'.*uint8"),
        ({"raw_latents": np.zeros((11, 9))}, r"'raw_latents'.*\(11, 10\)"),
        ({"shape_latents": np.full((11, 2), 7)}, "'shape_latents'.*0 to 6"),
    ],
)
def test_inconsistent_arrays_are_rejected(tmp_path, change, message):
    np.savez(
        tmp_path / "train.npz", **create_mock_arrays(11) | {"interventions": INTERVENTIONS} | change
    )
    with pytest.raises(InputError, match=message):
        open_buffer(tmp_path), open_truth(tmp_path).factors()


def test_export_has_published_arrays_and_round_trips(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_MIN_SPLIT_BASE_FRAMES", 50)
    buffer_directory, export_directory = tmp_path / "ours", tmp_path / "theirs"
    record_dataset(ENV_IDS["causal3d"], buffer_directory, 60)
    export_published(buffer_directory, export_directory)
    arrays = np.load(export_directory / "train.npz")
    (_, after, targets) = open_buffer(buffer_directory)[:]
    recorded, exported = open_truth(buffer_directory), open_truth(export_directory)
    np.testing.assert_array_equal(arrays["imgs"][1:], after)
    np.testing.assert_array_equal(get_factors(arrays), recorded.factors())
    columns = targets[:, [0, 0, 0, 1, 1, 1, 2, 3, 4, 5, 6]]
    np.testing.assert_array_equal(arrays["interventions"], np.pad(columns, ((0, 0), (0, 1))))
    assert (export_directory / "val_triplets_coarse.npz").exists()
    for split in ("independent", "triplets"):
        for actual_array, expected_array in zip(
            getattr(exported, split)(), getattr(recorded, split)(), strict=True
        ):
            np.testing.assert_array_equal(actual_array, expected_array)
