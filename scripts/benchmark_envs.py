#!/usr/bin/env python3
"""Measure the environments' returns, fidelity and vectorization speedup, as Markdown tables."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from icitris_envs import ENV_IDS, SingleTargets
from icitris_envs.voronoi.simulator import VoronoiSimulator

# Steps of one environment and of the vector in each timed run. Each run includes a reset.
SPEEDUP_STEP_COUNTS = {"voronoi": (20_000, 1000), "pinball": (10_000, 600), "causal3d": (2000, 201)}

Policy = Callable[[np.ndarray], Any]
"""Maps the true factors to an action."""


def select_pinball_action(factors: np.ndarray) -> np.ndarray:
    """Strike with the paddle under the ball, and reposition a ball that is far from the paddles."""
    x, vx, y, vy = factors[:4]
    is_far = 7 < y < 14 and vy < 0 and (y > 9 or abs(x - 16) > 4 or abs(vx) > 1.5)
    return np.array([is_far, 0, y < 7 and x <= 16, y < 7 and x > 16, 0])


def create_voronoi_policy(
    simulator: VoronoiSimulator, sample_count: int = 8, horizon: int = 2
) -> Policy:
    """Return a policy that simulates every target set for `horizon` steps, with its own noise."""
    variable_count, rng = len(simulator.system.variable_names), np.random.default_rng(0)
    choices = np.array(list(itertools.product([False, True], repeat=variable_count)))
    choices = choices[~choices[:, simulator.goal]]
    trials = choices.repeat(sample_count, axis=0)

    def select_action(factors: np.ndarray) -> np.ndarray:
        states = np.tile(factors, (len(trials), 1))
        noise = np.tile(
            rng.standard_normal((horizon, sample_count, 2 * variable_count)), (len(choices), 1)
        )
        rewards = np.sum(
            [simulator.advance(states, trials, None, step_noise) for step_noise in noise], axis=0
        )
        return choices[rewards.reshape(len(choices), -1).mean(axis=1).argmax()]

    return select_action


def select_causal3d_action(factors: np.ndarray) -> np.ndarray:
    """Resample the floor's hue until it is near red, which rotates the object and so raises it."""
    return np.array([0, 0, 0, 0, 0, np.cos(factors[8]) < 0.7, 0])


def measure_return(env: gymnasium.Env, policy: Policy, episode_count: int) -> str:
    totals = np.zeros(episode_count)
    for episode in range(episode_count):
        (factors, _), truncated = env.reset(seed=episode), False
        while not truncated:
            factors, reward, _, truncated, _ = env.step(policy(factors))
            totals[episode] += reward
    return f"{totals.mean():.1f} ± {totals.std(ddof=1) / np.sqrt(episode_count):.1f}"


def print_returns(episode_count: int) -> None:
    print("| Environment | Idle | Random | Paper's rates | Scripted |\n|---|---|---|---|---|")
    scripts = {"pinball": select_pinball_action, "causal3d": select_causal3d_action}
    for name, env_id in ENV_IDS.items():
        env = gymnasium.make(env_id, observation="factors")
        core, space = env.unwrapped, env.action_space
        space.seed(episode_count)
        policies = (
            SingleTargets(space.n, rate=0),
            lambda factors, space=space: space.sample(),
            core.default_policy(0),
            scripts.get(name) or create_voronoi_policy(core.simulator),
        )
        cells = (measure_return(env, policy, episode_count) for policy in policies)
        print(f"| {env.spec.name} | {' | '.join(cells)} |")


def print_fidelity(data: Path, step_count: int = 150_000) -> None:
    frames = np.load(data / "published" / "pinball" / "train.npz")
    rendered = gymnasium.make(ENV_IDS["pinball"]).unwrapped.render_factors(frames["latents"])
    error = np.abs(rendered.astype(int) - frames["images"])
    env = gymnasium.make(ENV_IDS["pinball"], observation="factors").unwrapped
    env.reset(seed=0)
    simulated = np.array(
        [env.step(targets)[0] for targets in env.default_policy(0).sample(step_count)]
    )
    packed = np.load(data / "packed" / "pinball.npz")
    published, levels = packed["factors"] * packed["unit"], np.linspace(0.01, 0.99, 99)
    differences = np.abs(
        np.quantile(simulated, levels, axis=0) - np.quantile(published, levels, axis=0)
    )
    differences = differences.mean(axis=0) / published.std(axis=0)
    print("| Pinball against the authors' data | Difference |\n|---|---|")
    print(
        f"| Pixels, mean | {error.mean():.3f} of 255 |\n| Pixels, largest | {error.max()} of 255 |"
    )
    worst_factor = env.factor_names[differences.argmax()]
    print(f"| Quantiles, worst factor ({worst_factor}) | {differences.max():.3f} std |")


def measure_step_seconds(env: Any, actions: np.ndarray) -> tuple[float, float]:
    """Return the wall and CPU seconds per sub-environment step, including resets."""
    env_count = getattr(env, "num_envs", None)
    env.reset(seed=0)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for action in actions:
        truncated = env.step(action)[3]
        if env_count is None and truncated:
            env.reset()
    step_count = len(actions) * (env_count or 1)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    return wall_seconds / step_count, cpu_seconds / step_count


def print_speedup(env_count: int = 64, repeat_count: int = 5) -> None:
    """Compare a native vector with one environment: medians of alternating runs with frames."""
    print(f"| Environment | One, steps/s | {env_count} copies, steps/s | Ratio | Cores used |")
    print("|---|---|---|---|---|")
    for name, (single_step_count, vector_step_count) in SPEEDUP_STEP_COUNTS.items():
        env, envs = gymnasium.make(ENV_IDS[name]), gymnasium.make_vec(ENV_IDS[name], env_count)
        policy = env.unwrapped.default_policy(0)
        single_actions = policy.sample(single_step_count)
        vector_actions = np.array([policy.sample(env_count) for _ in range(vector_step_count)])
        cases = (env, single_actions), (envs, vector_actions)
        for case_env, actions in cases:  # compiles the kernels
            measure_step_seconds(case_env, actions[:10])
        seconds = [[measure_step_seconds(*case) for case in cases] for _ in range(repeat_count)]
        (single_wall, _), (vector_wall, vector_cpu) = np.median(seconds, axis=0)
        print(
            f"| {env.spec.name} | {1 / single_wall:,.0f} | {1 / vector_wall:,.0f} | "
            f"{single_wall / vector_wall:.2f} | {vector_cpu / vector_wall:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["returns", "fidelity", "speedup"])
    parser.add_argument("--episodes", type=int, default=50, help="for each policy's return")
    parser.add_argument("--data", type=Path, help="holds published/pinball and packed/pinball.npz")
    args = parser.parse_args()
    if args.table == "returns":
        print_returns(args.episodes)
    elif args.table == "speedup":
        print_speedup()
    elif args.data:
        print_fidelity(args.data)
    else:
        parser.error("fidelity needs --data")


if __name__ == "__main__":
    main()
