import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn import DataError, TrainingError
from icitris_learn.causal.priors import Prior
from icitris_learn.config import FeatureConfig, StageConfigs, TrainingConfig
from icitris_learn.data import TransitionDataset
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pca import fit_pca_encoder

QUICK_OPTIONS = {"effort": 0.02, "progress": False}


def write_published(directory, images, targets):
    directory.mkdir()
    np.savez(directory / "train.npz", images=images, targets=targets.astype(np.float32))
    return directory


@pytest.fixture(params=["compact", "wide"])
def representation_stage(request, monkeypatch):
    """Selects the representation stage, whatever a very brief training would."""
    feature_config = FeatureConfig(max_spare_latents=9 if request.param == "compact" else -1)
    config = partial(TrainingConfig, stages=StageConfigs(features=feature_config))
    monkeypatch.setattr("icitris_learn.api.TrainingConfig", config)


@pytest.mark.training
def test_voronoi_variables_and_graphs_are_found(voronoi, run):
    model, truth = icitris_learn.load(run), icitris_envs.open_truth(voronoi)
    assert model.assignment.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(model.instant_graph, truth.system.instant_graph)
    np.testing.assert_array_equal(model.temporal_graph, truth.system.temporal_graph)
    frames, factors = truth.independent()
    correlations = np.abs(np.corrcoef(model.encode(frames).T, factors.T)[:3, 3:])
    np.testing.assert_allclose(correlations, np.eye(3), atol=0.12)
    assert icitris_learn.evaluate(model, voronoi).as_dict()["r2_diag"] > 0.97


@pytest.mark.training
def test_decoding_reconstructs_the_frames(voronoi, run):
    model, frames = icitris_learn.load(run), icitris_envs.open_buffer(voronoi).frames(slice(500))
    decoded = model.decode(model.encode(frames))
    assert decoded.dtype == np.uint8
    assert np.abs(decoded.astype(int) - frames).mean() < 2
    assert model.encode(frames[:0]).shape == (0, 3)
    with pytest.raises(DataError, match=r"\(N, 16, 16, 3\).*x\[None\]"):
        model.encode(frames[0])


@pytest.mark.training
def test_pinball_variables_are_found_in_blocks(tmp_path):
    icitris_envs.record_dataset(icitris_envs.ENV_IDS["pinball"], tmp_path, 40_000)
    model = icitris_learn.fit(tmp_path, effort=0.3, progress=False)
    scores = icitris_learn.evaluate(model, tmp_path).as_dict()
    assert scores["r2_diag"] > 0.9 and scores["r2_sep"] < 0.15
    assert (model.assignment == 1).sum() >= 5  # five lights


@pytest.mark.training
def test_a_variable_that_is_never_targeted_goes_to_the_unassigned_block(tmp_path):
    options = {"graph": [[0, 0, 0], [0, 0, 1], [0, 0, 0]], "temporal_graph": np.eye(3), "size": 16}
    env_id = icitris_envs.ENV_IDS["voronoi"]
    icitris_envs.record_dataset(env_id, tmp_path, 20_000, never_targeted=["c0"], **options)
    model = icitris_learn.fit(tmp_path, effort=0.5, progress=False)
    scores = icitris_learn.evaluate(model, tmp_path)
    assert sorted(model.assignment) == [-1, 1, 2]
    assert np.argwhere(model.instant_graph).tolist() == [[1, 2]]
    assert scores.variable_names == ("c1", "c2") and scores.unassigned_r2["c0"] > 0.9


@pytest.mark.training
def test_vectors_from_short_episodes_in_a_ring_train(tmp_path):
    env = gymnasium.make(
        "icitris_envs:Voronoi-v0", variables=2, observation="factors", max_episode_steps=3
    )
    ring, policy = icitris_envs.RingBuffer(10_000), icitris_envs.SingleTargets(2, seed=0)
    with icitris_envs.RecordTransitions(env, ring) as recorder:
        for episode in range(2000):
            recorder.reset(seed=episode)
            for targets in policy.sample(3):
                recorder.step(targets)
    model, factors = icitris_learn.fit(ring, effort=0.3, progress=False), ring.frames(slice(None))
    assert np.abs(np.corrcoef(model.encode(factors).T, factors.T)[:2, 2:]).diagonal().min() > 0.97


