"""Spreads a kernel's work over a GPU's threads. `mappings.kernel.GpuKernel` describes what it adds for mappings."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops

from torchless.engine.codegen.builder import Builder, Index, Memory

TEAM_SIZE = -1  # the position of a size that the device supplies
_WARP = 32


class GpuBuilder(Builder):
    """One thread an item, or one work group a team."""

    on_gpu = True
    largest_team = 256
    _LANES = 128
    thread: UOp
    _team_size: UOp | None = None

    def _carrier(self, letter: str) -> DType:
        return dtypes.int32 if letter == "f" else dtypes.int64  # tinygrad's launchers pass integers only

    def _parameters(self, sizes: list[UOp]) -> list[UOp]:
        return [*sorted(self._arguments, key=lambda argument: argument.addrspace is AddrSpace.ALU), *sizes]

    def _thread_index(self, name: str, count: int) -> UOp:
        index = self._code.emit(Ops.SPECIAL, self.settle(count, dtypes.int32), arg=name)
        return self.settle(index.cast(self.index_dtype))

    def _start(self, lanes: int) -> UOp:
        self._lanes, self.thread = lanes, self._thread_index("lidx0", lanes)
        return self._thread_index("gidx0", dtypes.int32.max)

    @contextlib.contextmanager
    def _each_item(self, count: UOp) -> Iterator[UOp]:
        self._items = self._formula((count + self._LANES - 1) // self._LANES)
        item = self.settle(self._start(self._LANES) * self._LANES + self.thread)
        with self.when(item < count):
            yield item

    @contextlib.contextmanager
    def groups(self, shape: Sequence[Index], threads: int) -> Iterator[tuple[UOp, ...]]:
        self._count_items(shape)
        yield self.unravel(self._start(threads), shape)

    def group_memory(self, dtype: DType, count: int) -> Memory:
        return self._allocate(dtype, count, AddrSpace.LOCAL)

    def barrier(self) -> None:
        self._code.emit(Ops.BARRIER)

    def unrolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        return self.loop(count)

    @contextlib.contextmanager
    def teams(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        with self.groups(shape, self.largest_team) as index:
            self._lanes, self._team_size = 0, self.size(TEAM_SIZE)
            yield index

    @contextlib.contextmanager
    def shared(self, shape: Sequence[Index]) -> Iterator[tuple[UOp, ...]]:
        (*outer, last), members = shape, self._team_size
        assert members is not None
        steps = self.settle((last - self.thread + members - 1).alu(Ops.CDIV, members))
        with self.loops(outer) as index, self.loop(steps) as step:
            yield (*index, step * members + self.thread)

    def team_fold(self, kind: str, dtype: DType, shape: Sequence[Index], term: Callable[..., UOp]) -> UOp:
        assert self._team_size is not None
        parts = self.group_memory(dtypes.uint8 if dtype == dtypes.bool else dtype, self.largest_team)
        parts[self.thread] = self._fold(kind, dtype, self.shared(shape), term)
        self.barrier()
        with self.when(self.thread < _WARP):
            warps = self._team_size // _WARP
            parts[self.thread] = self.fold(kind, dtype, [warps], lambda warp: parts[warp * _WARP + self.thread])
        self.barrier()
        return self.fold(kind, dtype, [_WARP], parts.__getitem__)

    def leader(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._team_size is None else self.when(self.thread.eq(0))
