"""Coordinates for the page's SVG drawings."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

GRAPH_RADIUS = 115.0
NODE_RADIUS = 11.0
LABEL_OFFSET = 28.0
EDGE_CURVATURE = 0.1
CHART_WIDTH = 200
CHART_HEIGHT = 60
PLOT_HEIGHT = 100
MAX_TICK_INTERVALS = 4


class Node(NamedTuple):
    """Positions around (0, 0). The label lies outward, with the SVG text `anchor`."""

    center: complex
    label: complex
    anchor: str


class Plot(NamedTuple):
    """Named lines as SVG points, and each axis's ticks as (coordinate, label)."""

    lines: dict[str, str]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def arrange_nodes(count: int) -> list[Node]:
    nodes = []
    for outward in -1j * np.exp(2j * np.pi * np.arange(count) / count):
        anchor = "middle" if abs(outward.real) < 0.05 else "start" if outward.real > 0 else "end"
        nodes.append(Node(GRAPH_RADIUS * outward, (GRAPH_RADIUS + LABEL_OFFSET) * outward, anchor))
    return nodes


def format_arrow(start: complex, end: complex) -> str:
    """Return an SVG path between two nodes. It curves, so that opposite edges do not overlap."""
    if start == end:
        outward = start / abs(start)
        first, second = (start + NODE_RADIUS * outward * np.exp(turn) for turn in (-0.9j, 0.9j))
        return f"M{_format_point(first)} A9,9 0 1 1 {_format_point(second)}"
    middle = (start + end) / 2 + EDGE_CURVATURE * 1j * (end - start)
    first, last = (p + (NODE_RADIUS + 2) * (middle - p) / abs(middle - p) for p in (start, end))
    return f"M{_format_point(first)} Q{_format_point(middle)} {_format_point(last)}"


def format_polyline(values: ArrayLike, low: float, high: float) -> str:
    """Return SVG points that fill a chart's width, with `low` at the bottom and `high` on top."""
    heights = np.interp(np.asarray(values, float), (low, high), (CHART_HEIGHT, 0))
    heights = heights if high > low else np.full_like(heights, CHART_HEIGHT / 2)
    heights = np.resize(heights, max(2, len(heights)))
    return " ".join(map(_format_point, np.linspace(0, CHART_WIDTH, len(heights)) + 1j * heights))


def create_plot(steps: list[int], series: Mapping[str, list[float]]) -> Plot:
    """Return the `series` over `steps`, on axes that start at step 0 and end at round values."""
    values = np.array([*series.values()])
    y_ticks = _compute_ticks(values.min(), values.max())
    x_ticks = [tick for tick in _compute_ticks(0, steps[-1]) if tick <= steps[-1] and not tick % 1]

    def scale_x(x: ArrayLike) -> np.ndarray:
        return np.multiply(x, CHART_WIDTH / steps[-1])

    def scale_y(y: ArrayLike) -> np.ndarray:
        return PLOT_HEIGHT * (y_ticks[-1] - np.asarray(y)) / (y_ticks[-1] - y_ticks[0])

    return Plot(
        {
            name: " ".join(map(_format_point, scale_x(steps) + 1j * scale_y(line)))
            for name, line in series.items()
        },
        [(float(scale_x(tick)), f"{tick:,.0f}") for tick in x_ticks],
        [(float(scale_y(tick)), f"{tick:z.5g}") for tick in y_ticks],
    )


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return multiples of 1, 2 or 5 times a power of ten that enclose `low` and `high`."""
    min_interval = (high - low or abs(high) or 1) / MAX_TICK_INTERVALS
    candidates = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(min_interval))
    interval = candidates[candidates.searchsorted(min_interval * (1 - 1e-9))]
    first = np.floor(low / interval)
    return np.arange(first, max(first + 1, np.ceil(high / interval)) + 1) * interval


def _format_point(point: complex) -> str:
    return f"{point.real:.1f},{point.imag:.1f}"
