"""The random networks that compute the conditional mean of each Voronoi variable."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from icitris_envs.voronoi import kernels
from icitris_envs.voronoi.graphs import Graph, get_causal_order
from icitris_envs.voronoi.kernels import HIDDEN_SIZE, LIMIT, NEGATIVE_SLOPE, ROOT_MEAN, Array

CALIBRATION_STATE_COUNT = 10_000
_ROLLOUT_STEPS = 4


class Mechanisms(NamedTuple):
    """One network for each variable, with its normalization folded into the weights.

    Its inputs are the previous step's K factors, then this step's K raw values. Only parents have
    nonzero weights.
    """

    order: NDArray[np.int64]
    is_root: NDArray[np.bool_]
    first: Array
    second: Array
    last: Array


def sample_squashed_normal(
    shape: tuple[int, ...], rng: np.random.Generator, std: float = 1
) -> Array:
    """Return factors whose raw values are sampled from N(0, `std`²)."""
    return (LIMIT * np.tanh(rng.normal(0, std / 2, shape))).astype(np.float32)


def build_mechanisms(
    instant: Graph, temporal: Graph, noise_scale: float, rng: np.random.Generator
) -> Mechanisms:
    """Sample the networks, and calibrate each output to about zero mean and unit variance."""
    variable_count, parents = len(instant), np.vstack([temporal, instant]).T
    order, is_root = np.array(get_causal_order(instant)), parents.sum(axis=1) == 0
    sizes = [(2 * variable_count, HIDDEN_SIZE), (HIDDEN_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE, 1)]
    weights = [
        rng.uniform(-1, 1, (variable_count, inputs, outputs)) * np.sqrt(6 / (1.01 * inputs))
        for inputs, outputs in sizes
    ]
    weights[0] *= parents[:, :, None]
    # A bias before a normalization cancels, so only the shift after it is sampled.
    shifts = [
        *rng.uniform(-0.2, 0.2, (2, variable_count, HIDDEN_SIZE)),
        np.zeros((variable_count, 1)),
    ]
    means, variances = ([np.zeros_like(shift) for shift in shifts] for _ in range(2))

    factors = sample_squashed_normal((CALIBRATION_STATE_COUNT, variable_count), rng, std=1.5)
    for step in range(_ROLLOUT_STEPS):
        # The weight of this step in a running average with momentum 0.5 over many rollouts.
        step_weight = 2**step / (2**_ROLLOUT_STEPS - 1)
        is_resampled = rng.random(factors.shape) < 0.15
        factors = np.where(is_resampled, sample_squashed_normal(factors.shape, rng), factors)
        inputs = np.hstack([factors, np.zeros(factors.shape)])
        for k in order:
            values = inputs
            for layer in range(len(sizes)):
                activations = np.maximum(values, NEGATIVE_SLOPE * values) if layer else values
                values = activations @ weights[layer][k]
                mean, variance = values.mean(axis=0), values.var(axis=0)
                means[layer][k] += step_weight * mean
                variances[layer][k] += step_weight * variance
                values = (values - mean) / np.sqrt(variance + 1e-5) + shifts[layer][k]
            noise = rng.standard_normal(len(inputs))
            raw = ROOT_MEAN + noise if is_root[k] else values[:, 0] + noise_scale * noise
            inputs[:, variable_count + k] = raw
        factors = LIMIT * np.tanh(inputs[:, variable_count:] / 2)

    layers = []
    for weight, shift, mean, variance in zip(weights, shifts, means, variances, strict=True):
        gain = 1 / np.sqrt(variance + 1e-5)
        layers.append(pack_layer(weight * gain[:, None], shift - mean * gain))
    return Mechanisms(order, is_root, *layers)


def sample_observational_states(
    mechanisms: Mechanisms, noise_scale: float, rng: np.random.Generator
) -> Array:
    """Return factors after a short rollout without interventions."""
    variable_count = len(mechanisms.order)
    factors = sample_squashed_normal((CALIBRATION_STATE_COUNT, variable_count), rng, std=1.5)
    no_targets = np.zeros(factors.shape, bool)
    for _ in range(_ROLLOUT_STEPS + 1):
        noise = rng.standard_normal((len(factors), 2 * variable_count))
        kernels.advance(factors, no_targets, None, noise, *mechanisms, noise_scale, 0.0, 0)
    return factors


def pack_layer(weight: np.ndarray, bias: np.ndarray) -> Array:
    """Pack `weight` (..., inputs, outputs) and `bias` (..., outputs) into the kernels' layout."""
    return np.ascontiguousarray(np.concatenate([weight, bias[..., None, :]], axis=-2), np.float32)
