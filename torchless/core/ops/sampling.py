"""Samplers that fill an existing tensor."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from torchless.core.dispatch import batching, state
from torchless.core.dispatch.state import active
from torchless.core.forms.registry import op
from torchless.core.lazy import fusion, observing
from torchless.core.lazy.observing import observers
from torchless.core.primitives import writing
from torchless.core.primitives.checks import forbid, require_floats
from torchless.core.primitives.pointwise import elementwise
from torchless.core.random.generator import Generator, default_generator, draws_on_cpu, stream_for
from torchless.core.random.stream import WIDE_SPAN, Stream
from torchless.core.random.twister import Twister
from torchless.core.tensor import Tensor, devices, dtypes, empty, memory_formats, uninitialised, wrap
from torchless.core.tensor.dtypes import dtype as DType
from torchless.core.tensor.layout import Layout, packed
from torchless.core.tensor.limits import finfo, largest
from torchless.engine.runtime.memory_pool import Block
from torchless.mappings.elementwise import losses, variates

_exponential = elementwise(variates.exponential).of_two
_is_no_probability = elementwise(losses.is_no_probability).of_one
_FLOAT32, _INT64 = struct.Struct("f"), struct.Struct("q")
_MANTISSA_BITS = {dtypes.float16: 11, dtypes.bfloat16: 8, dtypes.float32: 24, dtypes.float64: 53}
_UNITS = 1 << 16  # that the CPU draws at a time, since each takes eight bytes


def fill(input: Tensor, generator: Generator | None, draw: Callable[[Any, int, DType], Tensor]) -> Tensor:
    """Overwrite a tensor, in memory order, with `draw(stream, count, dtype)`. A complex value takes two real ones."""
    writing.require_writable(input)
    target = input._layout
    if active and batching.open_batches():
        values = batching.drawn(
            lambda sizes: fill(empty((*sizes, *target.shape), target.dtype, target.device), generator, draw)
        )
        return writing.write(input, values)
    layout = target.plain if target.dense else memory_formats.like(target, target.dtype, target.device)
    if target.backend is None or not target.numel:
        return writing.write(input, uninitialised(layout), True)
    real = target.dtype.to_real()
    count = target.numel * (target.dtype.itemsize // real.itemsize)
    if active:
        with state.changed(hidden=True):
            values = draw(stream_for(target.device, generator), count, real).to(real).to(target.device)
    else:
        values = draw(stream_for(target.device, generator), count, real)
        if values._layout.dtype is not real or values._layout.device is not target.device:
            values = values.to(real).to(target.device)
    return writing.write(input, wrap(values._storage, layout), True)


def _is_one(input: Tensor, generator: Generator | None, dtype: DType) -> bool:
    """Whether it is a single value that nothing records, as transforms draw their parameters. Python then does all."""
    layout, storage = input._layout, input._storage
    if layout.numel != 1 or layout.dtype is not dtype or layout.device is not devices.CPU or layout.math_bits:
        return False
    if active or (observers and observing.is_taping()) or storage.tracked or storage.inference:
        return False
    return generator is None or (isinstance(generator, Generator) and generator.device is devices.CPU)


def _put(input: Tensor, code: struct.Struct, generator: Any, draw: Callable[..., float], *bounds: float) -> Tensor:
    """`draw` is a method of `Twister`."""
    generator, start = generator or default_generator, input._offset * code.size

    def put(block: Block, start: int) -> None:
        code.pack_into(block.array, start, draw(generator._state, *bounds))

    block = fusion.writable(input._storage)
    if observers and (observer := observing.current()):
        observer.write_on_host(put, input._storage, start)
    else:
        put(block, start)
    input._storage.version += input._counts_writes
    return input


def _require_reals(name: str, dtype: DType) -> None:
    if dtype._kind in "fc":
        require_floats(name, dtype)


def _transformed(input: Tensor, generator: Generator | None, transform: Callable[[Tensor], Tensor]) -> Tensor:
    def draw(stream: Stream, count: int, dtype: DType) -> Tensor:
        if not isinstance(stream, Twister) or count <= _UNITS:
            return transform(stream.fine_uniform(count, dtype))
        result = empty((count,), dtype, devices.CPU)
        for part in result.split(_UNITS):
            part.copy_(transform(stream.fine_uniform(len(part), dtype)))
        return result

    return fill(input, generator, draw)


@op("Tensor.uniform_")
def uniform_(input: Tensor, low: float = 0.0, to: float = 1.0, *, generator: Any = None, **bound: float) -> Tensor:
    low, high = float(_lower_bound("uniform_", low, bound) if bound else low), float(to)
    require_floats("uniform_", real := input._layout.dtype.to_real())
    if not low <= high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    if max(-low, high, high - low) > largest(real):
        raise RuntimeError(f"uniform_ expects from, to and to-from to fit {real}, but found from={low} and to={high}")
    if _is_one(input, generator, dtypes.float32):
        return _put(input, _FLOAT32, generator, Twister.one_uniform, low, high)
    return fill(input, generator, lambda stream, count, dtype: stream.uniform(count, dtype, low, high))


def _lower_bound(name: str, positional: Any, keywords: dict[str, Any]) -> Any:
    """PyTorch calls it `from`, which cannot be a parameter's name."""
    if unknown := keywords.keys() - {"from"}:
        raise TypeError(f"{name}() got an unexpected keyword argument '{unknown.pop()}'")
    return keywords.get("from", positional)


