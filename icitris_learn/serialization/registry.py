"""Modules as `{"type": tag, "config": {...}}` descriptions, with their weights in safetensors."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import nn

from icitris_learn.causal.dynamics import Dynamics
from icitris_learn.nn.actions import ActionEncoder, TargetPredictor
from icitris_learn.nn.encoders import ConvolutionalAutoencoder, PCAEncoder
from icitris_learn.nn.exported import ExportedEncoder
from icitris_learn.nn.flows import AutoregressiveFlow, Flow, Shear
from icitris_learn.nn.foreground import BlockDenoiser, MultiBranchEncoder, ObjectCropEncoder
from icitris_learn.nn.initialization import GeneratorMode
from icitris_learn.nn.neural_encoder import NeuralEncoder
from icitris_learn.nn.quantizer import BlockQuantizer
from icitris_learn.nn.stacks import FrameStackEncoder, MotionEncoder
from icitris_learn.nn.transforms import Affine, Autoencoder, SerializableModule

# A tag's weight layout and arithmetic never change; a changed module needs a new tag.
MODULE_TYPES: dict[str, type[SerializableModule]] = {
    "action_encoder": ActionEncoder,
    "affine": Affine,
    "autoregressive_flow": AutoregressiveFlow,
    "block_denoiser": BlockDenoiser,
    "block_quantizer": BlockQuantizer,
    "convolutional_autoencoder": ConvolutionalAutoencoder,
    "dynamics": Dynamics,
    "exported_encoder": ExportedEncoder,
    "frame_stack_encoder": FrameStackEncoder,
    "mlp_autoencoder": Autoencoder,
    "monotone_flow": Flow,
    "motion_encoder": MotionEncoder,
    "multi_branch_encoder": MultiBranchEncoder,
    "neural_encoder": NeuralEncoder,
    "object_crop_encoder": ObjectCropEncoder,
    "pca_encoder": PCAEncoder,
    "shear": Shear,
    "target_predictor": TargetPredictor,
}

NESTED_KEY = "transforms"  # its value in a config is a list of modules
# Constructors loop over these config values, which the meta device does not make cheap.
REPEAT_KEYS = ("blocks", "depth")
MAX_REPEAT_COUNT = 64
MAX_LIST_LENGTH = 1024
MAX_MODULE_COUNT = 64


def describe_modules(modules: Sequence[SerializableModule]) -> list[dict[str, Any]]:
    tags = {module_type: tag for tag, module_type in MODULE_TYPES.items()}
    return [
        {"type": tags[type(module)], "config": _convert_nested(module.config, describe_modules)}
        for module in modules
    ]


def _construct_modules(descriptions: list[dict[str, Any]]) -> list[SerializableModule]:
    _check_counts(descriptions)
    return [
        MODULE_TYPES[d["type"]](**_convert_nested(d["config"], _construct_modules))
        for d in descriptions
    ]


def _convert_nested(config: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {key: convert(value) if key == NESTED_KEY else value for key, value in config.items()}


def serialize_weights(
    modules: Sequence[SerializableModule], metadata: dict[str, str] | None = None
) -> bytes:
    weights = nn.ModuleList(modules).state_dict()
    return safetensors.torch.save({k: v.cpu().contiguous() for k, v in weights.items()}, metadata)


def hash_modules(modules: Sequence[SerializableModule]) -> str:
    return hashlib.sha256(serialize_weights(modules)).hexdigest()[:16]


def load_modules(descriptions: list[dict[str, Any]], content: bytes) -> list[Any]:
    """Return the frozen modules on the CPU. Nothing is allocated unless `content` holds it.

    Raises:
        ValueError: The descriptions do not match the weights in `content`.
    """
    weights = safetensors.torch.load(content)

    def construct(device: str) -> nn.ModuleList:
        with torch.device(device):
            return nn.ModuleList(_construct_modules(descriptions))

    with GeneratorMode(torch.Generator()):  # the initial weights are discarded
        expected = construct("meta").state_dict()
        for name in expected | weights:
            if (
                name not in expected
                or name not in weights
                or expected[name].shape != weights[name].shape
            ):
                raise ValueError(f"the weight {name} is missing, unexpected or of another shape")
            if not weights[name].isfinite().all():
                raise ValueError(f"the weight {name} is not finite")
        modules = construct("cpu")
    modules.load_state_dict(weights)
    return list(modules.requires_grad_(False))


def _check_counts(descriptions: list[dict[str, Any]]) -> None:
    if len(descriptions) > MAX_MODULE_COUNT:
        raise ValueError(f"there are more than {MAX_MODULE_COUNT} modules")
    for description in descriptions:
        for key, value in description["config"].items():
            is_too_long = isinstance(value, list) and len(value) > MAX_LIST_LENGTH
            if is_too_long or (key in REPEAT_KEYS and value > MAX_REPEAT_COUNT):
                raise ValueError(f"{key} of {description['type']} is too large")
            if key == "assignment" and set(value) != set(range(len(set(value)))):
                raise ValueError(f"the assignment of {description['type']} skips a block")
