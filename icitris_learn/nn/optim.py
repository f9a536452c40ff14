"""SOAP, learning-rate schedules and gradient clipping. No step synchronizes with the device."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

MAX_PRECONDITIONER_SIZE = 400
COVARIANCE_RATE = 0.06
COVARIANCE_INTERVAL = 4
BASIS_INTERVAL = 40
EXACT_BASIS_STEPS = (4, 12, 24)
COSINE_FLOOR = 0.05


class Soap(torch.optim.Optimizer):
    """SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances.

    On small networks it needs several times fewer steps than Adam. A vector gets plain Adam
    without weight decay, a 3-D parameter is a batch of matrices, and a 4-D convolution kernel is
    one (out, in * height * width) matrix. A side above `MAX_PRECONDITIONER_SIZE` is not rotated.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._update_group(group, parameters)
        return loss

    def _update_group(self, group: dict[str, Any], parameters: list[Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        gradients = [
            _rotate_gradient(p.grad.flatten(1) if p.dim() == 4 else p.grad, state)
            for p, state in zip(parameters, states, strict=True)
        ]
        means, squares = ([state[key] for state in states] for key in ("mean", "square"))
        learning_rate, (beta1, beta2) = group["lr"], group["betas"]
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        updates = torch._foreach_add(squares, 1e-20)
        torch._foreach_rsqrt_(updates)
        torch._foreach_mul_(updates, means)
        if matrices := [parameter for parameter in parameters if parameter.dim() > 1]:
            torch._foreach_mul_(matrices, 1 - learning_rate * group["weight_decay"])
        for parameter, update, state in zip(parameters, updates, states, strict=True):
            if "left" in state:
                update = state["left"] @ update
            if "right" in state:
                update = update @ state["right"].mT
            if parameter.dim() == 4:
                update = update.reshape(parameter.shape)
            bias_correction = (1 - beta2 ** state["step"]) ** 0.5 / (1 - beta1 ** state["step"])
            parameter.add_(update, alpha=-learning_rate * bias_correction)


def _rotate_gradient(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    """Advance the bases in `state` by one step, and return `gradient` in those bases."""
    if not state:
        state |= {
            "step": 0,
            "mean": torch.zeros_like(gradient),
            "square": torch.zeros_like(gradient),
        }
        for side, size in zip(("left", "right"), gradient.shape[-2:], strict=False):
            if gradient.dim() > 1 and size <= MAX_PRECONDITIONER_SIZE:
                identity = torch.eye(size, dtype=gradient.dtype, device=gradient.device)
                state[side] = identity.repeat(*gradient.shape[:-2], 1, 1)
                state[f"{side}_covariance"] = torch.zeros_like(state[side])
    step = state["step"] = state["step"] + 1
    if step % COVARIANCE_INTERVAL == 0 or step < EXACT_BASIS_STEPS[-1]:
        if "left" in state:
            state["left_covariance"].lerp_(gradient @ gradient.mT, COVARIANCE_RATE)
        if "right" in state:
            state["right_covariance"].lerp_(gradient.mT @ gradient, COVARIANCE_RATE)
    if step % BASIS_INTERVAL == 0 or step in EXACT_BASIS_STEPS:
        _update_bases(state, exact=step in EXACT_BASIS_STEPS)
    if "left" in state:
        gradient = state["left"].mT @ gradient
    return gradient @ state["right"] if "right" in state else gradient


def _update_bases(state: dict[str, Any], exact: bool) -> None:
    """Set each basis to its covariance's eigenvectors, and carry Adam's moments over to it."""
    for side in ("left", "right"):
        if side not in state:
            continue
        covariance, previous = state[f"{side}_covariance"], state[side]
        covariance = covariance / (covariance.amax((-2, -1), keepdim=True) + 1e-30)
        if exact:
            state[side] = torch.linalg.eigh(covariance.double())[1].flip(-1).to(previous)
        else:  # one power iteration
            state[side] = torch.linalg.qr(covariance @ previous + 1e-6 * previous)[0]
        change = previous.mT @ state[side]
        for key, matrix in (("mean", change), ("square", change.square())):
            state[key] = matrix.mT @ state[key] if side == "left" else state[key] @ matrix


@dataclass(frozen=True)
class OptimizerConfig:
    """One gradient descent.

    Attributes:
        steps: Before the context's `step_multiplier`.
        learning_rate: The peak of the schedule.
        weight_decay: Decoupled, as in AdamW.
        decay_start: The progress from which the learning rate falls linearly to 0. None selects
            the paper's cosine decay.
        batch_size: Read by the objective, which samples its own batches.
        warmup_steps: Over which the learning rate rises linearly.
        algorithm: The optimizer.
        max_grad_norm: None clips at twice the running mean of the gradient norm.
        single_thread: Small networks gain little from more, and lose much when cores are shared.
    """

    steps: float
    learning_rate: float
    weight_decay: float = 3e-3
    decay_start: float | None = 0.4
    batch_size: int = 256
    warmup_steps: float = 30
    algorithm: Literal["soap", "adamw"] = "soap"
    max_grad_norm: float | None = None
    single_thread: bool = True

    def scale_steps(self, factor: float) -> OptimizerConfig:
        return replace(self, steps=self.steps * factor)

    def get_learning_rate(self, step: int, step_count: int) -> float:
        warmup, progress = min(1, (step + 1) / self.warmup_steps), step / step_count
        if self.decay_start is None:
            return self.learning_rate * warmup * cosine_decay(progress)
        return self.learning_rate * min(warmup, (1 - progress) / (1 - self.decay_start))


class ClippedOptimizer:
    """Takes optimizer steps on a loss, with clipped gradients. A non-finite gradient becomes 0."""

    def __init__(self, parameters: Iterable[Tensor], config: OptimizerConfig) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.numel()]
        self.max_grad_norm = config.max_grad_norm
        algorithm = Soap if config.algorithm == "soap" else partial(torch.optim.AdamW, fused=True)
        self.optimizer = algorithm(self.parameters, weight_decay=config.weight_decay)
        self._mean_norm = self.parameters[0].new_zeros(())

    def step(self, loss: Tensor, learning_rate: float) -> Tensor:
        """Return a Boolean scalar: whether the gradient of `loss` was finite."""
        gradients = torch.autograd.grad(loss, self.parameters)
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        is_finite = norm < math.inf
        limit = self.max_grad_norm or self._update_limit(norm, is_finite)
        gradients = torch._foreach_mul(gradients, (limit / norm).clamp_(max=1))
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous().nan_to_num_(0.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        return is_finite

    def _update_limit(self, norm: Tensor, is_finite: Tensor) -> Tensor:
        mean_norm = self._mean_norm.where(self._mean_norm > 0, norm)
        limit = 2 * mean_norm
        updated = mean_norm.lerp(norm.minimum(limit), 0.05)
        self._mean_norm = updated.where(is_finite, self._mean_norm)
        return limit


def ramp(progress: float, start: float, end: float) -> float:
    """Return 0 until `start`, 1 from `end` on, and a linear interpolation in between."""
    return min(1.0, max(0.0, (progress - start) / (end - start)))


def smooth_ramp(progress: float, start: float, end: float) -> float:
    """As `ramp`, along half a cosine."""
    return (1 - math.cos(math.pi * ramp(progress, start, end))) / 2


def cosine_decay(progress: float) -> float:
    return 1 - (1 - COSINE_FLOOR) * smooth_ramp(progress, 0, 1)
