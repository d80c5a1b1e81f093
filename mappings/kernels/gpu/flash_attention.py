"""FlashAttention-2 (Dao, 2023) on a GPU. Scores live in registers, a tile at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import exp
from torchless.mappings.kernels.common.online_softmax import OnlineSoftmax
from torchless.mappings.kernels.common.scoring import Scoring, Terms, Variant
from torchless.mappings.kernels.gpu.multipliers import Multiplier, multiplier
from torchless.mappings.kernels.gpu.warps import CHUNK_BYTES, Access, Locate, SharedTile, warp_size
from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.gpu_kernel import GpuKernel, Mma
from torchless.mappings.language.kernel import Array, Index

LOG2_E = math.log2(math.e)
_CHUNK, _MOST_THREADS = CHUNK_BYTES // 2, 1024
_LEAST_SCALE = 2.0**-100  # in place of 0, which would make NaN of a hidden score


class AttentionTiles(NamedTuple):
    queries: int  # of a thread block: 16 for each warp
    keys: int  # at a time
    widest_head: int = 256
    mma: Mma | None = None

    @property
    def repeats_operands(self) -> bool:
        """Whether two threads hold each value of an operand, as on RDNA 3, which then takes twice the registers."""
        return self.mma is not None and 1 << sum(map(str.isdigit, "".join(self.mma.a))) < self.mma.threads

    def widest_in_registers(self, only_scales: bool) -> int:
        """The widest head whose queries stay in registers. More work on the scores leaves less room."""
        if self.repeats_operands:
            return 128 if only_scales else 64
        is_tight = self.mma and self.mma.takes == "stored" and not (self.mma.multiplier and only_scales)
        return 192 if is_tight else self.widest_head


def _rows(tile: SharedTile, batch: Sequence[UOp], start: UOp, end: UOp) -> Locate:
    """With zeros from the row `end` on, and beyond a head's dimension."""

    def locate(row: UOp, column: UOp) -> tuple[Index, UOp]:
        return tile.array.position((*batch, start + row, column)), (row < end - start) & (column < tile.array.shape[-1])

    return locate


def load_rows(warps: Multiplier, tile: SharedTile, stage: Index, batch: Sequence[UOp], start: UOp, end: UOp) -> None:
    warps.fill(tile, stage, _rows(tile, batch, start, end))


def chunk_of(column: UOp, vectorised: bool) -> UOp:
    """Its first column. One test and one address for each whole chunk of a head take few registers."""
    return column & -_CHUNK if vectorised else column


def value_or_zero(array: Array, vectorised: bool, batch: Sequence[UOp], first: UOp, row: UOp, column: UOp) -> UOp:
    """Rows beyond the last repeat it."""
    (rows, columns), column = array.shape[-2:], column + UOp.const(0, first.dtype)
    exists = (start := chunk_of(column, vectorised)) < columns
    return exists.where(array[*batch, (first + row).minimum(rows - 1), exists.where(start, 0) + (column - start)], 0)


def forget_thread(k: GpuKernel, zero: UOp) -> None:
    """Otherwise all that follows from the thread's index leaves the loop over sequences, and fills the registers."""
    k.thread = k.settle(k.thread ^ zero) & (_MOST_THREADS - 1)


def in_shared(k: GpuKernel, warps: Multiplier, tile: SharedTile, batch: Sequence[UOp], top: UOp) -> Any:
    """The warp's rows as an operand, where registers are too few to hold them. `wait_for_loads` must follow."""
    load_rows(warps, tile, 0, batch, top, k.settle(tile.array.shape[-2], k.index_dtype))
    warps.commit_loads()
    return warps.a_from_shared(tile, 0, warps.warp * 16)


