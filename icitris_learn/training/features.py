"""Features that all methods share: principal components, compressed by a β-VAE.

β decreases during training: a high β unfolds the features, and a low one makes them accurate.
"""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from icitris_learn.config import FeatureConfig, TrainingConfig, VaeConfig
from icitris_learn.data import TransitionDataset, TransitionSampler
from icitris_learn.errors import DataError
from icitris_learn.limits import is_image
from icitris_learn.nn.optim import ramp
from icitris_learn.nn.transforms import Affine, Autoencoder, Transform, apply_in_chunks
from icitris_learn.training.loop import TrainingContext, minimize_objective
from icitris_learn.training.pca import equalize_sensor_components, fit_pca_encoder
from icitris_learn.training.representation import Encoding, encode_dataset
from icitris_learn.training.subspaces import find_residual_axes

logger = logging.getLogger(__name__)

MINING_CANDIDATE_COUNT = 8000
MINING_INTERVAL = 50
STATISTICS_ROW_COUNT = 20_000
MAX_WIDE_ROW_COUNT = 200_000


class LowRankError(DataError):
    """The observations have fewer dimensions than there are targeted variables."""


def needs_equalization(dataset: TransitionDataset, config: TrainingConfig) -> bool:
    """Only for sensors: the weak components of pixels, or of an encoder's output, are curvature."""
    return not is_image(dataset.observation_shape) and config.encoder is None


def fit_pca_features(
    dataset: TransitionDataset,
    sampler: TransitionSampler,
    config: TrainingConfig,
    context: TrainingContext,
) -> Encoding:
    shape, variable_count = dataset.observation_shape, sampler.variable_count
    encoder = fit_pca_encoder(dataset.read, dataset.frame_count, shape, context)
    if encoder.output_count < variable_count:
        raise LowRankError(
            f"the observations have rank {encoder.output_count}, but `targets` has "
            f"{variable_count} targeted variables; record observations that depend on each one"
        )
    components = encode_dataset([encoder], dataset, context)
    if not needs_equalization(dataset, config):
        return components
    return components.append(equalize_sensor_components(components.latents, sampler))


def compress_features(
    components: Encoding,
    sampler: TransitionSampler,
    is_equalized: bool,
    config: FeatureConfig,
    context: TrainingContext,
) -> Encoding:
    """Return compact features if they reconstruct the `components`, and otherwise wide ones."""
    compact = fit_compact_autoencoder(components.latents, sampler, is_equalized, config, context)
    if compact is None:
        return fit_wide_features(components, sampler, config, context)
    return components.append(compact).standardize()


def fit_compact_autoencoder(
    components: Tensor,
    sampler: TransitionSampler,
    is_equalized: bool,
    config: FeatureConfig,
    context: TrainingContext,
) -> Transform | None:
    """Return an autoencoder with K to K + `max_spare_latents` latents; None if none is accurate.

    Initializing it with the directions that the targets move gives each variable a latent; a plain
    VAE often spends two on one large feature. If the components are equalized, every variable has
    a large variance, so the first autoencoder within `sufficient_error` lacks none.
    """
    variable_count, component_count = sampler.variable_count, components.shape[1]
    max_latent_count = variable_count + config.max_spare_latents
    if component_count <= max_latent_count:
        return Affine.from_matrix(torch.eye(component_count, device=context.device))
    scale = max(1, variable_count / 7) ** 1.2
    hidden_size = round(config.compact.hidden_size * scale**0.5)
    axes = find_residual_axes(components, sampler)

    def fit_candidate(latent_count: int, vae_config: VaeConfig) -> tuple[float, Autoencoder]:
        with context.initialize_modules():
            vae = Autoencoder(component_count, latent_count, hidden_size, hidden_size)
        sample = context.sample_rows(components, STATISTICS_ROW_COUNT)
        vae.start_from(axes[:, :latent_count], sample)
        optimizer = vae_config.optimizer.scale_steps(scale)
        train_vae(vae, components, replace(vae_config, optimizer=optimizer), context)
        error = apply_in_chunks(vae.errors, sample).mean().item()
        logger.info("features: %d latents leave %.5f of the variance", latent_count, error)
        return error, vae

    needs_trial = component_count > 4 * max_latent_count
    if needs_trial and fit_candidate(max_latent_count, config.trial)[0] > config.max_trial_error:
        return None
    exact_error, sufficient_error = get_error_limits(is_equalized, config, context)
    previous_error, previous_vae = math.inf, None
    for latent_count in range(variable_count, max_latent_count + 1):
        error, vae = fit_candidate(latent_count, config.compact)
        # Such an error may be a local optimum.
        if config.retry_fraction * exact_error < error < sufficient_error:
            optimizer = replace(config.compact.optimizer, learning_rate=config.retry_learning_rate)
            retry = fit_candidate(latent_count, replace(config.compact, optimizer=optimizer))
            error, vae = min((error, vae), retry, key=lambda candidate: candidate[0])
        is_noise = previous_error < min(config.max_trial_error, config.noise_gain * error)
        if is_noise or previous_error < min(sufficient_error, config.min_latent_gain * error):
            return previous_vae
        if error < exact_error:
            return vae
        previous_error, previous_vae = error, vae
    return previous_vae if previous_error < sufficient_error else None


