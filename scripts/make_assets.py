#!/usr/bin/env python3
"""Regenerate the GIF of each environment, and Causal3DIdent's sample frames."""

from pathlib import Path

import gymnasium
import imageio.v3
import numpy as np

import icitris_envs

ASSETS = Path(__file__).resolve().parents[1] / "assets"
CLIPS = {
    "voronoi": {"steps": 30, "fps": 2, "seed": 0},
    "pinball": {"steps": 150, "fps": 10, "seed": 3},
    "causal3d": {"steps": 16, "fps": 4, "seed": 1},
}


def render_causal3d_grid() -> np.ndarray:
    """Return a grid of each shape, upright at twice the resolution and in two observations."""
    env, large_env = (
        gymnasium.make(icitris_envs.ENV_IDS["causal3d"], size=size).unwrapped for size in (64, 128)
    )
    factors = env.sample_independent_factors(21, 1).reshape(3, 7, -1)
    factors[..., 9] = range(7)
    factors[0, :, :6] = 2, 0, 1, 0, 5.7, 2
    rows = [env.render_factors(row).repeat(2, axis=1).repeat(2, axis=2) for row in factors[1:]]
    return np.vstack([np.hstack(row) for row in (large_env.render_factors(factors[0]), *rows)])


if __name__ == "__main__":
    imageio.v3.imwrite(ASSETS / "causal3d.png", render_causal3d_grid(), optimize=True)
    for name, clip in CLIPS.items():
        with gymnasium.make(icitris_envs.ENV_IDS[name], render_mode="rgb_array") as env:
            icitris_envs.record_video(env, ASSETS / f"{name}.gif", overwrite=True, **clip)
