"""Which components belong to one variable: gates are removed while the likelihood allows it."""

import logging
from statistics import median

import torch
from torch import Tensor

from icitris_learn.config import TargetConfig
from icitris_learn.target_inference.components import MIN_CLOSED_RATE, Components, compute_logits
from icitris_learn.training.loop import TrainingContext

logger = logging.getLogger(__name__)

BATCH_COUNT = 24
BATCH_SIZE = 192
SINKHORN_ITERATION_COUNT = 8
MIN_MEAN_STD = 0.1
# From this F1 on, two gates are merged without a test. Gates that see the state are less exact.
MIN_OVERLAP = 0.92
MIN_STATE_OVERLAP = 0.7
PARTNER_COUNT = 2


def group_components(
    components: Components, sees_state: list[bool], config: TargetConfig, context: TrainingContext
) -> list[list[int]]:
    """Return each variable's components. The first of a group has the gate that they share.

    A group is dissolved if the likelihood hardly falls without it, or under another group's gate.
    That removes weak components, such as products of two variables, which have gates of their own.
    """
    steps = context.permute_indices(len(components.gates))[: BATCH_COUNT * BATCH_SIZE]
    values, means, offsets, gates, _ = (rows[steps] for rows in components)
    is_closed, strengths = (gates > 0.5).float(), means.std(0)
    rates = is_closed.mean(0)
    overlaps = (2 * is_closed.T @ is_closed / len(steps) / (rates + rates[:, None])).tolist()
    is_usable = (strengths > MIN_MEAN_STD) & (rates.minimum(1 - rates) > MIN_CLOSED_RATE)
    groups: dict[int, list[int]] = {}
    for index in strengths.argsort(descending=True).tolist():
        if is_usable[index]:
            limits = (
                MIN_STATE_OVERLAP if sees_state[index] and sees_state[i] else MIN_OVERLAP
                for i in groups
            )
            matches = (
                i for i, limit in zip(groups, limits, strict=True) if overlaps[index][i] > limit
            )
            leader = next(matches, index)
            groups.setdefault(leader, []).append(index)
            gates[:, index] = gates[:, leader]

    def dissolve(leader: int, partner: int | None) -> tuple[Tensor, Tensor]:
        """Return the means and gates with a group under its `partner`'s gate, or without it."""
        new_means, new_gates = means.clone(), gates.clone()
        if partner is None:
            new_means[:, groups[leader]] = new_gates[:, groups[leader]] = 0
        else:
            new_gates[:, groups[leader]] = gates[:, partner, None]
        return new_means, new_gates

    def find_cheapest_removal(leader: int) -> tuple[float, int | None]:
        others = sorted(groups.keys() - {leader}, key=lambda other: -overlaps[leader][other])
        costs = []
        for partner in (*others[:PARTNER_COUNT], None):
            cost = _measure_loss(values, offsets, *dissolve(leader, partner)) - loss
            is_exact = not (partner is None or sees_state[leader] or sees_state[partner])
            costs.append((cost * (config.action_merge_weight if is_exact else 1), partner))
        logger.debug("removing the gate of %s costs %s", groups[leader], costs)
        return min(costs, key=lambda cost: cost[0])

    loss = _measure_loss(values, offsets, means, gates)
    costs = {leader: find_cheapest_removal(leader)[0] for leader in groups}
    # With many variables the loss saturates, and all costs are small.
    threshold = min(
        config.min_group_loss, config.min_relative_group_loss * median(costs.values() or [0])
    )
    for leader in sorted(costs, key=costs.__getitem__):
        cost, partner = find_cheapest_removal(leader)
        if cost < threshold:
            means, gates = dissolve(leader, partner)
            loss = _measure_loss(values, offsets, means, gates)
            members = groups.pop(leader)
            if partner is not None:
                groups[partner] += members
    return list(groups.values())


def _measure_loss(values: Tensor, offsets: Tensor, means: Tensor, gates: Tensor) -> float:
    """Return the InfoNCE loss under the best normalizer, which Sinkhorn's iteration finds."""
    batches = zip(
        *(rows.split(BATCH_SIZE) for rows in (values, means, offsets, gates)), strict=True
    )
    losses = []
    for batch in batches:
        logits = compute_logits(*batch)
        logits = logits - 0.5 * ((1 - batch[3]) * batch[1].square()).sum(1)
        logits = logits.log_softmax(1).log_softmax(0)
        kernel, columns = logits.exp() + 1e-20, logits.new_ones(len(logits))
        for _ in range(SINKHORN_ITERATION_COUNT):
            rows = 1 / (kernel @ columns)
            columns = 1 / (rows @ kernel)
        losses.append(-logits.diagonal() - rows.log() - columns.log())
    return float(torch.cat(losses).mean())
