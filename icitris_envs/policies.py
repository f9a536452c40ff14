"""The paper's distributions over intervention targets."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from icitris_envs.config import check_integer, check_number
from icitris_envs.errors import InputError

Seed = int | np.random.SeedSequence | None
_SPAWN_KEY = 0x7A26E7


class TargetPolicy(ABC):
    """Samples targets regardless of the state, independently of `reset(seed=seed)`."""

    dtype: type = np.int8

    def __init__(self, seed: Seed) -> None:
        if not isinstance(seed, np.random.SeedSequence):
            seed = np.random.SeedSequence(None if seed is None else check_integer("seed", seed, 0))
        child_seed = np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, _SPAWN_KEY))
        self._rng = np.random.default_rng(child_seed)

    def sample(self, n: int | None = None) -> NDArray[np.int8]:
        """Return (n, K) targets for `n` steps or environments, or (K,) if `n` is None."""
        if n is None:
            return self.sample(1)[0]
        return self._draw(check_integer("n", n, 0)).astype(self.dtype)

    def __call__(self, observation: Any) -> NDArray[np.int8]:
        return self.sample()

    @abstractmethod
    def _draw(self, n: int) -> NDArray[np.bool_]: ...


class IndependentTargets(TargetPolicy):
    """Each variable is targeted independently, at one common rate or at a rate of its own."""

    def __init__(self, variables: int, rate: ArrayLike = 0.15, seed: Seed = None) -> None:
        super().__init__(seed)
        variables = check_integer("variables", variables, 1)
        rates = [check_number("rate", value, 0, 1) for value in np.ravel(rate).tolist()]
        if len(rates) not in (1, variables):
            raise InputError(f"rate must have 1 or {variables} entries, not {len(rates)}")
        self.rates = np.broadcast_to(rates, variables)

    def _draw(self, n: int) -> NDArray[np.bool_]:
        return self._rng.random((n, len(self.rates))) < self.rates


class _SingleGroupPolicy(TargetPolicy):
    """With probability `rate`, targets one of the rows of `groups`, chosen uniformly."""

    def __init__(self, groups: NDArray[np.bool_], rate: float, seed: Seed) -> None:
        super().__init__(seed)
        self.groups, self.rate = groups, check_number("rate", rate, 0, 1)

    def _draw(self, n: int) -> NDArray[np.bool_]:
        rate_samples, group_samples = self._rng.random((n, 2)).T
        group_indices = (group_samples * len(self.groups)).astype(int)
        return self.groups[group_indices] & (rate_samples < self.rate)[:, None]


class SingleTargets(_SingleGroupPolicy):
    """One variable at a time, on a fraction `rate` of the steps: K / (K + 2) by default."""

    def __init__(self, variables: int, rate: float | None = None, seed: Seed = None) -> None:
        variable_count = check_integer("variables", variables, 1)
        rate = variable_count / (variable_count + 2) if rate is None else rate
        super().__init__(np.eye(variable_count, dtype=bool), rate, seed)


class GroupedTargets(_SingleGroupPolicy):
    """One of ⌊log₂ K⌋ + 1 groups at a time, on a fraction `rate` of the steps.

    Group g contains variable i if bit g of i + 1 is set: the fewest groups that distinguish all
    variables.
    """

    def __init__(self, variables: int, rate: float = 0.15, seed: Seed = None) -> None:
        variable_count = check_integer("variables", variables, 1)
        super().__init__(get_target_groups(variable_count), rate, seed)


class UniformPositions(TargetPolicy):
    """For position actions: float32 points, uniform in [-1, 1]², in place of targets."""

    dtype = np.float32

    def _draw(self, n: int) -> np.ndarray:
        return self._rng.uniform(-1, 1, (n, 2))


def get_target_groups(variable_count: int) -> NDArray[np.bool_]:
    """Return (⌊log₂ K⌋ + 1, K), in which `[g, i]` is bit g of i + 1."""
    bits = np.arange(1, variable_count + 1) >> np.arange(variable_count.bit_length())[:, None] & 1
    return bits.astype(bool)
