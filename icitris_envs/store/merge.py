"""Merging buffers that were recorded separately."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from icitris_envs.causal import TruthSchema
from icitris_envs.errors import InputError
from icitris_envs.store.files import PathLike, stage_directory
from icitris_envs.store.layout import NO_FRAME, reject_differences
from icitris_envs.store.manifest import MANIFEST, SPLITS
from icitris_envs.store.reader import DiskBuffer, get_split_path, is_recorded_buffer
from icitris_envs.store.system_json import system_to_json
from icitris_envs.store.truth import EVALUATION_SPLITS, RecordedTruth, has_recorded_truth
from icitris_envs.store.writer import BufferWriter


def merge_buffers(sources: Sequence[PathLike], out: PathLike) -> DiskBuffer:
    """Copy the episodes of several recorded buffers, in order, into a new one.

    The evaluation splits are those of the source that has the most. The sources are not changed.

    Raises:
        InputError: The sources come from different environments or are duplicates, or `out`
            is not empty.
    """
    if not sources:
        raise InputError("sources must contain at least one buffer")
    for source in sources:
        if not is_recorded_buffer(Path(source)):
            raise InputError(f"{source} has no {MANIFEST}; only recorded buffers can be merged")
    buffers = [DiskBuffer(source) for source in sources]
    system = _get_shared_system(buffers)
    _reject_duplicates(buffers)
    # All splits come from one source, because triplets refer to frames of its sequences.
    split_source = max(
        (buffer.path for buffer in buffers), key=lambda path: len(_list_splits(path))
    )
    with stage_directory(Path(out), MANIFEST) as directory:
        _concatenate_buffers(buffers, directory, system)
        for split in _list_splits(split_source):
            _concatenate_buffers(
                [DiskBuffer(split_source / SPLITS / split)], directory / SPLITS / split, system
            )
    return DiskBuffer(out)


def _list_splits(directory: Path) -> list[str]:
    return [split for split in EVALUATION_SPLITS if get_split_path(directory, split).exists()]


def _get_shared_system(buffers: list[DiskBuffer]) -> TruthSchema | None:
    systems = [
        RecordedTruth(buffer.path).system if has_recorded_truth(buffer.path) else None
        for buffer in buffers
    ]
    descriptions = [system and system_to_json(system) for system in systems]
    for buffer, description in zip(buffers, descriptions, strict=True):
        differences = buffer.layout.list_differences(buffers[0].layout)
        if description != descriptions[0]:
            differences.append("the ground truth differs, or only one of the two has it")
        reject_differences(f"{buffer.path} does not match {buffers[0].path}", differences)
    return systems[0]


def _reject_duplicates(buffers: list[DiskBuffer]) -> None:
    for first, second in combinations(buffers, 2):
        if first.path.samefile(second.path):
            raise InputError(f"{first.path} is listed twice; list each buffer once")
        if shared := _get_noise_streams(first) & _get_noise_streams(second):
            raise InputError(
                f"{first.path} and {second.path} were both recorded with seed {min(shared)[0]}, "
                "so their data are identical; give each recording its own --seed"
            )


def _get_noise_streams(buffer: DiskBuffer) -> set[tuple[int, int]]:
    recordings = buffer.manifest.recordings
    return {
        (metadata["seed"], metadata["stream"]) for metadata in recordings if "stream" in metadata
    }


def _concatenate_buffers(
    buffers: list[DiskBuffer], directory: Path, system: TruthSchema | None
) -> None:
    with BufferWriter(directory) as writer:
        writer.recordings += [
            metadata for buffer in buffers for metadata in buffer.manifest.recordings
        ]
        writer.begin(buffers[0].layout, system)
        for buffer in buffers:
            steps = buffer.steps.copy()
            steps["previous"] += np.where(steps["previous"] == NO_FRAME, 0, writer.frames_added)
            steps["episode"] += writer.episodes_added
            truth = RecordedTruth(buffer.path).read_rows(buffer.path) if system else None
            for frame_slice, blocks, index in buffer.blocks.iterate_encoded():
                writer.extend_encoded(
                    blocks, index, steps[frame_slice], None if truth is None else truth[frame_slice]
                )
