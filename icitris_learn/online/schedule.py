"""When the online learner trains, and for how many steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

CHECK_INTERVAL = 2048
FIRST_ROUND_COUNT = 4096
GROWTH_FACTOR = 5
MIN_GROWTH_FACTOR = 2
RETRY_GROWTH_FACTOR = 1.5
FULL_EFFORT_COUNT = 200_000
MIN_EFFORT = 0.2
# A model is stale when its drift score on new frames is this many times that on its training data.
# A round then waits until `STALE_FRACTION` of the replay buffer is new, which bounds the cost.
STALE_DRIFT_RATIO = 2.5
STALE_FRACTION = 0.3
MIN_COVERAGE = 0.005
MIN_WARM_START_COUNT = 10_000  # principal components of fewer transitions are fitted again


def get_round_effort(effort: float, transition_count: int) -> float:
    """Return `effort`, reduced for a replay buffer that is too small to use all the steps."""
    fraction = (transition_count / FULL_EFFORT_COUNT) ** 0.5
    return max(0.01, effort * min(1, max(MIN_EFFORT, fraction)))


def is_poorly_covered(fraction: float) -> bool:
    return min(fraction, 1 - fraction) < MIN_COVERAGE


@dataclass
class Schedule:
    """The state that decides the next round.

    Attributes:
        rounds: The number of successful rounds.
        due: The count of observed transitions at which the next round starts at the latest.
        last_attempt_count: That count at the last round, or when the model became stale.
        is_stale: Whether the model fails to reconstruct new frames, or lacks a targeted variable.
        training_drift_score: The model's drift score on its training data.
        minority_counts: For each variable, the model's targeted or untargeted transitions,
            whichever were fewer.
        uncovered_names: The variables whose loss of coverage has been reported.
        training_count: The transitions that the model was trained on; 0 if unknown.
    """

    rounds: int = 0
    due: int = FIRST_ROUND_COUNT
    last_attempt_count: int = 0
    is_stale: bool = False
    training_drift_score: float = 0.0
    minority_counts: list[int] = field(default_factory=list)
    uncovered_names: list[str] = field(default_factory=list)
    training_count: int = 0

    def is_due(self, count: int, targets: np.ndarray, measure_drift: Callable[[], float]) -> bool:
        """No round is due once the replay buffer's `targets` cease to cover a variable."""
        if not self.rounds:
            return count >= self.due
        minority_counts, covering_count = _count_minority(targets), MIN_COVERAGE * len(targets)
        required_counts = np.minimum(np.divide(self.minority_counts, 2), covering_count)
        if (minority_counts < required_counts).any():
            return False
        has_new_target = ((required_counts == 0) & (minority_counts > covering_count)).any()
        max_drift = STALE_DRIFT_RATIO * self.training_drift_score
        if not self.is_stale and (has_new_target or measure_drift() > max_drift):
            self.is_stale, self.last_attempt_count = True, count - CHECK_INTERVAL
        has_new_data = count - self.last_attempt_count >= STALE_FRACTION * len(targets)
        return count >= self.due or (self.is_stale and has_new_data)

    def get_max_warm_drift(self) -> float:
        """Return the drift score below which a round continues the model; 0 if it must not."""
        can_continue = not self.is_stale and self.training_count >= MIN_WARM_START_COUNT
        return STALE_DRIFT_RATIO * self.training_drift_score if can_continue else 0.0

    def record_success(self, count: int, targets: np.ndarray, drift_score: float) -> None:
        self.rounds, self.is_stale = self.rounds + 1, False
        self.due, self.last_attempt_count = FIRST_ROUND_COUNT, count
        while self.due < MIN_GROWTH_FACTOR * count:  # an early round does not move the later ones
            self.due *= GROWTH_FACTOR
        self.training_drift_score, self.training_count = drift_score, len(targets)
        self.minority_counts = _count_minority(targets).tolist()

    def record_failure(self, count: int) -> None:
        self.due = round(min(RETRY_GROWTH_FACTOR * count, count + FULL_EFFORT_COUNT))
        self.last_attempt_count = count


def _count_minority(targets: np.ndarray) -> np.ndarray:
    counts = targets.sum(0)
    return np.minimum(counts, len(targets) - counts)
