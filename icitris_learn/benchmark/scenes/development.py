"""Scenes for developing the learner: eight defined here, and the six of `additional`."""

import functools
import math

import numpy as np
import pygame

from icitris_learn.benchmark.scenes.additional import ADDITIONAL_SCENES
from icitris_learn.benchmark.scenes.canvas import (
    Canvas,
    Point,
    convert_hue,
    make_texture,
    offset_point,
)
from icitris_learn.benchmark.scenes.generator import Scene, Variable


def render_sprites(ball: Point, square: Point, radius: float, hue: float) -> np.ndarray:
    canvas = Canvas((20, 20, 28))
    x, y = 0.5 + 0.38 * square[0], 0.5 + 0.38 * square[1]
    canvas.draw_rectangle(convert_hue(0.5 + 0.25 * hue), x - 0.09, y - 0.09, x + 0.09, y + 0.09)
    canvas.draw_circle(
        (240, 90, 60), (0.5 + 0.38 * ball[0], 0.5 + 0.38 * ball[1]), 0.06 + 0.022 * radius
    )
    return canvas.to_array()


def render_arm(shoulder: float, elbow: float, wrist: float, base: float) -> np.ndarray:
    canvas, angle = Canvas((235, 235, 230)), 0.0
    joint: Point = (0.5 + 0.15 * base, 0.62)
    canvas.draw_rectangle((70, 70, 70), joint[0] - 0.07, 0.62, joint[0] + 0.07, 0.7)
    links = (1.1 * shoulder, 0.2, 40), (1.3 * elbow, 0.17, 100), (1.3 * wrist, 0.13, 20)
    for joint_angle, length, shade in links:
        angle += joint_angle
        end = offset_point(joint, angle, length)
        canvas.draw_line((shade,) * 3, joint, end, 0.045)
        joint = end
    return canvas.to_array()


def render_dials(
    pressure: float, flow: float, compass: float, slider: float, lamp: float, mode: int
) -> np.ndarray:
    canvas = Canvas((60, 66, 74))
    dials = ((0.25, 0.25), 2 * pressure), ((0.75, 0.25), 2 * flow), ((0.25, 0.72), compass)
    for center, angle in dials:
        canvas.draw_circle((230, 228, 215), center, 0.2)
        canvas.draw_line((170, 20, 20), center, offset_point(center, angle, 0.18), 0.03)
    canvas.draw_rectangle((20, 20, 20), 0.59, 0.54, 0.61, 0.94)
    canvas.draw_rectangle((200, 200, 210), 0.55, 0.72 + 0.18 * slider, 0.65, 0.76 + 0.18 * slider)
    canvas.draw_circle((150 + 100 * lamp, 130 + 90 * lamp, 30), (0.83, 0.63), 0.07)
    canvas.draw_circle((60, 220, 110), (0.75 + 0.08 * mode, 0.86), 0.03)
    return canvas.to_array()


