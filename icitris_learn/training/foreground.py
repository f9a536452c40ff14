"""The representation of frames in which one foreground object moves over a changing background.

Each block maximizes its temporal predictability on untargeted transitions, and is penalized for
its dependence on the previous latents on targeted ones. No frame is reconstructed.
"""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from icitris_learn.config import TrainingConfig
from icitris_learn.data import FrameReader, TransitionSampler, iterate_row_chunks, split_windows
from icitris_learn.errors import DataError
from icitris_learn.nn.foreground import (
    BLOCK_SIZE,
    IMAGE_SIZE,
    VIEWS,
    BlockDenoiser,
    MultiBranchEncoder,
    ObjectCropEncoder,
    compute_foreground_fraction,
    resize_images,
    sum_branches,
)
from icitris_learn.nn.layers import MLP, BatchedLinear
from icitris_learn.nn.linalg import compute_covariance
from icitris_learn.nn.optim import OptimizerConfig, ramp
from icitris_learn.nn.transforms import Affine
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.pca import SAMPLE_SIZE
from icitris_learn.training.representation import Encoding, Representation
from icitris_learn.training.subspaces import sort_by_block

logger = logging.getLogger(__name__)

TRIAL_STEPS, STEPS, BATCH, RATE, WEIGHT_DECAY, INPUT_NOISE = 1000, 8000, 384, 7e-3, 0.2, 0.13
MIN_TRIAL_STEPS = 200  # whatever the effort, since a wrong branch is never put right
# A direction dies out if its backward prediction misses more than this fraction of its variance.
# The share starts high, so that hard variables have time to appear, and stays a margin above its
# block's.
FIRST_TOLERANCE, LAST_TOLERANCE, MARGIN, MAX_RESIDUAL_RATIO = 1.5, 0.6, 1.5, 0.8
INDEPENDENCE_WEIGHT, PRODUCT_SHARE, BRANCH_WEIGHT = 2.0, 0.5, 0.2
PERSISTENCE, RECENCY_WEIGHT, COMPANY_WEIGHT = 0.7, 2.0, 2.0


TRIAL_FRAMES, SMALLEST_SIDE, MIN_FIGURE_SHARE, MIN_CHANGE = 256, 32, 0.8, 0.01
MIN_VARIANCE_FRACTION, DENOISER_NOISE, DENOISER_BATCH_SIZE = 0.2, 0.27, 256


def has_object_crops(features: Encoding) -> bool:
    """Whether `features` are the outputs of the encoder from `fit_crop_encoder`."""
    return isinstance(features.transforms[-1], ObjectCropEncoder)


def fit_foreground_representation(
    crops: Encoding, sampler: TransitionSampler, config: TrainingConfig, context: TrainingContext
) -> Representation | None:
    """Return None if some variable cannot be predicted from the adjacent frame."""
    parts = config.get_parts()
    if not parts.flow and (
        parts.autoregressive_prior or parts.target_classifier or parts.mutual_information
    ):
        raise DataError(
            "in frames of one foreground object the variables are learned without a prior, so "
            "these parts would do nothing; add the part flow"
        )
    if (encoder := fit_branches(crops.latents, sampler, context)) is None:
        logger.warning("some variable is not predictable over time, so training starts over")
        return None
    result = crops.append(encoder)
    selection, assignment = select_active_directions(result.latents, sampler.variable_count)
    result = result.append(selection)
    result = result.append(fit_block_denoiser(result.latents, assignment, sampler, context))
    latents = selection.inverse(result.latents)

    def compute_loss(_: float) -> Tensor:
        rows = context.sample_indices(len(latents), 256)
        return (encoder.decoder(latents[rows]) - crops.latents[rows]).square().mean()

    optimizer = OptimizerConfig(1500, 6e-3, 0.02)
    minimize_objective("decoder", compute_loss, encoder.decoder.parameters(), optimizer, context)
    return result.assign_blocks(assignment, min_edge_gain=config.stages.graphs.max_threshold)


def fit_branches(
    crop_features: Tensor, sampler: TransitionSampler, context: TrainingContext
) -> MultiBranchEncoder | None:
    """None if some variable is unpredictable.

    A brief trial, with a penalty on every branch that a block uses, leaves each block with one.
    """
    with context.initialize_modules():
        trial, encoder = (
            MultiBranchEncoder(sampler.variable_count),
            MultiBranchEncoder(sampler.variable_count),
        )
    _train(trial, crop_features, sampler, context, is_trial=True)
    with torch.no_grad():
        use = _use(trial.compute_branch_outputs(context.sample_rows(crop_features, 4096)))
    encoder.gates.copy_((use == use.amax(0))[:, None, :, None])
    residual_ratio = _train(encoder, crop_features, sampler, context, is_trial=False)
    logger.info("variables: recall misses %s of the variance", residual_ratio.tolist())
    return encoder if residual_ratio.max() < MAX_RESIDUAL_RATIO else None


def _use(outputs: Tensor) -> Tensor:
    """(branches, K): the size of each share."""
    return (outputs.var(1).sum(2) + 1e-4).sqrt()


