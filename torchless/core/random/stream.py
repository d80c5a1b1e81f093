"""What the samplers ask of a device's source of random numbers."""

from abc import ABC, abstractmethod

from torchless.core.tensor import Tensor
from torchless.core.tensor.dtypes import dtype as DType

WIDE_SPAN = 1 << 28
"""From this many possible integers on, each is drawn from 64 bits instead of 32."""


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
        """In [0, 1), and in the dtype in which this device transforms them into values of `target`."""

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
