import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import icitris_learn
from icitris_learn.training import pipeline
from icitris_learn.training.loop import limit_threads
from icitris_learn.training.worker import call_in_worker


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def test_a_dead_worker_is_reported_and_the_thread_count_is_restored(two_threads):
    with call_in_worker(os._exit, 7) as future:
        assert torch.get_num_threads() == 1
        with pytest.raises(ChildProcessError, match="status 7"):
            future.result()
    assert torch.get_num_threads() == 2


def test_leaving_the_block_ends_a_worker_that_is_still_receiving(two_threads):
    with call_in_worker(np.sum, np.zeros(2**22)) as future:
        pass
    assert isinstance(future.exception(), ChildProcessError)


def test_the_worker_ends_with_its_parent(tmp_path):
    ready = tmp_path / "ready"
    task = f"import time; open({str(ready)!r}, 'w'); time.sleep(600)"
    script = (
        "import torch; from icitris_learn.training.worker import call_in_worker\n"
        "torch.set_num_threads(2)\n"
        f"with call_in_worker(exec, {task!r}) as future: future.result()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        while not ready.exists() and parent.poll() is None:
            time.sleep(0.05)
        parent.kill()
        parent.communicate(timeout=60)  # the worker holds this pipe open while it lives
    assert ready.exists()


@pytest.mark.training
def test_discovery_in_the_worker_equals_discovery_in_the_caller(linear_system, two_threads):
    targets = np.random.default_rng(0).random((2000, 2)) < 0.2
    values, _ = linear_system(np.zeros((2, 2)), 0.9 * np.eye(2), targets)
    buffer = icitris_learn.from_arrays(values.numpy(), np.r_[[[0, 0]], targets])
    dataset = icitris_learn.api.create_dataset(buffer)
    config = pipeline.ContrastiveConfig()
    stages = pipeline.StageRunner(dataset, pipeline.TrainingContext.create(step_multiplier=0.03))
    with pipeline._start_discovery(stages, (), config) as wait_for_result:
        actual = stages.run("discovery", wait_for_result)
    curves = list(stages.context.curves)
    with limit_threads(1):
        expected = stages.run("discovery", pipeline.discover_blocks, dataset, (), config)
    torch.testing.assert_close(actual.latents, expected.latents)
    assert stages.context.curves == 2 * curves
