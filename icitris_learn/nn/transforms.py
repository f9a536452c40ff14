"""Serializable transforms between observations and latents, each with an inverse."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.data import MAX_CHUNK_ROWS, to_float_rows
from icitris_learn.nn.layers import MLP, Function, PreparedModule
from icitris_learn.nn.linalg import compute_covariance


class SerializableModule(nn.Module):
    """A part of a model. Its `config` holds the constructor's arguments, as JSON values."""

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config


class Transform(SerializableModule, PreparedModule):
    """A function between batches of vectors, with an exact or learned inverse."""

    @property
    def output_count(self) -> int:
        return next(
            self.config[key] for key in ("outputs", "latents", "count") if key in self.config
        )

    def inverse(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def bound_inverse(self) -> Function:
        """`inverse`, valid until the weights change."""
        return self.inverse


class Encoder(Transform):
    """A model's first transform, of (B, values) flattened observations, in their own units."""

    def reader(self) -> Callable[[np.ndarray], Tensor]:
        """The forward pass for (B, ...) arrays."""
        forward, device = self.prepare_forward(), next(iter(self.state_dict().values())).device
        return lambda frames: forward(to_float_rows(frames, device))


@torch.no_grad()
def apply_in_chunks(function: Function, rows: Tensor) -> Tensor:
    """`function(rows)`, without holding hidden layers for all the rows at once."""
    return torch.cat([function(chunk) for chunk in rows.split(MAX_CHUNK_ROWS)])


class Affine(Transform):
    """`(x - centre) @ matrix`. The inverse sets the dropped directions to their mean."""

    centre: Tensor
    matrix: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs=inputs, outputs=outputs)
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("matrix", torch.eye(inputs, outputs))

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> Affine:
        with matrix.device:
            affine = cls(*matrix.shape)
        affine.matrix.copy_(matrix)
        return affine

    @classmethod
    def create_standardizer(cls, rows: Tensor, directions: Tensor | None = None) -> Affine:
        """Projects on the columns of `directions`, with mean 0 and std 1 over `rows`."""
        directions = (
            torch.eye(rows.shape[1], device=rows.device) if directions is None else directions
        )
        affine = cls.from_matrix(directions / (rows @ directions).std(0).clamp(min=1e-6))
        affine.centre.copy_(rows.mean(0))
        return affine

    def prepare_forward(self) -> Function:
        center, matrix = self.centre, self.matrix
        return lambda inputs: (inputs - center) @ matrix

    def inverse(self, outputs: Tensor) -> Tensor:
        return self.bound_inverse()(outputs)

    def bound_inverse(self) -> Function:
        center, inverse_matrix = self.centre, torch.linalg.pinv(self.matrix)
        return lambda outputs: outputs @ inverse_matrix + center


class Autoencoder(Transform):
    """A VAE whose latents each have one posterior std for all inputs. It is initially linear."""

    def __init__(self, inputs: int, latents: int, encoder_width: int, decoder_width: int) -> None:
        super().__init__(
            inputs=inputs, latents=latents, encoder_width=encoder_width, decoder_width=decoder_width
        )
        self.encoder = MLP(inputs, encoder_width, latents, activation=F.relu)
        self.decoder = MLP(latents, decoder_width, inputs, activation=F.relu)
        self.half_log_sd = nn.Parameter(torch.full((latents,), -0.5))

    @property
    def log_sd(self) -> Tensor:
        return 2 * self.half_log_sd  # doubles the effective learning rate

    @torch.no_grad()
    def start_from(self, directions: Tensor, sample: Tensor) -> None:
        """Encode by projecting on whitened `directions`, and decode by least squares."""
        variances, axes = torch.linalg.eigh(compute_covariance(sample @ directions))
        directions = directions @ (axes * variances.clamp(min=1e-6).rsqrt()) @ axes.T
        self.encoder.skip.matrix.copy_(directions)
        self.decoder.skip.matrix.copy_((sample @ directions).T @ sample / len(sample))

    @torch.no_grad()
    def projected(self, directions: Tensor, latents: Tensor) -> Autoencoder:
        """A copy whose latents are `directions` of these. `latents` is a sample of the old ones."""
        copy = Autoencoder(**self.config | {"latents": directions.shape[1]})
        # Unlike this, torch's lstsq does not repeat bit for bit.
        inverse_matrix = torch.linalg.pinv(latents @ directions, rtol=1e-5) @ latents
        inverse_matrix = torch.block_diag(
            inverse_matrix, torch.ones(1, device=latents.device)
        )  # the bias passes through
        weights = self.state_dict() | {"half_log_sd": copy.half_log_sd}
        for name in ("encoder.last.weight", "encoder.skip.weight"):
            weights[name] = weights[name] @ directions
        for name in ("decoder.first.weight", "decoder.skip.weight"):
            weights[name] = inverse_matrix @ weights[name]
        copy.load_state_dict(weights)
        return copy

    def sample(self, means: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return torch.addcmul(means, self.log_sd.exp(), torch.randn_like(means, generator=generator))

    def errors(self, inputs: Tensor) -> Tensor:
        """(B,): each row's mean squared error, without noise."""
        return (self.inverse(self(inputs)) - inputs).square().mean(1)

    def prepare_forward(self) -> Function:
        return self.encoder.prepare_forward()

    def inverse(self, outputs: Tensor) -> Tensor:
        return self.decoder(outputs)

    def bound_inverse(self) -> Function:
        return self.decoder.prepare_forward()
