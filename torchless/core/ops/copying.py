"""Copies, casts and moves between devices."""

from collections.abc import Callable
from typing import Any

from torchless.core.autograd.graph import named
from torchless.core.forms.registry import op
from torchless.core.primitives import writing
from torchless.core.primitives.pointwise import copied, filled
from torchless.core.primitives.transfer import moved
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats
from torchless.core.tensor.layout import packed
from torchless.core.tensor.limits import require_fill

Target = tuple[devices.device | None, dtypes.dtype | None, bool, bool, memory_formats.memory_format | None]


@op("clone")
def clone(input: Tensor, *, memory_format: memory_formats.memory_format | None = None) -> Tensor:
    own = input._layout
    return named(copied(input, memory_formats.like(own, own.dtype, own.device, memory_format)), "Clone")


@op("Tensor.is_contiguous")
def is_contiguous(
    input: Tensor, memory_format: memory_formats.memory_format = memory_formats.contiguous_format
) -> bool:
    return memory_formats.has_format(input._layout, memory_format)


@op("Tensor.contiguous")
def contiguous(input: Tensor, memory_format: memory_formats.memory_format = memory_formats.contiguous_format) -> Tensor:
    return (
        input if memory_formats.has_format(input._layout, memory_format) else clone(input, memory_format=memory_format)
    )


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
    return (
        None if device is None else devices.device(device),
        dtype and dtypes.parse(dtype),
        non_blocking,
        copy,
        memory_format,
    )


@op("Tensor.to")
def to(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    own = input._layout
    if len(args) == 1 and not kwargs:
        if args[0] is own.dtype or args[0] is own.device:
            return input
        if type(args[0]) is dtypes.dtype:
            return moved(input, memory_formats.like(own, args[0], own.device))
    device, dtype, _, copy, memory_format = parse_to(*args, **kwargs)
    device, dtype = own.device if device is None else devices.resolve(device), dtype or own.dtype
    keeps_format = memory_format in (None, memory_formats.preserve_format) or memory_format is memory_formats.suggested(
        own
    )
    if dtype is own.dtype and device is own.device and keeps_format and not copy:
        return input
    return moved(input, memory_formats.like(own, dtype, device, memory_format))


def _cast_method(dtype: dtypes.dtype) -> Callable[..., Tensor]:
    return lambda input, **kwargs: to(input, dtype, **kwargs)


_CASTS = {"bool": dtypes.bool, "byte": dtypes.uint8, "char": dtypes.int8, "bfloat16": dtypes.bfloat16}
for _name, _dtype in (dtypes.ALIASES | _CASTS).items():
    op(f"Tensor.{_name}")(_cast_method(_dtype))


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
    return to(input, place, memory_format=memory_format)


@op("Tensor.type_as")
def type_as(input: Tensor, other: Tensor) -> Tensor:
    return to(input, other)


@op("Tensor.copy_")
def copy_(input: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return fill_(input, src)
    if src._layout.device is input._layout.device:
        writing.require_apart(input, src, may_coincide=True)
        return writing.write(input, src)
    same_shape = src._layout.shape == input._layout.shape
    return writing.write(
        input, moved(src, memory_formats.like((input if same_shape else src)._layout, input.dtype, input.device)), True
    )


@op("Tensor.fill_", "torch.fill_")
def fill_(input: Tensor, value: Any) -> Tensor:
    own = input._layout
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError(
                f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions."
            )
        return copy_(input, value.clone() if value._storage is input._storage else value)
    require_fill(value, own)
    if not own.dense and own.repeats():
        fill_(
            input.as_strided(
                [size if stride else 1 for size, stride in zip(own.shape, own.strides, strict=True)], own.strides
            ),
            value,
        )
        return input
    return writing.write(input, filled(value, own if own.dense else packed((), own.dtype, own.device)), True)


@op("torch.fill")
def fill(input: Tensor, value: Any) -> Tensor:
    return fill_(clone(input), value)


@op("Tensor.zero_", "torch.zero_")
def zero_(input: Tensor) -> Tensor:
    return fill_(input, 0)
