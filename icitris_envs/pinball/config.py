"""Pinball's options."""

from dataclasses import dataclass

from icitris_envs.config import Config
from icitris_envs.pinball.system import PINBALL_SYSTEM


@dataclass(frozen=True, kw_only=True)
class PinballConfig(Config):
    """Keyword arguments of `CausalPinball-v0`: those of `Config`."""

    size: int | tuple[int, int] = 64

    @property
    def variable_names(self) -> tuple[str, ...]:
        return PINBALL_SYSTEM.variable_names
