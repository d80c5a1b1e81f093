"""Stable sorting and bisection along the last dimension."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from torchless.core.dispatch.batching import Batch, over_leading_dims
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.lazy import fusion, observing
from torchless.core.lazy.generating import positions
from torchless.core.primitives.pointwise import elementwise
from torchless.core.primitives.selection import stored
from torchless.core.primitives.transfer import as_array, from_array
from torchless.core.tensor import Tensor, devices, dtypes, empty, strides
from torchless.core.tensor.layout import expanded
from torchless.mappings.kernels.common import merge_sort

_FEW = 128  # top-k uses a heap if k is at most one in this many values, since the heap then seldom changes
_LONGEST_RANKED, _MOST_COMPARISONS = 256, 1 << 16  # for which one quadratic kernel beats merging, and numpy
_SHARE = 16  # values that a GPU thread merges after one bisection, about the logarithm of a long row


@primitive(batching=over_leading_dims)
def sorted_order(input: Tensor, descending: bool = False, count: int | None = None) -> Tensor:
    """The positions of each row's first `count` values in sorted order. Equal values keep their order."""
    if input.dtype.is_complex:
        raise RuntimeError("Sorting does not support complex dtypes")
    *outer, length = input._layout.shape
    count = length if count is None else count
    if input._layout.backend is None or not input.numel() or not count:
        return empty((*outer, count), dtypes.int64, input.device)
    keys = elementwise(merge_sort.sort_key, descending=descending)(input.detach()).reshape(math.prod(outer), length)
    if length <= _LONGEST_RANKED and (input.device is not devices.CPU or keys.numel() * length <= _MOST_COMPARISONS):
        order = empty((len(keys), count), dtypes.int64, input.device)
        fusion.materialise(keys._storage)
        fusion.launch(merge_sort.by_rank, [order], keys, work=keys.numel() * length // 4)
        return order if len(outer) == 1 else order.view(*outer, count)
    if input.device is not devices.CPU:
        return _merge_sorted(keys.contiguous())[:, :count].contiguous().view(*outer, count)
    sort = functools.partial(_sorted_on_cpu, (*outer, count), input.dtype.itemsize > 4)
    return observing.by_values(sort, keys)


def _sorted_on_cpu(shape: tuple[int, ...], is_wide: bool, keys: Tensor) -> Tensor:
    count, length = shape[-1], keys.shape[1]
    if length >> 32 or (is_wide and not -(1 << 31) <= as_array(keys).min() <= as_array(keys).max() < 1 << 31):
        return from_array(as_array(keys).argsort(kind="stable")[:, :count].reshape(shape))
    # With its position in the low bits each key is unique, so numpy's much faster unstable sort will do.
    keys = keys << 32 | positions(length, keys.device)
    if count * _FEW <= length:
        candidates, keys = keys, empty((len(keys), count), dtypes.int64, keys.device)
        fusion.launch(merge_sort.smallest_keys, [keys], candidates, count.bit_length() - 1)
    tagged = as_array(keys)
    if count < keys.shape[1]:
        tagged.partition(count - 1)
    return from_array((np.sort(tagged[:, :count]) & 0xFFFFFFFF).reshape(shape))


def _merge_sorted(keys: Tensor) -> Tensor:
    length = keys.shape[1]
    order = positions(length, keys.device).expand(keys.shape).clone()
    current = [fusion.stored(keys), fusion.stored(order)]
    spare = [empty(keys.shape, dtypes.int64, keys.device) for _ in current]
    for stage in range((length - 1).bit_length()):
        fusion.launch(merge_sort.merge_runs, spare, *current, 1 << stage, min(2 << stage, _SHARE), stage + 1)
        current, spare = spare, current
    return current[1]


def _search_each(call: Function, batch: Batch, rows: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    wanted = batch.whole(values)
    if rows.ndim > 1:
        return call(batch.whole(rows), wanted, *args, **kwargs)
    flat = wanted.reshape(batch.size, values.numel())
    return call(batch.whole_or_shared(rows), flat, *args, **kwargs).view(wanted.shape)


@primitive(batching=_search_each)
def insertion_points(rows: Tensor, values: Tensor, right: bool, dtype: dtypes.dtype = dtypes.int64) -> Tensor:
    """Where `values` belong in one sorted vector, or in a sorted row for each of theirs. Their dtypes are the same."""
    shape, length = values._layout.shape, rows._layout.shape[-1]
    per_value = rows._layout if rows.ndim == 1 else strides.unsqueezed(rows._layout, -2)
    result, steps = empty(shape, dtype, values.device), length.bit_length()
    operands = fusion.stored(values), stored(rows, expanded(per_value, (*shape, length)))
    work = values.numel() * (steps + 1)
    fusion.launch(merge_sort.search, [result], *operands, steps, batch=len(shape), work=work, right=right)
    return result
