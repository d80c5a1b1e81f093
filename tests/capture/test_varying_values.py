"""Python numbers that change from call to call, and values that a call reads only to return them."""

import functools
import math
import numbers
import threading

import numpy as np
import pytest
from replays import SETTLED, assert_same, reasons, replay_count

import torch

WHOLE, REAL = (
    [500, 3, 1, 0, 999, 2, 1, -7, 40, 41, 1, 300],
    [0.5, 2.0, 1.0, 0.0, -0.0, 7.25, 1e-3, 3.0, 0.1, 9.5, 1.0, 4.5],
)


class Base(torch.nn.Module):
    def forward(self, x, timestep):
        if not torch.is_tensor(timestep):
            dtype = torch.float64 if isinstance(timestep, float) else torch.int64
            timestep = torch.tensor([timestep], dtype=dtype, device=x.device)
        return x + timestep.expand(len(x))[:, None].float()


def wrapped(method):
    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        if kwargs.get("scale") is not None or "other" in kwargs:
            raise NotImplementedError
        return method(self, *args, **kwargs)

    return wrapper


class Derived(Base):
    @wrapped
    @torch.no_grad()
    def forward(self, x, timestep=None):
        return super().forward(x * 2, timestep=timestep) if timestep is not None else x


MODEL, TABLE = Derived(), list(range(1000))


def swapped(x, t):
    pair = t, x
    first, second = pair
    return second * first


def halved(t):
    return t / 2


CARRIED = {
    "unused": lambda x, t: x + 1,
    "timestep": lambda x, t: MODEL(x, t),
    "by keyword": lambda x, t: MODEL(x, timestep=t),
    "operators": lambda x, t: (x * t, t * x, t - x, x - t, x / t, t / x, x + t),
    "methods": lambda x, t: (x.sin().mul(t), torch.add(x, t), x.clone().sub_(t)),
    "half precision": lambda x, t: (x.half() * t, x.bfloat16() + t, t / x.half(), x.double() * t),
    "whole numbers": lambda x, t: torch.arange(3, device=x.device) + t,
    "derived": lambda x, t: x * (1 - t / 1000) + math.sqrt(abs(-t)) * x - halved(float(t)),
    "filled": lambda x, t: (torch.full((2,), t), torch.full_like(x.T, fill_value=t), x.new_full((1,), t)),
    "nested": lambda x, t: (torch.as_tensor([[t, 1], (2, t + 1)]), x.new_tensor(t).add_(1)),
    "classes": lambda x, t: x * t if isinstance(t, numbers.Real) and type(t) is not bool else x,
    "unpacked": swapped,
    "equal to a constant": lambda x, t: x * 1 + x * t + torch.tensor(3),
    "returned": lambda x, t: {"next": t + 1, "both": [x * 2, t]},
}


def closed_over(x, t):
    return (lambda: x * t)() if (lambda: t)() > 2 else x


def caught(x, t):
    try:
        return x + torch.full((), t, dtype=torch.int8)
    except RuntimeError:
        return x


def overflowing(x, t):
    try:
        return x + torch.full((2,), t * 100, dtype=torch.half)
    except RuntimeError:
        return x


class Shifted:
    def scaled(self, x=None, t=1):
        return self * x


class Local(threading.local):
    scale = 1


SHIFTED, VARIABLES, LOCAL = Shifted(), functools.partial(locals), Local()
SHIFTED.scaled, LOCAL.scale = Shifted.scaled, 3  # the function is not bound


def rebound(x, t):
    options = {"t": t}
    options.update(t=5)
    return x * options["t"]


