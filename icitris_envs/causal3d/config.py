"""Causal3DIdent's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from icitris_envs.causal3d.meshes import Mesh
from icitris_envs.causal3d.obj import read_obj
from icitris_envs.causal3d.system import CAUSAL3D_SYSTEM, SHAPE_COUNT
from icitris_envs.config import Config
from icitris_envs.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Causal3DConfig(Config):
    """Keyword arguments of `Causal3DIdent-v0`, in addition to those of `Config`.

    Attributes:
        meshes: Replaces the built-in shapes: seven OBJ files, or a directory of seven, which are
            sorted by name. The config stores the loaded meshes, so that it depends on their
            geometry and not on their paths.
    """

    size: int | tuple[int, int] = 64
    meshes: str | PathLike[str] | Sequence[str | PathLike[str] | Mesh] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.meshes is not None:
            self._set_fields(meshes=_read_meshes(self.meshes))

    @property
    def variable_names(self) -> tuple[str, ...]:
        return CAUSAL3D_SYSTEM.variable_names


def _read_meshes(meshes: Any) -> tuple[Mesh, ...]:
    requirement = f"meshes must be {SHAPE_COUNT} OBJ files, one for each shape, or their directory"
    if isinstance(meshes, str | PathLike):
        directory = Path(meshes)
        if not directory.is_dir():
            raise InputError(f"{requirement}, but {directory} is not a directory")
        meshes = sorted(
            (path for path in directory.glob("[!.]*") if path.suffix.lower() == ".obj"),
            key=lambda path: path.name,  # paths sort differently on Windows
        )
        if len(meshes) != SHAPE_COUNT:
            raise InputError(f"{requirement}, but {directory} holds {len(meshes)}")
    if not isinstance(meshes, Sequence) or not all(
        isinstance(item, str | PathLike | Mesh) for item in meshes
    ):
        raise InputError(f"{requirement}, not {meshes!r}")
    if len(meshes) != SHAPE_COUNT:
        raise InputError(f"{requirement}, not {len(meshes)} files")
    return tuple(item if isinstance(item, Mesh) else read_obj(Path(item)) for item in meshes)
