"""The local job runner of `icitris benchmark` and of the benchmark scripts."""

import json
import multiprocessing
import multiprocessing.connection
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

type Result = dict[str, Any]


def run_locally[Job: Callable[[], object]](
    jobs: Iterable[Job], worker_count: int
) -> Iterator[tuple[Job, Exception | None]]:
    """Yield each job as it exits, with an error if its exit status is not 0.

    Each job has its own process, because one killed worker would break a whole process pool.
    """
    context, pending = multiprocessing.get_context("spawn"), list(jobs)
    running: dict[int, tuple[multiprocessing.process.BaseProcess, Job]] = {}
    while pending or running:
        while pending and len(running) < worker_count:
            job = pending.pop(0)
            process = context.Process(target=_run_job, args=(job,), daemon=True)
            process.start()
            running[process.sentinel] = process, job
        multiprocessing.connection.wait(running)
        for sentinel, (worker, job) in list(running.items()):
            if (status := worker.exitcode) is not None:
                del running[sentinel]
                yield job, RuntimeError(f"the process ended with {status}") if status else None


def _run_job(job: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # only the parent reports a Ctrl-C
    job()


def run_grid[Case](
    path: Path,
    cases: Iterable[Case],
    get_key: Callable[[Case], Result],
    run_case: Callable[[Case], Result],
    worker_count: int,
) -> list[Result]:
    """Run each case whose key the JSON Lines file `path` lacks, and return all its results.

    A failed case is reported on standard error and not stored, so the next call retries it.
    """
    path.touch()
    stored, keys = _read_results(path), {}
    for case in cases:
        key = get_key(case)
        if not any(key.items() <= result.items() for result in stored):
            keys[partial(_append_result, path, key, run_case, case)] = key
    for job, error in run_locally(keys, worker_count):
        if error is not None:
            print(f"{keys[job]} failed: {error}", file=sys.stderr)
    return _read_results(path)


def _read_results(path: Path) -> list[Result]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _append_result[Case](
    path: Path, key: Result, run_case: Callable[[Case], Result], case: Case
) -> None:
    line = json.dumps(key | run_case(case)) + "\n"
    with path.open("ab", buffering=0) as file:  # one write, so workers' lines do not interleave
        file.write(line.encode())
