"""The CPU as a device: ordinary memory, kernels compiled by llvmlite, and a pool of threads."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad.device import Buffer

from torchless.engine.backends.cpu import blas, heap_arrays, kernel_queue, native_call
from torchless.engine.backends.cpu.cpu_builder import BLAS_TABLE, GEMMS, HEAP_ROUTINES, CpuBuilder
from torchless.engine.backends.cpu.host_memory import HostBlock, SharedAddress, hold_memory_for, host_block, new_block
from torchless.engine.backends.cpu.native_loop import Call, Loop, Script
from torchless.engine.backends.cpu.threads import ThreadPool
from torchless.engine.backends.cpu.tiering import Optimiser, TieredKernel
from torchless.engine.codegen import llvm
from torchless.engine.codegen.builder import Blueprint, Builder, evaluate
from torchless.engine.environment import using_tinygrad
from torchless.engine.runtime import cache
from torchless.engine.runtime.device import Device, Launch
from torchless.engine.runtime.hardware_report import Report, sharing_host_memory
from torchless.engine.runtime.memory_pool import Block, MemoryPool
from torchless.engine.runtime.records import PACKERS

_IDLE_BYTES = 96 << 20
_WORK_PER_THREAD = 1 << 14  # below this, handing over costs more than it saves


class CpuDevice(Device):
    backend = name = "CPU"
    is_host, fuses_from = True, 3 << 15  # smaller results stay in the cache, where a launch costs less than deferring
    kernel_families, multiplies_halves, scratch_values = ("cpu",), False, 1 << 20

    def __init__(self, tinygrad_name: str = "CPU") -> None:
        super().__init__()
        self.tinygrad_name = tinygrad_name
        self.renderer = llvm.CpuRenderer()
        if tinygrad_name == "CPU":
            self.memory = MemoryPool(new_block, None, _IDLE_BYTES, free_lists=True)
        else:  # a stand-in for a GPU reports its memory, and so counts every block
            self.memory = MemoryPool(new_block, lambda block: None, _IDLE_BYTES)

    @property
    def identity(self) -> str:  # type: ignore[override]
        return llvm.target_identity()

    @property
    def has_blas(self) -> bool:
        return blas.find() is not None

    @property
    def vector_lanes(self) -> int:
        return llvm.vector_lanes()

    def _ask_driver(self) -> Report:
        return sharing_host_memory(self.name)

    def _builder(self, wide: bool) -> Builder:
        return CpuBuilder(llvm.FloatIntrinsicsRenderer())

    def load(self, blueprint: Blueprint) -> int | TieredKernel:
        key = self.cache_key(blueprint.source)
        if optimiser.accepts(blueprint.source) and cache.read(key) is None:
            return TieredKernel(blueprint.source, key, optimiser)
        return self.load_source(blueprint.source)

    def load_source(self, source: str) -> int:
        with using_tinygrad():
            return llvm.load(self.compile(source))

    def bind(self, blueprint: Blueprint, program: Any, sizes: Sequence[int], work: int) -> Launch:
        items = evaluate(blueprint.items, sizes)
        values = [sizes[position] if position >= 0 else _address_for(position) for position in blueprint.sizes]
        if isinstance(program, TieredKernel):
            program, more = program.entry(len(blueprint.arguments) + len(values), work)
            values += more
        fixed = struct.pack(f"{len(values)}q", *values)
        is_short = work < 2 * _WORK_PER_THREAD
        chunks = 0 if is_short else min(max(work // (_WORK_PER_THREAD * 16), 1), 16)
        length = kernel_queue.HEAD.size + 8 * len(blueprint.arguments) + len(fixed)
        record = kernel_queue.HEAD.pack(program, items, chunks, length), blueprint.arguments, fixed
        # Such a BLAS call lowers the process's thread count, which must be restored before the launch returns.
        waits = BLAS_TABLE in blueprint.sizes and (library := blas.find()) and library.holds_threads
        launch = native_call.builtin(host.load_source, pool, *record, native_call.ENDLESS if waits else work, is_short)
        PACKERS[launch] = _loop.packer(*record, work, is_short)
        return launch

    def script(self, calls: Sequence[Call]) -> Script:
        return Script(_loop, calls)

    def load_fixed(
        self, name: str, source: str, buffers: int, groups: Any, lanes: Any
    ) -> Callable[[Sequence[Any]], None]:
        entry, pack = llvm.Entry(self.load_source(source)), struct.Struct("P" * buffers).pack

        def launch(handles: Sequence[Any]) -> None:
            pool.finish()
            entry(pack(*handles), 0, 1)

        return launch

    def borrow(self, buffer: Buffer) -> Block:
        return host_block(np.frombuffer(buffer.as_memoryview(force_zero_copy=True), np.uint8))

    def upload(self, block: Block, data: np.ndarray) -> None:
        block.array[: data.nbytes] = data

    def download(self, data: np.ndarray, block: Block) -> None:
        data[:] = block.array[: data.nbytes]

    def run_on_arrays(self, launch: Launch, arguments: Sequence[Any]) -> None:
        launch(*(SharedAddress(each.ctypes.data) if isinstance(each, np.ndarray) else each for each in arguments))

    def synchronize(self) -> None:
        pool.finish()


@functools.cache
def _address_for(position: int) -> int:
    if position in HEAP_ROUTINES:
        heap_arrays.warm_up()
        return heap_arrays.ROUTINES[HEAP_ROUTINES.index(position)] or 0
    library = blas.find()
    assert library is not None
    if position == BLAS_TABLE:
        return library.table
    return host.load_source(library.source(next(real for real in GEMMS if GEMMS[real] == position)))


host = CpuDevice()
pool = ThreadPool(host.load_source, hold_memory_for)
optimiser = Optimiser(pool)
HostBlock.finish_with = pool.finish_with
_loop = Loop(host.load_source, pool)
