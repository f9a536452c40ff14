"""NumPy arrays as a buffer, and what all readers use to build one."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.layout import (
    NO_ACTION,
    NO_FRAME,
    Layout,
    get_array_dtype,
    get_default_names,
)
from icitris_envs.store.reader import DiskBuffer
from icitris_envs.store.writer import BufferWriter
from icitris_learn.errors import DataError
from icitris_learn.limits import (
    MAX_CHANNELS,
    require_supported_counts,
    require_supported_observation,
    to_unmasked_array,
)

BLOCK_ROW_COUNT = 2**14  # rows of steps that stay in the CPU cache while each field is written


class ReadSummary(NamedTuple):
    """The role of each column, and how many of a buffer's episodes begin at a gap."""

    column_roles: dict[str, str]
    gap_count: int


SUMMARIES: WeakKeyDictionary[Buffer, ReadSummary] = WeakKeyDictionary()


class ArrayBuffer(Buffer):
    """Frames in an array, which is not copied and may be memory-mapped."""

    def __init__(self, frames: np.ndarray, layout: Layout, steps: np.ndarray) -> None:
        self._frames, self.layout, self._steps = frames, layout, steps

    @property
    def steps(self) -> np.ndarray:
        return self._steps

    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        return np.asarray(self._frames[indices], self.observation_dtype)


class TemporaryBuffer(DiskBuffer):
    """Batches of (frames, steps), compressed in a directory that is removed with this object."""

    def __init__(self, layout: Layout, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="icitris-")
        try:
            with BufferWriter(self._directory.name) as writer:
                writer.begin(layout)
                for frames, steps in batches:
                    writer.extend(frames, steps, None)
        except BaseException:
            self._directory.cleanup()
            raise
        super().__init__(self._directory.name)


def from_arrays(
    observations: ArrayLike,
    targets: ArrayLike | None,
    episodes: ArrayLike | None = None,
    *,
    actions: ArrayLike | None = None,
    variable_names: Sequence[str] | None = None,
    observation_names: Sequence[str] = (),
) -> Buffer:
    """A buffer of N observations in order of time.

    Args:
        observations: (N, sensors), (N, H, W) or (N, H, W, C).
        targets: (N, K) zeros and ones. Row t holds the interventions that produced observation t,
            so the first row of an episode is not used. One sequence may leave that row out.
            None if only `actions` are known.
        episodes: (N,) labels. An episode starts wherever the label changes.
        actions: (N, ...) the action that produced each observation.
        variable_names: One for each column of the targets.
        observation_names: One for each sensor.
    """
    frames = _convert_frames(observations)
    if targets is None and actions is None:
        raise DataError("both `targets` and `actions` are None; give at least one")
    flags = np.zeros((len(frames), 0), bool) if targets is None else _convert_targets(targets)
    if episodes is None and len(flags) == len(frames) - 1:
        flags = np.insert(flags, 0, False, axis=0)
    labels = np.zeros(len(frames)) if episodes is None else _convert_array(episodes, "episodes")
    if len(flags) != len(frames) or labels.shape != (len(frames),):
        raise DataError(
            f"there are {len(frames):,} observations, {len(flags):,} rows of targets and episode "
            f"labels of shape {labels.shape}. Give one of each for every observation: row t holds "
            "the interventions that produced observation t"
        )
    if len(observation_names) and (len(observation_names),) != frames.shape[1:]:
        raise DataError(
            f"{len(observation_names)} observation names do not fit observations of shape "
            f"{frames.shape[1:]}; give one for each sensor"
        )
    if actions is not None:
        actions = _convert_array(actions, "actions")
        if actions.shape[:1] != (len(frames),) or actions.dtype.kind not in "biuf":
            raise DataError(
                f"the actions are {actions.dtype} of shape {actions.shape}; give numbers in "
                f"{len(frames):,} rows, of which row t produced observation t"
            )
    names = (
        get_default_names(flags.shape[1])
        if variable_names is None
        else (*map(str, variable_names),)
    )
    if not len(names) == len(set(names)) == flags.shape[1]:
        raise DataError(
            f"the targets have {flags.shape[1]} columns; give each its own name, not {names}"
        )
    layout = create_layout(frames[0], names, actions)
    buffer = ArrayBuffer(frames, layout, create_steps(layout, flags, _find_starts(labels), actions))
    buffer.observation_names = tuple(map(str, observation_names))
    return buffer


def from_transitions(
    before: ArrayLike,
    after: ArrayLike,
    targets: ArrayLike,
    *,
    variable_names: Sequence[str] | None = None,
    observation_names: Sequence[str] = (),
) -> Buffer:
    """A buffer of T steps, of which step t leads from `before[t]` to `after[t]` under `targets[t]`.

    A step that starts where the last one ended continues its episode.
    """
    frames, labels, episodes = join_transitions(
        before, after, {"targets": _convert_targets(targets)}
    )
    return from_arrays(
        frames,
        labels["targets"],
        episodes,
        variable_names=variable_names,
        observation_names=observation_names,
    )


