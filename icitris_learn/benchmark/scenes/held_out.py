"""Six scenes for testing the finished learner. Do not tune the learner on them."""

import functools
import math
from typing import Any

import numpy as np
import pygame
from gymnasium.envs.classic_control import MountainCarEnv
from gymnasium.envs.toy_text import taxi

from icitris_learn.benchmark.scenes import mechanisms
from icitris_learn.benchmark.scenes.canvas import (
    Canvas,
    Point,
    convert_hue,
    offset_point,
    resize_surface,
)
from icitris_learn.benchmark.scenes.generator import Scene, Variable

MOUNTAIN_CAR_SCREEN_SIZE = 160
TAXI_FRAME_SIZE = (72, 56)
FABRIC_Y, FABRIC_X = np.mgrid[-1:1:48j, -1:1:48j].astype(np.float32)
BEACON_POSITIONS = 1.6 * np.array([(-1, -1), (1, -0.8), (0.9, 1), (-0.7, 1), (0, -1.2)])
PHOTODIODE_ANGLES = np.arange(6) * np.pi / 3
# Rows: asphalt, gravel, grass and sand. Columns: rolling resistance, then three vibration bands.
TERRAIN_PROPERTIES = np.array(
    [(1.0, 0.2, 0.3, 0.9), (1.3, 0.5, 1.0, 0.7), (1.5, 0.9, 0.4, 0.2), (2.1, 0.4, 0.2, 0.3)]
)


@functools.cache
def make_mountain_car() -> Any:
    env: Any = MountainCarEnv("rgb_array")
    env.screen_width = env.screen_height = MOUNTAIN_CAR_SCREEN_SIZE
    # With a screen already set, `render` does not initialize a display.
    env.screen = pygame.Surface((MOUNTAIN_CAR_SCREEN_SIZE, MOUNTAIN_CAR_SCREEN_SIZE), depth=32)
    return env


def render_mountain_car(car: float, flag: float, relief: float) -> np.ndarray:
    """Return a 64 x 64 RGB frame. `relief` scales the track, and so moves the car and the flag."""
    env = make_mountain_car()
    env.state, env.goal_position = (-0.3 + 0.65 * car, 0.0), -0.4 + 0.7 * flag
    env._height = lambda x: 0.65 + (0.4 + 0.15 * relief) * np.sin(3 * x)
    env.render()
    return resize_surface(env.screen)


@functools.cache
def make_taxi() -> Any:
    env: Any = taxi.TaxiEnv("rgb_array")
    env.window = pygame.Surface(taxi.WINDOW_SIZE, depth=32)
    return env


@functools.cache
def render_taxi(row: int, column: int, passenger: int, destination: int) -> np.ndarray:
    """Return a 56 x 72 RGB frame. `passenger` is one of four stops, or 4 inside the taxi."""
    env = make_taxi()
    env.s = env.encode(row, column, passenger, destination)
    env.render()
    return resize_surface(env.window, TAXI_FRAME_SIZE)


def render_face(
    gaze: Point, roll: float, smile: float, brows: float, complexion: float, glasses: int
) -> np.ndarray:
    """Return a 64 x 64 RGB frame. `roll` rotates every feature, and `gaze` moves only pupils."""
    canvas, cosine, sine = Canvas((95, 150, 140)), math.cos(0.35 * roll), math.sin(0.35 * roll)

    def rotate_point(x: float, y: float) -> Point:
        return 0.5 + cosine * x - sine * y, 0.52 + sine * x + cosine * y

    canvas.draw_circle((60, 35, 25), rotate_point(0, -0.06), 0.44)
    skin = (205 + 40 * complexion, 155 + 45 * complexion, 120 + 50 * complexion)
    canvas.draw_circle(skin, rotate_point(0, 0), 0.42)
    if glasses:
        canvas.draw_line((30, 50, 160), rotate_point(-0.4, -0.06), rotate_point(0.4, -0.06), 0.025)
    for sign in (-1, 1):
        x = 0.17 * sign
        if glasses:
            canvas.draw_circle((30, 50, 160), rotate_point(x, -0.06), 0.13)
        canvas.draw_circle((250, 250, 250), rotate_point(x, -0.06), 0.11)
        pupil = rotate_point(x + 0.05 * gaze[0], -0.06 + 0.05 * gaze[1])
        canvas.draw_circle((20, 20, 20), pupil, 0.04)
        inner_end = rotate_point(0.07 * sign, -0.27 + 0.06 * brows)
        canvas.draw_line((60, 35, 25), inner_end, rotate_point(0.25 * sign, -0.25), 0.03)
    lip = [(x, 0.2 + smile * (0.05 - 3 * x * x)) for x in (-0.18, -0.12, -0.04, 0.04, 0.12, 0.18)]
    outline = [*lip, *((x, y + 0.045) for x, y in reversed(lip))]
    canvas.draw_polygon((150, 25, 45), [rotate_point(*point) for point in outline])
    return canvas.to_array()


