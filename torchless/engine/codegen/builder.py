"""Builds a kernel, statement by statement, from a function that loops over run-time sizes.

`mappings.language.kernel` describes the part that mappings use. A subclass for each kind of device divides the work.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, identity_element

from torchless.engine.codegen.lowering import Instructions
from torchless.engine.tinygrad_compat import Scalar

Index = UOp | int
Formula = int | list[Any]  # a number, ["size", position], or [operator, left, right]
_FOLDS = {"sum": Ops.ADD, "product": Ops.MUL, "max": Ops.MAX}
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "ADD": int.__add__,
    "MUL": int.__mul__,
    "FLOORDIV": int.__floordiv__,
    "MAX": max,
}


@dataclass
class Blueprint:
    """All that a launch needs besides the compiled code. It is stored as JSON."""

    name: str
    source: str
    arguments: str  # a letter for each argument of a launch: P for a buffer, q, f or d for a number
    sizes: list[int]  # positions of the plan's sizes that the kernel reads
    items: Formula  # how many independent pieces of work there are
    block_size: int = 1  # threads in a block, unless it is one of `gpu_builder`'s marks
    wide: bool = True  # whether sizes have 64 bits
    shared_bytes: int = 0


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    if formula[0] == "size":
        return sizes[formula[1]]
    return _OPERATORS[formula[0]](evaluate(formula[1], sizes), evaluate(formula[2], sizes))


@functools.cache
def _scalar_parameter(slot: int, dtype: DType, name: str | None) -> UOp:
    plain = UOp.param(slot, dtype, (), vmin_vmax=(0, dtype.max) if name else None, name=name, addrspace=AddrSpace.ALU)
    return Scalar(plain.op, dtype, plain.src, plain.arg, "scalar")  # without a tag, tinygrad would give `plain` back


class Memory:
    """A flat array of one tinygrad dtype: a kernel's argument, or its scratch space."""

    def __init__(self, code: Instructions, buffer: UOp, index_dtype: DType, offset: UOp | None = None) -> None:
        self.dtype = buffer.dtype
        self._code, self._buffer, self._index_dtype, self._offset = code, buffer, index_dtype, offset

    def absolute(self, position: Index) -> UOp:
        """From the start of the buffer, which is aligned."""
        index = self._code.value(position, self._index_dtype if isinstance(position, int) else None)
        return index if self._offset is None else self._code.value(self._offset + index)

    def address(self, position: Index) -> UOp:
        return self._code.emit(Ops.INDEX, self._buffer, self.absolute(position), dtype=self.dtype)

    def address_of_words(self, position: Index, count: int) -> UOp:
        """As a vector of float32, the one type of vector that every renderer has."""
        start, length = self.absolute(position), self._code.value(count, dtypes.int32)
        return self._code.emit(Ops.SHRINK, self._buffer, start, length, dtype=dtypes.float32)

    def __getitem__(self, position: Index) -> UOp:
        return self._code.emit(Ops.LOAD, self.address(position), dtype=self.dtype)

    def __setitem__(self, position: Index, value: UOp | float) -> None:
        stored = self._code.value(value, self.dtype)
        self._code.emit(Ops.STORE, self.address(position), stored)


