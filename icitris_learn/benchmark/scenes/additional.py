"""Six more development scenes: Gymnasium's renderers, other frame shapes and a spectrum."""

import functools
import math
from typing import Any

import numpy as np
import pygame
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv
from scipy.ndimage import gaussian_filter

from icitris_learn.benchmark.scenes.canvas import (
    Canvas,
    Point,
    convert_hue,
    offset_point,
    resize_surface,
)
from icitris_learn.benchmark.scenes.generator import Scene, Variable

ACROBOT_SCREEN_SIZE = 128
CARTPOLE_SCREEN_SIZE = 216
WAVELENGTHS = np.linspace(0, 1, 48)


@functools.cache
def make_acrobot() -> Any:
    env: Any = AcrobotEnv("rgb_array")
    env.SCREEN_DIM = ACROBOT_SCREEN_SIZE
    # With a screen already set, `render` does not initialize a display.
    env.screen = pygame.Surface((ACROBOT_SCREEN_SIZE, ACROBOT_SCREEN_SIZE), depth=32)
    return env


def render_acrobot(shoulder: float, elbow: float) -> np.ndarray:
    env = make_acrobot()
    env.state = shoulder, elbow, 0.0, 0.0
    env.render()
    return resize_surface(env.screen)


@functools.cache
def make_cartpole() -> Any:
    env: Any = CartPoleEnv(render_mode="rgb_array")
    env.screen_width = env.screen_height = CARTPOLE_SCREEN_SIZE
    env.screen = pygame.Surface((CARTPOLE_SCREEN_SIZE, CARTPOLE_SCREEN_SIZE), depth=32)
    return env


def render_cartpole(cart: float, angle: float, length: float) -> np.ndarray:
    env = make_cartpole()
    env.state, env.length = (cart, 0.0, 0.8 * angle, 0.0), 0.8 + 0.2 * length
    env.render()
    return resize_surface(env.screen)


def render_aquarium(
    fish: Point, heading: int, level: float, snail: float, weed: float, sunbeam: float
) -> np.ndarray:
    """Return a 48 x 80 frame. The stems in front are narrower than the fish and the snail."""
    canvas, surface_y = Canvas((205, 215, 220)), 0.14 - 0.1 * level
    canvas.draw_rectangle((25, 80, 130), 0, surface_y, 1, 1)
    beam_x = 0.5 + 0.4 * sunbeam
    canvas.draw_polygon((60, 125, 170), [(beam_x, 0.26), (beam_x - 0.2, 1), (beam_x + 0.2, 1)])
    canvas.draw_rectangle((170, 150, 105), 0, 0.88, 1, 1)
    canvas.draw_line((40, 170, 70), (0.93, 0.88), (0.93, 0.55 - 0.22 * weed), 0.04)
    x, y, sign = 0.45 + 0.33 * fish[0], 0.53 + 0.19 * fish[1], 2 * heading - 1
    tail_x = x - 0.1 * sign
    canvas.draw_polygon((250, 245, 235), [(x, y), (tail_x, y - 0.06), (tail_x, y + 0.06)])
    canvas.draw_circle((255, 140, 20), (x, y), 0.05)
    canvas.draw_circle((90, 30, 70), (0.45 + 0.38 * snail, 0.93), 0.04)
    for stem_x in (0.22, 0.44, 0.66):
        canvas.draw_line((15, 70, 30), (stem_x, 1), (stem_x + 0.04, 0.3), 0.03)
    return canvas.to_array((80, 48))


def render_microscope(
    cell: Point, orientation: float, nuclei: int, blur: float, gradient: float
) -> np.ndarray:
    """Return a 64 x 64 grayscale frame, without a channel axis."""
    canvas, center = Canvas((175,) * 3), (0.5 + 0.2 * cell[0], 0.5 + 0.2 * cell[1])
    for offset in (0.125, 0.375, 0.625, 0.875):
        canvas.draw_line((130,) * 3, (offset, 0), (offset, 1), 0.016)
        canvas.draw_line((130,) * 3, (0, offset), (1, offset), 0.016)
    canvas.draw_line((30,) * 3, center, offset_point(center, orientation, 0.29), 0.04)
    canvas.draw_circle((70,) * 3, center, 0.15)
    for index in range(nuclei + 1):
        angle = orientation + 2 * math.pi * index / (nuclei + 1)
        canvas.draw_circle((240,) * 3, offset_point(center, angle, 0.08 if nuclei else 0), 0.045)
    pixels = gaussian_filter(canvas.to_array()[..., 0].astype(np.float32), 1.0 + 0.6 * blur)
    illumination = 0.85 + 0.15 * gradient * np.linspace(-1, 1, len(pixels))
    return (pixels * illumination).astype(np.uint8)