def render_junction(
    pedestrian: Point, van: float, cyclist: float, signal: int, barrier: int, shadow: Point
) -> np.ndarray:
    """Return a 64 x 64 RGB aerial view. `cyclist` is an angle on the roundabout."""
    canvas, center = Canvas((85, 120, 70)), (0.32, 0.32)
    canvas.draw_circle((60, 88, 52), (0.5 + 0.45 * shadow[0], 0.45 + 0.4 * shadow[1]), 0.24)
    canvas.draw_rectangle((75, 75, 80), 0, 0.76, 1, 0.94)
    canvas.draw_rectangle((75, 75, 80), 0.25, 0.5, 0.39, 0.8)
    canvas.draw_circle((75, 75, 80), center, 0.27)
    canvas.draw_circle((150, 140, 110), center, 0.12)
    canvas.draw_circle((70, 220, 240), offset_point(center, cyclist, 0.195), 0.045)
    canvas.draw_circle(
        (255, 130, 200), (0.8 + 0.14 * pedestrian[0], 0.3 + 0.22 * pedestrian[1]), 0.04
    )
    canvas.draw_line((35, 35, 35), (0.62, 0.42), (1, 0.2), 0.02)  # a cable above the pedestrian
    x = 0.5 + 0.38 * van
    canvas.draw_rectangle((235, 235, 225), x - 0.1, 0.8, x + 0.1, 0.9)
    canvas.draw_rectangle((130, 95, 70), 0.62, 0.72, 0.71, 0.98)  # a footbridge above the van
    canvas.draw_line((240, 60, 40), (0.23, 0.72), (0.41, 0.72) if barrier else (0.23, 0.6), 0.03)
    canvas.draw_rectangle((15, 15, 15), 0.45, 0.62, 0.55, 0.72)
    canvas.draw_circle(convert_hue(0.17 * signal, 1, 1), (0.5, 0.67), 0.035)
    return canvas.to_array()


def render_fabric(phase: float, slant: float, spacing: float, dye: Point, weave: int) -> np.ndarray:
    """Return a 48 x 48 RGB texture without objects: every variable changes the whole frame."""
    stripes = np.cos(7 * (FABRIC_X + 0.35 * slant * FABRIC_Y) + phase)
    bands = np.cos((9 + 2.5 * spacing) * FABRIC_Y)
    threads = np.cos(30 * (FABRIC_X, FABRIC_X + FABRIC_Y, FABRIC_X - FABRIC_Y)[weave])
    shade = 0.66 + 0.16 * stripes + 0.12 * bands + 0.05 * threads
    return (shade[..., None] * np.array([190 + 55 * dye[0], 170, 190 + 55 * dye[1]])).astype("u1")


def render_rover(
    position: Point, heading: float, charge: float, terrain: int, payload: int, ambient: float
) -> np.ndarray:
    """Return 20 sensor readings, whose offsets and scales differ as physical units do."""
    distances = np.linalg.norm(BEACON_POSITIONS - position, axis=1)
    resistance, *vibration = TERRAIN_PROPERTIES[terrain]
    current, temperature = resistance * (2 + 0.8 * payload), 18 + 9 * ambient
    voltage = 23 + 1.5 * charge + 0.8 * charge**3 - 0.15 * current + 0.2 * ambient
    readings = [
        *(-50 - 20 * np.log10(distances) + 2 * charge),  # received signal strengths, dBm
        *(400 + 100 * ambient) * np.maximum(np.cos(heading - PHOTODIODE_ANGLES), 0),  # lux
        22 * math.cos(heading) + 1.5 * current,  # magnetometer, which the motor disturbs
        22 * math.sin(heading) + 3 * position[0],
        *np.multiply(vibration, 3 - payload),
        voltage,
        current,
        temperature + 4 * current,  # motor temperature
        1013 - 2 * position[1] + 1.5 * ambient,  # air pressure, hPa
    ]
    return np.array(readings, np.float32)


HELD_OUT_SCENES = {
    "mountain-car": Scene(
        (Variable("car"), Variable("flag"), Variable("relief")),
        render_mountain_car,
        mechanism=mechanisms.apply_heavy_tailed_mechanism,
    ),
    "taxi": Scene(
        (
            Variable("row", "categorical", 5),
            Variable("column", "categorical", 5),
            Variable("passenger", "categorical", 5),
            Variable("destination", "categorical", 4),
        ),
        render_taxi,
        mechanism=mechanisms.apply_cyclic_mechanism,
    ),
    "face": Scene(
        (
            Variable("gaze", size=2),
            Variable("roll"),
            Variable("smile"),
            Variable("brows"),
            Variable("complexion"),
            Variable("glasses", "categorical", 2),
        ),
        render_face,
        mechanism=mechanisms.apply_heteroscedastic_mechanism,
    ),
    "junction": Scene(
        (
            Variable("pedestrian", size=2),
            Variable("van"),
            Variable("cyclist", "angle"),
            Variable("signal", "categorical", 3),
            Variable("barrier", "categorical", 2),
            Variable("shadow", size=2, targeted=False),
        ),
        render_junction,
        noise_std=4,
        mechanism=mechanisms.apply_rotating_mechanism,
    ),
    "fabric": Scene(
        (
            Variable("phase", "angle"),
            Variable("slant"),
            Variable("spacing"),
            Variable("dye", size=2),
            Variable("weave", "categorical", 3),
        ),
        render_fabric,
        noise_std=6,
        mechanism=mechanisms.apply_bistable_mechanism,
    ),
    "rover": Scene(
        (
            Variable("position", size=2),
            Variable("heading", "angle"),
            Variable("charge"),
            Variable("terrain", "categorical", 4),
            Variable("payload", "categorical", 2),
            Variable("ambient", targeted=False),
        ),
        render_rover,
        noise_std=0.05,
        mechanism=mechanisms.apply_multiplicative_mechanism,
    ),
}
