"""A user's torch module as a frozen encoder, stored as a list of ATen operations and no pickle."""

import hashlib
import json
import math
import operator
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, fx, nn

from icitris_learn.errors import DataError
from icitris_learn.nn.layers import Function
from icitris_learn.nn.transforms import Encoder

# Besides ATen's operators, a graph indexes tuples and computes with the batch size.
PYTHON_OPERATORS = ("getitem", "add", "sub", "mul", "floordiv", "mod", "neg")
ENUMERATIONS = torch.dtype, torch.layout, torch.memory_format


class ExportedEncoder(Encoder):
    """From (B, values) flattened observations to a traced module's (B, `outputs`) features.

    Args:
        shape: Of one observation.
        outputs: The feature count.
        tensors: The shape and dtype of each weight. Value 0 of the program is the input, and the
            weights follow.
        program: `steps`, each an [operator, arguments, keyword arguments] that yields the next
            value, and the `result`.
        decoder_rank: Of the linear map back to observations.
    """

    projection: Tensor
    patterns: Tensor

    def __init__(
        self,
        shape: list[int],
        outputs: int,
        tensors: dict[str, Any],
        program: dict[str, Any],
        decoder_rank: int,
    ) -> None:
        super().__init__(
            shape=shape,
            outputs=outputs,
            tensors=tensors,
            program=program,
            decoder_rank=decoder_rank,
        )
        self.operators = [_find_operator(name) for name, _, _ in program["steps"]]
        for name, (size, dtype) in tensors.items():
            self.register_buffer(name, torch.zeros(size, dtype=_find_enumeration(dtype)))
        self.register_buffer("projection", torch.zeros(outputs, decoder_rank))
        self.register_buffer("patterns", torch.zeros(decoder_rank + 1, math.prod(shape)))
        # An activation is released after its last use, as it would be in the module itself.
        last_uses = {
            index: position
            for position, step in enumerate([*program["steps"], program["result"]])
            for index in _find_references(step)
        }
        self.releases: list[list[int]] = [[] for _ in range(len(self.operators) + 1)]
        for index, position in last_uses.items():
            self.releases[position].append(index)

    @classmethod
    def trace(cls, module: nn.Module, sample: Tensor, decoder_rank: int) -> ExportedEncoder:
        """Copy `module` in evaluation mode. `sample` is a batch of float32 observations.

        Raises:
            DataError: The module fails on the sample, or `torch.export` cannot trace it.
        """
        module = deepcopy(module).cpu().eval().requires_grad_(False)
        try:
            expected = module(sample.clone())
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise DataError(
                f"`encoder` fails on float32 observations of shape {tuple(sample.shape)} "
                f"({error!s:.200}); images are channels last and in the data's own units, so "
                "permute and scale them inside the module"
            ) from error
        if not isinstance(expected, Tensor) or expected.shape[:-1] != sample.shape[:1]:
            actual = (
                tuple(expected.shape) if isinstance(expected, Tensor) else type(expected).__name__
            )
            raise DataError(
                f"`encoder` must return a ({len(sample)}, D) tensor for {len(sample)} "
                f"observations, got {actual}; flatten or pool its output"
            )
        try:
            batch = {0: torch.export.Dim.DYNAMIC}
            exported = torch.export.export(module, (sample.clone(),), dynamic_shapes=(batch,))
            weights, program = _describe_program(exported)
        except Exception as error:  # torch.export raises whatever the module's own code does
            raise DataError(
                f"`encoder` cannot be traced by torch.export ({error!s:.200}); remove control flow "
                "that depends on values, or compute its features with `embed`"
            ) from error
        tensors = {name: [list(w.shape), str(w.dtype)] for name, w in weights.items()}
        rank = min(decoder_rank, expected.shape[1])
        encoder = cls(list(sample.shape[1:]), expected.shape[1], tensors, program, rank)
        encoder.load_state_dict(weights, strict=False)
        return encoder

    def compute_hash(self) -> str:
        """Return a hash of the program and its weights, which the decoder does not affect."""
        digest = hashlib.sha256(json.dumps(self.config).encode())
        for name in self.config["tensors"]:
            digest.update(self.get_buffer(name).flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:16]

    def prepare_forward(self) -> Function:
        weights = [self.get_buffer(name) for name in self.config["tensors"]]
        steps, result = self.config["program"]["steps"], self.config["program"]["result"]

        def run(rows: Tensor) -> Tensor:
            # The module may change its input in place.
            values: list[Any] = [rows.reshape(-1, *self.config["shape"]).clone(), *weights]
            for function, (_, *arguments), releases in zip(
                self.operators, steps, self.releases, strict=False
            ):
                positional, keywords = _decode(arguments, values, rows.device)
                values.append(function(*positional, **dict(keywords)))
                for index in releases:
                    values[index] = None
            return _decode(result, values, rows.device).float()

        return run

    def inverse(self, outputs: Tensor) -> Tensor:
        return torch.addmm(self.patterns[-1], outputs @ self.projection, self.patterns[:-1])


def _describe_program(
    exported: torch.export.ExportedProgram,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    sources = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
    stored = {**exported.state_dict, **exported.constants}
    nodes = list(exported.graph.nodes)
    placeholders = [node for node in nodes if node.op == "placeholder"]
    placeholders.sort(key=lambda node: sources[node.name] is not None)
    # Assertions only compare tensors with those of the trace, whose device may differ.
    calls = [n for n in nodes if n.op == "call_function" and (n.users or _is_mutating(n))]
    indices = {node: index for index, node in enumerate(placeholders + calls)}

    def encode(value: Any) -> Any:
        match value:
            case fx.Node():
                return {"value": indices[value]}
            case list() | tuple():
                return [encode(item) for item in value]
            case torch.device():
                return {"device": None}
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
        _find_enumeration(str(value))
        return {"enumeration": str(value)}

    def get_name(target: Any) -> str:
        return str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__

    steps = [[get_name(n.target), encode(n.args), encode(list(n.kwargs.items()))] for n in calls]
    for name, _, _ in steps:
        _find_operator(name)
    weights = {
        f"tensor_{index}": stored[str(sources[node.name])]
        for index, node in enumerate(placeholders[1:])
    }
    return weights, {"steps": steps, "result": encode(nodes[-1].args[0][-1])}


def _is_mutating(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _decode(argument: Any, values: list[Any], device: torch.device) -> Any:
    match argument:
        case list():
            return [_decode(item, values, device) for item in argument]
        case {"value": index}:
            return values[index]
        case {"device": _}:
            return device
        case {"float": text}:
            return float(text)
        case {"enumeration": name}:
            return _find_enumeration(name)
    return argument


def _find_references(argument: Any) -> list[int]:
    if isinstance(argument, list):
        return [index for item in argument for index in _find_references(item)]
    return [argument["value"]] if isinstance(argument, dict) and "value" in argument else []


def _find_enumeration(name: str) -> Any:
    value = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(value, ENUMERATIONS):
        raise ValueError(f"the argument {name} is not supported")
    return value


def _find_operator(name: str) -> Callable[..., Any]:
    """Return an operator on tensors. A stored model must not be able to name any other function."""
    if name in PYTHON_OPERATORS:
        return getattr(operator, name)
    namespace, packet, overload = name.split(".") if name.count(".") == 2 else ("", "", "")
    if namespace == "aten":
        function = getattr(getattr(torch.ops.aten, packet), overload)
        if isinstance(function, torch._ops.OpOverload) and all(
            argument.name != "filename" for argument in function._schema.arguments
        ):
            return function
    raise ValueError(f"the operator {name} is not supported")
