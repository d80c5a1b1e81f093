"""FlashAttention-2's backward pass on a GPU, without atomic additions, so that its result is always the same.

A thread block keeps some queries in registers and streams the keys through shared memory, for `dq`, or keeps keys and
streams the queries, for `dk` and `dv`. The two are each other's transposes, so one kernel does both.
"""

import functools
import math
from typing import Any

from tinygrad import UOp

from torchless.mappings.kernels.common.online_softmax import finite
from torchless.mappings.kernels.common.scoring import Scoring, Variant
from torchless.mappings.kernels.gpu.flash_attention import (
    LOG2_E,
    AttentionTiles,
    chunk_of,
    forget_thread,
    in_shared,
    load_rows,
    value_or_zero,
)
from torchless.mappings.kernels.gpu.multipliers import multiplier
from torchless.mappings.kernels.gpu.warps import Access, Accumulator, SharedTile, warp_size
from torchless.mappings.language.gpu_kernel import GpuKernel


def _operands_in_registers(tiles: AttentionTiles, head_dim: int, only_scales: bool) -> int:
    """Of the two that a block keeps. Any other is in shared memory."""
    if tiles.mma is None:
        return 2
    if head_dim > 128 or tiles.repeats_operands:
        return int(only_scales and head_dim <= 128)
    return 2 if head_dim <= 96 else 1


def flash_attention_backward(
    k: GpuKernel,
    *arrays: Any,
    wanted: str,  # the operands whose gradients come first among the arrays: "q", "k", "v" or "kv"
    variant: Variant,
    tiles: AttentionTiles,  # `queries` is the number of rows that are kept, and `keys` of those that are streamed
    head_dims: tuple[int, int],
    vectorised: bool,
) -> None:
    gradients, keeps_keys = dict(zip(wanted, arrays)), wanted != "q"
    do, query, key, value, logsumexp, delta, *arguments = arrays[len(wanted) :]
    scoring = Scoring(k, variant, queries := query.shape[-2], keys := key.shape[-2], *arguments)
    kept, streamed = ((key, value), (query, do)) if keeps_keys else ((query, do), (key, value))
    (*batch_shape, length, _), threads = kept[0].shape, tiles.queries // 16 * warp_size(tiles.mma)
    in_registers = _operands_in_registers(tiles, max(head_dims), scoring.only_scales)
    stages = 2 if tiles.mma and tiles.mma.multiplier else 1  # a second pays only where loads are asynchronous
    shared = [
        SharedTile(k, array, Access(True, vectorised), tiles.mma, tiles.keys, head_dim, stages)
        for array, head_dim in zip(streamed, head_dims)
    ]
    with k.grid([*batch_shape, (length + tiles.queries - 1) // tiles.queries], threads) as (*batch, band):
        warps, top = multiplier(k, threads, query.format, tiles.mma), k.settle(band * tiles.queries)
        first = k.settle(top + warps.warp * 16)

        def store(accs: dict[str, Accumulator], seen: tuple[UOp, UOp] | None = None) -> None:
            for name, acc in accs.items():
                with acc.rows() as (row, m), acc.columns() as (column, n):
                    is_inside = (first + m < length) & (chunk_of(n, vectorised) < gradients[name].shape[-1])
                    with k.when(is_inside & (first + m >= seen[0]) & (first + m < seen[1]) if seen else is_inside):
                        gradients[name][*batch, first + m, n] = acc[row, column]

        def zeros() -> dict[str, Accumulator]:
            return {name: warps.accumulator(16, head_dims[name == "v"]) for name in wanted}

        if variant.packed and keeps_keys:
            store(zeros())  # for the keys that no query sees
        bottom = top + tiles.queries
        lowest, after = scoring.query_range(batch, top, bottom - 1) if keeps_keys else (top, bottom)
        with scoring.each_sequence(batch, lowest, after - lowest) as (lowest, count):
            if variant.packed:
                forget_thread(k, lowest >> 31)
                warps = multiplier(k, threads, query.format, tiles.mma)
                first = k.settle(top + warps.warp * 16)
            of_queries = lowest, k.settle(lowest + count)
            of_keys = scoring.key_range(batch, lowest, lowest + count - 1)
            of_kept, (begin, end) = (of_keys, of_queries) if keeps_keys else (of_queries, of_keys)
            last_query = (end if keeps_keys else queries) - 1

            def load(start: UOp, stage: UOp | int) -> None:
                for tile in shared:
                    load_rows(warps, tile, stage, batch, start, end)
                warps.commit_loads()

            if stages == 2:
                load(begin, 0)
            held: list[Any] = []
            for array, head_dim in zip(kept[: 1 if wanted == "v" else 2], head_dims):
                if len(held) >= in_registers:
                    tile = SharedTile(k, array, Access(True, vectorised), tiles.mma, tiles.queries, head_dim)
                    held.append(in_shared(k, warps, tile, batch, top))
                else:
                    held.append(
                        warps.a_from_values(functools.partial(value_or_zero, array, vectorised, batch, first), head_dim)
                    )
            accs = zeros()
            with k.loop((end - begin + tiles.keys - 1) // tiles.keys) as step:
                start, stage = k.settle(begin + step * tiles.keys), k.settle(step & (stages - 1))
                warps.wait_for_loads(0)
                load(start + (stages - 1) * tiles.keys, stages - 1 - stage)
                if stages == 1:
                    warps.wait_for_loads(0)
                p, *dp = products = [warps.accumulator(16, tiles.keys) for _ in held]
                for product, a, tile in zip(products, held, shared):
                    warps.multiply(product, a, tile, stage)
                each_query, each_key = (p.columns, p.rows) if keeps_keys else (p.rows, p.columns)
                with each_query() as (query_slot, query_offset):
                    row = k.settle(((start if keeps_keys else first) + query_offset).minimum(last_query))
                    largest, log_sum = (k.settle(finite(logsumexp[*batch, row, term])) for term in (0, 1))
                    terms, mean = scoring.terms(batch, row), delta[*batch, row, 0]
                    with each_key() as (key_slot, key_offset):
                        slot = (key_slot, query_slot) if keeps_keys else (query_slot, key_slot)
                        column = k.settle((first if keeps_keys else start) + key_offset)
                        score, derivative = scoring.scaled(p[slot])
                        entry = scoring.entry(*batch, row, column.minimum(keys - 1))
                        score = scoring.biased(score, terms, column, entry)
                        exists = start + (query_offset if keeps_keys else key_offset) < end
                        score = exists.where(scoring.in_span(score, terms, column), -math.inf)
                        p[slot] = weight = warps.exp2((score - largest - log_sum) * LOG2_E)
                        for ds in dp:
                            ds[slot] = weight * (ds[slot] - mean) * derivative
                for name, acc in accs.items():
                    weights, tile = (p, shared[1]) if name == "v" else (dp[0], shared[0])
                    warps.multiply(acc, warps.a_from_accumulator(weights), tile.transposed(), stage)
            warps.wait_for_loads(0)
            store(accs, of_kept if variant.packed else None)