def join_transitions(
    before: ArrayLike,
    after: ArrayLike,
    labels: dict[str, np.ndarray],
    starts: np.ndarray | bool = False,
) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """Return the observations, `labels` (targets and actions) and episodes for `from_arrays`.

    `starts` marks steps that are known to begin an episode.
    """
    first, second = _convert_frames(before), _convert_frames(after)
    for name, rows in labels.items():
        if first.shape != second.shape or rows.shape[:1] != first.shape[:1]:
            raise DataError(
                f"before, after and {name} have the shapes {first.shape}, {second.shape} and "
                f"{rows.shape}; give one row of each for every step"
            )
    starts = starts | np.append(True, (first[1:] != second[:-1]).any(tuple(range(1, first.ndim))))
    indices, episodes = np.flatnonzero(starts), np.cumsum(starts)
    second = second.astype(np.result_type(first, second), copy=False)
    return (
        np.insert(second, indices, first[indices], 0),
        {name: np.insert(rows, indices, 0, 0) for name, rows in labels.items()},
        np.insert(episodes, indices, episodes[indices]),
    )


def create_layout(
    frame: np.ndarray, variable_names: tuple[str, ...], actions: np.ndarray | None
) -> Layout:
    action_type = (
        NO_ACTION if actions is None else get_array_dtype(actions.dtype, actions.shape[1:])
    )
    return Layout(get_array_dtype(frame.dtype, frame.shape), action_type, variable_names)


def create_steps(
    layout: Layout, targets: np.ndarray, starts: np.ndarray, actions: np.ndarray | None
) -> np.ndarray:
    """Return the rows of consecutive frames, of which those at `starts` begin an episode."""
    steps, first = np.zeros(len(starts), layout.step), np.flatnonzero(starts)
    episodes = np.repeat(np.arange(len(first)), np.diff(first, append=len(starts)))
    for start in range(0, len(steps), BLOCK_ROW_COUNT):
        block = steps[rows := slice(start, start + BLOCK_ROW_COUNT)]
        block["previous"], block["episode"] = np.arange(len(block)) + start - 1, episodes[rows]
        for index, column in enumerate(targets[rows].T):  # faster than one assignment
            block["targets"][:, index] = column
    if actions is not None:
        steps["action"] = actions
    steps["previous"][first], steps["targets"][first], steps["action"][first] = NO_FRAME, 0, 0
    return steps


def require_supported_frames(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Check the (N, ...) shape and the type of a sequence of observations."""
    if len(shape) == 4 and _is_channels_first(*shape[1:]):
        raise DataError(
            f"observations of shape {shape[1:]} seem to be channels-first; give (height, width, "
            "channels), as numpy.moveaxis(observations, 1, -1) does"
        )
    require_supported_counts(*shape[:1])
    require_supported_observation(shape[1:], dtype)


@contextmanager
def report_decoding_errors(name: object) -> Iterator[None]:
    try:
        yield
    except DataError, MemoryError, FileNotFoundError, PermissionError:
        raise
    except UnicodeDecodeError:
        raise DataError(f"{name} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except Exception as error:  # on a corrupt file, decoders raise errors of every type
        cause = str(error).partition("\n")[0]
        raise DataError(
            f"{name} cannot be decoded ({cause:.150}); it is corrupt, truncated or of another type"
        ) from None


def _is_channels_first(first: int, second: int, last: int) -> bool:
    if last <= 4 or first > MAX_CHANNELS:
        return False
    return first < second == last or (
        min(second, last) >= 8 and (first <= 4 or last > MAX_CHANNELS)
    )


def _find_starts(labels: np.ndarray) -> NDArray[np.bool_]:
    """A label that returns may mean interleaved episodes, or be a flag such as `done`."""
    starts = np.append(True, labels[1:] != labels[:-1])
    values, run_counts = np.unique(labels[starts], return_counts=True)
    if run_counts.max() > 1:
        raise DataError(
            f"the episode {str(values[run_counts.argmax()])!r} comes in {run_counts.max():,} "
            "separate runs of rows. Give each episode a unique label and contiguous rows"
        )
    return starts


def _convert_array(values: ArrayLike, name: str) -> np.ndarray:
    try:
        return to_unmasked_array(values, name)
    except DataError:
        raise
    except ValueError:
        raise DataError(
            f"the {name} differ in shape. Give one array; join several episodes with "
            "numpy.concatenate, and label their rows with `episodes`"
        ) from None


def _convert_frames(observations: ArrayLike) -> np.ndarray:
    frames = _convert_array(observations, "observations")
    if frames.ndim < 2 or not len(frames):
        raise DataError(
            f"the observations have the shape {frames.shape}; give (steps, sensors) or "
            "(steps, height, width, channels), with at least one step"
        )
    require_supported_frames(frames.shape, frames.dtype)
    return frames


def _convert_targets(targets: ArrayLike) -> NDArray[np.bool_]:
    flags = _convert_array(targets, "targets")
    if flags.ndim != 2 or not flags.shape[1] or flags.dtype.kind not in "biuf":
        raise DataError(
            f"the targets are {flags.dtype} of shape {flags.shape}; give zeros and ones of shape "
            "(steps, variables)"
        )
    require_supported_counts(variables=flags.shape[1])
    if flags.dtype != bool and len(invalid := np.argwhere((flags != 0) & (flags != 1))):
        row, column = invalid[0]
        raise DataError(
            f"row {row}, column {column} of the targets is {flags[row, column]}; give 1 where a "
            "variable was intervened on, and 0 elsewhere"
        )
    return flags.astype(bool)
