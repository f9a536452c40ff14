import gymnasium
import numpy as np
import pytest

from icitris_envs import ENV_IDS
from icitris_envs.pinball.physics import Table

X, VX, Y, VY, LEFT, RIGHT, SCORE = 0, 1, 2, 3, 9, 10, 11
LIGHTS = slice(4, 9)
BUMPERS = np.array([(11, 16), (16, 21), (21, 16), (11, 26), (21, 26)])


def make_vec(env_count, **options):
    return gymnasium.make_vec(ENV_IDS["pinball"], env_count, observation="factors", **options)


@pytest.fixture(scope="module")
def envs():
    return make_vec(400)


@pytest.fixture
def step_ball(envs, step_from):
    """Return a function that steps from a ball (x, vx, y, vy) and targets the named variables."""

    def step(ball, /, *targeted, lights=(0,) * 5, paddles=(2, 2), score=0, **variable_values):
        targets = np.tile(np.isin(envs.variable_names, targeted), (envs.num_envs, 1))
        action = envs.do(**variable_values) if variable_values else targets
        return step_from(envs, [*ball, *lights, *paddles, score], action)

    return step


@pytest.fixture(scope="module")
def rollout_factors():
    envs = make_vec(30, max_episode_steps=-1)
    envs.reset(seed=0)
    actions = envs.default_policy(0).sample(75_000).reshape(2500, 30, 5)
    return np.concatenate([envs.step(action)[0] for action in actions][20:])


def assert_spans_range(values, low, high):
    margin = 0.03 * (high - low)
    assert low - 1e-5 <= values.min() < low + margin and high - margin < values.max() <= high + 1e-5


def test_free_motion_fades_lights_and_lowers_paddles(step_ball):
    new, rewards = step_ball(
        (6, 1, 20, 2), lights=(1, 0.5, 0.1, 0, 0.05), paddles=(6, 2.4), score=7
    )
    assert new[0, :9] == pytest.approx([7, 0.98, 22, 0.98 * 1.9, 0.9, 0.4, 0, 0, 0])
    assert_spans_range(new[:, LEFT], 4, 5.5)
    assert set(new[:, RIGHT]) == {2} and set(new[:, SCORE]) == {7} and not rewards.any()


@pytest.mark.parametrize(
    ("ball", "expected_velocity"),
    [
        ((3.5, -2, 20, 1), (1.8, 0.9)),  # the left wall
        ((16, 1, 28.5, 2), (0.9, -1.8)),  # the ceiling
        ((13.5, 0.5, 3.5, -2), (0.45, 0.6)),  # a paddle
        ((16, 0.5, 3.2, -2), (0.45, 0.6)),  # the seam between the paddles is one contact
        ((6.5, 0, 11.5, -2), (0.9 * 2 * 92 / 109.64, 0.9 * 2 * 59.64 / 109.64)),  # a ramp
    ],
)
def test_bounce_reflects_and_damps_velocity(step_ball, ball, expected_velocity):
    new, _ = step_ball(ball)
    assert new[0, [VX, VY]] == pytest.approx(
        [0.98 * expected_velocity[0], 0.98 * (expected_velocity[1] - 0.1)], abs=0.02
    )


def test_bumper_hit_activates_light_and_scores(step_ball):
    hit = (21, 0, 13, 1)
    new, rewards = step_ball(hit, score=19)
    assert new[0, LIGHTS].tolist() == [0, 0, 1, 0, 0] and new[0, VY] == pytest.approx(-0.98)
    assert np.array_equal(new[:, SCORE], np.where(rewards, 0, 19))
    assert rewards.mean() == pytest.approx(0.95, abs=0.03)
    for variable in ("ball", "cyl", "score"):
        assert not step_ball(hit, variable)[1].any()
    new, rewards = step_ball(hit, cyl=[1, 1, 1, 1, 0.9])
    assert new[:, SCORE].mean() == pytest.approx(3.8, abs=0.08) and not rewards.any()


def test_sampled_intervention_values_match_distributions(step_ball, envs):
    new, _ = step_ball((14, 0, 3, 0), *envs.variable_names)
    for column, low, high in ((X, 12.7, 19.3), (Y, 7, 9), (LEFT, 4, 6), (RIGHT, 4, 6)):
        assert_spans_range(new[:, column], low, high)
    assert new[:, [VX, VY]].mean(axis=0) == pytest.approx([0, -0.5], abs=0.08)
    assert new[:, [VX, VY]].std(axis=0) == pytest.approx([0.5, 0.5], abs=0.06)
    assert set(new[:, LIGHTS].flat) == {0, 1} and set(new[:, SCORE]) == set(range(5))


