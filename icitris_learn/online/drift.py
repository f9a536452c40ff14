"""How far observations lie from a model's training distribution."""

import math

import numpy as np
import torch

from icitris_learn.data import TransitionDataset, get_newest_frames
from icitris_learn.model import Model

QUANTILE = 0.8  # a few outliers occur in any data
MIN_SCORE = 1e-4  # covers rounding errors
RANGE_MARGIN = 0.25
MAX_SAMPLE_VALUES = 2**27


def sample_frame_indices(dataset: TransitionDataset, count: int) -> np.ndarray:
    """Return `count` evenly spaced frame indices, or fewer if the frames are large."""
    max_count = MAX_SAMPLE_VALUES // math.prod(dataset.observation_shape)
    return dataset.get_evenly_spaced_frames(min(count, max_count))


def compute_drift_score(model: Model, observations: np.ndarray) -> float:
    """Return the `QUANTILE` of the observations' mean squared reconstruction errors.

    It is infinite if as many lie outside the range of the model's latents, because a model that
    keeps all its sensors' components reconstructs anything.
    """
    assert model.dynamics is not None
    latents = model.encode(observations)
    unpadded = torch.from_numpy(latents) @ model.dynamics.entry
    excess = (unpadded - unpadded.clamp(*model.dynamics.limits)).abs().amax(1)
    if excess.quantile(QUANTILE) > RANGE_MARGIN:
        return np.inf
    errors = np.square(np.subtract(model.decode(latents), observations, dtype=np.float32))
    errors = get_newest_frames(errors, model.stack)
    if errors.ndim == 2:  # each sensor has a unit of its own
        buffers = model.transforms[0].named_buffers()
        patterns = next(buffer for name, buffer in buffers if name.endswith("patterns"))
        errors /= patterns.square().sum(0).numpy()[-errors.shape[1] :] + 1e-12
    return MIN_SCORE + float(np.quantile(errors.reshape(len(errors), -1).mean(1), QUANTILE))
