"""Traversals and reconstructions, as images or as charts of sensors."""

import base64
from typing import NamedTuple

import imageio.v3 as iio
import numpy as np

from icitris_learn.data import get_newest_frames
from icitris_learn.diagnostics.report.svg import format_polyline
from icitris_learn.diagnostics.report.traversal import find_path
from icitris_learn.limits import is_image
from icitris_learn.model import Model
from icitris_learn.readers.shrinking import shrink

STOP_COUNT = 9
BASE_COUNT = 16
CHARTED_BASE_COUNT = 4
RECONSTRUCTED_IMAGE_COUNT = 10
MAX_IMAGE_SIZE = 128
MAX_TRAVERSED_SENSORS = 6
MAX_RECONSTRUCTED_SENSORS = 12
CHARTED_READING_COUNT = 60
MIN_RELATIVE_RANGE = 0.1  # of the largest range in a traversal


class Chart(NamedTuple):
    """One sensor's lines, as SVG points, and the statistic for its caption."""

    sensor: str
    lines: list[str]
    statistic: float


def traverse_block(model: Model, latents: np.ndarray, variable: int) -> tuple[np.ndarray, bool]:
    """Return (BASE_COUNT, STOP_COUNT, ...) observations in which one block alone changes.

    The second value tells whether the block's values form a circle.
    """
    is_own = model.assignment == variable
    path = find_path(latents[:, is_own], STOP_COUNT)
    moved = _select_evenly(latents, BASE_COUNT)[:, None].repeat(STOP_COUNT, 1)
    moved[..., is_own] = path.values
    observations = model.decode(moved.reshape(-1, len(is_own)))
    return observations.reshape(*moved.shape[:2], *model.observation_shape), path.is_closed


class ImageView:
    """Shows image observations as data URIs: the newest frame, and at most three channels.

    Attributes:
        r2: The fraction of the frames' variance that their reconstructions explain.
    """

    def __init__(self, model: Model, frames: np.ndarray) -> None:
        self.reconstructed = get_newest_frames(model.decode(model.encode(frames)), model.stack)
        self.stack = model.stack
        self.frames = frames = get_newest_frames(frames, model.stack)
        error = np.square(self.reconstructed.astype(np.float32) - frames).mean()
        self.r2 = float(1 - error / (frames.var(0, np.float32).mean() or np.inf))
        visible = self._select_channels(frames)
        is_full_range = frames.dtype == np.uint8 and visible.max() > 127
        self.limits = (0, 255) if is_full_range else (float(visible.min()), float(visible.max()))

    def render_traversal(self, observations: np.ndarray) -> list[str]:
        """Return the stops from one base, and last a map of where the frames change."""
        observations = get_newest_frames(observations, self.stack)
        std = observations.std(1, dtype=np.float32).mean(0)
        change = std.reshape(*std.shape[:2], -1).mean(2, keepdims=True)
        return [*self._render_row(observations[0]), _encode_image(change, 0, float(change.max()))]

    def render_reconstructions(self) -> list[list[str]]:
        pair = self.frames, self.reconstructed
        return [self._render_row(_select_evenly(x, RECONSTRUCTED_IMAGE_COUNT)) for x in pair]

    def _render_row(self, frames: np.ndarray) -> list[str]:
        return [_encode_image(image, *self.limits) for image in self._select_channels(frames)]

    def _select_channels(self, frames: np.ndarray) -> np.ndarray:
        images = frames.reshape(*frames.shape[:3], -1)
        return images[..., : 3 if images.shape[3] >= 3 else 1]


class SensorView:
    """Shows the newest readings of any other observations as charts.

    Attributes:
        r2: The mean over the varying sensors of the R² of their reconstructions.
    """

    def __init__(self, model: Model, frames: np.ndarray) -> None:
        self.stack, decoded = model.stack, model.decode(model.encode(frames))
        self.readings, self.reconstructed = (
            get_newest_frames(rows.reshape(len(rows), -1), model.stack).astype(float)
            for rows in (frames, decoded)
        )
        count, is_varying = self.readings.shape[1], np.ptp(self.readings, axis=0) > 0
        self.names = model.observation_names[-count:] or [
            f"sensor {index}" for index in range(count)
        ]
        self.stds = np.where(is_varying, self.readings.std(0), np.inf)
        self.errors = np.square((self.reconstructed - self.readings) / self.stds).mean(0)
        self.r2 = float(1 - self.errors.sum() / max(1, is_varying.sum()))

    def render_traversal(self, observations: np.ndarray) -> list[Chart]:
        """Return the sensors that change most, each with its range in standard deviations."""
        paths = observations.reshape(*observations.shape[:2], -1)
        paths = get_newest_frames(paths, self.stack) / self.stds
        ranges = np.ptp(paths, axis=1).mean(0)
        paths = (paths - paths.mean(1, keepdims=True))[:CHARTED_BASE_COUNT]
        limit = np.abs(paths).max()
        return [
            Chart(
                self.names[i], [format_polyline(p, -limit, limit) for p in paths[..., i]], ranges[i]
            )
            for i in (-ranges).argsort()[:MAX_TRAVERSED_SENSORS]
            if ranges[i] > MIN_RELATIVE_RANGE * ranges.max()
        ]

    def render_reconstructions(self) -> list[Chart]:
        """Return the worst sensors, each with its R²."""
        charts = []
        for i in np.sort((-self.errors).argsort()[:MAX_RECONSTRUCTED_SENSORS]):
            pair = np.stack([self.readings[:, i], self.reconstructed[:, i]])
            pair = pair[:, :CHARTED_READING_COUNT]
            lines = [format_polyline(line, pair.min(), pair.max()) for line in pair]
            charts.append(Chart(self.names[i], lines, 1 - self.errors[i]))
        return charts


def create_view(model: Model, frames: np.ndarray) -> ImageView | SensorView:
    return (ImageView if is_image(model.observation_shape) else SensorView)(model, frames)


def _select_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, count).astype(int)]


def _encode_image(image: np.ndarray, low: float, high: float) -> str:
    levels = np.interp(image, (low, high), (0, 255)).round().astype(np.uint8)
    small = shrink(np.broadcast_to(levels, (1, *image.shape[:2], 3)).copy(), MAX_IMAGE_SIZE)[0]
    png = iio.imwrite("<bytes>", small, extension=".png")
    return "data:image/png;base64," + base64.b64encode(png).decode()