def compute_predictability_loss(
    values: Tensor, predictions: Tensor, weights: Tensor, tolerances: Tensor
) -> tuple[Tensor, Tensor]:
    """A loss, and the (K,) fractions of the variance that the predictions miss.

    Values are (K, B, D), and the (K, B, 1) weights sum to 1 for each block. The loss is least for
    centered, uncorrelated directions, each with the variance 1 - its residual fraction / its
    block's tolerance, or 0 if that is negative.
    """
    means = (weights * values).sum(1, keepdim=True)
    covariances = (weights * (values - means)).mT @ (values - means)
    variances = covariances.diagonal(dim1=1, dim2=2).sum(1)
    errors = (weights * (values - predictions).square()).sum((1, 2))
    loss = (errors / tolerances - variances).sum() + covariances.square().sum() / 2
    return loss + means.square().sum(), (errors / (variances + 1e-9)).detach()


class IndependenceLoss:
    """How much of each targeted block a regression on the whole past explains.

    Products of the block's latents count too: one variable times another has no linear trace.
    The regression is fitted on earlier batches, since on one batch alone it would find noise.
    """

    def __init__(self, blocks: int, depth: int) -> None:
        self.pairs = torch.triu_indices(depth, depth)
        self.weights = torch.tensor([1.0] * depth + [PRODUCT_SHARE] * self.pairs.shape[1])[:, None]
        self.moments = torch.zeros(blocks, len(self.weights) + blocks * depth, blocks * depth)
        self.batches = 0

    def loss(self, past: Tensor, present: Tensor, targets: Tensor) -> Tensor:
        """For (B, K, D) latents. Only its gradient is that of the explained variance."""
        blocks, target_mask = present.transpose(0, 1), targets.T[..., None]
        products = blocks[..., self.pairs[0]] * blocks[..., self.pairs[1]]
        rows = torch.cat(
            [blocks, products, past.detach().flatten(1).expand(len(target_mask), -1, -1)], 2
        )
        counts = target_mask.sum(1, keepdim=True).clamp(min=1)
        rows, own = (
            (rows - (rows * target_mask).sum(1, keepdim=True) / counts) * target_mask,
            len(self.weights),
        )
        moments = rows.mT @ rows[..., own:] / counts
        with torch.no_grad():
            ridge = 0.1 * torch.eye(moments.shape[2], device=moments.device)
            shared, of_past = self.moments.tensor_split([own], 1)
            slopes = torch.linalg.solve_ex(of_past + ridge, shared, left=False).result
            self.batches += 1
            finite_moments = moments.where(moments.isfinite().all(), self.moments)
            self.moments.lerp_(finite_moments, max(0.02, 1 / self.batches))
        return 2 * (self.weights * slopes * moments[:, :own]).sum()


def _train(
    encoder: MultiBranchEncoder,
    crop_features: Tensor,
    sampler: TransitionSampler,
    context: TrainingContext,
    is_trial: bool,
) -> Tensor:
    """Returns the fraction of each block's variance that backward prediction misses in the end."""
    blocks, recency = (
        sampler.variable_count,
        sampler.compute_intervention_recency(len(crop_features)),
    )
    with context.initialize_modules():
        forward_net = BatchedLinear(blocks * BLOCK_SIZE, BLOCK_SIZE, blocks, gain=0)
        backward_net = MLP(blocks * BLOCK_SIZE, 32, BLOCK_SIZE, blocks)
        own = torch.eye(blocks).repeat_interleave(BLOCK_SIZE, 1)[:, None]
        independence_loss, mean_residual_ratio = (
            IndependenceLoss(blocks, BLOCK_SIZE),
            torch.ones(blocks),
        )
    # Just after interventions the variables are out of step, so one cannot stand in for another.
    windows = sampler.compute_window_distribution(2 ** recency.sum(1))

    def predict(net: nn.Module, given: Tensor) -> Tensor:
        """A block may use the others, but not change them to suit itself."""
        flat = given.flatten(1)
        return PERSISTENCE * given.transpose(0, 1) + net(
            flat.detach() + own * (flat - flat.detach())
        )

    def compute_loss(progress: float) -> dict[str, Tensor]:
        frames, steps = sampler.sample_windows(BATCH, context.generator, windows)
        outputs = encoder.compute_branch_outputs(
            crop_features[frames.flatten()], INPUT_NOISE, context.generator
        )
        past, present = split_windows(sum_branches(outputs).unflatten(0, frames.shape))
        targets = sampler.targets[steps]
        weights = (1 - targets) * (1 + RECENCY_WEIGHT * recency[frames[:-1].flatten()])
        weights = (weights * (1 + COMPANY_WEIGHT * targets.sum(1, keepdim=True))).T[..., None]
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
        falling = FIRST_TOLERANCE * (LAST_TOLERANCE / FIRST_TOLERANCE) ** ramp(progress, 0, 0.6)
        known = weights, (MARGIN * mean_residual_ratio).clamp(min=falling)
        loss, residual_ratio = compute_predictability_loss(
            past.transpose(0, 1), predict(backward_net, present), *known
        )
        mean_residual_ratio.lerp_(residual_ratio.nan_to_num(1).clamp(max=1), 0.02)
        # Forecasts find weak variables sooner. But they cannot see a parent's intervention coming,
        # and so bend the variable, whereas backward prediction sees every present block.
        ahead = 1 if is_trial else 1 - ramp(progress, 0, 0.5)
        forward = compute_predictability_loss(
            present.transpose(0, 1), predict(forward_net, past), *known
        )[0]
        loss = (loss + ahead * forward) / (1 + ahead)
        branch_weight = BRANCH_WEIGHT * ramp(progress, 0.2, 0.6) * is_trial
        return {
            "prediction error": loss,
            "dependence": INDEPENDENCE_WEIGHT * independence_loss.loss(past, present, targets),
            "branch penalty": branch_weight * _use(outputs).sum(),
        }

    trial_steps = max(TRIAL_STEPS, MIN_TRIAL_STEPS / context.step_multiplier)
    name, steps = ("branches", trial_steps) if is_trial else ("variables", STEPS)
    parameters = nn.ModuleList([encoder.nets, forward_net, backward_net]).parameters()
    minimize_objective(
        name, compute_loss, parameters, OptimizerConfig(steps, RATE, WEIGHT_DECAY), context
    )
    return mean_residual_ratio


