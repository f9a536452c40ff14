from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import icitris_learn
from icitris_learn.benchmark.scenes.development import DEVELOPMENT_SCENES
from icitris_learn.benchmark.scenes.generator import sample_dataset
from icitris_learn.benchmark.scenes.scoring import score_model
from icitris_learn.causal.contrastive import ContrastivePrior
from icitris_learn.config import ContrastiveConfig, ScoreConfig, TrainingConfig
from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.linalg import regress_chunks
from icitris_learn.nn.neural_encoder import NeuralEncoder
from icitris_learn.training.contrastive import discover_blocks, limit_transitions, refine_blocks
from icitris_learn.training.directions import (
    Blocks,
    is_new_dimension,
    propose_directions,
    prune_directions,
    remove_mixing,
)
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pipeline import train_model
from icitris_learn.training.representation import encode_dataset
from icitris_learn.training.scoring import (
    Trajectory,
    is_better,
    is_conclusive,
    score_blocks,
    score_latents,
)

CONFIG = ContrastiveConfig()


@pytest.fixture
def system(linear_system):
    """Columns 0 and 1 are one variable, 2 is its instantaneous child, and 3 is never targeted."""
    choices = np.random.default_rng(1).integers(6, size=20_000)
    instant = np.zeros((4, 4))
    instant[0, 2] = 0.5
    columns = np.stack([choices == 0, choices == 0, choices == 1], 1)
    values, sampler = linear_system(instant, 0.8 * np.eye(4), columns)
    sampler.targets = sampler.targets[:, 1:]
    return (values - values.mean(0)) / values.std(0), sampler


def compute_explained_fractions(inputs, outputs):
    predictions = inputs @ torch.linalg.lstsq(inputs, outputs).solution
    return 1 - (outputs - predictions).var(0) / outputs.var(0)


def test_loss_equals_the_softmax_of_explicit_gaussian_densities():
    assignment = torch.tensor([0, 0, 1, 2])
    prior = ContrastivePrior(assignment, variable_count=2, hidden_size=8)
    for parameter in prior.parameters():
        parameter.data.normal_(std=0.1)
    windows = torch.randn(3, 5, 4)
    targets = (torch.rand(10, 3) < torch.tensor([0.4, 0.4, 0])).float()

    rows = windows.flatten(0, 1) - windows.mean((0, 1))
    rows = torch.cat([torch.linalg.qr(rows[:, assignment == i]).Q for i in range(3)], 1) * 15**0.5
    rows = rows * (rows * windows.flatten(0, 1)).sum(0).sign()
    past, present = rows[:-5], rows[5:]
    logits = 2 * prior.normalizer(torch.cat([past, targets], 1)).T.expand(10, 10)
    for block in range(3):
        is_own = assignment == block
        size, own = int(is_own.sum()), present[:, is_own]
        shift = prior.instant(present.expand(3, -1, -1))[block, :, :size] * (block < 2)
        mean = 0.7 * past[:, is_own] + prior.temporal(past.expand(3, -1, -1))[block, :, :size]
        std = 1 / (2 * (3 * prior.log_scales.view(3, 2)[block, :size]).exp())
        natural = Normal(0, 1).log_prob(((own + shift)[:, None] - mean) / std).sum(2)
        padded = torch.nn.functional.pad(own, (0, 2 - size)).expand(3, -1, -1)
        intervened = Normal(0, 1).log_prob(own).sum(1, True) + prior.interventional(padded)[block]
        logits = logits + intervened.where(targets[:, block] > 0, natural)
    expected = -logits.log_softmax(1).diagonal().mean()
    assert prior(windows, targets).item() == pytest.approx(expected.item(), rel=1e-3)


def test_proposals_span_each_variable_in_a_linear_mixture(system, context):
    values, sampler = system
    features = torch.cat([values, torch.randn(len(values), 8)], 1) @ torch.randn(12, 12)
    features -= features.mean(0)
    empty = Blocks.concatenate([torch.zeros(12, 0)])
    blocks = propose_directions(features, empty, sampler, CONFIG, context)
    for block, columns in enumerate(([0, 1], [2])):
        latents = features @ blocks.get_directions(block)[:, : len(columns)]
        assert compute_explained_fractions(latents, values[:, columns]).min() > 0.9


def test_proposals_restart_a_block_that_holds_only_noise(system, context):
    values, sampler = system
    features = torch.cat([values, torch.randn(len(values), 4)], 1)
    identity = torch.eye(8)
    blocks = Blocks.concatenate([identity[:, :2], identity[:, 7:]])
    blocks = propose_directions(features, blocks, sampler, CONFIG, context)
    blocks, gaps = prune_directions(features, blocks, sampler, CONFIG, context)
    assert compute_explained_fractions(features @ blocks.get_directions(1), values[:, 2:3]) > 0.95
    assert min(gaps) > 0.4


