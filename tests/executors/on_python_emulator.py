"""Runs the tiles of a matrix instruction on tinygrad's interpreter, which has its own model of each.

    python tests/executors/on_python_emulator.py METAL|gfx1100|gfx1201|gfx950|sm_75|sm_80 [WORD ...]

It interprets our instructions before they become source, and has no asynchronous copies or loads of several values.
"""

import sys

import every_candidate
import tinygrad
from tinygrad import dtypes
from tinygrad.uop.ops import Ops

from torchless.engine.backends import discovery
from torchless.engine.backends.amd import amd_device
from torchless.engine.backends.common import gpu_device, portable_tiles
from torchless.engine.backends.metal import metal_device
from torchless.engine.backends.nvidia import nvidia_device
from torchless.engine.codegen.gpu_builder import GpuBuilder
from torchless.engine.runtime.candidates import Candidates

arch, *words = sys.argv[1:]
CORES, KINDS = {
    "METAL": (metal_device.SIMDGROUP, (dtypes.float32, dtypes.float16, dtypes.bfloat16)),
    "gfx1100": (amd_device._RDNA3, (dtypes.float16,)),
    "gfx1201": (amd_device._RDNA4, (dtypes.float16,)),
    "gfx950": (amd_device._CDNA, (dtypes.float16,)),
    "sm_75": (nvidia_device._TURING, (dtypes.float16,)),
    "sm_80": (nvidia_device._TF32._replace(copies_async=False), (dtypes.float32,)),
}[arch]


class Builder(GpuBuilder):
    native_half = True


class Interpreted(gpu_device.GpuDevice):
    builder_class, moves_words = Builder, False

    def candidates(self, dtype):
        if dtype not in KINDS:
            return Candidates()
        products, convolutions, attention = portable_tiles.on_cores(CORES, dtype)
        plain = tuple(tiles for tiles in convolutions if not tiles.channels_last)
        return Candidates(products, plain, () if CORES.takes == "tf32" else attention)

    def _create_block(self, size):
        """The interpreter also loads for threads that a branch has switched off."""
        block = super()._create_block(4 * size + 4096)
        block.size = size
        return block

    def _copied(self, block, data):
        return block.opaque[: data.nbytes]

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
    device.group_memory, device.most_threads = 64 << 10, 256
discovery.gpus = lambda: [device]
sys.exit(every_candidate.main(words or ["product T", "convolution", "attention"]))
