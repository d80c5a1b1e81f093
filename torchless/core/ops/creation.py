"""New tensors: uninitialised, filled with one number, or made from Python and numpy data."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless.core.dispatch.batching import in_batches_of
from torchless.core.dispatch.traits import without_variants
from torchless.core.forms.registry import op
from torchless.core.lazy.generating import filled, generated
from torchless.core.lazy.observing import observers
from torchless.core.ops.interop import from_numpy, frombuffer, numpy_dtype
from torchless.core.primitives import sharing
from torchless.core.primitives.factories import Maker, factory, finished, like_factory, sized
from torchless.core.primitives.transfer import from_array, from_numbers
from torchless.core.primitives.untyped_storage import UntypedStorage
from torchless.core.tensor import Tensor, devices, dtypes, limits, uninitialised
from torchless.core.tensor.layout import Layout, Size, packed, sizes_of, strided
from torchless.core.tensor.storage import Step

_NUMPY_WRAPS = np.__version__.startswith("1.")  # an integer that does not fit, where later releases raise
_PYTHON_NUMBERS = {bool, int, float, complex}
_PLAIN_DATA = {list, tuple, *_PYTHON_NUMBERS}
_PACKED = {dtypes.int64: int, dtypes.float32: float, dtypes.float64: float}
_LONGEST_PACKED = 1 << 12  # numbers


def checked_number(value: Any) -> Any:
    """A Python number, given one of Python's or numpy's, or a tensor that holds one."""
    if type(value) in _PYTHON_NUMBERS:
        return value
    if isinstance(value, Tensor | np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return value.item()
    if dtypes.of_number(type(value)) is None:
        raise TypeError(f"expected a number, but got {type(value).__name__}")
    return value


@op("torch.empty")
@factory
def empty(*sizes: Any, size: Any = None, dtype: Any, device: Any, memory_format: Any = None) -> Tensor:
    return uninitialised(sized(sizes, size, dtype, device, memory_format))


@op("torch.empty_strided")
@factory
def empty_strided(size: Any, stride: Any, *, dtype: Any, device: Any) -> Tensor:
    size, stride = sizes_of([size]), sizes_of([stride])
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"sizes {list(size)} and strides {list(stride)} must be as many, and not negative")
    return uninitialised(strided(size, stride, dtype or dtypes.default, device))


@op("torch.empty_permuted")
@factory
def empty_permuted(size: Any, physical_layout: Any, *, dtype: Any, device: Any) -> Tensor:
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"physical_layout {list(physical_layout)} must list each of {len(size)} dimensions once")
    return uninitialised(packed(sizes_of([size]), dtype or dtypes.default, device, tuple(physical_layout)))


@op("torch.zeros")
@factory
def zeros(*sizes: Any, size: Any = None, dtype: Any, device: Any) -> Tensor:
    return filled(0, sized(sizes, size, dtype, device))


@op("torch.ones")
@factory
def ones(*sizes: Any, size: Any = None, dtype: Any, device: Any) -> Tensor:
    return filled(1, sized(sizes, size, dtype, device))


@op("torch.full")
@factory
def full(size: Any, fill_value: Any, *, dtype: Any, device: Any) -> Tensor:
    if not isinstance(size, tuple | list):
        raise TypeError(f"full(): argument 'size' must be tuple of ints, not {type(size).__name__}")
    value = checked_number(fill_value)
    return _full(packed(sizes_of(size), dtype or dtypes.of_number(type(value)), device), value)  # type: ignore[arg-type]


def _full(layout: Layout, fill_value: Any) -> Tensor:
    value = checked_number(fill_value)
    limits.require_fill(value, layout)
    return filled(value, layout)


@op("torch.scalar_tensor")
@factory
def scalar_tensor(s: Any, *, dtype: Any, device: Any) -> Tensor:
    return _full(packed((), dtype or dtypes.default, device), s)


@op("torch.eye")
@factory
def eye(n: int, m: int | None = None, *, dtype: Any, device: Any) -> Tensor:
    n, m = sizes_of((n, n if m is None else m))
    if min(n, m) < 0:
        raise RuntimeError(f"{'n' if n < 0 else 'm'} must be greater or equal to 0, got {n if n < 0 else m}")
    rows, columns = (strided((n, m), steps, dtypes.int64, device) for steps in ((1, 0), (0, 1)))
    dtype = dtype or dtypes.default
    return generated(packed((n, m), dtype, device), _are_equal(dtype), (None, rows, 0), (None, columns, 0))


@functools.cache
def _are_equal(dtype: dtypes.dtype) -> Step:
    def compute(k: Any, values: list[Any]) -> Any:
        return dtype._format.widen(values[0].eq(values[1]))

    return Step(f"equal as {dtype}", compute, dtype)


empty_like = op("torch.empty_like")(like_factory(uninitialised))
op("torch.zeros_like")(like_factory(lambda layout: filled(0, layout)))
op("torch.ones_like")(like_factory(lambda layout: filled(1, layout)))
op("torch.full_like")(like_factory(_full))


def _plain(data: Any, found: set[Any]) -> Any:
    """Nested data in a form that numpy takes. Adds the dtype, or the Python type, of each value to `found`."""
    if type(data) in _PYTHON_NUMBERS:
        found.add(type(data))
        return data
    if type(data) in (list, tuple) and (kinds := set(map(type, data))) <= _PYTHON_NUMBERS:
        found |= kinds
        return data
    if isinstance(data, Tensor):
        if data.numel() != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        found.add(data.dtype)
        return data.item()
    if isinstance(data, np.ndarray | np.generic):
        found.add(numpy_dtype(data.dtype))
        return data
    if dtypes.of_number(type(data)):
        found.add(type(data))
        return data
    if isinstance(data, str | bytes):
        raise (ValueError if found else TypeError)(f"new(): invalid data type '{type(data).__name__}'")
    if isinstance(data, dict) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise RuntimeError(f"Could not infer dtype of {type(data).__name__}")
    if type(data) not in (list, tuple):
        items = data if isinstance(data, Sequence) else map(data.__getitem__, range(len(data)))
        return _plain(list(items), found)
    found.add(bool)  # promotes to anything, and marks that there was a sequence
    return [_plain(item, found) for item in data]


def _require_range(values: np.ndarray, limits: np.iinfo) -> None:
    if values.size and not limits.min <= int(values.min()) <= int(values.max()) <= limits.max:
        raise OverflowError


@functools.cache
def _inferred(default: dtypes.dtype, *found: Any) -> dtypes.dtype:
    kinds = [kind if isinstance(kind, dtypes.dtype) else dtypes.of_number(kind) for kind in found]
    return dtypes.result_type(kinds or [default], [], [])  # type: ignore[arg-type]


def _from_flat(data: Any, dtype: dtypes.dtype | None) -> Tensor | None:
    """The short way to the CPU, for a number or a short list of numbers that have one type."""
    values, shape = (data, (len(data),)) if type(data) is list else ((data,), ())
    if not 0 < len(values) <= _LONGEST_PACKED or operator.countOf(map(type, values), kind := type(values[0])) < len(
        values
    ):
        return None
    if _PACKED.get(dtype := dtype or (dtypes.int64 if kind is int else dtypes.default)) is not kind:
        return None
    try:
        return from_numbers(values, shape, dtype)
    except (struct.error, OverflowError):
        return None


def _from_data(data: Any, dtype: dtypes.dtype | None, device: devices.device) -> Tensor:
    if device is devices.CPU and not observers and (result := _from_flat(data, dtype)) is not None:
        return result
    if isinstance(data, np.ndarray):
        numpy_dtype(data.dtype)
        if data.flags.c_contiguous:
            return from_array(data, dtype, device)
        order = sorted(range(data.ndim), key=lambda dim: -abs(data.strides[dim]))  # the copy keeps it
        return from_array(data.transpose(order), dtype, device).movedim(tuple(range(data.ndim)), order).detach()
    found: set[Any] = set()
    data = _plain(data, found)
    target = dtype or _inferred(dtypes.default, *found)
    try:
        if _NUMPY_WRAPS and target._kind == "i" and target is not dtypes.int64:
            _require_range(np.array(data), np.iinfo(target._name))
        if target._kind in "bi":
            values = np.array(data, target._numpy)
        else:
            with np.errstate(over="ignore"):
                values = np.array(data, dtypes.opmath(target)._numpy)
                values = values.astype(target._numpy or values.dtype, copy=False)
    except OverflowError:
        raise RuntimeError(f"value cannot be converted to type {target._name} without overflow") from None
    return from_array(values, target if values.size or dtype else dtypes.default, device)


def _converted(data: Tensor, dtype: Any, device: Any, copy: bool) -> Tensor:
    chosen = devices.has_chosen_default()
    if device is None and dtype is None and not chosen and not copy:
        return data
    place = data.device if device is None and not chosen else devices.resolve(device)
    return data.to(place, dtype, copy=copy)


def _on_cuda_memory(data: Any) -> Any:
    """Another library's CUDA array as a tensor, and anything else as it is."""
    is_foreign = not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__")
    return sharing.from_cuda_array(data) if is_foreign else data


