"""The linear start, for sensors that are linear mixtures of the variables.

A nonlinear flow gains likelihood by stretching the gaps between a discrete variable's values, and
an autoencoder packs an on/off column into another variable's latent. A linear map can do neither.
It is kept only if the training transitions give no evidence against it.
"""

import logging

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from scipy.special import chdtri, ndtri
from torch import Tensor

from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.nn.linalg import (
    append_random_features,
    predict_linear,
)
from icitris_learn.nn.transforms import Affine
from icitris_learn.training.features import fit_pca_features
from icitris_learn.training.flow import search_order
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.representation import Representation
from icitris_learn.training.subspaces import (
    Directions,
    compute_residuals,
    find_residual_directions,
    sort_by_block,
)

logger = logging.getLogger(__name__)

MAX_SPARE_LATENTS = 8
MIN_PREDICTABILITY = 0.05
MIN_VARIANCE_FRACTION = 0.02  # of the strongest component; an unpredictable one below is noise
MAX_LEAKAGE = 0.003
MAX_DISTURBANCE = 0.02
SIGNIFICANCE = 1e-4
MIN_Z_SCORE = 8.0  # of a target's effect on a direction, for that to join the target's block
MAX_RANDOM_FEATURES = 24
PREDICTOR_NOISE = 0.2
# Leakage that N interventions cannot detect gives a false edge up to this many nats, divided by N.
UNDETECTED_GAIN = 40.0
MAX_EDGE_GAIN = 0.1
DISCRETE_ROW_COUNT = 2000
MIN_CLUSTER_GAP = 0.1
MAX_CLUSTER_VARIANCE = 0.02


