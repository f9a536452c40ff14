"""The online learner's replay buffer: compressed transitions, with random eviction."""

import math
import struct
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import zstandard
from numpy.typing import NDArray

from icitris_envs.store.layout import NO_ACTION
from icitris_learn.data import TransitionDataset
from icitris_learn.nn.actions import select_usable_actions

MAX_BYTES = 2**30
# Whole runs are evicted, because training is fastest on consecutive transitions.
MAX_RUN_LENGTH = 2048
MAX_RUN_BYTES = 2**26
MIN_RUN_COUNT = 8
STEP_FORMAT = struct.Struct("=2q")


@dataclass
class Run:
    """Transitions that arrived together. Each step holds the indices of its two frames.

    A transition exists once it is in `steps`, so an interruption leaves only unused bytes. No
    field has a container for each transition, since those would trigger garbage collections.
    """

    first_index: int = 0
    frames: list[bytes] = field(default_factory=list)
    steps: bytearray = field(default_factory=bytearray)
    targets: bytearray = field(default_factory=bytearray)
    actions: bytearray = field(default_factory=bytearray)
    byte_count: int = 0

    @property
    def step_count(self) -> int:
        return len(self.steps) // STEP_FORMAT.size

    def get_steps(self) -> NDArray[np.int64]:
        return np.frombuffer(bytes(self.steps), np.int64).reshape(-1, 2)


