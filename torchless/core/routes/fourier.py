"""Unscaled Fourier transforms along the last dimension: by kernels, or on the CPU often by numpy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from torchless.core.autograd import forward
from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import over_leading_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.host import by_numpy
from torchless.core.lazy import fusion
from torchless.core.primitives.pointwise import positions
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.common import stockham
from torchless.mappings.kernels.cpu import row_transforms

_FEWEST_IN_SINGLES = 1 << 13  # values
_LARGEST_RADIX = 256  # a pass costs its radix for each value; beyond this, three transforms of another length cost less


def resized(input: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, at the end of the last dimension."""
    if length <= input.shape[-1]:
        return input.narrow(-1, 0, length)
    padded = input.new_zeros((*input.shape[:-1], length))
    padded.narrow(-1, 0, input.shape[-1]).copy_(input)
    return padded


def _on_cpu(routine: Callable[..., np.ndarray], inverse: bool, input: Tensor, size: int, dtype: dtypes.dtype) -> Tensor:
    """`size` is the result's last."""
    unscaled, scaled = ("forward", "backward") if inverse else ("backward", "forward")
    result, length = [((*input.shape[:-1], size), dtype)], size if inverse else input.shape[-1]
    if dtype.to_real() is not dtypes.float32 or input.numel() < _FEWEST_IN_SINGLES:
        return by_numpy(functools.partial(routine, n=length, norm=unscaled), [input], result)[0]
    if _suits_rows(input.numel() // input.shape[-1], length):
        out, batch = empty(*result[0], input.device), input.ndim - 1
        tables = _roots(length, -1, dtypes.complex64, input.device), _row_radices(length)
        shared = (table.expand(*input.shape[:-1], -1) for table in tables)
        fusion.launch(
            row_transforms.transform_rows, [out], input, *shared, batch=batch, work=out.numel() * 4, inverse=inverse
        )
        return out
    # Asked for no scaling, numpy goes through float64, which takes eight times as long.
    return by_numpy(functools.partial(routine, n=length, norm=scaled), [input], result)[0].mul_(length)


def _radices(length: int, preferred: tuple[int, ...] = (8, 4)) -> Iterator[int]:
    while length > 1:
        radix = next((radix for radix in (*preferred, *range(2, _LARGEST_RADIX)) if length % radix == 0), length)
        length //= radix
        yield radix


@functools.lru_cache(64)
def _roots(length: int, sign: int, dtype: dtypes.dtype, device: devices.device) -> Tensor:
    return from_array(np.exp(sign * 2j * np.pi / length * np.arange(length)), dtype, device)


@functools.lru_cache(64)
def _suits_rows(rows: int, length: int) -> bool:
    return 2 * rows > llvm.vector_lanes() and 1 < length <= row_transforms.LONGEST and max(_radices(length)) < 32


@functools.lru_cache(64)
def _row_radices(length: int) -> Tensor:
    return from_array(np.array([*_radices(length, (4,))]))


def _in_passes(input: Tensor, sign: int) -> Tensor:
    total = input.shape[-1]
    if max(radices := list(_radices(total)), default=1) > _LARGEST_RADIX:
        return _as_convolution(input, sign)
    rows, roots, length = input.numel() // total, _roots(total, sign, input.dtype, input.device), 1
    values = input if radices else input.clone()
    for radix in radices:
        groups = total // (length * radix)
        merged = empty((rows, groups, radix, length), input.dtype, input.device)
        fusion.launch(stockham.merge_transforms, [merged], values.reshape(rows, radix, groups, length), roots[::groups])
        values, length = merged, length * radix
    return values.view(input.shape).detach()


def _as_convolution(input: Tensor, sign: int) -> Tensor:
    """Bluestein's algorithm, which serves any length with transforms whose length is a power of two."""
    length = input.shape[-1]
    padded = 1 << (2 * length - 1).bit_length()
    distances = np.minimum(np.arange(padded), np.arange(padded, 0, -1))
    chirp = from_array(np.exp(sign * 1j * np.pi / length * (distances**2 % (2 * length))), input.dtype, input.device)
    spectrum = _in_passes(resized(input * chirp[:length], padded), -1) * _in_passes(chirp.conj_physical(), -1)
    return _in_passes(spectrum, 1)[..., :length] * chirp[:length] / padded


_linear = functools.partial(primitive, forward=forward.linear, batching=over_leading_dims)


@_linear(backward=lambda result, input, inverse: record(result, "FftC2C", (input, transform, not inverse)))
def transform(input: Tensor, inverse: bool) -> Tensor:
    """Complex to complex."""
    if input.device is not devices.CPU:
        return _in_passes(input, 1 if inverse else -1)
    return _on_cpu(np.fft.ifft if inverse else np.fft.fft, inverse, input, input.shape[-1], input.dtype)


@_linear()
def from_real(input: Tensor) -> Tensor:
    """The forward transform, without the negative frequencies."""
    length, dtype = input.shape[-1], input.dtype.to_complex()
    if input.device is not devices.CPU:
        return resized(transform(input.to(dtype), False), length // 2 + 1).contiguous()
    return _on_cpu(np.fft.rfft, False, input, length // 2 + 1, dtype)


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
    if input.device is not devices.CPU:
        return transform(resized(_with_mirror_images(input, length), length), True).real.contiguous()
    return _on_cpu(np.fft.irfft, True, input, length, input.dtype.to_real())


@to_real.backward
def _record_to_real(result: Tensor, input: Tensor, length: int) -> None:
    record(result, "FftC2R", (input, lambda gradient: _with_mirror_images(from_real(gradient), length)))
