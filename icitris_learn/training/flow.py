"""The representation of compact features: a flow, trained under the method's prior."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.causal.auxiliary import AuxiliaryLosses
from icitris_learn.causal.edges import Edges, FixedEdges, find_best_order, sample_and_update
from icitris_learn.causal.priors import CyclicPrior, compute_moment_penalty
from icitris_learn.config import FlowConfig, TrainingConfig
from icitris_learn.data import TransitionSampler, split_windows
from icitris_learn.nn.flows import Flow, Shear
from icitris_learn.nn.linalg import get_block_mask, sample_rotation
from icitris_learn.nn.optim import OptimizerConfig, ramp
from icitris_learn.nn.transforms import apply_in_chunks
from icitris_learn.training.graphs import fit_graphs
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.representation import Encoding, Representation
from icitris_learn.training.subspaces import (
    compute_predictability,
    find_residual_directions,
    match_blocks,
)

logger = logging.getLogger(__name__)

MIN_STEP_FRACTION = 0.3


class FlowBatch(NamedTuple):
    """(B, M) latents twice, (B, V) targets, and the flow's own term of the loss."""

    past: Tensor
    present: Tensor
    targets: Tensor
    loss: Tensor


class OrderCandidate(NamedTuple):
    """One search for the causal order. `backward_slope` is the largest effect against it."""

    loss: float
    backward_slope: float
    flow: Flow
    assignment: Tensor
    order_matrix: Tensor


def fit_flow_representation(
    features: Encoding, sampler: TransitionSampler, config: TrainingConfig, context: TrainingContext
) -> Representation:
    """iCITRIS: a linear initialization, a search for the causal order, and then the flow.

    Under ENCO, a block first depends on the whole past and on all earlier blocks. It then keeps
    only the parents that a graph search finds, because each absent edge is one more constraint.
    """
    method, stage = config.get_method(), config.stages.flow
    fraction = max(MIN_STEP_FRACTION, math.sqrt(len(sampler) / stage.full_transition_count))
    multiplier = min(context.step_multiplier, fraction * max(1, context.step_multiplier))
    context = replace(context, step_multiplier=multiplier)
    directions, assignment = find_residual_directions(features.latents, sampler)
    features = features.standardize(directions)
    candidate = search_order(features.latents, assignment, sampler, stage, context)
    latents = apply_in_chunks(candidate.flow, features.latents)
    matched = match_blocks(latents, candidate.assignment, sampler)
    if not torch.equal(matched, candidate.assignment):
        logger.info("order: the blocks belong to the targets %s", matched.tolist())
        assignment, columns = matched.sort(stable=True)
        features = features.standardize(F.one_hot(columns).T.float())
        candidate = search_order(features.latents, assignment, sampler, stage, context)
    *_, flow, assignment, order_matrix = candidate
    is_predictable = compute_predictability(features.latents, sampler) >= stage.min_predictability
    rate = stage.learning_rate if is_predictable else stage.unpredictable_learning_rate
    train = _FlowTrainer(flow, features.latents, assignment, sampler, config, context, rate).train

    def finish(order_matrix: Tensor) -> Representation:
        result = features.append(flow)
        shear = fit_shear(result.latents, assignment, order_matrix, sampler, stage.shear, context)
        return result.append(shear).assign_blocks(assignment, order_matrix)

    if method.instant != "enco":
        probabilities = train(stage.ordered_steps + stage.pruned_steps).probabilities()
        return finish(find_best_order(probabilities[:, len(order_matrix) :].T))
    ordered = FixedEdges.in_order(order_matrix)
    train(stage.ordered_steps, ordered)
    for _ in range(1 if is_predictable else 2):  # the first graph then has false edges
        graphs = fit_graphs(finish(order_matrix), sampler, config, context)
        train(stage.pruned_steps, FixedEdges(graphs.get_parent_mask() * ordered.parents))
    return finish(order_matrix)


def fit_baseline_flow_representation(
    features: Encoding, sampler: TransitionSampler, config: TrainingConfig, context: TrainingContext
) -> Representation:
    """A baseline: the flow starts at a random rotation, with one latent for each variable."""
    stage, latent_count = config.stages.flow, features.latent_count
    features = features.standardize(sample_rotation(latent_count, context.generator))
    assignment = torch.arange(latent_count, device=context.device).clamp(max=sampler.variable_count)
    flow = _create_flow(latent_count, stage, context)
    trainer = _FlowTrainer(
        flow, features.latents, assignment, sampler, config, context, stage.learning_rate
    )
    trainer.train(stage.ordered_steps + stage.pruned_steps)
    return features.append(flow).assign_blocks(assignment)


