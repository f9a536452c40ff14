#!/usr/bin/env python3
"""Run the README's example, and plot its result as assets/overview.png."""

import contextlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import FancyArrowPatch

import icitris_envs
import icitris_learn

ROOT = Path(__file__).resolve().parents[1]
STATE_COUNT = 1500
PLOTTED_STEP_COUNT = 80
STATUS_COLORS = {"trusted": "#15803d", "doubtful": "#b91c1c", "untested": "#6b7280"}
EDGE_COLOR = "#1f2937"


def encode_random_states(
    env: gymnasium.Env, observe: Callable[[gymnasium.Env], np.ndarray], model: icitris_learn.Model
) -> tuple[np.ndarray, np.ndarray]:
    """Return independently drawn (N, 2) angles and speeds, and their observations' latents."""
    states = np.random.default_rng(0).uniform((-np.pi, -8), (np.pi, 8), (STATE_COUNT, 2))
    observations = []
    for state in states:
        env.unwrapped.state = state.copy()
        observations.append(observe(env))
    return states, model.encode(np.stack(observations))


def plot_sensors(axes: Axes, buffer: icitris_envs.Buffer) -> None:
    axes.plot(buffer.frames(slice(PLOTTED_STEP_COUNT)))
    axes.set(xlabel="step", ylabel="sensors", yticks=[])
    axes.spines[["top", "right"]].set_visible(False)


def plot_variables(
    panel: SubFigure, model: icitris_learn.Model, states: np.ndarray, latents: np.ndarray
) -> None:
    for index, (axes, name) in enumerate(zip(panel.subplots(2), model.variable_names, strict=True)):
        for latent in latents[:, model.assignment == index].T:
            axes.plot(states[:, index], latent, ".", markersize=1.5)
        axes.set(xlabel=f"true {name}", ylabel=f"{name} latents", yticks=[])
        axes.spines[["top", "right"]].set_visible(False)


def plot_graph(axes: Axes, verdicts: icitris_learn.Verdicts) -> None:
    """Plot two time steps, with each edge labeled by its confidence."""
    rows = {variable.name: -index for index, variable in enumerate(verdicts.variables)}
    box = {"boxstyle": "round,pad=0.5", "facecolor": "#dbeafe", "edgecolor": "none"}
    for step, label in enumerate(("t", "t + 1")):
        axes.text(step, 0.25, label, ha="center", style="italic")
        for name, row in rows.items():
            axes.text(step, row, name, ha="center", va="center", bbox=box)
    for edge in verdicts.edges:
        start = np.array([edge.kind == "instant", rows[edge.cause]], float)
        end = np.array([1, rows[edge.effect]])
        style = {"arrowstyle": "-|>", "mutation_scale": 16, "shrinkA": 28, "shrinkB": 28}
        axes.add_patch(FancyArrowPatch(start, end, color=EDGE_COLOR, **style))
        fraction = 0.33 if (start != end).all() else 0.5  # the diagonals cross in the middle
        x, y = start + fraction * (end - start)
        background = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(x, y, f"{edge.confidence:.2f}", ha="center", va="center", bbox=background, size=9)
    axes.set(xlim=(-0.25, 1.25), ylim=(-1.3, 0.45))
    axes.set_axis_off()


def plot_verdicts(axes: Axes, verdicts: icitris_learn.Verdicts) -> None:
    for index, variable in enumerate(verdicts.variables):
        color = STATUS_COLORS[variable.status]
        axes.text(
            0.5,
            -index,
            f"{variable.name}: {variable.status}",
            ha="center",
            va="center",
            color=color,
            size=15,
            weight="bold",
        )
        details = f"{variable.interventions} held-out interventions"
        axes.text(0.5, -index - 0.18, details, ha="center", va="center", size=9)
    axes.set(xlim=(0, 1), ylim=(-1.5, 0.5))
    axes.set_axis_off()


def plot_overview(example: dict[str, Any]) -> Figure:
    """`example` holds the example's globals. Its recording is in the working directory."""
    model, verdicts = example["model"], icitris_learn.judge(example["model"])
    figure = Figure((12, 3.3), layout="constrained")
    panels = figure.subfigures(1, 4, width_ratios=(1, 1.15, 1.1, 0.85), wspace=0.04)
    titles = "Your observations", "Learned variables", "Graph, with confidences", "Verdicts"
    for index, (panel, title) in enumerate(zip(panels, titles, strict=True), 1):
        panel.suptitle(f"{index}. {title}", weight="bold")
    plot_sensors(panels[0].subplots(), icitris_envs.open_buffer("pendulum"))
    plot_variables(
        panels[1], model, *encode_random_states(example["env"], example["observe"], model)
    )
    plot_graph(panels[2].subplots(), verdicts)
    plot_verdicts(panels[3].subplots(), verdicts)
    return figure


def main() -> None:
    code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        exec(code, example := {})
        plot_overview(example).savefig(ROOT / "assets/overview.png", dpi=120)


if __name__ == "__main__":
    main()
