"""The job that trains on a scene, and the summary table of such runs."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import icitris_learn
from icitris_learn.benchmark.jobs import GridOptions, Job, MethodRunner, Record
from icitris_learn.benchmark.scenes.development import DEVELOPMENT_SCENES
from icitris_learn.benchmark.scenes.generator import SceneDataset, sample_dataset
from icitris_learn.benchmark.scenes.held_out import HELD_OUT_SCENES
from icitris_learn.benchmark.scenes.scoring import score_model

SCENES = DEVELOPMENT_SCENES | HELD_OUT_SCENES
# Record key: column title, decimal digits, and the function that selects the worst run.
COLUMNS = {
    "r2_diag": ("R² diag", 3, min),
    "r2_sep": ("R² sep", 3, max),
    "shd_instant": ("SHD instantaneous", 1, max),
    "shd_temporal": ("SHD temporal", 1, max),
    "fit_seconds": ("`fit`, wall s", 0, max),
}


class SceneJob(Job):
    @contextmanager
    def open_runner(self) -> Iterator[MethodRunner]:
        dataset = sample_dataset(SCENES[self.setting], self.seed, self.options.frames)
        yield functools.partial(self._run_method, dataset)

    def _run_method(self, dataset: SceneDataset, method: str) -> Record:
        names, fit = dataset.variable_names, icitris_learn.fit  # imported before the timer starts
        buffer = icitris_learn.from_arrays(
            dataset.observations, dataset.targets, dataset.episodes, variable_names=names
        )
        start_time = time.perf_counter()
        model = fit(
            buffer, method, self.seed, effort=self.options.effort, progress=False, on_verdicts=None
        )
        fit_seconds = round(time.perf_counter() - start_time, 1)
        return {"variable_names": names, **score_model(model, dataset), "fit_seconds": fit_seconds}


def summarize_scenes(records: list[Record], options: GridOptions, _output_directory: Path) -> str:
    """Return a Markdown table with a row for each run, then each method's mean and worst values."""
    titles = [title for title, _, _ in COLUMNS.values()]
    rows = [["Scene", "Method", "Seed", *titles, "Lowest R²"], ["---"] * (len(COLUMNS) + 4)]
    for record in records:
        row = [record["setting"], record["method"], str(record["seed"])]
        if "error" in record:
            rows.append([*row, "failed", *[""] * len(COLUMNS)])
        else:
            r2, name = min(zip(record["r2_per_variable"], record["variable_names"], strict=True))
            rows.append([*row, *_format_values(record), f"{r2:.3f} (`{name}`)"])
    for method in dict.fromkeys(record["method"] for record in records):
        runs = [record for record in records if record["method"] == method]
        if scored := [run for run in runs if "error" not in run]:
            count = f"{len(scored)} of {len(runs)} runs"
            mean = {key: fmean(run[key] for run in scored) for key in COLUMNS}
            worst = {key: select(r[key] for r in scored) for key, (*_, select) in COLUMNS.items()}
            for label, values in (("**mean**", mean), ("**worst**", worst)):
                rows.append([label, method, count, *_format_values(values), ""])
    return (
        f"# Scenes\n\nMade by `icitris benchmark` with `--frames {options.frames} --effort "
        f"{options.effort:g} --threads {options.threads}`. "
        "[results.json](results.json) has every run.\n\n"
    ) + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _format_values(values: Record) -> list[str]:
    return [f"{values[key]:.{digits}f}" for key, (_, digits, _) in COLUMNS.items()]
