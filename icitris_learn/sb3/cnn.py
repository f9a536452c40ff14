"""A pixel baseline for frames that are too small for SB3's own network."""

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn


class SmallCnn(BaseFeaturesExtractor):
    """Two convolutions and a linear layer, for channels-first images of 16 × 16 or more."""

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        channels, *sizes = observation_space.shape
        stride = min(sizes) // 16
        rows, columns = ((size // stride - 2) // 2 for size in sizes)
        self.net = nn.Sequential(
            nn.Conv2d(channels, 16, 2 * stride, stride),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * rows * columns, features_dim),
            nn.ReLU(),
        )

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)
