"""Window functions. They take a factory function's keywords: `dtype`, `device` and so on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchless.core.forms.registry import OPS, op
from torchless.core.lazy.generating import positions
from torchless.core.tensor import Tensor, dtypes


def window(length: int, periodic: bool, curve: Callable[[Tensor, int], Tensor], options: dict[str, Any]) -> Tensor:
    """`curve(steps, span)` is the window at 0, 1, 2 ..., if it is symmetric between 0 and `span`."""
    if length < 0:
        raise RuntimeError(f"a window requires non-negative window_length, got window_length={length}")
    result = OPS["torch.ones"](length, **options)
    if not result.dtype.is_floating_point:
        raise RuntimeError(f"a window expects floating point dtypes, got: {result.dtype}")
    if length > 1:
        steps = positions(length, result.device).to(result.dtype)
        result.detach().copy_(curve(steps, length if periodic else length - 1))
    return result


@op("torch.hamming_window")
def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    return window(window_length, periodic, lambda at, span: (at * (math.tau / span)).cos() * -beta + alpha, options)


@op("torch.hann_window")
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return hamming_window(window_length, periodic, 0.5, 0.5, **options)


@op("torch.blackman_window")
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    def curve(at: Tensor, span: int) -> Tensor:
        angle = at * (math.pi / span)
        return (angle * 4).cos() * 0.08 - (angle * 2).cos() * 0.5 + 0.42

    return window(window_length, periodic, curve, options)


@op("torch.bartlett_window")
def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return window(window_length, periodic, lambda at, span: (at * (2 / span)).minimum(2 - at * (2 / span)), options)


@op("torch.kaiser_window")
def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    def curve(at: Tensor, span: int) -> Tensor:
        at = at.to(dtypes.opmath(at.dtype))
        radius = (1 - (at / (span / 2) - 1).square()).abs().sqrt()
        return (beta * radius).i0() / at.new_full((), beta).i0()

    return window(window_length, periodic, curve, options)
