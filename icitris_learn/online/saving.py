"""An online learner as one safetensors file: its options, schedule, model and replay buffer."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from icitris_envs.store.layout import NO_ACTION, type_from_json, type_to_json
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_observation
from icitris_learn.model import from_stored, to_stored
from icitris_learn.online.replay import ReplayBuffer
from icitris_learn.online.schedule import Schedule
from icitris_learn.serialization.files import require_format
from icitris_learn.validation import ValidationSample

if TYPE_CHECKING:
    from icitris_learn.online.learner import OnlineLearner

FORMAT = "icitris-online"
VERSION = 2
STORED_SCHEDULE_KEYS = {
    "last_attempt_count": "last",
    "is_stale": "stale",
    "training_drift_score": "usual_error",
    "minority_counts": "evidence",
    "uncovered_names": "uncovered",
}


class FileRevisions:
    """The revision of each file that one learner saved or loaded, and so may replace."""

    def __init__(self) -> None:
        self._revisions: dict[Path, str] = {}

    def record(self, path: Path, revision: str) -> None:
        self._revisions[path.resolve()] = revision

    def require_replaceable(self, path: Path, read: Callable[[Path], str | None]) -> None:
        file = path.resolve()
        if file.exists() and file not in self._revisions:
            raise DataError(
                f"{path} already exists; load it to resume, name a new file, or set overwrite=True"
            )
        if file.exists() and read(file) != self._revisions[file]:
            raise DataError(
                f"{path} has changed since this learner loaded or saved it; name a new file, or "
                "set overwrite=True to discard the other learner's state"
            )

    @contextmanager
    def replace(
        self, path: Path, read: Callable[[Path], str | None], overwrite: bool
    ) -> Iterator[Callable[[str], None]]:
        """Lock and validate the file, and yield a function that records its new revision."""
        file = path.resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            if not (overwrite and file.is_file()):
                self.require_replaceable(path, read)
            yield partial(self.record, file)


def read_revision(path: Path) -> str | None:
    """Return the file's metadata, which covers all of its content; None if it is unreadable."""
    try:
        with safe_open(path, "np") as file:
            return file.metadata()["state"]
    except SafetensorError, OSError, LookupError, TypeError:
        return None


def serialize_learner(learner: OnlineLearner) -> tuple[bytes, str]:
    """Return the content of the learner's file, and its revision."""
    learner = copy(learner)  # a background round may end meanwhile
    description, weights = to_stored(learner.model)
    contents = {"model": weights}
    if (sample := learner.model.evidence) is not None:
        contents |= {"sample": sample.sample, "metrics": sample.metrics}
    arrays = learner.replay.to_arrays()
    arrays |= {name: np.frombuffer(content, np.uint8) for name, content in contents.items()}
    state = {
        "format": FORMAT,
        "version": VERSION,
        "options": {
            "seed": learner.config.seed,
            "variable_count": learner.config.variable_count,
            "background": learner.background,
            "stack": learner.stack,
            "key": learner.key,
            "effort": learner.config.effort,
            "capacity": learner.capacity,
            "force": bool(learner.force),
        },
        "frame_shape": learner.frame_shape,
        "dtype": learner.replay.dtype.str,
        "action": type_to_json(learner.replay.action_type),
        "schedule": _rename_keys(asdict(learner.schedule), STORED_SCHEDULE_KEYS),
        "followed": learner.followed,
        "model": description,
        "arrays_sha256": _hash_arrays(arrays),
    }
    revision = json.dumps(state)
    return safetensors.numpy.save(arrays, {"state": revision}), revision


def read_learner(
    learner_class: type[OnlineLearner], path: Path, device: str, source: str
) -> tuple[OnlineLearner, str]:
    """Return the learner and the revision of its file, which errors call `source`."""
    try:
        with safe_open(path, "np") as file:
            state = json.loads(revision := file.metadata()["state"])
            require_format(state, FORMAT, VERSION, source)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _hash_arrays(arrays) != state["arrays_sha256"]:
            raise SafetensorError("its arrays do not match their checksum")
        model = from_stored(state["model"], arrays["model"].tobytes(), source)
        if "sample" in arrays:
            sample = ValidationSample(arrays["sample"].tobytes(), arrays["metrics"].tobytes())
            model = replace(model, evidence=sample)
        shape, names = model.observation_shape, model.variable_names
        frame_shape = state.get("frame_shape", shape)
        names = () if state["options"].get("variable_count") else names
        learner = learner_class(frame_shape, names or None, device=device, **state["options"])
        if learner.observation_shape != shape:
            raise TypeError("frame_shape and stack do not match the model")
        learner.model = model
        learner.followed = {str(key): _read_count(n) for key, n in state["followed"].items()}
        field_names = {key: name for name, key in STORED_SCHEDULE_KEYS.items()}
        learner.schedule = schedule = Schedule(**_rename_keys(state["schedule"], field_names))
        counts = schedule.rounds, schedule.due, schedule.last_attempt_count, schedule.training_count
        for count in (*counts, *schedule.minority_counts):
            _read_count(count)
        require_supported_observation(shape, dtype := np.dtype(state["dtype"]))
        action_type = type_from_json(state["action"]) if "action" in state else NO_ACTION
        learner.replay = ReplayBuffer(
            shape, dtype, names, learner.capacity, learner.stack, action_type
        )
        learner.replay.restore(arrays)
    except DataError:
        raise
    except (SafetensorError, OSError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise DataError(
            f"{source} is missing or corrupt ({error}); give a file from OnlineLearner.save"
        ) from None
    return learner, revision


def _rename_keys(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}


def _read_count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise TypeError(f"{value!r} is not a count")
    return value


def _hash_arrays(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
