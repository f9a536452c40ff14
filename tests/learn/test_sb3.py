import json
import shutil
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import icitris_envs
import icitris_learn
from icitris_learn import DataError, OnlineLearner, sb3

ENV_ID = "icitris_envs:Voronoi-v0"
ENV_OPTIONS = {"variables": 3, "graph": "chain", "size": 16}
OFF_POLICY = {"buffer_size": 500, "learning_starts": 8, "batch_size": 8}
ALGORITHMS = {
    PPO: (lambda env: env, {"n_steps": 16, "batch_size": 16}),
    A2C: (lambda env: env, {}),
    DQN: (icitris_envs.DiscreteTargets, OFF_POLICY | {"target_update_interval": 4}),
    SAC: (icitris_envs.BoxTargets, OFF_POLICY),
    TD3: (icitris_envs.BoxTargets, OFF_POLICY),
}


@pytest.fixture(scope="module")
def frames(voronoi):
    return icitris_envs.open_buffer(voronoi).frames(slice(20))


def get_extractors(agent):
    return [m for m in agent.policy.modules() if isinstance(m, sb3.LatentFeatures)]


def extract_features(agent, extractor, frames):
    return extractor(agent.policy.obs_to_tensor(frames)[0] / 255).numpy()


@pytest.mark.training
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_frozen_model_gives_identical_features_after_training(algorithm, run, frames, tmp_path):
    model, (wrap, options) = icitris_learn.load(run), ALGORITHMS[algorithm]
    env, expected = wrap(gymnasium.make(ENV_ID, **ENV_OPTIONS)), model.encode(frames)
    options = options | {"policy_kwargs": sb3.policy_kwargs(model, algorithm), "seed": 0}
    agent = algorithm("CnnPolicy", env, **options)
    weights = [parameter.clone() for parameter in agent.policy.parameters()]
    agent.learn(40).save(tmp_path / "agent")
    assert any((a != b).any() for a, b in zip(weights, agent.policy.parameters(), strict=True))
    for trained in (agent, algorithm.load(tmp_path / "agent")):
        assert get_extractors(trained)
        for extractor in get_extractors(trained):
            np.testing.assert_array_equal(extract_features(trained, extractor, frames), expected)


@pytest.mark.training
def test_agent_loads_in_a_new_process_without_the_run_directory(run, frames, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    kwargs = sb3.policy_kwargs(icitris_learn.load(copy), SAC)
    env = icitris_envs.BoxTargets(gymnasium.make(ENV_ID, **ENV_OPTIONS))
    agent = SAC("CnnPolicy", env, policy_kwargs=kwargs, **OFF_POLICY).learn(12)
    agent.save(tmp_path / "agent")
    shutil.rmtree(copy)
    np.save(tmp_path / "frames.npy", frames)
    code = "import numpy, stable_baselines3; agent = stable_baselines3.SAC.load('agent')\n"
    code += "print(agent.predict(numpy.load('frames.npy'), deterministic=True)[0].tolist())"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(output), agent.predict(frames, deterministic=True)[0])


