"""Recordings without targets, and with the user's own ground truth."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import icitris_envs
import icitris_learn.protocol
from icitris_envs import InputError, RecordTransitions, RecordVectorTransitions


class ReportState(gymnasium.Wrapper):
    """Reports the observation in `info`; after a reset, only if `reports_reset`."""

    def __init__(self, reports_reset):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=4))
        self.reports_reset = reports_reset

    def reset(self, **options):
        observation, _ = self.env.reset(**options)
        return observation, {"state": observation.copy()} if self.reports_reset else {}

    def step(self, action):
        observation, *result, _ = self.env.step(action)
        return observation, *result, {"state": observation.copy()}


def get_factors(info):
    return {"cart": info["state"][..., :2], "angle": info["state"][..., 2]}


@pytest.mark.parametrize("reports_reset", [True, False])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_actions_and_factors_are_stored_without_targets(mode, reports_reset, tmp_path):
    if mode is None:
        env = gymnasium.wrappers.Autoreset(ReportState(reports_reset))
        env = RecordTransitions(env, tmp_path, targets=False, factors=get_factors)
    else:
        env = SyncVectorEnv([lambda: ReportState(reports_reset)] * 2, autoreset_mode=mode)
        env = RecordVectorTransitions(env, tmp_path, targets=False, factors=get_factors)
    env.reset(seed=0)
    for step in range(14):
        env.step(np.ones(2, int) if mode else 1)
        if mode and step == 1:
            env.reset(options={"reset_mask": np.array([True, False])})
    env.close()
    buffer, truth = icitris_envs.open_buffer(tmp_path), icitris_envs.open_truth(tmp_path)
    assert buffer.targets().shape == (len(buffer), 0) and buffer.actions().all()
    assert truth.system.factor_names == ("cart_0", "cart_1", "angle")
    expected = buffer.frames(slice(None))[:, :3]
    if not reports_reset:
        expected[[episode[0] for episode in buffer.episodes()]] = np.nan
    np.testing.assert_array_equal(truth.factors(), expected)
    assert len(buffer.episodes()) >= 3 and truth.applied_targets() is None


def test_environment_truth_is_kept_without_targets(tmp_path):
    env = gymnasium.make("icitris_envs:Voronoi-v0", variables=3, size=16)
    with RecordTransitions(env, tmp_path, targets=False) as env:
        env.reset(seed=0)
        info = env.step([0, 1, 0])[4]
    truth = icitris_envs.open_truth(tmp_path)
    assert icitris_envs.open_buffer(tmp_path).variable_names == ()
    assert truth.applied_targets()[1].tolist() == [False, True, False]
    np.testing.assert_array_equal(truth.factors()[1], info["factors"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": True}, "a function, False or None"),
        ({"variable_names": ["x"]}, "leave out `variable_names`"),
        ({"factors": {"x": 1}}, "must be a function"),
        ({"factors": lambda info: [1.0]}, "a dictionary of numbers"),
        ({"factors": lambda info: {"x": "left"}}, "a dictionary of numbers"),
        ({"factors": lambda info: {"x": info["absent"]}}, "reads 'absent'"),
        ({"factors": lambda info: {str(len(info)): 0}}, "same names"),
    ],
)
def test_invalid_options_are_rejected(options, message, tmp_path):
    options = {"targets": False} | options
    with (
        pytest.raises(InputError, match=message),
        RecordTransitions(ReportState(False), tmp_path, **options) as env,
    ):
        env.reset(seed=0)
        env.step(0)


@pytest.mark.training
def test_encoder_is_scored_against_recorded_factors(tmp_path, monkeypatch):
    monkeypatch.setattr("icitris_learn.evaluation.probe.STEP_COUNT", 150)
    graphs = icitris_learn.protocol.Discovered(np.array([1, 0]), *np.zeros((2, 2, 2)))
    monkeypatch.setattr("icitris_learn.protocol.discover_graphs", lambda *_, **__: graphs)
    env = gymnasium.make("icitris_envs:Voronoi-v0", variables=2, observation="factors")
    with RecordTransitions(
        env, tmp_path, factors=lambda info: dict(zip(("c0", "c1"), info["factors"], strict=True))
    ) as env:
        env.reset(seed=0)
        for _ in range(600):
            env.step([1, 1])
    newest = icitris_learn.score_encoder(lambda x: x[:, [3, 2]], tmp_path, [1, 0], stack=2)
    oldest = icitris_learn.score_encoder(lambda x: x[:, [1, 0]], tmp_path, [1, 0], stack=2)
    assert newest.r2.diagonal().min() > 0.95 and oldest.r2.max() < 0.1
    assert newest.instant is None and not newest.independent_factors
