"""Compares results that are too large to record."""

import torch

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def noise(device, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(device).requires_grad_()


def digest(tensor):
    """A few sums that every value counts in, since recordings must stay small."""
    flat = tensor.detach().cpu().double().flatten()
    waves = (torch.arange(len(flat), dtype=torch.float64) * torch.tensor([[0.7], [1.9], [4.3]]).double()).cos()
    sums = (waves * flat).sum(1) / len(flat) ** 0.5
    return list(tensor.shape), sums.float().to(tensor.device), flat[-3:].float().to(tensor.device)


def check_with_gradients(expect, result, *inputs):
    expect([digest(result), result.stride()], **CLOSE)
    result.backward(torch.randn(result.shape).to(result.device) / 8)
    expect([digest(tensor.grad) for tensor in inputs], **CLOSE)
