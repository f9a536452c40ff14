"""Actions as network inputs, and the network that predicts their targets."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import ArrayLike
from torch import Tensor, nn

from icitris_learn.errors import DataError
from icitris_learn.limits import MAX_ACTION_VALUES
from icitris_learn.nn.layers import MLP, BatchedLinear
from icitris_learn.nn.transforms import SerializableModule

MAX_LEVEL_COUNT = 256
MAX_UNORDERED_LEVEL_COUNT = 32  # with more, integers may be coordinates too
# Stored models depend on these values; see `MODULE_TYPES`.
FREQUENCIES = (1.2, 2.4, 4.8)  # in radians per standard deviation
MAX_PERIODIC_COLUMN_COUNT = 8
ACTION_HIDDEN_SIZE = 64
STATE_HIDDEN_SIZE = 48
LOGIT_GAIN = 3.0
LOGIT_OFFSET = -2.0


class ActionEncoder(SerializableModule):
    """From (B, A) flattened actions to (B, `output_count`) features.

    A column with few values gets a one-hot vector. A numeric column is standardized, and also
    enters as sines and cosines, which let a small network draw sharp regions.

    Args:
        shape: Of one action.
        dtype: The name of the actions' NumPy type.
        level_counts: The length of each column's one-hot vector; 0 for none.
        is_numeric: For each column. One that is not takes only its `levels`.

    Attributes:
        levels: The value that each one-hot entry stands for.
        moments: (2, A) the mean and standard deviation of the training actions.
        limits: (2, A) their range.
    """

    levels: Tensor
    moments: Tensor
    limits: Tensor

    def __init__(
        self, shape: list[int], dtype: str, level_counts: list[int], is_numeric: list[bool]
    ) -> None:
        super().__init__(shape=shape, dtype=dtype, level_counts=level_counts, is_numeric=is_numeric)
        if not len(level_counts) == len(is_numeric) == math.prod(shape):
            raise ValueError("level_counts and is_numeric need one entry for each action column")
        if max(level_counts) > MAX_LEVEL_COUNT or np.dtype(dtype).kind not in "biuf":
            raise ValueError("level_counts or dtype of the actions is unsupported")
        self.level_columns = np.repeat(np.arange(len(level_counts)), level_counts).tolist()
        self.numeric_columns = np.flatnonzero(is_numeric).tolist()
        self.frequencies = FREQUENCIES if sum(is_numeric) <= MAX_PERIODIC_COLUMN_COUNT else ()
        self.plain_count = sum(level_counts) + sum(is_numeric)
        self.output_count = self.plain_count + 2 * len(self.frequencies) * sum(is_numeric)
        self.register_buffer("levels", torch.zeros(sum(level_counts)))
        self.register_buffer("moments", torch.ones(2, len(level_counts)))
        self.register_buffer("limits", torch.zeros(2, len(level_counts)))

    @classmethod
    def from_actions(cls, actions: np.ndarray) -> ActionEncoder:
        """Return the encoder of these (T, ...) training actions, on the CPU."""
        rows, is_float = flatten_actions(actions), actions.dtype.kind == "f"
        levels, is_numeric = [], []
        for column in rows.T:
            values = column.unique()
            is_integral = bool((values == values.round()).all())
            max_count = MAX_LEVEL_COUNT if is_integral else MAX_UNORDERED_LEVEL_COUNT
            is_numeric.append(is_float or len(values) > MAX_UNORDERED_LEVEL_COUNT)
            is_wide = is_numeric[-1] and rows.shape[1] > MAX_PERIODIC_COLUMN_COUNT
            levels.append(values if len(values) <= max_count and not is_wide else values[:0])
        with torch.device("cpu"):
            encoder = cls(
                list(actions.shape[1:]), actions.dtype.name, [*map(len, levels)], is_numeric
            )
        encoder.levels.copy_(torch.cat(levels))
        stds, means = torch.std_mean(rows, 0)
        encoder.moments.copy_(torch.stack([means, stds.where(stds > 0, 1)]))
        encoder.limits.copy_(torch.stack(rows.aminmax(dim=0)))
        return encoder

    def forward(self, rows: Tensor) -> Tensor:
        """The first `plain_count` features are the one-hot vectors and standardized values."""
        values = ((rows - self.moments[0]) / self.moments[1])[:, self.numeric_columns]
        phases = (values[..., None] * values.new_tensor(self.frequencies)).flatten(1)
        one_hot = (rows[:, self.level_columns] == self.levels).float()
        return torch.cat([one_hot, values, phases.sin(), phases.cos()], 1)

    def get_limits(self) -> np.ndarray:
        """Return (2, ...): the smallest and the largest training action, in their own type."""
        return self.limits.numpy().astype(self.config["dtype"]).reshape(2, *self.config["shape"])

    def get_mechanism_inputs(self, features: Tensor) -> Tensor:
        """Return the plain `features` and a 1. A row of zeros thus stands for an unknown action."""
        return F.pad(features[:, : self.plain_count], (0, 1), value=1.0)

    def encode(self, actions: ArrayLike, row_count: int, allow_unknown: bool = False) -> Tensor:
        """Return the features of a user's actions: `row_count` of them, or one for all rows."""
        values, shape = unpack_actions(np.asarray(actions)), tuple(self.config["shape"])
        if math.prod(shape) == 1 and values.shape in ((row_count,), (row_count, 1)):
            values = values.reshape(row_count, *shape)  # a table's one column, or scalars
        elif values.shape == shape:
            values = np.broadcast_to(values, (row_count, *shape))
        if values.shape != (row_count, *shape):
            raise DataError(
                f"the actions must have the shape {(row_count, *shape)}, or {shape} for one "
                f"action in every row; got {values.shape}"
            )
        rows = flatten_actions(values)
        features = self(rows)
        one_hots = features[:, : len(self.levels)].split(self.config["level_counts"], 1)
        for column, one_hot in enumerate(one_hots):
            is_unknown = ~one_hot.any(1)
            if not (allow_unknown or self.config["is_numeric"][column]) and is_unknown.any():
                raise DataError(
                    f"action column {column} never had the value {rows[is_unknown][0, column]:g} "
                    "in training, so its effect is unknown; give an action that was recorded"
                )
        return features


