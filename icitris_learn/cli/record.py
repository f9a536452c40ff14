"""`icitris record`."""

from pathlib import Path
from typing import Any

from icitris_learn.cli.environments import get_env_id


def record(
    env: str,
    /,
    out: Path,
    frames: int = 150_000,
    seed: int = 0,
    append: bool = False,
    policy: str | None = None,
    target_rate: float | None = None,
    variables: int | None = None,
    graph: str | None = None,
    temporal_graph: str | None = None,
    world_seed: int | None = None,
    noise_scale: float | None = None,
    actions: str | None = None,
    meshes: Path | None = None,
    size: tuple[int, ...] | None = None,
    observation: str | None = None,
    target_noise: float | None = None,
    softness: float | None = None,
    never_targeted: tuple[str, ...] | None = None,
    observation_noise: float | None = None,
    frame_skip: int | None = None,
) -> None:
    """Record one continuous sequence with random interventions, then the evaluation splits.

    Args:
        env: voronoi, pinball or causal3d.
        out: A new or empty directory, or with --append an existing buffer.
        frames: The length of the sequence. With --append, 0 adds only the missing splits.
        seed: Seeds the noise and the targets.
        append: Add the frames as a new sequence. Give the same environment options as before.
        policy: How targets are drawn: single, independent or grouped. By default as in the paper.
        target_rate: For --policy, the fraction of steps with a target (independent: per variable).
        variables: Voronoi's number of variables; 6 by default.
        graph: Voronoi's instantaneous graph: random (the default), chain, full or none.
        temporal_graph: Voronoi's temporal graph: random (the default) or none.
        world_seed: Seeds Voronoi's graphs, mechanisms and cells; 0 by default.
        noise_scale: The std of Voronoi's mechanisms; 0.3 by default, and 0.4 with --actions.
        actions: Voronoi's position or position_groups. The sequence then has no target labels.
        meshes: Causal3DIdent's shapes: a directory of seven OBJ files; built-in by default.
        size: The image size in pixels, or its height and width.
        observation: pixels (the default) or factors.
        target_noise: The probability that an intervention fails; 0.1 in the paper's ablation.
        softness: The fraction of its observational value that a targeted variable keeps.
        never_targeted: Names of variables that are never intervened on.
        observation_noise: The std of Gaussian noise, in pixel levels of 255.
        frame_skip: Steps of the simulator for each frame.
    """
    import icitris_envs

    arguments: dict[str, Any] = {
        "variables": variables,
        "graph": graph,
        "temporal_graph": temporal_graph,
        "world_seed": world_seed,
        "noise_scale": noise_scale,
        "actions": actions,
        "meshes": meshes,
        "size": size,
        "observation": observation,
        "target_noise": target_noise,
        "softness": softness,
        "never_targeted": never_targeted,
        "observation_noise": observation_noise,
        "frame_skip": frame_skip,
    }
    options = {name: value for name, value in arguments.items() if value is not None}
    total_count = icitris_envs.record_dataset(
        get_env_id(env),
        out,
        frames,
        seed,
        append,
        policy,
        target_rate=target_rate,
        **options,
    )
    print(f"{out}: {frames:,} frames recorded, {total_count:,} in all, with the evaluation splits")
