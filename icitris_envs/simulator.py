"""The batched core that single and vector environments share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icitris_envs.causal import CausalSystem
from icitris_envs.config import Config
from icitris_envs.noise import (
    Streams,
    add_pixel_noise,
    build_pixel_noise_table,
    derive_streams,
    draw_noise,
)
from icitris_envs.policies import Seed, TargetPolicy

Factors = NDArray[np.float32]
Frames = NDArray[np.uint8]
Targets = NDArray[np.bool_]
Floats = NDArray[np.float64]
_BURN_IN_STEPS = 2


class State(NamedTuple):
    """The state of N sub-environments: (N, F) factors and (N,) random streams."""

    factors: Factors
    streams: Streams


class StepOutcome(NamedTuple):
    """A step's (N,) rewards, its (N, K) labels and the (N, K) interventions that took effect."""

    rewards: Floats
    targets: Targets
    applied_targets: Targets


class Simulator(ABC):
    """Steps and renders a batch of states. It is stateless.

    A subclass implements the mechanisms and the rendering; this class applies the options of
    `Config`. A step consumes the same noise for any targets, which makes counterfactuals exact.

    Attributes:
        channels: The number of channels of a frame.
        noise_shape: The numbers of uniform and of normal samples per step and sub-environment.
        factor_range: (2, F) lower and upper bounds of the factors.
        value_range: (2, F) bounds of the values that an action may specify.
    """

    config_class: ClassVar[type[Config]]
    channels: ClassVar[int]
    system: CausalSystem
    noise_shape: tuple[int, int]
    factor_range: Factors
    value_range: Factors

    def __init__(self, config: Config) -> None:
        self.config = config
        self.frame_shape = (*config.frame_size, self.channels)
        self._is_targetable = ~np.isin(range(len(config.variable_names)), config.never_targeted)
        if config.observation_noise:
            self._pixel_noise_table = build_pixel_noise_table(config.observation_noise)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.config,)

    @abstractmethod
    def sample_independent(self, n: int, rng: np.random.Generator) -> Factors:
        """Return (n, F) factors with mutually independent variables."""

    @abstractmethod
    def default_policy(self, seed: Seed) -> TargetPolicy:
        """Return a policy with the paper's target rates."""

    @abstractmethod
    def advance(
        self, factors: Factors, targets: Targets, values: Factors | None, noise: Floats
    ) -> Floats:
        """Advance `factors` by one step in place, and return the (N,) task rewards."""

    @abstractmethod
    def draw(self, factors: Factors) -> Frames:
        """Return the (N, H, W, C) frames of `factors`, without observation noise."""

    def get_position_targets(self, positions: Floats) -> Targets:
        """Return the (N, K) targets of (N, 2) actions, if the config has position actions."""
        raise NotImplementedError

    def start(self, generators: Sequence[np.random.Generator]) -> State:
        """Return the initial state of one episode for each of `generators`."""
        state = State(
            np.concatenate([self.sample_independent(1, rng) for rng in generators]),
            np.array([rng.bit_generator.random_raw() for rng in generators], np.uint64),
        )
        no_targets = np.zeros((len(generators), len(self._is_targetable)), bool)
        for _ in range(_BURN_IN_STEPS):
            self.advance(
                state.factors, no_targets, None, draw_noise(state.streams, *self.noise_shape)
            )
        return state

    def step(self, state: State, targets: Targets, values: Factors | None) -> StepOutcome:
        """Advance `state` in place. `values` is (N, F), or None to sample them."""
        config, (factors, streams) = self.config, state
        if config.never_targeted:
            targets = targets & self._is_targetable
        applied = targets.copy()
        if config.target_noise:
            applied &= draw_noise(streams, targets.shape[1], 0) >= config.target_noise
        rewards = self.advance(factors, applied, values, draw_noise(streams, *self.noise_shape))
        for _ in range(1, config.frame_skip):
            rewards += self.advance(
                factors, applied, values, draw_noise(streams, *self.noise_shape)
            )
        if config.intervention_cost:
            rewards -= config.intervention_cost * targets.sum(axis=1)
        return StepOutcome(rewards, targets, applied)

    def observe(self, factors: Factors, streams: Streams | None = None) -> np.ndarray:
        """Return observations, with noise seeded by `streams` or, without them, by `factors`."""
        config = self.config
        is_pixels = config.observation == "pixels"
        observations: Any = self.draw(factors) if is_pixels else factors.copy()
        if not config.observation_noise or not len(factors):
            return observations
        # Separate streams keep the dynamics independent of `observation_noise`.
        noise_streams = derive_streams(
            factors.view(np.uint32) if streams is None else streams[:, None]
        )
        if is_pixels:
            add_pixel_noise(
                observations.reshape(len(observations), -1), noise_streams, self._pixel_noise_table
            )
            return observations
        noisy = observations + config.observation_noise * draw_noise(
            noise_streams, 0, observations.shape[1]
        )
        return noisy.astype(np.float32).clip(*self.factor_range)
