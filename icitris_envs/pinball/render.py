"""Pinball's frames: the table in RGB, and the ball's velocity as a disc in a fourth channel.

As in the published frames, discs and ramps are antialiased and corners snap to whole pixels.
"""

import math

import numpy as np
from numpy.typing import NDArray

from icitris_envs.jit import kernel
from icitris_envs.pinball import board
from icitris_envs.pinball.system import SCORE_COUNT

Pixels = NDArray[np.uint8]
_STRIP_COUNT = 8  # per pixel: coverage is exact in y, and sampled at this many points in x
_DIGIT_GLYPHS = (
    "111 010 111 111 101 111 111 111 111 111",
    "101 010 001 001 101 100 100 001 101 101",
    "101 010 111 111 111 111 111 001 111 111",
    "101 010 100 001 001 001 101 001 101 001",
    "111 010 111 111 001 111 111 001 111 111",
)
# Passed as arguments, because the kernel cache does not track changes to `board`.
_DIMENSIONS = np.array([board.SIZE, board.BALL_RADIUS, *board.PADDLE_SPANS[0], board.GAP[1]])
_BUMPER_CENTERS = np.array(board.BUMPER_CENTERS)


class Renderer:
    """Copies a pre-rendered background for the score, and draws the moving parts on it."""

    def __init__(self, height: int, width: int) -> None:
        background = _draw_background(height, width)
        self._backgrounds = np.stack(
            [_draw_score(background, score) for score in range(SCORE_COUNT)]
        )
        # The published frames have a faint border.
        self._backgrounds[:, [0, -1]] = self._backgrounds[:, [0, -1]] * 0.99
        self._backgrounds[:, :, [0, -1]] = self._backgrounds[:, :, [0, -1]] * 0.99

    def draw(self, factors: NDArray[np.float32]) -> Pixels:
        """Return the (N, H, W, 4) frames of (N, 12) `factors`."""
        frames = self._backgrounds.take(factors[:, 11].round().astype(np.intp), axis=0, mode="clip")
        _draw_moving_parts(frames, factors, _DIMENSIONS, _BUMPER_CENTERS)
        return frames


@kernel
def _snap_to_pixel(position: float, board_size: float, pixel_count: int) -> int:
    return math.floor(min(max(position / board_size, 0), 1) * pixel_count + 0.5)


@kernel
def _draw_box(
    frame: Pixels,
    board_size: float,
    box: tuple[float, float, float, float],
    rgb: tuple[int, int, int],
) -> None:
    left, bottom, right, top = box
    height, width, _ = frame.shape
    first_row = _snap_to_pixel(board_size - top, board_size, height)
    end_row = min(
        max(_snap_to_pixel(board_size - bottom, board_size, height), first_row + 1), height
    )
    for row in range(first_row, end_row):
        for column in range(
            _snap_to_pixel(left, board_size, width), _snap_to_pixel(right, board_size, width)
        ):
            for channel in range(3):
                frame[row, column, channel] = rgb[channel]


@kernel
def _draw_disc(
    frame: Pixels,
    board_size: float,
    disc: tuple[float, float, float],
    color: tuple[float, ...],
    first_channel: int,
) -> None:
    x, y, radius = disc
    if max(abs(x), abs(y)) > 2 * board_size:
        return
    height, width, _ = frame.shape
    cx, cy = x / board_size * width, (1 - y / board_size) * height
    rx, ry = radius / board_size * width, radius / board_size * height
    half_heights = np.empty(_STRIP_COUNT)
    for column in range(max(0, int(cx - rx)), min(width, math.ceil(cx + rx))):
        for strip in range(_STRIP_COUNT):
            offset = (column + (strip + 0.5) / _STRIP_COUNT - cx) / rx
            half_heights[strip] = ry * math.sqrt(max(0.0, 1 - offset * offset))
        for row in range(max(0, int(cy - ry)), min(height, math.ceil(cy + ry))):
            coverage = 0.0
            for strip in range(_STRIP_COUNT):
                coverage += max(
                    0.0,
                    min(row + 1 - cy, half_heights[strip]) - max(row - cy, -half_heights[strip]),
                )
            for channel in range(len(color)):
                old = frame[row, column, first_channel + channel]
                new = old + (color[channel] - old) * coverage / _STRIP_COUNT
                frame[row, column, first_channel + channel] = int(new + 0.5)


@kernel
def _draw_moving_parts(
    frames: Pixels, factors: NDArray[np.float32], dimensions: np.ndarray, bumpers: np.ndarray
) -> None:
    board_size, radius = dimensions[0], dimensions[1]
    for index in range(len(frames)):
        frame, row = frames[index], factors[index].astype(np.float64)
        for i in range(len(bumpers)):
            green_blue = 255 * (0.9 - 0.7 * min(max(row[4 + i], 0), 1))
            _draw_disc(
                frame,
                board_size,
                (bumpers[i, 0], bumpers[i, 1], 0.75),
                (255.0, green_blue, green_blue),
                0,
            )
        for i in range(2):
            box = dimensions[2 + i], row[9 + i] - 1, dimensions[3 + i], row[9 + i]
            _draw_box(frame, board_size, box, (128, 128, 128))
        _draw_disc(frame, board_size, (row[0], row[2], radius), (179.0, 179.0, 179.0), 0)
        _draw_disc(
            frame,
            board_size,
            (board_size / 2 + 2 * row[1], board_size / 2 + 2 * row[3], radius),
            (0.0,),
            3,
        )


def _draw_background(height: int, width: int) -> Pixels:
    board_size, wall = board.SIZE, board.WALL_THICKNESS
    xs = [_snap_to_pixel(x, board_size, width) for x in (wall, *board.GAP, board_size - wall)]
    top, foot, ceiling = (
        _snap_to_pixel(board_size - y, board_size, height)
        for y in (board.RAMP_TOP, board.RAMP_FOOT, board_size - wall)
    )
    # For each vertical strip of the image, the row at which the playfield ends.
    strips = (np.arange(width * _STRIP_COUNT) + 0.5) / _STRIP_COUNT
    floor = np.interp(strips, xs, [top, foot, foot, top], left=0, right=0)
    floor[(xs[1] < strips) & (strips < xs[2])] = height
    rows = np.arange(height)[:, None]
    playfield = np.clip(floor - rows, 0, 1) * (rows >= ceiling)
    frame = np.full((height, width, 4), 255, np.uint8)
    frame[..., :3] = (26 + 204 * playfield.reshape(height, width, -1, 1).mean(axis=2)).round()
    for x, y in board.BUMPER_CENTERS:
        _draw_disc(frame, board_size, (x, y, board.BUMPER_RADIUS), (128.0, 128.0, 128.0), 0)
    _draw_box(frame, board_size, (21.8, 1.0, 29.0, 6.0), (204, 204, 204))
    return frame


def _draw_score(background: Pixels, score: int) -> Pixels:
    frame = background.copy()
    for digit, left in zip(divmod(score, 10), (21.8, 25.8), strict=True):
        for line, glyphs in enumerate(_DIGIT_GLYPHS):
            for column, filled in enumerate(glyphs.split()[digit]):
                if filled == "1":
                    box = left + column, 5.0 - line, left + column + 1, 6.0 - line
                    _draw_box(frame, board.SIZE, box, (102, 102, 230))
    return frame
