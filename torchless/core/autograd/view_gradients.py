"""The history of views, and of writes through them. After a write, a view's gradient follows from its strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.autograd import graph
from torchless.core.dispatch.operators import aten_overloads
from torchless.core.dispatch.state import active, intercepts
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled
from torchless.core.tensor import Tensor, math_bits, uninitialised
from torchless.core.tensor.layout import Layout, strided

Window = tuple[Layout, int]  # a layout and an offset


def window_of(tensor: Tensor) -> Window:
    return tensor._layout, tensor._offset


def record_view(view: Tensor, label: str, parent: Tensor, adjoint: Callable[..., Any], saved: tuple[Any, ...]) -> None:
    """`adjoint(gradient, *saved)` is the parent's gradient, and takes no other tensor. The view has its `_base`."""
    if view._layout.dtype._kind in "fc":
        _set_history(view, graph.Rules(label, (graph.edge_to(parent),), adjoint, saved), 0)


def _set_history(view: Tensor, node: graph.Node, output: int) -> None:
    history = graph.set_history(view, node, output)
    if view._base is not None and view._base._history is not None:
        history.base_node = view._base._history.node


def record_parts(parts: Sequence[Tensor], label: str, parent: Tensor, join: Callable[..., Tensor], *args: Any) -> None:
    """For views that make up their parent. `join(gradients, layouts, *args)` puts their gradients together."""
    node = graph.Rules(label, (graph.edge_to(parent),), _joined, (join, tuple([part._layout for part in parts]), *args))
    node.outputs, node.form = len(parts), graph.SHARED
    for output, part in enumerate(parts):
        _set_history(part, node, output)


def _joined(gradients: list[Tensor | None], wanted: Any, join: Callable[..., Tensor], *args: Any) -> list[Tensor]:
    return [join(gradients, *args)]


def _record_by_strides(view: Tensor, base: Tensor) -> None:
    record_view(view, graph.label("AsStrided"), base, to_parent, (window_of(view), window_of(base)))


graph.History.renew_view = staticmethod(_record_by_strides)


def require_overwritable(target: Tensor) -> None:
    if graph.is_cut_off(target) and graph.requires_grad(target):
        raise RuntimeError(
            "A view was created in no_grad mode and is being modified inplace with grad mode enabled. Make the view "
            "and write to it both inside the no_grad block, or both outside it."
        )
    for tensor, what in ((target, "a leaf Variable"), (target._base, "a view of a leaf Variable")):
        if tensor is None or (history := tensor._history) is None:
            continue
        if history.node is None:
            raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")
        if history.output in history.node.borrowed_outputs:
            raise RuntimeError(
                f"Output {history.output} of {history.node.label} is a view and is being modified inplace, which "
                "would bypass the custom backward. Clone it first."
            )


def record_write(target: Tensor, source: Any) -> None:
    """`target` now holds the values of `source`."""
    if (base := target._base) is None:
        graph.record(target, "Copy", (target, _zeros), (source, graph.unchanged))
    else:
        inner, outer = window_of(target), window_of(base)
        graph.record(base, "CopySlices", (base, _to_old_base, inner, outer), (source, to_parent, outer, inner))


def _zeros(gradient: Tensor) -> Tensor:
    return gradient.new_zeros(gradient.shape)


def _to_old_base(gradient: Tensor, inner: Window, outer: Window) -> Tensor:
    region = _Region(gradient, inner, outer)
    region.view(outer).copy_(gradient)
    region.view(inner).zero_()
    return region.view(outer)


class Patch:
    """A gradient that is zero outside some elements. Those of a tensor's slices are summed into one buffer."""

    __slots__ = ("add_to", "whole")
    is_sparse = False

    def __init__(self, whole: Layout, add_to: Callable[[Tensor], object]) -> None:
        self.whole, self.add_to = whole, add_to

    def added_to(self, total: Tensor | None, may_overwrite: bool) -> Tensor:
        if total is None:
            total = filled(0, self.whole)
        elif not may_overwrite:
            total = total.to_dense() if total.is_sparse else total
            total = uninitialised(self.whole).copy_(total)
        self.add_to(total)
        return total


def _as_dtype(flat: Tensor, layout: Layout) -> Tensor:
    """A run of real values, as values of the layout's dtype."""
    return aten_overloads("view_as_complex")[0](flat.view(-1, 2)) if layout.dtype.is_complex else flat


