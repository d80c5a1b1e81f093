"""`tensor[...]`, for reading and writing."""

import operator
from typing import Any

from torchless.core import strides
from torchless.core.autograd.views import view_of
from torchless.core.dispatch import op
from torchless.core.ops.views import select_layout
from torchless.core.tensor import Tensor


@op("Tensor.__getitem__")
def getitem(input: Tensor, index: Any) -> Tensor:
    items = index if type(index) is tuple else (index,)
    layout, offset, dim = input._layout, input._offset, 0
    for position, item in enumerate(items):
        if item is None:
            layout, dim = strides.unsqueezed(layout, dim), dim + 1
        elif item is Ellipsis:
            dim = len(layout.shape) - sum(later is not None for later in items[position + 1 :])
        elif type(item) is slice:
            start, stop, step = item.indices(layout.shape[dim])
            offset += start * layout.strides[dim]
            layout, dim = strides.resized(layout, dim, len(range(start, stop, step)), step), dim + 1
        else:
            layout, skipped = select_layout(layout, dim, operator.index(item))
            offset += skipped
    return view_of(input, layout, offset)


@op("Tensor.__setitem__")
def setitem(input: Tensor, index: Any, value: Any) -> None:
    target = getitem(input, index)
    target.copy_(value) if isinstance(value, Tensor) else target.fill_(value)
