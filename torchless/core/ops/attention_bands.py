"""Attention and its gradients in other ops, a band of queries at a time, for problems that no fused kernel takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torchless.core.autograd.graph import differentiating
from torchless.core.forms.registry import OPS
from torchless.core.lazy.generating import positions
from torchless.core.ops.products import product
from torchless.core.ops.softmax import row_softmax
from torchless.core.routes.attention import Lengths, Settings
from torchless.core.routes.matmul import operand_dtype
from torchless.core.tensor import Tensor, dtypes

_MOST_SCORES = 1 << 24  # at a time
_ALL = slice(None)


def additive(mask: Tensor, dtype: dtypes.dtype) -> Tensor:
    if mask.dtype is not dtypes.bool:
        return mask
    closed, open = (OPS["torch.scalar_tensor"](value, dtype=dtype, device=mask.device) for value in (-math.inf, 0.0))
    return OPS["torch.where"](mask, open, closed)


def finite(logsumexp: Tensor) -> Tensor:
    return logsumexp.where(logsumexp != -math.inf, 0)


def _bands(query: Tensor, key: Tensor, whole: bool = False) -> list[slice]:
    """Runs of queries whose scores are stored together."""
    queries, backend = query.shape[-2], query._layout.backend
    scores = min(backend.scratch_values, _MOST_SCORES) if backend else _MOST_SCORES
    count = max(scores // max(math.prod(query.shape[:-2]) * key.shape[-2], 1), 64)
    if whole or count >= queries:
        return [_ALL]
    count = 1 << (count.bit_length() - 1)
    return [slice(start, start + count) for start in range(0, queries, count)]


def _rows(tensor: Tensor, some: slice) -> Tensor:
    return tensor if some is _ALL or tensor.shape[-2] == 1 else tensor[..., some, :]


def unpacked(operands: Sequence[Any], lengths: Lengths) -> list[list[Any]]:
    """Each sequence's operands, and its rows of any further tensors that follow the slopes. There is no mask."""
    queries, keys = zip(*lengths)
    sizes = [keys if at in (1, 2) else queries for at in range(len(operands))]
    parts = [
        [each] * len(own) if each is None or each.shape[-2] != sum(own) else each.split(own, -2)
        for each, own in zip(operands, sizes)
    ]
    parts[4] = [spans[..., :3] - start for spans, start in zip(parts[4], itertools.accumulate(keys, initial=0))]
    return [list(sequence) for sequence in zip(*parts)]


def _joined(bands: list[Tensor]) -> Tensor:
    return bands[0] if len(bands) == 1 else OPS["torch.cat"](bands, -2)


def _scores(operands: Sequence[Any], settings: Settings, some: slice) -> tuple[Tensor, Any]:
    """And their derivative in the products of the queries and keys."""
    (query, key, _, mask), (spans, slopes), (scale, causal, softcap, _) = (
        operands[:4],
        operands[4:] or (None, None),
        settings,
    )
    scores, derivative = product(_rows(query, some), key.transpose(-1, -2), precise=True) * scale, scale
    if softcap:
        squashed = (scores / softcap).tanh()
        scores, derivative = squashed * softcap, (1 - squashed * squashed) * scale
    if mask is not None:
        scores = scores + additive(_rows(mask, some), scores.dtype)
    if causal:
        queries, keys = (positions(tensor.shape[-2], key.device) for tensor in (query, key))
        scores = scores.masked_fill(keys > queries[some, None], -math.inf)
    if spans is not None:
        keys, bounds = positions(key.shape[-2], key.device), _rows(spans, some).split(1, -1)
        scores = scores if slopes is None else scores - _rows(slopes, some) * (bounds[2] - keys).abs()
        scores = scores.masked_fill((keys < bounds[0]) | (keys >= bounds[1]), -math.inf)
    return scores, derivative


def _for_products(tensor: Tensor) -> Tensor:
    return tensor.to(operand_dtype(tensor._layout, tensor.dtype))


def attention(operands: Sequence[Any], settings: Settings, dropout: float = 0.0) -> Tensor:
    """Dropout takes all queries at once, to draw PyTorch's random numbers."""
    if settings.lengths:
        alone = settings._replace(lengths=())
        return _joined([attention(each, alone, dropout) for each in unpacked(operands, settings.lengths)])
    value = _for_products(operands[2])
    if len(operands) > 4 and (spans := operands[4]) is not None and spans.shape[-2]:
        # The unwritten part of a cache may hold NaN.
        keys = positions(value.shape[-2], value.device)[:, None]
        value = value.masked_fill((keys < spans[..., :1, :1]) | (keys >= spans[..., -1:, 1:2]), 0)

    def band(some: slice) -> Tensor:
        weights = row_softmax(_scores(operands, settings, some)[0], -1, masked_rows_are_zero=True)
        weights = OPS["torch.nn.functional.dropout"](weights, dropout) if dropout else weights
        return product(weights.to(value.dtype), value)

    return _joined([band(some) for some in _bands(operands[0], operands[1], bool(dropout))])


def logsumexp(operands: Sequence[Any], settings: Settings) -> Tensor:
    """In two terms, as the kernels have it."""
    if settings.lengths:
        alone = settings._replace(lengths=())
        return _joined([logsumexp(each, alone) for each in unpacked(operands, settings.lengths)])

    def band(some: slice) -> Tensor:
        scores = _scores(operands, settings, some)[0]
        if not scores.shape[-1]:
            return scores.new_full((*scores.shape[:-1], 2), -math.inf)
        largest = scores.detach().amax(-1, True)
        shifted = (scores - finite(largest)).masked_fill(largest == -math.inf, 0)  # or its gradient would be NaN
        return OPS["torch.cat"]([largest, shifted.logsumexp(-1, True)], -1)

    return _joined([band(some) for some in _bands(operands[0], operands[1])])


def gradients(do: Tensor, logsumexp: Tensor, delta: Tensor, operands: Sequence[Any], settings: Settings) -> list[Any]:
    """In FlashAttention-2's notation. For a second derivative, `delta` leaves out the result times its gradient."""
    if settings.lengths:
        alone, sequences = settings._replace(lengths=()), unpacked([*operands, do, logsumexp, delta], settings.lengths)
        found = [gradients(each[6], each[7], each[8], each[:6], alone) for each in sequences]
        return [_joined(list(parts)) for parts in zip(*found)]
    (query, key, value), again = map(_for_products, operands[:3]), differentiating()
    dq, dk, dv = [], *(other.new_zeros(other.shape, dtype=logsumexp.dtype) for other in (key, value))
    for some in _bands(query, key):
        scores, derivative = _scores((query, key, *operands[2:]), settings, some)
        incoming, (largest, log_sum) = _rows(do, some).to(value.dtype), finite(_rows(logsumexp, some)).split(1, -1)
        # A second derivative must see how the saved sums depend on the operands.
        p = row_softmax(scores, -1, masked_rows_are_zero=True) if again else (scores - largest - log_sum).exp()
        dv = dv + product(p.to(value.dtype).transpose(-1, -2), incoming, precise=True)
        dp = product(incoming, value.transpose(-1, -2), precise=True)
        dp = dp - (dp * p).sum(-1, True) if again else dp
        ds = (p * (dp - _rows(delta, some)) * derivative).to(key.dtype)
        dq.append(product(ds, key))
        dk = dk + product(ds.transpose(-1, -2), _rows(query, some), precise=True)
    return [_joined(dq), dk, dv]
