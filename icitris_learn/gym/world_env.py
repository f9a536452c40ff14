"""A world model as a Gymnasium environment, single or vector."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from icitris_learn.data import as_targets
from icitris_learn.errors import DataError
from icitris_learn.model import Model
from icitris_learn.world import WorldModel

Reward = Callable[[np.ndarray, np.ndarray], Any]


class _LatentSimulator:
    """The spaces of one environment, and the transitions of (N, M) latents."""

    def __init__(self, model: Model, observation: str, action: str | None) -> None:
        if observation not in ("frames", "latents"):
            raise DataError(f'`observation` must be "frames" or "latents", not {observation!r}')
        self.world, self._model = WorldModel(model), model
        self._is_decoded = observation == "frames"
        if action not in (None, "targets", "recorded"):
            raise DataError(f'`action` must be "targets" or "recorded", not {action!r}')
        self._generator = torch.Generator()  # seeded again for each step
        self._takes_targets = action == "targets" or not (action or model.target_predictor)
        if self._takes_targets:
            self.action_space: spaces.Space = spaces.MultiBinary(len(model.variable_names))
        elif model.action_encoder is None:
            raise DataError('this model depends on no recorded action; give action="targets"')
        else:
            self.action_space = _create_action_space(*model.action_encoder.get_limits())
        self.observation_space = (
            _create_unbounded_space(model.observation_shape, model.observation_dtype)
            if self._is_decoded
            else _create_unbounded_space(model.assignment.shape, np.dtype(np.float32))
        )

    def sample_starts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.world.starts(), count)

    def sample_step(
        self, latents: np.ndarray | None, actions: Any, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the next latents, and the (N, K) targets that produced them."""
        if latents is None:
            raise ResetNeeded("call reset before step")
        shape = len(latents), len(self._model.variable_names)
        if self._takes_targets:
            targets, actions = as_targets(actions, *shape) & self.world.targetable, None
        elif self._model.target_predictor is None:
            targets = np.zeros(shape, bool)
        else:
            probabilities = self._model.infer_latent_targets(latents, actions)
            targets, actions = rng.random(shape) < probabilities, None
        seed = int(rng.integers(2**63))
        if actions is None:  # a second validation would take a fifth of a single step's time
            generator = self._generator.manual_seed(seed)
            return self.world._step_validated(latents, targets, generator), targets
        return self.world.step(latents, targets, seed, actions=actions), targets

    def get_observations(self, latents: np.ndarray) -> np.ndarray:
        return self._model.decode(latents) if self._is_decoded else latents.copy()


