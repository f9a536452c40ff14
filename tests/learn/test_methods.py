from itertools import product

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from torch.distributions import Categorical, MixtureSameFamily, Normal

import icitris_envs
import icitris_learn
from icitris_learn.causal.edges import compute_cyclicity
from icitris_learn.causal.methods import METHODS
from icitris_learn.causal.priors import compute_moment_penalty
from icitris_learn.modules import Enco, Notears, Prior


@pytest.mark.parametrize(("graphs", "size"), [(1, 60_000), (8, 20_000)])
def test_enco_gradients_match_exact_enumeration(graphs, size):
    weights = torch.randn(3, 1, 6)

    def score(parents):  # edges interact, so each one's gain depends on the others
        return (parents * weights).sum(2).tanh()

    theta = torch.randn(3, 3)
    enco = Enco(theta - theta.T, sparsity=0.1, certainty=5, graphs=graphs)
    enco.gamma.normal_()
    gamma, theta = (x.clone().requires_grad_() for x in (enco.gamma, enco.theta))
    edge_probabilities = gamma.sigmoid() * torch.cat(
        [torch.ones(3, 3), theta.sigmoid() * (1 - torch.eye(3))], 1
    )
    masks = torch.tensor([*product([0.0, 1.0], repeat=6)]).expand(3, -1, -1)
    mask_probabilities = (
        masks * edge_probabilities[:, None] + (1 - masks) * (1 - edge_probabilities[:, None])
    ).prod(2)
    expected = (mask_probabilities * score(masks)).sum()
    (gamma_gradient,) = torch.autograd.grad(
        expected + 0.1 * edge_probabilities.sum(), gamma, retain_graph=True
    )
    (theta_gradient,) = torch.autograd.grad(expected, theta)

    parents = enco.sample(size)
    enco.update(score, parents, score(parents), (torch.rand(size, 3) < 0.4).float())
    allowed = enco.allowed > 0
    torch.testing.assert_close(enco.gamma.grad[allowed], gamma_gradient[allowed], atol=5e-3, rtol=0)
    torch.testing.assert_close(
        enco.theta.grad, theta_gradient - theta_gradient.T, atol=5e-3, rtol=0
    )
    assert gamma_gradient.abs().max() > 0.05 and theta_gradient.abs().max() > 0.02


def test_notears_penalizes_cycles_and_keeps_the_better_direction():
    graph = torch.rand(4, 4)
    assert compute_cyclicity(graph) == pytest.approx(expm(graph.numpy()).trace() - 4, rel=1e-4)
    assert compute_cyclicity(graph.triu(1)) == pytest.approx(0, abs=1e-6)
    gains = torch.tensor([[0, 0.3, 0], [0.6, 0, 0], [0, 0.4, 0]])[:, None]
    notears = Notears(3, sparsity=0.05, updates=300)
    for _ in range(400):
        parents = notears.sample(64)
        assert parents.detach().sub(0.5).abs().min() > 0.499
        notears.update(None, parents, -(parents[..., 3:] * gains).sum(2), None)
    assert (notears.probabilities()[:, 3:] > 0.5).int().tolist() == [
        [0, 0, 0],
        [1, 0, 0],
        [0, 1, 0],
    ]


def test_log_prob_and_the_moment_penalty_match_direct_calculations():
    prior = Prior(torch.tensor([1, 0, 1]), 8, components=2).requires_grad_(False)
    for parameter in prior.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    arguments = *torch.randn(2, 7, 3), torch.ones(2, 1, 4).tril(), torch.rand(7, 2).round()
    means, log_stds, log_weights = (
        part[[1, 0, 1], :, [0, 0, 1]].permute(2, 0, 1)  # each latent's block, and its index there
        for part in prior.mixture(*arguments)
    )
    expected = MixtureSameFamily(Categorical(logits=log_weights), Normal(means, log_stds.exp()))
    torch.testing.assert_close(prior.log_prob(*arguments), expected.log_prob(arguments[1]).sum(1))
    latents = torch.tensor([[1.0], [3.0], [5.0]])  # mean 3, std 2
    assert compute_moment_penalty(latents) == pytest.approx(0.1 * (9 + np.log(2) ** 2))


@pytest.mark.parametrize(
    ("name", "present", "other_targets"),
    [("citris", [0, 1, 1], False), ("ivae", [0, 1, 0], True), ("ivae-ar", [1, 1, 0], True)],
)
def test_baseline_prior_has_the_published_inputs(name, present, other_targets):
    prior = METHODS[name].prior(torch.tensor([0, 1, 1]), 8, 1).requires_grad_(False)
    for parameter in prior.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    steps, targets = torch.randn(2, 9, 3, requires_grad=True), torch.zeros(9, 2, requires_grad=True)
    prior(*steps, METHODS[name].edges(prior.blocks, 1).sample(9), targets)[1].sum().backward()
    assert (steps.grad.abs().sum(1) > 0).int().tolist() == [[1, 1, 1], present]
    assert (targets.grad[:, 0] != 0).any() == other_targets


@pytest.mark.parametrize("method", list(METHODS)[1:])
def test_every_method_unmixes_a_system_without_instantaneous_effects(method, linear_system):
    targets = icitris_envs.SingleTargets(3, seed=0).sample(6000)
    values = linear_system(np.zeros((3, 3)), np.diag([0.9, 0.5, 0.7]), targets)[0].numpy()
    sensors = values @ np.random.default_rng(0).normal(size=(3, 3))
    model = icitris_learn.fit((sensors, targets), method, effort=0.15, progress=False)
    correlations = np.abs(np.corrcoef(model.encode(sensors).T, values.T)[:3, 3:]).diagonal()
    assert model.assignment.tolist() == [0, 1, 2]
    assert correlations.min() > (0.7 if method == "ivae-ar" else 0.97)  # it is not identifiable


@pytest.mark.parametrize("method", ["icitris-notears", "ivae-ar"])
def test_shared_front_end_gives_the_same_model_on_wide_features(method, voronoi, monkeypatch):
    monkeypatch.setattr("icitris_learn.training.features.fit_compact_autoencoder", lambda *_: None)
    options, frames = {"effort": 0.02, "progress": False}, icitris_envs.open_buffer(voronoi)[:9][0]
    original = icitris_learn.fit(voronoi, method, **options)
    shared = icitris_learn.fit(voronoi, method, front_end=original.front_end(), **options)
    np.testing.assert_array_equal(original.encode(frames), shared.encode(frames))


def test_model_is_differentiable(voronoi, run):
    model, (before, after, targets) = (
        icitris_learn.load(run),
        icitris_envs.open_buffer(voronoi)[:200],
    )
    encoder, frames = model.module(), torch.tensor(after).float().requires_grad_()
    past, present = encoder(torch.tensor(before).float()), encoder(frames)
    np.testing.assert_allclose(present.detach(), model.encode(after), atol=1e-5)
    true, shuffled = (
        model.dynamics.log_prob(x, present, torch.tensor(targets)).mean()
        for x in (past, past.flip(0))
    )
    true.backward()
    assert true > shuffled + 1 and frames.grad.abs().sum() > 0
    assert not any(
        p.requires_grad for transform in model.transforms for p in transform.parameters()
    )
