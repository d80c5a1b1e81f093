"""Where a direct use of tinygrad's tensors would give a wrong value, hold memory or compile without end.

Arithmetic hazards are in test_elementwise.py, those of aliasing in test_aliasing.py, and those of the process in
test_resilience.py.
"""

import weakref

import numpy as np
import pytest

import torch

LARGE = 1 << 14  # results of this size are deferred


def test_draws_keep_their_order_whichever_is_read_first(device):
    def draws(order):
        torch.manual_seed(0)
        pair = [torch.rand(LARGE, device=device) for _ in order]
        return {at: pair[at].tolist() for at in order}

    assert draws([0, 1]) == draws([1, 0]) and draws([0, 1])[0] != draws([0, 1])[1]


def test_integers_are_64_bits_wide(device, expect):
    large = torch.tensor([2**40], device=device)
    expect([large + 1, torch.arange(2**40, 2**40 + 2, device=device)])


def test_half_precision_keeps_subnormals_and_unrounded_products(device, expect):
    tiny = torch.tensor([1e-6], dtype=torch.float16, device=device)
    left, right = torch.tensor([[1.0078125, 1], [1.0078125, -1.015625]], dtype=torch.bfloat16, device=device)
    expect([tiny * 2, left @ right], rtol=0, atol=0)


def test_big_endian_arrays_are_refused(expect):
    expect.raises(lambda: torch.from_numpy(np.ones(2, ">f4")))


@pytest.mark.parametrize("offset", [1, 4, 8])
def test_outside_memory_may_be_unaligned(offset, expect):
    memory = bytearray(offset) + np.arange(1025, dtype=np.float32).tobytes()
    expect(torch.frombuffer(memory, dtype=torch.float32, offset=offset).add_(1).sum())


def test_a_sum_of_many_tensors(device, expect):
    expect(sum(torch.from_numpy(np.full(LARGE, at, np.float32)).to(device, copy=True) for at in range(140))[-2:])


def test_a_small_result_does_not_hold_its_large_source():
    source = torch.from_numpy(np.ones(1 << 22, np.float32)).clone()
    result, held = source[:LARGE] + 1, weakref.ref(source._storage)
    del source
    assert held() is None and result[0].item() == 2


def test_blocks_of_ever_new_sizes_are_reused():
    pool = torch.empty(0)._layout.backend.memory
    before = pool.reserved
    for step in range(60):
        torch.empty((1 << 21) + step * 1000)[0] = 1
    assert pool.reserved - before < 24 << 20


def test_new_numbers_offsets_and_sizes_load_no_kernel(device):
    from torchless.engine.runtime.totals import totals

    x, loaded = torch.tensor(range(64), device=device), []
    for step in range(1, 6):
        assert (x[step : 3 * step] * (step + 1)).tolist() == [at * (step + 1) for at in range(step, 3 * step)]
        loaded.append(totals.loaded)
    assert len(set(loaded)) == 1


def test_a_failed_compilation_leaves_no_wrong_value(device, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("the compiler failed")

    x = torch.tensor(np.full(LARGE, 3, np.int16), device=device)
    first = (x ^ 5) - x
    second = first + 1
    with monkeypatch.context() as patch:
        patch.setattr(x._layout.backend, "plan", fail)
        for attempt in (first.tolist, second.tolist, lambda: x.add_(1)):
            with pytest.raises(RuntimeError, match="the compiler failed"):
                attempt()
    assert [tensor.cpu()[-1].item() for tensor in (x, first, second)] == [3, 3, 4]


def test_a_chain_of_writes_to_a_deferred_result_spares_its_readers():
    base, seen = torch.arange(10_000.0), []
    values = base * 2
    for step in range(50):
        values.add_(base, alpha=1.0).add_(values, alpha=0.0)
        if step % 7 == 0:
            seen.append((step + 3, values + 0))
        if step == 20:
            base.add_(0)
    base.zero_()
    assert [(each[1].item(), each[-1].item()) for _, each in seen] == [(factor, factor * 9999) for factor, _ in seen]
    assert values[1].item() == 52
