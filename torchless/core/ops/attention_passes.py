"""Attention's forward and backward passes: by a fused kernel if there is one, and otherwise in bands.

Without dropout, memory grows linearly with the sequence.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torchless.core.autograd.graph import differentiating, record_jointly, tracking
from torchless.core.dispatch import state
from torchless.core.forms.registry import OPS
from torchless.core.ops import attention_bands as bands
from torchless.core.ops.attention_operands import arranged, broadcast, check, group_size
from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.settings import route_cache
from torchless.core.routes import attention as route
from torchless.core.routes.attention import Lengths, Settings
from torchless.core.tensor import Tensor, devices, math_bits, viewed, wrap
from torchless.core.tensor.layout import Layout, packed


def _recomputes(query: Layout, key: Layout) -> bool:
    """Whether backward computes the weights again, rather than keep them. The CPU's threads take a head each."""
    *heads, queries, head_dim = query.shape
    fewest = min(max(2 * head_dim, 64), 512) if query.device is devices.CPU and math.prod(heads) >= 8 else 512
    return min(queries, key.shape[-2]) >= fewest


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query._layout.shape[-1] or 1) if scale is None else float(scale)


def _settings(query: Tensor, scale: float | None, *others: Any) -> Settings:
    return Settings(_scale(query, scale), *others)


@route_cache
def _unmasked_route(query: Layout, key: Layout, value: Layout, causal: bool, grouped: bool) -> Any:
    """Any fused kernel, with the layouts of its operands and of the result."""
    (*views, _), layout = arranged(grouped, query, key, value, None)
    found = None if causal and query.shape[-2] < key.shape[-2] else route.forward_route(causal, 0.0, layout, *views)
    return found and (found, *views, layout)


def attention(tensors: Sequence[Any], dropout_p: float, causal: bool, scale: float | None, grouped: bool) -> Tensor:
    """PyTorch's, of a query, a key, a value and a mask or None, which nothing intercepts."""
    query, key, value, mask = tensors
    is_plain = mask is None and not dropout_p and not tracking(query, key, value)
    if is_plain and (known := _unmasked_route(query._layout, key._layout, value._layout, causal, grouped)):
        run, queries, keys, values, layout = known
        result = run(_scale(query, scale), viewed(query, queries), viewed(key, keys), viewed(value, values))
        return wrap(result._storage, layout)
    (operands, layout), settings = broadcast(tensors, grouped), _settings(query, scale, causal)
    if causal and not dropout_p and 0 < (seen := query._layout.shape[-2]) < key._layout.shape[-2]:
        # No query sees the later keys, which may be the unwritten part of a cache, and hold NaN.
        operands[1:] = [
            each if each is None else each.narrow(dim, 0, seen) for dim, each in zip((-2, -2, -1), operands[1:])
        ]
    if not dropout_p and not tracking(*operands):
        return _forward(layout, operands, settings)
    if dropout_p or not _recomputes(query._layout, key._layout) or not layout.numel or tracking(mask):
        return _laid_out(bands.attention(operands, settings, dropout_p), layout)
    return _recorded(layout, operands, settings, False)[0]


def extended_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    spans: Tensor | None = None,
    slopes: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    lengths: Lengths = (),
    dropout: float = 0.0,
    with_logsumexp: bool = False,
) -> tuple[Tensor, Any]:
    """With all that `problems.Attention` describes, for operands of (..., heads, sequence, head_dim) and grouped heads.

    Gives the result and any logsumexp, which is -inf for a query that sees no key. Both have gradients. The scores are
    kept only for dropout, for a mask's gradient, and under a mode or a transform.
    """
    tensors, settings = (query, key, value, mask, spans, slopes), _settings(query, scale, causal, softcap, lengths)
    if math_bits.in_use and math_bits.found_in(tensors):
        tensors = math_bits.resolved(tensors)
    if state.active and state.intercepts(*tensors):
        check(*route.layouts_of(tensors))
        key, value = (each.repeat_interleave(group_size(query._layout, each._layout), -3) for each in (key, value))
        operands = [query, key, value, *tensors[3:]]
        result = bands.attention(operands, settings, dropout).to(query.dtype)
    else:
        operands, layout = broadcast(tensors, True)
        if not (dropout or tracking(mask)) and layout.numel:
            if with_logsumexp or tracking(query, key, value):
                return _recorded(layout, operands, settings, with_logsumexp)
            return _forward(layout, operands, settings), None
        result = _laid_out(bands.attention(operands, settings, dropout), layout)
    return result, bands.logsumexp(operands, settings).sum(-1).view(result.shape[:-1]) if with_logsumexp else None


