"""Reordering, selecting from and joining sparse tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.sparse._arithmetic import matches
from torch.sparse._coo import CompressedRows, SparseTensor, to_sparse
from torchless.core.tensor.layout import wrap_dim
from torchless.errors import UnsupportedError

rule = SparseTensor.rule

for _kind in (SparseTensor, CompressedRows):
    _kind.rule("to_sparse", "to_sparse_coo")(to_sparse)
    _kind.rule("to_sparse_csr")(lambda input, dense_dim=None: to_sparse(input, layout=torch.sparse_csr))


def _sized(input: Tensor, dim: int, *sizes: int) -> tuple[int, ...]:
    return (*input.shape[:dim], *sizes, *input.shape[dim + 1 :])


@rule("transpose")
def transpose(input: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    order, rank = list(range(input.dim())), input.sparse_dim()
    first, second = wrap_dim(dim0, input.dim()), wrap_dim(dim1, input.dim())
    if (first < rank) != (second < rank):
        raise RuntimeError("A sparse dimension cannot change places with a dense one")
    order[first], order[second] = second, first
    entries = input._entries.permute(0, *(dim - rank + 1 for dim in order[rank:]))
    return SparseTensor.of(input._places[order[:rank]], entries, [input.shape[dim] for dim in order])


@rule("t")
def t(input: SparseTensor) -> SparseTensor:
    if input.dim() > 2:
        raise RuntimeError(f"t() takes a matrix, not a tensor of {input.dim()} dimensions")
    return transpose(input, 0, -1)


SparseTensor.T, SparseTensor.mT = property(t), property(lambda input: transpose(input, -2, -1))


@rule("unsqueeze")
def unsqueeze(input: SparseTensor, dim: int) -> SparseTensor:
    dim, places, entries = wrap_dim(dim, input.dim() + 1), input._places, input._entries
    if dim <= len(places):
        places = torch.cat([places[:dim], places.new_zeros(1, len(entries)), places[dim:]])
    else:
        entries = entries.unsqueeze(dim - len(places) + 1)
    return SparseTensor.of(places, entries, (*input.shape[:dim], 1, *input.shape[dim:]))


@rule("index_select")
def index_select(input: SparseTensor, dim: int, index: Tensor) -> SparseTensor:
    dim, places, entries = wrap_dim(dim, input.dim()), input._places, input._entries
    if dim >= len(places):
        entries = entries.index_select(dim - len(places) + 1, index)
    else:
        if index.numel() and not -input.shape[dim] <= index.min() <= index.max() < input.shape[dim]:
            raise IndexError(f"An index is out of range for dimension {dim}, of size {input.shape[dim]}")
        keys, order = places[dim].sort(stable=True)
        asking, found = matches(keys, index.long() % max(input.shape[dim], 1))
        places, entries = places[:, order[found]], entries[order[found]]
        places[dim] = asking
    return SparseTensor.of(places, entries, _sized(input, dim, len(index)))


def _without(input: SparseTensor, dim: int, places: Tensor, entries: Tensor) -> Tensor:
    """The given entries, which all have one index along `dim`."""
    if len(places) == 1:
        return entries.sum(0, dtype=entries.dtype)
    return SparseTensor.of(torch.cat([places[:dim], places[dim + 1 :]]), entries, _sized(input, dim))


@rule("select")
def select(input: SparseTensor, dim: int, index: int) -> Tensor:
    dim, places = wrap_dim(dim, input.dim()), input._places
    if not -input.shape[dim] <= index < input.shape[dim]:
        raise IndexError(f"index {index} is out of range for dimension {dim}, of size {input.shape[dim]}")
    if dim >= len(places):
        return SparseTensor.of(places, input._entries.select(dim - len(places) + 1, index), _sized(input, dim))
    chosen = places[dim] == index % input.shape[dim]
    return _without(input, dim, places[:, chosen], input._entries[chosen])


@rule("unbind")
def unbind(input: SparseTensor, dim: int = 0) -> tuple[Tensor, ...]:
    if (dim := wrap_dim(dim, input.dim())) >= input.sparse_dim():
        return tuple(select(input, dim, index) for index in range(input.shape[dim]))
    keys, order = input._places[dim].sort(stable=True)
    counts = keys.bincount(minlength=input.shape[dim]).tolist()
    parts = zip(input._places[:, order].split(counts, 1), input._entries[order].split(counts))
    return tuple(_without(input, dim, *part) for part in parts)


@rule("__getitem__")
def subscript(input: Any, index: Any) -> Tensor:
    dim = 0
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, slice) and item == slice(None):
            dim += 1
        elif hasattr(item, "__index__") and not getattr(item, "ndim", 0) and not isinstance(item, bool):
            input = input.select(dim, int(item))
        else:
            raise UnsupportedError("A sparse tensor takes integers as subscripts. Use index_select, or to_dense().")
    return input


@rule("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0) -> SparseTensor:
    first = tensors[0]
    dim, parts, total = wrap_dim(dim, first.dim()), [], 0
    for each in tensors:
        if not each.is_sparse or each.sparse_dim() != first.sparse_dim() or _sized(each, dim) != _sized(first, dim):
            raise RuntimeError("Sparse tensors are joined only with sparse ones of the same other dimensions")
        if dim >= each.sparse_dim():
            raise UnsupportedError("Sparse tensors are joined only along a sparse dimension. Call to_dense() first.")
        parts.append(each._places.clone())
        parts[-1][dim] += total
        total += each.shape[dim]
    entries = torch.cat([each._entries for each in tensors])
    return SparseTensor.of(torch.cat(parts, 1), entries, _sized(first, dim, total))


rule("stack")(lambda tensors, dim=0: cat([each.unsqueeze(dim) for each in tensors], dim))
rule("vstack")(lambda tensors: cat([each.unsqueeze(0) if each.dim() == 1 else each for each in tensors]))