def _create_flow(latent_count: int, config: FlowConfig, context: TrainingContext) -> Flow:
    with context.initialize_modules():
        return Flow(latent_count, 0 if config.is_linear else max(64, 8 * latent_count))


def _sample_flow_batch(
    flow: Flow,
    features: Tensor,
    sampler: TransitionSampler,
    block_count: int,
    config: FlowConfig,
    context: TrainingContext,
) -> FlowBatch:
    frames, steps = sampler.sample_windows(config.batch_size, context.generator)
    latents, log_det = flow.with_log_det(context.add_noise(features[frames], config.feature_noise))
    past, present = split_windows(latents)
    targets = sampler.get_block_targets(steps, block_count)
    return FlowBatch(past, present, targets, compute_moment_penalty(present) - log_det)


@dataclass
class _FlowTrainer:
    """Trains one flow under successive graphs, each with a new prior."""

    flow: Flow
    features: Tensor
    assignment: Tensor
    sampler: TransitionSampler
    config: TrainingConfig
    context: TrainingContext
    learning_rate: float

    def __post_init__(self) -> None:
        with self.context.initialize_modules():
            self.auxiliary_losses = AuxiliaryLosses(
                self.config.get_parts(),
                len(self.assignment),
                self.sampler.targets,
                self.context.generator,
            )

    def train(self, steps: float, edges: Edges | None = None) -> Edges:
        """Return the `edges`, which by default are the method's own, learned along the way."""
        method, stage, context = self.config.get_method(), self.config.stages.flow, self.context
        optimizer = OptimizerConfig(steps * max(1, len(self.assignment) / 8), self.learning_rate)
        block_mask = get_block_mask(self.assignment)[:, None]
        with context.initialize_modules():
            prior = method.prior(self.assignment, stage.prior_hidden_size, components=1)
            edges = edges or method.edges(prior.blocks, optimizer.steps * context.step_multiplier)
        edges.generator = context.generator

        def compute_loss(progress: float) -> dict[str, Tensor]:
            past, present, targets, loss = _sample_flow_batch(
                self.flow, self.features, self.sampler, len(block_mask), stage, context
            )
            score = partial(prior, past, present, targets=targets)
            scale = method.get_graph_learning_rate_scale(progress, 0.1)
            parents, scores = sample_and_update(edges, score, targets, scale)
            loss += self.auxiliary_losses(past, present, parents, targets, block_mask, progress)
            return {"prior NLL": scores.sum(0).mean(), "Jacobian and penalties": loss}

        # An untrained prior would move the flow away from its initialization.
        warmup = stage.prior_warmup
        minimize_objective("prior", lambda _: compute_loss(0), prior.parameters(), warmup, context)
        parameters = [*self.flow.parameters(), *prior.parameters()]
        minimize_objective("variables", compute_loss, parameters, optimizer, context)
        return edges


def fit_shear(
    latents: Tensor,
    assignment: Tensor,
    order_matrix: Tensor,
    sampler: TransitionSampler,
    config: OptimizerConfig,
    context: TrainingContext,
) -> Shear:
    """Remove from each block what earlier blocks predict of it while it is targeted.

    Adding a function of its ancestors to a variable lowers the likelihood of targeted transitions
    alone, so the flow removes it slowly. A regression on those transitions does so at once.
    """
    with context.initialize_modules():
        shear = Shear(len(assignment), 16)
    is_targeted = assignment < sampler.variable_count
    shear.sees.copy_((order_matrix.T[assignment][:, assignment] * is_targeted[:, None])[:, None])
    variables = assignment.where(is_targeted, 0)

    def compute_loss(_: float) -> Tensor:
        frames = sampler.sample_targeted_frames(config.batch_size, context.generator)
        values = latents[frames[variables]]
        return (shear.prepare_shifts()(values) - values.diagonal(dim1=0, dim2=2).T).square().mean()

    minimize_objective("shear", compute_loss, shear.parameters(), config, context)
    return shear


