"""The stages of training, in order. docs/method.md explains them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icitris_learn.config import ContrastiveConfig, ScoreConfig, TrainingConfig
from icitris_learn.data import TransitionDataset, TransitionSampler, is_image
from icitris_learn.errors import TrainingError
from icitris_learn.model import Model
from icitris_learn.nn.exported import ExportedEncoder
from icitris_learn.nn.transforms import Affine, Transform
from icitris_learn.outliers import drop_outliers
from icitris_learn.training.actions import condition_on_actions
from icitris_learn.training.blocks import (
    fit_baseline_block_representation,
    fit_block_representation,
)
from icitris_learn.training.checkpoint import StageRunner
from icitris_learn.training.contrastive import (
    DiscoveryInputs,
    InitialEncoder,
    discover_blocks,
    limit_transitions,
    prepare_discovery,
    refine_blocks,
    run_discovery,
)
from icitris_learn.training.dynamics import fit_dynamics
from icitris_learn.training.features import (
    LowRankError,
    compress_features,
    fit_pca_features,
    fit_wide_features,
    needs_equalization,
)
from icitris_learn.training.flow import fit_baseline_flow_representation, fit_flow_representation
from icitris_learn.training.foreground import (
    fit_crop_encoder,
    fit_foreground_representation,
    has_object_crops,
)
from icitris_learn.training.graphs import fit_graphs
from icitris_learn.training.linear import fit_linear_representation
from icitris_learn.training.loop import TrainingContext, enable_training
from icitris_learn.training.paper import (
    fit_paper_features,
    fit_paper_flow_representation,
    fit_paper_vae_representation,
)
from icitris_learn.training.representation import Encoding, Representation, encode_dataset
from icitris_learn.training.scoring import (
    BlockScores,
    is_better,
    is_conclusive,
    is_promising,
    score_blocks,
)
from icitris_learn.training.stacks import extend_to_stacks, get_frame_model
from icitris_learn.training.subspaces import find_residual_directions
from icitris_learn.training.user_encoder import embed_dataset, fit_linear_decoder
from icitris_learn.training.warm_start import (
    can_continue_features,
    continue_features,
    copy_contrastive_encoder,
)
from icitris_learn.training.worker import call_in_worker
from icitris_learn.validation import Curve

logger = logging.getLogger(__name__)

MAX_LOW_RANK_PER_VARIABLE = 6


def train_model(
    dataset: TransitionDataset,
    validation: TransitionDataset,
    config: TrainingConfig,
    context: TrainingContext,
    *,
    encoder: ExportedEncoder | None = None,
    checkpoint_directory: Path | None = None,
    shared_transforms: Sequence[Transform] = (),
    warm_start: Model | None = None,
) -> Model:
    """Return a model on the CPU. The loss curves are appended to `context.curves`.

    Args:
        dataset: The transitions to train on.
        validation: Held-out transitions, which choose among representations. It may be empty.
        encoder: The user's module that `config.encoder` identifies. Training sees its features.
        config: The method and the hyperparameters of each stage.
        context: Each stage is seeded by its initial seed and the stage's name.
        checkpoint_directory: Finished stages are saved there, and loaded instead of repeated.
        shared_transforms: The front end that `config.front_end` identifies, if any.
        warm_start: An earlier model with the same targeted variables, whose encoder trains on.
    """
    dataset, validation = drop_outliers(dataset), drop_outliers(validation)
    targeted, variable_count = dataset.targeted, len(dataset.variable_names)
    observations, prefix = dataset, list[Transform]()
    with enable_training():
        if encoder is not None:
            encoder = deepcopy(encoder).to(context.device)
            dataset, validation = (
                embed_dataset(encoder, d, context) for d in (dataset, validation)
            )
            fit_linear_decoder(encoder, observations, dataset, context)
            prefix.append(encoder)
        validation = validation if len(validation.targets) else dataset
        stages = StageRunner(dataset, context, checkpoint_directory)
        sampler = dataset.create_sampler(targeted, context.device)
        select = partial(
            select_representation,
            sampler=sampler,
            config=config,
            shared_transforms=shared_transforms,
        )
        static = None
        if dataset.stack > 1 and config.is_default_learner and not shared_transforms:
            directory = checkpoint_directory and checkpoint_directory / "frames"
            newest = StageRunner(dataset.select_newest_frames(), context, directory)
            frame_model, warm_start = get_frame_model(warm_start), None
            with suppress(LowRankError):  # then only whole stacks give each variable a latent
                static = select(newest, validation.select_newest_frames(), frame_model)
        if static is None:
            representation = select(stages, validation, warm_start)
        else:
            representation = stages.run("stack", extend_to_stacks, static, dataset, sampler, config)
        arguments: tuple[Any, ...] = representation, dataset, sampler
        sampler, action_encoder = stages.run("actions", condition_on_actions, *arguments)
        graphs = stages.run("graphs", fit_graphs, representation, sampler, config)
        is_targeted = dataset.targets.any(0).tolist()
        arguments = representation, graphs, is_targeted, sampler, config.stages.dynamics
        dynamics = stages.run("dynamics", fit_dynamics, *arguments)
        transforms = tuple(
            deepcopy(t).cpu().requires_grad_(False) for t in (*prefix, *representation.transforms)
        )
    instant_strengths, temporal_strengths = graphs.get_strengths(targeted, variable_count)
    return Model(
        transforms,
        observations.observation_shape,
        observations.observation_dtype,
        dataset.variable_names,
        np.append(targeted, -1)[representation.assignment.tolist()],
        instant_strengths,
        temporal_strengths,
        dynamics,
        observations.observation_names,
        observations.stack,
        options=config.get_changed_options(),
        action_encoder=action_encoder,
        shared_depth=len(prefix) + representation.shared_depth,
        peak_range=observations.measure_peak_range(),
    )


def select_representation(
    stages: StageRunner,
    validation: TransitionDataset,
    warm_start: Model | None,
    sampler: TransitionSampler,
    config: TrainingConfig,
    shared_transforms: Sequence[Transform],
) -> Representation:
    """Return the better of two starts, by their held-out scores.

    Training stops as soon as the scores settle the choice, so easy data finish sooner, and sensors
    first try the linear start. Baselines and the paper's parts have the reconstruction start only.
    """
    dataset, is_default = stages.dataset, config.is_default_learner
    if is_default and needs_equalization(dataset, config) and not shared_transforms:
        linear = stages.run("linear", fit_linear_representation, dataset, sampler, config)
        if linear is not None:
            return linear
    if config.get_parts().vae:
        return stages.run("variables", fit_paper_vae_representation, dataset, sampler, config)
    is_compressed = True
    if shared_transforms:
        transforms = [deepcopy(t).to(stages.context.device) for t in shared_transforms]
        features = encode_dataset(transforms, dataset, stages.context).mark_shared()
    elif warm_start is not None and can_continue_features(warm_start):
        features = stages.run("features", continue_features, warm_start, dataset, sampler, config)
    else:
        features = stages.run("inputs", fit_input_features, dataset, sampler, config)
        is_compressed = False
    stage, score_config = config.stages.contrastive, config.stages.score
    arguments = dataset, sampler, config, stages, is_compressed
    if not is_default or config.effort < stage.min_effort:
        return fit_reconstruction_start(features, *arguments)

    def score(
        name: str, candidate: Representation, source: TransitionDataset, options: ScoreConfig
    ) -> BlockScores:
        context = replace(stages.context.spawn("score"), show_progress=False)
        scores = score_blocks(candidate, source, validation, options, context)
        logger.info("%s: %s", name, scores)
        return scores

    subset = limit_transitions(dataset, stage.discovery_transition_count)
    subset_stages = replace(stages, dataset=subset)
    initial = copy_contrastive_encoder(warm_start, stages.context) if warm_start else None
    with ExitStack() as stack:
        discover: Callable[..., Representation]
        if _benefits_from_worker(features, dataset, stages):
            discover = stack.enter_context(
                _start_discovery(subset_stages, shared_transforms, stage, initial)
            )
        else:
            discover = partial(discover_blocks, subset, shared_transforms, stage, initial=initial)
        incumbent = fit_reconstruction_start(features, *arguments)
        del features
        incumbent_scores = score("reconstruction", incumbent, dataset, score_config)
        if is_conclusive(incumbent_scores, score_config):
            return incumbent
        try:
            rough = subset_stages.run("discovery", discover)
            stack.close()  # the refinement gets all threads
            # Before the refinement's denoiser, a ring's radius still predicts other variables.
            forward_config = replace(score_config, backward_weight=0)
            rough_scores = score("discovery", rough, subset, forward_config)
            if not is_promising(rough_scores, incumbent_scores, score_config):
                return incumbent
            refined = stages.run("refinement", refine_blocks, rough, dataset, stage)
            refined_scores = score("refinement", refined, dataset, score_config)
        except TrainingError as error:
            logger.warning("the contrastive start failed, so the other one is kept: %s", error)
            return incumbent
    return refined if is_better(refined_scores, incumbent_scores, score_config) else incumbent


def _benefits_from_worker(
    features: Encoding, dataset: TransitionDataset, stages: StageRunner
) -> bool:
    """Return whether a core would be idle, and discovery is likely to be needed.

    This affects the schedule alone. The foreground stage uses all threads itself, and images of
    low rank are usually reconstructed exactly.
    """
    max_low_rank = MAX_LOW_RANK_PER_VARIABLE * len(dataset.targeted)
    return (
        stages.context.device.type == "cpu"
        and torch.get_num_threads() > 1
        and not stages.has_checkpoint("discovery")
        and not has_object_crops(features)
        and not (is_image(dataset.observation_shape) and features.latent_count <= max_low_rank)
    )


@contextmanager
def _start_discovery(
    stages: StageRunner,
    shared_transforms: Sequence[Transform],
    config: ContrastiveConfig,
    initial: InitialEncoder | None = None,
) -> Iterator[Callable[[TrainingContext], Representation]]:
    """Yield a stage that waits for the worker's result."""
    context = replace(stages.context.spawn("discovery"), show_progress=False)
    with call_in_worker(
        _discover_with_curves,
        prepare_discovery(stages.dataset, shared_transforms, config, context, initial),
        config,
        context,
    ) as future:

        def wait_for_result(stage_context: TrainingContext) -> Representation:
            rough, curves = future.result()
            stage_context.curves.extend(curves)
            return rough

        yield wait_for_result


