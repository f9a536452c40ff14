"""A trained model: the transforms between observations and causal latents, and the graphs."""

import hashlib
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors import SafetensorError
from torch import Tensor, nn

from icitris_envs.store.files import PathLike, stage_directory, write_file
from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.data import get_chunk_size
from icitris_learn.errors import DataError
from icitris_learn.limits import (
    require_supported_counts,
    require_supported_observation,
    to_unmasked_array,
)
from icitris_learn.nn.actions import ActionEncoder, TargetPredictor
from icitris_learn.nn.compiled import CompiledNetwork, compile_suffix
from icitris_learn.nn.linalg import get_block_mask
from icitris_learn.nn.stacks import FrameStackEncoder
from icitris_learn.nn.transforms import Encoder, Transform
from icitris_learn.sensors import select_sensors
from icitris_learn.serialization.files import read_json, require_format, require_unused, write_json
from icitris_learn.serialization.registry import describe_modules, load_modules, serialize_weights
from icitris_learn.serialization.version1 import migrate_description
from icitris_learn.validation import ValidationSample

FORMAT = "icitris-model"
VERSION = 2
DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
MAX_SCALE_RATIO = 16
FLOAT32_MAX = np.finfo(np.float32).max
MAX_COMPILED_ROW_COUNT = 64  # torch's overhead is negligible on more
OPTIONAL_MODULES = {
    "dynamics": Dynamics,
    "action_encoder": ActionEncoder,
    "target_predictor": TargetPredictor,
}


class HasGraphs:
    """Both (K, K) graphs, from the strengths of their edges."""

    instant_strengths: NDArray[np.float64]
    temporal_strengths: NDArray[np.float64]

    @property
    def instant_graph(self) -> NDArray[np.bool_]:
        return self.instant_strengths > 0

    @property
    def temporal_graph(self) -> NDArray[np.bool_]:
        return self.temporal_strengths > 0


