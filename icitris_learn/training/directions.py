"""Closed-form proposals and pruning of each block's directions, between contrastive rounds.

Both rest on a direction's *predictability gap* for a target: the fraction of its variance that the
previous frame predicts without that target, minus the fraction that it predicts under it.
"""

import logging
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.config import ContrastiveConfig
from icitris_learn.data import TransitionSampler
from icitris_learn.nn.linalg import compute_covariance, compute_whitening
from icitris_learn.training.loop import TrainingContext

logger = logging.getLogger(__name__)

FOURIER_FEATURE_COUNT = 200
MAX_REGRESSION_ROWS = 5000
# A block's own direction is unpredictable under its target, so leaks weigh more than in the gap.
PROPOSAL_LEAK_WEIGHT = 3.0
MAX_PRODUCT_FRACTION = 0.1
# Of a unit-variance direction between steps. It is low because blocks absorb part of a distractor.
MIN_UNTARGETED_COVARIANCE = 0.08
ROWS_PER_JOINT_FEATURE = 30
NOISY_ERROR_WEIGHT = 0.5  # noise also gives a harmonic some error
MIXING_STD = 0.07  # of the Gaussian prior on the slopes in `remove_mixing`


class Blocks(NamedTuple):
    """Latents as a linear function of (N, H) centered features."""

    directions: Tensor  # (H, M)
    assignment: Tensor  # (M,) ascending

    @classmethod
    def concatenate(cls, blocks: list[Tensor]) -> Blocks:
        """Join each block's (H, size) directions."""
        sizes = torch.tensor([block.shape[1] for block in blocks], device=blocks[0].device)
        return cls(torch.cat(blocks, 1), torch.repeat_interleave(sizes))

    def get_directions(self, block: int) -> Tensor:
        return self.directions[:, self.assignment == block]


