"""Rounds to half precision in two instructions, by Veltkamp's splitting. Conversions take the CPU twice as long.

The result is the conversion's, ties included, unless it overflows or is subnormal. A sum of float16 values and of their
whole multiples is exact where it is subnormal, and has a known bound while those values are below `SMALL`. In bfloat16,
overflow is not finite, and only values below 1e-38 keep bits that the conversion would drop.
"""

from typing import Any, NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from torchless.mappings.language.kernel import Kernel

SMALL, NOT_SMALL = 2, 0x4000  # a float16 without that bit is smaller
_HALF, _BFLOAT16 = "round_to_e5m10", "round_to_bfloat16"
_BITS = {_HALF: 11, _BFLOAT16: 8}
_LARGEST_HALF = 65504


class _Range(NamedTuple):
    bound: float
    is_whole: bool  # or else a multiple of the smallest float16


class FastRounding:
    """Stands for the kernel while deferred steps are evaluated.

    The values are right if they are finite, every float16 given to `assume_small` is small, and `is_sound` still holds.
    """

    def __init__(self, k: Kernel) -> None:
        self._k, self.native_half = k, k.native_half
        self.unrounded: dict[Any, Any] = {}
        self.has_split = False
        self.is_sound = True  # no op could hide the NaN that stands for an infinity, or tell 0 from -0
        self._ranges: dict[UOp, _Range] = {}
        self._after_split: set[UOp] = set()
        self._settled: dict[UOp, UOp] = {}

    def assume_small(self, half: UOp) -> None:
        self._ranges[half] = _Range(SMALL, False)

    def settle(self, value: UOp) -> UOp:
        return self._note(self._k.settle(rewritten := self._rewritten(value)), rewritten)

    def _note(self, value: UOp, origin: UOp) -> UOp:
        if origin in self._ranges:
            self._ranges[value] = self._ranges[origin]
        if origin in self._after_split:
            self._after_split.add(value)
        return value

    def _rewritten(self, node: UOp) -> UOp:
        if node.tag is not None or not node.src or node.op is Ops.PARAM:  # it is settled, or a constant
            return node
        if node not in self._settled:
            self._settled[node] = self._rounded(node) if node.op is Ops.NOOP and node.arg in _BITS else self._op(node)
        return self._settled[node]

    def _op(self, node: UOp) -> UOp:
        node = node.replace(src=tuple(map(self._rewritten, node.src)))
        if not self._after_split.isdisjoint(node.src):
            self._after_split.add(node)
            is_copy = node.op in (Ops.NOOP, Ops.CAST) and dtypes.is_float(node.dtype) and node.arg != "look_up"
            self.is_sound &= is_copy or node.op in (Ops.ADD, Ops.MUL)
        if node.dtype == dtypes.float32 and (found := self._range_of(node)):
            self._ranges[node] = found
        return node

    def _range(self, node: UOp) -> _Range | None:
        if node.op is Ops.CONST:
            return _Range(abs(node.val), True) if float(node.val).is_integer() else None
        return _Range(256, True) if node.dtype in (dtypes.uint8, dtypes.int8) else self._ranges.get(node)

    def _range_of(self, node: UOp) -> _Range | None:
        if node.op is Ops.CAST or (node.op is Ops.NOOP and node.arg is None):
            return self._range(node.src[0])
        if node.op not in (Ops.ADD, Ops.MUL):
            return None
        left, right = map(self._range, node.src)
        if not (left and right) or (node.op is Ops.MUL and not (left.is_whole or right.is_whole)):
            return None
        bound = left.bound + right.bound if node.op is Ops.ADD else left.bound * right.bound
        return _Range(bound, left.is_whole and right.is_whole)

    def _rounded(self, node: UOp) -> UOp:
        value, bits = self.settle(node.src[1]), _BITS[node.arg]
        known = self._range(value)
        if known and known.is_whole and known.bound <= 1 << bits:
            return value
        if node.arg == _HALF and not (known and known.bound < _LARGEST_HALF):
            return self._op(node)
        shift = float(1 << (24 - bits))
        # With the usual `shift + 1`, a value just below a power of two would keep a bit too many.
        result = self._k.settle(value * shift + self._k.settle(value * (1 - shift)))
        if known:
            self._ranges[result] = known._replace(bound=known.bound * (1 + 2.0**-bits))
        self._after_split.add(result)
        self.has_split = True
        return result