def fit_crop_encoder(
    read: FrameReader, count: int, shape: tuple[int, ...], context: TrainingContext
) -> ObjectCropEncoder | None:
    """None unless the frames are in color, and show one object before a background that changes."""
    if len(shape) != 3 or shape[2] != 3 or min(shape[:2]) < SMALLEST_SIDE:
        return None
    with context.initialize_modules():
        return _initialize_crop_encoder(read, count, shape, context)


def _initialize_crop_encoder(
    read: FrameReader, count: int, shape: tuple[int, ...], context: TrainingContext
) -> ObjectCropEncoder | None:
    encoder, spread = ObjectCropEncoder(list(shape)), np.arange(0, count, 1 + count // TRIAL_FRAMES)
    small = (
        resize_images(encoder.to_images(part), (IMAGE_SIZE, IMAGE_SIZE))
        for part in iterate_row_chunks(read, spread, shape)
    )
    images = torch.cat(list(small))
    low, high = images.aminmax()
    images = (images - low) / (high - low)
    encoder.limits.copy_(torch.stack([low, high]))
    # A median over the pixels ignores small things that move, and noise averages out in it.
    scene_change = (images - images.median(0).values).flatten(2).median(2).values.std(0).max()
    if not (
        scene_change > MIN_CHANGE
        and compute_foreground_fraction(images).median() > MIN_FIGURE_SHARE
    ):
        return None
    indices = np.sort(context.permute_indices(count)[:SAMPLE_SIZE].cpu().numpy())
    samples = zip(
        *map(encoder.extract_views, iterate_row_chunks(read, indices, shape)), strict=True
    )
    for basis, view, parts in zip(
        encoder.bases_by_name.values(), VIEWS.values(), samples, strict=True
    ):
        basis.fit(torch.cat(parts), view)
    return encoder


def select_active_directions(latents: Tensor, blocks: int) -> tuple[Affine, Tensor]:
    """The directions of (N, blocks × D) latents that did not die out, and their blocks."""
    picked = []
    for block, basis in enumerate(
        torch.eye(latents.shape[1], device=latents.device).chunk(blocks, 1)
    ):
        variances, axes = torch.linalg.eigh(compute_covariance(latents @ basis))
        is_active = variances >= MIN_VARIANCE_FRACTION * variances[-1]
        picked += [(block, basis @ axis) for axis in axes.T[is_active].flip(0)]
    directions, assignment = sort_by_block(picked)
    selection = Affine.from_matrix(directions)
    selection.centre.copy_(latents.mean(0))
    return selection, assignment


def fit_block_denoiser(
    latents: Tensor,
    assignment: Tensor,
    sampler: TransitionSampler,
    context: TrainingContext,
    noise: float = DENOISER_NOISE,
) -> BlockDenoiser:
    """Each block learns from its own interventions, which cover its values evenly."""
    with context.initialize_modules():
        denoiser = BlockDenoiser(assignment.tolist()).to(context.device)

    blocks = torch.arange(len(denoiser.members), device=context.device)

    def compute_loss(_: float) -> Tensor:
        frames = sampler.sample_targeted_frames(DENOISER_BATCH_SIZE, context.generator)
        # The unassigned block, if there is one, shares the frames of the first variable.
        clean = (latents[frames[blocks % len(frames)]] * denoiser.members).sum(0)
        return (denoiser.prepare_pass()(context.add_noise(clean, noise)) - clean).square().mean()

    minimize_objective(
        "denoiser", compute_loss, denoiser.parameters(), OptimizerConfig(600, 1e-2, 0), context
    )
    return denoiser
