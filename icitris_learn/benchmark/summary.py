"""The paper's suite as a Markdown table and plots, each beside the published values."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from icitris_learn.benchmark.jobs import GridOptions, Record
from icitris_learn.benchmark.settings import METRICS, SETTINGS
from icitris_learn.causal.methods import METHODS

TITLES = "R² diag", "R² sep", "SHD instantaneous", "SHD temporal"
DIGITS = 3, 3, 1, 1


def summarize_paper(records: list[Record], options: GridOptions, output_directory: Path) -> str:
    """Write results.png, and return the Markdown page that shows it."""
    plot_records(records).savefig(output_directory / "results.png", dpi=90)
    return format_page(records, options.frames, options.effort)


def _select_runs(records: list[Record], setting: str, method: str) -> list[Record]:
    return [r for r in records if (r["setting"], r["method"]) == (setting, method)]


def _get_values(runs: list[Record], metric: str) -> np.ndarray:
    return np.array([run[metric] for run in runs if metric in run])


def _format_mean_and_std(values: np.ndarray, digits: int) -> str:
    if len(values) < 2:
        return f"{values[0]:z.{digits}f}" if len(values) else ""
    return f"{values.mean():z.{digits}f} ± {values.std(ddof=1):.{digits}f}"


def format_page(records: list[Record], frame_count: int, effort: float) -> str:
    columns = "Setting", "Method", "Runs", *TITLES, "MCC", "Triplets", "Paper's R²", "Paper's SHD"
    rows = [columns, ("---",) * len(columns)]
    for name, setting in SETTINGS.items():
        for method in METHODS:
            if not (runs := _select_runs(records, name, method)):
                continue
            failures = sum("error" in run for run in runs)
            count = f"{len(runs) - failures}" + (f", and {failures} failed" if failures else "")
            formats = zip((*METRICS, "mcc", "triplet_distance"), (*DIGITS, 2, 3), strict=True)
            measured = (
                _format_mean_and_std(_get_values(runs, key), digits) for key, digits in formats
            )
            paper = setting.published.get(method)
            published = (
                [f"{paper[0]:.2f} / {paper[1]:.2f}", "{2:g} / {3:g}".format(*paper)]
                if paper
                else ["", ""]
            )
            rows.append((name, method, count, *measured, *published))
    seeds = ", ".join(map(str, sorted({record["seed"] for record in records})))
    return (
        "# The paper's tables\n\n"
        f"Made by `icitris benchmark`, with {frame_count:,} frames, effort {effort:g} and the "
        f"seeds {seeds}.\nA seed determines the causal model, the data and the training. Values "
        "are means ± standard deviations;\n[results.json](results.json) has every run. "
        "The paper's are means over its own seeds, as diag / sep and\ninstantaneous / temporal.\n\n"
        "![The table as bars, with the paper's means as dashes](results.png)\n\n"
        + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    )


def plot_records(records: list[Record]) -> Figure:
    """Return a panel for each metric, with a group of bars for each setting."""
    names = [name for name in SETTINGS if any(record["setting"] == name for record in records)]
    figure = Figure((2.5 + 0.75 * len(names), 8), layout="constrained")
    panels = figure.subplots(len(METRICS), sharex=True)
    for index, axes in enumerate(panels):
        for color, method in enumerate(METHODS):
            for position, name in enumerate(names):
                x = position + (color - 2) * 0.17
                values = _get_values(_select_runs(records, name, method), METRICS[index])
                if len(values):
                    std = values.std(ddof=1) if len(values) > 1 else None
                    axes.bar(x, values.mean(), 0.16, yerr=std, color=f"C{color}", label=method)
                    if paper := SETTINGS[name].published.get(method):
                        axes.plot(x, paper[index], "k_", markersize=9, label="the paper")
        axes.set(ylabel=TITLES[index], ylim=(0, None))
    panels[-1].set_xticks(range(len(names)), names, rotation=30, ha="right")
    handles, labels = panels[0].get_legend_handles_labels()
    if labeled := dict(zip(labels, handles, strict=True)):
        figure.legend(labeled.values(), labeled, loc="outside upper center", ncols=3)
    return figure
