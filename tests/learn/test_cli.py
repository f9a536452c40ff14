import json

import imageio.v3 as iio
import pytest

from icitris_learn.cli.main import main


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.training
def test_evaluate_prints_only_json_to_standard_output(voronoi, run, capsys):
    assert run_command("evaluate", run, voronoi, "--json") == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["r2_diag"] > 0.97 and metrics["r2_sep"] < 0.02
    assert (metrics["shd_instant"], metrics["shd_temporal"]) == (0, 0)


@pytest.mark.training
def test_demo_writes_a_plot_into_a_new_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "icitris-demo/voronoi-1").mkdir(parents=True)
    assert run_command("demo", "--frames", 1500, "--effort", 0.02) == 0
    assert "Spearman" in capsys.readouterr().out
    assert iio.imread("icitris-demo/voronoi-2/result.png").shape[:2] == (900, 1300)