@op("Tensor.normal_")
def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
    mean, std = float(mean), float(std)
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    require_floats("normal_", input.dtype.to_real())
    std /= math.sqrt(2) if input.dtype.is_complex else 1
    in_blocks = input._layout.contiguous
    return fill(input, generator, lambda stream, count, dtype: stream.normal(count, dtype, mean, std, in_blocks))


@op("Tensor.log_normal_")
def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Any = None) -> Tensor:
    if not std > 0:
        raise RuntimeError(f"log_normal_ expects std > 0.0, but found std={std}")
    require_floats("log_normal_", input.dtype)
    precise = dtypes.float64 if draws_on_cpu(input.device) else dtypes.opmath(input.dtype)
    return fill(input, generator, lambda stream, count, _: stream.normal(count, precise, mean, std, False).exp())


@op("Tensor.exponential_")
def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
    if not lambd > 0:
        raise RuntimeError(f"exponential_ expects lambda > 0.0, but found lambda={lambd}")
    require_floats("exponential_", input.dtype)
    if draws_on_cpu(input.device):
        return _transformed(input, generator, lambda units: _exponential(units, float(lambd)))
    # A unit of 1 would give 0, by which `multinomial` must not divide.
    return _transformed(input, generator, lambda units: units.clamp(max=1 - finfo(units.dtype).eps / 2).log() / -lambd)


def waiting_times(like: Layout, generator: Any) -> Tensor:
    """`exponential_` into a new tensor."""
    if active or like.device is not devices.CPU or like.numel > _UNITS or not like.contiguous:
        return exponential_(uninitialised(memory_formats.like(like, like.dtype, like.device)), generator=generator)
    units = stream_for(like.device, generator).fine_uniform(like.numel, like.dtype)
    units._layout = packed(like.shape, units._layout.dtype, like.device)
    return _exponential(units, 1.0).to(like.dtype)


