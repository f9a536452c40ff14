#!/usr/bin/env python3
"""Train with the defaults on every case, and print the table of docs/results.md.

Each finished run is added to a JSON Lines file, and runs that it already holds are skipped.
"""

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from accuracy_cases import (
    RANDOM_WALK,
    Case,
    FrameTransform,
    TransformedBuffer,
    add_distractor,
    list_cases,
)

import icitris_envs
import icitris_learn
from icitris_learn.benchmark.runner import run_grid
from icitris_learn.benchmark.settings import METRICS
from icitris_learn.evaluation.probe import Column, run_probe


def run_case(case: Case, published: Path | None) -> dict[str, Any]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        data = (
            published if case.env == "published" else record_case(case, Path(temporary_directory))
        )
        buffer = icitris_envs.open_buffer(data)
        transformed = TransformedBuffer(buffer, case.transform) if case.transform else buffer
        start_time = time.perf_counter()
        model = icitris_learn.fit(transformed, seed=case.seed, progress=False, on_verdicts=None)
        seconds = time.perf_counter() - start_time
        scored = (
            prepend_transform(model, case.transform, buffer.observation_shape)
            if case.transform
            else model
        )
        scores = icitris_learn.evaluate(scored, data).as_dict()
        result = {"graph": case.options.get("graph")}
        result |= {key: round(scores[key], 4) for key in METRICS} | {"seconds": round(seconds)}
        result["latents"] = np.bincount(model.assignment + 1).tolist()  # the unassigned ones first
        if case.transform is add_distractor:
            result["unassigned_r2"] = score_distractor(model, transformed)
        elif scores["unassigned_r2"]:
            result["unassigned_r2"] = round(*scores["unassigned_r2"].values(), 4)
        if case.row == "Pinball" and published:
            result["r2_on_published"] = round(
                icitris_learn.evaluate(model, published).as_dict()["r2_diag"], 4
            )
    return result


def record_case(case: Case, directory: Path) -> Path:
    options = case.options | ({"world_seed": case.seed} if case.env == "voronoi" else {})
    env_id = icitris_envs.ENV_IDS[case.env]
    icitris_envs.record_dataset(env_id, directory, seed=case.seed, progress=False, **options)
    return directory


def prepend_transform(model: Any, transform: FrameTransform, shape: tuple[int, ...]) -> Any:
    """Return a stand-in for `model` that applies `transform` before it encodes."""
    rng = np.random.default_rng(0)
    return SimpleNamespace(
        observation_shape=shape,
        stack=1,
        encode=lambda frames: model.encode(
            transform(frames, rng.integers(len(RANDOM_WALK), size=len(frames)))
        ),
        **{
            name: getattr(model, name)
            for name in ("variable_names", "assignment", "instant_graph", "temporal_graph")
        },
    )


def score_distractor(model: Any, buffer: icitris_envs.Buffer) -> float:
    indices = np.arange(0, buffer.frame_count, 15)
    latents, mask = model.encode(buffer.frames(indices)), model.assignment[None] < 0
    return round(run_probe(latents, mask, [Column(0, RANDOM_WALK[indices], 2.0)])[0].item(), 4)


def format_table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Data | Runs | R² diag | Worst | R² sep | SHD instantaneous | SHD temporal |",
        "|---|---|---|---|---|---|---|",
    ]
    results = sorted(results, key=lambda result: result["seed"])
    for row in dict.fromkeys(result["row"] for result in results):
        runs = np.array([[r[key] for key in METRICS] for r in results if r["row"] == row])
        diag, sep, instant, temporal = runs.mean(0)
        lines.append(
            f"| {row} | {len(runs)} | {diag:.3f} | {runs[:, 0].min():.3f} | {sep:z.3f} "
            f"| {instant:.2g} | {temporal:.2g} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON Lines file")
    parser.add_argument("--rows", default="", help="a regular expression that selects rows")
    parser.add_argument("--first-seed", type=int, default=3000)
    parser.add_argument("--published", type=Path, help="a directory of the authors' Pinball data")
    parser.add_argument("--workers", type=int, default=2, help="each uses one core")
    args = parser.parse_args()

    cases = [
        case
        for case in list_cases(args.first_seed)
        if re.search(args.rows, case.row) and (args.published or case.env != "published")
    ]
    results = run_grid(
        args.results,
        cases,
        lambda case: {"row": case.row, "seed": case.seed},
        partial(run_case, published=args.published),
        args.workers,
    )
    print(format_table(results))


if __name__ == "__main__":
    main()
