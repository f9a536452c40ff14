"""Using the environments and the learner with Stable-Baselines3."""

from icitris_learn.sb3.callback import RepresentationCallback
from icitris_learn.sb3.checkpoint import load_checkpoint, save_checkpoint
from icitris_learn.sb3.cnn import SmallCnn
from icitris_learn.sb3.features import LatentFeatures, policy_kwargs
from icitris_learn.sb3.latents import VecLatentObservations
from icitris_learn.sb3.vec_env import VecEnvAdapter, make_vec_env

__all__ = [
    "LatentFeatures",
    "RepresentationCallback",
    "SmallCnn",
    "VecEnvAdapter",
    "VecLatentObservations",
    "load_checkpoint",
    "make_vec_env",
    "policy_kwargs",
    "save_checkpoint",
]
