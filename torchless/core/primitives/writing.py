"""Writes into existing tensors. Every in-place and `out=` form computes a new result and then comes here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchless.core.autograd import graph, versions, view_gradients
from torchless.core.dispatch.batching import Batch
from torchless.core.dispatch.primitive import Primitive, dispatch
from torchless.core.dispatch.state import WrapperStorage, active, intercepts
from torchless.core.dispatch.traits import traits_of
from torchless.core.lazy import fusion
from torchless.core.lazy.compiler_trials import make_plan
from torchless.core.lazy.launch import start
from torchless.core.lazy.observing import is_taping, observers
from torchless.core.primitives.pointwise import copied, elementwise
from torchless.core.tensor import Tensor, devices, dtypes, math_bits, memory_formats, wrap
from torchless.core.tensor.layout import Layout, expanded, packed
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import Storage
from torchless.engine.runtime.device import Launch
from torchless.mappings.elementwise import arithmetic
from torchless.mappings.kernels.common.copy_loops import store

_add = elementwise(arithmetic.add).of_two


def require_writable(target: Tensor, may_repeat: bool = False) -> None:
    if target._storage.inference:
        versions.require_counted(target)
    if not target._layout.dense and target._layout.numel and not may_repeat and target._layout.repeats():
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )


def require_apart(target: Tensor, *sources: Any, may_coincide: bool = False, is_copy: bool = False) -> None:
    """PyTorch refuses the overlaps that it can tell at a glance: those of dense tensors.
    Others are read before the write, and so are conjugate and negative views in any op but a copy.
    """
    layout = target._layout
    for source in () if isinstance(target._storage, WrapperStorage) else sources:
        if isinstance(source, Tensor) and source._storage is target._storage and layout.backend is not None:
            other = source._layout
            if (layout.math_bits or other.math_bits) and not is_copy:
                continue
            first, other_first = target._offset * layout.dtype.itemsize, source._offset * other.dtype.itemsize
            if may_coincide and (first, layout.nbytes, layout.strides) == (other_first, other.nbytes, other.strides):
                continue
            overlaps = max(first, other_first) < min(first + layout.nbytes, other_first + other.nbytes)
            if layout.dense and other.dense and overlaps:
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                    "single memory location. Please clone() the tensor before performing the operation."
                )


def write(target: Tensor, source: Tensor, temporary: bool = False) -> Tensor:
    """Copy `source`, which is on the same device, broadcasting and converting it.

    Nobody else holds a `temporary` one.
    """
    layout, storage = target._layout, target._storage
    if storage.inference or not layout.dense:
        require_writable(target)
    tracked = (storage.tracked or source._storage.tracked) and graph.tracking(target, source)
    if tracked:
        view_gradients.require_overwritable(target)
    if active and intercepts(target, source):
        return dispatch(_COPY, (target, source), {})
    # Backward may hold the source, and then it and its operands must keep their values.
    spare = source._storage if temporary and not tracked else None
    broadcast = layout if source._layout is layout else expanded(source._layout, layout.shape)
    whole = layout.dense and layout.nbytes == storage.nbytes and not storage.exposed and type(storage) is Storage
    if layout.math_bits or broadcast.math_bits:
        _store_with_bits(target, source)
    elif whole and spare and broadcast is layout and spare.nbytes == storage.nbytes and _may_take_over(storage, spare):
        fusion.take_over(storage, spare)
    elif are_ready(storage, source._storage) and (plan := _copy_plan(layout, broadcast)):
        start(plan, target, source)
    else:
        values = wrap(source._storage, broadcast, source._offset)
        fusion.launch(store, [target], values, batch=len(layout.shape), spare=spare)
    storage.version += target._counts_writes
    if tracked:
        view_gradients.record_write(target, source)
    return target


def are_ready(written: Storage, read: Storage) -> bool:
    """Whether a plan may simply be started on these: both are stored, and nothing waits for the old values."""
    is_stored = written.block is not None and read.block is not None
    return is_stored and written is not read and not written.has_readers and not (observers and is_taping())


@shape_cache
def _copy_plan(target: Layout, source: Layout) -> Launch | None:
    return fusion.stored_plan(store, target, source, batch=target.rank, work=None)


def is_plain_target(target: Tensor) -> bool:
    """Whether a plan may simply overwrite it: it is stored, and nothing waits for its values or records the write."""
    storage = target._storage
    if storage.block is None or storage.has_readers or storage.inference or (observers and is_taping()):
        return False
    return not (storage.tracked and graph.mode.enabled)


def overwrite(plan: Launch, target: Tensor, operand: Any) -> Tensor:
    start(plan, target, operand)
    target._storage.version += target._counts_writes
    return target


def _at_once(function: Any, target: Tensor, other: Any) -> Tensor | None:
    """An elementwise function of two operands, in place and in one launch. None where that takes more care."""
    if active or other is None or not is_plain_target(target):
        return None
    if is_tensor := isinstance(other, Tensor):
        source = other._storage
        if source.block is None or source is target._storage or (source.tracked and graph.mode.enabled):
            return None
        if source.exposed and target._storage.exposed:  # they may share memory
            return None
    found = _in_place_plan(function, dtypes.default, target._layout, other._layout if is_tensor else type(other))
    return found and overwrite(found[0], target, other if is_tensor else found[1](other))


@shape_cache
def _in_place_plan(function: Any, default: dtypes.dtype, target: Layout, other: Any) -> tuple[Launch, Any] | None:
    """With what converts the other operand, if that is a number."""
    is_tensor, call = isinstance(other, Layout), function.__self__.bound(target, other)
    is_alike = (call.result.shape, call.result.dtype) == (target.shape, target.dtype)
    is_plain = (
        not (target.dtype.is_complex or target.math_bits or target.may_overlap()) and target.device is devices.CPU
    )
    if not (call.immediate and is_alike and is_plain and target.numel) or (
        is_tensor and other.device is not devices.CPU
    ):
        return None
    recipe = target, call.views[1] or call.formula.operand_dtypes[1], (call.step, 0, 1)
    return make_plan(store, recipe, ((0, None), (2, target.shape)), target.rank, None, ()), call.number_types[1]


def add_into(target: Tensor, values: Tensor) -> None:
    """`add_` for a backward rule."""
    if _at_once(_add, target, values) is None:
        target.add_(values)


def _store_with_bits(target: Tensor, source: Tensor) -> None:
    """Write through a conjugate or negative view, by applying its bits to the values: each is its own inverse."""
    written = target._layout
    layout = memory_formats.like(source._layout, written.dtype, source.device)
    values = copied(wrap(source._storage, source._layout, source._offset), layout)
    if written.math_bits:
        values = copied(wrap(values._storage, math_bits.with_bits(layout, written.math_bits)), layout)
    memory, broadcast = wrap(target._storage, written.plain, target._offset), expanded(layout, written.shape)
    fusion.launch(store, [memory], wrap(values._storage, broadcast), batch=len(written.shape))


def _record_copy(result: Tensor, target: Tensor, source: Tensor) -> None:
    if graph.tracking(target, source):
        view_gradients.record_write(target, source)


def _copy_batches(call: Callable[..., Tensor], batch: Batch, target: Tensor, source: Tensor) -> Tensor:
    if not batch.owns(target):
        raise RuntimeError(
            "vmap: an in-place op cannot write a value for each sample into a tensor that all samples share. Make "
            "that tensor from a mapped one, as with `new_zeros`, or use the op's out-of-place form."
        )
    return call(batch.whole(target), batch.aligned(source, target.ndim))


_COPY = Primitive(
    lambda target, source: target.copy_(source), ("copy_",), _record_copy, batching=_copy_batches, aliases=True
)


def _may_take_over(storage: Storage, result: Storage) -> bool:
    """Whether a write can adopt the result's storage. A deferred result is instead computed into the old block."""
    if fusion.observers and fusion.predates_recording(storage):
        return False
    return not result.exposed and not result.tracked and (result.pending is None or storage.block is None)


