#!/usr/bin/env python3
"""Train PPO on pixels, on the autoencoder's features, on iCITRIS latents and on the true factors.

Prints the table of docs/rl.md. Runs that the JSON Lines file already holds are skipped.
"""

import argparse
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import icitris_envs
import icitris_learn
from icitris_learn import sb3
from icitris_learn.benchmark.runner import Result, run_grid

TASKS = {"voronoi": 0.9, "pinball": 0.97}  # and their discounts
INPUTS = "pixels", "autoencoder", "latents", "factors"
ENV_COUNT = 16
POINT_COUNT = 16
STEPS_PER_POINT = 9_600  # three episodes of each environment


def create_agent(
    task: str, venv: VecEnv, seed: int, standardize: bool = False, **policy: Any
) -> PPO:
    """Every input gets the same settings."""
    venv = VecNormalize(venv, norm_obs=standardize, gamma=TASKS[task])
    settings: dict[str, Any] = {"n_steps": 60, "batch_size": 240, "n_epochs": 4, "ent_coef": 0.02}
    return PPO(
        "MlpPolicy",
        venv,
        learning_rate=1e-3,
        gamma=TASKS[task],
        stats_window_size=3 * ENV_COUNT,
        policy_kwargs=policy,
        seed=seed,
        **settings,
    )


def pretrain_model(task: str, seed: int, directory: Path) -> tuple[icitris_learn.Model, float]:
    """Return the model for this task and seed, and the seconds that recording and training took."""
    run_directory = directory / f"{task}-{seed}"
    if not (run_directory / "seconds").exists():
        start = time.process_time()
        with tempfile.TemporaryDirectory() as data:
            icitris_envs.record_dataset(icitris_envs.ENV_IDS[task], data, seed=seed, progress=False)
            icitris_learn.fit(data, seed=seed, out=run_directory, progress=False, on_verdicts=None)
        (run_directory / "seconds").write_text(str(time.process_time() - start))
    return icitris_learn.load(run_directory), float((run_directory / "seconds").read_text())


def run_cell(cell: tuple[str, str, int], model_directory: Path) -> Result:
    task, inputs, seed = cell
    torch.set_num_threads(1)
    observation = "factors" if inputs == "factors" else "pixels"
    venv = sb3.make_vec_env(icitris_envs.ENV_IDS[task], ENV_COUNT, observation=observation)
    result: Result = {"returns": [], "seconds": []}
    if inputs in ("autoencoder", "latents"):
        model, seconds = pretrain_model(task, seed, model_directory)
        venv = sb3.VecLatentObservations(
            venv, model.front_end() if inputs == "autoencoder" else model
        )
        result["pretraining_seconds"] = round(seconds)
    policy = {"features_extractor_class": sb3.SmallCnn} if inputs == "pixels" else {}
    agent = create_agent(task, venv, 1000 * seed, inputs == "factors", **policy)
    start = time.process_time()
    for _ in range(POINT_COUNT):
        agent.learn(STEPS_PER_POINT, reset_num_timesteps=False)
        result["returns"].append(round(float(np.mean([e["r"] for e in agent.ep_info_buffer])), 2))
        result["seconds"].append(round(time.process_time() - start, 1))
    return result


def measure_random_return(task: str) -> float:
    envs = gymnasium.make_vec(icitris_envs.ENV_IDS[task], 200)
    envs.reset(seed=0)
    envs.action_space.seed(1)
    return float(sum(envs.step(envs.action_space.sample())[1] for _ in range(200)).mean())


def get_curves(results: list[Result], task: str, inputs: str, name: str = "returns") -> np.ndarray:
    return np.array([r[name] for r in results if (r["task"], r["inputs"]) == (task, inputs)])


def format_table(results: list[Result]) -> str:
    lines = [
        "| Task | Input | Final return, by seed | Fraction of the factors' gain "
        "| Steps to the pixels' return | Seconds to it | Seconds in all |",
        "|---|---|---|---|---|---|---|",
    ]
    for task in TASKS:
        finals = {inputs: get_curves(results, task, inputs)[:, -3:].mean(1) for inputs in INPUTS}
        random_return = measure_random_return(task)
        for inputs, final in finals.items():
            seconds = get_curves(results, task, inputs, "seconds").mean(0)
            reached = np.flatnonzero(
                get_curves(results, task, inputs).mean(0) >= finals["pixels"].mean()
            )
            first = "never | never"
            if len(reached):
                first = f"{(reached[0] + 1) * STEPS_PER_POINT:,} | {seconds[reached[0]]:.0f}"
            fraction = (final.mean() - random_return) / (finals["factors"].mean() - random_return)
            by_seed = ", ".join(f"{value:.1f}" for value in final)
            lines.append(
                f"| {task} | {inputs} | {by_seed} | {fraction:.0%} | {first} | {seconds[-1]:.0f} |"
            )
    return "\n".join(lines)


def plot_curves(results: list[Result], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    steps = STEPS_PER_POINT * np.arange(1, POINT_COUNT + 1) / 1000
    for axes, task in zip(figure.subplots(1, 2), TASKS, strict=True):
        for inputs in INPUTS:
            returns = get_curves(results, task, inputs)
            axes.plot(steps, returns.mean(0), label=inputs)
            axes.fill_between(steps, returns.min(0), returns.max(0), alpha=0.15)
        axes.set(title=task, xlabel="thousands of steps", ylabel="return")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON Lines file")
    parser.add_argument("models", type=Path, help="a directory that keeps the pretrained models")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--plot", type=Path, help="an image file for the curves")
    parser.add_argument("--workers", type=int, default=2, help="each uses one core")
    args = parser.parse_args()

    results = run_grid(
        args.results,
        [(t, i, s) for i, s, t in itertools.product(args.inputs, range(3), TASKS)],
        lambda cell: dict(zip(("task", "inputs", "seed"), cell, strict=True)),
        partial(run_cell, model_directory=args.models),
        args.workers,
    )
    if {result["inputs"] for result in results} == set(INPUTS):
        results.sort(key=lambda result: result["seed"])
        print(format_table(results))
        if args.plot:
            plot_curves(results, args.plot)


if __name__ == "__main__":
    main()
