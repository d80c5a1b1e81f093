"""Softmax and its logarithm."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.autograd.forward import TangentOf
from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import along_dim
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start_unary
from torchless.core.primitives.checks import require_floats
from torchless.core.tensor import Tensor, allocated, devices, dtypes, empty
from torchless.core.tensor.layout import Layout, packed, wrap_dim
from torchless.core.tensor.shape_caches import shape_cache
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.common import row_reductions, row_statistics

_FEW_CLASSES = 15
_WORTH_TRANSPOSING = 1 << 13  # values, since the CPU vectorises only rows whose values are neighbours


def _in_aten(input: Tensor, dim: int, logarithm: bool = False, masked_rows_are_zero: bool = False) -> Any:
    if masked_rows_are_zero:
        return "_safe_softmax", (input, dim), {}
    return "_log_softmax" if logarithm else "_softmax", (input, dim, False), {}


def _tangent(
    call: Function,
    tangent_of: TangentOf,
    result: Tensor,
    input: Tensor,
    dim: int,
    logarithm: bool = False,
    *_: Any,
    **__: Any,
) -> Tensor:
    tangent, output = _widened(tangent_of(input), result)
    centred = tangent - (tangent * (output.exp() if logarithm else output)).sum(dim, True)
    return centred if logarithm else centred * output


@shape_cache
def _short_plan(layout: Layout, dim: int, logarithm: bool) -> tuple[Launch, Layout] | None:
    """For a few classes on the CPU."""
    if layout.device is not devices.CPU or dim != layout.rank - 1 or not 1 < layout.shape[dim] <= _FEW_CLASSES:
        return None
    out, kernel = packed(layout.shape, layout.dtype, layout.device), row_reductions.softmax_of_short
    plan = (
        fusion.stored_plan(kernel, out, layout, batch=dim, work=4 * layout.numel, logarithm=logarithm) if dim else None
    )
    return plan and (plan, out)


@primitive(spelling=_in_aten, forward=_tangent, batching=along_dim)
def row_softmax(input: Tensor, dim: int, logarithm: bool = False, masked_rows_are_zero: bool = False) -> Tensor:
    require_floats("softmax", input.dtype)
    dim = wrap_dim(dim, input.ndim)
    if not masked_rows_are_zero and (short := _short_plan(input._layout, dim, logarithm)):
        start_unary(short[0], result := allocated(short[1]), input)
        return result
    layout, width = input._layout, math.prod(input._layout.shape[dim + 1 :])
    is_across = width >= 16 and layout.contiguous and not masked_rows_are_zero
    is_large = input.is_cpu and layout.numel >= _WORTH_TRANSPOSING and layout.shape[dim] >= 16
    if is_large and not is_across and (width > 1 or layout.strides[dim] > 1):
        rows = row_softmax(input.movedim(dim, -1).contiguous(), -1, logarithm, masked_rows_are_zero)
        return rows.movedim(-1, dim).contiguous().detach()
    out = result = empty(layout.shape, layout.dtype, layout.device)
    source = input
    if is_across and input.is_cpu and layout.numel:
        out, source = (tensor.view(-1, input.shape[dim], width) for tensor in (result, input))
        fusion.materialise(input._storage)
        fusion.launch(row_statistics.softmax_across, [out], source, work=4 * out.numel(), logarithm=logarithm)
        return result
    if dim != input.ndim - 1:
        out, source = (tensor.reshape(tensor.shape or (1,)).movedim(dim, -1) for tensor in (result, input))
    options: dict[str, Any] = {"logarithm": logarithm, "masked_rows_are_zero": masked_rows_are_zero}
    fusion.launch(row_statistics.softmax, [out], source, batch=out.ndim - 1, work=4 * out.numel(), **options)
    return result


@row_softmax.backward
def _record(result: Tensor, input: Tensor, dim: int, logarithm: bool = False, *_: Any, **__: Any) -> None:
    name, rule = ("LogSoftmax", log_softmax_backward) if logarithm else ("Softmax", softmax_backward)
    record(result, name, (input, rule, result, dim, input.dtype))


def _widened(*tensors: Any) -> list[Tensor]:
    return [tensor.to(dtypes.opmath(tensor.dtype)) for tensor in tensors]


@op("torch._softmax_backward_data")
@primitive("_softmax_backward_data.default", composed=True)
def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    gradient, output = _widened(grad_output, output)
    return (output * (gradient - (gradient * output).sum(dim, True))).to(input_dtype)


@primitive("_log_softmax_backward_data.default", composed=True)
def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    gradient, output = _widened(grad_output, output)
    return (gradient - output.exp() * gradient.sum(dim, True)).to(input_dtype)


@op("softmax", "torch.special.softmax")
@autocast(gpu="float32")
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return row_softmax(input if dtype is None else input.to(dtype), dim)


@op("log_softmax", "torch.special.log_softmax")
@autocast(gpu="float32")
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return row_softmax(input if dtype is None else input.to(dtype), dim, True)


@op_family(*(f"torch.nn.functional.{name}" for name in ("softmax", "softmin", "log_softmax")))
@autocast(gpu="float32")
def _functional(name: str, input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    dim = int(input.ndim not in (0, 1, 3)) if dim is None else dim
    return (log_softmax if name == "log_softmax" else softmax)(-input if name == "softmin" else input, dim, dtype)
