"""Finding the blocks that hold a categorical variable, and the classes of each.

The contrastive loss barely constrains the offset of a block from its class center, so that offset
carries other variables. Replacing each value by its center removes them.
"""

import logging
from dataclasses import replace
from itertools import combinations

import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from icitris_learn.config import ContrastiveConfig
from icitris_learn.data import TransitionSampler
from icitris_learn.nn.linalg import append_random_features, predict_linear
from icitris_learn.nn.quantizer import BlockQuantizer
from icitris_learn.training.directions import is_new_dimension
from icitris_learn.training.loop import TrainingContext

logger = logging.getLogger(__name__)

# Distances and variances are in units of standardized latents.
CLUSTERING_ROW_COUNT = 1500
MIN_LINK_DISTANCE = 0.14
LINK_SPACINGS = 2.5  # of the median distance to the `MIN_CLUSTER_SIZE`-th neighbor
MIN_SEPARATION = 5.0  # equal bins of a uniform variable have 3.5
MIN_RELATIVE_DENSITY = 0.15
MIN_CLUSTER_SIZE = 5
MIN_CLUSTERED_FRACTION = 0.85
MAX_CLUSTER_COUNT = 32
MAX_CLUSTER_VARIANCE = 0.09
MIN_OFFSET_GAP = 0.35  # an encoder's errors depend on the class, so they have a small gap too
MAX_MERGE_DISTANCE = 1.0
MAX_REGRESSION_ROWS = 3000
RANDOM_FEATURE_COUNT = 30
MIN_MERGE_R2 = 0.1
MIN_MERGE_R2_RATIO = 0.6


def fit_quantizer(
    latents: Tensor,
    assignment: Tensor,
    sampler: TransitionSampler,
    config: ContrastiveConfig,
    context: TrainingContext,
) -> BlockQuantizer | None:
    """Return None if no block is categorical."""
    parts, config = [], replace(config, min_gap=MIN_OFFSET_GAP)
    for block, is_targeted in enumerate(sampler.targets.T > 0):
        is_own = assignment == block
        values, others = latents[:, is_own], latents[:, ~is_own]
        frames = sampler.after[is_targeted]
        frames = frames[context.permute_indices(len(frames))[:CLUSTERING_ROW_COUNT]]
        if (prototypes := _find_clusters(values[frames])) is None:
            continue
        clusters = torch.cdist(values, prototypes).argmin(1)
        classes = _merge_clusters(clusters, prototypes, latents, is_targeted, sampler, context)
        centers = _compute_centers(values[frames], classes[clusters[frames]], len(classes))[classes]
        quantized = centers[clusters]
        offsets = values - quantized
        if _measure_separation(quantized[frames], offsets[frames]) < MIN_SEPARATION:
            continue
        if offsets[frames].square().mean() > MAX_CLUSTER_VARIANCE or any(
            is_new_dimension(offset, quantized, others, is_targeted, sampler, config, context)
            for offset in (offsets / offsets.std(0).clamp(min=1e-9)).split(1, 1)
        ):
            continue  # a continuous variable with several modes
        logger.info("block %d has %d classes", block, len(classes.unique()))
        parts.append((is_own, prototypes, centers))
    if not parts:
        return None
    with context.initialize_modules():
        return BlockQuantizer.create(parts)


def _find_clusters(rows: Tensor) -> Tensor | None:
    """Return the means of the dense connected components, if a few of them cover the `rows`."""
    distances = torch.cdist(rows, rows)
    spacing = distances.kthvalue(min(MIN_CLUSTER_SIZE + 1, len(rows))).values.median()
    is_near = distances < max(MIN_LINK_DISTANCE, LINK_SPACINGS * spacing.item())
    densities = is_near.sum(1)
    is_dense = densities > MIN_RELATIVE_DENSITY * densities.median()
    _, components = connected_components(is_near[is_dense][:, is_dense].cpu().numpy())
    labels = torch.as_tensor(components, dtype=torch.int64, device=rows.device)
    sizes = labels.bincount()
    is_kept = sizes >= MIN_CLUSTER_SIZE
    is_covered = sizes[is_kept].sum() >= MIN_CLUSTERED_FRACTION * len(rows)
    if not (is_covered and 2 <= is_kept.sum() <= MAX_CLUSTER_COUNT):
        return None
    return _compute_centers(rows[is_dense], labels, len(sizes))[is_kept]


def _measure_separation(centers: Tensor, offsets: Tensor) -> float:
    """Return the distance to the nearest other class, in standard deviations of the `offsets`.

    The offsets are measured in the direction of that class. A single class gives 0.
    """
    classes, labels = centers.unique(dim=0, return_inverse=True)
    nearest = torch.cdist(classes, classes).fill_diagonal_(torch.inf).argmin(1)
    differences = (classes[nearest] - classes)[labels]
    relative = (offsets * differences).sum(1) / differences.square().sum(1).clamp(min=1e-12)
    return relative.square().mean().rsqrt().item() if len(classes) > 1 else 0.0


def _compute_centers(rows: Tensor, labels: Tensor, count: int) -> Tensor:
    members = F.one_hot(labels, count).float()
    return members.T @ rows / members.sum(0).clamp(min=1)[:, None]


def _merge_clusters(
    clusters: Tensor,
    prototypes: Tensor,
    latents: Tensor,
    is_targeted: Tensor,
    sampler: TransitionSampler,
    context: TrainingContext,
) -> Tensor:
    """Return each cluster's class. Another variable, not this one, splits the clusters of a class.

    So the previous frame tells them apart under the target about as well as without it.
    """
    classes, present = torch.arange(len(prototypes), device=latents.device), clusters[sampler.after]

    def measure_r2(first: int, second: int, step_mask: Tensor) -> float:
        steps = (step_mask & ((present == first) | (present == second))).nonzero()[:, 0]
        steps = steps[context.permute_indices(len(steps))[:MAX_REGRESSION_ROWS]]
        labels = (present[steps, None] == first).double()
        if len(steps) < 2 * RANDOM_FEATURE_COUNT or labels.std() == 0:
            return 0.0
        past = append_random_features(latents[sampler.before[steps]].double(), RANDOM_FEATURE_COUNT)
        errors = labels - predict_linear(past, labels, past)
        correction = len(steps) / max(1, len(steps) - past.shape[1])
        return float(1 - correction * errors.var() / labels.var())

    for first, second in combinations(range(len(prototypes)), 2):
        is_near = torch.dist(prototypes[first], prototypes[second]) < MAX_MERGE_DISTANCE
        if is_near and classes[first] != classes[second]:
            untargeted_r2 = measure_r2(first, second, ~is_targeted)
            limit = max(MIN_MERGE_R2, MIN_MERGE_R2_RATIO * untargeted_r2)
            if measure_r2(first, second, is_targeted) > limit:
                classes = classes.where(classes != classes[second], classes[first])
    return classes
