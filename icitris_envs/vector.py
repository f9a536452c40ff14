"""A native vector environment that steps all sub-environments in one simulator call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from icitris_envs.actions import validate_array
from icitris_envs.base_env import RENDER_FPS, BaseCausalEnv, create_state_error
from icitris_envs.config import check_choice, check_integer
from icitris_envs.errors import InputError
from icitris_envs.simulator import Frames, Targets

Mask = NDArray[np.bool_]


class CausalVectorEnv(BaseCausalEnv, VectorEnv):
    """Byte-identical to Gymnasium's `SyncVectorEnv` over single environments.

    Args:
        simulator: As for `CausalEnv`.
        num_envs: The number of sub-environments. They share one causal system.
        max_episode_steps: The episode length at truncation; None or -1 for no limit.
        autoreset_mode: A `gymnasium.vector.AutoresetMode` or its value, such as `"SameStep"`.
        render_mode: `"rgb_array"` or None.
        **options: The fields of the simulator's config.
    """

    metadata = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": RENDER_FPS,
        "autoreset_mode": AutoresetMode.NEXT_STEP,
    }

    def __init__(
        self,
        simulator: str,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        self.num_envs = check_integer("num_envs", num_envs, 1)
        super().__init__(simulator, options, batch=(self.num_envs,))
        check_choice("render_mode", render_mode, (None, "rgb_array"))
        if not isinstance(autoreset_mode, AutoresetMode):
            check_choice("autoreset_mode", autoreset_mode, [mode.value for mode in AutoresetMode])
        self.render_mode = render_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self._max_episode_steps = np.inf
        if max_episode_steps not in (None, -1):
            self._max_episode_steps = check_integer("max_episode_steps", max_episode_steps, 1)
        self.single_observation_space = self._build_observation_space()
        self.single_action_space = self._action_format.single_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._generators = [np.random.default_rng() for _ in range(self.num_envs)]
        self._elapsed_steps = np.zeros(self.num_envs, np.int64)
        self._full_mask = np.ones(self.num_envs, bool)

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset all sub-environments, or those in `options["reset_mask"]`, with `seed + index`."""
        mask = (options or {}).get("reset_mask", self._full_mask)
        mask = validate_array("reset_mask", mask, (self.num_envs,)).astype(bool)
        if isinstance(seed, Sequence | np.ndarray):
            seeds = list(seed)
            if len(seeds) != self.num_envs:
                raise InputError(
                    f"seed must be an integer or a sequence of {self.num_envs}, not of {len(seeds)}"
                )
        elif seed is None:
            seeds = [None] * self.num_envs
        else:
            super().reset(seed=check_integer("seed", seed, 0))
            seeds = [seed + index for index in range(self.num_envs)]
        for index in np.flatnonzero(mask):
            if seeds[index] is not None:
                self._generators[index], _ = seeding.np_random(
                    check_integer("seed", seeds[index], 0)
                )
        self._reset_episodes(mask)
        no_targets = np.zeros((self.num_envs, len(self.variable_names)), bool)
        return self.simulator.observe(*self._get_current_state()), self._build_info(
            no_targets, no_targets.copy(), mask
        )

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, Mask, Mask, dict[str, Any]]:
        state = self._get_current_state()
        autoreset_mask = self._elapsed_steps >= self._max_episode_steps
        has_autoreset = autoreset_mask.any()
        if has_autoreset and self.autoreset_mode == AutoresetMode.DISABLED:
            raise ResetNeeded('an episode has ended; call reset(options={"reset_mask": ended})')
        rewards, targets, applied = self.simulator.step(state, *self._action_format.parse(actions))
        self._elapsed_steps += 1
        reset_mask, final_entries = autoreset_mask, {}
        if has_autoreset:  # next-step autoreset discards their step
            rewards[autoreset_mask] = 0
        truncated = (self._elapsed_steps >= self._max_episode_steps) & ~autoreset_mask
        if self.autoreset_mode == AutoresetMode.SAME_STEP and truncated.any():
            reset_mask = truncated
            final_entries = self._build_final_info(targets, applied, truncated)
        if has_autoreset or final_entries:
            self._reset_episodes(reset_mask)
            targets[reset_mask] = applied[reset_mask] = False
        observations = self.simulator.observe(*self._get_current_state())
        info = self._build_info(targets, applied, self._full_mask) | final_entries
        return observations, rewards, ~self._full_mask, truncated, info

    def get_state(self) -> dict[str, Any]:
        """Return the full state, including random state and step counts, as JSON values."""
        return self._serialize_state(self._generators) | {"elapsed": self._elapsed_steps.tolist()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a result of `get_state`."""
        try:
            elapsed = validate_array("elapsed", state["elapsed"], (self.num_envs,)).astype(np.int64)
        except (InputError, LookupError, TypeError) as error:
            raise create_state_error(error) from None
        self._generators, self._elapsed_steps = self._restore_state(state, self.num_envs), elapsed

    def get_autoreset_mask(self) -> Mask:
        """Return the (N,) mask of the sub-environments for which the next `step` is a reset."""
        is_next_step = self.autoreset_mode == AutoresetMode.NEXT_STEP
        return (self._elapsed_steps >= self._max_episode_steps) & is_next_step

    def render(self) -> tuple[Frames, ...] | None:
        return tuple(self._render_images()) if self.render_mode else None

    def _reset_episodes(self, mask: Mask) -> None:
        if mask.all():
            self._state = self.simulator.start(self._generators)
        elif mask.any():
            state = self._get_current_state()
            initial_state = self.simulator.start(
                [self._generators[i] for i in np.flatnonzero(mask)]
            )
            state.factors[mask], state.streams[mask] = initial_state
        self._elapsed_steps[mask] = 0

    def _build_info(self, targets: Targets, applied: Targets, present_mask: Mask) -> dict[str, Any]:
        """Return Gymnasium's batched `info`: a mask per key, and zeros outside `present_mask`."""
        factors = self._get_current_state().factors.copy()
        info: dict[str, Any] = {"targets": targets, "applied_targets": applied, "factors": factors}
        if present_mask is not self._full_mask:
            for values in info.values():
                values[~present_mask] = 0
        return info | {f"_{key}": present_mask.copy() for key in info}

    def _build_final_info(self, targets: Targets, applied: Targets, ended: Mask) -> dict[str, Any]:
        factors, streams = self._get_current_state()
        final_observations = np.full(self.num_envs, None)
        frames = self.simulator.observe(factors[ended], streams[ended])
        for index, frame in zip(np.flatnonzero(ended), frames, strict=True):
            final_observations[index] = frame
        return {
            "final_obs": final_observations,
            "_final_obs": ended.copy(),
            "final_info": self._build_info(targets.copy(), applied.copy(), ended),
            "_final_info": ended.copy(),
        }
