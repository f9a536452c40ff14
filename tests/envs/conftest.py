import functools

import gymnasium
import numpy as np
import pytest

from icitris_envs import ENV_IDS


@pytest.fixture(params=ENV_IDS)
def env_id(request):
    return ENV_IDS[request.param]


@pytest.fixture
def make_env(env_id):
    """Return a factory for each built-in environment, without wrappers."""
    return lambda **options: gymnasium.make(env_id, **options).unwrapped


@pytest.fixture
def make_vec(env_id):
    return functools.partial(gymnasium.make_vec, env_id)


@pytest.fixture(scope="session")
def step_from():
    """Return a function that steps a vector environment from given factors, with fixed noise."""
    get_initial_state = functools.cache(lambda envs: (envs.reset(seed=0), envs.get_state())[1])

    def step(envs, factors, action):
        rows = np.broadcast_to(factors, (envs.num_envs, len(envs.factor_names)))
        envs.set_state(get_initial_state(envs) | {"factors": rows})
        _, rewards, _, _, info = envs.step(action)
        return info["factors"], rewards

    return step
