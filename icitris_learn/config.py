"""The options of a training run, and the hyperparameters of each stage."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral
from typing import Any

import torch

from icitris_learn.causal.methods import METHODS, Method
from icitris_learn.causal.parts import PART_NAMES, Parts
from icitris_learn.errors import DataError
from icitris_learn.limits import MAX_VARIABLES, is_image
from icitris_learn.nn.encoders import LARGE_IMAGE_SIZE
from icitris_learn.nn.optim import OptimizerConfig

DEFAULT_METHOD = "icitris-enco"
PARTS_WITH_BLOCKS = "flow", "vae", "autoregressive-prior", "target-classifier", "mutual-information"


@dataclass(frozen=True)
class VaeConfig:
    """A β-VAE. β decays over `beta_ramp`; `hard_row_count` rows of a batch are the worst fitted."""

    optimizer: OptimizerConfig
    hidden_size: int = 128
    initial_beta: float = 0.03
    final_beta: float = 0.003
    beta_ramp: tuple[float, float] = (0.0, 0.5)
    input_noise: float = 0.0
    hard_row_count: int = 0


@dataclass(frozen=True)
class FeatureConfig:
    """The shared features. An error is the fraction of the variance that is not reconstructed.

    Attributes:
        max_spare_latents: Compact features have at most this many more latents than variables.
        exact_error: Below it, no latent is missing.
        retry_fraction: Of `exact_error`. Above it, an attempt at `retry_learning_rate` follows.
        sufficient_error: Below it, compact features are accepted.
        max_trial_error: Above it after the `trial`, the features must be wide.
        min_latent_gain: The factor by which one more latent must reduce the error.
        noise_gain: Below this factor, the remaining error is noise.
    """

    trial: VaeConfig = VaeConfig(OptimizerConfig(300, 1e-2, 0.02))
    compact: VaeConfig = VaeConfig(
        OptimizerConfig(2000, 0.013, 0.02),
        beta_ramp=(0.1, 0.6),
        input_noise=0.03,
        hard_row_count=128,
    )
    wide: VaeConfig = VaeConfig(
        OptimizerConfig(2500, 6e-3), 192, initial_beta=0.1, beta_ramp=(0.2, 0.8), hard_row_count=96
    )
    max_spare_latents: int = 3
    wide_latent_count: int = 32
    exact_error: float = 7e-4
    retry_fraction: float = 0.35
    retry_learning_rate: float = 0.026
    sufficient_error: float = 5e-3
    max_trial_error: float = 0.06
    min_latent_gain: float = 2.5
    noise_gain: float = 1.1


@dataclass(frozen=True)
class FlowConfig:
    """The flow on compact features.

    Attributes:
        max_order_attempts: Half as many with spare latents, whose slopes no attempt removes.
        max_backward_slope: An order with a larger effect against it is searched for again.
        min_predictability: If the previous frame explains less of the features' variance, the
            search restarts `order_restart_count` times from an imitation of its best result, and
            the flow is trained at `unpredictable_learning_rate`.
        ordered_steps, pruned_steps: Under the complete graph of the order, and under the found one.
        full_transition_count: With fewer, the steps shrink by the square root; more would overfit.
        is_linear: The flow and the order search's prior have no hidden units.
    """

    is_linear: bool = False
    full_transition_count: int = 30_000
    batch_size: int = 512
    feature_noise: float = 0.02
    order_search: OptimizerConfig = OptimizerConfig(1000, 0.04, decay_start=0.7)
    cycle_weight: float = 0.3
    max_order_attempts: int = 6
    max_backward_slope: float = 0.15
    min_predictability: float = 0.1
    order_restart_count: int = 3
    order_restart: OptimizerConfig = OptimizerConfig(700, 0.013, decay_start=0.7)
    order_imitation: OptimizerConfig = OptimizerConfig(250, 0.013, 0.03, decay_start=0.2)
    prior_hidden_size: int = 32
    prior_warmup: OptimizerConfig = OptimizerConfig(100, 1e-2, decay_start=0.8)
    ordered_steps: int = 1000
    pruned_steps: int = 1600
    learning_rate: float = 0.012
    unpredictable_learning_rate: float = 0.008
    shear: OptimizerConfig = OptimizerConfig(300, 3e-3, 0.05, decay_start=0.1)


@dataclass(frozen=True)
class BlockConfig:
    """The VAE on wide features.

    Attributes:
        hidden_sizes: Of the encoder and of the decoder.
        initial, final: The descents before and after the blocks are pruned.
        temporal_sparsity_weight: Of the logarithm of each untargeted change in a block's means,
            down to `min_change`. The posterior's noise hides a small leak from the likelihood.
        baseline_block_size: The latents of each variable, for a method that cannot size its blocks.
    """

    hidden_sizes: tuple[int, int] = (64, 128)
    prior_hidden_size: int = 48
    prior_warmup: OptimizerConfig = OptimizerConfig(100, 6e-3, decay_start=0.8)
    initial: OptimizerConfig = OptimizerConfig(600, 6e-3, batch_size=192)
    final: OptimizerConfig = OptimizerConfig(1800, 6e-3, batch_size=192)
    initial_beta: float = 0.3
    final_beta: float = 0.1
    temporal_sparsity_weight: float = 2.0
    min_change: float = 0.01
    baseline_block_size: int = 5


@dataclass(frozen=True)
class ContrastiveConfig:
    """The encoder that is trained on the contrastive likelihood.

    Attributes:
        discovery, refinement: Each round that sizes the blocks, and the last one.
        probe: The single round of the verdicts' own encoder.
        min_effort: With less, a round is too short to find a variable, so none runs.
        discovery_transition_count: The discovery rounds see at most about this many.
        targeted_weight: How much more often a transition with a target is sampled.
        min_trial_size: A discovery round fills each block up to this size, or adds one latent.
        min_gap: The predictability gap below which a direction is noise.
        min_residual_fraction: The part of a direction's variance that must be new in its block.
        denoiser_noise: The distance from a block's manifold that is taken for error.
        min_edge_gain: As in `Representation`.
    """

    hidden_size: int = 128
    prior_size: int = 32
    decoder_size: int = 256
    prior_warmup: OptimizerConfig = OptimizerConfig(30, 1e-2, 0, 0.9, warmup_steps=5)
    discovery: OptimizerConfig = OptimizerConfig(
        300, 7e-3, 0.1, 0.7, batch_size=224, single_thread=False
    )
    refinement: OptimizerConfig = OptimizerConfig(
        1300, 5e-3, 0.1, 0.3, batch_size=224, single_thread=False
    )
    probe: OptimizerConfig = OptimizerConfig(
        220, 7e-3, 0.1, 0.6, batch_size=192, single_thread=False
    )
    decoder: OptimizerConfig = OptimizerConfig(500, 6e-3, 0.01, single_thread=False)
    min_effort: float = 0.25
    discovery_round_count: int = 2
    extra_round_count: int = 2
    discovery_transition_count: int = 60_000
    targeted_weight: float = 12.0
    min_trial_size: int = 3
    max_block_size: int = 8
    min_gap: float = 0.15
    min_residual_fraction: float = 0.08
    denoiser_noise: float = 0.2
    min_edge_gain: float = 0.03


@dataclass(frozen=True)
class MotionConfig:
    """The velocities of stacked observations.

    Attributes:
        max_static_gap: Below this predictability gap in the newest frame, a velocity is sought.
        min_residual_fraction: The part of a further velocity that must be new in its block.
        min_edge_gain: As in `Representation`.
    """

    optimizer: OptimizerConfig = OptimizerConfig(400, 7e-3, 0.1, batch_size=512)
    start_search: OptimizerConfig = OptimizerConfig(
        120, 0.03, 0, batch_size=4000, warmup_steps=5, algorithm="adamw"
    )
    hidden_size: int = 32
    max_static_gap: float = 0.3
    min_residual_fraction: float = 0.5
    min_edge_gain: float = 0.03


@dataclass(frozen=True)
class ScoreConfig:
    """The held-out score, and the choice between two representations.

    Attributes:
        min_information: In bits. The margin is a fraction of at least this much.
        leakage_weight: A block that leaks 1 / `leakage_weight` of its variance is worthless.
        backward_weight: Of the leakage from a block to the past.
        margin: Differences below this fraction of the information are noise.
        block_margin: The same for a single block.
        max_unexplained_fraction, max_leakage: Within both, no other start is tried.
    """

    optimizer: OptimizerConfig = OptimizerConfig(250, 1e-2, 0.1, batch_size=96, warmup_steps=10)
    hidden_size: int = 24
    min_information: float = 0.1
    leakage_weight: float = 2.0
    backward_weight: float = 1.0
    margin: float = 0.01
    block_margin: float = 0.25
    max_unexplained_fraction: float = 0.003
    max_leakage: float = 0.03


@dataclass(frozen=True)
class GraphConfig:
    """ENCO on fixed latents. Gains and thresholds are in nats per transition.

    Attributes:
        noise: Added to the predicted latents alone. It hides slight leaks between blocks.
        threshold_fraction: Errors in the latents mimic edges in proportion to the real effects, so
            an edge must gain this fraction of the median gain, clipped to the two thresholds.
    """

    optimizer: OptimizerConfig = OptimizerConfig(900, 1e-2, 0.01)
    sparsity: float = 0.01
    noise: float = 0.15
    pruning_batch_size: int = 6000
    threshold_fraction: float = 0.15
    min_threshold: float = 0.02
    max_threshold: float = 0.1


@dataclass(frozen=True)
class DynamicsConfig:
    """The mechanisms. `past_noise` trains them to correct errors, which stabilizes rollouts."""

    optimizer: OptimizerConfig = OptimizerConfig(500, 1e-2, 0.01)
    past_noise: float = 0.04


@dataclass(frozen=True)
class TargetConfig:
    """The inference of targets from actions. Gains are in nats per transition.

    Attributes:
        component_count: At least this many gated components, and more for a large `variable_count`.
        components, state_components: Under gates of the action, and then of the state too.
        shared_components: Under fixed gates, between rounds, if a gate sees the state.
        sparsity_weight: Of the standard deviation of each component's prediction.
        min_group_loss: A gate stays if its removal costs this much, or `min_relative_group_loss`
            times the median gate's cost.
        action_merge_weight: Of the loss from merging two gates of the action alone. Those are
            exact, so a duplicate costs nothing, while one variable's gate may be a union of others.
        state_penalty: The loss of closing a gate that sees the state.
        trial_gates, gates: Each round that merges components, and the last one.
        min_gain: What knowing the action must gain for a variable's transitions.
        min_state_gain_ratio: A gate sees the state only if that multiplies its gain by this much.
        max_slope_ratio: An intervention leaves at most this fraction of the dependence on the past.
    """

    component_count: int = 24
    components: OptimizerConfig = OptimizerConfig(800, 7e-3, 0.1, 0.6, single_thread=False)
    state_components: OptimizerConfig = OptimizerConfig(400, 7e-3, 0.1, 0.6)
    shared_components: OptimizerConfig = OptimizerConfig(200, 7e-3, 0.1, 0.5, warmup_steps=15)
    state_penalty: float = 0.02
    sparsity_weight: float = 0.03
    min_group_loss: float = 0.015
    min_relative_group_loss: float = 0.2
    action_merge_weight: float = 3.0
    trial_gates: OptimizerConfig = OptimizerConfig(200, 1e-2, 0.1, batch_size=768, warmup_steps=10)
    gates: OptimizerConfig = OptimizerConfig(500, 1e-2, 0.03, 0.2, batch_size=1024)
    min_gain: float = 0.004
    min_state_gain_ratio: float = 1.2
    max_round_count: int = 3
    max_slope_ratio: float = 0.7


@dataclass(frozen=True)
class StageConfigs:
    targets: TargetConfig = TargetConfig()
    features: FeatureConfig = FeatureConfig()
    flow: FlowConfig = FlowConfig()
    linear: FlowConfig = FlowConfig(
        is_linear=True,
        order_search=OptimizerConfig(800, 0.04, decay_start=0.3),
        max_order_attempts=2,
        order_restart_count=2,
    )
    blocks: BlockConfig = BlockConfig()
    contrastive: ContrastiveConfig = ContrastiveConfig()
    motion: MotionConfig = MotionConfig()
    score: ScoreConfig = ScoreConfig()
    graphs: GraphConfig = GraphConfig()
    dynamics: DynamicsConfig = DynamicsConfig()


@dataclass(frozen=True)
class TrainingConfig:
    """The options of `fit`, and the `stages`. `front_end` and `encoder` are hashes of weights."""

    method: str = DEFAULT_METHOD
    seed: int = 0
    device: str = "cpu"
    effort: float = 1.0
    parts: Sequence[str] = ()
    preset: str | None = None
    front_end: str | None = None
    encoder: str | None = None
    variable_count: int | None = None
    stages: StageConfigs = StageConfigs()

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise DataError(f"there is no method {self.method!r}; choose from {', '.join(METHODS)}")
        if not isinstance(self.seed, Integral) or not 0 <= int(self.seed) < 2**32:
            raise DataError(f"the seed must be a whole number from 0 to 2³² - 1, not {self.seed!r}")
        if not 0.01 <= self.effort <= 100:
            raise DataError(f"the effort must lie between 0.01 and 100, not {self.effort!r}")
        if (count := self.variable_count) is not None:
            if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_VARIABLES:
                raise DataError(
                    f"variable_count must be None or from 1 to {MAX_VARIABLES}, not {count!r}"
                )
            object.__setattr__(self, "variable_count", int(count))
        try:
            torch.zeros(1, dtype=torch.float64, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            cause = str(error).splitlines()[0][:120]
            raise DataError(f"cannot use the device {self.device!r} ({cause}); try cpu") from None
        object.__setattr__(self, "seed", int(self.seed))
        object.__setattr__(self, "effort", float(self.effort))
        object.__setattr__(self, "device", str(self.device))
        self._normalize_parts()

    def _normalize_parts(self) -> None:
        if not isinstance(self.parts, Iterable):
            raise DataError(f"the parts must be a list of names, not {self.parts!r}")
        names = [self.parts] if isinstance(self.parts, str) else list(self.parts)
        chosen = Parts.from_names(names, self.preset)
        object.__setattr__(self, "parts", tuple(name for name in PART_NAMES if name in names))
        if self.preset is not None and self.method != DEFAULT_METHOD:
            raise DataError(
                f"a preset holds the hyperparameters of {DEFAULT_METHOD}; for {self.method}, name "
                "the parts instead"
            )
        unfit = [name for name in names if name in PARTS_WITH_BLOCKS]
        if unfit and not METHODS[self.method].has_blocks:
            raise DataError(
                f"the part {unfit[0]} needs blocks of latents, which {self.method} lacks; leave it "
                "out, or choose another method"
            )
        if self.encoder is not None and (self.front_end is not None or chosen.convolutions):
            raise DataError(
                "`encoder` replaces the front end and the paper's convolutions; give only one"
            )
        if chosen.vae and self.front_end is not None:
            raise DataError("the end-to-end VAE trains its own encoder; leave out the front end")

    @property
    def is_default_learner(self) -> bool:
        """Whether it is neither a baseline nor made of the paper's parts."""
        return not (self.get_method().is_baseline or self.parts or self.preset)

    def get_parts(self) -> Parts:
        return Parts.from_names(self.parts, self.preset)

    def get_method(self) -> Method:
        return replace(METHODS[self.method], parts=self.get_parts())

    def require_supported_shape(self, shape: tuple[int, ...]) -> None:
        is_small_image = is_image(shape) and max(shape[:2]) <= LARGE_IMAGE_SIZE
        if self.get_parts().convolutions and not is_small_image:
            raise DataError(
                f"the paper's convolutions take images of up to {LARGE_IMAGE_SIZE} pixels a side, "
                f"not observations of shape {shape}; shrink the images, or name parts without them"
            )

    def get_changed_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, except the device, as JSON values."""
        values = asdict(self) | {"parts": list(self.parts)}
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return {name: values[name] for name in changed if name not in ("device", "stages")}

    def get_options(self) -> dict[str, Any]:
        """Return the options as JSON values; parts, a preset and a front end only if chosen."""
        always = {name: getattr(self, name) for name in ("method", "seed", "device", "effort")}
        return always | self.get_changed_options()

    def describe_stages(self) -> dict[str, Any]:
        """Return the hyperparameters of every stage, as they read back from JSON."""
        paper = asdict(self.get_parts().config)
        return json.loads(json.dumps(asdict(self.stages) | {"paper": paper}))