@pytest.mark.training
def test_the_seed_fixes_the_model_and_ground_truth_is_unused(voronoi, tmp_path):
    buffer = icitris_envs.open_buffer(voronoi)
    frames = buffer.frames(slice(None))
    without_truth = write_published(tmp_path / "bare", frames, buffer.targets())
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first, repeated, other = (
        icitris_learn.fit(data, seed=seed, **QUICK_OPTIONS).encode(frames[:50])
        for data, seed in ((voronoi, 1), (without_truth, 1), (voronoi, 2))
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


@pytest.mark.training
@pytest.mark.parametrize(
    "stage", ["compress_features", "fit_reconstruction_representation", "fit_graphs"]
)
def test_a_run_resumes_from_any_stage_to_the_same_model(
    voronoi, tmp_path, monkeypatch, representation_stage, stage
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    icitris_learn.fit(voronoi, out=tmp_path / "complete", **QUICK_OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"icitris_learn.training.pipeline.{stage}", interrupt)
        icitris_learn.fit(voronoi, out=tmp_path / "interrupted", **QUICK_OPTIONS)
    with pytest.raises(DataError, match="--resume"):
        icitris_learn.load(tmp_path / "interrupted")
    icitris_learn.fit(voronoi, out=tmp_path / "interrupted", resume=True, **QUICK_OPTIONS)
    assert (tmp_path / "interrupted/model.json").read_text() == (
        tmp_path / "complete/model.json"
    ).read_text()


@pytest.mark.training
def test_a_killed_run_resumes_to_the_same_model(voronoi, tmp_path):
    def create_command(name, *extra):
        options = ["--out", tmp_path / name, "--effort", "0.15", *extra]
        return [sys.executable, "-m", "icitris_learn", "train", voronoi, *options]

    with subprocess.Popen(create_command("interrupted"), stderr=subprocess.DEVNULL) as process:
        while (
            not (tmp_path / "interrupted/checkpoints/features.safetensors").exists()
            and process.poll() is None
        ):
            time.sleep(0.01)
        with pytest.raises(DataError, match="another process"):
            icitris_learn.fit(voronoi, out=tmp_path / "interrupted", resume=True, effort=0.15)
        process.kill()
    assert not (tmp_path / "interrupted/model.json").exists()
    subprocess.run(create_command("interrupted", "--resume"), check=True, capture_output=True)
    icitris_learn.fit(voronoi, out=tmp_path / "complete", effort=0.15, progress=False)
    assert (tmp_path / "interrupted/model.json").read_text() == (
        tmp_path / "complete/model.json"
    ).read_text()


@pytest.mark.training
def test_nothing_is_overwritten_or_resumed_with_other_options(voronoi, run, tmp_path):
    contents = {path: path.read_bytes() for path in run.glob("model.*")}
    buffer = icitris_envs.open_buffer(voronoi)
    other = write_published(tmp_path / "other", buffer.frames(slice(1001)), buffer.targets()[:1000])
    for data, options, message in (
        (voronoi, {"out": run}, "--resume"),
        (voronoi, {"out": voronoi, "resume": True}, "already exists"),
        (voronoi, {"out": run, "resume": True, "seed": 5}, "seed 0, not 5"),
        (other, {"out": run, "resume": True}, "other data"),
    ):
        with pytest.raises(DataError, match=message):
            icitris_learn.fit(data, effort=0.5, **options)
    with pytest.raises(DataError, match="already exists"):
        icitris_learn.load(run).save(run)
    assert contents == {path: path.read_bytes() for path in run.glob("model.*")}


@pytest.mark.training
def test_a_non_finite_loss_saves_no_model(voronoi, tmp_path, monkeypatch, representation_stage):
    forward = Prior.forward
    monkeypatch.setattr(Prior, "forward", lambda *args, **kwargs: forward(*args, **kwargs) * np.nan)
    with pytest.raises(TrainingError, match="finite"):
        icitris_learn.fit(voronoi, out=tmp_path, **QUICK_OPTIONS)
    assert not list(tmp_path.glob("model.*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[:100], "at least 500"),
        (lambda t: t & False, "no step has an intervention"),
        (lambda t: t[:, [0, 1, 1]], "always equal"),
        (lambda t: np.c_[t[:, :2], ~t[:, 0]], "opposite"),
        (lambda t: t | [False, False, True], "2,000 of 2,000"),
        (lambda t: t & (np.arange(2000) < 30)[:, None], "at least 20"),
        (lambda t: np.random.default_rng(0).random((2000, 12)) < 0.2, "rank 9"),
    ],
)
def test_targets_that_identify_nothing_are_rejected(voronoi, tmp_path, change, message):
    buffer = icitris_envs.open_buffer(voronoi)
    targets = change(buffer.targets()[:2000])
    directory = write_published(tmp_path / "data", buffer.frames(slice(len(targets) + 1)), targets)
    with pytest.raises(DataError, match=message):
        icitris_learn.fit(directory, **QUICK_OPTIONS)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((600, 1), [("a", "f4", (2,))]), "FlattenObservation"),
        (np.zeros((600, 3, 20, 20), np.uint8), "height, width, channels"),
        (np.zeros((600, 2, 64, 64, 3), np.uint8), "height, width, channels"),
        (5e6 + np.linspace(0, 1, 1200).reshape(600, 2), "subtract its mean"),
    ],
)
def test_observations_that_would_be_misread_are_rejected(frames, message):
    with pytest.raises(DataError, match=message):
        icitris_learn.fit((frames, np.arange(599)[:, None] % 3 == 0), **QUICK_OPTIONS)