@op("torch.tensor")
@without_variants
def tensor(
    data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False, pin_memory: bool = False
) -> Tensor:
    if type(data) not in _PLAIN_DATA and isinstance(data := _on_cuda_memory(data), Tensor):
        result = _converted(data.detach(), dtype, device, copy=True)
    else:
        result = _from_data(data, dtype and dtypes.parse(dtype), devices.resolve(device))
    return finished(result, None, requires_grad, pin_memory)


@op("torch.as_tensor")
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    if isinstance(data, np.ndarray):
        data = from_numpy(data, warn=False)
    if isinstance(data := _on_cuda_memory(data), Tensor):
        return _converted(data, dtype, device, copy=False)
    return tensor(data, dtype=dtype, device=device)


def _sharing(source: Any, dtype: Any) -> Tensor | None:
    """A tensor on the memory of `source`, if it has memory to share."""
    if isinstance(source := _on_cuda_memory(source), Tensor):
        return source
    if isinstance(source, np.ndarray):
        return from_numpy(source, warn=False)
    if isinstance(source, UntypedStorage):
        return source._as_tensor(dtype or dtypes.int64)  # PyTorch infers that from its items
    if isinstance(source, np.generic):
        return None
    try:
        buffer = memoryview(source)
    except TypeError:
        return None
    return frombuffer(buffer, dtype=dtype or dtypes.default)


