"""Lets several threads compile at once.

llvmlite holds one lock during every call. LLVM needs none while each thread has its own context and target machine, so
the two calls that take long go around it. If a release of llvmlite declares them differently, they keep the lock.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any


@functools.cache
def _unlocked(name: str, *parameters: Any) -> Any:
    from llvmlite.binding import ffi

    function = getattr(getattr(ffi.lib, "_lib", None), f"LLVMPY_{name}", None)
    declared = tuple(getattr(ffi, each, None) if isinstance(each, str) else each for each in parameters)
    return function if function is not None and tuple(function.argtypes or ()) == declared else None


def run_passes(passes: Any, module: Any, builder: Any) -> None:
    run = _unlocked("RunNewModulePassManager", "LLVMModulePassManagerRef", "LLVMModuleRef", "LLVMPassBuilderRef")
    run(passes, module, builder) if run else passes.run(module, builder)


def emit_object(machine: Any, module: Any) -> bytes:
    from llvmlite.binding import ffi

    parameters = "LLVMTargetMachineRef", "LLVMModuleRef", ctypes.c_int, ctypes.POINTER(ctypes.c_char_p)
    if (emit := _unlocked("TargetMachineEmitToMemory", *parameters)) is None:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
