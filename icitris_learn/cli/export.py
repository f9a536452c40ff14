"""`icitris export`."""

from pathlib import Path


def export(
    buffer: Path,
    /,
    published: Path | None = None,
    minari: str | None = None,
    episode: int | None = None,
) -> None:
    """Copy a recorded buffer into the authors' published layout, or into Minari.

    Args:
        buffer: The recorded buffer.
        published: A new or empty directory for the .npz files.
        minari: A new Minari dataset id, such as icitris/voronoi-v0. Needs icitris[minari].
        episode: The episode for --published, which holds one continuous sequence.
    """
    import icitris_envs
    from icitris_envs.errors import InputError

    if published is not None and minari is None:
        icitris_envs.export_published(buffer, published, episode)
        print(f"{published}: the published layout")
    elif minari is not None and published is None and episode is None:
        dataset = icitris_envs.export_minari(buffer, minari)
        print(f"{minari}: {dataset.total_steps:,} steps in {dataset.storage.data_path}")
    else:
        raise InputError("give either --published DIR, with --episode if needed, or --minari ID")
