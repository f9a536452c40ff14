"""What each of a model's edges gains on held-out steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from icitris_learn.causal.edges import MAX_EDGE_LOSS
from icitris_learn.causal.priors import Prior
from icitris_learn.config import GraphConfig
from icitris_learn.diagnostics.held_out.networks import limit_step_count
from icitris_learn.diagnostics.held_out.rows import Rows, Sample
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.training.loop import minimize_objective

BATCH_SIZE = 256
STEP_COUNT = 400
HIDDEN_SIZE = 32
KEEP_PROBABILITY = 0.8
NOISE = GraphConfig().noise
RUN_LENGTH = 20  # consecutive transitions are correlated, so standard errors are over runs


class Gains(NamedTuple):
    """(V, 2V) each, as in a parent mask: nats per transition, and their standard errors."""

    means: Tensor
    errors: Tensor


def measure_edge_gains(sample: Sample, actions: list[Tensor] | None = None) -> Gains:
    """Train a new prior with edge dropout, and score it without each edge in turn.

    `actions` are the features of the training and of the held-out rows' actions. Without them, an
    action's effect would count as noise, and shrink every gain.
    """
    dynamics, training, held_out = sample.dynamics, sample.training, sample.held_out
    context = sample.context
    training_actions, held_out_actions = actions or (training.past[:, :0], held_out.past[:, :0])
    with context.initialize_modules():
        prior = Prior(
            dynamics.block_indices,
            HIDDEN_SIZE,
            2,
            dynamics.prior.persistence,
            action_size=training_actions.shape[1],
        )
    parents = dynamics.parents[:, None]
    log_noise = torch.full(dynamics.block_indices.shape, NOISE).log()

    def compute_nll(rows: Rows, mask: Tensor, noise: Tensor, features: Tensor) -> Tensor:
        scored = rows.present + NOISE * noise
        return prior(rows.past, rows.present, mask, rows.targets, scored, log_noise, features)

    def compute_loss(_: float) -> Tensor:
        indices = context.sample_indices(len(training.past), BATCH_SIZE)
        rows = Rows(*(column[indices] for column in training))
        is_kept = (
            torch.rand(len(parents), BATCH_SIZE, parents.shape[2], generator=context.generator)
            < KEEP_PROBABILITY
        )
        noise = torch.randn_like(rows.present, generator=context.generator)
        return compute_nll(rows, parents * is_kept, noise, training_actions[indices]).mean()

    step_count = limit_step_count(STEP_COUNT, len(training.past), BATCH_SIZE)
    minimize_objective(
        "edges", compute_loss, prior.parameters(), OptimizerConfig(step_count, 1e-2, 0.01), context
    )
    prior.requires_grad_(False)
    noise = torch.randn_like(held_out.present, generator=context.generator)
    untargeted_mask = 1 - held_out.targets.T
    full_nll, gains = (
        compute_nll(held_out, parents, noise, held_out_actions),
        torch.zeros(2, *dynamics.parents.shape),
    )
    for column in dynamics.parents.any(0).nonzero()[:, 0]:
        reduced_nll = compute_nll(
            held_out, parents.index_fill(2, column, 0), noise, held_out_actions
        )
        increases = (reduced_nll - full_nll).clamp(-MAX_EDGE_LOSS, MAX_EDGE_LOSS)
        counts = untargeted_mask.sum(1).clamp(min=1)
        means = (increases * untargeted_mask).sum(1) / counts
        runs = torch.stack(
            [
                run.sum(1)
                for run in ((increases - means[:, None]) * untargeted_mask).split(RUN_LENGTH, 1)
            ]
        )
        gains[:, :, column] = torch.stack([means, runs.norm(dim=0) / counts])
    return Gains(*gains)
