"""Checks a tuned candidate against numpy before any result depends on it. The verdict is kept on disk.

The problem is a miniature of the real one: a little over one tile, and stored alike, so that the same kernel serves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from torchless.core.primitives import transfer
from torchless.core.routes.candidate import Candidate
from torchless.core.routes.problems import Attention, Convolution, Matmul, Route
from torchless.core.tensor import Tensor, devices, dtypes, wrap
from torchless.core.tensor.layout import CACHE_ENTRIES, Layout, Shape, expanded, packed, strided
from torchless.engine.runtime import cache
from torchless.engine.runtime.device import OutOfResources

_ROUNDING = 2.0**-7  # of a result, which may be bfloat16. Sums of small integers have no other error
# Relative and absolute, as in `torch.testing`.
_TOLERANCES = {dtypes.float32: (1.3e-6, 1e-5), dtypes.float16: (1e-3, 1e-5), dtypes.bfloat16: (1.6e-2, 1e-5)}
_VECTOR = 8  # half-precision values in the widest load. A miniature keeps what is, and is not, a multiple of it


def passes(candidate: Candidate[Any], problem: Any) -> bool:
    """False if its kernel is too large for the device. Raises if it is wrong."""
    return _verdict(candidate.for_trial(problem), _TRIALS[problem.kind][0](problem, *candidate.trial_tile()))


@functools.lru_cache(CACHE_ENTRIES // 8)
def _verdict(candidate: Candidate[Any], problem: Any) -> bool:
    def attempt() -> bytes:
        try:
            _TRIALS[problem.kind][1](problem, candidate.build(problem))
        except OutOfResources:
            return b"too large"
        return b"passed"

    fields = [(each.shape, each.strides, each.dtype) if isinstance(each, Layout) else each for each in problem]
    key = f"{problem.out.backend.identity} {cache.code_version()} trial {candidate.name} {fields}"
    return cache.cached(key, attempt) == b"passed"


def _beyond(tile: int, size: int) -> int:
    """A size that ends inside a second tile, and is a whole number of vectors if `size` is."""
    return 1 if size == 1 else tile + (3 if size % _VECTOR else _VECTOR)


def _few(sizes: Sequence[int]) -> Shape:
    return tuple(min(size, 2) for size in sizes)


def _miniature(layout: Layout, shape: Shape) -> Layout:
    """Of another shape, with the same order in memory, broadcasts, gaps and misalignment."""
    steps, reach, real_reach = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=layout.strides.__getitem__):
        if (stride := layout.strides[dim]) and shape[dim] > 1:
            steps[dim] = reach if stride == real_reach else (reach // _VECTOR + 1) * _VECTOR + stride % _VECTOR
            reach, real_reach = steps[dim] * shape[dim], stride * layout.shape[dim]
    return strided(shape, tuple(steps), layout.dtype, layout.device)


def _drawn(*layouts: Layout | None) -> tuple[list[np.ndarray], list[Tensor]]:
    random, arrays, tensors = np.random.default_rng(0), [], []
    for layout in filter(None, layouts):
        stored = random.integers(-2, 3, layout.span).astype(np.float32)
        arrays.append(as_strided(stored, layout.shape, [step * stored.itemsize for step in layout.strides]))
        tensors.append(wrap(transfer.from_array(stored, layout.dtype, layout.device)._storage, layout))
    return arrays, tensors


def _compare(got: Tensor, wanted: np.ndarray, slack: float = 0.0) -> None:
    if not np.allclose(transfer.to_array(got), wanted, rtol=_ROUNDING, atol=slack):
        raise ArithmeticError("it gave wrong values")


def _small_matmul(problem: Matmul, *tile: int) -> Matmul:
    out, a, b, bias, _ = problem
    batch, (m, n, k) = _few(out.shape[:-2]), map(_beyond, tile, problem.sizes[1:])
    small = packed((*batch, m, n), out.dtype, out.device)
    bias = bias and _miniature(expanded(bias, out.shape), small.shape)
    return type(problem)(small, _miniature(a, (*batch, m, k)), _miniature(b, (*batch, k, n)), bias)


def _check_matmul(problem: Matmul, route: Route) -> None:
    (a, b, *bias), tensors = _drawn(problem.a, problem.b, problem.bias)
    _compare(route(*tensors), a @ b + sum(bias))


def _check_scaled_matmul(problem: Matmul, route: Route) -> None:
    (a, b, *bias), tensors = _drawn(problem.a, problem.b, problem.bias)
    scales = [transfer.from_array(np.array(scale), dtypes.float32, problem.out.device) for scale in (0.25, 2.0)]
    _compare(route(*tensors[:2], *scales, *tensors[2:]), a @ b * 0.5 + sum(bias))


def applies_gelu(route_for: Callable[[Matmul], Route | None], dtype: dtypes.dtype, device: devices.device) -> bool:
    """Whether a matmul's epilogue gives GELU's tanh form as exactly as PyTorch does, NaN included."""
    square = packed((32, 32), dtype, device)
    if (route := route_for(Matmul(square, square, square))) is None:
        return False
    x = np.arange(-512, 512).reshape(square.shape) // 2 / 32  # exact in every dtype
    x[0] = np.nan
    got = transfer.to_array(route(*(transfer.from_array(each, dtype, device) for each in (x, np.eye(32)))))
    wanted = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return np.allclose(got, wanted, *_TOLERANCES[dtype], equal_nan=True)


def _small_convolution(problem: Convolution, m: int, n: int, k: int) -> Convolution:
    (kind, input, weight, output, geometry, bias), taps = problem, problem.taps
    groups, images, channels = min(geometry.groups, 2), min(input.shape[0], 2), weight.shape[1]
    filters, side = groups * _beyond(m, problem.sizes[1]), math.ceil((n / images + 1) ** (1 / len(taps)))
    channels = min(channels, channels % _VECTOR + _VECTOR * -(-k // (_VECTOR * math.prod(taps))))
    sizes = tuple(
        min(size, max((side - 1) * step + gap * (count - 1) + 1 - before - after, 2))
        for size, count, step, before, after, gap in zip(input.shape[2:], taps, *geometry[:4], strict=True)
    )
    operands = _miniature(input, (images, groups * channels, *sizes)), _miniature(weight, (filters, channels, *taps))
    output = _miniature(output, (images, filters, *geometry.output_shape(sizes, taps)))
    return Convolution(kind, *operands, output, geometry._replace(groups=groups), bias and _miniature(bias, (filters,)))


def _check_convolution(problem: Convolution, route: Route) -> None:
    (values, filters, *bias), tensors = _drawn(problem.input, problem.weight, problem.bias)
    geometry, channels = problem.geometry, problem.weight.shape[1]
    margins, groups = [(0, 0), (0, 0), *zip(geometry.before, geometry.after, strict=True)], geometry.groups
    values = np.pad(values, np.maximum(margins, 0))
    values = values[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in margins)]
    reach = tuple(gap * (taps - 1) + 1 for gap, taps in zip(geometry.dilation, problem.taps, strict=True))
    windows = sliding_window_view(values, reach, tuple(range(2, values.ndim)))
    windows = windows[:, :, *(slice(None, None, step) for step in geometry.stride + geometry.dilation)]
    windows = windows.reshape(len(values), groups, channels, math.prod(problem.output.shape[2:]), -1)
    filters = filters.reshape(groups, -1, channels, windows.shape[-1])
    wanted = np.einsum("gfct,ngcpt->ngfp", filters, windows) + sum(each.reshape(groups, -1, 1) for each in bias)
    _compare(route(*tensors), wanted.reshape(problem.output.shape))


def _small_attention(problem: Attention, m: int, n: int, _: int) -> Attention:
    (*batch, queries, _), keys = problem.query.shape, problem.key.shape[-2]
    queries, keys = 1 if queries == 1 else m + 3, 1 if keys == 1 else 2 * n + 3
    layouts = [
        each
        and _miniature(each, (*_few(batch), keys if at in (2, 3) else queries, keys if at == 4 else each.shape[-1]))
        for at, each in enumerate(problem[1:8])
    ]
    return Attention._make((problem.kind, *layouts, *problem[8:]))


def _holding(layout: Layout, values: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Where the layout is broadcast, one of the values wins."""
    stored = np.zeros(layout.span)
    (array := as_strided(stored, layout.shape, [step * stored.itemsize for step in layout.strides]))[...] = values
    return array, wrap(transfer.from_array(stored, layout.dtype, layout.device)._storage, layout)


