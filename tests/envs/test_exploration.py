import gymnasium
import numpy as np
import pytest

from icitris_envs import DiscreteTargets, ExploreTargets, InputError, VectorExploreTargets

ENV_ID, OPTIONS = "icitris_envs:Voronoi-v0", {"variables": 4, "observation": "factors"}
CONSTANT_ACTION = np.array([1, 0, 0, 0])


def test_bursts_target_every_variable_despite_constant_policy():
    envs = gymnasium.make_vec(ENV_ID, 200, max_episode_steps=-1, **OPTIONS)
    envs = VectorExploreTargets(envs, rate=0.2, burst=10)
    envs.reset(seed=0)
    infos = [envs.step(np.tile(CONSTANT_ACTION, (200, 1)))[4] for _ in range(500)]
    explored, targets = (np.array([i[key] for i in infos]) for key in ("explored", "targets"))
    assert (targets[~explored] == CONSTANT_ACTION).all() and targets[explored].sum(1).max() == 1
    np.testing.assert_allclose(targets[explored].mean(0), 1 / 8, atol=0.01)
    assert explored.mean() == pytest.approx(0.2, abs=0.02)
    assert explored.sum() / (explored[1:] & ~explored[:-1]).sum() == pytest.approx(10, abs=1)


def test_reported_targets_equal_applied_actions():
    env, rollouts = DiscreteTargets(ExploreTargets(gymnasium.make(ENV_ID, **OPTIONS), 0.5, 2)), []
    for _ in range(2):  # the seed repeats the bursts
        env.reset(seed=1)
        rollouts.append([env.step(1) for _ in range(60)])
    replay = gymnasium.make(ENV_ID, **OPTIONS)
    replay.reset(seed=1)
    for (frame, *_, info), repeated_step in zip(*rollouts, strict=True):
        np.testing.assert_array_equal(replay.step(info["targets"])[0], frame)
        np.testing.assert_array_equal(repeated_step[0], frame)
    assert {step[4]["explored"] for step in rollouts[0]} == {True, False}


def test_invalid_action_space_and_rate_are_rejected():
    with pytest.raises(InputError, match="MultiBinary"):
        ExploreTargets(DiscreteTargets(gymnasium.make(ENV_ID)))
    with pytest.raises(InputError, match="rate"):
        ExploreTargets(gymnasium.make(ENV_ID), rate=2)
