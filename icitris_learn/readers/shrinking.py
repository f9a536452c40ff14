"""Downscaling of images by area averaging."""

from collections.abc import Iterable

import numpy as np

from icitris_learn.errors import DataError
from icitris_learn.readers.options import LONGEST_SIDE


def shrink(images: Iterable[np.ndarray], longest_side: int = LONGEST_SIDE) -> np.ndarray:
    """(N, H, W) or (N, H, W, C) images, shrunk one at a time as the frames of a video are.

    Each new pixel is the mean of those that it covers. Proportions and the type stay the same,
    and images that fit already are not changed.
    """
    if not isinstance(longest_side, int | np.integer) or longest_side < 1:
        raise DataError(f"longest_side must be an integer of at least 1, not {longest_side!r}")
    return np.stack([_shrink_image(np.asarray(image), longest_side) for image in images])


def _shrink_image(image: np.ndarray, longest_side: int) -> np.ndarray:
    if image.ndim not in (2, 3):
        raise DataError(
            f"an image has the shape {image.shape}; give (N, height, width) or (N, height, width, "
            "channels)"
        )
    scale, resized = longest_side / max(image.shape[:2]), image
    if scale >= 1:
        return image
    for size in image.shape[:2]:
        edges = np.linspace(0, size, max(1, round(size * scale)) + 1).round().astype(int)
        bands = np.split(resized, edges[1:-1])
        resized = np.stack([band.mean(0, np.result_type(image, "f4")) for band in bands], 1)
    return (resized if image.dtype.kind == "f" else resized.round()).astype(image.dtype)
