#!/usr/bin/env python3
"""Compare online with offline learning, and learn from a PPO agent's own rollouts.

Prints the table of docs/online.md. Runs that the JSON Lines file already holds are skipped.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import torch
from benchmark_rl import ENV_COUNT, create_agent
from stable_baselines3 import PPO

import icitris_envs
import icitris_learn
from icitris_learn import sb3
from icitris_learn.benchmark.runner import Result, run_grid
from icitris_learn.benchmark.scenes.generator import sample_dataset
from icitris_learn.benchmark.scenes.scoring import score_model
from icitris_learn.benchmark.scenes.suite import SCENES
from icitris_learn.benchmark.settings import SETTINGS

STEP_COUNT = 150_000
BATCH_SIZE = 256
SCORE_NAMES = "r2_diag", "r2_sep", "shd_instant", "shd_temporal"
MODES = "offline", "online", "PPO"
DEFAULT_SETTINGS = "voronoi-6-random", "pinball"


def stream_buffer(buffer: icitris_envs.Buffer, seed: int) -> icitris_learn.OnlineLearner:
    learner = icitris_learn.OnlineLearner(buffer.observation_shape, buffer.variable_names, seed)
    for start in range(0, len(buffer), BATCH_SIZE):
        learner.observe(*buffer[start : start + BATCH_SIZE])
    return learner


def learn_from_agent(
    task: str, options: dict[str, int], buffer: icitris_envs.Buffer, seed: int, result: Result
) -> icitris_learn.Model:
    """The agent acts on the features that are being learned. It never reads the buffer."""
    learner = icitris_learn.OnlineLearner(buffer.observation_shape, buffer.variable_names, seed)
    venv = sb3.make_vec_env(icitris_envs.ENV_IDS[task], ENV_COUNT, explore=0.25, **options)
    agent = create_agent(task, venv, seed, **sb3.policy_kwargs(learner, PPO))
    agent.learn(STEP_COUNT, sb3.RepresentationCallback(learner))
    returns = [episode["r"] for episode in agent.ep_info_buffer]
    result |= {"return": round(float(sum(returns) / len(returns)), 1), "rounds": learner.rounds}
    return learner.model


def run_scene(name: str, seed: int, mode: str) -> Result:
    """A scene ends between two scheduled rounds, so the online run ends with `update`."""
    dataset = sample_dataset(SCENES[name], seed)
    buffer = icitris_learn.from_arrays(dataset.observations, dataset.targets, dataset.episodes)
    start = time.process_time()
    if mode == "offline":
        model = icitris_learn.fit(buffer, seed=seed, progress=False, on_verdicts=None)
    else:
        model = stream_buffer(buffer, seed).update()
    result, scores = {"seconds": round(time.process_time() - start)}, score_model(model, dataset)
    return {name: round(scores[name], 4) for name in SCORE_NAMES} | result


def run_cell(cell: tuple[str, int, str]) -> Result:
    setting, seed, mode = cell
    torch.set_num_threads(1)
    if setting not in SETTINGS:
        return run_scene(*cell)
    task, options = SETTINGS[setting].env, SETTINGS[setting].get_options(seed)
    result: Result = {}
    with tempfile.TemporaryDirectory() as data:
        env_id = icitris_envs.ENV_IDS[task]
        icitris_envs.record_dataset(env_id, data, STEP_COUNT, seed=seed, progress=False, **options)
        buffer, start = icitris_envs.open_buffer(data), time.process_time()
        if mode == "offline":
            model = icitris_learn.fit(buffer, seed=seed, progress=False, on_verdicts=None)
        elif mode == "online":
            model = stream_buffer(buffer, seed).model
        else:
            model = learn_from_agent(task, options, buffer, seed, result)
        result["seconds"] = round(time.process_time() - start)
        scores = icitris_learn.evaluate(model, data).as_dict()
    return {name: round(scores[name], 4) for name in SCORE_NAMES} | result


def format_table(results: list[Result]) -> str:
    lines = ["| Data | Learning | R² diag | R² sep | SHD | Seconds |", "|---|---|---|---|---|---|"]
    for setting, mode in itertools.product([*SETTINGS, *SCENES], MODES):
        if not (runs := [r for r in results if (r["setting"], r["mode"]) == (setting, mode)]):
            continue
        runs.sort(key=lambda r: r["seed"])
        templates = "{r2_diag:.3f}", "{r2_sep:z.3f}", "{shd_instant}/{shd_temporal}", "{seconds}"
        cells = (", ".join(template.format(**r) for r in runs) for template in templates)
        lines.append(f"| {setting} | {mode} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON Lines file")
    parser.add_argument(
        "--settings", nargs="+", choices=[*SETTINGS, *SCENES], default=DEFAULT_SETTINGS
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[4000, 4001])
    parser.add_argument("--workers", type=int, default=2, help="each uses one core")
    args = parser.parse_args()
    cells = itertools.product(args.settings, args.seeds, args.modes)
    results = run_grid(
        args.results,
        [cell for cell in cells if cell[0] in SETTINGS or cell[2] != "PPO"],  # scenes have no task
        lambda cell: dict(zip(("setting", "seed", "mode"), cell, strict=True)),
        run_cell,
        args.workers,
    )
    print(format_table(results))


if __name__ == "__main__":
    main()
