import mmap
import sys
import threading
from pathlib import Path

import pytest
from environments import run_python

import torch

LARGE = 20000  # results of this size are deferred


def in_threads(function):
    interval, barrier = sys.getswitchinterval(), threading.Barrier(4)
    threads = [threading.Thread(target=lambda at=at: (barrier.wait(), function(at))) for at in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)


def test_deferred_work_never_sees_a_later_write(device):
    def count(at):
        for _ in range(20):
            following = rows[at] + 1
            rows[at].fill_(-5)
            rows[at] = following

    for _ in range(10):
        rows = torch.zeros(4, LARGE, device=device)
        in_threads(count)
        assert (rows == 20).all()


def test_threads_lose_no_gradient(device):
    weight = torch.zeros(LARGE, device=device, requires_grad=True)
    in_threads(lambda _: [(weight * 1).sum().backward() for _ in range(60)])
    assert weight.grad.min().item() == 240


def test_threads_never_draw_the_same_numbers(device):
    drawn = []
    in_threads(lambda _: drawn.extend(tuple(torch.rand(4, device=device).tolist()) for _ in range(200)))
    assert len(set(drawn)) == 800


def test_modes_and_transforms_belong_to_their_thread():
    results = {}

    def work(at):
        for _ in range(50):
            mapped = torch.vmap(lambda x: x * at + torch.ones(()))
            results[at] = torch.func.jvp(mapped, (torch.ones(2),), (torch.ones(2),)) if at % 2 else (torch.rand(1),)

    in_threads(work)
    assert [[part.tolist() for part in results[at]] for at in (1, 3)] == [[[2, 2], [1, 1]], [[4, 4], [3, 3]]]
    assert sorted(results) == [0, 1, 2, 3]


def test_a_storage_can_be_resized_after_its_address_was_taken(device, expect):
    x = torch.arange(4.0, device=device)
    x.data_ptr()
    expect(x.resize_(100)[:4])
    expect.raises(lambda: torch.from_numpy(torch.ones(2).numpy()).resize_(100))


def test_a_storage_of_size_zero_is_free_and_comes_back(device, expect):
    x = torch.arange(float(LARGE), device=device)
    earlier, kept, storage = x + 1, x.cpu().clone(), x.untyped_storage()
    storage.resize_(0)
    expect([storage.nbytes(), x.shape, earlier[-3:]])
    storage.resize_(x.nbytes)
    expect(x.copy_(kept)[-3:])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_parking_a_tensor_and_freeing_its_storage_gives_memory_back(expect):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    weight = torch.arange(float(16 << 20))
    parked, before = weight.to("cpu", copy=True), resident()
    weight.untyped_storage().resize_(0)
    expect([before - resident() > parked.nbytes / 2, parked[-2:]])


def test_a_tensor_on_a_freed_storage_is_not_read(device):
    x = torch.ones(4, device=device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        (x + 1).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_running_out_of_memory_is_a_runtime_error():
    program = """
import resource, torch
resource.setrlimit(resource.RLIMIT_DATA, (1000 << 20, 1000 << 20))
try: torch.ones(100_000_000).sort()
except RuntimeError as error: print(error)
"""
    assert "can't allocate memory" in run_python("-c", program, TORCHLESS="1").stdout
