"""Runs every test on a model's held-out steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from icitris_learn.diagnostics.checks.findings import format_names
from icitris_learn.diagnostics.held_out import blocks, verdicts
from icitris_learn.diagnostics.held_out.discriminator import measure_discriminator_accuracy
from icitris_learn.diagnostics.held_out.edges import measure_edge_gains
from icitris_learn.diagnostics.held_out.probe import measure_information, measure_unexplained_effect
from icitris_learn.diagnostics.held_out.rows import BlockRows, Rows, Sample
from icitris_learn.diagnostics.held_out.unassigned import measure_unassigned_block
from icitris_learn.diagnostics.held_out.verdicts import (
    MIN_INTERVENTIONS,
    MIN_STEPS,
    EdgeVerdict,
    UnassignedVerdict,
    VariableVerdict,
    Verdicts,
)
from icitris_learn.model import Model
from icitris_learn.training.loop import TrainingContext, enable_training
from icitris_learn.validation import LatentTransitions, ValidationSample

# A variable must explain this fraction of the unassigned block's residual; more if undersampled.
MIN_EFFECT = 0.05
CHANCE_EFFECT = 10


def diagnose_model(
    model: Model, evidence: ValidationSample, restarts: Sequence[Model] = ()
) -> Verdicts:
    """The same arguments give the same verdicts, and the caller's random state stays as it is."""
    with enable_training():
        return _Suite(model, evidence, restarts).compute_verdicts()


