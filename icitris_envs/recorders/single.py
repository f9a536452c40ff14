"""Recording one environment."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat

import gymnasium
import numpy as np

from icitris_envs.errors import InputError
from icitris_envs.recorders.autoreset import PartialInfo
from icitris_envs.recorders.factors import FactorFunction
from icitris_envs.recorders.recording import (
    Recording,
    TargetFunction,
    create_unreported_reset_error,
)
from icitris_envs.store.files import PathLike
from icitris_envs.store.layout import NO_FRAME
from icitris_envs.store.sink import Sink

_FINAL_OBSERVATION_KEYS = "final_obs", "final_observation", "terminal_observation"


class RecordTransitions(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Record every step of any Gymnasium environment. `close` makes the last commit.

    Args:
        env: The environment. The recorder stores what it sees at this layer.
        path: A directory, or a `RingBuffer`.
        targets: `targets(action, info)` gives a step's 0/1 interventions. By default they are
            `info["targets"]`. False stores the actions and no targets.
        variable_names: Names for the targets; by default the environment's, else `c0`, `c1`, ...
        append: Continue the buffer at `path`, if there is one.
        truth: Keep the environment's ground truth beside the buffer, if it has any and neither
            a `targets` function nor `variable_names` is given.
        factors: `factors(info)` gives a frame's ground truth as a dictionary of numbers or vectors,
            which replaces the environment's. `ball` and `ball_x` belong to the variable `ball`.

    Raises:
        InputError: `path` holds data and `append` is not set, holds another environment, or has
            another writer.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        path: PathLike | Sink,
        targets: TargetFunction | Literal[False] | None = None,
        variable_names: Sequence[str] | None = None,
        append: bool = False,
        truth: bool = True,
        factors: FactorFunction | None = None,
    ) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise InputError("this is a vector environment; use RecordVectorTransitions")
        gymnasium.utils.RecordConstructorArgs.__init__(
            self,
            path=path,
            targets=targets,
            variable_names=variable_names,
            append=append,
            truth=truth,
            factors=factors,
            _disable_deepcopy=True,
        )
        gymnasium.Wrapper.__init__(self, env)
        self._recording = Recording(env, path, targets, variable_names, append, truth, factors)
        self._previous_index = NO_FRAME
        self._episode = 0
        # An episode's first frame is stored with its first step, so that no episode is empty.
        self._start: tuple[np.ndarray, Any] | None = None
        self._has_ended = False
        self._reset_keys: set[str] = set()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._previous_index, self._start, self._has_ended = NO_FRAME, None, False
        observation, info = self.env.reset(seed=seed, options=options)
        self._recording.monitor.events.clear()
        self._reset_keys = set(info)
        self._set_start(self._recording.convert_observation(observation), info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        recording = self._recording
        monitor, sink = recording.monitor, recording.sink
        stored_action, passed_action = recording.copy_action(action)
        if monitor.events:
            monitor.events.clear()
            self._previous_index, self._start = NO_FRAME, None
        is_recovered = self._previous_index == NO_FRAME and self._start is None
        if is_recovered:
            self._set_start(*recording.recover_observation())
        previous_index, start, had_ended = self._previous_index, self._start, self._has_ended
        # Cleared until the step is stored, so that no pair spans a step that raised.
        self._previous_index, self._start = NO_FRAME, None
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        was_reset = bool(monitor.events) and monitor.pop_calls()[0].item()
        has_ended = terminated or truncated
        self._has_ended = has_ended and not was_reset
        frame = recording.convert_observation(observation)
        if was_reset and had_ended and not has_ended:  # next-step autoreset takes no step
            self._set_start(frame, info)
            return result

        try:
            if is_recovered:
                recording.verify_recovery(frame)
            step_frame, step_info = self._get_final_step(info) if was_reset else (frame, info)
            truth = recording.get_truth(step_info)
            targets = recording.get_targets(passed_action, step_info)
        except Exception:
            self._set_start(frame, info)
            raise
        if start is not None:
            assert recording.layout
            previous_index, self._episode = sink.frames_added, sink.episodes_added
            sink.add(start[0], recording.layout.create_start_steps(1, self._episode)[0], start[1])
        row = previous_index, self._episode, reward, terminated, truncated, targets, stored_action
        sink.add(step_frame, row, truth)
        if was_reset:
            self._set_start(frame, info)
        else:
            self._previous_index = sink.frames_added - 1
        return result

    def close(self) -> None:
        try:
            self._recording.close()
        finally:
            super().close()

    def _set_start(self, frame: np.ndarray, info: dict[str, Any]) -> None:
        truth = self._recording.get_truth(info, is_start=True)
        self._start = frame.copy(), truth and tuple(map(np.array, truth))

    def _get_final_step(self, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the frame and `info` of a step after which an inner wrapper reset at once."""
        key = next((key for key in _FINAL_OBSERVATION_KEYS if key in info), None)
        if key is None:
            raise create_unreported_reset_error()
        remaining = PartialInfo({name: info[name] for name in info.keys() - self._reset_keys})
        return self._recording.convert_observation(info[key]), info.get("final_info", remaining)
