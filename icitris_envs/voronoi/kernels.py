"""Voronoi's compiled kernels: the mechanisms, the entangling flow and the rendering.

A network's layer is one array (inputs + 1, outputs) whose last row is the bias.
"""

import numpy as np
from numpy.typing import NDArray

from icitris_envs.jit import kernel

Array = NDArray[np.float32]
LIMIT = 7 * np.pi / 8  # of a factor and of a hue angle
HIDDEN_SIZE = 32
UNITS_PER_DIMENSION = 16
NEGATIVE_SLOPE = 0.1
ROOT_MEAN = 0.6
INTERVENTION_STD = 0.75


@kernel
def squash(raw: float) -> float:
    """Return the factor of the unbounded value `raw`: LIMIT · tanh(raw / 2)."""
    return LIMIT * (1 - 2 / (np.exp(raw) + 1))


@kernel
def _unsquash(factor: float) -> float:
    return np.log((LIMIT + factor) / (LIMIT - factor))


@kernel
def _apply_linear(inputs: Array, layers: Array, layer_index: int, outputs: Array) -> None:
    input_size, output_size = layers.shape[1] - 1, layers.shape[2]
    for o in range(output_size):
        outputs[o] = layers[layer_index, input_size, o]
    # Unrolled by four: otherwise loading and storing `outputs` dominates the time.
    for i in range(0, input_size - 3, 4):
        a, b, c, d = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        for o in range(output_size):
            outputs[o] += (a * layers[layer_index, i, o] + b * layers[layer_index, i + 1, o]) + (
                c * layers[layer_index, i + 2, o] + d * layers[layer_index, i + 3, o]
            )
    for i in range(input_size - input_size % 4, input_size):
        a = inputs[i]
        for o in range(output_size):
            outputs[o] += a * layers[layer_index, i, o]


@kernel
def _apply_leaky_relu(values: Array) -> None:
    for i in range(len(values)):
        values[i] = max(values[i], np.float32(NEGATIVE_SLOPE) * values[i])


@kernel
def _apply_silu(values: Array) -> None:
    """Apply x / (1 + exp(-x)) in place, within 2e-5. Unlike `exp`, the polynomial vectorizes."""
    one = np.float32(1)
    for i in range(len(values)):
        t = min(max(values[i], np.float32(-30)), np.float32(30)) * np.float32(-1 / 64)
        power = one + t * (
            one + t * (np.float32(1 / 2) + t * (np.float32(1 / 6) + t * np.float32(1 / 24)))
        )
        for _ in range(6):
            power *= power
        values[i] /= one + power


@kernel
def advance(
    factors: Array,
    targets: NDArray[np.bool_],
    values: Array | None,
    noise: NDArray[np.float64],
    order: NDArray[np.int64],
    is_root: NDArray[np.bool_],
    first: Array,
    second: Array,
    last: Array,
    noise_scale: float,
    softness: float,
    goal: int,
) -> NDArray[np.float64]:
    """Advance the (N, K) `factors` in place, and return the rewards. See `Mechanisms`."""
    variable_count = factors.shape[1]
    rewards = np.zeros(len(factors))
    inputs = np.empty(2 * variable_count, np.float32)
    first_hidden = np.empty(HIDDEN_SIZE, np.float32)
    second_hidden = np.empty(HIDDEN_SIZE, np.float32)
    for row in range(len(factors)):
        for k in range(variable_count):
            inputs[k], inputs[variable_count + k] = factors[row, k], 0
        for k in order:
            raw = ROOT_MEAN + noise[row, k]
            if not is_root[k] and (softness > 0 or not targets[row, k]):
                _apply_linear(inputs, first, k, first_hidden)
                _apply_leaky_relu(first_hidden)
                _apply_linear(first_hidden, second, k, second_hidden)
                _apply_leaky_relu(second_hidden)
                mean = last[k, HIDDEN_SIZE, 0]
                for i in range(HIDDEN_SIZE):
                    mean += second_hidden[i] * last[k, i, 0]
                raw = mean + noise_scale * noise[row, k]
            if targets[row, k]:
                if values is None:
                    intervention_value = (
                        INTERVENTION_STD * noise[row, variable_count + k] - ROOT_MEAN * is_root[k]
                    )
                else:
                    intervention_value = _unsquash(values[row, k])
                raw = intervention_value + softness * (raw - intervention_value)
            inputs[variable_count + k], factors[row, k] = raw, squash(raw)
        if not targets[row, goal]:
            rewards[row] = max(factors[row, goal], 0)
    return rewards


@kernel
def compute_flow_input(factors: Array) -> Array:
    result = np.empty_like(factors)
    for row in range(len(factors)):
        for k in range(factors.shape[1]):
            result[row, k] = _unsquash(min(max(factors[row, k], -0.99 * LIMIT), 0.99 * LIMIT)) / 2
    return result


@kernel
def apply_affine(points: Array, affine: Array, layer_index: int) -> Array:
    result, point = np.empty_like(points), np.empty(points.shape[1], np.float32)
    for row in range(len(points)):
        _apply_linear(points[row], affine, layer_index, point)
        for k in range(len(point)):
            result[row, k] = point[k]
    return result


@kernel
def apply_shift(points: Array, first: Array, second: Array, last: Array, layer_index: int) -> None:
    """Add a masked network's output to (N, K) points in place."""
    first_hidden = np.empty(first.shape[2], np.float32)
    second_hidden = np.empty(first.shape[2], np.float32)
    offsets = np.empty(last.shape[2], np.float32)
    for row in range(len(points)):
        _apply_linear(points[row], first, layer_index, first_hidden)
        _apply_silu(first_hidden)
        _apply_linear(first_hidden, second, layer_index, second_hidden)
        _apply_silu(second_hidden)
        _apply_linear(second_hidden, last, layer_index, offsets)
        for k in range(points.shape[1]):
            points[row, k] += offsets[k]


@kernel
def compute_hue_angles(
    factors: Array, affine: Array, first: Array, second: Array, last: Array
) -> Array:
    """Return the hue angles of (N, K) `factors`. The other arguments are the fields of `Flow`."""
    points = apply_affine(compute_flow_input(factors), affine, 0)
    for stage in range(len(first)):
        apply_shift(points, first, second, last, stage)
        points = apply_affine(points, affine, stage + 1)
    for row in range(len(points)):
        for k in range(points.shape[1]):
            points[row, k] = squash(points[row, k])
    return points


@kernel
def render_cells(angles: Array, blends: Array, pixels: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """Return (N, H · W · 3) pixels for (N, K) `angles`. The other arguments are a `Canvas`."""
    frames = np.empty((len(angles), 3 * len(pixels)), np.uint8)
    levels, mixed = np.empty(angles.shape[1], np.float32), np.empty(blends.shape[2], np.float32)
    palette = np.empty((3, len(mixed)), np.uint8)
    for row in range(len(angles)):
        for channel in range(3):
            for k in range(len(levels)):
                # A channel is 1 within 60° of its own hue, and 0 beyond 120°.
                hue_distance = abs(angles[row, k] * (3 / np.pi) - (2 * ((channel + 1) % 3) - 2))
                levels[k] = min(max(2 - min(hue_distance, 6 - hue_distance), 0), 1)
            _apply_linear(levels, blends, 0, mixed)
            for blend in range(len(mixed)):
                palette[channel, blend] = np.int32(mixed[blend] + np.float32(0.5))
        for pixel in range(len(pixels)):
            blend, start = pixels[pixel], np.uint64(3 * pixel)
            for channel in range(3):
                frames[row, start + np.uint64(channel)] = palette[channel, blend]
    return frames
