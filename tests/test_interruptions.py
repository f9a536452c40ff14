"""After Ctrl-C, a command prints how to resume, and resuming completes its work."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import icitris_envs
import icitris_learn
from icitris_learn.cli.main import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it signals a process group")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interrupt_command(arguments, is_ready):
    """Send SIGINT to the process group once `is_ready()`, and return its standard error."""
    program = "import signal, runpy; signal.signal(signal.SIGINT, signal.default_int_handler); "
    program += "runpy.run_module('icitris_learn')"  # a background job inherits an ignored SIGINT
    command = sys.executable, "-c", program, *arguments.split()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        while not is_ready():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        stderr = process.communicate()[1]
    assert process.returncode == 130
    return stderr


def test_record_appends_after_interrupt(tmp_path):
    def get_frame_count():
        exists = (tmp_path / "data/buffer.json").exists()
        return exists and icitris_envs.open_buffer("data").frame_count

    arguments = "record voronoi --size 16 --out data --frames"
    assert "--append" in interrupt_command(f"{arguments} 100000000", get_frame_count)
    frame_count = get_frame_count()
    assert main(f"{arguments} 50 --append".split()) == 0
    assert get_frame_count() == frame_count + 50 and icitris_envs.open_truth("data").has_split(
        "test_indep"
    )


@pytest.mark.training
def test_train_resumes_after_interrupt(tmp_path):
    icitris_envs.record_dataset(icitris_envs.ENV_IDS["voronoi"], "data", 1000, variables=2, size=16)
    arguments = "train data --out run --effort 0.01"
    assert "--resume" in interrupt_command(
        arguments, (tmp_path / "run/checkpoints/features.safetensors").exists
    )
    assert not (tmp_path / "run/model.json").exists()
    assert main(f"{arguments} --resume".split()) == 0
    assert icitris_learn.load("run").variable_names == ("c0", "c1")


@pytest.mark.training
def test_benchmark_resumes_after_interrupt_without_a_failure_record(tmp_path, monkeypatch):
    arguments = "benchmark --out grid --settings voronoi-4-chain --methods citris icitris-notears "
    arguments += "--seeds 0 --frames 1000 --effort 0.01"
    first_record = tmp_path / "grid/cells/voronoi-4-chain.citris.0.json"
    assert "run it again" in interrupt_command(arguments, first_record.exists)
    assert list(first_record.parent.glob("*.json")) == [first_record]
    modification_time = first_record.stat().st_mtime_ns
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr(  # in this process, which has torch loaded already
        "icitris_learn.benchmark.grid.run_locally", lambda jobs, _: [(job, job()) for job in jobs]
    )
    assert main(arguments.split()) == 0
    records = json.loads((tmp_path / "grid/results.json").read_text())
    assert ["r2_diag" in record for record in records] == [True, True]
    assert first_record.stat().st_mtime_ns == modification_time