def search_order(
    features: Tensor,
    assignment: Tensor,
    sampler: TransitionSampler,
    config: FlowConfig,
    context: TrainingContext,
) -> OrderCandidate:
    """Return the most likely of several flows under a cyclic prior.

    An attempt that ends with slopes against its own order is in a local optimum, so another one
    follows. `assignment` is an initial guess, sorted by block.
    """
    # A linear guess may put a variable that is never targeted into the block of one that is.
    is_first = assignment.diff(prepend=assignment[:1] - 1) > 0
    minimal = assignment.where(is_first, sampler.variable_count)
    untried = [assignment] if torch.equal(assignment, minimal) else [assignment, minimal]
    has_spare_latents = len(assignment) > sampler.variable_count
    max_attempts = config.max_order_attempts // (2 if has_spare_latents else 1)
    candidates: list[OrderCandidate] = []

    def add_candidate(flow: Flow, blocks: Tensor, optimizer: OptimizerConfig) -> OrderCandidate:
        arguments = flow, features, blocks, sampler, optimizer, config, context
        candidates.append(_fit_order_candidate(*arguments))
        logger.info("order: loss %.3f, backward slope %.3f", *candidates[-1][:2])
        return min(candidates, key=lambda candidate: candidate.loss)

    is_predictable = compute_predictability(features, sampler) >= config.min_predictability
    for _ in range(max_attempts):
        flow = _create_flow(len(assignment), config, context)
        best = add_candidate(flow, untried.pop() if untried else assignment, config.order_search)
        assignment = best.assignment
        if not untried and (best.backward_slope < config.max_backward_slope or not is_predictable):
            break
    # Without a predictable past, a local optimum need not have backward slopes.
    for _ in range(0 if is_predictable else config.order_restart_count):
        flow = _fit_sheared_flow(best, features, sampler, config, context)
        best = add_candidate(flow, assignment, config.order_restart)
    return best


def _fit_sheared_flow(
    candidate: OrderCandidate,
    features: Tensor,
    sampler: TransitionSampler,
    config: FlowConfig,
    context: TrainingContext,
) -> Flow:
    """Return a new flow that imitates the candidate's latents, less their ancestors' traces.

    In a local optimum, a latent is often its variable's noise term alone. The shear adds the
    missing function of the parents in one step, which gradient descent does not take.
    """
    latents = apply_in_chunks(candidate.flow, features)
    for _ in range(2):  # a second pass uses the corrected parents
        latents = (latents - latents.mean(0)) / latents.std(0)
        blocks = candidate.assignment, candidate.order_matrix
        shear = fit_shear(latents, *blocks, sampler, config.order_imitation, context)
        latents = apply_in_chunks(shear, latents)
    latents = (latents - latents.mean(0)) / latents.std(0)
    flow = _create_flow(len(candidate.assignment), config, context)
    with torch.no_grad():
        flow.before.matrix.copy_(torch.linalg.solve(features.T @ features, features.T @ latents))

    def compute_loss(_: float) -> Tensor:
        rows = context.sample_indices(len(features), config.order_imitation.batch_size)
        return F.mse_loss(flow(features[rows]), latents[rows])

    minimize_objective(
        "imitation", compute_loss, flow.parameters(), config.order_imitation, context
    )
    return flow


def _fit_order_candidate(
    flow: Flow,
    features: Tensor,
    assignment: Tensor,
    sampler: TransitionSampler,
    optimizer: OptimizerConfig,
    config: FlowConfig,
    context: TrainingContext,
) -> OrderCandidate:
    block_mask, latent_count = get_block_mask(assignment), len(assignment)
    with context.initialize_modules():
        prior = CyclicPrior(assignment, config.is_linear)
    mean_squares, mean_loss = features.new_zeros(latent_count, latent_count), features.new_zeros(())

    def compute_loss(progress: float) -> dict[str, Tensor]:
        batch = _sample_flow_batch(flow, features, sampler, len(block_mask), config, context)
        nll, squares = prior(batch.past, batch.present, batch.targets[:, assignment])
        loss = nll + batch.loss
        is_finite = loss.isfinite()
        mean_squares.lerp_(squares.detach().where(is_finite, mean_squares), 0.03)
        mean_loss.lerp_(loss.detach().where(is_finite, mean_loss), 0.015)
        slopes = (squares + 1e-4).sqrt()
        penalty = config.cycle_weight * ramp(progress, 0, 0.5) * (slopes * slopes.T).sum()
        return {"negative log-likelihood": loss, "cycle penalty": penalty}

    optimizer = optimizer.scale_steps(max(1, latent_count / 9))
    parameters = [*flow.parameters(), *prior.parameters()]
    minimize_objective("order", compute_loss, parameters, optimizer, context)
    slopes = (block_mask @ mean_squares @ block_mask.T).sqrt().T
    order_matrix = find_best_order(slopes)
    backward_slope = (slopes * order_matrix.T).max().item()
    return OrderCandidate(mean_loss.item(), backward_slope, flow, assignment, order_matrix)
