"""The learned mechanisms under the final graphs."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.causal.mechanisms import Mechanisms
from icitris_learn.causal.priors import Prior
from icitris_learn.nn.transforms import SerializableModule

STATE_COUNT = 256
LIKELY_PAST_COUNT = 8
MIN_STD = 0.01
NEIGHBOR_COUNT = 8
BURN_IN_STEPS = 30


class Dynamics(SerializableModule):
    """p(z' | z, I) for B rows of M latents. Targets are (B, V) bool, over the V blocks.

    `targeted` tells which of a model's K variables have a block; the unassigned one comes last.
    With an `action_size`, the mechanisms also take this many features of an agent's own action.

    Attributes:
        entry: (inputs, M), from a model's latents to these. It selects and rotates the columns.
        parents: (V, 2V), as in a prior's mask.
        states: Simulated latents, for episodes to start from.
        interventions: Values that a target may give each block, with the most typical first.
        limits: (2, M) the range of the data.
    """

    block_indices: Tensor
    entry: Tensor
    parents: Tensor
    states: Tensor
    interventions: Tensor
    limits: Tensor

    def __init__(
        self,
        inputs: int,
        assignment: list[int],
        width: int,
        targeted: list[bool],
        action_size: int = 0,
    ) -> None:
        super().__init__(
            inputs=inputs,
            assignment=assignment,
            width=width,
            targeted=targeted,
            action_size=action_size,
        )
        latent_count, block_count = len(assignment), max(assignment) + 1
        # Its values determine shapes, so it must be readable under the meta device too.
        block_indices = torch.tensor(assignment, device="cpu")
        self.prior = Prior(
            block_indices, width, 2, torch.zeros(latent_count), action_size=action_size
        )
        self.register_buffer("block_indices", block_indices, persistent=False)
        self.register_buffer("entry", torch.eye(inputs, latent_count))
        self.register_buffer("parents", torch.zeros(block_count, 2 * block_count))
        self.register_buffer("states", torch.zeros(STATE_COUNT, latent_count))
        self.register_buffer("interventions", torch.zeros(STATE_COUNT, latent_count))
        self.register_buffer("limits", torch.zeros(2, latent_count))

    def synthesize_states(self, pools: Sequence[Tensor], target_rates: Tensor) -> None:
        """Set `interventions` and `states` so that neither holds the latents of a training frame.

        Each intervention is the mean of neighboring rows of its block's (N, D) pool, and the
        states end a simulation under the (K,) `target_rates`. All tensors are on the CPU.
        """
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            for block, pool in enumerate(pools):
                centers = pool[torch.randint(len(pool), (STATE_COUNT,), generator=generator)]
                count = min(NEIGHBOR_COUNT, len(pool))
                values = pool[torch.cdist(centers, pool).topk(count, largest=False).indices].mean(1)
                typical_first = torch.cdist(values, values).sum(1).argsort()
                self.states[:, self.block_indices == block] = values
                self.interventions[:, self.block_indices == block] = values[typical_first]
            mechanisms, states = self.mechanisms(), self.states.numpy()
            rates = F.pad(target_rates, (0, len(pools) - len(target_rates)))
            for _ in range(BURN_IN_STEPS):
                targets = torch.rand(STATE_COUNT, len(pools), generator=generator) < rates
                states = mechanisms.step(states, targets.numpy(), generator)
            self.states.copy_(torch.from_numpy(states))

    def behind(self, entry: Tensor) -> Dynamics:
        """A copy for a model whose latents, times `entry`, are the present model's."""
        copy = deepcopy(self)
        copy.entry, copy.config["inputs"] = entry @ self.entry, len(entry)
        return copy

    def of_blocks(self, targets: Tensor) -> Tensor:
        """(B, V) targets from (B, K). Those of variables without a block are dropped."""
        selected = targets[:, torch.tensor(self.config["targeted"])]
        return F.pad(selected, (0, len(self.parents) - selected.shape[1]))

    def log_prob(self, past: Tensor, present: Tensor, targets: Tensor) -> Tensor:
        """(B,): the log density of steps between a model's latents, under (B, K) targets."""
        targets = self.of_blocks(targets.float())
        past, present = past @ self.entry, present @ self.entry
        log_noise = torch.full_like(past[0], math.log(MIN_STD))
        return self.prior.log_prob(past, present, self.parents[:, None], targets, log_noise)

    def mechanisms(self) -> Mechanisms:
        """Return the compiled mechanisms of the current weights. Reuse them for many calls."""
        return Mechanisms(self.prior, self.parents, self.interventions, self.limits)

    def step(self, past: Tensor, targets: Tensor, generator: torch.Generator | None) -> Tensor:
        """`Mechanisms.step` for tensors."""
        return torch.from_numpy(self.mechanisms().step(past.numpy(), targets.numpy(), generator))

    def likely_pasts(self, present: Tensor) -> tuple[Tensor, Tensor]:
        """(B, P, M) pasts for each row, from itself and the stored states, and (B, P) weights."""
        pasts = torch.cat([present[:, None], self.states.expand(len(present), -1, -1)], 1)
        flat, repeated = pasts.flatten(0, 1), present.repeat_interleave(pasts.shape[1], 0)
        untargeted = torch.zeros(len(flat), len(self.parents))
        log_noise = torch.full_like(present[0], MIN_STD).log()
        losses = self.prior(flat, repeated, self.parents[:, None], untargeted, log_noise=log_noise)
        best = (-losses.sum(0)).view(pasts.shape[:2]).topk(LIKELY_PAST_COUNT)
        return pasts.take_along_dim(best.indices[..., None], 1), best.values.softmax(1)
