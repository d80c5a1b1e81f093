"""Padding, pooling, resizing and sampling, at sizes that take several pieces of work and in both memory formats."""

import pytest
from digests import CLOSE, check_with_gradients, digest, noise

import torch
import torch.nn.functional as F

CASES = {
    "constant": lambda x: F.pad(x * 2, (3, 0, -2, 5, 1, 1), value=1.5),
    "reflect": lambda x: F.pad(x, (3, 40, 2, 0), "reflect"),
    "replicate": lambda x: F.pad(x, (200, 1, 2, 3), "replicate"),
    "circular": lambda x: F.pad(x, (3, 4, 70, 2), "circular"),
    "cropped reflection": lambda x: F.pad(x, (-3, 4, 2, -1), "reflect"),
    "max": lambda x: F.max_pool2d(x.round(), (3, 7), 2, 1, (2, 1), True),
    "average": lambda x: F.avg_pool2d(x, (6, 2), (2, 3)),
    "average without the padding": lambda x: F.avg_pool2d(x, 5, 2, 2, True, False),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (9, 100)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, (9, 40)),
    "nearest": lambda x: F.interpolate(x, (31, 200)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (100, 20), mode="bicubic", align_corners=True),
    "antialias": lambda x: F.interpolate(x, (13, 17), mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_images(name, format, device, expect):
    x = torch.randn(2, 30, 70, 83).to(device, memory_format=format)
    expect(digest(CASES[name](x)), **CLOSE)
    check_with_gradients(expect, CASES[name](x.requires_grad_()), x)


@pytest.mark.parametrize("name", CASES)
def test_transforms(name, expect):
    x, tangent = torch.randn(2, 2, 1, 2, 70, 83)
    expect(digest(torch.func.jvp(CASES[name], (x[0],), (tangent[0],))[1]), **CLOSE)
    expect(digest(torch.vmap(torch.func.grad(lambda x: CASES[name](x).sin().sum()))(x)), **CLOSE)
    expect(CASES[name](x[0].to("meta")).shape)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_sampling_in_pieces(mode, device, expect):
    x, grid = noise(device, 2, 30, 9, 11), noise(device, 2, 50, 60, 2, scale=0.7)
    check_with_gradients(expect, F.grid_sample(x, grid, mode, align_corners=False), x, grid)


def test_a_long_signal(device, expect):
    x = noise(device, 1, 1, 20_000)
    check_with_gradients(expect, F.avg_pool1d(F.pad(x, (5000, 4500), "reflect"), 1000, 3), x)


def test_maxima_with_nan_and_infinities(device, expect):
    x = torch.tensor([[[1, torch.nan, 2, torch.nan, -torch.inf, -torch.inf, -torch.inf, 3, 3]]], device=device)
    expect([F.max_pool1d(x, 3, 2, 1), *F.max_pool1d(x, 3, 2, 1, return_indices=True)])


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_first_of_many_maxima(format, expect):
    x = torch.randn(2, 5, 45, 47).round()
    x[0, 1], x[1, 2, ::2, 1::3] = -torch.inf, torch.nan
    x = x.to(memory_format=format).requires_grad_()
    for settings in ({"stride": 2, "padding": 1, "ceil_mode": True}, {"stride": 1, "padding": 1, "dilation": 2}):
        values, indices = F.max_pool2d(x, 3, return_indices=True, **settings)
        expect([digest(indices), indices.stride(), digest(values.nan_to_num(9, 9, -9)), values.stride()])
        expect(digest(*torch.autograd.grad(values.sum(), x)))


def test_resizing_moves_values_unchanged(device, expect):
    x = torch.tensor([[[-0.0, torch.inf, torch.nan, 1e-45]]], device=device)
    expect([F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=2).signbit()[..., 0]], rtol=0, atol=0)


@pytest.mark.parametrize("widths", [(-1, -1), (0, 0), (-1, 0, 0, -2), (-1, 1)])
def test_padding_that_only_cuts_keeps_the_order_of_strides(widths, expect):
    expect(F.pad(torch.randn(3, 4, 2).permute(2, 0, 1), widths))


@pytest.mark.parametrize(
    ("mode", "padding_mode", "lengths"),
    [("bilinear", "reflection", (3, 1, 4)), ("bicubic", "border", (4, 5)), ("nearest", "zeros", (4, 5))],
)
def test_sampling_strided_images_beyond_their_borders(mode, padding_mode, lengths, expect):
    x = noise("cpu", 2, *lengths, 17).movedim(-1, 1).requires_grad_()
    grid = noise("cpu", 2, *[3] * len(lengths), len(lengths), scale=1.5).requires_grad_()
    result = F.grid_sample(x, grid, mode, padding_mode, align_corners=mode == "bicubic")
    plain = torch.autograd.grad(result.square().sum(), (x, grid), retain_graph=True)
    recorded = torch.autograd.grad(result.square().sum(), (x, grid), create_graph=True)
    expect([each.detach()[:, -2:].contiguous() for each in (result, *plain, *recorded)], rtol=1e-4, atol=1e-4)