class _Suite:
    def __init__(self, model: Model, evidence: ValidationSample, restarts: Sequence[Model]) -> None:
        assert model.dynamics is not None
        self.model, self.evidence, self.restarts = model, evidence, restarts
        # A model's mechanisms have a block for each of these variables, in this order.
        self.targeted = np.flatnonzero(model.dynamics.config["targeted"])
        self.names = [model.variable_names[i] for i in self.targeted]
        self.latents = self._encode(model)
        steps = evidence.get_training_transitions(), evidence.get_held_out_transitions(self.latents)
        training, held_out = (Rows.create(part, model.dynamics) for part in steps)
        self.probe = evidence.get_probe()
        context, count = TrainingContext.create(), len(self.targeted)
        probe_rows = self._create_probe_rows(steps)
        self.sample = Sample(training, held_out, model.dynamics, count, context, probe_rows)
        self.interventions = self.sample.get_target_masks().sum(1).tolist()
        self.has_enough_steps = len(held_out.past) >= MIN_STEPS

    def compute_verdicts(self) -> Verdicts:
        judged = self._judge_variables()
        if self.model.target_predictor is not None:
            sizes = self.sample.dynamics.block_indices.bincount().tolist()
            judged = [*map(verdicts.note_joint_targets, judged, sizes, strict=False)]
        by_name, names = {each.name: each for each in judged}, self.model.variable_names
        predictability = np.full((len(names), len(names)), np.nan)
        if self.has_enough_steps:
            matrix = blocks.measure_predictability(self.sample).numpy()
            matrix[np.less(self.interventions, MIN_INTERVENTIONS)] = np.nan
            predictability[np.ix_(self.targeted, self.targeted)] = matrix
        return Verdicts(
            tuple(by_name.get(name) or verdicts.judge_untargeted(name) for name in names),
            tuple(self._judge_edges(judged)),
            self._judge_unassigned(),
            measure_discriminator_accuracy(self.sample) if self.has_enough_steps else None,
            len(self.sample.held_out.past),
            len(self.restarts),
            predictability,
        )

    def _create_probe_rows(
        self, steps: tuple[LatentTransitions, LatentTransitions]
    ) -> BlockRows | None:
        assert self.model.dynamics is not None
        if self.probe is None or not len(self.probe.assignment):
            return None
        identity = torch.eye(len(self.probe.assignment))
        training, held_out = (
            Rows.create(part._replace(latents=latents), self.model.dynamics, identity)
            for part, latents in zip(steps, self.probe[:2], strict=True)
        )
        is_own = np.vstack(
            [self.targeted[:, None] == self.probe.assignment, np.ones(len(identity))]
        )
        return BlockRows(training, held_out, torch.tensor(is_own.argmax(0)))

    def _encode(self, model: Model) -> np.ndarray:
        chunks = self.evidence.iterate_frames(
            self.model.observation_shape, self.model.observation_dtype
        )
        empty = np.empty((0, len(model.assignment)), np.float32)
        return np.concatenate([empty, *map(model.encode, chunks)])

    def _judge_variables(self) -> list[VariableVerdict]:
        if not self.has_enough_steps:
            return self._judge_metrics({})
        metrics = self._measure_variables()
        is_doubtful = [each.status == "doubtful" for each in self._judge_metrics(metrics)]
        metrics["dependence"] = blocks.measure_dependence(self.sample, is_doubtful)
        return self._judge_metrics(metrics)

    def _judge_metrics(self, metrics: dict[str, list[float]]) -> list[VariableVerdict]:
        def judge_block(block: int) -> VariableVerdict:
            name, count = self.names[block], self.interventions[block]
            if not metrics or count < MIN_INTERVENTIONS:
                return verdicts.judge_undersampled(name, count)
            values: dict[str, Any] = {key: column[block] for key, column in metrics.items()}
            measured = VariableVerdict(name, "untested", "", count, **values)
            return verdicts.judge_variable(measured, is_probed=self.probe is not None)

        return [*map(judge_block, range(len(self.names)))]

    def _measure_variables(self) -> dict[str, list[float]]:
        """Return each block's value for the fields of `VariableVerdict` that can be measured."""
        metrics = {
            "target_auc": blocks.measure_target_auc(self.sample),
            "leakage": blocks.measure_leakage(self.sample),
            "information": measure_information(self.sample),
        }
        if self.sample.probe:
            metrics["probe_information"] = measure_information(self.sample, is_probe=True)
            metrics["unexplained_effect"] = measure_unexplained_effect(self.sample)
        if self.restarts:
            metrics["agreement"] = self._measure_agreement()
        return metrics

    def _measure_agreement(self) -> list[float]:
        def get_latent_mask(model: Model) -> torch.Tensor:
            return torch.tensor(self.targeted[:, None] == model.assignment)

        fractions = [
            blocks.measure_agreement(
                torch.tensor(self.latents),
                torch.tensor(self._encode(other)),
                get_latent_mask(self.model),
                get_latent_mask(other),
                self.sample.context,
            )
            for other in self.restarts
        ]
        return np.median(fractions, 0).tolist()

    def _encode_actions(self) -> list[torch.Tensor] | None:
        """Return the training and the held-out action features, if the mechanisms take them."""
        encoder, actions = self.model.action_encoder, self.evidence.get_actions()
        if encoder is None or actions is None or not self.sample.dynamics.config["action_size"]:
            return None
        return [
            encoder.get_mechanism_inputs(encoder.encode(rows, len(rows), allow_unknown=True))
            for rows in actions
        ]

    def _judge_edges(self, judged: list[VariableVerdict]) -> Iterator[EdgeVerdict]:
        gains = (
            measure_edge_gains(self.sample, self._encode_actions())
            if self.has_enough_steps
            else None
        )
        for kind, matrix, offset in (
            ("instant", self.model.instant_strengths, len(self.sample.block_mask)),
            ("temporal", self.model.temporal_strengths, 0),
        ):
            strengths = matrix[np.ix_(self.targeted, self.targeted)]
            for i, j in np.argwhere(strengths > 0):
                strength, gain, confidence = float(strengths[i, j]), None, 0.5
                if gains is not None:
                    gain, error = (part[j, offset + i].item() for part in gains)
                    confidence = verdicts.compute_edge_confidence(
                        strength, gain, error, judged[i], judged[j]
                    )
                yield EdgeVerdict(self.names[i], self.names[j], kind, strength, gain, confidence)

    def _judge_unassigned(self) -> UnassignedVerdict:
        if len(self.sample.block_mask) == len(self.names):
            return UnassignedVerdict("It is empty: every latent belongs to a variable.")
        if max(self.interventions) < MIN_INTERVENTIONS or not self.has_enough_steps:
            return UnassignedVerdict("There are too few held-out steps to tell what causes it.")
        free_direction_count, effects = measure_unassigned_block(self.sample)
        if not free_direction_count:
            return UnassignedVerdict(
                "Its latents are almost exact functions of the targeted variables, as when sensors "
                "overlap. They hold no variable of their own, and do no harm."
            )
        parents = tuple(
            name
            for name, effect, count in zip(self.names, effects, self.interventions, strict=True)
            if count >= MIN_INTERVENTIONS and effect > MIN_EFFECT + CHANCE_EFFECT / count
        )
        if not parents:
            return UnassignedVerdict(
                "It holds something of its own, which no intervention moves within the step. That "
                "agrees with the method's assumptions."
            )
        return UnassignedVerdict(
            f"It seems to be a child of {format_names(parents)}: it follows their "
            "interventions within the same step. "
            "The method assumes that what is never targeted has no such cause, so "
            "the block may be mixed with them, and edges through it may look direct. Intervene on "
            "what it holds as well, if you can.",
            parents,
        )
