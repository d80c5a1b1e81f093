"""The ops of `torch.fft`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import OPS, op, op_family
from torchless.core.lazy.generating import positions
from torchless.core.primitives.pointwise import in_order
from torchless.core.routes import fourier
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats
from torchless.core.tensor.layout import wrap_dims

_KINDS = {
    # Whether it is an inverse, what is real, and whether the spectrum stands in the signal's place.
    "fft": (False, None, False),
    "ifft": (True, None, False),
    "rfft": (False, "input", False),
    "irfft": (True, "result", False),
    "hfft": (False, "result", True),
    "ihfft": (True, "input", True),
}


def _signal(name: str, input: Tensor, must_be_real: bool) -> Tensor:
    if must_be_real and input.dtype.is_complex:
        raise RuntimeError(f"{name} expects a real input tensor, but got {input.dtype._label}")
    signal = input.to(dtypes.default) if input.dtype._kind in "bi" else input
    is_half = signal.dtype.to_real() is dtypes.float16 and input.device is not devices.CPU
    if dtypes.opmath(signal.dtype) is not signal.dtype and not is_half:
        raise RuntimeError(f"Unsupported dtype {signal.dtype._label}")
    return signal


def _lengths(name: str, input: Tensor, s: Any, dim: Any, real: str | None) -> dict[int, int]:
    """The length of the signal in each dimension that is transformed."""
    if dim is None and s is not None and len(s) > input.ndim:
        raise RuntimeError(f"Got shape with {len(s)} values but input tensor only has {input.ndim} dimensions.")
    dims = range(0 if s is None else input.ndim - len(s), input.ndim) if dim is None else wrap_dims(dim, input.ndim)
    if s is not None and len(s) != len(dims):
        raise RuntimeError("`s` needs one length for each dimension in `dim`")
    if real and not dims:
        raise RuntimeError(f"{name} must transform at least one axis")
    lengths = {dim: input.size(dim) if s is None or s[at] == -1 else s[at] for at, dim in enumerate(dims)}
    if real == "result" and (s is None or s[-1] == -1):
        lengths[dims[-1]] = 2 * (lengths[dims[-1]] - 1)
    if (shortest := min(lengths.values(), default=1)) < 1:
        raise RuntimeError(f"Invalid number of data points ({shortest}) specified")
    return lengths


def _along(dim: int, length: int, step: Callable[..., Tensor], input: Tensor, *arguments: Any) -> Tensor:
    return step(fourier.resized(input.transpose(dim, -1), length), *arguments).transpose(dim, -1)


def _result_order(signal: Tensor, lengths: dict[int, int], real: str | None, swapped: bool) -> list[int]:
    """The memory order of PyTorch's result. Each of its passes puts the transformed dimensions innermost."""
    dims, layout = list(lengths), signal._layout
    others, last = (dims[:-1], dims[-1:]) if real else (dims, [])
    passes = [others, last] if real == "result" else [last, others] if swapped else [dims]
    needed = {dim: size // 2 + 1 if real == "result" and dim in last else size for dim, size in lengths.items()}
    if any(size > layout.shape[dim] for dim, size in needed.items()):  # it pads first
        layout = memory_formats.in_format(layout.shape, layout.dtype, layout.device, memory_formats.suggested(layout))
    order = sorted(range(signal.ndim), key=lambda dim: -layout.strides[dim])
    for transformed in passes:
        order.sort(key=lambda dim: (dim in transformed) * (1 + (dim in last)))
    return order


def _transformed(name: str, input: Tensor, s: Any, dim: Any, norm: str | None) -> Tensor:
    inverse, real, swapped = _KINDS[name]
    if norm not in (None, "backward", "forward", "ortho"):
        raise RuntimeError(f'Invalid normalization mode: "{norm}"')
    signal = _signal(name, input, real == "input")
    lengths = _lengths(name, input, s, dim, real)
    count, values = math.prod(lengths.values()), signal.to(dtypes.opmath(signal.dtype))
    if not lengths:
        return signal.to(signal.dtype.to_complex(), copy=True)
    order = _result_order(signal, lengths, real, swapped)
    last, length = lengths.popitem() if real else (0, 0)
    if real == "input":
        values = _along(last, length, fourier.from_real, values)
        values = values.conj_physical() if swapped else values
    for other, size in lengths.items():
        values = _along(other, size, fourier.transform, values.to(values.dtype.to_complex()), inverse)
    if real == "result":
        values = values.to(values.dtype.to_complex())
        values = _along(last, length // 2 + 1, fourier.to_real, values.conj() if swapped else values, length)
    if norm == "ortho" or (norm == "forward") != inverse:
        values = values * (1 / (math.sqrt(count) if norm == "ortho" else count))
    return in_order(values.to(signal.dtype.to_real() if real == "result" else signal.dtype.to_complex()), order)


def _serve(name: str) -> None:
    @op(f"torch.fft.{name}")
    @autocast(cpu="float32")
    def in_one_dim(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and n < 1:
            raise RuntimeError(f"Invalid number of data points ({n}) specified")
        return _transformed(name, input, None if n is None else [n], [dim], norm)

    @op(f"torch.fft.{name}2")
    @autocast(cpu="float32" if "h" not in name else None)
    def in_two_dims(input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Tensor:
        return in_any_dims(input, s, dim, norm)

    @op(f"torch.fft.{name}n")
    @autocast(cpu="float32" if "h" not in name else None)
    def in_any_dims(input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
        return _transformed(name, input, [s] if isinstance(s, int) else s, dim, norm)


for _name in _KINDS:
    _serve(_name)


@op_family("torch.fft.fftshift", "torch.fft.ifftshift")
def _shifted(name: str, input: Tensor, dim: Any = None) -> Tensor:
    dims: Sequence[int] = range(input.ndim) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    return input.roll([(1 if name == "fftshift" else -1) * (input.size(dim) // 2) for dim in dims], list(dims))


@op_family("torch.fft.fftfreq", "torch.fft.rfftfreq")
def _frequencies(name: str, n: int, d: float = 1.0, **options: Any) -> Tensor:
    count, first_negative = (n, (n + 1) // 2) if name == "fftfreq" else (n // 2 + 1, n + 1)
    result = OPS["torch.empty"](count, **options)
    if result.dtype._kind in "bi":
        raise RuntimeError("fftfreq requires a floating point or complex dtype")
    steps = positions(count, result.device)
    steps = steps.where(steps < first_negative, steps - n).to(dtypes.opmath(result.dtype))
    result.detach().copy_(steps * (1 / (n * d) if n * d else math.inf))
    return result
