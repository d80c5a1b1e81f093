"""Autograd's machinery behaves as PyTorch's. Each op's own gradient is tested with the op."""

import gc
import threading
import weakref

import pytest

import torch
from torch.autograd import Function, functional
from torch.autograd.function import once_differentiable
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks


def leaf(*shape, device="cpu"):
    return torch.randn(shape).to(device).requires_grad_()


def write_through_view(x):
    y = x * 2
    earlier = y[0]
    y[:, 1].mul_(x[:, 0])
    return y * earlier


def write_into_constant(x):
    y = torch.ones(3, 3, device=x.device)
    row = y[1]
    y[1:].copy_(x[:2] * x[1:])
    return y + row


def repeated_in_place(x):
    y = x.clone()
    y *= x
    y.t().add_(x)
    return y.exp_()


GRAPHS = {
    "slices": lambda x: sum(row * (i + 1) for i, row in enumerate(x)) * x[:, 1] + x.sum(),
    "permuted": lambda x: (x.t() * x).t().reshape(-1)[1::2] * x.expand(2, 3, 3)[1, 0, 0],
    "overlapping": lambda x: x.view(-1).unfold(0, 3, 2) * x[0],
    "casts": lambda x: (x.double() * x.cpu().to(x.device)).float(),
    "write_through_view": write_through_view,
    "write_into_constant": write_into_constant,
    "repeated_in_place": repeated_in_place,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_first_and_second_derivatives(name, expect):
    x = leaf(3, 3)
    y = GRAPHS[name](x)
    loss = (y * y * torch.randn(y.shape)).sum()
    loss.backward(retain_graph=True)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    expect([x.grad, slope, torch.autograd.grad((slope * x).sum(), x)], rtol=1e-4, atol=1e-4, strides=False)


def test_gradient_returns_from_a_device(device, expect):
    x = leaf(3, 3)
    write_through_view(x.to(device)).sum().backward()
    expect(x.grad, device="cpu")


def test_accumulated_gradients_share_no_memory(expect):
    a, b, seed, seen = leaf(3), leaf(3), torch.ones(3), []
    b.register_hook(seen.append)
    for _ in range(2):
        (a + b).backward(seed)
    expect([a.grad, b.grad, seed, seen])
    a.requires_grad_(False)
    expect(a.grad)


def test_grad_has_the_strides_of_its_tensor(expect):
    x = torch.randn(2, 3).t().requires_grad_()
    (x * torch.randn(3, 2)).sum().backward()
    expect([x.grad, x.grad.stride()])


def test_only_the_inputs_asked_for(expect):
    a, b, unused = leaf(2), leaf(2), leaf(2)
    side = b.exp()
    hidden = a * side
    expect(torch.autograd.grad((hidden * hidden).sum(), [hidden, unused], allow_unused=True))
    (hidden * 3).sum().backward(inputs=[a])
    side.sum().backward()  # neither pass ran this node, so neither freed it
    expect([a.grad, b.grad, torch.autograd.grad(a.sum(), unused, materialize_grads=True)])
    expect(torch.autograd.grad(a * a, a, torch.eye(2), is_grads_batched=True))
    expect.raises(lambda: torch.autograd.grad(a.sum(), unused))


def test_hooks_and_retained_gradients(expect):
    x, events = leaf(2), []
    x.register_hook(lambda grad: grad * 10)
    x.register_hook(lambda grad: grad * 0).remove()
    x.register_post_accumulate_grad_hook(lambda tensor: events.append(tensor.grad.tolist()))
    y = x * 2
    y.retain_grad()
    y.register_hook(lambda grad: events.append(grad.tolist()))
    y.mul_(3)
    z = y.exp()
    z.grad_fn.register_prehook(lambda grads: (grads[0] / 2,))
    z.grad_fn.register_hook(lambda inputs, outputs: (inputs[0] + outputs[0],))
    z.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(lambda: events.append("end")))
    z.sum().backward()
    expect([x.grad, y.grad, events], rtol=1e-5)