def _check_attention(problem: Attention, route: Route) -> None:
    (query, key, value, *masks), tensors = _drawn(*problem[2:6])
    scale, dtype, keys = 0.5 / math.sqrt(query.shape[-1]), problem.query.dtype, np.arange(key.shape[-2])
    scores = (query @ key.swapaxes(-1, -2)).astype(np.float64) * scale
    squashed = np.tanh(scores / problem.softcap) if problem.softcap else 0
    weights = np.exp(squashed * problem.softcap if problem.softcap else scores)
    for mask in masks:
        weights = weights * (mask != 0 if tensors[3].dtype is dtypes.bool else np.exp(mask))
    weights = np.tril(weights) if problem.causal else weights
    if problem.spans:
        window = np.arange(query.shape[-2])[:, None] + [-5, len(keys) // 2, 2]
        window = window.clip(0, len(keys))
        if problem.variant.packed:  # two sequences, of which the first has 7 queries and 9 keys
            is_second = np.arange(len(window))[:, None] >= 7
            window = np.where(is_second, window.clip(9), window.clip(0, 9)).clip(0, len(keys))
            window = np.hstack([window, is_second, np.where(is_second, len(window), 7)])
        spans, tensor = _holding(problem.spans, window[:, : problem.spans.shape[-1]])
        weights, tensors = weights * (keys >= spans[..., :1]) * (keys < spans[..., 1:2]), [*tensors, tensor]
    if problem.slopes:
        weights = weights * np.exp(-0.125 * abs(spans[..., 2:3] - keys))
        tensors.append(_holding(problem.slopes, np.array(0.125))[1])
    sums = weights.sum(-1, keepdims=True).clip(min=1e-30)
    p, slack = weights / sums, 2 * _ROUNDING if dtype is not dtypes.opmath(dtype) else 1e-4  # `p` may be rounded
    if problem.kind == "attention":
        got = route(scale, *tensors)
        _compare(got[..., : value.shape[-1]], p @ value, slack)
        if problem.with_logsumexp:
            _compare(got[..., -2:].sum(-1, True).exp(), sums, 1e-20)
        return
    (do,), given = _drawn(problem.out)
    dp = do @ value.swapaxes(-1, -2)
    delta = (p * dp).sum(-1, keepdims=True)
    for totals in (delta, np.log(sums) * [1, 0]):
        given.insert(0, _holding(packed(totals.shape, dtypes.opmath(dtype), problem.out.device), totals)[1])
    ds = p * (dp - delta) * (1 - squashed**2) * scale
    wanted = ds @ key, ds.swapaxes(-1, -2) @ query, p.swapaxes(-1, -2) @ do
    for got, gradient in zip(route(scale, *given, *tensors), wanted, strict=True):
        _compare(got, gradient, slack * max(abs(gradient).max(), 1))


_TRIALS: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("matmul", "int8 matmul", "float8 matmul"), (_small_matmul, _check_matmul)),
    "scaled matmul": (_small_matmul, _check_scaled_matmul),
    "fprop": (_small_convolution, _check_convolution),
    "attention": (_small_attention, _check_attention),
    "attention backward": (_small_attention, _check_attention),
}