@dataclass(frozen=True, eq=False, repr=False)
class Model(HasGraphs):
    """K causal variables, held in M latents. In a graph, `[i, j]` is true when i causes j.

    Attributes:
        transforms: The torch modules from flattened observations to latents, in order.
        observation_shape: Of one observation.
        observation_dtype: Of the training data, and so of what `decode` returns.
        variable_names: One for each intervention target.
        assignment: (M,) the variable of each latent; -1 for none.
        instant_strengths: (K, K) each edge's gain in nats per transition; 0 where there is none.
        temporal_strengths: The same for edges from one frame to the next.
        dynamics: The mechanisms, which `WorldModel` runs.
        observation_names: One for each sensor, in the order that `encode` takes, if they had names.
        stack: The consecutive frames in each observation.
        evidence: What `fit` kept for `judge` and `report`.
        options: The training options that were not the defaults, for restarts.
        shared_depth: How many of the transforms `front_end` keeps.
        peak_range: The smallest and largest peak absolute value of a training image.
        has_recorded_states: Whether the dynamics hold latents of training frames, as in version 1.
        action_encoder: Present if the targets or the mechanisms depend on an action.
        target_predictor: Present if the targets were inferred; see `infer_targets`.
    """

    transforms: tuple[Transform, ...]
    observation_shape: tuple[int, ...]
    observation_dtype: np.dtype
    variable_names: tuple[str, ...]
    assignment: NDArray[np.int64]
    instant_strengths: NDArray[np.float64]
    temporal_strengths: NDArray[np.float64]
    dynamics: Dynamics | None = None
    observation_names: tuple[str, ...] = ()
    stack: int = 1
    evidence: ValidationSample | None = None
    options: dict[str, Any] = field(default_factory=dict)
    shared_depth: int = 1
    peak_range: tuple[float, float] | None = None
    has_recorded_states: bool = False
    action_encoder: ActionEncoder | None = None
    target_predictor: TargetPredictor | None = None

    @cached_property
    def is_blank(self) -> bool:
        """Whether it is an online learner's before the first round, with all features 0."""
        return not any(weight.any() for weight in self.transforms[0].state_dict().values())

    def __repr__(self) -> str:
        return f"<Model: {len(self.variable_names)} variables in {len(self.assignment)} latents>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as the one in a saved SB3 agent, uses the model format."""
        return from_stored, (*to_stored(self), "the copied model")

    @cached_property
    def _encoding_functions(self) -> list[Callable[[Any], Tensor]]:
        encoder, *others = self.transforms
        return [
            cast(Encoder, encoder).reader(),
            *(transform.prepare_forward() for transform in others),
        ]

    @cached_property
    def _compiled_suffix(self) -> tuple[int, CompiledNetwork]:
        return compile_suffix(self.transforms)

    @cached_property
    def _decoding_functions(self) -> list[Callable[[Tensor], Tensor]]:
        return [transform.bound_inverse() for transform in reversed(self.transforms)]

    def encode(self, observations: ArrayLike) -> NDArray[np.float32]:
        """(N, M) latents from (N, ...) observations, in the units of the training data.

        Named columns are matched to `observation_names`. Images on another scale are rejected.
        """
        observations = select_sensors(observations, self.observation_names)
        rows = as_rows(observations, self.observation_shape, "observations")
        self._require_training_scale(rows)
        if len(rows) > MAX_COMPILED_ROW_COUNT:
            return self._apply_transforms(rows, len(self.transforms))
        start, network = self._compiled_suffix
        return network(self._apply_transforms(rows, start) if start else rows)

    @torch.inference_mode()
    def _apply_transforms(self, rows: np.ndarray, count: int) -> NDArray[np.float32]:
        """Return the outputs of the first `count` transforms."""
        outputs = np.empty((len(rows), self.transforms[count - 1].output_count), np.float32)
        for chunk in self._get_chunks(len(rows)):
            values: Any = rows[chunk]
            for function in self._encoding_functions[:count]:
                values = function(values)
            outputs[chunk] = values.numpy()
        return outputs

    def _require_training_scale(self, frames: np.ndarray) -> None:
        dtype = self.observation_dtype
        if (
            self.peak_range is None
            or not len(frames)
            or (frames.dtype == dtype and dtype.kind != "f")
        ):
            return
        (low, high), peak = self.peak_range, max(float(frames.max()), -float(frames.min()))
        if peak and not low / MAX_SCALE_RATIO <= peak <= high * MAX_SCALE_RATIO:
            raise DataError(
                f"the observations are {frames.dtype} up to {peak:.3g}, but the model was trained "
                f"on {dtype} images up to {high:.3g}; give them on that scale"
            )

    @torch.no_grad()
    def decode(self, latents: ArrayLike) -> np.ndarray:
        """(N, ...) observations from (N, M) latents."""
        rows = as_rows(latents, self.assignment.shape, "latents")
        observations = np.empty((len(rows), *self.observation_shape), self.observation_dtype)
        for chunk in self._get_chunks(len(rows)):
            values = torch.from_numpy(rows[chunk].astype(np.float32, order="C"))
            for function in self._decoding_functions:
                values = function(values)
            if self.observation_dtype.kind in "iu":
                limits = np.iinfo(self.observation_dtype)
                # Beyond 2²⁴, float32 would round the maximum up, and the cast would wrap around.
                high = limits.max - (limits.max >> 24)
                values = values.round_().clamp_(float(limits.min), float(high))
            elif self.observation_dtype.kind == "b":
                values = values > 0.5
            observations[chunk] = values.reshape(-1, *self.observation_shape).numpy()
        return observations

    def infer_targets(self, before: ArrayLike, actions: ArrayLike) -> NDArray[np.float32]:
        """(N, K) probabilities that each of the (N, ...) `actions` intervenes on each variable.

        `before` holds the N observations on which the actions were taken.
        """
        return self.infer_latent_targets(self.encode(before), actions)

    @torch.inference_mode()
    def infer_latent_targets(self, latents: ArrayLike, actions: ArrayLike) -> NDArray[np.float32]:
        """As `infer_targets`, from the (N, M) latents of the observations."""
        if self.target_predictor is None or self.action_encoder is None or self.dynamics is None:
            raise DataError(
                "this model was trained with target labels, so it cannot infer them; train on "
                "data that have actions and no targets"
            )
        rows = as_rows(latents, self.assignment.shape, "latents").astype(np.float32)
        features = self.action_encoder.encode(actions, len(rows))
        states, count = torch.from_numpy(rows) @ self.dynamics.entry, len(self.variable_names)
        return self.target_predictor.predict_probabilities(features, states, count).numpy()

    def module(self) -> torch.nn.Sequential:
        """A trainable torch copy of `encode`, for (N, ...) float observations in the same units."""
        return nn.Sequential(nn.Flatten(), *deepcopy(self.transforms)).requires_grad_()

    def front_end(self) -> Model:
        """The model up to the features that all methods share. No variable has a latent."""
        if isinstance(self.transforms[0], FrameStackEncoder) and self.transforms[0].frame_count > 1:
            raise DataError(
                "a model with velocities from a stack has no features that methods can share; "
                "train without `front_end`"
            )
        transforms = self.transforms[: self.shared_depth]
        no_edges = np.zeros_like(self.instant_strengths)
        return replace(
            self,
            transforms=transforms,
            assignment=np.full(transforms[-1].output_count, -1),
            instant_strengths=no_edges,
            temporal_strengths=no_edges,
            dynamics=None,
            action_encoder=None,
            target_predictor=None,
            evidence=None,
            options={},
            has_recorded_states=False,
        )

    def _get_chunks(self, row_count: int) -> list[slice]:
        size = get_chunk_size(self.observation_shape)
        return [slice(start, start + size) for start in range(0, row_count, size)]

    def save(self, path: PathLike, evidence: bool = False) -> None:
        """Write the model into a new or empty directory. Only `evidence` holds training data."""
        require_unused(Path(path))
        model = self if evidence else replace(remove_recorded_states(self), evidence=None)
        with stage_directory(Path(path), DESCRIPTION_FILE) as directory:
            write_model(model, directory)


