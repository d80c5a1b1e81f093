"""Changing shapes do not grow the process, and emptying the caches changes no result."""

import gc
import sys
import time

import torch
from torchless.core.tensor import shape_caches
from torchless.engine.backends.cpu.host_memory import new_block
from torchless.engine.runtime.memory_pool import MemoryPool
from torchless.engine.runtime.totals import totals


def step(length, device):
    x = torch.ones(length, 3, device=device, requires_grad=True)
    (x[1:] * 2).t().sum().backward()
    assert x.grad.sum().item() == 6 * (length - 1)


def test_new_shapes_take_bounded_memory(device, monkeypatch):
    monkeypatch.setattr(shape_caches, "BUDGET", 500)
    counts = []
    for lengths in (range(10, 60), range(60, 500)):
        for length in lengths:
            step(length, device)
        gc.collect()
        counts.append((sys.getallocatedblocks(), totals.loaded))
    assert counts[1][0] - counts[0][0] < 10_000 and counts[1][1] == counts[0][1]


def test_a_layout_in_use_outlasts_the_caches():
    kept = torch.empty(7, 11).t()
    shape_caches.charge(shape_caches.BUDGET + 1)
    assert torch.empty(7, 11).t()._layout is kept._layout


def test_many_scalars_are_freed_in_linear_time():
    pool = MemoryPool(new_block, None, 1 << 20, free_lists=True)
    block, began = pool.allocate(4), time.thread_time()
    for _ in range(300_000):
        block.give_back()
    assert time.thread_time() - began < 2


def test_small_blocks_of_many_sizes_do_not_pile_up():
    pool, sizes = MemoryPool(new_block, None, 1 << 20, free_lists=True), range(16 << 10, 32 << 10, 1 << 10)
    for size in sizes:
        for block in [pool.allocate(size) for _ in range(128)]:
            block.give_back()
    assert sum(size * len(pool.free_list(size)) for size in sizes) < 24 << 20
