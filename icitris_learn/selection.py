"""Finding the variables that a reward depends on, and restricting a model to some variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray
from torch import Tensor

from icitris_learn.api import open_for
from icitris_learn.data import HELD_OUT_RUN
from icitris_learn.errors import DataError
from icitris_learn.model import Model
from icitris_learn.nn.layers import MLP
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.nn.transforms import Affine
from icitris_learn.readers.embedding import encode_frames
from icitris_learn.readers.sources import Data
from icitris_learn.training.loop import TrainingContext, enable_training, minimize_objective

MIN_TRANSITION_COUNT = 1000
MAX_TRANSITION_COUNT = 50_000
HELD_OUT_PERIOD = 5  # one of this many runs of transitions is held out
MAX_ACTION_CLASSES = 32
HIDDEN_SIZE = 64
OPTIMIZER = OptimizerConfig(1000, 1e-2, 0.01, batch_size=256)
MIN_EXPLAINED_FRACTION = 0.01  # of the reward's variance; less is noise


@dataclass(frozen=True)
class RewardVariables:
    """The variables that a policy needs. In each field, None stands for the unassigned block.

    Attributes:
        model: The model with the latents of `selected` alone.
        parents: The variables that the reward depends on.
        selected: `parents` and their ancestors in both graphs.
        explained_fraction: The fraction of the reward's held-out variance that `parents` explain,
            beyond what the actions and the targets do.
    """

    model: Model
    parents: tuple[str | None, ...]
    selected: tuple[str | None, ...]
    explained_fraction: float


def select_variables(model: Model, variables: Sequence[str | None]) -> Model:
    """Return a model with the latents of `variables` alone; None selects the unassigned block.

    It can replace a frozen encoder, and has no mechanisms.
    """
    _require_trained(model)
    names = [*model.variable_names, None]
    if isinstance(variables, str) or not set(variables) <= set(names):
        raise DataError(f"`variables` must be a list of {names}, not {variables!r}")
    is_selected = np.array([name in variables for name in names])
    is_kept = is_selected[model.assignment]
    if not is_kept.any():
        raise DataError(f"the model has no latents for {list(variables)}; select other variables")
    edge_mask = np.outer(is_selected[:-1], is_selected[:-1])
    return replace(
        model,
        transforms=(*model.transforms, Affine.from_matrix(torch.eye(len(is_kept))[:, is_kept])),
        assignment=model.assignment[is_kept],
        instant_strengths=model.instant_strengths * edge_mask,
        temporal_strengths=model.temporal_strengths * edge_mask,
        dynamics=None,
        action_encoder=None,
        target_predictor=None,
        evidence=None,
    )


def select_reward_variables(
    model: Model, data: Data, *, tolerance: float = 0.02, seed: int = 0
) -> RewardVariables:
    """Find the variables that the recorded rewards depend on, with their ancestors.

    A network predicts each reward from the action, the targets and random subsets of the blocks of
    both frames. The block whose absence raises its held-out error least is removed, repeatedly.

    Args:
        model: A trained model.
        data: A recording with rewards and interventions, which separate correlated variables.
        tolerance: The fraction of the explained variance that the removed blocks may account for.
        seed: For the network.

    Raises:
        DataError: The data are too few, or their rewards do not depend on the latents.
    """
    _require_trained(model)
    if not 0 < tolerance < 1:
        raise DataError(f"tolerance must lie between 0 and 1, not {tolerance!r}")
    buffer = open_for(model, data, model.stack)
    if len(buffer) < MIN_TRANSITION_COUNT:
        raise DataError(
            f"`data` has {len(buffer)} transitions; record at least {MIN_TRANSITION_COUNT:,}"
        )
    rows = np.linspace(0, len(buffer) - 1, min(len(buffer), MAX_TRANSITION_COUNT)).astype(int)
    rewards = buffer.rewards()[rows]
    if not (np.isfinite(rewards).all() and np.ptp(rewards)):
        raise DataError("the rewards must be finite and must vary; record with RecordTransitions")
    frames, inverse = np.unique(np.stack(buffer.pairs())[:, rows], return_inverse=True)
    latents = encode_frames(model.encode, buffer.frames, frames, model.observation_shape)[inverse]
    covariates = np.hstack([buffer.targets()[rows], _encode_actions(buffer.actions()[rows])])
    names = [*model.variable_names, None]
    blocks = np.tile(model.assignment % len(names), 2)
    with enable_training():
        measure_error = _fit_reward_model(np.hstack([*latents]), blocks, covariates, rewards, seed)
    parents = set(blocks.tolist())
    min_error, max_error = measure_error(parents), measure_error(set())
    if max_error - min_error < MIN_EXPLAINED_FRACTION:
        raise DataError(
            f"the latents explain under {MIN_EXPLAINED_FRACTION:.0%} of the rewards' variance; "
            "record more steps with a reward, or test the model with `judge`"
        )
    while True:
        error, block = min((measure_error(parents - {block}), block) for block in parents)
        if error > min_error + tolerance * (max_error - min_error):
            break
        parents.remove(block)
    is_ancestor = _find_ancestors(model)[:, sorted(parents)].any(1)
    selected = tuple(names[index] for index in np.flatnonzero(is_ancestor))
    return RewardVariables(
        select_variables(model, selected),
        tuple(names[index] for index in sorted(parents)),
        selected,
        max_error - measure_error(parents),
    )


def _require_trained(model: Model) -> None:
    if not isinstance(model, Model) or model.is_blank:
        raise DataError("`model` must be a trained model, from `fit` or `learner.model`")


def _encode_actions(actions: np.ndarray) -> np.ndarray:
    """Return (T, A) features, in which a column of few integers is one-hot."""
    actions = structured_to_unstructured(actions) if actions.dtype.names else actions
    features = [np.zeros((len(actions), 0))]
    for column in actions.reshape(len(actions), -1).T[..., None]:
        classes = np.unique(column)
        features.append(column == classes if len(classes) <= MAX_ACTION_CLASSES else column)
    return np.hstack(features)


def _fit_reward_model(
    latents: np.ndarray, blocks: np.ndarray, covariates: np.ndarray, rewards: np.ndarray, seed: int
) -> Callable[[set[int]], float]:
    """Return the function from a set of visible blocks to the held-out, relative squared error."""
    context, block_count = TrainingContext.create(seed), int(blocks.max()) + 1
    inputs, extras, outputs = map(_standardize, (latents, covariates, rewards[:, None]))
    is_held_out = torch.arange(len(inputs)) // HELD_OUT_RUN % HELD_OUT_PERIOD == 1
    training_rows, held_out_rows = (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]
    with context.initialize_modules():
        network = MLP(inputs.shape[1] + block_count + extras.shape[1], HIDDEN_SIZE, 1)

    def compute_error(rows: Tensor, is_visible: Tensor) -> Tensor:
        features = torch.cat([inputs[rows] * is_visible[:, blocks], is_visible, extras[rows]], 1)
        return F.mse_loss(network(features), outputs[rows])

    def compute_loss(_: float) -> Tensor:
        # Each row has its own probability of visibility, so that sets of all sizes occur.
        draws = torch.rand(OPTIMIZER.batch_size, block_count + 1, generator=context.generator)
        rows = context.sample_rows(training_rows, OPTIMIZER.batch_size)
        return compute_error(rows, (draws[:, 1:] < draws[:, :1]).float())

    @torch.no_grad()
    def measure_error(visible_blocks: set[int]) -> float:
        is_visible = torch.tensor([float(block in visible_blocks) for block in range(block_count)])
        return compute_error(held_out_rows, is_visible.expand(len(held_out_rows), -1)).item()

    minimize_objective("reward", compute_loss, network.parameters(), OPTIMIZER, context)
    return measure_error


def _standardize(values: np.ndarray) -> Tensor:
    stds = values.std(0)
    return torch.tensor(
        (values - values.mean(0)) / np.where(stds > 0, stds, 1), dtype=torch.float32
    )


def _find_ancestors(model: Model) -> NDArray[np.bool_]:
    """Return (K + 1, K + 1): `[i, j]` is true if i is j or its ancestor. K is unassigned."""
    count = len(model.variable_names) + 1
    edges = np.pad(model.instant_graph | model.temporal_graph, (0, 1)) | np.eye(count, dtype=bool)
    if model.dynamics is not None:  # only its mechanisms have the unassigned block's edges
        temporal, instant = np.hsplit(model.dynamics.parents.numpy() > 0, 2)
        indices = np.flatnonzero([*model.dynamics.config["targeted"], True])[: len(temporal)]
        edges[np.ix_(indices, indices)] |= (temporal | instant).T
    return np.linalg.matrix_power(edges, count)
