"""A scene whose targets depend on the state: a click hits an object only where it is."""

import numpy as np

from icitris_learn.benchmark.scenes.canvas import Canvas, Point, convert_hue
from icitris_learn.benchmark.scenes.generator import Scene, Variable

HIT_RADIUS = 0.35


def render_clicks(disc: Point, box: Point, lamp: float, shutter: float) -> np.ndarray:
    canvas = Canvas((30, 34, 40))
    canvas.draw_circle(convert_hue(0.3 + 0.15 * lamp), (0.93, 0.07), 0.06)
    canvas.draw_rectangle((200, 200, 190), 0, 0.93, 0.5 + 0.4 * shutter, 1)
    x, y = 0.5 + 0.35 * box[0], 0.5 + 0.35 * box[1]
    canvas.draw_rectangle((70, 120, 240), x - 0.09, y - 0.09, x + 0.09, y + 0.09)
    canvas.draw_circle((240, 90, 60), (0.5 + 0.35 * disc[0], 0.5 + 0.35 * disc[1]), 0.07)
    return canvas.to_array()


def select_clicked(
    clicks: np.ndarray, disc: np.ndarray, box: np.ndarray, lamp: np.ndarray, shutter: np.ndarray
) -> np.ndarray:
    """The lamp has a fixed button. The shutter's strip works only while `lamp` is positive."""
    return np.column_stack(
        [
            np.linalg.norm(clicks - disc, axis=1) < HIT_RADIUS,
            np.abs(clicks - box).max(1) < HIT_RADIUS,
            (clicks[:, 0] > 0.4) & (clicks[:, 1] < -0.4),
            (clicks[:, 1] > 0.6) & (lamp[:, 0] > 0),
        ]
    )


CLICKS_SCENE = Scene(
    (Variable("disc", size=2), Variable("box", size=2), Variable("lamp"), Variable("shutter")),
    render_clicks,
    select_targets=select_clicked,
)