def test_errors(expect):
    x = leaf(2)
    stale = x.exp()
    stale.add_(1)
    used = (x * x).sum()
    used.backward()
    for mistake in (
        stale.sum().backward,
        used.backward,
        (x * 2).backward,
        torch.ones(1).backward,
        lambda: (x * 2).backward(torch.ones(3)),
        lambda: x.add_(1),
        lambda: x[0].zero_(),
        lambda: setattr(x, "grad", torch.ones(3)),
        lambda: setattr(x * 2, "requires_grad", False),
        lambda: torch.ones(1).register_hook(print),
    ):
        expect.raises(mistake)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_anomaly_detection(expect):
    with torch.autograd.detect_anomaly():
        expect.raises((torch.zeros(1, requires_grad=True).sqrt() * 0).backward)


def test_modes(expect):
    x = leaf(2)

    @torch.no_grad
    def tracked_inside():
        while True:
            yield (x * 2).requires_grad

    seen = [next(tracked_inside()), torch.is_grad_enabled(), torch.set_grad_enabled(False)(torch.is_grad_enabled)()]
    with torch.no_grad():
        thread = threading.Thread(target=lambda: seen.append(torch.is_grad_enabled()))
        thread.start()
        thread.join()
        with torch.enable_grad():
            seen.append((x * 2).requires_grad)
    with torch.inference_mode():
        made = (x * 2).add_(1)
        seen.append(torch.is_inference_mode_enabled())
    expect([seen, made.is_inference(), made.requires_grad, made.clone().is_inference(), (made + x).requires_grad])
    expect.raises(lambda: made * x)
    expect.raises(lambda: made.add_(1))


class Polar(Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x.exp(), x * scale, (x > 0).float(), "label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0], None)
        ctx.mark_non_differentiable(output[2])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, first, second, *_):
        return first * ctx.saved_tensors[0] + second * ctx.scale, None