@op("Tensor.cauchy_")
def cauchy_(input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Any = None) -> Tensor:
    if not sigma > 0:
        raise RuntimeError(f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    require_floats("cauchy_", input.dtype)

    def transform(units: Tensor) -> Tensor:
        if units.dtype is dtypes.float32:  # whose tangent would overflow at the ends
            units = units.clamp(2.0**-23, 1 - 2.0**-23)
        return ((units - 0.5) * math.pi).tan() * sigma + median

    return _transformed(input, generator, transform)


@op("Tensor.geometric_")
def geometric_(input: Tensor, p: float, *, generator: Any = None) -> Tensor:
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p to be in (0, 1), but got p={p}")
    _require_reals("geometric_", input.dtype)
    return _transformed(input, generator, lambda units: (units.clamp(min=2.0**-54).log() / math.log1p(-p)).ceil())


def _pointwise_apply_order(*tensors: Tensor) -> tuple[int, ...]:
    """The order of dimensions in PyTorch's `CUDA_tensor_apply`, which swaps two only if no operand's strides object."""
    order, strides = list(range(tensors[0].ndim)), [tensor.stride() for tensor in tensors]
    for outer, inner in itertools.combinations([dim for dim in order if tensors[0].shape[dim] != 1], 2):
        gaps = [each[order[inner]] - each[order[outer]] for each in strides]
        if max(gaps) > 0 and min(gaps) >= 0:
            order[outer], order[inner] = order[inner], order[outer]
    return tuple(order)


@op("Tensor.bernoulli_")
def bernoulli_(input: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    _require_reals("bernoulli_", input.dtype)
    if not isinstance(p, Tensor):
        if not 0 <= p <= 1:
            raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
        return _transformed(input, generator, lambda units: units < p)
    require_floats("bernoulli_", p.dtype)
    p = p.detach().to(input.device)
    if p.device.type == "cpu":
        forbid(_is_no_probability(p), RuntimeError, "Expected p_in >= 0 && p_in <= 1 to be true, but got false.")
    if not draws_on_cpu(input.device):
        order = _pointwise_apply_order(input, p.expand(input.shape))
        units = batching.for_noise(uninitialised(packed(input.shape, dtypes.float32, input.device, order)))
        fill(units, generator, lambda stream, count, _: stream.bernoulli_units(count))
        return writing.write(input, units <= p.to(input.dtype if input.dtype is dtypes.float64 else units.dtype), True)
    units = uninitialised(memory_formats.like(input._layout, dtypes.opmath(p.dtype), input.device))
    return writing.write(input, uniform_(batching.for_noise(units), generator=generator) < p, True)


@functools.cache
def _whole_numbers(dtype: DType) -> range:
    """The range of whole numbers that `dtype` holds without a gap."""
    if dtype.is_floating_point:
        return range(-(1 << _MANTISSA_BITS[dtype]), (1 << _MANTISSA_BITS[dtype]) + 1)
    bits = 1 if dtype is dtypes.bool else min(8 * dtype.itemsize - dtype.is_signed, 63)
    return range(-(1 << bits) if dtype.is_signed else 0, 1 << bits)


@op("Tensor.random_")
def random_(input: Tensor, *bounds: Any, generator: Any = None, **keywords: Any) -> Tensor:
    """Takes no bounds, `to`, or `from` and `to`."""
    _require_reals("random_", dtype := input._layout.dtype)
    possible = _whole_numbers(dtype)
    *lower, upper = (*bounds, keywords.pop("to")) if "to" in keywords else bounds or (None,)
    low = operator.index(_lower_bound("random_", lower[0] if lower else 0, keywords))
    high = possible.stop if upper is None else operator.index(upper)
    if low >= high:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    for name, bound in (("from", low), ("to - 1", high - 1)):
        if abs(bound) > largest(dtype) if dtype.is_floating_point else bound not in possible:
            raise RuntimeError(f"{name} is out of bounds for {dtype}")
    span = high - low
    wide = span >= WIDE_SPAN if lower or upper is not None else input.dtype.itemsize == 8
    if not wide and _is_one(input, generator, dtypes.int64):
        return _put(input, _INT64, generator, Twister.one_integer, low, span)
    start = 0 if span == 1 << 64 else low
    return fill(input, generator, lambda stream, count, dtype: stream.integers(count, dtype, start, span, wide))
