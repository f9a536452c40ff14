"""Which of the paper's parts a run uses, and with which hyperparameters."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

from icitris_learn.errors import DataError
from icitris_learn.nn.optim import OptimizerConfig

HIDDEN_SIZE = 32  # of the prior's networks; the auxiliary networks' are multiples of it
LARGE_VARIABLE_COUNT = 9
EPOCH_FRAME_COUNT = 150_000  # in each of the paper's epochs


@dataclass(frozen=True)
class PaperConfig:
    """The parts' hyperparameters. The defaults suit a run of minutes; a preset has the paper's.

    Attributes:
        is_published: Use AdamW with its cosine decay in place of SOAP, and do not mask the past
            of a targeted variable.
        steps, batch_size, learning_rate: Of the flow's training loop.
        decoded_frame_count: Of each batch, for a VAE. The prior needs more than the decoder.
        pretraining_steps: Of the VAE alone. With 0, the flow and ψ start at random.
        latent_count: M; 0 chooses it from the number of variables and the frames' size.
        channels: Of the narrowest convolutions.
        beta: The weight of the KL term, against a frame's summed squared error.
        classifier_weight, information_weight: On the same scale.
        sparsity: The penalty for an instantaneous edge, in nats: with few variables, and with many.
        graph_ramp: The interval of progress over which the graph's learning rate rises from 0.
        auxiliary_ramp: The same, over which the auxiliary losses phase in the instantaneous graph.
        feature_penalty_weight: The weight of the mean squared feature in an autoencoder's loss.
    """

    is_published: bool = False
    steps: int = 3000
    batch_size: int = 256
    learning_rate: float = 0.015
    decoded_frame_count: int = 64
    pretraining_steps: int = 600
    latent_count: int = 0
    channels: int = 16
    flow_blocks: int = 2
    beta: float = 10.0
    classifier_weight: float = 10.0
    information_weight: float = 10.0
    auxiliary_learning_rate: float = 6e-3
    sparsity: tuple[float, float] = (0.02, 0.004)
    graph_learning_rate: float = 0.015
    graph_ramp: tuple[float, float] = (0.085, 0.26)
    auxiliary_ramp: tuple[float, float] = (0.17, 0.6)
    autoencoder_steps: int = 1500
    autoencoder_batch_size: int = 64
    autoencoder_learning_rate: float = 0.01
    feature_penalty_weight: float = 1e-5

    def create_optimizer_config(
        self, steps: int, learning_rate: float, max_grad_norm: float = 1.0
    ) -> OptimizerConfig:
        """Return SOAP's config, or that of the published AdamW, which clips at `max_grad_norm`."""
        config = OptimizerConfig(steps, learning_rate, weight_decay=0)
        if not self.is_published:
            return config
        return replace(
            config,
            algorithm="adamw",
            decay_start=None,
            warmup_steps=200,
            max_grad_norm=max_grad_norm,
        )


@dataclass(frozen=True)
class Parts:
    """docs/parts.md describes each. With none, the learner is the default one."""

    convolutions: bool = False
    flow: bool = False
    vae: bool = False
    autoregressive_prior: bool = False
    target_classifier: bool = False
    mutual_information: bool = False
    graph_schedule: bool = False
    multi_sample_enco: bool = False
    config: PaperConfig = PaperConfig()

    @classmethod
    def from_names(cls, names: Iterable[str], preset: str | None = None) -> Parts:
        """The parts with these names, beside those of the `preset`."""
        if preset is not None and preset not in PRESETS:
            raise DataError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
        parts = cls() if preset is None else PRESETS[preset]
        for name in names:
            if name not in PART_NAMES:
                raise DataError(f"there is no part {name!r}; choose from {', '.join(PART_NAMES)}")
            parts = replace(parts, **{name.replace("-", "_"): True})  # type: ignore[arg-type]
        return replace(parts, flow=parts.flow or parts.vae)


def _create_preset(epochs: int, *, vae: bool, beta: float, weights: tuple[float, float]) -> Parts:
    """A column of the paper's Table 4. Its schedules count steps, whatever their total."""
    steps = epochs * (EPOCH_FRAME_COUNT // 512)
    config = PaperConfig(
        is_published=True,
        steps=steps,
        batch_size=512,
        learning_rate=1e-3,
        decoded_frame_count=512,
        pretraining_steps=0,
        channels=32,
        flow_blocks=4 if vae else 6,
        beta=beta,
        classifier_weight=weights[0],
        information_weight=weights[1],
        auxiliary_learning_rate=2e-3,
        sparsity=(0.02, 0.004 if vae else 0.02),
        graph_learning_rate=5e-4,
        graph_ramp=(10_000 / steps, 30_000 / steps),
        auxiliary_ramp=(20_000 / steps, 70_000 / steps),
        autoencoder_steps=200 * (EPOCH_FRAME_COUNT // 256),
        autoencoder_batch_size=256,
        autoencoder_learning_rate=5e-4,
    )
    all_parts = {name.replace("-", "_"): True for name in PART_NAMES}
    return Parts(**all_parts | {"vae": vae, "autoregressive_prior": not vae}, config=config)


def _create_flow_preset(
    latent_count: int, weights: tuple[float, float], feature_penalty_weight: float
) -> Parts:
    parts = _create_preset(500, vae=False, beta=1, weights=weights)
    return replace(
        parts,
        config=replace(
            parts.config, latent_count=latent_count, feature_penalty_weight=feature_penalty_weight
        ),
    )


PART_NAMES = tuple(each.name.replace("_", "-") for each in fields(Parts) if each.type is bool)
PRESETS = {
    "paper": _create_preset(400, vae=True, beta=10, weights=(10, 10)),
    "paper-pinball": _create_flow_preset(24, (4, 4), 1e-6),
    "paper-causal3d": _create_flow_preset(32, (3, 2), 1e-5),
}
