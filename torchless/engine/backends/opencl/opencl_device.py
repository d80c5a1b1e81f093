"""tinygrad's OpenCL devices."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad.device import Compiler
from tinygrad.runtime.ops_cl import check, cl

from torchless.engine.backends import hardware
from torchless.engine.backends.common.gpu_device import Dispatch, GpuDevice
from torchless.engine.backends.common.queueing import QueueingDevice, address
from torchless.engine.codegen import llvm
from torchless.engine.runtime.device import Device, Launch

_STAGED_LIMIT = 256 << 20
_NO_WARNINGS = '#ifdef __clang__\n#pragma clang diagnostic ignored "-Weverything"\n#endif\n'  # PoCL prints them

# The state: clSetKernelArg, clEnqueueNDRangeKernel, the queue.
# A record: the kernel, its parameters' widths (bytes, ending in 0), the record's length, 3 global and 3 local sizes.
_SUBMIT = f"""
define {llvm.ABI}i32 @submit(ptr %state, ptr %records, i64 %count) {llvm.ATTRIBUTES} {{
start:
  %driver = load {{ptr, ptr, ptr}}, ptr %state, align 1
  %set = extractvalue {{ptr, ptr, ptr}} %driver, 0
  %enqueue = extractvalue {{ptr, ptr, ptr}} %driver, 1
  %queue = extractvalue {{ptr, ptr, ptr}} %driver, 2
  br label %each
each:
  %record = phi ptr [%records, %start], [%next, %launched]
  %left = phi i64 [%count, %start], [%fewer, %launched]
  %header = load {{ptr, ptr, i64}}, ptr %record, align 1
  %kernel = extractvalue {{ptr, ptr, i64}} %header, 0
  %widths = extractvalue {{ptr, ptr, i64}} %header, 1
  %length = extractvalue {{ptr, ptr, i64}} %header, 2
  br label %parameter
parameter:
  %slot = phi i32 [0, %each], [%next_slot, %pass]
  %end = phi i64 [72, %each], [%next_end, %pass]
  %width_at = getelementptr i8, ptr %widths, i32 %slot
  %narrow = load i8, ptr %width_at
  %width = zext i8 %narrow to i64
  %complete = icmp eq i64 %width, 0
  br i1 %complete, label %launch, label %pass
pass:
  %slack = sub i64 %width, 1
  %past = add i64 %end, %slack
  %mask = sub i64 0, %width
  %offset = and i64 %past, %mask
  %value = getelementptr i8, ptr %record, i64 %offset
  %passed = call {llvm.ABI}i32 %set(ptr %kernel, i32 %slot, i64 %width, ptr %value)
  %next_slot = add i32 %slot, 1
  %next_end = add i64 %offset, %width
  %accepted = icmp eq i32 %passed, 0
  br i1 %accepted, label %parameter, label %done
launch:
  %global = getelementptr i8, ptr %record, i64 24
  %local = getelementptr i8, ptr %record, i64 48
  %queued = call {llvm.ABI}i32 %enqueue(ptr %queue, ptr %kernel, i32 3, ptr null, ptr %global, ptr %local,
                                        i32 0, ptr null, ptr null)
  %sound = icmp eq i32 %queued, 0
  br i1 %sound, label %launched, label %done
launched:
  %next = getelementptr i8, ptr %record, i64 %length
  %fewer = sub i64 %left, 1
  %more = icmp sgt i64 %fewer, 0
  br i1 %more, label %each, label %done
done:
  %status = phi i32 [%passed, %pass], [%queued, %launch], [0, %launched]
  ret i32 %status
}}
"""
_HEADER = struct.Struct("PPq3q3q")


class _CachedBuild(Compiler):
    """OpenCL builds a program when it loads one; this sends that step through our cache."""

    def __init__(self, device: Device, compiler: Compiler) -> None:
        super().__init__()
        self._device, self._compiler = device, compiler

    def compile(self, src: str) -> bytes:
        return self._device.compile(src, lambda source: self._compiler.compile(_NO_WARNINGS + source))


class OpenClDevice(QueueingDevice):
    _SUBMIT = _SUBMIT
    _check = staticmethod(check)

    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        runtime.cl_compiler = _CachedBuild(self, runtime.cl_compiler)
        report = hardware.report(self)
        self.memory.limit = report.total_memory  # OpenCL would fail only at a buffer's first use
        self.units = report.multi_processor_count
        self._state = struct.pack(
            "PPP", *map(address, (cl.dll.clSetKernelArg, cl.dll.clEnqueueNDRangeKernel, runtime.queue))
        )
        self._widths: dict[str, ctypes.Array[ctypes.c_char]] = {}
        self._staged = 0

    def _handle(self, opaque: Any) -> int:
        return address(opaque)

    def _write(self, block: Any, data: np.ndarray) -> None:
        super()._write(block, data.copy())  # OpenCL reads the bytes some time after this returns
        self._staged += data.nbytes
        if self._staged > _STAGED_LIMIT:
            self._staged = 0
            self.synchronize()

    def _binary(self, source: str) -> bytes:
        return source.encode()

    def _launcher(self, dispatch: Dispatch) -> Launch:
        """A plan's first launch is tinygrad's own. A driver may compile for its sizes then, so it frees the GIL, and
        tools that watch tinygrad's programs see each of them run.
        """
        native, buffers, is_new = super()._launcher(dispatch), dispatch.letters.count("P"), True

        def with_objects(arguments: Sequence[Any]) -> list[Any]:
            parameters = dispatch.arrange(arguments)
            return [*(ctypes.cast(handle, cl.cl_mem) for handle in parameters[:buffers]), *parameters[buffers:]]

        def launch(*arguments: Any) -> None:
            nonlocal is_new
            if not is_new:
                return native(*arguments)
            self.flush()
            GpuDevice._launcher(self, dispatch._replace(arrange=with_objects))(*arguments)
            is_new = False

        return launch

    def _header(self, dispatch: Dispatch, nbytes: int) -> bytes:
        widths = ctypes.create_string_buffer(bytes(map(struct.calcsize, dispatch.letters)))
        return _HEADER.pack(
            address(dispatch.program.kernel),
            address(self._widths.setdefault(dispatch.letters, widths)),
            _HEADER.size + -(-nbytes // 8) * 8,
            *map(int.__mul__, dispatch.groups, dispatch.lanes),
            *dispatch.lanes,
        )
