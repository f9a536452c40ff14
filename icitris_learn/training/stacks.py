"""Stacked observations: the variables of the newest frame, and then velocities for the others.

Consecutive stacks share frames. An encoder of whole stacks would predict the next one by copying
those, with no variable at all. So it sees one frame, and older frames enter only as motion.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.model import Model
from icitris_learn.nn.layers import MLP
from icitris_learn.nn.linalg import append_random_features, compute_covariance, predict_linear
from icitris_learn.nn.stacks import FrameStackEncoder, MotionEncoder
from icitris_learn.nn.transforms import apply_in_chunks
from icitris_learn.training.directions import (
    PROPOSAL_LEAK_WEIGHT,
    find_untargeted,
    measure_gaps,
)
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.representation import Representation, encode_dataset

logger = logging.getLogger(__name__)

WINDOW_STEP_COUNT = 200_000
START_COUNT = 12
JUMP_QUANTILE = 0.99
JUMP_MARGIN = 1.3
MIN_CHANGE_SCALE = 0.02
INITIALIZATION_ROW_COUNT = 10_000


def get_frame_model(model: Model | None) -> Model | None:
    """Return a stacked model's transforms of the newest frame; None if it needs older frames."""
    if model is None or not isinstance(first := model.transforms[0], FrameStackEncoder):
        return None
    if first.frame_count > 1:
        return None
    return replace(model, transforms=(*first.config["transforms"], *model.transforms[1:]))