def select_usable_actions(actions: np.ndarray) -> np.ndarray | None:
    """Return stored (T, ...) actions as plain numbers; None if they are absent or too large."""
    actions = unpack_actions(actions)
    return actions if 0 < math.prod(actions.shape[1:]) <= MAX_ACTION_VALUES else None


def unpack_actions(actions: np.ndarray) -> np.ndarray:
    """Return the fields of `Dict` or `Tuple` actions side by side; other actions as they are."""
    return structured_to_unstructured(actions) if actions.dtype.names else actions


def flatten_actions(actions: np.ndarray) -> Tensor:
    """Return (T, A) float32 rows on the CPU."""
    if actions.dtype.kind not in "biuf" or not np.isfinite(actions).all():
        raise DataError("the actions must be finite numbers; remove or fill in the other ones")
    shape = len(actions), math.prod(actions.shape[1:])
    return torch.from_numpy(actions.astype(np.float32, order="C").reshape(shape))


class QuadraticMLP(nn.Module):
    """An MLP that also sees squares of projections, such as a click's distance from an object."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.projection = BatchedLinear(inputs, STATE_HIDDEN_SIZE, gain=0.5)
        self.network = MLP(2 * STATE_HIDDEN_SIZE, STATE_HIDDEN_SIZE, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        projections = self.projection(inputs)
        return self.network(torch.cat([projections, projections.square()], 1))


class TargetPredictor(SerializableModule):
    """The (B, K) logits of p(I | action, previous state).

    Args:
        feature_count: The `output_count` of an `ActionEncoder`.
        state_size: The number of latents that describe the previous state.
        uses_state: For each variable, whether its target depends on the state too.
        variables: The model's index of each variable; by default they are its first ones.
    """

    def __init__(
        self,
        feature_count: int,
        state_size: int,
        uses_state: Sequence[bool],
        variables: Sequence[int] = (),
    ) -> None:
        uses_state = list(uses_state)
        super().__init__(
            feature_count=feature_count,
            state_size=state_size,
            uses_state=uses_state,
            variables=list(variables or range(len(uses_state))),
        )
        count = len(uses_state)
        self.action_head = self.state_head = None
        if not all(uses_state):
            self.action_head = MLP(feature_count, ACTION_HIDDEN_SIZE, count)
        if any(uses_state):
            self.state_head = QuadraticMLP(feature_count + state_size, count)

    def forward(self, features: Tensor, states: Tensor) -> Tensor:
        uses_state = features.new_tensor(self.config["uses_state"])
        logits = features.new_zeros(())
        if self.action_head is not None:
            logits = logits + self.action_head(features) * (1 - uses_state)
        if self.state_head is not None:
            logits = logits + self.state_head(torch.cat([features, states], 1)) * uses_state
        return LOGIT_GAIN * logits + LOGIT_OFFSET

    def predict_probabilities(self, features: Tensor, states: Tensor, count: int) -> Tensor:
        """Return (B, `count`), with zeros for the variables that no action targets."""
        probabilities = features.new_zeros(len(features), count)
        probabilities[:, self.config["variables"]] = self(features, states).sigmoid()
        return probabilities