def test_specified_values_are_applied_exactly(step_ball):
    new, _ = step_ball(
        (14, 0, 3, 0), ball=(5, 1, 20, -2), cyl=0.5, paddle_left=3, paddle_right=6, score=17
    )
    assert new[0].tolist() == [5, 1, 20, -2, *[0.5] * 5, 3, 6, 17]


def test_strike_from_below_launches_ball(step_ball):
    new, _ = step_ball((14, 0.5, 6, 0), "paddle_left")
    speed = new[:, Y] - 8
    assert_spans_range(speed, 1, 4)
    assert new[:, VY] == pytest.approx(0.98 * (speed - 0.1), abs=1e-5)
    assert new[:, X] == pytest.approx(14.5)


def test_strike_from_side_deflects_ball(step_ball):
    new, _ = step_ball((16.5, 0, 5, 0), paddle_left=5)
    impulse = new[:, Y] - 7.1
    assert_spans_range(impulse / np.sqrt(2), 1, 4)
    assert new[:, X] == pytest.approx(16.5 + 2.1 + impulse, abs=1e-4)


def test_only_highest_raised_paddle_strikes_low_ball(step_ball):
    def is_struck(ball, **heights):
        return step_ball(ball, **heights)[0][:, Y] >= 9

    low = (14, 0, 5.5, 0)
    assert (
        is_struck(low, paddle_left=4).all()
        and is_struck(low, paddle_left=5, paddle_right=4.5).all()
    )
    assert not is_struck(low, paddle_left=3.9).any()
    assert not is_struck(low, paddle_left=4.5, paddle_right=5).any()
    assert not is_struck((14, 0, 7.1, 0), paddle_left=6).any()


def test_previous_paddle_height_predicts_but_does_not_cause_strike(step_ball):
    """A high paddle has just struck if it was low before, and may be falling if it was not."""
    ball = (14, 0, 6.9, 0)
    rising, falling = step_ball(ball, "paddle_left")[0], step_ball(ball, paddles=(6, 2))[0]
    assert rising[:, LEFT].min() >= 4 and falling[:, LEFT].min() >= 4
    assert rising[:, Y].min() >= 9 and falling[:, Y].max() < 7
    assert np.array_equal(step_ball(ball, "paddle_left", paddles=(6, 2))[0], rising)


@pytest.mark.parametrize("softness", [0, 0.5])
def test_ball_stays_in_bounds_under_extreme_interventions(softness):
    envs, rng = make_vec(50, actions="values", softness=softness), np.random.default_rng(0)
    envs.reset(seed=0)
    space, states = envs.action_space["values"], []
    for _ in range(199):
        fractions = rng.choice([0, 1, rng.random()], space.shape)
        targets = rng.random((50, 5)) < [0.2, 0, 0.5, 0.5, 0]
        action = {"targets": targets, "values": space.low + fractions * (space.high - space.low)}
        states.append(envs.step(action)[0])
        assert states[-1] in envs.observation_space
    new = np.concatenate(states)
    centers = new[:, [X, Y]]
    assert np.linalg.norm(centers[:, None] - BUMPERS, axis=2).min() > 2.45
    # Sample the ball's rim, a little inside it: no point may lie in a wall, block, ramp or paddle.
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    x, y = new[:, [X]] + 0.9 * np.cos(angles), new[:, [Y]] + 0.9 * np.sin(angles)
    outwards = np.abs(x - 16) - 4.8
    floor = np.where(
        outwards > 0, 7 + outwards * 5 / 9.2, np.where(x < 16, new[:, [LEFT]], new[:, [RIGHT]])
    )
    assert (y > floor).all() and y.max() < 30 and outwards.max() < 9.2


def test_ball_simulation_is_independent_of_earlier_calls():
    rng, reused_table, bounce_count = np.random.default_rng(0), Table(), 0
    for _ in range(400):
        # Among the paddles, where the ball often touches several shapes at once.
        ball = tuple(rng.uniform([12.2, -2, 3, -2], [19.8, 2, 7.5, 0.5]))
        heights = rng.choice([2, 2, 3.5, 6], 2).tolist()
        result = reused_table.simulate_ball(ball, heights)
        assert result == Table().simulate_ball(ball, heights)
        bounce_count += result[0][VX] != ball[VX]
    assert bounce_count > 200


