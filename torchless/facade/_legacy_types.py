"""`torch.FloatTensor` and its kin: a dtype and a kind of device, usable as a constructor and with `isinstance`."""

from typing import Any

from torchless.core.ops.creation import construct
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats

_LABELS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class TensorType(type):
    dtype: dtypes.dtype
    place: str
    layout, is_sparse = memory_formats.LAYOUTS["strided"], False

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return construct(cls.dtype, devices.device(cls.place), *args, device=device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.device.type == cls.place

    @property
    def is_cuda(cls) -> bool:
        return cls.place == "cuda"


def name_of(dtype: dtypes.dtype, place: str) -> str:
    return f"torch.{'' if place == 'cpu' else f'{place}.'}{dtype._label}Tensor"


def _make(dtype: dtypes.dtype, place: str) -> TensorType:
    module, _, name = name_of(dtype, place).rpartition(".")
    return TensorType(name, (), {"dtype": dtype, "place": place, "__module__": module})


_TYPES = {name_of(dtype, place): _make(dtype, place) for dtype in dtypes.BY_NAME.values() for place in ("cpu", "cuda")}


def on(place: str) -> dict[str, TensorType]:
    """The types that `torch`, or `torch.cuda`, serves."""
    return {kind.__name__: kind for kind in _TYPES.values() if kind.place == place and kind.dtype._label in _LABELS}


def find(kind: Any) -> TensorType:
    """Given a type or its name."""
    name = name_of(dtypes.default, "cpu") if kind is Tensor or kind == "torch.Tensor" else kind
    if not isinstance(name, str | TensorType):
        raise TypeError("dtype must be a type, str, or dtype object")
    if isinstance(name, str) and name not in _TYPES:
        raise ValueError(f"invalid type: '{name}'")
    return _TYPES[name] if isinstance(name, str) else name


def set_default_tensor_type(t: Any, /) -> None:
    if not (kind := find(t)).dtype.is_floating_point:
        raise TypeError("only floating-point types are supported as the default type")
    dtypes.default, devices.of_default_type = kind.dtype, devices.device(kind.place)
