"""Logs in which a row holds an observation and the targets that were chosen after it."""

import numpy as np
from numpy.typing import NDArray

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.layout import NO_FRAME


class AlignedBuffer(Buffer):
    """A view in which each row has the targets and the action of the row before it.

    A buffer holds none for an episode's first row, so each episode loses its first transition.
    """

    def __init__(self, source: Buffer) -> None:
        self.source, self.layout = source, source.layout
        self.observation_names = source.observation_names
        self._steps, previous = source.steps.copy(), source.steps["previous"]
        is_unknown = (previous == NO_FRAME) | (previous[previous] == NO_FRAME)
        for name in ("targets", "action"):
            self._steps[name] = source.steps[name][previous]
            self._steps[name][is_unknown] = 0
        self._steps["previous"][is_unknown] = NO_FRAME

    @property
    def steps(self) -> np.ndarray:
        return self._steps

    def _read_frames(self, indices: NDArray[np.int64]) -> np.ndarray:
        return self.source.frames(indices)
