#!/usr/bin/env python3
"""Time each interface in CPU seconds on one thread, and print the table of docs/speed.md."""

import argparse
import copy
import itertools
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy and torch load; the commands inherit it

import gymnasium
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.logger import Logger

import icitris_envs
import icitris_learn
from icitris_envs import ENV_IDS
from icitris_learn import sb3

REPEAT_COUNT = 3
REPEAT_SECONDS = 0.15
BATCH_SIZE = 512
MODEL_FRAME_COUNT = 15_000
MODEL_EFFORT = 0.4


class Inputs:
    """The Voronoi datasets and the model that rows share. Each is created on first use."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_dataset(self, frame_count: int) -> Path:
        path = self.directory / f"data-{frame_count}"
        if not path.exists():
            icitris_envs.record_dataset(ENV_IDS["voronoi"], path, frame_count, progress=False)
        return path

    @cached_property
    def run_directory(self) -> Path:
        data, path = self.get_dataset(MODEL_FRAME_COUNT), self.directory / "run"
        icitris_learn.fit(
            data, out=path, effort=MODEL_EFFORT, progress=False, on_verdicts=lambda _: None
        )
        return path

    def create_output_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory), "out")


type Measurement = Callable[[Inputs, int], str]


class Row(NamedTuple):
    """`baseline` is a label and a measurement, which runs at the larger of the two `sizes`."""

    label: str
    unit: str
    sizes: tuple[int, int]
    measure: Measurement
    baseline: tuple[str, Measurement] | None = None


def measure_rate(call: Callable[[], object], item_count: int = 1) -> str:
    """Return the median rate of a `call` that processes `item_count` items, after a warmup call."""
    rates = []
    call()
    for _ in range(REPEAT_COUNT):
        start_time, call_count = time.process_time(), 0
        while (seconds := time.process_time() - start_time) < REPEAT_SECONDS:
            call()
            call_count += 1
        rates.append(call_count * item_count / seconds)
    return f"{float(format(statistics.median(rates), '.3g')):,.0f}/s"


def measure_command(template: str, inputs: Inputs, size: int) -> str:
    """`template` may hold `{size}`, the `{data}` of that size, `{run}` and a new path `{out}`."""
    fields = {"size": size, "out": inputs.create_output_path()}
    if "{data}" in template:
        fields["data"] = inputs.get_dataset(size)
    if "{run}" in template:
        fields["run"] = inputs.run_directory
    arguments = [word.format(**fields) for word in template.split()]
    start_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = subprocess.run(
        [sys.executable, "-m", "icitris_learn", *arguments], capture_output=True
    )
    if result.returncode:
        sys.exit(f"icitris {' '.join(arguments)} failed: {result.stderr.decode()}")
    return f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_time:.1f} s"


def measure_steps(
    env_name: str,
    make_env: Callable[[str, int], Any],
    inputs: Inputs,
    size: int,
    recorder: type | None = None,
) -> str:
    """Step a Gymnasium environment or an SB3 `VecEnv` at the paper's target rates, with resets."""
    env = make_env(ENV_IDS[env_name], size)
    env_count = getattr(env, "num_envs", None)
    env = recorder(env, inputs.create_output_path()) if recorder else env
    policy = gymnasium.make(ENV_IDS[env_name]).unwrapped.default_policy(0)
    actions = itertools.cycle([policy.sample(env_count) for _ in range(1000)])
    step_count = max(1, 200 // (env_count or 1))

    def run_steps() -> None:
        for action in itertools.islice(actions, step_count):
            result = env.step(action)
            if env_count is None and (result[2] or result[3]):
                env.reset()

    with closing(env):
        env.reset()
        return measure_rate(run_steps, step_count * (env_count or 1))


def make_single(env_id: str, image_size: int) -> gymnasium.Env:
    return gymnasium.make(env_id, size=image_size)


def measure_counterfactuals(_: Inputs, image_size: int, use_copy: bool = False) -> str:
    env = make_single(ENV_IDS["pinball"], image_size).unwrapped
    env.reset(seed=0)
    action = env.do(score=3)
    return measure_rate(
        lambda: copy.deepcopy(env).step(action) if use_copy else env.counterfactual(action)
    )


def measure_random_reads(inputs: Inputs, frame_count: int) -> str:
    buffer = icitris_envs.open_buffer(inputs.get_dataset(frame_count))
    rng = np.random.default_rng(0)
    return measure_rate(lambda: buffer[rng.integers(len(buffer), size=BATCH_SIZE)], BATCH_SIZE)


def measure_model(method: str, inputs: Inputs, row_count: int) -> str:
    model = icitris_learn.load(inputs.run_directory)
    frames, _, targets = icitris_envs.open_buffer(inputs.get_dataset(MODEL_FRAME_COUNT))[:row_count]
    latents = model.encode(frames)
    calls = {
        "encode": partial(model.encode, frames),
        "decode": partial(model.decode, latents),
        "WorldModel.step": partial(icitris_learn.WorldModel(model).step, latents, targets, seed=0),
    }
    return measure_rate(calls[method], row_count)


def measure_ppo(inputs: Inputs, env_count: int, use_pixels: bool = False) -> str:
    venv, step_count = sb3.make_vec_env(ENV_IDS["voronoi"], env_count, seed=0), 32 * env_count
    if use_pixels:
        policy = {"features_extractor_class": sb3.SmallCnn}
    else:
        policy = sb3.policy_kwargs(icitris_learn.load(inputs.run_directory), PPO)
    agent = PPO("MlpPolicy", venv, n_steps=32, batch_size=step_count // 4, policy_kwargs=policy)
    agent.set_logger(Logger(None, []))
    return measure_rate(partial(agent.learn, step_count, reset_num_timesteps=False), step_count)


def list_rows() -> list[Row]:
    copies, frames = ("copies", (2, 64)), ("frames", (5_000, 150_000))
    make_sync = partial(gymnasium.make_vec, vectorization_mode="sync")
    rows = []
    for name in ENV_IDS:
        steps, image_size = partial(partial, measure_steps, name), 32 if name == "voronoi" else 64
        baseline = "SyncVectorEnv", steps(make_sync)
        rows += [
            Row(f"Steps, {name}", "px", (image_size, 3 * image_size), steps(make_single)),
            Row(f"Vector, {name}", *copies, steps(gymnasium.make_vec), baseline),
        ]
    steps = partial(partial, measure_steps, "voronoi")
    dummy = "DummyVecEnv", steps(env_util.make_vec_env)
    copying = "deepcopy", partial(measure_counterfactuals, use_copy=True)
    recorded = steps(make_single, recorder=icitris_envs.RecordTransitions)
    vector_recorded = steps(gymnasium.make_vec, recorder=icitris_envs.RecordVectorTransitions)
    rows += [
        Row("SB3 steps", *copies, steps(sb3.make_vec_env), dummy),
        Row("Counterfactuals, pinball", "px", (64, 192), measure_counterfactuals, copying),
        Row("Recorded steps", "px", (32, 96), recorded),
        Row("Recorded vector", *copies, vector_recorded),
        Row("Random reads", *frames, measure_random_reads),
    ]
    for template in (
        "record voronoi --frames {size} --out {out}",
        "merge {data} --out {out}",
        "export {data} --published {out}",
        "check {data}",
        "report {run} --data {data} --out {out}",
    ):
        rows.append(Row(f"`{template.split()[0]}`", *frames, partial(measure_command, template)))
    for method in ("encode", "decode", "WorldModel.step"):
        rows.append(Row(f"`{method}`", "rows", (1, 2560), partial(measure_model, method)))
    pixels = "SmallCnn", partial(measure_ppo, use_pixels=True)
    return [*rows, Row("PPO, `policy_kwargs`", "copies", (2, 16), measure_ppo, pixels)]


def format_row(row: Row, inputs: Inputs) -> str:
    cells = [row.label, "{:,}/{:,} {}".format(*row.sizes, row.unit)]
    cells += [row.measure(inputs, size) for size in row.sizes]
    baseline = row.baseline and f"{row.baseline[0]}: {row.baseline[1](inputs, row.sizes[1])}"
    return f"| {' | '.join(cells)} | {baseline or ''} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="", help="a regular expression that selects rows")
    pattern = parser.parse_args(arguments).rows
    print("| Work | Sizes | Small | Large | Baseline, large |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(Path(directory))
        for row in list_rows():
            if re.search(pattern, row.label):
                print(format_row(row, inputs), flush=True)


if __name__ == "__main__":
    main()
