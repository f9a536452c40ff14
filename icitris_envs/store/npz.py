"""Reading NumPy archives that may be far larger than memory."""

import errno
import lzma
import math
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.typing import NDArray

from icitris_envs.errors import InputError
from icitris_envs.store.blocks import BlockEncoder, BlockFile
from icitris_envs.store.files import create_corruption_error

MAX_TABLE_BYTES = 2 * 2**30
_DECOMPRESSION_ERRORS = zlib.error, lzma.LZMAError, ZstdError, EOFError
_FORMAT_ERRORS = zipfile.BadZipFile, ValueError, RuntimeError, TokenError, SyntaxError
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of two fields that follow it


class Archive:
    """An `.npz` file. Nothing in it is ever unpickled."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with self._translate_errors(), zipfile.ZipFile(self.path) as archive:
            self.entries = {e.filename.removesuffix(".npy"): e for e in archive.infolist()}

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def read_header(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        """Return the shape and type of an array that is small enough for `read`."""
        with self.open(key) as (_, shape, dtype, _):
            if self.entries[key].file_size > MAX_TABLE_BYTES:
                raise InputError(f"{key!r} in {self.path} exceeds {MAX_TABLE_BYTES:,} bytes")
            return shape, dtype

    def read(self, key: str) -> np.ndarray:
        """Return the whole array `key`, such as the targets."""
        self.read_header(key)
        with self.open(key) as (file, shape, dtype, fortran_order):
            flat = np.frombuffer(bytearray(file.read()), dtype)
            return flat.reshape(shape, order="F" if fortran_order else "C")

    @contextmanager
    def open(self, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype, bool]]:
        """Yield a stream at the first value of `key`, with its shape, dtype and `fortran_order`.

        A `ValueError` inside the block is reported as corruption, so check limits outside it.
        """
        if key not in self:
            keys = ", ".join(self.entries) or "nothing"
            raise InputError(f"{self.path} has no array {key!r}; it holds {keys}")
        entry = self.entries[key]
        with (
            self._translate_errors(),
            zipfile.ZipFile(self.path) as archive,
            archive.open(entry) as file,
        ):
            if np.lib.format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
            if dtype.hasobject:
                raise InputError(
                    f"{key!r} in {self.path} is pickled, and loading it could run code; "
                    "save it as a plain array of numbers or strings"
                )
            if file.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
                raise create_corruption_error(
                    self.path, f"the size of {key!r} does not match its shape {shape}"
                )
            yield file, shape, dtype, fortran_order

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*_DECOMPRESSION_ERRORS, *_FORMAT_ERRORS, OSError) as error:
            # A corrupt offset gives EINVAL, and a corrupt bzip2 stream gives no errno.
            if isinstance(error, OSError) and error.errno not in (errno.EINVAL, None):
                raise
            raise InputError(
                f"{self.path} is truncated, corrupt or not an .npz archive ({error}); copy it again"
            ) from None


class ArchivedImages:
    """The images of an archive, `(*leading, H, W, C)` uint8, read by flat index.

    An uncompressed array is read in place. A deflated one has no random access, so the first read
    transcodes it into blocks in the system's temporary directory.

    Args:
        archive: Holds the images.
        key: Their array's name.
        leading_axes: The number of axes before (H, W, C).
        channels: The number of channels to keep; by default all.
    """

    def __init__(
        self, archive: Archive, key: str, leading_axes: int = 1, channels: int | None = None
    ) -> None:
        self._archive, self._key = archive, key
        with archive.open(key) as (file, shape, dtype, fortran_order):
            self._header_size = file.tell()
        if dtype != np.uint8 or len(shape) != leading_axes + 3 or fortran_order:
            raise InputError(
                f"{key!r} in {archive.path} must be row-major uint8 with {leading_axes + 3} axes, "
                f"the last three (height, width, channels), but it is {dtype} of shape {shape}"
                + (", column-major" if fortran_order else "")
            )
        self.leading_shape, self._stored_shape = shape[:leading_axes], shape[leading_axes:]
        self.image_shape = *shape[-3:-1], min(shape[-1], channels or shape[-1])
        self._blocks: BlockFile | None = None
        self._transcode_lock = threading.Lock()

    def read(self, indices: NDArray[np.int64]) -> np.ndarray:
        return np.ascontiguousarray(self._read_stored(indices)[..., : self.image_shape[-1]])

    def _read_stored(self, indices: NDArray[np.int64]) -> np.ndarray:
        if self._archive.entries[self._key].compress_type == zipfile.ZIP_STORED:
            return self._read_in_place(indices)
        with self._transcode_lock:
            self._blocks = self._blocks or self._transcode()
        return self._blocks.read(indices)

    def _read_in_place(self, indices: NDArray[np.int64]) -> np.ndarray:
        images = np.empty((len(indices), *self._stored_shape), np.uint8)
        size = math.prod(self._stored_shape)
        run_starts = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist()]
        with self._archive.path.open("rb") as file:
            file.seek(self._archive.entries[self._key].header_offset)
            extra_size = sum(_ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size)))
            data_offset = file.tell() + extra_size + self._header_size
            for start, stop in zip(run_starts, [*run_starts[1:], len(indices)], strict=True):
                file.seek(data_offset + int(indices[start]) * size)
                if file.readinto(images[start:stop].data) != (stop - start) * size:
                    raise create_corruption_error(self._archive.path, "it was truncated while open")
        return images

    def _transcode(self) -> BlockFile:
        image_dtype = np.dtype((np.uint8, self._stored_shape))
        encoder = BlockEncoder(image_dtype)
        # It is deleted when `self` is garbage collected.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="icitris-")
        path, index = Path(self._temporary_directory.name) / "frames.zst", []
        with self._archive.open(self._key) as (source, *_), path.open("wb") as target:
            while chunk := source.read(encoder.batch_frame_count * image_dtype.itemsize):
                blocks, rows = encoder.encode(np.frombuffer(chunk, image_dtype))
                target.write(blocks)
                index.append(rows)
        return BlockFile(path, image_dtype, np.concatenate(index))
