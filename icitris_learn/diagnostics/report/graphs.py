"""Both graphs for networkx and Graphviz."""

from typing import Any

import networkx
import numpy as np

from icitris_learn.diagnostics.held_out.verdicts import Verdicts
from icitris_learn.model import Model, require_model

# Graphviz reads escapes and entities even inside a quoted label.
DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def to_networkx(model: Model, verdicts: Verdicts | None = None) -> networkx.MultiDiGraph:
    """A node for each variable, and edges whose key and `kind` are `instant` or `temporal`.

    Edges have a `strength`. With `verdicts` they have a `confidence`, and nodes a `status`.
    """
    require_model(model)
    graph: Any = networkx.MultiDiGraph()
    names = model.variable_names
    graph.add_nodes_from(names)
    for kind, matrix in (
        ("instant", model.instant_strengths),
        ("temporal", model.temporal_strengths),
    ):
        for i, j in np.argwhere(matrix > 0):
            graph.add_edge(names[i], names[j], kind, kind=kind, strength=float(matrix[i, j]))
    if verdicts is not None:
        for variable in verdicts.variables:
            graph.nodes[variable.name]["status"] = variable.status
        for edge in verdicts.edges:
            graph.edges[edge.cause, edge.effect, edge.kind]["confidence"] = edge.confidence
    return graph


def to_dot(model: Model, verdicts: Verdicts | None = None) -> str:
    """The graph of `to_networkx` in the DOT language. Temporal edges are dashed."""
    graph = to_networkx(model, verdicts)
    indices = {name: index for index, name in enumerate(graph)}
    lines = [
        f"{indices[name]} {_format_attributes(label=name, **attributes)}"
        for name, attributes in graph.nodes.items()
    ]
    for cause, effect, attributes in graph.edges(data=True):
        style = "solid" if attributes["kind"] == "instant" else "dashed"
        label = f"{attributes['strength']:.2f}"
        text = _format_attributes(label=label, style=style, **attributes)
        lines.append(f"{indices[cause]} -> {indices[effect]} {text}")
    return "digraph icitris {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _format_attributes(**attributes: str | float) -> str:
    pairs = (f'{key}="{str(value).translate(DOT_ESCAPES)}"' for key, value in attributes.items())
    return f"[{', '.join(pairs)}]"
