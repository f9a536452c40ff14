"""Reading a buffer while another process writes it."""

import hashlib
import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.files import PathLike
from icitris_envs.store.layout import NO_FRAME
from icitris_envs.store.manifest import MANIFEST
from icitris_envs.store.reader import DiskBuffer, open_buffer
from icitris_learn.errors import DataError

POLL_INTERVAL_SECONDS = 0.1
HASHED_TRANSITION_COUNT = 16


def wait_for_buffer(data: Buffer | PathLike, timeout: float) -> DiskBuffer:
    """Return the buffer, whose writer may take `timeout` seconds to make its first commit."""
    if not isinstance(data, Buffer):
        deadline = time.monotonic() + timeout
        while not Path(data, MANIFEST).exists() and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
        data = open_buffer(data)
    if not isinstance(data, DiskBuffer):
        raise DataError("only a recorded directory can be followed; give other data to `observe`")
    return data


@dataclass
class BufferCursor:
    """The number of observed transitions of `buffer`, also if it was moved or copied.

    Attributes:
        positions: The counts of all recordings, by "<path> <first hash>:<prefix hash>". The hashes
            identify the first transition, and all that were observed. Version 1 has only the first.
    """

    buffer: DiskBuffer
    positions: dict[str, int]

    def find_position(self) -> tuple[str | None, int]:
        """Return the key and count of the longest observed prefix of the buffer."""
        first_hash, matches = self._hash_transitions([0]), []
        for key, count in self.positions.items():
            path, _, hashes = key.rpartition(" ")
            if not hashes.startswith(first_hash) or count > len(self.buffer):
                continue
            if hashes == first_hash:
                if Path(path) == self.buffer.path.resolve() or not Path(path).exists():
                    matches.append((key, count))
            elif hashes == self._hash_prefix(count):
                matches.append((key, count))
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def store_position(self, previous_key: str | None, count: int) -> None:
        """A copy at another path keeps its own entry, since it may grow differently."""
        path = str(self.buffer.path.resolve())
        self.positions[key := f"{path} {self._hash_prefix(count)}"] = count
        if previous_key and previous_key != key and previous_key.rpartition(" ")[0] == path:
            del self.positions[previous_key]

    def find_windows(self, position: int, stack: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the transitions from `position` on that have `stack` frames before their last.

        They come as their (N,) indices, and the (N, stack + 1) indices of those frames.
        """
        previous = np.append(self.buffer.steps["previous"], NO_FRAME)  # NO_FRAME maps to itself
        columns = [self.buffer.pairs()[1][position:]]
        for _ in range(stack):
            columns.insert(0, previous[columns[0]])
        is_complete = columns[0] != NO_FRAME
        return position + np.flatnonzero(is_complete), np.stack(columns, 1)[is_complete]

    def _hash_prefix(self, count: int) -> str:
        indices = np.linspace(0, count - 1, HASHED_TRANSITION_COUNT).astype(int).tolist()
        checksum = zlib.crc32(self.buffer.targets()[:count].tobytes())
        return f"{self._hash_transitions([0])}:{self._hash_transitions(indices)}{checksum:08x}"

    def _hash_transitions(self, indices: list[int]) -> str:
        arrays = (array for index in indices for array in self.buffer[index : index + 1])
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def poll_buffer(buffer: DiskBuffer, timeout: float) -> Iterator[None]:
    """Yield now, and whenever `buffer` has changed, until it has not for `timeout` seconds."""
    length, deadline = None, math.inf
    while True:
        buffer.refresh()
        if len(buffer) != length:
            length = len(buffer)
            yield
            deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            return
        time.sleep(min(POLL_INTERVAL_SECONDS, timeout))
