"""The elements of a tensor that index tensors select. Every gather and scatter reads or writes a `Selection`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchless.core.autograd import forward, graph, view_gradients
from torchless.core.autograd.forward import TangentOf, zeros_for
from torchless.core.dispatch.batching import Batch
from torchless.core.dispatch.primitive import Function, dispatch, inline_primitive, primitive
from torchless.core.dispatch.state import active, intercepts
from torchless.core.dispatch.traits import traits
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled
from torchless.core.lazy.launch import start
from torchless.core.lazy.plans import computes
from torchless.core.primitives import atomic_sums, index_errors, settings, writing
from torchless.core.tensor import Tensor, allocated, devices, dtypes, empty, math_bits, uninitialised, wrap
from torchless.core.tensor.layout import Layout, Shape, expanded, packed, result_order, strided
from torchless.core.tensor.shape_caches import shape_cache
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.common import gather_scatter

_BUSY_GPU = 1 << 14  # threads
_MOST_OWNERS = 128
_ORDERED_UP_TO = 1024  # values. Longer writes on a GPU add, or overwrite, repeated indices in any order
_WIDENED = 8  # a half-precision target of up to this many times the values is summed in float32, which has atomics
_HALVES = dtypes.float16, dtypes.bfloat16
_layout_of = operator.attrgetter("_layout")


class Selection(NamedTuple):
    shape: Shape
    """The shape of the selected values."""
    follows: tuple[int | None, ...]
    """For each dimension of that shape, the tensor's dimension that it copies, or None where indices decide."""
    indexed: Shape
    """The tensor's dimension for each index tensor."""
    trailing: int = 0
    """Index tensors broadcast to `shape` without this many last dimensions."""
    wraps: bool = False
    """Whether a negative index counts from the end."""
    error: type[Exception] = IndexError
    reader: str = ""
    """The ATen op that reads these elements, if there is one: `index`, `index_select` or `gather`."""

    def aten_operands(self, indices: Sequence[Tensor]) -> tuple[Any, ...]:
        if self.reader != "index":
            return self.indexed[0], indices[0]
        by_dim = dict(zip(self.indexed, indices, strict=True))
        return ([by_dim.get(dim) for dim in range(max(by_dim) + 1)],)

    def for_batch(
        self, batch: Batch, indices: Sequence[Tensor], of_batch: bool = True
    ) -> tuple[Selection, list[Tensor]]:
        """The same for each sample, from a tensor that has the batch first, or else is shared."""
        follows = (0 if of_batch else None, *[dim if dim is None else dim + of_batch for dim in self.follows])
        indexed = tuple(dim + of_batch for dim in self.indexed)
        whole = self._replace(shape=(batch.size, *self.shape), follows=follows, indexed=indexed, reader="")
        return whole, [batch.aligned(index, len(self.shape) - self.trailing) for index in indices]


def bits_of(dtype: dtypes.dtype) -> dtypes.dtype:
    """Values that are only moved go as bits, so that dtypes of one size share a kernel."""
    return dtypes.UNSIGNED.get(dtype.itemsize, dtype)


class _Layouts(NamedTuple):
    values: Layout
    tensor: Layout
    fault: Layout
    indices: list[Layout]


@shape_cache
def _layouts(selection: Selection, dtype: dtypes.dtype, values: Layout, tensor: Layout, *indices: Layout) -> _Layouts:
    """Each operand as the kernels take it."""
    shape, device = selection.shape, tensor.device
    sizes = tuple(tensor.shape[dim] for dim in selection.indexed)
    if 0 in sizes and 0 not in shape:
        raise selection.error("index is out of bounds for dimension with size 0")
    devices.require_same(device, *(other.device for other in (values, *indices)))
    steps = tuple(0 if dim is None else tensor.strides[dim] for dim in (*selection.follows, *selection.indexed))
    return _Layouts(
        strided(shape, expanded(values, shape).strides, dtype, device),
        strided(shape + sizes, steps, dtype, device),
        strided(shape, (0,) * len(shape), dtypes.int64, device),
        [_broadcast(selection, index) for index in indices],
    )


