"""Atomic file writes and validated JSON reads."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from icitris_envs.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
_NO_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing; copy the whole directory again") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); repair or replace it") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; repair or replace it")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, (json.dumps(content, indent=1) + "\n").encode())


def write_file(path: Path, content: bytes) -> None:
    """Create or replace `path` atomically and durably."""
    with stage_file(path) as file:
        file.write(content)


@contextmanager
def stage_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, as in `write_file`."""
    temporary_path = path.with_name(path.name + PARTIAL)
    with temporary_path.open("w+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    if os.name == "posix":  # elsewhere a directory cannot be opened
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def stage_directory(path: Path, marker: str, retry: str = "try again") -> Iterator[Path]:
    """Yield a temporary directory whose entries appear in `path` on success.

    Args:
        path: A new or empty directory. An existing one is filled, not replaced, because it may be
            a working directory or a mount point.
        marker: The entry by which readers recognize the content. It is moved last.
        retry: What the user should do after a full disk.
    """
    _require_unused(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    parent = path if path.exists() else path.parent
    temporary_directory = Path(tempfile.mkdtemp(PARTIAL, f".{path.name}.", parent))
    try:
        # The inner directory gets the default permissions; a temporary one is private.
        (staged := temporary_directory / "content").mkdir()
        yield staged
        _require_unused(path)
        if parent == path:
            for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == marker):
                entry.replace(path / entry.name)
        else:
            staged.replace(path)
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRNOS:
            raise
        cause = os.strerror(error.errno)
        raise OSError(
            error.errno, f"{cause}: {path} was not created. Free disk space and {retry}"
        ) from None
    finally:
        shutil.rmtree(temporary_directory)


def _require_unused(path: Path) -> None:
    """Raise unless `path` is absent, or a directory with at most temporary entries."""
    if path.exists() and (
        not path.is_dir() or not all(entry.match(f".*{PARTIAL}") for entry in path.iterdir())
    ):
        raise InputError(f"{path} already exists; choose a new or empty directory")


def create_corruption_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is corrupt: {cause}. Copy or record it again")
