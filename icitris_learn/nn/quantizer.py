"""The transform that replaces each categorical block by the center of its class."""

from collections.abc import Sequence

import torch
from torch import Tensor

from icitris_learn.nn.layers import Function
from icitris_learn.nn.transforms import Transform


class BlockQuantizer(Transform):
    """Each of G blocks takes the center that belongs to its nearest prototype.

    Attributes:
        mask: (G, 1, M) the latents of each block. All others pass through.
        prototypes, centers: (G, P, M), with zeros outside the block. Repeated rows pad them.
    """

    mask: Tensor
    prototypes: Tensor
    centers: Tensor

    def __init__(self, latent_count: int, block_count: int, prototype_count: int) -> None:
        super().__init__(
            latent_count=latent_count, block_count=block_count, prototype_count=prototype_count
        )
        self.register_buffer("mask", torch.zeros(block_count, 1, latent_count))
        self.register_buffer("prototypes", torch.zeros(block_count, prototype_count, latent_count))
        self.register_buffer("centers", torch.zeros_like(self.prototypes))

    @classmethod
    def create(cls, blocks: Sequence[tuple[Tensor, Tensor, Tensor]]) -> BlockQuantizer:
        """Each block is an (M,) mask of its D latents, and (P, D) prototypes and centers."""
        count = max(len(prototypes) for _, prototypes, _ in blocks)
        quantizer = cls(len(blocks[0][0]), len(blocks), count)
        for index, (mask, prototypes, centers) in enumerate(blocks):
            rows = torch.arange(count, device=mask.device) % len(prototypes)
            quantizer.mask[index, 0] = mask
            quantizer.prototypes[index][:, mask] = prototypes[rows]
            quantizer.centers[index][:, mask] = centers[rows]
        return quantizer

    @property
    def output_count(self) -> int:
        return self.config["latent_count"]

    def prepare_forward(self) -> Function:
        biases, passed = -0.5 * self.prototypes.square().sum(2)[:, None], 1 - self.mask.sum(0)

        def quantize(latents: Tensor) -> Tensor:
            nearest = (latents @ self.prototypes.mT + biases).argmax(2, keepdim=True)
            return latents * passed + self.centers.take_along_dim(nearest, 1).sum(0)

        return quantize

    def inverse(self, outputs: Tensor) -> Tensor:
        return outputs
