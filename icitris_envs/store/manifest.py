"""The files of a buffer, and the manifest that records their committed sizes."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from icitris_envs.errors import InputError
from icitris_envs.store.files import create_corruption_error, read_json, write_json
from icitris_envs.store.layout import Layout

FORMAT = "icitris-buffer"
VERSION = 1

MANIFEST = "buffer.json"
LOCK = "writer.lock"
FRAMES = "frames.zst"
BLOCKS = "blocks.bin"
STEPS = "steps.bin"
SYSTEM = "truth/system.json"
FACTORS = "truth/factors.bin"
SPLITS = "splits"


class Extent(NamedTuple):
    """The first `size` bytes of an append-only file, and their checksum."""

    size: int = 0
    crc32: int = 0

    def append_bytes(self, data: bytes) -> Extent:
        return Extent(self.size + len(data), zlib.crc32(data, self.crc32))


@dataclass(frozen=True)
class Manifest:
    """One committed state of a buffer. Readers ignore data that it does not list.

    Attributes:
        layout: The types of the values.
        files: The committed part of each data file.
        frame_count: The number of frames.
        episode_count: The number of episodes.
        recordings: Metadata of each recording that added frames, such as its seed.
    """

    layout: Layout
    files: dict[str, Extent]
    frame_count: int = 0
    episode_count: int = 0
    recordings: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        path = directory / MANIFEST
        content = read_json(path)
        if content.get("format") != FORMAT:
            raise InputError(f"{path} does not describe an icitris buffer")
        if content.get("version") != VERSION:
            raise InputError(
                f"{directory} has buffer format version {content.get('version')!r}, and this "
                f"icitris reads version {VERSION}; upgrade icitris"
            )
        try:
            files = content["files"]
            names = [FRAMES, BLOCKS, STEPS, *([FACTORS] if FACTORS in files else [])]
            manifest = cls(
                Layout.from_json(content),
                {name: Extent(*map(_parse_count, Extent(**files[name]))) for name in names},
                _parse_count(content["frames"]),
                _parse_count(content["episodes"]),
                [dict(metadata) for metadata in content["recordings"]],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise create_corruption_error(
                path, f"a field is missing or invalid ({error})"
            ) from None
        if manifest.files[STEPS].size != manifest.frame_count * manifest.layout.step.itemsize:
            raise create_corruption_error(
                path, f"{manifest.frame_count:,} frames do not match the size of {STEPS}"
            )
        return manifest

    def write(self, directory: Path) -> None:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "frames": self.frame_count,
            "episodes": self.episode_count,
            **self.layout.to_json(),
            "recordings": self.recordings,
            "files": {name: extent._asdict() for name, extent in self.files.items()},
        }
        write_json(directory / MANIFEST, content)

    def check_size(self, directory: Path, name: str) -> None:
        """Raise if the data file `name` is shorter than its committed size."""
        path, committed = directory / name, self.files[name].size
        if committed and not path.is_file():
            raise create_corruption_error(directory, f"{name} is missing")
        if committed and (size := path.stat().st_size) < committed:
            raise create_corruption_error(
                directory, f"{name} is truncated at {size:,} of {committed:,} bytes"
            )

    def read_rows(
        self, directory: Path, name: str, row_dtype: np.dtype, since: Manifest | None = None
    ) -> np.ndarray:
        """Return the validated, committed rows of `name`; only those after `since`, if given."""
        self.check_size(directory, name)
        start_extent, extent = since.files[name] if since else Extent(), self.files[name]
        data = b""
        if extent.size > start_extent.size:
            with (directory / name).open("rb") as file:
                file.seek(start_extent.size)
                data = file.read(extent.size - start_extent.size)
        if start_extent.append_bytes(data) != extent or len(data) % row_dtype.itemsize:
            raise create_corruption_error(directory, f"{name} does not match its checksum")
        return np.frombuffer(data, row_dtype)


def _parse_count(value: Any) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
