"""The range of each dtype: `torch.finfo`, `torch.iinfo`, and whether a number fits."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.tensor import dtypes
from torchless.core.tensor.layout import Layout

_NUMBERS = int | float | complex
_FLOATS = {  # mantissa bits, smallest normal exponent, largest value
    "float64": (52, -1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": (23, -126, (2 - 2.0**-23) * 2.0**127),
    "float16": (10, -14, 65504.0),
    "bfloat16": (7, -126, (2 - 2.0**-7) * 2.0**127),
    "float8_e4m3fn": (3, -6, 448.0),
    "float8_e4m3fnuz": (3, -7, 240.0),
    "float8_e5m2": (2, -14, 57344.0),
    "float8_e5m2fnuz": (3, -15, 57344.0),  # it has two mantissa bits, but PyTorch reports the epsilon of three
    "float8_e8m0fnu": (0, -127, 2.0**127),
}


class _Limits:
    dtype: str
    _SHOWN: tuple[str, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Limits) and self.dtype == other.dtype

    def __repr__(self) -> str:
        numbers = "".join(f"{name}={getattr(self, name):g}, " for name in self._SHOWN)
        return f"{type(self).__name__}({numbers}dtype={self.dtype})"


class finfo(_Limits):
    __module__ = "torch"
    _SHOWN = ("resolution", "min", "max", "eps", "smallest_normal", "tiny")

    def __init__(self, type: Any = None) -> None:
        kind = dtypes.parse(type or dtypes.default).to_real()
        if kind._name not in _FLOATS:
            raise TypeError(f"torch.finfo() describes floating-point dtypes; for {kind}, ask torch.iinfo")
        mantissa, exponent, self.max = _FLOATS[kind._name]
        self.dtype, self.bits, self.eps = kind._name, 8 * kind.itemsize, 2.0**-mantissa
        self.tiny = self.smallest_normal = 2.0**exponent
        self.min = -self.max if kind.is_signed else self.tiny
        self.resolution = 10.0 ** -(mantissa * 3 // 10)


class iinfo(_Limits):
    __module__ = "torch"
    _SHOWN = ("min", "max")

    def __init__(self, type: Any) -> None:
        kind = dtypes.parse(type)
        if kind._kind != "i":
            raise TypeError(f"torch.iinfo() describes integer dtypes, which {kind} is not; torch.finfo has floats")
        self.dtype, self.bits = kind._name, 8 * kind.itemsize
        self.min = -(1 << self.bits - 1) if kind.is_signed else 0
        self.max = self.min + (1 << self.bits) - 1


def largest(real: dtypes.dtype) -> float:
    """`finfo(real).max`, for hot paths."""
    return _FLOATS[real._name][2]


def require_fit(value: Any, dtype: dtypes.dtype) -> None:
    """PyTorch refuses a number that overflows the dtype in which it is to be stored. Anything else passes."""
    if not isinstance(value, _NUMBERS) or value in (0, 1) or dtype.is_complex:
        return
    if isinstance(value, complex):
        fits = dtype is dtypes.bool or not value.imag
    elif dtype._kind == "i":
        half = 1 << 8 * dtype.itemsize - 1
        fits = -half <= value <= half - 1 if dtype.is_signed else abs(value) <= 2 * half - 1  # negative ones wrap
    else:
        fits = dtype is dtypes.bool or not math.isfinite(value) or abs(value) <= largest(dtype)
    if not fits:
        raise RuntimeError(f"value cannot be converted to type {dtype._name} without overflow")


def require_fill(value: Any, layout: Layout) -> None:
    """The same for filling a tensor, where PyTorch lets a single half-precision value become infinite."""
    if layout.numel > 1 or layout.dtype.itemsize > 2 or not layout.dtype.is_floating_point:
        require_fit(value, layout.dtype)
