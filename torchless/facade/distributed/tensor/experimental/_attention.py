"""Context parallelism: each rank has a part of the sequence, and attention alone looks across the ranks."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental._ring import Ring, RingAttention, chunks_of
from torch.nn import functional
from torchless.core.forms import registry
from torchless.errors import UnsupportedError


@dataclasses.dataclass
class _Options:
    enable_load_balance: bool = True
    rotate_method: str = "allgather"


_cp_options = _Options()


def set_rotate_method(rotate_method: str) -> None:
    """`allgather` fetches all the keys and values at once, and `alltoall` passes them around the ring."""
    if rotate_method not in ("allgather", "alltoall"):
        raise NotImplementedError(f"The keys can rotate by allgather or alltoall, and not by {rotate_method!r}")
    _cp_options.rotate_method = rotate_method


def _attention(
    mesh: DeviceMesh,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None or dropout_p:
        raise UnsupportedError("Attention under context_parallel takes neither a mask nor dropout. Use is_causal")
    if query.ndim != 4 or (is_causal and query.shape[2] != key.shape[2]):
        raise ValueError("context_parallel needs (batch, heads, sequence, features), and one sequence if it is causal")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise RuntimeError(f"The queries have {query.shape[1]} heads and the keys {key.shape[1]}, without enable_gqa")
    if is_causal and _cp_options.enable_load_balance and query.shape[2] % 2:
        raise ValueError(f"Each rank must have two equal chunks of the sequence, but this has {query.shape[2]} places")
    if torch.is_autocast_enabled(kind := query.device.type) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    gathers = _cp_options.rotate_method == "allgather"
    with torch.autocast(kind, enabled=False):
        ring = Ring(mesh.get_group(), is_causal, scale, _cp_options.enable_load_balance, gathers)
        return RingAttention.apply(query, key, value, ring)


def _chunks(rank: int, mesh: DeviceMesh) -> Sequence[int]:
    return chunks_of(rank, mesh.size(), _cp_options.enable_load_balance)


def _own_part(whole: Tensor, dim: int, mesh: DeviceMesh) -> Tensor:
    own = _chunks(mesh.get_local_rank(), mesh)
    if whole.shape[dim] % (count := len(own) * mesh.size()):
        raise AssertionError(f"The sequence's length must be a multiple of {count}, unlike {whole.shape[dim]}")
    return torch.cat([whole.detach().chunk(count, dim)[at] for at in own], dim)


@contextlib.contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: Sequence[Tensor] | None = None,
    buffer_seq_dims: Sequence[int] | None = None,
    no_restore_buffers: Collection[Tensor] | None = None,
) -> Iterator[None]:
    """In here each of `buffers` is this rank's part of itself. Those in `no_restore_buffers` stay so."""
    buffers, dims, kept = buffers or (), buffer_seq_dims or (), set(no_restore_buffers or ())
    if len(buffers) != len(dims) or not kept.issubset(buffers):
        raise ValueError("buffer_seq_dims needs an item for each buffer, and no_restore_buffers must be among them")
    parts = [_own_part(buffer, dim, mesh) for buffer, dim in zip(buffers, dims)]
    wholes = [(buffer, buffer.data) for buffer in buffers if buffer not in kept]
    attention = functools.partial(_attention, mesh)

    def intercept(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (attention if function is functional.scaled_dot_product_attention else function)(*args, **kwargs)

    try:
        for buffer, part in zip(buffers, parts):
            buffer.data = part
        with registry.intercepting(intercept):
            yield
    finally:
        for buffer, whole in wholes:
            buffer.data = whole


@torch.no_grad()
def context_parallel_unshard(mesh: DeviceMesh, buffers: Sequence[Tensor], seq_dims: Sequence[int]) -> list[Tensor]:
    """The whole sequences, in their order."""

    def whole(part: Tensor, dim: int) -> Tensor:
        chunks: dict[int, Tensor] = {}
        for rank, other in enumerate(_differentiable.stacked(part, mesh.get_group())):
            chunks.update(zip(places := _chunks(rank, mesh), other.chunk(len(places), dim)))
        return torch.cat([chunks[at] for at in sorted(chunks)], dim)

    return [whole(part, dim) for part, dim in zip(buffers, seq_dims, strict=True)]
