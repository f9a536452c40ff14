"""Graph distributions: fixed, ENCO (Lippe et al., 2022) and NOTEARS (Zheng et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Score = Callable[[Tensor], Tensor]
"""From a parent mask to the (V, B) negative log-likelihoods of one batch."""


class Edges(Protocol):
    """A distribution over graphs. Matrices are [child, parent], as in a prior's parent masks."""

    generator: torch.Generator | None

    def sample(self, size: int) -> Tensor:
        """A parent mask for `size` examples."""

    def update(
        self, score: Score, parents: Tensor, scores: Tensor, targets: Tensor, pace: float = 1.0
    ) -> None:
        """Take a step on `scores` = `score(parents)`. `pace` scales the learning rate."""

    def probabilities(self) -> Tensor:
        """(V, 2V): the probability of each edge."""


def sample_and_update(
    edges: Edges, score: Score, targets: Tensor, learning_rate_scale: float
) -> tuple[Tensor, Tensor]:
    """Return a sampled parent mask and its scores, and update `edges` unless the scale is 0."""
    parents = edges.sample(len(targets))
    scores = score(parents)
    if learning_rate_scale:
        edges.update(score, parents, scores, targets, learning_rate_scale)
    return parents, scores


class FixedEdges:
    """One (V, 2V) graph."""

    generator: torch.Generator | None = None

    def __init__(self, parents: Tensor) -> None:
        self.parents = parents.float()

    @classmethod
    def in_order(cls, precedes: Tensor) -> FixedEdges:
        """Each block sees the whole past, and the blocks that precede it."""
        return cls(F.pad(precedes.T.float(), (len(precedes), 0), value=1.0))

    @classmethod
    def temporal(cls, blocks: int) -> FixedEdges:
        return cls.in_order(torch.zeros(blocks, blocks))

    def sample(self, size: int) -> Tensor:
        return self.parents[:, None]

    def update(
        self, score: Score, parents: Tensor, scores: Tensor, targets: Tensor, pace: float = 1.0
    ) -> None:
        """There is nothing to learn."""

    def probabilities(self) -> Tensor:
        return self.parents


GRAPH_LEARNING_RATE = 0.05
MAX_EDGE_LOSS = 10.0
MIN_THETA_LIMIT = 3.5

Comparison = tuple[Tensor, Tensor]
"""(V, B, 2V) twice: each edge's effect on its child's loss, and 1 where that was measured."""


