#!/usr/bin/env python3
"""Time the world model beside the Pinball simulator, and latent observations beside Voronoi frames.

Prints steps per CPU second, and each one's ratio to its baseline. Set OMP_NUM_THREADS=1.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

import icitris_envs
import icitris_learn

STEP_COUNT = 200
REPEAT_COUNT = 9


def create_timer(task: str, env: Any) -> Callable[[], float]:
    """Return a function that measures the steps per CPU second, at the paper's target rates."""
    env_count = getattr(env, "num_envs", None)
    policy = gymnasium.make(icitris_envs.ENV_IDS[task]).unwrapped.default_policy(0)
    actions = [policy.sample(env_count) for _ in range(STEP_COUNT)]

    def measure_speed() -> float:
        env.reset(seed=0)
        start = time.process_time()
        for action in actions:
            env.step(action)
        return STEP_COUNT * (env_count or 1) / (time.process_time() - start)

    return measure_speed


def compare_speeds(task: str, envs: dict[str, Any]) -> None:
    """The first environment is the baseline. Interleaved repeats give all the same load."""
    timers = [create_timer(task, env) for env in envs.values()]
    repeats = [[measure_speed() for measure_speed in timers] for _ in range(REPEAT_COUNT)]
    for index, name in enumerate(envs):
        speed = statistics.median(speeds[index] for speeds in repeats)
        ratio = statistics.median(speeds[index] / speeds[0] for speeds in repeats)
        print(f"| {name} | {speed:,.0f}/s | {ratio:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pinball", type=Path, help="a model of Pinball")
    parser.add_argument("voronoi", type=Path, help="a model of Voronoi with six variables")
    args = parser.parse_args()
    model = icitris_learn.load(args.pinball)
    envs = {
        "Pinball simulator": gymnasium.make(icitris_envs.ENV_IDS["pinball"]),
        "WorldModelEnv latents": icitris_learn.WorldModelEnv(model, "latents"),
    }
    for count in (16, 64):
        vector_env = icitris_learn.VectorWorldModelEnv(model, count, "latents")
        envs[f"VectorWorldModelEnv latents, {count} copies"] = vector_env
    compare_speeds("pinball", envs)
    frames, source = (gymnasium.make_vec(icitris_envs.ENV_IDS["voronoi"], 16) for _ in range(2))
    latents = icitris_learn.VectorLatentObservations(source, icitris_learn.load(args.voronoi))
    compare_speeds("voronoi", {"Voronoi frames, 16 copies": frames, "Voronoi latents": latents})


if __name__ == "__main__":
    main()
