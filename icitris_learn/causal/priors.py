"""Transition priors p(z' | z, I), as one conditional distribution for each of V blocks."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from icitris_learn.nn.flows import compute_log_determinant
from icitris_learn.nn.layers import MLP, BatchedLinear, apply_normalized_silu
from icitris_learn.nn.linalg import get_block_mask

MIN_WEIGHT = 1e-4
INITIAL_LOGIT = 4.0
CYCLIC_HIDDEN_SIZE = 32


def compute_moment_penalty(latents: Tensor) -> Tensor:
    """Penalize (B, M) latents for a mean other than 0 or a std other than 1."""
    variance, mean = torch.var_mean(latents, 0)
    return 0.1 * (mean.square() + 0.25 * variance.log().square()).sum()


class Mixture(NamedTuple):
    """(V, components, block size, B) each. A single component has no weights."""

    means: Tensor
    log_stds: Tensor
    log_weights: Tensor | None


class Prior(nn.Module):
    """A mixture of Gaussians for each latent, given its block's parents.

    A parent mask is (V, B, 2V), or (V, 1, 2V) for one graph: for each child, the blocks that it
    sees at the step before, then those that it sees at the same step. A targeted block sees
    nothing, because interventions are perfect.

    Args:
        assignment: (M,) the block of each latent.
        width: Of each block's network.
        components: Of each mixture. More than one suits rare jumps, such as collisions.
        persistence: (M,) the initial coefficient of each latent on its previous value.
        target_inputs: If not 0, this many targets are inputs of every network and mask nothing,
            as in an iVAE.
        action_size: The number of action features, which every untargeted block sees.
    """

    slots: Tensor
    slot_mask: Tensor
    input_expansion: Tensor
    output_offsets: Tensor
    persistence: Tensor | None

    def __init__(
        self,
        assignment: Tensor,
        width: int,
        components: int,
        persistence: Tensor | None = None,
        target_inputs: int = 0,
        action_size: int = 0,
    ) -> None:
        super().__init__()
        blocks, self.target_inputs = get_block_mask(assignment), target_inputs
        (self.blocks, latent_count), block_size = blocks.shape, int(blocks.sum(1).max())
        # Blocks are padded to one size, so that they all run as one batch.
        slots = blocks.argsort(dim=1, descending=True, stable=True)[:, :block_size]
        self.register_buffer("slots", slots, persistent=False)
        self.register_buffer("slot_mask", blocks.gather(1, slots)[..., None], persistent=False)
        self.register_buffer("input_expansion", torch.block_diag(blocks, blocks), persistent=False)
        self.register_buffer("persistence", persistence)
        self.shape = (2 if components == 1 else 3, components, block_size)
        output_offsets = torch.zeros(self.blocks, *self.shape, 1)  # means, log stds and logits
        output_offsets[:, 1] = torch.linspace(-1.0, 0.0, components)[:, None, None]
        self.register_buffer("output_offsets", output_offsets, persistent=False)
        inputs = 2 * latent_count + (target_inputs or 2 * self.blocks) + action_size
        self.action_size = action_size
        self.nets = MLP(inputs, width, output_offsets[0].numel(), self.blocks)
        targeted = torch.zeros_like(output_offsets)
        targeted[:, 0] = (torch.arange(components) - (components - 1) / 2)[:, None, None]
        self.targeted = nn.Parameter(targeted.flatten())

    def _group_by_block(self, latents: Tensor) -> Tensor:
        """(V, 1, block size, B) from (B, M). With B last, the elementwise work vectorizes."""
        return latents.T[self.slots][:, None]

    def _compute_outputs(
        self, steps: Tensor, parents: Tensor, targets: Tensor, target_mask: Tensor
    ) -> Tensor:
        """(V, *shape, B), from the (B, 2M) past and present, followed by any action features."""
        values, actions = steps.split([self.input_expansion.shape[1], self.action_size], 1)
        masked_inputs = values * (parents @ self.input_expansion)
        extras = targets if self.target_inputs else parents, actions
        outputs = self.nets(
            torch.cat([masked_inputs, *(x.expand(*masked_inputs.shape[:2], -1) for x in extras)], 2)
        )
        outputs = outputs.mT.contiguous().unflatten(1, self.shape) + self.output_offsets
        return outputs.lerp(self.targeted.view_as(self.output_offsets), target_mask)

    def mixture(
        self,
        past: Tensor,
        present: Tensor,
        parents: Tensor,
        targets: Tensor,
        actions: Tensor | None = None,
    ) -> Mixture:
        """Each latent's distribution, for the arguments of `forward`."""
        target_mask = past.new_zeros(1, 1, 1, 1) if self.target_inputs else targets.T[:, None, None]
        actions = past.new_zeros(len(past), self.action_size) if actions is None else actions
        outputs = self._compute_outputs(
            torch.cat([past, present, actions], 1), parents, targets, target_mask[:, None]
        )
        means, log_stds, *logits = outputs.unbind(1)
        if self.persistence is not None:
            is_persistent = parents.diagonal(dim1=0, dim2=2).T[:, None, None] * (1 - target_mask)
            means = means + self._group_by_block(self.persistence * past) * is_persistent
        return Mixture(means, log_stds, logits[0].log_softmax(1) if logits else None)

    def forward(
        self,
        past: Tensor,
        present: Tensor,
        parents: Tensor,
        targets: Tensor,
        scored: Tensor | None = None,
        log_noise: Tensor | None = None,
        actions: Tensor | None = None,
    ) -> Tensor:
        """(V, B): each block's negative log-likelihood, up to a constant.

        Args:
            past: (B, M).
            present: (B, M).
            parents: A parent mask.
            targets: (B, V).
            scored: The values to score, if they are not `present` itself.
            log_noise: (M,) log std of the noise in the scored values; no Gaussian is narrower.
            actions: (B, `action_size`) features; zeros by default.
        """
        means, log_stds, log_weights = self.mixture(past, present, parents, targets, actions)
        log_variances = 2 * log_stds
        if log_noise is not None:
            log_variances = log_variances.logaddexp(2 * self._group_by_block(log_noise[None]))
        errors = self._group_by_block(present if scored is None else scored) - means
        log_densities = -0.5 * torch.addcmul(log_variances, errors.square(), (-log_variances).exp())
        if log_weights is None:
            mixed = log_densities[:, 0]
        else:
            mixed = (log_densities + log_weights).logsumexp(1)
        return -(mixed * self.slot_mask).sum(1)

    def log_prob(
        self,
        past: Tensor,
        present: Tensor,
        parents: Tensor,
        targets: Tensor,
        log_noise: Tensor | None = None,
    ) -> Tensor:
        """(B,): log p(present | past, targets), if the instantaneous `parents` have no cycle."""
        constant = 0.5 * math.log(2 * math.pi) * present.shape[1]
        return -self(past, present, parents, targets, log_noise=log_noise).sum(0) - constant


