"""Turns a recipe, which lists a launch's operands and the deferred work inside them, into a plan that launches it."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchless.core.lazy.staging import staged
from torchless.core.tensor import dtypes
from torchless.core.tensor.layout import Layout, merge_dims
from torchless.core.tensor.shape_caches import charge
from torchless.core.tensor.storage import Step
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.codegen.builder import Builder
from torchless.engine.runtime.device import Device, Launch, OutOfResources
from torchless.mappings.kernels.common.copy_loops import store
from torchless.mappings.kernels.cpu.transposing import store_across
from torchless.mappings.kernels.gpu import transposing
from torchless.mappings.language import runs
from torchless.mappings.language.formats import Format
from torchless.mappings.language.fusable import BY_RUNS, FOR_ANY_SIZE, INTERLEAVING
from torchless.mappings.language.kernel import Index
from torchless.mappings.language.pairs import Value, from_parts, parts

_ENTRIES_PER_PLAN = 6  # its size, among those of the shape caches
_SHORTEST_CROSSED, _FEWEST_CROSSED = 8, 1 << 16  # from which transposing in registers earns back its compilation
# A GPU's thread would waste half of its run on such a row, and the CPU would not vectorise it.
_SHORT_ROWS, _FEWEST_IN_SHORT_ROWS = (2, 3, 4), 1 << 16


class Positions(NamedTuple):
    """An operand whose values are its own positions in a storage. It takes no memory."""

    layout: Layout


# An entry of a recipe, and the arguments that it adds to each launch:
#   Layout         a tensor in memory                       its handle and offset
#   Positions                                               its offset
#   dtype          a number                                 the number, or its two parts
#   int            a size, fixed by the plan
#   (Step, i, ...) an op on the entries at those positions
Recipe = tuple[Any, ...]


class Request(NamedTuple):
    """The arguments of `build_plan`."""

    kernel: Callable[..., None]
    recipe: Recipe
    arguments: tuple[Any, ...]
    batch: int | None
    work: int | None
    options: tuple[tuple[str, Any], ...]


REQUESTS: weakref.WeakKeyDictionary[Launch, Request] = weakref.WeakKeyDictionary()
"""What each plan was made from, so that recorded launches can be fused."""
WITH_EPILOGUE: weakref.WeakKeyDictionary[Launch, Callable[[Step, Layout, int], Launch | None]]
WITH_EPILOGUE = weakref.WeakKeyDictionary()
"""For a library's plan, which writes only a contiguous result: the plan that instead applies a step to that result,
and stores it in a view with the given layout and offset.
"""


class Stored:
    """`mappings.language.kernel.Array` for a tensor in memory, or for positions."""

    def __init__(
        self, k: Builder, shape: tuple[Index, ...], strides: tuple[Index, ...], format: Format, virtual: bool
    ) -> None:
        self.shape, self.strides, self.format = shape, strides, format
        self._k = k
        self._start = k.number(format.stored) if virtual else None
        self.tensors: Sequence[Any] = [] if virtual else [self]
        if not virtual:
            self.memory: Any = k.buffer(format.stored, format.parts)

    def position(self, index: Sequence[Index]) -> Index:
        position: Any = 0
        for at, stride in zip(index, self.strides, strict=True):
            if not _is(stride, 0) and not _is(at, 0):
                step = at if _is(stride, 1) else at * stride
                position = step if _is(position, 0) else position + step
        return position

    def _places(self, index: Any) -> list[Index]:
        position = self.position(index if isinstance(index, tuple) else (index,))
        return [position] if self.format.parts == 1 else [position * 2, position * 2 + 1]

    def __getitem__(self, index: Any) -> Any:
        k, places = self._k, self._places(index)
        if self._start is not None:
            return k.settle(self._start + places[0])
        return from_parts([k.settle(self.format.decode(self.memory[place], k.native_half)) for place in places])

    def __setitem__(self, index: Any, value: Value) -> None:
        for place, part in zip(self._places(index), parts(self.format.unrounded(self._k, value)), strict=True):
            self.memory[place] = self.format.encode(self._k.settle(part), self._k.native_half)

    def fetch(self, index: tuple[Index, ...]) -> None:
        if self._start is None and _is(self.strides[-1], 1):
            self._k.prefetch(self.memory, self._places(index)[0], far=True)  # type: ignore[attr-defined]

    def along(self, run: runs.Run) -> Callable[[Any], Value]:
        return run.load(self) if self._start is None and run.suits(self) else lambda step: self[run.index(step)]

    def from_tensors(self, k: Any, read: Callable[[Stored], Value]) -> Value:
        return read(self)

    def assign(self, run: runs.Run, values: Callable[[Any], Value]) -> None:
        run.store(self, values)


class Computed:
    """The kernels' `Array` for deferred work. Each step is rounded to its dtype, as if it had been stored."""

    def __init__(self, k: Builder, step: Step, operands: list[Any], shape: tuple[Index, ...]) -> None:
        self.shape, self.format = shape, step.dtype._format
        self._k, self._step, self._operands = k, step, operands

    def __getitem__(self, index: Any) -> Value:
        return self._evaluate(self._k, index, {})

    def fetch(self, index: tuple[Index, ...]) -> None:
        for leaf in self._leaves:
            leaf.fetch(index)

    def along(self, run: runs.Run) -> Callable[[Any], Value]:
        loaded = {id(leaf): leaf.along(run) for leaf in self._leaves}
        return lambda step: self._evaluate(self._k, None, {key: value(step) for key, value in loaded.items()})

    def from_tensors(self, k: Any, read: Callable[[Stored], Value]) -> Value:
        return self._evaluate(k, None, {id(leaf): read(leaf) for leaf in self._leaves})

    @property
    def tensors(self) -> list[Stored]:
        return [tensor for leaf in self._leaves for tensor in leaf.tensors]

    @functools.cached_property
    def _leaves(self) -> list[Stored]:
        found = (operand._leaves if isinstance(operand, Computed) else [operand] for operand in self._operands)
        return list(dict.fromkeys(leaf for leaves in found for leaf in leaves if isinstance(leaf, Stored)))

    def _evaluate(self, k: Builder, index: Any, known: dict[int, Value]) -> Value:
        for operand in self._operands:
            if id(operand) not in known:
                if isinstance(operand, Computed):
                    known[id(operand)] = operand._evaluate(k, index, known)
                else:
                    known[id(operand)] = operand[index] if isinstance(operand, Stored) else operand
        return evaluated(k, self._step, [known[id(operand)] for operand in self._operands])


