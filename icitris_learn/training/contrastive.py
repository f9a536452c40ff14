"""Representations by temporal prediction: an encoder trained on the contrastive likelihood.

Short rounds find each block's variable and size, and a long one refines them. No frame is
reconstructed until the latents are final, so textures and small objects are no obstacle.
"""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.causal.contrastive import ContrastivePrior
from icitris_learn.config import ContrastiveConfig
from icitris_learn.data import TransitionDataset, TransitionSampler, iterate_row_chunks
from icitris_learn.nn.layers import BatchedLinear
from icitris_learn.nn.linalg import compute_covariance, regress_chunks
from icitris_learn.nn.neural_encoder import NeuralEncoder, get_resized_shape, supports_convolutions
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.nn.transforms import Affine, Transform
from icitris_learn.training.directions import Blocks, propose_directions, prune_directions
from icitris_learn.training.foreground import fit_block_denoiser
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.pca import fit_pca_encoder
from icitris_learn.training.quantization import fit_quantizer
from icitris_learn.training.representation import Encoding, Representation, encode_dataset

MAX_TRANSITION_COUNT = 200_000
MAX_CACHED_VALUES = 2**29  # 1 GB of float16
FEATURE_CHUNK_ROWS = 512
STATISTICS_FRAME_COUNT = 1000
DECODER_FRAME_COUNT = 10_000
DECODER_COMPONENT_COUNT = 256
DENOISER_REPEAT_COUNT = 4  # fewer leave enough of the distance from a ring for a probe to read
WHITENING_RIDGE = 0.05  # of the mean variance, so that noise is not amplified


def limit_transitions(
    dataset: TransitionDataset, max_count: float = MAX_TRANSITION_COUNT
) -> TransitionDataset:
    """Return at most about `max_count` transitions, and no more than the input cache holds."""
    shape = dataset.observation_shape
    if supports_convolutions(shape):
        frame_limit = MAX_CACHED_VALUES / math.prod(get_resized_shape(shape))
        max_count = min(max_count, frame_limit * len(dataset.targets) / dataset.frame_count)
    if len(dataset.targets) <= max_count:
        return dataset
    subset = dataset.subsample_transitions(int(max_count))
    return subset if np.array_equal(subset.targeted, dataset.targeted) else dataset


class InitialEncoder(NamedTuple):
    """Where discovery starts: the fixed transforms, the encoder after them, and any blocks."""

    preprocessing: list[Transform]
    encoder: NeuralEncoder
    blocks: Blocks | None = None


class DiscoveryInputs(NamedTuple):
    """All that discovery needs of a dataset, so that it can run in another process."""

    preprocessing: list[Transform]
    encoder: NeuralEncoder
    shared_depth: int
    inputs: Tensor | np.ndarray  # an array crosses a pipe without a copy
    sampler: TransitionSampler
    blocks: Blocks | None


def prepare_discovery(
    dataset: TransitionDataset,
    shared_transforms: Sequence[Transform],
    config: ContrastiveConfig,
    context: TrainingContext,
    initial: InitialEncoder | None = None,
) -> DiscoveryInputs:
    initial = initial or _create_encoder(dataset, shared_transforms, config, context)
    preprocessing, encoder, blocks = initial
    inputs = _cache_inputs(preprocessing, encoder, dataset, context)
    return DiscoveryInputs(
        preprocessing,
        encoder,
        len(shared_transforms) or len(preprocessing) + 1,
        inputs.numpy() if inputs.is_cpu else inputs,
        dataset.create_sampler(dataset.targeted, context.device),
        blocks,
    )


def discover_blocks(
    dataset: TransitionDataset,
    shared_transforms: Sequence[Transform],
    config: ContrastiveConfig,
    context: TrainingContext,
    initial: InitialEncoder | None = None,
) -> Representation:
    """Return a rough representation, without a decoder, for `refine_blocks` to continue."""
    prepared = prepare_discovery(dataset, shared_transforms, config, context, initial)
    return run_discovery(prepared, config, context)


