from itertools import permutations

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from icitris_envs import GroupedTargets, IndependentTargets, SingleTargets
from icitris_learn.causal.edges import find_best_order
from icitris_learn.causal.priors import CyclicPrior, Prior
from icitris_learn.config import FlowConfig, TrainingConfig
from icitris_learn.data import TransitionSampler
from icitris_learn.training.flow import fit_shear
from icitris_learn.training.graphs import fit_graphs
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.representation import Encoding
from icitris_learn.training.subspaces import (
    find_block_subspaces,
    find_residual_directions,
    prune_block_subspaces,
)

GRID = torch.linspace(-12, 12, 301)
PLANE, CELL_AREA = torch.cartesian_prod(GRID, GRID), (24 / 300) ** 2
INSTANT = np.array([[0, 0.7, 0, 0], [0, 0, -0.7, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
TEMPORAL = np.array([[0.8, 0, 0, 0], [0, 0.4, 0, 0], [0, 0, 0, 0.6], [0, 0, 0, 0.6]])


def perturb_parameters(module, scale):
    for parameter in module.requires_grad_(False).parameters():
        parameter.add_(scale * torch.randn_like(parameter))
    return module


def compute_correlations(actual, expected):
    return torch.cat([actual, expected], 1).T.corrcoef()[: actual.shape[1], actual.shape[1] :].abs()


@pytest.mark.parametrize("components", [1, 3])
@pytest.mark.parametrize("targets", [(0.0, 0.0), (0.0, 1.0)])
def test_prior_integrates_to_one(components, targets):
    prior = perturb_parameters(Prior(torch.tensor([0, 1]), 8, components, torch.ones(2)), 0.05)
    parents = torch.tensor([[[1.0, 1, 0, 0]], [[0, 1, 1, 0]]])
    nll = prior(torch.full_like(PLANE, 0.5), PLANE, parents, torch.tensor(targets).expand_as(PLANE))
    assert (-nll.sum(0)).exp().sum() * CELL_AREA / (2 * np.pi) == pytest.approx(1, abs=0.01)


def test_block_depends_only_on_its_parents_and_on_none_when_targeted():
    prior = perturb_parameters(Prior(torch.tensor([0, 0, 1, 2, 2]), 8, 2, torch.ones(5)), 0.3)
    parents = torch.zeros(3, 1, 6)
    parents[1, 0, 0] = parents[1, 0, 5] = 1  # temporal parent 0, instantaneous parent 2

    def get_gradient_mask(targeted):
        rows = torch.randn(2, 9, 5, requires_grad=True)
        prior(*rows, parents, torch.tensor([0, targeted, 0.0]).expand(9, 3))[1].sum().backward()
        return (rows.grad.abs().sum(1) > 0).int().tolist()

    assert get_gradient_mask(0) == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]
    assert get_gradient_mask(1) == [[0, 0, 0, 0, 0], [0, 0, 1, 0, 0]]


@pytest.mark.parametrize("targets", [(0.0, 0.0), (1.0, 0.0)])
def test_cyclic_prior_integrates_to_one(targets):
    prior = perturb_parameters(CyclicPrior(torch.tensor([0, 1])), 0.05)
    prior.linear.weight[2, 1], prior.linear.weight[3, 0] = 0.6, -0.7
    points = PLANE.view(301, 301, 2)[::6, ::6].flatten(0, 1)
    nll = torch.stack(
        [prior(torch.ones(1, 2), p[None], torch.tensor([targets]))[0] for p in points]
    )
    assert (-nll).exp().sum() * 36 * CELL_AREA / (2 * np.pi) == pytest.approx(1, abs=0.02)


def test_untrained_prior_is_a_normal_distribution():
    present = torch.randn(6, 1)
    nll = Prior(torch.tensor([0]), 4, 1)(present, present, torch.zeros(1, 1, 2), torch.zeros(6, 1))
    expected = -Normal(0, np.exp(-1)).log_prob(present.T) - 0.5 * np.log(2 * np.pi)
    torch.testing.assert_close(nll, expected)


@pytest.mark.parametrize("seed", range(20))
def test_find_best_order_matches_brute_force_on_noisy_weights(seed):
    torch.manual_seed(seed)
    ranks = torch.randperm(6)
    edges = (ranks[:, None] < ranks) & (torch.rand(6, 6) < 0.6)
    weights = edges * (0.2 + torch.rand(6, 6)) + 0.02 * torch.rand(6, 6)
    orders = torch.tensor(list(permutations(range(6))))
    best = (weights * (orders[:, :, None] < orders[:, None])).sum((1, 2)).max()
    order_matrix = find_best_order(weights)
    assert order_matrix[edges].all()
    assert (weights * order_matrix).sum() > best - 0.02


@pytest.mark.parametrize(
    "policy",
    [SingleTargets(6, 1.0, 0), GroupedTargets(6, 0.3, 0), IndependentTargets(6, 0.4, 0)],
    ids=["always targeted", "grouped", "independent"],
)
def test_residual_directions_are_assigned_to_their_targets(linear_system, policy):
    # Unequal residual growth under the targets must not swap the variables of a group.
    temporal = np.diag([0.9, 0.2, 0.5, 0.95, 0.1, 0.7, 0.8])
    values, transitions = linear_system(np.zeros((7, 7)), temporal, policy.sample(12_000), 0.2)
    features = values @ torch.linalg.qr(torch.randn(7, 7)).Q
    matrix, assignment = find_residual_directions(features, transitions)
    assert assignment.tolist() == [0, 1, 2, 3, 4, 5, 6]  # the last is unassigned
    assert compute_correlations(features @ matrix, values).diagonal().min() > 0.95


def test_block_subspaces_include_the_unassigned_block(linear_system):
    targets = IndependentTargets(2, 0.15, 0).sample(20_000)
    instant = np.zeros((4, 4))
    instant[0, 2] = 0.3
    values, transitions = linear_system(instant, 0.9 * np.eye(4), targets[:, [0, 0, 1]])
    transitions.targets = transitions.targets[:, 1:]  # one target covers two values
    features = values / values.std(0) @ torch.linalg.qr(torch.randn(4, 4)).Q
    matrix, assignment = find_block_subspaces(features, transitions, 8)
    assert assignment.tolist() == [0, 0, 1, 2]
    actual = compute_correlations(features @ matrix, values)
    assert actual[:2, :2].norm(dim=1).min() > 0.95 and actual.diagonal()[2:].min() > 0.95


def test_enco_finds_both_graphs_without_a_known_order(linear_system):
    values, transitions = linear_system(INSTANT, TEMPORAL, SingleTargets(4, seed=0).sample(10_000))
    representation = Encoding((), values).assign_blocks(torch.arange(4))
    graphs = fit_graphs(
        representation, transitions, TrainingConfig(), TrainingContext.create(step_multiplier=0.6)
    )
    np.testing.assert_array_equal(graphs.instant > 0, INSTANT != 0)
    np.testing.assert_array_equal(graphs.temporal > 0, TEMPORAL != 0)


def test_shear_removes_a_parent_from_its_child(linear_system):
    values, transitions = linear_system(INSTANT, TEMPORAL, SingleTargets(4, seed=0).sample(10_000))
    mixed = values.clone()
    mixed[:, 1] -= 0.5 * values[:, 0].tanh()
    order_matrix = torch.ones(4, 4).triu(1).bool()
    shear = fit_shear(
        mixed,
        torch.arange(4),
        order_matrix,
        transitions,
        FlowConfig().shear,
        TrainingContext.create(),
    )
    assert (shear(mixed) - values)[:, 1].var() < 0.2 * (mixed - values)[:, 1].var()


def test_misassigned_latent_is_pruned_under_grouped_targets(linear_system):
    targets = np.array([[0, 0], [1, 0], [1, 1]])[np.random.default_rng(0).integers(3, size=9000)]
    values, transitions = linear_system(np.zeros((2, 2)), 0.9 * np.eye(2), targets)
    x, y = values.T
    latents = torch.stack([x, x.tanh() ** 3, x.abs(), y.tanh(), y], 1)
    matrix, assignment = prune_block_subspaces(latents, torch.tensor([0, 0, 0, 0, 1]), transitions)
    assert assignment.tolist() == [0, 0, 0, 1]
    assert matrix[3].abs().max() < 0.15


def test_block_subspaces_tolerate_high_variance_on_untargeted_steps():
    rng, values, targets = np.random.default_rng(0), np.zeros((6001, 2)), np.zeros((6000, 2), bool)
    for t, draws in enumerate(rng.normal(size=(6000, 2))):
        # An agent targets the first only while the second is 0.
        targets[t] = values[t, 1] == 0 and rng.random() < 0.9, rng.random() < 0.05
        values[t + 1] = np.where(targets[t], draws * [1, 2 * (rng.random() < 0.25)], values[t])
    frames, features = torch.arange(6001), torch.tensor(values).float()
    transitions = TransitionSampler(frames[:-1], frames[1:], torch.tensor(targets))
    matrix, assignment = find_block_subspaces(features, transitions, max_count=1)
    assert assignment.tolist() == [0, 1]
    assert compute_correlations(features @ matrix, features).diagonal().min() > 0.9
