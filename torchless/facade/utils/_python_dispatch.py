"""Modes that see every primitive, and what wrapper subclasses need to follow ATen's rules on aliases."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torchless.core.dispatch import state
from torchless.core.dispatch.state import thread
from torchless.core.primitives.viewing import share_counter


class TorchDispatchMode:
    """Inside `with mode:`, this thread's primitives go to the mode's `__torch_dispatch__`, after autograd."""

    supports_higher_order_operators = False

    def __init__(self, _dispatch_key: None = None) -> None:
        """Subclasses need not call it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()

    @classmethod
    def is_infra_mode(cls) -> bool:
        return False


class BaseTorchDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _push_mode(mode: TorchDispatchMode) -> None:
    thread.modes = (*thread.modes, mode)
    state.activate(mode)


def _pop_mode() -> TorchDispatchMode:
    *outer, mode = thread.modes
    thread.modes = tuple(outer)
    state.deactivate(mode)
    return mode


@contextlib.contextmanager
def _pop_mode_temporarily() -> Iterator[TorchDispatchMode]:
    innermost = thread.modes[-1]
    with state.changed(modes=thread.modes[:-1]):
        yield innermost


@contextlib.contextmanager
def _disable_current_modes() -> Iterator[list[TorchDispatchMode]]:
    modes = _get_current_dispatch_mode_stack()
    with state.changed(modes=()):
        yield modes


def _get_current_dispatch_mode_stack() -> list[TorchDispatchMode]:
    return list(thread.modes)


def _get_current_dispatch_mode() -> TorchDispatchMode | None:
    return thread.modes[-1] if thread.modes else None


def is_in_torch_dispatch_mode(include_infra_modes: bool = True) -> bool:
    """No mode is part of the infrastructure here."""
    return any(isinstance(reason, TorchDispatchMode) for reason in state.active)


def is_traceable_wrapper_subclass_type(t: type) -> bool:
    return issubclass(t, torch.Tensor) and hasattr(t, "__tensor_flatten__") and hasattr(t, "__tensor_unflatten__")


def is_traceable_wrapper_subclass(t: object) -> bool:
    """Whether `t` is a tensor subclass that keeps its data in other tensors."""
    return is_traceable_wrapper_subclass_type(type(t))


def transform_subclass(
    t: Any, callback: Callable[[str, Any], Any], outer_size: Any = None, outer_stride: Any = None
) -> torch.Tensor:
    """A new wrapper around what `callback(name, tensor)` makes of each inner tensor."""
    names, context = t.__tensor_flatten__()
    inner = {name: callback(name, getattr(t, name)) for name in names}
    size, stride = t.size() if outer_size is None else outer_size, t.stride() if outer_stride is None else outer_stride
    return type(t).__tensor_unflatten__(inner, context, size, stride)


def return_and_correct_aliasing(func: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """What a wrapper's handler should return: a view that counts as one, or the very tensor that was written."""
    schema = func._schema
    if func.is_view:
        for view in state.tensors_in((out,)):
            share_counter(view, args[0])
    if not schema.is_mutable or not schema.returns:
        return out
    if torch.Tag.inplace_view in func.tags:
        stand_in = torch.empty(args[0].storage_offset() + args[0]._layout.span, dtype=args[0].dtype, device="meta")
        with state.changed(modes=()):
            changed = func(
                stand_in.as_strided(args[0].shape, args[0].stride(), args[0].storage_offset()), *args[1:], **kwargs
            )
        args[0]._layout, args[0]._offset = (
            args[0]._layout.restrided(changed.shape, changed.stride()),
            changed._offset,
        )
    given = dict(zip((argument.name for argument in schema.arguments), args)) | (kwargs or {})
    written = {argument.alias_info: given[argument.name] for argument in schema.arguments if argument.is_write}
    outputs = (out,) if len(schema.returns) == 1 else out
    results = tuple(written.get(result.alias_info, output) for result, output in zip(schema.returns, outputs))
    return results[0] if len(results) == 1 else results
