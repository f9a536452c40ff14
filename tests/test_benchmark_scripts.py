import json
import os
import re
import runpy
from pathlib import Path

import pytest

from icitris_learn.benchmark.runner import run_grid

ROOT = Path(__file__).resolve().parents[1]


def test_run_grid_skips_stored_cases_and_omits_failed_ones(tmp_path, capfd):
    path = tmp_path / "results.jsonl"
    path.write_text('{"case": "{}", "value": 1}\n')
    cases = "{}", "invalid JSON", '{"value": 2}'
    results = run_grid(path, cases, lambda case: {"case": case}, json.loads, worker_count=2)
    assert results == [{"case": "{}", "value": 1}, {"case": cases[2], "value": 2}]
    assert "{'case': 'invalid JSON'} failed" in capfd.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="the script needs the resource module")
def test_speed_benchmark_measures_selected_rows_and_matches_its_page(monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # restores the value that the script overwrites
    script = runpy.run_path(str(ROOT / "scripts/benchmark_speed.py"))
    script["main"](["--rows", "Steps, voronoi"])
    _, _, row = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\| Steps, voronoi \| 32/96 px( \| [\d,]+/s){2} \|  \|", row)
    page = (ROOT / "docs/speed.md").read_text("utf-8")
    assert not [row.label for row in script["list_rows"]() if f"| {row.label} |" not in page]
