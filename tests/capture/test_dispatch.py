"""Compiled calls that meet dispatch modes, wrapper subclasses, custom operators and transforms."""

import pytest
from replays import SETTLED, assert_same, reasons, replay_count, settled

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def wave(x):
    return x.sin() * x


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


class Scaled(torch.Tensor):
    def __new__(cls, inner, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        made.inner, made.scale = inner, scale
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.neg.default:
            return Scaled(args[0].inner, -args[0].scale)
        return func(*[each.inner * each.scale if type(each) is Scaled else each for each in args], **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_a_mode_around_the_call_sees_every_op():
    x = torch.arange(3.0)
    compiled = settled(wave, x)
    with Counting() as mode:
        for _ in range(SETTLED):
            compiled(x)
    assert mode.calls == 2 * SETTLED and "TorchDispatchMode" in reasons()[0]


def test_a_mode_inside_the_call_sees_every_op():
    mode = Counting()

    @torch.compile
    def function(x):
        with mode:
            return wave(x)

    for _ in range(SETTLED):
        function(torch.arange(3.0))
    assert mode.calls == 2 * SETTLED


def test_a_wrapper_subclass_as_a_weight_is_replayed_and_followed(device):
    x = torch.arange(3.0, device=device)
    weight = Scaled(x + 1, 2.0)
    compiled = settled(lambda x: x * weight, x)
    for change in (lambda: weight.inner.add_(1), lambda: vars(weight).update(scale=3.0, inner=x + 5)):
        change()
        for _ in range(SETTLED):
            assert_same(compiled(x), x * weight.inner * weight.scale)


def test_a_wrapper_subclass_as_an_argument_and_as_a_result():
    x = torch.arange(3.0)
    negated, compiled = torch.compile(torch.neg), settled(wave, x)
    for step in [1.0] * SETTLED + [2.0, 3.0]:
        result = tree_map_only(Scaled, lambda each: each.inner * each.scale, negated(Scaled(x + step, step)))
        assert_same([result, compiled(Scaled(x, step))], [-(x + step) * step, wave(x * step)])


@pytest.mark.parametrize("spelling", ["definition", "packet", "overload"])
def test_a_custom_operator_is_replayed_until_its_kernel_changes(spelling):
    gains, x = [2.0], torch.arange(3.0)

    @torch.library.custom_op(f"replayed::{spelling}", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * gains[0]

    packet = getattr(torch.ops.replayed, spelling)
    operator = {"definition": scale, "packet": packet, "overload": packet.default}[spelling]
    compiled = settled(lambda x: operator(x) + 1, x)
    gains[0] = 3.0
    assert all(compiled(x).tolist() == [1, 4, 7] for _ in range(SETTLED))
    scale.register_kernel("cpu", lambda x: -x)
    assert compiled(x).tolist() == [1, 0, -1]


def test_a_custom_operator_with_effects_runs_each_time():
    seen = []

    @torch.library.custom_op("replayed::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(0)
        return x.clone()

    compiled = torch.compile(lambda x: torch.ops.replayed.note(x) + 1)
    for _ in range(SETTLED):
        compiled(torch.ones(2))
    assert len(seen) == SETTLED


def by_dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


TRANSFORMS = {
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, 2 * x])),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x + 1,)),
    "dual": by_dual,
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_around_the_call_and_inside_it(name):
    transform, inner = TRANSFORMS[name], settled(wave, torch.ones(3))
    outer, replays = torch.compile(transform), 0
    for step in range(SETTLED):
        x = torch.arange(3.0) + step
        assert_same(transform(inner, x), transform(wave, x))
        before = replay_count()
        torch.testing.assert_close(outer(wave, x), transform(wave, x))
        replays += replay_count() - before
    assert replays or reasons()
