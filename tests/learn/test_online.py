import logging
import shutil
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn import DataError, OnlineLearner
from icitris_learn.online import replay
from icitris_learn.online.drift import compute_drift_score
from icitris_learn.online.schedule import Schedule

ENV_ID = "icitris_envs:Voronoi-v0"
ENV_OPTIONS = {"variables": 3, "size": 16, "max_episode_steps": 5}
NAMES = "c0", "c1", "c2"


def read_transitions(learner):
    data = learner.replay.create_dataset()
    return data.read(data.before), data.read(data.after), data.targets


def assert_equal_transitions(actual, expected):
    for actual_part, expected_part in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_part, expected_part)


def stream_buffer(learner, buffer, start, stop, batch_size):
    for first in range(start, stop, batch_size):
        learner.observe(*buffer[first : min(first + batch_size, stop)])


def simulate_sensors(step_count, seed, center=0.0):
    """Two autoregressive variables and four sensors, of which two respond only above 5."""
    rng = np.random.default_rng(seed)
    targets, values = rng.random((step_count, 2)) < 0.15, np.zeros((step_count + 1, 2))
    for t, samples in enumerate(rng.normal(size=(step_count, 2))):
        values[t + 1] = np.where(targets[t], samples, 0.8 * values[t] + 0.3 * samples)
    x, y = values.T + center
    sensors = np.stack([x + y, x - y, *(np.maximum(0, v - 5) ** 2 for v in (x, y))], 1)
    return (sensors[:-1], sensors[1:], targets), values[1:]


@pytest.mark.training
def test_later_round_is_accurate_and_aligned_with_the_first(voronoi):
    buffer, truth = icitris_envs.open_buffer(voronoi), icitris_envs.open_truth(voronoi)
    learner, frames = OnlineLearner((16, 16, 3), NAMES), buffer.frames(slice(1000))
    untrained = learner.model
    assert not untrained.encode(frames).any() and not untrained.instant_graph.any()
    stream_buffer(learner, buffer, 0, 5000, 500)
    early, features = learner.model, learner.model.encode(frames)
    stream_buffer(learner, buffer, 5000, len(buffer), 3000)
    late = learner.update()
    assert icitris_learn.judge(learner).held_out_steps == 1900
    assert learner.rounds == 2 and learner.seen == len(buffer)
    np.testing.assert_array_equal(early.encode(frames), features)
    np.testing.assert_array_equal(untrained.assignment, late.assignment)
    np.testing.assert_array_equal(late.instant_graph, truth.system.instant_graph)
    assert icitris_learn.evaluate(late, voronoi).as_dict()["r2_diag"] > 0.97
    columns = [0, 8, 16]
    correlations = np.corrcoef(features[:, columns].T, late.encode(frames)[:, columns].T)[:3, 3:]
    assert correlations.diagonal().min() > 0.9
    assert np.abs(late.decode(late.encode(frames)).astype(int) - frames).mean() < 3


@pytest.mark.training
def test_result_is_independent_of_batching_and_of_save_and_load(tmp_path):
    steps, _ = simulate_sensors(6000, 0)
    uninterrupted, resumed = (
        OnlineLearner((4,), ["x", "y"], seed=3, effort=0.05) for _ in range(2)
    )
    state = torch.get_rng_state()
    uninterrupted.observe(*steps)
    assert torch.equal(state, torch.get_rng_state())
    for start, stop in ((0, 0), (0, 3001), (3001, 4500), (4500, 6000)):
        resumed.observe(*(part[start:stop] for part in steps))
        resumed.save(tmp_path / "learner")
        resumed = OnlineLearner.load(tmp_path / "learner")
    assert resumed.rounds == 1 and resumed.schedule == uninterrupted.schedule
    np.testing.assert_array_equal(
        resumed.update().encode(steps[0]), uninterrupted.update().encode(steps[0])
    )


