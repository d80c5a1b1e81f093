"""FlashAttention-2 in float32 on x86. Vectors run across queries, so keys and values are read where they lie."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import LN2, normal_exp2
from torchless.mappings.kernels.common.online_softmax import OnlineSoftmax, larger
from torchless.mappings.kernels.common.scoring import Scoring, Variant, additive
from torchless.mappings.kernels.cpu import register_tiles
from torchless.mappings.kernels.cpu.blas_matmul import matrix
from torchless.mappings.kernels.cpu.cpu_attention import transposed
from torchless.mappings.kernels.cpu.register_tiles import RUN, Panel, panel_width
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Index, Memory

LARGEST_HEAD_DIM = 528  # this and `_KEYS` are whole vectors, and whole groups of lines
_KEYS = 96  # at a time, whose scores stay in L1


def _exp(gap: UOp) -> UOp:
    """For `gap <= 0`. A result that would be subnormal is 0, which is also far quicker to multiply."""
    return (gap < -87).where(0, normal_exp2(gap * (1 / LN2)))


@fusable(any_batch=(1, 2, 3))
@for_any_size
def attend_panels(k: CpuKernel, out: Array, *arrays: Any, variant: Variant, with_logsumexp: bool) -> None:
    query, key, value, *arguments = arrays
    (*batch_shape, queries, head_dim), (keys, value_dim), lanes = query.shape, value.shape[-2:], k.lanes
    scoring = Scoring(k, variant, queries, keys, *arguments)
    with (
        k.tiles([*batch_shape, queries], width := panel_width(lanes)) as (batch, first_query, query_count),
        scoring.each_sequence(batch, first_query, query_count) as (first, rows),
    ):
        panel, acc = (k.scratch(dtypes.float32, LARGEST_HEAD_DIM * width) for _ in range(2))
        scores, biases = (k.scratch(dtypes.float32, _KEYS * width) for _ in range(2))
        tile_maxima, factors = (k.scratch(dtypes.float32, width) for _ in range(2))
        softmax, used = OnlineSoftmax(k, dtypes.float32, width, _exp), k.settle(rows)
        vectors = k.settle((used + lanes - 1) // lanes)

        @contextlib.contextmanager
        def each_query() -> Iterator[UOp]:
            with k.loop(vectors) as vector, k.loop(lanes) as lane:
                yield vector * lanes + lane

        def fill(target: Memory, offset: Index, source: Array, start: UOp, count: UOp) -> None:
            with k.loop(vectors) as vector:

                def read(lane: UOp, at: UOp) -> UOp:
                    row = (first + vector * lanes + lane).minimum(queries - 1)
                    return additive(source[*batch, row, start + at], dtypes.float32)

                register_tiles.fill(k, target, vector * lanes + offset, count, dtypes.float32, read)

        with strips(k, 0, head_dim, RUN) as (start, count):
            fill(panel, start * width, query, start, count)
        with each_query() as row:
            softmax.clear(row)
            terms = {}  # side by side, so that they load as vectors
            for name, term in scoring.terms(batch, first + row).items():
                terms[name] = k.scratch(term.dtype, width)
                terms[name][row] = term
        begin, end = scoring.key_range(batch, first, first + used - 1)
        if variant.spans:
            with k.when(begin >= end), k.loop(value_dim * width) as at:
                acc[at] = 0
        with strips(k, begin, end, _KEYS) as (start, count):
            register_tiles.multiply(k, scores, Panel(panel, 0, head_dim, used), matrix(key, (*batch, start, 0)), count)
            if variant.mask:
                fill(biases, 0, scoring.mask, start, count)
            with each_query() as row:
                tile_maxima[row] = -math.inf
            with k.loop(count) as line, each_query() as row:
                entry = biases[line * width + row] if variant.mask else None
                of_query = {name: memory[row] for name, memory in terms.items()}
                score = scoring.score(scores[line * width + row], of_query, start + line, entry)
                scores[line * width + row], tile_maxima[row] = score, larger(score, tile_maxima[row])
            with each_query() as row:
                factors[row] = softmax.advance(row, tile_maxima[row])
            with k.loop(count) as line, each_query() as row:
                scores[line * width + row] = weight = softmax.weight(row, scores[line * width + row])
                softmax.sums[row] += weight
            with k.when(start > begin), k.loop(value_dim) as line, each_query() as row:
                acc[line * width + row] *= factors[row]
            values = transposed(matrix(value, (*batch, start, 0)))
            register_tiles.multiply(k, acc, Panel(scores, 0, count, used), values, value_dim, start > begin)
        with each_query() as row:
            factors[row] = softmax.normaliser(row)

        def write(row: UOp, at: UOp, total: UOp) -> None:
            out[*batch, first + row, at] = total * factors[row]

        register_tiles.drain(k, acc, used, value_dim, LARGEST_HEAD_DIM, write)
        if with_logsumexp:
            with k.plain_loop(used) as row:
                softmax.store_logsumexp(row, out, (*batch, first + row))
