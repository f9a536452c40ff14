"""From gated components to variables: sharpen each gate, drop the idle ones, and merge equal ones.

A *log ratio* is the evidence of one transition about one target, whatever its action:
log p(x' | x, I = 1) - log p(x' | x, I = 0). Log ratios and gates are fitted to each other in turn.
"""

import logging
import math
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.config import TargetConfig
from icitris_learn.data import HELD_OUT_RUN
from icitris_learn.nn.actions import TargetPredictor
from icitris_learn.nn.linalg import append_random_features, predict_linear
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.target_inference.components import (
    CHUNK_SIZE,
    MIN_CLOSED_RATE,
    Components,
    ComponentTrainer,
)
from icitris_learn.target_inference.grouping import group_components
from icitris_learn.training.loop import TrainingContext, minimize_objective

logger = logging.getLogger(__name__)

MEAN_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
RESIDUAL_QUANTILES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.94, 0.98)
MAX_LOG_RATIO = 8
HELD_OUT_PERIOD = 7  # in runs of transitions
MAX_SAMPLE_SIZE = 20_000
SHUFFLE_COUNT = 8
MIN_Z_SCORE = 4.0
# Overlaps are F1 scores between two candidates' targets.
MIN_DUPLICATE_OVERLAP = 0.85
MIN_PRODUCT_OVERLAP = 0.5
MAX_PRODUCT_GAIN = 0.5  # of the gain of the candidate that it overlaps most
MIN_REDUNDANT_R2 = 0.85
MAX_PREDICTOR_COUNT = 3  # components of each candidate
RANDOM_FEATURE_COUNT = 300

ActionFeatures = Callable[[Tensor], Tensor]
"""From the indices of transitions to their (B, F) action features."""


class InferredTargets(NamedTuple):
    """For T transitions and K variables, of which the first has the largest gain.

    Attributes:
        targets: (T, K) bool, the most probable ones given both the action and the transition.
        log_ratios: (T, K).
        uses_state: (K,) bool, whether the target depends on the previous state too.
        variables: (K,) their indices in the model.
    """

    targets: Tensor
    log_ratios: Tensor
    uses_state: Tensor
    variables: Tensor


class _Candidate(NamedTuple):
    """A possible variable: its components, the best first, and its (T,) probabilities."""

    members: list[int]
    gate: Tensor
    gain: float = 0.0
    uses_state: bool = True

    @property
    def targets(self) -> Tensor:
        return self.gate > 0.5


def find_variables(
    trainer: ComponentTrainer,
    get_features: ActionFeatures,
    max_count: int | None,
    config: TargetConfig,
    context: TrainingContext,
) -> InferredTargets:
    """Return the targets of at most `max_count` variables; of none if no action intervenes."""
    components, candidates = trainer.fit_state_gates(), list[_Candidate]()
    sees_state = (trainer.prior.state_mask > 0).tolist()
    for round_index in range(config.max_round_count):
        groups = group_components(components, sees_state, config, context)
        if round_index and len(groups) == len(candidates) and not any(sees_state):
            break
        candidates = [_Candidate(group, components.gates[:, group[0]]) for group in groups]
        if candidates:
            log_ratios = _compute_log_ratios(components, candidates, context)
            candidates = _refit_gates(
                candidates, log_ratios, get_features, components.states, config, context
            )
        candidates = [each for each in candidates if _erases_past(each, components, config)]
        candidates = _merge_redundant_candidates(candidates, components)
        logger.info("targets: %s", [(c.members, round(c.gain, 3)) for c in candidates])
        gates, sees_state = _share_gates(candidates, components)
        if any(sees_state) and round_index + 1 < config.max_round_count:
            components = trainer.fit_under_gates(gates)
        else:
            components = components._replace(gates=gates)
    states = components.states
    candidates = sorted(candidates, key=lambda candidate: -candidate.gain)[:max_count]
    uses_state = torch.tensor([c.uses_state for c in candidates], dtype=torch.bool)
    variables = torch.arange(len(candidates))
    if not candidates:
        return InferredTargets(
            components.gates[:, :0] > 0, components.values[:, :0], uses_state, variables
        )
    log_ratios = _compute_log_ratios(components, candidates, context, is_final=True)
    steps = _get_steps(states)
    arguments = get_features, states, log_ratios, uses_state.tolist(), steps, config.gates
    logits = _predict_logits(fit_predictor(*arguments, context), get_features, states, steps)
    return InferredTargets(logits + log_ratios > 0, log_ratios, uses_state, variables)


