"""Decorators that compile numba kernels."""

from collections.abc import Callable
from typing import Any

import numba

# Fused multiply-add is the only fast-math flag: sums keep their order, so results do not depend on
# the batch size.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile on first use. Callees must be in the same file, the only one the cache tracks."""
    compiled: Any
    try:
        compiled = numba.njit(cache=True, **_OPTIONS | options)(function)
    except RuntimeError:  # no writable cache directory
        compiled = numba.njit(**_OPTIONS | options)(function)
    return compiled


def inlined_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with forced inlining, for small functions in inner loops."""
    return kernel(function, forceinline=True)


def unfused_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile without fused multiply-add, so that results round exactly as in Python."""
    return kernel(function, fastmath=False)
