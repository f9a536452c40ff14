"""The interface to which recorders write."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from icitris_envs.causal import TruthSchema
from icitris_envs.store.layout import Layout


class Sink(ABC):
    """Accepts frames in order, each with its `layout.step` row and optional ground truth.

    Attributes:
        frames_added: The index of the next frame; `previous` refers to these indices.
        episodes_added: The id of the next episode.
    """

    frames_added = 0
    episodes_added = 0

    def get_stored_layout(self) -> Layout | None:
        """Return the layout that `begin` must match, if there is one."""
        return None

    def compare_layout(self, stored: Layout, layout: Layout) -> list[str]:
        """Return the differences that forbid `begin(layout)` after `begin(stored)`."""
        if not self.frames_added and stored.observation.shape == layout.observation.shape:
            stored = replace(stored, observation=layout.observation)
        return stored.list_differences(layout)

    @abstractmethod
    def begin(self, layout: Layout, system: TruthSchema | None = None) -> None:
        """Declare what will be added. With a `system`, every frame comes with ground truth.

        A later call must match the first, but may change the observation dtype of an empty sink.
        """

    @abstractmethod
    def add(self, frame: Any, step: tuple[Any, ...], truth: tuple[Any, ...] | None) -> None:
        """Append a copy of one frame, with its rows as tuples."""

    @abstractmethod
    def extend(self, frames: np.ndarray, steps: np.ndarray, truth: np.ndarray | None) -> None:
        """Append copies of several frames, with their rows as structured arrays."""
