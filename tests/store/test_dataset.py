import errno
import os
import shutil
import tracemalloc

import gymnasium
import numpy as np
import pytest
import tyro

import icitris_envs
from icitris_envs import (
    ENV_IDS,
    IndependentTargets,
    InputError,
    RecordTransitions,
    RecordVectorTransitions,
    RingBuffer,
    open_buffer,
    open_truth,
    record_dataset,
)
from icitris_envs.recorders import dataset
from icitris_envs.recorders.generator import FrameGenerator
from icitris_learn.cli.export import export
from icitris_learn.cli.merge import merge
from icitris_learn.cli.record import record

VORONOI = ENV_IDS["voronoi"]
NOISY_OPTIONS = {
    "target_noise": 0.3,
    "observation_noise": 4,
    "never_targeted": [1],
    "frame_skip": 2,
}


@pytest.fixture(autouse=True)
def small_splits(monkeypatch):
    monkeypatch.setattr(dataset, "_MIN_SPLIT_BASE_FRAMES", 100)


def read_all_frames(path, split="train"):
    return open_buffer(path, split).frames(slice(None))


@pytest.mark.parametrize("options", [{}, NOISY_OPTIONS, {"observation": "factors"}], ids=str)
@pytest.mark.parametrize("env_id", ENV_IDS.values())
def test_recorded_sequence_matches_gymnasium_rollout(tmp_path, env_id, options):
    assert record_dataset(env_id, tmp_path, 400, intervention_cost=0.25, **options) == 400
    buffer, truth = open_buffer(tmp_path), open_truth(tmp_path)
    env = gymnasium.make(env_id, max_episode_steps=-1, intervention_cost=0.25, **options)
    first, info = env.reset(seed=buffer.manifest.recordings[0]["reset_seed"])
    frames, rewards, _, _, infos = zip(*map(env.step, buffer.actions()), strict=True)
    before, after, targets = buffer[:]
    np.testing.assert_array_equal(before, np.array([first, *frames[:-1]]), strict=True)
    np.testing.assert_array_equal(after, frames)
    np.testing.assert_array_equal(targets, [step["targets"] for step in infos])
    np.testing.assert_array_equal(buffer.rewards(), rewards)
    for key, actual in (("factors", truth.factors()), ("applied_targets", truth.applied_targets())):
        np.testing.assert_array_equal(actual, [step[key] for step in (info, *infos)])
    assert targets.any()
    assert not buffer.episode_ids().any()
    np.testing.assert_array_equal(truth.system.instant_graph, env.unwrapped.instant_graph)


@pytest.mark.parametrize("env_id", ENV_IDS.values())
def test_splits_follow_published_protocol(tmp_path, env_id):
    record_dataset(env_id, tmp_path, 1200)
    truth, env = open_truth(tmp_path), gymnasium.make(env_id).unwrapped
    factor_variables = [factor.variable for factor in env.system.factors]
    split_factors = [truth.factors()]
    for split in ("val", "test"):
        sequence = truth.factors(split)
        assert len(open_buffer(tmp_path, split)) == 119
        np.testing.assert_array_equal(
            read_all_frames(tmp_path, split), env.render_factors(sequence)
        )
        frames, independent = truth.independent(split)
        np.testing.assert_array_equal(frames, env.render_factors(independent))
        assert len(frames) == 300
        correlations = np.corrcoef(independent.T)[
            np.not_equal.outer(factor_variables, factor_variables)
        ]
        assert np.abs(correlations).max() < 0.25
        frames, factors, from_second = truth.triplets(split)
        rendered = env.render_factors(factors.reshape(360, -1))
        np.testing.assert_array_equal(frames, rendered.reshape(frames.shape))
        for (first, second, third), mask in zip(factors, from_second, strict=True):
            assert 0 < mask.sum() < len(mask)
            assert (first != second).any()
            assert first.tolist() in sequence.tolist() and second.tolist() in sequence.tolist()
            assert third.tolist() == [
                (first, second)[int(mask[v])][c] for c, v in enumerate(factor_variables)
            ]
        split_factors += [sequence, independent]
    assert len({factors[:50].tobytes() for factors in split_factors}) == 5


