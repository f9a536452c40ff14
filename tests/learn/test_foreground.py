import math

import gymnasium
import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn.data import TransitionSampler
from icitris_learn.nn.foreground import (
    MultiBranchEncoder,
    ObjectCropEncoder,
    extract_crops,
    render_crops,
)
from icitris_learn.training.foreground import (
    PRODUCT_SHARE,
    IndependenceLoss,
    compute_predictability_loss,
    fit_block_denoiser,
    fit_crop_encoder,
    select_active_directions,
)
from icitris_learn.training.loop import TrainingContext


def render_discs(centers, radii, image_size=64):
    pixels = (torch.arange(image_size) + 0.5) * 64 / image_size
    rows, columns = (pixels - torch.tensor(centers)[..., None]).unbind(1)
    distances = torch.hypot(rows[:, :, None], columns[:, None])
    inside = (torch.tensor(radii)[:, None, None] - distances + 0.5).clamp(0, 1)[:, None]
    background, foreground = torch.tensor([[0.3, 0.4, 0.45], [0.9, 0.1, 0.0]])[..., None, None]
    return background + inside * (foreground - background)


def create_sampler(targets):
    frames = torch.arange(len(targets) + 1)
    return TransitionSampler(frames[:-1], frames[1:], torch.as_tensor(targets))


@pytest.mark.parametrize("image_size", [32, 64, 100])
def test_crop_locates_disc_at_any_position_and_radius(image_size):
    centers, radii = [[20.3, 41.8], [45.0, 17.5]], [6.0, 10.0]
    crops = extract_crops(render_discs(centers, radii, image_size))
    np.testing.assert_allclose(crops.pose[:, :2], centers, atol=0.2)
    np.testing.assert_allclose(crops.pose[:, 2].exp(), np.divide(radii, 2**0.5), rtol=0.12)
    assert (crops.close[0] - crops.close[1]).abs().mean() < 0.2 * crops.close.abs().mean()


def test_render_crops_reconstructs_image():
    images = render_discs([[20.3, 41.8], [45.0, 17.5]], [6.0, 10.0])
    assert (render_crops(extract_crops(images), (64, 64)) - images).abs().mean() < 0.01


def test_blank_frame_has_finite_crops():
    assert all(part.isfinite().all() for part in extract_crops(torch.zeros(1, 3, 64, 64)))


@pytest.mark.parametrize(
    ("name", "options", "has_object"),
    [
        ("causal3d", {}, True),
        ("causal3d", {"size": 48}, True),
        ("pinball", {}, False),
        *(("voronoi", {"variables": n, "world_seed": n}, False) for n in (2, 3, 4, 6, 9)),
    ],
)
def test_crop_encoder_is_selected_only_for_one_foreground_object(name, options, has_object):
    env = gymnasium.make(icitris_envs.ENV_IDS[name], **options).unwrapped
    frames = env.render_factors(env.sample_independent_factors(60, 0))[..., :3]
    assert (
        fit_crop_encoder(frames.__getitem__, 60, frames.shape[1:], TrainingContext.create())
        is not None
    ) == has_object


@pytest.mark.parametrize(("residual_ratio", "variance"), [(0.0, 1.0), (0.3, 0.5), (0.9, 0.0)])
def test_predictability_loss_sets_variance_by_residual_ratio(residual_ratio, variance):
    values = torch.tensor([1.0, -1.0]).view(1, 2, 1)
    sizes = torch.linspace(0, 1.5, 301)
    losses = [
        compute_predictability_loss(
            size * values, size * values * (1 - residual_ratio**0.5), values.abs() / 2, 0.6
        )[0]
        for size in sizes
    ]
    assert sizes[np.argmin(losses)] ** 2 == pytest.approx(variance, abs=0.01)


def test_independence_loss_gradient_matches_direct_regression():
    past, targets = torch.randn(300, 2, 2), (torch.rand(300, 2) < 0.5).float()
    present = (torch.randn(300, 2, 2) * (1 + past.flip(1)) + past).requires_grad_()
    independence = IndependenceLoss(2, 2)
    independence.loss(past, present, targets)
    explained = 0
    for block in range(2):
        is_targeted = targets[:, block] > 0
        a, b = present[is_targeted, block].T
        columns = torch.stack([a, b, a * a, a * b, b * b, *past[is_targeted].flatten(1).T])
        moments = columns.cov(correction=0)
        cross_covariance, past_covariance = moments[:5, 5:], moments[5:, 5:] + 0.1 * torch.eye(4)
        variances = (cross_covariance @ past_covariance.inverse() @ cross_covariance.T).diag()
        explained += variances[:2].sum() + PRODUCT_SHARE * variances[2:].sum()
    actual = independence.loss(past, present, targets)
    gradients = [torch.autograd.grad(loss, present)[0] for loss in (actual, explained)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_block_denoiser_removes_radial_noise_and_preserves_angle():
    angles, radii = math.tau * torch.rand(3000), 1.2 + 0.1 * torch.randn(3000)
    ring = radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)
    denoiser = fit_block_denoiser(
        ring,
        torch.tensor([0, 0]),
        create_sampler(torch.ones(2999, 1)),
        TrainingContext.create(step_multiplier=0.5),
    )
    denoised = denoiser(ring).detach()
    assert denoised.norm(dim=1).std() < 0.02
    assert torch.cosine_similarity(denoised, ring).min() > 0.99


