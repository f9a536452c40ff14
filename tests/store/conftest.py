import numpy as np
import pytest

from icitris_envs.causal import CausalSystem, Factor
from icitris_envs.store.layout import Layout
from icitris_envs.store.writer import BufferWriter

SHAPE = (40, 40, 3)  # 4 frames fill a block, so short recordings span several


class SyntheticFrames:
    """Writes and verifies frames whose content is a function of one integer."""

    layout = Layout(np.dtype((np.uint8, SHAPE)), np.dtype("<i8"), ("a", "b"), {"environment": {}})
    system = CausalSystem(
        ("a", "b"),
        (Factor("a", 0), Factor("b", 1, "categorical", bound=3)),
        np.array([[False, True], [False, False]]),
        np.eye(2, dtype=bool),
        unscored_temporal=np.array([[False, True], [False, False]]),
    )

    @staticmethod
    def create_frames(values):
        frames = [np.random.default_rng(value).integers(256, size=SHAPE) for value in values]
        return np.array(frames, np.uint8).reshape(-1, *SHAPE)

    @staticmethod
    def create_targets(values):
        return np.stack([np.asarray(values) % 2 == 1, np.asarray(values) % 3 == 0], axis=-1)

    def add_frame(self, sink, value, is_start=False):
        previous = -1 if is_start else sink.frames_added - 1
        episode = sink.episodes_added - (not is_start)
        step = previous, episode, value / 2, False, False, self.create_targets(value), value
        sink.add(
            self.create_frames([value])[0], step, ([value, -value], self.create_targets(value + 1))
        )

    def add_episode(self, sink, values):
        for index, value in enumerate(values):
            self.add_frame(sink, value, is_start=index == 0)

    def write_buffer(self, path, *episodes, append=False):
        with BufferWriter(path, append) as writer:
            writer.begin(self.layout, self.system)
            for values in episodes:
                self.add_episode(writer, values)
        return path

    def assert_contents(self, buffer, *episodes):
        before = [value for values in episodes for value in values[:-1]]
        after = np.array([value for values in episodes for value in values[1:]], int)
        assert buffer.frame_count == sum(map(len, episodes))
        assert len(buffer) == len(after)
        expected = self.create_frames(before), self.create_frames(after), self.create_targets(after)
        for actual_array, expected_array in zip(buffer[:], expected, strict=True):
            np.testing.assert_array_equal(actual_array, expected_array)
        np.testing.assert_array_equal(buffer.actions(), after)
        np.testing.assert_array_equal(buffer.rewards(), after / 2)


@pytest.fixture(scope="session")
def synthetic():
    return SyntheticFrames()


@pytest.fixture(scope="session")
def snapshot_files():
    def read_files(directory):
        files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path.relative_to(directory): path.read_bytes() for path in files}

    return read_files
