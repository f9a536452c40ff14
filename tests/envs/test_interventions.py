"""Interventions that are injected into third-party environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import icitris_envs
from icitris_envs import InjectInterventions, InputError, VectorInjectInterventions

SENTINELS = np.array([0.125, -0.03125], np.float32)


def create_setter(index):
    def set_value(env, rng):
        env.unwrapped.state = np.array(env.unwrapped.state)
        env.unwrapped.state[index] = SENTINELS[index]

    return set_value


def get_state(env):
    return env.unwrapped.state


SETTERS = {"position": create_setter(0), "speed": create_setter(1)}


def create_mountain_car(**options):
    env = gymnasium.make("MountainCar-v0", max_episode_steps=7)
    return InjectInterventions(env, **{"setters": SETTERS, "observe": get_state} | options)


def assert_targets_label_their_frames(ring, rates):
    _, after, targets = ring[:]
    np.testing.assert_array_equal(after == SENTINELS, targets)
    np.testing.assert_allclose(targets.mean(0), rates, atol=0.06)
    assert ring.variable_names == ("position", "speed")


def test_untargeted_variables_follow_the_agents_action():
    ring, reference = icitris_envs.RingBuffer(2000), gymnasium.make("MountainCar-v0").unwrapped
    env = icitris_envs.RecordTransitions(create_mountain_car(rate=[0.1, 0.4]), ring)
    env.reset(seed=0)
    for step in range(600):
        env.step(step % 3)
    assert_targets_label_their_frames(ring, [0.1, 0.4])
    for before, after, targets, action in zip(*ring[:], ring.actions(), strict=True):
        reference.state = before
        expected = reference.step(action)[0]
        np.testing.assert_allclose(after[~targets], expected[~targets], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_wrapper_is_seeded_and_recreated_from_its_spec():
    def set_speed(env, rng):
        env.unwrapped.state = env.unwrapped.state[0], rng.uniform(-0.07, 0.07)

    env = gymnasium.make(create_mountain_car(setters={"speed": set_speed}, rate=1).spec)
    check_env(env, skip_render_check=True)
    speeds = [(env.reset(seed=seed), env.step(0)[0][1])[1] for seed in (1, 1, 2)]
    assert speeds[0] == speeds[1] != speeds[2]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_wrapper_never_intervenes_on_a_first_frame(mode):
    def create_vector_setter(setter):
        return lambda envs, rng, mask: [setter(envs.envs[i], rng) for i in np.flatnonzero(mask)]

    envs = gymnasium.make_vec(
        "MountainCar-v0", 4, "sync", {"autoreset_mode": mode}, max_episode_steps=19
    )
    setters = {name: create_vector_setter(setter) for name, setter in SETTERS.items()}
    envs = VectorInjectInterventions(envs, setters, lambda e: [*map(get_state, e.envs)], 0.3)
    ring = icitris_envs.RingBuffer(2000)
    envs = icitris_envs.RecordVectorTransitions(envs, ring)
    envs.reset(seed=0)
    for _ in range(150):
        truncated = envs.step(np.ones(4, int))[3]
        if mode == AutoresetMode.DISABLED and truncated.any():
            envs.reset(options={"reset_mask": truncated})
    assert_targets_label_their_frames(ring, 0.3)
    first_frames = ring.frames([episode[0] for episode in ring.episodes()])
    assert len(first_frames) > 20 and not (first_frames == SENTINELS).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setters": [get_state]}, "must map variable names"),
        ({"observe": None}, "must be a function"),
        ({"rate": 2}, "rate"),
        ({"observe": lambda env: np.zeros((8, 8))}, "observation_space"),
        ({"observe": lambda env: None}, "returned None"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        create_mountain_car(**options).reset()
