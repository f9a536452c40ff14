"""Targets before `train_model`, and their predictor after it."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from icitris_envs.store.files import write_file
from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset
from icitris_learn.model import Model
from icitris_learn.nn.actions import ActionEncoder, flatten_actions
from icitris_learn.nn.exported import ExportedEncoder
from icitris_learn.nn.transforms import Transform
from icitris_learn.target_inference.components import ComponentTrainer, fit_gated_encoder
from icitris_learn.target_inference.gates import (
    ActionFeatures,
    InferredTargets,
    find_variables,
    fit_predictor,
)
from icitris_learn.training.checkpoint import CorruptCheckpointError, StageRunner
from icitris_learn.training.loop import TrainingContext, enable_training
from icitris_learn.training.user_encoder import embed_dataset

CHECKPOINT_FILE = "targets.safetensors"
MIN_STEP_MULTIPLIER = 0.3  # with fewer steps no gate closes, as if no action intervened
COMPONENTS_PER_VARIABLE = 2
MIN_MATCHING_F1 = 0.3


def infer_targets(
    dataset: TransitionDataset,
    config: TrainingConfig,
    context: TrainingContext,
    *,
    encoder: ExportedEncoder | None = None,
    checkpoint_directory: Path | None = None,
    shared_transforms: Sequence[Transform] = (),
) -> InferredTargets:
    """Return the targets of the actions in `dataset`, on the CPU. Arguments are `train_model`'s."""
    path = checkpoint_directory and checkpoint_directory / CHECKPOINT_FILE
    if path and path.exists():
        try:
            return InferredTargets(**safetensors.torch.load(path.read_bytes()))
        except SafetensorError, TypeError:
            raise CorruptCheckpointError(f"{path} is corrupt; train in a new directory") from None
    with enable_training():
        if encoder is not None:
            dataset = embed_dataset(deepcopy(encoder).to(context.device), dataset, context)
        if not shared_transforms:
            dataset = dataset.select_newest_frames()
        stages = StageRunner(dataset, _limit_step_multiplier(context))
        result = stages.run("targets", _run_inference, dataset, shared_transforms, config)
    tensors = {name: values.cpu().contiguous() for name, values in result._asdict().items()}
    if path:
        path.parent.mkdir(exist_ok=True)
        write_file(path, safetensors.torch.save(tensors))
    return InferredTargets(**tensors)


def _run_inference(
    dataset: TransitionDataset,
    shared_transforms: Sequence[Transform],
    config: TrainingConfig,
    context: TrainingContext,
) -> InferredTargets:
    stage, (action_encoder, get_features) = config.stages.targets, _encode_actions(dataset, context)
    count = max(stage.component_count, COMPONENTS_PER_VARIABLE * (config.variable_count or 0))
    prior, features = fit_gated_encoder(
        dataset, action_encoder, shared_transforms, count, config, context
    )
    trainer = ComponentTrainer(prior, features, dataset, action_encoder, stage, context)
    return find_variables(trainer, get_features, config.variable_count, stage, context)


def label_dataset(
    dataset: TransitionDataset, inferred: InferredTargets, variable_count: int | None = None
) -> TransitionDataset:
    """Return the dataset with targets. Variables other than the inferred ones have none."""
    names = create_variable_names(variable_count or len(inferred.variables))
    targets = np.zeros((len(inferred.targets), len(names)), bool)
    targets[:, inferred.variables.tolist()] = inferred.targets.numpy()
    return replace(dataset, targets=targets, variable_names=names)


def create_variable_names(count: int) -> tuple[str, ...]:
    return tuple(f"v{index}" for index in range(count))


def match_variables(
    inferred: InferredTargets, model: Model, dataset: TransitionDataset
) -> InferredTargets:
    """Give each variable the index of the one in an earlier `model` whose targets it shares.

    A new variable takes an index that was empty, before that of a variable that is lost.
    """
    if model.target_predictor is None:
        return inferred
    old, new = predict_targets(model, dataset).targets.astype("f"), inferred.targets.numpy().T
    scores = 2 * (new @ old) / (new.sum(1, keepdims=True) + old.sum(0) + 1)
    scores[:, ~old.any(0)] = MIN_MATCHING_F1
    return inferred._replace(variables=torch.tensor(linear_sum_assignment(-scores)[1]))


def add_target_predictor(
    model: Model,
    dataset: TransitionDataset,
    inferred: InferredTargets,
    config: TrainingConfig,
    context: TrainingContext,
) -> Model:
    """Return `model` with a predictor of the `inferred` targets, from actions and its latents."""
    uses_state = inferred.uses_state.tolist()
    states = _encode_past(model, dataset, any(uses_state)).to(context.device)
    action_encoder, get_features = _encode_actions(dataset, context)
    steps, log_ratios = torch.arange(len(states), device=context.device), inferred.log_ratios
    optimizer = config.stages.targets.gates.scale_steps(2 if any(uses_state) else 1)
    arguments = get_features, states, log_ratios.to(context.device), uses_state, steps, optimizer
    with enable_training():
        stages = StageRunner(dataset, _limit_step_multiplier(context))
        predictor = stages.run("predictor", fit_predictor, *arguments)
    predictor.config["variables"] = inferred.variables.tolist()
    return replace(model, action_encoder=action_encoder.cpu(), target_predictor=predictor.cpu())


def predict_targets(model: Model, dataset: TransitionDataset) -> TransitionDataset:
    """Return the dataset with the targets that `model` infers from its actions."""
    assert model.target_predictor is not None
    assert model.action_encoder is not None
    states = _encode_past(model, dataset, any(model.target_predictor.config["uses_state"]))
    count, actions = len(model.variable_names), np.asarray(dataset.actions)
    chunks = [np.zeros((0, count), bool)]
    for start in range(0, len(states), 2**16):
        rows = slice(start, start + 2**16)
        features = model.action_encoder.encode(actions[rows], len(states[rows]), allow_unknown=True)
        probabilities = model.target_predictor.predict_probabilities(features, states[rows], count)
        chunks.append(probabilities.numpy() > 0.5)
    return replace(dataset, targets=np.concatenate(chunks), variable_names=model.variable_names)


def _encode_past(model: Model, dataset: TransitionDataset, is_needed: bool) -> Tensor:
    """Return the mechanisms' latents before each transition; no columns unless `is_needed`."""
    if not (is_needed and len(dataset.before)):
        return torch.zeros(len(dataset.before), 0)
    assert model.dynamics is not None
    latents = np.concatenate([*map(model.encode, dataset.iterate_frames())])
    return torch.from_numpy(latents[dataset.before]) @ model.dynamics.entry


def _encode_actions(
    dataset: TransitionDataset, context: TrainingContext
) -> tuple[ActionEncoder, ActionFeatures]:
    assert dataset.actions is not None
    encoder = ActionEncoder.from_actions(dataset.actions).to(context.device)
    rows = flatten_actions(dataset.actions).to(context.device)
    return encoder, lambda steps: encoder(rows[steps])


def _limit_step_multiplier(context: TrainingContext) -> TrainingContext:
    return replace(context, step_multiplier=max(context.step_multiplier, MIN_STEP_MULTIPLIER))
