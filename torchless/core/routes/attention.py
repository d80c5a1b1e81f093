"""Poses fused attention. Its operands are a query, a key, a value, and a mask, spans and slopes that may be None."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.settings import route_cache
from torchless.core.routes.problems import Attention
from torchless.core.routes.selection import select
from torchless.core.tensor import Tensor, dtypes, strides, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.mappings.kernels.common.online_softmax import LOGSUMEXP_TERMS

Lengths = Sequence[tuple[int, int]]
"""The numbers of queries and keys of sequences that are packed end to end, and that the spans describe too."""


class Settings(NamedTuple):
    scale: float
    causal: bool
    softcap: float = 0.0
    lengths: Lengths = ()


def layouts_of(operands: Sequence[Any]) -> list[Any]:
    return [None if operand is None else operand._layout for operand in operands]


@route_cache
def _route(kind: str, causal: bool, softcap: float, result: Layout, *operands: Any) -> Any:
    if result.backend is None or not result.numel or not operands[1].numel:
        return None
    out = strides.reshaped(result, (*operands[0].shape[:-1], -1))
    assert out is not None
    return select(Attention(kind, out, *operands)._replace(causal=causal, softcap=softcap))


forward_route = functools.partial(_route, "attention")


def fused(layout: Layout, operands: Sequence[Any], settings: Settings) -> Tensor | None:
    """None where there is no kernel for these. Autograd is not told."""
    scale, causal, softcap, _ = settings
    route = forward_route(causal, softcap, layout, *layouts_of(operands))
    return route and wrap(route(scale, *[each for each in operands if each is not None])._storage, layout)


def with_logsumexp(layout: Layout, operands: Sequence[Any], settings: Settings) -> tuple[Tensor, Tensor] | None:
    """`fused`, and the terms of each query's logsumexp."""
    (*rows, _), value_dim = operands[0].shape, layout.shape[-1]
    wider = packed((*rows, value_dim + LOGSUMEXP_TERMS), dtypes.opmath(layout.dtype), layout.device)
    if not value_dim or (both := fused(wider, operands, settings)) is None:
        return None
    return copied(both[..., :value_dim].view(layout.shape), layout), both[..., value_dim:].clone()


def gradients(do: Tensor, logsumexp: Tensor, delta: Tensor, operands: Sequence[Any], settings: Settings) -> Any:
    """Of the query, key and value. None where there is no kernel for them."""
    route = _route("attention backward", settings.causal, settings.softcap, do._layout, *layouts_of(operands))
    return route and route(settings.scale, logsumexp, delta, do, *[each for each in operands if each is not None])
