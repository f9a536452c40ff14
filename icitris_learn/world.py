"""A trained model as a world model: predictions and counterfactuals."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from icitris_learn.data import as_targets
from icitris_learn.errors import DataError
from icitris_learn.model import Model, as_rows

CHUNK_ROW_COUNT = 64  # each row is compared with every stored state


class WorldModel:
    """Steps a model's latents through its learned mechanisms and graphs.

    Attributes:
        targetable: (K,) false for a variable that was never targeted in training.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model) or model.dynamics is None:
            raise DataError("a world model needs a trained model, from `fit` or `learner.model`")
        self.model, self._dynamics = model, model.dynamics
        self._mechanisms = self._dynamics.mechanisms()
        self._projection = self._dynamics.entry.numpy()
        self._inverse_projection = torch.linalg.pinv(self._dynamics.entry).numpy()
        self._block_mask = (
            self._dynamics.of_blocks(torch.eye(len(model.variable_names))).numpy() > 0
        )
        self.targetable = np.array(self._dynamics.config["targeted"])

    def predict(
        self,
        observations: ArrayLike,
        targets: ArrayLike | None = None,
        seed: int | None = None,
        *,
        actions: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the (N, ...) observations that follow these, under (N, K) or (K,) `targets`.

        Without a `seed` the outcome is a typical one, and with it a random sample. A targeted
        variable takes a value that its interventions gave it in training.

        A model that was trained on actions takes N `actions`, or one for all. If it inferred its
        targets, they follow from the actions; otherwise the actions enter the mechanisms.
        """
        latents = self.model.encode(observations)
        return self.model.decode(self.step(latents, targets, seed, actions=actions))

    def step(
        self,
        latents: ArrayLike,
        targets: ArrayLike | None = None,
        seed: int | None = None,
        *,
        actions: ArrayLike | None = None,
    ) -> NDArray[np.float32]:
        """As `predict`, from (N, M) latents to the next."""
        latents = as_rows(latents, self.model.assignment.shape, "latents").astype(np.float32)
        generator = None if seed is None else torch.Generator().manual_seed(int(seed))
        features, encoder = None, self.model.action_encoder
        if actions is not None:
            if encoder is None:
                raise DataError(
                    "this model takes no `actions`: in its training data they were missing, chose "
                    "the targets, or had no effect; give `targets` alone"
                )
            if self.model.target_predictor is None:
                encoded = encoder.encode(actions, len(latents))
                features = encoder.get_mechanism_inputs(encoded).numpy()
            elif targets is None:
                targets = self._sample_targets(latents, actions, generator)
            else:
                raise DataError("this model infers `targets` from `actions`; give only one of them")
        target_mask = self._get_target_mask(targets, len(latents))
        return self._step_validated(latents, target_mask, generator, features)

    def _step_validated(
        self,
        latents: NDArray[np.float32],
        target_mask: NDArray[np.bool_],
        generator: torch.Generator | None,
        action_features: np.ndarray | None = None,
    ) -> NDArray[np.float32]:
        past, targets = latents.dot(self._projection), target_mask.dot(self._block_mask)
        present = self._mechanisms.step(past, targets, generator, action_features)
        return present.dot(self._inverse_projection)  # less overhead than the @ operator

    def _sample_targets(
        self, latents: ArrayLike, actions: ArrayLike, generator: torch.Generator | None
    ) -> NDArray[np.bool_]:
        """Return (N, K) inferred targets: a sample, or without a generator the most probable."""
        probabilities = self.model.infer_latent_targets(latents, actions)
        if generator is None:
            return probabilities > 0.5
        return probabilities > torch.rand(probabilities.shape, generator=generator).numpy()

    def intervene(
        self,
        observations: ArrayLike,
        variable: int | str,
        sources: ArrayLike,
        before: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the (N, ...) observations, had `variable` taken its value in `sources`.

        Its instantaneous descendants follow and keep their noise; nothing else changes.

        Args:
            observations: Steps on which no descendant of the variable was targeted.
            variable: A name or an index.
            sources: As many observations, or one for all.
            before: The observations one step earlier, on which the effects may depend. Without
                them, the effects are averaged over likely pasts, which is less exact.
        """
        names = self.model.variable_names
        if variable not in (*names, *range(len(names))):
            raise DataError(f"there is no variable {variable!r}; choose from {', '.join(names)}")
        index = names.index(variable) if isinstance(variable, str) else variable
        present, values = (self.model.encode(x) @ self._projection for x in (observations, sources))
        past = present if before is None else self.model.encode(before) @ self._projection
        if len(values) not in (1, len(present)) or len(past) != len(present):
            raise DataError(
                f"`sources` must have 1 or {len(present)} rows, and `before` {len(present)}, as "
                f"`observations` does; got {len(values)} and {len(past)}"
            )
        target_mask = self._get_target_mask(np.arange(len(names)) == index, len(present))
        targets = target_mask @ self._block_mask
        values = np.broadcast_to(values, present.shape)
        if before is None and len(present):
            boundaries = range(CHUNK_ROW_COUNT, len(present), CHUNK_ROW_COUNT)
            chunks = zip(
                *(np.split(x, boundaries) for x in (present, values, targets)), strict=True
            )
            latents = np.concatenate([self._average_over_pasts(*chunk) for chunk in chunks])
        else:
            latents = self._mechanisms.counterfactual(past, present, values, targets)
        return self.model.decode(latents @ self._inverse_projection)

    def _average_over_pasts(
        self, present: np.ndarray, values: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        pasts, weights = (x.numpy() for x in self._dynamics.likely_pasts(torch.tensor(present)))
        repeated = (x.repeat(pasts.shape[1], 0) for x in (present, values, targets))
        outcomes = self._mechanisms.counterfactual(pasts.reshape(-1, pasts.shape[2]), *repeated)
        return (outcomes.reshape(pasts.shape) * weights[..., None]).sum(1)

    def starts(self) -> NDArray[np.float32]:
        """Latents to start episodes from. They are simulated, not those of training frames."""
        return self._dynamics.states.numpy() @ self._inverse_projection

    def _get_target_mask(self, targets: ArrayLike | None, row_count: int) -> NDArray[np.bool_]:
        names = self.model.variable_names
        values = np.zeros(len(names)) if targets is None else np.asarray(targets)
        if values.ndim == 1:
            values = values[None].repeat(row_count, 0)
        target_mask = as_targets(values, row_count, len(names))
        for index in (target_mask > self.targetable).nonzero()[1]:
            raise DataError(f"{names[index]} was never targeted in training; leave its target at 0")
        return target_mask
