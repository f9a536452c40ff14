import gc

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image

from icitris_learn import (
    DataError,
    from_arrays,
    from_transitions,
    open_data,
    shrink,
    stack_frames,
)

STEPS = np.arange(12)
TARGETS = np.c_[STEPS % 2, STEPS % 3 == 0]


def write_targets(path, rows=TARGETS):
    np.savetxt(path, rows, "%d", ",", header="do_a,do_b", comments="")


def sample_images(shape):
    return np.random.default_rng(0).integers(256, size=(len(STEPS), *shape), dtype=np.uint8)


def write_images(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        iio.imwrite(directory / f"frame{index}.png", frame)
    return directory


def test_targets_in_row_t_label_the_transition_into_row_t():
    before, after, targets = from_arrays(STEPS[:, None], TARGETS, STEPS // 5)[:]
    assert after.ravel().tolist() == [1, 2, 3, 4, 6, 7, 8, 9, 11]
    np.testing.assert_array_equal(before, after - 1)
    np.testing.assert_array_equal(targets, TARGETS[after.ravel()])
    np.testing.assert_array_equal(from_arrays(STEPS[:, None], TARGETS[1:]).targets(), TARGETS[1:])


def test_transitions_round_trip_and_join_into_episodes(tmp_path):
    expected = np.c_[[0, 1, 7, 3, 4]], np.c_[[1, 2, 8, 4, 5]], TARGETS[:5]
    np.savez(tmp_path / "steps", before=expected[0], after=expected[1], targets=expected[2])
    for buffer in (from_transitions(*expected), open_data(tmp_path / "steps.npz")):
        np.testing.assert_equal(buffer[:], expected)
        assert buffer.episode_ids().tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((STEPS[:, None], TARGETS[:5]), "12 observations, 5 rows"),
        ((STEPS[:, None], TARGETS / 2), "row 0, column 1 of the targets is 0.5"),
        ((STEPS[:, None], STEPS), r"\(steps, variables\)"),
        (([[1], [2, 3]], TARGETS), "differ in shape"),
        ((STEPS[:, None], np.zeros((12, 33))), "33 variables"),
        ((np.broadcast_to(0, (12, 4000, 4000, 3)), TARGETS), "shrink"),
        ((np.zeros((12, 3, 8, 8)), TARGETS), "channels-first"),
        ((np.zeros((12, 12, 64, 64)), TARGETS), "channels-first"),
        (STEPS, "not ndarray"),
    ],
)
def test_invalid_arrays_are_rejected(data, message):
    with pytest.raises(DataError, match=message):
        open_data(data)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (5, 7, 4)])
def test_images_are_read_exactly_and_in_natural_order(tmp_path, shape):
    write_targets(write_images(tmp_path / "frames", sample_images(shape)) / "targets.csv")
    buffer = open_data(tmp_path / "frames")
    np.testing.assert_array_equal(buffer.frames(slice(None)), sample_images(shape))
    np.testing.assert_array_equal(buffer.targets(), TARGETS[1:])
    temporary_directory = buffer.path
    del buffer
    gc.collect()
    assert not temporary_directory.exists()


def test_subdirectories_are_episodes_and_a_file_column_sets_the_order(tmp_path):
    frames = sample_images((4, 4))
    write_images(tmp_path / "all/run2", frames[:7])
    write_images(tmp_path / "all/run10", frames[7:])
    write_targets(tmp_path / "all.csv")
    buffer = open_data(tmp_path / "all")
    assert [len(episode) for episode in buffer.episodes()] == [7, 5]
    np.testing.assert_array_equal(buffer.frames(slice(None)), frames)
    (tmp_path / "log.csv").write_text("file,do_a\nframe3.png,0\nframe1.png,1\n")
    buffer = open_data(tmp_path / "all/run2", targets=tmp_path / "log.csv")
    np.testing.assert_array_equal(buffer.frames(slice(None)), frames[[3, 1]])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda file: Image.new("RGB", (8, 6)).save(file),
            r"frame3.png has a frame of shape \(6, 8, 3",
        ),
        (lambda file: Image.new("I;16", (6, 6)).save(file), "frame3.png.*uint16"),
        (lambda file: Image.new("1", (9000, 4000)).save(file), "9000 × 4000 pixels"),
        (lambda file: file.write_bytes(file.read_bytes()[:60]), "frame3.png cannot be decoded"),
        (lambda file: file.unlink(), "11 frames.*12 rows"),
        (lambda file: file.with_name("targets.csv").unlink(), "--targets"),
    ],
)
def test_a_corrupt_directory_is_rejected(tmp_path, corrupt, message):
    write_targets(write_images(tmp_path / "frames", sample_images((6, 6, 3))) / "targets.csv")
    corrupt(tmp_path / "frames/frame3.png")
    with pytest.raises(DataError, match=message):
        open_data(tmp_path / "frames")


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_a_video_is_shrunk_and_must_match_its_targets(tmp_path, suffix):
    if suffix == "mp4":
        pytest.importorskip("imageio_ffmpeg")
    clip, levels = tmp_path / f"clip.{suffix}", (20 * STEPS).astype(np.uint8)
    iio.imwrite(clip, np.tile(levels[:, None, None, None], (1, 160, 320, 3)))
    write_targets(tmp_path / "clip.csv")
    frames = open_data(clip).frames(slice(None))
    assert frames.shape == (12, 64, 128, 3)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), levels, atol=3)
    for rows, message in ((TARGETS[1:], "more than 11"), (np.r_[TARGETS, TARGETS], "12 frames")):
        write_targets(tmp_path / "clip.csv", rows)
        with pytest.raises(DataError, match=message):
            open_data(clip)
    clip.write_bytes(b"no video")
    with pytest.raises(DataError, match="cannot be decoded"):
        open_data(clip)


def test_shrinking_averages_each_channel_separately():
    frames = sample_images((12, 18, 4))
    expected = frames.reshape(12, 4, 3, 6, 3, 4).mean((2, 4))
    np.testing.assert_allclose(shrink(frames, 6), expected, atol=0.5)


@pytest.mark.parametrize("shape", [(2,), (4, 5), (4, 5, 3)])
def test_stacks_do_not_cross_episodes_and_match_stack_frames(shape):
    frames = sample_images(shape)
    buffer = open_data(from_arrays(frames, TARGETS, [0] * 5 + [1] * 2 + [2] * 5), stack=3)
    join = np.hstack if len(shape) == 1 else np.dstack
    before, after, targets = buffer[:]
    newest = [3, 4, 10, 11]
    np.testing.assert_array_equal(after, [join(frames[t - 2 : t + 1]) for t in newest])
    np.testing.assert_array_equal(before, [join(frames[t - 3 : t]) for t in newest])
    np.testing.assert_array_equal(targets, TARGETS[newest])
    np.testing.assert_array_equal(stack_frames(frames[8:], 3), after[2:])
