"""A single Gymnasium environment backed by a `Simulator`."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from icitris_envs.base_env import RENDER_FPS, BaseCausalEnv
from icitris_envs.config import check_choice
from icitris_envs.simulator import State

if TYPE_CHECKING:
    from icitris_envs.window import Window

StepResult = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class CausalEnv(BaseCausalEnv, gymnasium.Env):
    """An environment whose action is a set of interventions. It never terminates.

    `info` holds `targets`, the label of the step that produced this observation, and the ground
    truth `applied_targets` and `factors`.

    Args:
        simulator: The simulator's class, as `"module:Class"`. Registration supplies it.
        render_mode: `"rgb_array"`, `"human"` or None.
        **options: The fields of the simulator's config.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": RENDER_FPS}  # noqa: RUF012

    def __init__(self, simulator: str, render_mode: str | None = None, **options: Any) -> None:
        super().__init__(simulator, options, batch=())
        check_choice("render_mode", render_mode, (None, *self.metadata["render_modes"]))
        self.render_mode = render_mode
        self.observation_space = self._build_observation_space()
        self.action_space = self._action_format.single_space
        self._window: Window | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = state = self.simulator.start([self.np_random])
        no_targets = np.zeros(len(self.variable_names), bool)
        info = {
            "targets": no_targets,
            "applied_targets": no_targets.copy(),
            "factors": state.factors[0].copy(),
        }
        if self.render_mode == "human":
            self.render()
        return self.simulator.observe(*state)[0], info

    def step(self, action: Any) -> StepResult:
        result = self._step(self._get_current_state(), action)
        if self.render_mode == "human":
            self.render()
        return result

    def counterfactual(self, action: Any) -> StepResult:
        """Return what `step(action)` would, with the same noise, without changing the state."""
        factors, streams = self._get_current_state()
        return self._step(State(factors.copy(), streams.copy()), action)

    def get_state(self) -> dict[str, Any]:
        """Return the full state, including the random state, as JSON-serializable values."""
        return self._serialize_state([self.np_random])

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a result of `get_state`. Wrappers, such as the time limit, are not restored."""
        (self.np_random,) = self._restore_state(state, 1)

    def render(self) -> Any:
        if self.render_mode == "rgb_array":
            return self._render_images()[0]
        if self.render_mode == "human":
            from icitris_envs.window import Window  # loads pygame

            self._window = self._window or Window(self.spec.id if self.spec else "icitris")
            self._window.show(self._render_images()[0], fps=self.metadata["render_fps"])
        return None

    def close(self) -> None:
        if self._window:
            self._window.close()
            self._window = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_window": None}

    def _step(self, state: State, action: Any) -> StepResult:
        rewards, targets, applied = self.simulator.step(state, *self._action_format.parse(action))
        info = {
            "targets": targets[0],
            "applied_targets": applied[0],
            "factors": state.factors[0].copy(),
        }
        return self.simulator.observe(*state)[0], rewards.item(), False, False, info
