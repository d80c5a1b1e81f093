"""Copies, casts and moves between devices."""

from __future__ import annotations

from typing import Any

from torchless.core.autograd import forward
from torchless.core.autograd.graph import record, unchanged
from torchless.core.dispatch.batching import Batch, with_room_for
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.dispatch.state import active, intercepts
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled, filling
from torchless.core.primitives import writing
from torchless.core.primitives.factories import finished
from torchless.core.primitives.pointwise import converter, copied
from torchless.core.primitives.transfer import moved
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats
from torchless.core.tensor.layout import packed
from torchless.core.tensor.limits import require_fill

Target = tuple[devices.device | None, dtypes.dtype | None, bool, bool, memory_formats.memory_format | None]


def _copy_each(call: Function, batch: Batch, input: Tensor, memory_format: Any = None, **target: Any) -> Tensor:
    whole = batch.whole(input)
    if memory_format not in (memory_formats.channels_last, memory_formats.channels_last_3d):
        return call(whole, memory_format=memory_format, **target)
    dtype, device = target.get("dtype") or input.dtype, target.get("device") or input.device
    return batch.stacked(whole, memory_formats.like(input._layout, dtype, device, memory_format), whole)


def _passes_gradient(name: str) -> Function:
    return lambda result, input, **_: record(result, name, (input, unchanged))


@op("clone")
@primitive("clone", backward=_passes_gradient("Clone"), forward=forward.linear, batching=_copy_each, applies_bits=True)
def clone(input: Tensor, *, memory_format: memory_formats.memory_format | None = None) -> Tensor:
    layout = input._layout
    return copied(input, memory_formats.like(layout, layout.dtype, layout.device, memory_format))


