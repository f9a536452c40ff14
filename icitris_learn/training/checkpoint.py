"""A run directory: a checkpoint of each stage while training lasts, and then the model."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import filelock
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from icitris_envs.store.files import PARTIAL, write_file
from icitris_learn.config import TrainingConfig
from icitris_learn.data import TransitionDataset
from icitris_learn.errors import DataError, TrainingError
from icitris_learn.model import DESCRIPTION_FILE
from icitris_learn.serialization.files import read_json, require_unused, write_json
from icitris_learn.serialization.registry import describe_modules, load_modules, serialize_weights
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.representation import Encoding, Representation, encode_dataset
from icitris_learn.validation import Curve

RUN_FILE = "run.json"
LOCK_FILE = "run.lock"
CHECKPOINT_DIRECTORY = "checkpoints"
HASHED_OPTIONS = "front_end", "encoder"


@dataclass(frozen=True)
class StageRunner:
    """Runs stages, each seeded by its name, so that a resumed run gives the same model."""

    dataset: TransitionDataset
    context: TrainingContext
    directory: Path | None = None

    def run[T](self, name: str, stage: Callable[..., T], *arguments: Any) -> T:
        """Return `stage(*arguments, context)`, or its checkpoint. An `Encoding` is checkpointed."""
        context = self.context.spawn(name)
        path = self._get_path(name)
        if path and path.exists():
            result = cast(T, _load_checkpoint(path, self.dataset, context))
        else:
            try:
                result = stage(*arguments, context)
            except torch.linalg.LinAlgError as error:
                raise TrainingError(f"the latents collapsed ({error}); try another seed") from error
            if path and isinstance(result, Encoding):
                _save_checkpoint(path, result, context.curves)
        self.context.curves.extend(context.curves)
        return result

    def has_checkpoint(self, name: str) -> bool:
        path = self._get_path(name)
        return path is not None and path.exists()

    def _get_path(self, name: str) -> Path | None:
        return self.directory and self.directory / f"{name}.safetensors"


def _save_checkpoint(path: Path, encoding: Encoding, curves: list[Curve]) -> None:
    """The latents are not stored, since the transforms reproduce them."""
    values = {
        name: value.tolist() if isinstance(value, Tensor) else value
        for name, value in vars(encoding).items()
        if name not in ("transforms", "latents")
    }
    state = {
        "transforms": describe_modules(encoding.transforms),
        "values": values,
        "curves": curves,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, serialize_weights(encoding.transforms, {"state": json.dumps(state)}))


def _load_checkpoint(path: Path, dataset: TransitionDataset, context: TrainingContext) -> Encoding:
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["state"])
        transforms = [
            m.to(context.device) for m in load_modules(state["transforms"], path.read_bytes())
        ]
        values: dict[str, Any] = {
            name: torch.tensor(value, device=context.device) if isinstance(value, list) else value
            for name, value in state["values"].items()
        }
        context.curves.extend(state["curves"])
    except SafetensorError, KeyError, TypeError, ValueError, RuntimeError:
        raise CorruptCheckpointError(
            f"{path} is corrupt; delete it, and --resume repeats its stage"
        ) from None
    encoding = encode_dataset(transforms, dataset, context)
    result_type = Representation if "assignment" in values else Encoding
    return result_type(encoding.transforms, encoding.latents, **values)


class CorruptCheckpointError(DataError):
    """Unlike other errors in the data, it leaves the run's other checkpoints usable."""


@contextmanager
def open_run(
    directory: Path, config: TrainingConfig, dataset: TransitionDataset, resume: bool
) -> Iterator[None]:
    """Lock `directory` for one run. To resume, it must have begun with the same data and config.

    If the data prove unusable during the run, the directory is freed for another one.
    """
    run_file = directory / RUN_FILE
    leftovers = {LOCK_FILE, RUN_FILE + PARTIAL}  # of a run that never began
    is_unused = directory.is_dir() and {path.name for path in directory.iterdir()} <= leftovers
    if not (is_unused or (resume and run_file.exists())):
        remedy = "add --resume to continue its run, or " if run_file.exists() else ""
        require_unused(directory, remedy + "choose a new or empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise DataError(f"another process is training in {directory}; wait for it") from None
    with lock:
        release = {"icitris": version("icitris"), "stages": config.describe_stages()}
        if run_file.exists():
            _require_same_run(directory, config.get_options(), dataset, release)
        else:
            write_json(run_file, config.get_options() | {"data": dataset.content_hash} | release)
        try:
            yield
        except DataError as error:
            if not (
                isinstance(error, CorruptCheckpointError) or (directory / DESCRIPTION_FILE).exists()
            ):
                shutil.rmtree(directory / CHECKPOINT_DIRECTORY, ignore_errors=True)
                run_file.unlink()
            raise
        shutil.rmtree(directory / CHECKPOINT_DIRECTORY, ignore_errors=True)


def _require_same_run(
    directory: Path, options: dict[str, Any], dataset: TransitionDataset, release: dict[str, Any]
) -> None:
    def reject(difference: str) -> DataError:
        return DataError(
            f"the run in {directory} began with {difference}; resume with the same, or use a new "
            "directory"
        )

    stored = read_json(directory / RUN_FILE)
    stored_hash, stored_release = (
        stored.pop("data", ""),
        {key: stored.pop(key, None) for key in release},
    )
    for name in options | stored:
        if stored.get(name) != options.get(name):
            values = f"{name} {stored.get(name, 'none')}, not {options.get(name, 'none')}"
            raise reject(f"another {name.replace('_', ' ')}" if name in HASHED_OPTIONS else values)
    if not dataset.matches_hash(stored_hash):
        raise reject("other data")
    if stored_release != release and not (directory / DESCRIPTION_FILE).exists():
        raise reject("another release of icitris")
