"""Runs a numpy routine on tensors. One that takes values off a GPU says so once, and is counted."""

import collections
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.core.primitives.transfer import as_array, from_array, to_array
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.core.tensor.layout import Shape

departures: collections.Counter[str] = collections.Counter()
"""How many times each op has left the GPU in this process."""


class LeftGpuWarning(UserWarning):
    """An op on GPU tensors was computed on the CPU. The result is right, but the program waited for two transfers."""


def note_departure(name: str, device: devices.device) -> None:
    """Call this when the op `name` is about to compute on the CPU with values that live on `device`."""
    if device is devices.CPU:
        return
    departures[name] += 1
    if departures[name] == 1:
        message = f"torchless runs {name} on the CPU: its operands are copied from {device} and its results back."
        warnings.warn(message, LeftGpuWarning, stacklevel=2)


def _values(tensor: Tensor) -> np.ndarray:
    is_direct = tensor.device is devices.CPU and tensor.dtype._numpy is not None
    values = as_array(tensor) if is_direct else to_array(tensor)
    values.flags.writeable = False
    return values


def on_host(
    name: str, routine: Callable[..., Any], inputs: Sequence[Tensor], results: Sequence[tuple[Shape, dtypes.dtype]] = ()
) -> tuple[Tensor, ...]:
    """What `routine(*arrays)` returns, an array or a tuple of them, as a tuple of tensors on the inputs' device.

    The arrays are read-only, and dtypes that numpy lacks arrive widened. `results` has the shape and dtype of each
    result; without it they are numpy's, and `meta` is refused. Autograd is not told.
    """
    device = inputs[0].device
    for tensor in inputs:
        if tensor.device is not device:
            raise devices.mismatch(device, tensor.device)
    if device is devices.META:
        if not results:
            raise NotImplementedError(f"{name} cannot run on meta tensors: the shape of its result depends on values")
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
    if not results:
        return tuple(from_array(array, None, device) for array in arrays)
    return tuple(
        from_array(array.astype(dtype._numpy or array.dtype, copy=False).reshape(shape), dtype, device)
        for array, (shape, dtype) in zip(arrays, results, strict=True)
    )
