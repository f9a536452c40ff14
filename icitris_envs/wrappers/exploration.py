"""Exploration that keeps every variable targeted while an agent chooses the actions."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper

from icitris_envs.actions import validate_array
from icitris_envs.config import check_number
from icitris_envs.errors import InputError
from icitris_envs.wrappers.actions import get_variable_count

_SPAWN_KEY = 0xE8910
_TARGETED_FRACTION = 0.5  # of the steps in a burst


class _Explorer:
    """Samples the exploration bursts, and their targets, for a batch of environments."""

    def __init__(
        self, space: spaces.Space, batch: tuple[int, ...], rate: float, burst: float
    ) -> None:
        self._shape = (*batch, get_variable_count(space))
        self._rate = check_number("rate", rate, 0, 1)
        # This keeps the fraction of exploring steps at `rate`, and the mean burst length at
        # `burst`.
        burst = check_number("burst", burst, 1, 1e6)
        self._resample_probability = 1 / max(1, burst * (1 - self._rate))
        self.seed(None)

    def seed(self, seed: Any) -> None:
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[_SPAWN_KEY]))
        self._is_exploring = self._rng.random(self._shape[:-1]) < self._rate

    def select_targets(self, requested: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets to apply, and the mask of the environments that explore."""
        requested = validate_array("targets", requested, self._shape)
        resample_noise, mode_noise, target_noise = self._rng.random((3, *self._shape[:-1]))
        is_resampled = resample_noise < self._resample_probability
        self._is_exploring = np.where(is_resampled, mode_noise < self._rate, self._is_exploring)
        variable_count = self._shape[-1]
        # An index of `variable_count` or more selects no target.
        indices = np.asarray(target_noise)[..., None] * variable_count // _TARGETED_FRACTION
        targets = np.where(
            self._is_exploring[..., None], indices == np.arange(variable_count), requested
        )
        return targets, self._is_exploring.copy()


class ExploreTargets(gymnasium.Wrapper, RecordConstructorArgs):
    """In bursts, replaces the agent's targets with one random target or none.

    Bursts, unlike single steps, also reach states that the agent avoids. `info["explored"]` marks a
    replaced step, and `info["targets"]` has the actual targets. `reset(seed=...)` seeds the bursts.

    Args:
        env: Its actions are `MultiBinary(K)`. Put `DiscreteTargets` or `BoxTargets` outside.
        rate: The fraction of the steps to replace.
        burst: The mean number of consecutive replaced steps.
    """

    def __init__(self, env: gymnasium.Env, rate: float = 0.25, burst: float = 16) -> None:
        if isinstance(env, VectorEnv):
            raise InputError("for a vector environment, use VectorExploreTargets")
        RecordConstructorArgs.__init__(self, rate=rate, burst=burst)
        gymnasium.Wrapper.__init__(self, env)
        self._explorer = _Explorer(env.action_space, (), rate, burst)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._explorer.seed(seed)
        return observation, info | {"explored": False}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        targets, explored = self._explorer.select_targets(action)
        observation, reward, terminated, truncated, info = self.env.step(targets)
        info = {"targets": targets != 0} | info | {"explored": bool(explored)}
        return observation, reward, terminated, truncated, info


class VectorExploreTargets(VectorWrapper):
    """`ExploreTargets` for a vector environment that gives `info["targets"]`."""

    def __init__(self, env: VectorEnv, rate: float = 0.25, burst: float = 16) -> None:
        super().__init__(env)
        self._explorer = _Explorer(env.single_action_space, (env.num_envs,), rate, burst)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        seeds = [int(value) for value in np.ravel(seed) if value is not None]
        if seeds:
            self._explorer.seed(seeds)
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        targets, explored = self._explorer.select_targets(actions)
        observations, rewards, terminated, truncated, info = self.env.step(targets)
        added = {"explored": explored, "_explored": np.ones_like(explored)}
        if "final_info" in info:
            added["final_info"] = info["final_info"] | added | {"_explored": info["_final_info"]}
        return observations, rewards, terminated, truncated, info | added