class TransitionLogger(gymnasium.Wrapper):
    """Appends each transition to `steps`."""

    def __init__(self, env, steps):
        super().__init__(env)
        self.steps = steps

    def reset(self, **options):
        self.frame, info = self.env.reset(**options)
        return self.frame, info

    def step(self, action):
        result = self.env.step(action)
        self.steps.append((self.frame, result[0], np.array(action, bool)))
        self.frame = result[0]
        return result


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_callback_collects_the_environments_transitions(algorithm):
    steps, (wrap, options) = [], ALGORITHMS[algorithm]

    def create_env():
        env = TransitionLogger(gymnasium.make(ENV_ID, max_episode_steps=7, **ENV_OPTIONS), steps)
        return wrap(icitris_envs.ExploreTargets(env, 0.5, 2))

    learner = OnlineLearner((16, 16, 3), ["a", "b", "c"])
    kwargs = sb3.policy_kwargs(learner, algorithm)
    agent = algorithm("CnnPolicy", DummyVecEnv([create_env] * 2), policy_kwargs=kwargs, **options)
    for is_reset in (True, False, True):
        agent.learn(30, sb3.RepresentationCallback(learner), reset_num_timesteps=is_reset)
    data = learner.replay.create_dataset()
    collected = data.read(data.before), data.read(data.after), data.targets
    assert len(steps) >= 90
    for actual, expected in zip(collected, zip(*steps, strict=True), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.training
def test_a_policy_follows_the_learner_between_rollouts_and_is_saved_with_it(run, frames, tmp_path):
    class SpyCallback(BaseCallback):
        def _on_rollout_start(self):
            models.append([])

        def _on_step(self):
            models[-1].append(self.model.policy.features_extractor.model)
            return True

        def _on_rollout_end(self):
            logged.append(dict(self.logger.name_to_value))

    models, logged = [], []
    learner = OnlineLearner((16, 16, 3), ["a", "b", "c"], effort=0.05)
    venv = sb3.make_vec_env(ENV_ID, 32, explore=0.25, **ENV_OPTIONS)
    options = {"n_steps": 50, "n_epochs": 1, "batch_size": 800, "seed": 0}
    agent = PPO("CnnPolicy", venv, policy_kwargs=sb3.policy_kwargs(learner, PPO), **options)
    agent.learn(6400, [sb3.RepresentationCallback(learner), SpyCallback()]).save(tmp_path / "agent")
    assert [{m is learner.model for m in rollout} for rollout in models] == [{False}] * 3 + [{True}]
    assert logged[-1]["icitris/rounds"] == 1 and logged[-1]["icitris/least_coverage"] > 0.2
    loaded = PPO.load(tmp_path / "agent", venv)
    actual = extract_features(loaded, loaded.policy.features_extractor, frames)
    np.testing.assert_array_equal(actual, learner.model.encode(frames))
    with pytest.raises(DataError, match="this one is new"):
        loaded.learn(1, sb3.RepresentationCallback(OnlineLearner((16, 16, 3), ["a", "b", "c"])))

    model = icitris_learn.load(run)
    frozen = PPO("CnnPolicy", venv, policy_kwargs=sb3.policy_kwargs(model, PPO), **options)
    frozen.learn(1, sb3.RepresentationCallback(learner))
    assert frozen.policy.features_extractor.model is model


@pytest.mark.training
def test_wrappers_encode_terminal_observations(run):
    model, options = icitris_learn.load(run), ENV_OPTIONS | {"max_episode_steps": 1}
    no_targets, pixel_env = np.zeros((2, 3)), gymnasium.make(ENV_ID, **options)
    first, last = pixel_env.reset(seed=0)[0], pixel_env.step(no_targets[0])[0]
    expected = model.encode([first, last, pixel_env.reset()[0]])

    env = gymnasium.make(icitris_learn.LatentObservations(pixel_env, model).spec)
    single = env.reset(seed=0)[0], env.step(no_targets[0])[0], env.reset()[0]
    envs = gymnasium.make_vec(ENV_ID, 2, autoreset_mode="SameStep", **options)
    envs = icitris_learn.VectorLatentObservations(envs, model)
    initial_latents, (next_latents, *_, info) = envs.reset(seed=0)[0], envs.step(no_targets)
    vector = initial_latents[0], info["final_obs"][0], next_latents[0]
    venv = sb3.VecLatentObservations(sb3.make_vec_env(ENV_ID, 2, seed=0, **options), model)
    initial_latents, (next_latents, *_, infos) = venv.reset(), venv.step(no_targets)
    for actual in (
        single,
        vector,
        (initial_latents[0], infos[0]["terminal_observation"], next_latents[0]),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert actual[0] in env.observation_space


@pytest.mark.training
def test_configurations_with_stale_or_wrong_latents_are_rejected(run):
    model, learner = icitris_learn.load(run), OnlineLearner((16, 16, 3), ["a", "b", "c"])
    venv, callback = sb3.make_vec_env(ENV_ID, 2, **ENV_OPTIONS), sb3.RepresentationCallback(learner)
    with pytest.raises(DataError, match="stale"):
        sb3.VecLatentObservations(venv, learner)
    with pytest.raises(DataError, match="own frames"):
        PPO("MlpPolicy", sb3.VecLatentObservations(venv, model)).learn(1, callback)
    with pytest.raises(DataError, match="norm_obs=False"):
        PPO("MlpPolicy", VecNormalize(venv)).learn(1, callback)
    with pytest.raises(DataError, match="untrained"):
        sb3.policy_kwargs(learner.model, PPO)
    with pytest.raises(DataError, match="callback="):
        A2C("CnnPolicy", venv, policy_kwargs=sb3.policy_kwargs(learner, A2C)).learn(1)
    agents = [
        PPO("CnnPolicy", venv, policy_kwargs=sb3.policy_kwargs(m, PPO))
        for m in (model, model.front_end())
    ]
    with pytest.raises(DataError, match="another model"):
        agents[0].set_parameters(agents[1].get_parameters())
    raw = sb3.policy_kwargs(model, PPO) | {"normalize_images": False}
    with pytest.raises(DataError, match="normalize_images"):
        PPO("CnnPolicy", venv, policy_kwargs=raw).learn(1)


@pytest.mark.parametrize("size", [16, (28, 52), 64])
def test_small_cnn_accepts_frames_of_any_size(size):
    env = gymnasium.make(ENV_ID, size=size)
    agent = A2C("CnnPolicy", env, policy_kwargs={"features_extractor_class": sb3.SmallCnn})
    assert agent.learn(5).predict(env.reset()[0])[0].shape == (6,)
