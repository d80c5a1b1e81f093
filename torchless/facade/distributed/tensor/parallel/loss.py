"""Cross entropy of logits whose classes are sharded, without gathering them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor._redistribute import own_part
from torch.nn import functional
from torchless.core.forms import registry


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    mesh, dim = input.device_mesh, min(input.ndim - 1, 1)
    if not input.placements[0].is_shard(dim) or mesh.ndim != 1:
        raise ValueError(f"loss_parallel needs logits that are sharded by class, and these are {input.placements}")
    if label_smoothing or target.is_floating_point():
        raise RuntimeError("loss_parallel takes only the classes' indices, with no label smoothing")
    target, weight = (each.full_tensor() if isinstance(each, DTensor) else each for each in (target, weight))

    def combined(own: Tensor, reduce_op: str = "sum") -> Tensor:
        return DTensor.from_local(own, mesh, [Partial(reduce_op)]).full_tensor()

    logits = input.to_local().movedim(dim, -1).to(torch.promote_types(input.dtype, torch.float32))
    shifted = logits - combined(functional.pad(logits.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True), "max")
    classes = own_part(
        torch.arange(input.shape[dim], device=logits.device).expand(*[1] * dim, -1), mesh, input.placements
    )
    chosen = torch.where(classes.flatten() == target.unsqueeze(-1), shifted, 0).sum(-1)
    sums = combined(torch.stack([shifted.exp().sum(-1), chosen]))
    weights = logits.new_ones(input.shape[dim]) if weight is None else weight
    counted = weights.gather(0, target.masked_fill(target == ignore_index, 0).flatten()).view(target.shape)
    counted = counted * (target != ignore_index)
    losses = (sums[0].log() - sums[1]) * counted
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    loss = losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)
    return DTensor.from_local(loss.to(input.dtype), mesh, [Replicate()])


def loss_parallel() -> AbstractContextManager[None]:
    """In here, `cross_entropy` takes such logits and a plain target."""

    def intercept(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is functional.cross_entropy and isinstance(args[0] if args else kwargs["input"], DTensor):
            return _cross_entropy(*args, **kwargs)
        return function(*args, **kwargs)

    return registry.intercepting(intercept)
