"""Writing a buffer to disk so that a crash loses at most the last second."""

import atexit
import io
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from icitris_envs.causal import TruthSchema
from icitris_envs.errors import InputError
from icitris_envs.store.blocks import BlockEncoder
from icitris_envs.store.files import PARTIAL, PathLike, read_json, write_json
from icitris_envs.store.layout import (
    NO_FRAME,
    Layout,
    count_starts,
    get_truth_dtype,
    reject_differences,
)
from icitris_envs.store.manifest import (
    BLOCKS,
    FACTORS,
    FRAMES,
    LOCK,
    MANIFEST,
    STEPS,
    SYSTEM,
    Extent,
    Manifest,
)
from icitris_envs.store.sink import Sink
from icitris_envs.store.system_json import system_to_json

COMMIT_INTERVAL_SECONDS = 1.0
_WRITERS: weakref.WeakSet[BufferWriter] = weakref.WeakSet()


class BufferWriter(Sink):
    """The exclusive writer of a buffer. A thread commits every second, even while idle.

    Data files are append-only. A commit syncs them and then replaces the manifest, which records
    their sizes. Readers ignore bytes beyond those sizes, and the next writer truncates them.

    Args:
        path: A new or empty directory, or with `append` an existing buffer.
        append: Continue the buffer, if there is one.

    Attributes:
        recordings: Metadata for the manifest; append to them before `begin`.

    Raises:
        InputError: `path` contains other data, or another writer has locked it.
    """

    def __init__(self, path: PathLike, append: bool = False) -> None:
        self.path = Path(path).absolute()
        self.recordings: list[dict[str, Any]] = []
        self._files: dict[str, io.FileIO] = {}
        self._staging_lock = threading.Lock()
        self._commit_lock = threading.Lock()
        self._close_event = threading.Event()
        self._stop_error: Exception | None = None
        self._was_error_raised = False
        with ExitStack() as resources:
            resources.callback(_acquire_lock(self.path).release)
            self._existing = self._read_existing(append)
            self._resources = resources.pop_all()
        if self._existing:
            self.frames_added = self._existing.frame_count
            self.episodes_added = self._existing.episode_count
            self.recordings += self._existing.recordings
        atexit.register(self.close)
        _WRITERS.add(self)

    def get_stored_layout(self) -> Layout | None:
        if self._files:
            return self._written.layout
        return self._existing.layout if self._existing else None

    def begin(self, layout: Layout, system: TruthSchema | None = None) -> None:
        with self._commit_lock, self._staging_lock:
            self._raise_if_stopped()
            is_first_call = not self._files
            if not is_first_call:
                self._check_appendable(self._written, layout, system)
            if is_first_call or not self.frames_added:
                self._open_files(layout, system)
        if is_first_call:
            threading.Thread(
                target=self._commit_periodically, name="icitris-commit", daemon=True
            ).start()

    def _open_files(self, layout: Layout, system: TruthSchema | None) -> None:
        if self._existing:
            self._check_appendable(self._existing, layout, system)
            self._written = replace(self._existing, recordings=self.recordings)
        else:
            names = [FRAMES, BLOCKS, STEPS, *([FACTORS] if system else [])]
            self._written = Manifest(layout, dict.fromkeys(names, Extent()), 0, 0, self.recordings)
            # Written first, so that an interruption always leaves a valid buffer.
            self._written.write(self.path)
        self._committed = self._written
        self._encoder = BlockEncoder(layout.observation)
        capacity = self._encoder.batch_frame_count
        self._frames = np.zeros(capacity, layout.observation)
        self._steps = np.zeros(capacity, layout.step)
        self._truth = np.zeros(capacity, get_truth_dtype(system)) if system else None
        files = {}
        for name, extent in self._written.files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).touch()
            files[name] = self._resources.enter_context(io.FileIO(self.path / name, "r+"))
            files[name].truncate(extent.size)
        if system and not self._existing:
            write_json(self.path / SYSTEM, system_to_json(system))
        self._files = files

    def add(self, frame: Any, step: tuple[Any, ...], truth: tuple[Any, ...] | None) -> None:
        with self._staging_lock:
            slot = self.frames_added - self._written.frame_count
            if self._stop_error or slot == len(self._frames):
                slot = self._get_free_slot()
            self._frames[slot] = frame
            self._steps[slot] = step
            if self._truth is not None:
                self._truth[slot] = truth
            self.episodes_added += step[0] == NO_FRAME
            self.frames_added += 1

    def extend(self, frames: np.ndarray, steps: np.ndarray, truth: np.ndarray | None) -> None:
        copied_count = 0
        while copied_count < len(frames):
            with self._staging_lock:
                slot = self._get_free_slot()
                count = min(len(frames) - copied_count, len(self._frames) - slot)
                source = slice(copied_count, copied_count + count)
                target = slice(slot, slot + count)
                self._frames[target] = frames[source]
                self._steps[target] = steps[source]
                if self._truth is not None:
                    assert truth is not None
                    self._truth[target] = truth[source]
                self.episodes_added += count_starts(steps[source])
                self.frames_added += count
            copied_count += count

    def extend_encoded(
        self, blocks: bytes, index: np.ndarray, steps: np.ndarray, truth: np.ndarray | None
    ) -> None:
        """As `extend`, for frames that are already compressed."""
        with self._staging_lock:
            self._raise_if_stopped()
            with self._stop_on_error():
                self._write_staged()
                self._write(blocks, index, steps, truth)
                self.frames_added = self._written.frame_count
                self.episodes_added = self._written.episode_count
            self._raise_if_stopped()

    def commit(self) -> None:
        """Make all added frames durable and visible to readers."""
        if self._files:
            self._commit()
            self._raise_if_stopped()

    def close(self) -> None:
        """Commit and release the lock. Raises any write error that has not been raised yet."""
        if self._close_event.is_set():
            return
        self._close_event.set()
        atexit.unregister(self.close)
        try:
            if not self._was_error_raised:
                self.commit()
        finally:
            with self._commit_lock, self._staging_lock:
                self._stop_error = InputError(f"the recording into {self.path} is closed")
                self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _disable_after_fork(self) -> None:
        """Disable this copy of the writer: its file offsets would overwrite the parent's data."""
        # The parent's commit thread may have held either lock, and does not exist in the child.
        self._staging_lock, self._commit_lock = threading.Lock(), threading.Lock()
        self._close_event = threading.Event()
        self._close_event.set()
        self._stop_error = InputError(
            f"the recording into {self.path} belongs to the parent of this forked process; create "
            "the recorder after the fork, with one directory for each process"
        )

    def _read_existing(self, append: bool) -> Manifest | None:
        if not (self.path / MANIFEST).exists():
            return None
        manifest = Manifest.read(self.path)
        if manifest.frame_count and not append:
            raise InputError(
                f"{self.path} already holds {manifest.frame_count:,} frames; add to them with "
                "--append (append=True), or choose another directory"
            )
        return manifest if manifest.frame_count else None

    def _check_appendable(
        self, stored: Manifest, layout: Layout, system: TruthSchema | None
    ) -> None:
        differences = self.compare_layout(stored.layout, layout)
        if (FACTORS in stored.files) != (system is not None):
            differences.append("only one of the two has ground truth")
        elif system and read_json(self.path / SYSTEM) != system_to_json(system):
            differences.append("the true causal system differs")
        reject_differences(f"{self.path} was recorded from another environment", differences)
        for name in stored.files:
            stored.check_size(self.path, name)

    def _get_free_slot(self) -> int:
        if self._stop_error is None and self.frames_added - self._written.frame_count == len(
            self._frames
        ):
            with self._stop_on_error():
                self._write_staged()
        self._raise_if_stopped()
        return self.frames_added - self._written.frame_count

    def _write_staged(self) -> None:
        if (count := self.frames_added - self._written.frame_count) > 0:
            truth = None if self._truth is None else self._truth[:count]
            self._write(*self._encoder.encode(self._frames[:count]), self._steps[:count], truth)

    def _write(
        self, blocks: bytes, index: np.ndarray, steps: np.ndarray, truth: np.ndarray | None
    ) -> None:
        written = self._written
        parts = {FRAMES: blocks, BLOCKS: index.tobytes(), STEPS: steps.tobytes()}
        if truth is not None:
            parts[FACTORS] = truth.tobytes()
        for name, data in parts.items():
            self._files[name].seek(written.files[name].size)
            remaining = memoryview(data)
            while remaining:
                remaining = remaining[self._files[name].write(remaining) :]
        # A single assignment: after a Ctrl-C before it, the same frames are rewritten at the same
        # offsets.
        self._written = replace(
            written,
            files={name: written.files[name].append_bytes(data) for name, data in parts.items()},
            frame_count=written.frame_count + len(steps),
            episode_count=written.episode_count + count_starts(steps),
        )

    def _commit(self) -> None:
        with self._commit_lock, self._stop_on_error():
            with self._staging_lock:
                if self._stop_error:
                    return
                self._write_staged()
                manifest = self._written
            # The staging lock is released, so that recording continues during the sync.
            if manifest is not self._committed:
                for file in self._files.values():
                    os.fsync(file.fileno())
                manifest.write(self.path)
                self._committed = manifest

    def _commit_periodically(self) -> None:
        while not self._stop_error and not self._close_event.wait(COMMIT_INTERVAL_SECONDS):
            self._commit()

    @contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        # After a failed write or sync, the disk's state is unknown, so nothing more is committed.
        try:
            yield
        except OSError as error:
            # A commit that is in progress in the other thread may still add frames.
            self._stop_error = OSError(
                error.errno,
                f"{error.strerror}: the recording stopped. {self.path} keeps at least the "
                f"{self._committed.frame_count:,} frames that were committed; after fixing the "
                "cause, continue with --append (append=True)",
            )

    def _raise_if_stopped(self) -> None:
        if self._stop_error:
            self._was_error_raised = True
            raise self._stop_error


def _disable_inherited_writers() -> None:
    for writer in _WRITERS:
        writer._disable_after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_disable_inherited_writers)


def _acquire_lock(directory: Path) -> filelock.BaseFileLock:
    """Acquire the buffer's lock, which the operating system releases when its process exits."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; choose a new or empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    names = {entry.name for entry in directory.iterdir()}
    if MANIFEST not in names and names - {LOCK, MANIFEST + PARTIAL}:
        raise InputError(
            f"{directory} is not a buffer and not empty; choose a new or empty directory"
        )
    lock = filelock.FileLock(directory / LOCK, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"another writer is recording into {directory}; close it or wait for it, or record "
            "into another directory and combine the two with `icitris merge`"
        ) from None
    return lock
