"""Whether a target makes some combination of the sensors independent of the previous observation.

That defines a perfect intervention. The test is linear, so it does not apply to images.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from icitris_learn.data import TransitionDataset
from icitris_learn.diagnostics.checks.traces import (
    NO_STEP,
    encode_frames,
    find_neighbors,
    find_onsets,
)
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.linalg import compute_covariance, compute_whitening, predict_linear

MAX_STEPS = 2000
MAX_VALUES = 2**22
MIN_STEPS = 60
MIN_STEPS_PER_COMPONENT = 10
MIN_PREDICTABILITY = 0.3
SIGNIFICANCE = 1e-3
RIDGE = 0.01  # of a direction's variance
CHANCE_PERSISTENCE = 0.05
MAX_PERFECT_PERSISTENCE = 0.08
MAX_EARLY_PERSISTENCE = 0.2
MIN_SOFT_PERSISTENCE = 0.3
MIN_IMPERFECT_PERSISTENCE = 0.5
MAX_GROWTH = 2.0  # with more, the target redraws something, and the mixture may be nonlinear


class Persistence(NamedTuple):
    """How some transitions differ from the untargeted ones.

    Attributes:
        fraction: The least fraction of its predictable variance that any direction keeps.
        lower_bound: The same, less what a regression on so few rows predicts by chance.
        growth: The largest factor by which any direction's residual variance grows.
    """

    fraction: float
    lower_bound: float
    growth: float


def revise_kinds(kinds: np.ndarray, data: TransitionDataset, encoder: PCAEncoder) -> np.ndarray:
    """Return the `kinds` of finding of the targeted variables, corrected by their persistence."""
    kinds, rng = kinds.copy(), np.random.default_rng(0)
    earlier, later = find_neighbors(data)
    max_count = min(MAX_STEPS, MAX_VALUES // math.prod(data.observation_shape))

    def sample_pairs(steps: np.ndarray) -> Tensor:
        steps = rng.permutation(steps[steps != NO_STEP])[:max_count]
        return encode_frames(data, encoder, np.stack([data.before[steps], data.after[steps]]))

    for index, variable in enumerate(data.targeted):
        column = data.targets[:, variable]
        onsets, others = find_onsets(column, earlier), np.flatnonzero(~column)
        lags = earlier[onsets], onsets, later[onsets]
        count = min(max_count, len(others), *((steps != NO_STEP).sum() for steps in lags))
        if count < max(MIN_STEPS, MIN_STEPS_PER_COMPONENT * encoder.output_count):
            continue
        untargeted = sample_pairs(others)
        previous, own, following = (_measure_persistence(sample_pairs(s), untargeted) for s in lags)
        is_accepted = kinds[index] in ("", "reactive_targets")
        if own.fraction < MAX_PERFECT_PERSISTENCE:
            # A reset to a constant changes the residuals little, so its z-scores mislead.
            if previous.fraction > max(2 * own.fraction, CHANCE_PERSISTENCE) and not is_accepted:
                kinds[index] = ""
        elif own.lower_bound < MIN_SOFT_PERSISTENCE:
            continue
        elif following.fraction < min(MAX_EARLY_PERSISTENCE, own.fraction / 3, previous.fraction):
            kinds[index] = "early_targets"
        # A variable that the past never predicts has no persistence to lose.
        elif is_accepted and _count_predictable_directions(untargeted) >= len(kinds):
            is_imperfect = own.lower_bound > MIN_IMPERFECT_PERSISTENCE and own.growth < MAX_GROWTH
            kinds[index] = "imperfect_targets" if is_imperfect else "soft_targets"
    return kinds


def _measure_persistence(pairs: Tensor, untargeted: Tensor) -> Persistence:
    """Compare (2, N, C) components before and after some transitions with the `untargeted` ones."""
    before, ridge = pairs[0], RIDGE * compute_covariance(untargeted[1])
    predicted, residual = _split_covariance(pairs)
    # Evaluated on the same rows, since a policy may select a narrow range of states.
    expected = compute_covariance(predict_linear(untargeted[0], untargeted[1], before))
    fraction = _compute_ratios(predicted + ridge, expected + ridge)[0]
    untargeted_residual = _split_covariance(untargeted)[1]
    chance = chdtri(before.shape[1], SIGNIFICANCE) / len(before) * (residual - untargeted_residual)
    lower_bound = _compute_ratios(predicted - chance + ridge, expected + ridge)[0]
    growth = _compute_ratios(residual + ridge, untargeted_residual + ridge)[-1]
    return Persistence(fraction.item(), lower_bound.item(), growth.item())


def _count_predictable_directions(pairs: Tensor) -> int:
    predicted, residual = _split_covariance(pairs)
    return int((_compute_ratios(predicted, predicted + residual) > MIN_PREDICTABILITY).sum())


def _split_covariance(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the covariances of the linear prediction of `pairs[1]`, and of its residuals."""
    before, after = pairs
    prediction = predict_linear(before, after, before)
    return compute_covariance(prediction), compute_covariance(after - prediction)


def _compute_ratios(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the generalized eigenvalues of two covariances, in ascending order."""
    whitening = compute_whitening(denominator)
    return torch.linalg.eigvalsh(whitening.T @ numerator @ whitening)
