"""What all views share. A view's kernel is stride arithmetic that ends in `view_of`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.autograd import forward, graph, versions
from torchless.core.autograd.view_gradients import Patch, record_parts, record_view, window_of
from torchless.core.dispatch.primitive import Function, dispatch, inline_primitive, primitive
from torchless.core.dispatch.state import WrapperStorage, active, intercepts
from torchless.core.primitives.writing import add_into
from torchless.core.tensor import Tensor, memory_formats, strides, wrap
from torchless.core.tensor.layout import Layout, Shape
from torchless.core.tensor.thread_state import mode


def view_of(parent: Tensor, layout: Layout, offset: int, op: Any, *args: Any) -> Tensor:
    """The result of the view primitive `op(parent, *args)`, whose layout and offset it has worked out."""
    if active and intercepts(parent):
        return dispatch(op.primitive, (parent, *args), {})
    view = wrap(storage := parent._storage, layout, offset)
    if storage.tracked:
        op.primitive.backward(view, parent, *args)
    elif not storage.inference:  # `_link`, spelled out
        view._counts_writes, view._viewed_at = parent._counts_writes, storage.version
        view._base = parent if parent._base is None else parent._base
    return view


def views_of(parent: Tensor, windows: Sequence[tuple[Layout, int]], op: Any, *args: Any) -> tuple[Tensor, ...]:
    """The same for a primitive that cuts its parent into parts."""
    if active and intercepts(parent):
        return tuple(dispatch(op.primitive, (parent, *args), {}))
    parts = tuple([wrap(parent._storage, layout, offset) for layout, offset in windows])
    op.primitive.backward(parts, parent, *args)
    return parts


def reshaped_gradient(gradient: Tensor, shape: Shape) -> Tensor:
    """`reshape` in a backward rule, which needs no link to its base unless it is watched or recorded."""
    if active or mode.enabled or (layout := strides.reshaped(gradient._layout, shape)) is None:
        return gradient.reshape(shape)
    return wrap(gradient._storage, layout, gradient._offset)


def share_counter(view: Tensor, parent: Tensor) -> None:
    """A subclass's view is a new wrapper, but a write to either must count for both."""
    if type(view._storage) is WrapperStorage is type(parent._storage):
        view._storage = parent._storage
    view._counts_writes = parent._counts_writes


def _link(view: Tensor, parent: Tensor) -> bool:
    """Give a view its base, and say whether it needs a history."""
    if active:
        share_counter(view, parent)
    storage, base, view._counts_writes = parent._storage, parent._base, parent._counts_writes
    needs_history = parent._history is not None or (base is not None and base._history is not None)
    if view is parent or (storage.inference and not needs_history and not versions.has_counter(parent)):
        return False
    is_recorded = needs_history and mode.enabled
    is_cut_off = needs_history and (not is_recorded or (base is not None and graph.is_cut_off(parent)))
    view._base, view._viewed_at = parent if base is None else base, None if is_cut_off else storage.version
    return is_recorded


def _declare(names: tuple[str, ...], backward: Function, **rules: Any) -> Any:
    return inline_primitive(*names, backward=backward, aliases=True, **{"forward": forward.linear, **rules})


def view_primitive(*names: str, adjoint: Function, node: str = "", **rules: Any) -> Callable[[Function], Any]:
    """`adjoint(gradient, parent's layout, *args)` is the parent's gradient."""
    label = graph.label(node or names[0].partition(".")[0])

    def backward(view: Tensor, parent: Tensor, *args: Any) -> None:
        if _link(view, parent):
            record_view(view, label, parent, adjoint, (parent._layout, *args))

    return _declare(names, backward, **rules)


def strided_primitive(name: str, adjoint: Function, **rules: Any) -> Callable[[Function], Any]:
    """For a view whose `adjoint(gradient, view's window, parent's window)` needs the offsets too."""

    def backward(view: Tensor, parent: Tensor, *args: Any) -> None:
        if _link(view, parent):
            record_view(view, graph.label(name), parent, adjoint, (window_of(view), window_of(parent)))

    return _declare((name,), backward, **rules)


def parts_primitive(name: str, join: Function, **rules: Any) -> Callable[[Function], Any]:
    """`join(gradients, layouts, *args)` is the parent's gradient. A part that was not used has None for its own."""
    label = graph.label(name.partition(".")[0])

    def backward(parts: Sequence[Tensor], parent: Tensor, *args: Any) -> None:
        if sum([_link(part, parent) for part in parts]):
            record_parts(parts, label, parent, join, *args)

    return _declare((name,), backward, **rules)


def subset_primitive(name: str, **rules: Any) -> Callable[[Function], Any]:
    """For a view that takes some elements, once each. ATen has a backward op for it, which adds the zeros."""

    def declare(view: Function) -> Any:
        @primitive(f"{name.partition('.')[0]}_backward", composed=True)
        def in_zeros(gradient: Tensor, shape: Any, *args: Any, **kwargs: Any) -> Tensor:
            whole = gradient.new_zeros(shape)
            view(whole, *args, **kwargs).copy_(gradient)
            return whole

        def adjoint(gradient: Tensor, parent: Layout, *args: Any) -> Any:
            if mode.enabled or active:
                return in_zeros(gradient, parent.shape, *args)
            whole = memory_formats.like(parent, parent.dtype, parent.device)
            return Patch(whole, lambda total: add_into(view(total, *args), gradient))

        return view_primitive(name, adjoint=adjoint, **rules)(view)

    return declare
