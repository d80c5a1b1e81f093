"""Loss functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from torchless.core.autograd.graph import named
from torchless.core.dispatch.traits import autocast
from torchless.core.lazy.observing import warn
from torchless.core.ops.nn.batch_norm import pairwise_distance
from torchless.core.ops.nn.class_loss import is_usual, usual_loss
from torchless.core.ops.nn.common import F, along, functional, ops, positions, widened
from torchless.core.ops.nn.loss_reduction import check, resolve
from torchless.core.primitives.checks import forbid
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor, dtypes
from torchless.errors import UnsupportedError
from torchless.mappings.elementwise import losses

Flag = bool | None
_EPSILON = 1e-12
_squared_error, _cross_entropy = elementwise(losses.squared_error).of_two, elementwise(losses.cross_entropy).of_two
_smoothed_error, _is_no_probability = elementwise(losses.smoothed_error), elementwise(losses.is_no_probability).of_one
_cross_entropy_of_logits = elementwise(losses.cross_entropy_of_logits)


def reduced(loss: Tensor, reduction: str, *sources: Tensor) -> Tensor:
    """Reduce `loss`, then round it to the precision of `sources` if that is narrower."""
    check(reduction)
    result = loss.mean() if reduction == "mean" else loss.sum() if reduction == "sum" else loss
    if not sources or sources[0].dtype is sources[-1].dtype is result.dtype:
        return result
    dtype = ops.result_type(sources[0], sources[-1])
    return result.to(dtype) if dtype.is_floating_point else result


def _compared(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if input.shape != target.shape:
        warn(
            f"Using a target size ({target.shape}) that is different to the input size ({input.shape}). "
            "This will likely lead to incorrect results due to broadcasting.",
            stacklevel=3,
        )
    return widened(input), widened(target)


def _require_same_shape(name: str, other: Tensor, input: Tensor) -> None:
    if other.shape != input.shape:
        raise ValueError(f"{name} size ({other.shape}) must be the same as input size ({input.shape})")


def _weighted(loss: Tensor, weight: Tensor | None, reduction: str, input: Tensor, target: Tensor) -> Tensor:
    if weight is None:
        return reduced(loss, reduction, input, target)
    _require_same_shape("Weight", weight, input)
    if reduction == "mean":
        return reduced(loss * weight / weight.sum(), "sum", input, target)
    return reduced(loss * weight, reduction, input, target)


@functional
@autocast("float32")
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    distances = operator.sub(*_compared(input, target)).abs()
    return _weighted(distances, weight, resolve(size_average, reduce, reduction), input, target)


@functional
@autocast("float32")
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    squares = _squared_error(*_compared(input, target))
    return named(_weighted(squares, weight, resolve(size_average, reduce, reduction), input, target), "MseLoss")


def _smoothed_distance(input: Tensor, target: Tensor, width: float) -> Tensor:
    input, target = _compared(input, target)
    return _smoothed_error(input, target, width) if width else (input - target).abs()


@functional
@autocast("float32")
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    if beta < 0:
        raise RuntimeError("smooth_l1_loss does not support negative values for beta.")
    return reduced(_smoothed_distance(input, target, beta), resolve(size_average, reduce, reduction), input, target)


@functional
@autocast("float32")
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    if delta <= 0:
        raise RuntimeError("huber_loss does not support non-positive values for delta.")
    loss = _smoothed_distance(input, target, delta) * delta
    if weight is not None:
        _require_same_shape("Weight", weight, input)
    return reduced(loss if weight is None else loss * weight, reduction, input, target)


def _class_dim(input: Tensor) -> int:
    return 0 if input.dim() == 1 else 1


def _check_class_weight(weight: Tensor | None, classes: int) -> None:
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"weight should be defined for all {classes} classes or none, but got shape {list(weight.shape)}"
        )


def _class_loss(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """The negative log likelihood of class indices, mixed by `smoothing` with that of all classes."""
    if log_probs.dim() == 0:
        raise ValueError("Expected 1 or more dimensions (got 0)")
    dim = _class_dim(log_probs)
    classes = log_probs.shape[dim]
    if dim == 0 and target.dim() == 1:
        if len(target) != 1:
            raise ValueError(f"For 1D input, 1D target must have size 1, but got target size: {len(target)}")
        target = target[0]
    if dim == 1 and len(log_probs) != (size := len(target) if target.dim() else 0):
        raise ValueError(f"Expected input batch_size ({len(log_probs)}) to match target batch_size ({size}).")
    if target.shape != (expected := (*log_probs.shape[:dim], *log_probs.shape[2:])):
        raise RuntimeError(f"Expected target size {list(expected)}, got {list(target.shape)}")
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype}")
    _check_class_weight(weight, classes)
    target = target.long()
    counted = target != ignore_index
    target = target.where(counted, 0)
    if target.device.type == "cpu":
        forbid((target < 0) | (target >= classes), IndexError, "Target {} is out of bounds.", target)
    weighted = widened(log_probs)
    share = counted if weight is None else widened(weight)[target] * counted
    loss = -weighted.gather(dim, target.unsqueeze(dim)).squeeze(dim) * share
    if smoothing:
        everything = weighted if weight is None else weighted * along(weight, dim - log_probs.dim())
        loss = (1 - smoothing) * loss - everything.sum(dim) * (smoothing / classes)
    loss = loss.where(counted, 0)
    loss = (
        (loss.sum() / share.sum()).to(log_probs.dtype) if reduction == "mean" else reduced(loss, reduction, log_probs)
    )
    return named(loss.contiguous(), "NllLoss")


@functional
@autocast("float32")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Flag = None,
    ignore_index: int = -100,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = resolve(size_average, reduce, reduction)
    if weight is None and is_usual(input, target, reduction):
        return usual_loss(input, target, ignore_index, reduction, None)
    return _class_loss(input, target, weight, ignore_index, reduction, 0.0)


@functional
@autocast("float32")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Flag = None,
    ignore_index: int = -100,
    reduce: Flag = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if label_smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    reduction, dim, smoothing = resolve(size_average, reduce, reduction), _class_dim(input), max(label_smoothing, 0.0)
    log_probs = input.log_softmax(dim)
    if weight is None and not smoothing and is_usual(log_probs, target, reduction):
        return usual_loss(log_probs, target, ignore_index, reduction, input)
    if target.shape != input.shape:
        return _class_loss(log_probs, target, weight, ignore_index, reduction, smoothing)
    if not target.is_floating_point() or ignore_index >= 0:
        raise RuntimeError("Class probabilities need a floating point target, and do not support ignore_index")
    _check_class_weight(weight, input.shape[dim])
    shares = widened(target) * (1 - smoothing) + smoothing / input.shape[dim] if smoothing else widened(target)
    shares = shares if weight is None else shares * along(weight, dim - input.dim())
    return reduced(-(log_probs * shares).sum(dim), reduction, input, target)


@functional
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: None = None,
) -> Tensor:
    if options is not None:
        raise UnsupportedError("linear_cross_entropy cannot work in chunks. Leave out `options` to get the same loss.")
    if input.dim() not in (1, 2) or linear_weight.dim() < 2 or (input.dim() == 1 and linear_weight.dim() > 2):
        raise RuntimeError(
            f"linear_cross_entropy cannot combine an input and a weight of {input.shape} and {linear_weight.shape}"
        )
    logits = F.linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    logits = logits.unflatten(-1, linear_weight.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, label_smoothing)


@functional
@autocast(cpu="float32", gpu="unsafe")
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    _require_same_shape("Target", target, input)
    if target.dtype != input.dtype:
        raise RuntimeError(f"Found dtype {target.dtype} but expected {input.dtype}")
    for name, values in (("input", input), ("target", target)):
        if values.device.type == "cpu":
            forbid(_is_no_probability(values), RuntimeError, f"all elements of {name} should be between 0 and 1")
    loss = _cross_entropy(widened(input), widened(target))
    return reduced(loss if weight is None else loss * weight, resolve(size_average, reduce, reduction), input)


@functional
@autocast("float32")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    _require_same_shape("Target", target, input)
    if not target.is_floating_point():
        raise RuntimeError(f"result type {input.dtype} can't be cast to the desired output type {target.dtype}")
    loss = _cross_entropy_of_logits(widened(input), widened(target), pos_weight)
    return reduced(loss if weight is None else loss * weight, resolve(size_average, reduce, reduction), target)


@functional
@autocast("float32")
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    if not input.is_floating_point() or not target.is_floating_point():
        raise RuntimeError("kl_div: only floating point inputs are supported.")
    reduction, wanted = resolve(size_average, reduce, reduction, "batchmean"), widened(target)
    loss = wanted.exp() * (wanted - input) if log_target else wanted.xlogy(wanted) - wanted * input
    if reduction == "batchmean":
        loss, reduction = loss / (len(input) if input.dim() else 1), "sum"
    return reduced(loss, reduction, input, target)


@functional
@autocast("float32")
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Flag = None,
    eps: float = 1e-8,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    rate, count = widened(input), widened(target)
    loss = rate.exp() - count * rate if log_input else rate - count * (rate + eps).log()
    if full:  # Stirling's approximation of log(count!)
        loss = loss + (count * count.log() - count + 0.5 * (count * (2 * math.pi)).log()).masked_fill(count <= 1, 0)
    return reduced(loss, resolve(size_average, reduce, reduction), input, target)


@functional
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    variance = widened(var if isinstance(var, Tensor) else ops.full_like(input, var))
    if not variance.is_meta:
        forbid(variance < 0, ValueError, "var has negative entry/entries")
    if variance.shape != input.shape and variance.shape == input.shape[:-1]:
        variance = variance[..., None]
    differing = [size for size, wanted in zip(variance.shape, input.shape) if size != wanted]
    if variance.dim() != input.dim() or differing not in ([], [1]):
        raise ValueError("var is of incorrect size")
    variance = variance.detach().clamp_min(eps) + (variance - variance.detach())  # the floor keeps the gradient
    loss = 0.5 * (variance.log() + (widened(input) - target) ** 2 / variance + (math.log(2 * math.pi) if full else 0))
    return reduced(loss, reduction, input, target)


@functional
@autocast("float32")
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: Flag = None, reduce: Flag = None, reduction: str = "mean"
) -> Tensor:
    return reduced((-widened(input) * target).exp().log1p(), resolve(size_average, reduce, reduction), input)


@functional
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    logits = widened(input)
    loss = -(target * F.logsigmoid(logits) + (1 - target) * F.logsigmoid(-logits))
    loss = loss if weight is None else loss * weight
    return reduced(loss.sum(input.dim() - 1) / input.shape[-1], resolve(size_average, reduce, reduction), input, target)


@functional
@autocast("float32")
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    if not input1.dim() == input2.dim() == target.dim():
        raise RuntimeError(f"Expected equal ranks, but got {input1.shape}, {input2.shape}, {target.shape}")
    return reduced((-target * (input1 - input2) + float(margin)).clamp_min(0), resolve(size_average, reduce, reduction))


@functional
@autocast("float32")
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    loss = (-input + margin).clamp_min(0).where(target != 1, 0) + input.where(target != -1, 0)
    return reduced(loss, resolve(size_average, reduce, reduction))


@functional
@autocast("float32")
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    if target.dim() > 1 or not input1.dim() == input2.dim() == target.dim() + 1:
        raise RuntimeError(
            f"Expected a target for each pair of vectors: {input1.shape}, {input2.shape} and {target.shape}"
        )
    a, b = widened(input1), widened(input2)
    cosine = (a * b).sum(-1) / (((a * a).sum(-1) + _EPSILON) * ((b * b).sum(-1) + _EPSILON)).sqrt()
    loss = (1 - cosine).where(target == 1, 0) + (cosine - margin).clamp_min(0).where(target == -1, 0)
    return reduced(loss, resolve(size_average, reduce, reduction), input1, input2)


def _score_rows(input: Tensor, target: Tensor) -> Tensor:
    if input.dim() > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(
            f"Expected non-empty vector or matrix with optional 0-dim batch size, but got: {list(input.shape)}"
        )
    if target.dtype != dtypes.int64:
        raise RuntimeError(f"expected scalar type Long but found {target.dtype}")
    return widened(input if input.dim() == 2 else input.reshape(1, -1))


@functional
@autocast("float32")
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    if p not in (1, 2) or (weight is not None and weight.dim() != 1):
        raise ValueError("only p == 1 and p == 2 are supported, and weight must be one-dimensional")
    reduction = resolve(size_average, reduce, reduction)
    scores = _score_rows(input, target)
    rows, classes = scores.shape
    if target.dim() > 1 or target.numel() != rows:
        raise RuntimeError(f"inconsistent target size, expected {rows} but got {list(target.shape)}")
    _check_class_weight(weight, classes)
    chosen = target.reshape(rows, 1)
    hinges = (margin - scores.gather(1, chosen) + scores).relu() ** p
    hinges = hinges if weight is None else hinges * weight[chosen]
    loss = hinges.where(positions(classes, input) != chosen, 0).sum(1) / classes
    return reduced(loss.reshape(target.shape), reduction, input)


@functional
@autocast("float32")
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: Flag = None, reduce: Flag = None, reduction: str = "mean"
) -> Tensor:
    reduction = resolve(size_average, reduce, reduction)
    scores = _score_rows(input, target)
    if target.shape != input.shape and (input.dim() == 2 or target.dim() > 1 or target.numel() != input.numel()):
        raise RuntimeError(f"inconsistent target size: {list(target.shape)} for input of size: {list(input.shape)}")
    labels, classes = target.reshape(scores.shape), scores.shape[1]
    if labels.device.type == "cpu":
        forbid((labels < -1) | (labels >= classes), RuntimeError, "argument #2 'target' is out of range")
    listed = (labels < 0).cumsum(1) == 0  # a negative entry ends a row's list of labels
    labels = labels.where(listed, 0)
    is_other = ops.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    hinges = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    loss = hinges.where(listed[:, :, None] & is_other[:, None], 0).sum((1, 2)) / classes
    return reduced(loss.reshape(input.shape[:-1]), reduction, input)


@functional
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")
    if not anchor.dim() == positive.dim() == negative.dim():
        raise RuntimeError("anchor, positive and negative need equally many dimensions")
    distance = distance_function or pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return reduced((near + margin - far).clamp_min(0), reduction)


@functional
@autocast("float32")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Tensor:
    distance, reduction = functools.partial(pairwise_distance, p=p, eps=eps), resolve(size_average, reduce, reduction)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )
