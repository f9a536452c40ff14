"""`icitris benchmark`."""

from itertools import product
from pathlib import Path
from typing import Literal

from icitris_learn.errors import DataError, TrainingError


def benchmark(
    out: Path,
    suite: Literal[
        "paper", "scenes", "held-out-scenes", "action-scenes", "action-voronoi"
    ] = "paper",
    settings: tuple[str, ...] = (),
    methods: tuple[str, ...] = (),
    seeds: tuple[int, ...] | None = None,
    frames: int | None = None,
    effort: float = 1.0,
    workers: int | None = None,
    threads: int | None = None,
    cluster: Literal["slurm", "local"] | None = None,
    partition: str | None = None,
) -> None:
    """Score the learner on a suite. Run it again to resume, to retry failures or to add runs.

    Args:
        out: A new or empty directory, or that of an earlier grid.
        suite: The paper's 14 settings, the 14 development scenes or the six held-out scenes.
            The two action suites train without target labels.
        settings: Such as voronoi-6-full or pinball, or a scene such as arm. By default all.
        methods: Such as icitris-enco or citris. By default all five, and icitris-enco for scenes.
        seeds: Each determines a causal model, its data and the training. By default 0 1 2, and 0 1
            for scenes.
        frames: The frames of each dataset. By default 150,000, and 60,000 for scenes.
        effort: Multiplies every stage's number of steps.
        workers: How many datasets to process at once. By default 2, and 1 for scenes.
        threads: The torch threads of each worker. By default 1, and 2 for scenes.
        cluster: Submit the jobs through submitit. Needs icitris[cluster].
        partition: The SLURM partition.
    """
    if seeds == ():
        raise DataError("--seeds requires at least one seed")
    if partition is not None and cluster != "slurm":
        raise DataError("--partition requires --cluster slurm")

    from icitris_learn.benchmark.grid import run_suite
    from icitris_learn.benchmark.jobs import GridOptions
    from icitris_learn.benchmark.suites import SUITES, write_results

    defaults = SUITES[suite]
    selection = settings or defaults.settings, methods or defaults.methods, seeds or defaults.seeds
    options = GridOptions(
        defaults.frame_count if frames is None else frames,
        effort,
        defaults.thread_count if threads is None else threads,
    )
    worker_count = defaults.worker_count if workers is None else workers
    records = run_suite(out, defaults, *selection, options, worker_count, cluster, partition)
    print(write_results(defaults, records, options, out))
    requested = {*product(*selection)}
    if failed := [
        r for r in records if "error" in r and (r["setting"], r["method"], r["seed"]) in requested
    ]:
        raise TrainingError(
            f"{len(failed)} of {len(requested)} runs failed, the first with {failed[0]['error']}; "
            "run the command again to retry them"
        )
