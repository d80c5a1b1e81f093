"""Where a mask is true. Each of these counts the true values in blocks, and reads the counts back."""

from __future__ import annotations

import math
import operator

from torchless.core.autograd import graph
from torchless.core.dispatch.batching import refused
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.state import active
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled
from torchless.core.lazy.launch import start, start_binary, start_unary
from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.selection import bits_of
from torchless.core.primitives.transfer import from_array, to_array
from torchless.core.primitives.writing import is_plain_target
from torchless.core.tensor import Tensor, allocated, devices, dtypes, strides, tracking, uninitialised
from torchless.core.tensor.layout import Layout, Shape, packed, strided
from torchless.core.tensor.shape_caches import shape_cache
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.common import gather_scatter

_BLOCK = 512
_WIDEST_ROW = 64  # values. Threads share longer rows better through their coordinates


def _flat(mask: Layout) -> Layout:
    return packed((mask.numel,), mask.dtype, mask.device)


def _of_blocks(mask: Layout) -> Layout:
    return packed((-(-mask.numel // _BLOCK),), dtypes.int64, mask.device)


@shape_cache
def _counting(mask: Layout) -> tuple[Launch, Layout]:
    plan = fusion.stored_plan(gather_scatter.count_true, _of_blocks(mask), _flat(mask), _BLOCK, batch=None, work=None)
    assert plan is not None
    return plan, _of_blocks(mask)


def _counted(mask: Tensor) -> tuple[int, Tensor]:
    """Of a contiguous mask that is not empty: how many are true, and how many before each block."""
    plan, blocks = _counting(mask._layout)
    start_unary(plan, counts := allocated(blocks), mask)
    if blocks.numel == 1:
        return counts.item(), filled(0, blocks)
    ends = (found := to_array(counts)).cumsum()
    return operator.index(ends[-1]), from_array(ends - found, None, blocks.device)


@shape_cache
def _listing(mask: Layout, rows: int) -> tuple[Launch | None, Layout]:
    result = packed((rows, mask.rank), dtypes.int64, mask.device, (1, 0))
    operands = result, _flat(mask), _of_blocks(mask), _BLOCK, *mask.shape
    return fusion.stored_plan(gather_scatter.list_true, *operands, batch=None, work=None), result


@primitive(
    "nonzero.default", batching=refused("the shape of this result depends on the values, which differ by sample")
)
def true_coordinates(mask: Tensor) -> Tensor:
    """A row for each value that is not zero."""
    layout = mask._layout
    if layout.backend is None:
        raise NotImplementedError("The result's shape depends on the values, and a meta tensor has no data")
    if not layout.numel:
        return uninitialised(_listing(layout, 0)[1])
    if layout.dtype is not dtypes.bool or not layout.contiguous:
        mask = copied(mask.detach(), packed(layout.shape, dtypes.bool, layout.device))
    rows, starts = _counted(mask)
    plan, layout = _listing(mask._layout, rows)
    if plan is None:
        return uninitialised(layout)
    start_binary(plan, result := allocated(layout), mask, starts)
    return result


@shape_cache
def _moving(input: Layout, mask: Layout, puts: bool) -> tuple[Launch, Shape] | None:
    """The plan serves every count of true values, since those seldom repeat."""
    trailing = input.shape[mask.rank :]
    is_usual = mask.dtype is dtypes.bool and mask.contiguous and mask.rank and input.shape[: mask.rank] == mask.shape
    is_plain = input.device is mask.device is devices.CPU and input.numel and not input.math_bits
    if not is_usual or not is_plain or len(trailing) > 1 or (width := math.prod(trailing)) > _WIDEST_ROW:
        return None
    rows = strides.reshaped(input, (mask.numel, width))
    if (
        rows is None
        or (puts and rows.may_overlap())
        or (trailing and (width == 1 or not rows.strides[0] > rows.strides[1] > 0))
    ):
        return None  # PyTorch's result may have another order in memory
    whole = strided(rows.shape, rows.strides, bits_of(input.dtype), input.device)
    compact = packed(rows.shape, whole.dtype, input.device)
    operands = *((whole, compact) if puts else (compact, whole)), _flat(mask), _of_blocks(mask), dtypes.int64, _BLOCK
    plan = fusion.stored_plan(gather_scatter.move_true, *operands, batch=None, work=None, puts=puts)
    return plan and (plan, trailing)


def where_true(input: Tensor, mask: Tensor) -> Tensor | None:
    """`input[mask]` on the CPU, while nothing watches. None unless it takes single values or short rows."""
    if (found := _moving(layout := input._layout, mask._layout, False)) is None:
        return None
    rows, starts = _counted(mask)
    result = allocated(packed((rows, *found[1]), layout.dtype, layout.device))
    start(found[0], result, input, mask, starts, rows)
    return graph.record(result, "Index", (input, _spread, mask, starts, layout.shape)) if tracking(input) else result


def _spread(gradient: Tensor, mask: Tensor, starts: Tensor, shape: Shape) -> Tensor:
    """It reads no count, so that a backward pass can replay."""
    whole = packed(shape, gradient._layout.dtype, gradient._layout.device)
    if active or graph.mode.enabled or (found := _moving(whole, mask._layout, True)) is None:
        return gradient.new_zeros(shape).index_put((mask,), gradient)
    fusion.writable((result := filled(0, whole))._storage)
    start(found[0], result, gradient.contiguous(), mask, starts, len(gradient))
    return result


def put_where_true(target: Tensor, mask: Tensor, values: Tensor) -> bool:
    """The same for `target[mask] = values`, with a row for each true value. Returns whether it has written them."""
    layout, given, storage = target._layout, values._layout, target._storage
    is_alike = (
        given.dtype is layout.dtype and given.device is layout.device and given.contiguous and not given.math_bits
    )
    if not is_alike or not is_plain_target(target) or storage in (values._storage, mask._storage) or tracking(values):
        return False
    if (found := _moving(layout, mask._layout, True)) is None:
        return False
    rows, starts = _counted(mask)
    if given.shape != (rows, *found[1]):
        return False
    start(found[0], target, values, mask, starts, rows)
    storage.version += target._counts_writes
    return True
