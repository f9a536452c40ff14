"""`icitris evaluate`."""

from dataclasses import asdict
from json import dumps
from pathlib import Path

from icitris_learn.cli.files import DEFAULT_FILES, Files
from icitris_learn.cli.tables import format_scores_table


def evaluate(
    run: Path,
    data: Path,
    /,
    json: bool = False,
    triplets: bool = False,
    stack: int | None = None,
    files: Files = DEFAULT_FILES,
) -> None:
    """Score a model against the ground truth, by the paper's protocol.

    Args:
        run: A directory from `icitris train` or `model.save`.
        data: A recorded buffer or a published directory, or your own files with true_ columns.
        json: Print one JSON object in place of the tables.
        triplets: Add the triplet distance, for which a supervised network must be trained.
        stack: The number of frames in each observation. By default the model's.
    """
    import icitris_learn

    model = icitris_learn.load(run)
    scores = icitris_learn.evaluate(model, data, stack=stack, progress=True, **asdict(files))
    triplet_metrics = icitris_learn.triplet_distance(model, data) if triplets else {}
    print(
        dumps(scores.as_dict() | triplet_metrics)
        if json
        else format_scores_table(scores, triplet_metrics)
    )
