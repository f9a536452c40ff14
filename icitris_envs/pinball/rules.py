"""One step of N Pinball tables: the paddles, then the ball, the lights and the score."""

import math

import numpy as np

from icitris_envs.jit import unfused_kernel
from icitris_envs.pinball import board
from icitris_envs.pinball.physics import Table
from icitris_envs.pinball.system import BALL, BUMPERS, PADDLE_LEFT, SCORE, SCORE_COUNT
from icitris_envs.simulator import Factors, Floats, Targets

UNIFORM_COUNT, NORMAL_COUNT = 18, 2
SPEED_LIMIT = 12.0  # twice the highest in the published data; it bounds the factors' space
STRIKE_HEIGHT = 4.0
_DRAG, _GRAVITY = 0.98, 0.1

# Start columns in the factors and in a step's noise. Each use of noise has separate columns.
_X, _VX, _Y, _VY, _LIGHTS, _PADDLES, _SCORE = 0, 1, 2, 3, 4, 9, 11
_FALL_NOISE, _STRIKE_NOISE, _POINT_NOISE = 10, 12, 13
# Passed as arguments, because the kernel cache does not track changes to `board`.
_PADDLE_SPANS = np.array(board.PADDLE_SPANS)
_PADDLE_DIMENSIONS = board.PADDLE_LOW, board.RAMP_FOOT, board.BALL_RADIUS


def advance(
    table: Table,
    factors: Factors,
    targets: Targets,
    values: Factors | None,
    noise: Floats,
    softness: float,
) -> Floats:
    """Advance the (N, 12) `factors` in place, and return the (N,) points that each ball scored."""
    state, softness = factors.astype(np.float64), float(softness)
    intervention_values = (
        _sample_intervention_values(noise) if values is None else values.astype(np.float64)
    )
    _move_paddles(
        state, targets, intervention_values, noise, softness, _PADDLE_SPANS, *_PADDLE_DIMENSIONS
    )
    balls, heights = state[:, :_LIGHTS], state[:, _PADDLES:_SCORE]
    is_moving = np.ones(len(state), bool) if softness else ~targets[:, BALL]
    touched = table.simulate_balls(balls, heights, is_moving)
    for index in _update_balls(balls, is_moving, targets, intervention_values, softness).tolist():
        x, _, y, _ = balls[index].tolist()
        balls[index, _X], balls[index, _Y] = table.find_free_position(x, y, heights[index].tolist())
    _clip_positions(balls, board.BALL_LOW, board.BALL_HIGH)
    points = _update_lights_and_score(
        state, touched, targets, intervention_values, noise, softness, SCORE_COUNT
    )
    factors[:] = state
    return points


@unfused_kernel
def _sample_intervention_values(noise: Floats) -> Floats:
    """Return the intervention values for actions that do not specify any."""
    values = np.empty((len(noise), _SCORE + 1))
    for index in range(len(noise)):
        row, samples = values[index], noise[index]
        row[_X], row[_VX] = 12.7 + 6.6 * samples[0], 0.5 * samples[UNIFORM_COUNT]
        row[_Y], row[_VY] = 7 + 2 * samples[1], 0.5 * samples[UNIFORM_COUNT + 1] - 0.5
        for light in range(_PADDLES - _LIGHTS):
            row[_LIGHTS + light] = samples[2 + light] < 0.5
        row[_PADDLES], row[_PADDLES + 1] = 4 + 2 * samples[7], 4 + 2 * samples[8]
        row[_SCORE] = int(5 * samples[9])
    return values


