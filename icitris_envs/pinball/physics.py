"""The ball's motion and collisions, simulated with pymunk."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymunk

from icitris_envs.jit import unfused_kernel
from icitris_envs.pinball import board

Ball = tuple[float, float, float, float]
"""x, vx, y, vy: the order of the factor columns."""

_MAX_SUBSTEP_DISTANCE = 0.3  # the maximum distance between two collision checks
_CLEARANCE = 1e-3  # the gap after a contact, so that rounding errors cannot repeat it
_THICKNESS = 8.0
_CELL_SIZE = 0.25  # of the grid that records where no contact is possible
_DAMPING, _PADDLE_DAMPING = 0.9, 0.3
_BALL_FILTER = pymunk.ShapeFilter(group=1)


class Table:
    """A pymunk space that simulates any ball, independently of earlier calls.

    pymunk caches contacts and their order. So the ball is re-added to the space on each call, and
    the spatial index of the obstacles never changes.
    """

    def __init__(self) -> None:
        self._space = space = pymunk.Space()
        if hasattr(pymunk, "SolverMode"):  # its default is due to change
            space.solver_mode = pymunk.SolverMode.BASELINE
        # `_resolve_overlaps` acts immediately; pymunk's gradual correction would outlast a step.
        space.collision_bias = 1.0
        static_body = space.static_body
        self._bumpers = [
            pymunk.Circle(static_body, board.BUMPER_RADIUS, c) for c in board.BUMPER_CENTERS
        ]
        self._paddle_bodies = [pymunk.Body(body_type=pymunk.Body.STATIC) for _ in range(2)]
        self._paddles = []
        for body, (left, right) in zip(self._paddle_bodies, board.PADDLE_SPANS, strict=True):
            body.position = 0, board.PADDLE_HIGH  # indexed at full height, which covers all others
            self._paddles.append(pymunk.Poly(body, _get_box_corners(left, -_THICKNESS, right, 0)))
        self._heights = [board.PADDLE_HIGH] * 2
        self._body = pymunk.Body(mass=1, moment=math.inf)
        self._ball = pymunk.Circle(self._body, board.BALL_RADIUS)
        self._ball.filter = _BALL_FILTER
        walls = [pymunk.Poly(static_body, corners) for corners in _build_wall_polygons()]
        shapes = [*walls, *self._bumpers, *self._paddles, self._ball]
        for shape in shapes:
            shape.elasticity = 1.0  # damping differs between x and y, so it is applied afterwards
        space.add(*self._paddle_bodies, self._body, *shapes)
        self._ball.collision_type = 1
        self._contacts: list[tuple[pymunk.Shape, pymunk.ContactPointSet]] = []
        space.on_collision(1, None, pre_solve=_record_contact, data=self._contacts)

    def simulate_balls(
        self, balls: np.ndarray, heights: np.ndarray, mask: np.ndarray
    ) -> np.ndarray:
        """Apply `simulate_ball` in place to the (N, 4) `balls` in `mask`; return (N, 5) hits.

        Most trajectories are straight lines, and only the others go through pymunk.
        """
        touched = np.zeros((len(balls), len(self._bumpers)), bool)
        grid = _compute_clear_cells()
        for index in _integrate_clear_paths(balls, heights, mask, grid, board.BALL_RADIUS).tolist():
            balls[index], bumpers = self.simulate_ball(
                balls[index].tolist(), heights[index].tolist()
            )
            for bumper in bumpers:
                touched[index, bumper] = True
        return touched

    def simulate_ball(self, ball: Ball, heights: Sequence[float]) -> tuple[Ball, list[int]]:
        """Return `ball` after one unit of time, and the indices of the bumpers that it touched."""
        x, vx, y, vy = ball
        space, body, contacts = self._space, self._body, self._contacts
        self._set_paddles(heights)
        body.position, body.velocity = (x, _lift_above_paddles(x, y, heights)), (vx, vy)
        space.remove(self._ball)
        space.add(self._ball)
        touched: list[int] = []
        # Contacts only slow the ball down, so no substep is longer than the first.
        substep_count = 1 + int(math.hypot(vx, vy) / _MAX_SUBSTEP_DISTANCE)
        for _ in range(substep_count):
            space.step(1 / substep_count)
            if contacts:
                shapes = [shape for shape, _ in contacts]
                touched += (i for i, bumper in enumerate(self._bumpers) if bumper in shapes)
                on_paddle = self._paddles[0] in shapes or self._paddles[1] in shapes
                vx, vy = body.velocity
                body.velocity = _DAMPING * vx, (_PADDLE_DAMPING if on_paddle else _DAMPING) * vy
                self._resolve_overlaps()
        (x, y), (vx, vy) = body.position, body.velocity
        return (x, vx, y, vy), touched

    def find_free_position(
        self, x: float, y: float, heights: Sequence[float]
    ) -> tuple[float, float]:
        """Return (`x`, `y`) if a ball fits there, and otherwise a nearby free position."""
        self._set_paddles(heights)
        y = _lift_above_paddles(x, y, heights)
        for _ in range(4):  # leaving one obstacle can lead into its neighbor
            nearest = self._space.point_query_nearest((x, y), board.BALL_RADIUS, _BALL_FILTER)
            if nearest is None:
                break
            depth = board.BALL_RADIUS - nearest.distance + _CLEARANCE
            x, y = x + depth * nearest.gradient.x, y + depth * nearest.gradient.y
        return x, y

    def is_clear(self, x: float, y: float, distance: float) -> bool:
        """Return whether no obstacle lies within `distance` while the paddles are lowered."""
        self._set_paddles((board.PADDLE_LOW, board.PADDLE_LOW))
        return self._space.point_query_nearest((x, y), distance, _BALL_FILTER) is None

    def _set_paddles(self, heights: Sequence[float]) -> None:
        for paddle_index, height in enumerate(heights):
            if height != self._heights[paddle_index]:
                self._heights[paddle_index] = height
                self._paddle_bodies[paddle_index].position = 0, height
                self._paddles[paddle_index].cache_bb()  # moves the shape without touching the index

    def _resolve_overlaps(self) -> None:
        """Move the ball out of every shape that it overlaps."""
        dx = dy = 0.0
        for _, contact in self._contacts:
            nx, ny = contact.normal  # from the ball to the obstacle
            depth = max(0, _CLEARANCE - contact.points[0].distance + dx * nx + dy * ny)
            dx, dy = dx - depth * nx, dy - depth * ny
        x, y = self._body.position
        self._body.position = x + dx, y + dy
        self._contacts.clear()


@functools.cache
def _compute_clear_cells() -> np.ndarray:
    """Return by (x, y) cell whether a ball anywhere in it can touch only a raised paddle."""
    table, distance = Table(), board.BALL_RADIUS + _CELL_SIZE / math.sqrt(2) + _CLEARANCE
    centers = np.arange(_CELL_SIZE / 2, board.SIZE, _CELL_SIZE).tolist()
    return np.array([[table.is_clear(x, y, distance) for y in centers] for x in centers])


@unfused_kernel
def _integrate_clear_paths(
    balls: np.ndarray, heights: np.ndarray, mask: np.ndarray, is_clear: np.ndarray, radius: float
) -> np.ndarray:
    """Move the balls that cannot touch anything as pymunk would. Return the others' indices."""
    remaining, board_size = mask.copy(), len(is_clear) * _CELL_SIZE
    for index in np.flatnonzero(mask):
        x, vx, y, vy = balls[index]
        min_y = max(heights[index, 0], heights[index, 1]) + radius + _CLEARANCE
        if y < min_y:
            continue
        substep_count = 1 + int(math.hypot(vx, vy) / _MAX_SUBSTEP_DISTANCE)
        for _ in range(substep_count):
            x, y = x + vx * (1 / substep_count), y + vy * (1 / substep_count)
            is_inside = 0 <= x < board_size and min_y <= y < board_size
            if not (is_inside and is_clear[int(x / _CELL_SIZE), int(y / _CELL_SIZE)]):
                break
        else:
            for column, value in enumerate((x, vx, y, vy)):
                balls[index, column] = value + 0.0  # as in pymunk, -0.0 becomes 0.0
            remaining[index] = False
    return np.flatnonzero(remaining)


