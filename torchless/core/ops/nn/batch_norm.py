"""Normalisation over batches, instances, neighbouring channels and vectors; distances between vectors."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op
from torchless.core.ops import standardizing
from torchless.core.ops.nn.common import along, functional, in_format_of, ops, widened
from torchless.core.ops.reductions import total
from torchless.core.ops.statistics import moments_dtype
from torchless.core.primitives.checks import require_floats
from torchless.core.primitives.pointwise import elementwise, unstored
from torchless.core.primitives.reducing import count_over
from torchless.core.tensor import Tensor, dtypes
from torchless.mappings.kernels.common import reduce_loops, row_statistics

_moving_average = elementwise(row_statistics.moving_average)
_squared_distance = elementwise(reduce_loops.squared_distance).of_two


def _statistics(input: Tensor, dims: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the reciprocal of the standard deviation, and the variance."""
    precise, count, opmath = moments_dtype(input), count_over(input, dims), dtypes.opmath(input.dtype)
    mean = total(input, dims, precise, True, count)
    variance = total(_squared_distance(unstored(input, input.dtype), mean), dims, precise, True, count)
    return mean.to(opmath), (variance + eps).rsqrt().to(opmath), variance.detach().to(opmath)


def _standardize(
    input: Tensor,
    dims: list[int] | None,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise each channel by its statistics over `dims`, or with None by the running ones.

    Returns the result, the mean and the reciprocal of the standard deviation.
    """

    def by_channel(values: Tensor) -> Tensor:
        return along(widened(values), 1 - input.dim())

    require_floats("batch_norm", input.dtype)
    if input.numel() == 0:
        return input.clone(), input.new_empty(0), input.new_empty(0)
    channels, dtype = input._layout.shape[1], input._layout.dtype
    for name, values in zip(("running_mean", "running_var", "weight", "bias"), (*running, weight, bias)):
        if values is not None and values._layout.numel != channels:
            raise RuntimeError(f"{name} should contain {channels} elements not {values.numel()}")
        if (
            values is not None
            and values.dtype is not dtype
            and values.dtype is not dtypes.promote_types(dtype, dtypes.float32)
        ):
            raise RuntimeError(f"expected {name} to have the input's dtype {dtype}, but found {values.dtype}")
    running_mean, running_var = running
    weight, bias = (None if values is None else by_channel(values) for values in (weight, bias))
    if dims is not None:
        method = standardizing.Method("NativeBatchNorm", _statistics, (tuple(dims), eps))
        result, mean, inverse, variance = standardizing.standardized(input, weight, bias, method)
        count, observed = count_over(input, tuple(dims)), (mean.detach(), variance)
        for average, latest, unbiasing in zip(running, observed, (1, count / max(count - 1, 1)), strict=True):
            if average is not None:
                latest = latest.flatten(1).mean(0) if len(latest) > 1 else latest.view(-1)
                (average := average.data).copy_(_moving_average(average, latest, momentum, 1 - momentum, unbiasing))
    elif running_mean is None or running_var is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    else:
        mean, inverse = by_channel(running_mean.detach()), (by_channel(running_var.detach()) + eps).rsqrt()
        scale = inverse if weight is None else inverse * weight
        result = standardizing.normalize(input, mean, scale, None, bias).to(input.dtype)
    return in_format_of(input, result), mean, inverse


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def check_batch(input: Tensor, training: bool, eps: float) -> None:
    if training and input.shape[0] * math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm eps must be non-negative, and positive during training, but got {eps}")


@functional
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    check_batch(input, training, eps)
    dims = _all_but_channels(input) if training else None
    return _standardize(input, dims, (running_mean, running_var), weight, bias, momentum, eps)[0]


@op("torch.native_batch_norm")
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    dims = _all_but_channels(input) if training else None
    result, *statistics = _standardize(input, dims, (running_mean, running_var), weight, bias, momentum, eps)
    dtype = next(tensor.dtype for tensor in (weight, running_mean, input) if tensor is not None)
    return result, *(values.detach().flatten()[: None if training else 0].to(dtype) for values in statistics)


@functional
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats and math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    dims = _all_but_channels(input)[1:] if use_input_stats else None
    return _standardize(input.contiguous(), dims, (running_mean, running_var), weight, bias, momentum, eps)[0]


@functional
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    if input.dim() < 3:
        raise ValueError(f"Expected 3D or higher dimensionality input (got {input.dim()} dimensions)")
    if input.numel() == 0:
        return input
    squares = ops.constant_pad_nd(widened(input).square(), [0, 0] * (input.dim() - 2) + [size // 2, (size - 1) // 2], 0)
    mean = squares.unfold(1, size, 1).sum(-1).div(size, rounding_mode=None if input.is_floating_point() else "trunc")
    result = input / (mean * alpha + k) ** beta
    return result.to(input.dtype) if input.is_floating_point() else result


@functional
@autocast(gpu="float32")
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    return ops.div(input, input.norm(p, dim, keepdim=True).clamp_min(eps), out=out)


@op("torch.norm_except_dim")
def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    if dim == -1:  # PyTorch's mark for the norm of the whole tensor
        return v.norm(pow)
    shape = [1] * v.dim()
    shape[dim] = v.shape[dim]
    return v.movedim(dim, 0).reshape(v.shape[dim], -1).norm(pow, 1).reshape(shape)


@op("torch._weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    wide = widened(v)
    return (wide * (g / norm_except_dim(wide, 2, dim))).to(v.dtype)


@op("torch.cosine_similarity")
@functional
@autocast(gpu="float32")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(vectors: Tensor) -> Tensor:
        norm = vectors.norm(2, dim, keepdim=True)
        return vectors / (norm + (eps - norm.detach()).clamp_min(0))  # the floor does not cut off the gradient

    dtype = ops.result_type(x1, x2)
    if not dtype.is_floating_point:
        raise RuntimeError(f"cosine_similarity needs floats, but its operands promote to {dtype}")
    x1, x2 = ops.broadcast_tensors(widened(x1.to(dtype)), widened(x2.to(dtype)))
    return (unit(x1) * unit(x2)).sum(dim).to(dtype)


@op("torch.pairwise_distance")
@functional
@autocast(gpu="float32")
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@op("torch.pdist")
@functional
@autocast(gpu="float32")
def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.dim() != 2 or p < 0 or not input.is_floating_point():
        raise RuntimeError(
            f"pdist needs a 2D floating-point tensor and a non-negative p, got {input.dim()}D {input.dtype} and {p}"
        )
    first, second = ops.triu_indices(len(input), len(input), 1, device=input.device)
    differences = input.index_select(0, first) - input.index_select(0, second)
    return differences.norm(p, 1) if p and input.shape[1] else differences.sign().abs().sum(1)
