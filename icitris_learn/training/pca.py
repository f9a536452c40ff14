"""Fitting the linear encoder: principal components of images or of sensor readings."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from icitris_learn.data import FrameReader, TransitionSampler, check_finite, iterate_row_chunks
from icitris_learn.errors import DataError
from icitris_learn.limits import is_image
from icitris_learn.nn.encoders import PCAEncoder
from icitris_learn.nn.linalg import predict_linear
from icitris_learn.nn.transforms import Affine
from icitris_learn.training.loop import TrainingContext

MAX_COMPONENTS = 112
SAMPLE_SIZE = 8000
MAX_FOREGROUND = 0.1
# Each view of an image is (blur std as a fraction of its side, samples along a side). The sharp
# view keeps small things apart; in the broad one, a small thing that moves changes smoothly.
VIEWS = ((1 / 80, 32), (1 / 9, 11))
# Components weaker than this fraction of the strongest are noise in images, and rounding in
# vectors.
IMAGE_FLOOR, VECTOR_FLOOR = 1e-4, 1e-7


def fit_pca_encoder(
    read: FrameReader, count: int, shape: tuple[int, ...], context: TrainingContext
) -> PCAEncoder:
    """Fit on a sample of the `count` observations."""
    indices = np.sort(context.permute_indices(count)[:SAMPLE_SIZE].cpu().numpy())
    with context.initialize_modules():  # the low-rank SVD is randomized too
        return _initialize_encoder(read, indices, shape)


def _initialize_encoder(
    read: FrameReader, indices: np.ndarray, shape: tuple[int, ...]
) -> PCAEncoder:
    mean, spread = _mean_and_range(iterate_row_chunks(read, indices, shape))
    # Dividing by the range makes faint things count as much as bright ones. Pixels share a unit,
    # in which a small range is only noise; sensors each have a unit of their own.
    if is_image(shape):
        noise = _pixel_noise(next(iterate_row_chunks(read, indices[::31], shape)) - mean, shape)
        gain = 1 / spread.clamp(min=max(spread.max().item() / 8, 40 * noise))
    else:
        gain = 1 / spread.where(spread > 0, torch.inf)
    views: list[_Blur | _Unchanged]
    views = [_Blur(shape, *view) for view in VIEWS] if is_image(shape) else [_Unchanged()]
    seen = [
        [view((x - mean) * gain) for view in views]
        for x in iterate_row_chunks(read, indices, shape)
    ]
    parts = [torch.cat(part) for part in zip(*seen, strict=True)]
    scales = [part.square().sum(1).mean().rsqrt() for part in parts]  # each view counts the same
    features = torch.cat([part.mul_(scale) for part, scale in zip(parts, scales, strict=True)], 1)

    _, strengths, axes = torch.svd_lowrank(features, min(MAX_COMPONENTS + 24, *features.shape))
    variances = strengths[:MAX_COMPONENTS].square() / len(features)
    variances = variances[
        variances > variances[0] * (IMAGE_FLOOR if is_image(shape) else VECTOR_FLOOR)
    ]
    axes = axes[:, : len(variances)] / variances.mean().sqrt()

    background = _background(read(indices[:: 1 + len(indices) // 32]))
    components = PCAEncoder(len(mean), len(variances), sparse=len(background) > 0)
    components.background.copy_(background)
    components.mean.copy_(mean)
    pieces = axes.split([part.shape[1] for part in parts])
    for view, scale, piece in zip(views, scales, pieces, strict=True):
        components.weights += view.transposed(piece.T).T * gain[:, None] * scale
    for x in iterate_row_chunks(
        read, indices, shape
    ):  # least squares, as the components are uncorrelated
        components.patterns.addmm_(components(x).T, x - mean)
    components.patterns /= len(indices) * (variances / variances.mean())[:, None]
    return components


def _background(frames: np.ndarray) -> Tensor:
    """The flat frame that most bytes of these equal; empty if there is none."""
    rows = frames.reshape(len(frames), -1)
    usual = np.sort(rows, axis=0)[len(rows) // 2]
    is_sparse = frames.dtype == np.uint8 and (rows != usual).mean() < MAX_FOREGROUND
    return torch.as_tensor(usual if is_sparse else usual[:0])


def _mean_and_range(sample: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    rows = [(x.amin(0), x.amax(0), x.sum(0, dtype=torch.float64), len(x)) for x in sample]
    lows, highs, sums, sizes = zip(*rows, strict=True)
    spread = torch.stack(highs).amax(0) - torch.stack(lows).amin(0)
    check_finite(spread)
    if not spread.any():
        raise DataError("the observations never change, so there is nothing to learn from them")
    return (torch.stack(sums).sum(0) / sum(sizes)).float(), spread


def _pixel_noise(centred: Tensor, shape: tuple[int, ...]) -> float:
    """The std of independent noise: most differences between neighboring pixels are just that."""
    differences = centred.view(-1, *shape).diff(dim=2)
    return differences.abs().median().item() / 0.954 if differences.numel() else 0.0


class _Blur:
    """A separable Gaussian blur with subsampling, on flattened channels-last images."""

    def __init__(self, shape: tuple[int, ...], fraction: float, samples: int) -> None:
        self.rows, self.columns = (self._kernel(side, fraction, samples) for side in shape[:2])

    @staticmethod
    def _kernel(side: int, fraction: float, samples: int) -> Tensor:
        samples = min(samples, side)
        centres = (torch.arange(samples) + 0.5) * side / samples
        distances = torch.arange(side) + 0.5 - centres[:, None]
        return torch.softmax(-0.5 * (distances / (fraction * side)).square(), 1)

    def __call__(self, images: Tensor) -> Tensor:
        return _filter(images, self.rows, self.columns)

    def transposed(self, blurred: Tensor) -> Tensor:
        return _filter(blurred, self.rows.T, self.columns.T)


def _filter(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    images = images.reshape(len(images), rows.shape[1], columns.shape[1], -1)
    return torch.einsum("ih,bhwc,jw->bijc", rows, images, columns).flatten(1)


class _Unchanged:
    def __call__(self, vectors: Tensor) -> Tensor:
        return vectors

    transposed = __call__


SPARE_COMPONENTS, MIN_PREDICTABILITY, NOISE_MARGIN = 2, 0.05, 400


def equalize_sensor_components(components: Tensor, sampler: TransitionSampler) -> Affine:
    """Gives the leading components equal variance, as far as the noise allows.

    Sensors that respond almost alike tell their variables apart by a small difference, which an
    autoencoder would neglect. The weakest component that is unpredictable is taken for the noise.
    """
    before, after, _ = sampler.get_rows(components)
    variances = after.var(0)
    unpredictable = variances[
        predict_linear(before, after, before).var(0) < MIN_PREDICTABILITY * variances
    ]
    noise = unpredictable.min().item() if len(unpredictable) else 0.0
    leading = variances[: sampler.variable_count + SPARE_COMPONENTS]
    squares = 1 / variances.clamp(min=max(leading.min().item(), NOISE_MARGIN * noise))
    return Affine.from_matrix(torch.diag((squares / (squares * variances).mean()).sqrt()).float())
