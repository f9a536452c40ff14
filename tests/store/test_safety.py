import errno
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from icitris_envs import export_published
from icitris_envs.errors import InputError
from icitris_envs.store import writer as writer_module
from icitris_envs.store.merge import merge_buffers
from icitris_envs.store.reader import open_buffer
from icitris_envs.store.truth import open_truth
from icitris_envs.store.writer import BufferWriter

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")

# Adds frames indefinitely and commits often, so that a kill is likely to interrupt a commit.
WRITER_SCRIPT = """
import resource, sys
from conftest import SyntheticFrames
from icitris_envs.store import writer
writer.COMMIT_INTERVAL_SECONDS = 0.002
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
synthetic = SyntheticFrames()
with writer.BufferWriter(sys.argv[1], append=True) as sink:
    sink.begin(synthetic.layout, synthetic.system)
    synthetic.add_episode(sink, range(10**9))
"""


def start_writer(path, file_size_limit=2**30):
    command = [sys.executable, "-B", "-c", WRITER_SCRIPT, str(path), str(file_size_limit)]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True)


def wait_for_new_transitions(buffer):
    deadline = time.monotonic() + 60
    while not buffer.refresh():
        assert time.monotonic() < deadline, "nothing was committed"
        time.sleep(0.005)


@posix_only
def test_killed_writer_leaves_appendable_buffer(synthetic, tmp_path):
    episodes = [range(3)]
    reader = open_buffer(synthetic.write_buffer(tmp_path, *episodes))
    for delay in (0, 0.007, 0.031):
        with start_writer(tmp_path) as process:
            try:
                wait_for_new_transitions(reader)
                with pytest.raises(InputError, match="another writer"):
                    BufferWriter(tmp_path, append=True)
                time.sleep(delay)
            finally:
                process.kill()
        assert open_buffer(tmp_path).frame_count >= reader.frame_count
        reader.refresh()
        episodes.append(range(reader.frame_count - sum(map(len, episodes))))
    synthetic.write_buffer(tmp_path, range(5), append=True)
    synthetic.assert_contents(open_buffer(tmp_path), *episodes, range(5))
    assert open_truth(tmp_path).factors()[:, 0].tolist() == [
        value for values in [*episodes, range(5)] for value in values
    ]


@posix_only
def test_full_disk_stops_recording_and_keeps_commits(synthetic, tmp_path):
    synthetic.write_buffer(tmp_path, range(3))
    with start_writer(tmp_path, file_size_limit=2_000_001) as process:
        message = process.communicate()[1]
    committed_count = open_buffer(tmp_path).frame_count
    reported = re.search(r"keeps at least the ([\d,]+) frames", message)[1]
    assert 3 <= int(reported.replace(",", "")) <= committed_count
    assert (tmp_path / "frames.zst").stat().st_size == 2_000_001
    synthetic.write_buffer(tmp_path, range(4), append=True)
    synthetic.assert_contents(open_buffer(tmp_path), range(3), range(committed_count - 3), range(4))


@pytest.mark.parametrize("failing_sync", range(6))
def test_commit_is_atomic(synthetic, tmp_path, monkeypatch, failing_sync):
    monkeypatch.setattr(writer_module, "COMMIT_INTERVAL_SECONDS", 1000)
    calls = iter(range(100))

    def sync(descriptor):
        if next(calls) == failing_sync:
            raise OSError(errno.ENOSPC, "No space left on device")

    with BufferWriter(synthetic.write_buffer(tmp_path, range(3)), append=True) as writer:
        writer.begin(synthetic.layout, synthetic.system)
        synthetic.add_episode(writer, range(20))
        with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*--append"):
            patch.setattr(os, "fsync", sync)
            writer.commit()
        with pytest.raises(OSError, match="No space"):
            synthetic.add_frame(writer, 20)
    # Four data files and the new manifest are synced before it replaces the old one.
    committed = [range(3), range(20)] if failing_sync == 5 else [range(3)]
    synthetic.write_buffer(tmp_path, range(2), append=True)
    synthetic.assert_contents(open_buffer(tmp_path), *committed, range(2))


def test_idle_writer_commits_periodically(synthetic, tmp_path):
    with BufferWriter(tmp_path) as writer:
        writer.begin(synthetic.layout)
        reader = open_buffer(tmp_path)
        synthetic.add_episode(writer, range(2))
        wait_for_new_transitions(reader)
    synthetic.assert_contents(reader, range(2))
    with pytest.raises(InputError, match="closed"):
        synthetic.add_frame(writer, 2)


def test_unused_writer_leaves_directory_usable(synthetic, tmp_path):
    with BufferWriter(tmp_path), pytest.raises(InputError, match="committed nothing"):
        open_buffer(tmp_path)
    synthetic.assert_contents(open_buffer(synthetic.write_buffer(tmp_path, range(2))), range(2))


def test_rejected_append_leaves_buffer_unchanged(synthetic, tmp_path, snapshot_files):
    before = snapshot_files(synthetic.write_buffer(tmp_path, range(5)))
    with pytest.raises(InputError, match=r"already holds 5 frames.*--append"):
        BufferWriter(tmp_path)
    other_source = replace(synthetic.layout, source={"environment": {"id": "Other-v0"}})
    other_graph = replace(synthetic.system, instant_graph=np.zeros((2, 2), bool))
    for layout, system, message in [
        (other_source, synthetic.system, "id is None, not 'Other-v0'"),
        (synthetic.layout, other_graph, "causal system differs"),
        (synthetic.layout, None, "ground truth"),
    ]:
        with (
            BufferWriter(tmp_path, append=True) as writer,
            pytest.raises(InputError, match=message),
        ):
            writer.begin(layout, system)
    with BufferWriter(tmp_path, append=True), pytest.raises(InputError, match="another writer"):
        BufferWriter(tmp_path, append=True)
    assert snapshot_files(tmp_path) == before


