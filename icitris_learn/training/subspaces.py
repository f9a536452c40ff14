"""Linear initializations: the directions in feature space that belong to each target.

An assignment gives each latent its block: 0 to K - 1 for the targets, and K for the unassigned one.
Residuals are the errors of a linear prediction from the previous frame.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from icitris_learn.data import TransitionSampler
from icitris_learn.nn.linalg import (
    compute_covariance,
    compute_second_moment,
    compute_whitening,
    get_block_mask,
    predict_linear,
)
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.training.loop import TrainingContext, minimize_objective

NOISE_VARIANCE = 1e-3
MIN_GROWTH = 4.0  # of a direction's residual variance under some target, or else it is unassigned
MIN_MATCHING_GAIN = 0.1  # of a block's variance, for it to move to another target


class Directions(NamedTuple):
    """The (C, M) directions as columns, block by block with the best first, and their blocks."""

    matrix: Tensor
    assignment: Tensor


def find_residual_axes(values: Tensor, sampler: TransitionSampler) -> Tensor:
    """(C, C) orthonormal axes. Each of the first K gains most residual variance under one target.

    The rest are the directions of most variance beside them.
    """
    before, after, targets = sampler.get_rows(values)
    observational, targeted = compute_residual_moments(
        compute_residuals(before, after, targets), targets
    )
    axes = torch.linalg.qr(
        torch.linalg.eigh(targeted - observational).eigenvectors[..., -1].T.float()
    ).Q
    rest = values[: len(values) : 1 + len(values) // 20_000]
    rest = rest - predict_linear(rest @ axes, rest, rest @ axes)
    strongest = torch.linalg.eigh(compute_covariance(rest)).eigenvectors.flip(1)
    return torch.cat([axes, strongest], 1)[:, : values.shape[1]]


def find_residual_directions(
    features: Tensor, sampler: TransitionSampler, rotate: bool = True
) -> Directions:
    """A full basis of directions whose one-step residuals grow apart under the targets.

    They approximate the variables' noise terms. Each target gets at least one. Without `rotate`,
    the directions are the features' own axes, which only get their blocks.
    """
    before, after, targets = sampler.get_rows(features)
    errors = compute_residuals(before, after, targets)
    observational, targeted = compute_residual_moments(errors, targets)
    moments = torch.cat([observational[None], targeted]) + 2.5 * NOISE_VARIANCE * torch.eye(
        features.shape[1], device=features.device
    )
    basis = torch.eye(features.shape[1], device=features.device)
    if rotate:
        basis = _diagonalize(moments.float(), _initialize_basis(moments).float())
    variances = (basis.T @ moments.float() @ basis).diagonal(dim1=1, dim2=2)
    growths = variances[1:] / variances[0]

    # Targets that come in groups share their steps, so match on how well each target splits a
    # direction's residuals into large and small ones.
    squares = (errors @ basis.double()).square()
    sides = torch.stack([targets.T, ~targets.T]).double()
    counts = sides.sum(2, keepdim=True)
    split_loss = (counts * (sides @ squares / counts + NOISE_VARIANCE).log()).sum(0)
    split_loss -= len(squares) * (squares.mean(0) + NOISE_VARIANCE).log()  # against no split at all
    assignment = split_loss.argmin(0).where(growths.amax(0) > MIN_GROWTH, sampler.variable_count)
    blocks, columns = linear_sum_assignment(split_loss.cpu().numpy())
    assignment[columns] = torch.as_tensor(blocks, device=features.device)
    order = (-growths.amax(0)).argsort().tolist()
    return sort_by_block([(int(assignment[column]), basis[:, column]) for column in order])


def _initialize_basis(moments: Tensor) -> Tensor:
    """A basis that is white under `moments[0]`. In turn, each other moment picks its largest."""
    rest = torch.linalg.cholesky(moments[0]).inverse().T
    selected, is_pending = [], torch.ones(len(moments) - 1, device=moments.device)
    while rest.shape[1]:
        growths, axes = torch.linalg.eigh(rest.T @ moments[1:] @ rest)
        best = int((growths[:, -1] * (is_pending if is_pending.any() else 1)).argmax())
        selected.append(rest @ axes[best, :, -1])
        rest, is_pending[best] = rest @ axes[best, :, :-1], 0
    return torch.stack(selected, 1)


def _diagonalize(moments: Tensor, start: Tensor) -> Tensor:
    """Turn the basis `start` until all `moments` are as diagonal as can be (Pham's criterion)."""
    moments, rotation = (
        start.T @ moments @ start,
        torch.eye(len(start), requires_grad=True, device=start.device),
    )

    def compute_loss(_: float) -> Tensor:
        return ((moments @ rotation) * rotation).sum(1).log().mean(
            0
        ).sum() - 2 * rotation.slogdet().logabsdet

    context = TrainingContext.create(device=start.device)
    minimize_objective(
        "directions", compute_loss, [rotation], OptimizerConfig(200, 0.03, 0), context
    )
    return start @ F.normalize(rotation.detach(), dim=0)


def sort_by_block(selected: list[tuple[int, Tensor]]) -> Directions:
    blocks, columns = zip(*sorted(selected, key=lambda pair: pair[0]), strict=True)
    return Directions(
        torch.stack(columns, 1).float(), torch.tensor(blocks, device=columns[0].device)
    )


def compute_predictability(values: Tensor, sampler: TransitionSampler) -> float:
    """The fraction of the variance that a linear prediction from the step before explains."""
    before, after, _ = sampler.get_rows(values)
    return (predict_linear(before, after, before).var(0).sum() / after.var(0).sum()).item()


def match_blocks(latents: Tensor, assignment: Tensor, sampler: TransitionSampler) -> Tensor:
    """Return the assignment with each block moved to the target that makes it unpredictable.

    A child's residuals grow under its parent's target too, so an initialization may swap the two.
    """
    before, after, targets = sampler.get_rows(latents)
    block_mask = get_block_mask(assignment)[: sampler.variable_count].double()
    leaks = torch.stack(
        [
            predict_linear(before[rows], after[rows], before[rows]).var(0) / after.var(0)
            for rows in targets.T
        ]
    ).nan_to_num()
    costs = block_mask @ leaks.T / block_mask.sum(1, keepdim=True)
    costs -= MIN_MATCHING_GAIN * torch.eye(len(costs), device=costs.device)
    blocks = [*linear_sum_assignment(costs.cpu().numpy())[1], sampler.variable_count]
    return assignment.new_tensor(blocks)[assignment]


def get_observational_mask(targets: Tensor) -> Tensor:
    """The steps with the fewest targets; there may be none without."""
    counts = targets.sum(1)
    return counts <= counts.kthvalue(1 + len(counts) // 20).values


def compute_residuals(before: Tensor, after: Tensor, targets: Tensor) -> Tensor:
    """The errors of a prediction that is fitted on the observational transitions."""
    rows = get_observational_mask(targets)
    return after - predict_linear(before[rows], after[rows], before)


def compute_residual_moments(errors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the residuals' second moments: observational, and (K, C, C) under each target."""
    moments = torch.stack(
        [
            compute_second_moment(errors[rows])
            for rows in (get_observational_mask(targets), *targets.T)
        ]
    )
    return moments[0], moments[1:]


MIN_PREDICTABILITY_RATIO = 6.0
# For a block's directions after its first. Noise has a ratio near 1, and frequent targets lower
# that of a real direction.
MIN_FURTHER_RATIO = 3.0
MAX_TARGETED_PREDICTABILITY, MIN_GROUP_FRACTION = 0.04, 0.25
UNPREDICTABLE_COST, DISTURBANCE_COST = 0.03, 0.1


def find_block_subspaces(
    features: Tensor, sampler: TransitionSampler, max_count: int
) -> Directions:
    """Up to `max_count` directions a block: predictable ones, except under their target.

    A perfect intervention makes its variable, and no other, independent of the past, so this tells
    a variable from its descendants. The unassigned block gets predictable directions that no target
    disturbs. If some variable is unpredictable, the residual directions stand in.
    """
    before, after, targets = sampler.get_rows(features)
    variables, errors = sampler.variable_count, compute_residuals(before, after, targets)
    observational = compute_second_moment(errors[get_observational_mask(targets)])

    def compute_predictable_covariance(rows: Tensor | slice) -> Tensor:
        return compute_covariance(predict_linear(before[rows], after[rows], before[rows]))

    def compute_excess_moment(rows: Tensor) -> Tensor:
        return _clamp_eigenvalues(compute_second_moment(errors[rows]) - observational * rows.any())

    disturbed = torch.stack([compute_excess_moment(column) for column in targets.T]).sum(0)
    rewarded = torch.stack(
        [
            *(compute_predictable_covariance(~column) for column in targets.T),
            compute_predictable_covariance(slice(None)),
        ]
    )
    penalized = torch.stack(
        [*(compute_predictable_covariance(column) for column in targets.T), disturbed]
    )
    penalized += NOISE_VARIANCE * torch.eye(features.shape[1], device=features.device)

    # A cause can seem to erase its effect too, and a target erases all that is targeted with it.
    # So a block is penalized for directions that are disturbed by targets downstream of it, or
    # wider.
    by_others = torch.stack(
        [torch.stack([compute_excess_moment(j & ~k) for j in targets.T]) for k in targets.T]
    )
    is_wider = torch.stack([targets[k].all(0) for k in targets.T])

    def add_penalty(others: Tensor) -> Tensor:
        costs = DISTURBANCE_COST * (by_others * others[..., None, None]).sum(1)
        return torch.cat([penalized[:-1] + costs, penalized[-1:]])

    sensitivity, counts = (
        torch.zeros(variables + 1, variables, device=features.device),
        torch.zeros(variables + 1, 1, device=features.device),
    )
    for block, direction in _select_greedily(rewarded, add_penalty(is_wider), features.shape[1]):
        if block < variables:
            sensitivity[block] += (
                by_others[block] @ direction @ direction / (after @ direction).var()
            )
            counts[block] += 1
    sensitivity = (sensitivity / counts.clamp(min=1))[:-1]
    penalized = add_penalty(is_wider | ((sensitivity < sensitivity.T) & ~is_wider.T))

    # These ratios decide each direction's block. But whatever the past never predicts joins their
    # directions for free, so each block then chooses again with a small cost on that.
    initial_choice = _select_greedily(rewarded, penalized, features.shape[1])
    penalized += UNPREDICTABLE_COST * _clamp_eigenvalues(compute_covariance(after) - rewarded)
    selected = []
    for block in range(len(rewarded)):
        own = rewarded[block, None]
        for owner, direction in initial_choice:
            own = own if owner == block else _condition_on(own, direction)
        pairs = _select_greedily(own, penalized[block, None], max_count, MIN_FURTHER_RATIO)
        selected += [(block, direction) for _, direction in pairs]
    if {block for block, _ in selected} >= set(range(variables)):
        return sort_by_block(selected)
    matrix, assignment = find_residual_directions(features, sampler)
    kept = (
        torch.arange(len(assignment), device=features.device)
        - torch.searchsorted(assignment, assignment)
        < max_count
    )
    return Directions(matrix[:, kept], assignment[kept])


def prune_block_subspaces(
    latents: Tensor, assignment: Tensor, sampler: TransitionSampler
) -> Directions:
    """Each block's latents, less the directions that stay predictable under the block's target.

    Where targets come in groups, a direction must be erased under every group with that target.
    """
    before, after, targets = sampler.get_rows(latents)
    selected = []
    for block in assignment.unique().tolist():
        basis = torch.eye(len(assignment), device=latents.device)[:, assignment == block].double()
        basis = basis @ compute_whitening(compute_covariance(after @ basis))
        target_mask = targets[:, block] if block < sampler.variable_count else targets[:, 0] & False
        for rows in (targets.T & target_mask).unique(dim=0):
            if rows.sum() > MIN_GROUP_FRACTION * target_mask.sum():
                values = after[rows] @ basis
                prediction = predict_linear(before[rows], values, before[rows])
                sampling_bias = (
                    compute_covariance(values - prediction) * len(assignment) / len(values)
                )
                predictabilities, axes = torch.linalg.eigh(
                    compute_covariance(prediction) - sampling_bias
                )
                limit = max(MAX_TARGETED_PREDICTABILITY, 3 * predictabilities.median().item())
                basis = basis @ axes[:, predictabilities <= limit]
        selected += [(block, direction) for direction in basis.T]
    return sort_by_block(selected)


def _select_greedily(
    rewarded: Tensor,
    penalized: Tensor,
    max_count: int,
    min_further_ratio: float = MIN_PREDICTABILITY_RATIO,
) -> list[tuple[int, Tensor]]:
    """Pairs (i, v) with the largest vᵀ rewarded[i] v / vᵀ penalized[i] v, each new to the last."""
    white = torch.linalg.cholesky(penalized).inverse().mT
    selected: list[tuple[int, Tensor]] = []
    while len(selected) < max_count:
        ratios, axes = torch.linalg.eigh(white.mT @ rewarded @ white)
        best = int(ratios[:, -1].argmax())
        if ratios[best, -1] < (min_further_ratio if selected else MIN_PREDICTABILITY_RATIO):
            break
        selected.append((best, white[best] @ axes[best, :, -1]))
        rewarded = _condition_on(rewarded, selected[-1][1])
    return selected


def _clamp_eigenvalues(differences: Tensor) -> Tensor:
    """A difference between the moments of different steps may be negative in some directions."""
    sizes, axes = torch.linalg.eigh(differences)
    return (axes * sizes.clamp(min=0)[..., None, :]) @ axes.mT


def _condition_on(covariances: Tensor, direction: Tensor) -> Tensor:
    """What is left of each covariance once `direction` is known."""
    shared = covariances @ direction
    sizes = (shared @ direction + 1e-12)[:, None, None]
    return covariances - shared[:, :, None] * shared[:, None] / sizes
