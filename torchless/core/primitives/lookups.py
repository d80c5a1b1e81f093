"""Reads small tables. The smallest are read by an elementwise op, which can be deferred and folded like any other."""

from __future__ import annotations

import functools
from typing import Any

from torchless.core.dispatch.state import active
from torchless.core.lazy import fusion
from torchless.core.primitives.pointwise import Formula
from torchless.core.tensor import Tensor, dtypes, empty, tracking
from torchless.core.tensor.storage import Number, Pending, Step
from torchless.mappings.elementwise import tables
from torchless.mappings.kernels.common.gather_scatter import look_up_bytes
from torchless.mappings.language.formats import constant, placeholder
from torchless.mappings.language.pairs import Value

LARGEST_TABLE = 16


@functools.cache
def _formula(count: int, index: dtypes.dtype, dtype: dtypes.dtype) -> Formula:
    def compute(k: Any, values: Any) -> Any:
        return tables.looked_up(values[0], values[1:])

    return Formula(Step(f"one of {count} {dtype} by {index}", compute, dtype), [index, *[dtype] * count])


def looked_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, for indices that are known to be in range. Neither may require a gradient."""
    return _formula(len(table), index.dtype, table.dtype)(index, *table.unbind())


def looked_up_by_bytes(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]` for 256 entries and flat uint8. With no index to check, Python need not wait for the kernel."""
    if active or tracking(table):
        return table[codes.int()]
    result = empty(codes.shape, table.dtype, codes.device)
    fusion.launch(look_up_bytes, [result], fusion.stored(table), codes)
    return result


def _traced(pending: Pending) -> Value:
    def operand_value(position: int) -> Value:
        operand = pending.operands[position]
        if isinstance(operand, Number):
            return constant(operand.dtype._format, operand.value)
        earlier = operand[0] and operand[0].pending
        if earlier and earlier.layout.dtype is operand[1].dtype and earlier.layout.dtype._kind == "i":
            return _traced(earlier)
        return placeholder(operand[1].dtype._format, position)

    values = list(map(operand_value, range(len(pending.operands))))
    return pending.step.dtype._format.widen(pending.step.compute(None, values))


def is_below(index: Tensor, limit: int) -> bool:
    """Whether deferred integers must lie in `range(limit)` by the way that they are computed, as after `& 15`."""
    if (pending := index._storage.pending) is None or pending.layout.dtype is not index.dtype or pending.free:
        return False
    value: Any = _traced(pending)
    return bool(0 <= value.vmin <= value.vmax < limit)
