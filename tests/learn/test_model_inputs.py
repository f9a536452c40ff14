"""Unusual arguments of a trained model, and of the functions that take one."""

import inspect
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn import DataError, OnlineLearner, WorldModel
from icitris_learn.api import open_for

ROWS = np.array([[0.5, 1, 0], [0.2, 0, 1], [0.9, 0, 1]])
TABLE = pd.DataFrame({"mode": ["Low", "high", "High."], "x": ROWS[:, 0], "do_a": [0, 1, 0]})


@pytest.fixture(scope="module")
def model():
    model = icitris_learn.load(Path(__file__).with_name("stored-v1") / "run")
    names = "x", "mode=Low", "mode=high"
    return replace(model, observation_names=names)


@pytest.mark.parametrize("value", [None, pd.NA, np.nan, 1e300, 1j, "1", [1, 2]], ids=repr)
def test_values_that_are_no_finite_numbers_are_rejected(model, value):
    with pytest.raises(DataError, match="the observations"):
        model.encode([[0.0, 1.0, value]])
    with pytest.raises(DataError, match="the latents"):
        model.decode([[*[0.0] * (len(model.assignment) - 1), value]])


def test_encode_takes_objects_and_tensors(model):
    for rows in (ROWS.astype(object), torch.tensor(ROWS, requires_grad=True)):
        np.testing.assert_array_equal(model.encode(rows), model.encode(ROWS))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "u4", "i8", "u8"])
def test_decoded_integers_saturate(model, dtype):
    model = replace(model.front_end(), observation_dtype=np.dtype(dtype))
    latents = 1e24 * np.outer([1, -1], np.ones(len(model.assignment)))
    np.testing.assert_allclose(model.decode(latents).max(0), np.iinfo(dtype).max, rtol=1e-6)


def test_encode_converts_a_text_column_to_its_indicators(model):
    np.testing.assert_array_equal(model.encode(TABLE), model.encode(ROWS))
    np.testing.assert_array_equal(model.encode(TABLE[1:]), model.encode(ROWS[1:]))
    with pytest.raises(DataError, match="'mode' is 'off' in row 2"):
        model.encode(TABLE.assign(mode=["Low", "high", "off"]))
    with pytest.raises(DataError, match=r"lack the columns \['mode=high'\]"):
        model.encode({"x": ROWS[:, 0], "mode=Low": ROWS[:, 1]})


def test_other_data_may_lack_a_category_but_not_add_one(model):
    targets = {f"do_{name}": 0 for name in model.variable_names}
    table = TABLE[["mode", "x"]].assign(**targets)
    np.testing.assert_array_equal(open_for(model, table[1:], 1).frames(slice(None)), ROWS[1:])
    with pytest.raises(DataError, match="'mode' is 'off' in row 2"):
        open_for(model, table.assign(mode=["high", "high", "off"]), 1)


def test_intervene_takes_an_empty_batch(model):
    assert WorldModel(model).intervene(ROWS[:0], 0, ROWS[:1]).shape == (0, 3)


def test_front_end_must_be_trained_on_the_same_sensors(model):
    buffer = icitris_learn.from_arrays(
        ROWS, np.eye(3), observation_names=model.observation_names[::-1]
    )
    for front_end, message in (
        (model, "in this order"),
        (replace(model, stack=3), "with stack=3"),
        (OnlineLearner((3,), ["a"]).model, "untrained"),
    ):
        with pytest.raises(DataError, match=message):
            icitris_learn.fit(buffer, front_end=front_end)


def test_arguments_of_another_kind_are_named(model):
    buffer = icitris_learn.from_arrays(ROWS, None, actions=[0, 1, 2])
    with pytest.raises(DataError, match="got str"):
        icitris_learn.evaluate("run", "data")
    with pytest.raises(DataError, match="got OnlineLearner"):
        icitris_learn.to_dot(OnlineLearner((3,), ["a"]))
    with pytest.raises(DataError, match="no targets"):
        icitris_learn.discover_graphs(np.asarray, buffer, [0, 0, 0])
    for function in (icitris_learn.evaluate, icitris_learn.score_encoder):
        with pytest.raises(icitris_envs.InputError, match="got ArrayBuffer"):
            function(model, buffer)


def test_learner_rejects_values_that_overflow_its_replay_buffer():
    learner, rows = OnlineLearner((3,), ["a"]), ROWS.astype(np.float16)
    learner.observe(rows[:-1], rows[1:], [[0], [1]])
    with pytest.raises(DataError, match="cannot hold"):
        learner.observe(ROWS[:-1], 1e6 * ROWS[1:], [[0], [1]])
    assert learner.seen == 2


def test_learner_rejects_frames_that_are_stacked_on_the_first_axis():
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 2)
    with pytest.raises(DataError, match="give stack=2"):
        OnlineLearner.from_env(env, ["a"])
    assert OnlineLearner.from_env(env.env, ["a"], stack=2).observation_shape == (8,)


@pytest.mark.parametrize("package", [icitris_envs, icitris_learn])
def test_public_functions_have_signatures(package):
    functions = filter(inspect.isfunction, (getattr(package, name) for name in package.__all__))
    assert all(inspect.signature(function).parameters for function in functions)