def fit_predictor(
    get_features: ActionFeatures,
    states: Tensor,
    log_ratios: Tensor,
    uses_state: list[bool],
    steps: Tensor,
    optimizer: OptimizerConfig,
    context: TrainingContext,
) -> TargetPredictor:
    """Maximize the likelihood of the transitions `steps`, with the targets marginalized out."""
    feature_count = get_features(steps[:1]).shape[1]
    with context.initialize_modules():
        predictor = TargetPredictor(feature_count, states.shape[1], uses_state)

    def compute_loss(_: float) -> Tensor:
        rows = context.sample_rows(steps, optimizer.batch_size)
        logits = predictor(get_features(rows), states[rows])
        return -_compute_log_likelihoods(logits, log_ratios[rows]).mean(0).sum()

    minimize_objective("gates", compute_loss, predictor.parameters(), optimizer, context)
    return predictor.requires_grad_(False)


def _compute_log_likelihoods(logits: Tensor, log_ratios: Tensor) -> Tensor:
    """Return log(π exp(log ratio) + 1 - π), for π = sigmoid(logit)."""
    return F.softplus(logits + log_ratios) - F.softplus(logits)


def _get_steps(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)


def _predict_logits(
    predictor: TargetPredictor, get_features: ActionFeatures, states: Tensor, steps: Tensor
) -> Tensor:
    return torch.cat([predictor(get_features(s), states[s]) for s in steps.split(CHUNK_SIZE)])


def _compute_log_ratios(
    components: Components,
    candidates: list[_Candidate],
    context: TrainingContext,
    is_final: bool = False,
) -> Tensor:
    """Return (T, candidates) log ratios, from histograms of each component's mean and residual.

    An intervention is simulated by pairing a targeted value with another transition's mean. The
    targeted transitions themselves would confirm whatever a gate selects, an intervention or not.
    They serve only for the final gates of the action alone, whose regions are settled by then.
    """
    columns = []
    for candidate in candidates:
        members, targets = candidate.members, candidate.targets
        values, means = components.values[:, members].T, components.means[:, members].T
        sources = context.sample_rows(targets.nonzero()[:, 0], MAX_SAMPLE_SIZE)
        values = torch.cat([values, values[:, sources]], 1)
        if candidate.uses_state or not is_final:
            sources = context.sample_indices(len(targets), len(sources))
        means = torch.cat([means, means[:, sources]], 1)
        classes = F.pad(2 * targets, (0, len(sources)), value=1)
        mean_bins = _bin_rows(means, MEAN_QUANTILES, len(targets))
        residual_bins = _bin_rows(values - means, RESIDUAL_QUANTILES, len(targets))
        pairs = zip(mean_bins, residual_bins, strict=True)
        total = torch.stack([_estimate_log_ratio(*pair, classes) for pair in pairs]).sum(0)
        # The components are dependent, so their sum is calibrated by one more histogram.
        bins = (2 * (total.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO) + MAX_LOG_RATIO)).long()
        columns.append(_estimate_log_ratio(torch.zeros_like(bins), bins, classes)[: len(targets)])
    return torch.stack(columns, 1)


