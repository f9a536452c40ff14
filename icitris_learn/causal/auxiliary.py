"""The paper's auxiliary losses: the target classifier and the mutual-information estimator."""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.causal.parts import HIDDEN_SIZE, Parts
from icitris_learn.causal.priors import get_latent_mask
from icitris_learn.nn.layers import MLP, BatchedLinear, apply_normalized_silu
from icitris_learn.nn.optim import ClippedOptimizer, OptimizerConfig, cosine_decay, smooth_ramp

WEIGHT_DECAY = 1e-4
MOMENTUM = 0.9


class AuxiliaryBatch(NamedTuple):
    """One batch, for K variables.

    Attributes:
        past: (B, M).
        present: (B, M).
        targets: (B, K).
        block_mask: (K, B, M), 1 where a latent belongs to a variable.
        parents: (K, B, K), each variable's instantaneous parents.
    """

    past: Tensor
    present: Tensor
    targets: Tensor
    block_mask: Tensor
    parents: Tensor


class AuxiliaryLoss:
    """The latents' loss uses a frozen moving average of the network, which keeps it stable."""

    def __init__(
        self, net: nn.Module, optimizer: OptimizerConfig, generator: torch.Generator
    ) -> None:
        self.generator = generator
        self.net, self.average = net, deepcopy(net).requires_grad_(False)
        self._optimizer = ClippedOptimizer(net.parameters(), optimizer)

    def perturb_parents(self, batch: AuxiliaryBatch, ramp: float) -> AuxiliaryBatch:
        """Return `batch` with the parents that this network sees, as `ramp` rises from 0 to 1."""
        raise NotImplementedError

    def create_inputs(self, batch: AuxiliaryBatch) -> Tensor:
        raise NotImplementedError

    def compute_network_loss(self, logits: Tensor, batch: AuxiliaryBatch) -> Tensor:
        raise NotImplementedError

    def compute_latent_loss(self, logits: Tensor, batch: AuxiliaryBatch) -> Tensor:
        raise NotImplementedError

    def __call__(self, batch: AuxiliaryBatch, ramp: float, learning_rate: float) -> Tensor:
        """Take one step, and return the loss for the latents and the assignment."""
        batch = self.perturb_parents(batch, ramp)
        inputs = self.create_inputs(batch)
        if not inputs.numel():
            return inputs.new_zeros(())
        self._optimizer.step(
            self.compute_network_loss(self.net(inputs.detach()), batch), learning_rate
        )
        with torch.no_grad():
            for average, weight in zip(
                self.average.parameters(), self.net.parameters(), strict=True
            ):
                average.lerp_(weight, 1 - MOMENTUM)
        return self.compute_latent_loss(self.average(inputs), batch)


MAX_PATTERNS = 64


