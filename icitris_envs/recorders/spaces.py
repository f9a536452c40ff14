"""Gymnasium spaces as the types and the JSON that a buffer stores."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from icitris_envs.errors import InputError
from icitris_envs.store.layout import get_array_dtype

_SMALL_ARRAY_SIZE = 64  # up to this size, comparing lists is faster than comparing arrays


class ConversionError(Exception):
    """A value does not fit the stored type of its space."""


def get_space_dtype(space: spaces.Space) -> np.dtype:
    """Return the dtype of one element of `space`. `Dict` and `Tuple` give structured dtypes."""
    if isinstance(space, spaces.Dict):
        return np.dtype([(str(key), get_space_dtype(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.dtype([(f"f{index}", get_space_dtype(part)) for index, part in enumerate(space)])
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete):
        return get_array_dtype(space.dtype, space.shape or ())
    raise InputError(
        f"{space} cannot be recorded, as its elements have no fixed size; wrap the environment so "
        "that it uses Box, Discrete, MultiBinary, MultiDiscrete, or a Dict or Tuple of these"
    )


def convert_value(
    value: Any, dtype: np.dtype, batch: tuple[int, ...] = (), round_floats: bool = False
) -> np.ndarray:
    """Return an element of a space, or a batch of them, as an array of `dtype`.

    Args:
        value: The result shares its memory if it needs no conversion.
        dtype: The result of `get_space_dtype`.
        batch: () for one element, (N,) for a batch.
        round_floats: Allow rounding to a float `dtype`.

    Raises:
        ConversionError: `value` has another structure or size, or the cast would change it.
    """
    if dtype.names:
        record = np.zeros(batch, dtype)
        for name, part in zip(dtype.names, _get_parts(value, dtype.names), strict=True):
            record[name] = convert_value(part, dtype[name], batch, round_floats)
        return record
    array = value if type(value) is np.ndarray else _as_array(value)
    base, shape = dtype.base, batch + dtype.shape
    if array.shape != shape:
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ConversionError(f"the space declares shape {shape}, but got {array.shape}")
        array = array.reshape(shape)
    if array.dtype == base:
        return array
    if array.dtype.kind in "biuf":
        converted = array.astype(base)
        if (round_floats and base.kind == "f") or _is_lossless(array, converted):
            return converted
    raise ConversionError(
        f"the space declares {base}, which cannot hold the {array.dtype} values "
        f"{np.array2string(array.ravel(), threshold=8)}"
    )


def widen_floats(dtype: np.dtype, value: Any) -> np.dtype:
    """Return `dtype`, with each float type widened to that of the matching part of `value`."""
    if dtype.names:
        parts = zip(dtype.names, _get_parts(value, dtype.names), strict=True)
        return np.dtype([(name, widen_floats(dtype[name], part)) for name, part in parts])
    actual = _as_array(value).dtype
    if dtype.base.kind == actual.kind == "f" and actual.itemsize > dtype.base.itemsize:
        return get_array_dtype(actual, dtype.shape)
    return dtype


def _get_parts(value: Any, names: tuple[str, ...]) -> list[Any]:
    """Return the parts of an element of a `Dict` or `Tuple` space, in the order of `names`."""
    if isinstance(value, Mapping):
        parts = {str(key): part for key, part in value.items()}
        if parts.keys() >= set(names):
            return [parts[name] for name in names]
    elif isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return _get_parts([value[name] for name in value.dtype.names], names)
    elif (isinstance(value, Sequence) or np.ndim(value)) and len(value) == len(names):
        return list(value)
    raise ConversionError(f"the space declares the parts {names}, but got {reprlib.repr(value)}")


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise ConversionError(f"{reprlib.repr(value)} has rows of unequal lengths") from None


def _is_lossless(source: np.ndarray, converted: np.ndarray) -> bool:
    if source.size <= _SMALL_ARRAY_SIZE and source.tolist() == converted.tolist():
        return True
    # The first comparison detects a changed sign, and the second an integer rounded to a float.
    candidates = converted, converted.astype(source.dtype)
    return all(np.array_equal(source, other, equal_nan=True) for other in candidates)


def unpack_values(values: np.ndarray, space: spaces.Space) -> Any:
    """Return `values` as Gymnasium batches them: a dictionary or tuple of arrays, or an array."""
    if isinstance(space, spaces.Dict):
        return {key: unpack_values(values[str(key)], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unpack_values(values[f"f{index}"], part) for index, part in enumerate(space))
    return np.ascontiguousarray(values)


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """Return what `get_space_dtype` omits: the kind of space and its bounds."""
    match space:
        case spaces.Dict():
            return {"kind": "Dict", "parts": [space_to_json(part) for part in space.values()]}
        case spaces.Tuple():
            return {"kind": "Tuple", "parts": [space_to_json(part) for part in space]}
        case spaces.Box():
            return {
                "kind": "Box",
                "low": _serialize_bound(space.low),
                "high": _serialize_bound(space.high),
            }
        case spaces.Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            return {
                "kind": "MultiDiscrete",
                "n": _serialize_bound(space.nvec),
                "start": _serialize_bound(space.start),
            }
    return {"kind": "MultiBinary"}


def space_from_json(spec: dict[str, Any], dtype: np.dtype) -> spaces.Space:
    def read_array(key: str) -> np.ndarray:
        return np.full(dtype.shape, np.array(spec[key], object).astype(dtype.base))

    names = dtype.names or ()
    pairs = zip(names, spec.get("parts", ()), strict=True)
    parts = [(name, space_from_json(part, dtype[name])) for name, part in pairs]
    element: Any = dtype.base.type
    match spec["kind"]:
        case "Dict":
            return spaces.Dict(parts)
        case "Tuple":
            return spaces.Tuple(part for _, part in parts)
        case "Box":
            return spaces.Box(read_array("low"), read_array("high"), dtype.shape, element)
        case "Discrete":
            return spaces.Discrete(spec["n"], start=spec["start"], dtype=element)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(read_array("n"), element, start=read_array("start"))
    return spaces.MultiBinary(dtype.shape[0] if len(dtype.shape) == 1 else dtype.shape)


def _serialize_bound(values: np.ndarray) -> Any:
    """Return one number if all are equal, else nested lists. Infinities become strings."""
    if values.size and np.all(values == values.flat[0]):
        values = np.asarray(values.flat[0])
    return np.where(np.isfinite(values), values.astype(object), values.astype(str)).tolist()
