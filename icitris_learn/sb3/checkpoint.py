"""An agent and its online learner in one file, so that neither is ever newer than the other.

The file is SB3's own archive with further members, which SB3's `load` ignores.
"""

import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd

from icitris_envs.store.files import PathLike, stage_file
from icitris_learn.errors import DataError
from icitris_learn.online.learner import OnlineLearner
from icitris_learn.online.saving import read_learner, serialize_learner

LEARNER_MEMBER = "icitris/learner.safetensors"
REVISION_MEMBER = "icitris/revision.txt"
STATISTICS_MEMBER = "icitris/normalization.json"
REPLAY_MEMBER = "replay_buffer.pkl"  # as SB3 writes it


def save_checkpoint(
    path: PathLike, agent: BaseAlgorithm, learner: OnlineLearner, overwrite: bool = False
) -> None:
    """Write the agent, its replay buffer and `VecNormalize` statistics, and the learner.

    The file is replaced atomically; without `overwrite`, only if this learner wrote or loaded it.
    """
    with learner.file_revisions.replace(Path(path), read_revision, overwrite) as commit:
        content, learner_revision = serialize_learner(learner)
        revision = f"{agent.num_timesteps} {learner_revision}"
        statistics = {
            name: [
                np.asarray(value).tolist() for value in (moments.mean, moments.var, moments.count)
            ]
            for name, moments in _get_running_moments(agent).items()
        }
        with stage_file(Path(path).resolve()) as file:
            agent.save(file)  # type: ignore[arg-type]
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(LEARNER_MEMBER, content)
                archive.writestr(REVISION_MEMBER, revision)
                archive.writestr(STATISTICS_MEMBER, json.dumps(statistics))
                if isinstance(agent, OffPolicyAlgorithm):
                    member: Any = archive.open(REPLAY_MEMBER, "w", force_zip64=True)
                    with io.BufferedWriter(member) as writer:  # SB3 accepts no other stream type
                        agent.save_replay_buffer(writer)
        commit(revision)


def load_checkpoint[Agent: BaseAlgorithm](
    path: PathLike,
    algorithm: type[Agent],
    env: Any,
    learner_device: str = "cpu",
    **options: Any,
) -> tuple[Agent, OnlineLearner]:
    """Return the agent and the learner of a checkpoint. `options` go to `algorithm.load`.

    SB3's part of the file contains pickles, so load only a checkpoint that you trust.
    """
    try:
        # One handle for all parts, since a running job may replace the file.
        with Path(path).open("rb") as file, zipfile.ZipFile(file) as archive:
            revision = archive.read(REVISION_MEMBER).decode()
            statistics = json.loads(archive.read(STATISTICS_MEMBER))
            with tempfile.TemporaryDirectory() as directory:
                extracted = Path(archive.extract(LEARNER_MEMBER, directory))
                learner, _ = read_learner(OnlineLearner, extracted, learner_device, str(path))
            agent = algorithm.load(file, env, **options)
            if isinstance(agent, OffPolicyAlgorithm):
                member: Any = archive.open(REPLAY_MEMBER)
                with io.BufferedReader(member) as reader:
                    agent.load_replay_buffer(reader)
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile, KeyError) as error:
        raise DataError(
            f"{path} is not a checkpoint of {algorithm.__name__} ({error}); give a file from "
            "save_checkpoint or RepresentationCallback(checkpoint=...)"
        ) from error
    running_moments = _get_running_moments(agent)
    if running_moments.keys() != statistics.keys():
        raise DataError(
            f"{path} has VecNormalize statistics for {list(statistics)}, but `env` for "
            f"{list(running_moments)}; wrap `env` as it was in training"
        )
    for name, moments in running_moments.items():
        mean, variance, moments.count = statistics[name]
        moments.mean, moments.var = np.array(mean), np.array(variance)
    learner.file_revisions.record(Path(path), revision)
    return agent, learner


def read_revision(path: Path) -> str | None:
    """Return what identifies a checkpoint's content; None if the file is not a checkpoint."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(REVISION_MEMBER).decode()
    except OSError, zipfile.BadZipFile, KeyError:
        return None


def _get_running_moments(agent: BaseAlgorithm) -> dict[str, RunningMeanStd]:
    if (normalizer := agent.get_vec_normalize_env()) is None:
        return {}
    moments = normalizer.obs_rms if normalizer.norm_obs else {}
    by_key = moments if isinstance(moments, dict) else {"": moments}
    return {"return": normalizer.ret_rms} | {f"observation {k}": v for k, v in by_key.items()}
