"""Window functions with SciPy's names and parameters, and a factory function's keywords."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _sampled(M: int, options: dict[str, Any]) -> Tensor:
    """0, 1, 2 ... in the dtype and on the device asked for."""
    if M < 0:
        raise ValueError(f"a window requires non-negative window length, got M={M}")
    if options.get("layout", torch.strided) is not torch.strided:
        raise ValueError(f"windows are implemented for strided tensors only, got: {options['layout']}")
    if (dtype := options.get("dtype") or torch.get_default_dtype()) not in (torch.float32, torch.float64):
        raise ValueError(f"a window expects float32 or float64 dtypes, got: {dtype}")
    return torch.arange(M, **options | {"dtype": dtype})


def _around_middle(M: int, sym: bool, curve: Callable[[Tensor], Tensor], options: dict[str, Any]) -> Tensor:
    return curve(_sampled(M, options) - (M - 1 if sym or M == 1 else M) / 2)


def _from_factory(factory: Callable[..., Tensor], M: int, sym: bool, options: dict[str, Any], *shape: float) -> Tensor:
    _sampled(M, options)
    return factory(M, not sym, *shape, **options)


def exponential(M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    if tau <= 0:
        raise ValueError(f"Tau must be positive, got: {tau} instead.")
    if center is None:
        return _around_middle(M, sym, lambda offset: (-offset.abs() / tau).exp(), options)
    if sym:
        raise ValueError("Center must be None for symmetric windows")
    return (-(_sampled(M, options) - center).abs() / tau).exp()


def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _around_middle(M, sym, lambda offset: (offset * math.pi / (M if sym else M + 1)).cos(), options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    if std <= 0:
        raise ValueError(f"Standard deviation must be positive, got: {std} instead.")
    return _around_middle(M, sym, lambda offset: (-(offset / std).square() / 2).exp(), options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta must be non-negative, got: {beta} instead.")
    return _from_factory(torch.kaiser_window, M, sym, options, beta)


def general_cosine(M: int, *, a: Sequence[float], sym: bool = True, **options: Any) -> Tensor:
    if M <= 1:
        return _sampled(M, options) + 1
    if not hasattr(a, "__iter__"):
        raise TypeError("Coefficients must be a list/tuple")
    if not a:
        raise ValueError("Coefficients cannot be empty")

    def curve(offset: Tensor) -> Tensor:
        angle = offset * (math.tau / (M - 1 if sym else M))
        return torch.stack([weight * (order * angle).cos() for order, weight in enumerate(a)]).sum(0)

    return _around_middle(M, sym, curve, options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Any) -> Tensor:
    return _from_factory(torch.hamming_window, M, sym, options, alpha, 1 - alpha)


def hamming(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _from_factory(torch.hamming_window, M, sym, options)


def hann(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _from_factory(torch.hann_window, M, sym, options)


def blackman(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _from_factory(torch.blackman_window, M, sym, options)


def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _from_factory(torch.bartlett_window, M, sym, options)


def nuttall(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return general_cosine(M, a=[0.3635819, 0.4891775, 0.1365995, 0.0106411], sym=sym, **options)
