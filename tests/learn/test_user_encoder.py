import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import icitris_envs
import icitris_learn
from icitris_learn import DataError
from icitris_learn.nn.exported import ExportedEncoder
from icitris_learn.serialization.registry import describe_modules, load_modules, serialize_weights


class ConvolutionalBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.tensor(255.0)  # neither a parameter nor a buffer
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ELU(inplace=True), nn.Dropout(0.5)
        )

    def forward(self, images):
        images /= self.scale
        return self.layers(images.permute(0, 3, 1, 2)).reshape(images.shape[0], -1)


class AttentionBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 48))
        self.layer = nn.TransformerEncoderLayer(48, 4, 32, batch_first=True)

    def forward(self, images):
        tokens = torch.cat([self.token.expand(images.shape[0], -1, -1), images.flatten(2) / 255], 1)
        is_late = torch.arange(17)[:, None] > 12
        return self.layer(tokens).masked_fill(is_late, -torch.inf).max(1).values.double()


class Branching(nn.Module):
    def forward(self, images):
        return images.flatten(1) if images.sum() > 0 else -images.flatten(1)


def trace(module):
    return ExportedEncoder.trace(module, 255 * torch.rand(3, 16, 16, 3), decoder_rank=4)


@pytest.mark.parametrize("module_type", [ConvolutionalBackbone, AttentionBackbone])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_stored_program_equals_the_module(module_type, batch_size):
    module, images = module_type(), 255 * torch.rand(batch_size, 16, 16, 3)
    encoder = trace(module)
    description = json.loads(json.dumps(describe_modules([encoder]), allow_nan=False))
    (loaded,) = load_modules(description, serialize_weights([encoder]))
    assert module.training
    assert loaded.compute_hash() == encoder.compute_hash() != trace(module_type()).compute_hash()
    actual = loaded(images.flatten(1))
    assert torch.allclose(actual, module.eval()(images).float(), atol=1e-5)


@pytest.mark.parametrize("name", ["aten.from_file.default", "prims.sin.default", "attrgetter"])
def test_stored_program_names_only_tensor_operators(name):
    config = deepcopy(trace(nn.Flatten()).config)
    config["program"]["steps"][0][0] = name
    with pytest.raises(ValueError, match="not supported"):
        ExportedEncoder(**config)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (np.ravel, "must be a torch.nn.Module"),
        (nn.Conv2d(3, 4, 3), "channels last"),
        (nn.Identity(), "flatten or pool"),
        (Branching(), "cannot be traced"),
    ],
)
def test_fit_rejects_an_unusable_encoder(voronoi, encoder, message):
    with pytest.raises(DataError, match=message):
        icitris_learn.fit(voronoi, encoder=encoder, progress=False)


@pytest.mark.training
def test_model_with_an_encoder_loads_without_the_module(voronoi, tmp_path):
    module = ConvolutionalBackbone()
    options = {"out": tmp_path, "effort": 0.5, "progress": False}
    icitris_learn.fit(voronoi, encoder=module, **options)
    model, frames = icitris_learn.load(tmp_path), icitris_envs.open_buffer(voronoi)[:200][0]
    assert icitris_learn.evaluate(model, voronoi).as_dict()["r2_diag"] > 0.9
    features = module.eval()(torch.tensor(frames).float()).detach()
    assert torch.allclose(model.transforms[0].reader()(frames), features, atol=1e-5)
    errors = model.decode(model.encode(frames)) - frames.astype(float)
    assert np.square(errors).mean() < 0.1 * frames.var(0).mean()
    with pytest.raises(DataError, match="another encoder"):
        icitris_learn.fit(voronoi, encoder=ConvolutionalBackbone(), resume=True, **options)
