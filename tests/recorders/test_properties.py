"""The recorders store exactly the steps of plain loops over single environments."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from icitris_envs import (
    InputError,
    RecordTransitions,
    RecordVectorTransitions,
    RingBuffer,
    open_buffer,
    open_truth,
)
from icitris_envs.recorders.source import iterate_layers
from icitris_learn import OnlineLearner

VORONOI = "icitris_envs:Voronoi-v0"
OPTIONS = {"variables": 2, "observation": "factors", "observation_noise": 0.1}


class ReferenceLoop:
    """One environment, whose steps are appended to `rows` as nested lists."""

    def __init__(self, env, rows):
        self.env, self.rows, self.has_ended = env, rows, False

    def reset(self):
        self.before, self.has_ended = self.env.reset()[0].tolist(), False

    def step(self, action):
        after, reward, terminated, truncated, _ = self.env.step(np.array([action], np.float32))
        row = self.before, after.tolist(), [action > 0], [action], reward, terminated, truncated
        self.rows.append(row)
        self.before, self.has_ended = after.tolist(), terminated or truncated


def read_rows(buffer):
    flags = buffer.terminated(), buffer.truncated()
    columns = *buffer[:], buffer.actions(), buffer.rewards(), *flags
    return list(zip(*(column.tolist() for column in columns), strict=True))


def get_positive(action, info):
    return action > 0.5  # false if the recorder passes the action that CounterEnv scaled


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    actions=st.lists(st.none() | st.integers(-2, 2), max_size=30),
    length=st.integers(1, 4),
    wrapper_name=st.sampled_from(["none", "time-limit", "frame-stack"]),
    has_autoreset=st.booleans(),
    targets=st.sampled_from([None, get_positive]),
)
def test_single_recorder_matches_a_plain_loop(
    doubles, actions, length, wrapper_name, has_autoreset, targets
):
    expected, ring, wrap = [], RingBuffer(100), doubles.WRAPPERS[wrapper_name]
    loop = ReferenceLoop(wrap(doubles.CounterEnv(length)), expected)
    env = doubles.CounterEnv(length)
    env = RecordTransitions(
        wrappers.Autoreset(wrap(env)) if has_autoreset else wrap(env), ring, targets, ["a"]
    )
    for action in [None, *actions]:
        if action is None:
            env.reset(), loop.reset()
            continue
        env.step(np.array([action], np.float32))
        loop.reset() if has_autoreset and loop.has_ended else loop.step(action)
    assert read_rows(ring) == expected


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_recorder_matches_plain_loops(doubles, vector_name, mode):
    rng = np.random.default_rng(0)
    wrapper_names = ["time-limit"] if "async" in vector_name else list(doubles.WRAPPERS) * 4
    for wrapper_name in wrapper_names:
        env_fns, envs = doubles.create_case(vector_name, mode, wrapper_name, rng.integers(1, 6, 3))
        expected, ring = [], RingBuffer(1000)
        loops = [ReferenceLoop(env_fn(), expected) for env_fn in env_fns]
        targets = get_positive if rng.random() < 0.5 else None
        if targets and rng.random() < 0.5:
            envs = doubles.DropFinalInfo(envs)
        envs = RecordVectorTransitions(envs, ring, targets)
        is_pending, mask = np.zeros(3, bool), np.ones(3, bool)
        for _ in range(80):
            if mask.any():
                envs.reset(options=None if mask.all() else {"reset_mask": mask.copy()})
                mask |= vector_name == "native-ignoring-mask"
                for index in np.flatnonzero(mask):
                    loops[index].reset()
                if vector_name != "async-no-shared-memory":
                    is_pending &= ~mask
            actions = rng.integers(-2, 3, 3)
            envs.step(actions[:, None].astype(np.float32))
            for loop, action, is_reset in zip(loops, actions.tolist(), is_pending, strict=True):
                loop.reset() if is_reset else loop.step(action)
                if loop.has_ended and mode == AutoresetMode.SAME_STEP:
                    loop.reset()
            ended = np.array([loop.has_ended for loop in loops])
            is_pending = ended & (mode == AutoresetMode.NEXT_STEP)
            mask = (rng.random(3) < 0.1) | (ended & (mode == AutoresetMode.DISABLED))
        envs.close()
        assert read_rows(ring) == expected


def test_workers_with_their_own_autoreset_wrapper(doubles):
    def create_env():
        return wrappers.Autoreset(doubles.CounterEnv(2))

    ring = RingBuffer(100)
    envs = RecordVectorTransitions(AsyncVectorEnv([create_env], autoreset_mode="Disabled"), ring)
    envs.reset()
    for _ in range(6):
        envs.step(np.ones((1, 1), np.float32))
    envs.close()
    assert ring[:][1][:, 2].tolist() == [1, 2, 1, 2]


def test_native_cartpole_pairs_follow_its_dynamics():
    ring, rng = RingBuffer(5000), np.random.default_rng(0)
    envs = gymnasium.make_vec("CartPole-v1", 4)
    envs = RecordVectorTransitions(envs, ring, lambda actions, info: actions[:, None])
    envs.reset(seed=0)
    for _ in range(200):
        if (terminated := envs.step(rng.integers(2, size=4))[2]).any():
            envs.reset(options={"reset_mask": terminated})
    before, after, _ = ring[:]
    assert len(ring) == 800
    np.testing.assert_allclose(after[:, 0], before[:, 0] + 0.02 * before[:, 1], atol=1e-6)


def test_steps_after_truncation_continue_the_episode(tmp_path):
    learner = OnlineLearner((2,), ["c0", "c1"])
    env = RecordTransitions(gymnasium.make(VORONOI, max_episode_steps=5, **OPTIONS), learner)
    with RecordTransitions(env, tmp_path) as env:
        expected = [env.reset(seed=0)[0]] + [env.step([0, 1])[0] for _ in range(20)]
    buffer = open_buffer(tmp_path)
    np.testing.assert_array_equal(buffer.frames(slice(None)), expected)
    assert buffer.episode_ids().tolist() == [0] * 20
    assert buffer.truncated().tolist() == [False] * 4 + [True] * 16
    assert learner.seen == 20


def create_voronoi(kind):
    if kind == "single":
        return gymnasium.make(VORONOI, **OPTIONS)
    if kind == "transformed":
        return wrappers.TransformObservation(create_voronoi("single"), np.negative, None)
    return gymnasium.make_vec(VORONOI, 2, kind, **OPTIONS)


@pytest.mark.parametrize("kind", ["single", "transformed", "vector_entry_point", "sync", "async"])
def test_steps_after_set_state_are_stored_from_the_restored_state(tmp_path, kind):
    env, is_single = create_voronoi(kind), kind in ("single", "transformed")
    core, no_targets = env.unwrapped, np.zeros(env.action_space.shape, np.int8)
    env = (RecordTransitions if is_single else RecordVectorTransitions)(env, tmp_path)
    env.reset(seed=[0, 0] if kind in ("sync", "async") else 0)
    state = core.call("get_state")[0] if kind in ("sync", "async") else core.get_state()
    for _ in range(2):
        for _ in range(3):
            env.step(no_targets)
        core.call("set_state", state) if kind in ("sync", "async") else core.set_state(state)
    env.close()
    rows, factors = read_rows(open_buffer(tmp_path)), open_truth(tmp_path).factors()
    count = 3 if is_single else 6
    assert rows == rows[:count] * 2
    np.testing.assert_array_equal(*np.split(factors, 2))


def test_set_state_on_one_sub_environment_splits_only_its_episode():
    ring = RingBuffer(100)
    envs = RecordVectorTransitions(create_voronoi("sync"), ring)
    first, _ = envs.reset(seed=0)
    core = envs.unwrapped.envs[1].unwrapped
    state = core.get_state()
    second = envs.step(np.zeros((2, 2)))[0]
    core.set_state(state)
    envs.step(np.zeros((2, 2)))
    np.testing.assert_array_equal(ring[:][0], [*first, second[0], first[1]])
    assert ring.episode_ids().tolist() == [0, 1, 0, 2]


def test_a_restored_state_with_a_pending_autoreset_gives_no_pair():
    ring = RingBuffer(100)
    envs = gymnasium.make_vec(VORONOI, 2, max_episode_steps=2, **OPTIONS)
    envs, no_targets = RecordVectorTransitions(envs, ring), np.zeros((2, 2))
    envs.reset(seed=0)
    envs.step(no_targets), envs.step(no_targets)
    state = envs.unwrapped.get_state()
    for _ in range(2):
        envs.step(no_targets), envs.step(no_targets)
        envs.unwrapped.set_state(state)
    rows = read_rows(ring)
    assert len(rows) == 8 and rows[4:6] == rows[6:]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("method", ["reset", "set_state"])
def test_a_step_from_an_unobserved_state_raises_before_it_is_taken(doubles, method, is_vector):
    ring, core = RingBuffer(100), doubles.CounterEnv(9)
    if is_vector:
        env = RecordVectorTransitions(SyncVectorEnv([lambda: core]), ring)
    else:
        env = RecordTransitions(core, ring)
    action = np.zeros(env.action_space.shape, np.float32)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(action)
    env.reset()
    env.step(action)
    core.reset() if method == "reset" else core.set_state(0)
    with pytest.raises(InputError, match="Call reset on the recorder"):
        env.step(action)
    assert core.state[2] == 0
    env.reset()
    env.step(action)
    assert ring[:][1][:, 2].tolist() == [1, 1]


def test_set_state_of_a_wrapper_is_detected():
    class SettableCartPole(gymnasium.Wrapper):
        def set_state(self, state):
            self.unwrapped.state = state

    env = SettableCartPole(gymnasium.make("CartPole-v1"))
    env = RecordTransitions(env, RingBuffer(9), lambda action, info: [action])
    env.reset(seed=0)
    env.get_wrapper_attr("set_state")(np.zeros(4))
    with pytest.raises(InputError, match="lacks the observation"):
        env.step(0)


def test_set_state_below_a_stateful_wrapper_raises():
    ring = RingBuffer(100)
    env = RecordTransitions(wrappers.DelayObservation(create_voronoi("single"), 1), ring)
    env.reset(seed=0)
    env.unwrapped.set_state(env.unwrapped.get_state())
    with pytest.raises(InputError, match="lacks the observation"):
        env.step([0, 0])
    assert len(ring) == 0


class SameStepAutoreset(gymnasium.Wrapper):
    def __init__(self, env, reports_final):
        super().__init__(env)
        self.reports_final = reports_final

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            final = {"final_obs": observation.copy(), "final_info": info}
            observation, info = self.env.reset()
            info |= final if self.reports_final else {}
        return observation, reward, terminated, truncated, info


def test_a_same_step_wrapper_must_report_the_final_observation(doubles):
    expected, ring, action = [], RingBuffer(100), np.ones(1, np.float32)
    env = RecordTransitions(SameStepAutoreset(doubles.CounterEnv(1), True), ring)
    loop = ReferenceLoop(doubles.CounterEnv(1), expected)
    env.reset()
    for _ in range(3):
        env.step(action.copy()), loop.reset(), loop.step(1)
    assert read_rows(ring) == expected

    def create_env():
        return SameStepAutoreset(doubles.CounterEnv(1), False)

    single = RecordTransitions(create_env(), RingBuffer(9))
    for env in (single, RecordVectorTransitions(SyncVectorEnv([create_env]), RingBuffer(9))):
        env.reset()
        with pytest.raises(InputError, match="reset during step"):
            env.step(np.ones(env.action_space.shape, np.float32))


@pytest.mark.parametrize("targets", [None, lambda _, info: info.get("targets")])
def test_the_info_of_a_reset_never_replaces_a_missing_final_info(doubles, targets):
    _, envs = doubles.create_case("sync", AutoresetMode.SAME_STEP, "none", [1, 5])
    envs = RecordVectorTransitions(doubles.DropFinalInfo(envs), RingBuffer(9), targets)
    envs.reset()
    with pytest.raises(InputError, match="final_info"):
        envs.step(np.ones((2, 1), np.float32))


def test_a_monitored_environment_can_be_copied_and_is_restored_on_close():
    ring = RingBuffer(100)
    env = RecordTransitions(create_voronoi("single"), ring)
    env.reset(seed=0)
    for clone in (copy.deepcopy(env.env), pickle.loads(pickle.dumps(env.env))):
        clone.reset(seed=1)
    env.step([0, 0]), env.step([0, 0])
    assert len(ring.episodes()) == 1
    np.testing.assert_array_equal(ring.frames([0])[0], create_voronoi("single").reset(seed=0)[0])
    env.close()
    assert not any(vars(layer).keys() & {"reset", "set_state"} for layer in iterate_layers(env))
