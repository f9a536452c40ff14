import copy
import json
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import icitris_envs
from icitris_envs import BoxTargets, DiscreteTargets, InputError

ALL_OPTIONS = {
    "target_noise": 0.2,
    "softness": 0.3,
    "observation_noise": 2,
    "frame_skip": 2,
    "never_targeted": [1],
    "size": (40, 48),
}


def collect_rollout(env, step_count, seed=0):
    return [env.step(targets) for targets in env.unwrapped.default_policy(seed).sample(step_count)]


def is_identical(first, second):
    return data_equivalence(first, second, exact=True)


@pytest.mark.filterwarnings("error", "ignore:.*symmetric and normalized")
@pytest.mark.parametrize(
    "options", [{}, ALL_OPTIONS, {"actions": "values", "observation": "factors"}]
)
def test_env_passes_gymnasium_checker(make_env, options):
    check_env(make_env(**options), skip_render_check=bool(options))


@pytest.mark.filterwarnings("error", "ignore:The minimal resolution")
@pytest.mark.parametrize("wrap", [lambda env: env, DiscreteTargets, BoxTargets])
def test_env_passes_sb3_checker(env_id, wrap):
    env = wrap(gymnasium.make(env_id))
    check_for_sb3(env)
    assert gymnasium.make(env.spec).action_space == env.action_space


def test_info_matches_observation(env_id):
    env = gymnasium.make(env_id)
    _, info = env.reset(seed=0)
    assert not info["targets"].any()
    targets = env.unwrapped.default_policy(0).sample(200)
    frames, _, terminated, truncated, infos = zip(*map(env.step, targets), strict=True)
    assert not any(terminated) and np.flatnonzero(truncated).tolist() == [199]
    for key in ("targets", "applied_targets"):
        assert np.array_equal([info[key] for info in infos], targets)
    assert np.array_equal(env.unwrapped.render_factors([i["factors"] for i in infos]), frames)


def test_reset_is_independent_of_earlier_episodes(make_env):
    reused_env, new_env = make_env(), make_env()
    reused_env.reset(seed=1)
    collect_rollout(reused_env, 3000, seed=1)
    reused_env.sample_independent_factors(100, np.random.default_rng(0))
    assert is_identical(reused_env.reset(seed=2), new_env.reset(seed=2))
    assert is_identical(collect_rollout(reused_env, 2000), collect_rollout(new_env, 2000))
    assert not is_identical(reused_env.reset(seed=2)[0], reused_env.reset(seed=3)[0])


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS])
def test_restored_and_copied_envs_continue_identically(env_id, options):
    env, restored = gymnasium.make(env_id, **options), gymnasium.make(env_id, **options)
    env.reset(seed=0), restored.reset(seed=9)
    collect_rollout(env, 37)
    restored.unwrapped.set_state(json.loads(json.dumps(env.unwrapped.get_state())))
    copies = [restored, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = collect_rollout(env, 100), env.reset()
    for other in copies:
        assert is_identical((collect_rollout(other, 100), other.reset()), expected)


def test_counterfactual_equals_step_and_preserves_state(make_env):
    env = make_env(**ALL_OPTIONS)
    env.reset(seed=0)
    for targets in env.default_policy(0).sample(50):
        predicted = env.counterfactual(targets)
        env.counterfactual(1 - targets)
        assert is_identical(env.step(targets), predicted)


def test_invalid_state_is_rejected_without_side_effects(make_env):
    env = make_env()
    env.reset(seed=0)
    state = env.get_state()
    factors = np.array(state["factors"])
    changes = {"factors": factors[:, 1:]}, {"factors": factors + 99}, {"generators": [{}]}
    for invalid in (None, {}, *(state | change for change in changes)):
        with pytest.raises(InputError, match="get_state"):
            env.set_state(invalid)
    assert env.get_state() == state


def test_targets_accept_any_numeric_dtype(make_env):
    env = make_env()
    env.reset(seed=0)
    targets = np.arange(len(env.variable_names)) % 2
    expected = env.counterfactual(targets)
    for action in (targets.astype(bool), targets.astype(np.float32), targets.tolist()):
        assert is_identical(env.counterfactual(action), expected)


def test_invalid_action_is_rejected_without_side_effects(make_env):
    env = make_env()
    env.reset(seed=0)
    state, ones = env.get_state(), np.ones(len(env.variable_names))
    values = np.ones(len(env.factor_names))
    for action in (
        *(None, 1, "ball", ones[1:], ones[None], ones * 2, ones / 2, ones * np.nan, [[1], [1, 0]]),
        {"targets": ones},
        *({"targets": ones, "values": values * invalid} for invalid in (99, -99, np.nan, 1e300)),
    ):
        with pytest.raises(InputError):
            env.step(action)
    for variable_values in (
        {"nothing": 1},
        {env.variable_names[0]: [1, 2]},
        {env.variable_names[2]: 7},
    ):
        with pytest.raises(InputError):
            env.do(**variable_values)
    assert env.get_state() == state


@pytest.mark.parametrize(
    "option",
    [
        {"size": 4},
        {"size": (32, 32, 3)},
        {"observation": "rgb"},
        {"actions": None},
        {"softness": 1.5},
        {"target_noise": np.nan},
        {"intervention_cost": -1},
        {"frame_skip": 0},
        {"frame_skip": 1.5},
        {"never_targeted": ["nobody"]},
        {"never_targeted": [99]},
        {"color": "red"},
    ],
)
def test_invalid_option_is_named_in_error(make_env, option):
    with pytest.raises(InputError, match=f"{next(iter(option))}|no variable"):
        make_env(**option)


def test_render_factors_validates_input(make_env):
    env = make_env(observation_noise=1)
    factors = env.sample_independent_factors(3, np.random.default_rng(0))
    assert env.render_factors(factors[:0]).shape == (0, *env.observation_space.shape)
    for invalid in (factors[0], factors[:, 1:], factors * np.nan, "frames"):
        with pytest.raises(InputError):
            env.render_factors(invalid)


def test_discrete_and_box_actions_map_to_targets(make_env):
    def get_targets(env, action):
        env.reset(seed=0)
        return np.flatnonzero(env.step(action)[4]["targets"]).tolist()

    variable_count = len(make_env().variable_names)
    assert [get_targets(DiscreteTargets(make_env()), action) for action in (0, 1, 3)] == [
        [],
        [0],
        [2],
    ]
    assert get_targets(DiscreteTargets(make_env(), subsets=True), np.int64(0b110)) == [1, 2]
    assert get_targets(BoxTargets(make_env()), [0.1, 0, -1] + [1] * (variable_count - 3)) == [
        0,
        *range(3, variable_count),
    ]
    for wrap, action in (
        *((DiscreteTargets, action) for action in (-1, variable_count + 1, 0.5)),
        *((BoxTargets, [value] * variable_count) for value in (1.5, np.nan)),
    ):
        with pytest.raises(InputError):
            get_targets(wrap(make_env()), action)
    with pytest.raises(InputError, match="MultiBinary"):
        BoxTargets(make_env(actions="values"))


def test_every_public_name_exists():
    assert all(hasattr(icitris_envs, name) for name in icitris_envs.__all__)


def test_imports_are_lazy():
    script = """
import sys, gymnasium, icitris_envs
icitris_envs.open_buffer, icitris_envs.open_truth
assert not {"numba", "pymunk", "pygame"} & set(sys.modules)
for env_id in icitris_envs.ENV_IDS.values():
    gymnasium.make(env_id).reset()
assert not {"torch", "stable_baselines3", "icitris_learn", "pygame"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
