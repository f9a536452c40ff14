"""The Instantaneous Temporal Causal3DIdent benchmark of Lippe et al. (2022)."""

import math
from typing import cast

import numpy as np

from icitris_envs.causal3d import mechanisms
from icitris_envs.causal3d.config import Causal3DConfig
from icitris_envs.causal3d.meshes import Mesh
from icitris_envs.causal3d.render import Renderer
from icitris_envs.causal3d.shapes import get_built_in_shapes
from icitris_envs.causal3d.system import CAUSAL3D_SYSTEM, POS, POSITION_LIMIT, SHAPE_COUNT
from icitris_envs.policies import IndependentTargets, Seed, TargetPolicy
from icitris_envs.simulator import Factors, Floats, Frames, Simulator, Targets

TARGET_RATE = 0.1
_FACTOR_VARIABLES = np.array([factor.variable for factor in CAUSAL3D_SYSTEM.factors])


class Causal3DSimulator(Simulator):
    """An object's shape, hue, rotation and position, a spotlight's angle and hue, a floor's hue.

    The reward is the positive part of the object's height, and 0 on a step that intervenes on its
    position. The height follows the rotation, which follows the floor's hue.
    """

    config_class = Causal3DConfig
    channels = 3
    system = CAUSAL3D_SYSTEM
    noise_shape = mechanisms.UNIFORM_COUNT, mechanisms.NORMAL_COUNT

    def __init__(self, config: Causal3DConfig) -> None:
        super().__init__(config)
        columns = [
            *[(-POSITION_LIMIT, POSITION_LIMIT)] * 3,
            *[(0, math.tau)] * 6,
            (0, SHAPE_COUNT - 1),
        ]
        self.factor_range = self.value_range = np.array(columns, np.float32).T.copy()
        meshes = cast(tuple[Mesh, ...] | None, config.meshes) or get_built_in_shapes()
        self._renderer = Renderer(meshes, *config.frame_size)

    def sample_independent(self, n: int, rng: np.random.Generator) -> Factors:
        low, high = self.factor_range
        factors = rng.uniform(low, np.nextafter(high, low), (n, len(low)))  # 2π itself is excluded
        factors[:, mechanisms.SHAPE] = rng.integers(SHAPE_COUNT, size=n)
        return factors.astype(np.float32)

    def default_policy(self, seed: Seed) -> TargetPolicy:
        return IndependentTargets(len(self.system.variable_names), TARGET_RATE, seed)

    def advance(
        self, factors: Factors, targets: Targets, values: Factors | None, noise: Floats
    ) -> Floats:
        targeted = targets.take(_FACTOR_VARIABLES, axis=1)
        mechanisms.advance(factors, targeted, values, noise, self.config.softness, POSITION_LIMIT)
        return np.maximum(factors[:, mechanisms.Z], 0, dtype=float) * ~targets[:, POS]

    def draw(self, factors: Factors) -> Frames:
        return self._renderer.draw(factors)
