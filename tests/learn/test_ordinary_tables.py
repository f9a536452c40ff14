"""Small tables with a known graph: a → b within a step, and each variable's own past."""

import numpy as np
import pytest

import icitris_learn
from icitris_learn.api import create_dataset
from icitris_learn.config import TrainingConfig
from icitris_learn.outliers import drop_outliers, find_outliers
from icitris_learn.training.linear import fit_linear_representation
from icitris_learn.training.loop import TrainingContext

ROW_COUNT = 6000


def simulate_table(has_binary_cause=False):
    rng = np.random.default_rng(0)
    targets, state = rng.random((ROW_COUNT, 3)) < 0.15, np.ones((ROW_COUNT, 3))
    for t, (noise, resampled) in enumerate(rng.normal(size=(ROW_COUNT - 1, 2, 3)), 1):
        state[t] = np.where(targets[t], resampled, [0.8, 0.5, 0.8] * state[t - 1] + 0.3 * noise)
        if has_binary_cause:
            state[t, 0] = np.sign(
                resampled[0] if targets[t, 0] else state[t - 1, 0] * (1.9 - noise[0])
            )
        state[t, 1] += 0 if targets[t, 1] else 0.6 * state[t, 0]
    return state @ rng.normal(size=(3, 6)) + 0.01 * rng.normal(size=(ROW_COUNT, 6)), targets


def create_table_dataset(sensors, targets):
    return create_dataset(icitris_learn.from_arrays(sensors, targets))


@pytest.mark.training
def test_binary_cause_unrelated_columns_and_outliers_give_the_true_graphs(tmp_path):
    sensors, targets = simulate_table(has_binary_cause=True)
    switch = np.cumsum(np.random.default_rng(1).random(ROW_COUNT) < 0.02) % 2
    steps = np.arange(ROW_COUNT)
    sensors = np.column_stack([sensors, switch, steps % 24, np.sin(steps / 8)])
    sensors[[50, 1500, 4321], [0, 2, 7]] = 80, -45, 700
    model = icitris_learn.fit((sensors, targets), out=tmp_path, effort=0.4, progress=False)
    assert np.argwhere(model.instant_graph).tolist() == [[0, 1]]
    np.testing.assert_array_equal(model.temporal_graph, np.eye(3))
    rows = sensors[100:200]
    np.testing.assert_allclose(model.decode(model.encode(rows)), rows, atol=0.1)


@pytest.mark.training
@pytest.mark.parametrize("columns", [slice(3), slice(6)])
def test_linear_initialization_rejects_a_nonlinear_mixture(columns):
    sensors, targets = simulate_table()
    dataset = create_table_dataset(np.tanh(sensors[:, columns] + 1), targets)
    context = TrainingContext.create(step_multiplier=0.2)
    sampler = dataset.create_sampler(dataset.targeted, context.device)
    assert fit_linear_representation(dataset, sampler, TrainingConfig(), context) is None


def test_outliers_are_extreme_or_contradict_the_other_sensors():
    sensors, targets = simulate_table()
    assert not find_outliers(create_table_dataset(sensors, targets)).any()
    sensors[100, 1] = 1e12
    sensors[200, 4] -= np.sign(sensors[200, 4]) * sensors[:, 4].std()
    dataset = create_table_dataset(sensors, targets)
    assert np.flatnonzero(find_outliers(dataset)).tolist() == [100, 200]
    assert len(drop_outliers(dataset).targets) == ROW_COUNT - 1 - 4


def test_rare_indicators_and_extreme_effects_of_a_rare_target_are_no_outliers():
    sensors, targets = simulate_table()
    targets[:, 2] = np.arange(ROW_COUNT) % 150 == 7
    sensors[targets[:, 2], 0] = 500
    alarm = np.arange(ROW_COUNT) % 500 == 3
    assert not find_outliers(create_table_dataset(np.c_[sensors, alarm], targets)).any()