def test_pruning_drops_noise_harmonics_and_copies_and_keeps_the_distractor(system, context):
    values, sampler = system
    first, second, child, distractor = values.T
    noise = torch.randn(len(values))
    columns = [first, noise, second, child, child.square(), first, distractor, child, second]
    features = torch.stack(columns, 1) + 0.02 * torch.randn(len(values), 9)
    features -= features.mean(0)
    blocks = Blocks.concatenate(list(torch.eye(9).split(3, 1)))
    blocks, _ = prune_directions(features, blocks, sampler, CONFIG, context)
    assert blocks.assignment.tolist() == [0, 0, 1, 2]
    for block, columns in enumerate(([0, 1], [2], [3])):
        latents = features @ blocks.get_directions(block)
        assert compute_explained_fractions(latents, values[:, columns]).min() > 0.9


def test_pruning_keeps_dimensions_that_instantaneous_children_predict(linear_system, context):
    choices = np.random.default_rng(1).integers(8, size=20_000)
    instant = np.zeros((4, 4))
    instant[0, 2] = instant[1, 3] = 1.5
    columns = choices[:, None] == [0, 0, 1, 2]
    values, sampler = linear_system(instant, np.diag([0.8, 0.8, 0.3, 0.3]), columns)
    sampler.targets = sampler.targets[:, 1:]
    blocks = Blocks.concatenate(list(torch.eye(4).split([2, 1, 1, 0], 1)))
    blocks, _ = prune_directions(values - values.mean(0), blocks, sampler, CONFIG, context)
    assert blocks.assignment.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("factor", [lambda x: x + 0.5 * (3 * x).sin(), lambda x: (1.5 * x).cos()])
def test_pruning_drops_a_product_with_another_variable(system, context, factor):
    values, sampler = system
    first, second, child, _ = values.T
    product = child * factor(second)
    features = torch.stack([first, second, child, product], 1)
    blocks = Blocks.concatenate(list(torch.eye(4).split(2, 1)))
    blocks, _ = prune_directions(features - features.mean(0), blocks, sampler, CONFIG, context)
    assert blocks.assignment.tolist() == [0, 0, 1]


def test_pruning_keeps_a_distractor_that_a_block_has_partly_absorbed(system, context):
    values, sampler = system
    first, second, child, distractor = (values / values.std(0)).T
    features = torch.stack([first, second, child + 0.5 * distractor, distractor + 0.6 * first], 1)
    blocks = Blocks(torch.eye(4), torch.tensor([0, 0, 1, 2]))
    blocks, _ = prune_directions(features - features.mean(0), blocks, sampler, CONFIG, context)
    assert blocks.assignment.tolist() == [0, 0, 1, 2]


def test_pruning_keeps_a_direction_that_separates_two_close_classes(context):
    targets, draws = torch.rand(20_000) < 0.15, torch.randint(4, (20_000,))
    classes = draws[torch.arange(20_000).where(targets, 0).cummax(0).values]
    codes = torch.tensor([[-1.4, 0.3], [-0.22, -1.0], [0.22, 1.0], [1.4, -0.3]])
    features, frames = codes[classes], torch.arange(20_000)
    sampler = TransitionSampler(frames[:-1], frames[1:], targets[1:, None])
    own, values = (features / features.std(0)).split(1, 1)
    others, is_targeted = torch.randn(20_000, 1), targets[1:]
    assert is_new_dimension(values, own, others, is_targeted, sampler, CONFIG, context)


def test_remove_mixing_restores_a_child_that_lost_part_of_its_parent(system):
    values, sampler = system
    directions = torch.eye(4)
    directions[0, 2] = -0.2
    blocks = remove_mixing(values, Blocks(directions, torch.tensor([0, 0, 1, 2])), sampler)
    assert blocks.directions[[0, 1, 3], 2].abs().max() < 0.07


def create_dataset(values, sampler):
    columns = sampler.before.numpy(), sampler.after.numpy(), sampler.targets.numpy() > 0
    return TransitionDataset(
        values.numpy().__getitem__, len(values), (4,), np.dtype("float32"), *columns, ("a", "b")
    )


def test_score_detects_a_product_whose_mean_the_past_does_not_predict(system, context):
    values, sampler = system
    latents = values[:, [0, 1, 2, 2, 3]]
    latents[:, 3] *= values[:, 3]
    trajectory, assignment = Trajectory(latents, sampler), torch.tensor([0, 0, 1, 1, 2])
    _, leakage = score_latents(trajectory, trajectory, assignment, ScoreConfig(), context)
    assert leakage[0] < 0.03 and leakage[1] > 0.2


