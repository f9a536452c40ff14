"""Selecting the variables that a reward depends on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_envs.store.layout import Layout
from icitris_learn import DataError
from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.optim import OptimizerConfig

NAMES = "root", "cue", "task", "distractor"


@pytest.fixture
def model():
    """The latents are the observations, of which the last is unassigned."""
    encoder, (instant, temporal) = PCAEncoder(5, 5), np.zeros((2, 4, 4))
    encoder.weights.copy_(torch.eye(5))
    instant[0, 1] = temporal[1, 2] = instant[2, 3] = 1
    assignment = np.array([0, 1, 2, 3, -1])
    return icitris_learn.Model(
        (encoder,), (5,), np.dtype(float), NAMES, assignment, instant, temporal
    )


def create_buffer(compute_rewards, count=3000):
    rng, ring = np.random.default_rng(0), icitris_envs.RingBuffer(count)
    states = rng.normal(size=(count, 5))
    states[:, 3] = 0.95 * states[:, 2] + 0.3 * states[:, 3]
    ring.begin(layout := Layout(np.dtype((float, (5,))), np.dtype(int), NAMES))
    steps = np.zeros(count, layout.step)
    steps["previous"], steps["action"] = np.arange(count) - 1, rng.integers(2, size=count)
    steps["reward"] = compute_rewards(states, 2 * steps["action"] - 1)
    ring.extend(states, steps, None)
    return ring


@pytest.mark.training
@pytest.mark.parametrize(
    ("compute_rewards", "parents", "columns"),
    [
        (lambda states, signs: signs * states[:, 2], ("task",), [0, 1, 2]),
        (lambda states, _: np.roll(states[:, 1], 1) + abs(states[:, 4]), ("cue", None), [0, 1, 4]),
    ],
)
def test_parents_and_ancestors_are_selected(model, compute_rewards, parents, columns, monkeypatch):
    monkeypatch.setattr("icitris_learn.selection.OPTIMIZER", OptimizerConfig(250, 1e-2))
    buffer = create_buffer(compute_rewards)
    result, frames = icitris_learn.select_reward_variables(model, buffer), buffer.frames(slice(9))
    assert result.parents == parents and result.explained_fraction > 0.9
    assert result.selected == tuple((*NAMES, None)[column] for column in columns)
    np.testing.assert_allclose(result.model.encode(frames), frames[:, columns], atol=1e-6)


def test_selected_model_is_saved_and_loaded(model, tmp_path):
    icitris_learn.select_variables(model, ["task", "cue"]).save(tmp_path)
    loaded = icitris_learn.load(tmp_path)
    assert loaded.encode([range(5)]).tolist() == [[1, 2]] and not loaded.instant_graph.any()
    with pytest.raises(DataError, match="must be a list of"):
        icitris_learn.select_variables(model, ["goal"])


@pytest.mark.parametrize(
    ("compute_rewards", "count", "message"),
    [
        (lambda states, signs: 0, 3000, "must vary"),
        (lambda states, signs: signs, 3000, "explain under 1%"),
        (lambda states, signs: signs, 10, "9 transitions"),
    ],
)
def test_uninformative_rewards_are_rejected(model, compute_rewards, count, message, monkeypatch):
    monkeypatch.setattr("icitris_learn.selection.OPTIMIZER", OptimizerConfig(50, 1e-2))
    with pytest.raises(DataError, match=message):
        icitris_learn.select_reward_variables(model, create_buffer(compute_rewards, count))


@pytest.mark.training
def test_unassigned_block_has_ancestors_and_descendants(model, monkeypatch):
    monkeypatch.setattr("icitris_learn.selection.OPTIMIZER", OptimizerConfig(100, 1e-2))
    dynamics = Dynamics(5, [0, 1, 2, 3, 4], 2, [True] * 4)
    dynamics.parents[0, 4] = dynamics.parents[4, 5 + 3] = 1  # distractor → unassigned → root
    model = replace(model, dynamics=dynamics, instant_strengths=np.zeros((4, 4)))
    buffer = create_buffer(lambda states, _: states[:, 0])
    result = icitris_learn.select_reward_variables(model, buffer)
    assert result.selected == ("root", "distractor", None)