def _discover_with_curves(
    prepared: DiscoveryInputs, config: ContrastiveConfig, context: TrainingContext
) -> tuple[Representation, list[Curve]]:
    return run_discovery(prepared, config, context), context.curves


def fit_reconstruction_start(
    features: Encoding,
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    stages: StageRunner,
    is_compressed: bool,
) -> Representation:
    """Choose a representation stage from the paper's parts and from the kind of `features`."""
    method, parts = config.get_method(), config.get_parts()
    if not (is_compressed or parts.convolutions or has_object_crops(features)):
        features = stages.run("features", compress_components, features, dataset, sampler, config)
    if has_object_crops(features) and method.is_baseline:
        features = stages.run("wide", fit_wide_features, features, sampler, config.stages.features)
    elif has_object_crops(features):
        foreground = stages.run(
            "foreground", fit_foreground_representation, features, sampler, config
        )
        if foreground and len(dataset.targeted) < len(dataset.variable_names):
            logger.warning(
                "with one foreground object, a variable that is never targeted gets no latents"
            )
        if foreground and not parts.flow:
            return foreground
        features = foreground or stages.run(
            "fallback", fit_reconstruction_features, dataset, sampler, config
        )
    if parts.flow:
        return stages.run("variables", fit_paper_flow_representation, features, sampler, config)
    return stages.run("variables", fit_reconstruction_representation, features, sampler, config)


