"""Learning from actions: inferred targets, and an agent's own actions beside labelled ones."""

from dataclasses import replace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C

import icitris_learn
from icitris_learn import DataError, WorldModel, WorldModelEnv, from_arrays
from icitris_learn.api import create_dataset
from icitris_learn.config import TrainingConfig
from icitris_learn.diagnostics.checks.actions import check_inferred_targets, run_action_checks
from icitris_learn.diagnostics.report.actions import create_target_tables
from icitris_learn.evaluation.matching import compute_f1_scores
from icitris_learn.gym.world_env import _create_action_space
from icitris_learn.nn.actions import ActionEncoder, TargetPredictor
from icitris_learn.sb3 import RepresentationCallback
from icitris_learn.target_inference.gates import InferredTargets
from icitris_learn.target_inference.pipeline import infer_targets, label_dataset
from icitris_learn.training.actions import condition_on_actions
from icitris_learn.training.representation import Encoding

STEP_COUNT = 5000
MIXING = np.array([[1.0, 0.4, -0.3], [-0.5, 1.0, 0.3], [0.2, -0.4, 1.0]])
# Action 3 hits two variables, and actions 4 to 7 hit none.
TARGET_TABLE = np.vstack([np.eye(3), [[1, 0, 1]], np.zeros((4, 3))]).astype(bool)


def simulate_variables(targets, forces=None):
    """Return three variables, of which 0 causes 1 within a step. `forces` push variable 2."""
    noise, values = np.random.default_rng(1).normal(size=targets.shape), np.zeros(targets.shape)
    for step in range(1, len(values)):
        for index in range(3):
            mean = 0.8 * values[step - 1, index] + (index == 1) * 0.4 * values[step, 0]
            mean += forces[step] if index == 2 and forces is not None else 0
            draw = noise[step, index]
            values[step, index] = draw if targets[step, index] else mean + 0.3 * draw
    return values


@pytest.fixture(scope="module")
def table():
    actions = np.random.default_rng(0).integers(len(TARGET_TABLE), size=STEP_COUNT)
    values = simulate_variables(TARGET_TABLE[actions])
    return values, values @ MIXING, actions


@pytest.fixture(scope="module")
def model(table):
    _, sensors, actions = table
    buffer = from_arrays(sensors, None, actions=actions)
    return icitris_learn.fit(buffer, variable_count=4, effort=0.1, progress=False, on_verdicts=None)


@pytest.fixture(scope="module")
def order(model, table):
    """The model's variable for each true one."""
    return model.infer_targets(table[1][:3], [0, 1, 2]).argmax(1)


@pytest.mark.training
def test_fit_finds_the_targets_of_each_action(model, table, order, tmp_path):
    model.save(tmp_path)
    probabilities = icitris_learn.load(tmp_path).infer_targets(table[1][:8], np.arange(8))
    np.testing.assert_allclose(probabilities[:, order], TARGET_TABLE, atol=0.2)
    assert not probabilities[:, 3].any()  # `variable_count` was too large
    assert model.instant_graph[order[0], order[1]]
    with pytest.raises(DataError, match="never had the value 8"):
        model.infer_targets(table[1][:1], [8])


@pytest.mark.training
def test_the_world_model_steps_on_actions(model, table, order):
    world, latents = WorldModel(model), model.encode(table[1][:5])
    expected = world.step(latents, np.arange(4) == order[2])
    np.testing.assert_array_equal(world.step(latents, actions=2), expected)
    assert not np.allclose(world.step(latents, actions=7), expected, atol=0.1)
    env = WorldModelEnv(model)
    env.reset(seed=0)
    assert env.action_space == spaces.Discrete(8)
    assert np.mean([env.step(1)[4]["targets"][order[1]] for _ in range(20)]) > 0.7


