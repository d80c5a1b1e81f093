"""Gradients through views and through writes. They follow from strides alone, so no view op has a rule of its own."""

from typing import Any, NamedTuple

from torchless.core.autograd import graph
from torchless.core.lazy import fusion
from torchless.core.primitives.pointwise import copied, filled, positions
from torchless.core.tensor import Tensor, uninitialised, wrap
from torchless.core.tensor.layout import Layout, packed, strided

Window = tuple[Layout, int]  # a layout and an offset


def view_of(parent: Tensor, layout: Layout, offset: int, *call: Any) -> Tensor:
    """Every view op ends here. `call` is the op and its other arguments, for where strides do not tell enough."""
    view = wrap(parent._storage, layout, offset)
    view._counts_writes = parent._counts_writes
    base = parent._base
    if parent._storage.tracked and graph.requires_grad(parent):
        if graph.mode.enabled and layout.dtype._kind in "fc":
            view._base = parent if base is None else base
            record_view(view, parent, call)
    else:
        view._base = parent if base is None else base
    return view


def record_view(view: Tensor, parent: Tensor, call: tuple[Any, ...] = ()) -> None:
    inner, outer, own = view, parent, parent._layout
    if call and not own.dense and own.may_overlap():
        # Elements that share memory each have a gradient of their own, so take the view again where none share.
        outer = uninitialised(packed(own.shape, own.dtype, own.device))
        inner = call[0](outer, *call[1:])
    windows = (inner._layout, inner._offset), (outer._layout, outer._offset)
    enabled, graph.mode.enabled = graph.mode.enabled, True
    try:
        graph.record(view, call[0].__name__ if call else "as_strided", (parent, _from_view, *windows))
    finally:
        graph.mode.enabled = enabled
    if view._history is not None and view._base is not None and view._base._history is not None:
        view._history.base_node = view._base._history.node


def require_overwritable(target: Tensor) -> None:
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


def record_write(target: Tensor, source: Tensor) -> None:
    """`target` now holds the values of `source`."""
    if (base := target._base) is None:
        graph.record(
            target,
            "Copy",
            (target, lambda gradient: gradient.new_zeros(gradient.shape)),
            (source, lambda gradient: gradient),
        )
        return
    inner, outer = (target._layout, target._offset), (base._layout, base._offset)

    def to_old_base(gradient: Tensor) -> Tensor:
        region = _Region(inner, outer)
        region.view(outer).copy_(gradient)
        region.view(inner).zero_()
        return region.view(outer)

    graph.record(base, "CopySlices", (base, to_old_base), (source, _to_parent, outer, inner))


class Patch(NamedTuple):
    """A gradient that is zero outside one window. Those of a tensor's slices are summed into one buffer."""

    values: Tensor
    window: Window
    whole: Layout

    def added_to(self, total: Tensor | None, may_overwrite: bool) -> Tensor:
        if total is None:
            total = filled(0, self.whole)
        elif not may_overwrite:
            total = copied(total, self.whole)
        wrap(total._storage, *self.window).add_(self.values)
        return total


def _from_view(gradient: Tensor, view: Window, parent: Window) -> Tensor | Patch:
    (inner, start), (outer, origin) = view, parent
    inside = origin <= start and start + inner.span <= origin + outer.span and 0 < inner.numel < outer.numel
    if inside and outer.dense and inner.dtype is outer.dtype and not graph.mode.enabled and not inner.may_overlap():
        return Patch(gradient, (inner, start - origin), outer)
    return _to_parent(gradient, view, parent)


class _Region:
    """Zeros standing for the part of a storage that two windows cover, counted in real values."""

    def __init__(self, *windows: Window) -> None:
        size = windows[0][0].dtype.to_real().itemsize
        extents = [(offset * layout.dtype.itemsize // size, layout.nbytes // size) for layout, offset in windows]
        self.start = min(start for start, _ in extents) // 2 * 2  # a complex value starts at an even position
        count = max(start + length for start, length in extents) - self.start
        self.flat = filled(0, packed((count,), windows[0][0].dtype.to_real(), windows[0][0].device))

    def view(self, window: Window) -> Tensor:
        layout, offset = window
        return view_of(self.flat, layout, offset - (self.start // 2 if layout.dtype.is_complex else self.start))

    def add(self, window: Window, values: Tensor) -> None:
        """Sum `values` into a window whose elements may share memory."""
        layout, offset = window
        if not layout.may_overlap():
            self.view(window).copy_(values)
            return
        flat = self.view((packed((layout.span,), layout.dtype, layout.device), offset))
        index = positions(layout.span, layout.device).as_strided(layout.shape, layout.strides)
        flat.index_add_(0, index.reshape(-1), values.reshape(-1))


def _without_repeats(layout: Layout) -> tuple[Layout, list[int]]:
    dims = [
        dim
        for dim, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True))
        if size > 1 and not stride
    ]
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(layout.shape))
    return strided(shape, layout.strides, layout.dtype, layout.device), dims


def _to_parent(gradient: Tensor, view: Window, parent: Window) -> Tensor:
    """The gradient of one window on a storage, given that of another."""
    if not view[0].numel or not parent[0].numel:
        return gradient.new_zeros(parent[0].shape, dtype=parent[0].dtype)
    (layout, summed), (outer, _) = _without_repeats(view[0]), _without_repeats(parent[0])
    gradient = gradient.sum(summed, keepdim=True) if summed else gradient
    if layout.dense and outer.dense and (layout.span, layout.dtype, view[1]) == (outer.span, outer.dtype, parent[1]):
        if seen := fusion.seen_through(outer, 0, layout, gradient._layout):
            result = view_of(gradient, seen[0], gradient._offset)
        else:
            gradient = copied(gradient, layout)
            result = view_of(gradient, outer, 0)
    else:
        region = _Region((layout, view[1]), (outer, parent[1]))
        region.add((layout, view[1]), gradient)
        result = region.view((outer, parent[1]))
        if outer.may_overlap():  # elements that share memory share its gradient
            counts = _Region((outer, parent[1]))
            counts.add((outer, parent[1]), result.new_ones(outer.shape))
            result = result / counts.view((outer, parent[1]))
    return (
        result
        if outer.numel == parent[0].numel
        else (result / (parent[0].numel // outer.numel)).expand(parent[0].shape)
    )
