"""The interface of every buffer. It has no access to ground truth."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from icitris_envs.errors import InputError
from icitris_envs.store.layout import NO_FRAME, Layout

CHUNK_BYTES = 8 * 2**20


class Windows(NamedTuple):
    """N runs of L consecutive steps. Step `i` leads from `frames[:, i]` to `frames[:, i + 1]`."""

    frames: np.ndarray
    targets: NDArray[np.bool_]
    actions: np.ndarray
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


class Buffer(ABC):
    """T transitions over frames that are each stored once.

    `len(buffer)` is T, and `buffer[indices]` gives `(before, after, targets)`: x^t, x^{t+1} and
    the interventions I^{t+1} that led from one to the other. No transition spans a reset.
    """

    layout: Layout
    observation_names: tuple[str, ...] = ()
    """One for each value of a vector observation, if they have names."""

    @property
    @abstractmethod
    def steps(self) -> np.ndarray:
        """One `layout.step` row for each frame."""

    @abstractmethod
    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        """Return the frames for a flat array of valid frame indices."""

    def refresh(self) -> int:
        """Load a writer's new commits, and return the number of new transitions."""
        return 0

    @property
    def variable_names(self) -> tuple[str, ...]:
        return self.layout.variable_names

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self.layout.observation.shape

    @property
    def observation_dtype(self) -> np.dtype:
        return self.layout.observation.base

    @property
    def frame_count(self) -> int:
        return len(self.steps)

    def __len__(self) -> int:
        return len(self._after_indices)

    def __getitem__(self, indices: Any) -> tuple[np.ndarray, np.ndarray, NDArray[np.bool_]]:
        after = self._after_indices[_as_index(indices)]
        frames = self.frames(np.stack([self.steps["previous"][after], after]))
        return frames[0], frames[1], self.steps["targets"][after].copy()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} transitions, {self.frame_count:,} frames>"

    def frames(self, indices: ArrayLike | slice) -> np.ndarray:
        """Return the frames at `indices`, shaped `(*indices.shape, *observation_shape)`."""
        frame_indices = resolve_indices(indices, self.frame_count)
        if not frame_indices.size:
            return np.empty(frame_indices.shape, self.layout.observation)
        frames = self._read_frames(frame_indices.ravel())
        return frames.reshape(frame_indices.shape + self.observation_shape)

    def chunks(self) -> Iterator[slice]:
        """Yield slices that cover all frames in order, a few megabytes each."""
        size = self.layout.count_frames_in(CHUNK_BYTES)
        return (slice(start, start + size) for start in range(0, self.frame_count, size))

    def pairs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the frame indices before and after each transition, both (T,)."""
        return self._get_column("previous"), self._after_indices.copy()

    def targets(self) -> NDArray[np.bool_]:
        """Return the (T, K) mask of the variables that were intervened on."""
        return self._get_column("targets")

    def actions(self) -> np.ndarray:
        """Return the (T, ...) actions; (T, 0) if none were stored."""
        return self._get_column("action")

    def rewards(self) -> NDArray[np.float64]:
        return self._get_column("reward")

    def terminated(self) -> NDArray[np.bool_]:
        return self._get_column("terminated")

    def truncated(self) -> NDArray[np.bool_]:
        return self._get_column("truncated")

    def episode_ids(self) -> NDArray[np.int64]:
        """Return the (T,) episode of each transition. Episodes are numbered as they start."""
        return self._get_column("episode")

    def episodes(self) -> list[NDArray[np.int64]]:
        """Return the frame indices of each episode, in temporal order."""
        ids = self.steps["episode"]
        order = np.argsort(ids, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1) if len(ids) else []

    def window_starts(self, length: int) -> NDArray[np.int64]:
        """Return the transitions at which `length` consecutive steps of one episode begin."""
        _check_length(length)
        starts, last = np.arange(len(self)), self._after_indices
        for _ in range(length - 1):
            last = self._next_indices[last]
            starts, last = starts[last != NO_FRAME], last[last != NO_FRAME]
            if not len(starts):
                break
        return starts

    def windows(self, starts: ArrayLike, length: int) -> Windows:
        """Return the `length` consecutive steps that begin at each of the transitions `starts`."""
        _check_length(length)
        after = self._after_indices[_as_index(starts)]
        columns = [self.steps["previous"][after], after]
        for _ in range(length - 1):
            columns.append(self._next_indices[columns[-1]])
            if np.any(columns[-1] == NO_FRAME):
                raise InputError(
                    f"a window of {length} steps runs past the end of its episode; "
                    f"choose the starts from window_starts({length})"
                )
        frame_indices = np.stack(columns, axis=-1)
        steps = self.steps[frame_indices[..., 1:]]
        names = "targets", "action", "reward", "terminated", "truncated"
        return Windows(self.frames(frame_indices), *(steps[name].copy() for name in names))

    def _get_column(self, name: str) -> np.ndarray:
        return self.steps[name][self._after_indices]

    @cached_property
    def _after_indices(self) -> NDArray[np.int64]:
        return np.flatnonzero(self.steps["previous"] != NO_FRAME)

    @cached_property
    def _next_indices(self) -> NDArray[np.int64]:
        next_indices = np.full(self.frame_count, NO_FRAME)
        next_indices[self._get_column("previous")] = self._after_indices
        return next_indices

    def _invalidate_step_cache(self) -> None:
        for cached in ("_after_indices", "_next_indices"):
            self.__dict__.pop(cached, None)


def resolve_indices(indices: ArrayLike | slice, length: int) -> NDArray[np.int64]:
    """Return `np.arange(length)[indices]`, at a cost that does not grow with `length`."""
    index = _as_index(indices)
    if isinstance(index, slice):
        return np.arange(*index.indices(length))
    if index.dtype == bool:
        return np.arange(length)[index]
    if index.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {index.dtype}")
    if index.size and not -length <= int(index.min()) <= int(index.max()) < length:
        raise IndexError(
            f"indices {index.min()} to {index.max()} are out of range for length {length}"
        )
    return np.asarray(index.astype(np.int64) % max(length, 1))


def _as_index(indices: ArrayLike | slice) -> np.ndarray | slice:
    if isinstance(indices, slice):
        return indices
    index = np.asarray(indices)
    return index if index.size else index.astype(np.int64)


def _check_length(length: int) -> None:
    if length < 1:
        raise InputError(f"length must be at least 1, not {length}")
