"""The data types of a buffer's frames and step rows."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from icitris_envs.causal import CausalSystem, TruthSchema
from icitris_envs.errors import InputError
from icitris_envs.store.redaction import redact_source

MAX_FRAME_BYTES = 64 * 2**20
MAX_VARIABLES = 1024
NO_FRAME = -1
"""The `previous` of a frame that starts an episode."""
NO_ACTION = np.dtype((np.uint8, (0,)))


@dataclass(frozen=True)
class Layout:
    """The dtypes of a buffer's values, and the environment that produced them.

    Attributes:
        observation: One observation's type, shape included: `np.dtype((np.uint8, (32, 32, 3)))`.
            A dictionary or a tuple is a structured type.
        action: One action's type, likewise.
        variable_names: The K causal variables, in the order of the targets.
        source: JSON that describes the environment. Only buffers with equal sources are merged.
    """

    observation: np.dtype
    action: np.dtype
    variable_names: tuple[str, ...]
    source: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.observation.hasobject or self.action.hasobject:
            raise InputError("observations and actions must be numbers, not Python objects")
        if not 0 < self.observation.itemsize <= MAX_FRAME_BYTES:
            raise InputError(
                f"an observation of shape {self.observation.shape} takes "
                f"{self.observation.itemsize:,} bytes; a buffer supports 1 to {MAX_FRAME_BYTES:,}"
            )
        min_count = 0 if self.action.itemsize else 1  # targets are optional with actions
        if not min_count <= len(self.variable_names) <= MAX_VARIABLES:
            raise InputError(
                f"a buffer supports {min_count} to {MAX_VARIABLES} variables, "
                f"not {len(self.variable_names)}"
            )
        if len(set(self.variable_names)) < len(self.variable_names):
            raise InputError(f"variable names must be unique, but they are {self.variable_names}")

    @cached_property
    def step(self) -> np.dtype:
        """The dtype of each frame's row, which describes the step that produced the frame."""
        return np.dtype(
            [
                ("previous", "<i8"),
                ("episode", "<i8"),
                ("reward", "<f8"),
                ("terminated", "?"),
                ("truncated", "?"),
                ("targets", "?", (len(self.variable_names),)),
                ("action", self.action),
            ]
        )

    def create_start_steps(self, count: int, first_episode: int) -> np.ndarray:
        """Return the rows of `count` frames that each start an episode."""
        steps = np.zeros(count, self.step)
        steps["previous"] = NO_FRAME
        steps["episode"] = first_episode + np.arange(count)
        return steps

    def count_frames_in(self, byte_count: int) -> int:
        """Return the number of frames that fit in `byte_count` bytes; at least 1."""
        return max(1, byte_count // self.observation.itemsize)

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored and compared. It holds no possible secrets."""
        return {
            "observation": type_to_json(self.observation),
            "action": type_to_json(self.action),
            "variable_names": list(self.variable_names),
            "source": redact_source(self.source),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        return cls(
            type_from_json(fields["observation"]),
            type_from_json(fields["action"]),
            tuple(fields["variable_names"]),
            fields["source"],
        )

    def list_differences(self, other: Layout) -> list[str]:
        """Return a description of each difference from `other`."""
        own_fields, other_fields = _flatten_dict(self.to_json()), _flatten_dict(other.to_json())
        # The source comes first: it names the option that the user has to change.
        keys = sorted(
            own_fields | other_fields, key=lambda key: not key.startswith("source.environment")
        )
        return [
            f"{key.rpartition('environment.')[2]} is {own_fields.get(key)!r}, not "
            f"{other_fields.get(key)!r}"
            for key in keys
            if own_fields.get(key) != other_fields.get(key)
        ]


def get_truth_dtype(system: TruthSchema) -> np.dtype:
    """Return the dtype of one frame's ground truth."""
    variable_count = len(system.variable_names) if isinstance(system, CausalSystem) else 0
    return np.dtype(
        [
            ("factors", "<f8", (len(system.factor_names),)),
            ("applied_targets", "?", (variable_count,)),
        ]
    )


def count_starts(steps: np.ndarray) -> int:
    """Return the number of rows of `steps` that start an episode."""
    return int(np.count_nonzero(steps["previous"] == NO_FRAME))


def reject_differences(subject: str, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{subject}: {'; '.join(differences[:3])}. One buffer holds one environment with one "
            "set of options; use the same, or keep them in separate buffers"
        )


def get_default_names(count: int) -> tuple[str, ...]:
    return tuple(f"c{index}" for index in range(count))


def get_array_dtype(dtype: Any, shape: tuple[int, ...]) -> np.dtype:
    """Return the dtype of one little-endian array of `shape`."""
    if math.prod(shape) * np.dtype(dtype).itemsize > MAX_FRAME_BYTES:
        raise InputError(f"a value of shape {shape} exceeds the limit of {MAX_FRAME_BYTES:,} bytes")
    return np.dtype((np.dtype(dtype).newbyteorder("<"), shape))


def type_to_json(dtype: np.dtype) -> dict[str, Any]:
    if dtype.names:
        return {"fields": [[name, type_to_json(dtype[name])] for name in dtype.names]}
    return {"dtype": dtype.base.name, "shape": list(dtype.shape)}


def type_from_json(spec: dict[str, Any]) -> np.dtype:
    if "fields" in spec:
        return np.dtype([(name, type_from_json(part)) for name, part in spec["fields"]])
    return get_array_dtype(spec["dtype"], tuple(spec["shape"]))


def _flatten_dict(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    leaves = {}
    for key, value in tree.items():
        name = prefix + key
        leaves.update(
            _flatten_dict(value, name + ".") if isinstance(value, dict) else {name: value}
        )
    return leaves
