import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn import DataError, api
from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.diagnostics.held_out import blocks, verdicts
from icitris_learn.diagnostics.held_out.rows import Rows, Sample
from icitris_learn.diagnostics.held_out.unassigned import measure_unassigned_block
from icitris_learn.nn.transforms import Affine
from icitris_learn.training.loop import TrainingContext

QUICK_OPTIONS = {"effort": 0.02, "progress": False}


def read_arrays(voronoi, steps):
    buffer = icitris_envs.open_buffer(voronoi)
    return buffer.frames(slice(steps + 1)), buffer.targets()[:steps]


def create_sample(values, transitions):
    """One latent a block, of which the last is unassigned, and no edges."""
    values, count = values / values.std(0), values.shape[1]
    rows = Rows(values[:-1], values[1:], transitions.get_block_targets(slice(None), count))
    parts = (Rows(*(column[part] for column in rows)) for part in (slice(4000), slice(4000, None)))
    return Sample(
        *parts,
        Dynamics(count, list(range(count)), 8, [True] * (count - 1)),
        count - 1,
        TrainingContext.create(),
    )


def judge_metrics(**changes):
    metrics = {"target_auc": 0.8, "dependence": 0.0, "information": 0.3} | changes
    measured = verdicts.VariableVerdict("x", "untested", "", 500, **metrics)
    return verdicts.judge_variable(measured, is_probed=True)


@pytest.fixture
def targets():
    return np.random.default_rng(1).random((6000, 2)) < 0.2


@pytest.mark.training
def test_a_good_model_is_trusted_and_the_global_random_state_is_kept(run):
    state, model = torch.get_rng_state(), icitris_learn.load(run)
    result = icitris_learn.judge(model)
    assert not result.flagged and result.held_out_steps == 1900
    assert len(result.edges) == model.instant_graph.sum() + model.temporal_graph.sum()
    for edge in result.edges:
        assert edge.confidence > 0.9 and edge.held_out_gain == pytest.approx(
            edge.strength, abs=0.15
        )
    assert result.discriminator_accuracy < 0.6
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.training
def test_mixed_variables_are_doubted_on_given_data_despite_padding(run, voronoi, tmp_path):
    model, mixing, padding = icitris_learn.load(run), torch.eye(3, 6), torch.eye(6, 3)
    mixing[0, 2] = 1.5
    mixed = replace(
        model,
        transforms=(*model.transforms, Affine.from_matrix(mixing)),
        assignment=np.array([0, 1, 2, 0, 1, -1]),
        dynamics=model.dynamics.behind(padding),
        evidence=None,
    )
    with pytest.raises(DataError, match="--data"):
        icitris_learn.judge(mixed)
    result = icitris_learn.report(mixed, tmp_path / "page.html", icitris_envs.open_buffer(voronoi))
    assert result.flagged == ("c2",) and "mixed" in result.variables[2].reason
    assert result.discriminator_accuracy > 0.7 and "empty" in result.unassigned.reason


@pytest.mark.training
@pytest.mark.parametrize("steps", [800, 1500])
def test_little_data_leave_variables_untested(voronoi, tmp_path, steps):
    model = icitris_learn.fit(read_arrays(voronoi, steps), force=True, **QUICK_OPTIONS)
    result = icitris_learn.report(model, tmp_path / "page.html")
    assert {variable.status for variable in result.variables} == {"untested"}
    assert "too few held-out steps to tell" in (tmp_path / "page.html").read_text("utf-8")


def test_a_target_that_is_unrelated_to_its_block_has_chance_auc(linear_system, targets):
    values, transitions = linear_system(np.zeros((3, 3)), 0.9 * np.eye(3), targets)
    transitions.targets[:, 1] = transitions.targets[:, 1].roll(100)
    right, wrong = blocks.measure_target_auc(create_sample(values, transitions))
    assert right > 0.8 and wrong < verdicts.MIN_AUC


@pytest.mark.parametrize(
    ("role", "free_direction_count"), [("child", 1), ("parent", 1), ("function", 0)]
)
def test_the_unassigned_block_is_distinguished_from_a_child(
    linear_system, targets, role, free_direction_count
):
    instant = np.zeros((3, 3))
    instant[0, 2] = role == "child"
    temporal = 0.7 * np.eye(3)
    temporal[2, 0] = 0.5 * (role == "parent")
    values, transitions = linear_system(instant, temporal, targets)
    if role == "function":
        values[:, 2] = values[:, 0].tanh() * values[:, 1].cos()
    result = measure_unassigned_block(create_sample(values, transitions))
    assert result.free_direction_count == free_direction_count
    assert [effect > 0.05 for effect in result.effects] == [role == "child", False]


def test_one_leaking_direction_is_found_among_eight_latents(linear_system):
    targets = np.random.default_rng(1).integers(5, size=6000)[:, None] == [0] * 8 + [1]
    values, _ = linear_system(np.zeros((9, 9)), 0.95 * np.eye(9), targets)
    values /= values.std(0)
    values[:, 3] = 0.7 * (values[:, 3] + values[:, 8])
    rows = Rows(values[:-1], values[1:], torch.tensor(targets[:, 7:]).float())
    parts = (Rows(*(column[part] for column in rows)) for part in (slice(4000), slice(4000, None)))
    dynamics = Dynamics(9, [0] * 8 + [1], 8, [True, True])
    sample = Sample(*parts, dynamics, 2, TrainingContext.create())
    mixed, clean = blocks.measure_leakage(sample)
    assert mixed == pytest.approx(0.45, abs=0.1) and clean < 0.02
    assert blocks.measure_predictability(sample)[0, 1] == pytest.approx(0.5 / 8, abs=0.03)