def propose_directions(
    features: Tensor,
    blocks: Blocks,
    sampler: TransitionSampler,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> Blocks:
    """Extend each block, the unassigned one too, by the directions with the largest gap.

    They are sought in what the present latents leave unexplained of the centered `features`, so a
    block that missed its variable starts again from new information.
    """
    residuals = features
    if len(blocks.assignment):
        inputs = _expand_features(features @ blocks.directions, context)
        rows = context.sample_indices(len(features), 4 * MAX_REGRESSION_ROWS)
        residuals = features - _regress(inputs[rows], features[rows], inputs)
    variances, axes = torch.linalg.eigh(compute_covariance(residuals).double())
    whitening = (axes * (variances + 1e-4 * variances.mean()).rsqrt()).float()
    whitened = residuals @ whitening
    past, present = whitened[sampler.before], whitened[sampler.after]
    total, extended = present.T @ past, []
    for block, is_targeted in enumerate(_get_target_masks(sampler)):
        count = int(is_targeted.sum())
        targeted = present[is_targeted].T @ past[is_targeted]
        untargeted, targeted = (total - targeted) / (len(past) - count), targeted / max(count, 1)
        gaps = untargeted @ untargeted.T - PROPOSAL_LEAK_WEIGHT * targeted @ targeted.T
        kept = blocks.get_directions(block)
        size = min(max(kept.shape[1] + 1, config.min_trial_size), config.max_block_size)
        added = whitening @ torch.linalg.eigh(gaps).eigenvectors.flip(1)[:, : size - kept.shape[1]]
        extended.append(torch.cat([kept, added / (features @ added).std(0).clamp(min=1e-9)], 1))
    return Blocks.concatenate(extended)


def prune_directions(
    features: Tensor,
    blocks: Blocks,
    sampler: TransitionSampler,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> tuple[Blocks, list[float]]:
    """Return the whitened directions that each block needs, and each variable's largest gap.

    A variable keeps its best direction. Another one stays if the kept directions do not determine
    it, and the rest of it has a gap too: that drops noise, harmonics and other variables.
    """
    masks, variable_count = _get_target_masks(sampler), sampler.variable_count
    past = _whiten(features @ blocks.directions)[sampler.before]
    candidates, best_gaps = [], []
    for block, is_targeted in enumerate(masks):
        directions = blocks.get_directions(block)
        if directions.shape[1]:
            directions = directions @ compute_whitening(compute_covariance(features @ directions))
        present = (features @ directions)[sampler.after]
        gaps, axes = torch.linalg.eigh(_compute_gaps(past, present, is_targeted))
        candidates.append(directions @ axes.flip(1))
        best_gaps += gaps[-1:].tolist()
    kept = [directions[:, :1] for directions in candidates[:variable_count]]
    for rank in range(1, config.max_block_size):
        for block, is_targeted in enumerate(masks[:variable_count]):
            if rank < candidates[block].shape[1]:
                direction = candidates[block][:, rank : rank + 1]
                latents, assignment = (
                    features @ torch.cat(kept, 1),
                    Blocks.concatenate(kept).assignment,
                )
                own, others = latents[:, assignment == block], latents[:, assignment != block]
                values = features @ direction
                if is_new_dimension(values, own, others, is_targeted, sampler, config, context):
                    kept[block] = torch.cat([kept[block], direction], 1)
    unassigned = candidates[variable_count]
    is_needed = find_untargeted(
        features @ unassigned, features @ torch.cat(kept, 1), sampler, context
    )
    result = Blocks.concatenate([*kept, unassigned[:, is_needed]])
    logger.info(
        "blocks have %s latents and gaps %s", result.assignment.bincount().tolist(), best_gaps
    )
    return remove_mixing(features, result, sampler), best_gaps[:variable_count]


def remove_mixing(features: Tensor, blocks: Blocks, sampler: TransitionSampler) -> Blocks:
    """Subtract from each variable's block the linear trace of the other blocks.

    A child minus a little of its parent has almost the likelihood of the child, yet it hides the
    instantaneous edge. Two-stage least squares on the block's targeted transitions finds the
    trace without a causal order: the instruments, the previous latents, are independent of a
    variable under its intervention.
    """
    latents, directions = features @ blocks.directions, blocks.directions.clone()
    for block, is_targeted in enumerate(sampler.targets.T > 0):
        past, present = latents[sampler.before[is_targeted]], latents[sampler.after[is_targeted]]
        is_own = blocks.assignment == block
        others = _regress(past, present[:, ~is_own], past)
        others = others - others.mean(0)
        ridge = MIXING_STD**-2 * torch.eye(others.shape[1], device=others.device)
        slopes = torch.linalg.solve(others.T @ others + ridge, others.T @ present[:, is_own])
        directions[:, is_own] -= blocks.directions[:, ~is_own] @ slopes
    return Blocks(directions / (features @ directions).std(0).clamp(min=1e-9), blocks.assignment)


def is_new_dimension(
    values: Tensor,
    own: Tensor,
    others: Tensor,
    is_targeted: Tensor,
    sampler: TransitionSampler,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> bool:
    """Test the (N, 1) `values` beside their block's kept latents `own`, and all `others`."""
    targeted_steps = is_targeted.nonzero()[:, 0]
    steps = context.sample_rows(targeted_steps, MAX_REGRESSION_ROWS)
    frames = sampler.after[steps]
    # Noise keeps the regression from separating values that the denoiser would merge.
    rows = torch.cat([context.add_noise(own[frames], config.denoiser_noise), own])
    inputs = _expand_features(rows, context, FOURIER_FEATURE_COUNT // 2)
    inputs, queries = inputs.tensor_split([len(frames)])
    residuals = values - _regress(inputs, values[frames], queries)
    # The previous frame never predicts a real dimension under its target, not even in products
    # with the block's own latents. The present frame would, through instantaneous children.
    past, factors = others[sampler.before[steps]], F.pad(rows[: len(frames), :2], (0, 1), value=1.0)
    joint_count = min(FOURIER_FEATURE_COUNT, len(targeted_steps) // ROWS_PER_JOINT_FEATURE)
    joint = _expand_features(torch.cat([rows[: len(frames)], past], 1), context, joint_count)
    products = torch.cat([(past[:, :, None] * factors[:, None]).flatten(1), joint], 1)
    inputs = torch.cat([inputs, products], 1)
    errors = values[frames] - _regress(inputs, values[frames], inputs)
    chance_fraction = 1.5 * products.shape[1] / len(targeted_steps)
    if errors.var() < (1 - MAX_PRODUCT_FRACTION - chance_fraction) * residuals[frames].var():
        return False  # a product with another variable, which this block's target also resets
    fraction = float(residuals[frames].var() / values[frames].var())
    if own.shape[1] == 1:  # classes that one latent barely separates show as errors under noise
        fraction = max(fraction, NOISY_ERROR_WEIGHT * float(errors.var() / values[frames].var()))
    residuals = _whiten(residuals)
    past = _whiten(torch.cat([residuals, own, others], 1))[sampler.before]
    gap = float(_compute_gaps(past, residuals[sampler.after], is_targeted))
    logger.debug("a further direction has residual fraction %.2f and gap %.2f", fraction, gap)
    return fraction > config.min_residual_fraction and gap > config.min_gap


def find_untargeted(
    values: Tensor,
    assigned: Tensor,
    sampler: TransitionSampler,
    context: TrainingContext,
) -> Tensor:
    """Return which whitened `values` are new beside `assigned`, and persist under every target."""
    inputs = _expand_features(assigned, context)
    rows = context.sample_indices(len(values), 2 * MAX_REGRESSION_ROWS)
    residuals = values - _regress(inputs[rows], values[rows], inputs)
    products = residuals[sampler.before] * residuals[sampler.after]
    targeted = (sampler.targets.T @ products / sampler.targets.sum(0)[:, None]).abs().amin(0)
    return (targeted > MIN_UNTARGETED_COVARIANCE) & (targeted > 0.75 * products.mean(0).abs())


def measure_gaps(latents: Tensor, assignment: Tensor, sampler: TransitionSampler) -> list[float]:
    """Return the largest gap of a direction in each variable's block."""
    past = _whiten(latents)[sampler.before]
    forms = (
        _compute_gaps(past, _whiten(latents[:, assignment == block])[sampler.after], is_targeted)
        for block, is_targeted in enumerate(sampler.targets.T > 0)
    )
    return [torch.linalg.eigvalsh(form)[-1].item() for form in forms]


def _get_target_masks(sampler: TransitionSampler) -> Tensor:
    """Return (K + 1, T): the transitions that target each block. None targets the last."""
    return F.pad(sampler.targets > 0, (0, 1)).T


def _compute_gaps(past: Tensor, present: Tensor, is_targeted: Tensor) -> Tensor:
    """Return the (D, D) quadratic form of the gap, for whitened `past` and `present` rows."""
    untargeted, targeted = (
        present[rows].T @ past[rows] / rows.sum().clamp(min=1)
        for rows in (~is_targeted, is_targeted)
    )
    return untargeted @ untargeted.T - targeted @ targeted.T


def _whiten(rows: Tensor) -> Tensor:
    rows = rows - rows.mean(0)
    covariance = compute_covariance(rows)
    variances, axes = torch.linalg.eigh(covariance)
    return rows @ (axes * (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-12).rsqrt())


def _expand_features(
    latents: Tensor, context: TrainingContext, count: int = FOURIER_FEATURE_COUNT
) -> Tensor:
    """Return standardized `latents` beside random cosines of about two of them each."""
    with context.initialize_modules():
        shape = latents.shape[1], count
        frequencies = 1.2 * torch.randn(shape) * (torch.rand(shape) < 2 / max(1, shape[0]))
        phases = 2 * math.pi * torch.rand(count)
    return torch.cat([latents, torch.addmm(phases, latents, frequencies).cos_()], 1)


def _regress(inputs: Tensor, outputs: Tensor, queries: Tensor) -> Tensor:
    """Ridge regression, solved in float64 and applied to `queries` in float32."""
    inputs = F.pad(inputs, (0, 1), value=1.0).double()
    gram = inputs.T @ inputs + torch.eye(inputs.shape[1], device=inputs.device)
    weights = torch.linalg.solve(gram, inputs.T @ outputs.double()).float()
    return torch.addmm(weights[-1], queries, weights[:-1])