def render_cube(position: Point, yaw: float, hue: float, wall: float, light: float) -> np.ndarray:
    canvas = Canvas(convert_hue(0.55 + 0.2 * wall, 0.45, 0.8))
    canvas.draw_rectangle((120, 110, 95), 0, 0.42, 1, 1)

    def project_point(x: float, y: float, z: float) -> Point:
        cosine, sine = math.cos(0.7 * yaw), math.sin(0.7 * yaw)
        offset = 0.9 * position[0] + cosine * x + sine * z
        depth = 4.2 + 0.7 * position[1] - sine * x + cosine * z
        return 0.5 + 1.1 * offset / depth, 0.1 + 1.1 * (2.4 - y) / depth

    corners = [(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]
    canvas.draw_polygon(
        (70, 64, 55), [project_point(x - 0.7 * light, 0, z - 0.25) for x, z in corners]
    )
    for side in range(4):
        (x0, z0), (x1, z1) = corners[side], corners[(side + 1) % 4]
        face = [
            project_point(*point) for point in ((x0, 0, z0), (x1, 0, z1), (x1, 1, z1), (x0, 1, z0))
        ]
        if face[1][0] > face[0][0]:
            shade = 0.55 + 0.3 * math.cos(side * math.pi / 2 - 0.7 * yaw - 1.2 * light)
            canvas.draw_polygon(convert_hue(0.15 + 0.18 * hue, value=shade), face)
    canvas.draw_polygon(
        convert_hue(0.15 + 0.18 * hue), [project_point(x, 1, z) for x, z in corners]
    )
    return canvas.to_array()


def render_grid(row: int, column: int, key: int, door: int, switch: int) -> np.ndarray:
    canvas = Canvas((0, 0, 0))
    canvas.draw_rectangle((100, 100, 100), 0.72, 0, 0.85, 1)
    canvas.draw_rectangle((220, 200, 40), 0.72, 0.43, 0.85, 0.57 if door else 0.46)
    canvas.draw_circle(convert_hue(key / 4), (0.93, 0.2), 0.05)
    canvas.draw_line((200, 200, 255), (0.93, 0.85), (0.89 + 0.08 * switch, 0.74), 0.025)
    x, y = 0.08 + 0.14 * column, 0.1 + 0.2 * row
    canvas.draw_polygon((255, 40, 40), [(x - 0.05, y - 0.05), (x + 0.06, y), (x - 0.05, y + 0.05)])
    return canvas.to_array()


def render_camera(pan: Point, zoom: float, exposure: float, marker: float) -> np.ndarray:
    half_width = 130 + 30 * zoom
    left, top = 256 + 85 * pan[0] - half_width, 256 + 85 * pan[1] - half_width
    view = make_texture(0).subsurface((left, top, 2 * half_width, 2 * half_width))
    canvas = Canvas(pygame.transform.scale(view, (256, 256)))
    canvas.draw_circle((255, 255, 255), (0.5 + 0.38 * marker, 0.85), 0.06)
    return (canvas.to_array() * (0.75 + 0.25 * exposure)).astype(np.uint8)


def render_distractor(puck: Point, paddle: float, tilt: float, clouds: Point) -> np.ndarray:
    left, top = 128 + 120 * clouds[0], 128 + 120 * clouds[1]
    canvas = Canvas(make_texture(1).subsurface((left, top, 256, 256)))
    canvas.draw_rectangle((250, 250, 250), 0.38 + 0.34 * paddle, 0.9, 0.62 + 0.34 * paddle, 0.95)
    canvas.draw_line(
        (10, 10, 10), offset_point((0.5, 0.14), 1.57 + 0.7 * tilt, 0.17), (0.5, 0.14), 0.04
    )
    canvas.draw_circle((255, 30, 30), (0.5 + 0.4 * puck[0], 0.55 + 0.24 * puck[1]), 0.06)
    return canvas.to_array()


@functools.cache
def make_mixing_weights(input_count: int) -> tuple[np.ndarray, ...]:
    """Return the fixed weights of a three-layer network from `input_count` values to 32 sensors."""
    rng, shapes = np.random.default_rng(0), ((input_count, 64), (64, 64), (64, 32))
    return tuple(1.5 * rng.normal(size=shape) / math.sqrt(shape[0]) for shape in shapes)


def render_sensors(
    force: Point, speed: float, heat: float, phase: float, gear: int, valve: int
) -> np.ndarray:
    inputs = np.array(
        [*force, speed, heat, math.sin(phase), math.cos(phase), gear - 1, valve - 0.5]
    )
    first, second, third = make_mixing_weights(len(inputs))
    return (np.tanh(np.tanh(inputs @ first) @ second) @ third).astype(np.float32)


DEVELOPMENT_SCENES = {
    "sprites": Scene(
        (Variable("ball", size=2), Variable("square", size=2), Variable("radius"), Variable("hue")),
        render_sprites,
    ),
    "arm": Scene(
        (Variable("shoulder"), Variable("elbow"), Variable("wrist"), Variable("base")), render_arm
    ),
    "dials": Scene(
        (
            Variable("pressure"),
            Variable("flow"),
            Variable("compass", "angle"),
            Variable("slider"),
            Variable("lamp"),
            Variable("mode", "categorical", 3),
        ),
        render_dials,
        noise_std=4,
    ),
    "cube": Scene(
        (
            Variable("position", size=2),
            Variable("yaw"),
            Variable("hue"),
            Variable("wall"),
            Variable("light"),
        ),
        render_cube,
    ),
    "grid": Scene(
        (
            Variable("row", "categorical", 5),
            Variable("column", "categorical", 5),
            Variable("key", "categorical", 4),
            Variable("door", "categorical", 2),
            Variable("switch", "categorical", 2),
        ),
        render_grid,
    ),
    "camera": Scene(
        (Variable("pan", size=2), Variable("zoom"), Variable("exposure"), Variable("marker")),
        render_camera,
        noise_std=3,
    ),
    "distractor": Scene(
        (
            Variable("puck", size=2),
            Variable("paddle"),
            Variable("tilt"),
            Variable("clouds", size=2, targeted=False),
        ),
        render_distractor,
    ),
    "sensors": Scene(
        (
            Variable("force", size=2),
            Variable("speed"),
            Variable("heat"),
            Variable("phase", "angle"),
            Variable("gear", "categorical", 3),
            Variable("valve", "categorical", 2),
        ),
        render_sensors,
        noise_std=0.02,
    ),
    **ADDITIONAL_SCENES,
}
