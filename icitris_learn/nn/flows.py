"""Invertible transforms between features and causal variables."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.nn.layers import MLP, BatchedLinear, Function
from icitris_learn.nn.transforms import Transform

MAX_NEWTON_STEPS = 50


class _LogDeterminant(torch.autograd.Function):
    """As `slogdet`, but its backward pass does not raise on a singular matrix."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(matrices)
        return torch.linalg.slogdet(matrices).logabsdet

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient[..., None, None] * torch.linalg.inv_ex(*ctx.saved_tensors).inverse.mT


def compute_log_determinant(matrices: Tensor) -> Tensor:
    return _LogDeterminant.apply(matrices)


class Flow(Transform):
    """A monotone map with one hidden layer, f(x) = xL + tanh(xW + b)V, between two affine maps.

    One wide layer extrapolates better than a stack of couplings. L is built so that the symmetric
    part of f's Jacobian is positive definite everywhere, which makes f invertible: for a unit with
    weights w and v and any t > 0, wvᵀ + vwᵀ ⪰ -ddᵀ/2 with d = tw - v/t, and L adds up the ddᵀ/4.
    Without that guarantee, folding the features over itself would raise the likelihood.
    """

    def __init__(self, latents: int, width: int) -> None:
        super().__init__(latents=latents, width=width)
        self.before = BatchedLinear(latents, latents, gain=0)
        self.after = BatchedLinear(latents, latents, gain=0)
        self.hidden = BatchedLinear(latents, width, gain=0.7)
        self.outputs = nn.Parameter(torch.zeros(width, latents))
        self.log_margin = nn.Parameter(torch.zeros(latents))
        with torch.no_grad():
            self.before.matrix.copy_(torch.eye(latents))
            self.after.matrix.copy_(torch.eye(latents))

    def compute_linear_part(self) -> Tensor:
        w, v = self.hidden.matrix.T, self.outputs
        balance = ((v.square().sum(1) + 1e-4) / (w.square().sum(1) + 1e-4))[:, None] ** 0.25
        differences = w * balance - v / balance
        return torch.addmm(
            (2 * self.log_margin).exp().diag(), differences.T, differences, alpha=0.25
        )

    def _prepare_monotone(self, linear: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """f, which also gives its hidden units."""
        hidden, outputs = self.hidden.prepare_forward(), self.outputs

        def monotone(x: Tensor) -> tuple[Tensor, Tensor]:
            units = hidden(x).tanh()
            return torch.addmm(x @ linear, units, outputs), units

        return monotone

    def _compute_jacobians(self, units: Tensor, linear: Tensor) -> Tensor:
        products = (self.hidden.matrix.T[:, :, None] * self.outputs[:, None]).flatten(1)
        return torch.addmm(linear.flatten(), 1 - units * units, products).view(-1, *linear.shape)

    def prepare_forward(self) -> Function:
        before, after = self.before.prepare_forward(), self.after.prepare_forward()
        monotone = self._prepare_monotone(self.compute_linear_part())
        return lambda inputs: after(monotone(before(inputs))[0])

    def with_log_det(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """For (L, B, M) windows: their latents, and the mean log determinant of frames 2 to L."""
        linear = self.compute_linear_part()
        values, units = self._prepare_monotone(linear)(self.before(windows.flatten(0, 1)))
        log_det = compute_log_determinant(
            self._compute_jacobians(units[windows.shape[1] :], linear)
        ).mean()
        outer = compute_log_determinant(self.before.matrix @ self.after.matrix)
        return self.after(values).view_as(windows), log_det + outer

    def inverse(self, outputs: Tensor) -> Tensor:
        """Newton's method, with each row's step halved until it reduces the error."""
        expected, linear = _invert_linear(self.after, outputs), self.compute_linear_part()
        monotone = self._prepare_monotone(linear)
        x, step_size = torch.zeros_like(expected), torch.ones_like(expected[:, :1])
        for _ in range(MAX_NEWTON_STEPS):
            actual, units = monotone(x)
            error = (expected - actual).norm(dim=1, keepdim=True)
            if (error < 1e-5 * (1 + expected.norm(dim=1, keepdim=True))).all():
                break
            step = torch.linalg.solve(self._compute_jacobians(units, linear).mT, expected - actual)
            trial = x + step_size * step
            is_better = (expected - monotone(trial)[0]).norm(dim=1, keepdim=True) < error
            x, step_size = trial.where(is_better, x), (step_size / 2).masked_fill(is_better, 1)
        return _invert_linear(self.before, x)


def _invert_linear(layer: BatchedLinear, outputs: Tensor) -> Tensor:
    return torch.linalg.solve(layer.matrix, outputs - layer.weight[-1], left=False)


class Shear(Transform):
    """Subtracts from each latent a function of those that it `sees`, which come earlier."""

    sees: Tensor

    def __init__(self, latents: int, width: int) -> None:
        super().__init__(latents=latents, width=width)
        self.nets = MLP(latents, width, 1, count=latents)
        self.register_buffer("sees", torch.zeros(latents, 1, latents))

    def prepare_shifts(self) -> Function:
        """It gives (M, B), from (B, M) inputs or from (M, B, M): one batch for each latent."""
        nets, sees = self.nets.prepare_forward(), self.sees
        return lambda inputs: nets(inputs * sees).squeeze(2)

    def prepare_forward(self) -> Function:
        shifts = self.prepare_shifts()
        return lambda inputs: inputs - shifts(inputs).T

    def inverse(self, outputs: Tensor) -> Tensor:
        inputs, shifts = outputs, self.prepare_shifts()
        for _ in range(outputs.shape[1]):  # each pass solves one more position in the order
            inputs = outputs + shifts(inputs).T
        return inputs


UNITS_PER_LATENT = 16


class AutoregressiveFlow(Transform):
    """An invertible map of (B, M) rows."""

    def __init__(self, latents: int, blocks: int) -> None:
        super().__init__(latents=latents, blocks=blocks)
        self.layers: list[_ActNorm | _Linear | _Autoregressive] = []
        for block in range(blocks):
            mixing = [_Linear(latents)] if block else []
            self.layers += [_ActNorm(latents), *mixing, _Autoregressive(latents)]
        self.stack = nn.ModuleList(self.layers)

    @torch.no_grad()
    def start_from(self, sample: Tensor, directions: Tensor | None = None) -> None:
        """Make each ActNorm standardize what reaches it of `sample`.

        With (M, M) `directions`, a new flow of several blocks projects on these, not random ones.
        """
        matrix = None if directions is None else sample.std(0)[:, None] * directions
        for layer in self.layers:
            if isinstance(layer, _ActNorm):
                layer.centre.copy_(sample.mean(0))
                layer.log_gain.copy_(-sample.std(0).clamp(min=1e-3).log())
            elif isinstance(layer, _Linear) and matrix is not None:
                layer.matrix.copy_(matrix)
                matrix = torch.eye(len(matrix), device=sample.device)
            sample = layer(sample)[0]

    def transform(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the (B,) log determinants."""
        log_dets = torch.zeros_like(inputs[:, 0])
        for layer in self.layers:
            inputs, log_det = layer(inputs)
            log_dets = log_dets + log_det
        return inputs, log_dets

    def prepare_forward(self) -> Function:
        return lambda inputs: self.transform(inputs)[0]

    def inverse(self, outputs: Tensor) -> Tensor:
        for layer in reversed(self.layers):
            outputs = layer.inverse(outputs)
        return outputs


class _ActNorm(nn.Module):
    def __init__(self, latents: int) -> None:
        super().__init__()
        self.centre, self.log_gain = (nn.Parameter(torch.zeros(latents)) for _ in range(2))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return (inputs - self.centre) * self.log_gain.exp(), self.log_gain.sum()

    def inverse(self, outputs: Tensor) -> Tensor:
        return outputs / self.log_gain.exp() + self.centre


class _Linear(nn.Module):
    def __init__(self, latents: int) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.linalg.qr(torch.randn(latents, latents)).Q.contiguous())

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return inputs @ self.matrix, compute_log_determinant(self.matrix)

    def inverse(self, outputs: Tensor) -> Tensor:
        return torch.linalg.solve(self.matrix, outputs, left=False)


class _MaskedLinear(BatchedLinear):
    """Each output sees the inputs whose rank is at most its own."""

    mask: Tensor

    def __init__(self, input_ranks: Tensor, output_ranks: Tensor, gain: float) -> None:
        super().__init__(len(input_ranks), len(output_ranks), gain=gain)
        self.register_buffer("mask", (input_ranks[:, None] <= output_ranks).float(), False)

    def prepare_forward(self) -> Function:
        matrix, bias = self.matrix * self.mask, self.weight[-1]
        return lambda inputs: torch.addmm(bias, inputs, matrix)


class _Autoregressive(nn.Module):
    """Shifts and scales each latent by functions of those before it. It starts as the identity."""

    def __init__(self, latents: int) -> None:
        super().__init__()
        positions = torch.arange(latents)
        units = positions.repeat_interleave(UNITS_PER_LATENT)
        self.first, self.second = (
            _MaskedLinear(positions + 1, units, 1),
            _MaskedLinear(units, units, 1),
        )
        self.last = _MaskedLinear(units, positions.repeat(2), 0)

    def _compute_shifts_and_log_scales(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        shifts, log_scales = self.last(F.silu(self.second(F.silu(self.first(inputs))))).chunk(2, 1)
        return shifts, log_scales.tanh()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        shifts, log_scales = self._compute_shifts_and_log_scales(inputs)
        return (inputs + shifts) * log_scales.exp(), log_scales.sum(1)

    def inverse(self, outputs: Tensor) -> Tensor:
        inputs = outputs
        for _ in range(outputs.shape[1]):  # each pass solves one more latent
            shifts, log_scales = self._compute_shifts_and_log_scales(inputs)
            inputs = outputs / log_scales.exp() - shifts
        return inputs