class Enco:
    """Each edge exists with probability σ(γ), and an instantaneous one is oriented by σ(θ).

    Matrices here are [child, parent], in the layout of the prior's parent masks.

    Args:
        orientation: (V, V) antisymmetric initial values of θ.
        sparsity: The penalty for an edge, in nats per transition.
        certainty: The limit of |γ|. It keeps both sides of every edge in training.
        graphs: With more than one, each example compares this many sampled graphs, as in the paper.
        rate: The learning rate of γ and θ.
        temporal: If false, every temporal edge exists.
    """

    generator: torch.Generator | None = None

    def __init__(
        self,
        orientation: Tensor,
        sparsity: float,
        certainty: float,
        graphs: int = 1,
        rate: float = GRAPH_LEARNING_RATE,
        temporal: bool = True,
    ) -> None:
        self.blocks = len(orientation)
        self.sparsity, self.certainty, self.graphs, self.rate = sparsity, certainty, graphs, rate
        self.allowed = F.pad(
            1 - torch.eye(self.blocks, device=orientation.device),
            (self.blocks, 0),
            value=float(temporal),
        )
        self._required = F.pad(
            torch.zeros_like(orientation), (self.blocks, 0), value=1.0 - temporal
        )
        self.gamma = torch.ones_like(self.allowed)
        self.theta = orientation.clone()
        self._optimizer = torch.optim.Adam([self.gamma, self.theta], rate, betas=(0.9, 0.99))

    def _get_orientation_probabilities(self) -> Tensor:
        return F.pad(self.theta.sigmoid(), (self.blocks, 0), value=1.0)

    def _get_existence_probabilities(self) -> Tensor:
        return self.gamma.sigmoid() * self.allowed + self._required

    def sample(self, size: int) -> Tensor:
        """A parent mask with a graph for each of `size` examples. None has a two-cycle."""
        draws = _sample_uniform((size, self.blocks, self.blocks), self.gamma, self.generator).triu(
            1
        )
        draws = (draws + (1 - draws).triu(1).mT).transpose(0, 1)
        is_oriented = F.pad(draws < self.theta.sigmoid()[:, None], (self.blocks, 0), value=True)
        exists = (
            _sample_uniform(is_oriented.shape, self.gamma, self.generator)
            < self._get_existence_probabilities()[:, None]
        )
        return (is_oriented & exists).float()

    @torch.no_grad()
    def update(
        self, score: Score, parents: Tensor, scores: Tensor, targets: Tensor, pace: float = 1.0
    ) -> None:
        """One step. `scores` is `score(parents)`, and `pace` scales the learning rate.

        A targeted child is independent of its parents, and only transitions that target a parent
        identify an edge's direction.
        """
        compare = self._flip_one_edge if self.graphs == 1 else self._sample_more_graphs
        losses, compared = compare(score, parents, scores)
        compared = compared * (1 - targets.T)[..., None]

        def compute_mean_loss(weights: Tensor) -> Tensor:
            return (losses * weights).sum(1) / weights.sum(1).clamp(min=1)

        edge_loss = compute_mean_loss(compared) + self.sparsity
        self.gamma.grad = (
            _compute_sigmoid_derivative(self.gamma)
            * self._get_orientation_probabilities()
            * edge_loss
        )
        orientation_gradient = (
            compute_mean_loss(compared * F.pad(targets, (self.blocks, 0))) * self.gamma.sigmoid()
        )
        orientation_gradient = (
            _compute_sigmoid_derivative(self.theta) * orientation_gradient[:, self.blocks :]
        )
        self.theta.grad = orientation_gradient - orientation_gradient.T
        _step_logits(self._optimizer, self.rate * pace)
        self.gamma.clamp_(-self.certainty, self.certainty)
        limit = max(MIN_THETA_LIMIT, self.certainty)
        self.theta.clamp_(-limit, limit)

    def _flip_one_edge(self, score: Score, parents: Tensor, scores: Tensor) -> Comparison:
        totals = self.allowed.cumsum(1)
        uniform = _sample_uniform(parents.shape[:2], self.gamma, self.generator)
        flipped_indices = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)
        flips = torch.zeros_like(parents).scatter_(2, flipped_indices[..., None], 1.0)
        change = (scores - score((parents - flips).abs())).clamp(-MAX_EDGE_LOSS, MAX_EDGE_LOSS)
        return change[..., None] * (2 * parents - 1), flips

    def _sample_more_graphs(self, score: Score, parents: Tensor, scores: Tensor) -> Comparison:
        """An edge that is in all of an example's graphs, or in none, is not compared."""
        others = [self.sample(parents.shape[1]) for _ in range(self.graphs - 1)]
        masks = torch.stack([parents, *others])
        losses = torch.stack([scores, *map(score, others)])[..., None]
        present, absent = (
            (losses * mask).sum(0) / mask.sum(0).clamp(min=1) for mask in (masks, 1 - masks)
        )
        return (present - absent).clamp(-MAX_EDGE_LOSS, MAX_EDGE_LOSS), masks.amax(0) - masks.amin(
            0
        )

    def probabilities(self) -> Tensor:
        """(V, 2V): the probability of each edge."""
        return self._get_existence_probabilities() * self._get_orientation_probabilities()