def extend_to_stacks(
    static: Representation,
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Representation:
    """Return a representation of the stacks in `dataset`, from the `static` one of their frames."""
    shape, stack, stage = dataset.observation_shape, dataset.stack, config.stages.motion
    gaps = measure_gaps(static.latents, static.assignment, sampler)
    logger.info("the newest frame has gaps %s", [round(gap, 2) for gap in gaps])
    if missing := [block for block, gap in enumerate(gaps) if gap < stage.max_static_gap]:
        encoder = FrameStackEncoder(shape, stack, stack, static.transforms)
        frames = encode_dataset([encoder], dataset, context)
        search = _VelocitySearch(static, frames.latents, missing, sampler, config, context)
        velocities = {b: found for b in missing if (found := search.find_velocities(b, gaps[b]))}
        if velocities:
            motion, assignment = search.create_encoder(velocities)
            return frames.append(motion).assign_blocks(assignment, None, stage.min_edge_gain)
    first, *others = static.transforms
    return replace(static, transforms=(FrameStackEncoder(shape, stack, 1, [first]), *others))


def _measure_flatness(values: Tensor) -> Tensor:
    """A velocity times a function of the position has the velocity's gap, but heavier tails."""
    return (values - values.mean(0)).abs().mean(0) / (values.std(0) + 1e-9)


class _Velocity(NamedTuple):
    jacobian: MLP
    values: Tensor  # (N, 1), standardized


class _VelocitySearch:
    """For (N, stack × M) `rows` of latents, whose `missing` blocks lack a variable."""

    def __init__(
        self,
        static: Representation,
        rows: Tensor,
        missing: list[int],
        sampler: TransitionSampler,
        config: TrainingConfig,
        context: TrainingContext,
    ) -> None:
        self.static, self.rows, self.sampler = static, rows, sampler
        self.stage, self.pruning = config.stages.motion, config.stages.contrastive
        self.context, self.latents = context, static.latents
        self.template = template = self._construct_encoder(1, 1)
        target_counts = sampler.targets.sum(1) - sampler.targets[:, missing].sum(1)
        steps = (target_counts == target_counts.min()).nonzero()[:, 0]
        steps = context.sample_rows(steps, INITIALIZATION_ROW_COUNT)
        changes = self.latents[sampler.after[steps]] - self.latents[sampler.before[steps]]
        limits = template.measure_distances(changes).quantile(JUMP_QUANTILE, 0)
        template.max_changes.copy_(JUMP_MARGIN * limits)
        # A missing block often repeats another one, but it may hold a position that has no target.
        self.is_useful = ~torch.isin(static.assignment, static.assignment.new_tensor(missing))
        others, suspects = self.latents[:, self.is_useful], self.latents[:, ~self.is_useful]
        self.is_useful[~self.is_useful] = find_untargeted(suspects, others, sampler, context)
        template.gains.copy_(self.is_useful / changes.std(0).clamp(min=MIN_CHANGE_SCALE))
        self.positions, self.changes = template.select_changes(rows)

    def _construct_encoder(self, velocity_count: int, output_count: int) -> MotionEncoder:
        assignment, stack = self.static.assignment, self.rows.shape[1] // self.latents.shape[1]
        with self.context.initialize_modules():
            return MotionEncoder(
                assignment.tolist(), stack, velocity_count, output_count, self.stage.hidden_size
            )

    def find_velocities(self, block: int, static_gap: float) -> list[_Velocity]:
        """Return the dimensions of the block's variable; none unless they beat `static_gap`."""
        is_targeted, found = self.sampler.targets[:, block] > 0, list[_Velocity]()
        own, min_gap = self.latents[:, :0], static_gap + self.pruning.min_gap
        while len(found) < self.pruning.max_block_size:
            velocity = self._fit_velocity(is_targeted, own)
            gap, fraction = self._measure_velocity(velocity.values, own, block)
            logger.info("a velocity has residual fraction %.2f and gap %.2f", fraction, gap)
            if fraction < self.stage.min_residual_fraction or gap < min_gap:
                break
            found.append(velocity)
            own = torch.cat([own, velocity.values], 1)
        return found

    def _measure_velocity(self, values: Tensor, own: Tensor, block: int) -> tuple[float, float]:
        """Return the gap of `values`, and their fraction that is no multiple of a kept velocity."""
        static, sampler = self.static.assignment, self.sampler
        assignment = F.pad(static.where(static != block, -1), (1, 0), value=block)
        gap = measure_gaps(torch.cat([values, self.latents], 1), assignment, sampler)[block]
        frames = sampler.after[sampler.targets[:, block] > 0][:INITIALIZATION_ROW_COUNT]
        factors = append_random_features(self.positions[frames], min(32, len(frames) // 30))
        products = (own[frames, :, None] * F.pad(factors, (0, 1), value=1.0)[:, None]).flatten(1)
        residuals = values[frames] - predict_linear(products, values[frames], products)
        return gap, (residuals.var() / values[frames].var().clamp(min=1e-9)).item()

    def _fit_velocity(self, is_targeted: Tensor, own: Tensor) -> _Velocity:
        """Maximize the predictability gap of a velocity that is uncorrelated with `own`."""
        context, sampler, count = self.context, self.sampler, self.latents.shape[1]
        # Over several steps the position changes, which a velocity must not depend on.
        windows, steps = sampler.sample_windows(WINDOW_STEP_COUNT, context.generator)
        is_hit = is_targeted[steps].view(-1, windows.shape[1]).any(0)
        transitions = torch.stack([sampler.before, sampler.after], 1)
        untargeted = transitions[~is_targeted] if is_hit.all() else windows[[0, -1]].T[~is_hit]
        pools = untargeted, transitions[is_targeted]

        def sample_frames(size: int) -> Tensor:
            """Return (2, 2, size) frames: [untargeted, targeted], [before, after]."""
            return torch.stack([context.sample_rows(pool, size).T for pool in pools])

        with context.initialize_modules():
            jacobian = MLP(count, self.stage.hidden_size, count)
        start = self._search_affine_jacobians(sample_frames(INITIALIZATION_ROW_COUNT), own)
        jacobian.skip.weight.detach().copy_(start)

        def compute_values(frames: Tensor) -> Tensor:
            return (jacobian(self.positions[frames]) * self.changes[frames]).sum(1, keepdim=True)

        def compute_loss(_: float) -> Tensor:
            frames = sample_frames(self.stage.optimizer.batch_size)
            values = compute_values(frames.flatten()).view(*frames.shape, 1)
            past = torch.cat([values, own[frames], self.latents[frames]], 3)[:, 0]
            kept, leaked = (
                predict_linear(inputs, outputs, inputs).var() / outputs.var()
                for inputs, outputs in zip(past, values[:, 1], strict=True)
            )
            redrawn, others = values[1, 1] - values[1, 1].mean(), own[frames[1, 1]]
            overlap = predict_linear(others, redrawn, others).var() / redrawn.var()
            flatness = _measure_flatness(redrawn).sum()
            scale_penalty = 0.1 * redrawn.std().log().square()
            return PROPOSAL_LEAK_WEIGHT * (leaked + overlap) - kept - flatness + scale_penalty

        parameters = jacobian.parameters()
        minimize_objective("velocity", compute_loss, parameters, self.stage.optimizer, context)
        values = apply_in_chunks(compute_values, torch.arange(len(own), device=own.device))
        return _Velocity(jacobian, (values - values.mean()) / values.std().clamp(min=1e-9))

    def _search_affine_jacobians(self, frames: Tensor, own: Tensor) -> Tensor:
        """Return the best (M + 1, M) affine J of several starts. One descent cannot flip signs."""
        rows = frames.flatten()
        factors = F.pad(self.positions[rows], (0, 1), value=1.0)
        features = (factors[:, :, None] * self.changes[rows, None]).flatten(1)
        features = features - predict_linear(own[rows], features, own[rows])
        variances, axes = torch.linalg.eigh(compute_covariance(features).double())
        whitening = (axes * (variances.abs() + 0.01 * variances.mean() + 1e-12).rsqrt()).float()
        whitened = (features @ whitening).view(*frames.shape, -1)
        past, present = torch.cat([whitened, self.latents[frames]], 3)[:, 0], whitened[:, 1]
        predictions = map(predict_linear, past, present, past, strict=True)
        covariances = torch.stack([*map(compute_covariance, (*predictions, *present))])
        redrawn = present[1, : self.stage.start_search.batch_size]
        axes = torch.linalg.eigh(covariances[0] - covariances[1]).eigenvectors[:, -START_COUNT:]
        weights = nn.Parameter(self.context.add_noise(axes, 0.3 / len(axes) ** 0.5))

        def compute_scores() -> Tensor:
            explained, total = (covariances @ weights * weights).sum(1).chunk(2)
            kept, leaked = explained / (total + 1e-3 * weights.square().sum(0))
            return kept - PROPOSAL_LEAK_WEIGHT * leaked + _measure_flatness(redrawn @ weights)

        context, optimizer = replace(self.context, step_multiplier=1), self.stage.start_search
        minimize_objective(
            "velocity", lambda _: -compute_scores().sum(), [weights], optimizer, context
        )
        best = F.normalize(weights.detach(), dim=0)[:, compute_scores().argmax()]
        return (whitening @ best).view(factors.shape[1], -1)

    def create_encoder(self, by_block: dict[int, list[_Velocity]]) -> tuple[MotionEncoder, Tensor]:
        """Return the encoder in which velocities replace their blocks, and its assignment."""
        context, static = self.context, self.static.assignment
        velocities = [velocity for found in by_block.values() for velocity in found]
        blocks = static.new_tensor([block for block, found in by_block.items() for _ in found])
        is_replaced = F.pad(torch.isin(static, blocks), (0, len(blocks)))
        assignment = torch.cat([static, blocks]).where(~is_replaced, self.sampler.variable_count)
        is_kept = ~is_replaced | F.pad(self.is_useful, (0, len(blocks)))
        order = assignment.argsort(stable=True)
        order = order[is_kept[order]]
        encoder = self._construct_encoder(len(velocities), len(order))
        weights = [velocity.jacobian.state_dict() for velocity in velocities]
        encoder.jacobians.load_state_dict(
            {name: torch.stack([each[name] for each in weights]) for name in weights[0]}
        )
        encoder.max_changes.copy_(self.template.max_changes)
        encoder.gains.copy_(self.template.gains)
        encoder.selection.copy_(F.one_hot(order, len(assignment)).T)
        outputs = apply_in_chunks(encoder, self.rows)

        def compute_loss(_: float) -> Tensor:
            rows = context.sample_indices(len(outputs), self.stage.optimizer.batch_size)
            return F.smooth_l1_loss(encoder.decoder(outputs[rows]), self.rows[rows], beta=0.1)

        parameters = encoder.decoder.parameters()
        minimize_objective("decoder", compute_loss, parameters, self.stage.optimizer, context)
        return encoder, assignment[order]