def estimate_persistence(past: Tensor, present: Tensor) -> Tensor:
    """(M,): 1 for the latents that mostly keep their value from step to step, else 0."""
    return ((present - past).abs().median(0).values < 0.5 * present.std(0)).float()


class AutoregressivePrior(Prior):
    """Each latent has a network, which sees its block's earlier latents even under a target."""

    assignment: Tensor
    earlier: Tensor

    def __init__(
        self, assignment: Tensor, width: int, components: int, persistence: Tensor | None = None
    ) -> None:
        super().__init__(assignment, width, components, persistence)
        latent_count = len(assignment)
        earlier = (assignment[:, None] == assignment).tril(-1).float()
        earlier = torch.cat([torch.zeros_like(earlier), earlier], 1)[:, None]
        self.register_buffer("assignment", assignment, persistent=False)
        self.register_buffer("earlier", earlier, persistent=False)
        inputs, outputs = 2 * (latent_count + self.blocks) + 1, self.shape[0] * components
        self.nets = MLP(inputs, width, outputs, latent_count)

    def _compute_outputs(
        self, steps: Tensor, parents: Tensor, targets: Tensor, target_mask: Tensor
    ) -> Tensor:
        own_target = targets.T[self.assignment, :, None]
        parents = parents[self.assignment] * (1 - own_target)
        masked_inputs = steps * (parents @ self.input_expansion + self.earlier)
        outputs = self.nets(torch.cat([masked_inputs, parents, own_target], 2))[self.slots]
        outputs = outputs.permute(0, 3, 1, 2).unflatten(1, self.shape[:2])
        return outputs + self.output_offsets.lerp(
            self.targeted.view_as(self.output_offsets), target_mask
        )


