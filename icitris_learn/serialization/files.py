"""JSON files and output directories."""

import json
from pathlib import Path
from typing import Any

from icitris_envs.store.files import PARTIAL, write_file
from icitris_learn.errors import DataError


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write one key to a line, atomically."""
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    write_file(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"{path} is corrupt ({error}); restore it or train again") from None


def require_format(stored: dict[str, Any], name: str, max_version: int, source: str) -> None:
    if stored.get("format") != name or stored.get("version") not in range(1, max_version + 1):
        raise DataError(
            f"{source} has the format {stored.get('format')!r}, version {stored.get('version')!r}. "
            f"This icitris reads {name!r} up to version {max_version}; install a newer one"
        )


def require_unused(directory: Path, remedy: str = "choose a new or empty directory") -> None:
    """Raise unless `directory` is absent, or holds only what an interrupted save left behind."""
    if directory.exists() and not (
        directory.is_dir() and all(entry.match(f".*{PARTIAL}") for entry in directory.iterdir())
    ):
        raise DataError(f"{directory} already exists; {remedy}")
