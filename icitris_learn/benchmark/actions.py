"""The jobs that train from actions alone, with no target labels and no variable count."""

import functools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import icitris_envs
import icitris_learn
from icitris_learn.benchmark.jobs import GridOptions, Job, MethodRunner, Record
from icitris_learn.benchmark.scenes.clicks import CLICKS_SCENE
from icitris_learn.benchmark.scenes.development import DEVELOPMENT_SCENES
from icitris_learn.benchmark.scenes.generator import SceneDataset, sample_dataset
from icitris_learn.benchmark.scenes.scoring import score_model
from icitris_learn.evaluation.matching import compute_f1_scores
from icitris_learn.model import Model
from icitris_learn.readers.sources import Data

ACTION_SCENES = DEVELOPMENT_SCENES | {"clicks": CLICKS_SCENE}
VORONOI_SETTINGS = {
    f"{name}-{count}-{graph}": {"actions": mode, "variables": count, "graph": graph}
    for graph, (name, mode), count in product(
        ("none", "random"), (("arm", "position"), ("groups", "position_groups")), (6, 9)
    )
}
SCORED_TRANSITION_COUNT = 20_000
COLUMNS = {
    "setting": "Setting",
    "method": "Method",
    "seed": "Seed",
    "variable_count": "Variables found",
    "true_variable_count": "True",
    "target_f1": "Target F1",
    "r2_diag": "R² diag",
    "r2_sep": "R² sep",
    "shd_instant": "SHD instantaneous",
    "shd_temporal": "SHD temporal",
    "fit_seconds": "`fit`, wall s",
}


def _fit_model(job: Job, data: Data, method: str) -> tuple[Model, Record]:
    fit, effort, start_time = icitris_learn.fit, job.options.effort, time.perf_counter()
    model = fit(data, method, job.seed, effort=effort, progress=False, on_verdicts=None)
    seconds = round(time.perf_counter() - start_time)
    return model, {"variable_count": len(model.variable_names), "fit_seconds": seconds}


class ActionSceneJob(Job):
    @contextmanager
    def open_runner(self) -> Iterator[MethodRunner]:
        dataset = sample_dataset(ACTION_SCENES[self.setting], self.seed, self.options.frames)
        yield functools.partial(self._run_method, dataset)

    def _run_method(self, dataset: SceneDataset, method: str) -> Record:
        buffer = icitris_learn.from_arrays(
            dataset.observations, None, dataset.episodes, actions=dataset.actions
        )
        model, record = _fit_model(self, buffer, method)
        before, after = (frames[:SCORED_TRANSITION_COUNT] for frames in buffer.pairs())
        actual = model.infer_targets(dataset.observations[before], dataset.actions[after]) > 0.5
        expected = dataset.targets[after]
        f1 = np.array([compute_f1_scores(column[:, None], expected) for column in actual.T])
        return record | {
            "true_variable_count": expected.shape[1],
            "target_f1": f1[linear_sum_assignment(f1, maximize=True)].sum() / expected.shape[1],
            **score_model(model, dataset, match_blocks=True),
        }


class ActionVoronoiJob(Job):
    @contextmanager
    def open_runner(self) -> Iterator[MethodRunner]:
        with tempfile.TemporaryDirectory() as data:
            options: Record = VORONOI_SETTINGS[self.setting] | {"world_seed": self.seed}
            env_id, frame_count = icitris_envs.ENV_IDS["voronoi"], self.options.frames
            icitris_envs.record_dataset(
                env_id, data, frame_count, self.seed, progress=False, **options
            )
            yield functools.partial(self._run_method, Path(data))

    def _run_method(self, data: Path, method: str) -> Record:
        model, record = _fit_model(self, data, method)
        scores = icitris_learn.evaluate(model, data).as_dict()
        record["true_variable_count"] = len(scores["variable_names"])
        return record | {key: scores[key] for key in COLUMNS if key in scores}


def summarize_actions(records: list[Record], options: GridOptions, _output_directory: Path) -> str:
    """Return a Markdown table with a row for each run."""
    rows = [list(COLUMNS.values()), ["---"] * len(COLUMNS)]
    for record in records:
        values = (record.get(key, "failed") for key in COLUMNS)
        rows.append(
            [f"{value:z.3f}" if isinstance(value, float) else str(value) for value in values]
        )
    return (
        f"# Learning from actions\n\nMade by `icitris benchmark` with `--frames {options.frames} "
        f"--effort {options.effort:g} --threads {options.threads}`. "
        "[results.json](results.json) has every run.\n\n"
    ) + "".join(f"| {' | '.join(row)} |\n" for row in rows)
