"""Isolated extreme sensor readings. A few of them would dominate every least-squares fit."""

import math

import numpy as np
from numpy.typing import NDArray

from icitris_learn.data import TransitionDataset, is_image

MAX_SAMPLE_ROWS = 20_000
MAX_SAMPLE_VALUES = 2**22
MAX_OUTLIER_FRACTION = 0.02
MAX_COLUMN_DISTANCE = 4.0  # in half-ranges of a column's bulk; 8.2 standard deviations if Gaussian
MAX_JOINT_DISTANCE = 5.0  # in Mahalanobis radii of the bulk
MAX_JOINT_COLUMNS = 128
MAX_LOST_FRACTION = 0.2  # of the transitions with a target, or of those without it


def drop_outliers(dataset: TransitionDataset) -> TransitionDataset:
    """Return the transitions that neither start nor end at an outlier."""
    is_outlier = find_outliers(dataset)
    if not is_outlier.any():
        return dataset
    return dataset.select_transitions(~(is_outlier[dataset.before] | is_outlier[dataset.after]))


def find_outliers(dataset: TransitionDataset) -> NDArray[np.bool_]:
    """Return a (frame_count,) mask of at most `MAX_OUTLIER_FRACTION` of the frames; none of images.

    Extreme values that follow a target are its effect, and are no outliers.
    """
    if is_image(dataset.observation_shape) or not len(dataset.targets):
        return np.zeros(dataset.frame_count, bool)
    distances = _compute_distances(dataset)
    is_outlier = distances > max(1, np.quantile(distances, 1 - MAX_OUTLIER_FRACTION))
    is_lost = is_outlier[dataset.before] | is_outlier[dataset.after]
    for rows in (*dataset.targets.T, *~dataset.targets.T):
        if is_lost[rows].sum() > MAX_LOST_FRACTION * rows.sum():
            is_outlier[dataset.before[rows]] = is_outlier[dataset.after[rows]] = False
    return is_outlier


def sample_sensor_rows(dataset: TransitionDataset) -> NDArray[np.float64]:
    """Return random (N, sensors) rows. Evenly spaced ones could alias a periodic column."""
    size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // math.prod(dataset.observation_shape))
    count = dataset.frame_count
    indices = np.sort(np.random.default_rng(0).choice(count, min(size, count), replace=False))
    return dataset.read(indices).reshape(len(indices), -1).astype(float)


def _compute_distances(dataset: TransitionDataset) -> NDArray[np.float64]:
    """Return each frame's distance from the bulk of the readings, where 1 is the threshold."""
    sample = sample_sensor_rows(dataset)
    low, high = np.quantile(sample, (MAX_OUTLIER_FRACTION, 1 - MAX_OUTLIER_FRACTION), 0)
    columns = np.flatnonzero(high > low)  # the rare value of an indicator is no outlier
    center, half_range = (high + low)[columns] / 2, (high - low)[columns] / 2
    mean, whitening = _fit_whitening((sample[:, columns] - center) / half_range)
    distances = []
    for chunk in dataset.iterate_frames():
        rows = (chunk.reshape(len(chunk), -1)[:, columns] - center) / half_range
        marginal = abs(rows).max(1, initial=0) / MAX_COLUMN_DISTANCE
        joint = np.linalg.norm((rows - mean) @ whitening, axis=1) / MAX_JOINT_DISTANCE
        distances.append(np.maximum(marginal, joint))
    return np.concatenate(distances)


def _fit_whitening(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the matrix that map the bulk of `rows` into the unit ball.

    It finds a reading that is within its column's range but contradicts the other sensors.
    """
    mean, whitening = np.zeros(rows.shape[1]), np.zeros((rows.shape[1], 0))
    inliers = rows.clip(-MAX_COLUMN_DISTANCE, MAX_COLUMN_DISTANCE)
    for _ in range(3 if 1 < rows.shape[1] <= MAX_JOINT_COLUMNS else 0):
        mean = inliers.mean(0)
        variances, axes = np.linalg.eigh(np.cov(inliers.T))
        whitening = axes / np.sqrt(abs(variances) + 1e-6)
        distances = np.linalg.norm((rows - mean) @ whitening, axis=1)
        radius = np.quantile(distances, 1 - MAX_OUTLIER_FRACTION)
        inliers, whitening = rows[distances <= radius], whitening / radius
    return mean, whitening