def _sample_uniform(
    shape: Sequence[int], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    return torch.rand(shape, generator=generator, device=like.device)


def _step_logits(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Take one step, in which non-finite gradients count as 0."""
    (group,) = optimizer.param_groups
    for logits in group["params"]:
        logits.grad.nan_to_num_(0.0, 0.0, 0.0)
    group["lr"] = learning_rate
    optimizer.step()


def _compute_sigmoid_derivative(logits: Tensor) -> Tensor:
    return logits.sigmoid() * (-logits).sigmoid()


INITIAL_CYCLE_PENALTY = 0.01
FINAL_CYCLE_PENALTY = 10.0


def compute_cyclicity(probabilities: Tensor) -> Tensor:
    """tr exp(P) - V, which is 0 only if the (V, V) graph P has no cycle."""
    return probabilities.matrix_exp().trace() - len(probabilities)


class Notears:
    """Each instantaneous edge exists with probability σ(γ). Every temporal one exists.

    Args:
        blocks: V.
        sparsity: The penalty for an edge, in nats per transition.
        updates: After about this many, cycles have reached their full penalty.
    """

    generator: torch.Generator | None = None

    def __init__(self, blocks: int, sparsity: float, updates: float) -> None:
        self.blocks, self.sparsity = blocks, sparsity
        self.gamma = torch.zeros(blocks, blocks, requires_grad=True)
        self._allowed = 1 - torch.eye(blocks)
        self._penalty = INITIAL_CYCLE_PENALTY
        self._growth = (FINAL_CYCLE_PENALTY / INITIAL_CYCLE_PENALTY) ** (1 / max(1, updates))
        self._optimizer = torch.optim.Adam([self.gamma], GRAPH_LEARNING_RATE, betas=(0.9, 0.99))

    def sample(self, size: int) -> Tensor:
        """Hard edges, with the gradients of their Gumbel relaxation."""
        noise = _sample_uniform((self.blocks, size, self.blocks), self.gamma, self.generator).logit(
            1e-6
        )
        soft = (self.gamma[:, None] + noise).sigmoid()
        edges = (soft.round().detach() + soft - soft.detach()) * self._allowed[:, None]
        return F.pad(edges, (self.blocks, 0), value=1.0)

    def update(
        self, score: Score, parents: Tensor, scores: Tensor, targets: Tensor, pace: float = 1.0
    ) -> None:
        present = self.gamma.sigmoid() * self._allowed
        loss = scores.sum(0).mean() + self.sparsity * present.sum()
        loss = loss + self._penalty * compute_cyclicity(present)
        (self.gamma.grad,) = torch.autograd.grad(loss, self.gamma, retain_graph=True)
        _step_logits(self._optimizer, GRAPH_LEARNING_RATE * pace)
        self._penalty = min(FINAL_CYCLE_PENALTY, self._penalty * self._growth)

    def probabilities(self) -> Tensor:
        present = self.gamma.detach().sigmoid() * self._allowed
        return F.pad(present, (self.blocks, 0), value=1.0)


def find_best_order(weights: Tensor) -> Tensor:
    """Return an order matrix that puts much of `weights[cause, effect]` on forward edges.

    It moves one block at a time to its best position until no move increases that sum. Acyclic
    weights get a topological order.
    """
    remaining = weights.detach().double().cpu().numpy() * (1 - np.eye(len(weights)))
    net_weights = remaining - remaining.T
    order: list[int] = []
    while len(order) < len(net_weights):  # start from the block with the least incoming weight
        block = min(set(range(len(net_weights))) - set(order), key=lambda b: remaining[:, b].sum())
        order.append(block)
        remaining[block] = 0
    improved = True
    while improved:
        improved = False
        for block in range(len(order)):
            position = order.index(block)
            del order[position]
            gains = np.concatenate([[0], net_weights[order, block].cumsum()])
            if gains.max() > gains[position] + 1e-9:
                position, improved = int(gains.argmax()), True
            order.insert(position, block)
    positions = torch.tensor(order, device=weights.device).argsort()
    return positions[:, None] < positions
