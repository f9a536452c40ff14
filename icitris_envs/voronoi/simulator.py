"""The Voronoi benchmark of Lippe et al. (2022)."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from icitris_envs.causal import CausalSystem
from icitris_envs.policies import Seed, SingleTargets, TargetPolicy, UniformPositions
from icitris_envs.simulator import Factors, Floats, Frames, Simulator, Targets
from icitris_envs.voronoi import kernels
from icitris_envs.voronoi.config import GraphChoice, VoronoiConfig
from icitris_envs.voronoi.flow import Flow, build_flow
from icitris_envs.voronoi.graphs import sample_instant_graph, sample_temporal_graph
from icitris_envs.voronoi.mechanisms import (
    Mechanisms,
    build_mechanisms,
    sample_observational_states,
    sample_squashed_normal,
)
from icitris_envs.voronoi.positions import get_selected_groups, get_touched_cells
from icitris_envs.voronoi.render import build_canvas, sample_sites
from icitris_envs.voronoi.system import build_voronoi_system

_INTERVENTION_LIMIT = 2.7  # slightly beyond this, different values render the same frame
TEMPORAL_EDGE_PROBABILITY = 0.25
# BISCUIT's values, for position actions
POSITION_EDGE_PROBABILITY = 0.4
POSITION_INTERVENTION_STD = 0.4


class World(NamedTuple):
    """Everything that `world_seed` determines."""

    system: CausalSystem
    mechanisms: Mechanisms
    flow: Flow
    sites: np.ndarray
    group_sites: np.ndarray


@lru_cache(maxsize=16)
def build_world(
    variable_count: int,
    instant: GraphChoice,
    temporal: GraphChoice,
    noise_scale: float,
    seed: int,
    edge_probability: float,
) -> World:
    # Each component has its own generator, so ablating one does not change the others.
    instant_rng, temporal_rng, network_rng, flow_rng, site_rng = np.random.default_rng(
        [seed, variable_count]
    ).spawn(5)
    system = build_voronoi_system(
        sample_instant_graph(instant, variable_count, instant_rng)
        if isinstance(instant, str)
        else instant,
        sample_temporal_graph(temporal, variable_count, temporal_rng, edge_probability)
        if isinstance(temporal, str)
        else temporal,
    )
    graphs = system.instant_graph, system.temporal_graph
    mechanisms = build_mechanisms(*graphs, noise_scale, network_rng)
    flow = build_flow(sample_observational_states(mechanisms, noise_scale, flow_rng), flow_rng)
    sites = sample_sites(variable_count, site_rng)
    return World(
        system, mechanisms, flow, sites, sample_sites(variable_count.bit_length(), site_rng)
    )


class VoronoiSimulator(Simulator):
    """K variables with random mechanisms, seen through a random flow as the hues of K cells.

    The reward is the positive part of the goal variable, and 0 on a step that intervenes on it.

    Attributes:
        goal: The index of the rewarded variable.
    """

    config_class = VoronoiConfig
    channels = 3

    def __init__(self, config: VoronoiConfig) -> None:
        super().__init__(config)
        variable_count = len(config.variable_names)
        assert config.noise_scale is not None  # the config has resolved the default
        self.world = build_world(
            variable_count,
            config.graph,
            config.temporal_graph,
            config.noise_scale,
            config.world_seed,
            POSITION_EDGE_PROBABILITY if config.has_position_actions else TEMPORAL_EDGE_PROBABILITY,
        )
        self.system = self.world.system
        self.noise_shape = 0, 2 * variable_count
        self.factor_range = np.outer([-1, 1], [kernels.LIMIT] * variable_count).astype(np.float32)
        self.value_range = self.factor_range.clip(-_INTERVENTION_LIMIT, _INTERVENTION_LIMIT)
        self.goal = config.goal if isinstance(config.goal, int) else self._select_default_goal()
        self._canvas = build_canvas(self.world.sites, *config.frame_size)
        self._kernel_arguments = (
            *self.world.mechanisms,
            config.noise_scale,
            config.softness,
            self.goal,
        )

    def sample_independent(self, n: int, rng: np.random.Generator) -> Factors:
        return sample_squashed_normal((n, len(self.system.factors)), rng)

    def default_policy(self, seed: Seed) -> TargetPolicy:
        if self.config.has_position_actions:
            return UniformPositions(seed)
        return SingleTargets(len(self.system.variable_names), seed=seed)

    def get_position_targets(self, positions: Floats) -> Targets:
        if self.config.actions == "position":
            return get_touched_cells(positions, self.world.sites, self.config.frame_size)
        return get_selected_groups(positions, self.world.group_sites, len(self.world.sites))

    def advance(
        self, factors: Factors, targets: Targets, values: Factors | None, noise: Floats
    ) -> Floats:
        if self.config.has_position_actions:
            stds = [1, POSITION_INTERVENTION_STD / kernels.INTERVENTION_STD]
            noise = noise * np.repeat(stds, factors.shape[1])
        return kernels.advance(factors, targets, values, noise, *self._kernel_arguments)

    def draw(self, factors: Factors) -> Frames:
        angles = kernels.compute_hue_angles(factors, *self.world.flow)
        return kernels.render_cells(angles, *self._canvas).reshape(-1, *self.frame_shape)

    def _select_default_goal(self) -> int:
        adjacency = self.system.instant_graph | self.system.temporal_graph
        return int((adjacency.sum(axis=0) - adjacency.diagonal()).argmax())
