"""Attention over batches, packed sequences and caches.

Some arguments only tune flash-attn's kernels, and change no result: the longest lengths, `num_splits`, `zero_tensors`
and `deterministic`, which this always is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import torch
from torch import Tensor
from torchless.errors import UnsupportedError
from torchless.extensions.attention.calls import Call, Window, attend_packed, starts_of

from .ops.triton.rotary import apply_rotary


def _window(causal: bool, window_size: Sequence[int]) -> Window:
    left, right = (None if size < 0 else int(size) for size in window_size)
    return Window(left, 0 if causal else right)


def _call(q: Tensor, batch: int, dropout: float, scale: float | None, softcap: float, slopes: Tensor | None) -> Call:
    if slopes is not None:
        if slopes.shape not in ((q.shape[-2],), (batch, q.shape[-2])):
            raise RuntimeError(f"alibi_slopes must have (nheads,) or (batch_size, nheads), not {tuple(slopes.shape)}")
        slopes = slopes.detach().to(torch.promote_types(q.dtype, torch.float32))[..., None, None]
    return Call(scale, dropout, max(float(softcap), 0.0), slopes=slopes)


def _packed_call(q: Tensor, starts: list[int], *options: Any) -> Call:
    """Each query gets the slopes of its sequence."""
    call = _call(q, len(starts) - 1, *options)
    if call.slopes is None or call.slopes.ndim < 4:
        return call
    owners = torch.tensor(np.searchsorted(starts[1:-1], np.arange(len(q)), "right"), device=q.device)
    return call._replace(slopes=call.slopes[owners, :, 0].transpose(0, 1))


def _reported(logsumexp: Tensor) -> Tensor:
    return logsumexp.masked_fill(logsumexp == -math.inf, math.inf).contiguous()  # flash-attn's, where no key is seen


def _results(out: Tensor, logsumexp: Tensor | None, dropout: float) -> Any:
    """As in flash-attn, the third is empty without dropout."""
    if logsumexp is not None and dropout:
        raise UnsupportedError(
            "torchless's flash_attn stores no probabilities. With dropout, leave return_attn_probs off."
        )
    return out if logsumexp is None else (out, _reported(logsumexp), out.new_empty(0))


def _unbound(packed: Tensor, count: int) -> tuple[Tensor, ...]:
    if packed.ndim < 3 or packed.shape[-3] != count:
        raise RuntimeError(f"Expected (..., {count}, nheads, headdim), but got {tuple(packed.shape)}")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Of (batch, seqlen, nheads, headdim). Causal masks, windows and ALiBi align the last query with the last key."""
    call = _call(q, len(q), dropout_p, softmax_scale, softcap, alibi_slopes)
    call = call.within(_window(causal, window_size), q.shape[1], k.shape[1])
    return _results(*call.forward(q, k, v, return_attn_probs), dropout_p)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unbound(kv, 2)
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unbound(qkv, 3)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Of sequences end to end, as (tokens, nheads, headdim). With a `block_table`, keys and values are in pages."""
    room = len(k) if block_table is None else block_table.numel() * k.shape[1]
    starts = starts_of(cu_seqlens_q, len(q), "cu_seqlens_q"), starts_of(cu_seqlens_k, room, "cu_seqlens_k")
    if block_table is not None:
        owners = np.arange(len(lengths := np.diff(starts[1]))).repeat(lengths)
        places = _places(k, owners, np.arange(len(owners)) - np.take(starts[1], owners), block_table)
        k, v = k[places], v[places]
    call = _packed_call(q, starts[0], dropout_p, softmax_scale, softcap, alibi_slopes)
    return _results(*attend_packed(call, _window(causal, window_size), (q, k, v), starts, return_attn_probs), dropout_p)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unbound(kv, 2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unbound(qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def _places(cache: Tensor, owners: Any, positions: Any, pages: Tensor | None, rows: Tensor | None = None) -> Any:
    """The index into a cache of those positions in those sequences."""
    owners, positions = (torch.tensor(each, device=cache.device) for each in (owners, positions))
    if pages is not None:
        return pages[owners, positions // cache.shape[1]], positions % cache.shape[1]
    return owners if rows is None else rows[owners], positions


def _for_each_sequence(given: Any, batch: int, name: str) -> np.ndarray:
    if isinstance(given, Tensor) and (given.shape != (batch,) or given.is_floating_point()):
        raise RuntimeError(f"{name} must have {batch} integers, not {given.dtype} of {tuple(given.shape)}")
    return np.array(given.tolist() if isinstance(given, Tensor) else [given] * batch, np.int64)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any new keys and values into the caches, after `cache_seqlens`, and attends to all that they hold."""
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise RuntimeError("k comes with v, and rotary_cos with rotary_sin")
    if (k is None and rotary_cos is not None) or (k is not None and cache_seqlens is None):
        raise RuntimeError("A rotary embedding needs new keys, and new keys need cache_seqlens")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise RuntimeError("A paged cache takes neither cache_batch_idx nor cache_leftpad")
    (batch, queries), window, added = q.shape[:2], _window(causal, window_size), 0 if k is None else k.shape[1]
    room, owners = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1]), np.arange(batch)[:, None]
    held = _for_each_sequence(room if cache_seqlens is None else cache_seqlens, batch, "cache_seqlens")
    begins, ends = (
        _for_each_sequence(0 if cache_leftpad is None else cache_leftpad, batch, "cache_leftpad"),
        held + added,
    )
    if ((held < 0) | (begins < 0) | (begins > ends) | (ends > room)).any():
        raise RuntimeError(f"The caches have {room} positions, but the sequences reach from {begins} to {ends}")
    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            rotation: Any = rotary_cos, rotary_sin, cache_seqlens, None, None, rotary_interleaved
            steps = 1 if window == Window() else queries  # without a mask, all queries are at the first new position
            q, k = (
                apply_rotary(q.reshape(batch, steps, -1, q.shape[3]), *rotation).view(q.shape),
                apply_rotary(k, *rotation),
            )
        places = _places(k_cache, owners, held[:, None] + np.arange(added), block_table, cache_batch_idx)
        k_cache[places], v_cache[places] = k, v
    keys = int(ends.max(initial=0))
    if block_table is None and cache_batch_idx is None:
        k, v = k_cache[:batch, :keys], v_cache[:batch, :keys]
    else:  # a table need not name pages beyond a sequence's end
        positions = np.minimum(np.arange(keys), ends[:, None] - 1).clip(0)
        places = _places(k_cache, owners, positions, block_table, cache_batch_idx)
        k, v = k_cache[places], v_cache[places]
    call = _call(q, batch, 0.0, softmax_scale, softcap, alibi_slopes)
    if begins.any() or (ends < keys).any():
        call = call._replace(spans=window.spans([queries] * batch, begins, ends).reshape(batch, 1, queries, 3))
    else:
        call = call.within(window, queries, keys)
    out, logsumexp = call.forward(q, k, v, return_softmax_lse)
    return (out, _reported(logsumexp)) if return_softmax_lse else out


