"""Helpers for strides, which tensor subclasses use."""

from collections.abc import Sequence

import torch
from torchless.core.tensor import memory_formats
from torchless.core.tensor.layout import packed_strides


def suggest_memory_format(x: torch.Tensor) -> torch.memory_format:
    return memory_formats.suggested(x._layout)


def make_contiguous_strides_for(shape: Sequence[int], row_major: bool = True) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if not row_major:
        order[-2:] = reversed(order[-2:])
    return packed_strides(tuple(shape), order)
