#!/usr/bin/env python3
"""Run the preset `paper` to its end on 8 × 8 Voronoi frames, and print the scores as JSON."""

import argparse
import json
import tempfile

import numpy as np

import icitris_envs
import icitris_learn


def subsample_frames(frames: np.ndarray) -> np.ndarray:
    """Voronoi's smallest frames are 16 × 16."""
    return frames[:, ::2, ::2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", type=float, default=0.01, help="1 gives the published steps")
    effort = parser.parse_args().effort
    with tempfile.TemporaryDirectory() as directory:
        env_id = icitris_envs.ENV_IDS["voronoi"]
        icitris_envs.record_dataset(env_id, directory, 20_000, variables=2, size=16)
        buffer = icitris_envs.open_buffer(directory)
        data = subsample_frames(buffer.frames(slice(None))), buffer.targets()
        model = icitris_learn.fit(data, preset="paper", effort=effort, on_verdicts=None)
        scores = icitris_learn.score_encoder(
            lambda frames: model.encode(subsample_frames(frames)), directory, model.assignment
        )
    print(json.dumps(scores.as_dict()))


if __name__ == "__main__":
    main()
