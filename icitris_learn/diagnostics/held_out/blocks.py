"""Tests of each variable's block. Every function gives one value for each."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.diagnostics.held_out.networks import (
    append_log_changes,
    compute_auc,
    compute_explained_fraction,
    fit_networks,
)
from icitris_learn.diagnostics.held_out.rows import Sample
from icitris_learn.nn.linalg import compute_second_moment, compute_whitening
from icitris_learn.training.loop import TrainingContext

WHITENING_RIDGE = 0.02  # of a standardized latent's variance


def measure_dependence(sample: Sample, is_excluded: Sequence[bool]) -> list[float]:
    """The fraction of a targeted block's variance that the past and its non-descendants predict.

    A perfect intervention leaves none, so about this fraction belongs to other variables.
    The present of an excluded variable is no predictor, since its block may hold this variable.
    """
    own = sample.block_mask[: sample.variable_count]
    excluded = F.pad(torch.tensor(is_excluded), (0, len(sample.block_mask) - len(own)))
    upstream = sample.get_latent_mask(~sample.get_descendants() & ~excluded)[
        : sample.variable_count
    ]
    input_mask, outputs = F.pad(upstream, (own.shape[1], 0), value=True), sample.training.present
    networks = fit_networks(
        sample.context,
        sample.training.join_frames(),
        input_mask,
        outputs * own[:, None],
        sample.get_targeted_rows(),
    )
    predictions, values = networks(sample.held_out.join_frames()), sample.held_out.present
    return [
        compute_explained_fraction(
            prediction[is_targeted][:, columns], values[is_targeted][:, columns]
        )
        for prediction, is_targeted, columns in zip(
            predictions, sample.get_target_masks(), own, strict=True
        )
    ]


def measure_leakage(sample: Sample) -> list[float]:
    """The fraction of the previous frame that a targeted block predicts, in the worst direction.

    A perfect intervention leaves none. Clean latents do not dilute it, as they do an
    average. The probe's latents stand for the variables that the model has missed.
    """
    sources = [sample.get_blocks(), *([sample.probe] if sample.probe else [])]
    past = torch.cat([source.training.past for source in sources], 1)
    held_out_past = torch.cat([source.held_out.past for source in sources], 1)
    count, pools = sample.variable_count, sample.get_targeted_rows()
    inputs, outputs = sample.training.present, past.expand(count, -1, -1)
    predict = fit_networks(sample.context, inputs, sample.block_mask[:count], outputs, pools)
    predictions, held_out_predictions = predict(inputs), predict(sample.held_out.present)
    results = []
    for block, (rows, mask) in enumerate(zip(pools, sample.get_target_masks(), strict=True)):
        centered = past[rows] - past[rows].mean(0)
        ridge = WHITENING_RIDGE * torch.eye(past.shape[1])
        whitening = compute_whitening(compute_second_moment(centered) + ridge)
        cross = whitening.T @ centered.T @ predictions[block, rows] @ whitening
        direction = whitening @ torch.linalg.eigh(cross + cross.T).eigenvectors[:, -1:]
        actual, expected = held_out_predictions[block, mask], held_out_past[mask]
        results.append(compute_explained_fraction(actual @ direction, expected @ direction))
    return results


def measure_predictability(sample: Sample) -> Tensor:
    """Return (K, K), at [i, j] the R² of block i from block j alone while i is targeted."""
    count, training = sample.variable_count, sample.training
    masks = sample.block_mask[:count]
    is_fitted = sample.get_latent_mask(training.targets)
    outputs = torch.cat([training.present, is_fitted], 1).expand(count, -1, -1)

    def compute_loss(predictions: Tensor, batch: Tensor) -> Tensor:
        expected, weights = batch.chunk(2, 2)
        return ((predictions[..., : expected.shape[2]] - expected).square() * weights).mean()

    rows = is_fitted.any(1).nonzero()[:, 0] if is_fitted.any() else torch.arange(len(is_fitted))
    predict = fit_networks(
        sample.context, training.present, masks, outputs, [rows] * count, compute_loss
    )
    values = sample.held_out.present
    predictions = predict(values)[..., : values.shape[1]]
    matrix = [
        [compute_explained_fraction(p[mask][:, own], values[mask][:, own]) for p in predictions]
        for mask, own in zip(sample.get_target_masks(), masks, strict=True)
    ]
    return torch.tensor(matrix).fill_diagonal_(torch.nan)


def measure_target_auc(sample: Sample) -> list[float]:
    """The AUC of each target, from its block, its parents and the past; 0.5 is chance.

    An agent's targets can be predicted from the past alone. Then the AUC is rescaled, so that
    0.5 is what the past achieves.
    """
    count, own = sample.variable_count, sample.block_mask[: sample.variable_count]
    family = own | sample.get_latent_mask(sample.get_instant_graph().T)[:count]
    present = torch.cat([family, own], 1)
    input_mask = F.pad(torch.cat([present, present & False]), (own.shape[1], 0), value=True)
    labels = sample.training.targets.T[:count, :, None].repeat(2, 1, 1)
    loss = F.binary_cross_entropy_with_logits
    networks = fit_networks(
        sample.context, append_log_changes(sample.training), input_mask, labels, loss=loss
    )
    scores = networks(append_log_changes(sample.held_out))[..., 0]
    errors = 1 - torch.tensor(
        [*map(compute_auc, scores, sample.get_target_masks().repeat(2, 1), strict=True)]
    )
    return (1 - 0.5 * errors[:count] / errors[count:].clamp(1e-3, 0.5)).clamp(min=0).tolist()


def measure_agreement(
    latents: Tensor, others: Tensor, own: Tensor, other_own: Tensor, context: TrainingContext
) -> list[float]:
    """The fraction of each block's variance that the same block of another model predicts.

    Args:
        latents: (N, M) for some frames, of which the first half is learned from.
        others: (N, M') the other model's.
        own: (K, M) bool, the latents of each variable.
        other_own: (K, M').
    """
    half = len(latents) // 2
    networks = fit_networks(context, others[:half], other_own, latents[:half] * own[:, None])
    return [
        compute_explained_fraction(prediction[:, columns], latents[half:, columns])
        for prediction, columns in zip(networks(others[half:]), own, strict=True)
    ]
