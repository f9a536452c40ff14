"""`icitris report`."""

import os
from dataclasses import asdict
from json import dumps
from pathlib import Path

from icitris_learn.cli.files import DEFAULT_FILES, Files
from icitris_learn.cli.tables import format_verdicts_table
from icitris_learn.errors import DataError


def report(
    run: Path,
    /,
    out: Path,
    data: Path | None = None,
    restarts: int = 0,
    dot: Path | None = None,
    json: bool = False,
    overwrite: bool = False,
    files: Files = DEFAULT_FILES,
) -> None:
    """Judge a model on its held-out steps, and write one self-contained HTML page.

    Args:
        run: A directory from `icitris train` or `model.save`.
        out: The page's file.
        data: Adds true scores, if it has ground truth.
        restarts: Train this many more models, and test whether they agree.
        dot: A file for both graphs in Graphviz's DOT language.
        json: Print the verdicts as one JSON object in place of the text.
        overwrite: Replace files that exist.
    """
    import icitris_learn
    from icitris_learn.review import require_writable, write_text

    for path in filter(None, (out, dot)):  # so that the page is not written without the graphs
        parent = next(filter(Path.exists, path.absolute().parents), path)
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise DataError(f"{parent} is not a writable directory; choose another path")
    if dot is not None:
        if dot.resolve() == out.resolve():
            raise DataError("--out and --dot name the same file; give each its own")
        require_writable(dot, overwrite)
    model = icitris_learn.load(run)
    verdicts = icitris_learn.report(
        model, out, data, restarts=restarts, overwrite=overwrite, progress=True, **asdict(files)
    )
    if dot is not None:
        write_text(dot, icitris_learn.to_dot(model, verdicts), overwrite)
    print(
        dumps(verdicts.as_dict()) if json else f"{format_verdicts_table(verdicts)}\n\nReport: {out}"
    )
