"""Datasets whose observations are replaced by the outputs of a user's encoder."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.layout import get_array_dtype
from icitris_learn.data import FrameReader, iterate_frame_chunks
from icitris_learn.errors import DataError
from icitris_learn.readers.arrays import ArrayBuffer
from icitris_learn.readers.sources import Data, open_data

Encoder = Callable[[np.ndarray], ArrayLike]
"""From a NumPy batch of (N, ...) observations to (N, M) values."""


def embed(data: Data, encoder: Encoder) -> Buffer:
    """The same steps in memory, with `encoder`'s outputs as the observations."""
    buffer = open_data(data)
    indices = np.arange(buffer.frame_count)
    rows = encode_frames(encoder, buffer.frames, indices, buffer.observation_shape)
    return replace_observations(buffer, rows)


def replace_observations(buffer: Buffer, rows: np.ndarray) -> Buffer:
    """The same steps in memory, with one of these `rows` for each frame."""
    layout = replace(buffer.layout, observation=get_array_dtype(rows.dtype, rows.shape[1:]))
    return ArrayBuffer(rows, layout, buffer.steps.copy())


@torch.no_grad()
def call_encoder(function: Encoder, rows: np.ndarray) -> np.ndarray:
    """Return `function(rows)` as an array, also if it is a tensor."""
    result = function(rows)
    return result.numpy(force=True) if isinstance(result, torch.Tensor) else np.asarray(result)


def encode_frames(
    encoder: Encoder,
    read_frames: FrameReader,
    indices: np.ndarray,
    shape: tuple[int, ...],
    max_latent_count: int | None = None,
) -> NDArray[np.float32]:
    """The (N, M) latents of the frames with these `indices`, checked a chunk at a time."""
    if not callable(encoder):
        raise DataError("the encoder must be a function of observations, such as model.encode")
    batches = []
    for frames in iterate_frame_chunks(read_frames, indices, shape):
        batches.append(call_encoder(encoder, frames).astype(np.float32))
        if batches[-1].ndim != 2 or len(batches[-1]) != len(frames) or not batches[-1].size:
            raise DataError(
                f"for {len(frames)} observations the encoder gave the shape {batches[-1].shape}; "
                "return one row of numbers for each"
            )
        if max_latent_count is not None and batches[-1].shape[1] > max_latent_count:
            raise DataError(
                f"the encoder gives {batches[-1].shape[1]} latents; reduce them to "
                f"{max_latent_count} or fewer, for example to their principal components"
            )
        if not np.isfinite(batches[-1]).all():
            raise DataError("the encoder gave NaN or infinite values; check its input's range")
    return np.concatenate(batches)
