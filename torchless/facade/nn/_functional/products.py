"""Gates, bilinear forms, grouped products and multi-head attention."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn._functional.common import along, widened
from torch.nn._functional.stochastic import dropout


def glu(input: Tensor, dim: int = -1) -> Tensor:
    if input.dim() == 0 or input.shape[dim] % 2:
        raise RuntimeError(f"Halving dimension must be even, but got dimension {dim} of size {list(input.shape)}")
    values, gates = widened(input).chunk(2, dim)
    return (values * gates.sigmoid()).to(input.dtype)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.dim() > 1 else 1
    if weight.dim() > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(
            f"prelu: Expected one weight, or one for each of {channels} channels, but got size {list(weight.shape)}"
        )
    if weight.dtype != input.dtype:
        raise RuntimeError(f"prelu: Type promoting not supported. Got {input.dtype} and {weight.dtype}")
    return input.where(
        input > 0, input * (weight.reshape(()) if weight.numel() == 1 else along(weight, 1 - input.dim()))
    )


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (input1.shape[-1], input2.shape[-1]):
        raise RuntimeError(
            f"bilinear(): inputs {list(input1.shape)} and {list(input2.shape)} do not match weight {list(weight.shape)}"
        )
    partial = F.linear(widened(input2), widened(weight).flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (partial * input1.unsqueeze(-2)).sum(-1)
    return (result if bias is None else result + bias).to(input1.dtype)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One product for each group. A 3D operand has a matrix for each; `offs` holds where each ends in a 2D one."""
    ranks = mat_a.dim(), mat_b.dim()
    if not {*ranks} <= {2, 3} or (offs is None) != (ranks == (3, 3)):
        raise RuntimeError("grouped_mm takes 2D or 3D operands, with offsets exactly when one of them is 2D")
    if bias is not None or out_dtype not in (None, mat_a.dtype):
        raise RuntimeError("grouped_mm supports no bias, and its output dtype must match mat_a's")
    if offs is None:
        return mat_a.bmm(mat_b)
    if (
        offs.dtype != torch.int32
        or offs.dim() != 1
        or any(m.dim() == 3 and len(m) != len(offs) for m in (mat_a, mat_b))
    ):
        raise RuntimeError("offs has to be a 1D int32 tensor with one entry for each group")
    ends = [0] * len(offs) if offs.is_meta else offs.tolist()
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    if ranks == (2, 2):
        return torch.stack([mat_a[:, group] @ mat_b[group] for group in groups])
    if ranks == (3, 2):
        return grouped_mm(mat_b.mT, mat_a.mT, offs=offs).mT.contiguous()
    # In a mixture of experts most groups are empty. The first always takes part, to keep the result differentiable.
    used = [mat_a[group] @ mat_b[i] for i, group in enumerate(groups) if group.stop > group.start or i == 0]
    return torch.cat([*used, mat_a.new_zeros(len(mat_a) - ends[-1], mat_b.shape[-1])])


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

    packed = not use_separate_proj_weight and in_proj_weight is not None
    weights = in_proj_weight.chunk(3) if packed else (q_proj_weight, k_proj_weight, v_proj_weight)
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
        attention = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p, training)
        mixed = attention @ v
        attention = attention.mean(1) if average_attn_weights else attention
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p if training else 0.0, is_causal)
    output = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return (output[:, 0], None if attention is None else attention[0]) if unbatched else (output, attention)