@pytest.mark.training
def test_evaluate_matches_the_variables_and_scores_the_targets(
    model, table, order, tmp_path, monkeypatch
):
    monkeypatch.setattr("icitris_learn.evaluation.probe.STEP_COUNT", 100)
    values, sensors, actions = (array[:1500] for array in table)
    frame = pd.DataFrame(sensors, columns=["a", "b", "c"]).assign(action_button=actions)
    for index, name in enumerate("xyz"):
        frame[f"true_{name}"] = values[:, index]
        frame[f"do_{name}"] = TARGET_TABLE[actions, index].astype(int)
    frame.to_csv(tmp_path / "log.csv", index=False)
    scores = icitris_learn.evaluate(model, tmp_path / "log.csv", actions=True).as_dict()
    expected = {f"v{index}": name for index, name in zip(order, "xyz", strict=True)}
    assert scores["matches"] == expected | {"v3": None}
    assert scores["target_f1"] == 1 and scores["r2_diag"] > 0.85


@pytest.mark.training
def test_the_report_shows_which_actions_hit_which_variable(model, order):
    tables = create_target_tables(model, model.evidence)
    assert [tables[index].rates for index in order] == TARGET_TABLE.T[:, None].tolist()
    assert tables[0].columns.labels == list("01234567")


@pytest.mark.training
def test_online_rounds_keep_each_variables_index(table, monkeypatch, tmp_path):
    def infer_in_changing_order(dataset, *_):
        targets = torch.tensor(TARGET_TABLE[dataset.actions]).roll(learner.rounds, 1)
        return InferredTargets(
            targets, 8.0 * targets - 4, torch.zeros(3, dtype=bool), torch.arange(3)
        )

    monkeypatch.setattr("icitris_learn.online.rounds.infer_targets", infer_in_changing_order)
    _, sensors, actions = table
    learner = icitris_learn.OnlineLearner((3,), None, variable_count=4, effort=0.05)
    with pytest.raises(DataError, match="needs `actions`"):
        learner.observe(sensors[:-1], sensors[1:], None)
    learner.observe(sensors[:-1], sensors[1:], None, actions[1:])
    learner.save(tmp_path / "learner.safetensors")
    learner = icitris_learn.OnlineLearner.load(tmp_path / "learner.safetensors")
    for model in (learner.model, learner.update()):
        targets = model.infer_targets(sensors[:8], np.arange(8)) > 0.5
        np.testing.assert_array_equal(targets, np.pad(TARGET_TABLE, ((0, 0), (0, 1))))
    assert learner.rounds == 2


def test_the_callback_gives_actions_to_a_learner_without_targets():
    env = gymnasium.make("CartPole-v1")
    learner = icitris_learn.OnlineLearner.from_env(env, variable_count=2)
    agent = A2C("MlpPolicy", env, n_steps=20, seed=0)
    agent.learn(20, callback=RepresentationCallback(learner))
    expected = agent.rollout_buffer.actions.ravel()
    np.testing.assert_array_equal(learner.replay.create_dataset().actions, expected)


@pytest.mark.training
def test_a_force_on_every_step_is_no_intervention(context, tmp_path):
    forces = np.random.default_rng(0).uniform(-1, 1, STEP_COUNT)
    sensors = simulate_variables(np.zeros((STEP_COUNT, 3), bool), forces) @ MIXING
    dataset = create_dataset(from_arrays(sensors, None, actions=forces))
    arguments = TrainingConfig(), replace(context, step_multiplier=0.3)
    for source in (dataset, None):  # a resumed run reads the checkpoint alone
        inferred = infer_targets(source, *arguments, checkpoint_directory=tmp_path)
        assert inferred.targets.shape == (STEP_COUNT - 1, 0)
    result = check_inferred_targets(run_action_checks(dataset), label_dataset(dataset, inferred))
    assert [finding.kind for finding in result.findings] == ["no_interventions"]


