import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icitris_envs.errors import InputError
from icitris_envs.store.layout import NO_ACTION, Layout
from icitris_envs.store.reader import open_buffer
from icitris_envs.store.ring import RingBuffer
from icitris_envs.store.truth import open_truth
from icitris_envs.store.writer import BufferWriter

OPERATIONS = st.lists(st.sampled_from(["reset", "commit", "reopen", 1, 3, 110]), max_size=10)


@given(OPERATIONS)
@settings(max_examples=25, deadline=None, derandomize=True)
def test_any_write_history_is_read_back_after_each_commit(synthetic, operations):
    with tempfile.TemporaryDirectory() as directory:
        path, episodes, values, is_start = Path(directory), [], count(), True
        writer = BufferWriter(path)
        writer.begin(synthetic.layout, synthetic.system)
        reader, transition_count = open_buffer(path), 0
        for operation in [*operations, "commit"]:
            if operation == "reopen":
                writer.close()
                writer = BufferWriter(path, append=True)
                writer.begin(synthetic.layout, synthetic.system)
            if operation in ("reset", "reopen"):
                is_start = True
            elif operation == "commit":
                writer.commit()
                transition_count += reader.refresh()
                assert transition_count == sum(len(values) - 1 for values in episodes)
            else:
                for _ in range(operation):
                    episodes += [[]] * is_start
                    episodes[-1].append(next(values))
                    synthetic.add_frame(writer, episodes[-1][-1], is_start=is_start)
                    is_start = False
        writer.close()
        synthetic.assert_contents(reader, *episodes)
        reopened = open_buffer(path)
        assert [indices.tolist() for indices in reopened.episodes()] == episodes
        assert open_truth(path).factors()[:, 0].tolist() == list(range(reopened.frame_count))


@given(st.integers(2, 30), st.lists(st.integers(1, 20), min_size=1, max_size=5), st.booleans())
@settings(max_examples=40, deadline=None, derandomize=True)
def test_ring_buffer_keeps_latest_frames(synthetic, capacity, lengths, in_one_batch):
    ring, values = RingBuffer(capacity), count()
    ring.begin(synthetic.layout)
    episodes = [[next(values) for _ in range(length)] for length in lengths]
    sink = RingBuffer(100) if in_one_batch else ring
    sink.begin(synthetic.layout)
    for episode in episodes:
        synthetic.add_episode(sink, episode)
        len(ring)  # fills the cache, which the next frame must invalidate
    if in_one_batch:
        ring.extend(sink.frames(slice(None)), sink.steps, None)
    oldest = sum(lengths) - capacity
    synthetic.assert_contents(
        ring, *([value for value in episode if value >= oldest] for episode in episodes)
    )


def test_ring_buffer_rejects_invalid_capacity_and_other_layout(synthetic):
    for capacity in (1, 1e5):
        with pytest.raises(InputError, match="capacity must be an integer of 2 or more"):
            RingBuffer(capacity)
    with pytest.raises(InputError, match="limit is 64 GiB"):
        RingBuffer(10**12).begin(synthetic.layout)
    ring = RingBuffer(5)
    assert len(ring) == 0
    ring.begin(synthetic.layout)
    with pytest.raises(InputError, match="another environment"):
        ring.begin(replace(synthetic.layout, variable_names=("x", "y")))


@pytest.fixture(scope="module")
def buffer(synthetic, tmp_path_factory):
    return open_buffer(
        synthetic.write_buffer(tmp_path_factory.mktemp("buffer"), range(40), range(40, 44))
    )


INDICES = [7, -1, [], [30, 2, 30, -3], slice(5, None, 9), slice(None, None, -1), [[1, 20], [3, 0]]]


@pytest.mark.parametrize("index", [*INDICES, np.array([41, 3], np.uint8)], ids=str)
def test_indexing_matches_numpy(synthetic, buffer, index):
    frames = synthetic.create_frames(range(44))
    after = np.delete(np.arange(44), [0, 40])[index]
    np.testing.assert_array_equal(buffer.frames(index), frames[index], strict=True)
    expected = frames[after - 1], frames[after], synthetic.create_targets(after)
    for actual_array, expected_array in zip(buffer[index], expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@pytest.mark.parametrize("index", [44, -45, [0, 44], [1.0]], ids=str)
def test_invalid_index_is_rejected(buffer, index):
    with pytest.raises(IndexError):
        buffer.frames(index)
    with pytest.raises(IndexError):
        buffer[index]


def test_windows_stay_within_an_episode(synthetic, buffer):
    assert buffer.window_starts(3).tolist() == [*range(37), 39]
    assert buffer.window_starts(40).tolist() == []
    windows = buffer.windows([39, 5], 3)
    assert windows.actions.tolist() == [[41, 42, 43], [6, 7, 8]]
    np.testing.assert_array_equal(windows.frames[0], synthetic.create_frames(range(40, 44)))
    np.testing.assert_array_equal(windows.targets, synthetic.create_targets(windows.actions))
    with pytest.raises(InputError, match="past the end"):
        buffer.windows([37], 3)


def test_results_are_copies(buffer):
    buffer.targets()[:] = False
    buffer.pairs()[1][:] = 0
    buffer[0][2][:] = False
    assert buffer.targets()[0].tolist() == [True, False]
    assert buffer.pairs()[1][0] == 1


@pytest.mark.parametrize(
    ("observation", "names", "message"),
    [
        ((np.uint8, (9000, 9000)), ("a",), "a buffer supports 1 to 67,108,864"),
        ((np.uint8, (2,)), (), "1 to 1024 variables"),
        ((np.uint8, (2,)), ("a", "a"), "must be unique"),
        (object, ("a",), "Python objects"),
    ],
)
def test_invalid_layout_is_rejected(observation, names, message):
    with pytest.raises(InputError, match=message):
        Layout(np.dtype(observation), NO_ACTION, names)