def _broadcast(selection: Selection, index: Layout) -> Layout:
    leading = expanded(index, selection.shape[: len(selection.shape) - selection.trailing])
    return index.restrided(selection.shape, leading.strides + (0,) * selection.trailing)


def _layout_like_operands(selection: Selection, tensor: Layout, *indices: Layout) -> Layout:
    steps = [0 if dim is None else tensor.strides[dim] for dim in selection.follows]
    operands = [tensor.restrided(selection.shape, steps), *(_broadcast(selection, index) for index in indices)]
    return packed(selection.shape, tensor.dtype, tensor.device, result_order(operands))


@shape_cache
def _gathering(selection: Selection, keeps_order: bool, tensor: Layout, *indices: Layout) -> tuple[Layout, Any]:
    """The result's layout, and the plan unless there is nothing to run."""
    result = packed(selection.shape, tensor.dtype, tensor.device)
    result = _layout_like_operands(selection, tensor, *indices) if keeps_order else result
    values, source, fault, places = _layouts(selection, bits_of(tensor.dtype), result, tensor, *indices)
    options: dict[str, Any] = {"batch": len(selection.shape), "work": values.numel, "wraps": selection.wraps}
    return result, fusion.stored_plan(gather_scatter.gather, values, fault, source, *places, **options)


def stored(tensor: Tensor, layout: Layout) -> Tensor:
    """A view without history whose values are in memory, so that a kernel reads them and does not compute them."""
    return wrap(fusion.stored(tensor)._storage, layout, tensor._offset)


def _read_in_aten(input: Tensor, selection: Selection, *indices: Tensor, keeps_order: bool = False) -> Any:
    return (selection.reader, (input, *selection.aten_operands(indices)), {}) if selection.reader else None


def _read_each(
    call: Function, batch: Batch, input: Tensor, selection: Selection, *indices: Tensor, **options: Any
) -> Tensor:
    whole, aligned = selection.for_batch(batch, indices, batch.owns(input))
    return call(batch.whole_or_shared(input), whole, *aligned, **options)


@inline_primitive(spelling=_read_in_aten, forward=forward.linear, batching=_read_each)
def read(input: Tensor, selection: Selection, *indices: Tensor, keeps_order: bool = False) -> Tensor:
    """The selected values: contiguous, or with `keeps_order` laid out as an elementwise result would be."""
    if math_bits.in_use:
        input, *indices = math_bits.resolved([input, *indices])
    if active and intercepts(input, *indices):
        return dispatch(read.primitive, (input, selection, *indices), {"keeps_order": keeps_order})
    layout, plan = _gathering(selection, keeps_order, input._layout, *map(_layout_of, indices))
    if plan is None:
        result = uninitialised(layout)
    else:
        record, result = index_errors.record_for(layout.device), allocated(layout)
        start(plan, result, record.as_output(), input, *indices)
        record.after_launch(selection.error)
    if input._storage.tracked:
        _record_read(result, input, selection, *indices)
    return result


@read.backward
def _record_read(result: Tensor, input: Tensor, selection: Selection, *indices: Tensor, **_: Any) -> None:
    if graph.tracking(input):
        saved, label = [input._layout.shape, selection, *indices], graph.label(selection.reader or "Index")
        graph.record_one(result, label, input, _summed_into_zeros, saved, tuple(range(2, len(saved))))


def _summed_into_zeros(gradient: Tensor, shape: Shape, selection: Selection, *indices: Tensor) -> Any:
    if active and intercepts(gradient, indices):
        return written(gradient.new_zeros(shape), selection, indices, gradient, "sum")
    whole = packed(shape, gradient._layout.dtype, gradient._layout.device)
    if active or graph.mode.enabled or whole.dtype.itemsize < 4:  # in half precision, a large total would swallow them
        return write(filled(0, whole), selection, indices, gradient, "sum")
    return view_gradients.Patch(whole, lambda total: _scatter(total, selection, indices, gradient, "sum"))


