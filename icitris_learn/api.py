"""`check`, `fit` and `evaluate`: they join data to training, and its ground truth to scoring."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import icitris_envs
from icitris_envs.causal import CausalSystem, TruthSchema
from icitris_envs.store.buffer import Buffer
from icitris_envs.store.files import PathLike
from icitris_learn.config import DEFAULT_METHOD, TrainingConfig
from icitris_learn.data import TransitionDataset
from icitris_learn.diagnostics.checks.actions import check_inferred_targets, run_action_checks
from icitris_learn.diagnostics.checks.findings import CheckResult, format_names
from icitris_learn.diagnostics.checks.suite import require_trainable, run_checks
from icitris_learn.diagnostics.held_out.probe import add_probe
from icitris_learn.diagnostics.held_out.suite import diagnose_model
from icitris_learn.diagnostics.held_out.verdicts import Verdicts
from icitris_learn.errors import DataError
from icitris_learn.evaluation.matching import TargetSample, score_matched
from icitris_learn.evaluation.probe import Column
from icitris_learn.evaluation.scores import Scores, TrueSystem, compute_scores
from icitris_learn.evaluation.table_truth import MAX_ROWS, create_table_system, select_scored_rows
from icitris_learn.model import DESCRIPTION_FILE, Model, load, require_model, write_model
from icitris_learn.nn.actions import select_usable_actions
from icitris_learn.readers.embedding import encode_frames, replace_observations
from icitris_learn.readers.options import FileOptions
from icitris_learn.readers.sources import Data, find_table, open_data, require_no_options
from icitris_learn.readers.stacking import StackedBuffer
from icitris_learn.readers.table import read_truth
from icitris_learn.sensors import select_sensors
from icitris_learn.serialization.registry import hash_modules
from icitris_learn.target_inference.pipeline import (
    add_target_predictor,
    infer_targets,
    label_dataset,
    predict_targets,
)
from icitris_learn.training.checkpoint import CHECKPOINT_DIRECTORY, open_run
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pipeline import train_model
from icitris_learn.training.user_encoder import export_encoder
from icitris_learn.validation import ValidationSample


def check(data: Data, *, stack: int = 1, **options: Any) -> CheckResult:
    """Find defects that keep data from identifying the variables. Arguments are as for `fit`.

    Data without targets are checked by inferring them, which takes up to a minute.

    Raises:
        DataError: The data cannot be read, or exceed the learner's limits.
    """
    buffer = open_data(data, stack=stack, **options)
    dataset = create_dataset(buffer)
    result = _check(buffer, dataset)
    if not (dataset.needs_targets and result.ok):
        return result
    inferred = infer_targets(dataset, TrainingConfig(), TrainingContext.create())
    return check_inferred_targets(result, label_dataset(dataset, inferred))


def _check(buffer: Buffer, steps: TransitionDataset) -> CheckResult:
    if steps.needs_targets:
        return run_action_checks(steps)
    if not isinstance(buffer, StackedBuffer):
        return run_checks(steps)
    return run_checks(steps, create_dataset(buffer.source), buffer.stack)


def print_verdicts(verdicts: Verdicts) -> None:
    print(verdicts.advice, file=sys.stderr)


def fit(
    data: Data,
    method: str = DEFAULT_METHOD,
    seed: int = 0,
    *,
    stack: int = 1,
    variable_count: int | None = None,
    force: bool = False,
    parts: Sequence[str] = (),
    preset: str | None = None,
    front_end: Model | None = None,
    encoder: nn.Module | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    device: str = "cpu",
    effort: float = 1.0,
    progress: bool = True,
    on_verdicts: Callable[[Verdicts], object] | None = print_verdicts,
    **options: Any,
) -> Model:
    """Learn the causal variables and their graphs from observations, and targets or actions.

    Args:
        data: Whatever `open_data` takes: a buffer, a path or arrays.
        method: The learner.
        seed: The same seed, data and number of threads give the same model.
        stack: Join this many consecutive frames into each observation; see `stack_frames`.
        variable_count: For data with actions and no targets, which are then inferred. None
            estimates it; see docs/actions.md.
        force: Train in spite of the checks' errors that rest on statistics.
        parts: Names of the paper's own parts, which replace or join ours; see docs/parts.md.
        preset: `paper`, `paper-pinball` or `paper-causal3d`: the published learner of that
            benchmark.
        front_end: Take the shared features from this model, instead of training them.
        encoder: A torch module from (B, ...) float32 observations to (B, D) features, such as a
            pretrained backbone. A frozen copy becomes the model's first transform.
        out: A new or empty directory, for a checkpoint after each stage and then the model.
        resume: Continue the run in `out`, if there is one.
        device: A torch device to train on. The model that comes back is on the CPU.
        effort: Multiplies every stage's number of steps.
        progress: Show bars on standard error.
        on_verdicts: Called with the model's verdicts. By default they are summarized on standard
            error. None skips them.
        **options: As for `open_data`, such as `early_targets=True`.

    Raises:
        DataError: An option is wrong, the data cannot identify the variables, or `out` is used.
        TrainingError: The loss stopped being finite. No model is saved.
    """
    if not isinstance(front_end, Model | None):
        raise DataError("the front end must be a model; give a torch module as `encoder`")
    shared = () if front_end is None else front_end.front_end().transforms
    config = TrainingConfig(
        method,
        seed,
        device,
        effort,
        parts,
        preset,
        hash_modules(shared) if shared else None,
        variable_count=variable_count,
    )
    if resume and out is None:
        raise DataError(
            "resume=True requires `out`, the output directory of the interrupted run; got out=None"
        )
    buffer = open_data(data, stack=stack, **options)
    dataset, shape = create_dataset(buffer), buffer.observation_shape
    if variable_count not in (None, len(dataset.variable_names)) and not dataset.needs_targets:
        raise DataError(
            f"variable_count is {variable_count}, but the data have targets of "
            f"{len(dataset.variable_names)} variables; it is for data without targets"
        )
    if front_end is not None:
        _require_usable_front_end(front_end, dataset)
    exported = None if encoder is None else export_encoder(encoder, dataset)
    config = replace(config, encoder=exported.compute_hash() if exported else None)
    config.require_supported_shape(shape)
    result = _check(buffer, dataset)
    require_trainable(result, force)
    provenance = {"config": config.get_options(), "fingerprint": dataset.content_hash}
    if isinstance(data, str | os.PathLike):
        provenance |= {
            "path": str(Path(data).resolve()),
            "options": _as_json(FileOptions(**options)),
        }

    def train(checkpoint_directory: Path | None) -> Model:
        context = TrainingContext.create(config.seed, config.device, config.effort, progress)
        arguments: dict[str, Any] = {
            "encoder": exported,
            "checkpoint_directory": checkpoint_directory,
            "shared_transforms": shared,
        }
        labelled, inferred = dataset, None
        if dataset.needs_targets:
            inferred = infer_targets(dataset, config, context, **arguments)
            labelled = label_dataset(dataset, inferred, config.variable_count)
            require_trainable(check_inferred_targets(replace(result, findings=()), labelled))
        # The verdicts get steps that did not choose the model.
        model = train_model(*labelled.split()[0].split(), config, context, **arguments)
        if inferred is not None:
            model = add_target_predictor(model, dataset, inferred, config, context)
            labelled = predict_targets(model, dataset)
        evidence = ValidationSample.create(labelled, model.encode, provenance, context.curves)
        if on_verdicts is not None:
            evidence = add_probe(evidence, model, labelled, context)
        return replace(model, evidence=evidence)

    if out is None:
        model = train(None)
    else:
        directory = Path(out)
        with open_run(directory, config, dataset, resume):
            if not (directory / DESCRIPTION_FILE).exists():
                write_model(train(directory / CHECKPOINT_DIRECTORY), directory)
            model = load(directory)
    if on_verdicts is not None and model.evidence is not None:
        on_verdicts(diagnose_model(model, model.evidence))
    return model


def _require_usable_front_end(model: Model, dataset: TransitionDataset) -> None:
    shape, names = dataset.observation_shape, dataset.observation_names
    if model.is_blank:
        raise DataError("`front_end` is untrained; wait for the learner's first round")
    if (model.observation_shape, model.stack) != (shape, dataset.stack):
        raise DataError(
            f"the front end must be a model of observations {shape} with stack={dataset.stack}; "
            f"got {model.observation_shape} with stack={model.stack}"
        )
    if names and model.observation_names not in ((), names):
        raise DataError(
            f"the front end takes the sensors {format_names(model.observation_names)} in this "
            f"order, but the data have {format_names(names)}; select them with `sensors`"
        )


def _as_json(options: FileOptions) -> dict[str, Any]:
    return asdict(options) | {"targets": options.targets and str(Path(options.targets).resolve())}


def evaluate(
    model: Model,
    data: PathLike,
    *,
    stack: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Scores:
    """Score a model against the ground truth in `data`.

    A dataset's directory is scored by the paper's protocol. A table, a video or a directory of
    images is scored on its own rows against its `true_` columns, with `options` as for `open_data`,
    and a recording against its `factors`; these have no true graphs. Sensors are matched by name,
    and `stack` is the model's unless it is given.

    Variables that were inferred from actions are first matched to the true ones, and their targets
    are scored by F1 where the data hold actions and true targets.
    """
    require_model(model)
    stack = model.stack if stack is None else stack
    file_options = FileOptions(**options)
    truth: dict[str, np.ndarray] | None
    if (table := find_table(data, file_options)) is not None:
        truth = read_truth(table[0], file_options, has_sensors=table[1] is None)
    else:
        require_no_options(file_options)
        truth = read_recorded_factors(data)
    if truth is not None:
        buffer = open_for(model, data, stack, **options)
        truth = {name: values[buffer.newest] for name, values in truth.items()}
        rows = select_scored_rows(truth)
        truth = {name: values[rows] for name, values in truth.items()}
        latents = encode_frames(model.encode, buffer.frames, rows, model.observation_shape)
        if model.target_predictor is not None:
            targeted = np.flatnonzero(buffer.targets().any(0))
            system = create_table_system(buffer.variable_names, targeted, truth)
            sample = _sample_targets(model, buffer, buffer.steps["targets"])
            known = targeted if buffer.variable_names else None
            return score_matched(model, latents, system, known, sample, progress)
        system = create_table_system(model.variable_names, model.assignment, truth)
        return compute_scores(model, latents, system, progress)
    if stack != 1:
        raise DataError(
            "a dataset's evaluation frames are drawn independently, so they cannot be stacked; "
            "score a stacked model on a table with true_ columns, or on a recording with `factors`"
        )
    return _evaluate_on_dataset(model, data, progress)


def read_recorded_factors(path: PathLike) -> dict[str, np.ndarray] | None:
    """Return the columns that a `factors` function gave; None if the truth is a causal system."""
    truth = icitris_envs.open_truth(path)
    if not isinstance(truth.system, icitris_envs.FactorColumns):
        return None
    return dict(zip(truth.system.factor_names, truth.factors().T, strict=True))


def open_for(model: Model, data: Data, stack: int, **options: Any) -> StackedBuffer:
    """The data as the model takes them. Named sensors are put in the model's order."""
    buffer, is_path = open_data(data, **options), isinstance(data, str | os.PathLike)
    source = str(data) if is_path else "the data"
    if isinstance(buffer, StackedBuffer) and buffer.stack == stack:
        buffer = buffer.source
    count = len(model.observation_names) // model.stack
    expected, actual = model.observation_names[-count:], buffer.observation_names
    if expected and actual and expected != actual:
        buffer = _select_sensors(buffer, expected)
    stacked = StackedBuffer(buffer, stack)
    _require_matching(model, stacked.variable_names, stacked.observation_shape, source)
    return stacked


