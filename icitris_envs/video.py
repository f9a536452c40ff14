"""GIF and MP4 export, one frame at a time."""

import struct
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import gymnasium
import imageio.v2
import imageio.v3
import numpy as np

from icitris_envs.config import check_integer, check_number
from icitris_envs.errors import InputError
from icitris_envs.store.files import PathLike

MAX_STEPS = 1_000_000
_LOOP_EXTENSION = b"!\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00"


class VideoWriter:
    """Streams RGB frames into a `.gif` or `.mp4` file, which appears when the writer is closed.

    Both formats are lossy: use them for viewing, and a buffer for learning.

    Args:
        path: The file. MP4 needs the extra `icitris[video]`.
        fps: Frames per second.
        overwrite: Replace the file if it exists.
    """

    def __init__(self, path: PathLike, fps: float = 10, overwrite: bool = False) -> None:
        self.path, suffix = Path(path), Path(path).suffix.lower()
        fps = check_number("fps", fps, 0.01, 1000)
        if suffix not in (".gif", ".mp4"):
            raise InputError(f"{self.path} must end in .gif or .mp4")
        if self.path.is_dir() or (self.path.exists() and not overwrite):
            raise InputError(f"{self.path} already exists; choose another name or remove it")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._shape: tuple[int, ...] | None = None
        with ExitStack() as stack:
            temporary_directory = stack.enter_context(
                tempfile.TemporaryDirectory(".partial", ".", self.path.parent)
            )
            self._temporary_path = Path(temporary_directory) / f"video{suffix}"
            self._stream = (_GifStream if suffix == ".gif" else _Mp4Stream)(
                self._temporary_path, fps
            )
            self._cleanup = stack.pop_all()

    def add(self, frame: np.ndarray) -> None:
        """Append an (H, W, 3) uint8 frame."""
        frame = np.asarray(frame)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise InputError(
                f"a video frame must be (H, W, 3) uint8, not {frame.shape} {frame.dtype}; use "
                'env.render() with render_mode="rgb_array"'
            )
        self._shape = self._shape or frame.shape
        if frame.shape != self._shape:
            raise InputError(f"this video's frames have shape {self._shape}, not {frame.shape}")
        self._stream.add(frame)

    def close(self, keep: bool = True) -> None:
        """Finalize the file, or discard it if it has no frames or `keep` is false."""
        with self._cleanup:
            self._stream.close()
            if keep and self._shape and self._temporary_path.exists():
                self._temporary_path.replace(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self.close(keep=error_type is None)


def record_video(
    env: gymnasium.Env,
    path: PathLike,
    steps: int = 200,
    policy: Callable[[Any], Any] | None = None,
    seed: int | None = None,
    fps: float | None = None,
    overwrite: bool = False,
) -> None:
    """Reset `env` and record `steps` steps as a video, resetting whenever an episode ends.

    Args:
        env: Any Gymnasium environment with `render_mode="rgb_array"`.
        path: A `.gif` or `.mp4` file.
        steps: The number of steps, and so of frames.
        policy: Maps an observation to an action. The default is the paper's target rates, or random
            actions if the actions are not targets.
        seed: For the environment and the default policy.
        fps: By default the environment's `render_fps`.
        overwrite: Replace the file if it exists.
    """
    if env.render_mode != "rgb_array":
        raise InputError('a video needs an environment made with render_mode="rgb_array"')
    steps = check_integer("steps", steps, 1, MAX_STEPS)
    seed = None if seed is None else check_integer("seed", seed, 0)
    policy = policy or _create_default_policy(env, seed)
    fps = env.metadata.get("render_fps", 30) if fps is None else fps
    with VideoWriter(path, fps, overwrite) as video:
        observation, _ = env.reset(seed=seed)
        for _ in range(steps):
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            video.add(np.asarray(env.render()))
            if terminated or truncated:
                observation, _ = env.reset()


def _create_default_policy(env: gymnasium.Env, seed: int | None) -> Callable[[Any], Any]:
    takes_targets = isinstance(env.action_space, gymnasium.spaces.MultiBinary)
    if takes_targets and env.has_wrapper_attr("default_policy"):
        return env.get_wrapper_attr("default_policy")(seed)
    env.action_space.seed(seed)
    return lambda observation: env.action_space.sample()


class _GifStream:
    """Concatenates single-frame GIFs, because imageio buffers a whole animation in memory."""

    def __init__(self, path: Path, fps: float) -> None:
        self._file = path.open("wb")
        # Viewers lengthen delays shorter than 20 ms.
        self._control_extension = struct.pack(
            "<3sBH2x", b"!\xf9\x04", 0b100, max(2, round(100 / fps))
        )
        self._previous_frame: np.ndarray | None = None

    def add(self, frame: np.ndarray) -> None:
        if self._previous_frame is None:
            self._file.write(
                b"GIF89a" + struct.pack("<HH3x", *frame.shape[1::-1]) + _LOOP_EXTENSION
            )
            self._previous_frame = ~frame
        changed = (frame != self._previous_frame).any(axis=2)
        changed[0, 0] |= not changed.any()
        top, bottom = np.flatnonzero(changed.any(axis=1))[[0, -1]]
        left, right = np.flatnonzero(changed.any(axis=0))[[0, -1]]
        patch = frame[top : bottom + 1, left : right + 1]
        encoded = imageio.v3.imwrite("<bytes>", patch, extension=".gif", is_batch=False)

        # The global palette of `encoded` becomes this frame's local palette.
        palette_bits = encoded[10] & 0b111
        palette_end = 13 + 3 * 2 ** (palette_bits + 1)
        start = encoded.index(b",\0\0\0\0", palette_end)
        interlace_flag = encoded[start + 9] & 0b0100_0000
        flags = 0b1000_0000 | interlace_flag | palette_bits  # the top bit declares a local palette
        header = struct.pack("<c4HB", b",", left, top, *patch.shape[1::-1], flags)
        self._file.write(
            self._control_extension + header + encoded[13:palette_end] + encoded[start + 10 : -1]
        )
        self._previous_frame = frame.copy()

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self._file.write(b";")


class _Mp4Stream:
    def __init__(self, path: Path, fps: float) -> None:
        try:
            import imageio_ffmpeg  # type: ignore  # noqa: F401
        except ImportError:
            raise InputError(
                'MP4 needs ffmpeg: pip install "icitris[video]", or use .gif'
            ) from None
        self._writer = imageio.v2.get_writer(path, fps=fps, quality=8, macro_block_size=1)

    def add(self, frame: np.ndarray) -> None:
        # H.264 needs an even height and width.
        padding = (0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)
        self._writer.append_data(np.pad(frame, padding, "edge"))

    def close(self) -> None:
        self._writer.close()
