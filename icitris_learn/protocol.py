"""The paper's evaluation for anybody's encoder: graph discovery, scores and triplets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

import icitris_envs
from icitris_envs.store.files import PathLike
from icitris_learn.api import create_dataset, read_recorded_factors, true_system
from icitris_learn.config import TrainingConfig
from icitris_learn.data import FrameReader, get_chunk_size
from icitris_learn.errors import DataError
from icitris_learn.evaluation.scores import Scores, compute_scores, find_best_assignment
from icitris_learn.evaluation.table_truth import create_table_system, select_scored_rows
from icitris_learn.evaluation.triplets import FactorPredictor
from icitris_learn.model import HasGraphs
from icitris_learn.readers.embedding import Encoder, call_encoder, encode_frames
from icitris_learn.readers.sources import Data, open_data
from icitris_learn.readers.stacking import StackedBuffer
from icitris_learn.training.graphs import fit_graphs
from icitris_learn.training.loop import TrainingContext, enable_training
from icitris_learn.training.representation import Encoding

MAX_LATENTS, MAX_STEPS, MAX_TRIPLETS = 128, 100_000, 5000


@dataclass(frozen=True, eq=False)
class Discovered(HasGraphs):
    """The graphs between groups of latents, as (K, K) nats a step; 0 where there is no edge."""

    assignment: NDArray[np.int64]
    instant_strengths: NDArray[np.float64]
    temporal_strengths: NDArray[np.float64]


def discover_graphs(
    encoder: Encoder, data: Data, assignment: ArrayLike, *, seed: int = 0, progress: bool = False
) -> Discovered:
    """Both graphs by ENCO, on an encoder's fixed latents. It needs no ground truth.

    `assignment` gives each latent's variable, or -1 for none.
    """
    steps = create_dataset(open_data(data)).subsample_transitions(MAX_STEPS)
    if steps.needs_targets:
        raise DataError("`data` has no targets; on actions alone, use fit(embed(data, encoder))")
    count = len(steps.variable_names)
    latents = _encode_frames(encoder, steps.read, steps.frame_count, steps.observation_shape)
    blocks = _validate_assignment(assignment, latents.shape[1], count)
    varies = latents.std(0) > 1e-6
    known = np.intersect1d(blocks[varies], np.arange(count))
    if not len(known):
        return Discovered(blocks, np.zeros((count, count)), np.zeros((count, count)))
    context = TrainingContext.create(seed, show_progress=progress)
    with enable_training():
        block_indices = torch.tensor(known.searchsorted(blocks[varies] % (count + 1)))
        representation = Encoding((), torch.tensor(latents[:, varies])).assign_blocks(block_indices)
        sampler = steps.create_sampler(known, context.device)
        graphs = fit_graphs(representation, sampler, TrainingConfig(), context)
    return Discovered(blocks, *graphs.get_strengths(known, count))


def score_encoder(
    encoder: Encoder,
    data: PathLike,
    assignment: ArrayLike | None = None,
    *,
    stack: int = 1,
    progress: bool = False,
) -> Scores:
    """Score any function from (N, ...) frames to (N, M) latents, as `evaluate` scores a model.

    Its graphs come from `discover_graphs`. Without an `assignment`, each latent joins the true
    variable that it predicts best, as the paper does for the iVAE. A recording with `factors` is
    scored on its own frames, of which `encoder` may take a `stack`.
    """
    buffer = StackedBuffer(icitris_envs.open_buffer(data), stack)
    if (columns := read_recorded_factors(data)) is not None:
        rows = select_scored_rows({name: values[buffer.newest] for name, values in columns.items()})
        columns = {name: values[buffer.newest[rows]] for name, values in columns.items()}
        system = create_table_system(
            buffer.variable_names, np.flatnonzero(buffer.targets().any(0)), columns
        )
        latents = encode_frames(encoder, buffer.frames, rows, buffer.observation_shape, MAX_LATENTS)
    elif stack == 1:
        truth = icitris_envs.open_truth(data)
        frames, factors = truth.independent()
        system = true_system(truth.system, factors)
        latents = _encode_frames(encoder, frames.__getitem__, len(frames), frames.shape[1:])
    else:
        raise DataError(f"stack={stack} needs a recording with `factors`; {data} is a dataset")
    if assignment is None:
        assignment = find_best_assignment(latents, system, progress)
        assignment[assignment >= len(buffer.variable_names)] = -1  # a factor that is no target
    graphs = discover_graphs(encoder, buffer, assignment, progress=progress)
    return compute_scores(
        graphs, latents, system, progress, scored=np.flatnonzero(buffer.targets().any(0))
    )


def triplet_distance(
    model: Any, data: PathLike, assignment: ArrayLike | None = None
) -> dict[str, float]:
    """The paper's triplet distance, as a mean over the factor columns.

    `model` is anything with `encode` and `decode`, and with an `assignment` unless one is given.

    Returns:
        `triplet_distance`, and `triplet_floor`, which the true frames get from the same predictor.
    """
    truth = icitris_envs.open_truth(data)
    (frames, factors), triplets = truth.independent("val"), truth.triplets()
    columns, shape = true_system(truth.system, factors).columns, frames.shape[1:]
    with enable_training():
        predictor = FactorPredictor(frames.__getitem__, shape, columns)
    distances, size = [], get_chunk_size(shape)
    for start in range(0, min(MAX_TRIPLETS, len(triplets.frames)), size):
        rows = slice(start, start + size)
        first, second, third = triplets.frames[rows].swapaxes(0, 1)
        first_latents, second_latents = (
            call_encoder(model.encode, first),
            call_encoder(model.encode, second),
        )
        chosen = model.assignment if assignment is None else assignment
        blocks = _validate_assignment(chosen, first_latents.shape[1], triplets.from_second.shape[1])
        from_second = np.pad(triplets.from_second[rows], ((0, 0), (0, 1)))[:, blocks]
        mixed = call_encoder(model.decode, np.where(from_second, second_latents, first_latents))
        expected = true_system(truth.system, triplets.factors[rows, 2]).columns
        distances.append(
            np.stack([predictor.compute_distances(x, expected) for x in (mixed, third)])
        )
    distance, floor = np.concatenate(distances, 1).mean((1, 2)).tolist()
    return {"triplet_distance": distance, "triplet_floor": floor}


def _encode_frames(
    encoder: Encoder, read: FrameReader, count: int, shape: tuple[int, ...]
) -> NDArray[np.float32]:
    return encode_frames(encoder, read, np.arange(count), shape, MAX_LATENTS)


def _validate_assignment(
    assignment: ArrayLike, latent_count: int, variable_count: int
) -> NDArray[np.int64]:
    blocks = np.asarray(assignment)
    if blocks.shape != (latent_count,) or not np.isin(blocks, np.arange(-1, variable_count)).all():
        raise DataError(
            f"the assignment needs, for each of the {latent_count} latents, a variable from 0 to "
            f"{variable_count - 1}, or -1 for none"
        )
    return blocks.astype(np.int64)
