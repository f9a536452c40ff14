"""iCITRIS's transition prior as a contrastive likelihood, which needs no decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.nn.layers import MLP

MAX_LOG_SCALE = 1.5  # a deterministic variable must not saturate the loss for all others
WHITENING_RIDGE = 1e-5


class ContrastivePrior(nn.Module):
    """The InfoNCE loss of matching each z' to its own (z, I) among those of a batch.

    The logits are log p(z' | z, I), factorized over blocks as in the paper's prior:

        Σ_i (1 - I_i) log N(z'_i + h_i(z'); g_i(z), σ_i²) + I_i t_i(z'_i) + b(z, I)

    The softmax divides by an estimate of p(z'), which replaces a flow's log determinant. h_i
    absorbs the instantaneous parents in any order, b the normalizing constant, and t_i is the
    density under a perfect intervention, which sees block i alone. The unassigned block is never
    targeted and has no instantaneous parents.

    Args:
        assignment: (M,) each latent's block, in ascending order.
        variable_count: K. Block K, if it has latents, is the unassigned one.
        hidden_size: Of each block's networks.
    """

    slots: Tensor
    mask: Tensor
    has_parents: Tensor

    def __init__(self, assignment: Tensor, variable_count: int, hidden_size: int) -> None:
        super().__init__()
        sizes, latent_count = assignment.bincount(), len(assignment)
        block_count, max_size = len(sizes), int(sizes.max())
        offsets = torch.arange(max_size)
        # Blocks are padded to one size, so that they all run as one batch.
        slots = ((sizes.cumsum(0) - sizes)[:, None] + offsets).clamp(max=latent_count - 1)
        self.register_buffer("slots", slots)
        self.register_buffer("mask", (offsets < sizes[:, None]).float()[:, None])
        self.register_buffer("has_parents", (torch.arange(block_count) < variable_count).float())
        self.temporal = MLP(latent_count, hidden_size, max_size, block_count)
        self.instant = MLP(latent_count, hidden_size, max_size, block_count)
        self.interventional = MLP(max_size, hidden_size // 2, 1, block_count)
        self.normalizer = MLP(latent_count + block_count, 2 * hidden_size, 1)
        self.log_scales = nn.Parameter(torch.zeros(block_count * max_size))

    def whiten_blocks(self, latents: Tensor) -> Tensor:
        """Return (V, N, D) padded blocks with identity covariance, from (N, M) latents.

        A latent that has found nothing yet can neither shrink to 0 nor copy its neighbor.
        """
        blocks = (latents - latents.mean(0)).T[self.slots] * self.mask.mT
        covariances = blocks @ blocks.mT / len(latents)
        variances = covariances.detach().diagonal(dim1=1, dim2=2)
        ridge = torch.diag_embed(WHITENING_RIDGE * variances + 1e-12 + (1 - self.mask[:, 0]))
        factors = torch.linalg.cholesky_ex(covariances + ridge).L
        return torch.linalg.solve_triangular(factors, blocks, upper=False).mT

    def forward(self, windows: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of (L + 1, B, M) `windows` of latents, under (L × B, V) targets."""
        blocks, window_count = self.whiten_blocks(windows.flatten(0, 1)), windows.shape[1]
        block_count, row_count, _ = blocks.shape
        latent_indices = self.mask.flatten().argsort(descending=True, stable=True)[
            : windows.shape[2]
        ]
        rows = blocks.transpose(0, 1).reshape(row_count, -1).index_select(1, latent_indices)
        past, present = rows[:-window_count], rows[window_count:]
        past_blocks, present_blocks = blocks[:, :-window_count], blocks[:, window_count:]

        log_scales = (3 * self.log_scales).clamp(max=MAX_LOG_SCALE).view_as(self.mask)
        scales = 2 * log_scales.exp() * self.mask
        shifts = self.instant(present.expand(block_count, -1, -1)) * self.has_parents[:, None, None]
        values = (present_blocks + shifts) * scales
        means = 0.7 * past_blocks + self.temporal(past.expand(block_count, -1, -1))
        means = means * scales * (1 - targets).T[..., None]
        # Terms in z' alone cancel in the softmax, so only the change that a target makes is left.
        log_ratios = self.interventional(present_blocks)[..., 0] + 0.5 * (
            values.square() - present_blocks.square()
        ).sum(2)
        biases = 2 * self.normalizer(torch.cat([past, targets], 1))[:, 0]
        biases = biases - 0.5 * means.square().sum((0, 2))
        queries = torch.cat([values.transpose(0, 1).flatten(1), log_ratios.T], 1)
        keys = torch.cat([means.transpose(0, 1).flatten(1), targets], 1)
        logits = torch.addmm(biases, queries, keys.T)
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
