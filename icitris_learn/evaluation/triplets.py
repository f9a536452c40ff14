"""The triplet distance: the error between a decoded frame's factors and the expected ones."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from icitris_learn.data import FrameReader, iterate_frame_chunks
from icitris_learn.evaluation.probe import Column, Probe
from icitris_learn.training.foreground import fit_crop_encoder
from icitris_learn.training.loop import TrainingContext
from icitris_learn.training.pca import fit_pca_encoder

STEP_COUNT = 2000


class FactorPredictor:
    """A supervised network, trained to predict the factors `columns` from `read`'s frames."""

    def __init__(
        self, read: FrameReader, shape: tuple[int, ...], columns: Sequence[Column]
    ) -> None:
        frame_count, context = len(columns[0].values), TrainingContext.create()
        encoder = fit_crop_encoder(read, frame_count, shape, context) or fit_pca_encoder(
            read, frame_count, shape, context
        )
        self._encode = encoder.reader()
        inputs = torch.cat(
            [*map(self._encode, iterate_frame_chunks(read, np.arange(frame_count), shape))]
        )
        self._scales = inputs.std(0) ** -0.5  # partial whitening: weak components are mostly noise
        with context.initialize_modules():
            self._net = Probe(torch.ones(1, inputs.shape[1]), columns)
        self._net.fit(inputs * self._scales, _stack_columns(columns), STEP_COUNT, context)

    def compute_distances(self, frames: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
        """Return the (N, F) errors of the predicted factors against `columns`, mostly in [0, 1]."""
        predictions = self._net.predict(self._encode(frames) * self._scales)[0]
        errors = (predictions - _stack_columns(columns)).numpy().T
        return np.stack([*map(_normalize_errors, errors, columns, strict=True)], 1)


def _stack_columns(columns: Sequence[Column]) -> Tensor:
    return torch.tensor(np.stack([column.values for column in columns], 1), dtype=torch.float32)


def _normalize_errors(errors: np.ndarray, column: Column) -> np.ndarray:
    if column.kind == "categorical":
        return (errors.round() != 0).astype(float)
    if column.kind == "angle":
        return np.abs((errors + math.pi) % math.tau - math.pi) / math.pi
    return np.abs(errors) / column.bound