def render_harbor(
    sky: Point, beacon: float, boat: float, cargo: int, window: int, sun: float
) -> np.ndarray:
    """Return a 64 x 64 RGB frame. `sky` is a color, and the pier hides a part of the boat."""
    canvas = Canvas([base + 45 * value for base, value in zip((130, 160, 200), sky, strict=True)])
    canvas.draw_circle((255, 235, 90), offset_point((0.66, 0.6), 0.55 * sun, 0.48), 0.05)
    canvas.draw_rectangle((20, 60, 100), 0, 0.62, 1, 1)
    canvas.draw_polygon((240, 240, 235), [(0.11, 0.7), (0.29, 0.7), (0.25, 0.24), (0.15, 0.24)])
    canvas.draw_rectangle((255, 170, 0) if window else (40, 40, 50), 0.17, 0.5, 0.23, 0.58)
    canvas.draw_line((190, 20, 30), (0.2, 0.22), offset_point((0.2, 0.22), beacon, 0.17), 0.04)
    x = 0.55 + 0.3 * boat
    hull = [(x - 0.13, 0.82), (x + 0.13, 0.82), (x + 0.08, 0.9), (x - 0.08, 0.9)]
    canvas.draw_polygon((200, 195, 185), hull)
    canvas.draw_rectangle(convert_hue(cargo / 4 + 0.02), x - 0.06, 0.74, x + 0.06, 0.82)
    for post_x in (0.45, 0.65):
        canvas.draw_rectangle((70, 45, 25), post_x, 0.7, post_x + 0.04, 1)
    return canvas.to_array()


def render_spectrometer(
    emission: Point, absorption: float, fringe: float, source: int, shutter: int, drift: float
) -> np.ndarray:
    """Return the intensities at 48 wavelengths. `emission` is a line's position and height."""

    def compute_line(center: float, width: float) -> np.ndarray:
        return np.exp(-0.5 * ((WAVELENGTHS - center) / width) ** 2)

    spectrum = 0.6 + 0.5 * compute_line(0.2 + 0.3 * source, 0.25)
    spectrum += (0.9 + 0.4 * emission[1]) * compute_line(0.27 + 0.17 * emission[0], 0.05)
    spectrum *= 1 - 0.6 * compute_line(0.75 + 0.15 * absorption, 0.04)
    spectrum *= (1 + 0.15 * np.sin(22 * np.pi * WAVELENGTHS + fringe)) * (1 - 0.35 * shutter)
    return (spectrum + 0.2 * drift * (2 * WAVELENGTHS - 1)).astype(np.float32)


ADDITIONAL_SCENES = {
    "acrobot": Scene((Variable("shoulder", "angle"), Variable("elbow", "angle")), render_acrobot),
    "cartpole": Scene((Variable("cart"), Variable("angle"), Variable("length")), render_cartpole),
    "aquarium": Scene(
        (
            Variable("fish", size=2),
            Variable("heading", "categorical", 2),
            Variable("level"),
            Variable("snail"),
            Variable("weed"),
            Variable("sunbeam", targeted=False),
        ),
        render_aquarium,
        noise_std=3,
    ),
    "microscope": Scene(
        (
            Variable("cell", size=2),
            Variable("orientation", "angle"),
            Variable("nuclei", "categorical", 3),
            Variable("blur"),
            Variable("gradient"),
        ),
        render_microscope,
        noise_std=5,
    ),
    "harbor": Scene(
        (
            Variable("sky", size=3),
            Variable("beacon", "angle"),
            Variable("boat"),
            Variable("cargo", "categorical", 4),
            Variable("window", "categorical", 2),
            Variable("sun"),
        ),
        render_harbor,
    ),
    "spectrometer": Scene(
        (
            Variable("emission", size=2),
            Variable("absorption"),
            Variable("fringe", "angle"),
            Variable("source", "categorical", 3),
            Variable("shutter", "categorical", 2),
            Variable("drift", targeted=False),
        ),
        render_spectrometer,
        noise_std=0.01,
    ),
}
