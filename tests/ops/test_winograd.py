"""Winograd's method mixes a whole patch into each result. None of that may show, whatever the values are."""

import contextlib

import pytest

import torch
import torch.nn.functional as F
from torch import nn

SHAPE, FILTERS = (2, 21, 30, 33), 35


@pytest.fixture(autouse=True)
def _by_winograd(request):
    """At these sizes, plain sums would be chosen for some gradients."""
    with contextlib.ExitStack() as stack:
        if not request.config.option.record:
            from torchless.core.routes import selection
            from torchless.engine.backends.cpu.cpu_device import host

            for kind in ("convolution", "dgrad", "wgrad"):
                stack.enter_context(selection.forced(host, f"Winograd {kind}"))
        yield


def _with_gradients(x, weight, gradient):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    result = F.conv2d(-x, -weight, padding=1)  # the kernels then compute their input in passing
    return result.detach(), *torch.autograd.grad(result, (x, weight), gradient)


def _operands():
    return torch.randn(SHAPE), torch.randn(FILTERS, SHAPE[1], 3, 3) / 16, torch.randn(SHAPE[0], FILTERS, *SHAPE[2:])


def _spoilt(*operands, tolerance=1e-4):
    """How many results, and gradients of each operand, are wrong by the standard of their own terms."""
    precise = [each.double() for each in operands]
    wanted, energies = _with_gradients(*precise), _with_gradients(*(each**2 for each in precise))
    counts = []
    for found, right, energy in zip(_with_gradients(*operands), wanted, energies):
        is_close = ((found - right).abs() <= tolerance * energy.sqrt()) & right.isfinite()
        counts.append(int((~(is_close | (found == right) | found.isnan() & right.isnan())).sum()))
    return counts


@pytest.mark.parametrize("fill", [300.0, -9999.0, 1e20, 1e37, torch.inf, torch.nan])
def test_an_outlier_stays_in_its_windows(fill, expect):
    x, weight, gradient = _operands()
    x[0, :, 13, 14] = x[1, 4, 0, 0] = x[1, 20, 29, 32] = fill
    gradient[0, :, 12:15, 13:16] = 0  # a loss that leaves the missing pixel out
    expect(_spoilt(x, weight, gradient / 64))


@pytest.mark.parametrize("fill", [-99999.0, 1e20])
def test_an_outlier_in_the_gradient(fill, expect):
    x, weight, gradient = _operands()
    gradient[0, :, 0, 17] = fill  # some taps meet it with padding alone
    expect(_spoilt(x, weight, gradient))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_zeros_stay_exact(dtype, expect):
    x, weight, gradient = _operands()
    x, gradient = (x - 3).relu(), gradient * (torch.rand(SHAPE[2:]) < 0.05)
    expect(
        _spoilt(*(each.to(dtype) for each in (x, weight, gradient)), tolerance=max(torch.finfo(dtype).eps * 4, 1e-4))
    )


def test_a_receptive_field(expect):
    net = nn.Sequential(*[nn.Conv2d(32, 32, 3, padding=1) for _ in range(3)])
    image = torch.randn(1, 32, 30, 33, requires_grad=True)
    net(image)[0, :, 16, 16].sum().backward()
    expect(image.grad.abs().sum((0, 1)).count_nonzero())


def test_an_outlier_beside_a_channel_of_another_scale(expect):
    x, weight, gradient = _operands()
    x[:, 0] *= 1e9
    weight[:, 0] /= 1e9
    x[0, 1, 10, 10] = 1e6
    expect(_spoilt(x, weight, gradient))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_values_whose_squares_do_not_fit(scale, expect):
    x, weight, gradient = _operands()
    x[..., 13:] *= 1e-6
    expect(_spoilt(x * scale, weight, gradient * 1e-6))


def test_counts_stay_exact(expect):
    x, weight, gradient = (each.mul(scale).round() for each, scale in zip(_operands(), (50, 999, 3)))
    expect(_spoilt(x, weight.masked_fill(weight == 0, 1), gradient, tolerance=0))


@pytest.mark.parametrize("channels", [21, 300])
def test_a_masked_filter_hides_every_bit(channels, expect):
    x, weight = torch.randn(1, channels, 30, 33), torch.randn(270, channels, 3, 3)
    weight[[7, 269], -1, 2] = 0
    before = F.conv2d(x, weight, padding=1)
    x[:, -1, 14:] = torch.randn(16, 33)
    expect(F.conv2d(x, weight, padding=1)[:, [7, 269], :14].equal(before[:, [7, 269], :14]))


def test_an_outlier_changes_no_bit_of_another_image(expect):
    x, weight, _ = _operands()
    before = F.conv2d(x, weight, padding=1)
    x[1, :, 0, 0] = torch.nan
    after = F.conv2d(x, weight, padding=1)
    expect([after[0].equal(before[0]), after.isnan().sum()])


def test_an_outlier_in_a_video(expect):
    video, weight = torch.randn(1, 17, 5, 18, 21), torch.randn(20, 17, 3, 3, 3) / 20
    video[0, 5, 2, 9, 9] = 1e20
    found, right = (F.conv3d(video.to(kind), weight.to(kind), padding=1) for kind in (torch.float32, torch.float64))
    expect(found.double().allclose(right, rtol=1e-4, atol=1e-4))


def test_outliers_in_an_image_that_is_cut_into_bands(expect):
    x, weight, gradient = torch.randn(1, 16, 200, 190), torch.randn(16, 16, 3, 3), torch.randn(1, 16, 200, 190)
    missing = torch.rand(1, 1, 200, 190) < 0.002
    gradient *= F.max_pool2d(missing.float(), 3, 1, 1) == 0
    expect(_spoilt(x.masked_fill(missing, -1e7), weight, gradient))
