"""The paper's networks and loss terms, each against a direct calculation."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from icitris_learn.causal.auxiliary import (
    AuxiliaryBatch,
    AuxiliaryLosses,
    InformationEstimator,
    TargetClassifier,
)
from icitris_learn.causal.edges import Enco
from icitris_learn.causal.parts import PRESETS, PaperConfig, Parts
from icitris_learn.causal.priors import AutoregressivePrior, SoftPrior
from icitris_learn.nn.encoders import ConvolutionalAutoencoder
from icitris_learn.nn.flows import AutoregressiveFlow
from icitris_learn.nn.layers import Convolution, TransposedConvolution
from icitris_learn.nn.optim import ClippedOptimizer, OptimizerConfig
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.paper import (
    apply_flow,
    compute_autoencoder_loss,
    compute_vae_loss,
    select_informative_directions,
    wrap_frame_vae,
    wrap_frozen_features,
)

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
GENERATOR = torch.default_generator
ADAMW = OptimizerConfig(20, 0.5, 0.1, None, warmup_steps=1, algorithm="adamw", max_grad_norm=1)
ASSIGNMENT = torch.tensor([0, 1, 1, 2])
CHAIN = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])  # [child, parent]
PATTERNS = torch.tensor([[0.0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1]])


def perturb_parameters(module, scale=0.2):
    for parameter in module.requires_grad_(False).parameters():
        parameter.add_(scale * torch.randn_like(parameter))
    return module


def compute_log_determinants(function, rows):
    jacobians = [torch.autograd.functional.jacobian(function, row[None])[0, :, 0] for row in rows]
    return torch.stack(jacobians).slogdet().logabsdet


def create_chain_batch(targets):
    block_mask, parents = F.one_hot(ASSIGNMENT).T.float(), CHAIN
    masks = (mask[:, None].expand(-1, len(targets), -1) for mask in (block_mask, parents))
    return AuxiliaryBatch(*torch.randn(2, len(targets), 4), targets, *masks)


def compute_cross_entropy(logit, label):
    return -label * logit.sigmoid().log() - (1 - label) * (-logit).sigmoid().log()


@pytest.mark.parametrize("latent_count", [1, 5])
def test_flow_inverts_and_its_log_determinant_matches_autograd(latent_count):
    flow, rows = (
        perturb_parameters(AutoregressiveFlow(latent_count, 3), 0.1),
        3 + 2 * torch.randn(20, latent_count),
    )
    flow.start_from(rows)
    outputs, log_dets = flow.transform(rows)
    torch.testing.assert_close(log_dets, compute_log_determinants(flow, rows), atol=1e-3, rtol=0)
    torch.testing.assert_close(flow.inverse(outputs), rows, atol=1e-3, rtol=0)


def test_flow_initializes_to_a_projection():
    flow, rows, directions = AutoregressiveFlow(3, 3), torch.randn(99, 3), torch.randn(3, 3)
    rows = rows * torch.tensor([0.1, 1, 9])
    flow.start_from(rows, directions)
    expected = (rows - rows.mean(0)) @ directions
    torch.testing.assert_close(flow(rows), expected / expected.std(0), atol=1e-4, rtol=0)


def test_vae_loss_matches_the_evidence_lower_bound():
    net, frames = ConvolutionalAutoencoder([8, 8], 2, 2, 1), torch.randint(256, (9, 64))
    posterior = net.posterior(frames / 127.5 - 1)
    posterior = Normal(posterior[0], posterior[1].exp())
    torch.manual_seed(1)
    loss = compute_vae_loss(
        wrap_frame_vae(net, frames), torch.arange(9), beta=7, generator=GENERATOR
    )
    torch.manual_seed(1)
    error = ((net.inverse(posterior.rsample()) - frames) / 127.5).square().sum(1)
    expected = error / 7 + kl_divergence(posterior, Normal(0, 1)).sum(1)
    torch.testing.assert_close(loss, expected.mean())


def test_convolution_matches_unfold_and_its_transpose_is_the_adjoint():
    layer, images = Convolution(2, 5, 3, 2), torch.randn(4, 2, 6, 8)
    patches = F.unfold(images, 3, padding=1, stride=2).unflatten(1, (2, 9)).permute(0, 3, 2, 1)
    expected = patches.flatten(2) @ layer.matrix + layer.weight[-1]
    torch.testing.assert_close(layer(images).flatten(2), expected.mT)
    transposed, outputs = TransposedConvolution(5, 2, 3, 2), torch.randn(4, 5, 3, 4)
    transposed.weight.data = F.pad(
        layer.matrix.unflatten(0, (9, 2)).mT.flatten(0, 1), (0, 0, 0, 1)
    ).data
    (adjoint,) = torch.autograd.grad(layer(images.requires_grad_()), images, outputs)
    torch.testing.assert_close(transposed(outputs), adjoint)


@pytest.mark.parametrize("shape", [(32, 32, 3), (13, 30), (64, 64, 3), (20, 50, 1)])
def test_autoencoder_loss_matches_direct_calculation_on_any_shape(shape):
    net = ConvolutionalAutoencoder(list(shape), 3, 2, 1)
    frames = torch.randint(256, (5, math.prod(shape)), dtype=torch.uint8)
    torch.manual_seed(1)
    loss = compute_autoencoder_loss(net, net.pixels(frames), 0.5, TrainingContext.create(1))
    torch.manual_seed(1)
    features = net(frames)
    reconstruction = net.inverse(features + 0.05 * torch.randn_like(features))
    expected = ((reconstruction - frames) / 127.5).square().mean() + 0.5 * features.square().mean()
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_flow_loss_matches_the_evidence_lower_bound(frozen):
    net, frames = ConvolutionalAutoencoder([8, 8], 2, 2, 1), torch.randint(256, (9, 64))
    flow, windows = perturb_parameters(AutoregressiveFlow(2, 2)), torch.arange(9).view(3, 3)
    source = wrap_frozen_features(net(frames)) if frozen else wrap_frame_vae(net, frames)
    means, log_stds = source.posterior(source.read(torch.arange(9)))
    torch.manual_seed(1)
    past, present, loss = apply_flow(source, flow, windows, PaperConfig(beta=7), GENERATOR)
    torch.manual_seed(1)
    features = means + log_stds.exp() * torch.randn_like(means)
    expected = -compute_log_determinants(flow, features[3:])
    if not frozen:
        entropy = Normal(means, log_stds.exp()).entropy() - HALF_LOG_TAU - 0.5
        error = ((net.inverse(features) - frames) / 127.5).square().sum(1)
        expected += (error / 7 - entropy.sum(1))[3:]
    torch.testing.assert_close(loss, expected.mean(), atol=1e-3, rtol=0)
    torch.testing.assert_close(past, flow((features if frozen else means)[:6]))
    torch.testing.assert_close(present, flow(features[3:]))


@pytest.mark.parametrize(("autoregressive", "masks_past"), [(False, True), (True, False)])
def test_soft_prior_matches_a_loop_over_latents_and_variables(autoregressive, masks_past):
    prior, batch = (
        perturb_parameters(SoftPrior(4, 3, 8, autoregressive, masks_past)),
        create_chain_batch(PATTERNS),
    )
    expected, bounds = torch.zeros(3, len(PATTERNS)), prior.log_bounds.exp().view(4, 2)
    for m, k, (row, targets) in product(range(4), range(3), enumerate(PATTERNS)):
        mask = CHAIN[k, ASSIGNMENT] * (1 - targets[k])
        mask[:m] += (ASSIGNMENT[:m] == k) * autoregressive
        mask[m] = 0
        past = batch.past[row] * (0 if masks_past and targets[k] else 1)
        inputs = [batch.present[row] * mask, 2 * mask - 1, past, targets * torch.eye(3)[k]]
        outputs = prior.nets(torch.cat(inputs).expand(4, 1, -1))[m, 0]
        mean, log_std = bounds[m] * (outputs / bounds[m]).tanh()
        loss = -Normal(mean, log_std.exp()).log_prob(batch.present[row, m]) - HALF_LOG_TAU
        expected[k, row] += (prior.logits[m].softmax(0)[k] + 1e-4) * loss
    actual = prior(
        batch.past, batch.present, F.pad(batch.parents, (3, 0)), PATTERNS, batch.block_mask
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_soft_prior_assigns_a_latent_to_every_variable():
    prior = SoftPrior(3, 2, 4, False, False)
    prior.psi.data = torch.tensor([5.0, 0, 1, 0, 3, 0])
    assert prior.get_assignment().tolist() == [0, 1, 0]


def test_low_signal_directions_are_dropped():
    means = torch.randn(2000, 4) * torch.tensor([0.05, 1, 0.05, 1])
    draws = means + torch.randn(2000, 4) * torch.tensor([1, 0.1, 1, 0.1])
    selection, assignment = select_informative_directions(means, draws, ASSIGNMENT)
    assert assignment.tolist() == [0, 1, 2]
    actual = (selection(means).T @ F.normalize(means, dim=0)).abs() / 2000**0.5
    torch.testing.assert_close(actual, torch.eye(4)[[0, 1, 3]], atol=0.07, rtol=0)


@pytest.mark.parametrize("target", [0.0, 1.0])
def test_autoregressive_prior_is_a_density_with_dependent_latents(target):
    grid = torch.linspace(-9, 9, 151)
    plane = torch.cartesian_prod(grid, grid)
    prior = perturb_parameters(AutoregressivePrior(torch.tensor([0, 0]), 8, 2, torch.ones(2)), 0.05)
    prior.nets.skip.weight[1, 2, :2] += 0.8  # the second latent's means follow the first
    arguments = torch.tensor([[[1.0, 0]]]), torch.full((len(plane), 1), target)
    probabilities, other_probabilities = (
        prior.log_prob(torch.full_like(plane, past), plane, *arguments).exp() * 0.12**2
        for past in (0.5, -1)
    )
    assert probabilities.sum() == pytest.approx(1, abs=0.01)
    covariance = plane.T.cov(aweights=probabilities)
    assert covariance[0, 1] / covariance[0, 0] == pytest.approx(0.8, abs=0.3)
    assert torch.equal(probabilities, other_probabilities) == bool(target)


def test_classifier_losses_match_the_published_labels():
    batch, classifier = (
        create_chain_batch(PATTERNS),
        TargetClassifier(4, PATTERNS, 8, ADAMW, GENERATOR),
    )
    net, own, latent = perturb_parameters(classifier.net, 0.5), [], []
    families = (CHAIN + torch.eye(3)) > 0
    masks = [*families[:, ASSIGNMENT].float(), torch.zeros(4), torch.ones(4)]
    for (i, mask), (row, targets) in product(enumerate(masks), enumerate(PATTERNS)):
        logits = net(torch.cat([batch.past[row], batch.present[row] * mask, mask])[None])[0]
        labels, weights = (PATTERNS.mean(0), 1) if i == 3 else (targets, 3)
        if i < 3:
            family, probabilities = families[i], logits.sigmoid()[families[i]]
            observed_patterns = PATTERNS[:, family].unique(dim=0)
            beliefs = probabilities.where(observed_patterns > 0, 1 - probabilities).prod(1)
            rates = [
                PATTERNS[(PATTERNS[:, family] == each).all(1)].mean(0) for each in observed_patterns
            ]
            labels, weights = beliefs @ torch.stack(rates) / beliefs.sum(), 1.0 * ~family
            labels[i], weights[i] = targets[i], 3
        own.append(compute_cross_entropy(logits, targets))
        latent.append(weights * compute_cross_entropy(logits, labels))
    logits = net(classifier.create_inputs(batch))
    torch.testing.assert_close(
        classifier.compute_network_loss(logits, batch), 5 * torch.cat(own).mean()
    )
    torch.testing.assert_close(
        classifier.compute_latent_loss(logits, batch), 5 * torch.cat(latent).mean()
    )


def test_ramp_adds_ancestors_to_the_classifier_and_parents_to_the_estimator():
    batch = create_chain_batch(PATTERNS.repeat(500, 1))
    parent_rates = (
        TargetClassifier(4, PATTERNS, 8, ADAMW, GENERATOR, 0.9)
        .perturb_parents(batch, 0.5)
        .parents.mean(1)
    )
    torch.testing.assert_close(parent_rates, CHAIN + 0.45 * CHAIN @ CHAIN, atol=0.03, rtol=0)
    parent_rates = (
        InformationEstimator(4, 3, 8, ADAMW, GENERATOR).perturb_parents(batch, 0.3).parents.mean(1)
    )
    torch.testing.assert_close(parent_rates, 0.3 * CHAIN, atol=0.03, rtol=0)


def test_estimator_losses_follow_algorithm_3():
    batch, estimator = (
        create_chain_batch(PATTERNS.repeat(3, 1)),
        InformationEstimator(4, 3, 8, ADAMW, GENERATOR),
    )
    net, inputs = perturb_parameters(estimator.net), estimator.create_inputs(batch)
    positives, negatives = inputs.chunk(2)
    for k in range(3):
        rows, own, input_rows = batch.targets[:, k] > 0, k == ASSIGNMENT, positives[:, 12 + k] > 0
        roles = (CHAIN[k, ASSIGNMENT] - own.float()).expand(int(rows.sum()), -1)
        expected = torch.cat([batch.present[rows] * roles.abs(), batch.past[rows], roles], 1)
        assert torch.equal(positives[input_rows, :12], expected)
        same = F.pad(~own, (0, 11), value=True)
        assert torch.equal(positives[input_rows][:, same], negatives[input_rows][:, same])
        assert torch.equal(*(x[input_rows][:, ~same].unique(dim=0) for x in (positives, negatives)))
    assert not torch.equal(positives, negatives)
    logits = net(inputs)
    both = (net(positives).exp() + net(negatives).exp()).log()
    expected = (both - net(positives)).mean() + 0.001 * logits.square().mean()
    torch.testing.assert_close(estimator.compute_network_loss(logits, batch), expected)
    torch.testing.assert_close(
        estimator.compute_latent_loss(logits, batch), (both - net(negatives)).mean()
    )


def test_estimator_moving_average_detects_and_penalizes_leakage():
    estimator, leak = (
        InformationEstimator(4, 3, 16, ADAMW, GENERATOR),
        torch.ones((), requires_grad=True),
    )
    for _ in range(60):
        batch = create_chain_batch(PATTERNS.repeat(30, 1))
        before = estimator.average.first.weight.clone()
        loss = estimator(batch._replace(present=batch.present + leak * batch.past), 1, 0.02)
    expected = 0.9 * before + 0.1 * estimator.net.first.weight
    torch.testing.assert_close(estimator.average.first.weight, expected)
    assert loss > 0.8 and torch.autograd.grad(loss, leak)[0] > 0.05
    assert estimator(create_chain_batch(torch.zeros(5, 3)), 1, 0.02) == 0


@pytest.mark.parametrize(("step", "ramp"), [(0, 0.004), (45_000, 0.502), (70_000, 1)])
def test_auxiliary_losses_have_the_published_weights(step, ramp):
    losses, batch = (
        AuxiliaryLosses(Parts.from_names([], "paper-causal3d"), 4, PATTERNS, GENERATOR),
        create_chain_batch(PATTERNS),
    )
    losses.classifier, losses.estimator = lambda *_: 100.0, lambda _, ramp, learning_rate: ramp
    arguments = batch.past, batch.present, F.pad(batch.parents, (3, 0)), PATTERNS, batch.block_mask
    actual = losses(*arguments, progress=step / losses.config.steps)
    assert actual == pytest.approx(3 * 100 + 2 * (1 + 2 * ramp) * ramp)


def test_published_optimizer_matches_torch_adamw_with_clipping_and_schedule():
    actual, expected = (torch.full((3,), 5.0, requires_grad=True) for _ in range(2))
    optimizer, reference = (
        ClippedOptimizer([actual], ADAMW),
        torch.optim.AdamW([expected], 0.5, weight_decay=0.1),
    )
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 20, 0.05 * 0.5)
    for step in range(20):
        assert optimizer.step(actual.pow(4).sum(), ADAMW.get_learning_rate(step, 20))
        reference.zero_grad()
        expected.pow(4).sum().backward()
        torch.nn.utils.clip_grad_norm_(expected, 1)
        reference.step(), decay.step()
    torch.testing.assert_close(actual, expected)
    assert PRESETS["paper"].config.create_optimizer_config(1, 1).get_learning_rate(
        49, 10**9
    ) == pytest.approx(0.25)


def test_enco_can_fix_temporal_edges_and_scale_its_learning_rate():
    enco = Enco(torch.zeros(3, 3), 0.1, 8, graphs=8, rate=0.2, temporal=False)
    parents = enco.sample(50)
    assert parents[..., :3].all() and not parents[..., 3:].all()
    enco.update(lambda mask: mask.sum(2), parents, parents.sum(2), torch.zeros(50, 3), pace=0.25)
    assert enco.gamma[0, 4] == pytest.approx(
        1 - 0.25 * 0.2
    )  # Adam's first step equals its learning rate
    assert enco.probabilities()[:, :3].eq(1).all()