def test_score_detects_incomplete_and_contaminated_blocks(system, context):
    training, validation = create_dataset(*system).split()

    def score(matrix, assignment):
        encoder = PCAEncoder(*matrix.shape)
        encoder.weights, encoder.patterns = matrix, torch.linalg.pinv(matrix)
        blocks = encode_dataset([encoder], training, context).assign_blocks(
            torch.tensor(assignment)
        )
        return score_blocks(blocks, training, validation, ScoreConfig(), context.spawn("score"))

    identity, mixing = torch.eye(4), torch.eye(4)
    mixing[3, 2] = 1
    exact = score(identity, [0, 0, 1, 2])
    incomplete = score(identity[:, [0, 2, 1, 3]], [0, 1, 2, 2])
    contaminated = score(mixing, [0, 0, 1, 2])
    assert exact.leakage.max() < 0.03 < 0.1 < contaminated.leakage[1]
    assert incomplete.information[0] < 0.8 * exact.information[0]
    assert exact.unexplained_fraction == pytest.approx(0.25, abs=0.05)  # the unassigned column
    for worse in (incomplete, contaminated):
        assert is_better(exact, worse, ScoreConfig())
        assert not is_better(worse, exact, ScoreConfig())
    assert not is_conclusive(exact, ScoreConfig())
    assert is_conclusive(exact._replace(unexplained_fraction=0.0), ScoreConfig())
    assert not is_conclusive(contaminated._replace(unexplained_fraction=0.0), ScoreConfig())


def test_limit_transitions_keeps_every_target(system):
    dataset = create_dataset(*system)
    assert len(limit_transitions(dataset, 5000).targets) == pytest.approx(5000, abs=100)
    targets = dataset.targets.copy()
    targets[100:, 1] = False
    assert limit_transitions(replace(dataset, targets=targets), 5000).targeted.tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(8, 8), (9, 200, 1), (37, 53, 6), (128, 96, 3), (5,)])
def test_neural_encoder_takes_any_supported_shape(shape):
    encoder, rows = NeuralEncoder(list(shape), 16, 8), torch.rand(3, int(np.prod(shape)))
    features = encoder(rows)
    assert torch.allclose(features[:1], encoder(rows[:1]), atol=1e-5)
    assert (features.shape, encoder.inverse(features).shape) == ((3, 16), rows.shape)


EDGE_CASES = {
    "one variable": ((3,), np.float64, 1, False),
    "Boolean images": ((9, 12), np.bool_, 2, False),
    "images too small for convolutions": ((2, 5, 2), np.uint8, 2, False),
    "unconnected transitions": ((8, 8, 1), np.float32, 3, True),
}


@pytest.mark.training
@pytest.mark.parametrize("case", EDGE_CASES)
def test_every_variable_gets_finite_latents_even_from_noise(case):
    shape, dtype, variable_count, is_unconnected = EDGE_CASES[case]
    rng, stride = np.random.default_rng(0), 1 + is_unconnected
    frames = (rng.random((600, *shape)) * 2).round(0 if dtype == np.bool_ else 2).astype(dtype)
    before = np.arange(0, 599, stride)
    targets, names = rng.random((len(before), variable_count)) < 0.2, tuple("abc"[:variable_count])
    dataset = TransitionDataset(
        frames.__getitem__, 600, shape, frames.dtype, before, before + 1, targets, names
    )
    context = TrainingContext.create(step_multiplier=0.01)
    rough = discover_blocks(dataset, (), CONFIG, context)
    refined = refine_blocks(rough, dataset, CONFIG, context)
    assert set(refined.assignment.tolist()) >= set(range(variable_count))
    assert refined.latents.std(0).tolist() == pytest.approx([1] * refined.latent_count, abs=1e-3)


@pytest.mark.training
def test_a_failed_contrastive_start_leaves_the_other_one(system, monkeypatch, caplog):
    def fail(*_, **__):
        raise torch.linalg.LinAlgError("singular")

    monkeypatch.setattr("icitris_learn.training.pipeline.discover_blocks", fail)
    monkeypatch.setattr(
        "icitris_learn.training.pipeline.fit_linear_representation", lambda *_: None
    )
    context = TrainingContext.create(step_multiplier=0.01)
    model = train_model(*create_dataset(*system).split(), TrainingConfig(), context)
    assert "the contrastive start failed" in caplog.text
    assert set(model.assignment) >= {0, 1}


def test_regress_chunks_recovers_weights_and_bias():
    inputs, expected = torch.randn(500, 3) + 5, torch.randn(4, 6)
    outputs = inputs @ expected[:-1] + expected[-1]
    assert torch.allclose(regress_chunks(inputs, outputs.split(64)), expected, atol=1e-3)


@pytest.mark.training
def test_fit_finds_moving_objects_in_an_unfamiliar_scene(tmp_path):
    dataset = sample_dataset(DEVELOPMENT_SCENES["sprites"], seed=5, frame_count=20_000)
    buffer = icitris_learn.from_arrays(dataset.observations, dataset.targets, dataset.episodes)
    icitris_learn.fit(buffer, out=tmp_path, effort=0.4, progress=False)
    model = icitris_learn.load(tmp_path)
    scores = score_model(model, dataset)
    assert scores["r2_diag"] > 0.85
    assert scores["r2_sep"] < 0.1
    frames = dataset.observations[:500].astype(np.float32)
    errors = model.decode(model.encode(frames)) - frames
    assert np.square(errors).mean() < 0.5 * frames.var(0).mean()
