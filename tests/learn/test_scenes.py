"""The scene generator, its renderers, the scorer and the benchmark suite."""

import json
from dataclasses import replace
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
from scipy.stats import norm

from icitris_learn import DataError
from icitris_learn.benchmark.scenes.generator import Scene, Variable, sample_dataset, sample_graphs
from icitris_learn.benchmark.scenes.held_out import HELD_OUT_SCENES
from icitris_learn.benchmark.scenes.scoring import compute_shd, score_model
from icitris_learn.benchmark.scenes.suite import SCENES
from icitris_learn.cli.main import main

IDENTITY_SCENE = Scene(
    (Variable("a"), Variable("b"), Variable("c"), Variable("distractor", targeted=False)),
    lambda **values: np.array([*values.values()]),
)


@pytest.mark.parametrize("name", SCENES)
def test_every_dimension_and_class_changes_the_observation(name):
    scene = SCENES[name]

    def list_values(variable):
        if variable.kind == "categorical":
            return [*range(variable.size)]
        if variable.size == 1:
            return [-0.9, -0.6, -0.3, 0.0, 0.3, 0.6, 0.9]
        return [[0.0] * variable.size, *(0.3 * np.eye(variable.size)).tolist()]

    defaults = {variable.name: list_values(variable)[0] for variable in scene.variables}
    for variable in scene.variables:
        values = list_values(variable)
        frames = {scene.render(**defaults | {variable.name: value}).tobytes() for value in values}
        assert len(frames) == len(values), variable.name


@pytest.mark.parametrize("name", HELD_OUT_SCENES)
def test_held_out_mechanism_is_applied_and_depends_on_the_parents(name):
    scene = replace(HELD_OUT_SCENES[name], render=lambda **_: np.zeros(1))
    actual, default = (
        sample_dataset(each, 0, 2000, 1, 20) for each in (scene, replace(scene, mechanism=None))
    )
    assert not np.array_equal(actual.true_factors, default.true_factors)
    for variable in scene.variables:
        previous, rng = np.zeros((2000, variable.dimension)), np.random.default_rng(0)
        low, high = (
            scene.mechanism(variable, previous, np.full((2000, 1), parent_input), 0.7, rng).mean()
            for parent_input in (-0.3, 0.3)
        )
        assert high - low > 0.15, variable.name


def test_seed_determines_the_dataset():
    first, same, other = (sample_dataset(SCENES["dials"], seed, 250, 10) for seed in (0, 0, 1))
    np.testing.assert_equal(vars(first), vars(same))
    assert first.observations.shape == (250, 64, 64, 3) and first.targets.shape == (250, 6)
    assert not np.array_equal(first.observations, other.observations)


def test_seed_0_gives_the_data_of_the_documented_results():
    dataset = sample_dataset(SCENES["sensors"], 0, 400, 10)
    assert dataset.targets.sum(0).tolist() == [42, 41, 30, 33, 32, 29]
    np.testing.assert_allclose(
        dataset.observations[-1, :3], [0.00316, -0.42079, -0.2555], atol=1e-4
    )


def test_graphs_are_acyclic_and_isolate_distractors():
    for seed in range(50):
        instant, temporal = sample_graphs(IDENTITY_SCENE.variables, np.random.default_rng(seed))
        assert instant.any() and nx.is_directed_acyclic_graph(nx.DiGraph(instant))
        assert nx.is_isolate(nx.DiGraph((instant | temporal) & ~np.eye(4, dtype=bool)), 3)


@pytest.mark.parametrize("seed", range(3))
def test_linear_regression_recovers_the_graphs_and_perfect_interventions(seed):
    dataset = sample_dataset(IDENTITY_SCENE, seed, 100_000, 10)
    np.testing.assert_array_equal(dataset.observations[:, :3], dataset.true_factors)
    states = norm.ppf((dataset.true_factors + 1) / 2)
    influences = np.tanh(1.3 * states)
    rows = np.flatnonzero(np.diff(dataset.episodes) == 0) + 1
    for child in range(3):
        is_child = np.arange(3) == child
        excluded = [child, *nx.descendants(nx.DiGraph(dataset.instant_graph), child)]
        current = influences * ~np.isin(np.arange(3), excluded)
        inputs = np.hstack([current[rows], np.where(is_child, states, influences)[rows - 1]])
        parents = np.append(dataset.instant_graph[:, child], dataset.temporal_graph[:, child])
        for is_targeted in (False, True):
            mask = dataset.targets[rows, child] == is_targeted
            weights = np.linalg.lstsq(inputs[mask], states[rows[mask], child])[0]
            np.testing.assert_array_equal(abs(weights) > 0.12, parents & (not is_targeted))


def test_scene_with_one_targeted_variable_is_rejected():
    with pytest.raises(DataError, match="at least 2 targeted"):
        replace(IDENTITY_SCENE, variables=IDENTITY_SCENE.variables[2:])


def test_shd_counts_missing_extra_and_reversed_edges_once():
    expected = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0]], bool)
    assert compute_shd(expected, expected) == 0
    assert compute_shd(expected.T, expected) == 2
    assert compute_shd(expected | expected.T, expected) == 2
    assert compute_shd(np.eye(3, dtype=bool), expected) == 5


def test_scores_equal_the_analytic_values_after_matching():
    dataset = sample_dataset(IDENTITY_SCENE, 0, 200)
    order = [1, 2, 0]
    model = SimpleNamespace(  # blocks: b, c, and a + b, which explains half of each
        encode=lambda x: np.stack([x[:, 1], x[:, 2], x[:, 0] + x[:, 1], x[:, 0]], 1),
        assignment=np.array([0, 1, 2, -1]),
        instant_graph=dataset.instant_graph[np.ix_(order, order)],
        temporal_graph=np.zeros((3, 3), bool),
    )
    scores = score_model(model, dataset, match_blocks=True)
    assert scores["r2_per_variable"] == pytest.approx([0.5, 1, 1], abs=0.04)
    assert scores["leak_per_variable"] == pytest.approx([0.5, 0, 0], abs=0.04)
    assert (scores["r2_diag"], scores["r2_sep"]) == pytest.approx((2.5 / 3, 0.5 / 3), abs=0.02)
    assert (scores["shd_instant"], scores["shd_temporal"]) == (0, dataset.temporal_graph.sum())


@pytest.mark.training
def test_suite_records_a_failure_and_resumes(tmp_path, monkeypatch, capsys):
    arguments = "benchmark --suite scenes --settings sensors --seeds 0 --frames 2000 --effort 0.02"
    arguments = [*arguments.split(), "--out", str(tmp_path)]
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr(
        "icitris_learn.benchmark.grid.run_locally", lambda jobs, _: [(j, j()) for j in jobs]
    )
    with monkeypatch.context() as patch:
        patch.setattr("icitris_learn.fit", lambda *_, **__: 1 / 0)
        assert main(arguments) == 1
    assert "| sensors | icitris-enco | 0 | failed |" in capsys.readouterr().out
    assert main(arguments) == 0
    [record] = json.loads((tmp_path / "results.json").read_text())
    assert len(record["r2_per_variable"]) == 6 and record["fit_seconds"] > 0
    assert f"| icitris-enco | 1 of 1 runs | {record['r2_diag']:.3f} |" in capsys.readouterr().out
    monkeypatch.setattr("icitris_learn.fit", None)
    assert main(arguments) == 0
    assert main([*arguments, "--threads", "1"]) == 2