def in_place(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    quick = getattr(function, "for_operators", None)
    if quick and len(args) == 1 and not kwargs and _at_once(quick[0], input, args[0]) is not None:
        return input
    operand, arguments = input, (*args, *kwargs.values()) if kwargs else args
    storages = [input._storage]
    tracked = input._storage.tracked
    for argument in arguments:
        if isinstance(argument, Tensor):
            if (storage := argument._storage) is storages[0] and not traits_of(function).reads_first:
                require_apart(input, argument, may_coincide=True)
            storages.append(storage)
            tracked = tracked or storage.tracked
    if (active or (tracked and graph.mode.enabled)) and graph.differentiated(input, *arguments):
        if graph.tracking(input, *arguments):
            view_gradients.require_overwritable(input)
        operand = input.clone()  # backward may need the values that are about to be overwritten
        args = tuple(operand if argument is input else argument for argument in args)
    result = function(operand, *args, **kwargs)
    if result is input:
        return input
    if result._layout is not input._layout:
        if result._layout.shape != input._layout.shape:
            raise RuntimeError(
                f"output with shape {list(input.shape)} doesn't match the broadcast shape {list(result.shape)}"
            )
        _require_same_kind(result, input)
    return write(input, result, result._storage not in storages)


def _require_same_kind(result: Tensor, target: Tensor) -> None:
    if not dtypes.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype._label} can't be cast to the desired output type {target.dtype._label}"
        )
    if result.device is not target.device:
        raise devices.mismatch(result.device, target.device)


def into_out(out: Any, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    targets = [out] if isinstance(out, Tensor) else out
    if graph.tracking(*args, *kwargs.values(), *targets):
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, but one of the "
            "arguments requires grad."
        )
    results = function(*args, **kwargs)
    for target, result in zip(targets, [results] if isinstance(out, Tensor) else results, strict=True):
        _require_same_kind(result, target)
        if traits_of(function).exact_out and target.dtype is not result.dtype:
            raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {target.dtype} instead")
        alike = [operand for operand in args if isinstance(operand, Tensor) and operand.shape == result.shape]
        require_apart(target, *alike, may_coincide=True)
        if target._layout.shape != result._layout.shape:
            require_writable(target, may_repeat=True)
            resize(target, result._layout.shape)
        write(target, result)
    return out if isinstance(out, Tensor) else type(results)(out)


def resize(target: Tensor, shape: tuple[int, ...]) -> None:
    """Make a tensor contiguous in a new shape, growing its storage if need be and keeping the bytes in it."""
    layout = packed(shape, target.dtype, target.device)
    needed = layout.nbytes + target._offset * layout.dtype.itemsize
    if layout.numel and needed > target._storage.nbytes:
        fusion.resize(target._storage, needed, target.device)
    target._layout = math_bits.with_bits(layout, target._layout.math_bits)
