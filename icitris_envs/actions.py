"""Parsing and validation of actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from icitris_envs.config import get_variable_index
from icitris_envs.errors import InputError
from icitris_envs.simulator import Factors, Simulator, Targets

_BINARY = frozenset((0, 1))


class ActionFormat:
    """Parses actions, which are targets, `{"targets": ..., "values": ...}` or positions.

    Args:
        simulator: The simulator that receives the actions.
        batch: () for a single environment, (N,) for a vector of them.
    """

    def __init__(self, simulator: Simulator, batch: tuple[int, ...]) -> None:
        self._simulator, self._batch = simulator, batch
        self._system = system = simulator.system
        self._low, self._high = simulator.value_range
        self._factor_variables = np.array([factor.variable for factor in system.factors])
        self._targets_shape = (*batch, len(system.variable_names))
        self._values_shape = (*batch, len(system.factors))
        self.single_space: spaces.Space = spaces.MultiBinary(len(system.variable_names))
        if simulator.config.actions == "values":
            values = spaces.Box(self._low, self._high)
            self.single_space = spaces.Dict(targets=self.single_space, values=values)
        elif simulator.config.has_position_actions:
            self.single_space = spaces.Box(-1, 1, (2,))

    def parse(self, action: Any) -> tuple[Targets, Factors | None]:
        """Return new (N, K) targets, and the (N, F) values if `action` specifies them."""
        if isinstance(action, np.ndarray) or not isinstance(action, Mapping):
            is_position = self._simulator.config.has_position_actions
            return self._parse_position(action) if is_position else self._parse_targets(
                action
            ), None
        if set(action) != {"targets", "values"}:
            raise InputError(
                f'a dictionary action needs the keys "targets" and "values", not {list(action)}; '
                "env.unwrapped.do(name=value) builds one"
            )
        targets = self._parse_targets(action["targets"])
        raw_values = validate_array("values", action["values"], self._values_shape)
        # Overflow gives infinity, which is rejected below.
        with np.errstate(over="ignore"):
            values = raw_values.astype(np.float32).reshape(len(targets), -1)
        is_out_of_range = targets[:, self._factor_variables] & ~(
            (self._low <= values) & (values <= self._high)
        )
        if is_out_of_range.any():
            row, column = np.argwhere(is_out_of_range)[0]
            raise InputError(
                f"{self._system.factors[column].name} cannot be set to {values[row, column]:g}; "
                f"choose a value from {self._low[column]:g} to {self._high[column]:g}"
            )
        return targets, values

    def build(self, variable_values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the validated action that sets `variable_values` in every sub-environment."""
        targets = np.zeros(self._targets_shape, np.int8)
        values = np.full(self._values_shape, self._low)
        for name, value in variable_values.items():
            variable = get_variable_index(name, self._system.variable_names)
            columns = np.flatnonzero(self._factor_variables == variable)
            targets[..., variable] = 1
            try:
                values[..., columns] = value
            except TypeError, ValueError:
                names = ", ".join(self._system.factors[column].name for column in columns)
                raise InputError(
                    f"{name} needs one number each for {names}, not {value!r}"
                ) from None
        action = {"targets": targets, "values": values}
        self.parse(action)
        return action

    def _parse_position(self, action: Any) -> Targets:
        positions = validate_array("a position", action, (*self._batch, 2)).reshape(-1, 2)
        if not np.isfinite(positions).all():
            raise InputError(f"a position must be finite, not {action}")
        return self._simulator.get_position_targets(positions.astype(float))

    def _parse_targets(self, action: Any) -> Targets:
        bits = validate_array("targets", action, self._targets_shape)
        if not _BINARY.issuperset(bits.ravel().tolist()):
            raise InputError(f"targets must be 0 or 1, not {bits}; BoxTargets takes real numbers")
        return np.array(bits, bool, order="C", ndmin=2)


def validate_array(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array. Raise `InputError` unless it is numeric and has `shape`."""
    try:
        array = np.asarray(value)
    except ValueError:  # ragged rows
        array = np.asarray(value, object)
    if array.shape != shape or array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be numbers of shape {shape}, not {array.dtype} of shape {array.shape}"
        )
    return array
