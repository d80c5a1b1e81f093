"""ATen's operators for whole recurrent and transformer layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import rnn
from torchless.core.ops.nn import recurrent
from torchless.core.ops.nn.recurrent import State
from torchless.mappings.kernels.common.rnn_cells import WEIGHTS_GATES

_KEY_PADDING = 1  # as a `mask_type`


def _state(hx: Any) -> State:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)


def _cell(mode: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = _state(hx)
    state = recurrent.step(mode, F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if mode == "LSTM" else state[0]


def _layers(
    mode: str,
    rows: Tensor,
    sizes: list[int],
    hx: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    directions, state = 1 + bidirectional, _state(hx)
    each = len(weights) // (layers * directions)

    def direction(number: int, rows: Tensor, start: State) -> recurrent.Direction:
        w_ih, w_hh, *rest = weights[number * each :][:each]
        b_ih, b_hh, projection = (*(() if has_biases else (None, None)), *rest, None)[:3]
        _check_sizes(mode, sizes, tuple(part[number % directions] for part in start), w_ih, w_hh, b_hh)
        return recurrent.Direction(F.linear(rows, w_ih, b_ih), w_hh, b_hh, projection)

    def sweep_layer(layer: int, rows: Tensor, start: State) -> tuple[Tensor, State]:
        both = [direction(layer * directions + at, rows, start) for at in range(directions)]
        return recurrent.sweep(mode, sizes, both, start)

    if any(len(part) != layers * directions for part in state):
        raise RuntimeError(f"Expected {layers * directions} hidden states, got {[len(part) for part in state]}")
    output, state = recurrent.stacked(sweep_layer, rows, state, layers, dropout, train)
    return output, *state


def _check_sizes(mode: str, sizes: list[int], start: State, w_ih: Tensor, w_hh: Tensor, bias: Tensor | None) -> None:
    """The kernel for a whole sequence relies on these."""
    size = start[-1].shape[-1]
    gates, widths = WEIGHTS_GATES[mode] * size, (w_hh.shape[-1], size)[: 1 + (mode == "LSTM")]
    found = [
        *(part.shape for part in start),
        w_ih.shape[:-1],
        w_hh.shape[:-1],
        (gates,) if bias is None else bias.shape,
    ]
    if not sizes or found != [*((sizes[0], width) for width in widths), (gates,), (gates,), (gates,)]:
        raise RuntimeError(f"The hidden state and the weights of this {mode} do not fit its input or each other")


def _sequence(mode: str, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    if type(arguments[2]) is not bool:  # a packed sequence, which has its batch sizes first
        return _layers(mode, input, arguments[0].tolist(), *arguments[1:])
    *arguments, batch_first = arguments  # type: ignore[assignment]
    input = input.transpose(0, 1) if batch_first else input
    steps, batch, _ = input.shape
    output, *state = _layers(mode, input.flatten(0, 1), [batch] * steps, *arguments)
    output = output.unflatten(0, (steps, batch))
    return output.transpose(0, 1) if batch_first else output, *state


def _pad_packed(data: Tensor, sizes: Tensor, batch_first: bool, padding: Any, total_length: int) -> Any:
    length = total_length if total_length > 0 else None
    return rnn.pad_packed_sequence(rnn.PackedSequence(data, sizes), batch_first, padding, length)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {}
    if mask is not None:
        mask = mask.bool()  # ATen hides a key wherever the mask is not zero, whatever it holds
        is_padding = mask.dim() == 2 and mask_type == _KEY_PADDING
        options = (
            {"key_padding_mask": mask} if is_padding else {"attn_mask": mask.flatten(0, 1) if mask.dim() == 4 else mask}
        )
    inputs: Any = (each.transpose(0, 1) for each in (query, key, value))
    layer: Any = embed_dim, heads, qkv_weight, qkv_bias, None, None, False, 0.0, out_weight, out_bias, False
    options |= {"need_weights": need_weights, "average_attn_weights": average_weights}
    output, weights = F.multi_head_attention_forward(*inputs, *layer, **options)
    return output.transpose(0, 1).contiguous(), weights


def _encoder_layer(src: Tensor, *layer: Any) -> Tensor:
    if src.is_nested:
        lengths, padded = [len(member) for member in src.unbind()], src.to_padded_tensor(0.0)
        padding = torch.arange(padded.shape[1], device=src.device) >= torch.tensor(lengths, device=src.device)[:, None]
        return _nested(_encoder_layer(padded, *layer[:17], padding, _KEY_PADDING), lengths)
    attention, (use_gelu, norm_first, eps), norms, linears = layer[:6], layer[6:9], layer[9:13], layer[13:17]
    mask, mask_type = (*layer[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, *attention, mask, False, True, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *linears[:2])), *linears[2:])

    for block, norm in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            src = src + block(F.layer_norm(src, src.shape[-1:], *norm, eps))
        else:
            src = F.layer_norm(src + block(src), src.shape[-1:], *norm, eps)
    return src


def _nested(padded: Tensor, lengths: list[int]) -> Tensor:
    return torch.nested.as_nested_tensor([row[:length] for row, length in zip(padded, lengths)])


def _is_left_aligned(padded: Tensor, mask: Tensor) -> bool:
    return not (mask[:, 1:] & ~mask[:, :-1]).any()


def _nested_from_mask(padded: Tensor, mask: Tensor, mask_check: bool = True) -> Tensor:
    if mask_check and not _is_left_aligned(padded, mask):
        raise RuntimeError("Mask must be left-aligned without gaps")
    return _nested(padded, mask.long().cumprod(1).sum(1).tolist())


OPERATORS: dict[str, Callable[..., Any]] = {
    **{mode.lower(): functools.partial(_sequence, mode) for mode in WEIGHTS_GATES},
    **{f"{mode.lower()}_cell": functools.partial(_cell, mode) for mode in WEIGHTS_GATES},
    "_pack_padded_sequence": lambda *arguments: rnn.pack_padded_sequence(*arguments)[:2],
    "_pad_packed_sequence": _pad_packed,
    "_pack_sequence": lambda *fields: fields,
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_nested_tensor_from_mask": _nested_from_mask,
    "_nested_tensor_from_mask_left_aligned": _is_left_aligned,
    "to_padded_tensor": lambda self, *arguments: self.to_padded_tensor(*arguments),
}
