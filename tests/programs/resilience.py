"""Programs that put a process under strain. `python resilience.py NAME DEVICE` runs one, and fails by assertion."""

import gc
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import torch
from torchless.engine.runtime.totals import totals

LARGE = 1 << 16  # deferred, and divided among threads


def checked_step(device, start, size=LARGE):
    """Deferred work, a write that must wait for it, a gather and a product."""
    x = torch.full((size,), float(start), device=device)
    x[0] = 0
    earlier = x * 2 + 1
    x.add_(1)
    square = x[-64:].view(8, 8)
    assert earlier[[0, size - 1]].tolist() == [1, 2 * start + 1]
    assert (square @ square).tolist() == [[8 * (start + 1) ** 2] * 8] * 8


def compile_count(device):
    checked_step(device, 3)
    print(totals.compiled)


def threads(device):
    shared = torch.full((LARGE,), 2.0, device=device)
    deferred = [shared * number for number in range(30)]

    def work(number):
        checked_step(device, number)
        assert deferred[number % 30][-3:].tolist() == [number % 30 * 2] * 3
        if device == "cpu":  # one thread's bad index is no other's error
            try:
                shared[[LARGE + number]]
            except IndexError as error:
                return f"index {LARGE + number} " in str(error)
        return device != "cpu"

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(120)))


def fork(device):
    checked_step("cpu", 1)
    stored, on_device = torch.tensor([1.0] * LARGE), torch.tensor([1.0], device=device)
    deferred = stored * 2
    if not (child := os.fork()):
        signal.alarm(60)
        stored.fill_(9)
        checked_step("cpu", 2)
        assert deferred.sum().item() == 2 * LARGE
        try:
            on_device.tolist()
        except RuntimeError as error:
            assert "forked subprocess" in str(error)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (stored.sum().item(), deferred.sum().item(), on_device.item()) == (LARGE, 2 * LARGE, 1)


def interrupts(device, count=150):
    """Each must arrive, and leave every tensor as it was before or after a whole op. The first ones stop compilers."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays, swallowed = random.Random(0), []
    sys.unraisablehook = swallowed.append
    for attempt in range(count):
        if attempt == 10:
            checked_step(device, 1), checked_step(device, 1, 100)
            swallowed.clear()  # tinygrad has finalizers of its own, which run while it compiles
        x = torch.tensor(np.zeros(LARGE, np.float32), device=device)
        doubled, steps = x * 2, 0
        try:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 0.03 if attempt < 10 else 0.002))
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline:
                doubled = x * 2
                x.add_(1)
                steps += 1
                checked_step(device, steps % 9, 100)
        except KeyboardInterrupt:
            pass
        (value,), (twice,) = np.unique(x.cpu().numpy()), np.unique(doubled.cpu().numpy())
        assert value in (steps, steps + 1) and twice in (2 * value, 2 * value - 2), (steps, value, twice)
    assert not swallowed and torch.is_grad_enabled()
    checked_step(device, 5)


def flat_memory(device):
    if child := os.fork():  # only a forked process starts with a peak of its own
        sys.exit(os.waitpid(child, 0)[1] != 0)
    weight, sample = torch.randn(8, 8).to(device), torch.randn(1024, 8).to(device)
    schedule, resident = torch.linspace(0.9, 0.99, 10_000), []
    for step in range(10_000):
        sample = sample * schedule[step] + (sample @ weight).tanh() * (0.1 + step * 1e-6)
        if step % 1000 == 999:
            assert sample.cpu().isfinite().all()
            gc.collect()
            resident.append((sys.getallocatedblocks(), peak_megabytes(), totals.loaded))
    (objects, peak, kernels), (later_objects, later_peak, later_kernels) = resident[4], resident[-1]
    assert later_objects - objects < 1000 and later_peak - peak < 8 and later_kernels == kernels, resident


def peak_megabytes():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def limited_memory(device):
    """Only what the program is given has to fit, however late or often it is read."""
    import resource

    side, x = 24_000, torch.ones(LARGE)
    checked_step(device, 1)
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[5]) * resource.getpagesize() + (3 << 29)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    assert torch.ones(side, side, dtype=torch.bool).tril()[-2].sum() == side - 1
    values = torch.arange(float(side))
    for later_ops in (0, 40):
        close = torch.isclose(values[:, None], values, rtol=0, atol=1.5)  # its steps are four times its size
        kept = [x * 2 for _ in range(later_ops)]
        assert (close[0].sum(), close[9].sum()) == (2, 3)
        del close, kept
    for too_large in (
        lambda: values[:, None] - values,
        lambda: torch.outer(values, values),
        lambda: torch.eye(side),
        lambda: torch.arange(side * side),
        lambda: values.expand(side, side).tril(),
        lambda: torch.ops.aten.mul(values[:, None], values),
    ):
        try:
            too_large()
        except RuntimeError as error:
            assert "can't allocate memory" in str(error)
        else:
            raise AssertionError(too_large)


def full_disk(device):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))
    checked_step(device, 3)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
