#!/usr/bin/env python3
"""Measure what a background learner costs a PPO agent. Run it on an otherwise idle machine.

Prints a JSON object for each task: the slowest `observe` call, and PPO's steps per second after the
first round. The baseline is PPO on the learner's last model, frozen, with no callback.
"""

import argparse
import json
import time
from typing import Any

import numpy as np
from benchmark_rl import ENV_COUNT, TASKS, create_agent
from stable_baselines3 import PPO

import icitris_envs
import icitris_learn
from icitris_learn import sb3

WARMUP_STEP_COUNT = 4800  # enough for the first round
CHUNK_STEP_COUNT = 4800


class TimedLearner(icitris_learn.OnlineLearner):
    """Records each `observe`: wall seconds, the CPU seconds of all threads, and `has_worker`."""

    calls: list[tuple[float, float, bool]]

    def observe(self, *arguments: Any) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        super().observe(*arguments)
        self.calls.append((time.perf_counter() - wall, time.process_time() - cpu, self.has_worker))


def create_warm_agent(task: str, features: Any, callback: Any = None) -> PPO:
    venv = sb3.make_vec_env(icitris_envs.ENV_IDS[task], ENV_COUNT, explore=0.25)
    agent = create_agent(task, venv, 0, **sb3.policy_kwargs(features, PPO))
    return agent.learn(WARMUP_STEP_COUNT, callback)


def measure_speed(agent: PPO, seconds: float, callback: Any = None) -> float:
    start_time, start_step = time.perf_counter(), agent.num_timesteps
    while (elapsed := time.perf_counter() - start_time) < seconds:
        agent.learn(CHUNK_STEP_COUNT, callback, reset_num_timesteps=False)
    return (agent.num_timesteps - start_step) / elapsed


def run_task(task: str, seconds: float, effort: float) -> dict[str, Any]:
    venv = sb3.make_vec_env(icitris_envs.ENV_IDS[task])
    with TimedLearner.from_env(venv, background=True, effort=effort) as learner:
        learner.calls, callback = [], sb3.RepresentationCallback(learner)
        agent = create_warm_agent(task, learner, callback)
        learner.wait()  # the untrained model is cheaper to evaluate than the baseline's
        speed = measure_speed(agent, seconds, callback)
    baseline_speed = measure_speed(create_warm_agent(task, learner.model), seconds / 4)
    wall, cpu, has_worker = np.array(learner.calls).T
    return {
        "task": task,
        "rounds": learner.rounds,
        "observe_calls": len(wall),
        "fraction_with_worker": round(has_worker.mean(), 2),
        "observe_median_ms": round(1000 * np.median(wall), 2),
        "observe_max_ms": round(1000 * wall.max(), 1),
        "observe_max_cpu_ms": round(1000 * cpu.max(), 1),
        "steps_per_second": round(speed),
        "baseline_steps_per_second": round(baseline_speed),
        "speed_ratio": round(speed / baseline_speed, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seconds", type=float, default=36, help="of each task, with the learner")
    parser.add_argument("--effort", type=float, default=1.0)
    args = parser.parse_args()
    for task in args.tasks:
        print(json.dumps(run_task(task, args.seconds, args.effort)), flush=True)


if __name__ == "__main__":
    main()
