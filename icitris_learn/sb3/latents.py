"""A VecEnv that observes a model's latents instead of frames."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from icitris_learn.gym.latents import ObservationEncoder
from icitris_learn.model import Model
from icitris_learn.sb3.observations import require_unnormalized


class VecLatentObservations(VecEnvWrapper):
    """Observations, terminal ones included, are `model.encode` of the environment's.

    Each frame is encoded once, which makes this the fastest way to train on a frozen model. `key`
    is as for `LatentObservations`.
    """

    def __init__(self, venv: VecEnv, model: Model, key: str | None = None) -> None:
        self._encoder = ObservationEncoder(model, venv.observation_space, key)
        require_unnormalized(venv, self._encoder.key)
        super().__init__(venv, self._encoder.space)
        self.model = model

    def reset(self) -> VecEnvObs:
        return self._encoder.encode_batch(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            info = infos[index]
            info["terminal_observation"] = self._encoder.encode_single(info["terminal_observation"])
        return self._encoder.encode_batch(observations), rewards, dones, infos
