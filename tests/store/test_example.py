"""`example-v1` was written by icitris 0.1.0, and every later release must read it. Do not edit it.

It holds two short episodes of two-variable Voronoi. The expected values are those that the
environment returned while it was recorded.
"""

import hashlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zstandard

from icitris_envs import BufferWriter, open_buffer, open_truth

EXAMPLE = Path(__file__).parent / "example-v1"
FRAMES_DIGEST = "979e74d6205b612c"
TARGETS = [[1, 0], [0, 0], [1, 1], [0, 1], [1, 0]]


def compute_digest(values):
    return hashlib.sha256(np.ascontiguousarray(values)).hexdigest()[:16]


def test_version_1_transitions_are_read():
    buffer = open_buffer(EXAMPLE)
    assert (buffer.variable_names, buffer.observation_shape) == (("c0", "c1"), (16, 16, 3))
    assert compute_digest(buffer.frames(slice(None))) == FRAMES_DIGEST
    assert np.array(buffer.pairs()).tolist() == [[0, 1, 2, 4, 5], [1, 2, 3, 5, 6]]
    assert buffer.targets().tolist() == buffer.actions().tolist() == TARGETS
    assert buffer.rewards() == pytest.approx([0, 1.3346, 0, 1.2739, 0], abs=1e-4)
    assert buffer.episode_ids().tolist() == [0, 0, 0, 1, 1]
    assert buffer.truncated().tolist() == [0, 0, 1, 0, 0]
    assert not buffer.terminated().any()


def test_version_1_truth_is_read():
    truth = open_truth(EXAMPLE)
    assert truth.system.instant_graph.tolist() == [[0, 1], [0, 0]]
    assert truth.system.temporal_graph.all()
    assert compute_digest(truth.factors()) == "15b769f595de8787"
    assert np.argwhere(truth.applied_targets()).tolist() == [[3, 0], [5, 1], [6, 0]]
    assert compute_digest(truth.independent()[0]) == "b887ae0a34535694"
    assert compute_digest(truth.triplets().frames) == "ca8c2b1ed7918be7"
    assert truth.triplets().from_second.tolist() == [[1, 0], [1, 0]]


def test_version_1_accepts_appends(tmp_path):
    old, path = open_buffer(EXAMPLE), shutil.copytree(EXAMPLE, tmp_path / "copy")
    with BufferWriter(path, append=True) as writer:
        writer.begin(old.layout, open_truth(path).system)
        writer.add(old.frames(3), old.layout.create_start_steps(1, 2)[0], ([0, 0], [0, 0]))
    np.testing.assert_array_equal(open_buffer(path).frames(slice(None)), old.frames([*range(7), 3]))


def test_new_buffer_matches_documented_format(synthetic, tmp_path):
    synthetic.write_buffer(tmp_path, range(9))
    assert json.loads((tmp_path / "buffer.json").read_text())["version"] == 1
    stream = io.BytesIO((tmp_path / "frames.zst").read_bytes())
    raw = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True).read()
    assert raw == synthetic.create_frames(range(9)).tobytes()
    steps = np.fromfile(tmp_path / "steps.bin", "<i8, <i8, <f8, ?, ?, 2?, <i8")
    assert steps["f0"].tolist() == list(range(-1, 8))
    assert steps["f2"].tolist() == [value / 2 for value in range(9)]
    np.testing.assert_array_equal(steps["f5"], synthetic.create_targets(range(9)))
    truth = np.fromfile(tmp_path / "truth/factors.bin", "2<f8, 2?")
    assert truth["f0"][:, 1].tolist() == [-value for value in range(9)]
