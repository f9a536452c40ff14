"""Anti-aliased 2-D drawing in unit coordinates, from (0, 0) at the top left to (1, 1)."""

import colorsys
import functools
import math
from collections.abc import Sequence

import numpy as np
import pygame
from scipy.ndimage import gaussian_filter

type Point = Sequence[float]
type Color = Sequence[float]

SUPERSAMPLED_SIZE = 256
TEXTURE_SIZE = 512
FRAME_SIZE = (64, 64)


def convert_hue(hue: float, saturation: float = 0.85, value: float = 0.95) -> Color:
    """Return the RGB color, from 0 to 255, of an HSV color whose `hue` has period 1."""
    return tuple(255 * channel for channel in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def offset_point(origin: Point, angle: float, length: float) -> Point:
    """Return the point at `length` from `origin`, `angle` radians clockwise from straight up."""
    return origin[0] + length * math.sin(angle), origin[1] - length * math.cos(angle)


def resize_surface(surface: pygame.Surface, size: tuple[int, int] = FRAME_SIZE) -> np.ndarray:
    """Return `surface` at `size` (width, height), as a (height, width, 3) uint8 array."""
    pixels = pygame.image.tobytes(pygame.transform.smoothscale(surface, size), "RGB")
    return np.frombuffer(pixels, np.uint8).reshape(size[1], size[0], 3)


@functools.cache
def make_texture(seed: int) -> pygame.Surface:
    """Return a square of `TEXTURE_SIZE` pixels of colored noise at three spatial scales."""
    rng, shape = np.random.default_rng(seed), (TEXTURE_SIZE, TEXTURE_SIZE, 3)
    octaves = [gaussian_filter(rng.normal(size=shape), (std, std, 0)) for std in (4, 12, 36)]
    pixels = 120 + 24 * np.sum([octave / octave.std() for octave in octaves], axis=0)
    surface = pygame.Surface(shape[:2], depth=32)
    pygame.surfarray.blit_array(surface, pixels.clip(0, 255).astype(np.uint8))
    return surface


class Canvas:
    """A supersampled square, filled with a color or copied from a surface of the same size."""

    def __init__(self, background: Color | pygame.Surface) -> None:
        if isinstance(background, pygame.Surface):
            self.surface = background.copy()
        else:
            self.surface = pygame.Surface((SUPERSAMPLED_SIZE, SUPERSAMPLED_SIZE), depth=32)
            self.surface.fill(_truncate_color(background))

    def draw_circle(self, color: Color, center: Point, radius: float) -> None:
        pygame.draw.circle(
            self.surface, _truncate_color(color), _scale_point(center), radius * SUPERSAMPLED_SIZE
        )

    def draw_polygon(self, color: Color, points: Sequence[Point]) -> None:
        pygame.draw.polygon(self.surface, _truncate_color(color), [*map(_scale_point, points)])

    def draw_rectangle(
        self, color: Color, left: float, top: float, right: float, bottom: float
    ) -> None:
        self.draw_polygon(color, [(left, top), (right, top), (right, bottom), (left, bottom)])

    def draw_line(self, color: Color, start: Point, end: Point, width: float) -> None:
        angle = math.atan2(end[1] - start[1], end[0] - start[0])
        corners = (start, 1), (end, 1), (end, -1), (start, -1)
        self.draw_polygon(
            color, [offset_point(point, angle, sign * width / 2) for point, sign in corners]
        )

    def to_array(self, size: tuple[int, int] = FRAME_SIZE) -> np.ndarray:
        return resize_surface(self.surface, size)


def _truncate_color(color: Color) -> list[int]:
    return [*map(int, color)]


def _scale_point(point: Point) -> Point:
    return point[0] * SUPERSAMPLED_SIZE, point[1] * SUPERSAMPLED_SIZE
