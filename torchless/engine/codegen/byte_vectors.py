"""Vectors of packed bytes on the CPU: the shifts, masks and table look-ups for which LLVM's own choice is slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops

from torchless.engine.codegen import llvm
from torchless.engine.codegen.simd import VectorInstructions, vector_type

_TABLE = 16  # entries, and the bytes within which `pshufb` moves


def _interleaving(count: int, span: int, is_upper: bool) -> list[int]:
    """The picks of x86's unpack instructions, for vectors of `count` values of which `span` make 16 bytes."""
    starts = range(span // 2 * is_upper, count, span)
    return [start + at + side for start in starts for at in range(span // 2) for side in (0, count)]


def _in_lane(count: int, part: int) -> list[int]:
    return [start + 4 * part + at for start in range(0, count, 16) for at in range(4)]


class ByteVectorInstructions(VectorInstructions):
    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        super().__init__(renderer, index_dtype)
        self._origins: dict[UOp, tuple[Ops, Sequence[UOp], Any]] = {}
        self._quarters: dict[UOp, list[UOp]] = {}

    def emit(self, op: Ops, *sources: UOp, arg: Any = None, dtype: DType | None = None) -> UOp:
        if op in (Ops.SHR, Ops.WHERE) and sources[1].dtype == dtypes.uint8:
            shared = sources[1 if op is Ops.SHR else 0]
            width = max(self._widths.get(source, 0) for source in sources)
            if width >= 4 and shared not in self._widths:
                return self._shifted(*sources) if op is Ops.SHR else self._selected(*sources)
        if (result := super().emit(op, *sources, arg=arg, dtype=dtype)) in self._widths:
            self._origins[result] = op, sources, arg
        return result

    def in_lane_quarters(self, vector: UOp) -> list[UOp]:
        """Its steps are repeated on each quarter, from where bytes were widened. LLVM drops the unused originals."""
        if (vector := self.value(vector)) not in self._widths:
            return [vector] * 4
        if vector not in self._quarters:
            self._quarters[vector] = self._quartered(vector)
        return self._quarters[vector]

    def _quartered(self, vector: UOp) -> list[UOp]:
        quarters = [_in_lane(self._widths[vector], part) for part in range(4)]
        if vector not in self._origins or vector.dtype.itemsize == 1:
            return [self.shuffle(vector, vector, picks) for picks in quarters]
        op, sources, arg = self._origins[vector]
        if op is Ops.CAST and sources[0].dtype in (dtypes.uint8, dtypes.int8):
            return [self.value(self._widened(sources[0], picks).cast(arg)) for picks in quarters]
        return [self.emit(op, *each, arg=arg) for each in zip(*map(self.in_lane_quarters, sources), strict=True)]

    def _widened(self, values: UOp, picks: Sequence[int]) -> UOp:
        """Some of the bytes, as int32. A signed one goes to the top, from where a shift extends its sign."""
        width, place = self._widths[values], 3 if values.dtype == dtypes.int8 else 0
        spread = [pick if byte == place else width for pick in picks for byte in range(4)]
        zeros = self._splat(self.value(0, values.dtype), width)
        return self._as(self.shuffle(values, zeros, spread), dtypes.int32) >> 8 * place

    def _shifted(self, values: UOp, count: UOp) -> UOp:
        """x86 shifts no single bytes. The mask that this needs merges with those that follow."""
        words = self._as(values, dtypes.uint32) >> count.cast(dtypes.uint32)
        return self.value(self._as(words, dtypes.uint8) & self._opaque(count.const_like(255) >> count))

    def _selected(self, condition: UOp, chosen: UOp, other: UOp) -> UOp:
        """By masks, where LLVM would branch."""
        masks = (self._opaque(self.value(condition.where(*each), dtypes.uint8)) for each in ((255, 0), (0, 255)))
        return self.value(chosen & next(masks) | other & next(masks))

    def _opaque(self, byte: UOp) -> UOp:
        """The same value, of which LLVM knows nothing."""
        text = 'call i32 asm "", "=r,0"(i32 {0}) nounwind willreturn memory(none)'
        return self._result(text, [byte.cast(dtypes.uint32)], 0, dtypes.uint32).cast(dtypes.uint8)

    def _as(self, vector: UOp, dtype: DType) -> UOp:
        """The same bits, as more or fewer values."""
        width = self._widths[vector := self.value(vector)]
        count = width * vector.dtype.itemsize // dtype.itemsize
        return self._result(
            f"bitcast {vector_type(vector.dtype, width)} {{0}} to {vector_type(dtype, count)}", [vector], count, dtype
        )

    def _lower(self, node: UOp, dtype: DType) -> UOp:
        if node.op is Ops.NOOP and node.arg == "look_up" and "avx2" in llvm.cpu_features():
            index, *entries = map(self.value, node.src[1:])
            if self._widths.get(index, 0) >= _TABLE and self._widths.keys().isdisjoint(entries):
                read = self._by_permutes if llvm.vector_lanes() == _TABLE else self._by_byte_planes
                return read(index, entries)
        return super()._lower(node, dtype)

    def _by_permutes(self, index: UOp, entries: Sequence[UOp]) -> UOp:
        table, floats = (
            self.join([entry.bitcast(dtypes.float32) for entry in entries]),
            vector_type(dtypes.float32, _TABLE),
        )
        text = f"call {floats} @llvm.x86.avx512.permvar.sf.512({floats} {{0}}, <{_TABLE} x i32> {{1}})"
        parts = [self.shuffle(index, index, range(at, at + _TABLE)) for at in range(0, self._widths[index], _TABLE)]
        return self._concatenated([self._result(text, [table, part], _TABLE) for part in parts])

    def _by_byte_planes(self, index: UOp, entries: Sequence[UOp]) -> UOp:
        """Each byte of the entries has a table of its own. AVX2's permutes of floats are slow, and read only eight."""
        table = self._as(self.join([entry.bitcast(dtypes.float32) for entry in entries]), dtypes.uint8)
        index = self.value(index.cast(dtypes.uint8))
        count = min(self._widths[index], 32)
        planes = [self.shuffle(table, table, [at % _TABLE * 4 + byte for at in range(count)]) for byte in range(4)]
        kind, name = vector_type(dtypes.uint8, count), "avx2.pshuf.b" if count == 32 else "ssse3.pshuf.b.128"
        text = f"call {kind} @llvm.x86.{name}({kind} {{0}}, {kind} {{1}})"
        found, order = [], list[int]()
        for first in range(0, self._widths[index], count):
            some = self.shuffle(index, index, range(first, first + count))
            read = [self._result(text, [plane, some], count, dtypes.uint8) for plane in planes]
            for is_upper in (False, True):
                picks = _interleaving(count, 16, is_upper)
                low, high = (self._as(self.shuffle(read[at], read[at + 1], picks), dtypes.uint16) for at in (0, 2))
                found += [self.shuffle(low, high, _interleaving(count // 2, 8, each)) for each in (False, True)]
            order += [first + at for part in range(4) for at in _in_lane(count, part)]
        found = [self._as(each, dtypes.float32) for each in found]
        whole = self._concatenated(found)
        result = self.shuffle(whole, whole, [order.index(at) for at in range(len(order))])
        if len(found) == 4:
            self._quarters[result] = found
        return result

    def _concatenated(self, parts: list[UOp]) -> UOp:
        while len(parts) > 1:
            both = range(2 * self._widths[parts[0]])
            parts = [self.shuffle(left, right, both) for left, right in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]
