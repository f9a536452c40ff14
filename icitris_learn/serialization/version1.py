"""The migration of version 1 model descriptions. The weights have the same layout in version 2."""

from typing import Any

from icitris_learn.limits import is_image

TAGS = {
    "Affine": "affine",
    "Autoencoder": "mlp_autoencoder",
    "AutoregressiveFlow": "autoregressive_flow",
    "Components": "pca_encoder",
    "ConvolutionalAutoencoder": "convolutional_autoencoder",
    "Dynamics": "dynamics",
    "Flow": "monotone_flow",
    "Glimpses": "object_crop_encoder",
    "Pathways": "multi_branch_encoder",
    "Ridge": "block_denoiser",
    "Shear": "shear",
}
# Version 1 did not measure the frames; this range suits any uint8 images.
UINT8_PEAK_RANGE = (32, 255)


def migrate_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the version 2 form of a version 1 description."""
    transforms, dynamics = ([*map(_migrate_module, stored[key])] for key in ("maps", "dynamics"))
    has_uint8_images = stored["observation_dtype"] == "uint8" and is_image(
        stored["observation_shape"]
    )
    return stored | {
        "transforms": transforms,
        "dynamics": dynamics[0] if dynamics else None,
        "shared_depth": _get_shared_depth([entry["kind"] for entry in stored["maps"]]),
        "peak_range": UINT8_PEAK_RANGE if has_uint8_images else None,
        "has_recorded_states": bool(dynamics),
    }


def _migrate_module(entry: dict[str, Any]) -> dict[str, Any]:
    config = dict(entry)
    return {"type": TAGS[config.pop("kind")], "config": config}


def _get_shared_depth(kinds: list[str]) -> int:
    """The shared features end with the first autoencoder's standardization."""
    if kinds[0] == "Glimpses":
        return 1
    depth = 2 + (kinds.index("Autoencoder") if "Autoencoder" in kinds else 0)
    return [*kinds[:depth], "AutoregressiveFlow"].index("AutoregressiveFlow")