def evaluated(k: Builder, step: Step, operands: list[Value]) -> Value:
    format = step.dtype._format
    exact = settled(k, format.widen(step.compute(k, operands)))
    if format.parts == 1 and (format, exact) in k.unrounded:
        return exact
    rounded = settled(k, format.round(exact, k.native_half))
    if format.parts == 1:
        k.unrounded[format, rounded] = exact
    return rounded


def settled(k: Builder, value: Value) -> Value:
    return from_parts([k.settle(part) for part in parts(value)])


def _is(value: Index, constant: int) -> bool:
    return isinstance(value, int) and value == constant


class _Sizes:
    """Collects a plan's run-time sizes. What stands for one in a kernel's key is its position, as a string."""

    def __init__(self, keeps_ones: bool, short_rows: tuple[int, ...], short_strides: tuple[int, ...]) -> None:
        self.values: list[int] = []
        self.keeps_ones, self._short_rows, self.short_strides = keeps_ones, short_rows, short_strides

    def add(self, value: int, constants: tuple[int, ...] = ()) -> int | str:
        if value in constants:
            return value
        self.values.append(value)
        return str(len(self.values) - 1)

    def shape(self, shape: Sequence[int], is_innermost: bool = True) -> tuple[int | str, ...]:
        ones, last = (1,) * self.keeps_ones, len(shape) * is_innermost
        return tuple(self.add(size, ones + self._short_rows * (at == last)) for at, size in enumerate(shape, 1))


def _lies_outside(strides: list[tuple[int, ...]], dim: int, other: int) -> bool:
    """By the first operand that has both dimensions."""
    return next((steps[dim] > steps[other] for steps in strides if steps[dim] and steps[other]), False)


