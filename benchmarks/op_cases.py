"""The cases of op_families.py. Each takes a scale, and gives a function followed by its inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import rand, randint, randn

ROWS, WIDTH = 512, 768


def tokens(scale: int) -> torch.Tensor:
    return randn(ROWS * scale, WIDTH)


def images(scale: int) -> torch.Tensor:
    return randn(2 * scale, 64, 56, 56)


def _with(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return lambda *tensors: function(*tensors, *args, **kwargs)


def _recurrent(kind: Any, scale: int) -> tuple[Any, ...]:
    layer = kind(32, 64)
    return lambda x: layer.requires_grad_(x.requires_grad)(x)[0], randn(50 * scale, 8, 32)


CASES: dict[str, Callable[[int], tuple[Any, ...]]] = {
    "arithmetic": lambda n: (torch.mul, tokens(n), tokens(n)),
    "broadcast": lambda n: (torch.add, images(n), randn(64, 1, 1)),
    "activation": lambda n: (F.gelu, tokens(n)),
    "trigonometry": lambda n: (torch.sin, tokens(n)),
    "where": lambda n: (torch.where, tokens(n) > 0, tokens(n), tokens(n)),
    "conversion": lambda n: (torch.Tensor.bfloat16, tokens(n)),
    "transpose": lambda n: (lambda x: x.t().contiguous(), randn(ROWS * n, 1024)),
    "cat": lambda n: (lambda *parts: torch.cat(parts, 1), images(n), images(n)),
    "pad": lambda n: (_with(F.pad, (1, 1, 1, 1)), images(n)),
    "reflection_pad": lambda n: (_with(F.pad, (2, 2, 2, 2), "reflect"), images(n)),
    "sum": lambda n: (_with(torch.sum, 0), tokens(n)),
    "variance": lambda n: (_with(torch.var, 1), tokens(n)),
    "max": lambda n: (lambda x: x.max(1).values, tokens(n)),
    "cumsum": lambda n: (_with(torch.cumsum, 1), tokens(n)),
    "softmax": lambda n: (_with(F.softmax, -1), tokens(n)),
    "channel_softmax": lambda n: (_with(F.softmax, 1), images(n)),
    "layer_norm": lambda n: (lambda x, *own: F.layer_norm(x, (WIDTH,), *own), tokens(n), randn(WIDTH), randn(WIDTH)),
    "group_norm": lambda n: (lambda x, *own: F.group_norm(x, 32, *own), images(n), randn(64), randn(64)),
    "batch_norm": lambda n: (lambda x, *own: F.batch_norm(x, None, None, *own, True), images(n), randn(64), randn(64)),
    "cross_entropy": lambda n: (F.cross_entropy, randn(128 * n, 8000), randint(8000, (128 * n,))),
    "linear": lambda n: (F.linear, tokens(n), randn(WIDTH, WIDTH), randn(WIDTH)),
    "batched_product": lambda n: (torch.bmm, randn(24 * n, 128, 64), randn(24 * n, 64, 128)),
    "complex_product": lambda n: (torch.mm, randn(256 * n, 256) * 1j, randn(256, 256) * 1j),
    "attention": lambda n: (F.scaled_dot_product_attention, *(randn(n, 8, 512, 64) for _ in range(3))),
    "convolution": lambda n: (_with(F.conv2d, padding=1), images(n), randn(64, 64, 3, 3)),
    "strided_convolution": lambda n: (_with(F.conv2d, stride=2, padding=1), images(n), randn(128, 64, 3, 3)),
    "pointwise_convolution": lambda n: (F.conv2d, images(n), randn(256, 64, 1, 1)),
    "depthwise_convolution": lambda n: (_with(F.conv2d, padding=1, groups=64), images(n), randn(64, 1, 3, 3)),
    "transposed_convolution": lambda n: (_with(F.conv_transpose2d, None, 2, 1), images(n), randn(64, 32, 4, 4)),
    "sound_convolution": lambda n: (_with(F.conv1d, padding=3), randn(1, 64, 4000 * n), randn(64, 64, 7)),
    "video_convolution": lambda n: (_with(F.conv3d, padding=1), randn(1, 32, 4 * n, 32, 32), randn(32, 32, 3, 3, 3)),
    "max_pool": lambda n: (_with(F.max_pool2d, 3, 2, 1), images(n)),
    "average_pool": lambda n: (_with(F.avg_pool2d, 2), images(n)),
    "nearest_interpolate": lambda n: (_with(F.interpolate, scale_factor=2), images(n)),
    "smooth_interpolate": lambda n: (_with(F.interpolate, scale_factor=2, mode="bilinear"), images(n)),
    "grid_sample": lambda n: (_with(F.grid_sample, align_corners=False), images(n), rand(2 * n, 56, 56, 2) * 2 - 1),
    "embedding": lambda n: (F.embedding, randint(8000, (ROWS * n,)), randn(8000, WIDTH)),
    "gather": lambda n: (lambda x, at: x.gather(1, at), tokens(n), randint(WIDTH, (ROWS * n, WIDTH))),
    "index_add": lambda n: (lambda x, *added: x.index_add(0, *added), tokens(1), randint(ROWS, (ROWS * n,)), tokens(n)),
    "mask": lambda n: (torch.masked_select, tokens(n), tokens(n) > 0),
    "repeat_interleave": lambda n: (_with(torch.repeat_interleave, 0), randn(50_000 * n), randint(5, (50_000 * n,))),
    "sort": lambda n: (lambda x: x.sort().values, randn(64 * n, WIDTH)),
    "topk": lambda n: (lambda x: x.topk(50).values, randn(4 * n, 50_000)),
    "unique": lambda n: (torch.unique, randint(1000, (100_000 * n,))),
    "unique_consecutive": lambda n: (torch.unique_consecutive, randint(3, (100_000 * n,))),
    "fft": lambda n: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(ROWS * n, 512)),
    "solve": lambda n: (torch.linalg.solve, randn(4 * n, 128, 128), randn(4 * n, 128, 8)),
    "lstm": functools.partial(_recurrent, torch.nn.LSTM),
    "gru": functools.partial(_recurrent, torch.nn.GRU),
    "dropout": lambda n: (F.dropout, tokens(n)),
    "rand": lambda n: (torch.rand_like, tokens(n)),
    "randn": lambda n: (torch.randn_like, tokens(n)),
    "randperm": lambda n: (lambda: torch.randperm(100_000 * n),),
    "poisson": lambda n: (lambda rate: torch.poisson(rate.detach()), rand(20_000 * n) * 20),
    "gamma": lambda n: (torch._standard_gamma, rand(20_000 * n) * 5 + 0.1),
}
