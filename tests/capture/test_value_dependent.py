"""Ops whose work depends on values, as in a mixture of experts, are done again in each replay."""

import contextlib

import pytest
from replays import SETTLED, reasons, replay_count, reports, settled

import torch
from torch.nn import functional
from torch.testing import assert_close


def mixture(x, router, experts):
    weights, chosen = (x @ router).softmax(-1).topk(2)
    ids, order = chosen.flatten().sort()
    ends = torch.histc(ids.float(), len(experts), 0, len(experts) - 1).cumsum(0, dtype=torch.int32)
    rows = functional.grouped_mm(x[order // 2], experts.mT, offs=ends) * weights.flatten()[order, None]
    return x.new_zeros(len(x), 8).index_add(0, order // 2, rows.float())


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.autocast("cpu")])
def test_a_mixture_of_experts_replays_with_its_gradients(context, device):
    torch.manual_seed(0)
    shapes, compiled, before = [(3, 4), (4, 6), (6, 8, 4)], torch.compile(mixture), reports().replays["backward"]
    for _ in range(SETTLED):
        inputs, found = [torch.randn(shape).to(device).requires_grad_() for shape in shapes], []
        for function in (compiled, mixture):
            with context():
                result = function(*inputs)
            found.append((result, torch.autograd.grad(result.sin().sum(), inputs)))
        assert_close(found[0][0], found[1][0])
        assert_close(*found, rtol=0.05, atol=0.05) if context is not contextlib.nullcontext else assert_close(*found)
    assert reports().replays["backward"] - before == SETTLED - 3 and not reasons()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_replayed_sort_follows_its_values(dtype, device):
    data = (torch.randn(4, 3, 300) * torch.tensor([10, 1e12, 1, 1e3]).view(4, 1, 1)).to(device, dtype)

    def function(x):
        return x.argsort(stable=True), x.topk(2).values, x.median(1).values

    compiled = settled(function, data[0])
    for x in data:
        assert_close(compiled(x), function(x))


def repeated(x: torch.Tensor, count: torch.Tensor, *, gain: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    for _ in range(count.item()):
        x = x.sin() * gain
    if count.item() >= 100:
        raise AssertionError
    return x + 1, x.sum(0)


def operator(name, kernel, fake=lambda x, count, **_: (torch.empty_like(x), x.new_empty(x.shape[1:]))):
    definition = torch.library.custom_op(f"by_values::{name}", kernel, mutates_args=())
    definition.register_fake(fake)
    return getattr(torch.ops.by_values, name)


def test_a_custom_operator_that_reads_values_runs_in_its_turn(device):
    loop = operator(f"loop_{torch.device(device).type}", repeated)

    def function(x, count):
        waiting = [x + at for at in range(80)]  # more than may stay deferred
        return *loop(x * 2, count + 1, gain=0.5), sum(waiting)

    compiled, before = torch.compile(function), replay_count()
    for step in range(SETTLED):
        inputs = torch.randn(300, 300).to(device), torch.tensor(step, device=device)
        assert_close(compiled(*inputs), function(*inputs))
    assert replay_count() == before + SETTLED - 3, reasons()


def test_a_training_step_replays_with_such_an_operator():
    @torch.library.custom_op("by_values::head", mutates_args=())
    def head(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(x)
        result[: count.item()] = x[: count.item()]
        return result

    head.register_fake(lambda x, count: torch.empty_like(x))
    head.register_autograd(
        lambda ctx, gradient: (torch.ops.by_values.head(gradient, *ctx.saved_tensors), None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    weight = torch.ones(SETTLED, requires_grad=True)
    step = settled(lambda count: torch.ops.by_values.head(weight * 2, count).sum().backward(), torch.tensor(0))
    step(torch.tensor(3))
    assert weight.grad.tolist() == [2] * 3 + [0] * (SETTLED - 3)


def test_such_an_operators_error_reaches_the_functions_handler():
    loop = operator("failing", repeated)

    def function(x, count, calls):
        calls += 1
        try:
            return loop(x, count)[1]
        except AssertionError:
            return None

    def reading(x, count):
        try:
            return loop(x, count)[1]
        except AssertionError:
            return None

    x, calls, compiled = torch.ones(2, 2), torch.zeros(1), torch.compile(function)
    assert settled(reading, x, torch.tensor(1))(x, torch.tensor(100)) is None
    assert [compiled(x, torch.tensor(count), calls) is None for count in (1, 1, 1, 1, 1, 100)] == [False] * 5 + [True]
    assert calls.item() == 6


KEPT = []


def keeping(x: torch.Tensor, count: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if count.item() > 4:
        KEPT.append(x)
    return x + 1, x.sum(0)


def drawing(x: torch.Tensor, count: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand_like(x) * count.item(), x.sum(0)


def shortening(x: torch.Tensor, count: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x[: count.item()] + 1, x.sum(0)


@pytest.mark.parametrize("kernel", [keeping, drawing, shortening])
def test_an_operator_with_effects_or_changing_sizes_stops_a_replay(kernel):
    loop, before = operator(kernel.__name__, kernel), replay_count()
    compiled = torch.compile(lambda x, count: loop(x * 2, count))
    for step in range(SETTLED):
        compiled(torch.ones(SETTLED, 2), torch.tensor(step))
    assert replay_count() == before
