"""Multi-head attention. It is made of public ops, so that autocast treats each of them as it usually does."""

from __future__ import annotations

import math

from torchless.core.forms.registry import repeatable
from torchless.core.ops.nn.common import F, ops
from torchless.core.tensor import Tensor, dtypes


def additive_mask(mask: Tensor, name: str, like: Tensor) -> Tensor:
    if mask.dtype == dtypes.bool:
        return ops.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise AssertionError(f"only bool and floating types of {name} are supported")
    return mask


def _merge_masks(
    attn_mask: Tensor | None, padding: Tensor | None, scores: tuple[int, int, int, int], like: Tensor
) -> Tensor | None:
    """One mask to add to scores of the shape (batch, head, query, key)."""
    batch, heads, queries, keys = scores
    if attn_mask is not None:
        expected = (queries, keys) if attn_mask.dim() == 2 else (batch * heads, queries, keys)
        if attn_mask.shape != expected:
            raise RuntimeError(
                f"The shape of the {attn_mask.dim()}D attn_mask is {attn_mask.shape}, but should be {expected}."
            )
        attn_mask = additive_mask(attn_mask if attn_mask.dim() == 2 else attn_mask.reshape(scores), "attn_mask", like)
    if padding is None:
        return attn_mask
    if padding.shape != (batch, keys):
        raise AssertionError(f"expecting key_padding_mask shape of {(batch, keys)}, but got {padding.shape}")
    padding = additive_mask(padding, "key_padding_mask", like)[:, None, None]
    return padding if attn_mask is None else attn_mask + padding


@repeatable
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    num_heads: int,
    add_zero_attn: bool,
    dropout_p: float,
    need_weights: bool,
    averages: bool,
    is_causal: bool,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    static_k: Tensor | None,
    static_v: Tensor | None,
    out_weight: Tensor,
    out_bias: Tensor | None,
    in_bias: Tensor | None,
    *in_weights: Tensor,
) -> tuple[Tensor, ...]:
    """The output, and the weights if they are needed. `in_weights` has one for each input, or one for all."""
    if unbatched := query.dim() == 2:
        query, key, value = query[:, None], key[:, None], value[:, None]
        key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
    batch, depth = query.shape[1], query.shape[-1] // num_heads

    def by_head(sequence: Tensor) -> Tensor:
        return sequence.unflatten(-1, (num_heads, depth)).permute(1, 2, 0, 3)

    weights = in_weights if len(in_weights) == 3 else in_weights[0].chunk(3)
    biases = (None,) * 3 if in_bias is None else in_bias.chunk(3)
    q, k, v = (by_head(F.linear(*each)) for each in zip((query, key, value), weights, biases))
    k, v = (
        x if static is None else static.unflatten(0, (batch, num_heads)) for x, static in ((k, static_k), (v, static_v))
    )
    keys = k.shape[2]
    mask = _merge_masks(None if is_causal else attn_mask, key_padding_mask, (batch, num_heads, len(query), keys), q)
    if bias_k is not None and bias_v is not None:
        k, v = (ops.cat([x, by_head(bias.expand(1, batch, -1))], 2) for x, bias in ((k, bias_k), (v, bias_v)))
    if add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and k.shape[2] > keys:
        mask = F.pad(mask, (0, k.shape[2] - keys))

    attention = None
    if need_weights:
        scores = (q * depth**-0.5) @ k.mT
        attention = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        mixed = attention @ v
        attention = attention.mean(1) if averages else attention
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
    output = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
    output = output[:, 0] if unbatched else output
    return (output,) if attention is None else (output, attention[0] if unbatched else attention)
