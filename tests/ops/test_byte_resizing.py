"""uint8 images are resized in fixed point, to exactly PyTorch's values."""

import zlib

import pytest

import torch
from torch.nn import functional

CASES = {
    "shrunk": ((2, 3, 310, 203), (47, 131), {"mode": "bilinear", "antialias": True}),
    "grown": ((1, 4, 33, 21), (301, 70), {"mode": "bicubic", "antialias": True}),
    "rows only": ((1, 2, 9, 700), (9, 65), {"mode": "bicubic"}),
    "corners": ((1, 3, 70, 90), (2, 3), {"mode": "bilinear", "align_corners": True}),
    "many channels": ((1, 6, 20, 31), (9, 40), {"mode": "bilinear", "antialias": True}),
    "one pixel": ((2, 3, 20, 31), (1, 1), {"mode": "bilinear"}),
    "a photograph": ((1, 3, 1500, 2000), (31, 45), {"mode": "bicubic", "antialias": True}),
    "too many taps for a strip": ((1, 3, 5, 900), (4, 3), {"mode": "bilinear", "antialias": True}),
}


@pytest.mark.parametrize("format", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("name", CASES)
def test_a_crop_is_resized_exactly(name, format, expect):
    shape, size, options = CASES[name]
    image = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    crop = image.contiguous(memory_format=getattr(torch, format))[..., 1:, 2:-1]
    resized = functional.interpolate(crop, size, **options)
    expect([resized.stride(), zlib.crc32(resized.contiguous().numpy())])


@pytest.mark.parametrize("channels", [2, 3])
def test_ops_on_interleaved_channels(channels, expect):
    pixels = torch.randint(256, (1, 181, 190, channels), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    image = pixels.permute(0, 3, 1, 2)
    results = image.flip(3), image.contiguous(), image + image[:, 1:2], functional.pad(image, (1, 2, 3, 0), value=7)
    expect([[each.stride(), zlib.crc32(each.contiguous().numpy())] for each in results])
    expect(image.amax((2, 3)).flatten())


def test_large_floats_become_bytes_by_wrapping(device, expect):
    expect(torch.tensor([-1.5, 255.9, 257.0, 2.0**24 + 2, 2.0**31 + 256, -(2.0**40)]).to(device).to(torch.uint8))
