"""Runs the tiles of a matrix instruction on tinygrad's interpreter, which has its own model of each.

    python tests/executors/on_python_emulator.py METAL|gfx1100|gfx1201|gfx950|sm_75|sm_80 [WORD ...]

It interprets our instructions before they become source, and has no asynchronous copies or loads of several values.
"""

import sys

import every_candidate
import tinygrad
from tinygrad.uop.ops import Ops

from torchless.core.backends import amd, gpu, metal, nvidia
from torchless.core.backends.gpu import tilings
from torchless.core.backends.gpu.byte_matmul import Float8Matmul, Int8Matmul
from torchless.engine.backends import discovery
from torchless.engine.backends.common import gpu_device
from torchless.engine.codegen.gpu_builder import GpuBuilder
from torchless.mappings.kernels.gpu.multipliers import MatrixCores
from torchless.mappings.kernels.nvidia.tensor_cores import Tf32Cores
from torchless.mappings.language.formats import FORMATS


class Synchronous(MatrixCores):
    _converted = Tf32Cores._converted


def is_float8(operand):
    return operand.dtype._name in ("float8_e4m3fn", "float8_e5m2")


arch, *words = sys.argv[1:]
MMA, KINDS = {
    "METAL": (metal.SIMDGROUP, ("float32", "float16", "bfloat16")),
    "gfx1100": (amd.RDNA3, ("float16",)),
    "gfx1201": (amd.RDNA4, ("float16",)),
    "gfx950": (amd.CDNA, ("float16",)),
    "sm_75": (nvidia.TURING, ("float16",)),
    "sm_80": (nvidia.TF32._replace(multiplier=Synchronous), ("float32",)),
}[arch]
gpu.CANDIDATES = [
    candidate
    for candidate in tilings.on_mma(MMA, lambda operand: operand.dtype._name in KINDS, 4 if MMA.takes == "tf32" else 2)
    if "channels-last" not in candidate.name and not (MMA.takes == "tf32" and candidate.kind == "attention")
]
if BYTES := {"gfx1100": amd.RDNA3, "gfx1201": amd.RDNA4_BYTES, "gfx950": amd.CDNA_BYTES}.get(arch):
    gpu.CANDIDATES += tilings.for_bytes(Int8Matmul, BYTES, lambda operand: operand.dtype._name == "int8", stages=2)
    if BYTES is not amd.RDNA3:
        gpu.CANDIDATES += tilings.for_bytes(Float8Matmul, BYTES, is_float8, stages=2)


class Builder(GpuBuilder):
    native_half = True

    def wmma(self, sizes, threads, names, *fragments):
        """The interpreter multiplies numbers, so float8's bits are decoded first."""
        if not names[0].startswith("float8"):
            return super().wmma(sizes, threads, names, *fragments)
        a, b = ([FORMATS[name].decode(bits, True) for bits in each] for name, each in zip(names, fragments))
        return super().wmma(sizes, threads, ["float32"] * 2, a, b, fragments[2])


class Interpreted(gpu_device.GpuDevice):
    builder_class, vectorises_loads = Builder, False

    def _create_block(self, size):
        """The interpreter also loads for threads that a branch has switched off."""
        block = super()._create_block(4 * size + 4096)
        block.size = size
        return block

    def _write(self, block, data):
        block.opaque[: data.nbytes] = data.tobytes()

    def _read(self, data, block):
        data[:] = block.opaque[: data.nbytes]

    def free_bytes(self):
        return 1 << 34

    def _ask_driver(self):
        raise NotImplementedError


def does_something(step):
    return step.op is not Ops.NOOP


def constants_outside(steps):
    """Such as a buffer's size, which no other renderer looks at."""
    return {source for step in steps for source in step.src if source.op is Ops.CONST} - set(steps)


with tinygrad.Context(DEV=f"PYTHON::{arch}"):
    runtime = tinygrad.Device["PYTHON"]
    gpu_device.CStyleLanguage = type(runtime.renderer)
    runtime.renderer.code_for_op.setdefault(Ops.FDIV, lambda a, b: a / b if b else a * float("inf"))
    render = (kind := type(runtime.renderer)).render
    kind.render = lambda self, steps: render(self, [*constants_outside(steps), *filter(does_something, steps)])
    runtime.device_name = f"tinygrad's interpreter as {arch}"
    device = Interpreted(runtime)
    device.needs_trials = False
    device.shared_memory, device.most_threads = 64 << 10, 256
discovery.gpus = lambda: [device]
sys.exit(every_candidate.main(words or ["tiled", "implicit GEMM", "FlashAttention"]))