@pytest.mark.training
def test_an_agents_force_enters_the_mechanisms():
    rng = np.random.default_rng(0)
    targets, forces = rng.random((3000, 3)) < 0.15, rng.uniform(-1, 1, (3000, 1))
    sensors = simulate_variables(targets, forces[:, 0]) @ MIXING
    buffer = from_arrays(sensors, targets, actions=forces)
    model = icitris_learn.fit(buffer, effort=0.24, progress=False, on_verdicts=None)
    left, right = (WorldModel(model).predict(sensors[:200], actions=[x]) for x in (-0.5, 0.5))
    change = ((right - left) @ np.linalg.inv(MIXING)).mean(0)
    np.testing.assert_allclose(change, [0, 0, 1], atol=0.25)
    assert WorldModelEnv(model).action_space == spaces.MultiBinary(3)
    edges = {(edge.cause, edge.effect): edge for edge in icitris_learn.judge(model).edges}
    assert edges["c2", "c2"].held_out_gain == pytest.approx(edges["c2", "c2"].strength, abs=0.2)
    assert WorldModelEnv(model, action="recorded").action_space.shape == (1,)


def test_actions_that_choose_the_targets_or_do_nothing_are_no_parents(table, context):
    values, sensors, actions = table
    for recorded in (actions, np.random.default_rng(2).normal(size=STEP_COUNT)):
        dataset = create_dataset(from_arrays(sensors, TARGET_TABLE[actions], actions=recorded))
        latents = Encoding((), torch.tensor(values).float()).assign_blocks(torch.arange(3))
        sampler = dataset.create_sampler(dataset.targeted, context.device)
        assert condition_on_actions(latents, dataset, sampler, context) == (sampler, None)


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(5, start=2), spaces.MultiDiscrete([3, 40]), spaces.MultiBinary(4)],
    ids=str,
)
def test_discrete_actions_get_distinct_features_and_keep_their_space(space):
    space.seed(0)
    actions = np.array([space.sample() for _ in range(500)])
    encoder = ActionEncoder.from_actions(actions)
    assert len(encoder.encode(actions, 500).unique(dim=0)) == len(np.unique(actions, axis=0))
    assert _create_action_space(*encoder.get_limits()) == space


def test_stored_action_modules_keep_their_arithmetic():
    encoder = ActionEncoder([2], "int64", [2, 0], [False, True])
    encoder.levels.copy_(torch.tensor([3.0, 7.0]))
    encoder.moments.copy_(torch.tensor([[0.0, 1.0], [1.0, 2.0]]))
    phases = 0.5 * np.array([1.2, 2.4, 4.8])
    features = encoder(torch.tensor([[7.0, 2.0]]))
    np.testing.assert_allclose(features[0], [0, 1, 0.5, *np.sin(phases), *np.cos(phases)], 1e-5)
    predictor = TargetPredictor(9, 1, [False, True]).requires_grad_(False)
    predictor.action_head.skip.weight.fill_(0.1)
    predictor.state_head.projection.weight.zero_()[9] = 2.0
    predictor.state_head.network.skip.weight[48] = 0.1  # the first square
    expected = [3 * 0.1 * (features.sum().item() + 1) - 2, 3 * 0.1 * (2 * 1.5) ** 2 - 2]
    np.testing.assert_allclose(predictor(features, torch.tensor([[1.5]]))[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("actions", "kind"),
    [
        (np.ones(3000), "constant_actions"),
        (np.r_[np.arange(2999), np.nan], "missing_actions"),
        (np.arange(900), "few_steps"),
        (np.eye(3000, 300), "large_actions"),
    ],
)
def test_check_names_the_defect_of_the_actions(table, actions, kind):
    result = icitris_learn.check(from_arrays(table[1][: len(actions)], None, actions=actions))
    assert [finding.kind for finding in result.findings] == [kind]


def test_a_variable_count_must_agree_with_given_targets(table):
    with pytest.raises(DataError, match="variable_count is 2"):
        icitris_learn.fit((table[1], TARGET_TABLE[table[2]]), variable_count=2)


def test_f1_of_a_worked_example():
    actual, expected = (
        np.array([[1, 1, 1, 0], [0, 0, 0, 0]]),
        np.array([[1, 0, 0, 1], [1, 0, 0, 0]]),
    )
    assert compute_f1_scores(actual.T > 0, expected.T > 0).tolist() == [0.4, 0]
