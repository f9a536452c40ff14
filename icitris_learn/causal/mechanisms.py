"""A trained prior under one fixed graph, evaluated block by block in causal order.

It is compiled, because on a single row the overhead of torch is many times the arithmetic.
"""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from icitris_learn.causal.priors import Prior
from icitris_learn.nn.compiled import CompiledNetwork
from icitris_learn.nn.kernels import Activation, sample_blocks


class Mechanism:
    """One untargeted block of `Prior.mixture`, with its (2V,) `parents` folded into the weights.

    Its inputs are the (B, M) past, the (B, M) present and any action features, side by side.

    Attributes:
        latent_indices: Of the block's D latents.
    """

    @torch.no_grad()
    def __init__(self, prior: Prior, block: int, parents: Tensor) -> None:
        indices = prior.slots[block, : int(prior.slot_mask[block].sum())]
        input_mask, nets = parents @ prior.input_expansion, prior.nets

        def mask_inputs(weight: Tensor) -> Tensor:
            sizes = [len(input_mask), len(parents), prior.action_size, 1]
            values, labels, actions, bias = weight.split(sizes)
            return torch.cat([values * input_mask[:, None], actions, parents @ labels + bias])

        def remove_padding(weight: Tensor) -> Tensor:
            return weight.unflatten(1, prior.shape)[..., : len(indices)].clone()

        last = remove_padding(nets.last.weight[block])
        skip = remove_padding(mask_inputs(nets.skip.weight[block]))
        skip[-1] += prior.output_offsets[block, ..., : len(indices), 0]
        if prior.persistence is not None:
            persistence = prior.persistence[indices] * parents[block]
            skip[indices, 0, :, torch.arange(len(indices))] += persistence[:, None]
        weights = mask_inputs(nets.first.weight[block]), nets.second.weight[block], last, skip
        self.network = network = CompiledNetwork(skip.new_zeros(len(skip) - 1))
        network.add_mlp(network.inputs, [weight.flatten(1) for weight in weights], Activation.SILU)
        self.block, self.latent_indices = block, indices.numpy()

    def compute_mixture(self, inputs: np.ndarray) -> np.ndarray:
        """Return (B, 3, 2, D): the means, log stds and logits of each latent's two Gaussians."""
        return self.network(inputs).reshape(len(inputs), 3, 2, len(self.latent_indices))

    def compute_mean(self, inputs: np.ndarray) -> np.ndarray:
        means, _, logits = self.compute_mixture(inputs).transpose(1, 2, 0, 3)
        return means[1] + expit(logits[0] - logits[1]) * (means[0] - means[1])


class Mechanisms:
    """Steps (B, M) latents under (B, V) bool targets. The constructor copies the weights.

    Args:
        prior: With two components.
        parents: (V, 2V), as in a prior's mask, without instantaneous cycles.
        interventions: (examples, M) values that each block was given by its target, typical first.
        limits: (2, M), to which every step is clipped.
    """

    def __init__(
        self, prior: Prior, parents: Tensor, interventions: Tensor, limits: Tensor
    ) -> None:
        self._interventions, self._limits = interventions.numpy(), limits.numpy()
        count, self._action_size = len(parents), prior.action_size
        paths = torch.linalg.matrix_power(parents[:, count:].double() + torch.eye(count), count)
        order = (paths > 0).sum(1).argsort().tolist()  # a child has more ancestors
        self._mechanisms = [Mechanism(prior, block, parents[block]) for block in order]
        networks = [mechanism.network for mechanism in self._mechanisms]
        offsets = np.cumsum([0, *(len(network.parameters) for network in networks[:-1])])
        columns = [(network.column_count, network.outputs.start) for network in networks]
        assignment = np.empty(limits.shape[1], np.int64)
        for mechanism in self._mechanisms:
            assignment[mechanism.latent_indices] = mechanism.block
        self._kernel_arguments = (
            np.column_stack([order, offsets, columns]),
            np.stack([network.layers for network in networks]),
            np.concatenate([network.parameters for network in networks]),
            assignment,
            self._limits,
            self._interventions,
        )

    def step(
        self,
        past: np.ndarray,
        targets: np.ndarray,
        generator: torch.Generator | None,
        actions: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return a sample of the next latents; without a generator, typical ones.

        Without the features of the `actions`, it averages over the actions of training.
        """
        shapes = (len(past), self._limits.shape[1]), (len(past), len(self._mechanisms))
        if (past.shape, targets.shape) != shapes:  # the kernel checks no bounds
            raise ValueError(f"`past` and `targets` must have the shapes {shapes}")
        examples, noise = np.zeros(targets.shape, np.int64), np.zeros(past.shape, np.float32)
        # A block's latents share the choice of component, so that they jump together.
        choices = np.empty(targets.shape, np.float32)
        if generator is None:
            choices.fill(0.5)
        else:
            torch.from_numpy(examples).random_(len(self._interventions), generator=generator)
            torch.from_numpy(choices).uniform_(generator=generator)
            torch.from_numpy(noise).normal_(generator=generator)
        inputs = self._join_inputs(past, None, actions)
        targets = np.ascontiguousarray(targets, bool)
        sample_blocks(inputs, *self._kernel_arguments, targets, examples, choices, noise)
        return inputs[:, past.shape[1] : 2 * past.shape[1]]

    def counterfactual(
        self, past: np.ndarray, present: np.ndarray, values: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Return `present`, had the targets been set to `values`. Other blocks keep their noise."""
        factual = self._join_inputs(past, present, None)
        modified = factual.copy()
        outcome = modified[:, past.shape[1] : 2 * past.shape[1]]
        for mechanism in self._mechanisms:
            indices, is_targeted = mechanism.latent_indices, targets[:, [mechanism.block]]
            shift = mechanism.compute_mean(modified) - mechanism.compute_mean(factual)
            shifted = present[:, indices] + shift
            outcome[:, indices] = np.where(is_targeted, values[:, indices], shifted)
        return outcome

    def _join_inputs(
        self, past: np.ndarray, present: np.ndarray | None, actions: np.ndarray | None
    ) -> np.ndarray:
        row_count, size = past.shape
        inputs = np.zeros((row_count, 2 * size + self._action_size), np.float32)
        inputs[:, :size] = past
        if present is not None:
            inputs[:, size : 2 * size] = present
        if actions is not None:
            inputs[:, 2 * size :] = actions
        return inputs
