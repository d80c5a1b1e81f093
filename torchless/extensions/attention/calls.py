"""What the three packages share: sequences of (batch, length, heads, head_dim), alone or packed end to end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchless.core.ops.attention_bands import unpacked
from torchless.core.ops.attention_passes import extended_attention, gradients_from_logsumexp
from torchless.core.routes.attention import Lengths

_MOST_SCORES = 1 << 24  # at a time, with dropout


class Window(NamedTuple):
    """How many keys a query sees on each side of its diagonal. None is no limit."""

    left: int | None = None
    right: int | None = None
    from_end: bool = True  # the diagonal joins the last query to the last key, and otherwise the first to the first

    def spans(self, lengths: Any, begins: Any, ends: Any) -> np.ndarray:
        """As `problems.Attention` has them, for sequences with those numbers of queries and those keys."""
        lengths, begins, ends = (np.asarray(each, np.int64) for each in (lengths, begins, ends))
        shifts = (ends - lengths if self.from_end else begins) - (lengths.cumsum() - lengths)
        shifts, begins, ends = (each.repeat(lengths) for each in (shifts, begins, ends))
        diagonal = np.arange(len(shifts)) + shifts
        first = begins if self.left is None else (diagonal - min(self.left, 1 << 40)).clip(begins, ends)
        end = ends if self.right is None else (diagonal + min(self.right, 1 << 40) + 1).clip(begins, ends)
        return np.stack([first, end, diagonal], -1).astype(np.int32)


class Call(NamedTuple):
    """Attention's arguments besides the query, key and value. Masks have (batch, heads, queries, keys)."""

    scale: float | None = None
    dropout: float = 0.0
    softcap: float = 0.0
    mask: Tensor | None = None
    slopes: Tensor | None = None
    spans: np.ndarray | None = None
    lengths: Lengths = ()
    causal: bool = False
    used_keys: np.ndarray | None = None  # the positions to which the spans refer, if not all

    def within(self, window: Window, queries: int, keys: int) -> Call:
        """Spans are left out where the ordinary kernels serve."""
        shift = keys - queries if window.from_end else 0
        if self.slopes is None and not self.dropout and (window.left is None or window.left >= queries - 1 + shift):
            if window.right is None or window.right + shift >= keys - 1:
                return self
            if window.right + shift == 0:
                return self._replace(causal=True)
        return self._replace(spans=window.spans([queries], [0], [keys]))

    def packed(self, window: Window, starts: Sequence[Sequence[int]], queries: int, keys: int) -> Call:
        """For sequences end to end, by the `starts` of queries and of keys. Those outside them all are padding."""
        of_queries, of_keys = starts
        counts = np.diff([0, 0, *of_queries, queries, queries])
        bounds = np.array([0, of_keys[0], *of_keys, of_keys[-1], keys])
        sequences = np.stack([np.cumsum(counts > 0), counts.cumsum()], -1).repeat(counts, 0)
        spans = np.hstack([window.spans(counts, bounds[:-1], bounds[1:]), sequences.astype(np.int32)])
        return self._replace(spans=spans, lengths=[*filter(any, zip(counts.tolist(), np.diff(bounds).tolist()))])

    def _operands(self, q: Tensor, k: Tensor, v: Tensor) -> list[Any]:
        if {q.ndim, k.ndim, v.ndim} != {4} or k.shape[:3] != v.shape[:3] or len(q) != len(k) or q.shape[2] % k.shape[2]:
            raise RuntimeError(
                "Expected (batch, length, heads, head_dim), with the query's heads a multiple of the key's, but got a "
                f"query, key and value of {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
            )
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"The probability of dropout must be between 0 and 1, not {self.dropout}")
        if self.used_keys is not None:
            k, v = (each.index_select(1, torch.tensor(self.used_keys, device=k.device)) for each in (k, v))
        spans = None if self.spans is None else torch.tensor(self.spans, device=q.device)
        return [q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), self.mask, spans, self.slopes]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, with_logsumexp: bool = False, heads_first: bool = False
    ) -> tuple[Tensor, Any]:
        """The result is contiguous. The logsumexp has (batch, heads, queries)."""
        options: dict[str, Any] = {"causal": self.causal, "scale": self.scale, "softcap": self.softcap}
        attend = _with_dropout if self.dropout else extended_attention
        result, logsumexp = attend(
            *self._operands(q, k, v),
            lengths=self.lengths,
            dropout=self.dropout,
            with_logsumexp=with_logsumexp,
            **options,
        )
        return (result if heads_first else result.transpose(1, 2)).contiguous(), logsumexp

    @torch.no_grad()
    def backward(
        self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Tensor, logsumexp: Tensor
    ) -> list[Tensor]:
        """Without dropout. The result and its logsumexp may cover other keys too, as in ring attention."""
        if self.used_keys is not None:
            raise NotImplementedError("The separate backward pass takes no padded keys")
        gradient, result, operands = gradient.transpose(1, 2), result.transpose(1, 2), self._operands(q, k, v)
        options = self.causal, self.scale, self.softcap, self.lengths
        found = gradients_from_logsumexp(gradient, operands, result, logsumexp, *options)
        return [each.transpose(1, 2) for each in found]