def test_save_keeps_other_files_and_load_rejects_corrupt_ones(tmp_path):
    learner, path = OnlineLearner((4,), ["x"]), tmp_path / "notes"
    path.write_text("user data")
    with pytest.raises(DataError, match="overwrite=True"):
        learner.save(path)
    assert path.read_text() == "user data"
    learner.save(path, overwrite=True)
    content = path.read_bytes()
    for corrupted, message in (
        (content[:-5], "corrupt"),
        (content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (content.replace(b'version\\": 2', b'version\\": 3', 1), "version 3.*newer"),
    ):
        path.write_bytes(corrupted)
        with pytest.raises(DataError, match=message):
            OnlineLearner.load(path)
    with pytest.raises(DataError, match="missing"):
        OnlineLearner.load(tmp_path / "absent")


def test_replay_buffer_respects_both_limits_and_keeps_transitions_intact(monkeypatch):
    values = np.arange(30_001, dtype=np.float32)[:, None]
    for capacity, max_bytes, max_count in ((4096, 2**30, 4096), (100_000, 50_000, 7000)):
        monkeypatch.setattr(replay, "MAX_BYTES", max_bytes)
        replay_buffer = replay.ReplayBuffer((1,), values.dtype, ("a",), capacity)
        replay_buffer.add(values[:-1], values[1:], values[1:] % 3 == 0)
        data = replay_buffer.create_dataset()
        before, after = data.read(data.before), data.read(data.after)
        assert 2000 < len(after) <= max_count and after[-1] == 30_000
        assert data.frame_count < 1.01 * len(after)  # each frame is kept once
        assert_equal_transitions((after - 1, after % 3 == 0), (before, data.targets))


@pytest.mark.training
def test_distribution_shift_triggers_a_round():
    learner = OnlineLearner((4,), ["x", "y"], effort=0.3)
    learner.observe(*simulate_sensors(4096, 0)[0])
    old, (steps, _) = learner.model, simulate_sensors(6144, 1, center=8)
    learner.observe(*steps)
    errors = [np.abs(m.decode(m.encode(steps[1])) - steps[1]).mean() for m in (old, learner.model)]
    assert learner.rounds > 1 and errors[1] < 0.01 * errors[0]


@pytest.mark.training
def test_lost_coverage_is_reported_once_and_keeps_the_model(caplog):
    learner = OnlineLearner((4,), ["x", "y"], effort=0.05, capacity=4096)
    learner.observe(*simulate_sensors(4096, 0)[0])
    model, (before, after, targets) = learner.model, simulate_sensors(30_000, 1)[0]
    with caplog.at_level(logging.WARNING):
        learner.observe(before, after, targets & [True, False])
    assert caplog.text.count("coverage is lost") == 1 and "target y almost never" in caplog.text
    assert learner.coverage() == pytest.approx({"x": 0.15, "y": 0}, abs=0.03)
    assert learner.model is model


def test_newly_targeted_variable_triggers_a_round():
    schedule, targets = Schedule(), np.random.default_rng(0).random((12_000, 2)) < 0.2
    schedule.record_success(11_000, targets & [True, False], drift_score=1.0)
    assert not schedule.is_due(20_000, targets & [True, False], lambda: 1.0)
    assert [schedule.is_due(count, targets, lambda: 1.0) for count in (22_000, 26_000)] == [0, 1]


@pytest.mark.training
def test_untrainable_data_log_a_warning_and_are_retried(caplog):
    before, after, targets = simulate_sensors(9000, 0)[0]
    learner = OnlineLearner((4,), ["x", "y"], effort=0.05)
    learner.observe(before[:4096], after[:4096], targets[:4096] & False)
    assert "no step has an intervention" in caplog.text and not learner.rounds
    with pytest.raises(DataError, match="no step has an intervention"):
        learner.update()
    learner = OnlineLearner((4,), ["x", "y"], effort=0.05, force=True)
    learner.observe(before, after, targets & (np.arange(9000) >= 4096)[:, None])
    assert learner.rounds == 1


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_recorder_sends_the_same_transitions_as_to_a_ring_buffer(mode):
    learner, ring = OnlineLearner((16, 16, 3), NAMES), icitris_envs.RingBuffer(1000)
    for sink in (learner, ring):
        policy = icitris_envs.SingleTargets(3, seed=0)
        if mode is None:
            env = icitris_envs.RecordTransitions(gymnasium.make(ENV_ID, **ENV_OPTIONS), sink)
        else:
            env = gymnasium.make_vec(ENV_ID, 3, autoreset_mode=mode, **ENV_OPTIONS)
            env = icitris_envs.RecordVectorTransitions(env, sink)
        env.reset(seed=0)
        for step in range(40):
            ended = env.step(policy.sample(mode and 3))[3]
            if (mode is None and ended) or step == 17:
                env.reset()
    assert len(ring) >= 40
    assert_equal_transitions(read_transitions(learner), ring[:])


def test_follow_observes_each_appended_transition_once(tmp_path):
    directory, learner = tmp_path / "data", OnlineLearner((16, 16, 3), NAMES)

    def record_episode(seed):
        time.sleep(0.1 * seed)
        env = gymnasium.make(ENV_ID, variables=3, size=16)
        with icitris_envs.RecordTransitions(env, directory, append=True) as env:
            env.reset(seed=seed)
            for targets in icitris_envs.SingleTargets(3, seed=seed).sample(100):
                env.step(targets)

    writer = threading.Thread(target=lambda: [record_episode(1), record_episode(0)])
    writer.start()
    observed_count = learner.follow(directory, patience=2)
    writer.join()
    assert observed_count + learner.follow(directory) == 200
    learner.save(tmp_path / "learner")
    record_episode(2)
    learner = OnlineLearner.load(tmp_path / "learner")
    assert learner.follow(directory) == 100
    assert_equal_transitions(read_transitions(learner), icitris_envs.open_buffer(directory)[:])
    shutil.rmtree(directory)
    record_episode(3)
    assert learner.follow(directory) == 100


@pytest.mark.parametrize(
    ("before", "after", "targets", "message"),
    [
        (np.ones(4), np.ones(4), [0, 1], "add an axis"),
        (
            np.ones((2, 4)),
            np.ones((3, 4)),
            np.ones((3, 2)),
            "`before` has 2 rows, but `after` has 3",
        ),
        (np.ones((1, 4)), np.ones((1, 4)), [[0, 0.5]], "0 or 1"),
        (np.ones((1, 4)), np.ones((1, 4)), [[0, 1, 0]], r"shape \(1, 2\)"),
        (np.ones((1, 4)), np.full((1, 4), np.nan), [[0, 1]], "NaN"),
        (np.ones((1, 4)), np.ones((1, 4)), [[0, 1]], "were uint8"),
    ],
)
def test_invalid_transitions_are_rejected_and_not_stored(before, after, targets, message):
    learner = OnlineLearner((4,), ["x", "y"])
    learner.observe(*np.ones((2, 1, 4), np.uint8), [[1, 0]])
    with pytest.raises(DataError, match=message):
        learner.observe(before, after, targets)
    assert learner.seen == 1


@pytest.mark.parametrize("value", [np.uint16(300), np.int8(-1), np.float32(0.5)])
def test_observations_that_the_first_dtype_cannot_hold_are_rejected(value):
    learner = OnlineLearner((4,), ["x"])
    learner.observe(*np.ones((2, 1, 4), np.uint8), [[1]])
    learner.observe(*np.full((2, 1, 4), 255), [[1]])
    with pytest.raises(DataError, match="were uint8"):
        learner.observe(*np.full((2, 1, 4), value), [[1]])


@pytest.mark.training
def test_rarely_targeted_variable_gets_no_mechanism_and_blocks_no_round(linear_system):
    targets = icitris_envs.SingleTargets(3, seed=0).sample(4096) & [0, 1, 1]
    targets[:5, 0] = 1
    values = linear_system(np.zeros((3, 3)), 0.9 * np.eye(3), targets)[0].numpy()
    learner = OnlineLearner((3,), NAMES, effort=0.6)
    with torch.inference_mode():
        learner.observe(values[:-1], values[1:], targets)
    model, world = learner.model, icitris_learn.WorldModel(learner.model)
    stds = world.step(model.encode(values[[9] * 500]), [0, 1, 0], seed=0).std(0)
    assert stds[8] > 0.8 > 0.5 > stds[16] > 0 == stds[0]
    with pytest.raises(DataError, match="c0 was never targeted"):
        world.predict(values[:1], [1, 0, 0])
    env = icitris_learn.WorldModelEnv(model)
    env.reset(seed=0)
    assert env.step([1, 0, 1])[4]["targets"].tolist() == [False, False, True]
    steps = [torch.tensor(model.encode(x)) for x in (values[:-1], values[1:])]
    correct, permuted = (
        model.dynamics.log_prob(*steps, torch.tensor(t)) for t in (targets, targets[:, [0, 2, 1]])
    )
    assert correct.mean() > permuted.mean() + 0.5
    assert compute_drift_score(model, values) < 1e-3 < compute_drift_score(model, 4 * values)


def test_round_is_due_only_with_sufficient_coverage():
    schedule, samples = Schedule(), np.random.default_rng(0).random((20_000, 6))
    schedule.record_success(20_000, samples < 0.5, drift_score=1.0)
    assert schedule.is_due(102_400, samples < 0.02, lambda: 1.0)
    assert not schedule.is_due(102_400, samples < 0.002, lambda: 1.0)


def test_interrupt_within_a_transition_leaves_the_replay_buffer_consistent():
    class InterruptingArray(bytearray):
        def extend(self, _):
            self.__class__ = PlainArray
            raise KeyboardInterrupt

    class PlainArray(bytearray): ...

    learner, steps = OnlineLearner((4,), ["x", "y"]), simulate_sensors(20, 0)[0]
    learner.observe(*(part[:5] for part in steps))
    learner.replay.runs[-1].steps = InterruptingArray(learner.replay.runs[-1].steps)
    with pytest.raises(KeyboardInterrupt):
        learner.observe(steps[0], steps[1], ~steps[2])
    assert learner.seen == len(learner.replay.get_targets()) == 5
    learner.observe(*(part[5:] for part in steps))
    assert_equal_transitions(read_transitions(learner), steps)


def test_an_early_round_does_not_postpone_the_scheduled_ones():
    schedule, targets = Schedule(), np.eye(2, dtype=bool)
    for count, expected in ((4096, 20_480), (6144, 20_480), (12_288, 102_400), (102_400, 512_000)):
        schedule.record_success(count, targets, drift_score=1.0)
        assert schedule.due == expected


def test_version_1_learner_loads_with_its_transitions():
    learner = OnlineLearner.load(Path(__file__).with_name("example-v1") / "learner.safetensors")
    rows = np.arange(22).reshape(11, 2)
    assert_equal_transitions(
        read_transitions(learner), (rows[:-1], rows[1:], rows[1:, :1] % 3 == 0)
    )


@pytest.mark.parametrize("latest_count", [0, 1, 440, 441, 2000, 9000])
def test_latest_targets_are_a_suffix_of_all_targets(latest_count):
    rows, replay_buffer = (
        np.arange(3001)[:, None],
        replay.ReplayBuffer((1,), np.dtype(int), ("a", "b"), 4096),
    )
    targets = np.random.default_rng(0).random((3000, 2)) < 0.5
    replay_buffer.add(rows[:-1], rows[1:], targets)
    np.testing.assert_array_equal(
        replay_buffer.get_targets(latest_count), targets[max(0, 3000 - latest_count) :]
    )
