import os
from functools import partial

import filelock
import numpy as np
import pytest
import torch

import icitris_envs
import icitris_learn
from icitris_learn.data import TransitionSampler
from icitris_learn.training.loop import TrainingContext


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def context():
    return TrainingContext.create()


def create_once(tmp_path_factory, name, create):
    """Return the directory that `create(out=directory)` fills, once for all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"shared-{name}"
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not directory.with_suffix(".done").exists():
            create(out=directory)
            directory.with_suffix(".done").touch()
    return directory


@pytest.fixture(scope="session")
def voronoi(tmp_path_factory):
    """A recorded chain of three variables. Tests must not modify it."""
    options = {"frames": 20_000, "variables": 3, "graph": "chain", "size": 16}
    record = partial(icitris_envs.record_dataset, icitris_envs.ENV_IDS["voronoi"], **options)
    return create_once(tmp_path_factory, "voronoi", record)


@pytest.fixture(scope="session")
def run(voronoi, tmp_path_factory):
    """The run directory of a model that identifies the variables and both graphs."""
    train = partial(icitris_learn.fit, voronoi, effort=0.5, progress=False)
    return create_once(tmp_path_factory, "run", train)


@pytest.fixture
def linear_system():
    """Simulates z' = z @ temporal + z' @ instant + noise, with `instant` upper triangular."""

    def simulate(instant, temporal, targets, noise=0.3):
        rng, (step_count, variable_count) = np.random.default_rng(0), targets.shape
        values = np.zeros((step_count + 1, len(instant)))
        draws = rng.normal(size=values.shape)
        for t in range(step_count):
            for j in range(len(instant)):
                mean = values[t] @ temporal[:, j] + values[t + 1] @ instant[:, j]
                is_targeted = j < variable_count and targets[t, j]
                values[t + 1, j] = draws[t, j] if is_targeted else mean + noise * draws[t, j]
        frames = torch.arange(step_count + 1)
        transitions = TransitionSampler(frames[:-1], frames[1:], torch.tensor(targets))
        return torch.tensor(values, dtype=torch.float32), transitions

    return simulate
