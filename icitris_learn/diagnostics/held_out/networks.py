"""The small networks of the tests, several at a time, and their metrics."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor

from icitris_learn.diagnostics.held_out.rows import Rows
from icitris_learn.nn.layers import MLP, Function
from icitris_learn.nn.optim import OptimizerConfig
from icitris_learn.training.loop import TrainingContext, minimize_objective

HIDDEN_SIZE = 32
BATCH_SIZE = 128
STEP_COUNT = 250
LEARNING_RATE = 1e-2
# More epochs on few rows would overfit.
MAX_EPOCHS = 12
MIN_STEPS = 40
SMALL_CHANGE = 0.02
Loss = Callable[[Tensor, Tensor], Tensor]


def fit_networks(
    context: TrainingContext,
    inputs: Tensor,
    input_mask: Tensor,
    outputs: Tensor,
    pools: Sequence[Tensor] | None = None,
    loss: Loss = F.mse_loss,
    step_count: int = STEP_COUNT,
    hidden_size: int = HIDDEN_SIZE,
) -> Function:
    """G networks, as a function from (N, D) inputs to (G, N, O) outputs.

    Args:
        inputs: (T, D).
        input_mask: (G, D) bool, the inputs of each network.
        outputs: (G, T, O).
        pools: The rows that each network learns from; by default all.
    """
    row_pools = [torch.arange(len(inputs))] * len(input_mask) if pools is None else pools
    with context.initialize_modules():
        nets = MLP(inputs.shape[1], hidden_size, outputs.shape[2], len(input_mask))
        masks = input_mask[:, None].float()
    network_indices = torch.arange(len(input_mask))[:, None]

    def compute_loss(_: float) -> Tensor:
        rows = torch.stack([context.sample_rows(pool, BATCH_SIZE) for pool in row_pools])
        return loss(nets(inputs[rows] * masks), outputs[network_indices, rows])

    count = limit_step_count(
        step_count, sorted(map(len, row_pools))[len(input_mask) // 2], BATCH_SIZE
    )
    config = OptimizerConfig(count, LEARNING_RATE, weight_decay=0.1, decay_start=0.2)
    minimize_objective("test", compute_loss, nets.parameters(), config, context)
    nets.requires_grad_(False)
    return lambda rows: nets(rows * masks)


def limit_step_count(max_step_count: int, row_count: int, batch_size: int) -> float:
    return max(MIN_STEPS, min(max_step_count, MAX_EPOCHS * row_count / batch_size))


def append_log_changes(rows: Rows) -> Tensor:
    """(T, 3M): past, present and the log size of each change, which reveals interventions."""
    return torch.cat(
        [rows.join_frames(), ((rows.present - rows.past).abs() + SMALL_CHANGE).log()], 1
    )


def compute_explained_fraction(predictions: Tensor, values: Tensor) -> float:
    """The fraction of the variance of (N, O) `values` that `predictions` explain.

    A squared correlation, unlike R², does not let an overconfident prediction hide a dependence.
    """
    predictions, values = predictions - predictions.mean(0), values - values.mean(0)
    shared = (predictions * values).sum(0).clamp(min=0).square() / (
        predictions.square().sum(0) + 1e-12
    )
    return (shared.sum() / (values.square().sum() + 1e-12)).item()


def compute_auc(scores: Tensor, labels: Tensor) -> float:
    """The probability that a row labelled 1 scores above one labelled 0: the area under the ROC."""
    ranks, is_positive = rankdata(scores.numpy()), labels.numpy() > 0
    if is_positive.all() or not is_positive.any():
        return 0.5
    return float((ranks[is_positive].mean() - (is_positive.sum() + 1) / 2) / (~is_positive).sum())
