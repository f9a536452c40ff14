"""`.npz` archives and Minari datasets keep their episodes, actions and targets."""

import zipfile

import gymnasium
import numpy as np
import pytest

import icitris_envs
from icitris_learn import DataError, check, open_data

STEPS = np.arange(12)
ARRAYS = {"observations": STEPS[:, None], "targets": STEPS[:, None] % 2}


@pytest.mark.parametrize(
    "arrays",
    [
        {"episode": STEPS // 4},
        {"episode_ids": np.repeat(["b", "a", "c"], 4)},
        {"dones": STEPS % 4 == 3},
        {"dones": STEPS[1:] % 4 == 3, "targets": ARRAYS["targets"][1:]},
        {"terminals": STEPS == 3, "timeouts": (STEPS == 7)[:, None]},
        {"episode_starts": STEPS % 4 == 0},
        {"episodes": STEPS // 4, "env_id": "Rig-v0", "episode_returns": [1, 2, 3]},
        {"time": (STEPS + STEPS // 4).astype("M8[s]")},
        {"date": 20260100 + np.r_[1:5, 30, 31, 101, 102, 127, 128, 201, 202]},
        {"timestamps": 0.1 * STEPS + STEPS // 4},
    ],
)
def test_archive_markers_give_the_episodes(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **ARRAYS | arrays)
    _, after, targets = open_data(tmp_path / "data.npz")[:]
    assert after.ravel().tolist() == [step for step in STEPS if step % 4]
    np.testing.assert_array_equal(targets, after % 2)


@pytest.mark.parametrize("layout", ["observations", "short targets", "transitions"])
def test_archive_keeps_actions_beside_targets(tmp_path, layout):
    arrays = ARRAYS | {"actions": STEPS + 20}
    if layout != "observations":
        arrays |= {name: arrays[name][1:] for name in ("targets", "actions")}
    if layout == "transitions":
        arrays |= {"observations": STEPS[:-1, None], "next_observations": STEPS[1:, None]}
    np.savez(tmp_path / "data.npz", **arrays)
    buffer = open_data(tmp_path / "data.npz")
    np.testing.assert_equal(
        [buffer.actions(), buffer.targets()[:, 0]], [STEPS[1:] + 20, STEPS[1:] % 2]
    )
    np.savez(tmp_path / "data.npz", **arrays | {"actions": ["left", "right"]})
    assert open_data(tmp_path / "data.npz").actions().shape == (11, 0)


def test_next_observations_are_the_result_of_the_actions_in_their_row(tmp_path):
    before = STEPS[:, None] + 100 * (STEPS[:, None] // 4)
    np.savez(
        tmp_path / "data.npz", observations=before, next_observations=before + 1, actions=before
    )
    buffer = open_data(tmp_path / "data.npz")
    np.testing.assert_array_equal([*buffer[:][:2], buffer.actions()], [before, before + 1, before])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"episode_ends": [4, 8, 12]}, "'episode_ends'.*does not label its 12 rows"),
        ({"observations": np.zeros((12, 3, 32, 32))}, "channels-first"),
        ({"observations": np.zeros((12, 3, 7, 7))}, "channels-first"),
        ({"ep_len": [4, 8]}, "'ep_len'.*add `episodes`"),
        ({"trial_start_indices": [0, 4]}, "'trial_start_indices'.*add `episodes`"),
        ({"resets": STEPS % 4 == 0}, "'resets'.*add `episodes`"),
        ({"terminals": STEPS == 3, "timeouts": [7]}, "'timeouts'.*add `episodes`"),
        ({"targets": np.zeros((12, 33))}, "33 variables"),
    ],
)
def test_intact_archive_is_rejected_with_its_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **ARRAYS | arrays)
    with pytest.raises(DataError, match=message):
        open_data(tmp_path / "data.npz")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_corrupt_stream_of_any_compression_is_reported(tmp_path, method):
    path = tmp_path / "data.npz"
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, array in ARRAYS.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array)
    assert len(open_data(path)) == 11
    content = path.read_bytes()
    path.write_bytes(content[:50] + b"\xff" * 20 + content[70:])
    with pytest.raises(icitris_envs.InputError, match="corrupt"):
        open_data(path)


@pytest.fixture
def minari(minari, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return minari


def test_exported_minari_dataset_round_trips(minari, tmp_path):
    env = gymnasium.make("icitris_envs:CausalPinball-v0")
    with icitris_envs.RecordTransitions(env, tmp_path / "buffer") as env:
        env.action_space.seed(0)
        for step_count in (3, 5):
            env.reset(seed=step_count)
            for _ in range(step_count):
                env.step(env.action_space.sample())
    expected = open_data(tmp_path / "buffer")
    dataset = icitris_envs.export_minari(tmp_path / "buffer", "test/pinball-v0")
    for actual in map(open_data, (dataset, tmp_path / "minari/test/pinball-v0")):
        np.testing.assert_equal(actual[:], expected[:])
        np.testing.assert_equal(actual.actions(), expected.actions())
        assert actual.episode_ids().tolist() == [0] * 3 + [1] * 5
        assert actual.variable_names == expected.variable_names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_dict", [False, True])
def test_minari_dataset_without_targets_keeps_its_steps(minari, is_dict):
    box = gymnasium.spaces.Box(0, 99, (1,), int)
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"a": rows, "b": 2 * rows} if is_dict else rows,
            actions=rows[1:] + 20,
            rewards=rows[1:, 0] / 2,
            terminations=rows[1:, 0] == 4,
            truncations=rows[1:, 0] == 11,
        )
        for rows in np.split(STEPS[:, None], [5])
    ]
    space = gymnasium.spaces.Dict(a=box, b=box) if is_dict else box
    buffer = open_data(
        minari.create_dataset_from_buffers(
            "test/data-v0", episodes, observation_space=space, action_space=box
        )
    )
    before, after, targets = buffer[:]
    steps, scales = np.delete(STEPS, [0, 5]), [1, 2] if is_dict else [1]
    np.testing.assert_equal((before, after), (np.outer(steps - 1, scales), np.outer(steps, scales)))
    np.testing.assert_equal((buffer.actions()[:, 0], buffer.rewards()), (steps + 20, steps / 2))
    np.testing.assert_equal((buffer.terminated(), buffer.truncated()), (steps == 4, steps == 11))
    assert targets.shape == (10, 0) and buffer.episode_ids().tolist() == [0] * 4 + [1] * 6
    assert not check(buffer).ok
