"""Whether a block is complete: a new encoder looks in the observations for what it lacks."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from icitris_learn.config import ContrastiveConfig, ScoreConfig
from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.diagnostics.held_out.networks import fit_networks
from icitris_learn.diagnostics.held_out.rows import Rows, Sample
from icitris_learn.errors import TrainingError
from icitris_learn.model import Model
from icitris_learn.nn.linalg import compute_covariance, compute_whitening
from icitris_learn.training.checkpoint import StageRunner
from icitris_learn.training.contrastive import fit_probe
from icitris_learn.training.loop import TrainingContext, enable_training
from icitris_learn.training.representation import encode_dataset
from icitris_learn.training.scoring import Trajectory, measure_unexplained, score_latents
from icitris_learn.validation import ProbeLatents, ValidationSample, split_for_validation

logger = logging.getLogger(__name__)

MIN_EFFORT_FOR_FULL_PROBE = 0.1


def add_probe(
    evidence: ValidationSample, model: Model, dataset: TransitionDataset, context: TrainingContext
) -> ValidationSample:
    """Return `evidence`, which was created from `dataset`, with the latents of a new encoder.

    The probe has no latents if it is not needed: scalar blocks that reconstruct the observations
    can neither lack a dimension nor hold another variable's.
    """
    training, held_out = split_for_validation(dataset)
    if not len(held_out.targets) or not training.targets.any():
        return evidence
    if _is_exact(model, held_out):
        empty = (np.zeros((part.frame_count, 0), np.float32) for part in (training, held_out))
        return evidence.with_probe(ProbeLatents(next(empty), next(empty), np.zeros(0, np.int64)))
    training, held_out = training.select_newest_frames(), held_out.select_newest_frames()
    multiplier = min(1, context.step_multiplier / MIN_EFFORT_FOR_FULL_PROBE)
    context = replace(context, step_multiplier=multiplier, curves=[])
    try:
        with enable_training():
            probe = StageRunner(training, context).run(
                "probe", fit_probe, training, ContrastiveConfig()
            )
    except TrainingError as error:
        logger.warning("the verdicts' probe failed, so completeness is not tested: %s", error)
        return evidence
    held_out_latents = encode_dataset(probe.transforms, held_out, context).latents
    assignment = np.append(training.targeted, -1)[probe.assignment.tolist()]
    return evidence.with_probe(
        ProbeLatents(probe.latents.cpu().numpy(), held_out_latents.cpu().numpy(), assignment)
    )


def _is_exact(model: Model, dataset: TransitionDataset) -> bool:
    assigned = model.assignment[model.assignment >= 0]
    if len(assigned) > len(set(assigned)):
        return False
    error = measure_unexplained(model.transforms, torch.tensor(model.assignment >= 0), dataset)
    return error < ScoreConfig.max_unexplained_fraction


def measure_information(sample: Sample, is_probe: bool = False) -> list[float]:
    """Return the bits that each block gives about its target, by the learner's own score."""
    source = sample.probe if is_probe else sample.get_blocks()
    assert source is not None

    def create_trajectory(rows: Rows) -> Trajectory:
        before, after = torch.arange(2 * len(rows.past)).chunk(2)
        sampler = TransitionSampler(before, after, rows.targets[:, : sample.variable_count])
        return Trajectory(torch.cat([rows.past, rows.present]), sampler)

    trajectories = create_trajectory(source.training), create_trajectory(source.held_out)
    context = sample.context.spawn("information")  # both encoders are scored on the same rows
    return score_latents(*trajectories, source.assignment, ScoreConfig(), context)[0].tolist()


def measure_unexplained_effect(sample: Sample) -> list[float]:
    """Return how much of the probe's block each target resets, beyond the model's block.

    The probe's block may hold products with other variables. On targeted transitions the other
    blocks' previous values explain those, but no part of this variable. That regression can
    extrapolate poorly to untargeted ones, so the smaller of the two results counts.
    """
    own = sample.block_mask[: sample.variable_count]
    alone = _measure_reset(sample, torch.cat([own & False, own], 1), None)
    with_products = _measure_reset(sample, torch.cat([~own, own], 1), sample.get_targeted_rows())
    return [*map(min, alone, with_products, strict=True)]


def _measure_reset(sample: Sample, input_mask: Tensor, pools: list[Tensor] | None) -> list[float]:
    """Return the autocovariance that each target removes from the residual of the probe's block.

    It is measured along the direction of unit variance in which the training rows show the most.
    """
    probe, count = sample.probe, sample.variable_count
    assert probe is not None
    masks = probe.assignment == torch.arange(count)[:, None]
    outputs = probe.training.present * masks[:, None]
    predict = fit_networks(
        sample.context, sample.training.join_frames(), input_mask, outputs, pools
    )

    def compute_effects(rows: Rows, probe_rows: Rows) -> list[Tensor]:
        past = probe_rows.past - predict(rows.past.repeat(1, 2))
        present = probe_rows.present - predict(rows.join_frames())
        effects = []
        for block, mask in enumerate(masks):
            first, second = (r[block][:, mask] - r[block][:, mask].mean(0) for r in (past, present))
            is_targeted = rows.targets[:, block] > 0
            kept, reset = (
                first[side].T @ second[side] / side.sum().clamp(min=1)
                for side in (~is_targeted, is_targeted)
            )
            effects.append((kept - reset + (kept - reset).T) / 2)
        return effects

    results = []
    for mask, training, held_out in zip(
        masks,
        compute_effects(sample.training, probe.training),
        compute_effects(sample.held_out, probe.held_out),
        strict=True,
    ):
        if not mask.any():
            results.append(0.0)
            continue
        whitening = compute_whitening(compute_covariance(probe.training.present[:, mask]))
        direction = whitening @ torch.linalg.eigh(whitening.T @ training @ whitening)[1][:, -1]
        variance = (probe.held_out.present[:, mask] @ direction).var()
        results.append(max(0.0, float(direction @ held_out @ direction / (variance + 1e-12))))
    return results