@fusable(any_batch=(1, 2, 3))
def flash_attention(
    k: GpuKernel,
    out: Array,
    *arrays: Any,
    variant: Variant,
    with_logsumexp: bool,
    tiles: AttentionTiles,
    head_dims: tuple[int, int],  # of a key and of a value, rounded up to multiples of 16
    vectorised: bool,
) -> None:
    """After its batch dimensions `out` has one for split-K, which gives each thread block `split_keys` of the keys."""
    query, key, value, split_keys, *arguments = arrays
    (*batch_shape, splits, queries, _), (keys, value_dim) = out.shape, value.shape[-2:]
    scoring = Scoring(k, variant, queries, keys, *arguments)
    threads, dtype = tiles.queries // 16 * warp_size(tiles.mma), query.format.opmath
    key_tile = SharedTile(k, key, Access(True, vectorised), tiles.mma, tiles.keys, head_dims[0])
    value_tile = SharedTile(k, value, Access(True, vectorised), tiles.mma, tiles.keys, head_dims[1])
    shares_query = head_dims[0] > tiles.widest_in_registers(scoring.only_scales)
    scales_late = scoring.only_scales and not shares_query
    bands = (queries + tiles.queries - 1) // tiles.queries
    with (
        k.grid([*batch_shape, splits, bands], threads) as (*batch, split, band),
        scoring.each_sequence(batch, k.settle(band * tiles.queries), tiles.queries) as (top, rows),
    ):
        if variant.packed:
            forget_thread(k, top >> 31)
        warps = multiplier(k, threads, query.format, tiles.mma)
        first, (begin, end) = k.settle(top + warps.warp * 16), scoring.key_range(batch, top, top + rows - 1)
        begin = k.settle(begin + split * split_keys)
        end = k.settle(end.minimum(begin + split_keys))
        # All of the warp's queries see these keys.
        common_begin, common_end = scoring.key_range(batch, first + 15, first)
        common_end = k.settle(common_end.minimum(end))

        def load(tile: SharedTile, start: UOp) -> None:
            load_rows(warps, tile, 0, batch, start, end)
            warps.commit_loads()

        load(key_tile, begin)
        # A plain scale comes free with the exponent's change of base. It must be positive, so `q` takes its sign.
        unit = sign = k.settle(1, dtype)
        if scales_late:
            sign = k.settle((scoring.scale < 0).where(-1, 1), dtype)
            unit = k.settle((scoring.scale * sign).maximum(_LEAST_SCALE))
        if shares_query:
            query_tile = SharedTile(k, query, Access(True, False), tiles.mma, tiles.queries, head_dims[0])
            q = in_shared(k, warps, query_tile, batch, top)
        else:
            q = warps.a_from_values(
                lambda *place: value_or_zero(query, vectorised, batch, first, *place) * sign, head_dims[0]
            )
        acc, to_base_2 = warps.accumulator(16, head_dims[1]), k.settle(unit * LOG2_E, dtype)
        softmax = OnlineSoftmax(k, dtype, acc.thread_rows, lambda gap: warps.exp2(gap * to_base_2))
        with acc.rows() as (row, _):
            softmax.clear(row)
        with k.loop((end - begin + tiles.keys - 1) // tiles.keys) as step:
            start = k.settle(begin + step * tiles.keys)
            warps.wait_for_loads(0)
            load(value_tile, start)
            scores, tile_maxima = warps.accumulator(16, tiles.keys), k.scratch(dtype, acc.thread_rows)
            warps.multiply(scores, q, key_tile)
            if not scales_late:
                with scores.rows() as (row, m):
                    terms = scoring.terms(batch, first + m)
                    with scores.columns() as (column, n):
                        entry = scoring.entry(*batch, (first + m).minimum(queries - 1), (start + n).minimum(keys - 1))
                        score = scoring.scaled(scores[row, column])[0]
                        scores[row, column] = scoring.biased(score, terms, start + n, entry)
            at_edge = start + tiles.keys > common_end
            with k.when(at_edge | (start < common_begin) if variant.spans else at_edge), scores.rows() as (row, m):
                terms = scoring.terms(batch, first + m)
                terms["end"] = terms.get("end", end).cast(end.dtype).minimum(end)
                bounds: Terms = {
                    name: k.settle(terms[name] - start, dtypes.int32) for name in ("begin", "end") if name in terms
                }
                with scores.columns() as (column, n):
                    scores[row, column] = scoring.in_span(scores[row, column], bounds, n)
            with scores.rows() as (row, _):
                tile_maxima[row] = -math.inf
                with scores.columns() as (column, _):
                    tile_maxima[row] = warps.larger(scores[row, column], tile_maxima[row])
            warps.reduce_rows(tile_maxima, acc.thread_rows, warps.larger)
            with scores.rows() as (row, _):
                rescale = softmax.advance(row, tile_maxima[row])
                with scores.columns() as (column, _):
                    scores[row, column] = weight = softmax.weight(row, scores[row, column])
                    softmax.sums[row] += weight
                with acc.columns() as (column, _):
                    acc[row, column] *= rescale
            p = warps.a_from_accumulator(scores)
            warps.wait_for_loads(0)
            load(key_tile, start + tiles.keys)
            warps.multiply(acc, p, value_tile.transposed())
        warps.wait_for_loads(0)
        warps.reduce_rows(softmax.sums, acc.thread_rows, UOp.add)
        with acc.rows() as (row, m), k.when(first + m < (top + rows if variant.packed else queries)):
            normaliser = softmax.normaliser(row)
            with acc.columns() as (column, n), k.when(chunk_of(n, vectorised) < value_dim):
                out[*batch, split, first + m, n] = acc[row, column] * normaliser
            if with_logsumexp:
                with k.when(warps.is_first_in_row()):
                    softmax.store_logsumexp(row, out, (*batch, split, first + m), unit)


@fusable()
def combine_splits(k: GpuKernel, out: Array, partial: Array, *, with_logsumexp: bool) -> None:
    """As in Flash-Decoding: the results of the splits are averaged, with a softmax of their logsumexps as weights."""
    value_dim, dtype = partial.shape[-1] - 2, partial.format.opmath
    with k.parallel(out.shape) as (*batch, query, column):
        softmax, acc = OnlineSoftmax(k, dtype, 1), k.scratch(dtype)
        softmax.clear(0)
        acc[0] = 0
        with k.loop(partial.shape[-3]) as split:
            result, largest, log_sum = (partial[*batch, split, query, at] for at in (column, value_dim, value_dim + 1))
            rescale = softmax.advance(0, largest)
            weight = softmax.weight(0, largest) * exp(log_sum)
            acc[0], softmax.sums[0] = acc[0] * rescale + weight * result, softmax.sums[0] + weight
        with k.when(column < value_dim):
            out[*batch, query, column] = acc[0] * softmax.normaliser(0)
        if with_logsumexp:
            with k.when(column.eq(0)):
                softmax.store_logsumexp(0, out, (*batch, query))
