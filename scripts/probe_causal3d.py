#!/usr/bin/env python3
"""Measure how well supervised CNNs predict Causal3DIdent's factors from its frames.

One small CNN predicts the position and the lights from the whole frame. A second takes a crop at
that position, refines it, and predicts the rotation, hue and shape. Both train on independently
sampled factors, and are scored on held-out ones by the paper's R².
"""

import argparse
import time
from collections.abc import Callable, Sequence

import gymnasium
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_envs import ENV_IDS, Factor
from icitris_learn.evaluation.probe import compute_r2
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.training.loop import TrainingContext, minimize_objective

SCENE_COLUMNS, OBJECT_COLUMNS = [0, 1, 2, 5, 7, 8], [0, 1, 2, 3, 4, 6, 9]
BATCH_SIZE, IMAGE_SIZE, ANGLE_BIN_COUNT = 64, 32, 24
HELD_OUT_COUNT = 5000  # the first rows
ImageLoader = Callable[[Tensor], Tensor]
"""Maps row indices to (B, 3, IMAGE_SIZE, IMAGE_SIZE) images."""


class StridedConvolution(nn.Linear):
    """A convolution of stride 2 whose weights are a matrix, as the optimizer needs."""

    def __init__(self, channels: int, outputs: int, kernel_size: int) -> None:
        super().__init__(channels * kernel_size**2, outputs)
        self.shape = outputs, kernel_size, kernel_size, channels

    def forward(self, images: Tensor) -> Tensor:
        weight = self.weight.view(self.shape).permute(0, 3, 1, 2)
        return F.conv2d(images, weight, self.bias, stride=2, padding=1)


class FactorProbe(nn.Module):
    """Predicts a value for a position, class logits for a category, and bin logits for an angle."""

    def __init__(self, factors: Sequence[Factor], hidden_size: int) -> None:
        super().__init__()
        self.kinds = [factor.kind for factor in factors]
        sizes = {"continuous": 1, "angle": ANGLE_BIN_COUNT}
        self.head_sizes = [sizes.get(factor.kind) or int(factor.bound) for factor in factors]
        self.bin_angles = torch.arange(ANGLE_BIN_COUNT) * 2 * torch.pi / ANGLE_BIN_COUNT
        self.net = nn.Sequential(
            *(StridedConvolution(5, hidden_size, 4), nn.SiLU()),
            *(StridedConvolution(hidden_size, 2 * hidden_size, 3), nn.SiLU()),
            *(StridedConvolution(2 * hidden_size, 2 * hidden_size, 3), nn.SiLU()),
            *(nn.Flatten(), nn.LayerNorm(32 * hidden_size)),
            *(nn.Linear(32 * hidden_size, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU()),
            nn.Linear(256, sum(self.head_sizes)),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # The brightest and the darkest channel show an outline whatever the hues.
        images = torch.cat([images, images.amax(1, True), images.amin(1, True)], 1) / 48 - 2
        return self.net(images.contiguous(memory_format=torch.channels_last)).split(
            self.head_sizes, 1
        )

    def compute_loss(self, images: Tensor, factors: Tensor) -> Tensor:
        losses = []
        for kind, output, expected in zip(self.kinds, self(images), factors.T, strict=True):
            if kind == "continuous":
                losses.append(4 * F.smooth_l1_loss(output[:, 0], expected, beta=0.2))
            elif kind == "angle":
                soft_labels = (25 * (self.bin_angles - expected[:, None]).cos()).softmax(1)
                losses.append(F.cross_entropy(output, soft_labels))
            else:
                losses.append(F.cross_entropy(output, expected.long()))
        return sum(losses)

    def predict(self, images: Tensor) -> Tensor:
        predictions = []
        for kind, output in zip(self.kinds, self(images), strict=True):
            if kind == "angle":
                probabilities = output.softmax(1)
                predictions.append(
                    torch.atan2(
                        probabilities @ self.bin_angles.sin(), probabilities @ self.bin_angles.cos()
                    )
                )
            else:
                predictions.append(output[:, 0] if kind == "continuous" else output.argmax(1))
        return torch.stack(predictions, 1)


def crop_frames(frames: Tensor, positions: Tensor) -> Tensor:
    """Return crops of six scene units around the projections of `positions`."""
    x, y, z = (positions + torch.tensor([-8, 0, 2.22 - 8])).T
    scale = 35 / 25 / (-(x + z) / 2**0.5)
    zoom, zero = 3 * scale, torch.zeros_like(scale)
    transforms = torch.stack([zoom, zero, y * scale, zero, zoom, (x - z) / 2**0.5 * scale], 1)
    grid = F.affine_grid(
        transforms.view(-1, 2, 3), [len(frames), 3, IMAGE_SIZE, IMAGE_SIZE], align_corners=False
    )
    return F.grid_sample(frames, grid, padding_mode="border", align_corners=False)


def train_probe(net: FactorProbe, load_images: ImageLoader, factors: Tensor, steps: int) -> None:
    def compute_batch_loss(_: float) -> Tensor:
        indices = torch.randint(HELD_OUT_COUNT, len(factors), (BATCH_SIZE,))
        return net.compute_loss(load_images(indices), factors[indices])

    config = OptimizerConfig(steps, 3e-3, weight_decay=0.1)
    minimize_objective(
        "probe", compute_batch_loss, net.parameters(), config, TrainingContext.create()
    )


@torch.no_grad()
def predict_factors(net: FactorProbe, load_images: ImageLoader, count: int) -> Tensor:
    return torch.cat(
        [net.predict(load_images(indices)) for indices in torch.arange(count).split(BATCH_SIZE)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=70_000, help="to train on")
    parser.add_argument("--steps", type=int, default=4000, help="of the crop network")
    parser.add_argument("--meshes", help="a directory of seven OBJ files")
    args = parser.parse_args()
    torch.manual_seed(0)
    env = gymnasium.make(ENV_IDS["causal3d"], meshes=args.meshes).unwrapped
    truth = env.sample_independent_factors(HELD_OUT_COUNT + args.frames, 0)
    frames, factors = torch.from_numpy(env.render_factors(truth)), torch.from_numpy(truth)
    start, predictions = time.process_time(), torch.zeros_like(factors)

    def load_frames(indices: Tensor) -> Tensor:
        return frames[indices].permute(0, 3, 1, 2).float()

    for columns, hidden_size, steps, count, load_images in (
        (
            SCENE_COLUMNS,
            16,
            args.steps // 2,
            len(factors),
            lambda indices: F.avg_pool2d(load_frames(indices), 2),
        ),
        (
            OBJECT_COLUMNS,
            24,
            args.steps,
            HELD_OUT_COUNT,
            lambda indices: crop_frames(load_frames(indices), predictions[indices, :3]),
        ),
    ):
        net = FactorProbe([env.system.factors[column] for column in columns], hidden_size)
        train_probe(net, load_images, (factors - predictions)[:, columns], steps)
        predictions[:count, columns] += predict_factors(net, load_images, count)
    print("| Factor | R² |\n|---|---|")
    for factor, prediction, expected in zip(
        env.system.factors, predictions.numpy().T, truth.T, strict=True
    ):
        score = compute_r2(factor.kind, prediction[:HELD_OUT_COUNT], expected[:HELD_OUT_COUNT])
        print(f"| `{factor.name}` | {score:.3f} |")
    print(f"\nTraining and scoring took {time.process_time() - start:.0f} CPU seconds.")


if __name__ == "__main__":
    main()
