"""`judge` and `report`: they join a model to its held-out steps, its restarts and its page."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from icitris_envs import InputError
from icitris_envs.store.files import PathLike, write_file
from icitris_learn.api import create_dataset, evaluate, open_for
from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset, get_chunk_size
from icitris_learn.diagnostics.checks.findings import format_names
from icitris_learn.diagnostics.held_out.probe import add_probe
from icitris_learn.diagnostics.held_out.suite import diagnose_model
from icitris_learn.diagnostics.held_out.verdicts import Verdicts
from icitris_learn.diagnostics.report.page import remove_directories, render_page
from icitris_learn.errors import DataError
from icitris_learn.model import Model, load
from icitris_learn.nn.exported import ExportedEncoder
from icitris_learn.nn.transforms import Transform
from icitris_learn.online.learner import OnlineLearner
from icitris_learn.online.rounds import find_training_dataset
from icitris_learn.readers.sources import Data
from icitris_learn.serialization.registry import hash_modules
from icitris_learn.target_inference.pipeline import predict_targets
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pipeline import train_model
from icitris_learn.validation import ValidationSample

MAX_RESTARTS = 20
MAX_DISPLAYED_FRAMES = 1000


def judge(
    run: Model | OnlineLearner | PathLike,
    data: Data | None = None,
    *,
    restarts: int = 0,
    progress: bool = False,
    **options: Any,
) -> Verdicts:
    """Whether each variable and edge can be trusted, from held-out steps and no ground truth.

    Args:
        run: A model from `fit` or `load`, its directory, or an online learner.
        data: Needed by a model without `evidence`, and by restarts unless `run` is a learner or
            the training data are still at the path that `fit` was given.
        restarts: Train this many more models, with other seeds, and test whether they agree.
        progress: Show the restarts' bars on standard error.
        **options: For a table, a video or a directory of images, as for `open_data`.

    Raises:
        DataError: The model has no held-out steps and no data are given, or the data do not fit.
    """
    return _ModelDiagnosis(run, data, options).compute_verdicts(restarts, progress)


def report(
    run: Model | OnlineLearner | PathLike,
    out: PathLike,
    data: Data | None = None,
    *,
    restarts: int = 0,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Verdicts:
    """Write one self-contained HTML page to `out`, and return its verdicts.

    If `data` is a path with ground truth, the page has true scores too. An existing file is
    replaced only with `overwrite`. Other arguments are as for `judge`.
    """
    require_writable(Path(out), overwrite)
    diagnosis = _ModelDiagnosis(run, data, options)
    verdicts, scores, notes = diagnosis.compute_verdicts(restarts, progress), None, []
    if diagnosis.model.evidence is None:
        notes.append(
            "This model came without held-out steps, so a tenth of the given data is used. If it "
            "was trained on those steps, the verdicts may be optimistic."
        )
    if not verdicts.held_out_steps:
        notes.append("No steps were held out, so decoded training latents replace real frames.")
    if isinstance(data, str | os.PathLike):
        try:
            scores = evaluate(diagnosis.model, data, progress=progress, **options)
        except (DataError, InputError) as error:
            paths = [str(Path(path)) for path in (data, options.get("targets")) if path]
            cause = remove_directories(str(error), [*paths, *map(os.path.realpath, paths)])
            notes.append(f"There are no true scores: {cause}.")
    page = render_page(
        diagnosis.model,
        verdicts,
        diagnosis.get_displayed_frames(),
        diagnosis.evidence,
        scores,
        notes,
    )
    write_text(Path(out), page, overwrite)
    return verdicts


def require_writable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise DataError(f"{path} is a directory; name a file")
    if os.path.lexists(path) and not overwrite:
        raise DataError(f"{path} already exists; name a new file, or add --overwrite")


def write_text(path: Path, text: str, overwrite: bool) -> None:
    require_writable(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, text.encode())


class _ModelDiagnosis:
    """A model with its own evidence, or else with evidence from the given data."""

    def __init__(
        self, run: Model | OnlineLearner | PathLike, data: Data | None, options: dict[str, Any]
    ) -> None:
        self.replay_dataset = None
        if isinstance(run, OnlineLearner):
            replay, run = run.replay, run.model
            self.replay_dataset = find_training_dataset(replay, run)
        if not isinstance(run, Model | str | os.PathLike):
            raise DataError(f"give a model, its directory or a learner, not {type(run).__name__}")
        self.model = run if isinstance(run, Model) else load(run)
        if self.model.dynamics is None:
            raise DataError("only a trained model can be judged; this one has no mechanisms yet")
        self.dataset = self.replay_dataset if data is None else self._open_dataset(data, options)
        self.evidence = self.model.evidence or self._create_validation_sample()
        dataset, dataset_hash = self.dataset, self.evidence.provenance["fingerprint"]
        if dataset and self.evidence.get_probe() is None and dataset.matches_hash(dataset_hash):
            self.evidence = add_probe(
                self.evidence,
                self.model,
                self._add_inferred_targets(dataset),
                TrainingContext.create(),
            )

    def compute_verdicts(self, restarts: int, progress: bool) -> Verdicts:
        if not isinstance(restarts, int | np.integer) or not 0 <= restarts <= MAX_RESTARTS:
            raise DataError(f"restarts must be from 0 to {MAX_RESTARTS}, not {restarts!r}")
        others = list(self._train_restarts(restarts, progress)) if restarts else []
        return diagnose_model(self.model, self.evidence, others)

    def get_displayed_frames(self) -> np.ndarray:
        """The first held-out frames, or if there are none, decoded training latents."""
        shape, dtype = self.model.observation_shape, self.model.observation_dtype
        count = min(MAX_DISPLAYED_FRAMES, 8 * get_chunk_size(shape))
        frames = (frame for chunk in self.evidence.iterate_frames(shape, dtype) for frame in chunk)
        first = np.array(list(islice(frames, count)))
        return (
            first
            if len(first)
            else self.model.decode(self.evidence.get_training_transitions().latents[:count])
        )

    def _open_dataset(self, data: Data, options: dict[str, Any]) -> TransitionDataset:
        return create_dataset(open_for(self.model, data, self.model.stack, **options))

    def _add_inferred_targets(self, dataset: TransitionDataset) -> TransitionDataset:
        """Return the dataset with the model's own targets, if it infers them."""
        if self.model.target_predictor is None:
            return dataset
        if dataset.actions is None:
            raise DataError("this model infers its targets, so give data that have actions")
        return predict_targets(self.model, dataset)

    def _create_validation_sample(self) -> ValidationSample:
        dataset, model = self.dataset, self.model
        if dataset is None:
            raise DataError(
                "this model has no held-out steps, which only `fit` and `icitris train` keep; "
                "give data to test it on with --data"
            )
        if not len(dataset.targets):
            raise DataError("the data hold no steps; give consecutive observations with targets")
        provenance = {"config": model.options, "fingerprint": dataset.content_hash}
        dataset = self._add_inferred_targets(dataset)
        names = dataset.variable_names
        if names != model.variable_names and set(names) & set(model.variable_names):
            raise DataError(
                f"give the targets in the model's order: {format_names(model.variable_names)}"
            )
        model.encode(dataset.read(dataset.get_evenly_spaced_frames(16)))  # rejects another scale
        converted = replace(
            dataset, read=lambda rows: dataset.read(rows).astype(model.observation_dtype)
        )
        return ValidationSample.create(converted, model.encode, provenance, [])

    def _train_restarts(self, count: int, progress: bool) -> Iterator[Model]:
        training, validation = (
            self._add_inferred_targets(self._find_training_dataset()).split()[0].split()
        )
        config = TrainingConfig(**self.evidence.provenance["config"] | {"device": "cpu"})
        shared = self._find_shared_transforms(config.front_end) if config.front_end else ()
        encoder = cast(ExportedEncoder, self.model.transforms[0]) if config.encoder else None
        for offset in range(1, count + 1):
            seed = (config.seed + offset) % 2**32
            context = TrainingContext.create(seed, config.device, config.effort, progress)
            yield train_model(
                training,
                validation,
                replace(config, seed=seed),
                context,
                encoder=encoder,
                shared_transforms=shared,
            )

    def _find_shared_transforms(self, expected_hash: str) -> tuple[Transform, ...]:
        """Return the front end that training was given, with which the model still begins."""
        for depth in range(1, len(self.model.transforms)):
            if hash_modules(self.model.transforms[:depth]) == expected_hash:
                return self.model.transforms[:depth]
        raise DataError("the model's front end is not the one that it was trained on; train again")

    def _find_training_dataset(self) -> TransitionDataset:
        provenance = self.evidence.provenance
        if self.replay_dataset is not None:
            return self.replay_dataset
        if self.dataset and self.dataset.matches_hash(provenance["fingerprint"]):
            return self.dataset
        if "path" in provenance and Path(provenance["path"]).exists():
            dataset = self._open_dataset(provenance["path"], provenance["options"])
            if dataset.matches_hash(provenance["fingerprint"]):
                return dataset
        raise DataError(
            "restarts need exactly the data that the model was trained on; give them with --data, "
            "and with the options that training had"
        )
