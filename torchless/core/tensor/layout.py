"""Shapes and strides. All that is known of a tensor without its values is one interned `Layout`."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex

from torchless.core.tensor import devices
from torchless.core.tensor.dtypes import dtype as DType
from torchless.core.tensor.shape_caches import charge, shape_cache

Shape = tuple[int, ...]
CACHE_ENTRIES = 1 << 15  # in a cache whose entries are too costly to be emptied with the shape caches
_ENTRIES_PER_LAYOUT = 2  # its size, among those of the shape caches
SEQUENCES = tuple, list  # `isinstance` is slower with a union


class Size(tuple[int, ...]):
    __module__ = "torch"
    __slots__ = ()

    def __new__(cls, sizes: Iterable[Any] = ()) -> Size:
        return sizes if type(sizes) is cls else tuple.__new__(cls, map(operator.index, sizes))

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return tuple.__new__(Size, found) if type(index) is slice else found

    def __add__(self, other: Any) -> Size:
        return Size(tuple.__add__(self, other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Size:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> Size:
        return Size(tuple.__mul__(self, count))

    __rmul__ = __mul__

    def numel(self) -> int:
        return math.prod(self)

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (tuple(self),)


class Layout:
    """Made by `strided` and `packed`, so that caches can key on its identity. Two may still be equal."""

    __slots__ = (
        "__weakref__",
        "backend",
        "contiguous",
        "dense",
        "device",
        "dtype",
        "free_list",
        "math_bits",
        "nbytes",
        "numel",
        "rank",
        "shape",
        "size",
        "span",
        "strides",
    )

    def __init__(self, shape: Shape, strides: Shape, dtype: DType, device: devices.device, math_bits: int = 0) -> None:
        self.size = tuple.__new__(Size, map(operator.index, shape))
        self.shape = tuple(self.size)
        self.rank = len(self.shape)
        self.strides = tuple(map(operator.index, strides))
        self.dtype = dtype
        self.device = device
        self.math_bits = math_bits
        self.backend = devices.backend(device)
        self.numel = math.prod(self.shape)
        last, step, contiguous = 0, 1, True
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            last += (size - 1) * stride
            contiguous = contiguous and (size == 1 or stride == step)
            step *= size
        self.span = last + 1 if self.numel else 0  # the number of elements from the first to the last in memory
        self.nbytes = self.span * dtype.itemsize
        self.free_list: Any = self.backend.memory.free_list(self.nbytes) if self.backend else ()
        self.contiguous = contiguous or not self.numel
        self.dense = self.contiguous or (self.span == self.numel and self.is_packed(self.order()))

    @property
    def plain(self) -> Layout:
        """Without its conjugate and negative bits."""
        return strided(self.shape, self.strides, self.dtype, self.device) if self.math_bits else self

    def restrided(self, shape: Iterable[int], strides: Iterable[int]) -> Layout:
        """The layout of another view of the same values."""
        return strided(tuple(shape), tuple(strides), self.dtype, self.device, self.math_bits)

    def order(self) -> list[int]:
        """The dimensions from outermost in memory to innermost."""
        return sorted(range(len(self.shape)), key=lambda dim: (-self.strides[dim], -self.shape[dim]))

    def is_packed(self, order: Sequence[int]) -> bool:
        dims = zip(self.shape, self.strides, packed_strides(self.shape, order), strict=True)
        return not self.numel or all(size == 1 or stride == expected for size, stride, expected in dims)

    def may_overlap(self) -> bool:
        """Whether two elements might share memory."""
        reach = 0
        for dim in reversed(self.order()):
            if self.shape[dim] > 1 and self.strides[dim] <= reach:
                return self.numel > 0
            reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    def repeats(self) -> bool:
        """Whether a dimension has stride 0, as after `expand`."""
        return any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True))


_alive: dict[tuple[Any, ...], weakref.ref[Layout]] = {}


@shape_cache
def strided(shape: Shape, strides: Shape, dtype: DType, device: devices.device, math_bits: int = 0) -> Layout:
    """A layout that is in use keeps its identity when the caches are emptied."""
    key = shape, strides, dtype, device, math_bits
    if (known := _alive.get(key)) is None or (layout := known()) is None:
        layout = Layout(*key)
        _alive[key] = weakref.ref(layout, functools.partial(_alive.pop, key))  # Python here would swallow Ctrl-C
        charge(_ENTRIES_PER_LAYOUT)
    return layout


@shape_cache
def packed(shape: Shape, dtype: DType, device: devices.device, order: Shape | None = None) -> Layout:
    """A layout without gaps, with its dimensions in `order` in memory."""
    if any(size < 0 for size in shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    return strided(shape, packed_strides(shape, range(len(shape)) if order is None else order), dtype, device)


@shape_cache
def by_columns_layout(shape: Shape, dtype: DType, device: devices.device) -> Layout:
    """For matrices that are each stored by columns."""
    return packed(shape, dtype, device, (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2))


def packed_strides(shape: Shape, order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b ({size}) at "
                    f"non-singleton dimension {dim}"
                )
    return tuple(result)


@shape_cache
def expanded(layout: Layout, shape: Shape) -> Layout:
    if layout.shape == shape:
        return layout
    added = len(shape) - len(layout.shape)
    if added < 0:
        raise RuntimeError(
            f"the number of sizes provided ({len(shape)}) must be at least the number of dimensions "
            f"({len(layout.shape)})"
        )
    sizes, strides = list(shape), [0] * len(shape)
    for dim in reversed(range(len(shape))):
        length = layout.shape[dim - added] if dim >= added else 1
        if sizes[dim] == -1 and dim >= added:
            sizes[dim] = length
        if sizes[dim] == length:
            following = sizes[dim + 1] * strides[dim + 1] if dim + 1 < len(shape) else int(bool(layout.shape))
            strides[dim] = layout.strides[dim - added] if dim >= added else following
        elif length != 1 or sizes[dim] < 0:
            raise RuntimeError(
                f"The expanded size of the tensor ({sizes[dim]}) must match the existing size ({length}) at "
                f"non-singleton dimension {dim}.  Target sizes: {list(shape)}.  Tensor sizes: {list(layout.shape)}"
            )
    return layout.restrided(sizes, strides)


def result_order(operands: Sequence[Layout]) -> Shape | None:
    """The memory order of an elementwise result. For each pair of dimensions, the first operand to order it decides."""
    if all(operand.contiguous for operand in operands):
        return None
    shape = operands[0].shape

    def belongs_inside(dim: int, other: int) -> bool | None:
        for operand in operands:
            mine, theirs = operand.strides[dim], operand.strides[other]
            if mine and theirs and (mine != theirs or shape[other] > shape[dim]):
                return mine <= theirs
        return None

    inner_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        at = start
        for before in reversed(range(start)):
            verdict = belongs_inside(inner_first[at], inner_first[before])
            if verdict is False:
                break
            if verdict:
                inner_first[at], inner_first[before], at = inner_first[before], inner_first[at], before
    return tuple(reversed(inner_first))


def merge_dims(shape: Shape, strides: Sequence[Shape], order: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """Take dimensions in `order`, dropping those of size 1 and joining neighbours that every operand steps
    through evenly.
    """
    sizes: list[int] = []
    innermost: list[int] = []  # of the dimensions that make each size, and whose strides it takes
    for dim in order:
        if shape[dim] == 1:
            continue
        pairs = ((steps[innermost[-1]], steps[dim]) for steps in strides)
        if sizes and all(outer == inner * shape[dim] and (outer or not inner) for outer, inner in pairs):
            sizes[-1], innermost[-1] = sizes[-1] * shape[dim], dim
        else:
            sizes.append(shape[dim])
            innermost.append(dim)
    return sizes, [[steps[dim] for dim in innermost] for steps in strides]


def image_pieces(images: int, rows: int, per_row: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Whole images, or rows of one image, that take about `limit` values at `per_row` each."""
    fitting = max(limit // max(per_row, 1), 1)
    if fitting >= rows:
        step = -(-images // -(-images // (fitting // rows)))
        return ((slice(start, start + step), slice(0, rows)) for start in range(0, images, step))
    step = -(-rows // -(-rows // fitting))
    bands = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    return ((slice(image, image + 1), band) for image in range(images) for band in bands)


def wrap_dim(dim: Any, rank: int) -> int:
    """A dimension as a position from 0. A tensor without dimensions accepts 0 and -1."""
    dim, rank = operator.index(dim), rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return int(dim % rank)


def wrap_dims(dims: Any, rank: int) -> Shape:
    """One dimension or several, none of them twice."""
    wrapped = tuple(wrap_dim(dim, rank) for dim in (dims if isinstance(dims, tuple | list | range) else (dims,)))
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"dim {max(wrapped, key=wrapped.count)} appears multiple times in the list of dims")
    return wrapped


def sizes_of(arguments: Sequence[Any]) -> Shape:
    """Sizes given as `f(2, 3)` or as `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], SEQUENCES):
        arguments = arguments[0]
    return tuple(map(operator.index, arguments))