class SoftPrior(nn.Module):
    """A Gaussian for each of M latents under each of K variables, weighted by softmax(ψ).

    Every latent sees the whole past, so the temporal half of a parent mask plays no part.

    Args:
        latents: M.
        variables: K.
        hidden_size: Of each latent's network.
        autoregressive: Whether a latent also sees the earlier latents of its own variable.
        targets_mask_past: Whether a target masks the past, as well as the present.
    """

    others: Tensor
    earlier: Tensor

    def __init__(
        self,
        latent_count: int,
        variable_count: int,
        hidden_size: int,
        autoregressive: bool,
        targets_mask_past: bool,
    ) -> None:
        super().__init__()
        self.blocks, self.targets_mask_past = variable_count, targets_mask_past
        self.psi = nn.Parameter(
            torch.zeros(latent_count * variable_count)
        )  # flat, to be updated as by Adam
        self.nets = MLP(
            3 * latent_count + variable_count,
            hidden_size,
            2,
            latent_count,
            activation=apply_normalized_silu,
        )
        self.log_bounds = nn.Parameter(torch.zeros(2 * latent_count))
        earlier = torch.ones(latent_count, latent_count).tril(-1) * autoregressive
        self.register_buffer("others", 1 - torch.eye(latent_count)[:, None, None], persistent=False)
        self.register_buffer("earlier", earlier[:, None, None], persistent=False)

    @property
    def logits(self) -> Tensor:
        """ψ, as (M, K)."""
        return self.psi.view(-1, self.blocks)

    @torch.no_grad()
    def initialize_assignment(self, assignment: Tensor) -> None:
        """Initialize ψ from `assignment`, in which K stands for a uniform distribution."""
        self.logits.copy_(INITIAL_LOGIT * F.one_hot(assignment, self.blocks + 1)[:, :-1])

    def sample_block_mask(self, size: int, generator: torch.Generator) -> Tensor:
        """(K, B, M): a hard assignment for each example, with the gradient of its relaxation."""
        noise = self.logits.new_empty(size, *self.logits.shape).exponential_(generator=generator)
        soft = (self.logits - noise.log()).softmax(2)
        hard = torch.zeros_like(soft).scatter_(2, soft.argmax(2, keepdim=True), 1.0)
        return (hard + soft - soft.detach()).permute(2, 0, 1)

    def compute_gaussians(
        self, past: Tensor, present: Tensor, parents: Tensor, targets: Tensor, block_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (M, K, B) means and log stds, for the arguments of `forward`."""
        untargeted_mask = 1 - targets.T[..., None]
        mask = (
            get_latent_mask(parents[..., self.blocks :] * untargeted_mask, block_mask) * self.others
        )
        mask = torch.addcmul(mask, block_mask, self.earlier)
        own_target = targets * torch.eye(self.blocks, device=past.device)[:, None]
        shared = (past * untargeted_mask if self.targets_mask_past else past, own_target)
        inputs = [present * mask, 2 * mask - 1, *(x.expand(*mask.shape[:3], -1) for x in shared)]
        outputs = self.nets(torch.cat(inputs, 3).flatten(1, 2)).mT.unflatten(2, mask.shape[1:3])
        bounds = self.log_bounds.exp().view(-1, 2, 1, 1)
        means, log_stds = (bounds * (outputs.contiguous() / bounds).tanh()).unbind(1)
        return means, log_stds

    def forward(
        self, past: Tensor, present: Tensor, parents: Tensor, targets: Tensor, block_mask: Tensor
    ) -> Tensor:
        """(K, B), as `Prior` gives. The sampled `block_mask` only decide what each network sees."""
        means, log_stds = self.compute_gaussians(past, present, parents, targets, block_mask)
        losses = 0.5 * ((present.T[:, None] - means) * (-log_stds).exp()).square() + log_stds
        return (losses * (self.logits.softmax(1) + MIN_WEIGHT)[..., None]).sum(0)

    def get_assignment(self) -> Tensor:
        """(M,): each latent's likeliest variable, except that no variable is left without one."""
        logits = self.logits.detach()
        regrets = logits.amax(1, keepdim=True) - logits
        assignment = logits.argmax(1)
        latents, variables = linear_sum_assignment(regrets.cpu().numpy())
        assignment[latents] = torch.as_tensor(variables, device=logits.device)
        return assignment


def get_latent_mask(blocks: Tensor, block_mask: Tensor) -> Tensor:
    """Return (V, B, M) masks of latents, from (V, B, V) `blocks` and the (V, B, M) `block_mask`."""
    return (blocks.transpose(0, 1) @ block_mask.transpose(0, 1)).transpose(0, 1)


class CyclicPrior(nn.Module):
    """A Gaussian for each latent, given the past and all other blocks of the present.

    The map from latents to their residuals has the Jacobian I - J, where J holds the slopes of the
    means. Its determinant makes the product of these conditionals a density even with cycles, so
    no order has to be chosen. One hidden layer gives J in closed form.
    """

    def __init__(self, assignment: Tensor, is_linear: bool = False) -> None:
        super().__init__()
        latent_count, hidden_size = len(assignment), 0 if is_linear else CYCLIC_HIDDEN_SIZE
        others = (assignment[:, None] != assignment).float()
        self.input_mask = F.pad(others, (latent_count, 1), value=1.0)[..., None]
        self.hidden = BatchedLinear(2 * latent_count, hidden_size, latent_count)
        self.outputs = nn.Parameter(torch.zeros(latent_count, hidden_size))
        self.linear = BatchedLinear(2 * latent_count, latent_count, gain=0)
        self.half_log_std = nn.Parameter(torch.zeros(latent_count))
        self.targeted_mean = nn.Parameter(torch.zeros(latent_count))
        self.targeted_log_std = nn.Parameter(torch.zeros(latent_count))

    def forward(self, past: Tensor, present: Tensor, target_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean negative log-likelihood, and the (M, M) mean squared slopes [effect, cause]."""
        latent_count = past.shape[1]
        present_rows = slice(latent_count, -1)
        # With the batch on the last axis, the elementwise work runs over contiguous memory.
        inputs = F.pad(torch.cat([past.T, present.T]), (0, 0, 0, 1), value=1.0)
        target_mask = target_mask.T
        hidden, linear = (
            self.hidden.weight * self.input_mask,
            self.linear.weight.T * self.input_mask[..., 0],
        )
        units = (hidden.mT.flatten(0, 1) @ inputs).tanh().unflatten(0, self.outputs.shape)
        means = torch.addmm((self.outputs[:, None] @ units)[:, 0], linear, inputs)
        paths = hidden[:, present_rows] * self.outputs[:, None]
        max_slopes = (paths.sum(2) + linear[:, present_rows])[..., None]
        slopes = torch.baddbmm(max_slopes, -paths, units.square())
        log_stds = torch.lerp(
            2 * self.half_log_std[:, None], self.targeted_log_std[:, None], target_mask
        )
        residuals = (
            inputs[present_rows] - means.lerp(self.targeted_mean[:, None], target_mask)
        ) * (-log_stds).exp()
        jacobians = torch.eye(latent_count, device=past.device) - (
            slopes * (1 - target_mask)[:, None]
        ).permute(2, 0, 1)
        nll = (
            (0.5 * residuals.square() + log_stds).sum(0) - compute_log_determinant(jacobians)
        ).mean()
        return nll, slopes.square().mean(2)
