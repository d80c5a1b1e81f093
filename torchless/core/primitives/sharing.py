"""GPU memory that other libraries share. It is described by numpy arrays, which are never read."""

from __future__ import annotations

import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from torchless.core.lazy import fusion, observing
from torchless.core.tensor import Tensor, devices, dtypes, wrap
from torchless.core.tensor.layout import strided
from torchless.core.tensor.storage import Storage
from torchless.engine.backends import discovery
from torchless.engine.runtime.device import Device
from torchless.errors import UnsupportedError

LEGACY_STREAM = 1  # CUDA's default one, on which all kernels run
_ALIGNMENT = 256  # of any allocation by CUDA. Kernels rely on a storage's being aligned


class _Described(SimpleNamespace):
    """What numpy makes an array of. The array keeps it alive."""


def described(interface: dict[str, Any], owner: object) -> np.ndarray:
    return np.asarray(_Described(__array_interface__={**interface, "version": 3}, owner=owner))


def exported(tensor: Tensor) -> dict[str, Any]:
    """Its array interface, with unsigned bits for a dtype that numpy lacks. Its kernels have all been submitted."""
    layout, storage, size = tensor._layout, tensor._storage, tensor.dtype.itemsize
    assert layout.backend is not None
    address = fusion.expose(storage).handle + tensor._offset * size if layout.numel else 0
    storage.fix()
    layout.backend.flush()
    return {
        "shape": layout.shape,
        "typestr": np.dtype(layout.dtype._numpy or dtypes.UNSIGNED[size]._numpy).str,
        "strides": None if layout.contiguous else tuple(stride * size for stride in layout.strides),
        "data": (address, False),
    }


def gpu_at(place: tuple[int, int]) -> tuple[Device, devices.device]:
    """From DLPack's kind and number of a device."""
    gpus, (kind, index) = discovery.gpus(), place
    if index >= len(gpus) or (gpu := gpus[index]).dlpack_place != place:
        raise UnsupportedError(f"torchless cannot reach the memory of DLPack's device {index} of kind {kind}")
    return gpu, devices.device(gpu.other_type or "cuda", index)


def imported(array: np.ndarray, place: tuple[int, int], pointer: int) -> Tensor:
    """`pointer` is where the array's memory starts, or on Metal its buffer."""
    observing.refuse("takes memory from another library")
    (gpu, device), size = gpu_at(place), array.itemsize
    pointer -= pointer % _ALIGNMENT if gpu.has_addresses else 0
    skipped = array.ctypes.data - pointer if array.size else 0
    if any(stride < 0 or stride % size for stride in (skipped, *array.strides)):
        raise ValueError("A tensor cannot share an array whose strides are negative, or whose elements are unaligned.")
    layout = strided(array.shape, tuple(step // size for step in array.strides), dtypes.FROM_NUMPY[array.dtype], device)
    storage = Storage(gpu, skipped + layout.span * size)
    if array.size:
        storage.block, storage.exposed = gpu.adopt(pointer, storage.nbytes), True
        storage.block.owner = array
        storage.fix()
        weakref.finalize(storage, gpu.flush).atexit = False  # the owner may reuse the memory at once
    return wrap(storage, layout, skipped // size)


def from_cuda_array(source: Any) -> Tensor:
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None or interface["data"][1]:
        raise TypeError("a CUDA array that is masked or read-only cannot be a tensor")
    if np.dtype(interface["typestr"]) not in dtypes.FROM_NUMPY:
        raise TypeError(f"can't convert a CUDA array of type {interface['typestr']}")
    gpu = devices.backend(devices.resolve("cuda"))
    assert gpu is not None
    if not gpu.has_addresses:
        raise UnsupportedError(f"a CUDA array needs the CUDA back end, and this one is {gpu.backend}")
    address = interface["data"][0]
    place = gpu.place_of(address)
    if (stream := interface.get("stream")) not in (None, LEGACY_STREAM):
        gpu_at(place)[0].await_stream(stream)
    return imported(described({**interface, "data": (address or 1, False)}, source), place, address)
