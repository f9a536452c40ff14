"""A buffer in memory that keeps only the latest frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from icitris_envs.causal import TruthSchema
from icitris_envs.config import check_integer
from icitris_envs.errors import InputError
from icitris_envs.store.buffer import Buffer
from icitris_envs.store.layout import NO_FRAME, Layout, count_starts, reject_differences
from icitris_envs.store.sink import Sink

MAX_RING_BYTES = 64 * 2**30


class RingBuffer(Buffer, Sink):
    """The latest `capacity` frames, uncompressed and without ground truth.

    Give it to a recorder in place of a path, and read it between steps, from the same thread.
    Frame 0 is the oldest frame kept, so indices shift as frames arrive. A transition is evicted
    with its first frame.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = check_integer("capacity", capacity, 2)
        self._rows = np.zeros(0, [("previous", "<i8")])
        self._ordered_steps: np.ndarray | None = None
        self._layout: Layout | None = None

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        if self._layout is None:
            raise InputError("the ring buffer is empty; record into it first")
        return self._layout

    def get_stored_layout(self) -> Layout | None:
        return self._layout

    def begin(self, layout: Layout, system: TruthSchema | None = None) -> None:
        if self._layout:
            differences = self.compare_layout(self._layout, layout)
            reject_differences("the ring holds another environment", differences)
        if self.frames_added:
            return
        byte_count = self.capacity * (layout.observation.itemsize + layout.step.itemsize)
        if byte_count > MAX_RING_BYTES:
            raise InputError(
                f"capacity={self.capacity:,} needs {byte_count / 2**30:,.0f} GiB, and the limit is "
                f"{MAX_RING_BYTES // 2**30} GiB; lower the capacity, or record to disk"
            )
        self._layout = layout
        self._frames = np.zeros(self.capacity, layout.observation)
        self._rows = np.zeros(self.capacity, layout.step)
        self._invalidate_step_cache()

    def add(self, frame: Any, step: tuple[Any, ...], truth: tuple[Any, ...] | None) -> None:
        slot = self.frames_added % self.capacity
        self._frames[slot], self._rows[slot] = frame, step
        self.episodes_added += step[0] == NO_FRAME
        self.frames_added += 1
        self._invalidate_step_cache()

    def extend(self, frames: np.ndarray, steps: np.ndarray, truth: np.ndarray | None) -> None:
        kept = slice(-self.capacity, None)
        slots = (self.frames_added + np.arange(len(frames))[kept]) % self.capacity
        self._frames[slots], self._rows[slots] = frames[kept], steps[kept]
        self.episodes_added += count_starts(steps)
        self.frames_added += len(frames)
        self._invalidate_step_cache()

    @property
    def frames_dropped(self) -> int:
        """The number of evicted frames; add it to a frame index to get a stable one."""
        return max(0, self.frames_added - self.capacity)

    @property
    def steps(self) -> np.ndarray:
        if self._ordered_steps is None:
            slots = np.arange(self.frames_dropped, self.frames_added) % self.capacity
            steps = self._rows.take(slots)
            steps["previous"] = np.maximum(steps["previous"] - self.frames_dropped, NO_FRAME)
            self._ordered_steps = steps
        return self._ordered_steps

    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        return self._frames[(indices + self.frames_dropped) % self.capacity]

    def _invalidate_step_cache(self) -> None:
        self._ordered_steps = None
        super()._invalidate_step_cache()
