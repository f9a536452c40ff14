import colorsys
import itertools
import json

import gymnasium
import numpy as np
import pytest

from icitris_envs import ENV_IDS, InputError
from icitris_envs.voronoi import kernels
from icitris_envs.voronoi.graphs import (
    get_causal_order,
    sample_instant_graph,
    sample_temporal_graph,
)
from icitris_envs.voronoi.render import build_canvas, sample_sites

LIMIT = 7 * np.pi / 8


def make_env(**options):
    return gymnasium.make(ENV_IDS["voronoi"], **options).unwrapped


def make_vec(env_count, **options):
    return gymnasium.make_vec(ENV_IDS["voronoi"], env_count, observation="factors", **options)


def unsquash(factors):
    return 2 * np.arctanh(factors / LIMIT)


def apply_layer(inputs, layer):
    return inputs.astype(float) @ layer[:-1] + layer[-1]


@pytest.mark.parametrize(
    ("kind", "edges"), [("chain", 5), ("full", 15), ("none", 0), ("random", 7.5)]
)
def test_instant_graphs_are_acyclic_with_expected_edge_counts(kind, edges):
    graphs = [sample_instant_graph(kind, 6, np.random.default_rng(seed)) for seed in range(200)]
    assert np.sum(graphs) / 200 == pytest.approx(edges, abs=0.4)
    assert np.sum(np.tril(graphs)) / 200 == pytest.approx(edges / 2, abs=0.5)
    for graph in graphs:
        order = get_causal_order(graph)
        assert not np.tril(graph[np.ix_(order, order)]).any()


def test_every_variable_has_a_temporal_parent():
    graphs = np.array(
        [sample_temporal_graph("random", 6, np.random.default_rng(s)) for s in range(200)]
    )
    assert graphs.any(axis=1).all()
    assert graphs.mean() == pytest.approx(0.25 / (1 - 0.75**6), abs=0.015)


@pytest.mark.parametrize(
    "options",
    [
        {"variables": 1},
        {"variables": 6.0},
        {"graph": "tree"},
        {"graph": [[0, 1], [1, 0]]},
        {"graph": [[0, 2], [0, 0]]},
        {"graph": [[0, 1], [0]]},
        {"graph": np.zeros((3, 3)), "variables": 4},
        {"temporal_graph": np.eye(2), "graph": np.zeros((3, 3))},
        {"world_seed": -1},
        {"noise_scale": -0.1},
    ],
)
def test_invalid_option_is_named_in_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make_env(**options)


def test_world_depends_only_on_world_seed():
    default_env, other, ablated = make_env(), make_env(world_seed=1), make_env(graph="none")
    factors = default_env.sample_independent_factors(4, np.random.default_rng(0))
    frames = default_env.render_factors(factors)
    default_env.reset(seed=5)
    assert np.array_equal(default_env.render_factors(factors), frames)
    assert not np.array_equal(other.render_factors(factors), frames)
    assert not np.array_equal(other.instant_graph, default_env.instant_graph)
    assert np.array_equal(ablated.temporal_graph, default_env.temporal_graph)


@pytest.mark.parametrize("world_seed", [0, 1])
def test_factor_statistics_match_publication(world_seed):
    envs = make_vec(100, world_seed=world_seed)
    envs.reset(seed=0)
    policy = envs.default_policy(0)
    factors = np.concatenate([envs.step(policy.sample(100))[0] for _ in range(100)])
    assert factors.std(axis=0) == pytest.approx([1.05] * 6, abs=0.2)
    assert factors.std() == pytest.approx(1.05, abs=0.08)
    assert np.abs(factors.mean(axis=0)).max() < 0.35


def test_roots_children_and_interventions_match_distributions(step_from):
    envs = make_vec(4000, graph=[[0, 1], [0, 0]], temporal_graph="none", noise_scale=0.2)
    observational, intervened, fixed = (
        unsquash(step_from(envs, [0, 0], action)[0])
        for action in (np.zeros((4000, 2)), np.ones((4000, 2)), envs.do(c0=1.0))
    )
    assert [observational[:, 0].mean(), observational[:, 0].std()] == pytest.approx(
        [0.6, 1], abs=0.04
    )
    assert intervened.mean(axis=0) == pytest.approx([-0.6, 0], abs=0.04)
    assert intervened.std(axis=0) == pytest.approx([0.75, 0.75], abs=0.03)
    assert fixed[:, 0] == pytest.approx(unsquash(1.0)) and fixed[:, 1].std() == pytest.approx(
        0.2, abs=0.01
    )


