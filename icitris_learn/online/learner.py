"""The online learner: the offline trainer, run in rounds on a bounded replay buffer."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from icitris_envs.store.buffer import Buffer
from icitris_envs.store.files import PathLike, write_file
from icitris_envs.store.layout import NO_ACTION
from icitris_learn.config import TrainingConfig
from icitris_learn.data import as_targets, get_chunk_size
from icitris_learn.diagnostics.checks.findings import format_names
from icitris_learn.errors import DataError, TrainingError
from icitris_learn.limits import require_supported_counts, require_supported_observation
from icitris_learn.model import Model, as_rows
from icitris_learn.online import saving
from icitris_learn.online.background import BackgroundRunner, import_model_loading
from icitris_learn.online.drift import compute_drift_score, sample_frame_indices
from icitris_learn.online.environments import get_frame_space, get_variable_names
from icitris_learn.online.features import create_untrained_model
from icitris_learn.online.following import BufferCursor, poll_buffer, wait_for_buffer
from icitris_learn.online.replay import ReplayBuffer
from icitris_learn.online.rounds import Round, RoundResult
from icitris_learn.online.schedule import (
    CHECK_INTERVAL,
    FIRST_ROUND_COUNT,
    Schedule,
    get_round_effort,
    is_poorly_covered,
)
from icitris_learn.online.sink import TransitionSink
from icitris_learn.target_inference.pipeline import create_variable_names

logger = logging.getLogger(__name__)

COVERAGE_WINDOW = 8192
DRIFT_FRAME_COUNT = 128
MAX_CAPACITY = 4_000_000
DEFAULT_VARIABLE_COUNT = 12

RoundRunner = Callable[[Round], RoundResult]


class OnlineLearner(TransitionSink):
    """Learns from a stream of transitions. Pass it to a recorder as the path, or call `observe`.

    It trains in rounds: after 4,096 transitions, whenever their number has grown fivefold, and
    when the model no longer reconstructs the latest frames.

    Args:
        observation_shape: Of one frame.
        variable_names: One for each target. With None, the targets are inferred from the actions.
        seed: Without `background`, the same seed and transitions give the same models, however
            they are batched.
        variable_count: The maximum number to infer; 12 by default. Unused features stay 0.
        background: Run rounds in a worker process, so that `observe` never waits for training.
        stack: The consecutive frames in each observation, joined as by `stack_frames`.
        key: The entry of `Dict` observations to encode; by default the only one of that shape.
        effort: Multiplies every round's steps, and so the cost of a transition.
        capacity: The maximum number of transitions in the replay buffer.
        force: Train even if the checks find that targets are misaligned or have no effect.
        device: A torch device to train on.
        progress: Show progress bars on standard error.

    Attributes:
        model: The latest model, with 8 features for each variable and 8 unassigned ones. A round
            replaces it and never changes it. Before the first, all its features are 0.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        variable_names: Sequence[str] | None,
        seed: int = 0,
        *,
        variable_count: int | None = None,
        background: bool = False,
        stack: int = 1,
        key: str | None = None,
        effort: float = 1.0,
        capacity: int = 200_000,
        force: bool = False,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        if np.ndim(observation_shape) != 1:
            raise DataError(
                f"observation_shape must be a tuple of sizes, not {observation_shape!r}; "
                "OnlineLearner.from_env takes an environment, also with Dict observations"
            )
        infers_targets = variable_names is None
        if infers_targets and variable_count is None:
            variable_count = DEFAULT_VARIABLE_COUNT
        self.config = TrainingConfig(
            seed=seed, device=device, effort=effort, variable_count=variable_count
        )
        if variable_names is None:
            variable_names = create_variable_names(variable_count or 0)
        elif variable_count is not None:
            raise DataError("variable_count is for inferred targets; give variable_names=None")
        frame_shape, names = tuple(map(int, observation_shape)), tuple(map(str, variable_names))
        if isinstance(variable_names, str) or not 0 < len(names) == len(set(names)):
            raise DataError(
                f"variable_names must be a list of distinct names, not {variable_names!r}"
            )
        if not FIRST_ROUND_COUNT <= capacity <= MAX_CAPACITY:
            raise DataError(
                f"capacity must be from {FIRST_ROUND_COUNT:,} to {MAX_CAPACITY:,}, not {capacity!r}"
            )
        require_supported_counts(variables=len(names))
        super().__init__(frame_shape, names, stack, key, infers_targets)
        self.capacity, self.force, self.progress = int(capacity), force, progress
        self.background = bool(background)
        self.model: Model = create_untrained_model(self.observation_shape, names, self.stack)
        self.replay = self._create_replay(self.model.observation_dtype, NO_ACTION)
        self.schedule = Schedule()
        self.followed: dict[str, int] = {}
        self.file_revisions = saving.FileRevisions()
        self._runner = BackgroundRunner()
        self._lock = threading.Lock()  # so that a saved model and schedule are of the same round
        if background:
            import_model_loading()

    @classmethod
    def from_env(
        cls, env: Any, variable_names: Sequence[str] | None = None, **options: Any
    ) -> Self:
        """Create a learner for a Gymnasium environment, a vector of them, or an SB3 `VecEnv`.

        `variable_names` are by default the environment's, `key` is that of the only image in a
        `Dict` observation, and `stack` is the count of a `VecFrameStack`. With a `variable_count`,
        the targets are inferred from the actions.
        """
        space, key, stack = get_frame_space(env, options.pop("key", None))
        if variable_names is None and options.get("variable_count") is None:
            variable_names = get_variable_names(env)
        options.setdefault("stack", stack)
        return cls(space.shape or (), variable_names, key=key, **options)

    @property
    def seen(self) -> int:
        """The number of observed transitions."""
        return self.replay.added_count

    @property
    def rounds(self) -> int:
        """The number of successful rounds."""
        return self.schedule.rounds

    @property
    def has_worker(self) -> bool:
        """Whether a background round is running."""
        return self._runner.process is not None

    def observe(
        self,
        before: ArrayLike,
        after: ArrayLike,
        targets: ArrayLike | None,
        actions: ArrayLike | None = None,
    ) -> None:
        """Add N transitions: (N, ...) `before` and `after`, (N, K) `targets` and N `actions`.

        Observations are stacked already, as the model takes them. Actions are used only while
        every transition has come with one. A learner that infers its targets needs them, and
        ignores `targets`.
        """
        before_rows, after_rows = (
            as_rows(x, self.observation_shape, "observations") for x in (before, after)
        )
        if self.infers_targets and actions is None:
            raise DataError("this learner infers its targets, so every transition needs `actions`")
        if self.infers_targets:
            target_mask = np.zeros((len(after_rows), 0), bool)
        else:
            target_mask = as_targets(np.asarray(targets), len(after_rows), len(self.variable_names))
        if len(before_rows) != len(after_rows):
            raise DataError(
                f"`before` has {len(before_rows)} rows, but `after` has {len(after_rows)}"
            )
        action_rows = None if actions is None else _as_actions(actions, len(after_rows))
        if not self.seen:
            require_supported_observation(self.observation_shape, after_rows.dtype)
            self.replay = self._create_replay(after_rows.dtype, _get_action_type(action_rows))
        dtype = self.replay.dtype
        if not all(_can_store(x, dtype) for x in (before_rows, after_rows)):
            raise DataError(
                f"the first observations were {dtype}, which cannot hold these "
                f"{after_rows.dtype} values; give all in one dtype and unit"
            )
        before_rows, after_rows = (x.astype(dtype, copy=False) for x in (before_rows, after_rows))
        action_rows = _convert_actions(action_rows, self.replay.action_type)
        start = 0
        while start < len(after_rows):
            rows = slice(start, start + CHECK_INTERVAL - self.seen % CHECK_INTERVAL)
            batch_actions = None if action_rows is None else action_rows[rows]
            self.replay.add(before_rows[rows], after_rows[rows], target_mask[rows], batch_actions)
            start = rows.stop
            if self.seen % CHECK_INTERVAL == 0:
                self._check_schedule()

    def follow(self, data: Buffer | PathLike, patience: float = 0.0) -> int:
        """Observe the transitions that were appended to a buffer on disk since the last call.

        It returns their number once none has arrived for a timeout of `patience` seconds.
        """
        buffer, initial_count = wait_for_buffer(data, patience), self.seen
        field, size = self._match_layout(buffer.layout), get_chunk_size(self.observation_shape)
        cursor = BufferCursor(buffer, self.followed)
        for _ in poll_buffer(buffer, patience):
            (key, position), previous_count = cursor.find_position(), self.seen
            indices, windows = cursor.find_windows(position, self.stack)
            try:
                for start in range(0, len(windows), size):
                    window = windows[start : start + size]
                    frames, steps = buffer.frames(window), buffer.steps[window[:, -1]]
                    frames = frames if field is None else frames[field]
                    self._observe_windows(frames, steps["targets"], steps["action"])
            finally:  # Ctrl-C during a round must neither lose nor repeat a transition
                if self.seen > previous_count:
                    cursor.store_position(key, int(indices[self.seen - previous_count - 1]) + 1)
        return self.seen - initial_count

    def coverage(self) -> dict[str, float]:
        """Return the fraction of the latest 8,192 transitions that targeted each variable.

        It is empty if the targets are inferred.
        """
        latest = self.replay.get_targets(COVERAGE_WINDOW)
        fractions = latest.sum(0) / max(1, len(latest))
        return dict(zip(self.replay.names, fractions.tolist(), strict=True))

    def update(self) -> Model:
        """Run a round now, in this process and instead of any running one. Return the new model.

        Raises:
            DataError: The replay buffer cannot identify the variables.
        """
        self._runner.cancel()
        self._train(self.replay, Round.run)
        return self.model

    def wait(self) -> None:
        """Block until the running background round, and any that became due since, is published.

        Raises:
            TrainingError: A worker died since the last call. No transition is lost.
        """
        if (error := self._runner.wait()) is not None:
            raise TrainingError(f"the background round failed: {error}") from error

    def close(self) -> None:
        """End the worker, if a round is running. That round stays due, and the learner usable."""
        self._runner.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one in another process, has no running round."""
        with self._lock:
            state = vars(self) | {"schedule": replace(self.schedule)}
        return {name: value for name, value in state.items() if name not in ("_runner", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runner=BackgroundRunner(), _lock=threading.Lock())

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the whole state into one file, which may be one that it saved or loaded."""
        with self.file_revisions.replace(Path(path), saving.read_revision, overwrite) as commit:
            content, revision = saving.serialize_learner(self)
            write_file(Path(path).resolve(), content)
            commit(revision)

    @classmethod
    def load(cls, path: PathLike, device: str = "cpu") -> OnlineLearner:
        """Load a saved learner. Without `background`, it continues exactly as the original."""
        learner, revision = saving.read_learner(cls, Path(path), device, str(path))
        learner.file_revisions.record(Path(path), revision)
        return learner

    def _create_replay(self, dtype: np.dtype, action_type: np.dtype) -> ReplayBuffer:
        shape, names = self.observation_shape, () if self.infers_targets else self.variable_names
        return ReplayBuffer(shape, dtype, names, self.capacity, self.stack, action_type)

    def _check_schedule(self) -> None:
        uncovered = [name for name, value in self.coverage().items() if is_poorly_covered(value)]
        if unreported := [name for name in uncovered if name not in self.schedule.uncovered_names]:
            logger.warning(
                "coverage is lost: the latest steps target %s almost never or almost always. The "
                "model will not improve on them; wrap the environment in ExploreTargets",
                format_names(unreported),
            )
        self.schedule.uncovered_names = uncovered
        if self.background:
            snapshot = self.replay.take_snapshot()
            self._runner.submit(partial(self._train_if_due, snapshot, self._runner.run_round))
        else:
            self._train_if_due(self.replay, Round.run)

    def _train_if_due(self, replay: ReplayBuffer, run_round: RoundRunner) -> None:
        def measure_drift() -> float:
            latest = replay.create_dataset(latest_run_count=2)
            frames = latest.read(sample_frame_indices(latest, DRIFT_FRAME_COUNT))
            return compute_drift_score(self.model, frames)

        if not self.schedule.is_due(replay.added_count, replay.get_targets(), measure_drift):
            return
        try:
            self._train(replay, run_round)
        except (DataError, TrainingError) as error:
            logger.warning("no new model after %d transitions: %s", replay.added_count, error)
            self.schedule.record_failure(replay.added_count)
        except CancelledError:
            raise
        except Exception:  # such as a dead worker; without a delay, every check would repeat it
            self.schedule.record_failure(replay.added_count)
            raise

    def _train(self, replay: ReplayBuffer, run_round: RoundRunner) -> None:
        count = replay.added_count
        seed = np.random.SeedSequence([self.config.seed, count]).generate_state(1)[0]
        effort = get_round_effort(self.config.effort, len(replay))
        config = replace(self.config, seed=int(seed), effort=effort)
        max_drift = self.schedule.get_max_warm_drift()
        result = run_round(Round(replay, self.model, config, max_drift, self.force, self.progress))
        with self._lock:
            self.model = replace(result.model, evidence=result.validation_sample)
            self.schedule.record_success(count, result.targets, result.drift_score)