class TargetClassifier(AuxiliaryLoss):
    """Gives K logits under K + 2 masks: each variable with its parents, no latents, and all.

    Args:
        latents: M.
        targets: (T, K), all those of the data.
        hidden_size: Of the hidden layer.
        optimizer: Of the classifier's own steps.
        ancestor_probability: That a variable's mask includes its ancestors, once the ramp is 1.
    """

    def __init__(
        self,
        latent_count: int,
        targets: Tensor,
        hidden_size: int,
        optimizer: OptimizerConfig,
        generator: torch.Generator,
        ancestor_probability: float = 0,
    ) -> None:
        hidden = BatchedLinear(3 * latent_count, hidden_size)
        last = BatchedLinear(hidden_size, targets.shape[1], gain=0.1)
        super().__init__(
            nn.Sequential(hidden, nn.LayerNorm(hidden_size), nn.SiLU(), last), optimizer, generator
        )
        patterns, counts = targets.unique(dim=0, return_counts=True)
        most_frequent = counts.argsort(descending=True, stable=True)[:MAX_PATTERNS]
        self.patterns, self.counts = patterns[most_frequent], counts[most_frequent].float()
        self.rates, self.ancestor_probability = targets.mean(0), ancestor_probability

    def perturb_parents(self, batch: AuxiliaryBatch, ramp: float) -> AuxiliaryBatch:
        if not self.ancestor_probability:
            return batch
        reachability = batch.parents.transpose(0, 1)
        for _ in range(len(batch.parents).bit_length()):  # each pass doubles the paths' length
            reachability = torch.baddbmm(reachability, reachability, reachability).clamp(max=1)
        ancestors = (
            reachability * (1 - torch.eye(len(batch.parents), device=batch.past.device))
        ).transpose(0, 1)
        uses_ancestors = (
            torch.rand(len(batch.past), 1, generator=self.generator, device=batch.past.device)
            < self.ancestor_probability * ramp
        )
        return batch._replace(parents=ancestors.where(uses_ancestors, batch.parents))

    def create_inputs(self, batch: AuxiliaryBatch) -> Tensor:
        """((K + 2) × B, 3M)."""
        family_masks = get_latent_mask(_get_family_mask(batch), batch.block_mask)
        empty_mask = 0 * batch.past.detach()[None]
        masks = torch.cat([family_masks, empty_mask, empty_mask + 1])
        return torch.cat([batch.past.expand_as(masks), batch.present * masks, masks], 2).flatten(
            0, 1
        )

    def compute_network_loss(self, logits: Tensor, batch: AuxiliaryBatch) -> Tensor:
        masks = len(logits) // len(batch.targets)
        return masks * F.binary_cross_entropy_with_logits(logits, batch.targets.repeat(masks, 1))

    def compute_latent_loss(self, logits: Tensor, batch: AuxiliaryBatch) -> Tensor:
        targets, families, count = batch.targets, _get_family_mask(batch), len(batch.parents)
        logits, own = (
            logits.view(-1, *targets.shape),
            torch.eye(count, device=batch.past.device)[:, None],
        )
        labels = self._compute_implied_rates(logits[:count].detach(), families).lerp(targets, own)
        labels = torch.cat([labels, self.rates.expand(1, *targets.shape), targets[None]])
        ones = torch.ones(1, *targets.shape, device=batch.past.device)
        weights = torch.cat([1 - families + count * own, ones, count * ones])
        return len(logits) * F.binary_cross_entropy_with_logits(logits, labels, weights)

    def _compute_implied_rates(self, logits: Tensor, families: Tensor) -> Tensor:
        """Each target's rate given those of a family, averaged over the belief about these.

        Where targets are not independent, a correct block is this informative about the others.
        """
        patterns, count = self.patterns, len(self.patterns)
        differences = (patterns[:, None] != patterns).flatten(0, 1).float()
        is_equal = (families @ differences.T < 0.5).unflatten(2, (count, count)).float()
        log_beliefs = (logits * families) @ patterns.T  # up to a constant
        return (log_beliefs + (self.counts / (is_equal @ self.counts)).log()).softmax(2) @ patterns


def _get_family_mask(batch: AuxiliaryBatch) -> Tensor:
    """(K, B, K): each variable with its parents."""
    return batch.parents + torch.eye(len(batch.parents), device=batch.past.device)[:, None]


LOGIT_PENALTY_WEIGHT = 0.001