def _bands(query: Tensor, key: Tensor, value: Tensor, *per_query: Any) -> Iterator[list[Any]]:
    count = max(_MOST_SCORES // max(query.shape[0] * query.shape[1] * key.shape[2], 1), 16)
    for start in range(0, query.shape[2] or 1, count):
        some, *others = (
            each if each is None or each.shape[-2] == 1 else each[..., start : start + count, :]
            for each in (query, *per_query)
        )
        yield [some, key, value, *others]


def _with_dropout(*operands: Any, lengths: Lengths, **options: Any) -> tuple[Tensor, Any]:
    """A band of one sequence's queries at a time. Backward computes each band again, with the same random numbers."""
    results, sums = [], []
    for band in (band for each in (unpacked(operands, lengths) if lengths else [operands]) for band in _bands(*each)):
        if torch.is_grad_enabled():
            result, logsumexp = checkpoint(extended_attention, *band, use_reentrant=False, **options)
        else:
            result, logsumexp = extended_attention(*band, **options)
        results.append(result)
        sums.append(logsumexp)
    return torch.cat(results, 2), torch.cat(sums, 2) if options["with_logsumexp"] else None


def starts_of(cu_seqlens: Tensor, total: int, name: str) -> list[int]:
    """Reads cumulative lengths, which waits for the device."""
    if cu_seqlens.ndim != 1 or cu_seqlens.dtype not in (torch.int32, torch.int64) or len(cu_seqlens) < 2:
        raise RuntimeError(
            f"{name} must have batch_size + 1 integers, not {cu_seqlens.dtype} of {tuple(cu_seqlens.shape)}"
        )
    starts = cu_seqlens.tolist()
    if (np.diff([0, *starts, total]) < 0).any():
        raise RuntimeError(f"{name} must rise from 0 to at most the number of tokens, {total}, but is {cu_seqlens}")
    return starts


def attend_packed(
    call: Call, window: Window, qkv: Sequence[Tensor], starts: Sequence[Sequence[int]], with_logsumexp: bool = False
) -> tuple[Tensor, Any]:
    """Of (tokens, heads, head_dim), with `starts` for the queries and the keys. The logsumexp has (heads, tokens)."""
    (q, k, _), count = qkv, len(starts[0]) - 1
    if len(starts[1]) != count + 1:
        raise RuntimeError(f"There are {count} sequences of queries, but {len(starts[1]) - 1} of keys")
    is_even = all(np.array_equal(each, np.linspace(0, len(x), count + 1)) for x, each in zip(qkv, starts))
    if is_even and call.slopes is None:  # then it is a batch
        call = call.within(window, len(q) // count, len(k) // count)
    else:
        call, count = call.packed(window, starts, len(q), len(k)), 1
    q, k, v = (x.unflatten(0, (count, len(x) // count)) for x in qkv)
    result, logsumexp = call.forward(q, k, v, with_logsumexp)
    return result.flatten(0, 1), logsumexp.transpose(0, 1).flatten(1).contiguous() if with_logsumexp else None
