"""Small tensors joined into large messages."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def in_buckets(tensors: Iterable[Tensor], capacity: float) -> Iterator[list[Tensor]]:
    """Groups of tensors of one dtype and device, each of about `capacity` bytes."""
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.pop((tensor.dtype, tensor.device), ([], 0))
        bucket.append(tensor)
        size += tensor.numel() * tensor.element_size()
        if size >= capacity:
            yield bucket
        else:
            filling[tensor.dtype, tensor.device] = bucket, size
    yield from (bucket for bucket, _ in filling.values())


def slots(message: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Views of a flat tensor, in the shapes of the tensors that it stands for."""
    return [slot.view(each.shape) for slot, each in zip(message.split([each.numel() for each in like]), like)]


class GradBucket:
    """What a communication hook gets."""

    def __init__(self, index: int, buffer: Tensor, parameters: list[Tensor], is_last: bool) -> None:
        self._index, self._buffer, self._parameters, self._is_last = index, buffer, parameters, is_last

    def index(self) -> int:
        return self._index

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return slots(self._buffer, self._parameters)

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def is_last(self) -> bool:
        return self._is_last
