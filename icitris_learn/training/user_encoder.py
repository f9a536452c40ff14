"""Training on the features of a user's torch module."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from icitris_learn.data import TransitionDataset, iterate_row_chunks, to_float_rows
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_observation
from icitris_learn.nn.exported import ExportedEncoder
from icitris_learn.nn.linalg import regress_chunks
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.representation import encode_dataset

DECODER_RANK = 128
DECODER_FRAME_COUNT = 4000
TRACED_BATCH_SIZE = 3  # torch.export specializes on sizes 0 and 1


def export_encoder(module: nn.Module, dataset: TransitionDataset) -> ExportedEncoder:
    """Return a frozen copy of `module`, whose decoder is not fitted yet."""
    if not isinstance(module, nn.Module):
        raise DataError(
            f"`encoder` must be a torch.nn.Module, got {type(module).__name__}; for a plain "
            "function, use `embed`"
        )
    frames = dataset.read(dataset.get_evenly_spaced_frames(TRACED_BATCH_SIZE))
    encoder = ExportedEncoder.trace(module, to_float_rows(frames).view(frames.shape), DECODER_RANK)
    require_supported_observation((encoder.output_count,), np.dtype(np.float32))
    return encoder


@torch.no_grad()
def embed_dataset(
    encoder: ExportedEncoder, dataset: TransitionDataset, context: TrainingContext
) -> TransitionDataset:
    """Return the same transitions, with the encoder's features as sensor readings."""
    features = encode_dataset([encoder], dataset, context).latents.cpu().numpy()
    return replace(
        dataset,
        read=features.__getitem__,
        observation_shape=features.shape[1:],
        observation_dtype=features.dtype,
        observation_names=(),
        stack=1,
    )


@torch.no_grad()
def fit_linear_decoder(
    encoder: ExportedEncoder,
    dataset: TransitionDataset,
    embedded: TransitionDataset,
    context: TrainingContext,
) -> None:
    """Regress the observations on the leading components of their `embedded` features."""
    frames = dataset.get_evenly_spaced_frames(min(DECODER_FRAME_COUNT, dataset.frame_count))
    features = to_float_rows(embedded.read(frames), context.device)
    _, _, axes = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    axes = axes[: encoder.projection.shape[1]].T
    scale = (features @ axes).square().mean().sqrt().clamp(min=1e-30)
    encoder.projection.zero_()[:, : axes.shape[1]] = axes / scale
    rows = iterate_row_chunks(dataset.read, frames, dataset.observation_shape, context.device)
    encoder.patterns.copy_(regress_chunks(features @ encoder.projection, rows))
