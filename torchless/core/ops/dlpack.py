"""DLPack for CPU tensors. numpy makes and takes the capsules; bfloat16, which it lacks, passes through as uint16."""

import ctypes
from typing import Any

import numpy as np

from torchless.core.forms.registry import op
from torchless.core.ops.interop import from_numpy, numpy
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.errors import UnsupportedError

_CPU, _CUDA = 1, 2  # DLPack's kinds of device
_UNSIGNED, _BFLOAT = 1, 4  # and its type codes
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    if type(capsule).__name__ != "PyCapsule" or (name := _name_of(capsule)) not in _CODE_OFFSETS:
        raise RuntimeError("from_dlpack received an invalid capsule. Note that a capsule can be consumed only once.")
    return ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _CODE_OFFSETS[name])


@op("Tensor.__dlpack_device__")
def dlpack_device(input: Tensor) -> tuple[int, int]:
    if input.device is devices.META:
        raise ValueError("Unknown device type meta for Dlpack")
    return (_CPU, 0) if input.device is devices.CPU else (_CUDA, input.device.index or 0)


@op("Tensor.__dlpack__")
def to_capsule(input: Tensor, *, stream: Any = None, **options: Any) -> Any:
    if input.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if input.device is not devices.CPU:
        raise BufferError(f"torchless exports only CPU tensors through DLPack, not those on {input.device}")
    if input.dtype is not dtypes.bfloat16:
        return numpy(input).__dlpack__(**options)
    capsule = numpy(input.view(dtypes.uint16)).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Offer:
    """A capsule in the form that `numpy.from_dlpack` takes."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


@op("torch.from_dlpack")
def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    shared = ext_tensor.detach() if isinstance(ext_tensor, Tensor) else _imported(ext_tensor)
    result = shared.to(device, copy=bool(copy))
    if copy is False and result is not shared:
        raise ValueError(f"cannot move a DLPack tensor to {device} without copying")
    return result


def _imported(source: Any) -> Tensor:
    if hasattr(source, "__dlpack__"):
        if source.__dlpack_device__()[0] != _CPU:
            raise UnsupportedError("torchless takes only CPU memory through DLPack. Move the array to the CPU first.")
        try:
            source = source.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before DLPack had versions
            source = source.__dlpack__()
    code = _type_code(source)
    if is_bfloat := code.value == _BFLOAT:
        code.value = _UNSIGNED
    tensor = from_numpy(np.from_dlpack(_Offer(source)), warn=False)
    return tensor.view(dtypes.bfloat16) if is_bfloat else tensor