def test_writer_never_overwrites_other_files(tmp_path):
    (tmp_path / "steps.bin").write_text("mine")
    with pytest.raises(InputError, match="not a buffer"):
        BufferWriter(tmp_path, append=True)
    with pytest.raises(InputError, match="is a file"):
        BufferWriter(tmp_path / "steps.bin")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("corruption", ["delete", "truncate", "flip"])
@pytest.mark.parametrize(
    "name", ["buffer.json", "frames.zst", "blocks.bin", "steps.bin", "truth/factors.bin"]
)
def test_corruption_is_detected(synthetic, tmp_path, name, corruption):
    path = synthetic.write_buffer(tmp_path, range(30)) / name
    data = bytearray(path.read_bytes())
    path.unlink()
    if corruption != "delete":
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data if corruption == "flip" else data[: len(data) // 2])
    with pytest.raises(InputError, match=Path(name).name):
        open_buffer(tmp_path)[:]
        open_truth(tmp_path).factors()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "files": None}, "format version 2.*upgrade icitris"),
        ({"format": "other"}, "does not describe"),
        ({"frames": 31}, "corrupt"),
        ({"frames": "30"}, "corrupt"),
        ({"files": {}}, "corrupt"),
        ({"observation": {"dtype": "object", "shape": []}}, "corrupt"),
        ({"observation": {"dtype": "uint8", "shape": [40, 40, 4]}}, "corrupt"),
    ],
)
def test_invalid_manifest_is_rejected(synthetic, tmp_path, change, message):
    path = synthetic.write_buffer(tmp_path, range(30)) / "buffer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_buffer(tmp_path)[0]


def test_buffer_opens_without_truth(synthetic, tmp_path):
    shutil.rmtree(synthetic.write_buffer(tmp_path, range(9)) / "truth")
    synthetic.assert_contents(open_buffer(tmp_path), range(9))
    with pytest.raises(InputError, match="no ground truth"):
        open_truth(tmp_path)


def test_merging_keeps_every_episode_and_its_truth(synthetic, tmp_path, snapshot_files):
    first = synthetic.write_buffer(tmp_path / "first", range(20), range(20, 23))
    second = synthetic.write_buffer(tmp_path / "second", range(23, 40))
    before = snapshot_files(first)
    merged = merge_buffers([first, second], tmp_path / "merged")
    synthetic.assert_contents(merged, range(20), range(20, 23), range(23, 40))
    assert merged.episode_ids().tolist() == [0] * 19 + [1] * 2 + [2] * 16
    truth = open_truth(merged.path)
    assert truth.factors()[:, 0].tolist() == list(range(40))
    np.testing.assert_array_equal(truth.applied_targets(), synthetic.create_targets(range(1, 41)))
    np.testing.assert_array_equal(
        truth.system.unscored_temporal, synthetic.system.unscored_temporal
    )
    assert truth.system.factors == synthetic.system.factors
    assert snapshot_files(first) == before


def test_failed_merge_leaves_no_files(synthetic, tmp_path):
    first = synthetic.write_buffer(tmp_path / "first", range(5))
    second = synthetic.write_buffer(tmp_path / "second", range(5))
    with pytest.raises(InputError, match="already exists"):
        merge_buffers([first], second)
    with pytest.raises(InputError, match="listed twice"):
        merge_buffers([first, first], tmp_path / "merged")
    (second / "frames.zst").write_bytes(bytes((second / "frames.zst").stat().st_size))
    with pytest.raises(InputError, match="corrupt"):
        merge_buffers([first, second], tmp_path / "merged")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


@posix_only
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_process_cannot_use_or_unlock_the_writer(synthetic, tmp_path, snapshot_files):
    with BufferWriter(tmp_path) as writer:
        writer.begin(synthetic.layout)
        synthetic.add_episode(writer, range(3))
        writer.commit()
        expected = snapshot_files(tmp_path)

        def use_inherited_writer():
            with pytest.raises(InputError, match="forked process"):
                synthetic.add_frame(writer, 9)
            writer.close()

        process = multiprocessing.get_context("fork").Process(target=use_inherited_writer)
        process.start()
        process.join(timeout=60)
        assert process.exitcode == 0 and snapshot_files(tmp_path) == expected
        with pytest.raises(InputError, match="another writer"):
            BufferWriter(tmp_path, append=True)
        synthetic.add_frame(writer, 3)
    synthetic.assert_contents(open_buffer(tmp_path), range(4))


def test_a_second_begin_keeps_the_frames(synthetic, tmp_path):
    with BufferWriter(tmp_path) as writer:
        for values in (range(3), range(4)):
            writer.begin(synthetic.layout)
            synthetic.add_episode(writer, values)
            writer.commit()
    synthetic.assert_contents(open_buffer(tmp_path), range(3), range(4))


@pytest.mark.parametrize(
    "write", [lambda source, out: merge_buffers([source], out), export_published]
)
def test_the_output_may_be_the_working_directory(synthetic, tmp_path, monkeypatch, write):
    source = synthetic.write_buffer(tmp_path / "source", range(5))
    (tmp_path / "output").mkdir()
    monkeypatch.chdir(tmp_path / "output")
    write(source, ".")
    np.testing.assert_array_equal(
        open_buffer(".").frames(slice(None)), synthetic.create_frames(range(5))
    )
    assert not list(Path().glob(".*"))
