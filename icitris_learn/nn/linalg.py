"""Covariances, whitening and linear regression on (N, D) rows."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_covariance(rows: Tensor) -> Tensor:
    return torch.atleast_2d(rows.T.cov())


def compute_whitening(covariances: Tensor) -> Tensor:
    """Return a triangular whitening matrix. A ridge allows for singular `covariances`."""
    ridge = (
        1e-6
        * covariances.diagonal().mean()
        * torch.eye(len(covariances), device=covariances.device)
    )
    return torch.linalg.cholesky(covariances + ridge).inverse().T


def compute_second_moment(rows: Tensor) -> Tensor:
    return rows.T @ rows / max(1, len(rows))


def predict_linear(inputs: Tensor, outputs: Tensor, queries: Tensor) -> Tensor:
    """Regress `outputs` on `inputs`, and apply the result to `queries`."""
    inputs, queries = F.pad(inputs, (0, 1), value=1.0), F.pad(queries, (0, 1), value=1.0)
    gram = inputs.T @ inputs + 1e-3 * torch.eye(inputs.shape[1], device=inputs.device)
    return queries @ torch.linalg.solve(gram, inputs.T @ outputs)


def append_random_features(rows: Tensor, count: int) -> Tensor:
    """Append `count` fixed nonlinear features, so that a linear regression fits curves."""
    generator = torch.Generator().manual_seed(0)
    projections = rows @ torch.randn(rows.shape[1], count, generator=generator).to(rows)
    offsets = torch.randn(count, generator=generator).to(rows)
    centered = projections - projections.mean(0)
    std = centered.square().mean(0).sqrt()
    return torch.cat([rows, (centered / (std + 1e-30) + offsets).abs()], 1)


def regress_chunks(inputs: Tensor, output_chunks: Iterable[Tensor]) -> Tensor:
    """Return (D + 1, outputs) ridge weights, the bias last. The outputs may be large."""
    mean = inputs.mean(0)
    centered = F.pad(inputs - mean, (0, 1), value=1.0)
    products, start = inputs.new_zeros((), dtype=torch.float64), 0
    for outputs in output_chunks:
        products = products + (centered[start : start + len(outputs)].T @ outputs).double()
        start += len(outputs)
    gram = centered.double().T @ centered.double()
    gram.diagonal()[:-1] += 1e-5 * gram.diagonal()[:-1].mean() + 1e-12
    weights = torch.linalg.solve(gram, products).float()
    weights[-1] -= mean @ weights[:-1]
    return weights


def sample_rotation(size: int, generator: torch.Generator) -> Tensor:
    """Return a random orthogonal matrix on the generator's device."""
    return torch.linalg.qr(torch.randn(size, size, generator=generator, device=generator.device)).Q


def get_block_mask(assignment: Tensor) -> Tensor:
    """(V, M): 1 where a latent is in a block."""
    return F.one_hot(assignment).T.float()
