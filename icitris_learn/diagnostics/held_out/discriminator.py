"""The paper's discriminator test, on a model's own latents in place of the true variables."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icitris_learn.diagnostics.held_out.networks import append_log_changes, fit_networks
from icitris_learn.diagnostics.held_out.rows import Rows, Sample

HIDDEN_SIZE = 64
STEP_COUNT = 500


def measure_discriminator_accuracy(sample: Sample) -> float:
    """Return a classifier's accuracy on held-out against sampled transitions; 0.5 is best.

    Both start from the same latents, under the same targets.
    """

    def create_examples(rows: Rows) -> tuple[Tensor, Tensor]:
        sampled = sample.dynamics.step(rows.past, rows.targets > 0, sample.context.generator)
        pair = rows, rows._replace(present=sampled.clone())
        inputs = torch.cat(
            [torch.cat([append_log_changes(each), each.targets], 1) for each in pair]
        )
        return inputs, (torch.arange(len(inputs)) < len(sampled)).float()[None, :, None]

    inputs, labels = create_examples(sample.training)
    input_mask, loss = torch.ones(1, inputs.shape[1]), F.binary_cross_entropy_with_logits
    network = fit_networks(
        sample.context,
        inputs,
        input_mask,
        labels,
        loss=loss,
        step_count=STEP_COUNT,
        hidden_size=HIDDEN_SIZE,
    )
    inputs, labels = create_examples(sample.held_out)
    return ((network(inputs) > 0) == labels).float().mean().item()
