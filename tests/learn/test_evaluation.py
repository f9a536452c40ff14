import numpy as np
import pytest
import torch
from torch import nn

from icitris_learn.evaluation.probe import Column, run_probe
from icitris_learn.evaluation.scores import GraphScores, compute_diag, compute_sep


def create_graph(*edges):
    matrix = np.zeros((4, 4), bool)
    for edge in edges:
        matrix[edge] = True
    return matrix


@pytest.mark.parametrize(
    ("predicted", "unscored", "expected"),
    [
        ([(0, 1), (1, 2), (3, 3)], [], (0, 1, 1)),
        ([], [], (3, 1, 0)),
        ([(1, 0), (1, 2), (3, 3)], [], (1, 2 / 3, 2 / 3)),
        ([(0, 1), (1, 0), (1, 2), (2, 2)], [], (3, 1 / 2, 2 / 3)),
        ([(0, 1), (1, 2), (3, 3), (0, 3)], [(0, 3)], (0, 1, 1)),
    ],
)
def test_graph_scores(predicted, unscored, expected):
    scores = GraphScores(
        create_graph(*predicted), create_graph((0, 1), (1, 2), (3, 3)), create_graph(*unscored)
    )
    assert (scores.shd, scores.precision, scores.recall) == pytest.approx(expected)


def test_sep_averages_the_largest_off_diagonal_entry_of_each_row():
    matrix = np.array([[0.9, 0.1, 0.3], [-0.1, 0.8, -0.2], [0.0, 0.4, 0.1]])
    assert (compute_diag(matrix), compute_sep(matrix)) == pytest.approx((0.6, 0.2))


def test_probe_reaches_the_theoretical_optimum():
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 12_000))
    classes = rng.integers(4, size=12_000)
    noisy_classes = np.where(rng.random(12_000) < 0.2, rng.integers(4, size=12_000), classes)
    latents = np.stack([-np.sinh(a), b + noise, noisy_classes], 1)
    columns = [Column(0, a, 5), Column(1, b, 5), Column(2, classes, 4, "categorical")]
    r2, spearman = run_probe(latents, np.eye(3), columns)
    # Noise hides half of b's variance; 15% of the classes are wrong, against 75% by chance.
    np.testing.assert_allclose(r2, np.diag([1, 0.5, 0.8]), atol=0.03)
    np.testing.assert_allclose(
        spearman.diagonal(), [1, 6 / np.pi * np.arcsin(0.5**1.5), 0.8], atol=0.03
    )


def test_probe_predicts_angles_across_the_wraparound():
    rng = np.random.default_rng(0)
    exact, noisy = rng.uniform(0, 2 * np.pi, (2, 8000))
    observed = noisy + rng.uniform(-np.pi / 2, np.pi / 2, 8000)
    latents = np.stack([(exact + 2) % (2 * np.pi), np.sin(observed), np.cos(observed)], 1)
    columns = [Column(0, exact, 1, "angle"), Column(1, noisy, 1, "angle")]
    r2, spearman = run_probe(latents, np.array([[1, 0, 0], [0, 1, 1]]), columns)
    # Errors that are uniform over half the circle have a quarter of the baseline's mean square.
    np.testing.assert_allclose(r2, np.diag([1, 0.75]), atol=0.05)
    assert spearman[0, 0] > 0.99 and abs(spearman[0, 1]) < 0.05


def test_probe_matches_the_published_training_procedure():
    factors = torch.randn(8000, 2)
    first, second = factors.T
    latents = torch.stack([first + 0.4 * (2 * second).sin(), second * (1 + 0.5 * first.tanh())], 1)
    latents = (latents - latents.mean(0)) / latents.std(0)
    masks = torch.eye(2)[:, None].expand(2, 8000, 2)
    inputs = torch.cat([latents * masks, masks], 2)
    net = nn.Sequential(
        nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2)
    )
    optimizer = torch.optim.Adam(net.parameters(), 4e-3)

    def compute_errors(rows):
        return (4 * (net(inputs[:, rows]) / 4).tanh() - factors[rows]).square().mean(1)

    for rows in (rows for _ in range(100) for rows in torch.randperm(4000).split(512)):
        optimizer.zero_grad()
        compute_errors(rows).sum().backward()
        optimizer.step()
    expected = 1 - compute_errors(slice(4000, None)).detach() / factors.var(0)
    actual, _ = run_probe(
        latents.numpy(), np.eye(2), [Column(i, factors[:, i].numpy(), 4) for i in (0, 1)]
    )
    np.testing.assert_allclose(actual, expected, atol=0.03)