def _select_sensors(buffer: Buffer, names: tuple[str, ...]) -> Buffer:
    columns = dict(zip(buffer.observation_names, buffer.frames(slice(None)).T, strict=True))
    selected = replace_observations(buffer, select_sensors(columns, names))
    selected.observation_names = names
    return selected


def _evaluate_on_dataset(model: Model, data: PathLike, progress: bool) -> Scores:
    truth = icitris_envs.open_truth(data)
    frames, factors = truth.independent()
    system = true_system(truth.system, factors)
    _require_matching(model, system.variable_names, frames.shape[1:], data)
    latents = encode_frames(
        model.encode, frames.__getitem__, np.arange(len(frames)), frames.shape[1:]
    )
    if model.target_predictor is None:
        return compute_scores(model, latents, system, progress)
    split = "test" if truth.has_split("test") else "train"
    targeted, sample = np.arange(len(system.variable_names)), None
    if (targets := truth.applied_targets(split)) is not None:
        targeted = np.flatnonzero(targets.any(0))
        sample = _sample_targets(model, icitris_envs.open_buffer(data, split), targets)
    return score_matched(model, latents, system, targeted, sample, progress)


def _sample_targets(model: Model, buffer: Buffer, targets: np.ndarray) -> TargetSample | None:
    """Return the inferred targets beside the true (frames, K) `targets`, if there are both."""
    dataset = create_dataset(buffer)
    if dataset.actions is None or not targets.shape[1]:
        return None
    dataset = replace(dataset, targets=targets[dataset.after]).subsample_transitions(MAX_ROWS)
    return TargetSample(predict_targets(model, dataset).targets, dataset.targets)


