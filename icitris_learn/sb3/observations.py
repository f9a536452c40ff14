"""From the observations that an SB3 agent gets to those that a model takes."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from icitris_envs.jit import kernel
from icitris_learn.errors import DataError
from icitris_learn.spaces import find_observation_key


class FrameSelector:
    """Takes a model's observations out of an agent's, and moves their channels last.

    Attributes:
        key: The entry of a `Dict` observation that holds them; None for array observations.
        space: Of that entry, as the agent gets it.
    """

    def __init__(self, space: spaces.Space, shape: tuple[int, ...], key: str | None) -> None:
        self.key = None
        if isinstance(space, spaces.Dict):
            shapes = {name: entry.shape for name, entry in space.items()}
            self.key = find_observation_key(shapes, shape, key)
            space = space[self.key]
        self.space, self._is_transposed = space, space.shape != shape
        if self._is_transposed and (len(shape) != 3 or space.shape != (shape[2], *shape[:2])):
            raise DataError(
                f"the model takes observations of shape {shape}, but the agent gets "
                f"{space.shape or space}; give the agent the environment's own frames, not "
                "latents, and make VecFrameStack's count the model's `stack`"
            )

    def get_entry(self, observations: Any) -> Any:
        return observations if self.key is None else observations[self.key]

    def move_channels_last(self, frames: np.ndarray) -> np.ndarray:
        return np.moveaxis(frames, -3, -1) if self._is_transposed else frames

    def restore_pixels(self, images: np.ndarray) -> np.ndarray:
        """Return contiguous uint8 frames, channels last, from SB3's `images` in [0, 1]."""
        pixels = np.empty(self.move_channels_last(images).shape, np.uint8)
        channel_count = pixels.shape[-1] if self._is_transposed else 1
        planes = np.ascontiguousarray(images, np.float32).reshape(len(images), channel_count, -1)
        if not _interleave_planes(planes, pixels.reshape(len(images), -1)):
            raise DataError("the features need SB3's normalize_images=True; leave it as it is")
        return pixels


@kernel
def _interleave_planes(planes: Any, pixels: Any) -> bool:
    """Return whether no value exceeds 1. Torch would take four passes over large arrays."""
    channel_count, excess_count = planes.shape[1], 0
    levels = np.empty(planes.shape[2], np.uint8)
    for row in range(len(planes)):
        for channel in range(channel_count):
            plane, output = planes[row, channel], pixels[row, channel:]
            for index in range(len(plane)):  # vectorized, unlike the strided copy below
                excess_count += plane[index] > 1
                levels[index] = np.int32(plane[index] * np.float32(255) + np.float32(0.5))
            for index in range(len(plane)):
                output[np.uint64(index * channel_count)] = levels[index]
    return excess_count == 0


def iterate_wrappers(venv: VecEnv | None) -> Iterator[VecEnvWrapper]:
    """Yield the wrappers from the outside in."""
    while isinstance(venv, VecEnvWrapper):
        yield venv
        venv = venv.venv


def require_unnormalized(venv: VecEnv | None, key: str | None) -> None:
    """Raise if a `VecNormalize` changes the observations of `venv`, or their entry `key`."""
    for wrapper in iterate_wrappers(venv):
        if not (isinstance(wrapper, VecNormalize) and wrapper.norm_obs):
            continue
        if key is None or key in (wrapper.norm_obs_keys or ()):
            raise DataError(
                "VecNormalize rescales the observations, but the model takes them in the units of "
                "its training data; give it norm_obs=False, or norm_obs_keys without the encoded "
                "entry, or put it outside VecLatentObservations"
            )


def find_calling_envs() -> Iterator[VecEnv]:
    """Yield the environments of the SB3 functions on the call stack, such as `evaluate_policy`.

    SB3 gives a features extractor no reference to its environment, and `VecNormalize` changes the
    observation space of uint8 images alone, so nothing else reveals it around other observations.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("stable_baselines3.common.vec_env"):
            return  # the policy is a part of an environment, so the callers are another agent's
        if module_name.startswith("stable_baselines3."):
            owner = frame.f_locals.get("self")
            env = owner.env if isinstance(owner, BaseAlgorithm) else frame.f_locals.get("env")
            if isinstance(env, VecEnv):
                yield env
        frame = frame.f_back