@pytest.mark.training
def test_fit_states_that_a_block_lacks_a_dimension(linear_system, capsys):
    """The encoder drops the second of two sensors that the first target resets."""
    targets = np.random.default_rng(1).integers(5, size=12_000)[:, None] == [0, 0, 1]
    values, _ = linear_system(np.zeros((3, 3)), 0.95 * np.eye(3), targets)
    encoder = torch.nn.Linear(3, 2, bias=False).requires_grad_(False)
    encoder.weight.copy_(torch.eye(3)[[0, 2]])
    data, options = (values.numpy(), targets[:, 1:]), {"encoder": encoder, "effort": 0.1}
    model = icitris_learn.fit(data, progress=False, on_verdicts=api.print_verdicts, **options)
    summary, advice = capsys.readouterr().err.splitlines()
    assert summary == f"Trusted: 1 of 2 variables. Doubtful: {model.variable_names[0]}."
    assert "incomplete" in advice and "mixed" not in advice


def test_agreement_ignores_a_change_of_scale_but_not_mixing():
    latents, own = torch.randn(3000, 2), torch.eye(2) > 0
    others = torch.stack([-latents[:, 0].sinh(), latents.sum(1)], 1)
    assert blocks.measure_agreement(
        latents, others, own, own, TrainingContext.create()
    ) == pytest.approx([1, 0.5], abs=0.05)


@pytest.mark.training
def test_restarts_need_the_training_data(voronoi):
    data = read_arrays(voronoi, 3000)
    model = icitris_learn.fit(data, **QUICK_OPTIONS)
    for other in (None, read_arrays(voronoi, 2000)):
        with pytest.raises(DataError, match="exactly the data"):
            icitris_learn.judge(model, other, restarts=1)
    with pytest.raises(DataError, match="from 0 to"):
        icitris_learn.judge(model, data, restarts=-1)
    result = icitris_learn.judge(model, data, restarts=1)
    assert result.restarts == 1 and all(0 <= each.agreement <= 1 for each in result.variables)


def test_a_copy_in_a_doubtful_block_does_not_count_against_its_source(linear_system, targets):
    values, transitions = linear_system(np.zeros((3, 3)), 0.9 * np.eye(3), targets)
    values[:, 1] += 3 * values[:, 0]
    sample = create_sample(values, transitions)
    assert blocks.measure_dependence(sample, [False, False])[0] > 0.8
    source, mixed = blocks.measure_dependence(sample, [False, True])
    assert source < 0.03 and mixed > 0.8


def test_an_edge_is_doubted_for_an_incomplete_end_or_a_gain_far_below_training():
    good, incomplete = judge_metrics(), judge_metrics(probe_information=0.6)
    assert verdicts.compute_edge_confidence(0.2, 0.2, 0.01, good, good) > 0.99
    assert verdicts.compute_edge_confidence(2.0, 2.0, 0.01, good, incomplete) <= 0.5
    assert verdicts.compute_edge_confidence(2.0, 0.3, 0.01, good, good) < 0.5


@pytest.mark.training
def test_the_evidence_is_the_held_out_steps_and_survives_a_resume(voronoi, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    frames, targets = data = read_arrays(voronoi, 2000)
    uninterrupted = icitris_learn.fit(data, **QUICK_OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("icitris_learn.training.pipeline.fit_graphs", interrupt)
        icitris_learn.fit(data, out=tmp_path, **QUICK_OPTIONS)
    evidence = icitris_learn.fit(data, out=tmp_path, resume=True, **QUICK_OPTIONS).evidence
    curves = json.loads((tmp_path / "metrics.json").read_text())["curves"]
    assert curves == uninterrupted.evidence.curves
    assert {"features", "variables", "graphs", "dynamics"} <= {curve["stage"] for curve in curves}
    held_out = evidence.get_held_out_transitions(
        np.concatenate([*evidence.iterate_frames(frames.shape[1:], frames.dtype)])
    )
    steps = np.r_[500:600, 1500:1600]
    np.testing.assert_array_equal(held_out.latents[held_out.after], frames[steps + 1])
    np.testing.assert_array_equal(held_out.targets, targets[steps])
    assert len(evidence.get_training_transitions().targets) == 1800


@pytest.mark.training
def test_a_saved_model_keeps_its_evidence_only_on_request(run, tmp_path):
    model = icitris_learn.load(run)
    model.save(tmp_path / "with", evidence=True)
    model.save(tmp_path / "without")
    assert icitris_learn.load(tmp_path / "with").evidence.sample == model.evidence.sample
    assert icitris_learn.load(tmp_path / "without").evidence is None


@pytest.mark.training
def test_a_corrupt_sample_stops_the_verdicts_but_not_the_model(run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "copy")
    (directory / "sample.safetensors").write_bytes((run / "sample.safetensors").read_bytes()[:-9])
    model = icitris_learn.load(directory)
    with pytest.raises(DataError, match=r"sample\.safetensors is corrupt"):
        icitris_learn.judge(model)