def test_seed_is_reproducible_and_append_uses_new_stream(tmp_path, snapshot_files):
    first, same, other = (tmp_path / name for name in "abc")
    for path, seed in ((first, 3), (same, 3), (other, 4)):
        record_dataset(VORONOI, path, 50, seed)
    np.testing.assert_array_equal(read_all_frames(first), read_all_frames(same))
    np.testing.assert_array_equal(*(open_truth(p).triplets().factors for p in (first, same)))
    splits = snapshot_files(first / "splits")
    assert record_dataset(VORONOI, first, 30, 3, append=True, variables=6) == 80
    assert open_buffer(first).episode_ids().tolist() == [0] * 49 + [1] * 29
    assert snapshot_files(first / "splits") == splits
    factors = np.vstack([open_truth(path).factors() for path in (first, other)])
    assert len(np.unique(factors, axis=0)) == 130
    with pytest.raises(InputError, match="both recorded with seed 3"):
        icitris_envs.merge_buffers([first, same], tmp_path / "merged")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"append": False}, "already holds 20 frames"),
        ({"world_seed": 1}, "world_seed is 0, not 1"),
        ({"env_id": ENV_IDS["pinball"]}, "id is 'Voronoi-v0', not 'CausalPinball-v0'"),
    ],
)
def test_rejected_recording_leaves_buffer_unchanged(tmp_path, snapshot_files, arguments, message):
    record_dataset(VORONOI, tmp_path, 20)
    before = snapshot_files(tmp_path)
    with pytest.raises(InputError, match=message):
        record_dataset(**{"env_id": VORONOI, "out": tmp_path, "append": True} | arguments)
    assert snapshot_files(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames": 1}, "frames must be"),
        ({"frames": 0, "append": True}, "frames must be"),
        ({"frames": 10**12}, "frames must be"),
        ({"seed": -1}, "seed must be"),
        ({"env_id": "Absent-v0"}, "no environment"),
        ({"env_id": "CartPole-v1"}, "RecordTransitions"),
        ({"actions": "values"}, "RecordTransitions"),
        ({"color": 1}, "no option 'color'"),
        ({"policy": "all"}, "policy must be one of"),
        ({"policy": IndependentTargets(2)}, "policy has 2 variables"),
        ({"policy": "single", "target_rate": 2}, "rate must be"),
        ({"target_rate": 0.5}, "needs a policy"),
    ],
)
def test_invalid_options_are_rejected_before_creating_directory(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        record_dataset(**{"env_id": VORONOI, "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()


def test_the_policy_sets_the_targets(tmp_path):
    def record_targets(name, **arguments):
        record_dataset(VORONOI, tmp_path / name, 2000, variables=3, **arguments)
        return open_buffer(tmp_path / name).targets()

    single = record_targets("default")
    assert single.sum(axis=1).max() == 1
    np.testing.assert_allclose(single.mean(axis=0), 0.2, atol=0.04)
    grouped = record_targets("grouped", policy="grouped", target_rate=1)
    assert np.unique(grouped, axis=0).tolist() == [[0, 1, 1], [1, 0, 1]]
    assert (record_targets("own", policy=IndependentTargets(3, [1, 0, 1], 0)) == [1, 0, 1]).all()


def test_splits_can_be_added_after_full_disk(tmp_path, monkeypatch):
    def sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_on_full_disk(*arguments):
        write(*arguments)
        patch.setattr(os, "fsync", sync)

    write = FrameGenerator.write_triplets
    with monkeypatch.context() as patch, pytest.raises(OSError, match="--append --frames 0"):
        patch.setattr(FrameGenerator, "write_triplets", write_on_full_disk)
        record_dataset(VORONOI, tmp_path, 200)
    with pytest.raises(InputError, match="no test_triplets"):
        open_truth(tmp_path).triplets()
    shutil.copytree(tmp_path / "splits/val", tmp_path / "splits/.killed.partial")
    assert record_dataset(VORONOI, tmp_path, 0, append=True) == 200
    assert len(open_truth(tmp_path).triplets().frames) == 20
    assert len(list((tmp_path / "splits").iterdir())) == 6


def test_memory_does_not_grow_with_the_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_SPLIT_BASE_FRAMES", 100)
    peaks = []
    for index, frames in enumerate((10, 1000, 10_000)):  # the first loads the kernels
        tracemalloc.start()
        record_dataset(VORONOI, tmp_path / str(index), frames)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
@pytest.mark.parametrize("env_id", ENV_IDS.values())
def test_native_vector_recording_matches_single_env(tmp_path, env_id, mode):
    inner_envs = gymnasium.make_vec(env_id, 2, max_episode_steps=4, autoreset_mode=mode)
    envs = RecordVectorTransitions(inner_envs, tmp_path)
    policy = inner_envs.unwrapped.default_policy(0)
    envs.reset(seed=5)
    for _ in range(10):
        truncated = envs.step(policy.sample(2))[3]
        if mode.name == "DISABLED" and truncated.any():
            envs.reset(options={"reset_mask": truncated})
    envs.close()
    buffer, ring = open_buffer(tmp_path), RingBuffer(50)
    assert len(buffer) == (16 if mode.name == "NEXT_STEP" else 20)
    second_env_indices = np.flatnonzero(buffer.episode_ids() % 2)
    env = RecordTransitions(gymnasium.make(env_id, max_episode_steps=4), ring)
    env.reset(seed=6)
    for action in buffer.actions()[second_env_indices]:
        if env.step(action)[3]:
            env.reset()
    for actual_array, expected_array in zip(buffer[second_env_indices], ring[:], strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)
    np.testing.assert_array_equal(buffer.truncated()[second_env_indices], ring.truncated())
    # The same environment, so its splits can be added.
    assert record_dataset(env_id, tmp_path, 0, append=True) == buffer.frame_count
    rendered = env.unwrapped.render_factors(open_truth(tmp_path).factors())
    np.testing.assert_array_equal(read_all_frames(tmp_path), rendered)


def test_record_merge_and_export_commands_round_trip(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "--variables 3 --graph chain --temporal-graph none --size 16 24 --never-targeted c1"
    for seed in (0, 1):
        tyro.cli(record, args=f"voronoi --out {seed} --seed {seed} --frames 60 {options}".split())
    tyro.cli(merge, args=["0", "1", "--out", "both"])
    tyro.cli(export, args=["both", "--published", "npz", "--episode", "1"])
    assert "both: 120 frames in 2 episodes" in capsys.readouterr().out

    arrays = np.load("npz/train.npz")
    assert arrays["images"].shape == (60, 16, 24, 3)
    np.testing.assert_array_equal(arrays["images"], read_all_frames("1"))
    assert arrays["targets"].any(axis=0).tolist() == [True, False, True]
    exported, recorded = open_truth("npz"), open_truth("0")
    assert (exported.system.instant_graph.sum(), exported.system.temporal_graph.sum()) == (2, 0)
    np.testing.assert_array_equal(read_all_frames("npz", "val"), read_all_frames("0", "val"))
    for split in ("independent", "triplets"):
        for actual_array, expected_array in zip(
            *(getattr(t, split)() for t in (exported, recorded)), strict=True
        ):
            np.testing.assert_array_equal(actual_array, expected_array)
    with pytest.raises(InputError, match="choose voronoi or pinball"):
        record("chess", tmp_path / "chess")
    with pytest.raises(InputError, match="either --published"):
        export(tmp_path / "both")


def test_minari_export_of_voronoi_is_lossless(tmp_path, monkeypatch, minari):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    record_dataset(VORONOI, tmp_path / "buffer", 40)
    export(tmp_path / "buffer", minari="icitris/voronoi-v0")
    (episode,) = minari.load_dataset("icitris/voronoi-v0")
    np.testing.assert_array_equal(episode.observations, read_all_frames(tmp_path / "buffer"))
    np.testing.assert_array_equal(
        episode.infos["factors"], open_truth(tmp_path / "buffer").factors()
    )
