"""Transforms of stacked observations: each frame's latents, and the motion between them."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from icitris_learn.nn.layers import MLP, Function
from icitris_learn.nn.linalg import get_block_mask
from icitris_learn.nn.transforms import Encoder, Transform


class FrameStackEncoder(Encoder):
    """From (B, values) stacks to the latents of their `frame_count` newest frames, oldest first.

    Args:
        shape: Of one stack, whose last axis joins `stack` frames.
        frame_count: 1 or `stack`. With 1, the inverse repeats the newest frame.
        transforms: From one flattened frame to its latents.
    """

    def __init__(
        self, shape: Sequence[int], stack: int, frame_count: int, transforms: Sequence[Transform]
    ) -> None:
        super().__init__(
            shape=list(shape), stack=stack, frame_count=frame_count, transforms=list(transforms)
        )
        self.layers = nn.Sequential(*transforms)
        self.stack, self.frame_count = stack, frame_count
        self.pixel_count, self.channel_count = math.prod(shape[:-1]), shape[-1] // stack

    @property
    def output_count(self) -> int:
        return self.frame_count * self.config["transforms"][-1].output_count

    def _split_frames[T: (Tensor, np.ndarray)](self, stacks: T) -> list[T]:
        frames = stacks.reshape(len(stacks), self.pixel_count, self.stack, self.channel_count)
        return [frames[:, :, index] for index in range(self.stack - self.frame_count, self.stack)]

    def prepare_forward(self) -> Function:
        return lambda rows: torch.cat(
            [self.layers(frame.flatten(1)) for frame in self._split_frames(rows)], 1
        )

    def reader(self) -> Callable[[np.ndarray], Tensor]:
        read, others = cast(Encoder, self.layers[0]).reader(), self.layers[1:]
        shape = *self.config["shape"][:-1], self.channel_count
        return lambda stacks: torch.cat(
            [others(read(frame.reshape(-1, *shape))) for frame in self._split_frames(stacks)], 1
        )

    def inverse(self, outputs: Tensor) -> Tensor:
        values = outputs.reshape(len(outputs) * self.frame_count, -1)
        for transform in reversed(self.config["transforms"]):
            values = transform.inverse(values)
        frames = values.reshape(-1, self.frame_count, self.pixel_count, self.channel_count)
        return frames.expand(-1, self.stack, -1, -1).transpose(1, 2).flatten(1)


class MotionEncoder(Transform):
    """From the (B, stack × M) latents of a stack's frames to the newest ones and their velocities.

    A velocity is J(z) · Δz. It is linear in the change Δz, so it cannot copy an older frame.

    Args:
        assignment: (M,) the block of each frame's latents.
        velocity_count: D.

    Attributes:
        max_changes: (M,) a block that moves further has jumped. Its previous change stands in, or
            0 if the stack has none.
        gains: (M,) scale the changes; 0 for a latent that is ignored.
        selection: (M + D, `outputs`) selects and orders the newest latents and the velocities.
    """

    max_changes: Tensor
    gains: Tensor
    selection: Tensor

    def __init__(
        self, assignment: list[int], stack: int, velocity_count: int, outputs: int, width: int
    ) -> None:
        super().__init__(
            assignment=assignment,
            stack=stack,
            velocity_count=velocity_count,
            outputs=outputs,
            width=width,
        )
        self.latent_count = count = len(assignment)
        self.jacobians = MLP(count, width, count, velocity_count)
        self.decoder = MLP(outputs, 2 * width, stack * count)
        self.register_buffer("max_changes", torch.full((count,), 1e30))
        self.register_buffer("gains", torch.ones(count))
        self.register_buffer("selection", torch.eye(count + velocity_count, outputs))

    def measure_distances(self, changes: Tensor) -> Tensor:
        """Return, for each latent of the (..., M) `changes`, the norm of its block's change."""
        mask = get_block_mask(torch.tensor(self.config["assignment"], device=changes.device))
        return (changes.detach().square() @ (mask.T @ mask)).sqrt()

    def select_changes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, M) z and Δz of each block's newest change that is no jump."""
        frames = rows.unflatten(1, (-1, self.latent_count))
        changes = frames.diff(dim=1)
        is_smooth = self.measure_distances(changes) <= self.max_changes
        position, change = frames[:, -1], torch.zeros_like(frames[:, -1])
        for index in range(changes.shape[1]):
            position = frames[:, index + 1].where(is_smooth[:, index], position)
            change = changes[:, index].where(is_smooth[:, index], change)
        return position * (self.gains > 0), change * self.gains

    def prepare_forward(self) -> Function:
        compute_jacobians = self.jacobians.prepare_forward()

        def encode(rows: Tensor) -> Tensor:
            positions, changes = self.select_changes(rows)
            jacobians = compute_jacobians(positions.expand(self.config["velocity_count"], -1, -1))
            velocities = (jacobians * changes).sum(2).T
            return torch.cat([rows[:, -self.latent_count :], velocities], 1) @ self.selection

        return encode

    def inverse(self, outputs: Tensor) -> Tensor:
        return self.decoder(outputs)
