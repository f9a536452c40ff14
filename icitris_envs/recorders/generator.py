"""Batched generation of a dataset's frames by a simulator."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from icitris_envs.policies import TargetPolicy
from icitris_envs.simulator import Factors, Simulator
from icitris_envs.store.blocks import BATCH_BYTES
from icitris_envs.store.layout import Layout, get_array_dtype, get_truth_dtype
from icitris_envs.store.sink import Sink

_MAX_BATCH_SIZE = 256  # so that small frames also reach the writer before its next commit


class FrameGenerator:
    """Writes sequences, independent frames and triplets, each to a sink that has not begun.

    Args:
        simulator: The core of an environment.
        layout: That environment's layout.
        on_progress: Called with the number of frames in each written batch.
    """

    def __init__(
        self, simulator: Simulator, layout: Layout, on_progress: Callable[[int], object]
    ) -> None:
        self._simulator, self._layout, self._on_progress = simulator, layout, on_progress
        self._system = simulator.system

    def write_sequence(self, sink: Sink, frame_count: int, policy: TargetPolicy, seed: int) -> None:
        """Write what `RecordTransitions` stores for a reset with `seed` and the following steps."""
        simulator = self._simulator
        sink.begin(self._layout, self._system)
        if not frame_count:
            return
        state, episode = simulator.start([np.random.default_rng(seed)]), sink.episodes_added
        self._write_batch(sink, self._layout.create_start_steps(1, episode), *state)
        for rows in self._iterate_batches(frame_count - 1):
            actions = policy.sample(rows.stop - rows.start)
            is_position = simulator.config.has_position_actions
            requested_targets = (
                simulator.get_position_targets(actions.astype(float)) if is_position else actions
            )
            history = [
                (*simulator.step(state, targets, None), state.factors.copy(), state.streams.copy())
                for targets in requested_targets.astype(bool)[:, None]
            ]
            rewards, targets, applied, factors, streams = map(
                np.concatenate, zip(*history, strict=True)
            )
            steps = np.zeros(len(actions), self._layout.step)
            steps["previous"] = sink.frames_added - 1 + np.arange(len(steps))
            steps["episode"], steps["reward"] = episode, rewards
            steps["targets"] = targets[:, : len(self._layout.variable_names)]
            steps["action"] = actions
            self._write_batch(sink, steps, factors, streams, applied)

    def write_independent(self, sink: Sink, frame_count: int, rng: np.random.Generator) -> None:
        """Write unpaired frames with mutually independent variables."""
        factors = self._simulator.sample_independent(frame_count, rng)
        self._write_unpaired(
            sink, self._layout, self._layout.create_start_steps(frame_count, 0), factors
        )

    def write_triplets(self, sink: Sink, sequence: np.ndarray, rng: np.random.Generator) -> None:
        """Write one triplet per row of `sequence`, each mixing the variables of two rows."""
        count = len(sequence)
        first = rng.integers(count, size=count)
        second = (first + rng.integers(1, count, size=count)) % count
        from_second = _sample_mixing_masks(count, len(self._system.variable_names), rng)
        factor_variables = [factor.variable for factor in self._system.factors]
        factors = np.where(from_second[:, factor_variables], sequence[second], sequence[first])
        layout = replace(self._layout, action=get_array_dtype(np.int64, (2,)))
        steps = layout.create_start_steps(count, 0)
        steps["action"], steps["targets"] = np.column_stack([first, second]), from_second
        self._write_unpaired(sink, layout, steps, factors.astype(np.float32, order="C"))

    def _write_unpaired(
        self, sink: Sink, layout: Layout, steps: np.ndarray, factors: Factors
    ) -> None:
        sink.begin(layout, self._system)
        for rows in self._iterate_batches(len(steps)):
            self._write_batch(sink, steps[rows], factors[rows])

    def _write_batch(
        self,
        sink: Sink,
        steps: np.ndarray,
        factors: Factors,
        streams: NDArray[np.uint64] | None = None,
        applied: NDArray[np.bool_] | bool = False,
    ) -> None:
        truth = np.zeros(len(steps), get_truth_dtype(self._system))
        truth["factors"], truth["applied_targets"] = factors, applied
        sink.extend(self._simulator.observe(factors, streams), steps, truth)
        self._on_progress(len(steps))

    def _iterate_batches(self, count: int) -> Iterator[slice]:
        size = min(self._layout.count_frames_in(BATCH_BYTES), _MAX_BATCH_SIZE)
        return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _sample_mixing_masks(
    count: int, variable_count: int, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return uniform random masks, conditioned on no row being constant."""
    masks = np.zeros((count, variable_count), bool)
    while (constant := masks.all(axis=1) | ~masks.any(axis=1)).any():
        masks[constant] = rng.random((constant.sum(), variable_count)) < 0.5
    return masks
