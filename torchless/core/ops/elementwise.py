"""Elementwise ops whose signatures or checks go beyond their mappings'."""

from typing import Any

from torchless.core.dispatch import op
from torchless.core.pointwise import elementwise
from torchless.core.tensor import Tensor
from torchless.mappings import arithmetic

_add, _add_scaled, _sub = elementwise(arithmetic.add), elementwise(arithmetic.add_scaled), elementwise(arithmetic.sub)


@op("add", "add_")
def add(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    return _add(input, other) if alpha == 1 else _add_scaled(input, other, alpha)


@op("sub", "sub_", "subtract", "subtract_")
def sub(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    return _sub(input, other) if alpha == 1 else _add_scaled(input, other, -alpha)
