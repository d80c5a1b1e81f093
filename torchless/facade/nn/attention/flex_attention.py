"""FlexAttention as uncompiled PyTorch runs it: the whole mask is made, so no block is skipped."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._refusal import refusing

Mod = Callable[..., Tensor]
_DEFAULT_SPARSE_BLOCK_SIZE = 128


class AuxRequest(NamedTuple):
    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    lse: Tensor | None = None
    max_scores: Tensor | None = None


@dataclass(eq=False)
class BlockMask:
    shape: tuple[int, int, int, int]
    BLOCK_SIZE: tuple[int, int]
    mask_mod: Mod

    from_kv_blocks = refusing(__name__, "BlockMask.from_kv_blocks", "pass create_block_mask a function")

    @property
    def seq_lengths(self) -> tuple[int, int]:
        return self.shape[2:]

    def to(self, device: Any) -> "BlockMask":
        """It holds no tensor: the mask is made where it is used."""
        return self


def _everywhere(mod: Mod, shape: Sequence[int], device: Any, *scores: Tensor) -> Tensor:
    """`mod(*scores, batch, head, query, key)` at every position."""
    for dim in reversed(range(4)):
        mod = torch.vmap(mod, in_dims=(*[0] * len(scores), *(0 if other == dim else None for other in range(4))))
    return mod(*scores, *(torch.arange(size, device=device) for size in shape))


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    return batch.new_ones((), dtype=torch.bool)


def _joined(join: Callable[[Tensor, Tensor], Tensor], start: bool, mask_mods: Sequence[Mod]) -> Mod:
    if not all(map(callable, mask_mods)):
        raise RuntimeError(f"Each mask must be a function, unlike some of {mask_mods}")

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        masks = (each(b, h, q_idx, kv_idx) for each in mask_mods)
        return functools.reduce(join, masks, b.new_full((), start, dtype=torch.bool))

    return mask_mod


def and_masks(*mask_mods: Mod) -> Mod:
    return _joined(operator.and_, True, mask_mods)


def or_masks(*mask_mods: Mod) -> Mod:
    return _joined(operator.or_, False, mask_mods)


def create_mask(mod_fn: Mod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None) -> Tensor:
    """Of a function of scores, the mask is where it leaves them finite."""
    shape, device = (B or 1, H or 1, Q_LEN, KV_LEN), device or torch.accelerator.current_accelerator() or "cpu"
    if sum(each.default is each.empty for each in inspect.signature(mod_fn).parameters.values()) == 4:
        return _everywhere(mod_fn, shape, device)
    return ~_everywhere(mod_fn, shape, device, torch.zeros(shape, device=device)).isneginf()


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = _DEFAULT_SPARSE_BLOCK_SIZE,
    _compile: bool = False,
) -> BlockMask:
    sizes = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    return BlockMask((B or 1, H or 1, Q_LEN, KV_LEN), sizes, mask_mod)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`kernel_options` change no result."""
    if {query.ndim, key.ndim, value.ndim} != {4} or {key.dtype, value.dtype} != {query.dtype}:
        raise ValueError("Expected query, key and value to have 4 dimensions and the same dtype")
    groups, rest = divmod(query.shape[1], key.shape[1])
    if rest or (groups > 1 and not enable_gqa):
        raise ValueError("Expected query and key to have as many heads, or with enable_gqa=True a multiple")
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux")
    if block_mask is not None and block_mask.seq_lengths != (query.shape[2], key.shape[2]):
        raise ValueError(f"block_mask was created for the lengths {block_mask.seq_lengths}, which the inputs lack")

    precise = torch.promote_types(query.dtype, torch.float32)
    key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
    scores = (query.to(precise) @ key.to(precise).mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = _everywhere(score_mod, scores.shape, scores.device, scores).to(precise)
    if block_mask is not None:
        scores = scores.where(_everywhere(block_mask.mask_mod, scores.shape, scores.device), -torch.inf)
    peaks = scores.amax(-1)
    blind = (peaks == -torch.inf)[..., None]  # such a query gives zeros, not NaN
    output = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(query.dtype) @ value
    if return_aux is not None:
        lse = scores.logsumexp(-1) if return_aux.lse else None
        return output, AuxOutput(lse, peaks if return_aux.max_scores else None)
    return (output, scores.logsumexp(-1)) if return_lse else output
