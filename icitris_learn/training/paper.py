"""The paper's training: its autoencoder, and the flow, assignment and graph learned jointly."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icitris_learn.causal.auxiliary import AuxiliaryLosses
from icitris_learn.causal.edges import (
    GRAPH_LEARNING_RATE,
    Edges,
    Enco,
    FixedEdges,
    find_best_order,
    sample_and_update,
)
from icitris_learn.causal.methods import Method
from icitris_learn.causal.parts import HIDDEN_SIZE, LARGE_VARIABLE_COUNT, PaperConfig, Parts
from icitris_learn.causal.priors import SoftPrior, compute_moment_penalty
from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset, TransitionSampler, check_finite
from icitris_learn.limits import is_image
from icitris_learn.nn.encoders import SMALL_IMAGE_SIZE, ConvolutionalAutoencoder
from icitris_learn.nn.flows import AutoregressiveFlow
from icitris_learn.nn.layers import Function
from icitris_learn.nn.linalg import compute_covariance, compute_whitening
from icitris_learn.nn.optim import OptimizerConfig, ramp
from icitris_learn.nn.transforms import Affine, Autoencoder
from icitris_learn.training.features import compress_features, fit_pca_features
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.representation import Encoding, Representation, encode_dataset
from icitris_learn.training.subspaces import Directions, find_residual_directions, sort_by_block

FEATURE_NOISE = 0.05
FRAME_CHUNK_SIZE = 256
MAX_FRAME_BYTES = 2**32
LARGE_FRAME_LATENT_COUNT = 24
MLP_HIDDEN_SIZE = 128
FIRST_BETA_FACTOR = 5
FIRST_GAMMA = 4.0
CERTAINTY = 8.0
SIGNAL_SAMPLE_SIZE = 4096
# Components count as much as a small frame whose pixels have about a third of their largest
# variance, so that one KL weight serves both.
COMPONENTS_VARIANCE = 1000


@dataclass(frozen=True)
class LatentSource:
    """Gives frames their features.

    Attributes:
        count: Of the frames.
        read: From (B,) frame indices to (B, ·) inputs.
        posterior: From those to the features' (B, M) means and log stds.
        error: Of reconstructing inputs from features; None if the features are frozen.
        parameters: Those that train with the flow.
    """

    count: int
    read: Function
    posterior: Callable[[Tensor], tuple[Tensor, Tensor]]
    error: Callable[[Tensor, Tensor], Tensor] | None
    parameters: list[Tensor]

    @torch.no_grad()
    def sample_features(self, frames: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The posterior means of the frames with these indices, and a draw around each."""
        posteriors = [self.posterior(self.read(part)) for part in frames.split(FRAME_CHUNK_SIZE)]
        means, log_stds = map(torch.cat, zip(*posteriors, strict=True))
        return means, torch.normal(means, log_stds.exp(), generator=generator)