def fit_input_features(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Encoding:
    """Return principal components, object crops or the latents of the paper's autoencoder."""
    parts, shape = config.get_parts(), dataset.observation_shape
    if parts.convolutions:
        return fit_paper_features(dataset, sampler, config, context).mark_shared()
    if dataset.stack == 1 and (
        encoder := fit_crop_encoder(dataset.read, dataset.frame_count, shape, context)
    ):
        return encode_dataset([encoder], dataset, context)
    return fit_pca_features(dataset, sampler, config, context)


def fit_reconstruction_features(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Encoding:
    components = fit_pca_features(dataset, sampler, config, context)
    return compress_components(components, dataset, sampler, config, context)


def compress_components(
    components: Encoding,
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Encoding:
    is_equalized, stage = needs_equalization(dataset, config), config.stages.features
    return compress_features(components, sampler, is_equalized, stage, context).mark_shared()


def fit_reconstruction_representation(
    features: Encoding,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Representation:
    """Train a flow on compact features, or a VAE on wide ones, under the method's prior."""
    method, arguments = config.get_method(), (features, sampler, config, context)
    spare_count = features.latent_count - sampler.variable_count
    is_wide = spare_count > config.stages.features.max_spare_latents
    if not method.is_baseline:
        if is_wide:
            return fit_block_representation(*arguments)
        return fit_flow_representation(*arguments)
    fit = fit_baseline_block_representation if is_wide else fit_baseline_flow_representation
    representation = fit(*arguments)
    if method.has_blocks:
        return representation
    # An iVAE's latents have no blocks, so each joins the target under which it changes most.
    permutation, assignment = find_residual_directions(
        representation.latents, sampler, rotate=False
    )
    return representation.append(Affine.from_matrix(permutation)).assign_blocks(assignment)
