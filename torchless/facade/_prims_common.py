"""Helpers that tensor subclasses and other packages' operators use."""

import warnings
from collections.abc import Sequence

import torch
from torchless.core.tensor import memory_formats
from torchless.core.tensor.layout import packed_strides


def alert_not_deterministic(caller: str) -> None:
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = f"{caller} does not have a deterministic implementation, but torch.use_deterministic_algorithms is on"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def suggest_memory_format(x: torch.Tensor) -> torch.memory_format:
    return memory_formats.suggested(x._layout)


def make_contiguous_strides_for(shape: Sequence[int], row_major: bool = True) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if not row_major:
        order[-2:] = reversed(order[-2:])
    return packed_strides(tuple(shape), order)
