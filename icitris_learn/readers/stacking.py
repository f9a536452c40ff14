"""Several consecutive frames as one observation, for data in which one does not show velocity."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.layout import NO_FRAME, get_array_dtype
from icitris_learn.errors import DataError
from icitris_learn.limits import require_supported_observation, to_unmasked_array

MAX_STACKED = 16


def stack_frames(observations: ArrayLike, stack: int) -> np.ndarray:
    """N consecutive observations of one episode as the N - stack + 1 that a stacked model takes.

    Row i joins observations i to i + stack - 1, oldest first, along the channels or the sensors.
    """
    require_valid_stack(stack)
    frames = to_unmasked_array(observations, "observations")
    if frames.ndim < 2 or len(frames) < stack:
        raise DataError(
            f"an array of shape {frames.shape} does not hold {stack} observations; give at least "
            "that many along its first axis"
        )
    stack_count = len(frames) - stack + 1
    return join_frames([frames[start : start + stack_count] for start in range(stack)])


class StackedBuffer(Buffer):
    """A view in which each frame comes with the `stack - 1` before it in its episode.

    An episode's first frames have no such past and are left out. Stack a ring only once it has
    stopped recording.

    Attributes:
        newest: For each stacked frame, the index of its last frame in `source`.
    """

    def __init__(self, source: Buffer, stack: int) -> None:
        require_valid_stack(stack)
        self.source, self.stack = source, stack
        dtype = source.observation_dtype
        require_supported_observation(source.observation_shape, dtype)
        shape = join_frames([np.empty((0, *source.observation_shape))] * stack).shape[1:]
        require_supported_observation(shape, dtype)
        self.layout = replace(source.layout, observation=get_array_dtype(dtype, shape))
        self.observation_names = tuple(
            f"{name}[t-{age}]" if age else name
            for age in reversed(range(stack))
            for name in source.observation_names
        )
        # The extra last entry makes NO_FRAME, as an index, lead to NO_FRAME.
        self._previous = np.append(source.steps["previous"], NO_FRAME)
        oldest = self._get_windows(np.arange(source.frame_count))[0]
        self.newest = np.flatnonzero(oldest != NO_FRAME)
        new_indices = np.full(len(self._previous), NO_FRAME)
        new_indices[self.newest] = np.arange(len(self.newest))
        self._steps = source.steps[self.newest]
        self._steps["previous"] = new_indices[self._steps["previous"]]

    @property
    def steps(self) -> np.ndarray:
        return self._steps

    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        return join_frames(list(self.source.frames(self._get_windows(self.newest[indices]))))

    def _get_windows(self, newest: np.ndarray) -> np.ndarray:
        """(stack, N) frame indices of the source, oldest first."""
        indices = [newest]
        for _ in range(self.stack - 1):
            indices.insert(0, self._previous[indices[0]])
        return np.stack(indices)


def join_frames(batches: list[np.ndarray]) -> np.ndarray:
    lacks_last_axis = batches[0].ndim in (1, 3)  # scalars, or gray images
    if lacks_last_axis and len(batches) > 1:
        return np.stack(batches, -1)
    return np.concatenate(batches, -1)


def require_valid_stack(stack: int) -> None:
    if not isinstance(stack, int | np.integer) or not 1 <= stack <= MAX_STACKED:
        raise DataError(f"stack must be an integer from 1 to {MAX_STACKED}, not {stack!r}")
