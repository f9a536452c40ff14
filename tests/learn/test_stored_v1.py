"""Files that release 0.1.0 wrote give the outputs that it computed. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

import icitris_learn

FIXTURE_DIRECTORY = Path(__file__).with_name("stored-v1")


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("name", ["wide", "figure", "paper", "run"])
def test_model_gives_stored_outputs(name, is_resaved, tmp_path):
    model, expected = (
        icitris_learn.load(FIXTURE_DIRECTORY / name),
        np.load(FIXTURE_DIRECTORY / f"{name}.npz"),
    )
    if is_resaved:
        model.save(tmp_path)
        model = icitris_learn.load(tmp_path)
    frames, latents, world = (
        expected["frames"],
        expected["latents"],
        icitris_learn.WorldModel(model),
    )
    tolerance = 1 if frames.dtype == np.uint8 else 1e-3
    for field in ("assignment", "instant_strengths", "temporal_strengths"):
        np.testing.assert_array_equal(getattr(model, field), expected[field])
    np.testing.assert_allclose(model.encode(frames), latents, atol=2e-3)
    np.testing.assert_allclose(model.decode(latents), expected["decoded"], atol=tolerance)
    if is_resaved:  # saving may replace the stored states
        return
    next_latents = world.step(latents, expected["targets"])
    np.testing.assert_allclose(next_latents, expected["next_latents"], atol=1e-3)
    np.testing.assert_allclose(world.starts()[:4], expected["starts"], atol=1e-5)
    intervened = world.intervene(frames, 0, frames[::-1])
    np.testing.assert_allclose(intervened, expected["intervened"], atol=tolerance)


@pytest.mark.training
def test_run_directory_is_judged_on_its_evidence_and_restarted():
    data = tuple(np.load(FIXTURE_DIRECTORY / "run-data.npz").values())
    verdicts = icitris_learn.judge(FIXTURE_DIRECTORY / "run", data, restarts=1)
    assert verdicts.held_out_steps == 300 and verdicts.flagged == ()
    assert all(variable.agreement is not None for variable in verdicts.variables)


def test_finished_run_resumes_to_its_model(tmp_path):
    data, expected = (
        tuple(np.load(FIXTURE_DIRECTORY / "run-data.npz").values()),
        np.load(FIXTURE_DIRECTORY / "run.npz"),
    )
    directory = (FIXTURE_DIRECTORY / "run").copy(tmp_path / "run")
    model = icitris_learn.fit(data, seed=3, effort=0.1, out=directory, resume=True)
    np.testing.assert_allclose(model.encode(expected["frames"]), expected["latents"], atol=1e-4)


def test_online_learner_keeps_its_model_and_replay_buffer():
    learner = icitris_learn.OnlineLearner.load(FIXTURE_DIRECTORY / "learner.safetensors")
    expected = np.load(FIXTURE_DIRECTORY / "agent.npz")
    latents = learner.model.encode(expected["observations"])
    np.testing.assert_allclose(latents, expected["latents"], atol=1e-4)
    assert (learner.seen, learner.rounds) == (3000, 1)
    observations, targets = np.load(FIXTURE_DIRECTORY / "run-data.npz").values()
    replayed = learner.replay.create_dataset()
    np.testing.assert_array_equal(replayed.read(replayed.after), observations[1:])
    np.testing.assert_array_equal(replayed.targets, targets)


def test_sb3_agent_gives_stored_actions_and_values():
    agent, expected = (
        PPO.load(FIXTURE_DIRECTORY / "agent.zip"),
        np.load(FIXTURE_DIRECTORY / "agent.npz"),
    )
    actions = agent.predict(expected["observations"], deterministic=True)[0]
    values = agent.policy.predict_values(torch.tensor(expected["observations"])).detach()
    np.testing.assert_array_equal(actions, expected["actions"])
    np.testing.assert_allclose(values, expected["values"], atol=1e-4)
