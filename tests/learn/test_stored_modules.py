"""A stored module must behave the same in every release. Never regenerate an entry of `kinds.json`.

Real weights would take megabytes, so they come from a formula. A new kind needs a new entry.
"""

import json
import zlib
from pathlib import Path

import pytest
import torch

from icitris_learn.serialization.registry import MODULE_TYPES
from icitris_learn.serialization.version1 import TAGS

PINNED = json.loads((Path(__file__).with_name("example-v1") / "kinds.json").read_bytes())


def create_values(shape, name):
    count = torch.Size(shape).numel()
    steps = torch.arange(count, dtype=torch.float64)
    return (steps.square() * 0.37 + zlib.crc32(name.encode()) % 100).sin().float().view(shape)


@torch.no_grad()
def compute_checksums(kind, sizes, inputs):
    module = MODULE_TYPES[TAGS.get(kind, kind)](**sizes).eval()
    for name, weight in module.named_parameters():
        weight.copy_(create_values(weight.shape, name) * max(weight.shape[-2:]) ** -0.5)
    for name, buffer in module.state_dict().items():
        if buffer.is_floating_point() and name not in dict(module.named_parameters()):
            buffer.add_(0.05 * create_values(buffer.shape, name).abs())
    rows = 0.5 + 0.4 * create_values((2, inputs), "inputs")
    rows[:, : 3 * inputs // 4] *= 0.2
    outputs = module(rows)
    layout = sorted((name, tuple(weight.shape)) for name, weight in module.state_dict().items())
    sums = [
        x @ create_values((x.shape[1], 2), "sums") for x in (outputs, module.inverse(outputs / 2))
    ]
    return zlib.crc32(repr(layout).encode()), torch.cat(sums).flatten().tolist()


@pytest.mark.parametrize("entry", PINNED, ids=lambda entry: entry["kind"])
def test_stored_module_keeps_its_layout_and_outputs(entry):
    layout, sums = compute_checksums(entry["kind"], entry["sizes"], entry["inputs"])
    assert layout == entry["layout"]
    assert sums == pytest.approx(entry["sums"], rel=2e-3, abs=2e-3)


def test_every_module_type_is_pinned():
    pinned = {TAGS.get(entry["kind"], entry["kind"]) for entry in PINNED}
    # The example model, test_actions.py and test_stacks.py pin the others.
    others = {"dynamics", "action_encoder", "target_predictor", "frame_stack_encoder"}
    assert pinned == set(MODULE_TYPES) - others
