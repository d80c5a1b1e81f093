"""Checks of arguments that several families of ops share."""

from __future__ import annotations

import operator
from typing import Any

from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.layout import Shape


def require_floats(name: str, dtype: dtypes.dtype) -> None:
    """Real floats that can be computed with, so not float8."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise NotImplementedError(f"\"{name}\" not implemented for '{dtype._label}'")


def require_same_dtype(name: str, first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.dtype is not first.dtype:
            raise RuntimeError(f"{name}: expected tensors of the same dtype, but found {first.dtype} and {other.dtype}")


def per_dim(value: Any, rank: int, name: str, least: int | None = None) -> Shape:
    """One integer for each of `rank` dimensions, from one integer or that many."""
    values = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must either be a single int, or a tuple of {rank} ints, but got {value}")
    if least is not None and min(values) < least:
        raise RuntimeError(f"{name} must be at least {least}, but got {list(values)}")
    return values * (rank // len(values))
