"""The options common to all environments, and validators for option values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self

from icitris_envs.errors import InputError

Variable = str | int
MAX_FRAME_SKIP = 1000


@dataclass(frozen=True, kw_only=True)
class Config:
    """Keyword arguments of `gymnasium.make`.

    Attributes:
        size: The side length of a frame in pixels, or (height, width).
        observation: Frames, or the true factors.
        actions: Targets alone, or a dictionary of targets and the values that they take.
        intervention_cost: Subtracted from the reward for each target.
        target_noise: The probability that an intervention fails. Its label stays 1.
        softness: The weight of a targeted variable's observational value; 0 gives perfect
            interventions.
        never_targeted: Names or indices of variables whose targets are ignored and reported as 0.
        observation_noise: The standard deviation of Gaussian noise, in pixel levels (0 to 255) or
            in the factors' units.
        frame_skip: Simulator steps per observation. The action is repeated for each.
    """

    action_modes: ClassVar[tuple[str, ...]] = ("targets", "values")
    size: int | tuple[int, int]
    observation: Literal["pixels", "factors"] = "pixels"
    actions: str = "targets"
    intervention_cost: float = 0.0
    target_noise: float = 0.0
    softness: float = 0.0
    never_targeted: tuple[Variable, ...] = ()
    observation_noise: float = 0.0
    frame_skip: int = 1

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        field_names = [field.name for field in fields(cls)]
        if unknown_names := sorted(options.keys() - field_names):
            raise InputError(
                f"there is no option {unknown_names[0]!r}; choose from {', '.join(field_names)}"
            )
        return cls(**options)

    def __post_init__(self) -> None:
        lengths = _as_tuple(self.size)
        if len(lengths) not in (1, 2):
            raise InputError(f"size must be one number or (height, width), not {self.size!r}")
        height, width = (
            check_integer("size", length, 16, 1024) for length in (lengths[0], lengths[-1])
        )
        check_choice("observation", self.observation, ("pixels", "factors"))
        check_choice("actions", self.actions, self.action_modes)
        never_targeted = {
            get_variable_index(v, self.variable_names) for v in _as_tuple(self.never_targeted)
        }
        self._set_fields(
            size=(height, width),
            intervention_cost=check_number("intervention_cost", self.intervention_cost, 0),
            target_noise=check_number("target_noise", self.target_noise, 0, 1),
            softness=check_number("softness", self.softness, 0, 1),
            never_targeted=tuple(sorted(never_targeted)),
            observation_noise=check_number("observation_noise", self.observation_noise, 0, 255),
            frame_skip=check_integer("frame_skip", self.frame_skip, 1, MAX_FRAME_SKIP),
        )

    @property
    def variable_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def has_position_actions(self) -> bool:
        return self.actions not in Config.action_modes

    @property
    def frame_size(self) -> tuple[int, int]:
        """(height, width)."""
        assert isinstance(self.size, tuple)
        return self.size

    def _set_fields(self, **values: Any) -> None:
        """Store canonical `values`, so that equivalent environments have equal configs."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        raise InputError(f"{name} must be a number {_format_range(low, high)}, not {value!r}")
    return float(value)


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not (isinstance(value, Integral) and low <= int(value) <= high):
        raise InputError(f"{name} must be an integer {_format_range(low, high)}, not {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def get_variable_index(variable: Any, names: Sequence[str]) -> int:
    if isinstance(variable, str):
        for name in (variable, variable.replace("_", "-")):  # keywords cannot contain hyphens
            if name in names:
                return names.index(name)
    is_index = isinstance(variable, Integral) and not isinstance(variable, bool)
    if is_index and 0 <= int(variable) < len(names):
        return int(variable)
    raise InputError(
        f"there is no variable {variable!r}; give one of {', '.join(names)}, or its index"
    )


def _format_range(low: float, high: float) -> str:
    return f"of {low} or more" if high == math.inf else f"from {low} to {high}"


def _as_tuple(value: Any) -> tuple[Any, ...]:
    try:
        return (value,) if isinstance(value, str) else tuple(value)
    except TypeError:
        return (value,)
