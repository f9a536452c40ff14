import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch.distributions import Categorical, MixtureSameFamily, Normal

import icitris_envs
import icitris_learn
from icitris_learn import DataError, VectorWorldModelEnv, WorldModel, WorldModelEnv
from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.causal.mechanisms import Mechanism
from icitris_learn.online.features import align_model, create_untrained_model


@pytest.fixture(scope="module", params=["plain", "padded"])
def model(request, run, voronoi):
    model = icitris_learn.load(run)
    if request.param == "plain":
        return model
    frames = icitris_envs.open_buffer(voronoi).frames(slice(2000))
    untrained = create_untrained_model(model.observation_shape, model.variable_names)
    return align_model(model, untrained, frames)


def measure_distance(model, frames, others):
    return np.square(model.encode(frames) - model.encode(others)).sum(1).mean()


def test_prediction_error_matches_the_simulators_noise(model):
    envs = gymnasium.make_vec("icitris_envs:Voronoi-v0", 500, variables=3, graph="chain", size=16)
    before, state, no_targets = envs.reset(seed=0)[0], envs.get_state(), np.zeros((500, 3))
    after = envs.step(no_targets)[0]
    envs.set_state(state | {"streams": state["streams"][::-1]})
    noise, world = measure_distance(model, envs.step(no_targets)[0], after), WorldModel(model)
    assert measure_distance(model, world.predict(before), after) < 0.65 * noise  # ideally a half
    assert 0.8 * noise < measure_distance(model, world.predict(before, seed=0), after) < 1.3 * noise


def test_targeted_variable_is_independent_of_its_past(model):
    world = WorldModel(model)
    latents = np.repeat(world.starts()[:1], 2000, 0)
    column = np.flatnonzero(model.assignment == 1)[0]
    untargeted, targeted = (
        world.step(latents, targets, seed=0)[:, column] for targets in ([0, 0, 0], [0, 1, 0])
    )
    assert targeted.std() > 0.8 > untargeted.std() and abs(targeted.mean()) < 0.25


def test_setting_a_variable_matches_the_environments_counterfactual(model):
    env = gymnasium.make("icitris_envs:Voronoi-v0", variables=3, graph="chain", size=16).unwrapped
    name = env.variable_names[int(env.instant_graph.any(1).argmax())]
    factors, rows = env.sample_independent_factors(200, np.random.default_rng(0)), []
    frame = env.reset(seed=0)[0]
    for value in factors[:, env.variable_names.index(name)]:
        counterfactual = env.counterfactual(env.do(**{name: value}))[0]
        rows.append((frame, frame := env.step([0, 0, 0])[0], counterfactual))
    before, after, counterfactual = map(np.array, zip(*rows, strict=True))
    world, sources = WorldModel(model), env.render_factors(factors)
    baseline_error = measure_distance(model, after, counterfactual)
    error_with_past = measure_distance(
        model, world.intervene(after, name, sources, before), counterfactual
    )
    error_without_past = measure_distance(
        model, world.intervene(after, name, sources), counterfactual
    )
    assert error_with_past < 0.1 * baseline_error and error_without_past < 0.25 * baseline_error


@pytest.mark.filterwarnings("ignore:.*(infinity|alternative render modes)")
@pytest.mark.parametrize("observation", ["frames", "latents"])
def test_the_model_is_a_gymnasium_environment(model, voronoi, observation):
    env = WorldModelEnv(model, observation, reward=lambda latents, targets: targets.sum())
    check_env(env)
    frame = icitris_envs.open_buffer(voronoi).frames(0)
    info = env.reset(options={"observation": frame})[1]
    np.testing.assert_array_equal(info["latents"], model.encode(frame[None])[0])
    assert env.step([1, 0, 1])[1] == 2


def test_invalid_arguments_are_rejected(model):
    world, frames = WorldModel(model), np.zeros((3, 16, 16, 3), np.uint8)
    for call, message in (
        (lambda: world.predict(frames, [0, 1]), r"shape \(3, 3\)"),
        (lambda: world.intervene(frames, "ball", frames), "choose from c0, c1, c2"),
        (lambda: world.intervene(frames, 0, frames[:2]), "`sources` must have 1 or 3 rows"),
        (lambda: WorldModel(model.front_end()), "needs a trained model"),
    ):
        with pytest.raises(DataError, match=message):
            call()


