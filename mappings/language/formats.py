"""How each dtype is stored and computed. Floats narrower than 32 bits are stored as bits and computed as float32."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tinygrad import UOp, dtypes

from torchless.mappings.language.intrinsics import intrinsic
from torchless.mappings.language.pairs import Complex, Value, from_parts, parts

_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32}


def unpacked(words: Sequence[UOp], dtype: Any) -> list[UOp]:
    """The values of up to four bytes that uint32 hold, in the order of memory."""
    shifted = (word >> shift if shift else word for word in words for shift in range(0, 32, dtype.bitsize))
    return [bits.cast(_UNSIGNED[dtype.itemsize]).bitcast(dtype) for bits in shifted]


def packed(values: Sequence[UOp]) -> UOp:
    """One uint32 of the values that fill it."""
    first, *others = (value.bitcast(_UNSIGNED[value.dtype.itemsize]).cast(dtypes.uint32) for value in values)
    return functools.reduce(UOp.__or__, (bits << at * 32 // len(values) for at, bits in enumerate(others, 1)), first)


@dataclass(frozen=True)
class Format:
    stored: Any  # tinygrad dtypes, of one part
    opmath: Any
    parts: int = 1

    def decode(self, stored: UOp, native_half: bool) -> UOp:
        return stored.cast(self.opmath)

    def encode(self, value: UOp, native_half: bool) -> UOp:
        return value.cast(self.stored)

    def encode_word(self, values: Sequence[UOp], native_half: bool) -> UOp:
        return packed([self.encode(value, native_half) for value in values])

    def unrounded(self, k: Any, value: Value) -> Any:
        """What to encode for a value. One that was just rounded to this format need not be rounded twice."""
        value = self.widen(value)
        return k.unrounded.get((self, value), value) if self.parts == 1 else value

    def widen(self, value: Value) -> Value:
        """The same number as this format computes with it, before any rounding to the stored bits."""
        if self.opmath == dtypes.bool and isinstance(value, Complex):
            return value.real.ne(0) | value.imag.ne(0)
        components = [_cast(part, self.opmath) for part in parts(value)[: self.parts]]
        return from_parts(components + [components[0].const_like(0)] * (self.parts - len(components)))

    def round(self, value: Value, native_half: bool) -> Value:
        """The value that a store and a load would give."""
        value = self.widen(value)
        if self.stored == self.opmath or self.opmath == dtypes.bool:
            return value
        return from_parts([self.decode(self.encode(part, native_half), native_half) for part in parts(value)])


def placeholder(format: Format, number: int) -> Value:
    """A value that stands for an operand while a mapping is examined."""
    names = (f"operand{number}_{part}" for part in range(format.parts))
    return from_parts([UOp.variable(name, format.opmath.min, format.opmath.max, format.opmath) for name in names])


def constant(format: Format, number: Any) -> Value:
    return from_parts([UOp.const(part, format.opmath) for part in (number.real, number.imag)[: format.parts]])


def _cast(value: UOp, dtype: Any) -> UOp:
    if not (dtypes.is_float(value.dtype) and dtypes.is_int(dtype)):
        return value.cast(dtype)
    # Out of range, compilers promise nothing. PyTorch gives what x86 does: the lowest integer, then wrapping.
    # A float32 beyond int32 ends in a zero byte, so uint8 need not go through int64, for which AVX2 has no vectors.
    is_wide = dtype.itemsize == 8 or dtype == dtypes.uint32 or (dtype, value.dtype) == (dtypes.uint8, dtypes.float64)
    through = dtypes.int64 if is_wide else dtypes.int32
    lowest = float(through.min)
    signed = ((value > lowest) & (value < -lowest)).where(value, lowest).cast(through).cast(dtype)
    return (value >= -lowest).where(value.cast(dtype), signed) if dtype == dtypes.uint64 else signed


class _Bfloat16(Format):
    def decode(self, stored: UOp, native_half: bool) -> UOp:
        return (stored.cast(dtypes.uint32) << 16).bitcast(dtypes.float32)

    def encode(self, value: UOp, native_half: bool) -> UOp:
        bits = value.isnan().where(0x7FC00000, value.bitcast(dtypes.uint32))
        portable = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast(self.stored)
        return intrinsic("to_bfloat16", portable, value)

    def encode_word(self, values: Sequence[UOp], native_half: bool) -> UOp:
        return intrinsic("to_bfloat16x2", super().encode_word(values, native_half), *values)

    def round(self, value: Value, native_half: bool) -> Value:
        single: Any = self.widen(value)
        return intrinsic("round_to_bfloat16", self.decode(self.encode(single, native_half), native_half), single)


class _PowerOfTwo(Format):
    """Only float32's exponent: no sign, no zero and no infinity."""

    def decode(self, stored: UOp, native_half: bool) -> UOp:
        power = (stored.cast(dtypes.uint32) << 23).bitcast(dtypes.float32)
        return stored.eq(255).where(float("nan"), stored.eq(0).where(2.0**-127, power))

    def encode(self, value: UOp, native_half: bool) -> UOp:
        bits = value.bitcast(dtypes.uint32) & 0x7FFFFFFF
        return (bits > 1 << 22).where((bits + (1 << 22)) >> 23, 0).minimum(255).cast(self.stored)


