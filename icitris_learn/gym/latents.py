"""Wrappers that observe a model's latents instead of frames."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from icitris_learn.errors import DataError
from icitris_learn.model import Model
from icitris_learn.spaces import find_observation_key


class ObservationEncoder:
    """Replaces observations, or one entry of `Dict` observations, by a frozen model's latents.

    Attributes:
        key: The encoded entry; None for array observations.
        space: Of one result.
    """

    def __init__(self, model: Model, space: spaces.Space, key: str | None) -> None:
        if not isinstance(model, Model):
            raise DataError(
                f"`model` must be a Model, not {type(model).__name__}. Stored latents would become "
                "stale under a learner; for that, use sb3.policy_kwargs(learner, algorithm)"
            )
        if model.is_blank:
            raise DataError("`model` is untrained; wait for the learner's first round")
        self.model, self.key = model, None
        self.space: spaces.Space = spaces.Box(-np.inf, np.inf, model.assignment.shape, np.float32)
        if isinstance(space, spaces.Dict):
            shapes = {name: entry.shape for name, entry in space.items()}
            self.key = find_observation_key(shapes, model.observation_shape, key)
            self.space = spaces.Dict(list((space.spaces | {self.key: self.space}).items()))
            space = space[self.key]
        if space.shape != model.observation_shape:
            raise DataError(
                f"the model takes observations of shape {model.observation_shape} "
                f"(stack={model.stack}), but the environment gives {space.shape or space}; stack "
                "as many frames below this wrapper, and transpose none"
            )

    def encode_batch(self, observations: Any) -> Any:
        if self.key is None:
            return self.model.encode(observations)
        return observations | {self.key: self.model.encode(observations[self.key])}

    def encode_single(self, observation: Any) -> Any:
        if self.key is None:
            return self.model.encode([observation])[0]
        return observation | {self.key: self.model.encode([observation[self.key]])[0]}


class LatentObservations(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """Observations are `model.encode` of the environment's. The model never changes.

    Of a `Dict` observation it encodes the entry `key`, by default the only one of the model's
    shape, and passes the others through.
    """

    def __init__(self, env: gymnasium.Env, model: Model, key: str | None = None) -> None:
        if isinstance(env, VectorEnv):
            raise DataError("for a vector environment, use VectorLatentObservations")
        RecordConstructorArgs.__init__(self, model=model, key=key, _disable_deepcopy=True)
        gymnasium.ObservationWrapper.__init__(self, env)
        self._encoder = ObservationEncoder(model, env.observation_space, key)
        self.observation_space, self.model = self._encoder.space, model

    def observation(self, observation: Any) -> Any:
        return self._encoder.encode_single(observation)


class VectorLatentObservations(VectorWrapper):
    """`LatentObservations` for a vector environment, in any autoreset mode."""

    def __init__(self, env: VectorEnv, model: Model, key: str | None = None) -> None:
        super().__init__(env)
        self._encoder = ObservationEncoder(model, env.single_observation_space, key)
        self.single_observation_space = self._encoder.space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.model = model

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observations, info = self.env.reset(seed=seed, options=options)
        return self._encoder.encode_batch(observations), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if "final_obs" in info:
            final_observations = info["final_obs"].copy()
            for index in np.flatnonzero(info["_final_obs"]):
                final_observations[index] = self._encoder.encode_single(final_observations[index])
            info = info | {"final_obs": final_observations}
        return self._encoder.encode_batch(observations), rewards, terminated, truncated, info
