"""The base class of the single and the vector environment."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from numpy.typing import ArrayLike

from icitris_envs.actions import ActionFormat, validate_array
from icitris_envs.config import check_integer
from icitris_envs.errors import InputError
from icitris_envs.policies import Seed, TargetPolicy
from icitris_envs.simulator import Factors, Frames, Simulator, State

RENDER_FPS = 10
_RENDER_SIZE = 256


class BaseCausalEnv:
    """Owns a simulator and the state of its sub-environments.

    Attributes:
        config: Every option, defaults included.
        system: The ground truth, of which the next four are parts.
        variable_names: K names, in the order of the targets.
        factor_names: F names, in the order of `info["factors"]`.
        instant_graph: (K, K), true at `[i, j]` when i causes j within a step.
        temporal_graph: (K, K), the same from one step to the next.
    """

    def __init__(self, simulator: str, options: dict[str, Any], batch: tuple[int, ...]) -> None:
        self.restore_count = 0  # lets a recorder detect `set_state` in another process
        self._is_batched = bool(batch)
        simulator_class: type[Simulator] = pkgutil.resolve_name(simulator)
        self.config = simulator_class.config_class.from_options(options)
        self.simulator = simulator_class(self.config)
        self.system = system = self.simulator.system
        self.variable_names = system.variable_names
        self.factor_names = system.factor_names
        self.instant_graph, self.temporal_graph = system.instant_graph, system.temporal_graph
        self._action_format = ActionFormat(self.simulator, batch)
        self._state: State | None = None

    def do(self, **values: ArrayLike) -> dict[str, np.ndarray]:
        """Return the action that sets variables to `values`, such as `do(paddle_left=5.0)`."""
        return self._action_format.build(values)

    def default_policy(self, seed: Seed = None) -> TargetPolicy:
        """Return a policy with the paper's target rates."""
        return self.simulator.default_policy(seed)

    def sample_independent_factors(self, n: int, rng: np.random.Generator | Seed = None) -> Factors:
        """Return (n, F) factors with mutually independent variables, for evaluation."""
        count = check_integer("n", n, 0)
        return self.simulator.sample_independent(count, np.random.default_rng(rng))

    def render_factors(self, factors: ArrayLike) -> np.ndarray:
        """Return the N observations of (N, F) `factors`, without changing the state."""
        rows = np.asarray(factors, object) if isinstance(factors, list | tuple) else factors
        count = np.shape(rows)[0] if np.ndim(rows) > 1 else 1
        return self.simulator.observe(self._validate_factors(factors, count))

    def observe_state(self) -> tuple[np.ndarray, Factors]:
        """Return the observation and the factors of the current state, which stays unchanged."""
        state, rows = self._get_current_state(), slice(None) if self._is_batched else 0
        return self.simulator.observe(*state)[rows], state.factors[rows].copy()

    def _build_observation_space(self) -> spaces.Box:
        if self.config.observation == "pixels":
            return spaces.Box(0, 255, self.simulator.frame_shape, np.uint8)
        return spaces.Box(*self.simulator.factor_range)

    def _get_current_state(self) -> State:
        if self._state is None:
            raise ResetNeeded("the environment has no state yet; call reset first")
        return self._state

    def _render_images(self) -> Frames:
        """Return the RGB channels without observation noise, upscaled for display."""
        rgb = self.simulator.draw(self._get_current_state().factors)[..., :3]
        zoom = max(1, _RENDER_SIZE // max(rgb.shape[1:3]))
        return rgb.repeat(zoom, axis=1).repeat(zoom, axis=2)

    def _validate_factors(self, factors: ArrayLike, count: int) -> Factors:
        array = validate_array("factors", factors, (count, len(self.factor_names)))
        if not (np.abs(array) <= np.finfo(np.float32).max).all():
            raise InputError("factors must be finite; remove the rows with NaN or infinity")
        return array.astype(np.float32, order="C")

    def _serialize_state(self, generators: Sequence[np.random.Generator]) -> dict[str, Any]:
        state = self._get_current_state()
        return {
            "factors": state.factors.tolist(),
            "streams": state.streams.tolist(),
            "generators": [rng.bit_generator.state for rng in generators],
        }

    def _restore_state(self, saved: dict[str, Any], count: int) -> list[np.random.Generator]:
        """Restore `saved` atomically, and return its `count` generators."""
        try:
            factors = self._validate_factors(saved["factors"], count)
            streams = np.array(saved["streams"], np.uint64).reshape(count)
            generators = [np.random.default_rng(0) for _ in range(count)]
            for rng, rng_state in zip(generators, saved["generators"], strict=True):
                rng.bit_generator.state = rng_state
            if (factors != factors.clip(*self.simulator.factor_range)).any():
                raise InputError("a factor is out of range")
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            raise create_state_error(error) from None
        self._state = State(factors, streams)
        self.restore_count += 1
        return generators


def create_state_error(cause: Exception) -> InputError:
    return InputError(
        f"the state is invalid ({cause}); pass a result of get_state from an environment with the "
        "same options"
    )