class ReplayBuffer:
    """At most `capacity` transitions and about `MAX_BYTES`. When full, it evicts a random run.

    A transition's probability of being retained therefore decays exponentially with its age.

    Attributes:
        shape, dtype: Of one observation, which joins `stack` frames.
        action_type: One action's dtype, shape included; `NO_ACTION` if actions are not stored.
        runs: In order of arrival. Only the last one changes.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        names: tuple[str, ...],
        capacity: int,
        stack: int = 1,
        action_type: np.dtype = NO_ACTION,
    ) -> None:
        self.shape, self.dtype, self.names, self.capacity = shape, dtype, names, capacity
        self.stack, self.action_type = stack, action_type
        self.runs = [Run()]
        frame_bytes = dtype.itemsize * math.prod(shape)
        self._run_length = min(
            MAX_RUN_LENGTH, capacity // MIN_RUN_COUNT, MAX_RUN_BYTES // frame_bytes
        )
        # The last run's frames that no transition starts from yet; a later one may continue them.
        self._open_frame_indices: dict[bytes, int] = {}

    def __len__(self) -> int:
        return sum(run.step_count for run in self.runs)

    @property
    def added_count(self) -> int:
        """The number of transitions that were ever added."""
        return self.runs[-1].first_index + self.runs[-1].step_count

    def add(
        self,
        before: np.ndarray,
        after: np.ndarray,
        targets: NDArray[np.bool_],
        actions: np.ndarray | None = None,
    ) -> None:
        """`actions` are of `action_type`. None drops all actions, since training needs each one."""
        if actions is None:
            self.action_type, actions = NO_ACTION, np.zeros(len(targets), NO_ACTION)
        store = partial(self._store_frame, zstandard.ZstdCompressor(level=1))
        for old, new, target_mask, action in zip(before, after, targets, actions, strict=True):
            if self.runs[-1].step_count >= self._run_length:
                self._begin_run()
            run, old_bytes, new_bytes = self.runs[-1], old.tobytes(), new.tobytes()
            start = self._open_frame_indices.pop(old_bytes, None)
            start = store(old_bytes) if start is None else start
            end = self._open_frame_indices[new_bytes] = store(new_bytes)
            index = run.step_count
            run.targets[index * len(target_mask) :] = target_mask.tobytes()
            run.actions[index * self.action_type.itemsize :] = action.tobytes()
            run.steps.extend(STEP_FORMAT.pack(start, end))

    def _store_frame(self, compressor: zstandard.ZstdCompressor, frame: bytes) -> int:
        run = self.runs[-1]
        # The copy frees the capacity that the compressor reserves for the worst case.
        run.frames.append(bytes(memoryview(compressor.compress(frame))))
        run.byte_count += len(run.frames[-1])
        return len(run.frames) - 1

    def _begin_run(self) -> None:
        rng = np.random.default_rng(self.added_count)
        self._open_frame_indices.clear()
        self.runs.append(Run(self.added_count))
        while (
            len(self) + self._run_length > self.capacity
            or sum(run.byte_count for run in self.runs) > MAX_BYTES
        ):
            del self.runs[rng.integers(len(self.runs) - 1)]

    def take_snapshot(self) -> ReplayBuffer:
        """Return a read-only copy that later additions do not change. It shares the frames."""
        snapshot, last = copy(self), self.runs[-1]
        copied = {name: copy(value) for name, value in vars(last).items()}
        snapshot.runs, snapshot._open_frame_indices = [*self.runs[:-1], replace(last, **copied)], {}
        return snapshot

    def get_targets(self, latest_count: int | None = None) -> NDArray[np.bool_]:
        """Return (T, K) in order of arrival: all, or at most the last `latest_count`."""
        parts: list[bytearray] = []
        missing_count = count = min(len(self), len(self) if latest_count is None else latest_count)
        for run in reversed(self.runs):
            if missing_count <= 0:
                break
            start, size = max(0, run.step_count - missing_count), len(self.names)
            parts.append(run.targets[start * size : run.step_count * size])
            missing_count -= run.step_count
        return np.frombuffer(bytearray().join(parts[::-1]), bool).reshape(count, len(self.names))

    def get_actions(self, latest_run_count: int = 0) -> np.ndarray:
        """Return (T, ...) in order of arrival; (T, 0) if no actions are stored."""
        runs, size = self.runs[-latest_run_count:], self.action_type.itemsize
        content = bytearray().join(run.actions[: run.step_count * size] for run in runs)
        return np.ndarray(sum(run.step_count for run in runs), self.action_type, content)

    def create_dataset(self, latest_run_count: int = 0) -> TransitionDataset:
        """Return all transitions, or those of the latest runs alone."""
        frames, steps = _concatenate_runs(self.runs[-latest_run_count:])

        def read(indices: np.ndarray) -> np.ndarray:
            decompress = zstandard.ZstdDecompressor().decompress
            raw = bytearray().join(decompress(frames[i]) for i in indices.ravel().tolist())
            return np.frombuffer(raw, self.dtype).reshape(*indices.shape, *self.shape)

        before, after = np.ascontiguousarray(steps.T)
        return TransitionDataset(
            read,
            len(frames),
            self.shape,
            self.dtype,
            before,
            after,
            self.get_targets(len(steps)),
            self.names,
            stack=self.stack,
            actions=select_usable_actions(self.get_actions(latest_run_count)),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        frames = [frame for run in self.runs for frame in run.frames]
        sizes = [(run.first_index, len(run.frames), run.step_count) for run in self.runs]
        return {
            "frames": np.frombuffer(b"".join(frames), np.uint8),
            "frame_sizes": np.array([len(frame) for frame in frames], np.int64),
            "steps": np.concatenate([run.get_steps() for run in self.runs]),
            "targets": self.get_targets(),
            "actions": np.frombuffer(self.get_actions().tobytes(), np.uint8),
            "runs": np.array(sizes, np.int64),
            "tips": np.array([*self._open_frame_indices.values()], np.int64),
        }

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Load the state that `to_arrays` returned. Version 1 has no `actions`."""
        frames = [x.tobytes() for x in np.split(arrays["frames"], arrays["frame_sizes"].cumsum())]
        action_shape = len(arrays["steps"]), self.action_type.itemsize
        actions = arrays.get("actions", np.zeros(0, np.uint8)).reshape(action_shape)
        self.runs = []
        first_frame = first_step = 0
        for first_index, frame_count, step_count in arrays["runs"].tolist():
            run_frames = frames[first_frame : first_frame + frame_count]
            rows = slice(first_step, first_step + step_count)
            steps = bytearray(arrays["steps"][rows].astype(np.int64).tobytes())
            columns = (bytearray(values[rows].tobytes()) for values in (arrays["targets"], actions))
            run = Run(first_index, run_frames, steps, byte_count=sum(map(len, run_frames)))
            run.targets, run.actions = columns
            self.runs.append(run)
            first_frame, first_step = first_frame + frame_count, first_step + step_count
        last_frames = self.runs[-1].frames
        self._open_frame_indices = {
            zstandard.decompress(last_frames[index]): index for index in arrays["tips"].tolist()
        }


def _concatenate_runs(runs: list[Run]) -> tuple[list[bytes], NDArray[np.int64]]:
    frames: list[bytes] = []
    steps = []
    for run in runs:
        steps.append(run.get_steps() + len(frames))
        frames += run.frames
    return frames, np.concatenate(steps)