@pytest.mark.training
def test_rejected_data_leave_the_run_directory_reusable(voronoi, tmp_path):
    targets = icitris_envs.open_buffer(voronoi).targets()[:999]
    constant = write_published(tmp_path / "blank", np.zeros((1000, 16, 16, 3), np.uint8), targets)
    with pytest.raises(DataError, match="never change"):
        icitris_learn.fit(constant, out=tmp_path / "run", **QUICK_OPTIONS)
    assert icitris_learn.fit(voronoi, out=tmp_path / "run", **QUICK_OPTIONS).observation_shape == (
        16,
        16,
        3,
    )


@pytest.mark.training
def test_a_saved_model_loads_in_a_new_process(voronoi, run, tmp_path):
    model, frames = icitris_learn.load(run), icitris_envs.open_buffer(voronoi).frames(slice(20))
    model.save(tmp_path / "copy")
    np.save(tmp_path / "frames.npy", frames)
    script = "import numpy, icitris_learn; model = icitris_learn.load('copy')\n"
    script += "print(model.encode(numpy.load('frames.npy')).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    np.testing.assert_array_equal(json.loads(printed), model.encode(frames))


@pytest.mark.training
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda b: b[:-10], "missing or corrupt"),
        ("model.safetensors", lambda b: b[:-1] + bytes([b[-1] ^ 1]), "missing or corrupt"),
        ("model.json", lambda b: b[:50], "corrupt"),
        ("model.json", lambda b: b.replace(b"[[0.0,", b"[[NaN,"), "not finite"),
        ("model.json", lambda b: b.replace(b'"version": 2', b'"version": 3'), "version 3.*newer"),
        ("model.json", lambda b: b.replace(b'"monotone_flow"', b'"Other"'), "is invalid"),
        ("model.json", lambda b: b.replace(b"[0, 1, 2]", b"[0, 1]"), "is invalid"),
    ],
)
def test_a_corrupt_or_newer_model_is_rejected(run, tmp_path, name, change, message):
    directory = shutil.copytree(run, tmp_path / "copy")
    (directory / name).write_bytes(change((directory / name).read_bytes()))
    with pytest.raises(DataError, match=message):
        icitris_learn.load(directory)


def test_a_version_1_model_still_gives_its_stored_outputs():
    directory = Path(__file__).with_name("example-v1")
    model, stored = icitris_learn.load(directory), np.load(directory / "expected.npz")
    np.testing.assert_allclose(model.encode(stored["frames"]), stored["latents"], atol=1e-3)
    np.testing.assert_allclose(model.decode(stored["latents"]), stored["decoded"], atol=1)
    np.testing.assert_array_equal(model.instant_graph, stored["instant_graph"])
    next_latents = icitris_learn.WorldModel(model).step(stored["latents"])
    np.testing.assert_allclose(next_latents, stored["next_latents"], atol=1e-3)


@pytest.mark.training
def test_variables_are_recovered_from_collinear_or_noisy_sensors(linear_system):
    targets = icitris_envs.SingleTargets(3, seed=0).sample(8000)
    values = linear_system(np.zeros((3, 3)), 0.8 * np.eye(3), targets)[0].numpy()
    rng = np.random.default_rng(0)
    collinear = values @ (1 + 0.02 * rng.normal(size=(3, 4)))
    noisy = np.tanh(values @ rng.normal(size=(3, 40)) / 2) + 0.1 * rng.normal(size=(8001, 40))
    for sensors in (collinear, noisy):
        model = icitris_learn.fit((sensors, targets), effort=0.24, progress=False)
        assert model.assignment.tolist() == [0, 1, 2]
        assert (
            np.abs(np.corrcoef(model.encode(sensors).T, values.T)[:3, 3:]).diagonal().min() > 0.95
        )


def test_skipping_the_background_changes_nothing():
    env = gymnasium.make(icitris_envs.ENV_IDS["pinball"]).unwrapped
    frames = env.render_factors(env.sample_independent_factors(300, np.random.default_rng(0)))
    components = fit_pca_encoder(
        frames.__getitem__, 300, frames.shape[1:], TrainingContext.create()
    )
    frames[0] = components.background.view(frames.shape[1:])
    expected = components(torch.tensor(frames).flatten(1).float())
    torch.testing.assert_close(components.reader()(frames), expected, atol=2e-3, rtol=0)


def test_held_out_steps_are_whole_and_leave_rare_targets_to_training():
    frames, targets = np.arange(5001), np.zeros((5000, 2), bool)
    targets[::3, 0] = targets[500:530, 1] = True
    data = TransitionDataset(
        frames.take, 5001, (), frames.dtype, frames[:-1], frames[1:], targets, "ab"
    )
    training, held_out = data.split()
    steps = [part.read(part.before) for part in (training, held_out)]
    assert sorted(np.concatenate(steps)) == list(range(5000)) and len(steps[1]) == 470
    np.testing.assert_array_equal(held_out.read(held_out.after), steps[1] + 1)
    np.testing.assert_array_equal(training.targets, targets[steps[0]])
    assert training.targets[:, 1].sum() == 30
