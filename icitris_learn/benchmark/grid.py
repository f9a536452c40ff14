"""Runs a suite's jobs, locally or on a cluster, in a directory from which they resume."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import filelock
from tqdm import tqdm

from icitris_learn.benchmark.jobs import RECORD_DIRECTORY, GridOptions, Job, Record
from icitris_learn.benchmark.runner import run_locally
from icitris_learn.benchmark.suites import Suite
from icitris_learn.config import TrainingConfig
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_counts
from icitris_learn.serialization.files import read_json, require_unused, write_json

OPTIONS_FILE = "benchmark.json"
LOCK_FILE = "benchmark.lock"
MIN_FRAMES = 1000
CLUSTER_TIMEOUT_MINUTES = 60
CLUSTER_MEMORY_GIGABYTES = 8


def run_suite(
    output_directory: Path,
    suite: Suite,
    settings: Sequence[str],
    methods: Sequence[str],
    seeds: Sequence[int],
    options: GridOptions,
    worker_count: int,
    cluster: str | None = None,
    partition: str | None = None,
) -> list[Record]:
    """Run the missing and failed runs of `output_directory`, and return all its records."""
    for name in set(settings) - set(suite.settings):
        raise DataError(
            f"the suite {suite.name!r} has no setting {name!r}; choose from "
            f"{', '.join(suite.settings)}, or give another --suite"
        )
    for method, seed in ((m, s) for m in methods for s in seeds):
        TrainingConfig(method, seed, effort=options.effort)
    require_supported_counts(options.frames)
    if worker_count < 1 or options.threads < 1 or options.frames < MIN_FRAMES:
        raise DataError(
            f"--workers and --threads must be at least 1, and --frames {MIN_FRAMES:,}; got "
            f"{worker_count}, {options.threads} and {options.frames:,}"
        )
    description = {"suite": suite.name, **asdict(options), "icitris": version("icitris")}
    with _lock_directory(output_directory, description):
        jobs = [
            suite.job_type(output_directory.resolve(), setting, seed, tuple(methods), options)
            for seed in dict.fromkeys(seeds)
            for setting in dict.fromkeys(settings)
        ]
        jobs = [job for job in jobs if job.list_pending_methods()]
        outcomes = (
            _submit_jobs(jobs, worker_count, cluster, partition)
            if cluster
            else run_locally(jobs, worker_count)
        )
        for job, error in tqdm(outcomes, "datasets", len(jobs), file=sys.stderr):
            if error is not None:
                for method in job.list_pending_methods():
                    job.save_failure(method, error)
        paths = sorted((output_directory / RECORD_DIRECTORY).glob("*.json"))
        return [read_json(path) for path in paths]


def _lock_directory(directory: Path, description: dict[str, object]) -> filelock.AcquireReturnProxy:
    if not (directory / OPTIONS_FILE).exists():
        require_unused(directory)
        (directory / RECORD_DIRECTORY).mkdir(parents=True)
        write_json(directory / OPTIONS_FILE, description)
    if (stored := read_json(directory / OPTIONS_FILE)) != description:
        raise DataError(
            f"the grid in {directory} began with {stored}; give the same options, or another --out"
        )
    try:
        return filelock.FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise DataError(
            f"another process is running the grid in {directory}; wait for it"
        ) from None


def _submit_jobs(
    jobs: list[Job], worker_count: int, cluster: str, partition: str | None
) -> Iterator[tuple[Job, Exception | None]]:
    try:
        import submitit
    except ImportError:
        raise DataError('--cluster requires submitit: pip install "icitris[cluster]"') from None
    if not jobs:
        return
    try:
        executor = submitit.AutoExecutor(jobs[0].output_directory / "submitit", cluster)
    except RuntimeError as error:
        raise DataError(f"cannot submit to {cluster} ({error}); omit --cluster") from None
    executor.update_parameters(
        timeout_min=CLUSTER_TIMEOUT_MINUTES * max(1, round(jobs[0].options.effort)),
        mem_gb=CLUSTER_MEMORY_GIGABYTES,
        cpus_per_task=jobs[0].options.threads,
        slurm_array_parallelism=worker_count,
        slurm_partition=partition,
    )
    batch_size = worker_count if cluster == "local" else len(jobs)  # local jobs all start at once
    for batch in (jobs[start : start + batch_size] for start in range(0, len(jobs), batch_size)):
        for job, submitted in zip(batch, executor.submit_array(batch), strict=True):
            yield job, submitted.exception()
