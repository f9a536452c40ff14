import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from icitris_envs.causal import CausalSystem, Factor
from icitris_envs.errors import InputError
from icitris_envs.recorders.minari_export import export_minari
from icitris_envs.recorders.single import RecordTransitions
from icitris_envs.recorders.vector import RecordVectorTransitions
from icitris_envs.store.reader import open_buffer
from icitris_envs.store.ring import RingBuffer
from icitris_envs.store.truth import open_truth


class ClockEnv(gymnasium.Env):
    """Observes (episode length, episode, time, last action), reusing one array per episode."""

    observation_space = spaces.Box(0, 1000, (4,), np.int32)
    action_space = spaces.Discrete(4)
    variable_names = ("low", "high")
    system = CausalSystem(
        variable_names,
        (Factor("time", 0), Factor("action", 1)),
        np.zeros((2, 2), bool),
        np.eye(2, dtype=bool),
    )

    def __init__(self, length=3):
        self.state = np.array([length, 0, 0, 0], np.int32)

    def reset(self, *, seed=None, options=None):
        self.state = np.array([self.state[0], self.state[1] + 1, 0, 0], np.int32)
        return self.state, self.get_info()

    def step(self, action):
        self.state[2:] = self.state[2] + 1, action
        length, episode, time, _ = self.state.tolist()
        terminated, truncated = (time == length and episode % 2 == parity for parity in (1, 0))
        return self.state, time / 4, terminated, truncated, self.get_info()

    def get_info(self):
        targets = encode_bits(self.state[3])
        return {
            "targets": targets,
            "applied_targets": 1 - targets,
            "factors": self.state[2:] * 0.5,
        }


