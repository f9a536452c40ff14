"""Pinball's variables, factor columns and graphs."""

import numpy as np

from icitris_envs.causal import CausalSystem, Factor, build_graph, freeze_graph

BALL, BUMPERS, PADDLE_LEFT, PADDLE_RIGHT, SCORE = range(5)
SCORE_COUNT = 20

PINBALL_SYSTEM = CausalSystem(
    variable_names=("ball", "cyl", "paddle_left", "paddle_right", "score"),
    factors=(
        Factor("ball_x", BALL, centre=16.0, gain=1 / 4, bound=4.0),
        Factor("ball_x_vel", BALL, bound=8.0),
        Factor("ball_y", BALL, centre=16.0, gain=3 / 16, bound=3.0),
        Factor("ball_y_vel", BALL, gain=0.75, bound=6.0),
        *(Factor(f"cyl_{i}_active", BUMPERS, centre=0.5, gain=3.0, bound=1.5) for i in range(5)),
        Factor("paddle_left_y_pos", PADDLE_LEFT, centre=4.0, gain=0.75, bound=1.5),
        Factor("paddle_right_y_pos", PADDLE_RIGHT, centre=4.0, gain=0.75, bound=1.5),
        Factor("score", SCORE, kind="categorical", bound=SCORE_COUNT),
    ),
    instant_graph=build_graph(
        5, (PADDLE_LEFT, BALL), (PADDLE_RIGHT, BALL), (BALL, BUMPERS), (BUMPERS, SCORE)
    ),
    temporal_graph=freeze_graph(np.eye(5)),
    # A hit depends on the ball's whole trajectory. A strike depends on the paddle being targeted,
    # about which its previous height is informative.
    unscored_temporal=build_graph(5, (BALL, BUMPERS), (PADDLE_LEFT, BALL), (PADDLE_RIGHT, BALL)),
)
