"""Deterministic environments, in every vector class and with common wrappers."""

import functools
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv


class CounterEnv(gymnasium.Env):
    """Observes (length, episode index, step index, last action), and scales actions in place.

    With `reuses_array`, every call returns the same observation array.
    """

    observation_space = spaces.Box(-1000, 1000, (4,), np.float32)
    action_space = spaces.Box(-8, 8, (1,), np.float32)

    def __init__(self, length=3, reuses_array=True):
        self.state = np.array([length, 0, 0, 0], np.float32)
        self.reuses_array = reuses_array

    def reset(self, *, seed=None, options=None):
        self.state[1:] = self.state[1] + 1, 0, 0
        return self.get_observation(), {"targets": np.zeros(1, bool)}

    def step(self, action):
        self.state[2:] = self.state[2] + 1, action[0]
        action *= 0.25
        length, episode_index, step_index, _ = self.state.tolist()
        flags = (step_index >= length and episode_index % 2 == parity for parity in (1, 0))
        return self.get_observation(), step_index, *flags, {"targets": action > 0}

    def set_state(self, step_index):
        self.state[2] = step_index

    def get_observation(self):
        return self.state if self.reuses_array else self.state.copy()


class NativeVectorEnv(VectorEnv):
    """A vector class that the package does not know. It may ignore `reset_mask`."""

    def __init__(self, env_fns, autoreset_mode, ignores_mask=False):
        self.inner = SyncVectorEnv(env_fns, copy=False, autoreset_mode=autoreset_mode)
        self.num_envs, self.metadata = self.inner.num_envs, self.inner.metadata
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(self.inner, name))
            setattr(self, f"single_{name}", getattr(self.inner, f"single_{name}"))
        self.ignores_mask = ignores_mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.inner.reset(options=None if self.ignores_mask else options)

    def step(self, actions):
        return self.inner.step(actions)


class DropFinalInfo(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        *result, info = self.env.step(actions)
        return *result, {key: value for key, value in info.items() if "final_info" not in key}


VECTOR_CLASSES = {
    "sync": SyncVectorEnv,
    "sync-no-copy": functools.partial(SyncVectorEnv, copy=False),
    "async-no-copy": functools.partial(AsyncVectorEnv, copy=False),
    "async-no-shared-memory": functools.partial(AsyncVectorEnv, shared_memory=False),
    "native": NativeVectorEnv,
    "native-ignoring-mask": functools.partial(NativeVectorEnv, ignores_mask=True),
}
WRAPPERS = {
    "none": lambda env: env,
    "time-limit": lambda env: wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 3)),
    "frame-stack": lambda env: wrappers.FrameStackObservation(env, 2, padding_type="zero"),
}


def create_case(vector_name, mode, wrapper_name, lengths):
    """Return the constructors of the single environments, and a vector of them."""
    # Under same-step autoreset, Gymnasium itself overwrites a reused array in these classes.
    reuses_array = mode != AutoresetMode.SAME_STEP or vector_name.startswith("sync")
    reuses_array &= wrapper_name != "frame-stack"  # which keeps references to observations
    wrap = WRAPPERS[wrapper_name]
    env_fns = [lambda length=length: wrap(CounterEnv(length, reuses_array)) for length in lengths]
    return env_fns, VECTOR_CLASSES[vector_name](env_fns, autoreset_mode=mode)


@pytest.fixture(params=VECTOR_CLASSES)
def vector_name(request):
    return request.param


@pytest.fixture(scope="session")
def doubles():
    return SimpleNamespace(
        CounterEnv=CounterEnv,
        DropFinalInfo=DropFinalInfo,
        WRAPPERS=WRAPPERS,
        create_case=create_case,
    )
