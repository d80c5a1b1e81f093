"""Autocast picks PyTorch's precision for each op."""

import torch
import torch.nn.functional as F
import torchless

BFLOAT16 = {"rtol": 2e-2, "atol": 2e-2}


def test_dtypes_on_the_cpu(expect):
    x, image = torch.randn(2, 2), torch.randn(1, 1, 2, 2)
    with torch.autocast("cpu"):
        narrow = x @ x
        results = [narrow, narrow + x, narrow.sum(), narrow.softmax(0), F.mse_loss(narrow, x), torch.cat([narrow, x])]
        results += [
            F.conv2d(image, image),
            x.double() @ x.double(),
            torch.mm(x, x, out=x.clone()),
            x.clone().addmm_(x, x),
        ]
        results += [
            F.cross_entropy(narrow, torch.tensor([0, 1])),
            torch.einsum("ij,jk", x, x),
            torch.einsum("ij->i", x),
        ]
        results += [F.pad(narrow, (1, 1), mode) for mode in ("constant", "reflect")]
        with torch.autocast("cpu", enabled=False):
            results.append(x @ x)
        with torch.autocast("cpu", torch.float16):
            results.append(F.linear(narrow, x))
        results.append(x @ x)
    expect([result.dtype for result in [*results, x @ x]])


def test_gradients_come_back_in_the_weights_dtype(expect):
    layer = torch.nn.Linear(4, 3)
    loss = torch.autocast("cpu")(lambda x: F.mse_loss(layer(x), torch.ones(2, 3)))(torch.randn(2, 4))
    loss.backward()
    expect([loss, layer.weight.grad, layer.bias.grad], **BFLOAT16)


def test_custom_function_can_opt_out(expect):
    class Exact(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            expect(torch.is_autocast_enabled("cpu"))
            return grad

    with torch.autocast("cpu"):
        result = Exact.apply(torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True))
        result.sum().backward()
    expect(result)


def test_a_gpu_widens_reductions(device):
    x = torch.ones(2, 2, device=device)
    wide_on_gpu = torch.float16 if device == "cpu" else torch.float32
    with torch.autocast(device, torch.float16):
        product = x @ x
        assert [product.dtype, product.sum().dtype, (product**2).dtype] == [torch.float16, wide_on_gpu, wide_on_gpu]


def test_a_kernel_of_the_programs_own_is_under_autocast_and_may_switch_it(expect):
    def products(x):
        outside = x @ x
        with torch.autocast("cpu", enabled=False):
            inside = x @ x
        return outside, inside, x @ x

    with torch.library._scoped_library("switching", "DEF") as library:
        library.define("products(Tensor x) -> (Tensor, Tensor, Tensor)")
        library.impl("products", products, "CompositeExplicitAutograd")
        x = torch.eye(2)
        with torch.autocast("cpu"):
            expect([torch.ops.switching.products(x), x @ x])
        expect(x @ x)


def test_a_step_inside_a_region_is_seen_at_once(expect):
    """PyTorch does so only without its cache of cast weights, with which the second result would repeat the first."""
    layer, x = torch.nn.Linear(3, 2), torch.ones(1, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    with torch.autocast("cpu", cache_enabled=torchless.is_active()):
        before = layer(x)
        before.sum().backward()
        optimizer.step()
        expect([before, layer(x)])
