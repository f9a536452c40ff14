"""Recording a whole benchmark dataset: one long sequence, then the evaluation splits."""

import shutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from tqdm import tqdm

from icitris_envs.config import check_choice, check_integer
from icitris_envs.env import CausalEnv
from icitris_envs.errors import InputError
from icitris_envs.policies import GroupedTargets, IndependentTargets, SingleTargets, TargetPolicy
from icitris_envs.recorders.generator import FrameGenerator
from icitris_envs.recorders.source import build_layout
from icitris_envs.store.files import PARTIAL, PathLike, stage_directory
from icitris_envs.store.manifest import MANIFEST, SPLITS, Manifest
from icitris_envs.store.truth import EVALUATION_SPLITS, RecordedTruth
from icitris_envs.store.writer import BufferWriter

PolicyFactory = Callable[..., TargetPolicy]
"""Takes the keyword `seed`."""

POLICIES: dict[str, PolicyFactory] = {
    "single": SingleTargets,
    "independent": IndependentTargets,
    "grouped": GroupedTargets,
}
MAX_FRAMES = 10**9
# Within this range of frames, the splits keep the published proportions. Smaller splits could not
# train a probe, and larger ones would only slow down evaluation.
_MIN_SPLIT_BASE_FRAMES = 4_000
_MAX_SPLIT_BASE_FRAMES = 150_000
_RESUME_HINT = "add the missing splits with --append --frames 0"
_LIBRARIES = "icitris", "gymnasium", "numba", "numpy", "pymunk"


def record_dataset(
    env_id: str,
    out: PathLike,
    frames: int = 150_000,
    seed: int = 0,
    append: bool = False,
    policy: TargetPolicy | str | None = None,
    progress: bool = True,
    *,
    target_rate: float | None = None,
    **env_kwargs: Any,
) -> int:
    """Record one continuous sequence, then each evaluation split that the buffer lacks.

    Args:
        env_id: A value of `ENV_IDS`.
        out: A new or empty directory, or with `append` an existing buffer.
        frames: The length of the sequence. With `append`, 0 adds only the missing splits.
        seed: Determines the noise and the targets. Reused in one buffer, it gives a new stream.
        append: Add the sequence to the buffer, if there is one.
        policy: `single`, `independent`, `grouped` or a `TargetPolicy`; by default the paper's.
        progress: Show a bar on standard error, if that is a terminal.
        target_rate: The `rate` of a policy that is given by name.
        **env_kwargs: The environment's options.

    Returns:
        The number of frames that the buffer now holds, without its splits.

    Raises:
        InputError: An option is invalid, or `out` cannot be written or appended to.
    """
    only_splits = append and frames == 0 and (Path(out) / MANIFEST).exists()
    frames = check_integer("frames", frames, 0 if only_splits else 2, MAX_FRAMES)
    seed = check_integer("seed", seed, 0)
    env = _create_env(env_id, env_kwargs)
    create_policy = _get_policy_factory(env, policy, target_rate)
    layout = build_layout(env, env.variable_names)
    # The writer stays open to the end, since its lock guards the splits too.
    with BufferWriter(out, append) as writer:
        if not frames and not writer.frames_added:
            raise InputError(f"{out} holds no frames yet, so record at least 2")
        used_streams = [
            metadata["stream"] for metadata in writer.recordings if metadata.get("seed") == seed
        ]
        stream = max(used_streams, default=-1) + 1
        reset_seed, splits_seed = _derive_seeds([stream, seed], 2)
        train_policy = create_policy(seed=reset_seed)
        if frames:
            metadata = {"seed": seed, "stream": stream, "reset_seed": reset_seed}
            writer.recordings.append(metadata | _describe_recording(train_policy))
        sizes = _get_missing_split_sizes(writer.path, writer.frames_added + frames)
        total, disable = frames + sum(sizes.values()), None if progress else True
        with tqdm(desc="record", total=total, unit="frame", disable=disable, delay=0.1) as bar:
            names = () if env.config.has_position_actions else env.variable_names
            generator = FrameGenerator(env.simulator, build_layout(env, names), bar.update)
            generator.write_sequence(writer, frames, train_policy, reset_seed)
            writer.commit()
            generator = FrameGenerator(env.simulator, layout, bar.update)
            _write_splits(generator, writer.path, sizes, create_policy, splits_seed)
    return writer.frames_added


