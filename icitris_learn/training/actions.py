"""An agent's own actions beside labelled targets, as further parents of the mechanisms."""

from copy import copy, deepcopy

import numpy as np
import torch
from torch import Tensor

from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.nn.actions import ActionEncoder, flatten_actions
from icitris_learn.nn.linalg import predict_linear
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.representation import Representation

SAMPLE_SIZE = 20_000
MAX_FEATURE_COUNT = 512
MAX_TARGET_R2 = 0.1
MIN_EFFECT_R2 = 0.01


def condition_on_actions(
    representation: Representation,
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    context: TrainingContext,
) -> tuple[TransitionSampler, ActionEncoder | None]:
    """Return a sampler with action features and their encoder, if the actions move a variable.

    Actions that select the targets are left out: all else that they tell comes from the policy's
    view of the state, and would hide edges.
    """
    if dataset.actions is None or not np.isfinite(dataset.actions).all():
        return sampler, None
    encoder = ActionEncoder.from_actions(dataset.actions).to(context.device)
    if encoder.plain_count > MAX_FEATURE_COUNT:
        return sampler, None
    rows = flatten_actions(dataset.actions).to(context.device)
    conditioned = copy(sampler)
    conditioned.encode_actions = lambda steps: encoder.get_mechanism_inputs(encoder(rows[steps]))
    steps = context.permute_indices(len(sampler))[:SAMPLE_SIZE]
    features, targets = conditioned.encode_actions(steps), sampler.targets[steps]
    if _measure_r2(features[:, :0], features, targets) > MAX_TARGET_R2:
        return sampler, None
    past, present = (representation.latents[x[steps]] for x in (sampler.before, sampler.after))
    block_targets = sampler.get_block_targets(steps, len(representation.order_matrix))
    for block, is_untargeted in enumerate(block_targets.T == 0):
        outputs = present[is_untargeted][:, representation.assignment == block]
        inputs, actions = torch.cat([past, targets], 1)[is_untargeted], features[is_untargeted]
        # An action's effect may change sign with the state, as a turn's does on a ring.
        own = past[is_untargeted][:, representation.assignment == block]
        products = (actions[:, :, None] * own[:, None]).flatten(1)
        if _measure_r2(inputs, torch.cat([actions, products], 1), outputs) > MIN_EFFECT_R2:
            return conditioned, deepcopy(encoder).cpu()
    return sampler, None


def _measure_r2(inputs: Tensor, additional: Tensor, outputs: Tensor) -> float:
    """Return the largest held-out fraction of a residual that `additional` inputs explain."""
    errors, outputs = [], outputs.double()
    for columns in (inputs.double(), torch.cat([inputs, additional], 1).double()):
        predictions = predict_linear(columns[::2], outputs[::2], columns[1::2])
        errors.append((predictions - outputs[1::2]).square().mean(0) + 1e-6)
    return float((1 - errors[1] / errors[0]).max())
