"""`icitris merge`."""

from pathlib import Path


def merge(buffers: list[Path], /, out: Path) -> None:
    """Join buffers of one environment, such as those of separate processes, into a new one.

    Args:
        buffers: The recorded buffers. They are not changed.
        out: A new or empty directory.
    """
    from icitris_envs import merge_buffers

    merged = merge_buffers(buffers, out)
    print(f"{out}: {merged.frame_count:,} frames in {merged.manifest.episode_count:,} episodes")
