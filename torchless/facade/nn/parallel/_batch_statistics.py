"""Batch normalisation over the batches of all ranks together."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.nn.functional import all_gather


def shared_batch_norm(input: Tensor, layer: Any, momentum: float, group: Any) -> Tensor:
    """The batches may differ in size, and may be empty."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    others, per_channel = [0, *range(2, input.ndim)], (-1, *[1] * (input.ndim - 2))
    count = input.numel() // input.shape[1]
    own_mean = values.sum(others) / max(count, 1)
    own_squares = (values - own_mean.view(per_channel)).square().sum(others)
    own = torch.stack([own_mean, own_squares, torch.full_like(own_mean, count)])
    means, squares, counts = torch.stack(all_gather(own, group)).unbind(1)
    total = (counts := counts.detach()).sum(0)
    mean = (means * counts).sum(0) / total
    variance = (squares + counts * (means - mean).square()).sum(0) / total
    if layer.track_running_stats and layer.running_mean is not None:
        for running, seen in ((layer.running_mean, mean), (layer.running_var, variance * total / (total - 1))):
            running.detach().lerp_(seen.detach().to(running.dtype), momentum)
    result = (values - mean.view(per_channel)) * (variance + layer.eps).rsqrt().view(per_channel)
    result = result if layer.weight is None else result * layer.weight.view(per_channel)
    return (result if layer.bias is None else result + layer.bias.view(per_channel)).to(input.dtype)
