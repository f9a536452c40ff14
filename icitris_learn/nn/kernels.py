"""The numba kernels of small dense networks, and of sampling from their mixtures.

They check no bounds. They share a file because numba's cache watches only the caller's file.
"""

import math
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from icitris_envs.jit import inlined_kernel, kernel

# The accumulators of a tile fill twelve vector registers.
TILE_ROWS = 4
TILE_OUTPUTS = 3
TANH_TERM_COUNT = 14
TANH_LIMIT = 9.0  # beyond it, float32 rounds tanh to 1


class Activation(IntEnum):
    IDENTITY = 0
    RELU = 1
    SILU = 2
    TANH = 3


@kernel
def run_layers(
    rows: Any, center: Any, layers: Any, parameters: Any, workspace: Any, start: int, results: Any
) -> None:
    """Write the workspace's columns from `start` into `results`; see `CompiledNetwork`."""
    for first_row in range(0, len(rows), TILE_ROWS):
        for row in range(TILE_ROWS):  # the last tile repeats its last row
            source, target = rows[min(first_row + row, len(rows) - 1)], workspace[row]
            for column in range(len(center)):
                target[column] = np.float32(source[column]) - center[column]
            target[len(center) :].fill(0)
        for index in range(len(layers)):
            input_start, input_count, output_start, output_count, offset, activation = layers[index]
            if activation == Activation.IDENTITY:
                _add_products(
                    workspace,
                    input_start,
                    input_count,
                    output_start,
                    output_count,
                    parameters[offset:],
                )
            else:
                for row in range(TILE_ROWS):
                    values = workspace[row, output_start : output_start + output_count]
                    _apply_activation(values, activation)
        for row in range(min(TILE_ROWS, len(rows) - first_row)):
            for column in range(results.shape[1]):
                results[first_row + row, column] = workspace[row, start + column]


@partial(kernel, fastmath={"contract", "reassoc"})  # reordered sums can use vector instructions
def _add_products(
    workspace: Any,
    input_start: int,
    input_count: int,
    output_start: int,
    output_count: int,
    parameters: Any,
) -> None:
    """`parameters` start with the padded biases, and then each output's weights."""
    inputs = slice(input_start, None)
    a = workspace[0, inputs]
    b = workspace[1, inputs]
    c = workspace[2, inputs]
    d = workspace[3, inputs]
    padded_count = output_count + -output_count % TILE_OUTPUTS
    for output in range(0, padded_count, TILE_OUTPUTS):
        x = parameters[padded_count + output * input_count :]
        y, z = x[input_count:], x[2 * input_count :]
        ax = bx = cx = dx = parameters[output]
        ay = by = cy = dy = parameters[output + 1]
        az = bz = cz = dz = parameters[output + 2]
        for i in range(input_count):
            ax, ay, az = ax + a[i] * x[i], ay + a[i] * y[i], az + a[i] * z[i]
            bx, by, bz = bx + b[i] * x[i], by + b[i] * y[i], bz + b[i] * z[i]
            cx, cy, cz = cx + c[i] * x[i], cy + c[i] * y[i], cz + c[i] * z[i]
            dx, dy, dz = dx + d[i] * x[i], dy + d[i] * y[i], dz + d[i] * z[i]
        sums = (ax, ay, az), (bx, by, bz), (cx, cy, cz), (dx, dy, dz)
        for row in range(TILE_ROWS):
            for column in range(TILE_OUTPUTS):
                workspace[row, np.uint64(output_start + output + column)] += sums[row][column]


@inlined_kernel
def _apply_activation(values: Any, activation: int) -> None:
    if activation == Activation.RELU:
        for index in range(len(values)):
            values[index] = max(values[index], np.float32(0))
    elif activation == Activation.SILU:
        for index in range(len(values)):
            half = np.float32(0.5) * values[index]
            is_saturated = half < -TANH_LIMIT  # where the rounding error would grow with the input
            values[index] = np.float32(0) if is_saturated else half + half * _compute_tanh(half)
    else:
        for index in range(len(values)):
            values[index] = _compute_tanh(values[index])


@inlined_kernel
def _compute_tanh(x: Any) -> Any:
    """Lambert's continued fraction x / (1 + x² / (3 + ...)); libm's tanh is not vectorized."""
    x = min(max(x, np.float32(-TANH_LIMIT)), np.float32(TANH_LIMIT))
    numerator, denominator = np.float32(2 * TANH_TERM_COUNT + 1), np.float32(1)
    for index in range(TANH_TERM_COUNT):
        odd = np.float32(2 * (TANH_TERM_COUNT - index) - 1)
        numerator, denominator = odd * numerator + x * x * denominator, numerator
    return x * denominator / numerator


@kernel
def sample_blocks(
    inputs: Any,
    blocks: Any,
    layers: Any,
    parameters: Any,
    assignment: Any,
    limits: Any,
    interventions: Any,
    targets: Any,
    examples: Any,
    choices: Any,
    noise: Any,
) -> None:
    """Write the present latents into `inputs`, block by block; see `Mechanisms`.

    A row of `blocks` holds a block's index, and its network's parameter offset, column count and
    first output column. The narrower Gaussian is sampled where its weight exceeds `choices`.
    """
    center = np.zeros(inputs.shape[1], np.float32)
    for position in range(len(blocks)):
        block, offset, column_count, start = blocks[position]
        indices = np.flatnonzero(assignment == block)
        workspace = np.empty((TILE_ROWS, column_count), np.float32)
        outputs = np.empty((len(inputs), 6 * len(indices)), np.float32)
        run_layers(inputs, center, layers[position], parameters[offset:], workspace, start, outputs)
        mixture = outputs.reshape(len(inputs), 3, 2, len(indices))
        for row in range(len(inputs)):
            for slot, index in enumerate(indices):
                if targets[row, block]:
                    value = interventions[examples[row, block], index]
                else:
                    narrow = int(mixture[row, 1, 0, slot] >= mixture[row, 1, 1, slot])
                    log_odds = mixture[row, 2, narrow, slot] - mixture[row, 2, 1 - narrow, slot]
                    is_narrow = 1 / (1 + math.exp(-log_odds)) > choices[row, block]
                    component = narrow if is_narrow else 1 - narrow
                    std = math.exp(mixture[row, 1, component, slot])
                    value = mixture[row, 0, component, slot] + std * noise[row, index]
                    value = min(max(value, limits[0, index]), limits[1, index])
                inputs[row, len(assignment) + index] = value
