#!/usr/bin/env python3
"""Train PPO while distractors copy the task variable, and test it after they reverse.

Prints the shift table of docs/rl.md. Runs that the JSON Lines file already holds are skipped.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import icitris_envs
import icitris_learn
from icitris_learn import sb3
from icitris_learn.benchmark.runner import Result, run_grid
from icitris_learn.benchmark.scenes.development import render_distractor
from icitris_learn.nn.neural_encoder import NeuralEncoder

# The state's columns for each variable. The scene's last two columns are never targeted.
VARIABLES = {
    "voronoi": {"cue": [0], "task": [1], "first": [2], "second": [3]},
    "distractor": {"cue": [0], "task": [1], "puck": [2, 3]},
}
STATE_SIZES = {"voronoi": 4, "distractor": 6}
INPUTS = "pixels", "autoencoder", "latents", "selected", "factors"
ENV_COUNT = 16
EPISODE_LENGTH = 100
PRETRAINING_STEPS = 40_000
POLICY_STEPS = 10_000
TEST_EPISODES = 32
INTERVENTION_RATE = 0.1
COPY_NOISE_STD = 0.05


def create_renderer(scene: str, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    if scene == "voronoi":
        env = gymnasium.make(icitris_envs.ENV_IDS[scene], variables=4, world_seed=seed)
        return lambda states: env.unwrapped.render_factors(2 * np.tanh(states / 2))
    return lambda states: np.stack(
        [render_distractor(s[2:4], s[1], s[0], s[4:]) for s in np.tanh(0.7 * states).tolist()]
    )


class ForecastEnv(VectorEnv):
    """The agent bets on the sign of the next `task`, which depends on itself and on `cue`.

    Two distractors copy `task` with the sign of `coupling`. With None, as in pretraining, they
    follow it loosely.
    """

    def __init__(
        self, scene: str, seed: int, coupling: float | None, has_pixels: bool = True
    ) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.coupling = ENV_COUNT, coupling
        self.states = np.zeros((ENV_COUNT, STATE_SIZES[scene]))
        self._render = create_renderer(scene, seed) if has_pixels else np.float32
        frame = self.observe_states()[0]
        limits = (0, 255) if has_pixels else (-np.inf, np.inf)
        self.single_observation_space = spaces.Box(*limits, frame.shape, frame.dtype)
        self.single_action_space = spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, ENV_COUNT)
        self.action_space = batch_space(self.single_action_space, ENV_COUNT)

    def observe_states(self) -> np.ndarray:
        return self._render(self.states)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._step_index = 0
        for _ in range(30):  # reaches the stationary distribution
            self.advance_states(np.zeros(self.states.shape, bool))
        return self.observe_states(), {}

    def advance_states(self, targets: np.ndarray) -> None:
        """Take one step, in which each column that is true in `targets` is drawn from N(0, 1)."""
        previous, noise = self.states, self.np_random.normal(size=self.states.shape)
        states = 0.9 * previous + 0.4 * noise
        states[:, 1] = 0.7 * previous[:, 1] + 0.3 * previous[:, 0] + 0.3 * noise[:, 1]
        states = np.where(targets, noise, states)
        if self.coupling is None:
            following = 0.3 * previous + 0.65 * states[:, [1]] + 0.3 * noise
        else:
            following = self.coupling * states[:, [1]] + COPY_NOISE_STD * noise
        states[:, 2:4] = np.where(targets, noise, following)[:, 2:4]
        self.states = states

    def step(self, actions: np.ndarray, targets: np.ndarray | None = None) -> tuple[Any, ...]:
        self.advance_states(np.zeros(self.states.shape, bool) if targets is None else targets)
        rewards, observations = (2 * actions - 1) * self.states[:, 1], self.observe_states()
        self._step_index += 1
        truncated, info = np.full(ENV_COUNT, self._step_index == EPISODE_LENGTH), {}
        if truncated.all():
            info = {"final_obs": observations, "_final_obs": truncated, "final_info": {}}
            observations, _ = self.reset()
        return observations, rewards, np.zeros(ENV_COUNT, bool), truncated, info


class RandomInterventions(gymnasium.vector.VectorWrapper):
    """Targets each variable at `INTERVENTION_RATE`, before its effects within the step."""

    def __init__(self, env: ForecastEnv, scene: str, seed: int) -> None:
        super().__init__(env)
        self.variable_names, columns = tuple(VARIABLES[scene]), VARIABLES[scene].values()
        self._columns = np.array([np.isin(range(STATE_SIZES[scene]), c) for c in columns])
        self._policy = icitris_envs.IndependentTargets(len(columns), INTERVENTION_RATE, seed)

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        targets = self._policy.sample(ENV_COUNT).astype(bool)
        *result, info = self.env.step(actions, targets @ self._columns)
        return *result, info | {"targets": targets}


def pretrain_encoders(
    scene: str, seed: int, directory: Path
) -> tuple[dict[str, icitris_learn.Model], Result]:
    """Return the encoders of random steps with interventions, and what the rewards select."""
    with tempfile.TemporaryDirectory() as data:
        envs = RandomInterventions(ForecastEnv(scene, seed, coupling=None), scene, seed)
        envs = icitris_envs.RecordVectorTransitions(envs, data)
        envs.reset(seed=seed)
        shape = PRETRAINING_STEPS // ENV_COUNT, ENV_COUNT
        for actions in np.random.default_rng([seed, 1]).integers(2, size=shape):
            envs.step(actions)
        envs.close()
        run_directory = directory / f"{scene}-{seed}"
        model = icitris_learn.fit(
            data, seed=seed, out=run_directory, resume=True, progress=False, on_verdicts=None
        )
        selection = icitris_learn.select_reward_variables(model, data)
        autoencoder = model.front_end()
        if any(isinstance(transform, NeuralEncoder) for transform in model.transforms):
            # That front end was trained under the prior; a baseline's is the plain autoencoder.
            run_directory = directory / f"{scene}-{seed}-citris"
            baseline = icitris_learn.fit(
                data,
                "citris",
                seed,
                out=run_directory,
                resume=True,
                progress=False,
                on_verdicts=None,
            )
            autoencoder = baseline.front_end()
    encoders = {"autoencoder": autoencoder, "latents": model, "selected": selection.model}
    return encoders, {"parents": selection.parents, "selected": selection.selected}


def train_and_test(
    scene: str, seed: int, policy_seed: int, inputs: str, model: icitris_learn.Model | None
) -> Result:
    def create_env(coupling: float, env_seed: int) -> VecEnv:
        venv = VecMonitor(
            sb3.VecEnvAdapter(ForecastEnv(scene, seed, coupling, inputs != "factors"))
        )
        venv.seed(env_seed)
        return venv if model is None else sb3.VecLatentObservations(venv, model)

    policy = {"features_extractor_class": sb3.SmallCnn} if inputs == "pixels" else {}
    settings: dict[str, Any] = {"n_steps": 60, "batch_size": 240, "n_epochs": 4, "gamma": 0.5}
    agent = PPO(
        "MlpPolicy",
        create_env(1, 0),
        1e-3,
        policy_kwargs=policy,
        seed=1000 + policy_seed,
        **settings,
    )
    agent.learn(POLICY_STEPS)
    return {
        name: round(float(evaluate_policy(agent, create_env(sign, 2000), TEST_EPISODES)[0]), 1)
        for name, sign in (("before", 1), ("after", -1))
    }


def run_cell(cell: tuple[str, int], model_directory: Path, shares_encoders: bool) -> Result:
    scene, policy_seed = cell
    seed = 0 if shares_encoders else policy_seed
    torch.set_num_threads(1)
    encoders, result = pretrain_encoders(scene, seed, model_directory)
    returns = {
        name: train_and_test(scene, seed, policy_seed, name, encoders.get(name)) for name in INPUTS
    }
    return result | {"returns": returns}


def format_table(results: list[Result]) -> str:
    lines = [
        "| Scene | Input | Return before | Return after | Kept, by seed |",
        "|---|---|---|---|---|",
    ]
    for scene, inputs in itertools.product(VARIABLES, INPUTS):
        if runs := [result["returns"][inputs] for result in results if result["scene"] == scene]:
            before, after = (fmean(run[name] for run in runs) for name in ("before", "after"))
            kept = ", ".join(f"{run['after'] / run['before']:z.0%}" for run in runs)
            lines.append(f"| {scene} | {inputs} | {before:.1f} | {after:.1f} | {kept} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON Lines file")
    parser.add_argument("models", type=Path, help="a directory that keeps the pretrained models")
    parser.add_argument("--scenes", nargs="+", choices=VARIABLES, default=list(VARIABLES))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument(
        "--share-encoders", action="store_true", help="pretrain with seed 0 for every policy's seed"
    )
    parser.add_argument("--workers", type=int, default=2, help="each uses one core")
    args = parser.parse_args()
    results = run_grid(
        args.results,
        list(itertools.product(args.scenes, args.seeds)),
        lambda cell: dict(zip(("scene", "seed"), cell, strict=True)),
        partial(run_cell, model_directory=args.models, shares_encoders=args.share_encoders),
        1 if args.share_encoders else args.workers,  # one process at a time may open a run
    )
    print(format_table(sorted(results, key=lambda result: result["seed"])))


if __name__ == "__main__":
    main()
