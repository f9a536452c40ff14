#!/usr/bin/env python3
"""Compare verdicts with the ground truth, and print the tables of docs/trust.md.

Each run is appended to a JSON Lines file, and the runs that it already holds are skipped.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from verdict_cases import CONDITIONS, Case, list_cases

import icitris_envs
import icitris_learn
from icitris_learn.benchmark.runner import run_grid
from icitris_learn.benchmark.scenes.suite import SCENES, sample_dataset, score_model
from icitris_learn.benchmark.settings import SETTINGS
from icitris_learn.diagnostics.held_out.verdicts import CONFIDENT


def train_and_judge(buffer: Any, case: Case) -> tuple[icitris_learn.Model, icitris_learn.Verdicts]:
    verdicts: list[icitris_learn.Verdicts] = []
    options = {"effort": CONDITIONS[case.condition].effort, "force": True, "progress": False}
    model = icitris_learn.fit(buffer, seed=case.seed, on_verdicts=verdicts.append, **options)
    return model, verdicts[0]


def run_case(case: Case) -> dict[str, Any]:
    torch.set_num_threads(1)
    if case.setting in SCENES:
        condition = CONDITIONS[case.condition]
        data = sample_dataset(SCENES[case.setting], case.seed, condition.frame_count)
        targets = condition.transform_targets(data.targets)
        buffer = icitris_learn.from_arrays(data.observations, targets, data.episodes)
        model, verdicts = train_and_judge(buffer, case)
        result = score_model(model, data)
        graphs = {"instant": data.instant_graph, "temporal": data.temporal_graph}
    else:
        setting = SETTINGS[case.setting]
        env_id, options = icitris_envs.ENV_IDS[setting.env], setting.get_options(case.seed)
        with tempfile.TemporaryDirectory() as path:
            icitris_envs.record_dataset(env_id, path, 150_000, case.seed, progress=False, **options)
            model, verdicts = train_and_judge(path, case)
            scores = icitris_learn.evaluate(model, path)
        leaks = (scores.r2 * (1 - np.eye(len(scores.r2)))).max(1).tolist()
        result = {"r2_per_variable": scores.r2.diagonal().tolist(), "leak_per_variable": leaks}
        true_graphs = {"instant": scores.instant, "temporal": scores.temporal}
        graphs = {kind: graph.true | graph.unscored for kind, graph in true_graphs.items()}
    get_index = model.variable_names.index
    return result | {
        "is_trusted": [variable.status == "trusted" for variable in verdicts.variables],
        "variables": verdicts.as_dict()["variables"],
        "edges": [
            [e.confidence, bool(graphs[e.kind][get_index(e.cause), get_index(e.effect)])]
            for e in verdicts.edges
        ],
    }


def format_fraction(flags: np.ndarray) -> str:
    return f"{flags.sum()} of {len(flags)} ({flags.mean():.0%})" if len(flags) else "none"


def format_tables(results: list[dict[str, Any]]) -> str:
    lines = ["| Condition | Runs | Wrong, trusted | Between, trusted | Right, trusted |"]
    lines.append("|---|---|---|---|---|")
    for condition in (*CONDITIONS, "All"):
        if runs := [run for run in results if condition in (run["condition"], "All")]:
            keys = "r2_per_variable", "leak_per_variable", "is_trusted"
            r2, leak, is_trusted = (np.concatenate([run[key] for run in runs]) for key in keys)
            is_wrong, is_right = (r2 < 0.8) | (leak > 0.3), (r2 > 0.95) & (leak < 0.1)
            groups = is_wrong, ~is_wrong & ~is_right, is_right
            cells = " | ".join(format_fraction(is_trusted[group]) for group in groups)
            lines.append(f"| {condition} | {len(runs)} | {cells} |")
    confidence, is_true = np.array([edge for run in results for edge in run["edges"]]).T
    lines += ["", "| Confidence | True edges |", "|---|---|"]
    for label, is_selected in (
        (f"{CONFIDENT} or more", confidence >= CONFIDENT),
        (f"0.5 to {CONFIDENT}", (confidence > 0.5) & (confidence < CONFIDENT)),
        ("0.5 or less", confidence <= 0.5),
    ):
        lines.append(f"| {label} | {format_fraction(is_true[is_selected] > 0)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON Lines file")
    parser.add_argument("--calibration", action="store_true", help="run the calibration cases")
    parser.add_argument("--workers", type=int, default=2, help="each uses one core")
    args = parser.parse_args()
    cases = list_cases(args.calibration)
    print(format_tables(run_grid(args.results, cases, Case._asdict, run_case, args.workers)))


if __name__ == "__main__":
    main()
