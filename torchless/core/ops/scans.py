"""Running sums, products and extremes along a dimension."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.autograd.forward import TangentOf
from torchless.core.autograd.graph import differentiated, named, record
from torchless.core.dispatch.batching import along_dim
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion
from torchless.core.primitives import return_types
from torchless.core.primitives.pointwise import elementwise
from torchless.core.primitives.reducing import positions_along
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.core.tensor.layout import wrap_dim
from torchless.errors import UnsupportedError
from torchless.mappings.kernels.common import reduce_loops, scan_loops

_BLOCK = 32  # values for one GPU thread
_ENOUGH_ROWS = 1 << 15  # to keep a GPU busy with one thread for each


def _scan_in_aten(input: Tensor, dim: int, kind: str, dtype: dtypes.dtype) -> Any:
    name = {"sum": "cumsum", "product": "cumprod", "logsumexp": "logcumsumexp"}.get(kind)
    return name and (name, (input, dim), {} if dtype is accumulated(input, None)[1] else {"dtype": dtype})


def _scan_tangent(
    call: Function, tangent_of: TangentOf, result: Tensor, input: Tensor, dim: int, kind: str, dtype: Any
) -> Any:
    return call(tangent_of(input), dim, kind, dtype) if kind == "sum" else NotImplemented


@primitive(spelling=_scan_in_aten, forward=_scan_tangent, batching=along_dim)
def scanned(input: Tensor, dim: int, kind: str, dtype: dtypes.dtype) -> Tensor:
    """The running `sum`, `product`, `max`, `min` or `logsumexp` along a wrapped `dim`. Extremes have no gradient."""
    result = empty(input._layout.shape, dtype, input.device)
    if not input.ndim:
        return result.copy_(input)
    out, source, batch = result.transpose(dim, -1), input.transpose(dim, -1), input.ndim - 1
    on_cpu, length = input.device is devices.CPU, input.shape[dim]
    if on_cpu or length <= 4 * _BLOCK or input.numel() >= _ENOUGH_ROWS * length:
        # Each step of a logsumexp waits long for the one before, so even rows that lie apart advance together.
        is_slow = on_cpu and kind == "logsumexp"
        tile = 256 if on_cpu and result.stride(dim) >= 8 else 8 if is_slow and input.numel() >= 8 * length else 1
        work = input.numel() * (32 if is_slow else 1)
        fusion.launch(scan_loops.scan, [out], source, batch=batch, work=work, kind=kind, tile=tile)
        return result
    totals = empty((*out.shape[:-1], length // _BLOCK), dtypes.opmath(dtype), input.device)
    fusion.launch(scan_loops.block_totals, [totals], source, batch=batch, kind=kind, block=_BLOCK)
    carried = scanned(totals, batch, kind, totals.dtype)
    fusion.launch(scan_loops.scan_blocks, [out], source, carried, batch=batch, kind=kind, block=_BLOCK)
    return result


def _cumsum_gradient(gradient: Tensor, dim: int) -> Tensor:
    return _running("cumsum", gradient.flip(dim), dim).flip(dim)


@scanned.backward
def _record_scan(result: Tensor, input: Tensor, dim: int, kind: str, dtype: dtypes.dtype) -> None:
    if kind == "sum":
        record(result, "Cumsum", (input, _cumsum_gradient, dim))
    elif kind == "product":
        record(result, "Cumprod", (input, _cumprod_gradient, input, dim))
    elif kind == "logsumexp":
        record(result, "Logcumsumexp", (input, _logcumsumexp_gradient, input, result, dim))


def accumulated(input: Tensor, dtype: Any) -> tuple[Tensor, dtypes.dtype]:
    """The operand and the result's dtype of a sum or a product."""
    if dtype is None:
        return input, dtypes.int64 if input._layout.dtype._kind in "bi" else input._layout.dtype
    return input.to(dtype), dtypes.parse(dtype)


def _shifted(input: Tensor, dim: int, steps: int, fill: float) -> Tensor:
    """Values moved `steps` places later along `dim`, or earlier if that is negative."""
    result = input.new_full(input.shape, fill)
    if (kept := input.shape[dim] - abs(steps)) > 0:
        result.narrow(dim, max(steps, 0), kept).copy_(input.narrow(dim, max(-steps, 0), kept))
    return result


def product_before(input: Tensor, dim: int) -> Tensor:
    """The product of the values before each one."""
    return _running("cumprod", _shifted(input, dim, 1, 1), dim)


@op_family("cumsum", "cumsum_", "cumprod", "cumprod_")
@autocast(gpu="float32")
def _running(name: str, input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    dim, (source, dtype) = wrap_dim(dim, input.ndim), accumulated(input, dtype)
    return scanned(source, dim, "sum" if name == "cumsum" else "product", dtype)


def _cumprod_gradient(gradient: Tensor, input: Tensor, dim: int) -> Tensor:
    """Solves `later[i] = gradient[i] + input[i + 1] * later[i + 1]` by doubling, with no division by zeros."""
    if not input.ndim:
        return gradient
    input = input.conj().to(dtypes.opmath(input.dtype))
    later, factor, reach = gradient, _shifted(input, dim, -1, 0), 1
    while reach < input.shape[dim]:
        later = later + factor * _shifted(later, dim, -reach, 0)
        factor, reach = factor * _shifted(factor, dim, -reach, 0), reach * 2
    return later * product_before(input, dim)


@op("logcumsumexp")
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    if input.dtype.is_complex:
        raise UnsupportedError("logcumsumexp of complex values is not supported. Use x.exp().cumsum(dim).log().")
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"\"logcumsumexp\" not implemented for '{input.dtype._label}'")
    return scanned(input, wrap_dim(dim, input.ndim), "logsumexp", input.dtype)


def _logcumsumexp_gradient(gradient: Tensor, input: Tensor, result: Tensor, dim: int) -> Tensor:
    def share(weights: Tensor) -> Tensor:
        """What the positive weights contribute, summed as logarithms so that nothing overflows."""
        counts = weights > 0
        logarithms = (weights.where(counts, 1).log() - result).where(counts, -math.inf)
        return (logcumsumexp(logarithms.flip(dim), dim).flip(dim) + input).exp()

    return share(gradient) - share(-gradient)


@op_family("cummax", "cummin")
def _running_extreme(name: str, input: Tensor, dim: int) -> Any:
    if input.dtype.is_complex:
        raise NotImplementedError(f"\"{name}\" not implemented for '{input.dtype._label}'")
    dim, pair = wrap_dim(dim, input.ndim), return_types.BY_NAME[name]
    if not input.ndim:
        return pair((input.clone(), input.new_zeros((), dtype=dtypes.int64)))
    values = scanned(input.detach(), dim, name.removeprefix("cum"), input.dtype)
    candidates = positions_along(input, dim).where(elementwise(reduce_loops.attains)(input, values), 0)
    indices = scanned(candidates, dim, "max", dtypes.int64)
    return pair((named(input.gather(dim, indices), name.title()) if differentiated(input) else values, indices))
