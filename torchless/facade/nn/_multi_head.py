"""The signature and the checks of multi-head attention."""

from typing import Any

import torch
from torch import Tensor
from torchless.core.ops.nn.multi_head import additive_mask, attend


def _none_or_dtype(input: Tensor | None) -> torch.dtype | None:
    return None if input is None else input.dtype


def _canonical_mask(
    mask: Tensor | None, mask_name: str, other_type: Any, other_name: str, target_type: Any, check_other: bool = True
) -> Tensor | None:
    """For other projects' attention layers. PyTorch uses the arguments on the other mask only for a warning."""
    return None if mask is None else additive_mask(mask, mask_name, mask.new_empty(0, dtype=target_type))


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
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    found = attend(
        *(query, key, value, key_padding_mask, attn_mask, num_heads, add_zero_attn, dropout_p if training else 0.0),
        *(need_weights, average_attn_weights, is_causal and key_padding_mask is None and not need_weights),
        *(bias_k, bias_v, static_k, static_v, out_proj_weight, out_proj_bias, in_proj_bias),
        *(separate if use_separate_proj_weight or in_proj_weight is None else (in_proj_weight,)),
    )
    return found[0], found[1] if need_weights else None