def test_mechanism_kernel_matches_numpy(step_from):
    envs = make_vec(50, variables=5, noise_scale=0)
    past = envs.sample_independent_factors(50, np.random.default_rng(0))
    new, _ = step_from(envs, past, np.zeros((50, 5)))
    mechanisms = envs.simulator.world.mechanisms
    for k in range(5):
        values = np.hstack([past, unsquash(new)])
        for layers in (mechanisms.first, mechanisms.second):
            values = apply_layer(values, layers[k])
            values = np.where(values > 0, values, 0.1 * values)
        assert unsquash(new[:, k]) == pytest.approx(
            apply_layer(values, mechanisms.last[k])[:, 0], abs=1e-3
        )


def test_flow_kernel_is_inverted_by_numpy():
    env = make_env()
    flow, factors = env.simulator.world.flow, env.sample_independent_factors(200, 0)

    def compute_offsets(points, stage):
        for layers in (flow.first, flow.second):
            points = apply_layer(points, layers[stage])
            points = points / (1 + np.exp(-points))
        return apply_layer(points, flow.last[stage])

    points = unsquash(kernels.compute_hue_angles(factors, *flow).astype(float))
    for stage in (2, 1, 0):
        points = (points - flow.affine[stage, -1]) @ np.linalg.inv(flow.affine[stage, :-1])
        shifted = points
        for _ in range(6 if stage else 0):  # each iteration fixes one more dimension
            points = shifted - compute_offsets(points, stage - 1)
    assert LIMIT * np.tanh(points) == pytest.approx(factors, abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"variables": 2}, {"variables": 16, "size": (48, 64)}])
def test_each_cell_shows_its_hue(options):
    env = make_env(**options)
    world, factors = env.simulator.world, env.sample_independent_factors(100, 0)
    angles, frames = kernels.compute_hue_angles(factors, *world.flow), env.render_factors(factors)
    assert angles.std() == pytest.approx(1.1, abs=0.25)
    for (x, y), cell in zip(world.sites, angles.T, strict=True):
        actual = frames[:, int((1 - y / 32) * frames.shape[1]), int(x / 32 * frames.shape[2])]
        expected = [colorsys.hsv_to_rgb(angle / (2 * np.pi) % 1, 1, 255) for angle in cell]
        assert np.abs(actual - np.array(expected)).max() < 0.51


def test_sites_are_spread_and_outlines_darken_a_sixth_of_the_pixels():
    for count, (low, high) in {4: (10, 24), 6: (8, 11), 9: (5.3, 8)}.items():
        sites = sample_sites(count, np.random.default_rng(0))
        assert sites.min() >= 4 and sites.max() <= 28
        assert low <= min(np.linalg.norm(a - b) for a, b in itertools.combinations(sites, 2)) < high
    frame = make_env().render_factors(np.zeros((1, 6)))[0]
    assert (frame.max(axis=2) < 250).mean() == pytest.approx(0.17, abs=0.04)


def test_frames_match_published_data(shared_data):
    directory = shared_data / "published" / "voronoi"
    cells = json.loads((directory / "settings.json").read_text())["voronoi"]
    # The sites are not stored. Two neighbors are mirror images across the edge that they share.
    corners = [{tuple(cells["vertices"][v]) for v in region} for region in cells["regions"]]
    equations, constants = [], []
    for i, j in itertools.combinations(range(6), 2):
        if len(shared := np.array(list(corners[i] & corners[j]))) == 2:
            along = (shared[1] - shared[0]) / np.linalg.norm(shared[1] - shared[0])
            across = along[::-1] * [1, -1]
            one, other = np.eye(6)[[i, j]]
            equations += [np.kron(one - other, along), np.kron(one + other, across)]
            constants += [0, 2 * across @ shared[0]]
    sites = np.linalg.lstsq(equations, constants)[0].reshape(6, 2)
    published = np.load(directory / "train.npz")["images"]
    colors = published[:, (32 - sites[:, 1]).astype(int), sites[:, 0].astype(int)] / 255
    hues = np.array([[colorsys.rgb_to_hsv(*rgb)[0] for rgb in row] for row in colors])
    angles = ((hues + 0.5) % 1 - 0.5) * 2 * np.pi
    rendered = kernels.render_cells(angles.astype(np.float32), *build_canvas(sites, 32, 32))
    error = np.abs(rendered.reshape(published.shape).astype(int) - published)
    assert error.mean() < 0.3 and error.max() <= 8


def test_goal_is_rewarded_only_when_untargeted(step_from):
    envs = make_vec(200, graph=[[0, 1], [0, 0]], temporal_graph="none", noise_scale=0.2)
    assert envs.simulator.goal == 1
    mean_rewards = []
    for value in np.linspace(-2.5, 2.5, 7):
        factors, rewards = step_from(envs, [0, 0], envs.do(c0=value))
        assert np.array_equal(rewards, factors[:, 1].clip(0))
        mean_rewards.append(rewards.mean())
    assert min(mean_rewards) < 0.1 and max(mean_rewards) > 0.5
    assert not step_from(envs, [0, 0], envs.do(c1=2.5))[1].any()
    assert make_env(goal="c3").simulator.goal == 3
