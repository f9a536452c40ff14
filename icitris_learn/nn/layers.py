"""Linear and convolutional layers whose weight and bias form one matrix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]


def apply_normalized_silu(inputs: Tensor) -> Tensor:
    return F.silu(F.layer_norm(inputs, inputs.shape[-1:]))


class PreparedModule(nn.Module):
    """A module that can prepare its weights once for many calls.

    On a single row, that preparation and the module's own overhead cost more than the arithmetic.
    """

    def prepare_forward(self) -> Function:
        """The forward pass, valid until the weights change."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.prepare_forward()(inputs)


class BatchedLinear(PreparedModule):
    """`count` affine maps, from (count, B, inputs) to (count, B, outputs); or one, with no count.

    The last row of `weight` is the bias, so that the optimizer preconditions both together.
    """

    def __init__(
        self, inputs: int, outputs: int, count: int | None = None, gain: float = 1.0
    ) -> None:
        super().__init__()
        weight = torch.randn(*([] if count is None else [count]), inputs + 1, outputs)
        weight[..., :-1, :] *= gain * max(inputs, 1) ** -0.5
        weight[..., -1, :] *= 0.3 * gain
        self.weight = nn.Parameter(weight)

    @property
    def matrix(self) -> Tensor:
        return self.weight[..., :-1, :]

    def prepare_forward(self) -> Function:
        matrix, bias = self.weight.split([self.weight.shape[-2] - 1, 1], -2)
        product = torch.addmm if matrix.dim() == 2 else torch.baddbmm
        return lambda x: product(bias, x, matrix)


class MLP(PreparedModule):
    """Two hidden layers beside a linear path, shaped like `BatchedLinear`. It starts at zero."""

    def __init__(
        self,
        inputs: int,
        hidden_size: int,
        outputs: int,
        count: int | None = None,
        *,
        activation: Function = F.silu,
    ) -> None:
        super().__init__()
        self.first = BatchedLinear(inputs, hidden_size, count)
        self.second = BatchedLinear(hidden_size, hidden_size, count)
        self.last = BatchedLinear(hidden_size, outputs, count, gain=0)
        self.skip = BatchedLinear(inputs, outputs, count, gain=0)
        self.activation = activation

    def prepare_forward(self) -> Function:
        layers, activation = (self.first, self.second, self.last, self.skip), self.activation
        first, second, last, skip = (layer.prepare_forward() for layer in layers)
        return lambda x: last(activation(second(activation(first(x))))) + skip(x)


class Convolution(BatchedLinear):
    """On (B, channels, H, W) images, which are fastest in channels-last memory.

    An odd `kernel_size` keeps the size, or divides it by the `stride`, rounding up.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel_size: int = 3, stride: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__(kernel_size * kernel_size * inputs, outputs, gain=gain)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, (kernel_size - 1) // 2

    def _get_kernel(self) -> Tensor:
        """(kernel_size, kernel_size, inputs, outputs)."""
        return self.matrix.unflatten(0, (self.kernel_size, self.kernel_size, -1))

    def prepare_forward(self) -> Function:
        kernel, bias = self._get_kernel().permute(3, 0, 1, 2).contiguous(), self.weight[-1]
        return lambda x: F.conv2d(x, kernel.permute(0, 3, 1, 2), bias, self.stride, self.padding)


class TransposedConvolution(Convolution):
    """Multiplies the size by the `stride`."""

    def prepare_forward(self) -> Function:
        kernel, bias = self._get_kernel().permute(2, 0, 1, 3).contiguous(), self.weight[-1]
        output_padding = self.stride + 2 * self.padding - self.kernel_size
        return lambda x: F.conv_transpose2d(
            x, kernel.permute(0, 3, 1, 2), bias, self.stride, self.padding, output_padding
        )