def number_like(value: Any, tensor: Tensor) -> Tensor:
    """A number, or a tensor that holds one, without dimensions and in the dtype and on the device of `tensor`."""
    if isinstance(value, Tensor):
        return value.reshape(()).to(tensor.device, tensor.dtype)
    return empty((), tensor.dtype, tensor.device).fill_(value)


def _stands_alone(target: Tensor, *operands: Tensor) -> bool:
    is_whole = target._base is None and target._layout.dense
    return is_whole and all(operand._storage is not target._storage for operand in operands)


def write(target: Tensor, selection: Selection, indices: Any, values: Tensor, kind: str = "assign") -> Tensor:
    """Combine `values` into the selected elements in place, by `assign`, `sum`, `prod`, `amax` or `amin`."""
    is_tracked = graph.tracking(target, values)
    if math_bits.in_use and math_bits.found_in((target, values, *indices)):
        return writing.in_place(written, target, selection, indices, values, kind)
    if is_tracked and not active and kind in ("assign", "sum") and _stands_alone(target, values, *indices):
        # These gradients need none of the old values, so only the selected elements are touched.
        view_gradients.require_overwritable(target)
        with graph.changed(enabled=False):
            write(target, selection, indices, values, kind)
        _record_written(target, target, selection, indices, values, kind)
        return target
    if is_tracked or (active and intercepts(target, values, indices)):
        return writing.in_place(written, target, selection, indices, values, kind)
    writing.require_writable(target, may_repeat=True)
    return _scatter(target, selection, indices, values, kind)


@shape_cache
def _scatter_plan(selection: Selection, kind: str, tensor: Layout, values: Layout, *indices: Layout) -> Launch | None:
    """For the CPU, where one thread writes in order."""
    dtype = bits_of(tensor.dtype) if kind == "assign" else tensor.dtype
    source, target, fault, places = _layouts(selection, dtype, values, tensor, *indices)
    options: dict[str, Any] = {"batch": len(selection.shape), "work": source.numel, "wraps": selection.wraps}
    return fusion.stored_plan(gather_scatter.scatter, target, fault, source, 1, *places, kind=kind, **options)


