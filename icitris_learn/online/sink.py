"""The online learner as a destination for recorders, which handle every kind of episode end."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from icitris_envs.causal import TruthSchema
from icitris_envs.store.layout import NO_FRAME, Layout, count_starts
from icitris_envs.store.sink import Sink
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_observation
from icitris_learn.readers.stacking import join_frames, require_valid_stack
from icitris_learn.spaces import find_observation_key

MAX_ABANDONED_EPISODES = 1024  # episodes that were reset before they ended


class TransitionSink(Sink):
    """Joins a recorder's frames into transitions for `observe`. It takes no ground truth.

    Attributes:
        frame_shape: Of one frame.
        observation_shape: Of `stack` joined frames, which is what `observe` and the model take.
        key: The entry of a `Dict` observation that holds the frames, if it was named.
        infers_targets: Whether it takes actions alone, and ignores any targets.
    """

    def __init__(
        self,
        frame_shape: tuple[int, ...],
        variable_names: tuple[str, ...],
        stack: int,
        key: str | None,
        infers_targets: bool,
    ) -> None:
        self.infers_targets = infers_targets
        self.frame_shape, self.variable_names = frame_shape, variable_names
        require_valid_stack(stack)
        require_supported_observation(frame_shape, np.dtype(np.uint8))
        self.observation_shape = join_frames([np.empty((0, *frame_shape))] * stack).shape[1:]
        require_supported_observation(self.observation_shape, np.dtype(np.uint8))
        self.stack, self.key = int(stack), key
        # The last `stack` frames of each running episode, by the index of the newest.
        self._histories: dict[int, list[np.ndarray]] = {}
        self._max_history_count = MAX_ABANDONED_EPISODES

    @abstractmethod
    def observe(
        self,
        before: ArrayLike,
        after: ArrayLike,
        targets: ArrayLike | None,
        actions: ArrayLike | None = None,
    ) -> None: ...

    def _match_layout(self, layout: Layout) -> str | None:
        """Return the field that holds the frames, or None if observations are arrays."""
        dtype, names, key = layout.observation, layout.variable_names, None
        if dtype.names:
            shapes = {name: dtype[name].shape for name in dtype.names}
            key = find_observation_key(shapes, self.frame_shape, self.key)
        shape = (dtype if key is None else dtype[key]).shape
        names = self.variable_names if self.infers_targets else names
        is_reordered = set(names) == set(self.variable_names) and names != self.variable_names
        if (shape, len(names)) != (self.frame_shape, len(self.variable_names)) or is_reordered:
            raise DataError(
                f"the learner takes frames of shape {self.frame_shape} and the targets "
                f"{self.variable_names}, but these data have {shape} and {names}; create it with "
                "from_env, or give variable_names=None to learn from actions"
            )
        return key

    def _observe_windows(
        self, frames: np.ndarray, targets: np.ndarray, actions: np.ndarray
    ) -> None:
        """Observe the last transition of each of N windows of `stack` + 1 consecutive frames."""
        before = join_frames(list(frames[:, :-1].swapaxes(0, 1)))
        after = join_frames(list(frames[:, 1:].swapaxes(0, 1)))
        self.observe(before, after, targets, actions if actions.size else None)

    def begin(self, layout: Layout, system: TruthSchema | None = None) -> None:
        self._field, self._layout = self._match_layout(layout), layout
        self._max_history_count += 1

    def add(self, frame: Any, step: tuple[Any, ...], truth: tuple[Any, ...] | None) -> None:
        frames, steps = np.zeros(1, self._layout.observation), np.zeros(1, self._layout.step)
        frames[0], steps[0] = frame, step
        self.extend(frames, steps, None)

    def extend(self, frames: np.ndarray, steps: np.ndarray, truth: np.ndarray | None) -> None:
        frames = frames.astype(self._layout.observation.base, copy=False)
        frames = frames if self._field is None else frames[self._field]
        windows, rows = [], []
        for row, previous in enumerate(steps["previous"].tolist()):
            history = [] if previous == NO_FRAME else self._histories.pop(previous, [])
            history.append(frames[row].copy())
            if len(history) > self.stack:
                windows.append(history)
                rows.append(row)
            # Also after an episode end, since the environment may be stepped without a reset.
            self._histories[self.frames_added + row] = history[-self.stack :]
        self.frames_added += len(frames)
        self.episodes_added += count_starts(steps)
        max_count = max(self._max_history_count, MAX_ABANDONED_EPISODES + 2 * len(frames))
        self._max_history_count = max_count
        while len(self._histories) > max_count:
            del self._histories[next(iter(self._histories))]
        if rows:
            self._observe_windows(np.array(windows), steps["targets"][rows], steps["action"][rows])
