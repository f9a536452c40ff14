import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn import DataError
from icitris_learn.benchmark import paper
from icitris_learn.cli.main import main
from icitris_learn.evaluation.scores import compute_mcc


@pytest.fixture(scope="module")
def factors(tmp_path_factory):
    """A recording that observes its true factors, so that any encoder is easy to write."""
    directory = tmp_path_factory.mktemp("factors")
    options = {"variables": 3, "graph": "chain", "observation": "factors", "progress": False}
    icitris_envs.record_dataset(icitris_envs.ENV_IDS["voronoi"], directory, 20_000, **options)
    return directory


def test_mcc_matches_each_factor_once():
    true = np.random.default_rng(0).normal(size=(20_000, 2))
    assert compute_mcc(-3 * true[:, ::-1], true) == pytest.approx(1)
    assert compute_mcc(true @ [[1, 1], [1, -1]], true) == pytest.approx(0.5**0.5, abs=0.01)
    assert compute_mcc(true[:, [0, 0]], true) == pytest.approx(0.5, abs=0.01)


def test_perfect_encoder_gets_perfect_scores_without_an_assignment(factors):
    scores = icitris_learn.score_encoder(lambda x: np.c_[-x[:, ::-1], 0 * x[:, 0]], factors)
    metrics = scores.as_dict()
    assert metrics["r2_diag"] > 0.99 and metrics["r2_sep"] < 0.01 and scores.mcc > 0.99
    assert (scores.instant.shd, scores.temporal.shd) == (0, 0)


def test_variable_without_latents_scores_zero(factors):
    scores = icitris_learn.score_encoder(lambda x: x, factors, [0, -1, 2])
    np.testing.assert_allclose(scores.r2.diagonal(), [1, 0, 1], atol=0.02)
    assert not scores.instant.predicted[1].any()


def test_triplet_distance_detects_swapped_blocks(factors, monkeypatch):
    monkeypatch.setattr("icitris_learn.evaluation.triplets.STEP_COUNT", 300)
    model, truth = SimpleNamespace(encode=np.copy, decode=np.copy), icitris_envs.open_truth(factors)
    correct, swapped = (
        icitris_learn.triplet_distance(model, factors, a) for a in ([0, 1, 2], [1, 0, 2])
    )
    assert correct["triplet_distance"] == pytest.approx(correct["triplet_floor"], abs=0.005)
    triplets = truth.triplets()
    first, second, third = triplets.factors.swapaxes(0, 1)
    mixed = np.where(triplets.from_second[:, [1, 0, 2]], second, first)
    factor = truth.system.factors[0]
    expected = np.abs(mixed - third).mean() * factor.gain / factor.bound
    assert swapped["triplet_distance"] == pytest.approx(expected, abs=0.02) and expected > 0.05


def test_embed_applies_the_encoder_to_each_frame(voronoi):
    frames, embedded = (
        icitris_envs.open_buffer(voronoi),
        icitris_learn.embed(
            voronoi, lambda x: torch.tensor(x[:, 0, 0]) * torch.ones(3, requires_grad=True)
        ),
    )
    for actual, original in zip(embedded[5:9], frames[5:9], strict=True):
        np.testing.assert_array_equal(actual, original[:, 0, 0] if original.ndim > 2 else original)


@pytest.mark.parametrize(
    ("encoder", "assignment", "message"),
    [
        (lambda x: x[0], None, "one row of numbers for each"),
        (lambda x: x * np.nan, None, "NaN"),
        (lambda x: np.tile(x, 50), None, "150 latents"),
        (lambda x: x, [0, 1, 3], "from 0 to 2"),
    ],
)
def test_score_encoder_rejects_invalid_input(factors, encoder, assignment, message):
    with pytest.raises(DataError, match=message):
        icitris_learn.score_encoder(encoder, factors, assignment)


def run_benchmark(directory, *arguments):
    options = "--settings voronoi-4-chain --frames 2000 --effort 0.02 --seeds 0 --methods citris"
    return main(["benchmark", "--out", str(directory), *options.split(), *arguments])


@pytest.mark.parametrize("cluster_options", [[], ["--cluster", "local"]], ids=["local", "submitit"])
def test_benchmark_records_a_failed_run_and_resumes(tmp_path, monkeypatch, capsys, cluster_options):
    if cluster_options:
        pytest.importorskip("submitit")
    directory = tmp_path / "grid"
    with monkeypatch.context() as patch:
        patch.setattr(paper, "fit", lambda *_, **__: 1 / 0)
        patch.setattr(
            "icitris_learn.benchmark.grid.run_locally", lambda jobs, _: [(j, j()) for j in jobs]
        )
        patch.setattr("torch.set_num_threads", lambda _: None)
        assert run_benchmark(directory, "ivae") == 1
    assert capsys.readouterr().out.count("0, and 1 failed") == 2
    assert run_benchmark(directory, *cluster_options) == 0
    succeeded, failed = json.loads((directory / "results.json").read_text())
    assert 0 < succeeded["r2_diag"] < 1 and "ZeroDivisionError" in failed["error"]
    assert f"| citris | 1 | {succeeded['r2_diag']:.3f} |" in (directory / "results.md").read_text()
    assert "0.83 / 0.12" in capsys.readouterr().out and (directory / "results.png").stat().st_size
    monkeypatch.setattr(paper.Job, "__call__", None)  # nothing is left to run
    assert run_benchmark(directory) == 0
    assert run_benchmark(directory, "--frames", "3000") == run_benchmark(tmp_path) == 2
