"""FlashAttention-2 on a GPU. With few queries, split-K divides the keys among thread blocks, as in Flash-Decoding."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.backends.common.matmul import viewed
from torchless.core.backends.gpu.tiled import CHUNK, Tiled, has_arithmetic, is_vectorisable, round_up
from torchless.core.lazy import fusion
from torchless.core.routes.problems import Attention, Route
from torchless.core.tensor import Tensor, allocated, dtypes, memory_formats, strides, wrap
from torchless.core.tensor.layout import packed, strided
from torchless.core.tensor.storage import Storage
from torchless.mappings.kernels.common.online_softmax import LOGSUMEXP_TERMS
from torchless.mappings.kernels.gpu.flash_attention import AttentionTiles, combine_splits, flash_attention
from torchless.mappings.kernels.gpu.flash_attention_backward import flash_attention_backward

MANY_SCORES = 1 << 20  # from which it pays without a matrix instruction
_LONG = 512  # queries and keys, from which the largest tiles are mostly full
_LARGEST_JOINT_HEAD = 64
_WIDEST_BYTES = 1024  # of a head, whose accumulator then takes half of the registers


def _with_heads_as_queries(problem: Attention) -> Attention:
    """Heads that have one query each and share their keys are as good as queries, which read those keys once."""
    out, key, value = problem.out, problem.key, problem.value
    if problem.causal or len(out.shape) < 3 or out.shape[-2] > 1 or key.strides[-3] or value.strides[-3]:
        return problem
    if problem.spans and problem.spans.strides[-3]:
        return problem
    key, value = (
        strided((*each.shape[:-3], 1, *each.shape[-2:]), each.strides, each.dtype, each.device) for each in (key, value)
    )
    out, query = (strides.transposed(each, -3, -2) for each in (out, problem.query))
    per_query = [each and strides.transposed(each, -3, -2) for each in problem[5:8]]
    return Attention._make((problem.kind, out, query, key, value, *per_query, *problem[8:]))


class FlashAttention(Tiled[Attention, AttentionTiles]):
    kind = "attention"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label("FlashAttention", f"{self.tiles.queries}x{self.tiles.keys}", self.tiles.mma)

    def trial_tile(self) -> tuple[int, int, int]:
        return self.tiles.queries, self.tiles.keys, 0

    def supports(self, problem: Attention) -> bool:
        widest = min(self.tiles.widest_head, _WIDEST_BYTES // problem.key.dtype.itemsize)
        fits = max(problem.key.shape[-1], problem.value.shape[-1]) <= widest
        return fits and has_arithmetic(problem.key) and self.serves(problem.key)

    def pays(self, problem: Attention) -> bool:
        if max(self.tiles[:2]) > 64 and min(problem.query.shape[-2], problem.key.shape[-2]) < _LONG:
            return False
        return self.tiles.mma is not None or problem.spans is not None or problem.scores >= MANY_SCORES

    def extent(self, problem: Attention) -> tuple[int, int]:
        *batch, queries, _ = _with_heads_as_queries(problem).out.shape
        return math.prod(batch) * -(-queries // self.tiles.queries), 0 if problem.causal else problem.key.shape[-2]

    def settings(self, problem: Attention) -> dict[str, Any]:
        head_dims = round_up(problem.key.shape[-1], 16), round_up(problem.value.shape[-1], 16)
        batch = len(problem.out.shape) - 2
        return {"batch": batch, "variant": problem.variant, "tiles": self.tiles, "head_dims": head_dims}

    def build(self, problem: Attention) -> Route:
        out, layouts = (posed := _with_heads_as_queries(problem)).out, posed.operands
        (*batch, queries, _), (keys, value_dim) = out.shape, problem.value.shape[-2:]
        split_keys, precise = round_up(-(-keys // self.splits(problem)), self.tiles.keys), dtypes.opmath(out.dtype)
        splits = -(-keys // split_keys)
        partial = packed((*batch, splits, queries, value_dim + LOGSUMEXP_TERMS), precise, out.device)
        target = partial if splits > 1 else strides.unsqueezed(out, len(batch))
        is_aligned = is_vectorisable(problem.key, -1) and is_vectorisable(problem.value, -1)
        settings = self.settings(problem)
        settings["with_logsumexp"] = splits > 1 or problem.with_logsumexp

        def run(scale: float, *operands: Tensor) -> Tensor:
            views = list(map(viewed, operands, layouts))
            for view in views[:3]:
                fusion.materialise(view._storage)
            result = wrap(Storage(out.backend, target.nbytes), target)
            inputs: Any = *views[:3], split_keys, fusion.Number(scale, precise), *problem.caps, *views[3:]
            vectorised = is_aligned and not (views[1]._offset | views[2]._offset) % CHUNK
            fusion.launch(flash_attention, [result], *inputs, vectorised=vectorised, **settings)
            if splits > 1:
                partials, result = result, allocated(out)
                fusion.launch(
                    combine_splits, [result], partials, batch=len(batch), with_logsumexp=problem.with_logsumexp
                )
            return wrap(result._storage, problem.out)

        return run


class FlashAttentionBackward(FlashAttention):
    kind = "attention backward"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label("FlashAttention backward", f"{self.tiles.queries}x{self.tiles.keys}", self.tiles.mma)

    def splits(self, problem: Attention) -> int:
        return 1

    def build(self, problem: Attention) -> Route:
        settings, out = self.settings(problem), problem.out
        named = zip("qkv", problem.operands)
        results = {name: memory_formats.like(each, each.dtype, out.device) for name, each in named}
        is_aligned = all(is_vectorisable(each, -1) for each in (out, *problem.operands[:3]))
        # Two accumulators of a large head do not fit the registers.
        passes = ("q", "kv") if max(settings["head_dims"]) <= _LARGEST_JOINT_HEAD else ("q", "k", "v")

        def run(scale: float, logsumexp: Tensor, delta: Tensor, *operands: Tensor) -> Any:
            for tensor in (logsumexp, delta, *operands):
                fusion.materialise(tensor._storage)
            factor = fusion.Number(scale, delta.dtype)
            inputs: Any = *operands[:4], logsumexp, delta, factor, *problem.caps, *operands[4:]
            found = {name: allocated(layout) for name, layout in results.items()}
            vectorised = is_aligned and not any(tensor._offset % CHUNK for tensor in operands[:4])
            for wanted in passes:
                outputs = [found[name] for name in wanted]
                fusion.launch(
                    flash_attention_backward, outputs, *inputs, wanted=wanted, vectorised=vectorised, **settings
                )
            return list(found.values())

        return run