@op("torch.from_file")
@factory
def from_file(filename: str, shared: bool | None = None, size: int | None = 0, *, dtype: Any, device: Any) -> Tensor:
    if device is not devices.CPU:
        raise NotImplementedError(f"torch.from_file maps a file on the CPU, and not on {device}")
    layout = packed((size or 0,), dtype or dtypes.default, device)
    return UntypedStorage.from_file(filename, bool(shared), layout.nbytes)._as_tensor(layout.dtype)


@op("torch.asarray")
def asarray(
    obj: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None, requires_grad: bool | None = None
) -> Tensor:
    if (shared := _sharing(obj, dtype)) is None:
        if copy is False:
            raise ValueError("can't alias arbitrary sequence into a tensor.")
        return tensor(obj, dtype=dtype, device=device, requires_grad=bool(requires_grad))
    result = _converted(shared, dtype, device, bool(copy))
    if copy is False and result is not shared:
        raise ValueError(f"can't alias a {shared.dtype} tensor on {shared.device} as {result.dtype} on {result.device}")
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


def _inheriting(make: Maker) -> Maker:
    def new(input: Tensor, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        made = make(*args, dtype=dtype or input.dtype, device=input.device if device is None else device, **options)
        return in_batches_of(input, made)

    return new


for _maker in (empty, empty_strided, zeros, ones, full, tensor):
    op(f"Tensor.new_{_maker.__name__}")(_inheriting(_maker))


def construct(dtype: dtypes.dtype, default_device: devices.device, *args: Any, device: Any = None) -> Tensor:
    """What `Tensor(...)`, `FloatTensor(...)` and `tensor.new(...)` do: take sizes, data, a storage or a tensor."""
    place = devices.resolve(default_device if device is None else device)
    if place.type != default_device.type:
        raise RuntimeError(f"legacy constructor expects device type: {default_device.type} but {place.type} was passed")
    first = args[0] if args else 0
    if len(args) > 1 or isinstance(first, Size | int | np.integer):
        return empty(*(args or [0]), dtype=dtype, device=place)
    if isinstance(first, Tensor):
        if (first.dtype, first.device.type) != (dtype, place.type):
            raise TypeError(f"expected a {dtype} tensor on {place}, but got a {first.dtype} one on {first.device}")
        return first.view(first.shape)
    if hasattr(first, "untyped"):
        return empty(0, dtype=dtype, device=place).set_(first)
    if not hasattr(first, "__len__"):
        raise TypeError(f"new(): data must be a sequence (got {type(first).__name__})")
    return as_tensor(first, dtype, place)


@op("Tensor.new")
def new(input: Tensor, *args: Any, device: Any = None) -> Tensor:
    return construct(input.dtype, input.device, *args, device=device)