def get_error_limits(
    is_equalized: bool, config: FeatureConfig, context: TrainingContext
) -> tuple[float, float]:
    """Return `exact_error` and `sufficient_error`, for the steps that `context` allows."""
    tolerance = min(10, max(1, context.step_multiplier**-1.5))  # fewer steps leave a larger error
    sufficient_error = tolerance * config.sufficient_error
    return sufficient_error if is_equalized else tolerance * config.exact_error, sufficient_error


def fit_wide_features(
    components: Encoding,
    sampler: TransitionSampler,
    config: FeatureConfig,
    context: TrainingContext,
) -> Encoding:
    """Return the latents that an autoencoder with spare latents uses."""
    variances, component_count = components.latents.var(0), components.latent_count
    gains = variances**-0.125  # partial whitening, which favors small objects
    whitening = Affine.from_matrix((gains / (variances * gains.square()).mean().sqrt()).diag())
    rows = apply_in_chunks(whitening, context.sample_rows(components.latents, MAX_WIDE_ROW_COUNT))
    latent_count = min(max(config.wide_latent_count, 3 * sampler.variable_count), component_count)
    with context.initialize_modules():
        hidden_size = config.wide.hidden_size
        vae = Autoencoder(component_count, latent_count, hidden_size, hidden_size)
    identity = torch.eye(component_count, latent_count, device=context.device)
    vae.start_from(identity, rows[:STATISTICS_ROW_COUNT])
    train_vae(vae, rows, config.wide, context)
    means = apply_in_chunks(vae, rows)
    signal_ratios = means.std(0) / vae.log_sd.detach().exp()
    is_used = signal_ratios > 1
    is_used[signal_ratios.topk(sampler.variable_count).indices] = True
    selection = Affine.create_standardizer(means, identity[:latent_count, is_used])
    return components.append(whitening, vae, selection)


def train_vae(vae: Autoencoder, rows: Tensor, config: VaeConfig, context: TrainingContext) -> None:
    batch_size, hard_rows, steps_since_mining = config.optimizer.batch_size, rows, MINING_INTERVAL

    def compute_loss(progress: float) -> dict[str, Tensor]:
        nonlocal hard_rows, steps_since_mining
        # Rare states, such as the ends of a range, are learned only if they are oversampled.
        if config.hard_row_count and progress > 0.3:
            steps_since_mining += 1
            if steps_since_mining >= MINING_INTERVAL:
                candidates = context.sample_rows(rows, MINING_CANDIDATE_COUNT)
                errors = apply_in_chunks(vae.errors, candidates)
                hard_rows = candidates[errors.topk(MINING_CANDIDATE_COUNT // 10).indices]
                steps_since_mining = 0
        hard = context.sample_rows(hard_rows, config.hard_row_count)
        batch = torch.cat([hard, context.sample_rows(rows, batch_size - len(hard))])
        means = vae(context.add_noise(batch, config.input_noise) if config.input_noise else batch)
        error = (vae.inverse(vae.sample(means, context.generator)) - batch).square().sum()
        log_std = vae.log_sd
        divergence = 0.5 * means.square().sum() / batch_size
        divergence = divergence + (0.5 * (2 * log_std).exp() - log_std).sum()
        decay = (config.final_beta / config.initial_beta) ** ramp(progress, *config.beta_ramp)
        beta = config.initial_beta * decay
        return {"reconstruction error": error / batch_size, "KL divergence": beta * divergence}

    minimize_objective("features", compute_loss, vae.parameters(), config.optimizer, context)
