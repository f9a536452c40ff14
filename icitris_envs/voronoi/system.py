"""Voronoi's variables."""

import numpy as np
from numpy.typing import ArrayLike

from icitris_envs.causal import CausalSystem, Factor, freeze_graph


def get_variable_names(variable_count: int) -> tuple[str, ...]:
    return tuple(f"c{index}" for index in range(variable_count))


def build_voronoi_system(instant: ArrayLike, temporal: ArrayLike) -> CausalSystem:
    """Return the system with these (K, K) graphs. Each variable is one unscaled factor column."""
    names = get_variable_names(np.shape(instant)[0])
    factors = tuple(Factor(name, index, bound=2.8) for index, name in enumerate(names))
    return CausalSystem(names, factors, freeze_graph(instant), freeze_graph(temporal))
