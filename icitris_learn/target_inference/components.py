"""The contrastive likelihood of a transition, split into components that actions switch off.

In log p(x' | x, I), the past enters through one term for each variable, and an intervention removes
that term alone. Each term is a sum of products u(x') g(x) with the common factor 1 - I_k. So a sum
of R products, each with a gate of its own, has the targets as its gates. u is free to subtract a
variable's instantaneous parents, so neither a causal order nor blocks are needed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.config import TargetConfig, TrainingConfig
from icitris_learn.data import TransitionDataset, TransitionSampler, is_image, split_windows
from icitris_learn.nn.actions import ActionEncoder, QuadraticMLP, TargetPredictor, flatten_actions
from icitris_learn.nn.layers import MLP, BatchedLinear
from icitris_learn.nn.linalg import compute_covariance
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.nn.transforms import Transform, apply_in_chunks
from icitris_learn.outliers import drop_outliers
from icitris_learn.training.contrastive import limit_transitions, prepare_discovery
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.pca import MAX_COMPONENTS, fit_pca_encoder
from icitris_learn.training.representation import encode_dataset

MAX_LOG_SCALE = 2.0
MAX_INITIAL_CORRELATION = 0.8
INITIALIZATION_TRANSITION_COUNT = 10_000
MIN_CLOSED_RATE = 0.005
CHUNK_SIZE = 4096


class Components(NamedTuple):
    """For T transitions and R components, in the terms of `GatedPrior`.

    Attributes:
        values: (T, R) u(x').
        means: (T, R) their predictions without an intervention.
        offsets: (T, R) what a closed gate adds to a logit in place of the prediction's term.
        gates: (T, R) π, the probability that each gate is closed.
        states: (T, 2R) the latents of the previous frames.
    """

    values: Tensor
    means: Tensor
    offsets: Tensor
    gates: Tensor
    states: Tensor


def compute_logits(values: Tensor, means: Tensor, offsets: Tensor, gates: Tensor) -> Tensor:
    """Return (B, B): the part of log p(row's x' | column's x and action) that depends on both."""
    return torch.cat([values, offsets], 1) @ torch.cat([(1 - gates) * means, gates], 1).T


class GatedPrior(nn.Module):
    """The InfoNCE loss of matching each x' to its own (x, action) in a batch, with the logits

        Σ_r (1 - π_r) log N(u_r(x'); g_r(x) + s_r(action), 1) + π_r t_r(x') + b(x, π)

    π_r(action, x) is a gate. The shift s_r takes up what an action does without intervening, as a
    force does. The latents are 2R projections of an encoder's features, of which u are the first R.
    """

    correlations: Tensor
    state_mask: Tensor

    def __init__(self, directions: Tensor, correlations: Tensor, action_size: int) -> None:
        super().__init__()
        self.count = count = len(correlations)
        self.directions = nn.Parameter(directions)
        self.register_buffer("correlations", correlations.clamp(max=MAX_INITIAL_CORRELATION))
        self.register_buffer("state_mask", torch.zeros(count))
        self.temporal = MLP(2 * count, 96, count)
        self.shift = BatchedLinear(action_size, count, gain=0)
        self.interventional = MLP(2 * count, 64, count)
        self.normalizer = MLP(3 * count, 64, 1)
        self.log_scales = nn.Parameter(torch.zeros(count))
        self.gates = TargetPredictor(action_size, 0, [False] * count)
        self.state_gates: nn.Module | None = None

    def project(self, features: Tensor) -> Tensor:
        return F.batch_norm(features @ self.directions, None, None, training=True)

    def forward(self, past: Tensor, present: Tensor, actions: Tensor) -> Components:
        """Return the components of (B, 2R) latents and (B, F) action features."""
        scales = (3 * self.log_scales).clamp(max=MAX_LOG_SCALE).exp()
        values = present[:, : self.count]
        means = (
            self.correlations * past[:, self.count :] + self.temporal(past) + self.shift(actions)
        )
        # Terms in x' alone cancel in the softmax, so only the change that a target makes is left.
        offsets = self.interventional(present) + 0.5 * (scales**2 - 1).clamp(min=0) * values**2
        logits = self.gates(actions, past)
        if self.state_gates is not None:
            inputs = torch.cat([actions, 0.5 * past.detach()], 1)
            logits = logits + 2 * self.state_mask * self.state_gates(inputs)
        return Components(scales * values, scales * means, offsets, logits.sigmoid(), past)

    def compute_loss(self, batch: Components) -> Tensor:
        biases = 2 * self.normalizer(torch.cat([batch.states, 1 - batch.gates], 1))[:, 0]
        biases = biases - 0.5 * ((1 - batch.gates) * batch.means.square()).sum(1)
        logits = compute_logits(*batch[:4]) + biases
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


class _BatchSampler:
    """Applies a prior to the transitions of one dataset."""

    def __init__(
        self, dataset: TransitionDataset, action_encoder: ActionEncoder, context: TrainingContext
    ) -> None:
        self.sampler = dataset.create_sampler(dataset.targeted, context.device)
        assert dataset.actions is not None
        self.actions = flatten_actions(dataset.actions).to(context.device)
        self.action_encoder, self.context = action_encoder, context

    def sample(
        self, prior: GatedPrior, encode: Callable[[Tensor], Tensor], size: int
    ) -> tuple[Components, Tensor]:
        """Return the components of random transitions, and the transitions' indices."""
        frames, steps = self.sampler.sample_windows(size, self.context.generator)
        windows = prior.project(encode(frames.flatten())).unflatten(0, frames.shape)
        return prior(*split_windows(windows), self.action_encoder(self.actions[steps])), steps

    @torch.no_grad()
    def compute_all(self, prior: GatedPrior, features: Tensor) -> Components:
        latents, sampler = prior.project(features), self.sampler
        columns = (x.split(CHUNK_SIZE) for x in (sampler.before, sampler.after, self.actions))
        chunks = [
            prior(latents[before], latents[after], self.action_encoder(actions))
            for before, after, actions in zip(*columns, strict=True)
        ]
        return Components(*map(torch.cat, zip(*chunks, strict=True)))


def fit_gated_encoder(
    dataset: TransitionDataset,
    action_encoder: ActionEncoder,
    shared_transforms: Sequence[Transform],
    component_count: int,
    config: TrainingConfig,
    context: TrainingContext,
) -> tuple[GatedPrior, Tensor]:
    """Train an encoder under gates of the action. Return the prior and all frames' features."""
    optimizer, subset = config.stages.targets.components, limit_transitions(drop_outliers(dataset))
    transforms = shared_transforms or _fit_lossless_projection(subset, context)
    prepared = prepare_discovery(subset, transforms, config.stages.contrastive, context)
    inputs, network = torch.as_tensor(prepared.inputs), prepared.encoder.network

    def encode(frames: Tensor) -> Tensor:
        return network(inputs[frames].float())

    batches = _BatchSampler(subset, action_encoder, context)
    prior = _create_prior(encode, batches.sampler, component_count, action_encoder, context)

    def compute_loss(_: float) -> Tensor:
        return prior.compute_loss(batches.sample(prior, encode, optimizer.batch_size)[0])

    parameters = [*network.parameters(), *prior.parameters()]
    minimize_objective("targets", compute_loss, parameters, optimizer, context)
    features = apply_in_chunks(encode, torch.arange(len(inputs), device=context.device))
    if subset is not dataset:
        encoding = encode_dataset([*prepared.preprocessing, prepared.encoder], dataset, context)
        features = encoding.latents.clamp_(*features.aminmax(dim=0))
    return prior, features.sub_(features.mean(0))


class ComponentTrainer:
    """Trains a prior on, with fixed (N, H) `features`, while its surplus components shrink."""

    def __init__(
        self,
        prior: GatedPrior,
        features: Tensor,
        dataset: TransitionDataset,
        action_encoder: ActionEncoder,
        config: TargetConfig,
        context: TrainingContext,
    ) -> None:
        self.prior, self.features, self.config, self.context = prior, features, config, context
        self.batches = _BatchSampler(dataset, action_encoder, context)

    def fit_state_gates(self) -> Components:
        """A gate that sees the state can also imitate a mechanism, so only the unused gates may."""
        prior, action_size = self.prior, self.batches.action_encoder.output_count
        with torch.no_grad():
            sample, _ = self.batches.sample(prior, self.features.__getitem__, CHUNK_SIZE)
            prior.state_mask.copy_((sample.gates > 0.75).float().mean(0) < MIN_CLOSED_RATE)
        with self.context.initialize_modules():
            prior.state_gates = QuadraticMLP(action_size + 2 * prior.count, prior.count)
        return self._train(None, self.config.state_components)

    def fit_under_gates(self, gates: Tensor) -> Components:
        """Fit all else to the fixed (T, R) `gates`."""
        self.prior.state_gates = None
        self.prior.gates.requires_grad_(False)
        return self._train(gates, self.config.shared_components)._replace(gates=gates)

    def _train(self, gates: Tensor | None, optimizer: OptimizerConfig) -> Components:
        prior, config = self.prior, self.config

        def compute_loss(_: float) -> Tensor:
            batch, steps = self.batches.sample(
                prior, self.features.__getitem__, optimizer.batch_size
            )
            batch = batch if gates is None else batch._replace(gates=gates[steps])
            loss = prior.compute_loss(batch) + config.sparsity_weight * batch.means.std(0).sum()
            return loss + config.state_penalty * batch.gates.mean(0) @ prior.state_mask

        parameters = [parameter for parameter in prior.parameters() if parameter.requires_grad]
        minimize_objective("targets", compute_loss, parameters, optimizer, self.context)
        return self.batches.compute_all(prior, self.features)


def _fit_lossless_projection(
    dataset: TransitionDataset, context: TrainingContext
) -> list[Transform]:
    """Return the principal components of images of low rank, which need no convolutions."""
    shape = dataset.observation_shape
    if not is_image(shape):
        return []
    encoder = fit_pca_encoder(dataset.read, dataset.frame_count, shape, context)
    return [encoder] if encoder.output_count < MAX_COMPONENTS else []


@torch.no_grad()
def _create_prior(
    encode: Callable[[Tensor], Tensor],
    sampler: TransitionSampler,
    count: int,
    action_encoder: ActionEncoder,
    context: TrainingContext,
) -> GatedPrior:
    """Start from the canonical correlations between the features of consecutive frames."""
    steps = context.permute_indices(len(sampler))[:INITIALIZATION_TRANSITION_COUNT]
    past, present = (
        apply_in_chunks(encode, frames[steps]) for frames in (sampler.before, sampler.after)
    )
    variances, axes = torch.linalg.eigh(compute_covariance(present))
    whitening = axes * (variances.clamp(min=0) + 1e-3 * variances.mean()).rsqrt()
    past, present = ((rows - rows.mean(0)) @ whitening for rows in (past, present))
    left, correlations, right = torch.linalg.svd(present.T @ past / len(past))
    directions = whitening @ torch.cat([left[:, :count], right[:count].T], 1)
    with context.initialize_modules():
        return GatedPrior(directions, correlations[:count], action_encoder.output_count)