class Builder(ABC):
    on_gpu: bool
    native_half = vectorises_loads = False
    _instructions = Instructions

    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        self.index_dtype = index_dtype
        self.unrounded: dict[Any, Any] = {}
        self._renderer = renderer
        self._code = self._instructions(renderer, index_dtype)
        self._arguments: list[UOp] = []
        self._letters = ""
        self._sizes: dict[UOp, int] = {}
        self._scratch: list[UOp] = []
        self._loop_ids = itertools.count()
        self._items: Formula = 1
        self._threads = 1

    # Arguments. Buffers and numbers come with each launch, in the order declared; sizes are fixed by the plan.

    def buffer(self, dtype: DType, values_per_item: int = 1) -> Memory:
        """Declare two arguments: a buffer, and the offset in it, in items."""
        buffer = self._argument("P", UOp.param(len(self._arguments), dtype, (1,)))
        offset = self.number(dtypes.int64)
        return Memory(self._code, buffer, self.index_dtype, offset * values_per_item if values_per_item > 1 else offset)

    def number(self, dtype: DType) -> UOp:
        letter = {dtypes.float32: "f", dtypes.float64: "d"}.get(dtype, "q")
        carrier = self._argument(letter, self._scalar(len(self._arguments), self._carrier(letter)))
        converts = dtypes.is_float(carrier.dtype) or letter == "q"
        return self.settle(carrier.cast(dtype) if converts else carrier.bitcast(dtype))

    def size(self, position: int) -> UOp:
        size = self._scalar(1010 + position, self.index_dtype, "size")
        self._sizes[size] = position
        return size

    def _argument(self, letter: str, parameter: UOp) -> UOp:
        self._letters += letter
        self._arguments.append(parameter)
        return self._code.adopt(parameter)

    def _scalar(self, slot: int, dtype: DType, name: str | None = None) -> UOp:
        return self._code.adopt(_scalar_parameter(slot, dtype, name))

    @abstractmethod
    def _carrier(self, letter: str) -> DType:
        """The dtype in which a number reaches the kernel."""

    # Statements.

    def settle(self, value: UOp | float, dtype: DType | None = None) -> UOp:
        return self._code.value(value, dtype)

    def scratch(self, dtype: DType, count: int = 1) -> Memory:
        return self._allocate(dtype, count, AddrSpace.REG)

    def _allocate(self, dtype: DType, count: int, space: AddrSpace) -> Memory:
        self._scratch.append(UOp.placeholder((count,), dtype, len(self._scratch), space))
        return Memory(self._code, self._scratch[-1], self.index_dtype)

    @contextlib.contextmanager
    def loop(self, count: Index) -> Iterator[UOp]:
        if not isinstance(count, int) and count not in self._sizes:
            count = count.maximum(0)
        end = self.settle(count, self.index_dtype)
        counter = self._code.emit(Ops.RANGE, end, arg=(next(self._loop_ids), AxisType.LOOP))
        self._code.open_scope()
        yield counter
        self._code.close_scope()
        self._code.emit(Ops.END, counter, counter)

    def short_loop(self, count: Index) -> contextlib.AbstractContextManager[UOp]:
        return self.loop(count)

    plain_loop = short_loop

    @contextlib.contextmanager
    def loops(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        with contextlib.ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(size)) for size in shape)

    @contextlib.contextmanager
    def when(self, condition: UOp) -> Iterator[None]:
        branch = self._code.emit(Ops.IF, self.settle(condition))
        self._code.open_scope()
        yield
        self._code.close_scope()
        self._code.emit(Ops.ENDIF, branch)

    def fold(self, kind: str, dtype: DType, shape: Sequence[Index], term: Callable[..., UOp]) -> UOp:
        return self._fold(kind, dtype, self.loops(shape), term)

    def _fold(
        self, kind: str, dtype: DType, loops: contextlib.AbstractContextManager[Sequence[UOp]], term: Callable[..., UOp]
    ) -> UOp:
        total = self.scratch(dtype)
        total[0] = dtype.max if kind == "min" else identity_element(_FOLDS[kind], dtype)
        with loops as index:
            value, before = self.settle(term(*index), dtype), total[0]
            if kind == "min":  # tinygrad has no such op
                total[0] = (value < before).where(value, before)
            else:
                total[0] = self._accumulate(_FOLDS[kind], before, value)
        return total[0]

    def _accumulate(self, op: Ops, total: UOp, value: UOp) -> UOp:
        return total.alu(op, value)

    # Dividing the work. A kernel has exactly one of `parallel`, `tiles`, `elements` and `blocks`, outermost.

    @abstractmethod
    def _each_item(self, count: UOp) -> contextlib.AbstractContextManager[UOp]: ...

    @contextlib.contextmanager
    def parallel(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        with self._each_item(self._count_items(shape)) as item:
            yield self.unravel(item, shape)

    @contextlib.contextmanager
    def tiles(self, shape: Sequence[Index], width: Index) -> Iterator[tuple[tuple[UOp, ...], UOp, Index]]:
        *outer, last = shape
        if self.on_gpu:
            with self.parallel(shape) as (*index, start):
                yield tuple(index), start, 1
        else:
            with self.parallel([*outer, (last + width - 1) // width]) as (*index, tile):
                yield tuple(index), tile * width, (last - tile * width).minimum(width)

    @contextlib.contextmanager
    def elements(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        if self.on_gpu or len(shape) < 2:
            with self.tiles(shape, 4096) as (index, start, count), self.loop(count) as step:
                yield (*index, start + step)
            return
        *outer, rows, last = shape
        if isinstance(last, int) and 1 < last <= 4:  # LLVM unrolls such a row, and vectorises across rows
            with self.tiles([*outer, rows], 1024) as (index, start, count), self.loops([count, last]) as (down, step):
                yield (*index, start + down, step)
            return
        # Short rows go together, since finding a piece of work takes divisions.
        height = (256 // (UOp.const(0, self.index_dtype) + last).maximum(1)).maximum(1)
        with self.tiles([*outer, (height + rows - 1) // height, last], 4096) as ((*index, band), start, count):
            first = self.settle(band * height)
            with self.loop((rows - first).minimum(height)) as down, self.loop(count) as step:
                yield (*index, first + down, start + step)

    def blocks(self, shape: Sequence[Index]) -> contextlib.AbstractContextManager[tuple[UOp, ...]]:
        return self.parallel(shape)

    def block_stride(self, shape: Sequence[Index]) -> contextlib.AbstractContextManager[tuple[UOp, ...]]:
        return self.loops(shape)

    def block_reduce(self, kind: str, dtype: DType, shape: Sequence[Index], term: Callable[..., UOp]) -> UOp:
        return self.fold(kind, dtype, shape, term)

    def leader(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _count_items(self, shape: Sequence[Index]) -> UOp:
        count = UOp.const(1, self.index_dtype)
        for size in shape:
            count = count * size
        self._items = self._formula(count)
        return count

    def unravel(self, item: UOp, shape: Sequence[Index]) -> tuple[UOp, ...]:
        index = []
        for size in reversed(shape[1:]):
            divisor = self.settle(size, self.index_dtype)
            index.append(self.settle(item.alu(Ops.CMOD, divisor)))
            item = self.settle(item.alu(Ops.CDIV, divisor))
        return (item, *reversed(index)) if shape else ()

    def _formula(self, node: UOp) -> Formula:
        if node in self._sizes:
            return ["size", self._sizes[node]]
        if node.op is Ops.CONST:
            return int(node.val)
        if node.op is Ops.CAST:
            return self._formula(node.src[0])
        if node.op.name not in _OPERATORS:
            raise NotImplementedError(f"the amount of parallel work must follow from sizes alone, not from {node.op}")
        return [node.op.name, *map(self._formula, node.src)]

    # The result.

    def finish(self, name: str) -> Blueprint:
        body = self._code.body
        read = {source for instruction in body for source in instruction.src}
        sizes = sorted((size for size in self._sizes if size in read), key=self._sizes.__getitem__)
        # A second user for every value stops C renderers from nesting expressions, which reassociates them.
        keep_named = UOp(Ops.NOOP, dtypes.void, tuple(body))
        end = UOp(Ops.SINK, arg=KernelInfo(name))
        source = self._renderer.render([*self._parameters(sizes), *self._scratch, *body, keep_named, end])
        positions = [self._sizes[size] for size in sizes]
        in_shared_memory = [each for each in self._scratch if each.addrspace is AddrSpace.LOCAL]
        shared = sum(each.max_numel() * each.dtype.itemsize for each in in_shared_memory)
        wide = self.index_dtype == dtypes.int64
        return Blueprint(name, source, self._letters, positions, self._items, self._threads, wide, shared)

    @abstractmethod
    def _parameters(self, sizes: list[UOp]) -> list[UOp]:
        """The kernel's parameters, in the order of its launcher."""
