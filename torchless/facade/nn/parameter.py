"""Tensors that a module registers when they are assigned to it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "Buffer",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "UninitializedTensorMixin",
    "is_lazy",
]


class _ParameterMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        # A parameter made from a Tensor subclass keeps its class and carries a mark instead.
        return super().__instancecheck__(instance) or (
            cls is Parameter and isinstance(instance, Tensor) and getattr(instance, "_is_param", False)
        )


class _BufferMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and getattr(instance, "_is_buffer", False)


class Parameter(Tensor, metaclass=_ParameterMeta):
    """A tensor that `Module.parameters()` lists. It shares the memory of `data`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        if data is None:
            data = torch.empty(0)
        if type(data) is Tensor or type(data) is Parameter:
            return Tensor._make_subclass(cls, data, requires_grad)
        marked = data.detach().requires_grad_(requires_grad)
        if type(marked) is not type(data):
            raise RuntimeError(f"Creating a Parameter from a {type(data).__name__} needs detach() to keep that type.")
        marked._is_param = True
        return marked

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = type(self)(self.data.clone(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        arguments: Any = (self.data, self.requires_grad, OrderedDict())
        if self.__dict__:
            return torch._utils._rebuild_parameter_with_state, (*arguments, self.__dict__)
        return torch._utils._rebuild_parameter, arguments

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor, metaclass=_BufferMeta):
    """A tensor that a module saves and moves with its parameters, but does not train."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        if data is None:
            data = torch.empty(0)
        return _mark_buffer(data.detach().requires_grad_(data.requires_grad), persistent)


def _mark_buffer(tensor: Any, persistent: bool) -> Any:
    tensor.persistent, tensor._is_buffer = persistent, True
    return tensor


class UninitializedTensorMixin:
    """A placeholder whose shape a lazy module learns from its first input. It can only be moved and cast."""

    cls_to_become: type
    data: Any
    requires_grad: bool
    _ALLOWED = (
        "__get__", "__set__", "__hash__", "size", "copy_", "is_complex", "is_floating_point", "get_device",
        "half", "float", "double", "char", "short", "int", "long", "cuda", "cpu", "to",
    )  # fmt: skip

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        data = self.data
        self.data = torch.empty(shape, device=data.device if device is None else device, dtype=dtype or data.dtype)
        self.__class__ = self.cls_to_become

    @property
    def shape(self) -> Any:
        raise RuntimeError("Can't access the shape of an uninitialized parameter or buffer. Call `forward` first.")

    def share_memory_(self) -> Any:
        raise RuntimeError("Can't share memory on an uninitialized parameter or buffer. Call `forward` first.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        placeholder_type: Any = type(self)
        return memo.setdefault(id(self), placeholder_type(self.requires_grad, self.data.device, self.data.dtype))

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in cls._ALLOWED:
            raise ValueError(
                f"Attempted to use an uninitialized parameter in {func}. Call `forward` with a sample batch first, "
                "so that the lazy module can make its parameters."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class UninitializedParameter(UninitializedTensorMixin, Parameter):  # type: ignore[override]
    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Any:
        return Tensor._make_subclass(cls, torch.empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin, Tensor):  # type: ignore[override]
    cls_to_become = Tensor

    def __new__(
        cls, requires_grad: bool = False, device: Any = None, dtype: Any = None, persistent: bool = True
    ) -> Any:
        placeholder = Tensor._make_subclass(cls, torch.empty(0, device=device, dtype=dtype), requires_grad)
        return _mark_buffer(placeholder, persistent)


def is_lazy(param: object) -> bool:
    return isinstance(param, UninitializedTensorMixin)
