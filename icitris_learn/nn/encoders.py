"""Encoders of observations: a linear one, and the paper's convolutional autoencoders."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.data import to_float_rows
from icitris_learn.nn.layers import BatchedLinear, Convolution, Function, TransposedConvolution
from icitris_learn.nn.transforms import Encoder

SMALL_IMAGE_SIZE = 32
LARGE_IMAGE_SIZE = 64
SILU_GAIN = 1.5  # keeps the signal's size through layers without normalization
OUTPUT_GAIN = 0.4  # the final tanh must not start saturated


class PCAEncoder(Encoder):
    """Maps (B, values) flattened observations to (B, C) components of mean variance 1, and back.

    Frames are `sparse` if most of their bytes equal those of a background.
    """

    weights: Tensor
    patterns: Tensor
    mean: Tensor
    background: Tensor

    def __init__(self, values: int, count: int, sparse: bool = False) -> None:
        super().__init__(values=values, count=count, sparse=sparse)
        self.register_buffer("background", torch.zeros(values * sparse, dtype=torch.uint8))
        self.register_buffer("weights", torch.zeros(values, count))
        self.register_buffer("patterns", torch.zeros(count, values))
        self.register_buffer("mean", torch.zeros(values))

    def prepare_forward(self) -> Function:
        mean, weights = self.mean, self.weights
        return lambda observations: (observations - mean) @ weights

    def reader(self) -> Callable[[np.ndarray], Tensor]:
        """The forward pass for (B, ...) arrays. It skips the background of sparse frames."""
        dense, weights = self.prepare_forward(), self.weights
        background = self.background.cpu().numpy()
        base = (
            dense(self.background[None])
            if len(background)
            else torch.empty(0, device=weights.device)
        )

        def read(frames: np.ndarray) -> Tensor:
            if not len(background) or frames.dtype != np.uint8:
                return dense(to_float_rows(frames, weights.device))
            rows = frames.reshape(len(frames), -1)
            positions = np.flatnonzero(rows != background)
            starts = positions.searchsorted(np.arange(0, rows.size, len(background)))
            columns = positions % len(background)
            changes = np.subtract(rows.take(positions), background.take(columns), dtype=np.float32)
            sums = F.embedding_bag(
                torch.as_tensor(columns, device=weights.device),
                weights,
                torch.as_tensor(starts, device=weights.device),
                mode="sum",
                per_sample_weights=torch.as_tensor(changes, device=weights.device),
            )
            return sums.add_(base)

        return read

    def inverse(self, components: Tensor) -> Tensor:
        return torch.addmm(self.mean, components, self.patterns)


class ConvolutionalAutoencoder(Encoder):
    """From (B, values) flattened channels-last frames to (B, M) latents, and back.

    Args:
        shape: Of one frame. Its longer side chooses between two architectures.
        latents: M.
        channels: Of the small architecture's first layers; all others have twice as many.
        depth: Residual blocks in each stage of the large decoder.

    Attributes:
        limits: The pixel values that the networks see as -1 and 1.
    """

    limits: Tensor

    def __init__(self, shape: list[int], latents: int, channels: int, depth: int) -> None:
        super().__init__(shape=shape, latents=latents, channels=channels, depth=depth)
        self.shape = (*shape, 1)[:3]
        if max(shape[:2]) <= SMALL_IMAGE_SIZE:
            self.encoder, self.decoder = _create_small_networks(self.shape, latents, channels)
        else:
            self.encoder, self.decoder = _create_large_networks(
                self.shape, latents, 2 * channels, depth
            )
        self.register_buffer("limits", torch.tensor([0.0, 255.0]))
        self.eval()  # batch statistics are for training alone

    def pixels(self, frames: Tensor) -> Tensor:
        """(B, values) frames of any type, in the networks' scale."""
        low, high = self.limits
        return frames.to(torch.float32, copy=True).sub_((low + high) / 2).mul_(2 / (high - low))

    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, M) means and log stds."""
        images = pixels.reshape(-1, *self.shape).permute(0, 3, 1, 2)
        means, log_stds = self.encoder(images).chunk(2, 1)
        return means, 4 * (log_stds / 4).tanh()

    def error(self, latents: Tensor, pixels: Tensor) -> Tensor:
        """The squared error of a decoded frame, summed over its pixels."""
        return F.mse_loss(self._decode(latents), pixels, reduction="sum") / len(pixels)

    def prepare_forward(self) -> Function:
        return lambda frames: self.posterior(self.pixels(frames))[0]

    def inverse(self, outputs: Tensor) -> Tensor:
        low, high = self.limits
        return low.lerp(high, (self._decode(outputs) + 1) / 2)

    def _decode(self, latents: Tensor) -> Tensor:
        height, width, _ = self.shape
        return self.decoder(latents).permute(0, 2, 3, 1)[:, :height, :width].flatten(1).tanh()


def _create_small_networks(
    shape: tuple[int, ...], latents: int, base_channels: int
) -> tuple[nn.Module, nn.Module]:
    channels, grid = 2 * base_channels, [math.ceil(size / 8) for size in shape[:2]]
    layers = [
        (shape[2], base_channels, 2),
        (base_channels, base_channels, 1),
        (base_channels, channels, 2),
        (channels, channels, 1),
        (channels, channels, 2),
    ]
    flat_size, encoder, decoder = channels * math.prod(grid), nn.Sequential(), nn.Sequential()
    for inputs, outputs, stride in layers:
        encoder.extend([Convolution(inputs, outputs, 3, stride, SILU_GAIN), nn.SiLU()])
    encoder.insert(1, _CoordinateEmbedding(base_channels))
    encoder.extend([_Flatten(), BatchedLinear(flat_size, 2 * channels, gain=SILU_GAIN), nn.SiLU()])
    encoder.append(BatchedLinear(2 * channels, 2 * latents))
    decoder.extend([BatchedLinear(latents, 2 * channels, gain=SILU_GAIN), nn.SiLU()])
    decoder.extend([BatchedLinear(2 * channels, flat_size, gain=SILU_GAIN), _Unflatten(grid)])
    for outputs, inputs, stride in reversed(layers):
        layer_type = TransposedConvolution if stride == 2 else Convolution
        decoder.extend([_CoordinateEmbedding(inputs)] if stride == 2 else [])
        decoder.extend([nn.SiLU(), layer_type(inputs, outputs, 3, stride, SILU_GAIN)])
    decoder[-1] = TransposedConvolution(base_channels, shape[2], 3, 2, OUTPUT_GAIN)
    return encoder, decoder


def _create_large_networks(
    shape: tuple[int, ...], latents: int, channels: int, depth: int
) -> tuple[nn.Module, nn.Module]:
    grid = [math.ceil(size / 16) for size in shape[:2]]
    flat_size, encoder, decoder = channels * math.prod(grid), nn.Sequential(), nn.Sequential()
    for index, stride in enumerate((2, 1) * 4):
        encoder.append(Convolution(channels if index else shape[2], channels, 3, stride))
        encoder.extend(_create_activation(channels))
    encoder.insert(1, _CoordinateEmbedding(channels))
    encoder.extend(
        [_Flatten(), BatchedLinear(flat_size, 4 * channels), nn.LayerNorm(4 * channels), nn.SiLU()]
    )
    encoder.append(BatchedLinear(4 * channels, 2 * latents))
    decoder.extend([BatchedLinear(latents, 4 * channels), nn.LayerNorm(4 * channels), nn.SiLU()])
    decoder.extend([BatchedLinear(4 * channels, flat_size), _Unflatten(grid)])
    for _ in range(4):
        decoder.extend(
            [nn.Upsample(scale_factor=2, mode="bilinear"), _CoordinateEmbedding(channels)]
        )
        decoder.extend(_Residual(channels) for _ in range(depth))
    decoder.extend([*_create_activation(channels), Convolution(channels, channels, 1)])
    decoder.extend(
        [*_create_activation(channels), Convolution(channels, shape[2], 1, gain=OUTPUT_GAIN)]
    )
    return encoder, decoder


def _create_activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.SiLU()]


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = Convolution(channels, channels), Convolution(channels, channels)
        super().__init__(
            *_create_activation(channels), first, *_create_activation(channels), second
        )

    def forward(self, images: Tensor) -> Tensor:
        return images + super().forward(images)


class _CoordinateEmbedding(nn.Module):
    """Adds a learned linear map of each pixel's coordinates."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(0.3 * torch.randn(2, channels))

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (torch.linspace(-1, 1, n, device=images.device) for n in images.shape[2:])
        features = rows[:, None, None] * self.slopes[0] + columns[:, None] * self.slopes[1]
        return images + features[None].permute(0, 3, 1, 2)


class _Flatten(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


class _Unflatten(nn.Module):
    def __init__(self, grid: list[int]) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (*self.grid, -1)).permute(0, 3, 1, 2)
