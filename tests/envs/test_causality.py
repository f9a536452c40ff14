"""The declared graphs and the semantics of interventions, tested through the public interface."""

import gymnasium
import numpy as np
import pytest

from icitris_envs import ENV_IDS

ENV_COUNT = 300
ENV_CASES = [
    ("pinball", {}),
    ("causal3d", {}),
    ("voronoi", {}),
    ("voronoi", {"variables": 4, "graph": "full", "temporal_graph": "none"}),
    ("voronoi", {"graph": [[0, 0, 0], [1, 0, 0], [0, 1, 0]], "temporal_graph": np.eye(3)}),
]


@pytest.fixture(
    params=ENV_CASES, ids=["pinball", "causal3d", "voronoi", "no-temporal", "own-graphs"]
)
def envs(request):
    name, options = request.param
    return gymnasium.make_vec(
        ENV_IDS[name], ENV_COUNT, observation="factors", actions="values", **options
    )


def sample_visited_states(envs, seed):
    envs.reset(seed=seed * ENV_COUNT)
    policy = envs.default_policy(seed)
    return [envs.step(policy.sample(ENV_COUNT))[0] for _ in range(12)][-1]


def get_factor_variables(envs):
    return np.array([factor.variable for factor in envs.system.factors])


def build_targets(envs, variables):
    return np.tile(np.isin(range(len(envs.variable_names)), variables), (envs.num_envs, 1))


def test_declared_graphs_match_dynamics(envs, step_from):
    """i causes j if j responds to i while every other variable is fixed by an intervention."""
    factor_variables, variable_count = get_factor_variables(envs), len(envs.variable_names)
    past, other_past = sample_visited_states(envs, 0), sample_visited_states(envs, 1)
    envs.action_space.seed(0)
    values, other_values = (envs.action_space.sample()["values"] for _ in range(2))
    values = np.where(np.arange(ENV_COUNT)[:, None] % 2, values, values.round())  # lights fully on
    values = values.clip(envs.action_space["values"].low, envs.action_space["values"].high)

    def get_next_values(j, factors, untargeted, intervention_values):
        action = {"targets": ~build_targets(envs, untargeted), "values": intervention_values}
        return step_from(envs, factors, action)[0][:, factor_variables == j]

    instant, temporal = np.zeros((2, variable_count, variable_count), bool)
    for j in range(variable_count):
        baseline = get_next_values(j, past, [j], values)
        for i in range(variable_count):
            changed_past = np.where(factor_variables == i, other_past, past)
            temporal[i, j] = (get_next_values(j, changed_past, [j], values) != baseline).any()
            changed = get_next_values(
                j, past, [j], np.where(factor_variables == i, other_values, values)
            )
            instant[i, j] = (
                (changed != baseline) | (get_next_values(j, past, [i, j], values) != baseline)
            ).any()
    assert np.array_equal(instant, envs.instant_graph)
    assert np.array_equal(temporal, envs.temporal_graph)


def test_targeted_variable_is_independent_of_past_and_parents(envs, step_from):
    past, other_past = sample_visited_states(envs, 0), sample_visited_states(envs, 1)
    all_variables = range(len(envs.variable_names))
    for variable in all_variables:
        single_result, _ = step_from(envs, past, build_targets(envs, [variable]))
        joint_result, _ = step_from(envs, other_past, build_targets(envs, all_variables))
        columns = get_factor_variables(envs) == variable
        assert np.array_equal(single_result[:, columns], joint_result[:, columns])
        assert single_result[:, columns].std(axis=0).min() > 0.3


def test_intervention_changes_only_descendants(envs, step_from):
    past, variable_count = sample_visited_states(envs, 0), len(envs.variable_names)
    is_descendant = np.linalg.matrix_power(
        envs.instant_graph | np.eye(variable_count, dtype=bool), variable_count
    )
    untargeted_factors, _ = step_from(envs, past, build_targets(envs, []))
    for variable in range(variable_count):
        changed = (
            step_from(envs, past, build_targets(envs, [variable]))[0] != untargeted_factors
        ).any(axis=0)
        assert not changed[~is_descendant[variable][get_factor_variables(envs)]].any()


def test_soft_intervention_depends_on_past(make_vec, step_from):
    envs = make_vec(ENV_COUNT, observation="factors", softness=0.5)
    all_variables = ~build_targets(envs, [])
    first, second = (
        step_from(envs, sample_visited_states(envs, seed), all_variables)[0] for seed in (0, 1)
    )
    assert (first != second).any(axis=0).all()


def test_failed_intervention_keeps_label_and_has_no_effect(make_env):
    env = make_env(target_noise=0.1, observation="factors")
    env.reset(seed=0)
    target, failure_count = np.arange(len(env.variable_names)) == 2, 0
    for _ in range(2000):
        untargeted_factors = env.counterfactual(target * 0)[0]
        factors, _, _, _, info = env.step(target)
        assert np.array_equal(info["targets"], target)
        failed = not info["applied_targets"].any()
        assert np.array_equal(factors, untargeted_factors) == failed
        failure_count += failed
    assert failure_count / 2000 == pytest.approx(0.1, abs=0.025)


def test_never_targeted_variable_ignores_targets_and_cost(make_env):
    env = make_env(never_targeted=make_env().variable_names[0], intervention_cost=1)
    env.reset(seed=0)
    first = np.arange(len(env.variable_names)) == 0
    np.testing.assert_equal(env.counterfactual(first), env.counterfactual(first * 0))


def test_intervention_cost_is_charged_per_target(make_env):
    free, costly = make_env(), make_env(intervention_cost=0.25)
    free.reset(seed=0), costly.reset(seed=0)
    for targets in free.default_policy(0).sample(50):
        assert costly.step(targets)[1] == free.step(targets)[1] - 0.25 * targets.sum()


def test_frame_skip_repeats_the_action(make_env):
    plain, skipping = make_env(), make_env(frame_skip=3)
    plain.reset(seed=0), skipping.reset(seed=0)
    for targets in plain.default_policy(0).sample(100):
        frames, rewards, *_ = zip(*(plain.step(targets) for _ in range(3)), strict=True)
        frame, reward, *_ = skipping.step(targets)
        assert np.array_equal(frame, frames[-1]) and reward == pytest.approx(sum(rewards))


@pytest.mark.parametrize(("observation", "std"), [("pixels", 5), ("factors", 0.05)])
def test_observation_noise_is_independent_and_preserves_dynamics(make_env, observation, std):
    clean = make_env(observation=observation)
    noisy = make_env(observation=observation, observation_noise=std)
    clean.reset(seed=0), noisy.reset(seed=0)
    targets, space = clean.default_policy(0).sample(300), clean.observation_space
    expected, observed = (
        np.array([env.step(t)[0] for t in targets], float) for env in (clean, noisy)
    )
    inside = (expected > space.low + 4 * std) & (expected < space.high - 4 * std)
    errors, unclipped = (observed - expected) * inside, (observed - expected)[inside]
    assert unclipped.std() == pytest.approx(std, rel=0.06) and abs(unclipped.mean()) < 0.1 * std
    assert abs((errors[1:] * errors[:-1]).sum() / (errors**2).sum()) < 0.08
    factors = clean.sample_independent_factors(2, np.random.default_rng(0))
    assert not np.array_equal(noisy.render_factors(factors), clean.render_factors(factors))