def test_batched_ball_simulation_matches_pymunk():
    rng, table = np.random.default_rng(0), Table()
    balls = rng.uniform([3, -2, 3, -2], [29, 2, 29, 2], (3000, 4))
    heights, mask = rng.uniform(2, 6, (3000, 2)), rng.random(3000) < 0.9
    expected, expected_touched = balls.copy(), np.zeros((3000, 5), bool)
    for index in np.flatnonzero(mask):
        expected[index], bumpers = table.simulate_ball(
            balls[index].tolist(), heights[index].tolist()
        )
        expected_touched[index, bumpers] = True
    assert 500 < (expected[:, VX] != balls[:, VX]).sum() < 2000
    np.testing.assert_array_equal(table.simulate_balls(balls, heights, mask), expected_touched)
    np.testing.assert_allclose(balls, expected, rtol=1e-12)


def test_independent_factors_match_distributions(envs):
    factors = envs.sample_independent_factors(5000, np.random.default_rng(0))
    for column, low, high in ((X, 3, 29), (Y, 7, 29), (VX, -3, 3), (VY, -3, 3), (LEFT, 2, 6)):
        assert_spans_range(factors[:, column], low, high)
    assert set(factors[:, RIGHT]) == {2, 3, 4, 5} and set(factors[:, SCORE]) == set(range(20))
    assert np.unique(factors[:, LIGHTS]) == pytest.approx(np.arange(11) / 10)
    assert np.linalg.norm(factors[:, None, [X, Y]] - BUMPERS, axis=2).min() >= 2.5
    assert np.corrcoef(factors.T) == pytest.approx(np.eye(12), abs=0.06)


def test_summary_statistics_match_publication(rollout_factors):
    assert rollout_factors[:, :4].std(axis=0) == pytest.approx([3.74, 0.87, 5.25, 1.2], rel=0.06)
    assert rollout_factors[:, [Y, LEFT, SCORE]].mean(axis=0) == pytest.approx(
        [10.3, 2.98, 4.85], rel=0.06
    )


def test_quantiles_match_the_published_data(rollout_factors, shared_data):
    packed = np.load(shared_data / "packed" / "pinball.npz")
    published, levels = packed["factors"] * packed["unit"], np.linspace(0.01, 0.99, 99)
    differences = np.quantile(rollout_factors, levels, axis=0) - np.quantile(
        published, levels, axis=0
    )
    assert (np.abs(differences).mean(axis=0) / published.std(axis=0)).max() < 0.08


@pytest.mark.parametrize("split", ["train", "test_indep"])
def test_frames_match_published_data(shared_data, split):
    data = np.load(shared_data / "published" / "pinball" / f"{split}.npz")
    env = gymnasium.make(ENV_IDS["pinball"]).unwrapped
    assert env.factor_names == tuple(data["keys"])
    assert env.variable_names == tuple(data["keys_targets"])
    error = np.abs(env.render_factors(data["latents"]).astype(int) - data["images"])
    assert error.mean() < 0.05 and error.max() <= 12


@pytest.mark.parametrize("size", [(64, 64), (48, 80)])
def test_discs_show_position_and_velocity_to_a_fraction_of_a_pixel(size):
    env = gymnasium.make(ENV_IDS["pinball"], size=size).unwrapped
    frame = env.render_factors([[16.13, -1.27, 12.41, 2.06, 0, 0, 0, 0, 0, 2, 2, 0]])[0] * 1.0
    rows, columns = np.indices(size) + 0.5
    x, y = columns / size[1] * 32, 32 - rows / size[0] * 32
    discs = ((230 - frame[..., 0]) / 51, 16.13, 12.41), (1 - frame[..., 3] / 255, 13.46, 20.12)
    for coverage, true_x, true_y in discs:
        coverage = coverage * (np.hypot(x - true_x, y - true_y) < 2)
        assert coverage.mean() * 32**2 == pytest.approx(np.pi, rel=0.02)
        center = [np.average(x, weights=coverage), np.average(y, weights=coverage)]
        assert center == pytest.approx([true_x, true_y], abs=0.02)
