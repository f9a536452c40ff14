"""Continuing the encoder of an earlier model on more data of the same system.

Only weights carry over. Which start wins, the block sizes and the causal order are decided again,
so that a wrong decision on few data does not persist.
"""

import logging
from copy import deepcopy
from dataclasses import replace
from typing import cast

from icitris_learn.config import TrainingConfig, VaeConfig
from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.model import Model
from icitris_learn.nn.neural_encoder import NeuralEncoder
from icitris_learn.nn.transforms import Affine, Autoencoder, apply_in_chunks
from icitris_learn.training.contrastive import InitialEncoder
from icitris_learn.training.directions import Blocks
from icitris_learn.training.features import (
    STATISTICS_ROW_COUNT,
    compress_features,
    fit_compact_autoencoder,
    get_error_limits,
    needs_equalization,
    train_vae,
)
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.representation import Encoding, encode_dataset

logger = logging.getLogger(__name__)

STEP_FRACTION = 0.6  # of the steps of a VAE that trains from scratch


def can_continue_features(model: Model) -> bool:
    """Return whether the model's shared features end with a VAE and a projection."""
    return model.shared_depth > 2 and type(model.transforms[model.shared_depth - 2]) is Autoencoder


def continue_features(
    model: Model,
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Encoding:
    """Train the model's VAE on, behind its principal components, unless another size is better."""
    stage, is_equalized = config.stages.features, needs_equalization(dataset, config)
    *front, previous_vae, selection = (
        deepcopy(t).to(context.device) for t in model.transforms[: model.shared_depth]
    )
    vae = cast(Autoencoder, previous_vae).requires_grad_()

    def continue_vae(inputs: Encoding, vae_config: VaeConfig) -> Encoding:
        optimizer = vae_config.optimizer.scale_steps(STEP_FRACTION)
        train_vae(vae, inputs.latents, replace(vae_config, optimizer=optimizer), context)
        return inputs.append(vae).standardize(cast(Affine, selection).matrix).mark_shared()

    if vae.output_count > sampler.variable_count + stage.max_spare_latents:
        *front, whitening = front
        components = encode_dataset(front, dataset, context)
        compact = fit_compact_autoencoder(components.latents, sampler, is_equalized, stage, context)
        if compact is None:
            return continue_vae(components.append(whitening), stage.wide)
        return components.append(compact).standardize().mark_shared()
    components = encode_dataset(front, dataset, context)
    features = continue_vae(components, stage.compact)
    sample = context.sample_rows(components.latents, STATISTICS_ROW_COUNT)
    error = apply_in_chunks(vae.errors, sample).mean().item()
    logger.info("features: the continued autoencoder leaves %.5f of the variance", error)
    if error < get_error_limits(is_equalized, stage, context)[0]:
        return features
    return compress_features(components, sampler, is_equalized, stage, context).mark_shared()


def copy_contrastive_encoder(model: Model, context: TrainingContext) -> InitialEncoder | None:
    """Return a trainable copy of the model's contrastive encoder, if it has one."""
    for index, transform in enumerate(model.transforms):
        if isinstance(transform, NeuralEncoder) and model.dynamics is not None:
            *preprocessing, encoder, head = (
                deepcopy(t).to(context.device) for t in model.transforms[: index + 2]
            )
            assignment = model.dynamics.block_indices.to(context.device)
            blocks = Blocks(cast(Affine, head).matrix, assignment)
            return InitialEncoder(
                preprocessing, cast(NeuralEncoder, encoder).requires_grad_(), blocks
            )
    return None
