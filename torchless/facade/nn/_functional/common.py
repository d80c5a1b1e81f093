"""Argument checks and precision rules that the composed functions share."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Size = int | Sequence[int]


def per_dim(value: Any, rank: int, name: str) -> tuple[int, ...]:
    """One integer for each of `rank` dimensions, from one integer or that many."""
    values = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must either be a single int, or a tuple of {rank} ints, but got {value}")
    return values * (rank // len(values))


def spatial_shape(input: Tensor, rank: int, name: str) -> tuple[int, ...]:
    """The last `rank` sizes of an input that has channels, and perhaps a batch, before them."""
    if input.dim() - rank not in (1, 2) or 0 in input.shape[-rank - 1 :]:
        raise RuntimeError(
            f"{name}: Expected {rank + 1}D or {rank + 2}D (batch mode) tensor with possibly 0 batch size and other "
            f"non-zero dimensions for input, but got: {list(input.shape)}"
        )
    return tuple(input.shape[-rank:])


def require_floating(input: Tensor, name: str) -> None:
    if not input.is_floating_point():
        raise NotImplementedError(f'"{name}" not implemented for {input.dtype}')


def widened(input: Tensor) -> Tensor:
    """Half-precision values as float32, so that a chain of operations rounds once, at its end."""
    return input.float() if input.dtype in (torch.float16, torch.bfloat16) else input


def along(values: Tensor, dim: int) -> Tensor:
    """`values`, shaped so that its last dimension broadcasts along the negative dimension `dim`."""
    return values.reshape(*values.shape, *[1] * (-dim - 1))


def positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def tracks_gradient(input: Tensor) -> bool:
    return input.requires_grad and torch.is_grad_enabled()