def run_discovery(
    prepared: DiscoveryInputs, config: ContrastiveConfig, context: TrainingContext
) -> Representation:
    """Run the first rounds. `refine_blocks` runs more if the blocks have not converged."""
    encoder, sampler = prepared.encoder, prepared.sampler
    inputs = torch.as_tensor(prepared.inputs, device=context.device)
    features, mean = _compute_features(encoder, inputs)
    blocks = prepared.blocks or _create_empty_blocks(features)
    state = _DiscoveryState(blocks, features, mean, has_converged=False)
    for _ in range(config.discovery_round_count):
        state = _run_discovery_round(encoder, state, inputs, sampler, config, context)
    blocks, features, mean, has_converged = state
    encoding = Encoding((*prepared.preprocessing, encoder), features + mean, prepared.shared_depth)
    rough = encoding.append(_create_head(blocks, mean)).assign_blocks(blocks.assignment)
    return replace(rough, has_converged=has_converged)


class _DiscoveryState(NamedTuple):
    """`has_converged` if no block grew in the last round, and each has a predictability gap."""

    blocks: Blocks
    features: Tensor
    mean: Tensor
    has_converged: bool


def _run_discovery_round(
    encoder: NeuralEncoder,
    state: _DiscoveryState,
    inputs: Tensor,
    sampler: TransitionSampler,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> _DiscoveryState:
    previous_sizes = state.blocks.assignment.bincount(minlength=sampler.variable_count + 1)
    blocks = propose_directions(state.features, state.blocks, sampler, config, context)
    blocks = _train_round(encoder, blocks, inputs, sampler, config.discovery, config, context)
    features, mean = _compute_features(encoder, inputs)
    blocks, gaps = prune_directions(features, blocks, sampler, config, context)
    has_grown = (blocks.assignment.bincount(minlength=len(previous_sizes)) > previous_sizes).any()
    return _DiscoveryState(blocks, features, mean, not has_grown and min(gaps) > config.min_gap)


def fit_probe(
    dataset: TransitionDataset, config: ContrastiveConfig, context: TrainingContext
) -> Representation:
    """Return a new encoder after one short round, unpruned: a second opinion for the verdicts."""
    subset = limit_transitions(dataset)
    preprocessing, encoder, _, cached, sampler, _ = prepare_discovery(subset, (), config, context)
    inputs = torch.as_tensor(cached, device=context.device)
    features, _ = _compute_features(encoder, inputs)
    blocks = propose_directions(features, _create_empty_blocks(features), sampler, config, context)
    blocks = _train_round(encoder, blocks, inputs, sampler, config.probe, config, context)
    features, mean = _compute_features(encoder, inputs)
    encoding = Encoding((*preprocessing, encoder), features + mean)
    if subset is not dataset:
        encoding = encode_dataset(encoding.transforms, dataset, context)
    return encoding.append(_create_head(blocks, mean)).assign_blocks(blocks.assignment)


def refine_blocks(
    rough: Representation,
    dataset: TransitionDataset,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> Representation:
    """Continue the result of `discover_blocks`, and add a quantizer, a denoiser and a decoder."""
    *preprocessing, rough_encoder, rough_head, _ = rough.transforms
    encoder = cast(NeuralEncoder, deepcopy(rough_encoder)).requires_grad_()
    subset = limit_transitions(dataset)
    sampler = subset.create_sampler(dataset.targeted, context.device)
    inputs = _cache_inputs(preprocessing, encoder, subset, context)
    blocks = Blocks(cast(Affine, rough_head).matrix, rough.assignment)
    if not rough.has_converged:
        state = _DiscoveryState(blocks, *_compute_features(encoder, inputs), has_converged=False)
        for _ in range(config.extra_round_count):
            if not state.has_converged:
                state = _run_discovery_round(encoder, state, inputs, sampler, config, context)
        blocks = state.blocks
    blocks = _train_round(encoder, blocks, inputs, sampler, config.refinement, config, context)
    features, mean = _compute_features(encoder, inputs)
    blocks, _ = prune_directions(features, blocks, sampler, config, context)
    head, latents = _create_head(blocks, mean), features @ blocks.directions
    denoiser = fit_block_denoiser(
        latents, blocks.assignment, sampler, context, config.denoiser_noise
    )
    cleanup: list[Transform] = []
    if quantizer := fit_quantizer(
        latents, blocks.assignment, sampler, config, context.spawn("classes")
    ):
        denoiser.members.mul_(1 - quantizer.mask.sum(0))  # it would pull close classes together
        cleanup.append(quantizer)
    cleanup += [deepcopy(denoiser) for _ in range(DENOISER_REPEAT_COUNT)]
    frames = subset.get_evenly_spaced_frames(min(subset.frame_count, DECODER_FRAME_COUNT))
    with torch.no_grad():
        decoder_inputs = head.inverse(nn.Sequential(*cleanup)(latents[frames]))
    _fit_decoder(encoder, decoder_inputs, inputs[frames], config, context)
    with torch.no_grad():
        rows = _read_rows(preprocessing, subset, frames, context)
        encoder.patterns.copy_(regress_chunks(encoder.decoder(decoder_inputs), rows))
    del inputs
    result = encode_dataset([*preprocessing, encoder], dataset, context)
    result = replace(result, shared_depth=rough.shared_depth)
    return result.append(head, *cleanup).assign_blocks(
        blocks.assignment, min_edge_gain=config.min_edge_gain
    )


def _create_encoder(
    dataset: TransitionDataset,
    shared_transforms: Sequence[Transform],
    config: ContrastiveConfig,
    context: TrainingContext,
) -> InitialEncoder:
    """Return the fixed transforms before the encoder, and the untrained encoder."""
    shape = dataset.observation_shape
    preprocessing = [deepcopy(transform).to(context.device) for transform in shared_transforms]
    frames = dataset.get_evenly_spaced_frames(STATISTICS_FRAME_COUNT)
    if not (preprocessing or supports_convolutions(shape)):
        preprocessing.append(fit_pca_encoder(dataset.read, dataset.frame_count, shape, context))
    if preprocessing:
        rows = encode_dataset(preprocessing, dataset, context).latents
        variances, axes = torch.linalg.eigh(compute_covariance(rows))
        whitening = Affine.from_matrix(
            axes * (variances + WHITENING_RIDGE * variances.mean()).rsqrt()
        )
        whitening.centre.copy_(rows.mean(0))
        preprocessing.append(whitening)
        shape = (len(variances),)
    with context.initialize_modules():
        encoder = NeuralEncoder(list(shape), config.hidden_size, config.decoder_size)
    if encoder.is_convolutional:
        images = torch.cat(
            [encoder.resize(rows) for rows in _read_rows([], dataset, frames, context)]
        )
        encoder.mean.copy_(images.mean(0))
        encoder.std.copy_((images - encoder.mean).square().mean().sqrt().clamp(min=1e-30))
    return InitialEncoder(preprocessing, encoder)


@torch.no_grad()
def _read_rows(
    transforms: Sequence[Transform],
    dataset: TransitionDataset,
    frames: np.ndarray,
    context: TrainingContext,
) -> Iterator[Tensor]:
    """Yield the flattened `frames` after the `transforms`, in chunks."""
    chunks = iterate_row_chunks(dataset.read, frames, dataset.observation_shape, context.device)
    yield from map(nn.Sequential(*transforms), chunks)


def _cache_inputs(
    preprocessing: Sequence[Transform],
    encoder: NeuralEncoder,
    dataset: TransitionDataset,
    context: TrainingContext,
) -> Tensor:
    inputs = encoder.mean.new_empty(dataset.frame_count, *encoder.mean.shape, dtype=torch.float16)
    start, limit = 0, torch.finfo(torch.float16).max
    for rows in _read_rows(preprocessing, dataset, np.arange(dataset.frame_count), context):
        inputs[start : start + len(rows)] = encoder.preprocess(rows).clamp_(-limit, limit)
        start += len(rows)
    return inputs


@torch.no_grad()
def _compute_features(encoder: NeuralEncoder, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centered features of all frames, and their mean."""
    features = torch.cat([encoder.network(x.float()) for x in inputs.split(FEATURE_CHUNK_ROWS)])
    mean = features.mean(0)
    return features - mean, mean


def _create_empty_blocks(features: Tensor) -> Blocks:
    return Blocks.concatenate([features.new_zeros(features.shape[1], 0)])


def _create_head(blocks: Blocks, mean: Tensor) -> Affine:
    head = Affine.from_matrix(blocks.directions)
    head.centre.copy_(mean)
    return head


def _train_round(
    encoder: NeuralEncoder,
    blocks: Blocks,
    inputs: Tensor,
    sampler: TransitionSampler,
    optimizer: OptimizerConfig,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> Blocks:
    """Train `encoder` in place under a new prior, and return the trained directions."""
    with context.initialize_modules():
        prior = ContrastivePrior(blocks.assignment, sampler.variable_count, config.prior_size)
    directions = nn.Parameter(blocks.directions.clone())
    # States just after an intervention are the least dependent, and the most informative.
    weights = torch.full((len(inputs),), 1 / config.targeted_weight, device=context.device)
    weights[sampler.after[sampler.targets.any(1)]] += 1
    distribution = sampler.compute_window_distribution(weights)

    def sample_batch() -> tuple[Tensor, Tensor]:
        frames, steps = sampler.sample_windows(
            optimizer.batch_size, context.generator, distribution
        )
        features = encoder.network(inputs[frames.flatten()].float())
        windows = (features @ directions).unflatten(0, frames.shape)
        return windows, sampler.get_block_targets(steps, len(prior.slots))

    def compute_prior_loss(_: float) -> Tensor:
        with torch.no_grad():
            batch = sample_batch()
        return prior(*batch)

    warmup = replace(config.prior_warmup, single_thread=optimizer.single_thread)
    minimize_objective("prior", compute_prior_loss, prior.parameters(), warmup, context)
    parameters = [*encoder.network.parameters(), directions, *prior.parameters()]
    minimize_objective("encoder", lambda _: prior(*sample_batch()), parameters, optimizer, context)
    return Blocks(directions.detach(), blocks.assignment)


def _fit_decoder(
    encoder: NeuralEncoder,
    features: Tensor,
    inputs: Tensor,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> None:
    """Train the decoder's hidden layers to predict the leading components of the `inputs`."""
    outputs = inputs.flatten(1).float()
    if outputs.shape[1] > DECODER_COMPONENT_COUNT:
        basis = context.sample_rows(outputs, DECODER_COMPONENT_COUNT).T
        for _ in range(2):  # subspace iteration
            basis = torch.linalg.qr(outputs.T @ (outputs @ basis)).Q
        outputs = outputs @ basis
    outputs = outputs / outputs.std().clamp(min=1e-9)
    with context.initialize_modules():
        last = BatchedLinear(config.decoder_size, outputs.shape[1], gain=0)
    # The first layer trains on whitened features, and then absorbs the whitening.
    mean = features.mean(0)
    variances, axes = torch.linalg.eigh(compute_covariance(features))
    whitening = axes * (variances.clamp(min=1e-30).rsqrt() * (variances > 1e-5 * variances[-1]))
    whitening = whitening * (len(variances) / whitening.any(0).sum().clamp(min=1)).sqrt()
    whitened = (features - mean) @ whitening

    def compute_loss(_: float) -> Tensor:
        rows = context.sample_indices(len(outputs), config.decoder.batch_size)
        return F.mse_loss(last(encoder.decoder(whitened[rows])), outputs[rows])

    parameters = [*encoder.decoder.parameters(), *last.parameters()]
    minimize_objective("decoder", compute_loss, parameters, config.decoder, context)
    with torch.no_grad():
        first = cast(BatchedLinear, encoder.decoder[0])
        first.matrix.copy_(whitening @ first.matrix)
        first.weight[-1] -= mean @ first.matrix
