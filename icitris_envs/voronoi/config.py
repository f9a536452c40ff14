"""Voronoi's options."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from icitris_envs.config import (
    Config,
    Variable,
    check_choice,
    check_integer,
    check_number,
    get_variable_index,
)
from icitris_envs.errors import InputError
from icitris_envs.voronoi.graphs import INSTANT_KINDS, TEMPORAL_KINDS
from icitris_envs.voronoi.system import get_variable_names

GraphChoice = str | tuple[tuple[int, ...], ...]
MAX_VARIABLES = 32


@dataclass(frozen=True, kw_only=True)
class VoronoiConfig(Config):
    """Keyword arguments of `Voronoi-v0`, in addition to those of `Config`.

    Attributes:
        variables: K. By default the size of a given matrix, else 6.
        graph: The instantaneous graph: `random`, `chain`, `full`, `none` or an acyclic matrix.
        temporal_graph: `random`, `none` or a matrix.
        world_seed: Fixes the graphs, the mechanisms, the entangling flow and the cells.
        noise_scale: The standard deviation of a variable's raw value given its parents. By default
            0.3, and 0.4 with position actions.
        actions: Also `position`, an arm that targets the cells which it touches, or
            `position_groups`, in which each of ⌊log₂ K⌋ + 1 regions targets a group of variables.
        goal: The rewarded variable. By default the one with the most other variables as parents.
    """

    action_modes = (*Config.action_modes, "position", "position_groups")
    size: int | tuple[int, int] = 32
    variables: int | None = None
    graph: GraphChoice = "random"
    temporal_graph: GraphChoice = "random"
    world_seed: int = 0
    noise_scale: float | None = None
    goal: Variable | None = None

    def __post_init__(self) -> None:
        graphs = {
            "graph": _parse_graph("graph", self.graph, INSTANT_KINDS),
            "temporal_graph": _parse_graph("temporal_graph", self.temporal_graph, TEMPORAL_KINDS),
        }
        sizes = {name: len(graph) for name, graph in graphs.items() if not isinstance(graph, str)}
        variable_count = next(iter(sizes.values()), 6) if self.variables is None else self.variables
        variable_count = check_integer("variables", variable_count, 2, MAX_VARIABLES)
        for name, size in sizes.items():
            if size != variable_count:
                raise InputError(
                    f"{name} is {size} × {size}, but there are {variable_count} variables"
                )
        default_noise_scale = 0.4 if self.has_position_actions else 0.3
        noise_scale = default_noise_scale if self.noise_scale is None else self.noise_scale
        self._set_fields(
            **graphs,
            variables=variable_count,
            world_seed=check_integer("world_seed", self.world_seed, 0),
            noise_scale=check_number("noise_scale", noise_scale, 0, 10),
            goal=None
            if self.goal is None
            else get_variable_index(self.goal, get_variable_names(variable_count)),
        )
        super().__post_init__()

    @property
    def variable_names(self) -> tuple[str, ...]:
        assert self.variables
        return get_variable_names(self.variables)


def _parse_graph(name: str, graph: Any, kinds: tuple[str, ...]) -> GraphChoice:
    if isinstance(graph, str):
        check_choice(name, graph, kinds)
        return graph
    matrix = np.array(graph, object)
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    if not is_square or any(edge not in (0, 1) for edge in matrix.flat):
        raise InputError(
            f"{name} must be one of {kinds} or a square matrix of 0 and 1, not {graph!r}"
        )
    return tuple(map(tuple, matrix.astype(int).tolist()))
