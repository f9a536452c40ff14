"""The one training loop, and the context that gives it a device and randomness."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from icitris_learn.errors import TrainingError
from icitris_learn.nn.initialization import GeneratorMode
from icitris_learn.nn.optim import ClippedOptimizer, OptimizerConfig
from icitris_learn.validation import Curve

LOGGING_INTERVAL = 20
CURVE_POINT_COUNT = 100

Objective = Callable[[float], Tensor | dict[str, Tensor]]
"""From the fraction of steps completed to the loss of a newly sampled batch, or its named terms."""


@dataclass(frozen=True)
class TrainingContext:
    """The only source of device and randomness. Each stage gets its own, from `spawn`.

    Attributes:
        device: Where tensors and modules are created.
        generator: On that device.
        step_multiplier: Scales the steps of every `minimize_objective`.
        show_progress: Show a bar for each descent on standard error.
        curves: Each finished descent appends its loss curve.
    """

    device: torch.device
    generator: torch.Generator
    step_multiplier: float = 1.0
    show_progress: bool = False
    curves: list[Curve] = field(default_factory=list)

    @classmethod
    def create(
        cls,
        seed: int = 0,
        device: str | torch.device = "cpu",
        step_multiplier: float = 1.0,
        show_progress: bool = False,
    ) -> TrainingContext:
        generator = torch.Generator(device).manual_seed(seed)
        return cls(torch.device(device), generator, step_multiplier, show_progress)

    def spawn(self, name: str) -> TrainingContext:
        """Return a context without curves, seeded by this one's initial seed and `name` alone."""
        entropy = self.generator.initial_seed(), zlib.crc32(name.encode())
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        return replace(self, generator=torch.Generator(self.device).manual_seed(seed), curves=[])

    @contextmanager
    def initialize_modules(self) -> Iterator[None]:
        """Modules that this thread constructs inside get this device, and weights from `generator`.

        It serves any torch module, such as `nn.Conv2d`.
        """
        with self.device, GeneratorMode(self.generator):
            yield

    def sample_indices(self, count: int, size: int) -> Tensor:
        """Return `size` indices below `count`, drawn with replacement."""
        return torch.randint(count, (size,), generator=self.generator, device=self.device)

    def sample_rows(self, rows: Tensor, size: int) -> Tensor:
        return rows[self.sample_indices(len(rows), size)]

    def permute_indices(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    def add_noise(self, values: Tensor, std: float) -> Tensor:
        return values.add(torch.randn_like(values, generator=self.generator), alpha=std)


@contextmanager
def enable_training() -> Iterator[None]:
    """Enable gradients and flush denormals in this thread, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


@contextmanager
def limit_threads(max_count: int) -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(max_count, thread_count))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def minimize_objective(
    name: str,
    objective: Objective,
    parameters: Iterable[Tensor],
    config: OptimizerConfig,
    context: TrainingContext,
) -> None:
    """Train `parameters` on `objective`. The device is read once every `LOGGING_INTERVAL` steps.

    Raises:
        TrainingError: No gradient of a whole logging interval was finite.
    """
    step_count = max(1, round(config.steps * context.step_multiplier))
    optimizer = ClippedOptimizer(parameters, config)
    losses = torch.empty(step_count, device=context.device)
    terms: dict[str, list[Tensor]] = defaultdict(list)
    is_finite = torch.empty(step_count, dtype=torch.bool, device=context.device)
    with limit_threads(1) if config.single_thread else nullcontext():
        hidden = not context.show_progress
        for step in tqdm(range(step_count), f"{name:<10}", disable=hidden, unit="step"):
            loss = objective(step / step_count)
            if isinstance(loss, dict):
                for term_name, term in loss.items():
                    terms[term_name].append(term.detach())
                loss = reduce(torch.add, loss.values())
            losses[step] = loss.detach()
            is_finite[step] = optimizer.step(loss, config.get_learning_rate(step, step_count))
            end = step + 1
            is_logged = end % LOGGING_INTERVAL == 0 or end == step_count
            if is_logged and not is_finite[max(0, end - LOGGING_INTERVAL) : end].any():
                raise TrainingError(
                    f"the loss of the stage '{name}' is no longer finite; "
                    "look for extreme outliers in the observations, or try another seed"
                )
    rows = torch.stack([losses, *map(torch.stack, terms.values())])
    context.curves.append(_summarize_losses(name, [*terms], np.array(rows.tolist())))


def _summarize_losses(stage: str, term_names: list[str], losses: np.ndarray) -> Curve:
    """`losses` is (1 + terms, steps), with the total first."""
    step_count, steps, means = losses.shape[1], [], []
    size = math.ceil(step_count / CURVE_POINT_COUNT)
    for start in range(0, step_count, size):
        window = losses[:, start : start + size]
        if (is_finite := np.isfinite(window[0])).any():
            steps.append(min(start + size, step_count))
            means.append(window[:, is_finite].mean(1))
    rows = np.reshape(means, (-1, len(losses))).T
    total, *terms = ([float(f"{mean:.5g}") for mean in row] for row in rows)
    curve = Curve(stage=stage, steps=steps, losses=total)
    if terms:
        curve["terms"] = dict(zip(term_names, terms, strict=True))
    return curve
