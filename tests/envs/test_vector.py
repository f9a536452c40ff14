import copy
import json
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from icitris_envs import (
    BoxValues,
    InputError,
    VectorBoxTargets,
    VectorBoxValues,
    VectorDiscreteTargets,
)
from icitris_learn.sb3 import VecEnvAdapter, make_vec_env

OPTIONS = {"max_episode_steps": 5, "target_noise": 0.2, "observation_noise": 3}


def assert_identical(first, second):
    """Assert equal values and dtypes, recursing into containers and object arrays."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple) or getattr(first, "dtype", None) == np.dtype(object):
        for pair in zip(first, second, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(first, second, strict=True)


@pytest.mark.parametrize("actions", ["targets", "values"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_native_vector_matches_sync_vector_env(make_vec, mode, actions):
    native = make_vec(3, autoreset_mode=mode, actions=actions, **OPTIONS)
    reference = make_vec(3, "sync", {"autoreset_mode": mode}, actions=actions, **OPTIONS)
    assert native.action_space == reference.action_space
    assert native.observation_space == reference.observation_space
    assert_identical(native.reset(seed=7), reference.reset(seed=7))
    native.action_space.seed(0)
    for step in range(20):
        action = native.action_space.sample()
        result = native.step(action)
        assert_identical(result, reference.step(action))
        mask = result[3] & (mode == AutoresetMode.DISABLED)
        mask[1] |= step == 1  # from here on, the sub-environments end at different times
        if mask.any():
            assert_identical(
                *(envs.reset(options={"reset_mask": mask}) for envs in (native, reference))
            )


def test_restored_and_copied_envs_continue_across_episodes(make_vec):
    envs, restored = make_vec(3, **OPTIONS), make_vec(3, **OPTIONS)
    envs.reset(seed=0)
    actions = envs.default_policy(0).sample(60).reshape(20, 3, -1)
    for action in actions[:5]:
        envs.step(action)
    restored.set_state(json.loads(json.dumps(envs.get_state())))
    copies = [restored, copy.deepcopy(envs), pickle.loads(pickle.dumps(envs))]
    expected = [envs.step(action) for action in actions]
    for other in copies:
        assert_identical([other.step(action) for action in actions], expected)


def test_invalid_calls_are_rejected(make_vec):
    envs = make_vec(2, autoreset_mode="Disabled", max_episode_steps=1)
    no_targets = np.zeros(envs.action_space.shape)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(no_targets)
    envs.reset(seed=[4, 5])
    with pytest.raises(InputError, match="shape"):
        envs.step(no_targets[0])
    envs.step(no_targets)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(no_targets)
    with pytest.raises(InputError, match="seed"):
        envs.reset(seed=[1, 2, 3])
    with pytest.raises(InputError, match="autoreset_mode"):
        make_vec(2, autoreset_mode="never")


def test_vector_action_wrappers_map_to_targets(make_vec):
    discrete, box = VectorDiscreteTargets(make_vec(2)), VectorBoxTargets(make_vec(2))
    discrete.reset(seed=0), box.reset(seed=0)
    assert np.argwhere(discrete.step(np.array([0, 3]))[4]["targets"]).tolist() == [[1, 2]]
    box.action_space.seed(0)
    action = box.action_space.sample()
    assert np.array_equal(box.step(action)[4]["targets"], action > 0)


def test_box_values_cover_the_value_ranges(make_env, make_vec):
    env = BoxValues(make_env(actions="values"))
    envs = VectorBoxValues(make_vec(2, actions="values"))
    bounds = env.unwrapped.action_space["values"]
    variable_count = len(env.unwrapped.variable_names)
    assert env.action_space.shape == (variable_count + len(env.unwrapped.factor_names),)
    for level, expected in (
        (-1, bounds.low),
        (0, (bounds.low + bounds.high) / 2),
        (1, bounds.high),
    ):
        action = np.full(env.action_space.shape, level, np.float32)
        action[0] = 1
        decoded = env.action(action)
        assert decoded in env.unwrapped.action_space
        assert decoded["targets"].tolist() == [1] + [level > 0] * (variable_count - 1)
        np.testing.assert_allclose(decoded["values"], expected, atol=1e-6)
        env.reset(seed=0), envs.reset(seed=0)
        assert_identical(envs.step(np.stack([action, -action]))[0][0], env.step(action)[0])
    with pytest.raises(InputError, match="from -1 to 1"):
        env.step(action * 2)
    with pytest.raises(InputError, match='actions="values"'):
        BoxValues(make_env())


def test_sac_trains_on_box_values(env_id):
    env = BoxValues(gymnasium.make(env_id, actions="values", observation="factors"))
    agent = SAC("MlpPolicy", env, buffer_size=20, learning_starts=4, batch_size=4, seed=0)
    initial = agent.actor.mu.weight.detach().clone()
    assert (agent.learn(8).actor.mu.weight != initial).any()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_sb3_adapter_matches_dummy_vec_env(env_id, make_vec, mode):
    options = OPTIONS | {"render_mode": "rgb_array"}
    native = VecEnvAdapter(make_vec(2, autoreset_mode=mode, **options))
    reference = DummyVecEnv([lambda: gymnasium.make(env_id, **options)] * 2)
    native.seed(3), reference.seed(3)
    assert_identical(native.reset(), reference.reset())
    for action in native.envs.default_policy(0).sample(24).reshape(12, 2, -1):
        assert_identical(native.step(action), reference.step(action))
        assert_identical(native.reset_infos, reference.reset_infos)
    assert_identical(native.render(), reference.render())
    assert native.get_attr("variable_names") == reference.get_attr("variable_names")


def test_sb3_trains_on_native_vectors(env_id, make_vec):
    venv = make_vec_env(env_id, 4, seed=0, size=36, max_episode_steps=8)
    agent = PPO("CnnPolicy", venv, n_steps=8, batch_size=32, n_epochs=1, device="cpu").learn(32)
    assert [episode["l"] for episode in agent.ep_info_buffer] == [8] * 4
    venv = VecEnvAdapter(VectorDiscreteTargets(make_vec(4, observation="factors")))
    agent = DQN("MlpPolicy", venv, buffer_size=100, learning_starts=8, device="cpu").learn(32)
    assert agent.replay_buffer.size() == 8
