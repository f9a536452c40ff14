"""The compiled inference path, with torch's modules as the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from icitris_learn.nn.compiled import CompiledNetwork, compile_suffix
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.flows import Flow, Shear
from icitris_learn.nn.kernels import Activation
from icitris_learn.nn.transforms import Affine, Autoencoder
from icitris_learn.online.features import create_untrained_model

INPUT_SIZE = 1100  # more than one layer's inputs


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("prefix", ["none", "sparse", "encoder"])
def test_small_batches_match_the_modules_and_each_other(prefix, dtype):
    encoders = [PCAEncoder(INPUT_SIZE, 7, sparse=prefix == "sparse")]
    encoders += [PCAEncoder(7, 7)] if prefix == "encoder" else []
    transforms = *encoders, Autoencoder(7, 5, 10, 4), Affine(5, 4), Flow(4, 9), Shear(4, 5)
    for transform in transforms:
        for values in transform.requires_grad_(False).state_dict().values():
            values.copy_(0.3 * torch.randn(values.shape) if values.is_floating_point() else 0)
    encoders[0].weights /= 500
    model = create_untrained_model((INPUT_SIZE,), ("x",))
    model = replace(model, transforms=transforms, assignment=np.zeros(4, int))
    rows = np.random.default_rng(0).uniform(0, 255, (7, INPUT_SIZE)).astype(dtype)
    assert compile_suffix(transforms)[0] == (prefix != "none")
    expected, actual = model.module()(torch.tensor(rows).float()).detach(), model.encode(rows)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert model.encode(rows[:0]).shape == (0, 4)
    if prefix == "none":
        np.testing.assert_array_equal(model.encode(rows[::-3]), actual[::-3])


@pytest.mark.parametrize(
    ("activation", "function"), [(Activation.SILU, F.silu), (Activation.TANH, torch.tanh)]
)
def test_activations_are_accurate_for_all_magnitudes(activation, function):
    network = CompiledNetwork(torch.zeros(1))
    network.add_activation(network.inputs, activation)
    inputs = torch.cat([torch.linspace(-30, 30, 6001), torch.tensor([1e-20, 1e30, -1e30])])[:, None]
    np.testing.assert_allclose(network(inputs.numpy()), function(inputs), rtol=1e-6, atol=4e-6)