def _bin_rows(rows: Tensor, quantiles: tuple[float, ...], real_count: int) -> Tensor:
    """Return the bin of each value, between `quantiles` of its row's first `real_count` values."""
    sample = rows[:, : real_count : 1 + real_count // CHUNK_SIZE]
    edges = sample.quantile(rows.new_tensor(quantiles), 1)
    return torch.searchsorted(edges.T.contiguous(), rows.contiguous())


def _estimate_log_ratio(conditions: Tensor, outcomes: Tensor, classes: Tensor) -> Tensor:
    """Return log p(outcome | condition, class 1) - log p(outcome | condition, class 0)."""
    shape = 3, int(conditions.max()) + 1, int(outcomes.max()) + 1
    cells = (classes * shape[1] + conditions) * shape[2] + outcomes
    counts = cells.bincount(minlength=math.prod(shape)).view(shape)[:2].float()
    pooled = counts.sum(0) + 1e-3
    counts = counts + shape[2] * pooled / pooled.sum(1, keepdim=True)  # shrinks rare cells to 0
    log_probabilities = (counts / counts.sum(2, keepdim=True)).log()
    return (log_probabilities[1] - log_probabilities[0])[conditions, outcomes]


def _refit_gates(
    candidates: list[_Candidate],
    log_ratios: Tensor,
    get_features: ActionFeatures,
    states: Tensor,
    config: TargetConfig,
    context: TrainingContext,
) -> list[_Candidate]:
    """Fit each gate without the state and with it. Return those that gain on held-out steps."""
    count, steps = len(candidates), _get_steps(states)
    is_held_out = steps // HELD_OUT_RUN % HELD_OUT_PERIOD == 1
    log_ratios, uses_state = log_ratios.repeat(1, 2), [False] * count + [True] * count
    arguments = get_features, states, log_ratios, uses_state, steps[~is_held_out]
    predictor = fit_predictor(*arguments, config.trial_gates, context)
    held_out = steps[is_held_out]
    held_out = held_out[:: 1 + len(held_out) // MAX_SAMPLE_SIZE]
    gains, errors = _measure_gains(
        predictor, get_features(held_out), states[held_out], log_ratios[held_out], context
    )
    logits, results = _predict_logits(predictor, get_features, states, steps), []
    for index, candidate in enumerate(candidates):
        needs_state = gains[index + count] > config.min_state_gain_ratio * gains[index]
        column = index + count * needs_state
        result = _Candidate(
            candidate.members, logits[:, column].sigmoid(), gains[column], needs_state
        )
        is_significant = gains[column] > max(config.min_gain, MIN_Z_SCORE * errors[column])
        if is_significant and MIN_CLOSED_RATE < result.targets.float().mean() < 1 - MIN_CLOSED_RATE:
            results.append(result)
    return results


def _measure_gains(
    predictor: TargetPredictor,
    features: Tensor,
    states: Tensor,
    log_ratios: Tensor,
    context: TrainingContext,
) -> tuple[list[float], list[float]]:
    """Return what each gate gains by knowing the action, and the standard errors.

    The baseline is the same gate, averaged over other transitions' actions. A gate of the state
    alone thus gains nothing.
    """
    shuffled = (features[context.permute_indices(len(features))] for _ in range(SHUFFLE_COUNT))
    rates = torch.stack([predictor(rows, states).sigmoid() for rows in shuffled]).mean(0)
    baseline = torch.lerp(rates, rates.mean(0), 1 / SHUFFLE_COUNT).logit(1e-6)
    gains = _compute_log_likelihoods(predictor(features, states), log_ratios)
    stds, means = torch.std_mean(gains - _compute_log_likelihoods(baseline, log_ratios), 0)
    return means.tolist(), (stds / math.sqrt(len(gains))).tolist()


def _erases_past(candidate: _Candidate, components: Components, config: TargetConfig) -> bool:
    """Return whether the slope of u on its mean vanishes under the gate. Noise would keep it."""
    index, slopes = candidate.members[0], []
    for rows in (candidate.targets, ~candidate.targets):
        covariance = torch.stack(
            [components.means[rows, index], components.values[rows, index]]
        ).cov()
        slopes.append(covariance[0, 1] / covariance[0, 0])
    return bool(slopes[0] < config.max_slope_ratio * slopes[1])


def _merge_redundant_candidates(
    candidates: list[_Candidate], components: Components
) -> list[_Candidate]:
    """Merge a candidate into one with a similar gate, if stronger ones determine its value.

    A policy's actions reveal the state, so even a duplicate's gate lowers the training loss.
    """
    kept: list[_Candidate] = []
    for candidate in sorted(candidates, key=lambda each: -each.gain):
        overlaps = [_measure_overlap(candidate.targets, other.targets) for other in kept]
        overlap, index = max(zip(overlaps, range(len(kept)), strict=True), default=(0, 0))
        is_suspect = overlap > MIN_DUPLICATE_OVERLAP or (
            overlap > MIN_PRODUCT_OVERLAP and candidate.gain < MAX_PRODUCT_GAIN * kept[index].gain
        )
        inputs = [member for other in kept for member in other.members[:MAX_PREDICTOR_COUNT]]
        if is_suspect and _is_determined(components.values, candidate.members[0], inputs):
            kept[index] = kept[index]._replace(members=kept[index].members + candidate.members)
        else:
            kept.append(candidate)
    return kept


def _measure_overlap(first: Tensor, second: Tensor) -> float:
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def _is_determined(values: Tensor, output: int, inputs: list[int]) -> bool:
    rows = values[:: 1 + len(values) // MAX_SAMPLE_SIZE]
    rows = (rows - rows.mean(0)) / (rows.std(0) + 1e-9)
    features = append_random_features(rows[:, inputs], min(RANDOM_FEATURE_COUNT, len(rows) // 20))
    return bool(predict_linear(features, rows[:, [output]], features).var() > MIN_REDUNDANT_R2)


def _share_gates(candidates: list[_Candidate], components: Components) -> tuple[Tensor, list[bool]]:
    """Return each component's (T, R) gate, and whether it sees the state.

    The spare components go to the candidates that use the state. These began without a gate, so
    their other dimensions may still be scattered over several components.
    """
    gates = torch.zeros_like(components.gates)
    sees_state = [False] * gates.shape[1]
    owners = {member: candidate for candidate in candidates for member in candidate.members}
    spare = (index for index in range(gates.shape[1]) if index not in owners)
    owners |= dict(zip(spare, cycle(c for c in candidates if c.uses_state), strict=False))
    for index, owner in owners.items():
        gates[:, index], sees_state[index] = owner.gate, owner.uses_state
    return gates, sees_state