USED = {
    "branch": lambda x, t: x * t if t > 2 else x - t,
    "guarded power": lambda x, t: x * (2 ** (t**5) if 0 <= t < 3 else 1) * 1.0,
    "truth": lambda x, t: x * (t or 5),
    "branch on a derived number": lambda x, t: x if halved(t) < 2 else -x,
    "hash": lambda x, t: x * {1: 5}.get(t, 2),
    "set": lambda x, t: x * len({t, 1}),
    "text": lambda x, t: x * len(f"{t}") + len(str(t)) + len("%s" % t),  # noqa: UP031
    "index": lambda x, t: x * TABLE[int(t)],
    "size": lambda x, t: torch.full((abs(int(t)) % 3,), t),
    "loop": lambda x, t: sum(x for _ in range(int(t) % 4)) + x,
    "attribute": lambda x, t: x * t.real,
    "another op": lambda x, t: x.clamp(max=t) + torch.add(x, x, alpha=t),
    "numpy": lambda x, t: x * float(np.float32(t)),
    "native callback": lambda x, t: x * max([t, 2], key=halved),
    "locals": lambda x, t: x * locals()["t"],
    "locals by another name": lambda x, t: x * VARIABLES()["t"],
    "locals out of sight": lambda x, t: x * [VARIABLES].pop()()["t"],
    "function on an instance": lambda x, t: SHIFTED.scaled(x, t),
    "overflow": overflowing,
    "thread's attribute": lambda x, t: x * (t * LOCAL.scale),
    "closure": closed_over,
    "handler": caught,
    "changed container": rebound,
}


