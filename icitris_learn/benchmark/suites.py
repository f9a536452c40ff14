"""The suites of `icitris benchmark`: their settings, defaults, jobs and summaries."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from icitris_envs.store.files import write_file
from icitris_learn.benchmark.actions import (
    ACTION_SCENES,
    VORONOI_SETTINGS,
    ActionSceneJob,
    ActionVoronoiJob,
    summarize_actions,
)
from icitris_learn.benchmark.jobs import GridOptions, Job, Record
from icitris_learn.benchmark.paper import PaperJob
from icitris_learn.benchmark.scenes.development import DEVELOPMENT_SCENES
from icitris_learn.benchmark.scenes.held_out import HELD_OUT_SCENES
from icitris_learn.benchmark.scenes.suite import SceneJob, summarize_scenes
from icitris_learn.benchmark.settings import PAPER_METHODS, SETTINGS
from icitris_learn.benchmark.summary import summarize_paper


@dataclass(frozen=True)
class Suite:
    """`summarize` returns a Markdown page. The fields after it are the command's defaults."""

    name: str
    settings: tuple[str, ...]
    job_type: type[Job]
    summarize: Callable[[list[Record], GridOptions, Path], str]
    methods: tuple[str, ...]
    seeds: tuple[int, ...]
    frame_count: int
    worker_count: int
    thread_count: int


_PAPER = Suite(
    "paper",
    tuple(SETTINGS),
    PaperJob,
    summarize_paper,
    methods=PAPER_METHODS,
    seeds=(0, 1, 2),
    frame_count=150_000,
    worker_count=2,
    thread_count=1,
)
_SCENES = Suite(
    "scenes",
    tuple(DEVELOPMENT_SCENES),
    SceneJob,
    summarize_scenes,
    methods=("icitris-enco",),
    seeds=(0, 1),
    frame_count=60_000,
    worker_count=1,
    thread_count=2,
)
_HELD_OUT = replace(_SCENES, name="held-out-scenes", settings=tuple(HELD_OUT_SCENES))
_ACTION_SCENES = replace(
    _SCENES,
    name="action-scenes",
    settings=tuple(ACTION_SCENES),
    job_type=ActionSceneJob,
    summarize=summarize_actions,
)
_ACTION_VORONOI = replace(
    _ACTION_SCENES,
    name="action-voronoi",
    settings=tuple(VORONOI_SETTINGS),
    job_type=ActionVoronoiJob,
    frame_count=150_000,
)
SUITES = {
    suite.name: suite for suite in (_PAPER, _SCENES, _HELD_OUT, _ACTION_SCENES, _ACTION_VORONOI)
}


def write_results(
    suite: Suite, records: list[Record], options: GridOptions, output_directory: Path
) -> str:
    """Write results.json and results.md, and return the Markdown."""
    lines = ",\n".join(map(json.dumps, records))
    write_file(output_directory / "results.json", f"[\n{lines}\n]\n".encode())
    page = suite.summarize(records, options, output_directory)
    write_file(output_directory / "results.md", page.encode())
    return page
