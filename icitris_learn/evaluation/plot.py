"""The demo's plot: frames, the R² matrix, and the predicted graphs beside the true ones."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

from icitris_learn.evaluation.scores import Graph, GraphScores, Scores, compute_diag, compute_sep

CORRECT_COLOR = "#1f2937"
ERROR_COLOR = "#d1352b"
UNSCORED_COLOR = "#a3aab5"
NODE_RADIUS = 0.16


def plot_result(scores: Scores, frames: np.ndarray, decoded: np.ndarray, path: Path) -> None:
    """Save a PNG. `frames` are a few (N, H, W, C) images, and `decoded` their reconstructions."""
    figure = Figure(figsize=(13, 9), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=(1, 2.3))
    top, bottom = (figure.add_subfigure(grid[row]) for row in range(2))
    for row, images, label in zip(
        top.subplots(2, len(frames)), (frames, decoded), ("frames", "decoded"), strict=True
    ):
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image[..., :3])
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(label)
    panels = bottom.subplot_mosaic("RRab;RRcd")
    _draw_matrix(panels["R"], scores)
    for keys, kind, graph in (
        ("ab", "instantaneous", scores.instant),
        ("cd", "temporal", scores.temporal),
    ):
        if graph is None:
            continue
        _draw_graph(panels[keys[0]], graph.predicted, graph, scores.variable_names)
        _draw_graph(panels[keys[1]], graph.true, graph, scores.variable_names)
        panels[keys[0]].set_title(f"{kind}: predicted (SHD {graph.shd})")
        panels[keys[1]].set_title(f"{kind}: true")
    legend = "Red: an extra or missing edge. Gray: an unscored edge. Ring: a self-edge."
    bottom.supxlabel(legend, fontsize=9, x=0.98, ha="right")
    figure.savefig(path, dpi=100)


def _draw_matrix(axes: Axes, scores: Scores) -> None:
    axes.imshow(scores.r2, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(scores.r2):
        color = "white" if value > 0.5 else CORRECT_COLOR
        axes.text(column, row, f"{value:z.2f}", ha="center", va="center", color=color)
    positions = range(len(scores.r2))
    axes.set_xticks(positions, scores.variable_names, parse_math=False)
    axes.set_yticks(positions, scores.variable_names, parse_math=False)
    title = f"R²: diag {compute_diag(scores.r2):.3f}, sep {compute_sep(scores.r2):z.3f}"
    axes.set(title=title, xlabel="true variable", ylabel="learned latents")


def _draw_graph(axes: Axes, edges: Graph, scores: GraphScores, names: tuple[str, ...]) -> None:
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(names)) / len(names)
    positions = [(np.cos(angle), np.sin(angle)) for angle in angles]
    nodes = [Circle(position, NODE_RADIUS, color="#cfe1f2") for position in positions]
    for node, (x, y), name in zip(nodes, positions, names, strict=True):
        axes.add_patch(node)
        height = y + (0.32 if y > 0 else -0.36)
        axes.text(1.1 * x, height, name, ha="center", va="center", fontsize=9, parse_math=False)
    colors = np.where(
        scores.unscored,
        UNSCORED_COLOR,
        np.where(scores.predicted == scores.true, CORRECT_COLOR, ERROR_COLOR),
    )
    for cause, effect in np.argwhere(edges):
        color = str(colors[cause, effect])
        if cause == effect:
            axes.add_patch(Circle(positions[cause], NODE_RADIUS, fill=False, color=color, lw=1.5))
            continue
        arrow = FancyArrowPatch(
            positions[cause],
            positions[effect],
            patchA=nodes[cause],
            patchB=nodes[effect],
            arrowstyle="-|>",
            connectionstyle="arc3,rad=0.1",
            mutation_scale=12,
            color=color,
        )
        axes.add_patch(arrow)
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), aspect="equal")
    axes.set_axis_off()