def fit_linear_representation(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Representation | None:
    """Return None if the sensors have too many components, or the linear latents fail a test."""
    components = fit_pca_features(dataset, sampler, config, context)
    count = _count_signal_components(components.latents, sampler)
    if count > sampler.variable_count + MAX_SPARE_LATENTS:
        return None
    selection = torch.eye(components.latent_count, count, device=context.device)
    features = components.append(Affine.from_matrix(selection)).mark_shared()
    directions, assignment = _find_initial_directions(features.latents, sampler)
    features = features.standardize(directions)
    *_, flow, assignment, order_matrix = search_order(
        features.latents, assignment, sampler, config.stages.linear, context
    )
    is_unassigned = torch.arange(len(order_matrix), device=context.device) == sampler.variable_count
    order_matrix = (order_matrix | is_unassigned[:, None]) & ~is_unassigned  # it has no parents
    features = features.append(flow)
    features = features.standardize(_unmix(features.latents, assignment, order_matrix, sampler))
    features = features.standardize(_align_discrete_latents(features.latents, context))
    min_edge_gain = min(MAX_EDGE_GAIN, UNDETECTED_GAIN / sampler.targets.sum(0).min().item())
    result = features.assign_blocks(assignment, order_matrix, min_edge_gain)
    leakage, disturbance = (
        _measure_leakage(result, sampler, context),
        _measure_disturbance(result, sampler),
    )
    logger.info("linear: %d latents, leakage %.3f, disturbance %.3f", count, leakage, disturbance)
    return result if leakage < MAX_LEAKAGE and disturbance < MAX_DISTURBANCE else None


def _count_signal_components(components: Tensor, sampler: TransitionSampler) -> int:
    """Return how many leading components precede the noise, but at least one for each variable."""
    before, after, _ = sampler.get_rows(components)
    variances = after.var(0)
    predictability = predict_linear(before, after, before).var(0) / variances
    is_signal = predictability > MIN_PREDICTABILITY + 2 * before.shape[1] / len(before)
    is_signal |= variances > MIN_VARIANCE_FRACTION * variances.max()
    return max(sampler.variable_count, int(is_signal.nonzero().max()) + 1)


def _find_initial_directions(features: Tensor, sampler: TransitionSampler) -> Directions:
    """Assign the residual directions by their logarithms, which a few switches cannot dominate."""
    basis = find_residual_directions(features, sampler).matrix
    before, after, targets = sampler.get_rows(features @ basis)
    magnitudes = ((compute_residuals(before, after, targets) / after.std(0)).square() + 0.01).log()
    flags = targets.double()
    flags, magnitudes = ((x - x.mean(0)) / (x.std(0) + 1e-9) for x in (flags, magnitudes))
    z_scores = (flags.T @ magnitudes).abs() / len(flags) ** 0.5
    best, blocks = z_scores.max(0)
    blocks = blocks.where(best > MIN_Z_SCORE, sampler.variable_count).tolist()
    matched = linear_sum_assignment(z_scores.cpu().numpy(), maximize=True)[1].tolist()
    others = [(block, basis[:, i]) for i, block in enumerate(blocks) if i not in matched]
    return sort_by_block([*enumerate(basis.T[matched]), *others])


def _unmix(
    latents: Tensor, assignment: Tensor, order_matrix: Tensor, sampler: TransitionSampler
) -> Tensor:
    """Return the (M, M) linear form of `fit_shear`. The cycle penalty biases the order search."""
    _, after, targets = sampler.get_rows(latents)
    identity = torch.eye(len(assignment), dtype=after.dtype, device=after.device)
    directions = identity.clone()
    for block, rows in enumerate(targets.T):
        is_own, is_earlier = assignment == block, order_matrix[assignment, block]
        centered = after[rows] - after[rows].mean(0)
        directions[:, is_own] -= predict_linear(
            centered[:, is_earlier], centered[:, is_own], identity[:, is_earlier]
        )
    return directions.float()


def _align_discrete_latents(latents: Tensor, context: TrainingContext) -> Tensor:
    """Return (M, M) directions: the identity, but for latents that are clustered at a few values.

    The clusters determine such a direction exactly. Any rest of another variable would be the only
    variation within a cluster, and so would gain enough likelihood for a false edge.
    """
    rows = context.sample_rows(latents, DISCRETE_ROW_COUNT).double()
    directions = torch.eye(rows.shape[1], device=rows.device)
    for index in range(rows.shape[1]):
        values, order = rows[:, index].sort()
        clusters = (values.diff(prepend=values[:1]) > MIN_CLUSTER_GAP).cumsum(0)
        members = F.one_hot(clusters).double()
        centers = members @ (values @ members / members.sum(0))
        if (values - centers).var() < MAX_CLUSTER_VARIANCE:
            centered = rows[order] - rows.mean(0)
            directions[:, index] = torch.linalg.pinv(centered) @ centers
    return directions


def _measure_leakage(
    result: Representation, sampler: TransitionSampler, context: TrainingContext
) -> float:
    """Return a lower confidence bound of the largest R² of a targeted latent, or of its magnitude.

    The predictors are the past and the earlier blocks, from which a perfect intervention cuts it.
    """
    before, after, targets = sampler.get_rows(result.latents)
    bounds = []
    for block, rows in enumerate(targets.T):
        values, row_count = after[rows][:, result.assignment == block], int(rows.sum())
        values = torch.cat([values, (values - values.mean(0)).abs()], 1)
        variances = values.var(0).clamp(min=0.01)  # an intervention may set a constant
        predictors = torch.cat([before, after[:, result.order_matrix[result.assignment, block]]], 1)
        # Without noise, the exact course of a periodic column would amplify any slight mixing.
        predictors = context.add_noise(predictors[rows], PREDICTOR_NOISE)
        # The linear regression has fewer degrees of freedom, so it detects a smaller linear leak.
        for feature_count in (0, min(MAX_RANDOM_FEATURES, row_count // 8)):
            inputs = append_random_features(predictors, feature_count)
            r2 = predict_linear(inputs, values, inputs).var(0) / variances
            # The second term allows for the sampling error of the latents themselves.
            chance = chdtri(inputs.shape[1], SIGNIFICANCE) + 2 * result.latent_count
            bounds.append(r2.max().item() - chance / row_count)
    return max(bounds)


def _measure_disturbance(result: Representation, sampler: TransitionSampler) -> float:
    """Return a lower confidence bound of the variance that a target adds to an earlier block."""
    before, after, targets = sampler.get_rows(result.latents)
    squares, bounds = compute_residuals(before, after, targets).square(), [0.0]
    precedes = result.order_matrix[:, : sampler.variable_count]
    for block, variable in precedes.nonzero().tolist():
        is_undisturbed = ~targets[:, ~precedes[block]].any(1)
        values = squares[:, result.assignment == block]
        targeted, untargeted = (
            values[is_undisturbed & (targets[:, variable] == flag)] for flag in (True, False)
        )
        if min(len(targeted), len(untargeted)) > 1:
            error = (targeted.var(0) / len(targeted) + untargeted.var(0) / len(untargeted)).sqrt()
            growth = targeted.mean(0) - untargeted.mean(0) + ndtri(SIGNIFICANCE) * error
            bounds.append(growth.max().item())
    return max(bounds)
