"""Both graphs, found by ENCO on fixed latents."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from icitris_learn.causal.edges import (
    MAX_EDGE_LOSS,
    Enco,
    Score,
    find_best_order,
    sample_and_update,
)
from icitris_learn.causal.priors import Prior, estimate_persistence
from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionSampler
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.representation import Representation


class Graphs(NamedTuple):
    """(V, V) each, as [cause, effect]: an edge's gain in nats per transition, or 0 for no edge."""

    instant: Tensor
    temporal: Tensor

    def get_parent_mask(self) -> Tensor:
        """Return (V, 2V): each block's parents in the previous frame, then in the same frame."""
        return torch.cat([self.temporal.T, self.instant.T], 1) > 0

    def get_strengths(self, variables: NDArray[np.int64], count: int) -> NDArray[np.float64]:
        """Return (2, count, count), if the first blocks are these `variables`."""
        strengths, gains = np.zeros((2, count, count)), torch.stack(self).cpu().numpy()
        strengths[:, variables[:, None], variables] = gains[:, : len(variables), : len(variables)]
        return strengths


def fit_graphs(
    representation: Representation,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Graphs:
    """Return the graphs between the blocks. Of the method, only its parts for graphs count."""
    method, stage = config.get_method(), config.stages.graphs
    latents, assignment = representation.latents, representation.assignment
    order = representation.order_matrix.float()
    block_count, hidden_size = len(order), 32 if len(assignment) == len(order) else 64
    persistence = estimate_persistence(*sampler.get_rows(latents)[:2])
    with context.initialize_modules():
        prior = Prior(assignment, hidden_size, 2, persistence, action_size=sampler.action_size)
        enco = Enco(2 * (order.T - order), stage.sparsity, 2.0, method.graph_sample_count)
    enco.generator = context.generator
    log_noise = torch.full_like(latents[0], math.log(stage.noise))

    def sample_batch(size: int) -> tuple[Score, Tensor]:
        past, present, targets, actions = sampler.sample_with_actions(
            latents, size, block_count, context.generator
        )
        noisy = context.add_noise(present, stage.noise)
        score = partial(
            prior,
            past,
            present,
            targets=targets,
            scored=noisy,
            log_noise=log_noise,
            actions=actions,
        )
        return score, targets

    def compute_loss(progress: float) -> Tensor:
        scale = method.get_graph_learning_rate_scale(progress, 0.35)
        return sample_and_update(enco, *sample_batch(stage.optimizer.batch_size), scale)[1].mean()

    optimizer = stage.optimizer.scale_steps(max(1, block_count / 9, len(assignment) / 15))
    minimize_objective("graphs", compute_loss, prior.parameters(), optimizer, context)
    probabilities = enco.probabilities()
    forward = find_best_order(probabilities[:, block_count:].T)
    allowed = F.pad(forward.T, (block_count, 0), value=True)
    batch = sample_batch(stage.pruning_batch_size)
    gains = prune_edges((probabilities > 0.5) & allowed, allowed, stage.min_threshold, *batch)
    is_self_edge = torch.eye(*gains.shape, dtype=torch.bool, device=context.device)
    cross_gains = gains[(gains > 0) & ~is_self_edge]
    median_gain = cross_gains.median().item() if len(cross_gains) else 0
    threshold = min(stage.threshold_fraction * median_gain, stage.max_threshold)
    threshold = max(threshold, stage.min_threshold, representation.min_edge_gain)
    gains = prune_edges(gains > 0, allowed, threshold, *batch)
    return Graphs(gains[:, block_count:].T, gains[:, :block_count].T)


@torch.no_grad()
def prune_edges(
    edges: Tensor, allowed: Tensor, threshold: float, score: Score, targets: Tensor
) -> Tensor:
    """Return each edge's (V, 2V) log-likelihood gain, with 0 where it is at most `threshold`.

    Each edge in turn is tested beside the current others, on one large batch: ENCO's small
    batches decide weak edges by chance.
    """
    untargeted_mask = 1 - targets.T
    edges, gains = edges.clone(), targets.new_zeros(edges.shape)
    scores = score(edges[:, None].float())
    for column in range(edges.shape[1]):
        flipped = edges.clone()
        flipped[:, column] = ~edges[:, column] & allowed[:, column]
        flipped_scores = score(flipped[:, None].float())
        changes = (flipped_scores - scores).clamp(-MAX_EDGE_LOSS, MAX_EDGE_LOSS)
        change = (changes * untargeted_mask).sum(1) / untargeted_mask.sum(1)
        gains[:, column] = change.where(edges[:, column], -change)
        is_kept = gains[:, column] > threshold
        scores = flipped_scores.where((is_kept != edges[:, column])[:, None], scores)
        edges[:, column] = is_kept
    return gains.where(edges, 0)
