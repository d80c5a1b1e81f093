"""`python tiers.py NAME` runs a check of tiered compilation, which fails by assertion. The cache must be empty."""

import os
import sys
import time

import torch
import torch.nn.functional as F
from torchless.engine.backends.cpu import tiering
from torchless.engine.backends.cpu.cpu_device import optimiser
from torchless.engine.runtime import cache
from torchless.engine.runtime.totals import totals

pending = optimiser._pending
tiering._LEAST_HEATS = {1e9: 0.25}  # so that only hot kernels are optimised


def results():
    torch.manual_seed(0)
    x = torch.cat([torch.randn(9000) * 30, torch.tensor([0.0, -0.0, 1e-42, 3e38, torch.inf, -torch.inf, torch.nan])])
    image, weight = torch.randn(1, 64, 24, 24), torch.randn(64, 64, 3, 3)
    image[0, 0, 5, 5] = 1e9
    yield from (x * x.flip(0) + 0.1, F.gelu(x), x.half().float(), x.bfloat16() * 3, x.to(torch.uint8), x.long() // 7)
    yield from ((-x).signbit(), x.view(1, -1)[:, :9000].view(90, 100).amax(1), x.cumsum(0))
    yield from (F.conv2d(image, weight, padding=1), F.linear(image.view(-1, 576)[:2], weight.view(64, -1)))
    yield image.sum((1, 2, 3))


def as_bytes(tensors):
    return [each.double().nan_to_num(123.0).numpy().tobytes() for each in tensors]


def same_values():
    tiering._CYCLES_PER_LINE = 1e18
    early, stored = as_bytes(results()), len(cache.entries())
    count = len(pending)
    assert count > 10
    optimiser.finish()
    assert len(cache.entries()) == stored + count
    assert as_bytes(results()) == early


def hot_kernel():
    x = torch.tensor([1.0] * 5000)
    x.neg()
    (idle,) = pending
    deadline = time.monotonic() + 60
    x.exp()
    while len(pending) > 1 and time.monotonic() < deadline:
        x.exp()
    assert pending == {idle}
    assert x.exp()[0].item() == 2.7182817459106445


def launches_help():
    optimiser._add_thread = lambda: True  # as if the background threads were busy
    x = torch.ones(1 << 16).add_(1)
    x.sum(dtype=torch.int32).item()
    before, deadline = set(pending), time.monotonic() + 60
    x.cumsum(0)[0].item()
    new = pending - before
    while new <= pending and time.monotonic() < deadline:
        assert x.cumsum(0)[-1].item() == 1 << 17
    assert not new <= pending


def small():
    assert (torch.tensor([1.0, 2.0]) + 1).tolist() == [2, 3]
    print(totals.compiled)


def interrupted():
    small()
    raise KeyboardInterrupt


def fork():
    small()
    if not (child := os.fork()):
        assert not pending
        assert (torch.tensor([1.0, 2.0]) * 2).tolist() == [2, 4]
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
