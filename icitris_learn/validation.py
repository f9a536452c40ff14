"""What training leaves for judging a model: held-out steps, some training steps, loss curves."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import safetensors.numpy
import zstandard
from numpy.typing import NDArray
from safetensors import SafetensorError

from icitris_envs.store.files import write_file
from icitris_learn.data import TransitionDataset, get_chunk_size
from icitris_learn.errors import DataError
from icitris_learn.outliers import drop_outliers

SAMPLE_FILE = "sample.safetensors"
METRICS_FILE = "metrics.json"
MAX_TRAINING_STEPS = 30_000


class Curve(TypedDict):
    """One training loop. Each loss is the mean since the step before it in `steps`.

    If the loss is a sum, `terms` has the same means for each named term.
    """

    stage: str
    steps: list[int]
    losses: list[float]
    terms: NotRequired[dict[str, list[float]]]


class LatentTransitions(NamedTuple):
    """T steps between the rows of (N, M) `latents`, under (T, K) `targets`."""

    latents: NDArray[np.float32]
    before: NDArray[np.int64]
    after: NDArray[np.int64]
    targets: NDArray[np.bool_]


class ProbeLatents(NamedTuple):
    """An independent encoder's latents of the sample's frames, and the variable of each, or -1."""

    training: NDArray[np.float32]
    held_out: NDArray[np.float32]
    assignment: NDArray[np.int64]


def split_for_validation(dataset: TransitionDataset) -> tuple[TransitionDataset, TransitionDataset]:
    """Return the training and the held-out transitions of a `ValidationSample`."""
    training, held_out = map(drop_outliers, dataset.split())
    return training.subsample_transitions(MAX_TRAINING_STEPS), held_out


@dataclass(frozen=True, eq=False, repr=False)
class ValidationSample:
    """The contents of two files. They are parsed on first use, so a model loads without them."""

    sample: bytes
    metrics: bytes

    @classmethod
    def create(
        cls,
        dataset: TransitionDataset,
        encode: Callable[[np.ndarray], np.ndarray],
        provenance: dict[str, Any],
        curves: list[Curve],
    ) -> ValidationSample:
        """Split `dataset` as training does, and keep the held-out frames and training latents."""
        subset, held_out = split_for_validation(dataset)
        latents = np.concatenate([*map(encode, subset.iterate_frames())])
        training = LatentTransitions(latents, subset.before, subset.after, subset.targets)
        compressor = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj()
        chunks = held_out.iterate_frames()
        compressed = b"".join(
            [*(compressor.compress(chunk.tobytes()) for chunk in chunks), compressor.flush()]
        )
        arrays = {f"training.{name}": values for name, values in training._asdict().items()}
        arrays |= {
            f"held_out.{name}": getattr(held_out, name) for name in LatentTransitions._fields[1:]
        }
        if held_out.actions is not None:
            arrays["held_out.actions"] = held_out.actions
            arrays["training.actions"] = np.asarray(subset.actions)
        arrays["held_out.frames"] = np.frombuffer(compressed, np.uint8)
        sample = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
        return cls(sample, json.dumps({"origin": provenance, "curves": curves}).encode())

    @classmethod
    def read(cls, directory: Path) -> ValidationSample | None:
        paths = directory / SAMPLE_FILE, directory / METRICS_FILE
        return cls(*map(Path.read_bytes, paths)) if all(map(Path.is_file, paths)) else None

    def write(self, directory: Path) -> None:
        write_file(directory / SAMPLE_FILE, self.sample)
        write_file(directory / METRICS_FILE, self.metrics)

    @property
    def curves(self) -> list[Curve]:
        """The loss of each training loop, in the order of training."""
        return self._get_metric("curves")

    @property
    def provenance(self) -> dict[str, Any]:
        """Training's `config`, its data's `fingerprint`, and their `path` and file `options`."""
        return self._get_metric("origin")

    def get_training_transitions(self) -> LatentTransitions:
        return LatentTransitions(
            *(self._get_array(f"training.{name}") for name in LatentTransitions._fields)
        )

    def get_held_out_transitions(self, latents: NDArray[np.float32]) -> LatentTransitions:
        """The held-out steps, given the `latents` of their frames."""
        return LatentTransitions(
            latents,
            *(self._get_array(f"held_out.{name}") for name in LatentTransitions._fields[1:]),
        )

    def with_probe(self, probe: ProbeLatents) -> ValidationSample:
        arrays = {f"probe.{k}": np.ascontiguousarray(v) for k, v in probe._asdict().items()}
        return replace(self, sample=safetensors.numpy.save(self._arrays | arrays))

    def get_probe(self) -> ProbeLatents | None:
        if "probe.assignment" not in self._arrays:
            return None
        return ProbeLatents(*(self._get_array(f"probe.{name}") for name in ProbeLatents._fields))

    def get_held_out_actions(self) -> np.ndarray:
        """The actions of the held-out steps, of a model that has an `action_encoder`."""
        return self._get_array("held_out.actions")

    def get_actions(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the training and the held-out actions, if the data had any."""
        if "training.actions" not in self._arrays:
            return None
        return self._get_array("training.actions"), self.get_held_out_actions()

    def iterate_frames(self, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
        """The held-out observations, a chunk at a time."""
        size = get_chunk_size(shape) * math.prod(shape) * dtype.itemsize
        stream = zstandard.ZstdDecompressor().stream_reader(self._get_array("held_out.frames").data)
        try:
            while chunk := stream.read(size):
                yield np.frombuffer(bytearray(chunk), dtype).reshape(-1, *shape)
        except zstandard.ZstdError, ValueError:
            raise _create_corruption_error(SAMPLE_FILE) from None

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self.sample)
        except SafetensorError:
            raise _create_corruption_error(SAMPLE_FILE) from None

    def _get_array(self, name: str) -> np.ndarray:
        try:
            return self._arrays[name]
        except KeyError:
            raise _create_corruption_error(SAMPLE_FILE) from None

    def _get_metric(self, name: str) -> Any:
        try:
            return json.loads(self.metrics)[name]
        except ValueError, KeyError, TypeError:
            raise _create_corruption_error(METRICS_FILE) from None


def _create_corruption_error(name: str) -> DataError:
    return DataError(f"the run's {name} is corrupt; restore it, or delete it and give --data")