class InformationEstimator(AuxiliaryLoss):
    """Discriminates a targeted variable's value from another such step's, given its causes."""

    def __init__(
        self,
        latent_count: int,
        variable_count: int,
        hidden_size: int,
        optimizer: OptimizerConfig,
        generator: torch.Generator,
    ) -> None:
        super().__init__(
            MLP(
                3 * latent_count + variable_count, hidden_size, 1, activation=apply_normalized_silu
            ),
            optimizer,
            generator,
        )

    def perturb_parents(self, batch: AuxiliaryBatch, ramp: float) -> AuxiliaryBatch:
        """An early graph is mostly wrong, and a variable does depend on its children."""
        return batch._replace(
            parents=batch.parents
            * (
                torch.rand(batch.parents.shape, generator=self.generator, device=batch.past.device)
                < ramp
            )
        )

    def create_inputs(self, batch: AuxiliaryBatch) -> Tensor:
        """A true row for each of the batch's targets, and then as many with another's value."""
        variables, rows = batch.targets.T.nonzero().T
        others = rows[
            (
                variables
                + torch.rand(
                    len(rows),
                    dtype=torch.float64,
                    generator=self.generator,
                    device=batch.past.device,
                )
            ).argsort()
        ]
        own = batch.block_mask[variables, rows]
        causes = get_latent_mask(batch.parents, batch.block_mask)[variables, rows]
        context = [
            batch.past[rows],
            causes - own,
            torch.eye(len(batch.parents), device=batch.past.device)[variables],
        ]
        values = batch.present[rows] * causes + batch.present[torch.stack([rows, others])] * own
        return torch.cat([values.flatten(0, 1), torch.cat(context, 1).repeat(2, 1)], 1)

    def compute_network_loss(self, logits: Tensor, batch: AuxiliaryBatch) -> Tensor:
        true, false = logits.chunk(2)
        return F.softplus(false - true).mean() + LOGIT_PENALTY_WEIGHT * logits.square().mean()

    def compute_latent_loss(self, logits: Tensor, batch: AuxiliaryBatch) -> Tensor:
        true, false = logits.chunk(2)
        return F.softplus(true - false).mean()


INITIAL_RAMP = 0.004
FLOW_ANCESTOR_PROBABILITY = 0.9


class AuxiliaryLosses:
    """Their loss is in nats: the weights are the published ones over the KL weight β.

    Args:
        parts: Without the classifier and the estimator, the loss is 0.
        latents: M.
        targets: (T, K), all those of the data.
    """

    def __init__(
        self, parts: Parts, latent_count: int, targets: Tensor, generator: torch.Generator
    ) -> None:
        self.config, self.variable_count = parts.config, targets.shape[1]
        self.classifier, self.estimator = None, None
        optimizer = self.config.create_optimizer_config(1, self.config.auxiliary_learning_rate)
        optimizer = replace(optimizer, weight_decay=WEIGHT_DECAY)
        if parts.target_classifier:
            ancestor_probability = FLOW_ANCESTOR_PROBABILITY if parts.flow and not parts.vae else 0
            self.classifier = TargetClassifier(
                latent_count, targets, 4 * HIDDEN_SIZE, optimizer, generator, ancestor_probability
            )
        if parts.mutual_information:
            self.estimator = InformationEstimator(
                latent_count, self.variable_count, 2 * HIDDEN_SIZE, optimizer, generator
            )

    def __call__(
        self,
        past: Tensor,
        present: Tensor,
        parents: Tensor,
        targets: Tensor,
        block_mask: Tensor,
        progress: float,
    ) -> Tensor | float:
        """For a prior's arguments, and its blocks' (V, B or 1, M) `block_mask`.

        The unassigned block has no target, and is excluded.
        """
        if self.classifier is None and self.estimator is None:
            return 0.0
        config, count, size = self.config, self.variable_count, len(past)
        instant = parents.detach()[:count, :, len(parents) :][..., :count].round()
        masks = (mask.expand(-1, size, -1) for mask in (block_mask[:count], instant))
        batch = AuxiliaryBatch(past, present, targets[:, :count], *masks)
        ramp = INITIAL_RAMP + (1 - INITIAL_RAMP) * smooth_ramp(progress, *config.auxiliary_ramp)
        learning_rate = config.auxiliary_learning_rate * cosine_decay(progress)
        weighted = (
            (self.classifier, config.classifier_weight),
            (self.estimator, config.information_weight * (1 + 2 * ramp)),
        )
        losses = (weight * loss(batch, ramp, learning_rate) for loss, weight in weighted if loss)
        return sum(losses) / config.beta
