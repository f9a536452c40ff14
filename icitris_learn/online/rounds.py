"""One round of training, as a function of its inputs alone, so that any process can run it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset
from icitris_learn.diagnostics.checks.actions import check_inferred_targets, run_action_checks
from icitris_learn.diagnostics.checks.suite import require_trainable, run_checks
from icitris_learn.diagnostics.checks.targets import get_min_class_count
from icitris_learn.model import Model
from icitris_learn.online.drift import compute_drift_score, sample_frame_indices
from icitris_learn.online.features import align_model
from icitris_learn.online.replay import ReplayBuffer
from icitris_learn.target_inference.gates import InferredTargets
from icitris_learn.target_inference.pipeline import (
    add_target_predictor,
    infer_targets,
    label_dataset,
    match_variables,
    predict_targets,
)
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pipeline import train_model
from icitris_learn.validation import ValidationSample

ALIGNMENT_FRAME_COUNT = 8192
DRIFT_STRIDE = 8


class RoundResult(NamedTuple):
    """The new model, its held-out sample, the targets that it saw, and its drift score on them."""

    model: Model
    validation_sample: ValidationSample
    targets: np.ndarray
    drift_score: float


@dataclass(frozen=True)
class Round:
    """The inputs of a round.

    Attributes:
        model: The current one. The new features are aligned with its features.
        max_warm_drift: The round starts from `model` if its drift score on `replay` is below this.
    """

    replay: ReplayBuffer
    model: Model
    config: TrainingConfig
    max_warm_drift: float
    force: bool
    show_progress: bool

    def run(self) -> RoundResult:
        """Raises `DataError` if the replay buffer cannot identify the variables."""
        config, previous = self.config, self.model
        dataset = stored = _drop_rare_targets(self.replay.create_dataset())
        context = TrainingContext.create(
            config.seed, config.device, config.effort, self.show_progress
        )
        # Fewer data do not make the gates close sooner, so their steps are reduced less.
        gate_context = replace(context, step_multiplier=max(config.effort, config.effort**0.5))
        inferred = self._infer_targets(stored, gate_context) if stored.needs_targets else None
        if inferred is None:
            result = run_checks(dataset, dataset.select_newest_frames(), dataset.stack)
            require_trainable(result, self.force)
        else:
            dataset = label_dataset(stored, inferred, config.variable_count)
        training, validation = dataset.split()
        sample = training.read(sample_frame_indices(training, ALIGNMENT_FRAME_COUNT))
        is_warm = (
            self.max_warm_drift > 0
            and previous.dynamics is not None
            and previous.dynamics.config["targeted"] == training.targets.any(0).tolist()
            and compute_drift_score(previous, sample[::DRIFT_STRIDE]) < self.max_warm_drift
        )
        warm_start = previous if is_warm else None
        trained = train_model(training, validation, config, context, warm_start=warm_start)
        if inferred is not None:
            trained = add_target_predictor(trained, stored, inferred, config, gate_context)
            dataset = predict_targets(trained, stored)
        model = align_model(trained, previous, sample)
        provenance = {
            "config": config.get_options(),
            "fingerprint": stored.content_hash,
            "replay_count": len(self.replay),
        }
        return RoundResult(
            model,
            ValidationSample.create(dataset, model.encode, provenance, context.curves),
            stored.targets,
            compute_drift_score(model, sample[::DRIFT_STRIDE]),
        )

    def _infer_targets(
        self, dataset: TransitionDataset, context: TrainingContext
    ) -> InferredTargets:
        """Return the targets that the actions select, in the current model's order."""
        result = run_action_checks(dataset)
        require_trainable(result, self.force)
        inferred = infer_targets(dataset, self.config, context)
        labelled = label_dataset(dataset, inferred)
        require_trainable(check_inferred_targets(replace(result, findings=()), labelled))
        return match_variables(inferred, self.model, dataset)


def find_training_dataset(replay: ReplayBuffer, model: Model) -> TransitionDataset:
    """Return the data of the model's round, unless `replay` has evicted some of them since."""
    dataset = replay.create_dataset()
    if model.evidence is None:
        return dataset
    count = model.evidence.provenance["replay_count"]
    return _drop_rare_targets(dataset.select_transitions(np.arange(len(replay)) < count))


def _drop_rare_targets(dataset: TransitionDataset) -> TransitionDataset:
    """A variable with a few stray targets must not block the others."""
    is_rare = dataset.targets.sum(0) < get_min_class_count(len(dataset.targets))
    return dataset.select_transitions(dataset.targets[:, is_rare].sum(1) == 0)