def _record_contact(arbiter: pymunk.Arbiter, space: pymunk.Space, contacts: Any) -> None:
    contacts.append((arbiter.shapes[1], arbiter.contact_point_set))


def _lift_above_paddles(x: float, y: float, heights: Sequence[float]) -> float:
    """Return `y`, or the paddle's top if it rose past the ball's center without a strike."""
    height = heights[0] if x <= board.SIZE / 2 else heights[1]
    return height + board.BALL_RADIUS if y < height else y


def _get_box_corners(
    left: float, bottom: float, right: float, top: float
) -> list[tuple[float, float]]:
    return [(left, bottom), (right, bottom), (right, top), (left, top)]


def _build_wall_polygons() -> list[list[tuple[float, float]]]:
    """Return convex polygons, thick enough that an overlap resolves toward the table."""
    low, high = -_THICKNESS, board.SIZE + _THICKNESS
    ramp_end = board.GAP[0]
    slope = (board.RAMP_TOP - board.RAMP_FOOT) / (ramp_end - board.WALL_THICKNESS)
    max_height = board.RAMP_FOOT + slope * (ramp_end - low)
    left = [
        _get_box_corners(low, low, board.WALL_THICKNESS, high),
        [(low, low), (ramp_end, low), (ramp_end, board.RAMP_FOOT), (low, max_height)],
    ]
    right = [[(board.SIZE - x, y) for x, y in corners] for corners in left]
    return [*left, *right, _get_box_corners(low, board.SIZE - board.WALL_THICKNESS, high, high)]
