"""Masks that are described and not stored: triangles, windows, and sequences that lie end to end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

import torch
from torch import Tensor
from torchless.extensions.attention.calls import Call, Window

_FROM_START, _FROM_END = Window(None, 0, from_end=False), Window(None, 0)


class AttentionBias:
    """A subclass of a program's own has `materialize`, and its result is added to the scores."""

    def materialize(self, shape: Sequence[int], dtype: Any = torch.float32, device: Any = "cpu") -> Tensor:
        raise NotImplementedError

    def _applied(self, call: Call, query: Tensor, key: Tensor) -> Call:
        shape = len(query), *query.shape[2:-1], query.shape[1], key.shape[1]
        return call._replace(mask=self.materialize(shape, query.dtype, query.device))


class _Windowed(AttentionBias):
    _whole: ClassVar[Window] = Window()

    @property
    def _window(self) -> Window:
        size = getattr(self, "_window_size", None)  # which counts the key on the diagonal
        return self._whole if size is None else self._whole._replace(left=size - 1)

    def __post_init__(self) -> None:
        if min(self._window.left or 0, self._window.right or 0) < 0:
            raise ValueError(f"The window of {type(self).__name__} must hold the key on the diagonal")

    def to(self, device: Any) -> Self:
        return self

    def _spans(self, queries: int, keys: int) -> np.ndarray:
        return self._window.spans([queries], [0], [keys])

    def materialize(self, shape: Sequence[int], dtype: Any = torch.float32, device: Any = "cpu") -> Tensor:
        spans, keys = torch.tensor(self._spans(*shape[-2:]), device=device), torch.arange(shape[-1], device=device)
        is_hidden = (keys < spans[:, :1]) | (keys >= spans[:, 1:2])
        return torch.zeros(tuple(shape), dtype=dtype, device=device).masked_fill(is_hidden, -math.inf)

    def _applied(self, call: Call, query: Tensor, key: Tensor) -> Call:
        return call.within(self._window, query.shape[1], key.shape[1])


class LowerTriangularMask(_Windowed):
    _whole = _FROM_START

    def __init__(self, device: Any = None) -> None:
        """It holds nothing, so it serves on any device."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> Self:
        return type(self)(self._bias.to(device))

    def materialize(self, shape: Sequence[int], dtype: Any = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def _applied(self, call: Call, query: Tensor, key: Tensor) -> Call:
        return super()._applied(call._replace(mask=self._bias), query, key)


class LowerTriangularFromBottomRightMask(_Windowed):
    _whole = _FROM_END

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(_Windowed):
    window_left: int
    window_right: int

    @property
    def _window(self) -> Window:
        return Window(self.window_left, self.window_right)


@dataclass
class _SeqLenInfo:
    """Sequences end to end. Each may leave the end of its room unused."""

    seqstart_py: list[int]
    seqlen_py: list[int]
    device: Any = None

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> Self:
        lengths = [int(length) for length in seqlens]
        if min(lengths, default=0) < 0:
            raise ValueError(f"A sequence cannot have a negative length, as in {lengths}")
        return cls([0, *itertools.accumulate(lengths)], lengths, device)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device or torch.accelerator.current_accelerator())

    seqstart = property(lambda self: self._tensor(self.seqstart_py))
    seqlen = property(lambda self: self._tensor(self.seqlen_py))
    max_seqlen = property(lambda self: max(self.seqlen_py))
    min_seqlen = property(lambda self: min(self.seqlen_py))

    def to(self, device: Any) -> Self:
        return replace(self, device=device)

    def intervals(self) -> Iterable[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"Expected a tensor of (1, {self.seqstart_py[-1]}, ...), not {tuple(x.shape)}")
        counts = batch_sizes or [1] * len(self.seqlen_py)
        sizes = np.diff(np.take(self.seqstart_py, [0, *itertools.accumulate(counts)])).tolist()
        return [part[0].unflatten(0, (count, part.shape[1] // count)) for part, count in zip(x.split(sizes, 1), counts)]


@dataclass
class _Blocks(_Windowed):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.q_seqinfo.seqlen_py) != len(self.k_seqinfo.seqlen_py):
            raise AssertionError("The queries and keys must have the same number of sequences")

    def to(self, device: Any) -> Self:
        return replace(self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device))

    def _check_sizes(self, queries: int, keys: int) -> None:
        if (totals := (self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1])) != (queries, keys):
            raise ValueError(f"The mask is for {totals[0]} queries and {totals[1]} keys, not {queries} and {keys}")

    def _spans(self, queries: int, keys: int) -> np.ndarray:
        self._check_sizes(queries, keys)
        return self._window.spans(self.q_seqinfo.seqlen_py, *zip(*self.k_seqinfo.intervals()))

    def _applied(self, call: Call, query: Tensor, key: Tensor) -> Call:
        if len(query) != 1:
            raise ValueError(f"With {type(self).__name__}, the sequences lie end to end in a batch of 1")
        self._check_sizes(query.shape[1], key.shape[1])
        starts = self.q_seqinfo.seqstart_py, [0, *itertools.accumulate(self.k_seqinfo.seqlen_py)]
        return call.packed(self._window, starts, starts[0][-1], starts[1][-1])


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten(0, 1) for each in tensors])[None]


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Self:
        lengths = q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen
        of_queries, of_keys = (_SeqLenInfo.from_seqlens(each, device=device) for each in lengths)
        return cls(of_queries, of_keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        mask = cls.from_seqlens([each.shape[1] for each in tensors for _ in range(len(each))])
        return replace(mask, _batch_sizes=[*map(len, tensors)]), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        (mask, query), (of_keys, key) = cls.from_tensor_list(tensors_q), cls.from_tensor_list(tensors_k)
        return replace(mask, k_seqinfo=of_keys.k_seqinfo), query, key, None if tensors_v is None else _joined(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def _as(self, kind: type[BlockDiagonalMask], *window_size: int) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window_size)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _whole = _FROM_START


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _whole = _FROM_END


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class BlockDiagonalPaddedKeysMask(_Blocks):
    """For a cache, in which each sequence has `kv_padding` places."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> Self:
        """`causal_diagonal` has no effect in xformers either."""
        of_keys = _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        if of_keys.max_seqlen > kv_padding:
            raise AssertionError(f"The lengths {kv_seqlen} do not fit into {kv_padding} places")
        of_keys.seqstart_py = [at * kv_padding for at in range(len(kv_seqlen) + 1)]
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), of_keys)

    def _applied(self, call: Call, query: Tensor, key: Tensor) -> Call:
        """The unused places may hold anything, so they are left out."""
        used = np.concatenate([np.arange(*each) for each in self.k_seqinfo.intervals()])
        return super()._applied(call, query, key)._replace(used_keys=used)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _whole = _FROM_END
