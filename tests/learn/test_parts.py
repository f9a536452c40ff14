"""Training with the paper's parts, and the options that a run stores."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import icitris_envs
import icitris_learn
from icitris_learn import DataError, review
from icitris_learn.causal.methods import METHODS
from icitris_learn.causal.parts import PART_NAMES, PRESETS
from icitris_learn.cli.main import main

QUICK_OPTIONS = {"effort": 0.01, "progress": False}


@pytest.fixture(scope="module")
def transitions(voronoi):
    buffer = icitris_envs.open_buffer(voronoi)
    return buffer.frames(slice(1201)), buffer.targets()[:1200]


@pytest.fixture(scope="module")
def default_model(transitions):
    return icitris_learn.fit(transitions, **QUICK_OPTIONS)


@pytest.fixture
def small_presets(monkeypatch):
    overrides = {"steps": 600, "batch_size": 16, "channels": 2}
    overrides |= {"autoencoder_steps": 400, "autoencoder_batch_size": 8}
    for name, parts in PRESETS.items():
        monkeypatch.setitem(
            PRESETS, name, replace(parts, config=replace(parts.config, **overrides))
        )


@pytest.fixture
def train_restart(monkeypatch):
    """A function that returns the model of one restart, and skips the verdicts."""
    monkeypatch.setattr(review, "add_probe", lambda evidence, *_: evidence)
    monkeypatch.setattr(review, "diagnose_model", lambda model, evidence, restarts: restarts[0])
    return lambda model, data: icitris_learn.judge(model, data, restarts=1)


def get_outputs(model, frames):
    strengths = model.instant_strengths, model.temporal_strengths
    return np.concatenate([model.encode(frames[:20]), *strengths], None).tolist()


@pytest.mark.training
@pytest.mark.parametrize("part", PART_NAMES)
def test_each_part_changes_the_model_and_round_trips(part, transitions, default_model, tmp_path):
    model = icitris_learn.fit(transitions, parts=[part], **QUICK_OPTIONS)
    model.save(tmp_path)
    loaded = icitris_learn.load(tmp_path)
    assert (
        get_outputs(loaded, transitions[0])
        == get_outputs(model, transitions[0])
        != get_outputs(default_model, transitions[0])
    )
    assert loaded.decode(loaded.encode(transitions[0][:3])).shape == (3, 16, 16, 3)
    assert (
        len(loaded.front_end().assignment) == loaded.front_end().encode(transitions[0][:1]).shape[1]
    )
    assert loaded.options["parts"] == [part]


@pytest.mark.training
@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("icitris-enco", PART_NAMES[3:]),
        ("icitris-notears", PART_NAMES[1:]),
        ("citris", PART_NAMES[2:]),
    ],
)
def test_parts_train_on_wide_features_and_with_other_methods(
    method, parts, transitions, monkeypatch
):
    monkeypatch.setattr("icitris_learn.training.features.fit_compact_autoencoder", lambda *_: None)
    model = icitris_learn.fit(transitions, method, parts=parts, **QUICK_OPTIONS)
    assert set(model.assignment) >= {0, 1, 2} and model.encode(transitions[0]).std(0).min() > 0.5


@pytest.mark.training
def test_vae_unmixes_a_nonlinear_mixture(linear_system):
    targets = icitris_envs.SingleTargets(2, seed=0).sample(6000)
    values = linear_system(np.zeros((2, 2)), 0.8 * np.eye(2), targets)[0].numpy()
    sensors = np.c_[values[:, 0], values[:, 1] + 2 * np.abs(values[:, 0])] @ [[1, 1], [-1, 2]]
    parts = "vae", "target-classifier", "mutual-information", "graph-schedule"
    model = icitris_learn.fit((sensors, targets), parts=parts, effort=0.1, progress=False)
    assert model.assignment.tolist() == [0, 1]
    latents = model.encode(sensors)
    assert np.abs(np.corrcoef(latents.T, values.T)[:2, 2:]).diagonal().min() > 0.9
    assert np.square(model.decode(latents) - sensors).mean() < 0.05 * sensors.var()


@pytest.mark.training
def test_preset_trains_and_reports_from_the_command_line(small_presets, tmp_path, monkeypatch):
    # The report computes the same verdicts, and the values of its true scores are not tested.
    monkeypatch.setattr("icitris_learn.api.diagnose_model", lambda *_: SimpleNamespace(advice=""))
    monkeypatch.setattr("icitris_learn.evaluation.probe.STEP_COUNT", 20)
    data = tmp_path / "data"
    icitris_envs.record_dataset(icitris_envs.ENV_IDS["voronoi"], data, 1200, variables=2, size=16)
    arguments = "train", data, "--out", tmp_path / "run", "--preset", "paper", "--effort", 0.01
    assert main([str(argument) for argument in arguments]) == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["preset"] == "paper"
    icitris_learn.report(tmp_path / "run", tmp_path / "page.html", data)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "joint" in page and "There are no true scores" not in page


@pytest.mark.training
def test_preset_on_large_frames_resumes_to_the_same_model(
    transitions, small_presets, tmp_path, monkeypatch
):
    data = transitions[0][:701].repeat(3, 1)[:, :, ::2], transitions[1][:700]
    options = {"preset": "paper-pinball", "effort": 0.01, "force": True}
    uninterrupted = icitris_learn.fit(data, progress=False, **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            "icitris_learn.training.pipeline.fit_paper_flow_representation", lambda *_: 1 / 0
        )
        icitris_learn.fit(data, out=tmp_path, progress=False, **options)
    with pytest.raises(DataError, match="preset paper-pinball, not none"):
        icitris_learn.fit(data, out=tmp_path, resume=True, **options | {"preset": None})
    resumed = icitris_learn.fit(data, out=tmp_path, resume=True, **options)
    assert get_outputs(resumed, data[0]) == get_outputs(uninterrupted, data[0])
    np.testing.assert_allclose(
        uninterrupted.encode(data[0][:1]), uninterrupted.encode(data[0])[:1], atol=1e-2
    )


def test_graph_learning_rate_follows_the_published_schedule():
    parts = PRESETS["paper"]
    method = replace(METHODS["icitris-enco"], parts=parts)
    scales = [
        method.get_graph_learning_rate_scale(step / 116_800, 0)
        for step in (10_000, 15_000, 30_000, 99_000)
    ]
    assert parts.config.steps == 116_800 and scales == pytest.approx([0, 0.25, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ["magic"]}, "no part 'magic'.*multi-sample-enco"),
        ({"parts": None}, "list of names"),
        ({"preset": "paper", "method": "citris"}, "name the parts"),
        ({"parts": "vae", "method": "ivae"}, "needs blocks"),
        ({"parts": "convolutions"}, "up to 64 pixels"),
        ({"front_end": np.sin}, "must be a model"),
    ],
)
def test_fit_rejects_incompatible_parts(options, message, transitions):
    with pytest.raises(DataError, match=message):
        icitris_learn.fit((transitions[0].reshape(1201, -1), transitions[1]), **options)


@pytest.mark.training
def test_restart_and_resume_keep_the_front_end_and_parts(
    transitions, default_model, train_restart, tmp_path
):
    options = {"parts": ["graph-schedule"], "front_end": default_model, **QUICK_OPTIONS}
    model = icitris_learn.fit(transitions, out=tmp_path, **options)
    other = icitris_learn.fit(transitions, seed=1, **options)
    restart = train_restart(model, transitions)
    assert get_outputs(restart, transitions[0]) == get_outputs(other, transitions[0])
    modified = copy.deepcopy(default_model.front_end().transforms)
    next(iter(modified[-1].state_dict().values())).add_(0.01)
    for change, message in (
        (
            {"front_end": replace(default_model.front_end(), transforms=modified)},
            "another front end",
        ),
        ({"front_end": None}, "another front end"),
        ({"parts": []}, r"parts \['graph-schedule'\], not none"),
        ({"parts": ["vae"]}, "trains its own encoder"),
    ):
        with pytest.raises(DataError, match=message):
            icitris_learn.fit(transitions, out=tmp_path, resume=True, **options | change)


@pytest.mark.training
def test_model_without_evidence_restarts_with_its_saved_options(
    transitions, train_restart, tmp_path
):
    learner = icitris_learn.OnlineLearner((16, 16, 3), ["c0", "c1", "c2"], effort=0.04)
    learner.observe(transitions[0][:-1], transitions[0][1:], transitions[1])
    learner.update().save(tmp_path)
    options = train_restart(tmp_path, transitions).options
    assert options == {"effort": 0.01, "seed": learner.model.options["seed"] + 1}