def true_system(system: TruthSchema, factors: np.ndarray) -> TrueSystem:
    """The truth for frames with these (N, F) factors, in the protocol's scale."""
    if not isinstance(system, CausalSystem):
        raise DataError("the paper's protocol needs a dataset from `icitris record`")
    columns = [
        Column(factor.variable, (values - factor.centre) * factor.gain, factor.bound, factor.kind)
        for factor, values in zip(system.factors, factors.T, strict=True)
    ]
    graphs = system.instant_graph, system.temporal_graph, system.unscored_temporal
    return TrueSystem(system.variable_names, columns, *graphs)


def _require_matching(
    model: Model, variable_names: tuple[str, ...], shape: tuple[int, ...], data: PathLike
) -> None:
    count, expected_shape = len(model.variable_names), model.observation_shape
    is_matched_later = model.target_predictor is not None
    if shape != expected_shape or not (count == len(variable_names) or is_matched_later):
        raise DataError(
            f"the model has {count} variables and observations of shape {expected_shape}, but "
            f"{data} has {len(variable_names)} and {shape}; give the matching data, with the "
            "options that training had"
        )


def create_dataset(buffer: Buffer) -> TransitionDataset:
    return TransitionDataset(
        buffer.frames,
        buffer.frame_count,
        buffer.observation_shape,
        buffer.observation_dtype,
        *buffer.pairs(),
        buffer.targets(),
        buffer.variable_names,
        buffer.observation_names,
        buffer.stack if isinstance(buffer, StackedBuffer) else 1,
        select_usable_actions(buffer.actions()),
    )
