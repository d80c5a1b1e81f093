"""FlashAttention-2 in float32 on x86. Vectors run across queries, so keys and values are read where they lie."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import LN2, normal_exp2
from torchless.mappings.kernels.common.online_softmax import OnlineSoftmax, finite, larger
from torchless.mappings.kernels.common.scoring import Scoring, Terms, Variant, additive
from torchless.mappings.kernels.cpu import register_tiles
from torchless.mappings.kernels.cpu.blas_matmul import matrix
from torchless.mappings.kernels.cpu.cpu_attention import transposed
from torchless.mappings.kernels.cpu.register_tiles import RUN, Panel, panel_width
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Index, Memory

LARGEST_HEAD_DIM = 528  # this and `_KEYS` are whole vectors, and whole groups of lines
LARGEST_BACKWARD_DIM = 288
_KEYS = 96  # at a time, whose scores stay in L1


def _exp(gap: UOp) -> UOp:
    """For `gap <= 0`. A result that would be subnormal is 0, which is also far quicker to multiply."""
    return (gap < -87).where(0, normal_exp2(gap * (1 / LN2)))


class _Queries:
    """Those of one panel, from `first` on."""

    def __init__(self, k: CpuKernel, batch: Sequence[UOp], first: UOp, rows: Index, queries: Index) -> None:
        self._k, self._batch, self._first, self._last = k, batch, first, queries - 1
        self.used = k.settle(rows)
        self._vectors = k.settle((self.used + k.lanes - 1) // k.lanes)

    @contextlib.contextmanager
    def each(self) -> Iterator[UOp]:
        """In whole vectors, so some may lie beyond those that are used."""
        with self._k.loop(self._vectors) as vector, self._k.loop(self._k.lanes) as lane:
            yield vector * self._k.lanes + lane

    def index(self, row: UOp) -> tuple[UOp, ...]:
        return *self._batch, (self._first + row).minimum(self._last)

    def fill(self, target: Memory, offset: Index, source: Array, start: UOp, count: UOp) -> None:
        with self._k.loop(self._vectors) as vector:

            def read(lane: UOp, at: UOp) -> UOp:
                return additive(source[*self.index(vector * self._k.lanes + lane), start + at], dtypes.float32)

            register_tiles.fill(self._k, target, vector * self._k.lanes + offset, count, dtypes.float32, read)

    def panel_of(self, source: Array, most: int) -> Panel:
        panel = self._k.scratch(dtypes.float32, most * (width := panel_width(self._k.lanes)))
        with strips(self._k, 0, source.shape[-1], RUN) as (start, count):
            self.fill(panel, start * width, source, start, count)
        return Panel(panel, 0, source.shape[-1], self.used)

    def side_by_side(self, of_query: Callable[[UOp], Terms]) -> Callable[[UOp], Terms]:
        """Stores each query's terms, so that they load as vectors."""
        stored = {}
        with self.each() as row:
            for name, term in of_query(row).items():
                stored[name] = self._k.scratch(term.dtype, panel_width(self._k.lanes))
                stored[name][row] = term
        return lambda row: {name: memory[row] for name, memory in stored.items()}


@fusable(any_batch=(1, 2, 3))
@for_any_size
def attend_panels(k: CpuKernel, out: Array, *arrays: Any, variant: Variant, with_logsumexp: bool) -> None:
    query, key, value, *arguments = arrays
    (*batch_shape, queries, _), (keys, value_dim), lanes = query.shape, value.shape[-2:], k.lanes
    scoring = Scoring(k, variant, queries, keys, *arguments)
    with (
        k.tiles([*batch_shape, queries], width := panel_width(lanes)) as (batch, first_query, query_count),
        scoring.each_sequence(batch, first_query, query_count) as (first, rows),
    ):
        acc = k.scratch(dtypes.float32, LARGEST_HEAD_DIM * width)
        scores, biases = (k.scratch(dtypes.float32, _KEYS * width) for _ in range(2))
        tile_maxima, factors = (k.scratch(dtypes.float32, width) for _ in range(2))
        softmax, tile = OnlineSoftmax(k, dtypes.float32, width, _exp), _Queries(k, batch, first, rows, queries)
        panel, used, each_query = tile.panel_of(query, LARGEST_HEAD_DIM), tile.used, tile.each
        terms = tile.side_by_side(lambda row: scoring.terms(batch, first + row))
        with each_query() as row:
            softmax.clear(row)
        begin, end = scoring.key_range(batch, first, first + used - 1)
        if variant.spans:
            with k.when(begin >= end), k.loop(value_dim * width) as at:
                acc[at] = 0
        with strips(k, begin, end, _KEYS) as (start, count):
            register_tiles.multiply(k, scores, panel, matrix(key, (*batch, start, 0)), count)
            if variant.mask:
                tile.fill(biases, 0, scoring.mask, start, count)
            with each_query() as row:
                tile_maxima[row] = -math.inf
            with k.loop(count) as line, each_query() as row:
                entry = biases[line * width + row] if variant.mask else None
                score = scoring.score(scores[line * width + row], terms(row), start + line, entry)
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


