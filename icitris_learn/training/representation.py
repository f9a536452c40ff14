"""The results of stages: transforms from observations, with their outputs for all frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor
from tqdm import tqdm

from icitris_learn.data import TransitionDataset, check_finite
from icitris_learn.errors import TrainingError
from icitris_learn.nn.transforms import Affine, Encoder, Transform, apply_in_chunks
from icitris_learn.training.loop import TrainingContext


@dataclass(frozen=True, eq=False)
class Encoding:
    """A sequence of transforms, of which the first is an `Encoder`, applied to a dataset.

    Attributes:
        transforms: From flattened observations to latents. Their inverses decode.
        latents: (N, M) for all frames of the dataset, on the training device.
        shared_depth: How many leading transforms do not depend on the method's prior, so that
            `Model.front_end` may pass them to another method.
    """

    transforms: tuple[Transform, ...]
    latents: Tensor
    shared_depth: int = 1

    @property
    def latent_count(self) -> int:
        return self.latents.shape[1]

    def append(self, *transforms: Transform) -> Self:
        """Return the encoding that continues with these trained `transforms`."""
        latents = self.latents
        for transform in transforms:
            latents = apply_in_chunks(transform, latents)
            if not latents.isfinite().all():
                raise TrainingError("the latents are no longer finite; try another seed")
        return replace(self, transforms=(*self.transforms, *transforms), latents=latents)

    def standardize(self, directions: Tensor | None = None) -> Self:
        """Append a projection on the columns of `directions`, scaled to mean 0 and std 1."""
        return self.append(Affine.create_standardizer(self.latents, directions))

    def mark_shared(self) -> Self:
        return replace(self, shared_depth=len(self.transforms))

    def assign_blocks(
        self, assignment: Tensor, order_matrix: Tensor | None = None, min_edge_gain: float = 0.0
    ) -> Representation:
        """Return the representation with these latents, standardized. No order is the default."""
        if order_matrix is None:
            order_matrix = assignment.new_zeros((int(assignment.max()) + 1,) * 2, dtype=torch.bool)
        result = self.standardize()
        return Representation(
            result.transforms,
            result.latents,
            result.shared_depth,
            assignment=assignment,
            order_matrix=order_matrix,
            min_edge_gain=min_edge_gain,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Representation(Encoding):
    """Standardized latents in V blocks: all that the graph and dynamics stages need.

    Attributes:
        assignment: (M,) each latent's block. The K targeted variables are 0 to K - 1, and K is the
            unassigned block, if there is one. No block is empty.
        order_matrix: (V, V) a guess of the causal order: `[i, j]` is true if i precedes j.
        min_edge_gain: The nats per transition that errors in these latents can give a false edge.
        has_converged: False if more discovery rounds may still add latents.
    """

    assignment: Tensor
    order_matrix: Tensor
    min_edge_gain: float = 0.0
    has_converged: bool = True


@torch.no_grad()
def encode_dataset(
    transforms: Sequence[Transform], dataset: TransitionDataset, context: TrainingContext
) -> Encoding:
    """Apply trained `transforms`, which are on the context's device, to all frames."""
    encoder, *others = transforms
    read, frame_count, start = cast(Encoder, encoder).reader(), dataset.frame_count, 0
    latents = torch.empty(frame_count, encoder.output_count, device=context.device)
    hidden = not context.show_progress
    with tqdm(desc="frames    ", total=frame_count, unit="frame", disable=hidden) as bar:
        for chunk in dataset.iterate_frames():
            latents[start : start + len(chunk)] = read(chunk)
            start += len(chunk)
            bar.update(len(chunk))
    check_finite(latents)
    return Encoding((encoder,), latents).append(*others)
