"""Moves values between devices, and between tensors and numpy."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.core.autograd import graph
from torchless.core.dispatch.state import active, intercepts
from torchless.core.lazy import fusion, observing
from torchless.core.lazy.observing import observers
from torchless.core.primitives.pointwise import copied
from torchless.core.tensor import Tensor, allocated, devices, dtypes, memory_formats, uninitialised, wrap
from torchless.core.tensor.layout import Layout, Shape, packed, strided
from torchless.core.tensor.pinned_memory import is_pinned
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import Storage, borrow

_CODES = {dtypes.int64: "q", dtypes.float32: "f", dtypes.float64: "d"}


def moved(source: Tensor, layout: Layout, non_blocking: bool = False) -> Tensor:
    """The values of `source` in a new dense tensor, on any device. Only an upload of pinned memory may return early."""
    origin = source._layout
    if origin.device is layout.device:
        return copied(source, layout)
    if active and intercepts(source):
        return copied(source.to(layout.device, layout.dtype), layout)
    result = uninitialised(layout)
    if layout.backend is not None and origin.backend is None:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if layout.backend is not None and layout.numel:
        # Converting is left to the CPU side, which has every dtype, unless that would send more bytes.
        converts_there = layout.device is devices.CPU and origin.dtype.itemsize < layout.dtype.itemsize
        sent = strided(layout.shape, layout.strides, origin.dtype if converts_there else layout.dtype, origin.device)
        result = uninitialised(strided(layout.shape, layout.strides, sent.dtype, layout.device))
        _send(source.detach(), sent, result, non_blocking)
        result = copied(result, layout) if converts_there else result
    return graph.record(result, "ToCopy", (source, graph.unchanged))


def _send(source: Tensor, sent: Layout, result: Tensor, non_blocking: bool) -> None:
    layout = source._layout
    is_as_sent = (layout.strides, layout.dtype) == (sent.strides, sent.dtype) and not layout.math_bits
    if not is_as_sent or (source._offset and not sent.backend.is_host):  # type: ignore[union-attr]
        source = copied(source, sent)
    if observers and (observer := observing.current()):
        if source._offset:  # a recording knows which part of a storage a kernel reads, and not which a transfer does
            source = copied(source, sent)
        fusion.materialise(source._storage)
        observer.carry(functools.partial(_carry, sent, 0), source._storage, result._storage)
    else:
        _carry(sent, source._offset, source._storage, result._storage, non_blocking)


def _carry(sent: Layout, offset: int, source: Storage, result: Storage, non_blocking: bool = False) -> None:
    origin, destination = source.backend, result.backend
    assert origin is not None and destination is not None
    block, target = fusion.materialise(source), fusion.materialise(result)
    if origin.is_host:
        upload = destination.start_upload if non_blocking and is_pinned(source) else destination.upload
        upload(target, block.array[offset * sent.dtype.itemsize :][: sent.nbytes])
    elif destination.is_host:
        origin.download(target.array[: sent.nbytes], block)
    else:
        return destination.receive(target, origin, block, sent.nbytes)
    for check in after_read_back if sent.device is not devices.CPU else ():
        check(sent.device)
    return None


after_read_back: list[Callable[[devices.device], None]] = []
"""Called with a device whenever the CPU has waited for it. They raise the errors that its kernels reported."""


def as_array(tensor: Tensor) -> np.ndarray:
    """A numpy view of a CPU tensor, valid while the tensor lives and is not written. Bits, if numpy lacks the dtype.

    Of a conjugate or negative view it is a read-only copy.
    """
    layout = tensor._layout
    if layout.math_bits:
        resolved = copied(graph.alias(tensor), memory_formats.like(layout, layout.dtype, layout.device))
        values = as_array(resolved).copy()
        values.flags.writeable = False
        return values
    size = layout.dtype.itemsize
    kind = layout.dtype._numpy or dtypes.UNSIGNED[size]._numpy
    if not layout.numel:
        return np.empty(layout.shape, kind)
    memory = fusion.materialise(tensor._storage).array
    return np.ndarray(layout.shape, kind, memory, tensor._offset * size, [stride * size for stride in layout.strides])


def to_array(tensor: Tensor) -> np.ndarray:
    """A copy of any tensor's values. Dtypes that numpy lacks arrive widened."""
    dtype = tensor.dtype if tensor.dtype._numpy else dtypes.opmath(tensor.dtype)
    if tensor.device is not devices.CPU or dtype is not tensor.dtype:
        tensor = moved(tensor.detach(), memory_formats.like(tensor._layout, dtype, devices.CPU))
    return as_array(tensor).copy()


@shape_cache
def _packer(shape: Shape, dtype: dtypes.dtype) -> tuple[Layout, Callable[..., None]]:
    return packed(shape, dtype, devices.CPU), struct.Struct(f"={math.prod(shape)}{_CODES[dtype]}").pack_into


def from_numbers(values: Sequence[Any], shape: Shape, dtype: dtypes.dtype) -> Tensor:
    """A few int64, float32 or float64 on the CPU, sooner than through numpy. Nothing may be observing."""
    layout, pack = _packer(shape, dtype)
    pack((result := allocated(layout))._storage.block.array, 0, *values)  # type: ignore[union-attr]
    return result


def from_array(values: np.ndarray, dtype: dtypes.dtype | None = None, device: devices.device = devices.CPU) -> Tensor:
    """A contiguous copy of a numpy array."""
    if observers and (observer := observing.current()):
        return observer.constant(functools.partial(from_array, values, dtype, device))
    given = dtypes.FROM_NUMPY.get(values.dtype) or dtypes.FROM_NUMPY[values.dtype.newbyteorder("=")]
    if dtype in (None, given) and device is devices.CPU:
        result = allocated(packed(values.shape, given, device))
        np.ndarray(values.shape, given._numpy, result._storage.block.array)[...] = values  # type: ignore[union-attr]
        return result
    values = np.asarray(values, given._numpy, order="C")
    source = wrap(borrow(values.reshape(-1).view(np.uint8)), packed(values.shape, given, devices.CPU))
    return moved(source, packed(values.shape, dtype or given, device))
