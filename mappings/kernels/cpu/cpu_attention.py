"""Attention on the CPU, a tile of scores at a time, so that the whole score matrix never exists."""

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import exp
from torchless.mappings.kernels.common.matmul_loops import matrix
from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.kernel import Array, Kernel

QUERIES, KEYS = 128, 512  # the largest tile


@fusable(any_batch=(1, 2, 3))
def attend(
    k: Kernel, out: Array, query: Array, key: Array, value: Array, scale: UOp, *mask: Array, causal: bool, by_blas: bool
) -> None:
    """A mask is added to the scores, or says which to keep.

    For BLAS, all matrices are stored by rows in one dtype, and no size is 1.
    """
    *batch_shape, queries, width = out.shape
    dtype, lowest = out.format.computed, -float("inf")
    with k.tiles([*batch_shape, queries], QUERIES) as (batch, first, rows):
        scores, tops, totals = k.scratch(dtype, QUERIES * KEYS), k.scratch(dtype, QUERIES), k.scratch(dtype, QUERIES)

        def rescale(row: UOp, factor: UOp) -> None:
            with k.loop(width) as column:
                out[*batch, first + row, column] = out[*batch, first + row, column] * factor

        def softmax_step(row: UOp, start: UOp, count: UOp) -> None:
            """Turn a row of scores into weights, relative to the largest score that its query has met."""

            def score(column: UOp) -> UOp:
                found = k.settle(scores[row * count + column] * scale)
                for entry in (array[*batch, first + row, start + column] for array in mask):
                    found = found + (entry.where(0, lowest).cast(dtype) if entry.dtype == dtypes.bool else entry)
                found = (start + column > first + row).where(lowest, found) if causal else found
                scores[row * count + column] = found
                return found

            def weight(column: UOp) -> UOp:
                scores[row * count + column] = found = exp(scores[row * count + column] - reference)
                return found

            earlier = tops[row]
            tops[row] = top = k.settle(k.fold("max", dtype, [count], score).maximum(earlier))
            reference = k.settle(top.eq(lowest).where(0, top))
            fading = k.settle(exp(earlier - reference))
            totals[row] = totals[row] * fading + k.fold("sum", dtype, [count], weight)
            with k.when(start > 0):
                rescale(row, fading)

        def find_scores(start: UOp, count: UOp) -> None:
            if by_blas:
                memory, corner, row_stride, _ = matrix(key, (*batch, start, 0))
                operands = matrix(query, (*batch, first, 0)), (memory, corner, 1, row_stride)
                return k.gemm((scores, 0, count, 1), *operands, [rows, count, key.shape[-1]])
            with k.loops([rows, count]) as (row, column):
                scores[row * count + column] = k.fold(
                    "sum",
                    dtype,
                    key.shape[-1:],
                    lambda at: query[*batch, first + row, at] * key[*batch, start + column, at],
                )

        def add_values(start: UOp, count: UOp) -> None:
            if by_blas:
                operands = (scores, 0, count, 1), matrix(value, (*batch, start, 0))
                return k.gemm(matrix(out, (*batch, first, 0)), *operands, [rows, width, count], (start > 0).cast(dtype))
            with k.when(start.eq(0)), k.loops([rows, width]) as (row, at):
                out[*batch, first + row, at] = UOp.const(0, dtype)
            with k.loops([rows, count]) as (row, column):
                weight = scores[row * count + column]
                with k.loop(width) as at:
                    out[*batch, first + row, at] += weight * value[*batch, start + column, at]

        with k.loop(rows) as row:
            tops[row], totals[row] = lowest, 0
        keys = k.settle((first + rows).minimum(key.shape[-2]) if causal else key.shape[-2])
        with k.loop((keys + KEYS - 1) // KEYS) as block:
            start = k.settle(block * KEYS)
            count = k.settle((keys - start).minimum(KEYS))
            find_scores(start, count)
            with k.loop(rows) as row:
                softmax_step(row, start, count)
            add_values(start, count)
        with k.loop(rows) as row:
            total = totals[row]
            rescale(row, k.settle(total.eq(0).where(0, 1 / total)))
