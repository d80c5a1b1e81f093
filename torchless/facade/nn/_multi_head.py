"""Multi-head attention. It is made of public ops, so that autocast treats each of them as it usually does."""

import math
from typing import Any

import torch
from torch import Tensor
from torchless.core.ops.nn.common import F


def _none_or_dtype(input: Tensor | None) -> torch.dtype | None:
    return None if input is None else input.dtype


def _canonical_mask(
    mask: Tensor | None, mask_name: str, other_type: Any, other_name: str, target_type: Any, check_other: bool = True
) -> Tensor | None:
    """For other projects' attention layers. PyTorch uses the arguments on the other mask only for a warning."""
    return None if mask is None else _additive_mask(mask, mask_name, mask.new_empty(0, dtype=target_type))


def _additive_mask(mask: Tensor, name: str, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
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
        attn_mask = _additive_mask(attn_mask if attn_mask.dim() == 2 else attn_mask.reshape(scores), "attn_mask", like)
    if padding is None:
        return attn_mask
    if padding.shape != (batch, keys):
        raise AssertionError(f"expecting key_padding_mask shape of {(batch, keys)}, but got {padding.shape}")
    padding = _additive_mask(padding, "key_padding_mask", like)[:, None, None]
    return padding if attn_mask is None else attn_mask + padding


def _check_attention(
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None, width: int, heads: int
) -> None:
    rank = query.dim()
    if rank not in (2, 3) or key.dim() != rank or key.shape[:-1] != value.shape[:-1]:
        raise AssertionError(
            f"Expected matching 2-D or 3-D inputs, but got {query.shape}, {key.shape} and {value.shape}"
        )
    if padding is not None and padding.dim() != rank - 1:
        raise AssertionError(
            f"For a {rank}-D query, expected key_padding_mask to be {rank - 1}-D but found {padding.dim()}-D"
        )
    if mask is not None and (
        mask.dim() not in (2, 3) or (rank == 2 and mask.dim() == 3 and mask.shape != (heads, len(query), len(key)))
    ):
        raise AssertionError(f"Expected attn_mask to be 2-D, or 3-D with a matrix for each head, but got {mask.shape}")
    if query.shape[-1] != width or width % heads:
        raise AssertionError(
            f"was expecting embedding dimension of {width}, divisible by {heads} heads, but got {query.shape[-1]}"
        )


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    _check_attention(query, key, value, key_padding_mask, attn_mask, embed_dim_to_check, num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
    if (bias_k is None) != (bias_v is None) or (bias_k is not None and (static_k, static_v) != (None, None)):
        raise AssertionError("bias_k and bias_v come together, and cannot be added to static keys or values.")
    is_causal = is_causal and key_padding_mask is None and not need_weights
    if unbatched := query.dim() == 2:
        query, key, value = query[:, None], key[:, None], value[:, None]
        key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
    batch, depth = query.shape[1], embed_dim_to_check // num_heads

    def by_head(sequence: Tensor) -> Tensor:
        return sequence.unflatten(-1, (num_heads, depth)).permute(1, 2, 0, 3)

    separate = q_proj_weight, k_proj_weight, v_proj_weight
    weights = separate if use_separate_proj_weight or in_proj_weight is None else in_proj_weight.chunk(3)
    biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    q, k, v = (by_head(F.linear(*each)) for each in zip((query, key, value), weights, biases))
    k, v = (
        x if static is None else static.unflatten(0, (batch, num_heads)) for x, static in ((k, static_k), (v, static_v))
    )
    keys = k.shape[2]
    mask = _merge_masks(None if is_causal else attn_mask, key_padding_mask, (batch, num_heads, len(query), keys), q)
    if bias_k is not None and bias_v is not None:
        k, v = (torch.cat([x, by_head(bias.expand(1, batch, -1))], 2) for x, bias in ((k, bias_k), (v, bias_v)))
    if add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and k.shape[2] > keys:
        mask = F.pad(mask, (0, k.shape[2] - keys))

    attention = None
    if need_weights:
        scores = (q * depth**-0.5) @ k.mT
        attention = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p, training)
        mixed = attention @ v
        attention = attention.mean(1) if average_attn_weights else attention
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p if training else 0.0, is_causal)
    output = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return (output[:, 0], None if attention is None else attention[0]) if unbatched else (output, attention)
