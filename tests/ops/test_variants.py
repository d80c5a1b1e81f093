"""A call that comes again runs as a variant. That must not show, whatever has changed since the trace."""

import gc
import threading
import warnings

import pytest

import torch
import torch.nn.functional as F
from torch import nn

ROWS = 4

CALLS = {
    "__mul__": lambda x, w: x * w,
    "__getitem__": lambda x, w: x[1:, None, ::2] * w[0, 0],
    "__matmul__": lambda x, w: x @ w.t(),
    "linear": lambda x, w: F.linear(x[None], w, w[:, 0]),
    "cat": lambda x, w: torch.cat([x, w, x], 1),
    "chunk": lambda x, w: torch.mul(*x.chunk(2, dim=1)) * w[:, :2],
    "max": lambda x, w: (x * w).max(1).values,
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "cross_entropy": lambda x, w: F.cross_entropy(x * w, torch.arange(3).to(x.device)),
    "max_pool2d": lambda x, w: F.max_pool2d((x * w)[None], 2),
    "einsum": lambda x, w: torch.einsum("ij,kj->ki", x, w),
}


@pytest.mark.parametrize("name", CALLS)
def test_follows_values_and_offsets(name, device, traced, expect):
    batch, weight = (torch.randn(shape).to(device).requires_grad_() for shape in ((ROWS, 3, 4), (3, 4)))
    results = []
    for row in batch * 2:
        results.append(CALLS[name](row, weight))
        torch.full((8,), -1, device=device).sum().item()  # takes any block that a variant has let go of too soon
    sum(result.square().sum() for result in results).backward()
    assert traced(name)
    expect([results, batch.grad, weight.grad], rtol=1e-4, atol=1e-5, strides=False)


def test_tells_equal_numbers_apart(traced, expect):
    counts, one = torch.tensor([1, 2]), torch.ones(1)
    results = [(counts * factor, one / zero) for factor, zero in [(1, 0.0), (1.0, -0.0), (True, 0)] * 2]
    assert traced("__mul__") and traced("__truediv__")
    expect(results)


def test_follows_keywords(traced, expect):
    x = torch.randn(3, 3)
    expect([x.sum(**options) for options in [{"dim": 0}, {"axis": 1}, {"dim": 0, "keepdim": True}, {"dim": None}] * 2])
    assert traced("sum")


def test_follows_the_default_dtype_and_device(traced, expect):
    def made():
        return [(str(each.dtype), each.is_meta) for each in (torch.ones(2), torch.arange(2) / 2)]

    found = [made(), made()]
    with torch.device("meta"):
        found.append(made())
    torch.set_default_dtype(torch.float64)
    try:
        found.append(made())
    finally:
        torch.set_default_dtype(torch.float32)
    assert traced("ones")
    expect(found)


def test_follows_the_grad_mode_and_the_history(traced, expect):
    leaf, found = torch.ones(2, 2, requires_grad=True), []
    with torch.no_grad():
        cut_off = leaf.view(2, 2)
    for _ in range(2):
        for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            for x in (leaf, leaf.detach(), leaf * 1, leaf.view(2, 2), cut_off):
                with context():
                    results = x.sin(), x.t()
                found += [(y.requires_grad, y.grad_fn and y.grad_fn.name(), y.is_inference()) for y in results]
    assert traced("sin") and traced("t")
    expect(found)


def test_a_view_keeps_its_base_and_sees_writes(traced, expect):
    found = []
    for whole in (torch.zeros(2, 2), torch.zeros(2, 2), torch.zeros(3, 2)):
        view = (whole if len(whole) == 2 else whole[1:]).t()
        view.add_(1)
        view.data.add_(1)
        found.append((view._base is whole, whole._version, whole))
    assert traced("t") and traced("add_")
    expect(found)


def test_a_view_whose_base_was_written_gets_the_new_history(traced, expect):
    leaf = torch.ones(2, requires_grad=True)
    for writes in (False, False, True):
        view = (base := leaf * 1).view(2)
        if writes:
            base.mul_(5)
        view.sum().backward()
    assert traced("sum")
    expect(leaf.grad)


def test_a_write_waits_for_deferred_readers(traced, expect):
    rows, found = torch.ones(2, 1 << 15), []
    for reads in (False, False, True):
        later = rows * 2 if reads else rows[:, :2].clone()
        rows[0, :2].add_(1)
        found.append(later[:, :2].clone())
    assert traced("add_")
    expect(found)


def test_a_write_sees_overlap_and_shared_memory(traced, expect):
    targets = [torch.ones(4) for _ in range(3)]
    shared = targets[2].numpy()
    for target in targets:
        target.add_(torch.ones(4), alpha=2)
    whole = torch.arange(5.0)
    for _ in range(2):
        torch.zeros(5)[1:].copy_(whole[:4])
    assert traced("add_") and traced("copy_")
    expect(shared.tolist())
    expect.raises(lambda: whole[1:].copy_(whole[:4]))