def same_view(other: Tensor, view: Tensor, base: Tensor) -> Tensor:
    """What `view` is to `base`, of another tensor with the strides and bits of `base`."""
    start, origin = (each._offset * each.dtype.itemsize for each in (view, base))
    flat = math_bits.toggled(other, base._layout.math_bits).as_strided((base._layout.span,), (1,))
    if view.dtype is not base.dtype:
        flat = aten_overloads("view_as_real")[0](flat) if base.is_complex() else _as_dtype(flat, view._layout)
    window = flat.as_strided(view.shape, view.stride(), flat._offset + (start - origin) // view.dtype.itemsize)
    return math_bits.toggled(window, view._layout.math_bits)


class _Region:
    """Zeros standing for the part of a storage that two windows cover, counted in real values."""

    def __init__(self, like: Tensor, *windows: Window) -> None:
        real = windows[0][0].dtype.to_real()
        pair = 1 + any(layout.dtype.is_complex for layout, _ in windows)
        unit = real.itemsize
        extents = [(offset * window.dtype.itemsize // unit, window.nbytes // unit) for window, offset in windows]
        self.start = min(start for start, _ in extents) // pair * pair
        count = max(start + length for start, length in extents) - self.start
        self.flat = like.new_zeros(count + count % pair, dtype=real)

    def view(self, window: Window) -> Tensor:
        layout, offset = window
        start = self.start // 2 if layout.dtype.is_complex else self.start
        return _as_dtype(self.flat, layout).as_strided(layout.shape, layout.strides, offset - start)

    def add(self, window: Window, values: Tensor) -> None:
        """Sum `values` into a window whose elements may share memory."""
        layout, offset = window
        if not layout.may_overlap():
            self.view(window).copy_(values)
            return
        flat = self.view((strided((layout.span,), (1,), layout.dtype, layout.device), offset))
        index = aten_overloads("arange")[0](layout.span, device=layout.device).as_strided(layout.shape, layout.strides)
        flat.index_add_(0, index.reshape(-1), values.reshape(-1))


def _without_repeats(layout: Layout) -> tuple[Layout, list[int]]:
    steps = zip(layout.shape, layout.strides, strict=True)
    dims = [dim for dim, (size, stride) in enumerate(steps) if size > 1 and not stride]
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(layout.shape))
    return strided(shape, layout.strides, layout.dtype, layout.device), dims


def to_parent(gradient: Tensor, view: Window, parent: Window) -> Tensor:
    """The gradient of one window on a storage, given that of another."""
    if not view[0].numel or not parent[0].numel:
        return gradient.new_zeros(parent[0].shape, dtype=parent[0].dtype)
    if view[0].math_bits or parent[0].math_bits:  # each bit is its own adjoint
        of_memory = math_bits.resolved(math_bits.toggled(gradient, view[0].math_bits))
        found = to_parent(of_memory, (view[0].plain, view[1]), (parent[0].plain, parent[1]))
        return math_bits.toggled(found, parent[0].math_bits)
    (layout, summed), (outer, _) = _without_repeats(view[0]), _without_repeats(parent[0])
    gradient = gradient.sum(summed, keepdim=True) if summed else gradient
    coincide = (layout.span, layout.dtype, view[1]) == (outer.span, outer.dtype, parent[1])
    if coincide and layout.dense and outer.dense and not (active and intercepts(gradient)):
        if (seen := fusion.seen_through(outer, 0, layout, gradient._layout)) is None or gradient._layout.may_overlap():
            gradient, seen = gradient.new_empty_strided(layout.shape, layout.strides).copy_(gradient), (outer, 0)
        result = gradient.as_strided(seen[0].shape, seen[0].strides)
    else:
        region = _Region(gradient, (layout, view[1]), (outer, parent[1]))
        region.add((layout, view[1]), gradient)
        result = region.view((outer, parent[1]))
        if outer.may_overlap():  # elements that share memory share its gradient
            counts = _Region(gradient, (outer, parent[1]))
            counts.add((outer, parent[1]), result.new_ones(outer.shape))
            result = result / counts.view((outer, parent[1]))
    if outer.numel == parent[0].numel:
        return result
    return (result / (parent[0].numel // outer.numel)).expand(parent[0].shape)
