"""The data that training may see: frames, the transitions between them, and their targets."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from icitris_learn.errors import DataError
from icitris_learn.limits import is_image as is_image
from icitris_learn.limits import to_unmasked_array

FrameReader = Callable[[np.ndarray], np.ndarray]

MAX_CHUNK_ROWS = 4096
MAX_CHUNK_VALUES = 2**21
MAX_WINDOW_LENGTH = 4
MAX_ROWS_FOR_STATISTICS = 200_000
HASH_PREFIX = "v2:"
HELD_OUT_RUN = 100  # consecutive transitions share a frame, so they are held out together
HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT = 10_000
MAX_HELD_OUT_VALUES = 2**28


@dataclass(frozen=True, eq=False)
class TransitionDataset:
    """T steps from frame `before[t]` to frame `after[t]`, under the (T, K) `targets`.

    Building it checks nothing; `icitris_learn.diagnostics.checks` does. `actions` are the
    (T, ...) actions, if any. With K = 0 they stand in for the targets, which must be inferred.
    """

    read: FrameReader
    frame_count: int
    observation_shape: tuple[int, ...]
    observation_dtype: np.dtype
    before: NDArray[np.int64]
    after: NDArray[np.int64]
    targets: NDArray[np.bool_]
    variable_names: tuple[str, ...]
    observation_names: tuple[str, ...] = ()
    stack: int = 1
    actions: np.ndarray | None = None

    @property
    def needs_targets(self) -> bool:
        return not self.variable_names

    @property
    def targeted(self) -> NDArray[np.int64]:
        """The variables that are ever intervened on. No others can be identified."""
        return np.flatnonzero(self.targets.any(0))

    def create_sampler(
        self, variables: NDArray[np.int64], device: torch.device
    ) -> TransitionSampler:
        """Return the transitions as tensors, with the targets of these `variables` alone."""
        columns = self.before, self.after, self.targets[:, variables]
        return TransitionSampler(*(torch.as_tensor(column, device=device) for column in columns))

    def iterate_frames(self) -> Iterator[np.ndarray]:
        """Yield all frames in order, a few megabytes at a time."""
        return iterate_frame_chunks(self.read, np.arange(self.frame_count), self.observation_shape)

    def get_evenly_spaced_frames(self, count: int) -> NDArray[np.int64]:
        """`count` frame indices at even distances, from the first to the last."""
        return np.linspace(0, self.frame_count - 1, count).astype(np.int64)

    def split(self) -> tuple[TransitionDataset, TransitionDataset]:
        """The steps to train on, and up to a tenth that are held out, evenly spread in time."""
        max_count = min(MAX_HELD_OUT, MAX_HELD_OUT_VALUES // math.prod(self.observation_shape))
        runs = int(min(max_count, HELD_OUT_FRACTION * len(self.targets))) // HELD_OUT_RUN
        starts = (np.arange(runs) + 0.5) * len(self.targets) / max(1, runs)
        is_held_out = np.zeros(len(self.targets), bool)
        is_held_out[starts.astype(np.int64)[:, None] + np.arange(HELD_OUT_RUN)] = True
        for side in (*self.targets.T, *~self.targets.T):
            if (
                side[is_held_out].sum() > side[~is_held_out].sum()
            ):  # training needs these rare steps more
                is_held_out &= ~side
        return self.select_transitions(~is_held_out), self.select_transitions(is_held_out)

    def subsample_transitions(self, count: int) -> TransitionDataset:
        """About `count` of the steps, in runs that are evenly spread in time."""
        fraction = count / max(1, len(self.targets))
        runs = np.arange(len(self.targets)) // HELD_OUT_RUN
        return self.select_transitions(np.floor((runs + 1) * fraction) > np.floor(runs * fraction))

    def select_transitions(self, steps: NDArray[np.bool_]) -> TransitionDataset:
        """These steps alone, with only their frames."""
        is_used = np.zeros(self.frame_count, bool)
        is_used[self.before[steps]] = is_used[self.after[steps]] = True
        frames, renumbered = np.flatnonzero(is_used), is_used.cumsum() - 1
        return replace(
            self,
            read=lambda indices: self.read(frames[indices]),
            frame_count=len(frames),
            before=renumbered[self.before[steps]],
            after=renumbered[self.after[steps]],
            targets=self.targets[steps],
            actions=None if self.actions is None else self.actions[steps],
        )

    def select_newest_frames(self) -> TransitionDataset:
        """The same transitions, with each stack reduced to its newest frame."""
        if self.stack == 1:
            return self
        *size, count = self.observation_shape
        count //= self.stack
        return replace(
            self,
            read=lambda indices: get_newest_frames(self.read(indices), self.stack),
            observation_shape=(*size, count),
            observation_names=self.observation_names[-count:],
            stack=1,
        )

    def measure_peak_range(self) -> tuple[float, float] | None:
        """Return the range of the nonzero peak absolute value of an image; None for sensors."""
        if not is_image(self.observation_shape):
            return None
        # Integer frames of the training dtype are never tested against it, so a sample will do.
        is_float = self.observation_dtype.kind == "f"
        indices = self.get_evenly_spaced_frames(self.frame_count if is_float else 256)
        chunks = iterate_frame_chunks(self.read, indices, self.observation_shape)
        peaks = np.concatenate([abs(x.reshape(len(x), -1).astype(float)).max(1) for x in chunks])
        peaks = peaks[peaks > 0]
        return (float(peaks.min()), float(peaks.max())) if len(peaks) else None

    @cached_property
    def content_hash(self) -> str:
        """A hash of every frame, transition and name."""
        checksum = 0
        for chunk in self.iterate_frames():
            checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
        names = self.variable_names, self.observation_names
        digest = hashlib.sha256(
            repr((names, self.observation_shape, self.stack, checksum)).encode()
        )
        for array in (self.before, self.after, self.targets):
            digest.update(array.tobytes())
        digest.update(b"" if self.actions is None else self.actions.tobytes())
        return HASH_PREFIX + digest.hexdigest()

    def matches_hash(self, stored_hash: str) -> bool:
        """Compare with a `content_hash`, or with version 1's hash of 256 training frames."""
        if stored_hash.startswith(HASH_PREFIX):
            return stored_hash == self.content_hash
        training = self.split()[0]
        frames = training.read(training.get_evenly_spaced_frames(256))
        digest = hashlib.sha256(repr(self.variable_names).encode())
        for array in (training.before, training.after, training.targets, frames):
            digest.update(array.tobytes())
        return stored_hash == digest.hexdigest()