def encode_bits(actions):
    return np.stack([actions % 2, actions // 2], axis=-1)


def assert_clock_transitions(buffer, transition_count):
    before, after, targets = buffer[:]
    length, episode, time, action = after.T
    assert len(buffer) == transition_count
    np.testing.assert_array_equal(after[:, :3] - before[:, :3], [[0, 0, 1]] * transition_count)
    np.testing.assert_array_equal(targets, encode_bits(action))
    np.testing.assert_array_equal(buffer.actions(), action)
    np.testing.assert_array_equal(buffer.rewards(), time / 4)
    np.testing.assert_array_equal(buffer.terminated(), (time == length) & (episode % 2 == 1))
    np.testing.assert_array_equal(buffer.truncated(), (time == length) & (episode % 2 == 0))
    frames = buffer.frames(slice(None))
    assert len(np.unique(frames, axis=0)) == len(frames)
    episodes = np.unique(np.column_stack([length, episode, buffer.episode_ids()]), axis=0)
    assert len(episodes) == len(set(episodes[:, 2])) == len(np.unique(episodes[:, :2], axis=0))
    if hasattr(buffer, "path"):
        truth = open_truth(buffer.path)
        np.testing.assert_array_equal(truth.factors()[:, 0], frames[:, 2] * 0.5)
        np.testing.assert_array_equal(truth.applied_targets(), 1 - encode_bits(frames[:, 3]))


def test_no_pair_spans_a_reset(tmp_path):
    with RecordTransitions(ClockEnv(), tmp_path) as env:
        for step_count in (3, 0, 1, 3, 2):
            env.reset()
            for action in range(step_count):
                env.step(action + 1)
    buffer = open_buffer(tmp_path)
    assert_clock_transitions(buffer, 9)
    assert buffer.episode_ids().tolist() == [0, 0, 0, 1, 2, 2, 2, 3, 3]
    assert buffer.variable_names == ("low", "high")


def test_no_pair_spans_the_reset_of_an_inner_wrapper():
    ring = RingBuffer(100)
    env = RecordTransitions(gymnasium.wrappers.Autoreset(ClockEnv()), ring)
    env.reset()
    for step in range(12):
        env.step(step % 3)
    assert_clock_transitions(ring, 9)


def test_no_pair_spans_a_rejected_step():
    ring, results = RingBuffer(100), iter([[1, 0], [2, 0], [1, 0], [1, 0]])
    env = RecordTransitions(ClockEnv(9), ring, targets=lambda action, info: next(results))
    env.reset()
    env.step(1)
    with pytest.raises(InputError, match="0 or 1"):
        env.step(1)
    env.step(1)
    env.step(1)
    before, after, _ = ring[:]
    assert (before[:, 2].tolist(), after[:, 2].tolist()) == ([0, 2, 3], [1, 3, 4])


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_recorder_stores_every_step_of_every_sub_env(tmp_path, vector, mode):
    lengths, step_count, rng = (1, 2, 5), 30, np.random.default_rng(0)
    inner_envs = vector(
        [lambda length=length: ClockEnv(length) for length in lengths], autoreset_mode=mode
    )
    envs = RecordVectorTransitions(inner_envs, tmp_path)
    envs.reset()
    for _ in range(step_count):
        _, _, terminated, truncated, _ = envs.step(rng.integers(4, size=3))
        if mode == AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            envs.reset(options={"reset_mask": ended})
    envs.close()
    reset_count = (
        sum(step_count // (n + 1) for n in lengths) if mode == AutoresetMode.NEXT_STEP else 0
    )
    buffer = open_buffer(tmp_path)
    assert_clock_transitions(buffer, 3 * step_count - reset_count)
    windows = buffer.windows(buffer.window_starts(5), 5)
    assert len(windows.frames) >= 5
    assert (windows.frames[..., 2] == np.arange(6)).all()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_target_function_receives_step_info(mode):
    ring = RingBuffer(100)
    inner_envs = SyncVectorEnv([lambda: ClockEnv(2), lambda: ClockEnv(3)], autoreset_mode=mode)
    envs = RecordVectorTransitions(inner_envs, ring, lambda _, info: 1 - info["applied_targets"])
    for _ in range(2):
        envs.reset()
        for _ in range(4):
            envs.step(np.array([3, 1]))
    assert_clock_transitions(ring, 12 if mode == AutoresetMode.NEXT_STEP else 16)


def test_missing_sub_env_targets_are_rejected():
    class EmptyInfoEnv(ClockEnv):
        def get_info(self):
            return {}

    envs = RecordVectorTransitions(
        SyncVectorEnv([ClockEnv, EmptyInfoEnv]), RingBuffer(9), truth=False
    )
    envs.reset()
    with pytest.raises(InputError, match='no info\\["targets"\\]'):
        envs.step(np.array([1, 1]))


def get_push_targets(action, info):
    return np.asarray(action)[..., None] == 1


def test_append_accepts_vector_of_same_env_and_rejects_other_envs(tmp_path):
    with RecordTransitions(gymnasium.make("CartPole-v1"), tmp_path, get_push_targets) as env:
        observations = [env.reset(seed=0)[0]] + [env.step(step % 2)[0] for step in range(6)]
    for mode in ("sync", "vector_entry_point"):
        inner_envs = gymnasium.make_vec("CartPole-v1", 2, mode)
        envs = RecordVectorTransitions(inner_envs, tmp_path, get_push_targets, append=True)
        envs.reset(seed=0)
        envs.step(np.array([1, 0]))
        envs.close()
    buffer = open_buffer(tmp_path)
    np.testing.assert_array_equal(buffer.frames(slice(7)), np.array(observations), strict=True)
    assert buffer.targets()[:, 0].tolist() == [0, 1] * 3 + [1, 0] * 2
    with pytest.raises(InputError, match="no ground truth"):
        open_truth(tmp_path)
    for other, message in [
        (gymnasium.make("Acrobot-v1"), "id is 'CartPole-v1', not 'Acrobot-v1'"),
        (gymnasium.make("CartPole-v1", sutton_barto_reward=True), "sutton_barto_reward"),
        (gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v1"), 0, 0.5), "ClipReward"),
    ]:
        with pytest.raises(InputError, match=message):
            RecordTransitions(other, tmp_path, get_push_targets, ["c0"], append=True)
    clipped = gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", 2), 0, 0.5)
    with pytest.raises(InputError, match="ClipReward"):
        RecordVectorTransitions(clipped, tmp_path, get_push_targets, ["c0"], append=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'no info\\["targets"\\]'),
        ({"targets": lambda action, info: 1}, "one entry for each"),
        ({"targets": get_push_targets, "variable_names": ["a", "b"]}, "each of 2 variables"),
    ],
)
def test_invalid_targets_are_rejected_and_directory_stays_usable(tmp_path, options, message):
    with RecordTransitions(gymnasium.make("CartPole-v1"), tmp_path, **options) as env:
        env.reset(seed=0)
        with pytest.raises(InputError, match=message):
            env.step(1)
    with RecordTransitions(ClockEnv(), tmp_path) as env:
        env.reset()
        env.step(1)
    assert_clock_transitions(open_buffer(tmp_path), 1)


def test_lossy_and_unsupported_observations_are_rejected():
    halved = gymnasium.wrappers.TransformObservation(ClockEnv(), lambda frame: frame / 2, None)
    with pytest.raises(InputError, match="declares int32"):
        RecordTransitions(halved, RingBuffer(9)).reset()
    halved.observation_space = spaces.Text(5)
    with pytest.raises(InputError, match="no fixed size"):
        RecordTransitions(halved, RingBuffer(9))


class NestedEnv(gymnasium.Env):
    """Observes the last action."""

    action_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        rest=spaces.Tuple(
            (
                spaces.Discrete(3, start=-1, dtype=np.int16),
                spaces.MultiDiscrete([2, 5]),
                spaces.MultiBinary(2),
                spaces.Box(np.array([-np.inf, 0.1]), np.inf, dtype=np.float64),
            )
        ),
    )
    observation_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.1, False, False, {"targets": action["rest"][2]}


def test_minari_export_of_nested_spaces_is_lossless(tmp_path, monkeypatch, minari):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr("icitris_envs.recorders.minari_export.CHUNK_BYTES", 10_000)
    envs = RecordVectorTransitions(SyncVectorEnv([NestedEnv, NestedEnv]), tmp_path / "buffer")
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(8)]
    first, _ = envs.reset()
    for action in actions:
        envs.step(action)
    envs.close()
    with RecordTransitions(NestedEnv(), tmp_path / "buffer", append=True) as env:
        env.reset()
        env.step(last := env.action_space.sample())

    export_minari(tmp_path / "buffer", "icitris/nested-v0")
    dataset = minari.load_dataset("icitris/nested-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (3, 17)
    assert [meta["total_steps"] for meta in dataset.storage.get_episode_metadata([0, 2])] == [8, 1]
    assert dataset.observation_space == dataset.action_space == NestedEnv.action_space
    episode = dataset[1]
    images = [step["image"][1] for step in [first, *actions]]
    np.testing.assert_array_equal(episode.observations["image"], images)
    for part in range(4):
        expected = [action["rest"][part][1] for action in actions]
        np.testing.assert_array_equal(episode.actions["rest"][part], expected)
        np.testing.assert_array_equal(dataset[2].observations["rest"][part][1], last["rest"][part])
    np.testing.assert_array_equal(episode.infos["targets"][1:], episode.actions["rest"][2])
    assert episode.rewards.tolist() == [0.1] * 8
    assert episode.truncations.tolist() == [False] * 7 + [True]
    for dataset_id, message in (
        ("icitris/nested-v0", "exists"),
        ("../up", "not a valid Minari id"),
    ):
        with pytest.raises(InputError, match=message):
            export_minari(tmp_path / "buffer", dataset_id)
    assert minari.load_dataset("icitris/nested-v0").total_steps == 17