def _create_env(env_id: str, options: dict[str, Any]) -> CausalEnv:
    try:
        env = gymnasium.make(env_id, **options)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(f"there is no environment {env_id!r}: {error}") from None
    core, wrappers = env.unwrapped, env.spec and env.spec.additional_wrappers
    if not isinstance(core, CausalEnv) or core.config.actions == "values" or wrappers:
        env.close()
        raise InputError(
            "record_dataset needs an icitris environment without wrappers whose actions are "
            f"targets or positions; record {env_id} with RecordTransitions and a policy of your own"
        )
    return core


def _get_policy_factory(
    env: CausalEnv, policy: TargetPolicy | str | None, rate: float | None
) -> PolicyFactory:
    """Return a validated policy factory, so that an invalid policy creates no directory."""
    variable_count, names = len(env.variable_names), tuple(POLICIES)
    if rate is not None and not isinstance(policy, str):
        raise InputError(f"target_rate needs a policy name: {', '.join(names)}")
    if policy is None:
        return env.default_policy
    if env.config.has_position_actions:
        raise InputError("position actions are drawn uniformly; leave out the policy")
    if isinstance(policy, TargetPolicy):
        if (policy_variable_count := policy.sample(0).shape[1]) != variable_count:
            raise InputError(
                f"the policy has {policy_variable_count} variables, but the environment has "
                f"{variable_count}"
            )
        return lambda seed: policy
    check_choice("policy", policy, names)
    factory = partial(POLICIES[policy], variable_count, *([] if rate is None else [rate]))
    factory(seed=0)
    return factory


def _describe_recording(policy: TargetPolicy) -> dict[str, Any]:
    rate = getattr(policy, "rates", getattr(policy, "rate", None))
    return {
        "policy": {"name": type(policy).__name__, "rate": np.asarray(rate).tolist()},
        "versions": {library: version(library) for library in _LIBRARIES},
    }


def _get_missing_split_sizes(directory: Path, frame_count: int) -> dict[str, int]:
    """Return the size of each split that the buffer lacks."""
    base = min(max(frame_count, _MIN_SPLIT_BASE_FRAMES), _MAX_SPLIT_BASE_FRAMES)
    sizes = {split: base // (4 if "indep" in split else 10) for split in EVALUATION_SPLITS}
    for sequence_split in ("val", "test"):
        if (directory / SPLITS / sequence_split).exists():
            sizes[f"{sequence_split}_triplets"] = Manifest.read(
                directory / SPLITS / sequence_split
            ).frame_count
    return {
        split: size for split, size in sizes.items() if not (directory / SPLITS / split).exists()
    }


def _write_splits(
    generator: FrameGenerator,
    directory: Path,
    sizes: dict[str, int],
    create_policy: PolicyFactory,
    seed: int,
) -> None:
    for stale_directory in (directory / SPLITS).glob(f".*{PARTIAL}"):  # left by a killed recording
        shutil.rmtree(stale_directory)
    seeds = dict(zip(EVALUATION_SPLITS, _derive_seeds([seed], len(EVALUATION_SPLITS)), strict=True))
    for split, size in sizes.items():
        sequence_split, _, kind = split.partition("_")
        rng = np.random.default_rng(seeds[split])
        with (
            stage_directory(
                directory / SPLITS / split, MANIFEST, _RESUME_HINT
            ) as temporary_directory,
            BufferWriter(temporary_directory) as writer,
        ):
            if kind == "indep":
                generator.write_independent(writer, size, rng)
            elif kind == "triplets":
                generator.write_triplets(
                    writer, RecordedTruth(directory).factors(sequence_split), rng
                )
            else:
                generator.write_sequence(
                    writer, size, create_policy(seed=seeds[split]), seeds[split]
                )


def _derive_seeds(entropy: list[int], count: int) -> list[int]:
    """Return `count` seeds of independent streams."""
    return np.random.SeedSequence(entropy).generate_state(count, np.uint64).tolist()
