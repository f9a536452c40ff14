"""Saved models and learners: what they disclose, what they reject, and how they fail."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pandas
import pytest
from scipy.spatial.distance import cdist

import icitris_envs
import icitris_learn
from icitris_learn import DataError, OnlineLearner, WorldModel

FIXTURE_DIRECTORY = Path(__file__).with_name("stored-v1")
QUICK_OPTIONS = {"effort": 0.01, "progress": False}


@pytest.fixture
def sensor_data():
    return tuple(np.load(FIXTURE_DIRECTORY / "run-data.npz").values())


@pytest.mark.training
@pytest.mark.parametrize("source", ["fit", "version 1"])
def test_saved_model_holds_no_training_rows(source, sensor_data, tmp_path):
    if source == "fit":
        model = icitris_learn.fit(sensor_data, **QUICK_OPTIONS)
    else:
        model = icitris_learn.load(FIXTURE_DIRECTORY / "run")
    model.save(tmp_path)
    saved = icitris_learn.load(tmp_path)
    latents = saved.encode(sensor_data[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "model.safetensors"]
    for rows in (saved.dynamics.states, saved.dynamics.interventions):
        assert cdist(rows, latents).min() > 1e-3
    starts = WorldModel(saved).starts()
    assert starts.std(0).min() > 0.6 and abs(starts.mean(0)).max() < 0.4


def edit_module(index, **changes):
    def edit(description):
        description["transforms"][index]["config"] |= changes

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"assignment": [0, 99]}, "assignment"),
        ({"assignment": [0.5, 1]}, "assignment"),
        ({"stack": 0}, "stack"),
        ({"stack": 2}, "stack"),
        ({"variable_names": ["a", "a"]}, "repeated"),
        ({"variable_names": ["a", 1]}, "string"),
        ({"variable_names": ["a", "b", "c"]}, "graph"),
        ({"observation_names": ["a"]}, "observation_names"),
        ({"observation_shape": [10**6, 10**6, 3]}, "not supported"),
        ({"observation_shape": [-16, -16, 3]}, "observation_shape"),
        ({"observation_shape": [8, 8, 3]}, "invalid"),
        ({"observation_dtype": "object"}, "plain numbers"),
        ({"instant_strengths": [[0, 1], [1, 0]]}, "cycle"),
        ({"temporal_strengths": [[0, -1], [0, 0]]}, "negative"),
        ({"shared_depth": 0}, "shared_depth"),
        ({"peak_range": [9, 1]}, "peak_range"),
        ({"transforms": []}, "weight"),
        ({"dynamics": 3}, "invalid"),
        (edit_module(0, channels=10**5), "another shape"),
        (edit_module(1, blocks=10**9), "too large"),
        (lambda stored: stored["dynamics"]["config"].update(assignment=[0, 10**9]), "skips"),
        (lambda stored: stored["dynamics"]["config"].update(targeted=[True]), "another model"),
    ],
)
def test_load_rejects_an_invalid_description(edit, message, tmp_path):
    model = icitris_learn.load(FIXTURE_DIRECTORY / "paper")
    model.save(tmp_path)
    description = json.loads((tmp_path / "model.json").read_text())
    if callable(edit):
        edit(description)
    else:
        description |= edit
        if "assignment" in edit:
            description["assignment"] += [0] * (len(model.assignment) - 2)
    (tmp_path / "model.json").write_text(json.dumps(description))
    with pytest.raises(DataError, match=message):
        icitris_learn.load(tmp_path)


@pytest.mark.parametrize("failing_write", range(4))
@pytest.mark.parametrize("exists", [False, True])
def test_failed_save_can_be_retried(failing_write, exists, tmp_path, monkeypatch):
    model, directory = (
        icitris_learn.load(FIXTURE_DIRECTORY / "run"),
        tmp_path if exists else tmp_path / "new",
    )
    replace_file, targets = Path.replace, []

    def replace_or_fail(path, target):
        targets.append(target)
        if len(targets) > failing_write:
            raise OSError(28, "No space left on device")
        return replace_file(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", replace_or_fail)
        model.save(directory, evidence=True)
    model.save(directory, evidence=True)
    assert icitris_learn.load(directory).evidence.sample == model.evidence.sample


def test_learner_does_not_overwrite_the_state_of_another(sensor_data, tmp_path):
    path, (observations, targets) = tmp_path / "learner", sensor_data
    OnlineLearner((3,), ["a", "b"]).save(path)
    first, second = OnlineLearner.load(path), OnlineLearner.load(path)
    for _ in range(2):
        first.observe(observations[:50], observations[1:51], targets[:50])
        first.save(path)
    with pytest.raises(DataError, match="has changed since"):
        second.save(path)
    assert OnlineLearner.load(path).seen == 100
    second.save(path, overwrite=True)
    with pytest.raises(DataError, match="has changed since"):
        first.save(path)


@pytest.mark.training
def test_resume_and_restarts_reject_any_changed_row(sensor_data, tmp_path):
    icitris_learn.fit(sensor_data, out=tmp_path, **QUICK_OPTIONS)
    for row in (7, 550):  # a training row and a held-out row
        observations = sensor_data[0].copy()
        observations[row, 0] += 0.01
        with pytest.raises(DataError, match="other data"):
            icitris_learn.fit(
                (observations, sensor_data[1]), out=tmp_path, resume=True, **QUICK_OPTIONS
            )
        with pytest.raises(DataError, match="exactly the data"):
            icitris_learn.judge(tmp_path, (observations, sensor_data[1]), restarts=1)
    assert icitris_learn.fit(sensor_data, out=tmp_path, resume=True, **QUICK_OPTIONS).evidence


def record_steps(directory, targets):
    env = gymnasium.make("icitris_envs:Voronoi-v0", variables=2, size=16)
    with icitris_envs.RecordTransitions(env, directory, append=True) as env:
        env.reset(seed=0)
        for row in targets:
            env.step(row)
    return directory


def test_follow_identifies_a_recording_by_its_content(tmp_path):
    learner = OnlineLearner((16, 16, 3), ["c0", "c1"])
    targets = icitris_envs.SingleTargets(2, seed=0).sample(60)
    assert learner.follow(record_steps(tmp_path / "a", targets)) == 60
    moved = (tmp_path / "a").move(tmp_path / "moved")
    copied = moved.copy(tmp_path / "copied")
    assert learner.follow(moved) == learner.follow(copied) == 0
    assert learner.follow(record_steps(moved, targets[:10])) == 10
    assert learner.follow(record_steps(copied, targets[5:25])) == 20
    targets[30] ^= True  # another recording in the first directory, with the same first transition
    assert learner.follow(record_steps(tmp_path / "a", targets)) == 60


def test_encode_matches_named_columns(sensor_data):
    model = replace(
        icitris_learn.load(FIXTURE_DIRECTORY / "run"), observation_names=("a", "b", "c")
    )
    rows = sensor_data[0][:5]
    table = pandas.DataFrame(rows, columns=["a", "b", "c"]).assign(note="text")
    table = table[["c", "note", "a", "b"]]
    for named in (table, table.to_dict("list"), table.to_records(), pandas.DataFrame(rows)):
        np.testing.assert_array_equal(model.encode(named), model.encode(rows))
    with pytest.raises(DataError, match=r"lack the columns \['b'\]"):
        model.encode(table.rename(columns={"b": "d"}))


def test_encode_rejects_images_on_another_scale():
    model, frames = (
        icitris_learn.load(FIXTURE_DIRECTORY / "wide"),
        np.load(FIXTURE_DIRECTORY / "wide.npz")["frames"],
    )
    for rescaled in (frames / 255, frames / 127.5 - 1, frames.astype(np.uint16) * 257):
        with pytest.raises(DataError, match="on that scale"):
            model.encode(rescaled)
    np.testing.assert_allclose(model.encode(frames.astype(float)), model.encode(frames), atol=1e-4)
    assert np.isfinite(model.encode(frames // 200)).all()  # a dark frame of the training dtype


@pytest.mark.training
def test_model_of_unit_floats_rejects_bytes(voronoi, tmp_path):
    buffer = icitris_envs.open_buffer(voronoi)
    frames = buffer.frames(slice(801))
    icitris_learn.fit((frames / 255, buffer.targets()[:800]), **QUICK_OPTIONS).save(tmp_path)
    with pytest.raises(DataError, match=r"uint8 up to \d+, but .* float\d+ images"):
        icitris_learn.load(tmp_path).encode(frames)