@unfused_kernel
def _move_paddles(
    state: Floats,
    targets: Targets,
    values: Floats,
    noise: Floats,
    softness: float,
    spans: Floats,
    min_height: float,
    ramp_foot: float,
    radius: float,
) -> None:
    """Lower or set both paddles. The highest one set to `STRIKE_HEIGHT` or more strikes."""
    for index in range(len(state)):
        row, striker = state[index], -1
        heights = row[_PADDLES:_SCORE]
        for paddle in range(2):
            lowered_height = heights[paddle] - 0.5 - 1.5 * noise[index, _FALL_NOISE + paddle]
            heights[paddle] = max(min_height, lowered_height)
            if targets[index, PADDLE_LEFT + paddle]:
                value = values[index, _PADDLES + paddle]
                heights[paddle] = _blend_values(value, heights[paddle], softness)
                if value >= STRIKE_HEIGHT and (striker < 0 or heights[paddle] > heights[striker]):
                    striker = paddle
        if striker >= 0 and row[_Y] < ramp_foot and (softness or not targets[index, BALL]):
            speed = 1 + 3 * noise[index, _STRIKE_NOISE]
            _strike_ball(row, spans[striker], heights[striker], speed, radius)


@unfused_kernel
def _strike_ball(ball: Floats, span: Floats, height: float, speed: float, radius: float) -> None:
    (left, right), x, y = span, ball[_X], ball[_Y]
    if left <= x <= right:
        ball[_Y], ball[_VY] = 8.0, speed
        return
    direction, edge = (-1, left) if x < left else (1, right)
    if math.hypot(x - edge, max(0, y - height)) <= radius:
        impulse = math.sqrt(2) * speed
        ball[_X], ball[_VX] = x + direction * (7.1 - y), ball[_VX] + direction * impulse
        ball[_Y], ball[_VY] = 7.1, impulse


@unfused_kernel
def _update_balls(
    balls: Floats, is_moving: np.ndarray, targets: Targets, values: Floats, softness: float
) -> np.ndarray:
    """Apply drag, gravity and interventions. Return the indices of the targeted balls."""
    for index in range(len(balls)):
        ball = balls[index]
        if is_moving[index]:
            ball[_VX] = _clip(_DRAG * ball[_VX], -SPEED_LIMIT, SPEED_LIMIT)
            ball[_VY] = _clip(_DRAG * (ball[_VY] - _GRAVITY), -SPEED_LIMIT, SPEED_LIMIT)
        if targets[index, BALL]:
            for column in range(len(ball)):
                ball[column] = _blend_values(values[index, column], ball[column], softness)
    return np.flatnonzero(targets[:, BALL])


@unfused_kernel
def _clip_positions(balls: Floats, low: float, high: float) -> None:
    for ball in balls:
        ball[_X], ball[_Y] = _clip(ball[_X], low, high), _clip(ball[_Y], low, high)


@unfused_kernel
def _update_lights_and_score(
    state: Floats,
    touched: np.ndarray,
    targets: Targets,
    values: Floats,
    noise: Floats,
    softness: float,
    score_count: int,
) -> Floats:
    rewards = np.zeros(len(state))
    for index in range(len(state)):
        row, points = state[index], 0
        for bumper in range(_PADDLES - _LIGHTS):
            light = row[_LIGHTS + bumper]
            # Rounding keeps a fading light at multiples of 0.1.
            light = round(light * 1e5 - 1e4) / 1e5 if light > 0.1 else 0.0
            light = 1.0 if touched[index, bumper] else light
            if targets[index, BUMPERS]:
                light = _blend_values(values[index, _LIGHTS + bumper], light, softness)
            row[_LIGHTS + bumper] = light
            points += light == 1 and noise[index, _POINT_NOISE + bumper] < 0.95
        row[_SCORE] = (row[_SCORE] + points) % score_count
        if targets[index, SCORE]:
            row[_SCORE] = round(_blend_values(values[index, _SCORE], row[_SCORE], softness))
        elif not targets[index, BUMPERS]:
            rewards[index] = points
    return rewards


@unfused_kernel
def _blend_values(intervention_value: float, observational_value: float, softness: float) -> float:
    return intervention_value + softness * (observational_value - intervention_value)


@unfused_kernel
def _clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value