class TransitionSampler:
    """T transitions from frame `before[t]` to frame `after[t]` under the (T, K) `targets`.

    All tensors are on one device.

    Attributes:
        encode_actions: From the indices of transitions to their actions' features, if the
            mechanisms depend on them.
    """

    encode_actions: Callable[[Tensor], Tensor] | None = None

    def __init__(self, before: Tensor, after: Tensor, targets: Tensor) -> None:
        self.before, self.after, self.targets = before, after, targets.float()
        self.device = before.device
        steps = torch.arange(len(before), device=self.device)
        outgoing = before.new_full((int(max(before.max(), after.max())) + 1,), -1)
        outgoing[before] = steps
        self._windows = steps[None]
        while len(self._windows) < MAX_WINDOW_LENGTH:
            following = outgoing[after[self._windows[-1]]]
            if (following >= 0).sum() < 0.9 * len(before):  # short episodes need short windows
                break
            self._windows = torch.cat([self._windows, following[None]])[:, following >= 0]
        subset = np.random.default_rng(0).permutation(len(before))[:MAX_ROWS_FOR_STATISTICS]
        self._statistics_steps = torch.as_tensor(subset, device=self.device)

    def __len__(self) -> int:
        return len(self.before)

    @property
    def variable_count(self) -> int:
        return self.targets.shape[1]

    @property
    def action_size(self) -> int:
        return self.encode_actions(self.before[:0]).shape[1] if self.encode_actions else 0

    def get_block_targets(self, steps: Tensor, block_count: int) -> Tensor:
        """Return (B, block_count), with a column of zeros for the unassigned block, if any."""
        return F.pad(self.targets[steps], (0, block_count - self.variable_count))

    def get_rows(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return float64 `values` before and after many transitions, and their Boolean targets."""
        steps = self._statistics_steps
        before, after = values[self.before[steps]], values[self.after[steps]]
        return before.double(), after.double(), self.targets[steps] > 0

    def sample(
        self, values: Tensor, size: int, block_count: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `values` before and after `size` random transitions, and their targets."""
        return self.sample_with_actions(values, size, block_count, generator)[:3]

    def sample_with_actions(
        self, values: Tensor, size: int, block_count: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `sample`, followed by the (`size`, `action_size`) action features."""
        steps = self._sample_indices(len(self), size, generator)
        targets = self.get_block_targets(steps, block_count)
        actions = self.encode_actions(steps) if self.encode_actions else targets[:, :0]
        return values[self.before[steps]], values[self.after[steps]], targets, actions

    def sample_windows(
        self, size: int, generator: torch.Generator, distribution: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return (L + 1, B) consecutive frame indices, and their L × B ≈ `size` transitions."""
        length, count = self._windows.shape
        if distribution is None:
            windows = self._sample_indices(count, size // length, generator)
        else:
            uniform = distribution.new_empty(size // length).uniform_(generator=generator)
            windows = torch.searchsorted(distribution, uniform)
        steps = self._windows[:, windows]
        return torch.cat([self.before[steps[:1]], self.after[steps]]), steps.flatten()

    def sample_targeted_frames(self, size: int, generator: torch.Generator) -> Tensor:
        """Return (K, size) frame indices, each just after an intervention on its row's variable."""
        pools = self._targeted_frames
        return torch.stack([p[self._sample_indices(len(p), size, generator)] for p in pools])

    def compute_window_distribution(self, weights: Tensor) -> Tensor:
        """Return the cumulative distribution that is proportional to the frames' `weights`."""
        totals = weights.double()[self.after[self._windows]].sum(0).cumsum(0)
        return totals / totals[-1]

    def compute_intervention_recency(self, frame_count: int) -> Tensor:
        """Return (frame_count, K): 1 just after an intervention, halved by each transition."""
        recency = self.targets.new_zeros(frame_count, self.variable_count)
        for _ in range(MAX_WINDOW_LENGTH):
            recency[self.after] = self.targets.maximum(recency[self.before] / 2)
        return recency

    @cached_property
    def _targeted_frames(self) -> list[Tensor]:
        return [self.after[column > 0] for column in self.targets.T]

    def _sample_indices(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        return torch.randint(count, (size,), generator=generator, device=self.device)


def split_windows(windows: Tensor) -> tuple[Tensor, Tensor]:
    """(L × B, M) twice, from (L + 1, B, M), in the order of `sample_windows`' steps."""
    return windows[:-1].flatten(0, 1), windows[1:].flatten(0, 1)


def as_targets(values: ArrayLike, rows: int, variables: int) -> NDArray[np.bool_]:
    """A user's targets, as a new array."""
    given = to_unmasked_array(values, "targets")
    if given.shape != (rows, variables):
        raise DataError(f"the targets must have the shape {(rows, variables)}, not {given.shape}")
    if given.dtype != bool and not ((given == 0) | (given == 1)).all():
        raise DataError("the targets must be 0 or 1; give which variables were intervened on")
    return given.astype(bool)


def get_newest_frames(stacks: np.ndarray, stack: int) -> np.ndarray:
    return np.ascontiguousarray(stacks[..., -(stacks.shape[-1] // stack) :])


def get_chunk_size(shape: tuple[int, ...]) -> int:
    return min(MAX_CHUNK_ROWS, max(16, MAX_CHUNK_VALUES // math.prod(shape)))


def iterate_frame_chunks(
    read: FrameReader, indices: np.ndarray, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """The observations with these indices, a few megabytes at a time."""
    size = get_chunk_size(shape)
    return (read(indices[start : start + size]) for start in range(0, len(indices), size))


def iterate_row_chunks(
    read: FrameReader,
    indices: np.ndarray,
    shape: tuple[int, ...],
    device: torch.device | None = None,
) -> Iterator[Tensor]:
    """As `iterate_frame_chunks`, but as (B, values) floats."""
    return (to_float_rows(chunk, device) for chunk in iterate_frame_chunks(read, indices, shape))


def check_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise DataError("the observations hold NaN or infinite values; remove or fill them in")


def to_float_rows(frames: np.ndarray, device: torch.device | None = None) -> Tensor:
    return torch.as_tensor(
        frames.astype(np.float32, order="C").reshape(len(frames), -1), device=device
    )
