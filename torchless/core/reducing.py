"""Runs the reduction kernel, in two stages where one would be inaccurate or leave the device idle."""

import math

from torchless.core import dtypes, fusion
from torchless.core.layout import Shape, expanded
from torchless.core.pointwise import filled
from torchless.core.tensor import Tensor, empty, wrap
from torchless.mappings import reductions

_LONGEST_RUN = 1 << 14  # values that one thread or team accumulates
_PART = 2048


def reduced(kind: str, input: Tensor, dims: Shape, dtype: dtypes.dtype) -> Tensor:
    """`sum`, `product`, `max` or `min` over wrapped `dims`, which are kept with size 1. Autograd is not told."""
    shape = input._layout.shape
    out = empty(tuple(1 if dim in dims else size for dim, size in enumerate(shape)), dtype, input.device)
    count = math.prod(size for dim, size in enumerate(shape) if dim in dims)
    if not count:
        return filled(int(kind == "product"), out._layout)
    if count > _LONGEST_RUN and out._layout.numel:
        return _in_stages(kind, input.detach(), dims, dtype)
    spread = wrap(out._storage, expanded(out._layout, shape))
    fusion.launch(
        reductions.reduce,
        [spread],
        input,
        batch=len(shape),
        kind=kind,
        long_rows=count >= 128 and input.device.type != "cpu",
    )
    return out


def _in_stages(kind: str, input: Tensor, dims: Shape, dtype: dtypes.dtype) -> Tensor:
    layout, precise = input._layout, dtypes.computed(dtype)
    inner_first = [dim for dim in reversed(layout.order()) if dim in dims]
    inside, run = [], 1
    while run * layout.shape[inner_first[0]] <= _PART:
        run *= layout.shape[inner_first[0]]
        inside.append(inner_first.pop(0))
    # The next dimension is cut into parts, and what is left over makes one more.
    cut, length = inner_first[0], max(_PART // run, 2)
    parts, rest = divmod(layout.shape[cut], length)
    body = input.narrow(cut, 0, parts * length).unflatten(cut, (parts, length))
    partial = reduced(kind, body, (cut + 1, *(dim + (dim > cut) for dim in inside)), precise).squeeze(cut + 1)
    if rest:
        joined = empty(tuple(size + (dim == cut) for dim, size in enumerate(partial.shape)), precise, layout.device)
        joined.narrow(cut, 0, parts).copy_(partial)
        joined.narrow(cut, parts, 1).copy_(
            reduced(kind, input.narrow(cut, parts * length, rest), (cut, *inside), precise)
        )
        partial = joined
    return reduced(kind, partial, dims, dtype)
