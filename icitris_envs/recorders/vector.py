"""Recording a vector environment into one buffer."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from icitris_envs.errors import InputError
from icitris_envs.recorders.autoreset import (
    MASKED_RESET_CLASSES,
    Autoreset,
    get_final_observation,
    get_step_info,
)
from icitris_envs.recorders.factors import FactorFunction
from icitris_envs.recorders.monitor import Mask
from icitris_envs.recorders.recording import (
    Recording,
    TargetFunction,
    create_missing_targets_error,
    create_unreported_reset_error,
)
from icitris_envs.recorders.spaces import ConversionError, convert_value
from icitris_envs.store.files import PathLike
from icitris_envs.store.layout import NO_FRAME, get_truth_dtype
from icitris_envs.store.sink import Sink
from icitris_envs.vector import CausalVectorEnv


class RecordVectorTransitions(VectorWrapper):
    """Record every step of any Gymnasium vector environment, in any autoreset mode.

    The arguments are those of `RecordTransitions`, except that `targets(actions, info)` and
    `factors(info)` take and return batched values. For an episode that just ended, that `info`
    describes its last step, never the reset.
    """

    def __init__(
        self,
        env: VectorEnv,
        path: PathLike | Sink,
        targets: TargetFunction | Literal[False] | None = None,
        variable_names: Sequence[str] | None = None,
        append: bool = False,
        truth: bool = True,
        factors: FactorFunction | None = None,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise InputError("env is not a Gymnasium vector environment; use RecordTransitions")
        super().__init__(env)
        self._autoreset = Autoreset(env)
        self._targets_from_info = targets is None
        self._recording = Recording(env, path, targets, variable_names, append, truth, factors)
        count = env.num_envs
        self._previous_indices = np.full(count, NO_FRAME)
        self._episodes = np.zeros(count, np.int64)
        # An episode's first frame is stored with its first step, so that no episode is empty.
        self._has_start = np.zeros(count, bool)
        self._start_frames = np.zeros(count, self._recording.observation_type)
        self._start_truth: np.ndarray | None = None
        self._autoreset_mask = np.zeros(count, bool)  # where the next step is a reset
        self._reset_keys: set[str] = set()
        self._may_ignore_mask = not isinstance(env.unwrapped, MASKED_RESET_CLASSES)
        self._last_frames: np.ndarray | None = None  # only if `_may_ignore_mask`

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._apply_external_calls()
        # Read first, because Gymnasium removes the mask from `options`.
        requested = np.full(self.num_envs, (options or {}).get("reset_mask", True), bool)
        observations, info = self.env.reset(seed=seed, options=options)
        was_reset = requested | self._recording.monitor.pop_calls()[0]
        self._end_episodes(was_reset)
        frames = self._recording.convert_observation(observations)
        if self._may_ignore_mask:
            last_frames, self._last_frames = self._last_frames, frames.copy()
            kept = ~was_reset
            if last_frames is None or last_frames[kept].tobytes() != frames[kept].tobytes():
                was_reset[:] = True
                self._end_episodes(was_reset)
        if not self._autoreset.persists_after_reset:
            self._autoreset_mask &= ~was_reset
        self._reset_keys.update(info)
        self._set_starts(was_reset, frames, info)
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        recording = self._recording
        stored_actions, passed_actions = recording.copy_action(actions)
        self._apply_external_calls()
        stepping = ~self._autoreset_mask
        recovered = stepping & ~self._has_start & (self._previous_indices == NO_FRAME)
        if is_recovered := recovered.any():
            self._set_starts(recovered, *recording.recover_observation())
        previous, starting = self._previous_indices, self._has_start & stepping
        # Cleared until the step is stored, so that no pair spans a step that raised.
        self._previous_indices = np.full(self.num_envs, NO_FRAME)
        self._has_start = np.zeros(self.num_envs, bool)
        observations, rewards, terminated, truncated, info = result = self.env.step(actions)
        ended = np.logical_or(np.asarray(terminated), np.asarray(truncated))
        has_final = self._autoreset.is_same_step(info) and ended.any()
        was_reset = ended if has_final else self._autoreset_mask
        if self._autoreset.mode == AutoresetMode.NEXT_STEP:
            self._autoreset_mask = ended
        monitor = recording.monitor
        has_unreported_reset = monitor.events and (monitor.pop_calls()[0] & ~was_reset).any()
        frames = recording.convert_observation(observations)
        if self._may_ignore_mask:
            self._last_frames = frames.copy()

        if stepping.any():
            try:
                if has_unreported_reset:
                    raise create_unreported_reset_error()
                if is_recovered:
                    recording.verify_recovery(frames)
                step_frames, step_info = frames, info
                if has_final:
                    step_frames = self._insert_final_frames(frames, info, ended)
                    step_info = get_step_info(info, ended, self._reset_keys)
                truth = self._get_truth(step_info)
                targets = self._get_targets(passed_actions, step_info, stepping)
            except Exception:
                self._set_starts(np.ones(self.num_envs, bool), frames, info)
                raise
            assert recording.layout
            if starting.any():
                count, episode = int(starting.sum()), recording.sink.episodes_added
                starts = recording.layout.create_start_steps(count, episode)
                self._episodes[starting] = starts["episode"]
                previous[starting] = self._store_frames(
                    starting, self._start_frames, starts, self._start_truth
                )
            steps = np.zeros(self.num_envs, recording.layout.step)
            steps["previous"], steps["episode"] = previous, self._episodes
            steps["terminated"], steps["truncated"] = terminated, truncated
            steps["reward"], steps["targets"], steps["action"] = rewards, targets, stored_actions
            indices = self._store_frames(stepping, step_frames, steps[stepping], truth)
            self._previous_indices[stepping] = indices
        self._set_starts(was_reset, frames, info)
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self._recording.close()
        finally:
            super().close(**kwargs)

    def _apply_external_calls(self) -> None:
        """End the episodes whose state was replaced below this wrapper since its last call."""
        if not self._recording.monitor.events:
            return
        was_reset, was_restored = self._recording.monitor.pop_calls()
        if self._may_ignore_mask:
            was_reset[:] = was_reset.any()
        self._end_episodes(was_reset | was_restored)
        if isinstance(core := self.unwrapped, CausalVectorEnv):
            self._autoreset_mask = core.get_autoreset_mask()  # its state has the episode lengths
        elif not self._autoreset.persists_after_reset:
            self._autoreset_mask &= ~was_reset

    def _end_episodes(self, mask: Mask) -> None:
        self._previous_indices[mask], self._has_start[mask] = NO_FRAME, False

    def _set_starts(self, mask: Mask, frames: np.ndarray, info: dict[str, Any]) -> None:
        if not mask.any():
            return
        self._previous_indices[mask] = NO_FRAME
        self._start_frames = self._start_frames.astype(frames.dtype, copy=False)
        self._start_frames[mask] = frames[mask]
        if (truth := self._get_truth(info, is_start=True)) is not None:
            assert self._start_truth is not None
            self._start_truth[mask] = truth[mask]
        self._has_start |= mask

    def _insert_final_frames(
        self, frames: np.ndarray, info: dict[str, Any], ended: Mask
    ) -> np.ndarray:
        """Return a copy of `frames` with the last frames of the episodes in `ended`."""
        frames, dtype = frames.copy(), self._recording.observation_type
        for index in np.flatnonzero(ended).tolist():
            # Gymnasium rounds every other observation to the batch's float type in the same way.
            try:
                final = get_final_observation(info, index)
                frames[index] = convert_value(final, dtype, round_floats=True)
            except ConversionError as error:
                raise InputError(
                    f'info["final_obs"] does not fit observation_space: {error}; a wrapper that '
                    "transforms observations must transform it too"
                ) from None
        return frames

    def _get_targets(self, actions: Any, info: dict[str, Any], stepping: Mask) -> np.ndarray:
        if self._targets_from_info and "_targets" in info and (stepping & ~info["_targets"]).any():
            raise create_missing_targets_error()  # an absent entry would read as "no intervention"
        return self._recording.get_targets(actions, info)

    def _get_truth(self, info: dict[str, Any], is_start: bool = False) -> np.ndarray | None:
        values = self._recording.get_truth(info, is_start)
        if values is None or self._recording.system is None:
            return None
        if self._start_truth is None:
            self._start_truth = np.zeros(self.num_envs, get_truth_dtype(self._recording.system))
            self._start_truth["factors"] = np.nan
        rows = np.zeros_like(self._start_truth)
        rows["factors"], rows["applied_targets"] = values
        return rows

    def _store_frames(
        self, mask: Mask, frames: np.ndarray, steps: np.ndarray, truth: np.ndarray | None
    ) -> NDArray[np.int64]:
        """Add the frames of the sub-environments in `mask`, and return their frame indices."""
        sink, rows = self._recording.sink, slice(None) if mask.all() else mask
        indices = sink.frames_added + np.arange(len(steps))
        sink.extend(frames[rows], steps, None if truth is None else truth[rows])
        return indices