def test_backward_notices_a_write_to_what_was_saved(traced, expect):
    leaf = torch.ones(2, requires_grad=True)
    for factor in (torch.ones(2), torch.ones(2).add_(1)):
        (leaf * factor).sum().backward()
    result = (leaf * factor).sum()
    factor.add_(1)
    assert traced("__mul__")
    expect(leaf.grad)
    expect.raises(result.backward)
    with torch.inference_mode():
        factor = torch.ones(2)
    expect.raises(lambda: leaf * factor)


def test_hooks_see_saved_tensors(traced, expect):
    leaf, packed = torch.ones(2, requires_grad=True), []
    leaf.exp(), leaf.exp()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.tolist()) or x, lambda x: x):
        leaf.exp()
    assert traced("exp")
    expect(packed)


def test_leaves_get_their_gradients_in_order(traced, expect):
    order = []
    for _ in range(2):
        first, second = (torch.ones(2, requires_grad=True) for _ in range(2))
        first.register_hook(lambda _: order.append("first"))
        second.register_hook(lambda _: order.append("second"))
        F.mse_loss(first, second).backward()
    assert traced("mse_loss")
    expect(order)


def test_bad_values_raise(traced, expect):
    table = torch.eye(2)
    for _ in range(2):
        table.index_select(0, torch.tensor([1])), torch.linalg.inv(table)
    assert traced("index_select") and traced("inv")
    expect.raises(lambda: table.index_select(0, torch.tensor([2])))
    expect.raises(lambda: torch.linalg.inv(table * 0))
    expect(table.index_select(0, torch.tensor([0])))


def test_each_call_warns_once(traced, expect):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            F.mse_loss(torch.ones(2, 1), torch.ones(2))
    expect(len(caught))


def test_each_call_draws_once(traced, expect):
    expect([(torch.randn(3), F.dropout(torch.ones(20)), torch.randperm(4), torch.rand(1)) for _ in range(3)])
    assert traced("randn") and traced("dropout")


def test_a_subclass_still_takes_over(traced, expect):
    class Counted(torch.Tensor):
        calls = 0

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            cls.calls += function is torch.cos
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(2)
    kinds = [type(torch.cos(each)).__name__ for each in (x, x, x.as_subclass(Counted), nn.Parameter(x))]
    assert traced("cos")
    expect([kinds, Counted.calls])


def test_threads_share_variants_and_not_their_errors(traced):
    table, wrong = torch.arange(4.0), []

    def work(index):
        for _ in range(300):
            try:
                is_right = table.index_select(0, torch.tensor([index])).item() == index
            except IndexError:
                is_right = index > 3
            wrong.extend([index] * (not is_right))

    threads = [threading.Thread(target=work, args=(index,)) for index in (1, 2, 9)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert traced("index_select") and not wrong


def test_a_finalizer_may_compute_during_a_trace(traced):
    found, thresholds, x = [], gc.get_threshold(), torch.ones(2)

    def compute(phase, _):
        found.append((x + 2).tolist())

    gc.callbacks.append(compute)
    try:
        gc.set_threshold(20)
        results = [(x * 5).tolist() for _ in range(3)]
    finally:
        gc.callbacks.remove(compute)
        gc.set_threshold(*thresholds)
    assert found and all(each == [3, 3] for each in found) and results == [[5, 5]] * 3


def test_variants_give_their_memory_back(device, traced):
    if device == "cpu":
        pytest.skip("only a GPU counts its blocks")
    x = torch.ones(3, 4).to(device)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        F.normalize(x).add_(x, alpha=2)
    assert traced("normalize") and torch.cuda.memory_allocated() == before


def test_a_growing_shape_is_soon_not_traced(monkeypatch):
    from torchless.core.forms import call_sites

    traces = []
    call_sites.forget()
    monkeypatch.setattr(call_sites, "SIGHTINGS", 3)
    monkeypatch.setattr(call_sites, "_SURELY_PAYS", 128)
    monkeypatch.setattr(call_sites, "trace", lambda site, args, kwargs: traces.append(len(args[0])))
    for x in [torch.empty(length) for length in range(1, 100)]:
        traces.clear() if len(x) == 30 else None
        for _ in range(24):
            x.neg()
    assert not traces


def test_a_call_with_many_results_gets_no_variant(traced):
    few, many = torch.zeros(3), torch.zeros(900)
    for _ in range(2):
        assert len(many.unbind()) == 900
    assert not traced("unbind")
    for _ in range(2):
        few.unbind()
    assert traced("unbind")


def test_a_chosen_cpu_is_not_the_same_as_no_default_device(traced, expect):
    x = torch.empty(2, device="meta")
    assert all(torch.as_tensor(x) is x for _ in range(2)) and traced("as_tensor")
    with torch.device("cpu"):
        expect.raises(lambda: torch.as_tensor(x))
