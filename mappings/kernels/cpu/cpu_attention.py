"""FlashAttention-2 (Dao, 2023) on the CPU, by BLAS or plain loops. Only a tile of the scores exists at a time."""

from collections.abc import Sequence
from typing import Any

from tinygrad import UOp

from torchless.mappings.elementwise.elementary import exp
from torchless.mappings.kernels.common.online_softmax import OnlineSoftmax, finite
from torchless.mappings.kernels.common.scoring import Scoring, Variant
from torchless.mappings.kernels.cpu.blas_matmul import matrix
from torchless.mappings.language.cpu_kernel import CpuKernel, Matrix
from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array

QUERIES, KEYS = 128, 512  # the largest tile
LARGEST_VALUE_DIM = 1024  # in backward


def transposed(matrix: Matrix) -> Matrix:
    return matrix[0], matrix[1], matrix[3], matrix[2]


@fusable(any_batch=(1, 2, 3))
def attend(k: CpuKernel, out: Array, *arrays: Any, variant: Variant, with_logsumexp: bool, by_blas: bool) -> None:
    """For BLAS, all matrices are stored by rows in one dtype, and no size is 1."""
    query, key, value, *arguments = arrays
    (*batch_shape, queries, head_dim), (keys, value_dim), dtype = query.shape, value.shape[-2:], out.format.opmath
    scoring = Scoring(k, variant, queries, keys, *arguments)
    with (
        k.tiles([*batch_shape, queries], QUERIES) as (batch, first_query, query_count),
        scoring.each_sequence(batch, first_query, query_count) as (first, rows),
    ):
        scores, softmax = k.scratch(dtype, QUERIES * KEYS), OnlineSoftmax(k, dtype, QUERIES)

        def multiply(row: UOp, factor: UOp) -> None:
            with k.loop(value_dim) as column:
                out[*batch, first + row, column] = out[*batch, first + row, column] * factor

        def softmax_step(row: UOp) -> None:
            terms = scoring.terms(batch, first + row)

            def score(column: UOp) -> UOp:
                entry = scoring.entry(*batch, first + row, start + column)
                found = scoring.score(scores[row * count + column], terms, start + column, entry)
                scores[row * count + column] = found
                return found

            def weight(column: UOp) -> UOp:
                scores[row * count + column] = found = softmax.weight(row, scores[row * count + column])
                return found

            rescale = softmax.advance(row, k.fold("max", dtype, [count], score))
            softmax.sums[row] += k.fold("sum", dtype, [count], weight)
            with k.when(start > begin):
                multiply(row, rescale)

        with k.loop(rows) as row:
            softmax.clear(row)
        begin, end = scoring.key_range(batch, first, first + rows - 1)
        if variant.spans or not by_blas:
            with k.loops([rows, value_dim]) as (row, at):
                out[*batch, first + row, at] = UOp.const(0, dtype)
        with strips(k, begin, end, KEYS) as (start, count):
            if by_blas:
                operands = matrix(query, (*batch, first, 0)), transposed(matrix(key, (*batch, start, 0)))
                k.gemm((scores, 0, count, 1), *operands, [rows, count, head_dim])
            else:
                with k.loops([rows, count]) as (row, column):
                    scores[row * count + column] = k.fold(
                        "sum",
                        dtype,
                        [head_dim],
                        lambda at: query[*batch, first + row, at] * key[*batch, start + column, at],
                    )
            with k.loop(rows) as row:
                softmax_step(row)
            if by_blas:
                operands = (scores, 0, count, 1), matrix(value, (*batch, start, 0))
                k.gemm(
                    matrix(out, (*batch, first, 0)), *operands, [rows, value_dim, count], (start > begin).cast(dtype)
                )
            else:
                with k.loops([rows, count]) as (row, column):
                    weight = scores[row * count + column]
                    with k.loop(value_dim) as at:
                        out[*batch, first + row, at] += weight * value[*batch, start + column, at]
        with k.loop(rows) as row:
            multiply(row, softmax.normaliser(row))
            if with_logsumexp:
                softmax.store_logsumexp(row, out, (*batch, first + row))


def _copied_rows(k: CpuKernel, array: Array, corner: Sequence[UOp], rows: UOp) -> Matrix:
    """As BLAS takes them. A gradient is often broadcast, or in half precision."""
    (*batch, first), width = corner, array.shape[-1]
    memory = k.scratch(array.format.opmath, QUERIES * LARGEST_VALUE_DIM)
    with k.loop(rows) as row, k.short_loop(width) as at:
        memory[row * width + at] = array[*batch, first + row, at]
    return memory, 0, width, 1


def attention_gradients(k: CpuKernel, dq: Array, dk: Array, dv: Array, *arrays: Any, variant: Variant) -> None:
    """A head at a time. As in the paper, `p` is the weights, `s` the scores and `do` the result's gradient."""
    do, query, key, value, logsumexp, delta, *arguments = arrays
    (*batch_shape, queries, head_dim), (keys, value_dim), dtype = query.shape, value.shape[-2:], query.format.opmath
    scoring = Scoring(k, variant, queries, keys, *arguments)
    with k.parallel(batch_shape) as batch:
        p, dp = (k.scratch(dtype, QUERIES * KEYS) for _ in range(2))
        for array in (dq, dk, dv):
            with k.loops(array.shape[-2:]) as index:
                array[*batch, *index] = UOp.const(0, dtype)
        with (
            strips(k, 0, queries, QUERIES) as tile,
            scoring.each_sequence(batch, *tile) as (first, rows),
        ):
            do_tile = _copied_rows(k, do, (*batch, first), rows)
            with strips(k, *scoring.key_range(batch, first, first + rows - 1), KEYS) as (start, count):
                q_tile, dq_tile = (matrix(array, (*batch, first, 0)) for array in (query, dq))
                k_tile, v_tile, dk_tile, dv_tile = (matrix(array, (*batch, start, 0)) for array in (key, value, dk, dv))
                k.gemm((p, 0, KEYS, 1), q_tile, transposed(k_tile), [rows, count, head_dim])
                k.gemm((dp, 0, KEYS, 1), do_tile, transposed(v_tile), [rows, count, value_dim])
                with k.loop(rows) as row:
                    largest, log_sum = (k.settle(finite(logsumexp[*batch, first + row, term])) for term in (0, 1))
                    terms, mean = scoring.terms(batch, first + row), delta[*batch, first + row, 0]
                    with k.loop(count) as column:
                        at, entry = row * KEYS + column, scoring.entry(*batch, first + row, start + column)
                        score, derivative = scoring.scaled(p[at])
                        score = scoring.in_span(
                            scoring.biased(score, terms, start + column, entry), terms, start + column
                        )
                        p[at] = weight = k.settle(exp(score - largest - log_sum))
                        dp[at] = weight * (dp[at] - mean) * derivative  # now `ds`
                k.gemm(dv_tile, (p, 0, 1, KEYS), do_tile, [count, value_dim, rows], 1.0)
                k.gemm(dk_tile, (dp, 0, 1, KEYS), q_tile, [count, head_dim, rows], 1.0)
                k.gemm(dq_tile, (dp, 0, KEYS, 1), k_tile, [rows, head_dim, count], 1.0)
