"""`VecEnvAdapter` gives the steps of SB3's `DummyVecEnv`, a plain loop over environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TimeLimit, vector
from stable_baselines3.common.vec_env import DummyVecEnv

from icitris_envs import InputError, RecordVectorTransitions, RingBuffer
from icitris_learn.sb3 import VecEnvAdapter, make_vec_env

LENGTHS = 1, 2, 5


def collect_steps(venv, step_count=30):
    """Return the results of every step, which are read only after the last one."""
    rng, results = np.random.default_rng(0), [venv.reset()]
    for _ in range(step_count):
        actions = rng.integers(-2, 3, (venv.num_envs, 1)).astype(np.float32)
        passed = actions.copy()
        *arrays, infos = venv.step(passed)
        if isinstance(venv, VecEnvAdapter):
            np.testing.assert_array_equal(passed, actions)
        keys = "targets", "terminal_observation", "TimeLimit.truncated"
        results.append((arrays, [[info.get(key) for key in keys] for info in infos]))
    venv.close()
    return results


@pytest.mark.parametrize("mode", AutoresetMode)
def test_adapter_matches_a_plain_loop_or_is_rejected(doubles, vector_name, mode):
    is_rejected = (vector_name, mode) == ("async-no-shared-memory", AutoresetMode.NEXT_STEP) or (
        vector_name == "native-ignoring-mask" and mode != AutoresetMode.SAME_STEP
    )
    for wrapper_name in ["time-limit"] if "async" in vector_name else doubles.WRAPPERS:
        env_fns, envs = doubles.create_case(vector_name, mode, wrapper_name, LENGTHS)
        if is_rejected:
            with pytest.raises(InputError, match=r"reset_mask|resets twice"):
                VecEnvAdapter(envs)
            envs.close()
            continue
        ring = RingBuffer(1000)
        adapter = VecEnvAdapter(RecordVectorTransitions(envs, ring))
        reference = DummyVecEnv(env_fns)
        for index, env in enumerate(reference.envs):
            env.unwrapped.reuses_array = False
            if vector_name == "native":  # the adapter's probe has started episodes
                env.unwrapped.state[1] = envs.inner.envs[index].unwrapped.state[1]
        np.testing.assert_equal(collect_steps(adapter), collect_steps(reference))
        assert len(ring) == 30 * len(LENGTHS)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_episode_statistics_reach_the_step_info(doubles, mode):
    _, envs = doubles.create_case("sync", mode, "none", LENGTHS)
    venv = VecEnvAdapter(vector.RecordEpisodeStatistics(envs))
    venv.reset()
    for _ in range(10):
        _, _, dones, infos = venv.step(np.ones((3, 1), np.float32))
        lengths = [info["episode"]["l"] for info in infos if "episode" in info]
        assert lengths == np.array(LENGTHS)[dones].tolist()


def test_same_step_autoreset_without_final_info_gives_no_reset_info(doubles):
    _, envs = doubles.create_case("sync", AutoresetMode.SAME_STEP, "none", LENGTHS)
    venv = VecEnvAdapter(doubles.DropFinalInfo(envs))
    venv.reset()
    infos = venv.step(np.ones((3, 1), np.float32))[3]
    assert ["targets" in info for info in infos] == [False, True, True]
    assert infos[0]["terminal_observation"].tolist() == [1, 1, 1, 1]


def test_wrappers_that_break_partial_resets_are_rejected(doubles):
    class DropOptions(gymnasium.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    _, envs = doubles.create_case("sync", AutoresetMode.NEXT_STEP, "none", LENGTHS)
    for wrapper in (vector.NormalizeObservation, vector.NormalizeReward):
        with pytest.raises(InputError, match="VecNormalize"):
            VecEnvAdapter(wrapper(envs))
    with pytest.raises(InputError, match="did not pass on"):
        collect_steps(VecEnvAdapter(DropOptions(envs)))


def test_make_vec_env_supports_cartpole():
    with pytest.raises(InputError, match='vectorization_mode="sync"'):
        VecEnvAdapter(gymnasium.make_vec("CartPole-v1", 4))
    venv = make_vec_env("CartPole-v1", 4, seed=3)
    reference = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * 4)
    reference.seed(3)
    np.testing.assert_array_equal(venv.reset(), reference.reset())
    for actions in np.random.default_rng(0).integers(2, size=(100, 4)):
        np.testing.assert_equal(venv.step(actions)[:3], reference.step(actions)[:3])


def test_a_native_vector_environment_gets_one_integer_seed():
    venv = VecEnvAdapter(gymnasium.make_vec("CartPole-v1", 1))
    venv.seed(3)
    expected = gymnasium.make_vec("CartPole-v1", 1).reset(seed=3)[0]
    np.testing.assert_array_equal(venv.reset(), expected)


@pytest.mark.parametrize("name", ["sync", "async-no-copy"])
def test_attributes_and_methods_reach_the_sub_environments(doubles, name):
    _, envs = doubles.create_case(name, AutoresetMode.NEXT_STEP, "time-limit", LENGTHS)
    venv = VecEnvAdapter(vector.RecordEpisodeStatistics(envs))
    venv.env_method("set_state", 7)
    assert [state.tolist() for state in venv.get_attr("state", [2, 1])] == [
        [5, 0, 7, 0],
        [2, 0, 7, 0],
    ]
    venv.set_attr("gains", [1, 2])
    assert envs.get_attr("gains") == ([1, 2],) * 3
    assert venv.get_attr("episode_count") == [0] * 3
    assert venv.env_is_wrapped(TimeLimit) == [True] * 3
    assert not venv.has_attr("absent")
    if name == "sync":
        venv.set_attr("gains", None, indices=1)
        assert venv.get_attr("gains") == [[1, 2], None, [1, 2]]
    else:
        with pytest.raises(InputError, match="leave out indices"):
            venv.set_attr("gains", None, indices=1)
    venv.close()
