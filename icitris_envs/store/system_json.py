"""A causal system as JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icitris_envs.causal import CausalSystem, Factor, FactorColumns, TruthSchema
from icitris_envs.errors import InputError
from icitris_envs.store.files import create_corruption_error


def system_to_json(system: TruthSchema) -> dict[str, Any]:
    if isinstance(system, FactorColumns):
        return {"factor_names": list(system.factor_names)}
    unscored = system.unscored_temporal
    return {
        "variable_names": list(system.variable_names),
        "factors": [asdict(factor) for factor in system.factors],
        "instant_graph": system.instant_graph.astype(int).tolist(),
        "temporal_graph": system.temporal_graph.astype(int).tolist(),
        "unscored_temporal": None if unscored is None else unscored.astype(int).tolist(),
    }


def system_from_json(content: dict[str, Any], path: Path) -> TruthSchema:
    try:
        if "factor_names" in content:
            return FactorColumns(tuple(map(str, content["factor_names"])))
        names = tuple(content["variable_names"])
        keys = ["instant_graph", "temporal_graph"]
        if content.get("unscored_temporal") is not None:
            keys.append("unscored_temporal")
        return CausalSystem(
            names,
            tuple(Factor(**factor) for factor in content["factors"]),
            *(read_graph(content, key, len(names), path) for key in keys),
        )
    except (InputError, KeyError, TypeError) as error:
        raise create_corruption_error(path, f"a field is missing or invalid ({error})") from None


def read_graph(content: dict[str, Any], key: str, size: int, path: Path) -> NDArray[np.bool_]:
    graph = np.array(content.get(key), dtype=object)
    if graph.shape != (size, size) or any(edge not in (0, 1) for edge in graph.flat):
        raise InputError(
            f"{key!r} in {path} must be {size} lists of {size} numbers, each 0 or 1, "
            f"as the data have {size} variables"
        )
    return graph.astype(bool)
