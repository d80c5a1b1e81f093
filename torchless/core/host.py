"""Runs numpy's routines or the CPU's kernels on tensors. Taking values off a GPU warns once, and is counted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.core.lazy.departures import LeftGpuWarning, departures, note_departure
from torchless.core.primitives.transfer import as_array, from_array, to_array
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.core.tensor.layout import Shape

__all__ = ["LeftGpuWarning", "by_numpy", "departures", "note_departure", "on_cpu", "on_host"]


def _values(tensor: Tensor) -> np.ndarray:
    is_direct = tensor.device is devices.CPU and tensor.dtype._numpy is not None
    values = as_array(tensor) if is_direct else to_array(tensor)
    values.flags.writeable = False
    return values


def on_cpu(name: str, function: Callable[..., tuple[Tensor, ...]], *arguments: Any) -> tuple[Tensor, ...]:
    """`function(*arguments)`, which has kernels only for the CPU. The first argument is a tensor."""
    device = arguments[0]._layout.device
    for each in arguments:
        if isinstance(each, Tensor) and each._layout.device is not device:
            devices.require_same(device, each.device)
    if device is devices.CPU or device is devices.META:
        return function(*arguments)
    note_departure(name, device)
    results = function(*[each.to(devices.CPU) if isinstance(each, Tensor) else each for each in arguments])
    return tuple(result.to(device) for result in results)


def on_host(
    name: str, routine: Callable[..., Any], inputs: Sequence[Tensor], results: Sequence[tuple[Shape, dtypes.dtype]]
) -> tuple[Tensor, ...]:
    """What `routine(*arrays)` returns, an array or a tuple of them, as a tuple of tensors on the inputs' device.

    The arrays are read-only, and dtypes that numpy lacks arrive widened. `results` has the shape and dtype of each
    result. Autograd is not told.
    """
    device = inputs[0].device
    devices.require_same(*[tensor.device for tensor in inputs])
    if device is devices.META:
        return tuple(empty(shape, dtype, device) for shape, dtype in results)
    note_departure(name, device)
    return by_numpy(routine, inputs, results)


def by_numpy(
    routine: Callable[..., Any], inputs: Sequence[Tensor], results: Sequence[tuple[Shape, dtypes.dtype]]
) -> tuple[Tensor, ...]:
    """`on_host` for the CPU branch of an op that has kernels for GPUs, which `torchless scan` must not blame."""
    device = inputs[0].device
    with np.errstate(all="ignore"):
        found = routine(*map(_values, inputs))
    arrays = [np.asarray(array) for array in (found if isinstance(found, tuple) else (found,))]
    return tuple(
        from_array(array.astype(dtype._numpy or array.dtype, copy=False).reshape(shape), dtype, device)
        for array, (shape, dtype) in zip(arrays, results, strict=True)
    )
