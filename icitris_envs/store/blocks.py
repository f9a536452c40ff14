"""Frames as a file of small Zstandard blocks, each of which can be read independently."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zstandard
from numpy.typing import NDArray

from icitris_envs.store.files import create_corruption_error

# Consecutive frames share most of their bytes, so larger blocks are smaller on disk, but a random
# read decodes a whole block. A few frames bring most of the gain.
BLOCK_FRAME_COUNT = 4
MIN_BLOCK_BYTES = 16 * 2**10
MAX_BLOCK_BYTES = 64 * 2**10
BATCH_BYTES = 512 * 2**10  # small enough to be compressed while still in the CPU cache
BLOCK_ROW = np.dtype([("frames", "<i8"), ("size", "<i8")])


class BlockEncoder:
    """Compresses frames, ideally `batch_frame_count` per call. Not thread-safe."""

    def __init__(self, observation_dtype: np.dtype) -> None:
        size = min(
            max(BLOCK_FRAME_COUNT * observation_dtype.itemsize, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES
        )
        self.block_frame_count = max(1, size // observation_dtype.itemsize)
        self.batch_frame_count = self.block_frame_count * (BATCH_BYTES // size)
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)

    def encode(self, frames: np.ndarray) -> tuple[bytes, np.ndarray]:
        """Return the compressed bytes of contiguous `frames`, and a `BLOCK_ROW` for each block."""
        rows = frames.reshape(len(frames), -1).view(np.uint8)
        blocks, index = [], []
        for start in range(0, len(rows), self.block_frame_count):
            part = rows[start : start + self.block_frame_count]
            blocks.append(self._compressor.compress(part.data))
            index.append((len(part), len(blocks[-1])))
        return b"".join(blocks), np.array(index, BLOCK_ROW)


class BlockFile:
    """Reads frames by index. It keeps no file open, so threads and processes can share it."""

    def __init__(self, path: Path, observation_dtype: np.dtype, index: np.ndarray) -> None:
        self.index = index
        self._path = path
        self._observation_dtype = observation_dtype
        self._first_frames = np.concatenate([[0], index["frames"].cumsum()])
        self._offsets = np.concatenate([[0], index["size"].cumsum()])

    def iterate_encoded(self) -> Iterator[tuple[slice, bytes, np.ndarray]]:
        """Yield frame slices with their validated `BlockEncoder.encode` output."""
        size = max(1, BATCH_BYTES // (BLOCK_FRAME_COUNT * self._observation_dtype.itemsize)) * 8
        with self._path.open("rb") as file:
            for start in range(0, len(self.index), size):
                end = min(start + size, len(self.index))
                self.read(self._first_frames[start:end])
                blocks = file.read(self._offsets[end] - self._offsets[start])
                yield slice(*self._first_frames[[start, end]]), blocks, self.index[start:end]

    def read(self, indices: NDArray[np.int64]) -> np.ndarray:
        """Return the frames at `indices`. Each required block is decoded once."""
        frames = np.empty(len(indices), self._observation_dtype)
        frame_size = self._observation_dtype.itemsize
        order = np.argsort(indices, kind="stable")
        blocks = np.searchsorted(self._first_frames, indices[order], side="right") - 1
        sources = (indices[order] - self._first_frames[blocks]) * frame_size
        unique_blocks, counts = np.unique(blocks, return_counts=True)
        offsets = self._offsets[unique_blocks].tolist()
        sizes = self.index["size"][unique_blocks].tolist()
        raw_sizes = (self.index["frames"][unique_blocks] * frame_size).tolist()
        extents = zip(offsets, sizes, raw_sizes, counts.tolist(), strict=True)
        copies = zip(sources.tolist(), (order * frame_size).tolist(), strict=True)
        output = frames.reshape(-1).view(np.uint8).data
        decompress = zstandard.ZstdDecompressor().decompress
        with self._path.open("rb", buffering=0) as file:
            # Prefetch scattered blocks concurrently, without reading ahead into adjacent ones.
            if hasattr(os, "posix_fadvise") and (np.diff(unique_blocks) > 1).any():
                for offset, stored_size in zip(offsets, sizes, strict=True):
                    os.posix_fadvise(file.fileno(), offset, stored_size, os.POSIX_FADV_WILLNEED)
            for offset, stored_size, raw_size, count in extents:
                file.seek(offset)
                stored = file.read(stored_size)
                try:
                    if zstandard.frame_content_size(stored) != raw_size:
                        raise zstandard.ZstdError("wrong size")
                    block = memoryview(decompress(stored))
                except zstandard.ZstdError as error:
                    raise create_corruption_error(
                        self._path, f"block at byte {offset:,}: {error}"
                    ) from None
                for _ in range(count):
                    source, target = next(copies)
                    output[target : target + frame_size] = block[source : source + frame_size]
        return frames
