import numpy as np
import pytest
import torch
from torch.func import jacrev, vmap

from icitris_learn.data import TransitionSampler
from icitris_learn.errors import DataError, TrainingError
from icitris_learn.nn.flows import Flow, Shear, compute_log_determinant
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.pca import fit_pca_encoder


def perturb_parameters(module, scale):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return module


def compute_jacobians(function, rows):
    return vmap(jacrev(lambda row: function(row[None])[0]))(rows)


@pytest.mark.parametrize("latent_count", [1, 2, 7])
def test_flow_log_determinant_matches_autograd(latent_count):
    flow, windows = (
        perturb_parameters(Flow(latent_count, 16), 0.3),
        torch.randn(3, 20, latent_count),
    )
    outputs, log_det = flow.with_log_det(windows)
    expected = compute_jacobians(flow, windows[1:].flatten(0, 1)).slogdet().logabsdet.mean()
    torch.testing.assert_close(log_det, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(outputs.flatten(0, 1), flow(windows.flatten(0, 1)))


@pytest.mark.parametrize("seed", range(5))
def test_flow_is_invertible_for_any_weights(seed):
    torch.manual_seed(seed)
    flow = Flow(3, 4).requires_grad_(False)
    flow.hidden.weight.normal_(0, 3), flow.outputs.normal_(0, 3), flow.log_margin.fill_(-1)
    inputs = torch.randn(2000, 3)
    slopes = compute_jacobians(flow, inputs)
    assert torch.linalg.eigvalsh(slopes + slopes.mT).min() > 0
    torch.testing.assert_close(flow.inverse(flow(inputs)), inputs, atol=0.01, rtol=0)


def test_log_determinant_passes_gradcheck():
    matrices = torch.randn(4, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compute_log_determinant, matrices)


def test_shear_inverse_round_trips():
    shear, inputs = perturb_parameters(Shear(5, 8), 0.3), torch.randn(50, 5)
    ranks = torch.randperm(5)
    shear.sees.copy_((ranks[:, None] > ranks)[:, None])
    assert not torch.allclose(shear(inputs), inputs, atol=0.1)
    torch.testing.assert_close(shear.inverse(shear(inputs)), inputs, atol=1e-4, rtol=0)


def test_soap_outperforms_adam_on_an_ill_conditioned_regression(context):
    rotation = torch.linalg.qr(torch.randn(20, 20)).Q
    inputs = torch.randn(500, 20) * torch.logspace(0, -2, 20) @ rotation
    solution = torch.randn(20, 20)
    soap_weights, adam_weights = (torch.zeros(20, 20, requires_grad=True) for _ in range(2))

    def compute_loss(weights):
        return (inputs @ (weights - solution)).square().mean()

    minimize_objective(
        "",
        lambda _: compute_loss(soap_weights),
        [soap_weights],
        OptimizerConfig(1200, 0.05, 0),
        context,
    )
    adam = torch.optim.Adam([adam_weights], 0.05)
    for _ in range(1200):
        adam.zero_grad()
        compute_loss(adam_weights).backward()
        adam.step()
    assert compute_loss(soap_weights) < 0.1 * compute_loss(adam_weights)


def test_training_skips_a_few_non_finite_steps_and_raises_on_many(context):
    weight = torch.ones(1, requires_grad=True)

    def create_loss(start, end):
        return lambda progress: weight.square().sum() * (torch.nan if start < progress < end else 1)

    minimize_objective("", create_loss(0.2, 0.25), [weight], OptimizerConfig(200, 0.05), context)
    assert weight.abs() < 0.01
    with pytest.raises(TrainingError, match="'features' is no longer finite"):
        minimize_objective(
            "features", create_loss(0.2, 1), [weight], OptimizerConfig(200, 0.05), context
        )


@pytest.mark.parametrize("shape", [(9,), (20, 45), (70, 18, 3)])
def test_pca_reconstructs_a_low_rank_signal(shape):
    rng = np.random.default_rng(0)
    units = np.logspace(-3, 3, 9) if len(shape) == 1 else 1
    frames = np.tensordot(rng.normal(size=(600, 4)), rng.normal(size=(4, *shape)) * units, 1)
    components = fit_pca_encoder(frames.__getitem__, len(frames), shape, TrainingContext.create())
    rows = torch.tensor(frames, dtype=torch.float32).flatten(1)
    values = components(rows)
    torch.testing.assert_close(values.T.corrcoef(), torch.eye(4), atol=1e-3, rtol=0)
    assert ((components.inverse(values) - rows).abs() < 0.01 * rows.std(0).clamp(min=1e-4)).all()


@pytest.mark.parametrize(
    ("value", "message"), [(0, "never change"), (np.nan, "NaN"), (np.inf, "NaN")]
)
def test_pca_rejects_constant_or_non_finite_observations(value, message):
    frames = np.zeros((100, 5))
    frames[7, 2] = value
    with pytest.raises(DataError, match=message):
        fit_pca_encoder(frames.__getitem__, 100, (5,), TrainingContext.create())


@pytest.mark.parametrize(("episode", "length"), [(1, 1), (3, 1), (15, 2), (200, 4)])
def test_windows_follow_interleaved_episodes(episode, length):
    # Two environments write in turn, so a frame's successor is at its index + 2.
    before = torch.tensor([i for i in range(4 * (episode + 1) * 5) if (i // 2 + 1) % (episode + 1)])
    frames, steps = TransitionSampler(
        before, before + 2, torch.zeros(len(before), 1)
    ).sample_windows(400, torch.Generator())
    assert frames.shape == (length + 1, 400 // length)
    assert torch.equal(frames[:-1].flatten(), before[steps])
    assert torch.equal(frames[1:].flatten(), before[steps] + 2)
