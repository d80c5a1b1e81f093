"""Nested tensors, as far as building, padding and unbinding them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._packed import Packed
from torchless.core.tensor.layout import wrap_dim
from torchless.errors import UnsupportedError

__all__ = ["as_nested_tensor", "nested_tensor", "nested_tensor_from_jagged", "to_padded_tensor"]


class NestedTensor(Packed):
    """Its members lie flat, one after another."""

    __slots__ = ("_shapes", "layout")
    _shapes: list[torch.Size]
    _advice = "a nested tensor. Call unbind() or to_padded_tensor() first."
    is_nested = True

    @classmethod
    def of(cls, entries: Tensor, shapes: list[torch.Size], layout: Any) -> NestedTensor:
        made = cls._holding(entries, (len(shapes), *map(max, zip(*shapes))))
        made._shapes, made.layout = shapes, layout
        return made

    def _with(self, entries: Tensor) -> Any:
        return self.of(entries, self._shapes, self.layout)

    def size(self, dim: int | None = None) -> Any:
        if dim is None or len({(0, *shape)[wrap_dim(dim, self.dim())] for shape in self._shapes}) > 1:
            raise RuntimeError("The members of this nested tensor differ in size. Ask those of unbind().")
        return self._layout.shape[dim]

    shape = property(size)

    def numel(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(unbind(self))

    def offsets(self) -> Tensor:
        return torch.tensor([0, *(shape[0] for shape in self._shapes)], device=self.device).cumsum(0)

    def values(self) -> Tensor:
        if self.layout is not torch.jagged:
            return self._entries
        return self._entries.view(sum(shape[0] for shape in self._shapes), *self._shapes[0][1:])

    def to_padded_tensor(self, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
        least = self._layout.shape
        size = least if output_size is None else tuple(output_size)
        cuts = self.layout is torch.jagged  # which may be given less than the longest member's length
        if len(size) != len(least) or any(have < need for have, need in list(zip(size, least))[2 * cuts :]):
            raise RuntimeError(f"output_size {list(size)} cannot hold a nested tensor that needs {list(least)}")
        padded = self._entries.new_full(size, padding)
        for row, member in zip(range(len(padded)), self):
            kept = tuple(map(slice, map(min, member.shape, size[1:])))
            padded[row, *kept] = member[kept]
        return padded

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.layout is torch.jagged:
            raise UnsupportedError("A jagged tensor cannot be saved. Save its values() and offsets().")
        members = [(member.shape, member.stride(), member.storage_offset()) for member in self]
        sizes, strides, offsets = (torch.tensor(column) for column in zip(*members))
        return torch._utils._rebuild_nested_tensor, (self._entries.detach(), sizes, strides, offsets)

    def __repr__(self) -> str:
        members = ",\n".join("  " + repr(member.detach()).replace("\n", "\n  ") for member in self)
        return f"nested_tensor([\n{members}\n])"


to_padded_tensor = NestedTensor.to_padded_tensor


@NestedTensor.rule("unbind")
def unbind(input: NestedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    if wrap_dim(dim, input.dim()):
        raise RuntimeError("A nested tensor is unbound only along dimension 0")
    parts = input._entries.split([math.prod(shape) for shape in input._shapes]) if input._shapes else ()
    return tuple(part.view(shape) for part, shape in zip(parts, input._shapes))


@NestedTensor.rule("__getitem__")
def _member(input: NestedTensor, index: Any) -> Tensor:
    first, *rest = index if isinstance(index, tuple) else (index,)
    return unbind(input)[first.__index__()][tuple(rest)]


NestedTensor.rule("contiguous")(lambda input: input)


def as_nested_tensor(ts: Any, dtype: Any = None, device: Any = None, layout: Any = None) -> NestedTensor:
    """Gradients flow through it. It is a copy of a list, and a view of one contiguous tensor."""
    members, layout = list(ts), layout or torch.strided
    if not all(isinstance(member, Tensor) for member in members):
        raise TypeError("A nested tensor is made from a list of tensors")
    shapes = [member.shape for member in members]
    if len(set(map(len, shapes))) > 1:
        raise RuntimeError(f"The members of a nested tensor need one number of dimensions, but have sizes {shapes}")
    if layout not in (torch.strided, torch.jagged):
        raise RuntimeError(f"A nested tensor is strided or jagged, not {layout}")
    if layout is torch.jagged and (len({shape[1:] for shape in shapes}) != 1 or not shapes[0]):
        raise RuntimeError(f"The members of a jagged tensor differ only in their first dimension, unlike {shapes}")
    first = members[0] if members else torch.empty(0)
    if isinstance(ts, Tensor):
        return NestedTensor.of(ts.to(device, dtype).contiguous().view(-1), shapes, layout)
    flat = [member.reshape(-1).to(device or first.device, dtype or first.dtype) for member in members or [first]]
    return NestedTensor.of(torch.cat(flat), shapes, layout)


def nested_tensor(
    tensor_list: Any,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> NestedTensor:
    made = as_nested_tensor([torch.as_tensor(member).detach() for member in tensor_list], dtype, device, layout)
    return (made.pin_memory() if pin_memory else made).requires_grad_(requires_grad)


def nested_tensor_from_jagged(values: Tensor, offsets: Tensor) -> NestedTensor:
    edges = offsets.tolist()
    if len(edges) < 2 or edges != sorted(edges) or edges[0] < 0 or edges[-1] > len(values):
        raise RuntimeError(f"offsets must rise from 0 or more to at most {len(values)}")
    shapes = [torch.Size((end - start, *values.shape[1:])) for start, end in itertools.pairwise(edges)]
    return NestedTensor.of(values[edges[0] : edges[-1]].reshape(-1), shapes, torch.jagged)
