"""Dict observations, frame stacks, actions, normalization and checkpoints in an RL loop."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import icitris_envs
import icitris_learn
from icitris_learn import DataError, OnlineLearner, sb3
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.online.features import create_untrained_model

SMALL_PPO = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


class CounterEnv(gymnasium.Env):
    """The image holds the step index from 1, and `state` holds it too."""

    variable_names = ("x",)
    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 1), np.uint8), state=spaces.Box(0, 9, (2,))
    )

    def reset(self, *, seed=None, options=None):
        self.index = 1
        return self.get_observation(), {"targets": np.zeros(1, bool)}

    def step(self, action):
        self.index += 1
        info = {"targets": np.array([action == 1])}
        return self.get_observation(), float(action), False, self.index == 5, info

    def get_observation(self):
        entries = self.observation_space.items()
        return {key: np.full(space.shape, self.index, space.dtype) for key, space in entries}


def create_sum_model(shape):
    """Return a model whose only latent is the sum of the observation."""
    encoder = PCAEncoder(int(np.prod(shape)), 1)
    encoder.weights.fill_(1)
    model = create_untrained_model(shape, ("x",))
    return replace(model, transforms=(encoder,), assignment=np.array([0]))


def assert_stacks_are_consecutive(learner, count):
    data = learner.replay.create_dataset()
    before, after = (data.read(indices)[:, 0, 0] for indices in (data.before, data.after))
    assert len(before) == count and set(map(tuple, before.tolist())) == {(1, 2), (2, 3), (3, 4)}
    np.testing.assert_array_equal(after, before + 1)
    np.testing.assert_array_equal(learner.replay.get_actions() == 1, data.targets[:, 0])
    assert learner.model.stack == 2


def test_recorder_and_follow_stack_one_entry_within_episodes(tmp_path):
    recording_learner, following_learner = (
        OnlineLearner.from_env(CounterEnv(), stack=2) for _ in range(2)
    )
    env = icitris_envs.RecordTransitions(CounterEnv(), recording_learner)
    with icitris_envs.RecordTransitions(env, tmp_path / "data") as env:
        for _ in range(3):
            env.reset()
            for action in (0, 1, 2, 1):
                env.step(action)
    assert [following_learner.follow(tmp_path / "data") for _ in range(2)] == [9, 0]
    following_learner.save(tmp_path / "learner")
    for learner in (recording_learner, OnlineLearner.load(tmp_path / "learner")):
        assert_stacks_are_consecutive(learner, 9)
        assert learner.key == "image"


def test_callback_skips_the_padding_of_vec_frame_stack():
    venv = VecFrameStack(sb3.VecEnvAdapter(SyncVectorEnv([CounterEnv] * 2)), 2)
    learner = OnlineLearner.from_env(venv)
    kwargs = sb3.policy_kwargs(learner, PPO)
    agent = PPO("MultiInputPolicy", venv, policy_kwargs=kwargs, **SMALL_PPO)
    agent.learn(16, sb3.RepresentationCallback(learner))
    assert_stacks_are_consecutive(learner, 12)
    assert OnlineLearner.from_env(agent.env).observation_shape == (8, 8, 2)


def test_actions_are_kept_only_while_every_transition_has_one():
    learner, transition = OnlineLearner((2,), ["x"]), (np.ones((1, 2)), np.ones((1, 2)), [[1]])
    learner.observe(*transition, [3])
    for actions, message in (([0.5], "cannot hold"), ([[1, 2]], "cannot hold"), ([], "1 rows")):
        with pytest.raises(DataError, match=message):
            learner.observe(*transition, actions)
    learner.observe(*transition, [4.0])
    assert learner.replay.get_actions().tolist() == [3, 4]
    learner.observe(*transition)
    learner.observe(*transition, [5])
    assert learner.replay.get_actions().shape == (4, 0)


def test_one_entry_is_encoded_and_the_others_pass_through():
    model = create_sum_model((8, 8, 1))
    agent = PPO("MultiInputPolicy", CounterEnv(), policy_kwargs=sb3.policy_kwargs(model, PPO))
    inputs, _ = agent.policy.obs_to_tensor(CounterEnv().reset()[0])
    assert agent.policy.extract_features(inputs).tolist() == [[64, 1, 1]]
    envs = SyncVectorEnv([CounterEnv], autoreset_mode="SameStep")
    envs = icitris_learn.VectorLatentObservations(envs, model)
    env = icitris_learn.LatentObservations(CounterEnv(), model)
    venv = sb3.VecLatentObservations(sb3.VecEnvAdapter(SyncVectorEnv([CounterEnv])), model)
    for each in (env, envs, venv):
        each.reset()
    for _ in range(4):
        single, info, infos = env.step(0)[0], envs.step([0])[4], venv.step(np.zeros(1, int))[3]
    for final in (single, info["final_obs"][0], infos[0]["terminal_observation"]):
        assert {key: x.tolist() for key, x in final.items()} == {"image": [320], "state": [5, 5]}
    with pytest.raises(DataError, match=r"0 entries .* name the entry with `key`"):
        icitris_learn.LatentObservations(CounterEnv(), create_sum_model((3,)))
    with pytest.raises(DataError, match="no key 'pixels'"):
        PPO("MultiInputPolicy", env, policy_kwargs=sb3.policy_kwargs(model, PPO, "pixels"))


def test_normalized_input_of_a_frozen_model_is_rejected(tmp_path):
    def create_env(**options):
        return VecNormalize(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")]), **options)

    model = create_sum_model((4,))
    options = SMALL_PPO | {"policy_kwargs": sb3.policy_kwargs(model, PPO)}
    agent = PPO("MlpPolicy", create_env(norm_obs=False), **options).learn(8)
    agent.save(tmp_path / "agent")
    for call in (
        lambda env: PPO("MlpPolicy", env, **options),
        lambda env: PPO.load(tmp_path / "agent", env),
        lambda env: sb3.VecLatentObservations(env, model),
        lambda env: evaluate_policy(agent, env, 1, warn=False),
        lambda env: (agent.set_env(env), agent.learn(8)),
    ):
        with pytest.raises(DataError, match="norm_obs=False"):
            call(create_env())
    options["policy_kwargs"] = sb3.policy_kwargs(create_sum_model((8, 8, 1)), PPO)
    venv = VecNormalize(DummyVecEnv([CounterEnv]), norm_obs_keys=["state"])
    assert PPO("MultiInputPolicy", venv, **options).learn(8).num_timesteps == 8


@pytest.mark.parametrize(
    ("algorithm", "options"), [(PPO, SMALL_PPO), (DQN, {"buffer_size": 100, "train_freq": 8})]
)
def test_preempted_job_resumes_agent_and_learner(algorithm, options, tmp_path):
    def create_plain_env():
        env = CounterEnv()
        env.observation_space = spaces.Dict(
            image=spaces.Box(0, 9, (3,)), state=spaces.Box(0, 9, (2,))
        )
        return env

    def create_env():
        venv = DummyVecEnv([create_plain_env])
        return VecNormalize(venv, norm_obs_keys=["image"])

    def get_targets(action, info):
        if learner.seen == 20:
            raise KeyboardInterrupt
        return info["targets"]

    path, learner = tmp_path / "checkpoint.zip", OnlineLearner.from_env(create_env(), key="state")
    kwargs = sb3.policy_kwargs(learner, algorithm)
    agent = algorithm("MultiInputPolicy", create_env(), policy_kwargs=kwargs, **options)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(99, sb3.RepresentationCallback(learner, get_targets, path, 16))
    resumed, resumed_learner = sb3.load_checkpoint(path, algorithm, create_env())
    assert resumed.num_timesteps == resumed_learner.seen == 16
    assert resumed.get_vec_normalize_env().ret_rms.count == pytest.approx(16, abs=0.01)
    assert all(
        map(torch.equal, resumed.policy.parameters(), agent.policy.parameters(), strict=True)
    )
    assert algorithm is PPO or resumed.replay_buffer.size() == 16
    callback = sb3.RepresentationCallback(resumed_learner, checkpoint=path)
    resumed.learn(8, callback, reset_num_timesteps=False)
    assert algorithm.load(path).num_timesteps == 24
    for other, message in ((learner, "has changed"), (OnlineLearner((2,), ["x"]), "exists")):
        with pytest.raises(DataError, match=message):
            sb3.save_checkpoint(path, agent, other)
    with pytest.raises(DataError, match="wrap `env` as it was"):
        sb3.load_checkpoint(path, algorithm, create_plain_env())
    with pytest.raises(DataError, match="not a checkpoint"):
        sb3.load_checkpoint(tmp_path / "absent", algorithm, CounterEnv())


def test_policy_inside_another_agents_normalized_environment_is_accepted():
    def select_action(_):
        return inner_agent.predict(np.ones(4, np.float32))[0]

    kwargs = sb3.policy_kwargs(create_sum_model((4,)), PPO)
    inner_agent = PPO("MlpPolicy", "CartPole-v1", policy_kwargs=kwargs)
    env = gymnasium.wrappers.TransformAction(gymnasium.make("CartPole-v1"), select_action, None)
    venv = VecNormalize(DummyVecEnv([lambda: env]))
    assert PPO("MlpPolicy", venv, **SMALL_PPO).learn(8).num_timesteps == 8


def test_callback_limits_threads_only_while_a_worker_runs(monkeypatch):
    thread_counts, learner = [], OnlineLearner.from_env(CounterEnv())
    monkeypatch.setattr("os.process_cpu_count", lambda: 6)
    monkeypatch.setattr("torch.get_num_threads", lambda: 6)
    monkeypatch.setattr("torch.set_num_threads", thread_counts.append)
    monkeypatch.setattr(OnlineLearner, "has_worker", property(lambda self: self.seen in (2, 3, 8)))
    options = SMALL_PPO | {"policy_kwargs": sb3.policy_kwargs(learner, PPO)}
    PPO("MultiInputPolicy", CounterEnv(), **options).learn(8, sb3.RepresentationCallback(learner))
    assert thread_counts == [3, 6, 3, 6]