def _batch_geometry(layouts: list[Layout], batch: int) -> tuple[list[int], list[list[int]]]:
    """The shared leading dimensions, merged, in the memory order of the first operand that is least broadcast."""
    shape = layouts[0].shape[:batch]
    strides = [layout.strides[:batch] for layout in layouts]
    guide = min(strides, key=lambda steps: sum(size > 1 and not step for size, step in zip(shape, steps, strict=True)))
    order = sorted(range(batch), key=lambda dim: -guide[dim] if guide[dim] else -(1 << 62))
    for dim in [dim for dim in order if shape[dim] > 1 and not guide[dim]]:  # the other operands place these
        outer = [at for at, other in enumerate(order) if shape[other] > 1 and _lies_outside(strides, other, dim)]
        if outer and outer[-1] > order.index(dim):
            order.remove(dim)
            order.insert(outer[-1], dim)
    sizes, merged = merge_dims(shape, strides, order)
    return (sizes, merged) if sizes else ([1], [[0] for _ in layouts])


def _unpacks_bytes(layouts: list[Layout], shape: list[int]) -> bool:
    """Many short rows of packed bytes, whose length is part of a format. Compiled in, it makes each row one vector."""
    is_short = len(shape) > 1 and shape[-1] in (2, 4, 8, 16, 32) and layouts[0].numel >= 1 << 16
    return is_short and any(layout.dtype in (dtypes.uint8, dtypes.int8) for layout in layouts)


def _describe(recipe: Recipe, shapes: Sequence[Any], batch: int | None, sizes: _Sizes) -> list[tuple[Any, ...]]:
    """The recipe as a kernel sees it, with its sizes moved into `sizes`."""
    arrays = (entry for entry in recipe if isinstance(entry, Layout | Positions))
    layouts = [entry.layout if isinstance(entry, Positions) else entry for entry in arrays]
    leading, leading_strides = _batch_geometry(layouts, batch) if batch is not None else ([], [[] for _ in layouts])
    if _unpacks_bytes(layouts, leading):
        shared = (*sizes.shape(leading[:-1], is_innermost=False), leading[-1])
    else:
        shared = sizes.shape(leading, is_innermost=all(len(layout.shape) == batch for layout in layouts))
    geometry = zip(layouts, leading_strides, strict=True)
    described: list[tuple[Any, ...]] = []
    for entry, shape in zip(recipe, shapes, strict=True):
        if isinstance(entry, Layout | Positions):
            layout, strides = next(geometry)
            core_dims = zip(layout.shape[batch:], layout.strides[batch:], strict=True)
            given = [*strides, *(0 if size == 1 else stride for size, stride in core_dims)]
            steps = tuple(
                sizes.add(stride, (0, 1, *sizes.short_strides) if sizes.keeps_ones or at == len(given) else (1,))
                for at, stride in enumerate(given, 1)
            )
            kind = "positions" if isinstance(entry, Positions) else "tensor"
            described.append((kind, layout.dtype, shared + sizes.shape(layout.shape[batch:]), steps))
        elif isinstance(entry, tuple):
            terms = () if shape is None else shared + sizes.shape(shape[batch:])
            described.append(("step", entry[0].key, entry[1:], terms))
        else:
            described.append(("size", sizes.add(entry)) if isinstance(entry, int) else ("number", entry))
    return described


def _crossed_dim(described: Sequence[tuple[Any, ...]], sizes: Sequence[int]) -> int | None:
    """For a large transposing copy: the dimension in which an operand is contiguous, when the result's is last."""
    (*_, shape, strides), *operands = (entry for entry in described if entry[0] == "tensor")
    lengths = [sizes[int(size)] if isinstance(size, str) else size for size in shape]
    if strides[-1] != 1 or lengths[-1] < _SHORTEST_CROSSED or math.prod(lengths) < _FEWEST_CROSSED:
        return None
    found = (steps.index(1) for *_, steps in operands if 1 in steps and isinstance(steps[-1], str))
    return next((dim for dim in found if lengths[dim] >= _SHORTEST_CROSSED), None)


def _suits_shared_tile(gpu: Device, out: tuple[Any, ...], dim: int, sizes: Sequence[int]) -> bool:
    """Not where most of a tile would be empty."""
    _, dtype, shape, _ = out
    lengths = (sizes[int(size)] if isinstance(size, str) else size for size in (shape[dim], shape[-1]))
    return min(lengths) >= 32 and not dtype.is_complex and gpu.most_threads >= transposing.THREADS


