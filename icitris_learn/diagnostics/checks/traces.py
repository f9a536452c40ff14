"""Scores each target's effect in the transition that it labels, and in the neighboring ones.

A residual is the error of a linear prediction of a frame. Half of the transitions estimate how a
target changes the residuals' mean and covariance, and the other half test that, so chance scores
about zero however many components there are.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.data import TransitionDataset, check_finite, iterate_row_chunks
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.linalg import append_random_features, compute_second_moment, predict_linear

NO_STEP = -1
# Few components detect a large effect with little data; a small object needs many.
COMPONENT_COUNTS = 6, 16, 40, 112
DIRECTION_COUNT = 3
MAX_RANDOM_FEATURES = 384
MIN_UNEXPLAINED_FRACTION = 0.5  # of a target's variance, given the frames, for a conditional test
MAX_CHANGE_STEPS = 1000
MAX_CHANGE_VALUES = 2**24


class LagScores(NamedTuple):
    """The z-scores of V targets' effects, each of shape (V,).

    Attributes:
        previous: In the transition before the one that the target labels.
        own: In the transition that it labels.
        following: In the transition after that.
    """

    previous: np.ndarray
    own: np.ndarray
    following: np.ndarray


class StepSample:
    """The transitions around about `count` interventions on each of V `variables`.

    Attributes:
        support: (V,) the effective number of interventions, given the other targets.
    """

    def __init__(
        self,
        data: TransitionDataset,
        encoder: PCAEncoder,
        variables: np.ndarray,
        count: int,
        history_length: int,
    ) -> None:
        earlier, later = find_neighbors(data)
        steps = _select_steps(data.targets[:, variables], earlier, later, count)
        lagged = np.stack([later[steps], steps, earlier[steps]], 1)
        flags = torch.tensor(data.targets[lagged] & (lagged != NO_STEP)[..., None]).double()
        self._flags = flags.flatten(1)
        self._flag_residuals = _compute_flag_residuals(flags)[..., variables]
        self._is_first_fold = torch.as_tensor(steps // 16 % 2 == 0)
        self.support = self._flag_residuals[:, 1].square().sum(0).numpy()

        frames, past = [data.after[steps]], steps
        for _ in range(history_length):
            frames.append(data.before[past])
            past = np.where(earlier[past] == NO_STEP, past, earlier[past])
        self._newest_first = encode_frames(data, encoder, np.stack(frames))
        self.component_count = encoder.output_count

    def score_forward(self) -> LagScores:
        """Use the residuals of a prediction from the `history_length` previous frames."""
        after, *past = self._newest_first
        return self._score_residuals(torch.cat(past, 1), after, self._flag_residuals)

    def score_backward(self) -> LagScores:
        """Use the residuals of predicting a transition's first frame from its second."""
        after, before = self._newest_first[:2]
        return self._score_residuals(after, before, self._flag_residuals)

    def score_conditionally(self, is_backward: bool = False) -> tuple[LagScores, np.ndarray]:
        """Return the scores that no nonlinear function of the predicting frames explains.

        The (V,) mask is false where those frames almost determine the own target, so that no
        score could remain.
        """
        after, *past = self._newest_first
        inputs, outputs = (after, past[0]) if is_backward else (torch.cat(past, 1), after)
        features = append_random_features(inputs, min(MAX_RANDOM_FEATURES, len(inputs) // 8))
        flags = self._flag_residuals.flatten(1)
        flags = (flags - predict_linear(features, flags, features)).view_as(self._flag_residuals)
        is_testable = flags[:, 1].square().sum(0).numpy() > MIN_UNEXPLAINED_FRACTION * self.support
        return self._score_residuals(features, outputs, flags), is_testable

    def _score_residuals(self, inputs: Tensor, outputs: Tensor, flags: Tensor) -> LagScores:
        errors = outputs - predict_linear(inputs, outputs, inputs)
        counts = {min(count, errors.shape[1]) for count in COMPONENT_COUNTS}
        scores = [self._compute_z_scores(_whiten(errors[:, :count]), flags) for count in counts]
        return LagScores(*torch.stack(scores).amax(0).numpy())

    def _compute_z_scores(self, errors: Tensor, flags: Tensor) -> Tensor:
        """Return (3, V) z-scores for the dependence of `errors` on the (N, 3, V) `flags`."""
        weights = flags.flatten(1).float()
        rows = F.pad(errors.float(), (0, 1), value=1.0)  # the 1 adds the mean to the moments
        scores = torch.zeros_like(weights)
        for is_training in (self._is_first_fold, ~self._is_first_fold):
            training, test = rows[is_training], rows[~is_training]
            changes = torch.stack([training.T * w @ training for w in weights[is_training].T])
            eigenvalues, axes = torch.linalg.eigh(changes)
            top = eigenvalues.abs().argsort(1, descending=True)[:, :DIRECTION_COUNT]
            squares = (test @ axes.take_along_dim(top[:, None], 2)).square()
            score = (squares * eigenvalues.gather(1, top)[:, None]).sum(2).T
            scores[~is_training] = (score / (3 * score.abs().mean(0) + 1e-30)).tanh()
        # What the flags explain is removed from the noise, so that a strong effect scores higher.
        noise = scores - predict_linear(self._flags, scores.double(), self._flags)
        standard_error = (weights * noise).square().sum(0).sqrt()
        return ((weights * scores).sum(0) / (standard_error + 1e-3)).view(3, -1)


def score_value_changes(data: TransitionDataset, variable: int) -> float:
    """Return the largest z-score by which a pixel or a sensor changes more under the target.

    It detects a variable that is too small for the principal components.
    """
    shape, rng = data.observation_shape, np.random.default_rng(0)
    column = data.targets[:, variable]
    pools = find_onsets(column, find_neighbors(data)[0]), np.flatnonzero(~column)
    limit = min(MAX_CHANGE_STEPS, max(64, MAX_CHANGE_VALUES // math.prod(shape)))
    if (count := min(limit, *map(len, pools))) < 2:
        return 0.0
    moments = []
    for pool in pools:
        steps = np.sort(rng.choice(pool, count, replace=False))
        chunks = (iterate_row_chunks(data.read, f[steps], shape) for f in (data.before, data.after))
        sums = torch.zeros(2, math.prod(shape))
        for before, after in zip(*chunks, strict=True):
            changes = (after - before).abs()
            sums += torch.stack([changes.sum(0), changes.square().sum(0)])
        moments.append(sums / count)
    means, squares = torch.stack(moments, 1)
    # The pooled variance bounds the score of a pixel that changes in a few transitions only.
    variance = (squares.mean(0) - means.mean(0).square()).clamp(min=0)
    return ((means[0] - means[1]) / (2 * variance / count).sqrt()).nan_to_num(0, 0, 0).max().item()


def encode_frames(data: TransitionDataset, encoder: PCAEncoder, frames: np.ndarray) -> Tensor:
    """Return the (*frames.shape, C) float64 components. Each frame is read once."""
    unique, positions = np.unique(frames, return_inverse=True)
    chunks = iterate_row_chunks(data.read, unique, data.observation_shape)
    components = torch.cat([*map(encoder, chunks)]).double()
    check_finite(components)
    return components[torch.as_tensor(positions)]


def find_neighbors(data: TransitionDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each transition's predecessor and successor in its episode, or `NO_STEP`."""
    incoming, outgoing = np.full((2, data.frame_count), NO_STEP)
    incoming[data.after] = outgoing[data.before] = np.arange(len(data.after))
    return incoming[data.before], outgoing[data.after]


def find_onsets(column: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the transitions that have the target, while their entry in `neighbors` has not."""
    return np.flatnonzero(column & ~(column[neighbors] & (neighbors != NO_STEP)))


def _select_steps(
    targets: np.ndarray, earlier: np.ndarray, later: np.ndarray, count: int
) -> np.ndarray:
    """Return transitions around each target's switches: within a run, the lags look the same."""
    rng = np.random.default_rng(0)
    selected = [rng.integers(len(targets), size=2 * count)]  # so that the regression is typical
    for column in targets.T:
        switches = np.union1d(find_onsets(column, earlier), find_onsets(column, later))
        pools = switches, np.flatnonzero(column), np.flatnonzero(~column)
        for pool, size in zip(pools, (count, count // 8, count // 8), strict=True):
            centers = rng.choice(pool, min(size, len(pool)), replace=False)
            selected += [earlier[centers], centers, later[centers]]
    return np.setdiff1d(np.concatenate(selected), NO_STEP)


def _compute_flag_residuals(flags: Tensor) -> Tensor:
    """Return the residual of each of the (N, 3, K) flags, given all the others.

    With a target on every step that is zero, and then only the same target's other lags count.
    """
    given_all = _regress_on_others(flags.flatten(1)).view_as(flags)
    given_own = torch.stack([_regress_on_others(own) for own in flags.unbind(2)], 2)
    return given_all.where(given_all.var(0) > 0.1 * given_own.var(0), given_own)


def _regress_on_others(columns: Tensor) -> Tensor:
    """Return the residual of each column in a regression on the others."""
    centered = columns - columns.mean(0)
    ridge = 1e-9 * torch.eye(columns.shape[1])
    precision = torch.linalg.inv(compute_second_moment(centered) + ridge)
    return centered @ precision / precision.diagonal()


def _whiten(errors: Tensor) -> Tensor:
    """Return uncorrelated columns, with the largest rows shrunk so that they do not dominate."""
    for _ in range(2):
        variances, axes = torch.linalg.eigh(compute_second_moment(errors))
        errors = errors @ axes / (variances + 1e-9 * variances[-1] + 1e-30).sqrt()
        errors = errors / (1 + errors.square().mean(1, keepdim=True) / 4).sqrt()
    return errors
