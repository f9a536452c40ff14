"""The training loop and the pipeline: devices, randomness and optimizers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import icitris_envs
from icitris_learn.api import create_dataset
from icitris_learn.causal.parts import PART_NAMES
from icitris_learn.config import (
    FeatureConfig,
    GraphConfig,
    ScoreConfig,
    StageConfigs,
    TrainingConfig,
)
from icitris_learn.nn.layers import MLP
from icitris_learn.nn.optim import Soap
from icitris_learn.training.loop import (
    LOGGING_INTERVAL,
    TrainingContext,
    minimize_objective,
)
from icitris_learn.training.pipeline import fit_reconstruction_representation, train_model
from icitris_learn.training.representation import Encoding


class TensorSpy(TorchFunctionMode):
    """Counts the reads of a tensor's value, and fails on a tensor on the meta device."""

    read_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.read_count += func.__name__ in ("item", "tolist", "__bool__", "__int__", "__float__")
        result = func(*args, **kwargs or {})
        assert not getattr(result, "is_meta", False), f"{func} used the default device"
        return result


@pytest.fixture(scope="module")
def dataset(voronoi):
    return create_dataset(icitris_envs.open_buffer(voronoi)).subsample_transitions(1500)


WIDE_STAGES = StageConfigs(features=FeatureConfig(max_spare_latents=-1))
CONFIGS = {
    "flow": TrainingConfig(stages=StageConfigs(features=FeatureConfig(max_spare_latents=9))),
    "refinement": TrainingConfig(stages=StageConfigs(score=ScoreConfig(margin=9, max_leakage=-1))),
    "notears": TrainingConfig("icitris-notears", parts=PART_NAMES[3:], stages=WIDE_STAGES),
    "wide": TrainingConfig(stages=WIDE_STAGES),
    "ivae-ar": TrainingConfig("ivae-ar", stages=WIDE_STAGES),
    "citris": TrainingConfig("citris", stages=StageConfigs(FeatureConfig(max_spare_latents=9))),
    "paper flow": TrainingConfig(parts=["convolutions", "flow", *PART_NAMES[3:]]),
    "paper vae": TrainingConfig(parts=["vae"]),
}


@pytest.mark.training
@pytest.mark.parametrize("name", CONFIGS)
def test_training_uses_neither_the_default_device_nor_the_global_generator(name, dataset):
    context, state = TrainingContext.create(step_multiplier=0.01), torch.get_rng_state()
    with torch.device("meta"), TensorSpy():
        model = train_model(*dataset.split(), CONFIGS[name], context)
    assert torch.equal(state, torch.get_rng_state())
    assert set(model.assignment) >= {0, 1, 2}


@pytest.mark.training
@pytest.mark.parametrize("name", ["flow", "wide", "refinement"])
def test_the_device_is_read_once_per_logging_interval(name, dataset, monkeypatch):
    counts = {}

    def count_reads(stage, objective, parameters, config, context):
        config = replace(config, steps=2 * LOGGING_INTERVAL / context.step_multiplier)
        with TensorSpy() as spy:
            minimize_objective(stage, objective, parameters, config, context)
        counts[stage] = max(counts.get(stage, 0), spy.read_count)

    for module in ("features", "flow", "blocks", "contrastive", "scoring", "graphs", "dynamics"):
        monkeypatch.setattr(f"icitris_learn.training.{module}.minimize_objective", count_reads)
    # ENCO's Adam reads its step counter, which is on the CPU whatever the device.
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: None)
    train_model(*dataset.split(), CONFIGS[name], TrainingContext.create(step_multiplier=0.01))
    assert len(counts) >= 5 and max(counts.values()) == 3  # two intervals and the curve


def test_the_context_seeds_any_torch_module():
    def create_weights(seed):
        with TrainingContext.create(seed).initialize_modules():
            module = nn.Sequential(
                nn.Conv2d(2, 3, 3), nn.Linear(3, 2), nn.Embedding(2, 2), MLP(2, 3, 2)
            )
        return nn.utils.parameters_to_vector(module.parameters())

    state = torch.get_rng_state()
    assert torch.equal(create_weights(1), create_weights(1))
    assert not torch.equal(create_weights(1), create_weights(2))
    assert torch.equal(state, torch.get_rng_state())


def apply_gradients(optimizer_type, shape, gradients):
    weight = torch.zeros(shape, requires_grad=True)
    optimizer = optimizer_type([weight], lr=0.1, betas=(0.9, 0.99))
    for gradient in gradients:
        weight.grad = gradient.reshape(shape).clone()
        optimizer.step()
    return weight.detach().flatten()


def test_soap_treats_a_convolution_kernel_as_a_matrix():
    gradients = torch.randn(45, 4, 18)
    actual = apply_gradients(Soap, (4, 2, 3, 3), gradients)
    torch.testing.assert_close(actual, apply_gradients(Soap, (4, 18), gradients))
    assert not torch.allclose(actual, apply_gradients(Soap, (72,), gradients), atol=0.01)


@pytest.mark.parametrize("shape", [(7,), (401, 401)])
def test_soap_is_adam_where_no_side_is_preconditioned(shape):
    gradients = torch.randn(6, *shape) + 10
    torch.testing.assert_close(
        apply_gradients(Soap, shape, gradients), apply_gradients(torch.optim.Adam, shape, gradients)
    )


@pytest.mark.training
@pytest.mark.parametrize("method", ["citris", "ivae", "ivae-ar"])
def test_a_baseline_does_not_inherit_the_alignment_of_its_features(method, linear_system):
    targets = icitris_envs.SingleTargets(4, seed=0).sample(3000)
    values, sampler = linear_system(np.zeros((4, 4)), 0.8 * np.eye(4), targets)
    features, context = (
        Encoding((), values).standardize(),
        TrainingContext.create(step_multiplier=0.001),
    )
    latents = fit_reconstruction_representation(
        features, sampler, TrainingConfig(method), context
    ).latents
    correlations = torch.cat([latents, values], 1).T.corrcoef()[:4, 4:].abs()
    assert correlations.amax(0).mean() < 0.85


@pytest.mark.training
def test_a_run_records_the_config_of_every_stage(run):
    stages = json.loads((run / "run.json").read_text())["stages"]
    assert stages["graphs"]["optimizer"]["steps"] == GraphConfig().optimizer.steps
    assert not (run / "checkpoints").exists()
