"""A model as the features of an SB3 policy."""

import json
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from icitris_learn.errors import DataError
from icitris_learn.model import Model, from_stored, to_stored
from icitris_learn.online.learner import OnlineLearner
from icitris_learn.sb3.observations import FrameSelector, find_calling_envs, require_unnormalized


class LatentFeatures(BaseFeaturesExtractor):
    """`model.encode` of the observations, then the flattened other entries of a `Dict`.

    The model is not a submodule, so SB3 cannot initialize, average, train or move its weights.

    Args:
        observation_space: As SB3 gives it, with channels first for images.
        model: The first model.
        follows: Let a `RepresentationCallback` replace it with the learner's latest.
        key: The entry of a `Dict` to encode; by default the only one of the model's shape.
    """

    def __init__(
        self, observation_space: spaces.Space, model: Model, follows: bool, key: str | None = None
    ) -> None:
        selector = FrameSelector(observation_space, model.observation_shape, key)
        entries = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
        other_keys = [name for name in entries if name != selector.key]
        other_size = sum(get_flattened_obs_dim(entries[name]) for name in other_keys)
        super().__init__(observation_space, len(model.assignment) + other_size)
        self._selector, self._other_keys = selector, other_keys
        self._is_image = is_image_space(selector.space)
        self.model = self._first_model = model
        self.follows, self.has_callback = follows, False
        self._first_digest = to_stored(model)[0]["weights_sha256"].encode()
        self._require_raw_observations()

    def forward(self, observations: Tensor | dict[str, Tensor]) -> Tensor:
        if self.training and self.model.is_blank and not self.has_callback:
            raise DataError(
                "the features are all 0; train with callback=RepresentationCallback(...)"
            )
        self._require_raw_observations()
        values = self._selector.get_entry(observations).detach()
        convert = (
            self._selector.restore_pixels if self._is_image else self._selector.move_channels_last
        )
        frames = convert(values.cpu().numpy())
        latents = torch.from_numpy(self.model.encode(frames)).to(values.device)
        if isinstance(observations, Tensor):
            return latents
        others = (observations[name].reshape(len(latents), -1) for name in self._other_keys)
        return torch.cat([latents, *others], 1)

    def get_extra_state(self) -> Tensor:
        """A later model is saved with the policy's weights; the first is among its arguments."""
        if self.model is self._first_model:
            return _to_tensor(self._first_digest)
        description, weights = to_stored(self.model)
        return _to_tensor(json.dumps(description).encode() + b"\n" + weights)

    def set_extra_state(self, state: Tensor) -> None:
        header, _, weights = state.cpu().numpy().tobytes().partition(b"\n")
        if weights:
            self.model = from_stored(json.loads(header), weights, "the agent's model")
        elif header == self._first_digest:
            self.model = self._first_model
        else:
            raise DataError(
                "these weights belong to another model's features; load the whole agent"
            )

    def _require_raw_observations(self) -> None:
        if self._is_image:  # `VecNormalize` would have replaced the space with a float one
            return
        for env in find_calling_envs():
            require_unnormalized(env, self._selector.key)


def _to_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def policy_kwargs(
    model: Model | OnlineLearner, algorithm: type[BaseAlgorithm], key: str | None = None
) -> dict[str, Any]:
    """Return the options that make `model.encode` the features of PPO, A2C, DQN, SAC or TD3.

    A model stays frozen. A learner's features follow it, under a `RepresentationCallback`. Either
    way a replay buffer keeps frames, so its latents are never stale. Of a `Dict` observation the
    entry `key` is encoded, by default the learner's or the only one of the model's shape.
    """
    if not isinstance(model, Model | OnlineLearner):
        raise DataError(f"`model` must be a Model or an OnlineLearner, not {type(model).__name__}")
    if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
        raise DataError(f"`algorithm` must be a class such as PPO, not {algorithm!r}")
    if isinstance(model, Model) and model.is_blank:
        raise DataError("`model` is untrained and would stay frozen; pass the learner itself")
    follows = isinstance(model, OnlineLearner)
    if isinstance(model, OnlineLearner):
        key, model = key or model.key, model.model
    return {
        "features_extractor_class": LatentFeatures,
        "features_extractor_kwargs": {"model": model, "follows": follows, "key": key},
    } | ({"share_features_extractor": True} if issubclass(algorithm, SAC | TD3) else {})
