"""Sampling and ordering of Voronoi's causal graphs."""

from graphlib import CycleError, TopologicalSorter

import numpy as np
from numpy.typing import NDArray

from icitris_envs.errors import InputError

Graph = NDArray[np.bool_]
INSTANT_KINDS = ("random", "chain", "full", "none")
TEMPORAL_KINDS = ("random", "none")


def sample_instant_graph(kind: str, variable_count: int, rng: np.random.Generator) -> Graph:
    rank = rng.permutation(variable_count)
    rank_difference = rank[None, :] - rank[:, None]
    if kind == "chain":
        return rank_difference == 1
    edge_probability = {"random": 0.5, "full": 1.0, "none": 0.0}[kind]
    return (rank_difference > 0) & (rng.random((variable_count, variable_count)) < edge_probability)


def sample_temporal_graph(
    kind: str, variable_count: int, rng: np.random.Generator, edge_probability: float = 0.25
) -> Graph:
    graph = np.zeros((variable_count, variable_count), bool)
    while kind == "random" and (is_parentless := ~graph.any(axis=0)).any():
        graph[:, is_parentless] = (
            rng.random((variable_count, is_parentless.sum())) < edge_probability
        )
    return graph


def get_causal_order(instant: Graph) -> list[int]:
    """Return the variable indices in topological order."""
    parents = {child: np.flatnonzero(column).tolist() for child, column in enumerate(instant.T)}
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = " → ".join(f"c{index}" for index in error.args[1])
        raise InputError(
            f"graph has the cycle {cycle}; remove an edge or move it to temporal_graph"
        ) from None
