"""The tiles of AMD's matrix instructions: RDNA's WMMA and CDNA's MFMA."""

from collections.abc import Sequence
from typing import cast

from torchless.core.backends.gpu import tilings
from torchless.core.backends.gpu.byte_matmul import Float8Matmul, Int8Matmul
from torchless.core.backends.gpu.tiled import Serves, gpu_of
from torchless.core.tensor import dtypes
from torchless.core.tensor.layout import Layout
from torchless.engine.backends.amd.amd_device import AmdDevice
from torchless.mappings.language.gpu_kernel import Mma

# A thread's results lie down a column. Transposed they lie along a row, as attention needs.
RDNA3 = Mma("RDNA 3 wmma", 32, ("0123", "abcd"), ("0123", "abcd"), ("0123", "4abc"), is_transposed=True)
RDNA4 = Mma("RDNA 4 wmma", 32, ("0123", "ab4c"), ("0123", "ab4c"), ("0123", "abc4"), is_transposed=True)
CDNA = Mma("CDNA mfma", 64, ("0123", "ab45"), ("0123", "ab45"), ("0123", "ab45"), is_transposed=True)
RDNA4_BYTES = RDNA4._replace(a=("0123", "abc4"), b=("0123", "abc4"))
CDNA_BYTES = CDNA._replace(a=("0123", "abc45"), b=("0123", "abc45"))
_OCP, _FNUZ = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")


def _halves(oldest: tuple[int, int], end: tuple[int, int]) -> Serves:
    """From one capability to before another. gfx942 is (9, 4)."""
    return lambda operand: operand.dtype.itemsize == 2 and oldest <= gpu_of(operand).capability < end


def _int8_on_rdna3(operand: Layout) -> bool:
    return operand.dtype is dtypes.int8 and gpu_of(operand).capability[0] == 11


def _bytes(dtypes_by_capability: dict[tuple[int, int], Sequence[str]]) -> Serves:
    def serves(operand: Layout) -> bool:
        gpu = cast(AmdDevice, gpu_of(operand))
        return operand.dtype._name in dtypes_by_capability.get(gpu.capability, ()) and gpu.has_byte_instructions

    return serves


CANDIDATES = [
    *tilings.for_bytes(Int8Matmul, RDNA3, _int8_on_rdna3, stages=2),
    *tilings.for_bytes(Int8Matmul, RDNA4_BYTES, _bytes({(12, 0): ["int8"]}), stages=2),
    *tilings.for_bytes(Float8Matmul, RDNA4_BYTES, _bytes({(12, 0): _OCP}), stages=2),
    *tilings.for_bytes(Int8Matmul, CDNA_BYTES, _bytes({(9, 4): ["int8"], (9, 5): ["int8"]}), stages=2),
    # The same instructions read float8 without a negative zero on gfx942, and OCP's on gfx950.
    *tilings.for_bytes(Float8Matmul, CDNA_BYTES, _bytes({(9, 4): _FNUZ, (9, 5): _OCP}), stages=2),
    *tilings.on_mma(RDNA3, _halves((11, 0), (12, 0)), resident=2),
    *tilings.on_mma(RDNA4, _halves((12, 0), (12, 1))),
    *tilings.on_mma(CDNA, _halves((9, 4), (10, 0))),
]
