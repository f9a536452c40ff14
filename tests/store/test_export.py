import json

import numpy as np
import pytest

from icitris_envs import ENV_IDS, record_dataset
from icitris_envs.errors import InputError
from icitris_envs.store.export import export_published
from icitris_envs.store.reader import open_buffer
from icitris_envs.store.truth import open_truth


def test_exported_episode_is_read_by_numpy(synthetic, tmp_path):
    source = synthetic.write_buffer(tmp_path / "buffer", range(3), range(10, 40))
    output_directory = tmp_path / "out"
    export_published(source, output_directory, episode=1)
    arrays = np.load(output_directory / "train.npz")
    np.testing.assert_array_equal(
        arrays["images"], synthetic.create_frames(range(10, 40)), strict=True
    )
    np.testing.assert_array_equal(arrays["targets"], synthetic.create_targets(range(11, 40)))
    assert arrays["latents"][:, 0].tolist() == list(range(10, 40))
    assert json.loads((output_directory / "settings.json").read_text())["causal_graph"] == [
        [0, 1],
        [0, 0],
    ]
    assert open_buffer(output_directory).variable_names == ("a", "b")
    assert open_truth(output_directory).system.factors == synthetic.system.factors


@pytest.mark.parametrize("episode", [None, 2, -1])
def test_export_requires_valid_episode_index(synthetic, tmp_path, episode):
    source = synthetic.write_buffer(tmp_path / "buffer", range(3), range(4))
    with pytest.raises(InputError, match="from 0 to 1 with --episode"):
        export_published(source, tmp_path / "out", episode)
    assert not (tmp_path / "out").exists()


def test_export_rejects_buffer_without_targets(tmp_path, monkeypatch):
    monkeypatch.setattr("icitris_envs.recorders.dataset._MIN_SPLIT_BASE_FRAMES", 20)
    record_dataset(ENV_IDS["voronoi"], tmp_path / "buffer", 5, actions="position")
    with pytest.raises(InputError, match="requires targets"):
        export_published(tmp_path / "buffer", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_never_overwrites(synthetic, tmp_path, snapshot_files):
    before = snapshot_files(synthetic.write_buffer(tmp_path, range(3)))
    with pytest.raises(InputError, match="already exists"):
        export_published(tmp_path, tmp_path)
    assert snapshot_files(tmp_path) == before