@pytest.fixture
def dynamics():
    """Random weights, on blocks of unequal size that are linked 2 → 0 → 1 within a step."""
    dynamics = Dynamics(6, [1, 0, 2, 1, 1, 2], 8, [True] * 3).requires_grad_(False)
    for values in (*dynamics.parameters(), dynamics.prior.persistence, dynamics.interventions):
        values.normal_(std=0.3)
    dynamics.parents[:] = torch.tensor([[1, 0, 0, 0, 0, 1], [1, 0, 1, 1, 0, 0], [0, 1, 1, 0, 0, 0]])
    dynamics.limits[:] = torch.tensor([[-9], [9]])
    return dynamics


def test_each_mechanism_matches_the_priors_mixture(dynamics):
    past, present, parents = torch.randn(5, 6), torch.randn(5, 6), dynamics.parents
    mixture = dynamics.prior.mixture(past, present, parents[:, None], torch.zeros(5, 3))
    for block in range(3):
        mechanism = Mechanism(dynamics.prior, block, parents[block])
        outputs = mechanism.compute_mixture(np.hstack([past, present]))
        means, log_stds, logits = outputs.transpose(1, 2, 0, 3)
        log_weights = logits - np.logaddexp(*logits)
        for actual, expected in zip((means, log_stds, log_weights), mixture, strict=True):
            np.testing.assert_allclose(actual, expected[block, :, : outputs.shape[3]].mT, atol=1e-5)


@pytest.mark.parametrize(("block", "affected"), [(2, {0, 1, 2}), (0, {0, 1}), (1, {1})])
def test_a_target_reaches_all_its_descendants_within_the_step(dynamics, block, affected):
    past, targets = torch.randn(1, 6), torch.arange(3)[None] == block
    change = dynamics.step(past, targets, None) - dynamics.step(
        past, torch.zeros_like(targets), None
    )
    assert set(dynamics.block_indices[change[0] != 0].tolist()) == affected


def test_steps_sample_the_mixture_within_the_limits(dynamics):
    past, targets = torch.randn(1, 6).expand(20_000, -1), torch.zeros(20_000, 3)
    samples = dynamics.step(past, targets > 0, torch.Generator().manual_seed(0))[:, [2, 5]]
    mixture = dynamics.prior.mixture(past[:1], past[:1], dynamics.parents[:, None], targets[:1])
    means, log_stds, log_weights = (values[2, :, :2, 0].T for values in mixture)  # a root block
    expected = MixtureSameFamily(Categorical(logits=log_weights), Normal(means, log_stds.exp()))
    quantiles = expected.cdf(samples.quantile(levels := torch.tensor([0.1, 0.5, 0.9]), 0))
    np.testing.assert_allclose(quantiles.T, levels.expand(2, -1), atol=0.015)
    dynamics.limits *= 0.01
    assert dynamics.step(past, targets > 0, torch.Generator()).abs().max() == dynamics.limits[1, 0]


def test_vector_environment_of_one_copy_equals_the_single_one(model):
    env, envs = WorldModelEnv(model), VectorWorldModelEnv(model, 1)
    np.testing.assert_array_equal(envs.reset(seed=0)[0][0], env.reset(seed=0)[0])
    for targets in np.eye(4, 3):
        np.testing.assert_array_equal(envs.step([targets])[0][0], env.step(targets)[0])


def test_vector_environment_resets_each_copy_separately(model):
    def count_targets(latents, targets):
        return targets.sum(1)

    envs = VectorWorldModelEnv(model, 2, "latents", count_targets, max_episode_steps=2)
    envs.reset(seed=0)
    before = envs.step(actions := np.ones((2, 3)))[0]
    after, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    assert (after == before).all(1).tolist() == [False, True] and after in envs.observation_space
    assert envs.step(actions)[3].tolist() == [False, True]
    latents, rewards, _, truncated, info = envs.step(actions)
    assert (rewards.tolist(), truncated.tolist()) == ([3, 0], [True, False])
    assert latents[1].tolist() in envs.world.starts().tolist() and not info["targets"][1].any()
    envs = VectorWorldModelEnv(model, 2, "latents", lambda latents, targets: targets.sum())
    envs.reset()
    with pytest.raises(DataError, match=r"must return the shape \(2,\)"):
        envs.step(actions)
