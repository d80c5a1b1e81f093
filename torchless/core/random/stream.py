"""What the samplers ask of a device's source of random numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from torchless.core.lazy.observing import Observer
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.dtypes import dtype as DType

WIDE_SPAN = 1 << 28
"""From this many possible integers on, each is drawn from 64 bits instead of 32."""


def as_stored(values: Any, dtype: DType) -> np.ndarray:
    """Values as `as_array` shows them in a tensor of `dtype`."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        values = np.asarray(values, np.float32)
    if dtype is dtypes.bfloat16:
        bits = values.view(np.uint32)
        return np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) >> 16, np.uint16)
    if dtype is not dtypes.float16 and getattr(values, "dtype", None) == dtype._numpy:
        return np.asarray(values)
    with np.errstate(over="ignore"):
        return np.asarray(values, dtype._numpy)


def rounded(value: float, dtype: DType) -> float:
    stored = as_stored(value, dtype)
    return float(np.asarray(stored.astype(np.uint32) << 16).view(np.float32) if dtype is dtypes.bfloat16 else stored)


class Stream(ABC):
    """Every draw returns a new flat tensor of a real dtype, on the stream's device."""

    seed: int

    @abstractmethod
    def state(self) -> bytes: ...

    @abstractmethod
    def restore(self, state: bytes) -> None: ...

    @abstractmethod
    def uniform(self, count: int, dtype: DType, low: float = 0.0, high: float = 1.0) -> Tensor: ...

    @abstractmethod
    def fine_uniform(self, count: int, target: DType) -> Tensor:
        """In [0, 1) on the CPU and in (0, 1] on a GPU, in the dtype in which they become values of `target`."""

    @abstractmethod
    def normal(self, count: int, dtype: DType, mean: float, std: float, in_blocks: bool) -> Tensor:
        """`in_blocks` allows the CPU's method for contiguous tensors, which gives other values."""

    @abstractmethod
    def integers(self, count: int, dtype: DType, low: int, span: int, wide: bool) -> Tensor: ...

    @abstractmethod
    def permutation(self, count: int) -> Tensor: ...

    @abstractmethod
    def categories(self, weights: Tensor, count: int) -> Tensor:
        """For each row of a matrix, `count` positions drawn with replacement."""


class RecordedStream:
    """Stands for a generator's stream in a recording. A replay makes each draw again, from the stream as it is then."""

    _REPEATABLE = ("uniform", "fine_uniform", "normal", "integers", "permutation", "dropout_mask", "bernoulli_units")

    def __init__(self, observer: Observer, generator: Any, stream: Callable[[], Stream]) -> None:
        self._observer, self._generator, self._stream = observer, generator, stream

    def __getattr__(self, name: str) -> Any:
        if name not in self._REPEATABLE:
            self._observer.refuse("draws random values that depend on a tensor's")
            return getattr(self._stream(), name)
        stream = self._stream
        return lambda *args, **kwargs: self._observer.draw(
            lambda other=None: getattr(other or stream(), name)(*args, **kwargs), self._generator
        )
