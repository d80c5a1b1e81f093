"""Helpers that distributions share."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Number = int | float
Shape = Sequence[int]


def broadcast_all(*values: Tensor | Number) -> tuple[Tensor, ...]:
    """Numbers take the dtype and device of the first tensor."""
    if not all(isinstance(value, Tensor | numbers.Number) for value in values):
        raise ValueError("Input arguments must all be instances of Number or torch.Tensor.")
    first = next((value for value in values if isinstance(value, Tensor)), None)
    options = {"dtype": torch.get_default_dtype()} if first is None else {"dtype": first.dtype, "device": first.device}
    tensors = (value if isinstance(value, Tensor) else torch.tensor(value, **options) for value in values)
    return tuple(torch.broadcast_tensors(*tensors))


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    return value.flatten(-dim).sum(-1) if dim else value


def _standard_normal(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).normal_()


def clamp_probs(probs: Tensor) -> Tensor:
    margin = torch.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    rows, columns = torch.tril_indices(mat.shape[-2], mat.shape[-1], diag, device=mat.device)
    return mat[..., rows, columns]


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """`diag` is 0 or below."""
    side = (math.isqrt(8 * vec.shape[-1] + 1) - 1) // 2 - diag
    rows, columns = torch.tril_indices(side, side, diag, device=vec.device)
    if len(rows) != vec.shape[-1]:
        raise ValueError(f"{vec.shape[-1]} values do not fill a triangle")
    matrix = vec.new_zeros((*vec.shape[:-1], side, side))
    matrix[..., rows, columns] = vec
    return matrix


class lazy_property:
    """An attribute that is computed on first use, with gradients on, since a later use may need them."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped = wrapped
        self.__doc__ = wrapped.__doc__

    def __get__(self, instance: Any, obj_type: Any = None) -> Any:
        if instance is None:
            return self
        with torch.enable_grad():
            value = vars(instance)[self.wrapped.__name__] = self.wrapped(instance)
        return value