@dataclass(frozen=True)
class _Minifloat(Format):
    """`ieee` has infinities. `finite` has none and saturates. `unsigned_zero` has NaN in place of minus zero."""

    mantissa: int = 0
    bias: int = 0
    style: Literal["ieee", "finite", "unsigned_zero"] = "ieee"

    @property
    def _sign(self) -> int:
        return 1 << (self.stored.bitsize - 1)

    @property
    def _infinity(self) -> int:
        return (self._sign - 1) >> self.mantissa << self.mantissa

    @property
    def _name(self) -> str:
        return f"e{self.stored.bitsize - 1 - self.mantissa}m{self.mantissa}" + "fnuz" * (self.style == "unsigned_zero")

    def decode(self, stored: UOp, native_half: bool) -> UOp:
        if native_half and self.stored == dtypes.uint16:
            return stored.bitcast(dtypes.half).cast(dtypes.float32)
        bits = stored.cast(dtypes.uint32)
        code = bits & (self._sign - 1)
        normal = ((code << (23 - self.mantissa)) + ((127 - self.bias) << 23)).bitcast(dtypes.float32)
        subnormal = code.cast(dtypes.float32) * 2.0 ** (1 - self.bias - self.mantissa)
        size = (code < (1 << self.mantissa)).where(subnormal, normal)
        if self.style == "ieee":
            size, is_nan = code.eq(self._infinity).where(float("inf"), size), code > self._infinity
        else:
            is_nan = code.eq(self._sign - 1) if self.style == "finite" else bits.eq(self._sign)
        portable = is_nan.where(float("nan"), (bits < self._sign).where(size, -size))
        return intrinsic(f"from_{self._name}", portable, stored)

    def round(self, value: Value, native_half: bool) -> Value:
        single: Any = self.widen(value)
        rounded: Any = super().round(single, native_half)
        return intrinsic(f"round_to_{self._name}", rounded, single) if self.parts == 1 else rounded

    def encode_word(self, values: Sequence[UOp], native_half: bool) -> UOp:
        return intrinsic(f"to_{self._name}x{len(values)}", super().encode_word(values, native_half), *values)

    def encode(self, value: UOp, native_half: bool) -> UOp:
        if native_half and self.stored == dtypes.uint16:
            return value.cast(dtypes.half).bitcast(dtypes.uint16)
        whole = value.bitcast(dtypes.uint32)
        bits, dropped = whole & 0x7FFFFFFF, 23 - self.mantissa
        rebias = (1 << 32) - ((127 - self.bias) << 23)
        normal = (bits + (rebias + (1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
        # Adding a power of two whose last place is the smallest subnormal lets the hardware do the rounding.
        aligned = bits.bitcast(dtypes.float32) + 2.0 ** (24 - self.bias - self.mantissa)
        subnormal = aligned.bitcast(dtypes.uint32) & 0xFFFF
        code = (bits < ((128 - self.bias) << 23)).where(subnormal, normal)
        sign = (whole >> 31) * self._sign
        if self.style == "unsigned_zero":
            return (code < self._sign).where(code.eq(0).where(code, code | sign), self._sign).cast(self.stored)
        largest = self._infinity if self.style == "ieee" else self._sign - 2
        portable = value.isnan().where(self._sign - 1, (code < largest).where(code, largest)) | sign
        return intrinsic(f"to_{self._name}", portable.cast(self.stored), value)


_HALF: dict[str, Any] = {"mantissa": 10, "bias": 15}
_NATIVE = "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float32", "float64"
FORMATS: dict[str, Format] = {
    "bool": Format(dtypes.uint8, dtypes.bool),
    **{name: Format(getattr(dtypes, name), getattr(dtypes, name)) for name in _NATIVE},
    "float16": _Minifloat(dtypes.uint16, dtypes.float32, **_HALF),
    "bfloat16": _Bfloat16(dtypes.uint16, dtypes.float32),
    "float8_e4m3fn": _Minifloat(dtypes.uint8, dtypes.float32, mantissa=3, bias=7, style="finite"),
    "float8_e5m2": _Minifloat(dtypes.uint8, dtypes.float32, mantissa=2, bias=15),
    "float8_e4m3fnuz": _Minifloat(dtypes.uint8, dtypes.float32, mantissa=3, bias=8, style="unsigned_zero"),
    "float8_e5m2fnuz": _Minifloat(dtypes.uint8, dtypes.float32, mantissa=2, bias=16, style="unsigned_zero"),
    "float8_e8m0fnu": _PowerOfTwo(dtypes.uint8, dtypes.float32),
    "complex32": _Minifloat(dtypes.uint16, dtypes.float32, 2, **_HALF),
    "complex64": Format(dtypes.float32, dtypes.float32, 2),
    "complex128": Format(dtypes.float64, dtypes.float64, 2),
}
TENSOR_DTYPES: dict[str, Any] = {name: getattr(dtypes, name) for name in FORMATS if hasattr(dtypes, name)}
"""The dtypes that tinygrad's own tensors can have."""
