#!/usr/bin/env python3
"""Train with the paper's parts on Voronoi 4, and print a Markdown table.

A seed determines the causal model, the recording and the training. Each run is appended to a JSON
Lines file, and runs that it already holds are skipped.
"""

import argparse
import re
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import icitris_envs
import icitris_learn
from icitris_learn.benchmark.runner import run_grid
from icitris_learn.benchmark.settings import METRICS

AUXILIARY_PARTS = "target-classifier", "mutual-information", "graph-schedule", "multi-sample-enco"
ROWS = {
    "default": (),
    **{part: (part,) for part in (*AUXILIARY_PARTS, "convolutions", "flow", "vae")},
    "flow and auxiliary parts": ("flow", *AUXILIARY_PARTS),
    "vae and auxiliary parts": ("vae", *AUXILIARY_PARTS),
    "vae, convolutions and auxiliary parts": ("vae", "convolutions", *AUXILIARY_PARTS),
}


def run_case(case: tuple[int, str]) -> dict[str, Any]:
    torch.set_num_threads(1)
    seed, row = case
    with tempfile.TemporaryDirectory() as data_directory:
        env_options = {"variables": 4, "world_seed": seed}
        icitris_envs.record_dataset(
            icitris_envs.ENV_IDS["voronoi"],
            data_directory,
            seed=seed,
            progress=False,
            **env_options,
        )
        start_time = time.process_time()
        model = icitris_learn.fit(
            data_directory, seed=seed, parts=ROWS[row], progress=False, on_verdicts=None
        )
        seconds = round(time.process_time() - start_time)
        scores = icitris_learn.evaluate(model, data_directory).as_dict()
    metrics = {key: round(scores[key], 4) for key in METRICS}
    return metrics | {"seconds": seconds, "latents": len(model.assignment)}


def format_table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Parts | R² diag by seed | R² sep | SHD instantaneous | SHD temporal | CPU seconds |",
        "|---|---|---|---|---|---|",
    ]
    for row in ROWS:
        if runs := sorted((r for r in results if r["row"] == row), key=lambda r: r["seed"]):
            diag = ", ".join(f"{r['r2_diag']:.3f}" for r in runs)
            sep, instant, temporal, seconds = (
                np.mean([r[key] for r in runs]) for key in (*METRICS[1:], "seconds")
            )
            lines.append(
                f"| {row} | {diag} | {sep:z.3f} | {instant:.2g} | {temporal:.2g} | {seconds:.0f} |"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON Lines file")
    parser.add_argument("--rows", default="", help="a regular expression that selects rows")
    parser.add_argument("--seeds", type=int, nargs="+", default=[7000])
    parser.add_argument("--workers", type=int, default=2, help="each uses one core")
    args = parser.parse_args()
    cases = list(product(args.seeds, (row for row in ROWS if re.search(args.rows, row))))
    results = run_grid(
        args.results, cases, lambda case: {"row": case[1], "seed": case[0]}, run_case, args.workers
    )
    print(format_table(results))


if __name__ == "__main__":
    main()