def _can_store(observations: np.ndarray, dtype: np.dtype) -> bool:
    if observations.dtype == dtype:
        return True
    if "f" in (observations.dtype.kind, dtype.kind):
        is_float = observations.dtype.kind == dtype.kind
        return is_float and bool((abs(observations) <= np.finfo(dtype).max).all())
    return np.array_equal(observations.astype(dtype), observations)


def _as_actions(actions: ArrayLike, row_count: int) -> np.ndarray:
    rows = np.asarray(actions)
    if rows.shape[:1] != (row_count,) or rows.dtype.kind not in "biufV" or rows.dtype.hasobject:
        raise DataError(
            f"the actions must be {row_count} rows of numbers, not {rows.dtype} of {rows.shape}"
        )
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        raise DataError("the actions hold NaN or infinite values; remove or fill them in")
    return rows


def _get_action_type(actions: np.ndarray | None) -> np.dtype:
    return NO_ACTION if actions is None else np.dtype((actions.dtype, actions.shape[1:]))


def _convert_actions(actions: np.ndarray | None, action_type: np.dtype) -> np.ndarray | None:
    """Return `actions` in the stored type, or None if either is absent."""
    if actions is None or not action_type.itemsize:
        return None
    dtype = action_type.base
    if actions.shape[1:] == action_type.shape and bool(actions.dtype.names) == bool(dtype.names):
        converted = actions.astype(dtype)
        if dtype.kind in "fV" or np.array_equal(converted, actions):
            return converted
    raise DataError(
        f"the first actions were {dtype} of shape {action_type.shape}, which cannot hold these "
        f"{actions.dtype} of shape {actions.shape[1:]}; give all in one type"
    )
