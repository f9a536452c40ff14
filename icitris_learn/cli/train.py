"""`icitris train`."""

from dataclasses import asdict
from pathlib import Path

from icitris_learn.cli.files import DEFAULT_FILES, Files
from icitris_learn.cli.tables import format_model_table


def train(
    data: Path,
    /,
    out: Path,
    method: str = "icitris-enco",
    seed: int = 0,
    parts: tuple[str, ...] = (),
    preset: str | None = None,
    device: str = "cpu",
    resume: bool = False,
    effort: float = 1.0,
    stack: int = 1,
    force: bool = False,
    variable_count: int | None = None,
    files: Files = DEFAULT_FILES,
) -> None:
    """Learn the causal variables and their graphs from observations, and targets or actions.

    Args:
        data: A buffer, a published dataset, a table, an .npz file, a video or an image directory.
        out: A new or empty directory for the run.
        method: icitris-enco, icitris-notears, citris, ivae or ivae-ar.
        seed: The same seed gives the same model.
        parts: Any of the paper's own: convolutions, flow, vae, autoregressive-prior,
            target-classifier, mutual-information, graph-schedule, multi-sample-enco.
        preset: The published learner: paper (for Voronoi), paper-pinball or paper-causal3d.
        device: A torch device, such as cpu or cuda.
        resume: Continue the run in --out after an interruption.
        effort: Multiplies every stage's number of steps.
        stack: Join this many consecutive frames into each observation.
        force: Train even if a statistical check of the data fails.
        variable_count: For data with actions and no targets. By default it is estimated.
    """
    from icitris_learn import Verdicts, fit

    options = asdict(files) | {"stack": stack, "device": device, "effort": effort}
    options |= {"parts": parts, "preset": preset, "variable_count": variable_count}
    options |= {"force": force, "out": out, "resume": resume}
    verdicts: list[Verdicts] = []
    model = fit(data, method, seed, on_verdicts=verdicts.append, **options)
    print(format_model_table(model), *(each.advice for each in verdicts), sep="\n\n")
