import numpy as np
import pytest
from scipy import stats

from icitris_envs import GroupedTargets, IndependentTargets, InputError, SingleTargets
from icitris_envs.noise import draw_noise

SAMPLE_COUNT = 100_000


def test_single_targets_have_expected_rates():
    targets = SingleTargets(6, seed=0).sample(SAMPLE_COUNT)
    assert targets.sum(axis=1).max() == 1
    assert targets.mean(axis=0) == pytest.approx([1 / 8] * 6, abs=0.005)


def test_independent_targets_are_uncorrelated():
    targets = IndependentTargets(3, [0.1, 0.5, 0.2], seed=0).sample(SAMPLE_COUNT)
    assert targets.mean(axis=0) == pytest.approx([0.1, 0.5, 0.2], abs=0.005)
    assert np.corrcoef(targets.T) == pytest.approx(np.eye(3), abs=0.015)


def test_grouped_targets_follow_binary_code():
    rows, counts = np.unique(
        GroupedTargets(4, seed=0).sample(SAMPLE_COUNT), axis=0, return_counts=True
    )
    assert rows.tolist() == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 1, 0], [1, 0, 1, 0]]
    assert counts / SAMPLE_COUNT == pytest.approx([0.85, 0.05, 0.05, 0.05], abs=0.005)


@pytest.mark.parametrize("policy", [SingleTargets, IndependentTargets, GroupedTargets])
def test_batch_size_does_not_change_sequence(policy):
    whole, parts = policy(5, seed=1), policy(5, seed=1)
    assert np.array_equal(whole.sample(100), [*parts.sample(99), parts.sample()])
    with pytest.raises(InputError, match="rate"):
        policy(5, rate=1.5)


def test_policy_stream_is_independent_of_env_stream():
    targets = IndependentTargets(1, 0.5, seed=0).sample(1000)[:, 0]
    assert 0.4 < np.mean(targets == (np.random.default_rng(0).random(1000) < 0.5)) < 0.6


def test_noise_is_uniform_gaussian_and_independent():
    streams = np.arange(100_000, dtype=np.uint64)
    first, second = draw_noise(streams, 2, 3), draw_noise(streams, 2, 3)
    for column, distribution in zip(first.T, ["uniform"] * 2 + ["norm"] * 3, strict=True):
        assert stats.kstest(column, distribution).pvalue > 0.001
    assert np.corrcoef(np.hstack([first, second]).T) == pytest.approx(np.eye(10), abs=0.015)
