"""A job of the paper's suite: it records a dataset, and scores methods by the paper's protocol."""

import functools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import icitris_envs
from icitris_learn.api import evaluate, fit
from icitris_learn.benchmark.jobs import Job, MethodRunner, Record
from icitris_learn.benchmark.settings import SETTINGS
from icitris_learn.causal.methods import METHODS
from icitris_learn.model import DESCRIPTION_FILE, load, write_model
from icitris_learn.protocol import score_encoder, triplet_distance

FRONT_END_DIRECTORY = "front-ends"


class PaperJob(Job):
    @contextmanager
    def open_runner(self) -> Iterator[MethodRunner]:
        with tempfile.TemporaryDirectory() as data_directory:
            yield functools.partial(self._run_method, Path(data_directory))

    def _run_method(self, data_directory: Path, method: str) -> Record:
        env_name, options = (
            SETTINGS[self.setting].env,
            SETTINGS[self.setting].get_options(self.seed),
        )
        if not any(data_directory.iterdir()):
            icitris_envs.record_dataset(
                icitris_envs.ENV_IDS[env_name],
                data_directory,
                self.options.frames,
                self.seed,
                progress=False,
                **options,
            )
        front_end_path = self.output_directory / FRONT_END_DIRECTORY / f"{self.setting}.{self.seed}"
        front_end = load(front_end_path) if (front_end_path / DESCRIPTION_FILE).exists() else None
        start_time = time.process_time()
        model = fit(
            data_directory,
            method,
            self.seed,
            front_end=front_end,
            effort=self.options.effort,
            progress=False,
            on_verdicts=None,
        )
        seconds = round(time.process_time() - start_time)
        if front_end is None:
            write_model(model.front_end(), front_end_path)
        has_blocks = METHODS[method].has_blocks
        scores = (
            evaluate(model, data_directory)
            if has_blocks
            else score_encoder(model.encode, data_directory)
        )
        metrics = {
            key: value for key, value in scores.as_dict().items() if isinstance(value, float | int)
        }
        if env_name != "voronoi" and has_blocks:  # the paper gives none for Voronoi
            metrics |= triplet_distance(model, data_directory)
        rounded = {
            name: round(value, 4) for name, value in metrics.items() if not isinstance(value, bool)
        }
        return rounded | {"seconds": seconds, "trained_front_end": front_end is None}