class Reversed(Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return -grad, None


def test_function_with_several_outputs(expect):
    x = leaf(3)
    first, second, mask, label = Polar.apply(x)
    (slope,) = torch.autograd.grad((first * first).sum(), x, create_graph=True)
    (slope + second).sum().backward()
    expect([slope, x.grad, mask.requires_grad, label, first.grad_fn.name(), first.grad_fn.scale])
    expect.raises(first.sum().backward)


def test_function_that_returns_or_writes_its_input(expect):
    x = leaf(3)
    y = x * 1
    Reversed.apply(y[1:], True)
    same = Reversed.apply(y, False)
    (slope,) = torch.autograd.grad((same * same).sum(), x, create_graph=True)
    expect([same is y, same, slope])
    expect.raises(slope.sum().backward)
    expect.raises(lambda: same.add_(1))


def test_saved_tensors_are_freed_as_backward_proceeds():
    class Box:
        def __init__(self, tensor):
            self.tensor = tensor
            boxes.add(self)

    boxes, alive, x = weakref.WeakSet(), [], leaf(2)
    gc.disable()
    try:
        with saved_tensors_hooks(Box, lambda box: box.tensor):
            y = x
            for _ in range(3):
                y = y.exp()
                y.register_hook(lambda _: alive.append(len(boxes)))
        y.sum().backward()
    finally:
        gc.enable()
    assert [*alive, len(boxes)] == [3, 2, 1, 0]


def test_save_on_cpu(device, expect):
    x = leaf(3, device=device)
    with save_on_cpu():
        y = (x * x).sum()
    y.backward()
    expect(x.grad)


def test_functional(expect):
    def scalar(a, b):
        return (a * a * b).sum()

    def pair(a, b):
        return a * b, a.exp()

    point, v = (torch.randn(2), torch.randn(2)), (torch.randn(2), torch.randn(2))
    expect([functional.jacobian(pair, point), functional.hessian(scalar, point)])
    expect([functional.vjp(pair, point, v), functional.jvp(pair, point, v), functional.hvp(scalar, point, v)])


def test_gradcheck_tells_right_from_wrong():
    x = torch.tensor([0.5, -1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: Polar.apply(x)[:3], x)
    assert not torch.autograd.gradcheck(Reversed.apply, (x, False), raise_exception=False)


def test_foreach(expect):
    a, b = [torch.randn(2), torch.randn(3)], [torch.randn(2), torch.randn(3)]
    torch._foreach_sub_(a, torch._foreach_mul(b, [2.0, 3.0]), alpha=0.5)
    torch._foreach_copy_(b, torch._foreach_sub(a, 1))
    expect([a, b])
    expect.raises(lambda: torch._foreach_add(a, b[:1]))


VIEWS = {
    "select": lambda x: x[0],
    "slice": lambda x: x[None, 1:, ::2],
    "transpose": lambda x: x.t(),
    "unbind": lambda x: x.unbind(1)[1],
    "diagonal": lambda x: x.diagonal(),
    "stack": lambda x: torch.stack([x, x]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_elements_that_share_memory_keep_their_own_gradients(name, expect):
    line = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    for shared in (line.expand(3, 4), line.unfold(0, 2, 1), line.detach().expand(3, 4).requires_grad_()):
        view = VIEWS[name](shared)
        weights = torch.arange(1.0, view.numel() + 1).view(view.shape)
        expect(torch.autograd.grad(view, (shared, line), weights, allow_unused=True))


def test_steps_have_pytorchs_names(expect):
    x = torch.ones(2, 2, requires_grad=True)
    results = [x / 2, x**2, x.clone(), x[0], x[1:], x.view(4), torch.nn.functional.linear(x, x, x[0])]
    results += [torch.nn.functional.mse_loss(x, x), torch.nn.functional.cross_entropy(x, torch.tensor([0, 1]))]
    expect([type(result.grad_fn).__name__ for result in results])


def test_gradgradcheck_finds_a_wrong_second_derivative():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 * ctx.saved_tensors[0].detach()

    x = torch.tensor([0.5, 2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: x * x, x)
    assert not torch.autograd.gradgradcheck(Square.apply, x, raise_exception=False)


def _steps(node):
    return [type(node).__name__, *(name for each, _ in node.next_functions if each for name in _steps(each))]


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_linear_layer_shows_its_steps_to_whoever_looks(shape, has_bias, device, expect):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(4, 3, has_bias).to(device), torch.empty(shape, device=device, requires_grad=True)
    leaves, seen = [x, *layer.parameters()], []
    for leaf in leaves:
        leaf.data.copy_(torch.randint(-2, 3, leaf.shape))
    out = layer(x * 2)
    expect(torch.autograd.grad(out.square().sum(), leaves, retain_graph=True))
    expect([name.replace("Leaf", "AccumulateGrad") for name in _steps(out.grad_fn)])
    out.grad_fn.register_hook(lambda inputs, outputs: seen.extend(each.shape for each in inputs))
    expect(torch.autograd.grad(out.square().sum(), leaves))
    expect([list(shape) for shape in seen])

    out = layer(x * 2)  # looked at while its backward pass is under way
    out.register_hook(lambda gradient, node=out.grad_fn: node.next_functions and None)
    first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
    expect(torch.autograd.grad(sum(each.square().sum() for each in first), leaves))

    out, layer.weight.data = layer(x), layer.weight.data * 3
    expect(torch.autograd.grad(out.square().sum(), leaves, create_graph=True))


def test_setup_context_gets_the_defaults_of_forward(expect):
    counts = []

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda x, factor=2, shift=0: x * factor + shift)
        backward = staticmethod(lambda ctx, gradient: (gradient * ctx.factor, None, None))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = inputs[1]
            counts.append(len(inputs))

    x = torch.ones(2, requires_grad=True)
    (Scaled.apply(x) + Scaled.apply(x, 3) + Scaled.apply(x, 4, 1) + Scaled.apply(x, shift=1)).sum().backward()
    expect([x.grad, counts])