@for_any_size
def panel_gradients(k: CpuKernel, dq: Array, dk: Array, dv: Array, *arrays: Any, variant: Variant) -> None:
    """`cpu_attention.attention_gradients` without BLAS. `p` and `ds` have a line for each key."""
    do, query, key, value, logsumexp, delta, *arguments = arrays
    (*batch_shape, queries, head_dim), keys, width = query.shape, value.shape[-2], panel_width(k.lanes)
    scoring = Scoring(k, variant, queries, keys, *arguments)
    with k.parallel(batch_shape) as batch:
        p, ds, biases, sums = (k.scratch(dtypes.float32, _KEYS * width) for _ in range(4))
        acc = k.scratch(dtypes.float32, LARGEST_BACKWARD_DIM * width)
        for array in (dq, dk, dv):
            with k.loops(array.shape[-2:]) as index:
                array[*batch, *index] = UOp.const(0, dtypes.float32)
        with strips(k, 0, queries, width) as strip, scoring.each_sequence(batch, *strip) as (first, rows):
            tile = _Queries(k, batch, first, rows, queries)

            def of_query(row: UOp) -> Terms:
                largest, log_sum = (finite(logsumexp[*tile.index(row), term]) for term in (0, 1))
                found = {"largest": largest, "log_sum": log_sum, "mean": delta[*tile.index(row), 0]}
                return scoring.terms(batch, first + row) | found

            def by_rows(source: Array) -> Memory:
                """A panel for each run of its columns, with a step for each query."""
                panels = k.scratch(dtypes.float32, -(-LARGEST_BACKWARD_DIM // width) * width * width)
                with (
                    strips(k, 0, source.shape[-1], width) as (column, columns),
                    k.loop(tile.used) as row,
                    k.short_loop(columns) as at,
                ):
                    panels[(column + row) * width + at] = source[*batch, first + row, column + at]
                return panels

            def add_to(target: Array, weights: Memory, panels: Memory) -> None:
                with strips(k, 0, target.shape[-1], width) as (column, columns):
                    panel = Panel(panels, column * width, tile.used, columns)
                    register_tiles.multiply(k, sums, panel, (weights, 0, width, 1), count)
                    with k.loop(count) as line, k.short_loop(columns) as at:
                        target[*batch, start + line, column + at] += sums[line * width + at]

            q_panel, do_panel = (tile.panel_of(array, LARGEST_BACKWARD_DIM) for array in (query, do))
            q_rows, do_rows, terms = by_rows(query), by_rows(do), tile.side_by_side(of_query)
            begin, end = scoring.key_range(batch, first, first + tile.used - 1)
            with strips(k, begin, end, _KEYS) as (start, count):
                k_tile = matrix(key, (*batch, start, 0))
                register_tiles.multiply(k, p, q_panel, k_tile, count)
                register_tiles.multiply(k, ds, do_panel, matrix(value, (*batch, start, 0)), count)
                if variant.mask:
                    tile.fill(biases, 0, scoring.mask, start, count)
                with k.loop(count) as line, tile.each() as row:
                    at, known = line * width + row, terms(row)
                    score, derivative = scoring.scaled(p[at])
                    score = scoring.biased(score, known, start + line, biases[at] if variant.mask else None)
                    gap = scoring.in_span(score, known, start + line) - known["largest"] - known["log_sum"]
                    p[at] = weight = k.settle(_exp(k.settle(gap)))
                    ds[at] = weight * (ds[at] - known["mean"]) * derivative
                add_to(dv, p, do_rows)
                add_to(dk, ds, q_rows)
                register_tiles.multiply(
                    k, acc, Panel(ds, 0, count, tile.used), transposed(k_tile), head_dim, start > begin
                )

            def write(row: UOp, at: UOp, total: UOp) -> None:
                dq[*batch, first + row, at] = total

            with k.when(begin < end):
                register_tiles.drain(k, acc, tile.used, head_dim, LARGEST_BACKWARD_DIM, write)