def _laid_out(result: Tensor, layout: Layout) -> Tensor:
    result = result.view(layout.shape)
    return result if result._layout is layout else copied(result, layout)


def _forward(layout: Layout, operands: Sequence[Any], settings: Settings) -> Tensor:
    found = route.fused(layout, operands, settings)
    return _laid_out(bands.attention(operands, settings), layout) if found is None else found


def _with_logsumexp(layout: Layout, operands: Sequence[Any], settings: Settings) -> tuple[Tensor, Tensor]:
    found = route.with_logsumexp(layout, operands, settings)
    return found or (_laid_out(bands.attention(operands, settings), layout), bands.logsumexp(operands, settings))


def _recorded(layout: Layout, operands: Sequence[Any], settings: Settings, with_logsumexp: bool) -> tuple[Tensor, Any]:
    result, terms = _with_logsumexp(layout, [None if each is None else each.detach() for each in operands], settings)
    result, logsumexp = result.detach(), terms.sum(-1).view(layout.shape[:-1]).detach() if with_logsumexp else None
    if tracking(*operands):
        # Where PyTorch takes no fused kernel, a program may overwrite the result.
        kept = result.detach() if result.ndim == 4 and result.shape[-1] == operands[0].shape[-1] else result.clone()
        record_jointly(result, "ScaledDotProductAttention", operands[:3], _backward, settings, kept, terms, *operands)
        if logsumexp is not None:
            record_jointly(
                logsumexp, "AttentionLogsumexp", operands[:2], _logsumexp_backward, settings, terms, *operands
            )
    return result, logsumexp


def _backward(do: Tensor, _: Any, settings: Settings, result: Tensor, terms: Tensor, *operands: Any) -> list[Any]:
    do, result = (each.reshape(*terms.shape[:-1], -1) for each in (do, result))
    delta = (
        terms.new_zeros((*terms.shape[:-1], 1)) if differentiating() else (do.to(terms.dtype) * result).sum(-1, True)
    )
    return _gradients(do, terms, delta, operands, settings)


def _logsumexp_backward(gradient: Tensor, _: Any, settings: Settings, terms: Tensor, *operands: Any) -> list[Any]:
    """The logsumexp's derivative in the scores is the weights, which is also what `-delta` is multiplied by."""
    do = operands[2].new_zeros((*terms.shape[:-1], operands[2].shape[-1]))
    return _gradients(do, terms, -gradient.reshape(*terms.shape[:-1], 1), operands, settings)[:2]


def _gradients(*arguments: Any) -> list[Any]:
    is_plain = not differentiating() and not (state.active and state.intercepts(*arguments))
    return (is_plain and route.gradients(*arguments)) or bands.gradients(*arguments)


def with_logsumexp(tensors: Sequence[Any], causal: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    """As ATen's fused ops have it, with 0 for a query that sees no key. Autograd is not told."""
    operands, layout = broadcast(tensors, True)
    result, terms = _with_logsumexp(layout, operands, _settings(tensors[0], scale, causal))
    return result, bands.finite(terms.sum(-1)).view(layout.shape[:-1])


def gradients_from_logsumexp(
    gradient: Tensor,
    tensors: Sequence[Any],
    result: Tensor,
    logsumexp: Tensor,
    causal: bool,
    scale: float | None,
    softcap: float = 0.0,
    lengths: Lengths = (),
) -> tuple[Tensor, ...]:
    """The result and its logsumexp may cover other keys too."""
    operands = broadcast(tensors, True)[0]
    terms = OPS["torch.nn.functional.pad"](logsumexp.reshape(*operands[0].shape[:-1], 1), (0, 1))
    settings = _settings(tensors[0], scale, causal, softcap, lengths)
    found = _backward(gradient, None, settings, result, terms, *operands)
    # Heads that shared a key add up. As in PyTorch, the heads are stored inside the sequence.
    found[1:] = [each.sum(-3) if each.ndim > 4 else each for each in found[1:]]
    layouts = [packed(tensor._layout.shape, tensor.dtype, tensor.device, (0, 2, 1, 3)) for tensor in tensors[:3]]
    return tuple(copied(each.reshape(layout.shape), layout) for each, layout in zip(found, layouts))