class WorldModelEnv(gymnasium.Env):
    """Each step is a sample of the learned mechanisms. An episode never ends.

    `reset` starts at a simulated state, or at `options["observation"]`. `info` holds `targets` and
    `latents`. The target of a variable that training never saw targeted is ignored, and given as 0.

    Args:
        model: A trained model.
        observation: `"frames"`, or `"latents"`, which skips decoding.
        reward: `reward(latents, targets)` for the step that led to those latents; 0 by default.
        action: `"targets"`, or `"recorded"` for actions like those of the training data. The
            default is `"recorded"` only for a model that inferred its targets.
    """

    def __init__(
        self,
        model: Model,
        observation: str = "frames",
        reward: Reward | None = None,
        action: str | None = None,
    ) -> None:
        self._simulator = simulator = _LatentSimulator(model, observation, action)
        self.world, self.variable_names = simulator.world, model.variable_names
        self.observation_space = simulator.observation_space
        self.action_space, self._reward = simulator.action_space, reward
        self._latents: np.ndarray | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if options and "observation" in options:
            latents = self.world.model.encode(np.asarray(options["observation"])[None])
        else:
            latents = self._simulator.sample_starts(1, self.np_random)
        return self._set_state(latents, np.zeros((1, len(self.variable_names)), bool))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        latents, targets = self._simulator.sample_step(self._latents, [action], self.np_random)
        observation, info = self._set_state(latents, targets)
        reward = self._reward(info["latents"], info["targets"]) if self._reward else 0
        return observation, float(reward), False, False, info

    def _set_state(
        self, latents: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._latents, info = latents, {"targets": targets[0], "latents": latents[0].copy()}
        return self._simulator.get_observations(latents)[0], info


class VectorWorldModelEnv(VectorEnv):
    """`num_envs` copies of `WorldModelEnv` in one batch, with next-step autoreset.

    `reset` takes `options["observation"]`, with a row for each copy, and `options["reset_mask"]`.

    Args:
        model, observation, action: As for `WorldModelEnv`.
        num_envs: The number N of copies. They share one random generator.
        reward: From (N, M) latents and (N, K) targets to N rewards.
        max_episode_steps: Episodes are truncated at this length; by default never.
    """

    def __init__(
        self,
        model: Model,
        num_envs: int,
        observation: str = "frames",
        reward: Reward | None = None,
        action: str | None = None,
        max_episode_steps: int | None = None,
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise DataError(f"num_envs must be a positive integer, not {num_envs!r}")
        if max_episode_steps is not None and max_episode_steps < 1:
            raise DataError(f"max_episode_steps must be None or positive, not {max_episode_steps}")
        self._simulator = simulator = _LatentSimulator(model, observation, action)
        self.world, self.variable_names = simulator.world, model.variable_names
        self.num_envs, self.metadata = int(num_envs), {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = simulator.observation_space
        self.single_action_space = simulator.action_space
        self.observation_space = batch_space(simulator.observation_space, self.num_envs)
        self.action_space = batch_space(simulator.action_space, self.num_envs)
        self._reward, self._max_length = reward, max_episode_steps or np.inf
        self._episode_lengths = np.zeros(num_envs, int)
        self._latents: np.ndarray | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        options, count = options or {}, self.num_envs
        mask = np.asarray(options.get("reset_mask", np.ones(count)), bool)
        if "observation" in options:
            latents = self.world.model.encode(options["observation"])
        else:
            latents = self._simulator.sample_starts(count, self.np_random)
        if mask.shape != (count,) or len(latents) != count:
            raise DataError(f"the options `observation` and `reset_mask` must have {count} rows")
        if self._latents is not None:
            latents[~mask] = self._latents[~mask]
        self._episode_lengths[mask] = 0
        return self._set_state(latents, np.zeros((count, len(self.variable_names)), bool))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        latents, targets = self._simulator.sample_step(self._latents, actions, self.np_random)
        rewards = np.zeros(self.num_envs)
        if self._reward is not None:
            values = self._reward(latents.copy(), targets)
            if np.shape(values) != rewards.shape:
                raise DataError(
                    f"`reward` gets a batch, and must return the shape {rewards.shape}, not "
                    f"{np.shape(values)}"
                )
            rewards[:] = values
        self._episode_lengths += 1
        if (has_ended := self._episode_lengths > self._max_length).any():
            latents[has_ended] = self._simulator.sample_starts(int(has_ended.sum()), self.np_random)
            targets[has_ended] = rewards[has_ended] = self._episode_lengths[has_ended] = 0
        observations, info = self._set_state(latents, targets)
        truncated = self._episode_lengths >= self._max_length
        return observations, rewards, np.zeros(self.num_envs, bool), truncated, info

    def _set_state(
        self, latents: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._latents, info = latents, {"targets": targets, "latents": latents.copy()}
        masks = {f"_{key}": np.ones(self.num_envs, bool) for key in info}
        return self._simulator.get_observations(latents), info | masks


def _create_action_space(low: np.ndarray, high: np.ndarray) -> spaces.Space:
    """Return the space that the range of the training actions spans."""
    if low.dtype.kind == "f":
        return spaces.Box(np.asarray(low, np.float32), np.asarray(high, np.float32))
    low, high = low.astype(np.int64), high.astype(np.int64)
    if not low.shape:
        return spaces.Discrete(int(high - low) + 1, start=int(low))
    if low.min() >= 0 and high.max() <= 1:
        return spaces.MultiBinary(low.shape if low.ndim > 1 else len(low))
    return spaces.MultiDiscrete(high - low + 1, start=low)


def _create_unbounded_space(shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, dtype)
