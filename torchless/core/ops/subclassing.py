"""Making tensors of a subclass, and keeping the subclass through ops."""

from collections.abc import Callable
from typing import Any

from torchless.core.autograd.view_gradients import view_of
from torchless.core.forms import registry, torch_function
from torchless.core.ops.creation import construct
from torchless.core.ops.views import view
from torchless.core.tensor import Tensor, devices, dtypes, wrap
from torchless.errors import UnsupportedError

_VIEW_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag", "data")
_admitted: set[type] = set()


def admit(cls: type) -> None:
    """Call before making a tensor of a subclass."""
    if hasattr(cls, "__torch_dispatch__"):
        raise UnsupportedError(
            f"{cls.__name__} defines __torch_dispatch__, which needs PyTorch's dispatcher. Use __torch_function__."
        )
    if cls not in _admitted and torch_function.overrides(cls):
        registry.intercept_always(torch_function.intercept)
        for name in () if _admitted else _VIEW_PROPERTIES:
            setattr(Tensor, name, _overridable(getattr(Tensor, name)))
        _admitted.add(cls)


def _overridable(plain: Any) -> property:
    served: Any = plain.getter(lambda tensor: torch_function.intercept(served.__get__, plain.fget, (tensor,), {}))
    return served


def as_subclass(input: Tensor, cls: type[Tensor]) -> Tensor:
    admit(cls)
    alias = view_of(input, input._layout, input._offset, view, input._layout.shape)
    alias.__class__ = cls
    return alias


def _new(cls: type[Tensor], *args: Any, device: Any = None) -> Tensor:
    # Alone among the constructors, this one takes a tensor of any dtype and device.
    like = args[0] if args and isinstance(args[0], Tensor) else None
    dtype, place = (dtypes.default, devices.CPU) if like is None else (like.dtype, like.device)
    with torch_function.suspended():
        made = construct(dtype, place, *args, device=device)
    admit(cls)
    made.__class__ = cls
    return made


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Tensor:
    if not isinstance(data, Tensor):
        raise TypeError(f"_make_subclass(): argument 'data' must be Tensor, not {type(data).__name__}")
    admit(cls)
    made = wrap(data._storage, data._layout, data._offset, cls)
    if require_grad:
        with torch_function.suspended():
            made.requires_grad_()
    return made


def _as_class(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, cls) else as_subclass(result, cls)
    return type(result)([_as_class(item, cls) for item in result]) if isinstance(result, tuple | list) else result


def _torch_function(cls: type[Tensor], func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if not all(issubclass(cls, other) for other in types):
        return NotImplemented
    return _as_class(torch_function.disabled(func, types, args, kwargs), cls)


Tensor.__new__ = staticmethod(_new)  # type: ignore[assignment]
Tensor._make_subclass = staticmethod(_make_subclass)
Tensor.__torch_function__ = classmethod(_torch_function)
Tensor.as_subclass = as_subclass
