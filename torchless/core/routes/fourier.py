"""Unscaled Fourier transforms along the last dimension: by a back end's candidate, or by Stockham's passes."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from torchless.core.autograd import forward
from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import over_leading_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import positions
from torchless.core.primitives.padding import padded
from torchless.core.primitives.transfer import from_array
from torchless.core.routes.problems import Fourier
from torchless.core.routes.selection import cached_route
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.core.tensor.layout import packed
from torchless.engine import compiled
from torchless.mappings.kernels.common import stockham

_LARGEST_RADIX = 256  # a pass costs its radix for each value; beyond this, three transforms of another length cost less


def resized(input: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, at the end of the last dimension."""
    missing = length - input.shape[-1]
    return padded(input, (0,), (missing,)) if missing > 0 else input.narrow(-1, 0, length)


def _by_candidate(input: Tensor, inverse: bool, size: int, dtype: dtypes.dtype) -> Tensor | None:
    """`size` is the result's last."""
    out = packed((*input.shape[:-1], size), dtype, input.device)
    route = cached_route(Fourier(out, input._layout, inverse, compiled.thread.mode is not compiled.EAGER))
    return route and route(input)


def radices(length: int, preferred: tuple[int, ...] = (8, 4)) -> Iterator[int]:
    while length > 1:
        radix = next((radix for radix in (*preferred, *range(2, _LARGEST_RADIX)) if length % radix == 0), length)
        length //= radix
        yield radix


@functools.lru_cache(64)
def _roots(length: int, sign: int, dtype: dtypes.dtype) -> np.ndarray:
    return np.exp(sign * 2j * np.pi / length * np.arange(length)).astype(dtype._numpy)


def roots_of_unity(length: int, sign: int, dtype: dtypes.dtype, device: devices.device) -> Tensor:
    """A new tensor, since a recording cannot use one that is kept from an earlier call."""
    return from_array(_roots(length, sign, dtype), dtype, device)


def _in_passes(input: Tensor, sign: int) -> Tensor:
    total = input.shape[-1]
    if max(passes := list(radices(total)), default=1) > _LARGEST_RADIX:
        return _as_convolution(input, sign)
    rows, roots, length = input.numel() // total, roots_of_unity(total, sign, input.dtype, input.device), 1
    values = input if passes else input.clone()
    for radix in passes:
        groups = total // (length * radix)
        merged = empty((rows, groups, radix, length), input.dtype, input.device)
        fusion.launch(stockham.merge_transforms, [merged], values.reshape(rows, radix, groups, length), roots[::groups])
        values, length = merged, length * radix
    return values.view(input.shape).detach()


def _as_convolution(input: Tensor, sign: int) -> Tensor:
    """Bluestein's algorithm, which serves any length with transforms whose length is a power of two."""
    length = input.shape[-1]
    size = 1 << (2 * length - 1).bit_length()
    distances = np.minimum(np.arange(size), np.arange(size, 0, -1))
    chirp = from_array(np.exp(sign * 1j * np.pi / length * (distances**2 % (2 * length))), input.dtype, input.device)
    spectrum = _in_passes(resized(input * chirp[:length], size), -1) * _in_passes(chirp.conj_physical(), -1)
    return _in_passes(spectrum, 1)[..., :length] * chirp[:length] / size


_linear = functools.partial(primitive, forward=forward.linear, batching=over_leading_dims)


@_linear(backward=lambda result, input, inverse: record(result, "FftC2C", (input, transform, not inverse)))
def transform(input: Tensor, inverse: bool) -> Tensor:
    """Complex to complex."""
    result = _by_candidate(input, inverse, input.shape[-1], input.dtype)
    return _in_passes(input, 1 if inverse else -1) if result is None else result


@_linear()
def from_real(input: Tensor) -> Tensor:
    """The forward transform, without the negative frequencies."""
    length, dtype = input.shape[-1], input.dtype.to_complex()
    result = _by_candidate(input, False, length // 2 + 1, dtype)
    return resized(transform(input.to(dtype), False), length // 2 + 1).contiguous() if result is None else result


@from_real.backward
def _record_from_real(result: Tensor, input: Tensor) -> None:
    length = input.shape[-1]
    record(result, "FftR2C", (input, lambda gradient: to_real(_with_mirror_images(gradient, length, 0.5), length)))


def _with_mirror_images(spectrum: Tensor, length: int, factor: float = 2) -> Tensor:
    """Scales the frequencies that also stand for a negative one."""
    frequencies = positions(length // 2 + 1, spectrum.device)
    return spectrum * (((frequencies > 0) & (frequencies * 2 < length)).to(spectrum.dtype.to_real()) * (factor - 1) + 1)


@_linear()
def to_real(input: Tensor, length: int) -> Tensor:
    """The inverse transform of a real signal's `length // 2 + 1` frequencies."""
    if (result := _by_candidate(input, True, length, input.dtype.to_real())) is not None:
        return result
    return transform(resized(_with_mirror_images(input, length), length), True).real.contiguous()


@to_real.backward
def _record_to_real(result: Tensor, input: Tensor, length: int) -> None:
    record(result, "FftC2R", (input, lambda gradient: _with_mirror_images(from_real(gradient), length)))