# The two passes apart, for those who write ring attention, as diffusers does.


def _refuse(**arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if isinstance(value, Tensor) or value]:
        raise UnsupportedError(f"torchless's flash_attn takes no {given[0]} in its separate passes")


def _refuse_dropout(dropout_p: float, return_softmax: bool) -> None:
    _refuse(dropout_p=dropout_p)
    if return_softmax:
        raise RuntimeError("return_softmax is only supported when p_dropout > 0.0")


def _delivered(found: Sequence[Tensor], targets: Sequence[Tensor | None], dout: Tensor, out: Tensor) -> Tensor:
    for gradient, target in zip(found, targets, strict=True):
        if target is not None:
            target.copy_(gradient.view(target.shape))
    return (dout.float() * out).sum(-1).transpose(-1, -2)


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """The last result is the state of a dropout that it never draws."""
    _refuse_dropout(dropout_p, return_softmax)
    options = softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes, True, True
    return *flash_attn_func(q, k, v, 0.0, *options), q.new_zeros(2, dtype=torch.int64)


@torch.no_grad()
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    _refuse(dropout_p=dropout_p)
    call = _call(q, len(q), 0.0, softmax_scale, softcap, alibi_slopes)
    call = call.within(_window(causal, (window_size_left, window_size_right)), q.shape[1], k.shape[1])
    return _delivered(call.backward(dout, q, k, v, out, softmax_lse), (dq, dk, dv), dout, out)


@torch.no_grad()
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:
    _refuse_dropout(dropout_p, return_softmax)
    _refuse(leftpad_k=leftpad_k, seqused_k=seqused_k)
    lengths, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    options: Any = softmax_scale, causal, window, softcap, alibi_slopes, True, True, block_table
    return *flash_attn_varlen_func(q, k, v, *lengths, 0.0, *options), q.new_zeros(2, dtype=torch.int64)


@torch.no_grad()
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    _refuse(dropout_p=dropout_p)
    starts = starts_of(cu_seqlens_q, len(q), "cu_seqlens_q"), starts_of(cu_seqlens_k, len(k), "cu_seqlens_k")
    call = _packed_call(q, starts[0], 0.0, softmax_scale, softcap, alibi_slopes)
    call = call.packed(_window(causal, (window_size_left, window_size_right)), starts, len(q), len(k))
    found = call.backward(*(each[None] for each in (dout, q, k, v, out, softmax_lse)))
    return _delivered(found, (dq, dk, dv), dout, out)


_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
