"""Interactive interventions from the keyboard."""

import string
from typing import Any

import gymnasium
import numpy as np

from icitris_envs.base_env import RENDER_FPS
from icitris_envs.config import check_integer, check_number
from icitris_envs.env import CausalEnv
from icitris_envs.errors import InputError
from icitris_envs.window import PanelRow, Window

_KEYS = "1234567890" + string.ascii_lowercase
_MAX_SHOWN_FACTORS = 5


class KeyboardController:
    """Converts key events into environment steps.

    A variable is targeted while its key is held, and once if the key was pressed between two steps.
    """

    step_count: int
    total_reward: float

    def __init__(self, env: CausalEnv, seed: int | None) -> None:
        self.env = env
        self.is_running, self.is_paused, self.uses_policy = True, False, False
        self._policy = env.default_policy(seed)
        self._variable_by_key = dict(zip(_KEYS, range(len(env.variable_names)), strict=False))
        for index, name in enumerate(env.variable_names):
            if name.endswith(("_left", "_right")):
                self._variable_by_key[name.rpartition("_")[2]] = index  # the arrow keys
        self._is_held = np.zeros(len(env.variable_names), bool)
        self._was_pressed = self._is_held.copy()
        self._has_pending_step = False
        self._reset_episode(seed)

    def handle_key(self, key: str, is_down: bool) -> None:
        if key in self._variable_by_key:
            self._is_held[self._variable_by_key[key]] = is_down
            self._was_pressed[self._variable_by_key[key]] |= is_down
        elif is_down:
            match key:
                case "space":
                    self.is_paused = not self.is_paused
                case "return":
                    self.is_paused = self._has_pending_step = True
                case "tab":
                    self.uses_policy = not self.uses_policy
                case "backspace":
                    self._reset_episode(None)
                case "escape":
                    self.is_running = False

    def advance_frame(self) -> None:
        if self.is_paused and not self._has_pending_step:
            return
        targets = self._is_held | self._was_pressed
        if self.uses_policy:
            targets |= self._policy.sample().astype(bool)
        _, reward, _, _, self.info = self.env.step(targets)
        self.step_count += 1
        self.total_reward += reward
        self._was_pressed[:] = self._has_pending_step = False

    def get_panel_rows(self) -> list[PanelRow]:
        """Return the panel's rows: each variable with its keys and factors, then the controls."""
        factor_variables = np.array([factor.variable for factor in self.env.system.factors])
        rows = [PanelRow("Key", "Intervene on", "True values")]
        for index, name in enumerate(self.env.variable_names):
            keys = " or ".join(
                key for key, variable in self._variable_by_key.items() if variable == index
            )
            values = self.info["factors"][factor_variables == index][:_MAX_SHOWN_FACTORS]
            is_active = self.info["targets"][index] or self._was_pressed[index]
            rows.append(
                PanelRow(keys, name, "  ".join(f"{value:.1f}" for value in values), is_active)
            )
        return [
            *rows,
            PanelRow(),
            PanelRow("space", "Pause", is_active=self.is_paused),
            PanelRow("return", "One step"),
            PanelRow("tab", "Random targets", is_active=self.uses_policy),
            PanelRow("backspace", "Restart"),
            PanelRow("escape", "Quit"),
            PanelRow(),
            PanelRow("", f"Step {self.step_count}", f"Reward {self.total_reward:.1f}"),
        ]

    def _reset_episode(self, seed: int | None) -> None:
        _, self.info = self.env.reset(seed=seed)
        self.step_count, self.total_reward = 0, 0.0


def play_in_window(
    env_id: str, seed: int | None = None, fps: float = RENDER_FPS, **options: Any
) -> None:
    """Run an environment in a window until it is closed. `options` go to `gymnasium.make`."""
    fps = check_number("fps", fps, 1, 1000)
    seed = None if seed is None else check_integer("seed", seed, 0)
    env = gymnasium.make(env_id, render_mode="rgb_array", **options).unwrapped
    if not isinstance(env, CausalEnv):
        raise InputError(f"{env_id} takes no interventions; choose one of icitris_envs.ENV_IDS")
    if env.config.has_position_actions:
        raise InputError(
            f"keys select targets, but actions={env.config.actions!r} takes positions; leave out "
            "`actions`"
        )
    window = Window(env_id.rpartition(":")[2])
    try:
        if not window.is_visible:
            raise InputError(
                "no display is available; use a desktop or `ssh -X`, or write a video with "
                "--video FILE.gif"
            )
        controller = KeyboardController(env, seed)
        while controller.is_running:
            window.show(env.render(), fps, controller.get_panel_rows())
            for key, is_down in window.poll_key_events():
                controller.handle_key(key, is_down)
            controller.advance_frame()
    finally:
        window.close()