@primitive(
    "_to_copy", backward=_passes_gradient("ToCopy"), forward=forward.linear, batching=_copy_each, applies_bits=True
)
def _to_copy(
    input: Tensor,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> Tensor:
    place = input.device if device is None else devices.resolve(device)
    result = moved(input, memory_formats.like(input._layout, dtype or input.dtype, place, memory_format), non_blocking)
    return finished(result, layout, False, pin_memory)


@op("Tensor.is_contiguous")
def is_contiguous(
    input: Tensor, memory_format: memory_formats.memory_format = memory_formats.contiguous_format
) -> bool:
    return memory_formats.has_format(input._layout, memory_format)


@op("Tensor.contiguous")
def contiguous(input: Tensor, memory_format: memory_formats.memory_format = memory_formats.contiguous_format) -> Tensor:
    is_ready = memory_formats.has_format(input._layout, memory_format)
    return input if is_ready else clone(input, memory_format=memory_format)


def parse_to(
    *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, copy: bool = False, **rest: Any
) -> Target:
    """The arguments of `Tensor.to`, as (device, dtype, non_blocking, copy, memory format)."""
    memory_format = rest.pop("memory_format", None)
    given = [rest.pop(name) for name in ("tensor", "other") if name in rest] + list(args)
    if given and isinstance(given[0], Tensor):
        device, dtype = given[0].device, given.pop(0).dtype
    elif given and isinstance(given[0], dtypes.dtype | type):
        dtype = given.pop(0)
    elif given:
        device = given.pop(0)
        dtype = given.pop(0) if given and not isinstance(given[0], bool) else dtype
    if rest or len(given) > 2:
        raise TypeError(f"to() received an invalid combination of arguments - got {args} and {sorted(rest)}")
    non_blocking, copy = given + [non_blocking, copy][len(given) :]
    place = None if device is None else devices.device(device)
    return place, dtype and dtypes.parse(dtype), non_blocking, copy, memory_format


@op("Tensor.to")
def to(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layout = input._layout
    if len(args) == 1 and not kwargs:
        if args[0] is layout.dtype or args[0] is layout.device:
            return input
        if type(args[0]) is dtypes.dtype and not active:
            return converter(layout, args[0])(input)
        if layout.device is devices.CPU and type(args[0]) is str and args[0] == "cpu":
            return input
        if isinstance(like := args[0], Tensor) and like._layout.device is layout.device and not active:
            return input if like._layout.dtype is layout.dtype else converter(layout, like._layout.dtype)(input)
    named, dtype, non_blocking, copy, memory_format = parse_to(*args, **kwargs)
    device, dtype = layout.device if named is None else devices.resolve(named), dtype or layout.dtype
    is_default = memory_format in (None, memory_formats.preserve_format)
    keeps_format = is_default or memory_format is memory_formats.suggested(layout)
    is_same = dtype is layout.dtype and device is layout.device and keeps_format
    if is_same and not copy and not (device is devices.CPU and named not in (None, device)):  # "cpu:0" is another
        return input
    if active and intercepts(input):
        place = {} if named is None and dtype is not layout.dtype else {"layout": Tensor.layout, "device": device}
        return _to_copy(input, dtype=dtype, **place, non_blocking=bool(non_blocking), memory_format=memory_format)
    result = moved(input, memory_formats.like(layout, dtype, device, memory_format), non_blocking)
    if is_same and named is not None:  # how programs park a tensor, and then account for the memory of both
        for storage in (input._storage, result._storage):
            if storage.pending is not None:
                fusion.materialise(storage)
    return result


_CASTS = dtypes.ALIASES | {"bool": dtypes.bool, "byte": dtypes.uint8, "char": dtypes.int8, "bfloat16": dtypes.bfloat16}


@op_family(*(f"Tensor.{name}" for name in _CASTS))
def _cast(name: str, input: Tensor, **options: Any) -> Tensor:
    return input if input._layout.dtype is _CASTS[name] and not options else to(input, _CASTS[name], **options)


@op("Tensor.cpu")
def cpu(input: Tensor, memory_format: memory_formats.memory_format | None = None) -> Tensor:
    return to(input, devices.CPU, memory_format=memory_format)


@op("Tensor.cuda")
def cuda(
    input: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: memory_formats.memory_format | None = None,
) -> Tensor:
    if (place := devices.device("cuda" if device is None else device)).type != "cuda":
        raise RuntimeError(f"Invalid device, must be cuda device, but got {place}")
    return to(input, place, non_blocking=non_blocking, memory_format=memory_format)


@op("Tensor.type_as")
def type_as(input: Tensor, other: Tensor) -> Tensor:
    return to(input, other)


@op("Tensor.copy_")
def copy_(input: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return fill_(input, src)
    if src._layout.device is input._layout.device or (active and intercepts(input, src)):
        writing.require_apart(input, src, may_coincide=True, is_copy=True)
        return writing.write(input, src)
    same_shape = src._layout.shape == input._layout.shape
    arrived = memory_formats.like((input if same_shape else src)._layout, input.dtype, input.device)
    return writing.write(input, moved(src, arrived, non_blocking), True)


@op("Tensor.fill_", "torch.fill_")
def fill_(input: Tensor, value: Any) -> Tensor:
    layout = input._layout
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError(
                f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions."
            )
        return copy_(input, value.clone() if value._storage is input._storage else value)
    require_fill(value, layout)
    if not layout.dense and layout.repeats():
        distinct = [size if stride else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)]
        fill_(input.as_strided(distinct, layout.strides), value)
        return input
    if not (active or layout.math_bits or isinstance(value, complex)) and writing.is_plain_target(input):
        _, plan, convert = filling(layout)
        if plan is not None:
            return writing.overwrite(plan, input, convert(value))
    values = filled(value, layout.plain if layout.dense else packed((), layout.dtype, layout.device))
    return writing.write(input, values, True)


@op("torch.fill")
def fill(input: Tensor, value: Any) -> Tensor:
    return fill_(with_room_for(clone(input), value), value)


@op("Tensor.zero_", "torch.zero_")
def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)
