"""Datasets of reinforcement learning as buffers: `.npz` archives and Minari datasets."""

import math
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.npz import Archive
from icitris_envs.store.published import read_names
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_counts
from icitris_learn.readers import arrays, clocks
from icitris_learn.readers.columns import CLOCK, END, EPISODE, IGNORED, match_marker
from icitris_learn.readers.episodes import find_episode_starts, resembles_labels
from icitris_learn.readers.times import parse_times

MARKER_NAME_PATTERN = (
    "(?i)episode|done|terminal|timeout|trunc|traj|reset|^ep_?len|(start|end)_?(idx|ind)"
    "|(starts|ends|lengths|offsets)$"
)


def read_archive(path: Path) -> Buffer:
    """Read arrays that are named as the arguments of `from_arrays` or `from_transitions`."""
    archive = Archive(path)
    key = next((key for key in ("before", "images") if key in archive), "observations")
    shape, dtype = archive.read_header(key)
    arrays.require_supported_frames(shape, dtype)
    roles = dict.fromkeys(archive.entries, IGNORED) | {key: "observations"}
    next_key = "after" if key == "before" else f"next_{key}"
    label_keys = _find_label_keys(archive)
    for name in label_keys:
        require_supported_counts(*archive.read_header(name)[0][: 1 if name == "actions" else 2])
    roles |= {
        name: name
        for name in (*label_keys, next_key, "variable_names", "observation_names")
        if name in archive
    }
    frames, labels = archive.read(key), {name: archive.read(name) for name in label_keys}
    starts, gap_count = _find_archive_starts(archive, len(frames), roles)
    if key == "before" or next_key in archive:
        frames, labels, episodes = arrays.join_transitions(
            frames, archive.read(next_key), labels, starts
        )
    else:
        episodes = starts.cumsum()
        targets = labels.get("targets")
        if targets is not None and targets.ndim == 2 and len(targets) == len(frames) - 1:
            labels = {name: np.insert(rows, 0, 0, axis=0) for name, rows in labels.items()}
    buffer = arrays.from_arrays(
        frames,
        labels.get("targets"),
        episodes,
        actions=labels.get("actions"),
        variable_names=read_names(archive, "variable_names") or None,
        observation_names=read_names(archive, "observation_names"),
    )
    arrays.SUMMARIES[buffer] = arrays.ReadSummary(roles, gap_count)
    return buffer


def _find_label_keys(archive: Archive) -> list[str]:
    """Beside targets, actions are optional: they are read if they are numbers for the same rows."""
    if "actions" not in archive:
        return ["targets"]
    if "targets" not in archive:
        return ["actions"]
    shape, dtype = archive.read_header("actions")
    is_usable = shape[:1] == archive.read_header("targets")[0][:1] and dtype.kind in "biuf"
    return ["targets", "actions"] if is_usable else ["targets"]


def _find_archive_starts(
    archive: Archive, row_count: int, roles: dict[str, str]
) -> tuple[np.ndarray, int]:
    """Return where no transition leads to a row, and the gap count. Updates `roles`."""
    columns = {}
    for name in [name for name, role in roles.items() if role == IGNORED]:
        (shape, dtype), marker = archive.read_header(name), match_marker(name)
        missing_count = row_count - math.prod(shape)
        is_read = marker or clocks.has_clock_name(name) or dtype.kind in "iuU"
        if is_read and (missing_count == 0 or (missing_count, marker) == (1, END)):
            column = np.pad(archive.read(name).ravel(), (missing_count, 0))  # a flag per transition
            columns[name] = pd.Series(column, name=name).rename_axis("row")
            roles[name] = marker or IGNORED
    is_marked = any(roles[name] != IGNORED for name in columns)
    for name, role in roles.items():
        is_unused_flag = match_marker(name) == END and EPISODE not in roles.values()
        if (
            role == IGNORED
            and re.search(MARKER_NAME_PATTERN, name)
            and (is_unused_flag or not is_marked)
        ):
            raise DataError(
                f"{name!r} in {archive.path} does not label its {row_count:,} rows; add "
                "`episodes`, with a label for each"
            )
    starts = find_episode_starts(columns, roles, row_count)
    gaps = np.zeros_like(starts)
    for name, series in sorted(columns.items(), key=lambda item: not clocks.is_counter(item[1])):
        if roles[name] != IGNORED:
            continue
        if clocks.has_clock_name(name):
            holds_times = series.dtype.kind not in "biuf"
            times = parse_times(series) if holds_times else series.to_numpy()
            clock_gaps = clocks.find_clock_gaps(series, times, starts, gaps, holds_times)
            if clock_gaps is not None:
                roles[name], gaps = CLOCK, gaps | clock_gaps
        elif not is_marked and resembles_labels(series, None, starts):
            raise DataError(
                f"{name!r} in {archive.path} may label episodes; name it `episodes`, or remove it"
            )
    return starts | gaps, int(gaps.sum())


def read_minari(dataset: Any) -> Buffer:
    """Read a `MinariDataset`, or its data directory. Targets are `infos["targets"]`, if present."""
    if isinstance(dataset, Path):
        try:
            from minari import MinariDataset
        except ImportError:
            raise DataError(
                f'reading {dataset} needs Minari: pip install "icitris[minari]"'
            ) from None
        with arrays.report_decoding_errors(dataset):
            dataset = MinariDataset(dataset)
    require_supported_counts(dataset.total_steps + len(dataset))
    episodes = _iterate_episodes(dataset)
    if (first := next(episodes, None)) is None:
        raise DataError(f"the Minari dataset {dataset.id} has no episodes; give one with data")

    def iterate_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        frame_count = 0
        for index, episode in enumerate(chain([first], episodes)):
            if episode.layout != first.layout:
                raise DataError(
                    f"episode {index} of {dataset.id} differs from episode 0 in targets or types"
                )
            episode.steps["previous"][1:] += frame_count
            episode.steps["episode"] = index
            frame_count += episode.frame_count
            yield from ((episode.frames(chunk), episode.steps[chunk]) for chunk in episode.chunks())

    return arrays.TemporaryBuffer(first.layout, iterate_batches())


def _iterate_episodes(dataset: Any) -> Iterator[Buffer]:
    names = dataset.storage.metadata.get("variable_names")
    with arrays.report_decoding_errors(dataset.id):
        for episode in dataset.iterate_episodes():
            frames, actions = _flatten_parts(episode.observations), _flatten_parts(episode.actions)
            targets = (episode.infos or {}).get("targets")
            buffer = arrays.from_arrays(
                frames[:, None] if frames.ndim == 1 else frames,
                targets,
                actions=np.insert(actions, 0, 0, axis=0),
                variable_names=None if targets is None else names,
            )
            steps = buffer.steps[1:]
            steps["reward"], steps["terminated"] = episode.rewards, episode.terminations
            steps["truncated"] = episode.truncations
            yield buffer


def _flatten_parts(batch: Any) -> np.ndarray:
    """Return a batch of a `Dict` or `Tuple` space as one vector for each step."""
    if not isinstance(batch, dict | tuple):
        return np.asarray(batch)
    parts = map(_flatten_parts, batch.values() if isinstance(batch, dict) else batch)
    return np.hstack([part.reshape(len(part), -1) for part in parts])
