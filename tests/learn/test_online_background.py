"""Rounds in a worker process, and warm starts."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import icitris_learn
from icitris_learn import DataError, OnlineLearner, TrainingError
from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset
from icitris_learn.model import Model
from icitris_learn.nn.transforms import apply_in_chunks
from icitris_learn.online.rounds import find_training_dataset
from icitris_learn.online.schedule import Schedule
from icitris_learn.training import warm_start
from icitris_learn.training.contrastive import discover_blocks, refine_blocks
from icitris_learn.training.dynamics import fit_dynamics
from icitris_learn.training.graphs import Graphs
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pipeline import fit_reconstruction_features


def simulate_sensors(count, sensor_count=2):
    rng = np.random.default_rng(0)
    targets, states = rng.random((count, 2)) < 0.15, np.zeros((count + 1, 2))
    for index, noise in enumerate(rng.normal(size=(count, 2))):
        states[index + 1] = np.where(targets[index], noise, 0.8 * states[index] + 0.3 * noise)
    sensors = np.tanh(states @ rng.normal(size=(2, sensor_count)) / 2)
    return sensors[:-1], sensors[1:], targets


def wait_for_worker(learner):
    while (process := learner._runner.process) is None:
        time.sleep(0.01)
    return process


@pytest.mark.training
def test_background_round_survives_a_dead_worker_and_equals_a_synchronous_one(caplog):
    transitions, random_state = simulate_sensors(6144), torch.get_rng_state()
    with OnlineLearner((2,), ["x", "y"], effort=0.05, background=True) as learner:
        learner.observe(*(part[:4096] for part in transitions))
        wait_for_worker(learner).kill()
        with pytest.raises(TrainingError, match=r"worker process .* died"):
            learner.wait()
        assert "all transitions are kept" in caplog.text and len(learner.replay) == 4096
        learner.observe(*(part[4096:] for part in transitions))
        assert learner.model.is_blank
        learner.observe(*(part[:100] for part in transitions))  # too late for this round
        learner.wait()
    assert learner.rounds == 1 and torch.equal(random_state, torch.get_rng_state())
    reference = OnlineLearner((2,), ["x", "y"], effort=0.05)
    reference.schedule.due = 6144
    reference.observe(*transitions)
    actual, expected = (x.model.encode(transitions[0]) for x in (learner, reference))
    np.testing.assert_allclose(actual, expected, atol=0.05)
    evidence = learner.model.evidence
    assert len(evidence.get_held_out_transitions(None).targets) == 600
    dataset = find_training_dataset(learner.replay, learner.model)
    assert dataset.matches_hash(evidence.provenance["fingerprint"])


def test_close_ends_the_worker_and_the_round_stays_due(tmp_path):
    learner = OnlineLearner((2,), ["x", "y"], background=True)
    learner.observe(*simulate_sensors(4096))
    process = wait_for_worker(learner)
    learner.save(tmp_path / "learner")
    learner.close()
    learner.wait()
    assert process.poll() is not None
    for each in (learner, OnlineLearner.load(tmp_path / "learner")):
        assert each.background and (each.rounds, each.schedule.due) == (0, each.seen)


def test_worker_exits_after_its_parent():
    code = "import os, subprocess, sys\n"
    code += "subprocess.Popen([sys.executable, '-m', 'icitris_learn.training.worker', "
    code += "str(os.getpid())])"
    reader, writer = os.pipe()  # stays open, as in a forked child of the parent
    try:
        # This returns when the worker, which inherits standard error, has closed it.
        result = subprocess.run(
            [sys.executable, "-c", code], stdin=reader, stderr=subprocess.PIPE, timeout=60
        )
    finally:
        os.close(reader)
        os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_only_a_current_model_of_enough_data_is_continued():
    schedule, targets = Schedule(), np.random.default_rng(0).random((20_000, 2)) < 0.2
    schedule.record_success(4096, targets[:4096], drift_score=1.0)
    assert schedule.get_max_warm_drift() == 0
    schedule.record_success(20_000, targets, drift_score=1.0)
    assert schedule.get_max_warm_drift() > 1
    schedule.is_due(22_000, targets, lambda: 10.0)
    assert schedule.get_max_warm_drift() == 0


@pytest.fixture(scope="module")
def dataset():
    before, after, targets = simulate_sensors(1500, sensor_count=12)
    frames, indices = np.vstack([before[:1], after]), np.arange(len(targets))
    return TransitionDataset(
        frames.__getitem__, 1501, (12,), frames.dtype, indices, indices + 1, targets, ("x", "y")
    )


def create_model(encoding, dynamics=None):
    assignment, no_edges = np.zeros(encoding.latent_count, int), np.zeros((2, 2))
    arguments = (12,), np.dtype(float), ("x", "y"), assignment, no_edges, no_edges, dynamics
    return Model(encoding.transforms, *arguments, shared_depth=encoding.shared_depth)


@pytest.mark.training
def test_continued_autoencoder_improves_and_leaves_the_model_unchanged(dataset):
    config, context = TrainingConfig(), TrainingContext.create(step_multiplier=0.03)
    sampler, frames = dataset.create_sampler(dataset.targeted, context.device), dataset.read(...)
    model = create_model(fit_reconstruction_features(dataset, sampler, config, context))
    latents = model.encode(frames)
    assert warm_start.can_continue_features(model)
    continued = create_model(warm_start.continue_features(model, dataset, sampler, config, context))
    errors = [np.square(m.decode(m.encode(frames)) - frames).mean() for m in (model, continued)]
    assert errors[1] < errors[0]
    np.testing.assert_array_equal(replace(model).encode(frames), latents)
    correlations = np.corrcoef(latents.T, continued.encode(frames).T)
    assert correlations.diagonal(latents.shape[1]).min() > 0.9


@pytest.mark.training
def test_contrastive_copy_reproduces_the_models_blocks(dataset):
    stages, context = TrainingConfig().stages, TrainingContext.create(step_multiplier=0.005)
    config = replace(stages.contrastive, discovery_round_count=1, extra_round_count=0)
    trained = refine_blocks(discover_blocks(dataset, (), config, context), dataset, config, context)
    graphs = Graphs(*torch.zeros(2, *trained.order_matrix.shape))
    sampler = dataset.create_sampler(dataset.targeted, context.device)
    dynamics = fit_dynamics(trained, graphs, [True] * 2, sampler, stages.dynamics, context)
    initial = warm_start.copy_contrastive_encoder(create_model(trained, dynamics), context)
    encoder = torch.nn.Sequential(*initial.preprocessing, initial.encoder)
    features = apply_in_chunks(encoder, torch.tensor(dataset.read(...)).float())
    correlations = np.corrcoef((features @ initial.blocks.directions).T, trained.latents.T)
    assert correlations.diagonal(trained.latent_count).min() > 0.9
    assert discover_blocks(dataset, (), config, context, initial).transforms[2] is initial.encoder


def test_judge_rejects_an_untrained_learner_and_other_types():
    with pytest.raises(DataError, match="no mechanisms yet"):
        icitris_learn.judge(OnlineLearner((2,), ["x"]))
    with pytest.raises(DataError, match="not int"):
        icitris_learn.judge(3)


def test_unexpected_error_in_a_round_delays_the_next_attempt(monkeypatch):
    learner = OnlineLearner((2,), ["x", "y"], background=True)
    monkeypatch.setattr(learner._runner, "run_round", Mock(side_effect=MemoryError))
    learner.observe(*simulate_sensors(4096))
    with pytest.raises(TrainingError, match="background round failed"):
        learner.wait()
    assert learner.schedule.due == 6144