def computes(backend: Device, *kinds: dtypes.dtype) -> bool:
    """Whether the device has these dtypes' arithmetic. If not, the CPU does that work for it."""
    return backend.is_host or all(backend.supports(kind._format.opmath) for kind in kinds)


def dtypes_in(recipe: Recipe) -> list[dtypes.dtype]:
    found = (entry[0].dtype if type(entry) is tuple else getattr(entry, "dtype", entry) for entry in recipe)
    return [kind for kind in found if isinstance(kind, dtypes.dtype)]


def _tensor_arguments(recipe: Recipe) -> Iterator[tuple[int, Layout]]:
    at = 0
    for entry in recipe:
        if isinstance(entry, Layout):
            yield at, entry
            at += 2
        elif isinstance(entry, Positions | dtypes.dtype):
            at += entry._format.parts if isinstance(entry, dtypes.dtype) else 1


def build_plan(
    kernel: Callable[..., None],
    recipe: Recipe,
    arguments: tuple[Any, ...],
    batch: int | None,
    work: int | None,
    options: tuple[tuple[str, Any], ...],
    optimises: bool,
    may_tile: bool = True,
) -> Launch:
    """`arguments` has (position in the recipe, shape or None) for each of the kernel's.
    See `fusion.launch` for the rest. Ops call this through `compiler_trials.make_plan`.
    """
    assert not any(isinstance(entry, Layout) and entry.math_bits for entry in recipe), "an operand was not resolved"
    backend = recipe[0].backend if computes(recipe[0].backend, *dtypes_in(recipe)) else host
    busiest = max(entry.numel for entry in recipe if isinstance(entry, Layout))
    is_helped = kernel in INTERLEAVING if backend.is_host else backend.vectorises_loads and kernel in BY_RUNS
    short_rows = _SHORT_ROWS * (is_helped and busiest >= _FEWEST_IN_SHORT_ROWS)
    sizes, shape_at = _Sizes(kernel not in FOR_ANY_SIZE, short_rows, short_rows * backend.is_host), dict(arguments)
    described = _describe(recipe, [shape_at.get(position) for position in range(len(recipe))], batch, sizes)
    positions = [position for position, _ in arguments]
    request = Request(kernel, recipe, arguments, batch, work, options)
    if kernel is store and (dim := _crossed_dim(described, sizes.values)) is not None:
        if backend.is_host:
            kernel, options = store_across, (("dim", dim),)
        elif may_tile and _suits_shared_tile(backend, described[0], dim, sizes.values):
            kernel, options = transposing.store_transposed, (("dim", dim),)

    def write(k: Builder) -> None:
        def bound(terms: Sequence[int | str]) -> tuple[Index, ...]:
            return tuple(k.size(int(term)) if isinstance(term, str) else term for term in terms)

        operands: list[Any] = []
        for entry, (kind, *details) in zip(recipe, described, strict=True):
            if kind == "step":
                inputs = [operands[position] for position in entry[1:]]
                operands.append(Computed(k, entry[0], inputs, bound(details[2])))
            elif kind == "number":
                operands.append(from_parts([k.number(entry._format.opmath) for _ in range(entry._format.parts)]))
            elif kind == "size":
                operands.append(bound(details)[0])
            else:
                dtype, shape, strides = details
                operands.append(Stored(k, bound(shape), bound(strides), dtype._format, kind == "positions"))
        kernel(k, *(operands[position] for position in positions), **dict(options))

    key = f"{kernel.__module__}.{kernel.__qualname__} {options} {positions} {described}"
    largest = max(max(entry.numel, entry.span) for entry in recipe if isinstance(entry, Layout))
    name, wide = kernel.__name__ + "_kernel", largest >= 2**30
    try:
        plan = backend.plan(name, key, write, sizes.values, work or busiest, wide=wide, optimises=optimises)
    except OutOfResources:  # a driver may allow a kernel fewer threads than it does the device
        if kernel is not transposing.store_transposed:
            raise
        return build_plan(*request, optimises=optimises, may_tile=False)
    if backend is not recipe[0].backend:
        plan = staged(plan, list(_tensor_arguments(recipe)))
    REQUESTS[plan] = request
    charge(_ENTRIES_PER_PLAN)
    return plan
