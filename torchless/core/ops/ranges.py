"""`arange`, `linspace` and `logspace`. On the CPU the first two equal PyTorch's AVX2 results bit for bit."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from torchless.core.forms.registry import op
from torchless.core.lazy.generating import filled, generated
from torchless.core.ops.creation import checked_number
from torchless.core.primitives.factories import factory
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.core.tensor.layout import packed
from torchless.core.tensor.storage import Number, Step
from torchless.mappings.elementwise import progressions

_VECTOR_BYTES = 32


@functools.cache
def _step(mapping: Any, carrier: dtypes.dtype, dtype: dtypes.dtype, *options: Any) -> Step:
    def compute(k: Any, values: list[Any]) -> Any:
        def rounded(value: Any) -> Any:
            return carrier._format.widen(dtype._format.round(value, k.native_half)) if dtype._kind == "f" else value

        extra = () if mapping is progressions.progression else (*options, rounded)
        return dtype._format.widen(mapping(*values, *extra))

    return Step(f"{mapping.__name__} {carrier} {dtype} {options}", compute, dtype)


def _generate(step: Step, count: int, device: devices.device, *numbers: Number) -> Tensor:
    positions = None, packed((count,), dtypes.int64, device), 0
    return generated(packed((count,), step.dtype, device), step, positions, *numbers)


def _number(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"only 0-dimensional tensors may be bounds, but got one with {value.ndim} dimension(s)")
    return checked_number(value)


def _progression(start: Any, step: Any, count: int, dtype: dtypes.dtype, device: devices.device) -> Tensor:
    if dtype._kind in "bc":
        raise NotImplementedError(f"\"arange_{device.type}\" not implemented for '{dtype._label}'")
    carrier = dtypes.float64 if dtype is dtypes.float32 and device is devices.CPU else dtypes.opmath(dtype)
    carrier, convert = (dtypes.int64, int) if dtype._kind == "i" else (carrier, float)
    numbers = Number(convert(start), carrier), Number(convert(step), carrier)
    if dtype._kind == "i" or device is not devices.CPU:
        return _generate(_step(progressions.progression, carrier, dtype), count, device, *numbers)
    lanes = _VECTOR_BYTES // dtype.itemsize
    covered = Number(count - count % (2 * lanes), dtypes.int64)
    in_vectors = _step(progressions.progression_in_vectors, carrier, dtype, lanes)
    return _generate(in_vectors, count, device, *numbers, covered)


def _require_progress(start: Any, end: Any, step: Any) -> None:
    if not (step > 0 or step < 0):
        raise RuntimeError("step must be nonzero")
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    if start != end and (end > start) != (step > 0):
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")


@op("torch.arange")
@factory
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any, device: devices.device) -> Tensor:
    if end is None:
        start, end = 0, start
    if type(start) is not int or type(end) is not int or type(step) is not int:
        start, end, step = _number(start), _number(end), _number(step)
    whole = isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
    dtype = dtype or (dtypes.int64 if whole else dtypes.default)
    _require_progress(start, end, step)
    if whole or dtype is dtypes.int64:
        count = len(range(int(start), int(end), int(step)))
    elif (ratio := (end - start) / step) < 2**63:
        count = math.ceil(ratio)
    else:
        raise RuntimeError("invalid size, possible overflow?")
    return _progression(start, step, count, dtype, device)


@op("torch.range")
@factory
def inclusive_range(start: Any, end: Any, step: Any = 1, *, dtype: Any, device: devices.device) -> Tensor:
    start, end, step = _number(start), _number(end), _number(step)
    _require_progress(start, end, step)
    return _progression(start, step, int((end - start) / step + 1), dtype or dtypes.default, device)


def _spaced(start: Any, end: Any, steps: int, dtype: dtypes.dtype, device: devices.device) -> Tensor:
    if dtype.is_complex:
        real = _spaced(start.real, end.real, steps, dtype.to_real(), device)
        return real + _spaced(start.imag, end.imag, steps, dtype.to_real(), device) * 1j
    if steps < 2:
        return filled(start, packed((steps,), dtype, device))
    if dtype is dtypes.bool:
        raise NotImplementedError(f"\"linspace_{device.type}\" not implemented for 'Bool'")
    if dtype._kind == "i":
        carrier = dtypes.float64 if device is devices.CPU else dtypes.float32
        start, end = int(start), int(end)
        step = (end - start) / (steps - 1)
    else:
        carrier, near = dtypes.opmath(dtype), functools.partial(_nearest, dtype)
        start, end = near(start), near(end)
        step = near(near(end - start) / near(steps - 1))
    numbers = [Number(float(value), carrier) for value in (start, end, step)]
    last = Number(steps - 1, dtypes.int64)
    return _generate(_step(progressions.from_nearer_end, carrier, dtype), steps, device, last, *numbers)


def _nearest(dtype: dtypes.dtype, value: float) -> float:
    if dtype._numpy is None:
        return float(filled(value, packed((), dtype, devices.CPU)))
    with np.errstate(over="ignore"):
        return float(dtype._numpy.type(value))


def _spacing(start: Any, end: Any, steps: Any, dtype: dtypes.dtype | None) -> tuple[Any, Any, int, dtypes.dtype]:
    start, end, steps = _number(start), _number(end), operator.index(steps)
    if steps < 0:
        raise RuntimeError("number of steps must be non-negative")
    is_complex = isinstance(start, complex) or isinstance(end, complex)
    if is_complex and dtype and not dtype.is_complex:
        raise RuntimeError(f"inferred dtype {dtypes.default.to_complex()} can't be safely cast to passed dtype {dtype}")
    return start, end, steps, dtype or (dtypes.default.to_complex() if is_complex else dtypes.default)


@op("torch.linspace")
@factory
def linspace(start: Any, end: Any, steps: int, *, dtype: Any, device: devices.device) -> Tensor:
    return _spaced(*_spacing(start, end, steps, dtype), device)


@op("torch.logspace")
@factory
def logspace(start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any, device: devices.device) -> Tensor:
    start, end, steps, dtype = _spacing(start, end, steps, dtype)
    if dtype._kind != "c" and steps > 1:
        start, end = (_nearest(dtype, bound) if dtype._kind == "f" else int(bound) for bound in (start, end))
    precise = dtypes.float64 if device is devices.CPU or dtype.to_real() is dtypes.float64 else dtypes.float32
    exponents = _spaced(start, end, steps, precise.to_complex() if dtype.is_complex else precise, device)
    return exponents.__rpow__(base).to(dtype)
