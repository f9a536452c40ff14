"""Stored values equal the passed ones, and stored descriptions hold no secrets."""

import json
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from icitris_envs import (
    InputError,
    RecordTransitions,
    RecordVectorTransitions,
    RingBuffer,
    merge_buffers,
    open_buffer,
)


class ScriptedEnv(gymnasium.Env):
    """Returns `observations` in order."""

    def __init__(self, space=None, observations=(0, 1), action_space=None, **options):
        self.observation_space = space or spaces.Discrete(2)
        self.action_space = action_space or spaces.Discrete(2)
        self.observations = iter(observations)

    def reset(self, *, seed=None, options=None):
        return next(self.observations), {}

    def step(self, action):
        return next(self.observations), 0.0, False, False, {"targets": [1, 0]}


def record_steps(env, destination, step_count=1, action=0, **options):
    with RecordTransitions(env, destination, variable_names=["a", "b"], **options) as env:
        env.reset()
        for _ in range(step_count):
            env.step(action)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.uint8, 0.5),
        (np.uint8, 300),
        (np.uint8, np.int8(-1)),
        (np.float32, 0.1),
        (np.float64, 2**53 + 1),
        (np.float32, "1"),
    ],
)
def test_a_later_observation_is_never_cast_with_loss(dtype, value, size):
    ring, space = RingBuffer(9), spaces.Box(0, 255, (size,), dtype)
    observations = [np.zeros(size, dtype), np.full(size, 7), np.full(size, value)]
    with pytest.raises(InputError, match="cannot hold"):
        record_steps(ScriptedEnv(space, observations), ring, 2)
    assert ring.frames(slice(None))[:, 0].tolist() == [0, 7]


def test_a_later_observation_is_never_broadcast():
    with pytest.raises(InputError, match="shape"):
        record_steps(ScriptedEnv(spaces.Box(0, 1, (3,)), [np.zeros(3), 1.0]), RingBuffer(9))


@pytest.mark.parametrize("is_nested", [False, True])
def test_float64_observations_of_a_float32_space_are_stored_exactly(tmp_path, is_nested):
    space, values = spaces.Box(0, 1, (1,)), [np.zeros(1, np.float32), np.array([0.1])]
    if is_nested:
        space, values = spaces.Dict(x=space), [{"x": value} for value in values]
    ring = RingBuffer(9)
    for destination in (tmp_path, ring) * 2:
        record_steps(ScriptedEnv(space, values), destination, append=True)
    for buffer in (open_buffer(tmp_path), ring):
        frames = buffer.frames(slice(None))
        assert (frames["x"] if is_nested else frames).ravel().tolist() == [0, 0.1] * 2


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(2), 0.5),
        (spaces.MultiBinary(2), 1),
        (spaces.MultiBinary(2), {"targets": [0, 1]}),
        (spaces.Dict(targets=spaces.MultiBinary(3), values=spaces.Box(0, 1, (3,))), [0, 1, 0]),
    ],
)
def test_an_action_that_cannot_be_stored_is_rejected(space, action):
    with pytest.raises(InputError, match="does not fit action_space"):
        record_steps(ScriptedEnv(action_space=space), RingBuffer(9), action=action)


def test_nested_actions_are_copied_before_the_step():
    class ClearingEnv(ScriptedEnv):
        def step(self, action):
            action["x"][:] = 0
            return super().step(action)

    ring, env = RingBuffer(9), ClearingEnv(action_space=spaces.Dict(x=spaces.MultiBinary(2)))
    record_steps(env, ring, action={"x": np.ones(2)}, targets=lambda action, info: action["x"])
    assert ring.actions()["x"].tolist() == ring.targets().tolist() == [[1, 1]]


def test_targets_given_as_lists_are_batched():
    ring = RingBuffer(9)
    envs = RecordVectorTransitions(SyncVectorEnv([ScriptedEnv] * 2), ring)
    envs.reset()
    envs.step([0, 0])
    assert ring.targets().tolist() == [[1, 0]] * 2


class LoginWrapper(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env, login):
        gymnasium.utils.RecordConstructorArgs.__init__(self, login=login)
        super().__init__(env)


def create_rig(**changes):
    options = {
        "password": "dummy-password",
        "pin": 73519046,
        "url": "db://user:dummy-url@rig",
        "headers": {"dummy-name": ["dummy-nested"]},
        "gain": 2.5,
    }
    spec = gymnasium.envs.registration.EnvSpec("Rig-v0", ScriptedEnv, disable_env_checker=True)
    return LoginWrapper(gymnasium.make(spec, **options | changes), "dummy-login")


def assert_no_secrets(text):
    assert "dummy" not in text and "73519046" not in text


def test_possible_secrets_are_not_stored_but_environments_stay_distinct(tmp_path):
    record_steps(create_rig(), tmp_path)
    record_steps(create_rig(password="dummy-rotated"), tmp_path, append=True)
    assert_no_secrets((tmp_path / "buffer.json").read_text())
    assert open_buffer(tmp_path).layout.source["environment"]["options"]["gain"] == 2.5
    for name, value in (("url", "db://dummy-other"), ("gain", 3)):
        with pytest.raises(InputError, match=f"options.{name} is") as error:
            record_steps(create_rig(**{name: value}), tmp_path, append=True)
        assert_no_secrets(str(error.value))
    assert len(open_buffer(tmp_path)) == 2


def test_appending_and_merging_redact_a_manifest_with_plain_options(tmp_path):
    plain, merged = tmp_path / "plain", tmp_path / "merged"
    with mock.patch("icitris_envs.store.layout.redact_source", lambda source: source):
        record_steps(create_rig(), plain)
    assert "dummy-password" in json.dumps(open_buffer(plain).layout.source)
    merge_buffers([plain], merged)
    record_steps(create_rig(), plain, append=True)
    for directory in (plain, merged):
        assert_no_secrets((directory / "buffer.json").read_text())
    assert len(open_buffer(plain)) == 2
