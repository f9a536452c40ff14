"""Models, scores, verdicts and findings as plain text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from icitris_learn.diagnostics.checks.findings import CheckResult, format_names

if TYPE_CHECKING:
    from icitris_learn.diagnostics.held_out.verdicts import Verdicts
    from icitris_learn.evaluation.scores import Scores
    from icitris_learn.model import Model


def format_model_table(model: Model) -> str:
    """Return a table of each variable's latent count and parents."""

    def join_names(mask: Sequence[bool]) -> str:
        names = zip(model.variable_names, mask, strict=True)
        return ", ".join(name for name, is_selected in names if is_selected) or "-"

    rows = [["variable", "latents", "causes in the same step", "causes in the step before"]]
    for i, name in enumerate(model.variable_names):
        causes = (
            join_names(graph[:, i].tolist())
            for graph in (model.instant_graph, model.temporal_graph)
        )
        rows.append([name, str((model.assignment == i).sum()), *causes])
    if (model.assignment < 0).any():
        rows.append(["(unassigned)", str((model.assignment < 0).sum()), "", ""])
    return _align_columns(rows)


def format_scores_table(scores: Scores, triplets: dict[str, float] | None = None) -> str:
    metrics = scores.as_dict()
    matrix = [["R² of true →", *scores.variable_names]]
    for name, row in zip(scores.variable_names, scores.r2, strict=True):
        matrix.append([f"from {name}", *(f"{value: z.3f}" for value in row)])
    totals = [["", "diag", "sep"]]
    for label, key in (("R²", "r2"), ("Spearman", "spearman")):
        totals.append([label, *(f"{metrics[f'{key}_{part}']:z.3f}" for part in ("diag", "sep"))])
    graphs = [["graph", "SHD", "precision", "recall"]]
    for label, graph in (("instantaneous", scores.instant), ("temporal", scores.temporal)):
        if graph:
            graphs.append([label, str(graph.shd), f"{graph.precision:.2f}", f"{graph.recall:.2f}"])
    paragraphs = [_align_columns(matrix), _align_columns(totals)]
    paragraphs.append(
        _align_columns(graphs) if graphs[1:] else "The data hold no true graphs to score."
    )
    paragraphs.append(f"MCC {scores.mcc:.3f}.")
    if triplets:
        template = " Triplet distance {triplet_distance:.3f}; true frames get {triplet_floor:.3f}."
        paragraphs[-1] += template.format(**triplets)
    if scores.matches is not None:
        pairs_text = ", ".join(
            f"{inferred_name} = {true_name or 'none'}"
            for inferred_name, true_name in scores.matches.items()
        )
        paragraphs.append(f"The inferred variables match these true ones: {pairs_text}.")
    if scores.target_f1 is not None:
        paragraphs[-1] += f" Target F1 {scores.target_f1.mean():.3f}."
    if not scores.independent_factors:
        paragraphs.append(
            "The data have no independent split, so these scores are from their own rows. Where "
            "true variables\nare correlated, sep is above 0 even for a perfect model."
        )
    if scores.temporal and scores.temporal.unscored.any():
        names, pairs = scores.variable_names, zip(*scores.temporal.unscored.nonzero(), strict=True)
        edges = ", ".join(f"{names[cause]} → {names[effect]}" for cause, effect in pairs)
        paragraphs.append(f"These temporal edges may count either way: {edges}.")
    for name, value in scores.unassigned_r2.items():
        paragraphs.append(
            f"{name} is never targeted. The unassigned block gives it R² {value:z.3f}."
        )
    return "\n\n".join(paragraphs)


def format_verdicts_table(verdicts: Verdicts) -> str:
    rows = [[variable.name, variable.status, variable.reason] for variable in verdicts.variables]
    paragraphs = (
        _align_columns([["variable", "verdict", "reason"], *rows]),
        f"Unassigned block: {verdicts.unassigned.reason}",
        f"Discriminator test: {verdicts.discriminator_summary}",
        verdicts.summary,
    )
    return "\n\n".join(paragraphs)


def format_read_summary(column_roles: dict[str, str], episode_count: int, gap_count: int) -> str:
    counts = f"Episodes: {episode_count:,}. Gaps inside episodes: {gap_count:,}."
    rows = [["column", "read as"], *map(list, column_roles.items())]
    return f"{_align_columns(rows)}\n\n{counts}" if column_roles else counts


def format_check_table(result: CheckResult) -> str:
    summary = (
        f"{result.transitions:,} transitions; observations of shape {result.observation_shape}"
    )
    if result.observation_names:
        summary += f": {format_names(result.observation_names)}"
    counts = [[name, f"{count:,}"] for name, count in result.interventions.items()]
    findings = [f"{finding.severity}: {finding}." for finding in result.findings]
    verdict = (
        "No check found an error. The checks cannot prove that the interventions are perfect; the "
        "verdicts\nafter training test that."
        if result.ok
        else "These data cannot identify the variables."
    )
    table = _align_columns([["variable", "interventions"], *counts])
    return "\n\n".join([summary, table, *findings, verdict])


def _align_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