def remove_recorded_states(model: Model) -> Model:
    """Return the model with simulated states in place of any latents of training frames."""
    if not model.has_recorded_states or model.dynamics is None:
        return model
    dynamics, variable_count = deepcopy(model.dynamics), sum(model.dynamics.config["targeted"])
    pools = [
        (dynamics.interventions if block < variable_count else dynamics.states)[:, block_mask > 0]
        for block, block_mask in enumerate(get_block_mask(dynamics.block_indices))
    ]
    dynamics.synthesize_states(pools, torch.full((variable_count,), 1 / (variable_count + 2)))
    return replace(model, dynamics=dynamics, has_recorded_states=False)


def require_model(model: object, name: str = "model") -> None:
    if not isinstance(model, Model):
        raise DataError(
            f"`{name}` must be a Model, from `fit`, `load` or `learner.model`; got "
            f"{type(model).__name__}"
        )


def as_rows(values: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return a user's (N, *shape) `values` as real numbers that are finite in float32."""
    try:
        rows = to_unmasked_array(
            values.numpy(force=True) if torch.is_tensor(values) else values, name
        )
        rows = rows.astype(float) if rows.dtype == object else rows  # None becomes NaN
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"the {name} must be one array of numbers ({error!s:.100})") from None
    if rows.dtype.kind not in "biuf":
        raise DataError(f"the {name} must be real numbers, not {rows.dtype}")
    if rows.shape[1:] != shape or rows.ndim == 0:
        expected = ", ".join(map(str, ("N", *shape)))
        hint = "; for a single one, add an axis with x[None]" if rows.shape == shape else ""
        raise DataError(f"the {name} must have the shape ({expected}), not {rows.shape}{hint}")
    if rows.dtype.kind == "f":
        is_finite = np.isfinite(rows) if rows.itemsize <= 4 else abs(rows) <= FLOAT32_MAX
        if not is_finite.all():
            raise DataError(
                f"the {name} hold NaN or infinite values in float32; remove or fill them in"
            )
    return rows


def to_stored(model: Model) -> tuple[dict[str, Any], bytes]:
    """Return the model's description, as JSON values, and its weights."""
    optional = {name: module for name in OPTIONAL_MODULES if (module := getattr(model, name))}
    weights = serialize_weights([*model.transforms, *optional.values()])
    description = {
        "format": FORMAT,
        "version": VERSION,
        "observation_shape": model.observation_shape,
        "observation_dtype": model.observation_dtype.name,
        "observation_names": model.observation_names,
        "peak_range": model.peak_range,
        "stack": model.stack,
        "variable_names": model.variable_names,
        "assignment": model.assignment.tolist(),
        "instant_strengths": model.instant_strengths.tolist(),
        "temporal_strengths": model.temporal_strengths.tolist(),
        "transforms": describe_modules(model.transforms),
        "shared_depth": model.shared_depth,
        **dict.fromkeys(OPTIONAL_MODULES),
        **dict(zip(optional, describe_modules([*optional.values()]), strict=True)),
        "has_recorded_states": model.has_recorded_states,
        "options": model.options,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }
    return description, weights


def write_model(model: Model, directory: Path) -> None:
    """The description is written last, so a directory that has one holds a complete model."""
    description, weights = to_stored(model)
    directory.mkdir(parents=True, exist_ok=True)
    write_file(directory / WEIGHTS_FILE, weights)
    if model.evidence is not None:
        model.evidence.write(directory)
    write_json(directory / DESCRIPTION_FILE, description)


def load(path: PathLike) -> Model:
    """The model in a directory from `Model.save` or `icitris train`."""
    directory = Path(path)
    if not (directory / DESCRIPTION_FILE).is_file():
        raise DataError(
            f"{directory} holds no {DESCRIPTION_FILE}. Give a directory from `icitris train` or "
            "`model.save`; if its training was interrupted, finish it with --resume"
        )
    weights = (
        (directory / WEIGHTS_FILE).read_bytes() if (directory / WEIGHTS_FILE).is_file() else b""
    )
    model = from_stored(read_json(directory / DESCRIPTION_FILE), weights, str(directory))
    return replace(model, evidence=ValidationSample.read(directory))


