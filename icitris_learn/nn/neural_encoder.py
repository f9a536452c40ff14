"""The encoder that contrastive training fits end to end, with a decoder that is fitted later."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.nn.layers import BatchedLinear, Convolution, Function
from icitris_learn.nn.transforms import Encoder

# Stored models depend on these values; see `MODULE_TYPES`.
RESIZED_PIXEL_COUNT = 32 * 32
MIN_IMAGE_SIZE = 8
CHANNEL_COUNTS = 32, 32, 48
KEYPOINT_COUNT = 16


def supports_convolutions(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and min(shape[:2]) >= MIN_IMAGE_SIZE


def get_resized_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return (H, W, C) with about `RESIZED_PIXEL_COUNT` pixels. Small images keep their size."""
    scale = max(1, math.sqrt(shape[0] * shape[1] / RESIZED_PIXEL_COUNT))
    return *(max(MIN_IMAGE_SIZE, round(size / scale)) for size in shape[:2]), math.prod(shape[2:])


def _create_coordinates(height: int, width: int) -> Tensor:
    """Return (3, height * width): ones, and each position's row and column."""
    rows, columns = torch.meshgrid(
        torch.linspace(-1.5, 1.5, height), torch.linspace(-1.5, 1.5, width), indexing="ij"
    )
    return torch.stack([torch.ones_like(rows), rows, columns]).flatten(1)


class ImageStem(nn.Module):
    """From (B, H, W, C) images to (B, `output_count`) features, by three convolutions.

    Beside the last feature map it returns spatial moments and soft-argmax keypoints. They are
    linear in an object's position, so they generalize to positions that training rarely shows.
    """

    fine_coordinates: Tensor
    coarse_coordinates: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        first, second, third = CHANNEL_COUNTS
        self.patches = Convolution(shape[2], first, 6, 4, gain=1.4)
        self.mixing = BatchedLinear(first, second, gain=1.4)
        self.coarse = Convolution(second, third, 3, 2, gain=1.4)
        self.keypoints = BatchedLinear(second, KEYPOINT_COUNT, gain=0.6)
        self.patches.padding = 1
        fine_size = [size // 4 for size in shape[:2]]
        coarse_size = [(size + 1) // 2 for size in fine_size]
        self.register_buffer("fine_coordinates", _create_coordinates(*fine_size))
        self.register_buffer("coarse_coordinates", _create_coordinates(*coarse_size))
        self.output_count = 2 * KEYPOINT_COUNT + 3 * second + third * (3 + math.prod(coarse_size))

    def forward(self, images: Tensor) -> Tensor:
        # Every tensor stays channels-last: mixed layouts double the time on a CPU.
        patches = F.silu(self.patches(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        fine = F.silu(self.mixing(patches.flatten(0, 2)))
        maps = fine.unflatten(0, patches.shape[:3]).permute(0, 3, 1, 2)
        coarse = F.silu(self.coarse(maps).permute(0, 2, 3, 1)).flatten(1, 2)
        logits = 2 * self.keypoints(fine).unflatten(0, (len(images), -1))
        features = [
            2 * logits.mT.softmax(2) @ self.fine_coordinates[1:].T,
            _compute_moments(fine.unflatten(0, (len(images), -1)), self.fine_coordinates),
            _compute_moments(coarse, self.coarse_coordinates),
            0.5 * coarse,
        ]
        return torch.cat([feature.flatten(1) for feature in features], 1)


def _compute_moments(maps: Tensor, coordinates: Tensor) -> Tensor:
    weights = coordinates * (2 / maps.shape[1] ** 0.75)
    return torch.bmm(weights.expand(len(maps), -1, -1), maps)


class ResidualBlock(nn.Module):
    """A gated residual layer. Its products suit variables that act on each other's appearance."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.expand = BatchedLinear(size, 2 * size, gain=0.6)
        self.project = BatchedLinear(size, size, gain=0.2)

    def forward(self, inputs: Tensor) -> Tensor:
        gate, value = self.expand(F.layer_norm(inputs, inputs.shape[-1:])).chunk(2, -1)
        return inputs + self.project(F.silu(gate) * value)


class NeuralEncoder(Encoder):
    """From (B, values) flattened images or whitened vectors to (B, `outputs`) features, and back.

    Args:
        shape: Of one input. An image is resized and passes through an `ImageStem`.
        outputs: The feature count, which is also the hidden size.
        decoder_size: The hidden size of the decoder.

    Attributes:
        mean, std: The normalization of resized images.
        patterns: (decoder_size + 1, values), the decoder's last layer, with its bias.
    """

    mean: Tensor
    std: Tensor
    patterns: Tensor

    def __init__(self, shape: list[int], outputs: int, decoder_size: int) -> None:
        super().__init__(shape=shape, outputs=outputs, decoder_size=decoder_size)
        self.is_convolutional = len(shape) > 1
        input_shape = get_resized_shape(tuple(shape)) if self.is_convolutional else tuple(shape)
        stem = ImageStem(input_shape) if self.is_convolutional else nn.Identity()
        self.network = nn.Sequential(
            stem,
            BatchedLinear(getattr(stem, "output_count", shape[0]), outputs, gain=0.6),
            ResidualBlock(outputs),
            ResidualBlock(outputs),
        )
        self.decoder = nn.Sequential(
            BatchedLinear(outputs, decoder_size),
            nn.ReLU(),
            BatchedLinear(decoder_size, decoder_size),
            nn.ReLU(),
        )
        self.register_buffer("mean", torch.zeros(input_shape))
        self.register_buffer("std", torch.ones(()))
        self.register_buffer("patterns", torch.zeros(decoder_size + 1, math.prod(shape)))

    def resize(self, rows: Tensor) -> Tensor:
        if not self.is_convolutional:
            return rows
        images = rows.reshape(len(rows), *self.config["shape"][:2], -1).permute(0, 3, 1, 2)
        height, width, _ = self.mean.shape
        return F.adaptive_avg_pool2d(images, (height, width)).permute(0, 2, 3, 1)

    def preprocess(self, rows: Tensor) -> Tensor:
        """Return the inputs of `network`, which training caches."""
        return (self.resize(rows) - self.mean) / self.std

    def prepare_forward(self) -> Function:
        return lambda rows: self.network(self.preprocess(rows))

    def inverse(self, outputs: Tensor) -> Tensor:
        return torch.addmm(self.patterns[-1], self.decoder(outputs), self.patterns[:-1])