def test_select_active_directions_drops_low_variance():
    latents = torch.randn(500, 4) * torch.tensor([1, 0.01, 0.8, 0.7])
    selection, assignment = select_active_directions(latents, 2)
    assert assignment.tolist() == [0, 1, 1] and selection.matrix[1].abs().max() < 0.01


def test_window_distribution_favors_frames_after_interventions():
    sampler = create_sampler(torch.arange(60)[:, None] == 30)
    recency = sampler.compute_intervention_recency(61)[:, 0]
    assert recency[30:35].tolist() == [0, 1, 0.5, 0.25, 0.125]
    frames, _ = sampler.sample_windows(
        400, torch.Generator(), sampler.compute_window_distribution(recency == 1)
    )
    assert (frames[1:] == 31).any(0).all() and len(frames[0].unique()) == 4


def render_scene(factors):
    colors = np.cos(factors[:, :2, None] + np.arange(3) * math.tau / 3)[:, :, None, None]
    rows, columns = np.mgrid[:32, :32] - 15.5
    inside = (4.5 - np.hypot(rows, columns - 3 * factors[:, 2, None, None])).clip(0, 1)[..., None]
    frames = (1 - inside) * (100 + 20 * colors[:, 0]) + inside * (120 + 120 * colors[:, 1])
    return frames.round().astype(np.uint8)


def compute_linear_r2(model, factors):
    """Return how well each block (row) predicts each variable (column)."""
    latents, truth = (
        model.encode(render_scene(factors)),
        np.c_[np.sin(factors[:, :2]), factors[:, 2]],
    )
    blocks = (np.c_[latents[:, model.assignment == k], np.ones(len(truth))] for k in range(3))
    errors = np.array([np.linalg.lstsq(block, truth)[1] for block in blocks])
    return 1 - errors / len(truth) / truth.var(0)


@pytest.fixture(scope="module")
def scene():
    """A disc whose column follows the background's hue, and whose own hue is a random walk."""
    rng, count = np.random.default_rng(0), 4000
    targets, factors = rng.random((count, 3)) < 0.15, np.zeros((count + 1, 3))
    for t, draws in enumerate(rng.uniform(-np.pi, np.pi, (count, 3))):
        now = np.where(targets[t], draws, factors[t] + 0.15 * rng.normal(size=3))
        if not targets[t, 2]:
            now[2] = (now[2] + 2.5 * np.sin(now[0])) / 2
        factors[t + 1] = now
    return render_scene(factors), targets, factors


@pytest.fixture(scope="module")
def scene_model(scene):
    return icitris_learn.fit(scene[:2], effort=0.08, progress=False)


@pytest.mark.training
def test_foreground_model_separates_object_and_background_variables(scene, scene_model):
    frames, _, factors = scene
    assert isinstance(scene_model.transforms[0], ObjectCropEncoder)
    independent_factors = np.random.default_rng(0).permuted(factors, axis=0)
    np.testing.assert_allclose(
        compute_linear_r2(scene_model, independent_factors), np.eye(3), atol=0.06
    )
    decoded = scene_model.decode(scene_model.encode(frames[:200]))
    assert np.abs(decoded - frames[:200].astype(float)).mean() < 8


@pytest.mark.training
@pytest.mark.xfail(
    strict=True,
    reason="The column's block keeps surplus latents that predict the disc's hue (R² 0.12) where "
    "the column follows the background's hue. A higher PRODUCT_SHARE removes them.",
)
def test_no_block_predicts_an_unrelated_variable_on_the_training_frames(scene, scene_model):
    r2 = compute_linear_r2(scene_model, scene[2])
    assert max(*r2[1, ::2], *r2[::2, 1]) < 0.05


@pytest.mark.training
def test_foreground_model_round_trips_and_shares_its_front_end(scene, scene_model, tmp_path):
    scene_model.save(tmp_path)
    frames = scene[0][:50]
    loaded, latents = icitris_learn.load(tmp_path), scene_model.encode(frames)
    np.testing.assert_array_equal(loaded.encode(frames), latents)
    inputs = torch.tensor(frames, dtype=torch.float32, requires_grad=True)
    outputs = loaded.module()(inputs)
    np.testing.assert_allclose(outputs.detach(), latents, atol=1e-4)
    assert torch.autograd.grad(outputs.sum(), inputs)[0].isfinite().all()
    np.testing.assert_allclose(
        loaded.module().double()(inputs.double()).detach(), latents, atol=0.05
    )
    other = icitris_learn.fit(scene[:2], "citris", front_end=loaded, effort=0.02, progress=False)
    np.testing.assert_array_equal(
        other.front_end().encode(frames), loaded.front_end().encode(frames)
    )
    assert not any(isinstance(transform, MultiBranchEncoder) for transform in other.transforms)


@pytest.mark.training
def test_foreground_encoder_rejects_parts_without_effect(scene):
    subset = scene[0][:1001], scene[1][:1000]
    with pytest.raises(icitris_learn.DataError, match="add the part flow"):
        icitris_learn.fit(subset, parts=["target-classifier"], progress=False)
