"""Voronoi's position actions select targets as BISCUIT's two settings do."""

import gymnasium
import numpy as np
import pytest

import icitris_envs

ENV_ID = icitris_envs.ENV_IDS["voronoi"]


def step_positions(env_count, **options):
    """Return the environments, uniform positions in board pixels, and the step's info."""
    envs = gymnasium.make_vec(ENV_ID, env_count, observation="factors", **options)
    envs.reset(seed=0)
    actions = envs.default_policy(0).sample(env_count)
    assert envs.action_space.contains(actions)
    return envs, 16 + 24 * actions, envs.step(actions)[4]


def test_the_arm_targets_the_cells_within_two_pixels():
    envs, points, info = step_positions(1000, actions="position")
    distances = np.linalg.norm(points[:, None] - envs.simulator.world.sites, axis=2)
    is_near_board = ((points >= -2) & (points <= 34)).all(1)
    np.testing.assert_array_equal(info["targets"].any(1), is_near_board)
    assert info["targets"][is_near_board, distances.argmin(1)[is_near_board]].all()
    assert (distances - distances.min(1, keepdims=True))[info["targets"]].max() <= 4
    assert (info["targets"].sum(1) > 1).mean() > 0.05
    raw_values = 2 * np.arctanh(info["factors"][info["targets"]] / (7 * np.pi / 8))
    assert raw_values.std() == pytest.approx(0.4, abs=0.04)
    assert envs.config.noise_scale == 0.4


def test_each_region_targets_the_variables_with_its_bit():
    _, points, info = step_positions(300, actions="position_groups")
    is_on_board = ((points >= 0) & (points <= 32)).all(1)
    assert not info["targets"][~is_on_board].any()
    groups = {tuple(np.flatnonzero(row) + 1) for row in info["targets"][is_on_board]}
    assert groups == {(1, 3, 5), (2, 3, 6), (4, 5, 6)}


def test_a_recorded_sequence_has_actions_and_hides_its_targets(tmp_path):
    icitris_envs.record_dataset(ENV_ID, tmp_path, 50, actions="position", observation="factors")
    buffer, truth = icitris_envs.open_buffer(tmp_path), icitris_envs.open_truth(tmp_path)
    assert buffer.targets().shape == (49, 0)
    env = gymnasium.make(ENV_ID, actions="position")
    env.reset(seed=0)
    expected = [env.step(action)[4]["targets"] for action in buffer.actions()]
    np.testing.assert_array_equal(truth.applied_targets()[1:], expected)


@pytest.mark.parametrize("action", [[0.0, np.nan], [1, 0, 0]])
def test_an_invalid_position_is_rejected(action):
    env = gymnasium.make(ENV_ID, actions="position").unwrapped
    env.reset(seed=0)
    with pytest.raises(icitris_envs.InputError, match="a position must be"):
        env.step(action)