def _scatter(target: Tensor, selection: Selection, indices: Any, values: Tensor, kind: str) -> Tensor:
    layout, storage = target._layout, target._storage
    is_ready, given = layout.device is devices.CPU and writing.are_ready(storage, values._storage), []
    for index in indices:
        is_ready = is_ready and index._storage is not storage
        given.append(index._layout)
    if is_ready and (plan := _scatter_plan(selection, kind, layout, values._layout, *given)):
        storage.version += target._counts_writes
        start(plan, target, (record := index_errors.record_for(layout.device)).as_output(), values, *indices)
        record.after_launch(selection.error)
        return target
    dtype = bits_of(layout.dtype) if kind == "assign" else layout.dtype
    layouts = _layouts(selection, dtype, values._layout, layout, *given)
    record, count = index_errors.record_for(layout.device), layouts.values.numel
    outputs = [wrap(target._storage, layouts.tensor, target._offset), wrap(record.storage, layouts.fault)]
    source, places = stored(values, layouts.values), map(stored, indices, layouts.indices)
    options: dict[str, Any] = {"batch": len(selection.shape), "work": count, "wraps": selection.wraps}
    target._storage.version += target._counts_writes
    turns = 1  # values whose place the indices decide, where a GPU's threads must take turns
    if layout.backend is not None and not layout.backend.is_host and computes(layout.backend, dtype):
        turns = math.prod(size for size, dim in zip(selection.shape, selection.follows, strict=True) if dim is None)
    in_any_order = turns > _ORDERED_UP_TO and not settings.deterministic
    is_sum = kind == "sum" and in_any_order
    if kind == "assign" and in_any_order:
        fusion.launch(gather_scatter.scatter_at_once, outputs, source, *places, **options)
    elif is_sum and atomic_sums.are_sound(layout.device, dtype):
        fusion.launch(gather_scatter.add_at_once, outputs, source, *places, **options)
    elif is_sum and dtype in _HALVES and layout.dense and layout.numel <= _WIDENED * count:
        return writing.write(target, write(target.float(), selection, indices, values.float(), kind), True)
    else:
        owners = max(min(_BUSY_GPU * turns // max(count, 1), _MOST_OWNERS, turns), 1) if turns > 1 else 1
        power_of_two = 1 << owners.bit_length() - 1
        fusion.launch(gather_scatter.scatter, outputs, source, power_of_two, *places, kind=kind, **options)
    record.after_launch(selection.error)
    return target


def _written_in_aten(input: Tensor, selection: Selection, indices: Any, values: Tensor, kind: str) -> Any:
    if not selection.reader or kind not in ("assign", "sum"):
        return None
    operands, adds = (input, *selection.aten_operands(indices)), kind == "sum"
    if selection.reader == "index":
        return "index_put", (*operands, values, adds), {}
    if values.shape != selection.shape or (not adds and indices[0].dtype is not dtypes.int64):
        return None
    names = ("scatter", "scatter_add") if selection.reader == "gather" else ("index_copy", "index_add")
    return names[adds], (*operands, values), {}


def _write_each(
    call: Function, batch: Batch, input: Tensor, selection: Selection, indices: Any, values: Tensor, kind: str
) -> Tensor:
    whole, aligned = selection.for_batch(batch, indices)
    return call(batch.whole(input), whole, aligned, batch.aligned(values, len(selection.shape)), kind)


def _written_tangent(call: Function, tangent_of: TangentOf, result: Tensor, *args: Any) -> Any:
    input, selection, indices, values, kind = args
    if kind not in ("assign", "sum"):
        return NotImplemented
    return call(zeros_for(tangent_of, input), selection, indices, zeros_for(tangent_of, values), kind)


@traits(reads_first=True)
@primitive(spelling=_written_in_aten, forward=_written_tangent, batching=_write_each)
def written(input: Tensor, selection: Selection, indices: Any, values: Tensor, kind: str) -> Tensor:
    """`write` into a copy."""
    return write(input.clone(), selection, indices, values, kind)


@written.backward
def _record_written(
    result: Tensor, input: Tensor, selection: Selection, indices: Any, values: Tensor, kind: str
) -> None:
    needed = {"assign": (), "sum": (), "prod": (input, values)}.get(kind, (input, values, result))
    saved = selection, kind, len(needed), *needed, *indices
    rules = (input, _written_gradient, True, *saved), (values, _written_gradient, False, *saved)
    graph.record(result, "Scatter", *rules)


def _written_gradient(
    gradient: Tensor, to_input: bool, selection: Selection, kind: str, count: int, *tensors: Tensor
) -> Tensor:
    """Of the input, or else of the values. The indices follow the first `count` tensors."""
    saved, indices = tensors[:count], tensors[count:]

    def taken(tensor: Tensor) -> Tensor:
        return read(tensor, selection, *indices)

    def put(tensor: Tensor, values: Tensor, kind: str) -> Tensor:
        return written(tensor, selection, indices, values.to(tensor.dtype), kind)

    if kind == "sum":
        return gradient if to_input else taken(gradient)
    if kind == "assign":
        return put(gradient, number_like(0, gradient), kind) if to_input else taken(gradient)
    if kind in ("amax", "amin"):  # equal extremes share the gradient
        input, values, result = saved
        share = gradient / put((input == result).to(gradient.dtype), values == taken(result), "sum")
        return (input == result) * share if to_input else (values == taken(result)) * taken(share)
    input, values = saved
    if to_input:
        return put(gradient, values.conj(), "prod")
    factors = values.masked_fill(is_zero := values == 0, 1)
    zeros = put(input.new_zeros(input.shape, dtype=dtypes.int64), is_zero, "sum")
    others = taken(put(input, factors, "prod")) / factors
    return (taken(gradient) * others.conj()).masked_fill(taken(zeros) > is_zero, 0)
