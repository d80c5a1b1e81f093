"""Makes any x86 CPU with FMA take the kernels of one with AVX-512, and with bf16 dot instructions or AMX.

LLVM splits the wide vectors by itself. The other instructions become functions that do what Intel's manual says, except
that they keep subnormal numbers. Arguments: `dot` or `amx`, and then pytest's.
"""

import re
import sys

import pytest

from torchless.engine.backends.cpu import amx
from torchless.engine.codegen import llvm

ROW = "<16 x float>"


def _half(name, first):
    picks = ", ".join(f"i32 {at}" for at in range(first, 32, 2))
    return f"""
  %{name}{first}.all = bitcast <32 x bfloat> %{name} to <32 x i16>
  %{name}{first}.some = shufflevector <32 x i16> %{name}{first}.all, <32 x i16> poison, <16 x i32> <{picks}>
  %{name}{first}.wide = zext <16 x i16> %{name}{first}.some to <16 x i32>
  %{name}{first}.bits = shl <16 x i32> %{name}{first}.wide, splat (i32 16)
  %{name}{first} = bitcast <16 x i32> %{name}{first}.bits to {ROW}"""


def _over_rows(name, parameters, body, count=16):
    return f"""
define internal void @{name}(ptr %tiles, i8 %tile{parameters}) alwaysinline {{
start:
  br label %each
each:
  %at = phi i64 [0, %start], [%next, %each]
  %row = urem i64 %at, 16
  %home = getelementptr [16 x {ROW}], ptr %tiles, i8 %tile, i64 %row
  {body}
  %next = add i64 %at, 1
  %goes_on = icmp ult i64 %next, {count}
  br i1 %goes_on, label %each, label %end
end:
  ret void
}}"""


def _copy(source, target):
    return f"""%offset = mul i64 %row, %stride
  %place = getelementptr i8, ptr %memory, i64 %offset
  %values = load {ROW}, ptr %{source}, align 1
  store {ROW} %values, ptr %{target}, align 1"""


DOT = f"""
define internal {ROW} @avx512bf16.dpbf16ps.512({ROW} %total, <32 x bfloat> %a, <32 x bfloat> %b) alwaysinline {{
  {"".join(_half(name, first) for name in "ab" for first in (0, 1))}
  %odd = call {ROW} @llvm.fma.v16f32({ROW} %a1, {ROW} %b1, {ROW} %total)
  %both = call {ROW} @llvm.fma.v16f32({ROW} %a0, {ROW} %b0, {ROW} %odd)
  ret {ROW} %both
}}"""
_TILE_STEP = f"""%step = udiv i64 %at, 16
  %left.place = getelementptr [16 x [16 x i32]], ptr %tiles, i8 %left, i64 %row, i64 %step
  %right.place = getelementptr [16 x {ROW}], ptr %tiles, i8 %right, i64 %step
  %word = load <2 x bfloat>, ptr %left.place
  %a = shufflevector <2 x bfloat> %word, <2 x bfloat> poison, <32 x i32> <{", ".join(["i32 0, i32 1"] * 16)}>
  %b = load <32 x bfloat>, ptr %right.place
  %before = load {ROW}, ptr %home
  %after = call {ROW} @avx512bf16.dpbf16ps.512({ROW} %before, <32 x bfloat> %a, <32 x bfloat> %b)
  store {ROW} %after, ptr %home"""
TILES = (
    _over_rows("tilezero", "", f"store {ROW} zeroinitializer, ptr %home")
    + _over_rows("tileloadd64", ", ptr %memory, i64 %stride", _copy("place", "home"))
    + _over_rows("tilestored64", ", ptr %memory, i64 %stride", _copy("home", "place"))
    + _over_rows("tdpbf16ps", ", i8 %left, i8 %right", _TILE_STEP, 256)
)


def without_the_instructions(source):
    source = source.replace('predicate.enable", i1 true', 'predicate.enable", i1 false')  # or it is slow
    if "@llvm.x86.ldtilecfg" in source:
        source = re.sub(r".*@llvm\.x86\.(ldtilecfg|tilerelease).*", "", source)
        source = re.sub(r"@llvm\.x86\.(tile\w+|tdpbf16ps)\(", r"@\1(ptr %tiles, ", source)
        source = re.sub(r"(define internal void @body.*)", r"\1\n  %tiles = alloca [8192 x i8], align 64", source)
        return source + DOT + TILES
    return source.replace("@llvm.x86.avx512bf16", "@avx512bf16") + DOT if "@llvm.x86.avx512bf16" in source else source


def emulate(unit):
    features = frozenset({"avx", "fma", "f16c", "avx512f", "avx512_bf16", f"emulated {unit}"})
    parsed = llvm._parsed
    llvm.cpu_features, amx.is_usable = lambda: features, lambda: unit == "amx"
    llvm._parsed = lambda source, machine: parsed(without_the_instructions(source), machine)


if __name__ == "__main__":
    emulate(sys.argv[1])
    sys.exit(pytest.main(sys.argv[2:]))
