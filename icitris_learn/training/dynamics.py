"""The mechanisms under the final graphs."""

import math

import torch
from torch import Tensor

from icitris_learn.causal.dynamics import MIN_STD, Dynamics
from icitris_learn.causal.priors import estimate_persistence
from icitris_learn.config import DynamicsConfig
from icitris_learn.data import TransitionSampler
from icitris_learn.training.graphs import Graphs
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.representation import Representation

POOL_SIZE = 4096
UNKNOWN_ACTION_PERIOD = 5  # one row in so many trains the mechanisms for steps without an action


def fit_dynamics(
    representation: Representation,
    graphs: Graphs,
    is_targeted: list[bool],
    sampler: TransitionSampler,
    config: DynamicsConfig,
    context: TrainingContext,
) -> Dynamics:
    """Return the dynamics on the CPU. `is_targeted` tells which variables have a block."""
    latents, assignment = representation.latents, representation.assignment
    block_count, latent_count = len(graphs.instant), len(assignment)
    with context.initialize_modules():
        hidden_size = 32 if latent_count == block_count else 64
        dynamics = Dynamics(
            latent_count, assignment.tolist(), hidden_size, is_targeted, sampler.action_size
        ).to(context.device)
    dynamics.prior.persistence = estimate_persistence(*sampler.get_rows(latents)[:2])
    dynamics.parents.copy_(graphs.get_parent_mask())
    dynamics.limits.copy_(torch.stack(latents.aminmax(dim=0)))
    log_noise, parents = torch.full_like(latents[0], math.log(MIN_STD)), dynamics.parents[:, None]

    def compute_loss(_: float) -> Tensor:
        size = config.optimizer.batch_size
        past, present, targets, actions = sampler.sample_with_actions(
            latents, size, block_count, context.generator
        )
        past = context.add_noise(past, config.past_noise)
        actions[: size // UNKNOWN_ACTION_PERIOD] = 0
        return dynamics.prior(
            past, present, parents, targets, log_noise=log_noise, actions=actions
        ).mean()

    minimize_objective("dynamics", compute_loss, dynamics.parameters(), config.optimizer, context)
    pools = []
    for block in range(block_count):
        has_target = block < sampler.variable_count
        frames = sampler.after[sampler.targets[:, block] > 0] if has_target else sampler.after
        frames = frames[context.permute_indices(len(frames))[:POOL_SIZE]]
        pools.append(latents[frames][:, assignment == block].cpu())
    dynamics.cpu().requires_grad_(False)
    dynamics.synthesize_states(pools, sampler.targets.mean(0).cpu())
    return dynamics
