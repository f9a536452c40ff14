"""The paper's probe: how well each group of latents predicts each true factor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor, nn

from icitris_learn.nn.layers import BatchedLinear
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.training.loop import TrainingContext, enable_training, minimize_objective

HIDDEN_SIZE = 128
BATCH_SIZE = 128
STEP_COUNT = 800


class Column(NamedTuple):
    """One factor's (N,) scaled values. `bound` limits a prediction, or counts the classes.

    `kind` is `continuous`, `categorical` or `angle`. An angle is in radians, and needs no bound.
    """

    variable: int
    values: np.ndarray
    bound: float
    kind: str = "continuous"


class Probe(nn.Module):
    """One network for all groups, which sees a group's latents and its mask."""

    def __init__(self, masks: Tensor, columns: Sequence[Column]) -> None:
        super().__init__()
        self.masks = masks[:, None]
        self.categorical_indices = [
            i for i, column in enumerate(columns) if column.kind == "categorical"
        ]
        self.angle_indices = [i for i, column in enumerate(columns) if column.kind == "angle"]
        self.bounds = torch.tensor([float(column.bound) for column in columns])
        self.is_continuous = torch.tensor([column.kind == "continuous" for column in columns])
        self.head_sizes = [len(columns), *(int(columns[i].bound) for i in self.categorical_indices)]
        self.head_sizes.append(2 * len(self.angle_indices))
        self.net = nn.Sequential(
            BatchedLinear(2 * masks.shape[1], HIDDEN_SIZE),
            nn.Tanh(),
            BatchedLinear(HIDDEN_SIZE, HIDDEN_SIZE),
            nn.Tanh(),
            BatchedLinear(HIDDEN_SIZE, sum(self.head_sizes), gain=0),
        )

    def forward(self, latents: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return (G, B, F) bounded values, (G, B, classes) logits for each category, and vectors.

        The (G, B, angles, 2) vectors are proportional to each angle's (sin, cos).
        """
        inputs = torch.cat([latents * self.masks, self.masks.expand(-1, len(latents), -1)], 2)
        outputs = self.net(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2])
        values, *logits, vectors = outputs.split(self.head_sizes, 2)
        return self.bounds * (values / self.bounds).tanh(), logits, vectors.unflatten(2, (-1, 2))

    def compute_loss(self, latents: Tensor, factors: Tensor) -> Tensor:
        values, all_logits, vectors = self(latents)
        loss = ((values - factors).square() * self.is_continuous).sum(2).mean()
        for i, logits in zip(self.categorical_indices, all_logits, strict=True):
            classes = factors[:, i].round().long().repeat(len(logits))
            loss = loss + F.cross_entropy(logits.flatten(0, 1), classes)
        if self.angle_indices:
            angles = factors[:, self.angle_indices]
            norms = (vectors.square().sum(3) + 0.01).sqrt()  # smooth at 0, the initial output
            cosines = (vectors[..., 0] * angles.sin() + vectors[..., 1] * angles.cos()) / norms
            loss = loss + (1 - cosines + 0.1 * (2 - norms).square()).sum(2).mean()
        return loss

    def fit(self, latents: Tensor, factors: Tensor, steps: float, context: TrainingContext) -> None:
        def compute_loss(_: float) -> Tensor:
            rows = context.sample_indices(len(latents), BATCH_SIZE)
            return self.compute_loss(latents[rows], factors[rows])

        steps = min(steps, 20 * len(latents) / BATCH_SIZE)  # more epochs would overfit
        config = OptimizerConfig(steps, 1e-2, decay_start=0.3)
        minimize_objective("probe", compute_loss, self.parameters(), config, context)

    @torch.no_grad()
    def predict(self, latents: Tensor) -> Tensor:
        values, all_logits, vectors = self(latents)
        for i, logits in zip(self.categorical_indices, all_logits, strict=True):
            values[..., i] = logits.argmax(2)
        values[..., self.angle_indices] = torch.atan2(*vectors.unbind(3))
        return values


def run_probe(
    latents: np.ndarray, masks: np.ndarray, columns: Sequence[Column], progress: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return (G, F) R² and Spearman correlations, from (N, M) latents and (G, M) masks of groups.

    A random half of the rows trains the probe, and the other half is scored.
    """
    standardized = (latents - latents.mean(0)) / latents.std(0).clip(min=0.01)
    inputs = torch.tensor(standardized, dtype=torch.float32)
    factors = torch.tensor(np.stack([column.values for column in columns], 1), dtype=torch.float32)
    context = TrainingContext.create(42, show_progress=progress)
    with enable_training():
        training, held_out = context.permute_indices(len(inputs)).chunk(2)
        with context.initialize_modules():
            net = Probe(torch.tensor(masks, dtype=torch.float32), columns)
        net.fit(inputs[training], factors[training], STEP_COUNT, context)
    predictions = torch.cat([net.predict(inputs[rows]) for rows in held_out.split(1024)], 1).numpy()
    truth = factors[held_out].numpy()
    r2 = np.stack(
        [compute_r2(c.kind, predictions[..., i], truth[:, i]) for i, c in enumerate(columns)], 1
    )
    spearman = _compute_spearman(predictions, truth)
    predicted_angles, true_angles = predictions[..., net.angle_indices], truth[:, net.angle_indices]
    spearman[:, net.angle_indices] = (
        sum(_compute_spearman(f(predicted_angles), f(true_angles)) for f in (np.sin, np.cos)) / 2
    )
    return r2, spearman


def compute_r2(kind: str, predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the R² of (..., N) predictions, against the mean, the circular mean or the mode."""
    if kind == "categorical":
        classes = truth.round().astype(int)
        errors, baseline = predictions != classes, classes != np.bincount(classes).argmax()
    elif kind == "angle":
        phasors = np.exp(1j * truth)
        errors, baseline = (
            np.angle(np.exp(1j * predictions) / phasors),
            np.angle(phasors.mean() / phasors),
        )
    else:
        errors, baseline = predictions - truth, truth - truth.mean()
    return 1 - np.square(errors).mean(-1) / np.square(baseline).mean().clip(min=1e-12)


def _compute_spearman(predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return (_standardize_ranks(predictions) * _standardize_ranks(truth)).mean(1)


def _standardize_ranks(values: np.ndarray) -> np.ndarray:
    ranks = rankdata(values, axis=-2)
    return (ranks - ranks.mean(-2, keepdims=True)) / ranks.std(-2, keepdims=True).clip(min=1e-12)
