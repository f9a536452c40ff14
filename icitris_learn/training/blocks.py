"""The representation of wide features: a narrower VAE, trained under the method's prior."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from icitris_learn.causal.auxiliary import AuxiliaryLosses
from icitris_learn.causal.edges import sample_and_update
from icitris_learn.causal.priors import compute_moment_penalty
from icitris_learn.config import BlockConfig, TrainingConfig
from icitris_learn.data import TransitionSampler, split_windows
from icitris_learn.nn.linalg import (
    compute_covariance,
    compute_whitening,
    get_block_mask,
    sample_rotation,
)
from icitris_learn.nn.optim import OptimizerConfig, ramp
from icitris_learn.nn.transforms import Affine, Autoencoder, apply_in_chunks
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.representation import Encoding, Representation
from icitris_learn.training.subspaces import Directions, find_block_subspaces, prune_block_subspaces

MAX_BLOCK_SIZE = 8


def fit_block_representation(
    features: Encoding, sampler: TransitionSampler, config: TrainingConfig, context: TrainingContext
) -> Representation:
    """iCITRIS: linear subspaces initialize the blocks, which are pruned after a brief training.

    A linear subspace also contains products of two variables. The brief training turns each into
    one variable's latent, often in the wrong block, where it stays predictable under the target.
    """
    stage, inputs = config.stages.blocks, features.latents
    train = partial(_train_vae, inputs, sampler, config, context)
    subspaces = find_block_subspaces(inputs, sampler, MAX_BLOCK_SIZE)
    directions, assignment = _whiten_blocks(subspaces, inputs)
    vae = _create_vae(directions, stage, context)
    train(vae, assignment, stage.initial, stage.initial_beta)
    latents = apply_in_chunks(vae, inputs)
    subspaces = prune_block_subspaces(latents, assignment, sampler)
    directions, assignment = _whiten_blocks(subspaces, latents)
    with context.initialize_modules():
        vae = vae.projected(directions, latents)
    train(vae, assignment, stage.final, stage.final_beta)
    return features.append(vae).assign_blocks(assignment)


def fit_baseline_block_representation(
    features: Encoding, sampler: TransitionSampler, config: TrainingConfig, context: TrainingContext
) -> Representation:
    """A baseline: equal blocks start at random directions, and unused latents are dropped."""
    stage, variable_count = config.stages.blocks, sampler.variable_count
    latent_count = min(features.latent_count, stage.baseline_block_size * variable_count)
    assignment = torch.arange(latent_count, device=context.device) * variable_count // latent_count
    directions = sample_rotation(features.latent_count, context.generator)[:, :latent_count]
    vae = _create_vae(directions, stage, context)
    optimizer = replace(stage.final, steps=stage.initial.steps + stage.final.steps)
    _train_vae(
        features.latents, sampler, config, context, vae, assignment, optimizer, stage.final_beta
    )
    result = features.append(vae)
    signal_ratios = result.latents.std(0) / vae.log_sd.detach().exp()
    is_used = signal_ratios > 1
    is_used[(get_block_mask(assignment) * signal_ratios).argmax(1)] = True
    selection = Affine.create_standardizer(
        result.latents, torch.eye(latent_count, device=context.device)[:, is_used]
    )
    return result.append(selection).assign_blocks(assignment[is_used])


def _create_vae(directions: Tensor, config: BlockConfig, context: TrainingContext) -> Autoencoder:
    with context.initialize_modules():
        vae = Autoencoder(len(directions), directions.shape[1], *config.hidden_sizes)
    with torch.no_grad():
        vae.encoder.skip.matrix.copy_(directions)
    return vae


def _whiten_blocks(subspaces: Directions, rows: Tensor) -> Directions:
    directions, assignment = subspaces
    covariance = compute_covariance(rows @ directions) * (assignment[:, None] == assignment)
    return Directions(directions @ compute_whitening(covariance), assignment)


def _train_vae(
    inputs: Tensor,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
    vae: Autoencoder,
    assignment: Tensor,
    optimizer: OptimizerConfig,
    final_beta: float,
) -> None:
    method, stage = config.get_method(), config.stages.blocks
    block_mask, latent_count = get_block_mask(assignment), len(assignment)
    vae.half_log_sd.data.fill_(-1.4)
    with context.initialize_modules():
        hidden_size = stage.prior_hidden_size // (1 if method.has_blocks else 2)
        prior = method.prior(assignment, hidden_size, 2, torch.ones(latent_count))
        edges = method.edges(prior.blocks, 0.8 * optimizer.steps * context.step_multiplier)
        auxiliary_losses = AuxiliaryLosses(
            method.parts, latent_count, sampler.targets, context.generator
        )
    edges.generator = context.generator
    sparsity_weight = stage.temporal_sparsity_weight if method.has_blocks else 0

    def compute_loss(progress: float) -> dict[str, Tensor]:
        frames, steps = sampler.sample_windows(optimizer.batch_size, context.generator)
        batch, targets = inputs[frames.flatten()], sampler.get_block_targets(steps, len(block_mask))
        means = vae(batch)
        latents = vae.sample(means, context.generator)
        error = (vae.inverse(latents) - batch).square().sum(1).mean()
        past, present = split_windows(latents.unflatten(0, frames.shape))
        score = partial(prior, past, present, targets=targets, log_noise=vae.log_sd)
        scale = method.get_graph_learning_rate_scale(progress, 0.2)
        parents, scores = sample_and_update(edges, score, targets, scale)
        divergence = scores.sum(0).mean() - vae.log_sd.sum() + compute_moment_penalty(latents)
        changes = means.unflatten(0, frames.shape).diff(dim=0).flatten(0, 1).square() @ block_mask.T
        log_changes = 0.5 * (changes + stage.min_change**2).log()
        divergence += sparsity_weight * (log_changes * (1 - targets)).sum(1).mean()
        divergence += auxiliary_losses(
            past, present, parents, targets, block_mask[:, None], progress
        )
        decay = (final_beta / stage.initial_beta) ** ramp(progress, 0.4, 0.9)
        beta = stage.initial_beta * decay
        return {"reconstruction error": error, "KL divergence and penalties": beta * divergence}

    parameters = [*vae.decoder.parameters(), *prior.parameters()]
    minimize_objective("prior", lambda _: compute_loss(0), parameters, stage.prior_warmup, context)
    parameters = [*vae.parameters(), *prior.parameters()]
    minimize_objective("variables", compute_loss, parameters, optimizer, context)