def assert_alike(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(got, dict):
        assert list(got) == list(wanted)
        got, wanted = list(got.values()), list(wanted.values())
    if isinstance(got, tuple | list):
        for parts in zip(got, wanted, strict=True):
            assert_alike(*parts)
    else:
        assert_same(got, wanted)
        assert not isinstance(got, torch.Tensor) or got.stride() == wanted.stride()


def replays_of_the_last(function, values, x):
    compiled, results, counts = torch.compile(function), [], []
    for at, value in enumerate(values):
        counts.append(replay_count())
        results.append(compiled(x + at, value))
    for at, (value, result) in enumerate(zip(values, results)):
        assert_alike(result, function(x + at, value))
    return replay_count() - counts[-6]


@pytest.mark.parametrize("values", [WHOLE, REAL], ids=["int", "float"])
@pytest.mark.parametrize("name", CARRIED)
def test_a_number_that_only_reaches_tensors_may_change(name, values):
    x = torch.tensor([[1.0, -2.0, 0.25], [4.0, 0.5, 8.0]])
    assert replays_of_the_last(CARRIED[name], values, x) == 6, reasons()


def test_a_timestep_may_change_on_any_device(device):
    x = torch.ones(2, 3, device=device)
    assert replays_of_the_last(lambda x, t: MODEL(x, t) * t, WHOLE, x) == 6, reasons()


@pytest.mark.parametrize("name", USED)
def test_a_number_whose_value_the_python_uses_is_part_of_the_signature(name):
    x = torch.tensor([1.0, -2.0])
    replays_of_the_last(USED[name], WHOLE, x)
    replays_of_the_last(USED[name], [5, 1] * SETTLED + WHOLE, x)


@pytest.fixture
def counted():
    """Calls are then counted and not timed, so the same ones are recorded on any machine."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_branch_on_a_number_has_a_recording_for_each_way(counted):
    def run(wrap):
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.125)

        @wrap
        def step(x, at):
            (x * weight * (at / 8 if at < 8 else 1)).sum().backward()
            if not (at + 1) % 3:
                optimizer.step()
                optimizer.zero_grad()

        counts = []
        for at in range(240):
            counts.append(replay_count())
            step(torch.tensor([1.0, at]), at)
        return weight.tolist(), replay_count() - counts[-6]

    assert run(torch.compile) == (run(lambda step: step)[0], 6), reasons()


def test_a_number_that_chooses_among_many_paths_has_a_signature_for_each(counted):
    def function(x, kind):
        if kind == 0:
            return x + 1
        if kind == 1:
            return x * 2
        if kind == 2:
            return x.sin()
        if kind == 3:
            return x.cos()
        return -x

    assert replays_of_the_last(function, [*range(5)] * 400, torch.ones(2)) == 6, reasons()


def test_one_number_may_change_while_another_chooses_a_recording():
    def function(x, t, dim):
        return x.sum(dim) * t

    compiled, x = torch.compile(function), torch.arange(4.0).view(2, 2)
    for step in range(20):
        before = replay_count()
        assert_same(compiled(x, step, dim=step % 2), function(x, step, step % 2))
    assert replay_count() == before + 1


def test_a_number_that_an_op_or_python_rejects_raises_before_any_write():
    def function(x, t):
        return x.add_(1) * (1 / t) + torch.tensor(t, dtype=torch.int8)

    compiled, x = torch.compile(function), torch.zeros(2)
    for step in range(1, SETTLED + 1):
        before = replay_count()
        compiled(x, step)
    assert replay_count() == before + 1
    for step, error in ((0, ZeroDivisionError), (1000, RuntimeError)):
        with pytest.raises(error):
            compiled(x, step)
    assert x.tolist() == [SETTLED + 2] * 2


def test_gradients_follow_a_changing_number():
    weight = torch.ones(3, requires_grad=True)
    compiled, before = torch.compile(lambda x, t: (x * weight * t).sum() / t**2), replay_count()
    losses = [compiled(torch.full((3,), 4.0), float(2**step)) for step in range(SETTLED)]
    for step, loss in enumerate(losses):
        assert torch.autograd.grad(loss, weight)[0].tolist() == [4 / 2**step] * 3
    assert replay_count() >= before + 4


def test_a_mode_sees_the_number_itself():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*[each * 2 if type(each) is int else each for each in args], **kwargs or {})

    compiled, x = torch.compile(lambda x, t: x * t), torch.ones(1)
    with Doubling():
        assert [compiled(x, step).item() for step in range(SETTLED)] == [2.0 * step for step in range(SETTLED)]


def test_an_op_may_run_code_that_also_reads():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {}) if func.__name__ != "item" else args[0].item()

    compiled, x = torch.compile(lambda x, t: (x * t, x.item())), torch.ones(1).as_subclass(Logged)
    assert [compiled(x, step)[0].item() for step in (1, 1, 2, 3, 4)] == [1, 1, 2, 3, 4]


def test_a_number_that_has_come_before_is_no_recompilation():
    compiled, x = torch.compile(lambda x, t: x * t, dynamic=False), torch.ones(1)
    compiled(x, 2), compiled(x, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x, 3).item() == 3


def host(x):
    return x.detach().float().cpu().numpy()


def read_early(x):
    y = x * 2
    before = y.sum().item()
    y.add_(1)
    return before, y.tolist(), y


@torch.no_grad()
def logged(x):
    return {"mean": x.sum().item() / 3, "values": host(x + 1)}


RETURNED = {
    "array": lambda x: (x * 2).cpu().numpy(),
    "helper": lambda x: host(x[None] * 2),
    "early": read_early,
    "logged": logged,
}


@pytest.mark.parametrize("name", RETURNED)
def test_a_value_that_is_only_returned_is_read_by_the_replay(name, device):
    compiled, inputs = (
        torch.compile(RETURNED[name]),
        [torch.arange(3.0, device=device) + step for step in range(SETTLED)],
    )
    before, results = replay_count(), list(map(compiled, inputs))
    assert replay_count() == before + SETTLED - 3, reasons()
    for result, x in zip(results, inputs):
        assert_alike(result, RETURNED[name](x))


def written_through(x):
    y = x * 2
    array = y.numpy()
    y.add_(1)
    return array


def by_name(x):
    total = x.sum().item()  # noqa: F841
    return x * vars()["total"]


LOOKED_AT = {
    "variables": by_name,
    "branch": lambda x: 1 if x.sum().item() > 14 else 0,
    "item of the array": lambda x: host(x * 2)[0],
    "into an op": lambda x: x * x.sum().item(),
    "native caller": lambda x: next(filter(None, map(lambda y: y.item(), [x[0] - 5, x[1]]))),  # noqa: C417
    "key": lambda x: {x[0].item(): 1},
    "divisor": lambda x: 1 / (x[0].item() + 1),
    "shared": written_through,
}


@pytest.mark.parametrize("name", LOOKED_AT)
def test_a_value_that_is_looked_at_stops_a_replay(name):
    compiled, before = torch.compile(LOOKED_AT[name]), replay_count()
    for step in range(SETTLED):
        assert_alike(compiled(torch.arange(3.0) + step), LOOKED_AT[name](torch.arange(3.0) + step))
    assert replay_count() == before
