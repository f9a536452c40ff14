import numpy as np
import pytest
import torch

from icitris_learn.config import ContrastiveConfig
from icitris_learn.data import TransitionSampler
from icitris_learn.training.quantization import fit_quantizer

STEP_COUNT = 12_000


def simulate_persistent(rng, draws, is_targeted):
    """Each value stays until its target, or a rare spontaneous change, draws a new one."""
    is_new = np.r_[True, is_targeted] | (rng.random(len(draws)) < 0.05)
    return draws[np.maximum.accumulate(np.arange(len(draws)) * is_new)]


def quantize_first_block(create_block, context):
    """Return the first block's source, in [0, 1), and its latents after `fit_quantizer`, if any."""
    rng = np.random.default_rng(0)
    targets = rng.integers(6, size=STEP_COUNT)[:, None] == [0, 1]
    source, other = (simulate_persistent(rng, rng.random(STEP_COUNT + 1), t) for t in targets.T)
    block = create_block(source, other)
    latents = torch.tensor(np.c_[block, other] + rng.normal(0, 0.003, (len(other), 3))).float()
    latents = (latents - latents.mean(0)) / latents.std(0)
    frames = torch.arange(STEP_COUNT + 1)
    sampler = TransitionSampler(frames[:-1], frames[1:], torch.tensor(targets))
    assignment = torch.tensor([0, 0, 1])
    if quantizer := fit_quantizer(latents, assignment, sampler, ContrastiveConfig(), context):
        assert torch.equal(quantizer(latents)[:, 2], latents[:, 2])
        return source, quantizer(latents)[:, :2]
    return source, None


def convert_polar(turns, radius):
    return radius[:, None] * np.c_[np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)]


@pytest.mark.parametrize("leak", [lambda x: x, np.round], ids=["streaks", "subclusters"])
def test_each_class_becomes_one_point_whatever_another_variable_adds(leak, context):
    source, values = quantize_first_block(
        lambda source, other: convert_polar(np.floor(5 * source) / 5, 1 + 0.4 * leak(other)),
        context,
    )
    assert len(values.unique(dim=0)) == 5
    assert len(np.unique(np.c_[values, np.floor(5 * source)], axis=0)) == 5


CONTINUOUS_BLOCKS = {
    "ring": lambda source, other: convert_polar(source, 1 + 0.1 * other),
    "plane": lambda source, _: np.c_[source, 1000 * source % 1],
    "two modes": lambda source, _: np.c_[source + 2 * source.round(), source.round() - source / 4],
}


@pytest.mark.parametrize("name", CONTINUOUS_BLOCKS)
def test_a_continuous_variable_is_not_quantized(name, context):
    assert quantize_first_block(CONTINUOUS_BLOCKS[name], context)[1] is None
