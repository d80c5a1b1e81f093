"""A GPU that tinygrad drives, as a device."""

import copy
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import dtypes
from tinygrad.device import BufferSpec, Compiled, Compiler, TinyELF
from tinygrad.renderer.cstyle import CStyleLanguage
from tinygrad.renderer.llvmir import LLVMRenderer
from tinygrad.uop.ops import Ops

from torchless.engine import hardware
from torchless.engine.builder import Blueprint, Builder, GpuBuilder, evaluate
from torchless.engine.device import Device, Launch
from torchless.engine.memory import Block, MemoryPool
from torchless.engine.statistics import totals
from torchless.errors import DeviceError

_UNPOOLED = BufferSpec(nolru=True)
_STAGED_LIMIT = 256 << 20


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.int32))


def _double_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


_AS_INTEGER = {"q": int, "f": _float_bits, "d": _double_bits}


class _CachedBuild(Compiler):
    """OpenCL builds a program when it loads one; this sends that step through our cache."""

    def __init__(self, device: Device, compiler: Compiler) -> None:
        super().__init__()
        self._device, self._compiler = device, compiler

    def compile(self, src: str) -> bytes:
        return self._device.compile(src, self._compiler.compile)


class GpuDevice(Device):
    is_host = has_blas = False

    def __init__(self, runtime: Compiled) -> None:
        super().__init__()
        self.runtime = runtime
        self.backend = runtime.device.partition(":")[0]
        self.name = getattr(runtime, "device_name", f"{self.backend} {runtime.arch}")
        self.renderer = runtime.renderer
        if not isinstance(self.renderer, CStyleLanguage | LLVMRenderer):
            raise DeviceError(f"{self.backend} has no kernel compiler here; for NVIDIA, install torchless[cuda]")
        driver = getattr(runtime, "driver_version", "")
        self.identity = f"{type(self.renderer).__name__} {self.renderer.target} {self.name} {driver}"
        self.memory = MemoryPool(self._create_block, self._destroy_block, math.inf)
        self._exact_renderer = copy.copy(self.renderer)
        self._exact_renderer.code_for_op = {Ops.FDIV: lambda a, b, dtype: f"({a}/{b})"} | self.renderer.code_for_op
        self._queue = threading.RLock()  # a program object holds its arguments while it is launched
        self._process = os.getpid()
        self._staged = 0
        if hasattr(runtime, "cl_compiler"):
            runtime.cl_compiler = _CachedBuild(self, runtime.cl_compiler)
            self.memory.limit = hardware.report(self).total_memory  # OpenCL would fail only at a buffer's first use

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method instead")

    def _create_block(self, size: int) -> Block:
        self._require_own_process()
        with self._queue:
            return Block(self.runtime.allocator.alloc(size, _UNPOOLED), size)

    def _destroy_block(self, block: Block) -> None:
        self.synchronize()
        self.runtime.allocator.free(block.handle, block.size, _UNPOOLED)

    def _builder(self, wide: bool) -> Builder:
        return GpuBuilder(self._exact_renderer, dtypes.int64 if wide else dtypes.int32)

    def load(self, blueprint: Blueprint) -> Any:
        buffers = [dtypes.uint8] * blueprint.arguments.count("P")
        numbers = [dtypes.int32 if letter == "f" else dtypes.int64 for letter in blueprint.arguments if letter != "P"]
        sizes = [dtypes.int64 if blueprint.wide else dtypes.int32] * len(blueprint.sizes)
        signature = tuple((None, slot, dtype, ()) for slot, dtype in enumerate(buffers + numbers + sizes))
        return self.load_source(blueprint.name, blueprint.source, signature)

    def load_fixed(
        self, name: str, source: str, buffers: int, groups: Any, lanes: Any
    ) -> Callable[[Sequence[Any]], None]:
        program = self.load_source(name, source, tuple((None, slot, dtypes.uint8, ()) for slot in range(buffers)))
        return lambda handles: self.enqueue(program, handles, tuple(groups), lanes and tuple(lanes))

    def load_source(self, name: str, source: str, signature: tuple[Any, ...]) -> Any:
        self._require_own_process()
        binary = source.encode() if hasattr(self.runtime, "cl_compiler") else self.compile(source)
        with self._queue:
            return self.runtime.runtime(TinyELF(binary, name, self.renderer.target, signature))

    def bind(self, blueprint: Blueprint, program: Any, sizes: Sequence[int], work: int) -> Launch:
        groups, lanes = (evaluate(blueprint.items, sizes), 1, 1), (blueprint.lanes, 1, 1)
        fixed = [sizes[position] for position in blueprint.sizes]
        buffers = [position for position, letter in enumerate(blueprint.arguments) if letter == "P"]
        numbers = [
            (position, _AS_INTEGER[letter]) for position, letter in enumerate(blueprint.arguments) if letter != "P"
        ]

        def launch(*arguments: Any) -> None:
            if groups[0]:
                values = (*[convert(arguments[position]) for position, convert in numbers], *fixed)
                self.enqueue(program, [arguments[position] for position in buffers], groups, lanes, values)

        return launch

    def enqueue(
        self, program: Any, handles: Sequence[Any], groups: Any, lanes: Any, values: tuple[int, ...] = ()
    ) -> None:
        self._require_own_process()
        totals.gpu_launches += 1
        with self._queue:
            program(*handles, global_size=groups, local_size=lanes, vals=values)

    def upload(self, block: Block, data: np.ndarray) -> None:
        self._require_own_process()
        with self._queue:
            # OpenCL reads the bytes some time after this returns; the other back ends stage them at once.
            self.runtime.allocator._copyin(block.handle, (data.copy() if self.backend == "CL" else data).data)
            self._staged += data.nbytes
            if self._staged > _STAGED_LIMIT:
                self.synchronize()

    def download(self, data: np.ndarray, block: Block) -> None:
        self._require_own_process()
        totals.read_backs += 1
        with self._queue:
            self.runtime.allocator._copyout(data.data, block.handle)

    def synchronize(self) -> None:
        self._require_own_process()
        with self._queue:
            self.runtime.synchronize()
            self._staged = 0
