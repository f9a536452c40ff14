"""One step of Causal3DIdent: each factor moves halfway to a goal that its parents set."""

import math

import numpy as np
from numpy.typing import NDArray

from icitris_envs.jit import kernel

X, Y, Z, ALPHA, BETA, SPOT_ANGLE, OBJECT_HUE, SPOT_HUE, BACK_HUE, SHAPE = range(10)
# A topological order.
_CAUSAL_ORDER = SHAPE, BACK_HUE, SPOT_HUE, OBJECT_HUE, ALPHA, BETA, X, Y, Z, SPOT_ANGLE
_ANGLE_STD, _POSITION_STD, _SHAPE_RESAMPLE_PROBABILITY = 0.15, 0.1, 0.05
_HARE, _DRAGON = 2, 4
# Object hues by shape, in turns. Those of the hare and the dragon add to the lights' mean hue.
_SHAPE_HUES = 0.0, 0.2, 0.0, 0.4, 0.5, 0.6, 0.8

# Columns of a step's noise. The first ten uniform samples are intervention values. Each factor
# except the shape has one normal sample, and each position has more for rejection sampling.
_RESAMPLE_NOISE, _NEW_SHAPE_NOISE, _SOFT_SHAPE_NOISE, UNIFORM_COUNT = range(10, 14)
_RETRY_COUNT = 3  # a sample is rejected with probability 1/160 at most, so all four with 10⁻⁹
NORMAL_COUNT = SHAPE + 3 * _RETRY_COUNT


@kernel
def advance(
    factors: NDArray[np.float32],
    targeted: NDArray[np.bool_],
    values: NDArray[np.float32] | None,
    noise: NDArray[np.float64],
    softness: float,
    limit: float,
) -> None:
    """Advance (N, 10) `factors` in place. `targeted` is per column; `limit` bounds positions."""
    for index in range(len(factors)):
        row, samples = factors[index], noise[index]
        for column in _CAUSAL_ORDER:
            value = _compute_observational_value(row, column, samples, limit)
            if targeted[index, column]:
                if values is None:
                    intervened = _scale_uniform(column, samples[column], limit)
                else:
                    # Blending -0 would leak the observational value's sign, which affects atan2.
                    intervened = np.float64(values[index, column]) + 0.0
                value = _blend_values(column, intervened, value, softness, samples)
            row[column] = value if column <= Z or column == SHAPE else _wrap_angle(value)


@kernel
def _compute_observational_value(
    row: NDArray[np.float32], column: int, samples: np.ndarray, limit: float
) -> float:
    """Return the next value of `column` without intervention. Its parents in `row` are updated."""
    previous = np.float64(row[column])
    if column == SHAPE:
        if samples[_RESAMPLE_NOISE] < _SHAPE_RESAMPLE_PROBABILITY:
            return _scale_uniform(SHAPE, samples[_NEW_SHAPE_NOISE], limit)
        return np.rint(previous)
    normal = samples[UNIFORM_COUNT + column]
    if column > Z:
        offset = _get_angle_offset(previous, _compute_goal(row, column))
        return previous + offset / 2 + _ANGLE_STD * normal
    mean = (previous + _compute_goal(row, column)) / 2
    for retry in range(_RETRY_COUNT):
        if abs(mean + _POSITION_STD * normal) > limit:
            normal = samples[UNIFORM_COUNT + SHAPE + _RETRY_COUNT * column + retry]
    return min(max(mean + _POSITION_STD * normal, -limit), limit)


@kernel
def _compute_goal(row: NDArray[np.float32], column: int) -> float:
    back_hue, spot_hue = np.float64(row[BACK_HUE]), np.float64(row[SPOT_HUE])
    if column in (BACK_HUE, ALPHA):
        return back_hue
    if column == SPOT_HUE:
        return math.tau - back_hue
    if column == OBJECT_HUE:
        shape = int(row[SHAPE])
        mean_hue = 0.0
        if shape in (_HARE, _DRAGON):
            mean_hue = back_hue + _get_angle_offset(back_hue, spot_hue) / 2
        return mean_hue + math.tau * _SHAPE_HUES[shape]
    if column == BETA:
        return row[OBJECT_HUE]
    if column == SPOT_ANGLE:
        return math.atan2(row[X], row[Y])
    if column == Z:
        return 1.5 * math.cos(row[ALPHA])
    return 1.5 * math.sin(row[BETA if column == X else ALPHA])


@kernel
def _scale_uniform(column: int, sample: float, limit: float) -> float:
    if column == SHAPE:
        return np.floor(sample * len(_SHAPE_HUES))
    return limit * (2 * sample - 1) if column <= Z else math.tau * sample


@kernel
def _blend_values(
    column: int, intervened: float, observational: float, softness: float, samples: np.ndarray
) -> float:
    if column == SHAPE:  # shapes cannot be interpolated
        return observational if samples[_SOFT_SHAPE_NOISE] < softness else np.rint(intervened)
    return intervened + softness * (
        observational - intervened if column <= Z else _get_angle_offset(intervened, observational)
    )


@kernel
def _get_angle_offset(start: float, end: float) -> float:
    """Return the signed shortest angle from `start` to `end`."""
    return (end - start + math.pi) % math.tau - math.pi


@kernel
def _wrap_angle(angle: float) -> float:
    """Return `angle` in [0, 2π), even after rounding to float32."""
    wrapped = np.float64(np.float32(angle % math.tau))
    return wrapped if wrapped < math.tau else 0.0
