"""Causal3DIdent's mechanisms, against the published description."""

import gymnasium
import numpy as np
import pytest
from scipy import stats

from icitris_envs import ENV_IDS

ENV_COUNT = 5000
TAU = 2 * np.pi


def make_vec(**options):
    return gymnasium.make_vec(ENV_IDS["causal3d"], ENV_COUNT, observation="factors", **options)


@pytest.fixture(scope="module")
def envs():
    return make_vec()


def wrap_angles(angles):
    return np.angle(np.exp(1j * angles))


def test_names_graphs_and_rates_match_publication(envs):
    names = envs.variable_names
    assert names == ("pos", "rot", "rot-spot", "hue-object", "hue-spot", "hue-back", "obj-shape")
    assert envs.factor_names == ("pos-x", "pos-y", "pos-z", "rot-alpha", "rot-beta", *names[2:])
    assert {f"{names[i]} {names[j]}" for i, j in np.argwhere(envs.instant_graph)} == {
        *("hue-back hue-spot", "hue-back hue-object", "hue-spot hue-object"),
        *("obj-shape hue-object", "hue-back rot", "hue-object rot", "rot pos", "pos rot-spot"),
    }
    assert np.array_equal(envs.temporal_graph, np.eye(7))
    rates = envs.default_policy(0).sample(20_000).mean(axis=0)
    assert rates == pytest.approx([0.1] * 7, abs=0.01)


def test_each_factor_moves_halfway_to_its_goal_with_independent_noise(envs, step_from):
    old = envs.sample_independent_factors(ENV_COUNT, 0)
    new, _ = step_from(envs, old, np.zeros((ENV_COUNT, 7)))
    x, y, _, alpha, beta, _, hue, spot, back, shape = new.T.astype(float)
    mean = np.angle(np.exp(1j * spot) + np.exp(1j * back))
    by_shape = 0, TAU / 5, mean, 2 * TAU / 5, mean + np.pi, 3 * TAU / 5, 4 * TAU / 5
    position_goals = 1.5 * np.column_stack([np.sin(beta), np.sin(alpha), np.cos(alpha)])
    angle_goals = np.column_stack(
        [back, hue, np.arctan2(x, y), np.choose(shape.astype(int), by_shape), -back, old[:, 8]]
    )
    noise = np.hstack(
        [
            (new[:, :3] - (old[:, :3] + position_goals) / 2) / 0.1,
            wrap_angles(new[:, 3:9] - old[:, 3:9] - wrap_angles(angle_goals - old[:, 3:9]) / 2)
            / 0.15,
        ]
    )
    assert min(stats.kstest(column, "norm").pvalue for column in noise.T) > 0.001
    assert np.abs(noise).max() < 5
    assert np.corrcoef(noise.T) == pytest.approx(np.eye(9), abs=0.05)
    assert np.mean(shape != old[:, 9]) == pytest.approx(0.05 * 6 / 7, abs=0.01)
    assert ((new[:, 3:9] >= 0) & (new[:, 3:9] < TAU)).all()


def test_out_of_range_position_is_resampled_not_clipped(envs, step_from):
    action = envs.do(rot=(0, np.pi / 2))  # the goals of x and z are 1.5
    new, _ = step_from(envs, [2, 0, 2, 0, 0, 0, 0, 0, 0, 0], action)
    assert 1.99 < new[:, [0, 2]].max() < 2


def test_interventions_and_independent_factors_are_uniform(envs, step_from):
    targeted, _ = step_from(envs, np.zeros(10), np.ones((ENV_COUNT, 7)))
    for factors in (targeted, envs.sample_independent_factors(ENV_COUNT, 0)):
        fractions = np.hstack([factors[:, :3] / 4 + 0.5, factors[:, 3:9] / TAU])
        assert min(stats.kstest(column, "uniform").pvalue for column in fractions.T) > 0.001
        assert np.bincount(factors[:, 9].astype(int)) / ENV_COUNT == pytest.approx(1 / 7, abs=0.02)
        assert np.corrcoef(factors.T) == pytest.approx(np.eye(10), abs=0.05)


def test_specified_values_are_applied_exactly(envs, step_from):
    action = envs.do(pos=(-2, 0.5, 2), rot=(1, 6), hue_back=TAU, obj_shape=2.8)
    new, _ = step_from(envs, np.ones(10), action)
    assert (new[:, [0, 1, 2, 3, 4, 9]] == [-2, 0.5, 2, 1, 6, 3]).all()
    assert new[:, 8] == pytest.approx(0, abs=1e-6)


def test_soft_interventions_use_shortest_arc_and_discrete_shapes(step_from):
    envs = make_vec(softness=0.25)
    old = [0, 0, 0, 0, 0, 0, 0, 0, TAU - 0.6, 0]
    new, _ = step_from(envs, old, envs.do(hue_back=0.6, obj_shape=6))
    assert new[:, 8].mean() == pytest.approx(0.3, abs=0.005)
    assert np.mean(new[:, 9] == 0) == pytest.approx(0.25 * (1 - 0.05 * 6 / 7), abs=0.02)
    assert np.mean(new[:, 9] == 6) == pytest.approx(0.75, abs=0.02)


def test_reward_follows_floor_hue_but_not_position_interventions(envs):
    def get_reward(**variable_values):
        envs.reset(seed=0)
        return [envs.step(envs.do(**variable_values))[1] for _ in range(12)][-1].mean()

    # α then has a variance of 0.15² / (1 - 1/4) = 0.03.
    assert get_reward(hue_back=0) == pytest.approx(1.5 * np.exp(-0.03 / 2), abs=0.01)
    assert get_reward(hue_back=np.pi) == get_reward(pos=(0, 0, 2)) == 0