def from_stored(stored: dict[str, Any], weights: bytes, source: str) -> Model:
    """Return the model that `to_stored` described. Saved SB3 agents name this function."""
    require_format(stored, FORMAT, VERSION, source)
    if hashlib.sha256(weights).hexdigest() != stored.get("weights_sha256"):
        raise DataError(
            f"{WEIGHTS_FILE} of {source} is missing or corrupt; copy the whole of it again"
        )
    try:
        stored = migrate_description(stored) if stored["version"] == 1 else stored
        names = [name for name in OPTIONAL_MODULES if stored.get(name)]
        modules = load_modules(stored["transforms"] + [stored[name] for name in names], weights)
        optional = dict(zip(names, modules[len(stored["transforms"]) :], strict=True))
        model = Model(
            tuple(modules[: len(stored["transforms"])]),
            tuple(stored["observation_shape"]),
            np.dtype(stored["observation_dtype"]),
            tuple(stored["variable_names"]),
            np.array(stored["assignment"]),
            np.array(stored["instant_strengths"], float),
            np.array(stored["temporal_strengths"], float),
            optional.pop("dynamics", None),
            tuple(stored["observation_names"]),
            stored["stack"],
            options=dict(stored.get("options", {})),
            shared_depth=stored["shared_depth"],
            peak_range=stored["peak_range"] and tuple(stored["peak_range"]),
            has_recorded_states=bool(stored["has_recorded_states"]),
            **optional,
        )
        _validate_model(model)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        SafetensorError,
        TypeError,
        ValueError,
    ) as error:
        raise DataError(
            f"{DESCRIPTION_FILE} of {source} is invalid ({error!r:.200}); restore it"
        ) from None
    return model


def _validate_model(model: Model) -> None:
    def require(condition: Any, message: str) -> None:
        if not condition:
            raise ValueError(message)

    shape, assignment, dynamics = model.observation_shape, model.assignment, model.dynamics
    variable_count = len(model.variable_names)
    require(
        all(type(size) is int and size > 0 for size in shape), "observation_shape is not positive"
    )
    require_supported_observation(shape, model.observation_dtype)
    require_supported_counts(variables=variable_count)
    for names in (model.variable_names, model.observation_names):
        require(all(isinstance(name, str) for name in names), "a name is not a string")
        require(len(set(names)) == len(names), "a name is repeated")
    require(
        len(model.observation_names) in (0, math.prod(shape)),
        "observation_names has another length than an observation",
    )
    require(type(model.stack) is int and model.stack > 0, "stack is not a positive integer")
    require(model.stack == 1 or shape[-1] % model.stack == 0, "stack does not divide the channels")
    require(
        model.shared_depth in range(1, len(model.transforms) + 1), "shared_depth is out of range"
    )
    low, high = model.peak_range or (0, 0)
    require(0 <= low <= high < math.inf, "peak_range is not an interval")
    require(
        assignment.shape == (model.transforms[-1].output_count,),
        "assignment has another length than the latents",
    )
    require(
        assignment.dtype.kind == "i" and np.isin(assignment, range(-1, variable_count)).all(),
        "assignment is out of range",
    )
    for strengths in (model.instant_strengths, model.temporal_strengths):
        require(strengths.shape == (variable_count, variable_count), "a graph has the wrong shape")
        require(
            np.isfinite(strengths).all() and strengths.min() >= 0,
            "a strength is negative or not finite",
        )
    require(
        not np.linalg.matrix_power(model.instant_graph, variable_count).any(),
        "the instantaneous graph has a cycle",
    )
    for name, module_type in OPTIONAL_MODULES.items():
        require(isinstance(getattr(model, name), module_type | None), f"{name} has another type")
    if model.target_predictor is not None:
        actions = cast(ActionEncoder, model.action_encoder).get_limits()[0]
        shape_of_targets = model.infer_latent_targets(np.zeros((1, len(assignment))), actions).shape
        require(shape_of_targets == (1, variable_count), "target_predictor has another size")
    if dynamics is not None and dynamics.config["action_size"]:
        action_size = cast(ActionEncoder, model.action_encoder).plain_count + 1
        require(dynamics.config["action_size"] == action_size, "action_encoder has another size")
    if dynamics is not None:
        sizes = len(dynamics.entry), len(dynamics.config["targeted"])
        require(sizes == (len(assignment), variable_count), "the dynamics belong to another model")
        require(
            len(dynamics.parents) - sum(dynamics.config["targeted"]) in (0, 1),
            "the dynamics lack a block",
        )
    # Torch checks the shapes of consecutive transforms, which the compiled network relies on.
    latents = model._apply_transforms(np.zeros((1, *shape)), len(model.transforms))
    require(np.isfinite(latents).all(), "the latents are not finite")
