"""The runs behind docs/trust.md: default ones, and ones that are degraded on purpose."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from icitris_learn.benchmark.scenes.suite import SCENES


def corrupt_targets(targets: np.ndarray) -> np.ndarray:
    """Half of the first column's labels become false, and the second takes most of the last's."""
    rng, corrupted = np.random.default_rng(0), targets.copy()
    corrupted[:, 0] |= rng.random(len(targets)) < targets[:, 0].mean()
    corrupted[:, 1] |= (rng.random(len(targets)) < 0.9) & targets[:, -1]
    return corrupted


class Condition(NamedTuple):
    effort: float = 1.0
    frame_count: int = 60_000
    transform_targets: Callable[[np.ndarray], np.ndarray] = np.copy


CONDITIONS = {
    "Default": Condition(),
    "Short training": Condition(0.1, 30_000),
    "Little data": Condition(0.25, 8000),
    "Wrong targets": Condition(0.25, 60_000, corrupt_targets),
}


BENCHMARKS = (
    "voronoi-4-random",
    "voronoi-6-random",
    "voronoi-9-random",
    "voronoi-6-noisy-targets",
    "pinball",
)
UNSEEN_SCENES = "cartpole", "aquarium", "microscope", "harbor", "spectrometer"


class Case(NamedTuple):
    """`seed` determines the mechanisms, the trajectory and the training."""

    setting: str
    condition: str
    seed: int = 0


def list_cases(is_calibration: bool) -> list[Case]:
    """Return the cases that set the thresholds, or the other scenes and seeds that measure them."""
    seen = [scene for scene in SCENES if scene not in UNSEEN_SCENES]
    scenes, seed = (seen, 0) if is_calibration else (UNSEEN_SCENES, 1)
    cases = [
        Case(scene, condition, seed)
        for index, scene in enumerate(scenes)
        for condition in ("Default", "Short training", ("Wrong targets", "Little data")[index % 2])
    ]
    cases += [Case(name, c, seed) for name in BENCHMARKS for c in ("Default", "Short training")]
    if not is_calibration:
        cases += [Case(scene, "Short training", s) for scene in UNSEEN_SCENES for s in (2, 3, 4)]
    return cases
