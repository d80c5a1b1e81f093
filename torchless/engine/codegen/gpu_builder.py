"""Divides a kernel's work among a GPU's threads. `mappings.language.gpu_kernel` describes what it adds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops

from torchless.engine.codegen.builder import Builder, Index, Memory

WARP = 32
FOR_BLOCKS, FOR_ITEMS = 0, -1  # a blueprint's `block_size`, where each plan chooses how many threads a block has
_BLOCK_SIZE = -1  # the position of that choice among the sizes


class GpuBuilder(Builder):
    """Gives each item to a thread, or with `blocks` and `grid` to a thread block."""

    on_gpu = True
    largest_block = 256
    item_threads = 128
    atomic_adds: ClassVar[dict[DType, str]] = {}  # the statement for each dtype, of an address and a value
    thread: UOp
    _block_size: UOp | None = None
    _resident_blocks = 0

    def _carrier(self, letter: str) -> DType:
        return dtypes.int32 if letter == "f" else dtypes.int64  # tinygrad's launchers pass integers only

    def _parameters(self, sizes: list[UOp]) -> list[UOp]:
        return [*sorted(self._arguments, key=lambda argument: argument.addrspace is AddrSpace.ALU), *sizes]

    def _thread_index(self, name: str, count: int) -> UOp:
        index = self._code.emit(Ops.SPECIAL, self.settle(count, dtypes.int32), arg=name)
        return self.settle(index.cast(self.index_dtype))

    def _start(self, threads: int) -> UOp:
        self._threads, self.thread = threads, self._thread_index("lidx0", threads)
        return self._thread_index("gidx0", dtypes.int32.max)

    @contextlib.contextmanager
    def _each_item(self, count: UOp) -> Iterator[UOp]:
        item = self.settle(self._start(self.item_threads) * self.size(_BLOCK_SIZE) + self.thread)
        self._threads = FOR_ITEMS
        with self.when(item < count):
            yield item

    @contextlib.contextmanager
    def grid(self, shape: Sequence[Index], threads: int, resident: int = 1) -> Iterator[tuple[UOp, ...]]:
        self._count_items(shape)
        self._resident_blocks = resident
        yield self.unravel(self._start(threads), shape)

    def shared_memory(self, dtype: DType, count: int) -> Memory:
        return self._allocate(dtype, count, AddrSpace.LOCAL)

    def barrier(self) -> None:
        self._code.emit(Ops.BARRIER)

    def unrolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        return self.loop(count)

    def rolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        return self.loop(count)

    def unrolled_fold(self, kind: str, dtype: DType, count: int, term: Callable[[UOp], UOp]) -> UOp:
        @contextlib.contextmanager
        def steps() -> Iterator[list[UOp]]:
            with self.unrolled(count) as step:
                yield [step]

        return self._fold(kind, dtype, steps(), term)

    def unravel(self, item: UOp, shape: Sequence[Index]) -> tuple[UOp, ...]:
        """Unsigned, which spares each division the handling of signs."""
        unsigned, index = dtypes.uint32 if self.index_dtype == dtypes.int32 else dtypes.uint64, []
        for size in reversed(shape[1:]):
            divisor = self.settle(size, self.index_dtype)
            quotient = self.settle(item.cast(unsigned).alu(Ops.CDIV, divisor.cast(unsigned)).cast(self.index_dtype))
            index.append(self.settle(item - quotient * divisor))
            item = quotient
        return (item, *reversed(index)) if shape else ()

    def _text(self, text: str, *sources: UOp, dtype: DType = dtypes.void) -> UOp:
        return self._code.emit(Ops.CUSTOM, *sources, arg=text, dtype=dtype)

    def _elements(self, vector: UOp, count: int) -> list[UOp]:
        return [self._code.emit(Ops.INDEX, vector, self.settle(at, dtypes.int32)) for at in range(count)]

    def load_words(self, memory: Memory, position: Index, count: int) -> list[UOp]:
        vector = self._code.emit(Ops.LOAD, memory.address_of_words(position, count))
        words = self._elements(vector, count) if count > 1 else [vector]
        return [self.settle(word.bitcast(dtypes.uint32)) for word in words]

    def store_words(self, memory: Memory, position: Index, words: Sequence[UOp]) -> None:
        floats = [self.settle(word.bitcast(dtypes.float32)) for word in words]
        vector = self._code.emit(Ops.STACK, *floats) if len(words) > 1 else floats[0]
        self._code.emit(Ops.STORE, memory.address_of_words(position, len(words)), vector)

    def add_atomically(self, memory: Memory, position: Index, value: UOp) -> None:
        self._text(self.atomic_adds[memory.dtype], memory.address(position), self.settle(value, memory.dtype))

    def wmma(
        self, sizes: tuple[int, int, int], threads: int, names: Sequence[str], *fragments: Sequence[UOp]
    ) -> list[UOp]:
        dtype = getattr(dtypes, names[0])

        def operand(value: UOp) -> UOp:  # bfloat16 stays bits, which is how AMD's compilers take it
            return self.settle(value.bitcast(dtype) if dtype == dtypes.half else value)

        a, b = ([*map(operand, fragment)] for fragment in fragments[:2])
        m, n, k = sizes
        return self._wmma(((n, m, k), dtype, self._renderer.target.device, threads, None), a, b, fragments[2])

    def _wmma(self, described: Any, *fragments: Sequence[UOp]) -> list[UOp]:
        vectors = [self._code.emit(Ops.STACK, *map(self.settle, values)) for values in fragments]
        return self._elements(self._code.emit(Ops.WMMA, *vectors, arg=described), len(fragments[2]))

    @contextlib.contextmanager
    def blocks(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        with self.grid(shape, self.largest_block, resident=0) as index:
            self._threads, self._block_size = FOR_BLOCKS, self.size(_BLOCK_SIZE)
            yield index

    @contextlib.contextmanager
    def block_stride(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        (*outer, last), block_size = shape, self._block_size
        assert block_size is not None
        steps = self.settle((last - self.thread + block_size - 1).alu(Ops.CDIV, block_size))
        with self.loops(outer) as index, self.loop(steps) as step:
            yield (*index, step * block_size + self.thread)

    def block_reduce(self, kind: str, dtype: DType, shape: Sequence[Index], term: Callable[..., UOp]) -> UOp:
        assert self._block_size is not None
        partial = self.shared_memory(dtypes.uint8 if dtype == dtypes.bool else dtype, self.largest_block)
        partial[self.thread] = self._fold(kind, dtype, self.block_stride(shape), term)
        self.barrier()
        with self.when(self.thread < WARP):
            warps = self._block_size // WARP
            partial[self.thread] = self.fold(kind, dtype, [warps], lambda warp: partial[warp * WARP + self.thread])
        self.barrier()
        return self.fold(kind, dtype, [WARP], partial.__getitem__)

    def leader(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._block_size is None else self.when(self.thread.eq(0))


class UnrollingBuilder(GpuBuilder):
    """For the dialects of C++ that have `#pragma unroll`."""

    def unrolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        self._text("#pragma unroll")
        return self.loop(count)

    def rolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        self._text("#pragma unroll 1")
        return self.loop(count)
