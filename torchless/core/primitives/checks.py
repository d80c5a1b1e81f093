"""Checks of arguments that several families of ops share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from torchless.core.dispatch.batching import all_samples
from torchless.core.dispatch.state import active, intercepts
from torchless.core.lazy import observing
from torchless.core.primitives import transfer
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.core.tensor.layout import Shape
from torchless.core.tensor.storage import Storage


def require_floats(name: str, dtype: dtypes.dtype) -> None:
    """Real floats that can be computed with, so not float8."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise NotImplementedError(f"\"{name}\" not implemented for '{dtype._label}'")


def require_same_dtype(name: str, first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.dtype is not first.dtype:
            raise RuntimeError(f"{name}: expected tensors of the same dtype, but found {first.dtype} and {other.dtype}")


def forbid(mask: Tensor, error: type[Exception], message: str, *shown: Tensor) -> None:
    """Raise if any element of `mask` is set. The message's fields get the values of `shown` at the first of those.

    A replay makes the check again, where a plain `if` would have stopped it.
    """
    verify(functools.partial(_forbid, error, message), error, *map(all_samples, (mask, *shown)))


def verify(check: Callable[..., None], error: type[Exception], *tensors: Tensor) -> None:
    """Call `check(*tensors)`, which reads their values and may raise `error`. A replay calls it again."""
    if observing.observers and (observer := observing.current()) and type(tensors[0]._storage) is Storage:
        observer.verify(check, tensors, error)
    else:
        check(*tensors)


def _forbid(error: type[Exception], message: str, mask: Tensor, *shown: Tensor) -> None:
    is_plain = not (active and intercepts(mask)) and mask._layout.device is devices.CPU
    if np.count_nonzero(transfer.as_array(mask)) if is_plain else mask.any():
        raise error(message.format(*(each[mask][0].item() for each in shown)))


def per_dim(value: Any, rank: int, name: str, least: int | None = None) -> Shape:
    """One integer for each of `rank` dimensions, from one integer or that many."""
    values = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must either be a single int, or a tuple of {rank} ints, but got {value}")
    if least is not None and min(values) < least:
        raise RuntimeError(f"{name} must be at least {least}, but got {list(values)}")
    return values * (rank // len(values))
