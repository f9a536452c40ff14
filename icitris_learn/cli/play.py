"""`icitris play`."""

from pathlib import Path

from icitris_learn.cli.environments import get_env_id


def play(
    env: str,
    /,
    seed: int | None = None,
    fps: float = 10,
    variables: int | None = None,
    graph: str | None = None,
    world_seed: int | None = None,
    meshes: Path | None = None,
    video: Path | None = None,
    steps: int = 200,
) -> None:
    """Open a window and intervene from the keyboard.

    Args:
        env: voronoi, pinball or causal3d.
        seed: Seeds the noise.
        fps: Steps per second.
        variables: Voronoi's number of variables.
        graph: Voronoi's instantaneous graph: random, chain, full or none.
        world_seed: Seeds Voronoi's graphs, mechanisms and cells.
        meshes: Causal3DIdent's shapes: a directory of seven OBJ files.
        video: Instead of opening a window, record random targets into this new .gif or .mp4 file.
        steps: The number of steps in that video.
    """
    import gymnasium

    import icitris_envs

    arguments = {"variables": variables, "graph": graph, "world_seed": world_seed, "meshes": meshes}
    options: dict = {name: value for name, value in arguments.items() if value is not None}
    if video is None:
        icitris_envs.play_in_window(get_env_id(env), seed, fps, **options)
        return
    with gymnasium.make(
        get_env_id(env), max_episode_steps=-1, render_mode="rgb_array", **options
    ) as rendered_env:
        icitris_envs.record_video(rendered_env, video, steps, seed=seed, fps=fps)
    print(f"{video}: {steps:,} frames")
