"""Inference of small dense networks in one compiled call.

On a few rows, the overhead of each torch or NumPy operation exceeds its arithmetic.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.flows import Flow, Shear
from icitris_learn.nn.kernels import TILE_OUTPUTS, TILE_ROWS, Activation, run_layers
from icitris_learn.nn.layers import MLP
from icitris_learn.nn.transforms import Affine, Autoencoder, Transform

MAX_LAYER_INPUTS = 1024  # so that a tile's inputs stay in the L1 cache
MAX_WEIGHT_COUNT = 2**18  # of a transform; BLAS is faster on more


class CompiledNetwork:
    """Dense layers that read and write column ranges of one workspace, in float32.

    A row's result does not depend on the other rows. Every `weight` is (inputs + 1, outputs), with
    the bias in its last row, and is copied.

    Attributes:
        inputs: The columns that hold the network's inputs, minus `center`.
        outputs: The columns that a call returns: those of the last layer.
        layers: Each row holds the start and count of its inputs and of its outputs, its offset in
            `parameters`, and its activation. A row with an activation does nothing else.
    """

    def __init__(self, center: Tensor) -> None:
        self._center = center.numpy(force=True).astype(np.float32)
        self.layers, self.parameters = np.zeros((0, 6), np.int64), np.zeros(0, np.float32)
        self.column_count = len(center)
        self.inputs = self.outputs = range(len(center))

    def allocate_columns(self, count: int) -> range:
        """Return new columns, which are 0 at the start of each call."""
        start = self.column_count
        self.column_count += count + TILE_OUTPUTS - 1  # a tile may add zeros past the end
        return range(start, start + count)

    def add_layer(
        self,
        inputs: range,
        weight: Tensor,
        activation: Activation = Activation.IDENTITY,
        outputs: range | None = None,
    ) -> range:
        """Add the affine map of `inputs` to `outputs`, by default new columns, and return those."""
        if weight.shape[0] != len(inputs) + 1:  # the kernel checks no bounds
            raise ValueError(f"a weight of shape {weight.shape} cannot take {len(inputs)} inputs")
        self.outputs = outputs = outputs or self.allocate_columns(weight.shape[1])
        padded = np.pad(weight.numpy(force=True), [(0, 0), (0, -len(outputs) % TILE_OUTPUTS)])
        for start in range(0, len(inputs), MAX_LAYER_INPUTS):
            part = inputs[start : start + MAX_LAYER_INPUTS]
            layer = part.start, len(part), outputs.start, len(outputs), len(self.parameters), 0
            values = padded[-1] * (start == 0), padded[start : start + len(part)].T.ravel()
            self.layers = np.vstack([self.layers, layer])
            self.parameters = np.concatenate([self.parameters, *values], dtype=np.float32)
        if activation:
            self.add_activation(outputs, activation)
        return outputs

    def add_activation(self, columns: range, activation: Activation) -> None:
        layer = 0, 0, columns.start, len(columns), 0, activation
        self.layers = np.vstack([self.layers, layer])

    def add_mlp(self, inputs: range, weights: Sequence[Tensor], activation: Activation) -> range:
        """Add an `MLP`, given the weights of its first, second, last and skip layers."""
        first, second, last, skip = weights
        hidden = self.add_layer(self.add_layer(inputs, first, activation), second, activation)
        return self.add_layer(inputs, skip, outputs=self.add_layer(hidden, last))

    def __call__(self, rows: np.ndarray) -> NDArray[np.float32]:
        """Return (B, outputs) from (B, ...) rows of any numeric type."""
        dtype = np.uint8 if rows.dtype == np.uint8 else np.float32
        rows = np.ascontiguousarray(rows, dtype).reshape(len(rows), len(self._center))
        workspace = np.empty((TILE_ROWS, self.column_count), np.float32)
        results = np.empty((len(rows), len(self.outputs)), np.float32)
        arguments = self._center, self.layers, self.parameters, workspace, self.outputs.start
        run_layers(rows, *arguments, results)
        return results


@torch.no_grad()
def compile_suffix(transforms: Sequence[Transform]) -> tuple[int, CompiledNetwork]:
    """Return the index from which `transforms` are small and dense, and their network."""
    start = len(transforms)
    while start and _is_compilable(transforms[start - 1]):
        start -= 1
        if isinstance(first := transforms[start], PCAEncoder):
            center = first.mean  # it may be large, so it is subtracted before any product
            break
    else:
        center = torch.zeros(transforms[start - 1].output_count)
    network = CompiledNetwork(center)
    for transform in transforms[start:]:
        _add_transform(network, transform)
    return start, network


def _is_compilable(transform: Transform) -> bool:
    if type(transform) is PCAEncoder:
        return not transform.config["sparse"] and transform.weights.numel() <= MAX_WEIGHT_COUNT
    weight_count = sum(weight.numel() for weight in transform.state_dict().values())
    return (
        type(transform) in (Affine, Autoencoder, Flow, Shear) and weight_count <= MAX_WEIGHT_COUNT
    )


def _add_transform(network: CompiledNetwork, transform: Transform) -> None:
    inputs = network.outputs
    match transform:
        case PCAEncoder():
            network.add_layer(inputs, _append_bias(transform.weights))
        case Affine():
            bias = -transform.centre.double() @ transform.matrix.double()
            network.add_layer(inputs, _append_bias(transform.matrix, bias.float()))
        case Autoencoder():
            network.add_mlp(inputs, _get_weights(transform.encoder), Activation.RELU)
        case Flow():
            rotated = network.add_layer(inputs, transform.before.weight)
            hidden = network.add_layer(rotated, transform.hidden.weight, Activation.TANH)
            sums = network.add_layer(hidden, _append_bias(transform.outputs))
            network.add_layer(rotated, _append_bias(transform.compute_linear_part()), outputs=sums)
            network.add_layer(sums, transform.after.weight)
        case Shear():
            _add_shear(network, transform)


def _add_shear(network: CompiledNetwork, shear: Shear) -> None:
    """The latents' MLPs run side by side; only their second layers are applied one by one."""
    inputs, (first, second, last, skip) = network.outputs, _get_weights(shear.nets)
    input_mask, size = F.pad(shear.sees.mT, (0, 0, 0, 1), value=1), first.shape[2]
    first_hidden = network.add_layer(inputs, torch.hstack([*first * input_mask]), Activation.SILU)
    hidden = network.allocate_columns(len(first_hidden))
    for index, weight in enumerate(second):
        columns = slice(index * size, (index + 1) * size)
        network.add_layer(first_hidden[columns], weight, outputs=hidden[columns])
    network.add_activation(hidden, Activation.SILU)
    outputs = network.add_layer(
        hidden, -_append_bias(torch.block_diag(*last[:, :-1]), last[:, -1].T)
    )
    identity = torch.eye(len(inputs) + 1, len(inputs))
    network.add_layer(inputs, identity - torch.hstack([*skip * input_mask]), outputs=outputs)


def _get_weights(mlp: MLP) -> list[Tensor]:
    return [layer.weight for layer in (mlp.first, mlp.second, mlp.last, mlp.skip)]


def _append_bias(matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.vstack([matrix, matrix.new_zeros(matrix.shape[1]) if bias is None else bias])
