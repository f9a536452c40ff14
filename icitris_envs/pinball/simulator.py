"""The Causal Pinball benchmark of Lippe et al. (2022)."""

import numpy as np

from icitris_envs.pinball import rules
from icitris_envs.pinball.board import BALL_HIGH, BALL_LOW, PADDLE_HIGH, PADDLE_LOW, RAMP_FOOT
from icitris_envs.pinball.config import PinballConfig
from icitris_envs.pinball.physics import Table
from icitris_envs.pinball.render import Renderer
from icitris_envs.pinball.system import PINBALL_SYSTEM, SCORE_COUNT
from icitris_envs.policies import IndependentTargets, Seed, TargetPolicy
from icitris_envs.simulator import Factors, Floats, Frames, Simulator, Targets

TARGET_RATES = (0.1, 0.05, 0.2, 0.2, 0.05)


def _build_factor_ranges(min_y: float, max_speed: float) -> Factors:
    ball = [
        (BALL_LOW, BALL_HIGH),
        (-max_speed, max_speed),
        (min_y, BALL_HIGH),
        (-max_speed, max_speed),
    ]
    columns = [*ball, *[(0, 1)] * 5, *[(PADDLE_LOW, PADDLE_HIGH)] * 2, (0, SCORE_COUNT - 1)]
    return np.array(columns, np.float32).T.copy()


class PinballSimulator(Simulator):
    """A ball, five bumper lights, two paddles and a score.

    The reward is the points that the ball's hits add to the score. A step that intervenes on the
    lights or on the score earns none.
    """

    config_class = PinballConfig
    channels = 4
    system = PINBALL_SYSTEM
    noise_shape = rules.UNIFORM_COUNT, rules.NORMAL_COUNT

    def __init__(self, config: PinballConfig) -> None:
        super().__init__(config)
        self.factor_range = _build_factor_ranges(min_y=BALL_LOW, max_speed=rules.SPEED_LIMIT)
        self.value_range = _build_factor_ranges(min_y=RAMP_FOOT, max_speed=6)
        self._table = Table()
        self._renderer = Renderer(*config.frame_size)

    def sample_independent(self, n: int, rng: np.random.Generator) -> Factors:
        low, high = _build_factor_ranges(min_y=RAMP_FOOT, max_speed=3)
        factors = rng.uniform(low, high, (n, 12))
        factors[:, 4:9] = rng.integers(0, 11, (n, 5)) / 10
        factors[:, 10] = rng.integers(2, 6, n)  # integers, as in the published splits
        factors[:, 11] = rng.integers(0, SCORE_COUNT, n)
        lowered_heights = PADDLE_LOW, PADDLE_LOW  # no paddle reaches these balls
        for row in factors:
            while self._table.find_free_position(row[0], row[2], lowered_heights) != (
                row[0],
                row[2],
            ):
                row[0], row[2] = rng.uniform(BALL_LOW, BALL_HIGH), rng.uniform(RAMP_FOOT, BALL_HIGH)
        return factors.astype(np.float32)

    def default_policy(self, seed: Seed) -> TargetPolicy:
        return IndependentTargets(len(TARGET_RATES), TARGET_RATES, seed)

    def advance(
        self, factors: Factors, targets: Targets, values: Factors | None, noise: Floats
    ) -> Floats:
        return rules.advance(self._table, factors, targets, values, noise, self.config.softness)

    def draw(self, factors: Factors) -> Frames:
        return self._renderer.draw(factors)
