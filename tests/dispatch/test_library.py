import pytest

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture
def library():
    with torch.library._scoped_library("trial", "FRAGMENT") as library:
        yield library


def test_a_kernel_may_come_before_its_definition(library, expect):
    library.impl("early", lambda x: x + 1, "CPU")
    expect(hasattr(torch.ops.trial, "early"))
    library.define("early(Tensor x) -> Tensor")
    expect(torch.ops.trial.early(torch.ones(2)))


def test_a_device_takes_its_own_kernel_before_the_default(library, device, expect):
    library.define("shift(Tensor x, float by=1.5, *, bool twice=False) -> Tensor")
    shift, x = torch.ops.trial.shift, torch.zeros(2, device=device)
    expect.raises(lambda: shift(x))
    torch.library.impl("trial::shift", "default", lambda x, by=1.5, twice=False: x + by * (1 + twice), lib=library)
    expect([shift(x), shift(x, 2, twice=True), shift.default(x, by=3)])
    library.impl("shift", lambda x, by=1.5, twice=False: x - by, device.upper())
    torch.library.register_fake("trial::shift", lambda x, by=1.5, twice=False: x.new_empty(7), lib=library)
    expect([shift(x), shift(x.to("meta")).shape])
    expect.raises(lambda: shift(x, "far"))
    expect.raises(lambda: library.define("shift(Tensor x) -> Tensor"))


def test_overloads_are_chosen_by_their_schemas(library, expect):
    for name, kind, kernel in (("Tensor", "Tensor", torch.mul), ("int", "int", torch.add)):
        library.define(f"mix.{name}(Tensor x, {kind} other) -> Tensor")
        library.impl(f"mix.{name}", kernel, "CompositeImplicitAutograd")
    x = torch.arange(3.0, requires_grad=True)
    expect([torch.ops.trial.mix(x, 2), torch.autograd.grad(torch.ops.trial.mix(x, x).sum(), x)])


def test_an_autograd_kernel_runs_first(library, expect):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch._C._AutoDispatchBelowAutograd():
                return torch.ops.trial.triple(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clamp(max=0.5)

    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: x * 3, "CPU")
    library.impl("triple", Clipped.apply, "Autograd")
    x = torch.ones(2, requires_grad=True)
    expect([result := torch.ops.trial.triple(x), torch.autograd.grad(result.sum(), x)])


def test_a_custom_op_takes_lists_modes_vmap_and_autocast(expect):
    @torch.library.custom_op("trial::blend", mutates_args=())
    def blend(parts: list[torch.Tensor], weight: float = 2.0, *, offset: int = 0) -> torch.Tensor:
        return parts[0] * weight + parts[1] + offset

    def remember(ctx, inputs, keyword_only_inputs, output):
        ctx.weight = inputs[1]

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **kwargs)

    blend.register_autograd(lambda ctx, gradient: ([gradient * ctx.weight, gradient], None), setup_context=remember)
    parts, names = [torch.randn(3, 2, requires_grad=True) for _ in range(2)], []
    with Names():
        result = blend(parts, 3.0, offset=1)
    expect([result, names, torch.autograd.grad(result.sum(), parts), str(torch.ops.trial.blend.default._schema)])
    blend.register_vmap(lambda info, dims, parts, *_, **__: (parts[0] * info.batch_size, 0))
    expect(torch.vmap(lambda row: blend([row, row]))(parts[0].detach()))
    blend.register_autocast("cpu", torch.bfloat16)
    with torch.autocast("cpu"):
        expect(blend(parts).dtype)


def test_an_op_without_a_rule_is_mapped_sample_by_sample(expect):
    @torch.library.custom_op("trial::running_total", mutates_args=())
    def running_total(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy().cumsum())

    expect(torch.vmap(running_total, 1)(torch.randn(3, 2)))


def test_a_forward_derivative_of_a_custom_op_is_refused():
    @torch.library.custom_op("trial::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(opaque, (torch.ones(2),), (torch.ones(2),))


def test_the_kernels_of_aten_cannot_be_replaced():
    with pytest.raises(NotImplementedError, match="TorchDispatchMode"):
        torch.library.Library("aten", "IMPL").impl("mm", torch.add, "CPU")


def test_a_tensor_may_default_to_none_without_being_optional(expect):
    @torch.library.custom_op("trial::shifted", mutates_args=())
    def shifted(x: torch.Tensor, offset: torch.Tensor = None) -> torch.Tensor:
        return x + (1 if offset is None else offset)

    expect([shifted(x := torch.ones(2)), shifted(x, x * 3), shifted._init_fn.__name__])
