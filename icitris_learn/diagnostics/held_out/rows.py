"""Transitions as the tests take them: in the latents and blocks of a model's mechanisms."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.training.loop import TrainingContext
from icitris_learn.validation import LatentTransitions


class Rows(NamedTuple):
    """(T, M) latents before and after each transition, and (T, V) targets as 0 or 1."""

    past: Tensor
    present: Tensor
    targets: Tensor

    @classmethod
    def create(
        cls, steps: LatentTransitions, dynamics: Dynamics, projection: Tensor | None = None
    ) -> Rows:
        """Project the latents first, by default as the mechanisms do, which drops any padding."""
        latents = torch.tensor(steps.latents)
        latents = latents @ (dynamics.entry if projection is None else projection)
        targets = dynamics.of_blocks(torch.tensor(steps.targets).float())
        return cls(latents[torch.tensor(steps.before)], latents[torch.tensor(steps.after)], targets)

    def join_frames(self) -> Tensor:
        """Return (T, 2M), in the order of a parent mask."""
        return torch.cat([self.past, self.present], 1)


class BlockRows(NamedTuple):
    """One encoder's rows, and the (M,) block of each latent."""

    training: Rows
    held_out: Rows
    assignment: Tensor


class Sample(NamedTuple):
    """The tests' networks are fitted on `training` rows, and scored on `held_out` ones.

    Attributes:
        variable_count: The blocks that belong to a variable; any other is the unassigned one.
        probe: The same transitions in the latents of an independent encoder, if there is one.
    """

    training: Rows
    held_out: Rows
    dynamics: Dynamics
    variable_count: int
    context: TrainingContext
    probe: BlockRows | None = None

    @property
    def block_mask(self) -> Tensor:
        """(V, M) bool: the latents of each block."""
        return F.one_hot(self.dynamics.block_indices).T > 0

    def get_blocks(self) -> BlockRows:
        return BlockRows(self.training, self.held_out, self.dynamics.block_indices)

    def get_targeted_rows(self) -> list[Tensor]:
        """Return the training rows that target each variable, or all rows if there are none."""
        columns = self.training.targets.T[: self.variable_count] > 0
        return [(column | ~column.any()).nonzero()[:, 0] for column in columns]

    def get_target_masks(self) -> Tensor:
        """Return (K, T) bool: the held-out rows that target each variable."""
        return self.held_out.targets.T[: self.variable_count] > 0

    def get_latent_mask(self, blocks: Tensor) -> Tensor:
        """Return (..., M) from a (..., V) mask of blocks."""
        return blocks[..., self.dynamics.block_indices]

    def get_instant_graph(self) -> Tensor:
        """Return (V, V) bool, as [cause, effect]."""
        return self.dynamics.parents[:, len(self.dynamics.parents) :].T > 0

    def get_descendants(self) -> Tensor:
        """Return (V, V) bool: each block with its instantaneous descendants."""
        step = self.get_instant_graph() | torch.eye(len(self.block_mask), dtype=torch.bool)
        return torch.linalg.matrix_power(step.double(), len(step)) > 0
