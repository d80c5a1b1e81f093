"""Attention on a GPU, in one kernel. Scores live in registers, a tile at a time."""

import math
from typing import NamedTuple

from tinygrad import UOp

from torchless.mappings.kernels.gpu.warps import WARP, Reading, Tile, Totals, multiplier
from torchless.mappings.language.gpu_kernel import GpuKernel
from torchless.mappings.language.kernel import Array, Index

QUERIES = 64  # of a work group: 16 for each warp
THREADS = QUERIES // 16 * WARP
_LOG2_E = math.log2(math.e)


class Heads(NamedTuple):
    keys: int  # in a tile
    depth: int  # of a key, rounded up to a multiple of 16
    width: int  # of a value, likewise
    cores: str | None
    in_chunks: bool


def _larger(first: UOp, second: UOp) -> UOp:
    """A NaN need not win: it reaches the result through its own weight."""
    return (first > second).where(first, second)


def attend_in_groups(
    k: GpuKernel,
    out: Array,
    query: Array,
    key: Array,
    value: Array,
    scale: UOp,
    *mask: Array,
    causal: bool,
    heads: Heads,
) -> None:
    """A mask is added to the scores."""
    *batch_shape, queries, width = out.shape
    keys, depth = key.shape[-2:]
    dtype, lowest = query.format.computed, -math.inf
    key_tile = Tile(k, key, Reading(True, heads.in_chunks), heads.cores, heads.keys, heads.depth)
    value_tile = Tile(k, value, Reading(False, heads.in_chunks), heads.cores, heads.width, heads.keys)
    with k.groups([*batch_shape, (queries + QUERIES - 1) // QUERIES], THREADS) as (*batch, band):
        warps = multiplier(k, THREADS, heads.cores)
        first = k.settle(band * QUERIES + k.thread // WARP * 16)
        end = k.settle((band * QUERIES + QUERIES).minimum(keys) if causal else keys, k.index_dtype)

        def fetch(tile: Tile, array: Array, start: Index) -> None:
            def locate(outer: UOp, at: UOp) -> tuple[Index, UOp]:
                row, column = (start + outer, at) if tile is key_tile else (start + at, outer)
                return array.position((*batch, row, column)), (row < end) & (column < array.shape[-1])

            tile.fetch(THREADS, 0, locate)()
            warps.close_fetches()

        def exp(difference: UOp) -> UOp:
            """Without a mask, whose lowest values would overflow, the scores are already logarithms to base 2."""
            return (difference * _LOG2_E if mask else difference).exp2()

        def nearest_query(row: UOp) -> UOp:
            return (first + row).minimum(queries - 1)

        def query_value(row: UOp, at: UOp) -> UOp:
            return (at < depth).where(query[*batch, nearest_query(row), at.minimum(depth - 1)], 0)

        def weigh(scores: Totals, start: UOp) -> None:
            """Turn scores into weights, relative to the largest score that each query has met."""
            with scores.rows() as (row, lower), scores.columns() as (column, along):
                score = scores[row, column] * (scale if mask else scale * _LOG2_E)
                if mask:
                    score = score + mask[0][*batch, nearest_query(lower), (start + along).minimum(keys - 1)]
                scores[row, column] = score
            at_edge = start + heads.keys > ((first + 1).minimum(keys) if causal else keys)
            with k.when(at_edge), scores.rows() as (row, lower), scores.columns() as (column, along):
                seen = start + along < ((first + lower + 1).minimum(keys) if causal else keys)
                scores[row, column] = seen.where(scores[row, column], lowest)
            new_tops = k.scratch(dtype, 2)
            with scores.rows() as (row, _):
                new_tops[row] = tops[row]
                with scores.columns() as (column, _):
                    new_tops[row] = _larger(new_tops[row], scores[row, column])
            warps.across_rows(new_tops, _larger)
            with scores.rows() as (row, _):
                top = new_tops[row]
                reference = k.settle(top.eq(lowest).where(0, top))
                fading = k.settle(exp(tops[row] - reference))
                tops[row], sums[row] = top, sums[row] * fading
                with scores.columns() as (column, _):
                    scores[row, column] = weight = k.settle(exp(scores[row, column] - reference))
                    sums[row] = sums[row] + weight
                with results.columns() as (column, _):
                    results[row, column] = results[row, column] * fading

        fetch(key_tile, key, 0)
        asking = warps.held(query_value, heads.depth)
        results, tops, sums = Totals(k, dtype, 1, heads.width // 8), k.scratch(dtype, 2), k.scratch(dtype, 2)
        with k.unrolled(2) as row:
            tops[row], sums[row] = lowest, 0
        with k.loop((end + heads.keys - 1) // heads.keys) as block:
            start = k.settle(block * heads.keys)
            warps.await_fetches(0)
            fetch(value_tile, value, start)
            scores = Totals(k, dtype, 1, heads.keys // 8)
            warps.add_product(scores, asking, key_tile)
            weigh(scores, start)
            weights = warps.reused(scores)
            warps.await_fetches(0)
            fetch(key_tile, key, start + heads.keys)
            warps.add_product(results, weights, value_tile)
        warps.await_fetches(0)
        warps.across_rows(sums, UOp.add)
        with results.rows() as (row, lower):
            total = sums[row]
            share = k.settle(total.eq(0).where(0, 1 / total))
            with results.columns() as (column, along), k.when((first + lower < queries) & (along < width)):
                out[*batch, first + lower, along] = results[row, column] * share
