"""Whether the unassigned block is a child of a targeted variable, which the paper rules out."""

from typing import NamedTuple

import torch

from icitris_learn.diagnostics.held_out.networks import compute_explained_fraction, fit_networks
from icitris_learn.diagnostics.held_out.rows import Sample

# Of a standardized latent's variance. A direction with less of its own is a function of the others.
MIN_OWN_VARIANCE = 0.05
STEP_COUNT = 500


class Unassigned(NamedTuple):
    """What the unassigned block holds.

    Attributes:
        free_direction_count: The directions that the targeted variables do not determine.
        effects: For each variable, the fraction of those directions' forecast error that it
            explains while it is targeted, at most over the directions.
    """

    free_direction_count: int
    effects: list[float]


def measure_unassigned_block(sample: Sample) -> Unassigned:
    """A targeted variable is exogenous, so a dependence within the transition is its effect."""
    count, training, held_out = sample.variable_count, sample.training, sample.held_out
    own = sample.block_mask[count]
    fitted = fit_networks(
        sample.context,
        training.present,
        ~own[None],
        training.present[None, :, own],
        step_count=STEP_COUNT,
    )
    residuals = held_out.present[:, own] - fitted(held_out.present)[0]
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
    axes = axes[:, variances > MIN_OWN_VARIANCE]
    if not axes.shape[1]:
        return Unassigned(0, [0.0] * count)
    values = [rows.present[:, own] @ axes for rows in (training, held_out)]
    forecast = fit_networks(
        sample.context,
        training.past,
        torch.ones(1, len(own)),
        values[0][None],
        step_count=STEP_COUNT,
    )
    training_errors, held_out_errors = (
        v - forecast(rows.past)[0] for v, rows in zip(values, sample[:2], strict=True)
    )
    input_mask = torch.cat([sample.block_mask[:count]] * 2, 1)
    outputs = (training_errors / training_errors.std(0)).expand(count, -1, -1)
    predictions = fit_networks(
        sample.context, training.join_frames(), input_mask, outputs, sample.get_targeted_rows()
    )(held_out.join_frames())
    return Unassigned(
        axes.shape[1],
        [
            max(
                map(
                    compute_explained_fraction,
                    prediction[is_targeted].split(1, 1),
                    held_out_errors[is_targeted].split(1, 1),
                    strict=True,
                )
            )
            for prediction, is_targeted in zip(predictions, sample.get_target_masks(), strict=True)
        ],
    )
