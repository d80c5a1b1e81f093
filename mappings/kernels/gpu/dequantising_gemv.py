"""A few rows times a quantised weight on a GPU. Its values are computed as they are read."""

import math
from itertools import compress

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.gpu.warps import CHUNK_BYTES
from torchless.mappings.language.gpu_kernel import GpuKernel
from torchless.mappings.language.kernel import Array
from torchless.mappings.language.runs import Run


def dequantising_gemv(
    k: GpuKernel, out: Array, left: Array, right: Array, *, height: int, block: tuple[int, ...], kept: tuple[bool, ...]
) -> None:
    """Takes what the CPU's kernel of this name does. A thread takes runs of the last dimension, which is part of k."""
    *along_k, width = (size for size, is_kept in zip(block, kept) if not is_kept)
    length = math.gcd(width, CHUNK_BYTES) if k.vectorises_loads else 1
    counts = [left.shape[1], *along_k, width // length]
    with k.blocks([out.shape[1], *compress(block, kept), height]) as (band, *column, row):

        def of_run(item: UOp) -> UOp:
            outer, *summed, number = k.unravel(item, counts)
            sources = {True: iter(column), False: iter([*summed, number * length])}
            index = outer, *(next(sources[is_kept]) for is_kept in kept)
            a, b = (array.along(Run(k, (at, *index), length, width)) for array, at in ((left, row), (right, band)))
            return k.unrolled_fold("sum", dtypes.float32, length, lambda step: a(step) * b(step))

        total = k.block_reduce("sum", dtypes.float32, [math.prod(counts)], of_run)
        with k.leader():
            out[row, band, *column] = total
