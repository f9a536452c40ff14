"""Mechanisms of the held-out scenes, each a departure from `generator.apply_mechanism`.

All have its signature. `previous` is (N, dimension) and `parent_input` is (N, 1).
"""

import numpy as np

from icitris_learn.benchmark.scenes.generator import (
    MECHANISM_NOISE_STD,
    Variable,
    apply_mechanism,
)


def apply_heavy_tailed_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Continuous variables have Student's t noise with 3 degrees of freedom."""
    if variable.kind != "continuous":
        return apply_mechanism(variable, previous, parent_input, self_weight, rng)
    return self_weight * previous + parent_input + 0.2 * rng.standard_t(3, previous.shape)


def apply_cyclic_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Classes and angles advance around a cycle, at a rate that the parents modulate."""
    if variable.kind == "categorical":
        probability = np.clip(0.3 + 0.6 * parent_input, 0.03, 0.97)
        return (previous + (rng.random(previous.shape) < probability)) % variable.size
    drift = 0.6 if variable.kind == "angle" else 0.0
    return apply_mechanism(variable, previous, parent_input + drift, self_weight, rng)


def apply_bistable_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Continuous variables have two attractors, and angles one at 0."""
    if variable.kind == "continuous":
        previous = 0.4 * previous + 0.7 * np.tanh(2.5 * previous)
    elif variable.kind == "angle":
        previous = previous - 0.25 * np.sin(previous)
    return apply_mechanism(variable, previous, parent_input, self_weight, rng)


def apply_heteroscedastic_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The parents set both the mean and the scale of a continuous variable's skewed noise."""
    if variable.kind != "continuous":
        return apply_mechanism(variable, previous, parent_input, self_weight, rng)
    noise = (rng.gamma(4, size=previous.shape) - 4) / 2
    scale = MECHANISM_NOISE_STD * np.exp(1.2 * parent_input)
    return self_weight * previous + 0.7 * parent_input + scale * noise


def apply_rotating_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Two-dimensional variables rotate about the origin, at a rate that the parents modulate."""
    if variable.dimension == 2:
        angle = 0.5 + parent_input
        previous = np.cos(angle) * previous + np.sin(angle) * previous[:, ::-1] * [-1, 1]
    return apply_mechanism(variable, previous, parent_input, self_weight, rng)


def apply_multiplicative_mechanism(
    variable: Variable,
    previous: np.ndarray,
    parent_input: np.ndarray,
    self_weight: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The parents also scale the previous state of a continuous variable."""
    if variable.kind == "continuous":
        previous = previous * (0.7 + 0.3 * np.tanh(3 * parent_input))
    return apply_mechanism(variable, previous, parent_input, self_weight, rng)