def wrap_frozen_features(code: Tensor) -> LatentSource:
    def posterior(rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows, torch.full_like(rows, math.log(FEATURE_NOISE))

    return LatentSource(len(code), code.__getitem__, posterior, None, [])


def wrap_feature_vae(vae: Autoencoder, components: Tensor) -> LatentSource:
    def posterior(rows: Tensor) -> tuple[Tensor, Tensor]:
        return vae(rows), vae.log_sd.expand(len(rows), -1)

    def error(features: Tensor, rows: Tensor) -> Tensor:
        return COMPONENTS_VARIANCE * (vae.inverse(features) - rows).square().mean()

    return LatentSource(
        len(components), components.__getitem__, posterior, error, list(vae.parameters())
    )


def wrap_frame_vae(vae: ConvolutionalAutoencoder, frames: Tensor) -> LatentSource:
    def read(numbers: Tensor) -> Tensor:
        return vae.pixels(frames[numbers])

    return LatentSource(len(frames), read, vae.posterior, vae.error, list(vae.parameters()))


def compute_autoencoder_loss(
    net: ConvolutionalAutoencoder,
    pixels: Tensor,
    feature_penalty_weight: float,
    context: TrainingContext,
) -> Tensor:
    """The penalty on the features' magnitude keeps it from outgrowing its noise."""
    code = net.posterior(pixels)[0]
    error = net.error(context.add_noise(code, FEATURE_NOISE), pixels) / pixels.shape[1]
    return error + feature_penalty_weight * code.square().mean()


def fit_paper_features(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Encoding:
    """The convolutional autoencoder. Without the paper's flow, its features are then compressed."""
    parts = config.get_parts()
    settings = parts.config
    net, frames, _ = _create_convolutional(dataset, sampler, settings, 2, context)

    def compute_loss(_: float) -> Tensor:
        pixels = net.pixels(context.sample_rows(frames, settings.autoencoder_batch_size))
        return compute_autoencoder_loss(net, pixels, settings.feature_penalty_weight, context)

    optimizer = _configure(
        parts, settings.autoencoder_steps, settings.autoencoder_learning_rate, context, 0.1
    )
    minimize_objective("autoencoder", compute_loss, net.parameters(), optimizer, context)
    features = encode_dataset([net.eval()], dataset, context)
    if parts.flow:
        return features
    variances, axes = torch.linalg.eigh(compute_covariance(features.latents))
    rotation = Affine.from_matrix(axes.flip(1) / variances.mean().sqrt())
    rotation.centre.copy_(features.latents.mean(0))
    return compress_features(
        features.append(rotation), sampler, False, config.stages.features, context
    )


def fit_paper_flow_representation(
    features: Encoding, sampler: TransitionSampler, config: TrainingConfig, context: TrainingContext
) -> Representation:
    """The paper's flow on frozen features."""
    source = wrap_frozen_features(features.latents)
    return fit_jointly(source, config.get_method(), sampler, context).append_to(features)


def fit_paper_vae_representation(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Representation:
    """The paper's end-to-end VAE, on frames or on their principal components."""
    method = config.get_method()
    if method.parts.convolutions:
        net, frames, subset = _create_convolutional(
            dataset, sampler, method.parts.config, 1, context
        )
        subset_sampler = subset.create_sampler(dataset.targeted, context.device)
        result = fit_jointly(wrap_frame_vae(net, frames), method, subset_sampler, context)
        return result.append_to(encode_dataset([net.eval()], dataset, context))
    components = fit_pca_features(dataset, sampler, config, context).mark_shared()
    latent_count = _get_latent_count(dataset, sampler, method.parts.config)
    with context.initialize_modules():
        vae = Autoencoder(components.latent_count, latent_count, MLP_HIDDEN_SIZE, MLP_HIDDEN_SIZE)
        vae.start_from(
            torch.eye(components.latent_count, latent_count), components.latents[:20_000]
        )
    result = fit_jointly(wrap_feature_vae(vae, components.latents), method, sampler, context)
    return result.append_to(components.append(vae))


def _get_latent_count(
    dataset: TransitionDataset, sampler: TransitionSampler, settings: PaperConfig
) -> int:
    shape = dataset.observation_shape
    is_large = is_image(shape) and max(shape[:2]) > SMALL_IMAGE_SIZE
    default = max(2 * sampler.variable_count, LARGE_FRAME_LATENT_COUNT * is_large)
    return max(sampler.variable_count, settings.latent_count or default)


def _configure(
    parts: Parts,
    steps: int,
    learning_rate: float,
    context: TrainingContext,
    max_grad_norm: float = 1.0,
) -> OptimizerConfig:
    config = parts.config.create_optimizer_config(steps, learning_rate, max_grad_norm)
    scale = context.step_multiplier if parts.config.is_published else 1
    return replace(
        config, warmup_steps=config.warmup_steps * scale, single_thread=not parts.convolutions
    )


def _create_convolutional(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    settings: PaperConfig,
    depth: int,
    context: TrainingContext,
) -> tuple[ConvolutionalAutoencoder, Tensor, TransitionDataset]:
    """Return an untrained network, the frames that fit in memory, and their transitions."""
    shape, dtype = dataset.observation_shape, dataset.observation_dtype
    subset = dataset.subsample_transitions(MAX_FRAME_BYTES // (math.prod(shape) * dtype.itemsize))
    rows, start = np.empty((subset.frame_count, math.prod(shape)), dtype), 0
    for chunk in subset.iterate_frames():
        rows[start : start + len(chunk)] = chunk.reshape(len(chunk), -1)
        start += len(chunk)
    with context.initialize_modules():
        latent_count = _get_latent_count(dataset, sampler, settings)
        net = ConvolutionalAutoencoder(list(shape), latent_count, settings.channels, depth)
        net.limits.copy_(torch.tensor([float(rows.min()), float(rows.max())]))
    check_finite(net.limits)
    return net.train(), torch.as_tensor(rows, device=context.device), subset


def compute_vae_loss(
    source: LatentSource, frames: Tensor, beta: float, generator: torch.Generator
) -> Tensor:
    """The negative evidence bound under a standard normal prior."""
    assert source.error is not None
    inputs = source.read(frames)
    means, log_stds = source.posterior(inputs)
    error = source.error(
        means + log_stds.exp() * torch.randn_like(means, generator=generator), inputs
    )
    divergence = 0.5 * (means.square() + (2 * log_stds).exp() - 1) - log_stds
    return error / beta + divergence.sum(1).mean()


def fit_plain_vae(source: LatentSource, parts: Parts, context: TrainingContext) -> None:
    """A high β at first empties the surplus latents."""
    settings = parts.config

    def compute_loss(progress: float) -> Tensor:
        beta = settings.beta * FIRST_BETA_FACTOR ** (1 - ramp(progress, 0.5, 0.9))
        return compute_vae_loss(
            source,
            context.sample_indices(source.count, settings.autoencoder_batch_size),
            beta,
            context.generator,
        )

    steps, rate = settings.pretraining_steps, settings.autoencoder_learning_rate
    minimize_objective(
        "plain VAE",
        compute_loss,
        source.parameters,
        _configure(parts, steps, rate, context),
        context,
    )


def find_signal_axes(means: Tensor, draws: Tensor) -> tuple[Tensor, int]:
    """Directions as columns, by falling ratio of signal to noise, and how many have more signal."""
    white = compute_whitening(compute_covariance(draws - means))
    ratios, axes = torch.linalg.eigh(compute_covariance(means @ white))
    return white @ axes.flip(1), int((ratios > 1).sum())


def initialize_directions(
    source: LatentSource, sampler: TransitionSampler, context: TrainingContext
) -> Directions:
    """The default learner's linear guess among the used directions. The rest are unassigned."""
    means, draws = source.sample_features(
        torch.arange(source.count, device=context.device), context.generator
    )
    axes, used = find_signal_axes(means, draws)
    used = min(max(used, sampler.variable_count), len(axes))
    axes = axes / (draws @ axes).std(0)
    turn, assignment = find_residual_directions(draws @ axes[:, :used], sampler)
    surplus = assignment.new_full((len(axes) - used,), sampler.variable_count)
    directions = torch.cat([axes[:, :used] @ turn, axes[:, used:]], 1)
    return Directions(directions / (draws @ directions).std(0), torch.cat([assignment, surplus]))


class JointResult(NamedTuple):
    """`selection` maps the flow's outputs to the latents, which the `assignment` is for."""

    flow: AutoregressiveFlow
    selection: Affine
    assignment: Tensor
    order_matrix: Tensor

    def append_to(self, features: Encoding) -> Representation:
        latents = features.append(self.flow, self.selection)
        return latents.assign_blocks(self.assignment, self.order_matrix)


def fit_jointly(
    source: LatentSource, method: Method, sampler: TransitionSampler, context: TrainingContext
) -> JointResult:
    """The loss is the published one over its KL weight β, and so is in nats."""
    parts, settings, variables = method.parts, method.parts.config, sampler.variable_count
    flow, prior = _initialize_flow(source, method, sampler, context)
    latents = flow.output_count
    with context.initialize_modules():
        edges = _create_edges(method, variables, context.step_multiplier)
        auxiliary_losses = AuxiliaryLosses(parts, latents, sampler.targets, context.generator)
    edges.generator = context.generator

    def compute_loss(progress: float) -> Tensor:
        frames, steps = sampler.sample_windows(settings.batch_size, context.generator)
        past, present, loss = apply_flow(source, flow, frames, settings, context.generator)
        targets, block_mask = (
            sampler.targets[steps],
            prior.sample_block_mask(len(steps), context.generator),
        )
        score = partial(prior, past, present, targets=targets, block_mask=block_mask)
        parents, scores = sample_and_update(
            edges, score, targets, method.get_graph_learning_rate_scale(progress, 0)
        )
        loss = loss + compute_moment_penalty(present) / (latents * settings.beta)
        return (
            scores.sum(0).mean()
            + loss
            + auxiliary_losses(past, present, parents, targets, block_mask, progress)
        )

    parameters = [*source.parameters, *flow.parameters(), *prior.parameters()]
    optimizer = _configure(parts, settings.steps, settings.learning_rate, context)
    minimize_objective("joint", compute_loss, parameters, optimizer, context)
    with torch.no_grad():
        means, draws = map(
            flow,
            source.sample_features(
                context.sample_indices(source.count, SIGNAL_SAMPLE_SIZE), context.generator
            ),
        )
    order_matrix = find_best_order(edges.probabilities()[:, variables:].T) & method.learns_edges
    return JointResult(
        flow, *select_informative_directions(means, draws, prior.get_assignment()), order_matrix
    )


def _initialize_flow(
    source: LatentSource, method: Method, sampler: TransitionSampler, context: TrainingContext
) -> tuple[AutoregressiveFlow, SoftPrior]:
    parts, settings = method.parts, method.parts.config
    if settings.pretraining_steps and source.error is not None:
        fit_plain_vae(source, parts, context)
    sample = source.sample_features(
        context.sample_indices(source.count, settings.batch_size), context.generator
    )[1]
    latents, forgets = sample.shape[1], not settings.is_published
    with context.initialize_modules():
        flow = AutoregressiveFlow(latents, settings.flow_blocks)
        prior = SoftPrior(
            latents, sampler.variable_count, HIDDEN_SIZE, parts.autoregressive_prior, forgets
        )
    directions = None
    if settings.pretraining_steps and not method.is_baseline:
        directions, assignment = initialize_directions(source, sampler, context)
        prior.initialize_assignment(assignment)
    flow.start_from(sample, directions)
    return flow, prior


def apply_flow(
    source: LatentSource,
    flow: AutoregressiveFlow,
    frames: Tensor,
    settings: PaperConfig,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, Tensor]:
    """For (L + 1, B) frame numbers: the (L × B, M) past and present, and their loss in nats.

    With the prior's score, that is the negative evidence bound, up to a constant. A VAE takes the
    past at its posterior's mean, and reconstructs only the present.
    """
    inputs, width = source.read(frames.flatten()), frames.shape[1]
    means, log_stds = source.posterior(inputs)
    features = torch.addcmul(means, log_stds.exp(), torch.randn_like(means, generator=generator))
    if source.error is None:
        latents, log_dets = flow.transform(features)
        return latents[:-width], latents[width:], -log_dets[width:].mean()
    latents, log_dets = flow.transform(torch.cat([means[:-width], features[width:]]))
    loss = -(log_dets.chunk(2)[1] + log_stds[width:].sum(1)).mean()
    past, present = latents.chunk(2)
    rebuilt = slice(width, width + settings.decoded_frame_count)
    return past, present, loss + source.error(features[rebuilt], inputs[rebuilt]) / settings.beta


def select_informative_directions(
    means: Tensor, draws: Tensor, assignment: Tensor
) -> tuple[Affine, Tensor]:
    """The directions of each block that hold more signal than noise, and their assignment.

    Training sees a surplus latent as noise. `encode` adds none, and would lay bare whatever faint
    trace of other variables lies beneath.
    """
    picked = []
    for block in assignment.unique().tolist():
        basis = torch.eye(len(assignment), device=means.device)[:, assignment == block]
        axes, used = find_signal_axes(means @ basis, draws @ basis)
        picked += [(block, direction) for direction in (basis @ axes).T[: max(1, used)]]
    directions, assignment = sort_by_block(picked)
    return Affine.create_standardizer(means, directions), assignment


def _create_edges(method: Method, variables: int, effort: float) -> Edges:
    settings = method.parts.config
    if variables == 1:
        return FixedEdges.temporal(1)
    if method.instant != "enco":
        return method.edges(variables, settings.steps * effort)
    enco = Enco(  # with fewer steps, the logits need a higher learning rate
        torch.zeros(variables, variables),
        settings.sparsity[variables >= LARGE_VARIABLE_COUNT],
        CERTAINTY,
        method.graph_sample_count,
        rate=min(GRAPH_LEARNING_RATE, settings.graph_learning_rate / effort),
        temporal=False,
    )
    enco.gamma.fill_(FIRST_GAMMA)
    return enco
