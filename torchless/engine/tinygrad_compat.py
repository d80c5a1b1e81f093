"""Every private name of tinygrad's that torchless uses, and every patch that it makes. Review it for a new version.

A runtime's module is imported where it is used, since loading one may load its driver.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.device import Buffer, Compiled, Compiler
from tinygrad.renderer import Renderer
from tinygrad.renderer.llvmir import LLVMRenderer
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher

# Values.

_KEEPING_DTYPE = frozenset({Ops.ADD, Ops.MUL, Ops.MAX, Ops.AND, Ops.OR, Ops.XOR, Ops.FLOORDIV, Ops.FLOORMOD})
_INTEGERS, _integer = frozenset(dtypes.ints), functools.lru_cache(1024)(UOp.const)
_negated = functools.lru_cache(1024)(lambda number: -UOp.const(number))


class Scalar(UOp):
    """A value of a kernel. Its operators give tinygrad's nodes, but skip promotion where that would change nothing."""

    def _unpromoted(self, other: Any) -> UOp | None:
        if type(other) is int:
            return _integer(other) if self.dtype in _INTEGERS else None
        if not isinstance(other, UOp):
            return None
        is_integer = other.op is Ops.CONST and other.dtype is dtypes.weakint
        return other if other.dtype is self.dtype or (is_integer and self.dtype in _INTEGERS) else None

    def _broadcasted(self, y: Any, reverse: bool = False) -> Any:
        if (other := self._unpromoted(y)) is None:
            return super()._broadcasted(y, reverse)
        return (other, self) if reverse else (self, other)

    def _binop(self, op: Ops, x: Any, reverse: bool) -> Any:
        if op in _KEEPING_DTYPE and (other := self._unpromoted(x)) is not None:
            return Scalar(op, self.dtype, (other, self) if reverse else (self, other))
        return Scalar(op, dtypes.bool if op in GroupOp.Comparison else None, self._broadcasted(x, reverse))  # type: ignore[arg-type]

    def sub(self, x: Any, reverse: bool = False) -> Any:
        if type(x) is int and not reverse and self.dtype in _INTEGERS:
            return Scalar(Ops.ADD, self.dtype, (self, _negated(x)))
        return super().sub(x, reverse)

    def alu(self, op: Ops, *src: UOp, **kwargs: Any) -> Any:
        keeps = op in _KEEPING_DTYPE and self._unpromoted(src[0]) is not None
        return Scalar(op, self.dtype if keeps else None, (self, *src), **kwargs)  # type: ignore[arg-type]


# Memory. An allocator knows its memory by an opaque object.


def opaque_of(buffer: Buffer) -> Any:
    return buffer._buf


def view_of(runtime: Compiled, opaque: Any, offset: int, nbytes: int) -> Any:
    return runtime.allocator._offset(opaque, nbytes, offset)


def copy_in(runtime: Compiled, opaque: Any, data: memoryview) -> None:
    runtime.allocator._copyin(opaque, data)


def copy_out(runtime: Compiled, data: memoryview, opaque: Any) -> None:
    runtime.allocator._copyout(data, opaque)


# Renderers and compilers.


def _copied(renderer: Renderer) -> Any:
    """`copy.copy` would make a new one from the target, without our changes."""
    copy = object.__new__(type(renderer))
    vars(copy).update(vars(renderer))
    return copy


def extended(renderer: Renderer, ops: dict[Ops, Any], rules: PatternMatcher | None = None) -> Renderer:
    """A copy that can spell more `ops`, and tries `rules` before its own. The program's tinygrad keeps the original."""
    copy = _copied(renderer)
    copy.code_for_op = ops | copy.code_for_op
    if rules is not None:
        copy.string_rewrite = rules + copy.string_rewrite
    return copy


def without_compiler(renderer: Renderer) -> Renderer:
    """A copy with which `do_to_program` stops at the source."""
    copy = _copied(renderer)
    copy.compiler = Compiler()
    return copy


class WrappingLlvmRenderer(LLVMRenderer):
    """Leaves the function around a kernel's body to `wrap`."""

    def wrap(self, parameters: list[tuple[str, UOp]], body: list[str]) -> str:
        raise NotImplementedError

    def render(self, uops: list[UOp]) -> str:
        return self._render_kernel(uops)[1]

    def _render_fn(self, name: str, args: list[tuple[str, UOp]], kernel: list[str], prefix: Any = None) -> str:
        return self.wrap(args, kernel)


def replace_compiler(runtime: Compiled, compiler: Compiler) -> None:
    """tinygrad's search compiles through the device's own renderer."""
    runtime.renderer.compiler = compiler


def prefer_renderer(runtime: Compiled, renderer: type[Renderer]) -> None:
    """A device takes its first renderer that can be constructed, unless `DEV` names one."""
    runtime.renderers = [renderer, *runtime.renderers]


def add_opencl_devices(handles: Sequence[int]) -> list[int]:
    """tinygrad lists the first platform's devices only. Returns each handle's ordinal; earlier ones keep theirs."""
    from tinygrad.runtime.ops_cl import CLDevice, cl

    known = [ctypes.cast(device, ctypes.c_void_p).value or 0 for device in CLDevice.device_ids or ()]
    known = list(dict.fromkeys([*known, *handles]))
    CLDevice.device_ids = (cl.cl_device_id * len(known))(*(ctypes.cast(handle, cl.cl_device_id) for handle in known))
    return [*map(known.index, handles)]


def replace_opencl_build(runtime: Any, build: Callable[[str], bytes]) -> None:
    """An OpenCL program is given as source, and builds itself through this attribute when it is loaded."""
    runtime.cl_compiler = Compiler()
    runtime.cl_compiler.compile = build


# Native libraries, which tinygrad binds when it imports them and looks for in a few folders only.


def is_loaded(library: Any) -> bool:
    return library.nm in library._loaded_


def was_called(library: Any, function: str) -> bool:
    """After that, the binding keeps calling the file that it has."""
    return function in vars(library)


def load_library(library: Any, path: str) -> None:
    ctypes.CDLL.__init__(library, path)
    library._loaded_.add(library.nm)


def set_cuda_folder(folder: str) -> None:
    """Where NVRTC finds `include`."""
    from tinygrad.runtime.support import compiler_cuda

    compiler_cuda.CUDA_PATH = folder


@contextlib.contextmanager
def primary_cuda_contexts() -> Iterator[None]:
    """A CUDA device that is opened meanwhile takes the context that other libraries use, not one of its own."""
    from tinygrad.runtime.ops_cuda import cuda

    def retain(context: Any, flags: int, device: Any) -> int:
        return cuda.cuDevicePrimaryCtxRetain(context, device) or cuda.cuCtxSetCurrent(context._obj)

    def enable_peer(*arguments: Any) -> int:
        status = originals["cuCtxEnablePeerAccess"](*arguments)
        return 0 if status == cuda.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED else status

    patches = {"cuCtxCreate_v2": retain, "cuCtxEnablePeerAccess": enable_peer}
    originals = {name: getattr(cuda, name) for name in patches}
    try:
        vars(cuda).update(patches)
        yield
    finally:
        vars(cuda).update(originals)


def command_buffers(runtime: Any) -> list[Any]:
    """Metal's device waits for those on this list, and then drops them."""
    return runtime.mtl_buffers_in_flight
