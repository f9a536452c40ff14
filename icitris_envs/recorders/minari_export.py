"""Lossless export to Minari, which the optional extra `icitris[minari]` installs."""

import json
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space

from icitris_envs.errors import InputError
from icitris_envs.recorders.spaces import space_from_json, unpack_values
from icitris_envs.store.buffer import CHUNK_BYTES
from icitris_envs.store.files import PathLike
from icitris_envs.store.reader import DiskBuffer, is_recorded_buffer
from icitris_envs.store.truth import RecordedTruth, has_recorded_truth

if TYPE_CHECKING:
    from minari import MinariDataset

_DATASET_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")


def export_minari(path: PathLike, dataset_id: str) -> "MinariDataset":  # noqa: UP037
    """Copy a recorded buffer into Minari's local store (`MINARI_DATASETS_PATH`), bit for bit.

    Each episode's `infos` hold `targets`, and `factors` and `applied_targets` if they were
    recorded. An episode that the recording left unfinished ends as truncated.

    Args:
        path: The buffer.
        dataset_id: A new id, such as `icitris/voronoi-v0`.
    """
    try:
        import h5py  # noqa: F401
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.storage import get_dataset_path
    except ImportError:
        raise InputError(
            'this export needs Minari: pip install "icitris[minari]", on Python 3.14, because h5py '
            "has no build for 3.15"
        ) from None
    directory = Path(path)
    buffer = DiskBuffer(directory) if is_recorded_buffer(directory) else None
    if not buffer or "action_space" not in buffer.layout.source:
        raise InputError(f"{directory} holds no recorded actions, and Minari needs them")
    if not _DATASET_ID.fullmatch(dataset_id):
        raise InputError(
            f"{dataset_id!r} is not a valid Minari id; use one like icitris/voronoi-v0"
        )
    if (dataset_path := get_dataset_path(dataset_id)).exists():
        raise InputError(
            f"the Minari dataset {dataset_id} exists in {dataset_path}; choose another id"
        )

    layout = buffer.layout
    environment = json.dumps(layout.to_json()["source"]["environment"])
    observation_space = space_from_json(layout.source["observation_space"], layout.observation)
    action_space = space_from_json(layout.source["action_space"], layout.action)
    episodes = [indices for indices in buffer.episodes() if len(indices) > 1]
    chunks: Any = (
        EpisodeBuffer(**chunk)
        for chunk in _iterate_chunks(buffer, episodes, observation_space, action_space)
    )
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about unset authors
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                chunks,
                observation_space=observation_space,
                action_space=action_space,
                description=f"Recorded by icitris from {environment}",
                data_format="hdf5",
                jpeg_encoding=False,
            )
        # Minari takes an episode's length from its last chunk.
        dataset.storage.update_episode_metadata([{"total_steps": len(e) - 1} for e in episodes])
        dataset.storage.update_metadata({"variable_names": list(layout.variable_names)})
    except BaseException:
        shutil.rmtree(dataset_path, ignore_errors=True)
        raise
    return dataset


def _iterate_chunks(
    buffer: DiskBuffer, episodes: list[np.ndarray], observation_space: Space, action_space: Space
) -> Iterator[dict[str, Any]]:
    """Yield episodes in chunks of a few megabytes. Minari joins the chunks that share an id."""
    has_truth = has_recorded_truth(buffer.path)
    truth = RecordedTruth(buffer.path).read_rows(buffer.path) if has_truth else None
    chunk_size = buffer.layout.count_frames_in(CHUNK_BYTES)
    for episode, indices in enumerate(episodes):
        for start in range(1, len(indices), chunk_size):
            after = indices[start : start + chunk_size]
            frame_indices = indices[: start + chunk_size] if start == 1 else after
            steps = buffer.steps[after]
            steps["truncated"] |= (after == indices[-1]) & ~steps["terminated"]
            infos = {"targets": buffer.steps["targets"][frame_indices]}
            if truth is not None:
                infos |= {
                    name: truth[name][frame_indices] for name in ("factors", "applied_targets")
                }
            yield {
                "id": episode,
                "observations": unpack_values(buffer.frames(frame_indices), observation_space),
                "actions": unpack_values(steps["action"], action_space),
                "rewards": steps["reward"].copy(),
                "terminations": steps["terminated"].copy(),
                "truncations": steps["truncated"].copy(),
                "infos": {name: values for name, values in infos.items() if values.size},
            }
