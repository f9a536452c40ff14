"""The random normalizing flow that entangles the Voronoi variables."""

from typing import NamedTuple

import numpy as np

from icitris_envs.voronoi import kernels
from icitris_envs.voronoi.kernels import UNITS_PER_DIMENSION, Array
from icitris_envs.voronoi.mechanisms import pack_layer

_SHIFT_COUNT = 2


class Flow(NamedTuple):
    """Three affine maps, and the layers of the two autoregressive shifts between them."""

    affine: Array
    first: Array
    second: Array
    last: Array


def build_flow(factors: Array, rng: np.random.Generator) -> Flow:
    """Sample a flow, and fit its standardization layers to the (N, K) `factors`."""
    variable_count = factors.shape[1]
    dimensions = np.arange(variable_count)
    units = dimensions.repeat(UNITS_PER_DIMENSION)
    first = _sample_masked_layers(dimensions[:, None] < units, 6, variable_count**-0.5, rng)
    second = _sample_masked_layers(units[:, None] <= units, 6, len(units) ** -0.5, rng)
    last = _sample_masked_layers(
        (units[:, None] <= dimensions) & (dimensions > 0), 3 * 0.2**2, 0, rng
    )
    rotation = np.linalg.qr(rng.standard_normal((variable_count, variable_count))).Q

    affine = np.empty((_SHIFT_COUNT + 1, variable_count + 1, variable_count), np.float32)
    points = kernels.compute_flow_input(factors)
    for stage, mixing in enumerate((np.eye(variable_count), rotation, np.eye(variable_count))):
        # The lower bound handles a variable that is constant when `noise_scale` is 0.
        weight = mixing / np.maximum(points.std(axis=0, dtype=float), 0.1)[:, None]
        affine[stage] = pack_layer(weight, -points.mean(axis=0, dtype=float) @ weight)
        if stage < _SHIFT_COUNT:
            points = kernels.apply_affine(points, affine, stage)
            kernels.apply_shift(points, first, second, last, stage)
    return Flow(affine, first, second, last)


def _sample_masked_layers(
    mask: np.ndarray, gain: float, bias: float, rng: np.random.Generator
) -> Array:
    """Return one layer per shift, with weights within ±√(`gain` / fan-in) where `mask` is true."""
    bound = mask * np.sqrt(gain / np.maximum(mask.sum(axis=0), 1))
    weight = rng.uniform(-1, 1, (_SHIFT_COUNT, *mask.shape)) * bound
    return pack_layer(weight, rng.uniform(-bias, bias, (_SHIFT_COUNT, mask.shape[1])))
