"""The runs behind docs/results.md: environments, target policies and frame transforms."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.signal import lfilter

from icitris_envs import Buffer, SingleTargets, TargetPolicy

FrameTransform = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Transforms (N, H, W, C) frames, given their indices."""

# A slow random walk within about ±1, which is never targeted.
RANDOM_WALK = lfilter([0.2], [1, -0.9], np.random.default_rng(0).normal(size=150_000)).clip(
    -1.2, 1.2
)


def rotate_frames(frames: np.ndarray, _: np.ndarray) -> np.ndarray:
    """Rotate by 90°, and reverse the channels."""
    return np.rot90(frames, axes=(1, 2))[..., ::-1]


def add_distractor(frames: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Append a strip in which a bright spot follows `RANDOM_WALK`."""
    count, _, width, channels = frames.shape
    distances = np.linspace(-1.5, 1.5, width) - RANDOM_WALK[indices, None]
    row = (255 * np.exp(-0.5 * (distances / 0.3) ** 2)).astype(np.uint8)[:, None, :, None]
    return np.concatenate([frames, np.broadcast_to(row, (count, 4, width, channels))], 1)


class TransformedBuffer(Buffer):
    """A buffer whose frames are transformed when they are read."""

    def __init__(self, buffer: Buffer, transform: FrameTransform) -> None:
        self.buffer, self.transform = buffer, transform
        frame = self._read_frames(np.arange(1))[0]
        self.layout = replace(buffer.layout, observation=np.dtype((frame.dtype, frame.shape)))

    @property
    def steps(self) -> np.ndarray:
        return self.buffer.steps

    def _read_frames(self, indices: np.ndarray) -> np.ndarray:
        return self.transform(self.buffer.frames(indices), indices)


class PairTargets(TargetPolicy):
    """Two of the variables on every step."""

    def __init__(self, variable_count: int, seed: int) -> None:
        super().__init__(seed)
        self.variable_count = variable_count

    def _draw(self, n: int) -> np.ndarray:
        return self._rng.random((n, self.variable_count)).argsort(1) < 2


@dataclass(frozen=True)
class Case:
    """One run. `seed` determines the causal model, the recording and the training.

    Attributes:
        row: The label of its table row.
        env: A key of `ENV_IDS`, or `published` for the authors' Pinball trajectory.
    """

    row: str
    env: str
    seed: int
    options: dict[str, Any] = field(default_factory=dict)
    transform: FrameTransform | None = None


def list_cases(first_seed: int) -> list[Case]:
    """Return the cases, with consecutive seeds from `first_seed`."""
    cases: list[Case] = []

    def add_case(
        row: str, env: str = "voronoi", transform: FrameTransform | None = None, **options: Any
    ) -> None:
        cases.append(Case(row, env, first_seed + len(cases), options, transform))

    graphs = "random", "chain", "full"
    for variables in (4, 4, 6, 9):
        for graph in graphs:
            add_case(f"Voronoi {variables}", variables=variables, graph=graph)
    for _ in range(2):
        add_case("Voronoi 6, noisy targets", target_noise=0.1)
        add_case("Voronoi 6, no instantaneous edges", graph="none")
    for _ in range(3):
        add_case("Voronoi 6, no temporal edges", temporal_graph="none")
        add_case("Voronoi 16", variables=16, size=48)
        add_case("Pinball", "pinball")
        add_case("Pinball, the authors' trajectory", "published")
    for frames in (5_000, 15_000, 50_000):
        for _ in range(3):
            add_case(f"Voronoi 6, {frames:,} frames", frames=frames)
    for name, env, count, size in (
        ("Voronoi 6", "voronoi", 6, (28, 52)),
        ("Pinball", "pinball", 5, (56, 80)),
    ):
        add_case(
            f"{name}, turned, channels reversed, {size[0]} × {size[1]}",
            env,
            rotate_frames,
            size=size,
        )
        add_case(f"{name}, pixel noise of sd 5", env, observation_noise=5)
        add_case(f"{name}, an extra wandering spot", env, add_distractor)
        add_case(f"{name}, grouped targets", env, policy="grouped")
        add_case(
            f"{name}, one target on every step", env, policy=SingleTargets(count, 1.0, first_seed)
        )
    add_case("Voronoi 6, independent targets", policy="independent")
    add_case("Voronoi 6, two targets on every step", policy=PairTargets(6, first_seed))
    add_case("Voronoi 7, one never targeted", variables=7, never_targeted=("c6",))
    return cases
