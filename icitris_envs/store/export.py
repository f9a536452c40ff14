"""Export to the layout that the authors of iCITRIS publish."""

import zipfile
from pathlib import Path

import numpy as np

from icitris_envs.causal import CausalSystem
from icitris_envs.causal3d.system import CAUSAL3D_SYSTEM
from icitris_envs.errors import InputError
from icitris_envs.store import causal3d_arrays as causal3d
from icitris_envs.store.buffer import CHUNK_BYTES, Buffer
from icitris_envs.store.files import PathLike, stage_directory, write_json
from icitris_envs.store.reader import DiskBuffer, is_recorded_buffer, open_buffer
from icitris_envs.store.system_json import system_to_json
from icitris_envs.store.truth import SETTINGS, LazyFrames, RecordedTruth, has_recorded_truth


def export_published(path: PathLike, out: PathLike, episode: int | None = None) -> None:
    """Write one episode, with its ground truth and its splits, as `.npz` files.

    That layout stores no actions, rewards or episode ends, and stores factors as float32.

    Args:
        path: A recorded buffer of uint8 images.
        out: A new or empty directory.
        episode: The episode to export. It may be left out if there is only one.
    """
    directory = Path(path)
    if not is_recorded_buffer(directory):
        raise InputError(f"{directory} is already in the published layout")
    buffer = DiskBuffer(directory)
    if buffer.observation_dtype != np.uint8 or len(buffer.observation_shape) != 3:
        raise InputError(
            f"the published layout requires uint8 images, but {directory} has "
            f"{buffer.observation_dtype} observations of shape {buffer.observation_shape}; export "
            "it to Minari"
        )
    if not buffer.variable_names:
        raise InputError(
            f"the published layout requires targets and stores no actions, but {directory} has "
            "only actions; export it to Minari"
        )
    indices = _select_episode(buffer, episode)
    truth = RecordedTruth(directory) if has_recorded_truth(directory) else None
    names = {"keys_targets": np.array(buffer.variable_names)}
    if truth:
        names["keys"] = np.array(truth.system.factor_names)
    is_causal3d = (
        buffer.variable_names == CAUSAL3D_SYSTEM.variable_names
        and buffer.observation_shape[-1] == causal3d.CHANNELS
        and (truth is None or truth.system.factor_names == CAUSAL3D_SYSTEM.factor_names)
    )

    with stage_directory(Path(out), "train.npz") as output_directory:

        def write_sequence(split: str, sequence: Buffer, indices: np.ndarray) -> None:
            shape = len(indices), *sequence.observation_shape
            frames = LazyFrames(lambda rows: sequence.frames(indices[rows]), shape, np.dtype("u1"))
            targets = sequence.steps["targets"][indices[1:]].astype(np.float32)
            write_split(split, frames, truth.factors(split)[indices] if truth else None, targets)

        def write_split(
            split: str, frames: LazyFrames, factors: np.ndarray | None, targets: np.ndarray
        ) -> None:
            if is_causal3d:
                key, arrays = causal3d.IMAGES, causal3d.build_target_arrays(targets)
                latents = {} if factors is None else causal3d.build_factor_arrays(factors)
                split += causal3d.COARSE_SUFFIX * split.endswith("_triplets")
            else:
                key, arrays = "images", {"targets": targets}
                latents = {} if factors is None else {"latents": factors.astype(np.float32)}
            _write_archive(output_directory / f"{split}.npz", key, frames, arrays | latents | names)

        write_sequence("train", buffer, indices)
        if truth is None:
            return
        for split in ("val", "test"):
            if truth.has_split(split):
                sequence = open_buffer(directory, split)
                write_sequence(split, sequence, np.arange(sequence.frame_count))
            if truth.has_split(f"{split}_indep"):
                frames, factors = truth.independent(split)
                ones = np.ones((len(frames), len(buffer.variable_names)), np.float32)
                write_split(f"{split}_indep", frames, factors, ones)
            if truth.has_split(f"{split}_triplets"):
                frames, factors, masks = truth.triplets(split)
                write_split(f"{split}_triplets", frames, factors, masks.astype(np.uint8))
        settings = {
            "num_causal_vars": len(buffer.variable_names),
            "keys_targets": list(buffer.variable_names),
            "causal_system": system_to_json(truth.system),
        }
        if isinstance(truth.system, CausalSystem):
            settings["causal_graph"] = truth.system.instant_graph.astype(float).tolist()
            settings["temporal_causal_graph"] = truth.system.temporal_graph.astype(float).tolist()
        write_json(output_directory / SETTINGS, settings)


def _select_episode(buffer: DiskBuffer, episode: int | None) -> np.ndarray:
    episodes = buffer.episodes()
    if not len(buffer):
        raise InputError(f"{buffer.path} holds no transitions; record some first")
    if episode is None and len(episodes) == 1:
        return episodes[0]
    if episode is None or not 0 <= episode < len(episodes):
        raise InputError(
            f"the published layout stores one episode, but {buffer.path} has {len(episodes):,}; "
            f"choose one from 0 to {len(episodes) - 1} with --episode, or export to Minari"
        )
    return episodes[episode]


def _write_archive(
    path: Path, images_key: str, images: LazyFrames, arrays: dict[str, np.ndarray]
) -> None:
    """Like `np.savez_compressed`, but with only a few images in memory at a time."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(f"{images_key}.npy", "w", force_zip64=True) as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": images.shape}
            np.lib.format.write_array_header_1_0(file, header)
            chunk_size = max(1, CHUNK_BYTES // images[0].nbytes)
            for start in range(0, len(images), chunk_size):
                file.write(images[start : start + chunk_size].tobytes())
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
