"""Random values for GPUs: Philox 4x32 with ten rounds, a pure function of a position, a seed and a count of draws."""

import math

from tinygrad import UOp, dtypes

from torchless.mappings.language.declare import pointwise


def _halves(value: UOp) -> tuple[UOp, UOp]:
    """The low and the high 32 bits."""
    wide = value.cast(dtypes.uint64)
    return wide.cast(dtypes.uint32), (wide >> 32).cast(dtypes.uint32)


def _joined(high: UOp, low: UOp) -> UOp:
    return (high.cast(dtypes.uint64) << 32) | low.cast(dtypes.uint64)


def _words(position: UOp, seed: UOp, draw: UOp) -> tuple[UOp, UOp, UOp, UOp]:
    (a, b), (c, d), (key_low, key_high) = _halves(draw), _halves(position), _halves(seed)
    for _ in range(10):
        a_low, a_high = _halves(a.cast(dtypes.uint64) * 0xD2511F53)
        c_low, c_high = _halves(c.cast(dtypes.uint64) * 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d


def _single(word: UOp) -> UOp:
    """In (0, 1]."""
    return word.cast(dtypes.float32) * 2.0**-32 + 2.0**-33


def _double(high: UOp, low: UOp) -> UOp:
    return (_joined(high, low) >> 11).cast(dtypes.float64) * 2.0**-53 + 2.0**-54


@pointwise(kinds="i")
def bits(position: UOp, seed: UOp, draw: UOp) -> UOp:
    return _joined(*_words(position, seed, draw)[:2]).bitcast(dtypes.int64)


@pointwise(kinds="i")
def integer(position: UOp, seed: UOp, draw: UOp, low: UOp, span: UOp, *, wide: bool) -> UOp:
    """`span` is read as unsigned."""
    first, second, *_ = _words(position, seed, draw)
    value = _joined(first, second) if wide else first.cast(dtypes.uint64)
    return (value % span.cast(dtypes.uint64)).bitcast(dtypes.int64) + low


@pointwise(kinds="i", result="float32")
def single_uniform(position: UOp, seed: UOp, draw: UOp, *, lane: int) -> UOp:
    """In (0, 1]. Lanes 0 and 1 are independent."""
    return _single(_words(position, seed, draw)[lane])


@pointwise(kinds="i", result="float64")
def double_uniform(position: UOp, seed: UOp, draw: UOp, *, lane: int) -> UOp:
    return _double(*_words(position, seed, draw)[2 * lane : 2 * lane + 2])


@pointwise(kinds="f")
def box_muller(radius: UOp, turn: UOp) -> UOp:
    return (radius.log2() * (-2 * math.log(2))).sqrt() * (turn * math.tau).sin()


@pointwise(kinds="f", rounds_numbers=True)
def half_open(value: UOp, low: UOp, high: UOp) -> UOp:
    """Moves the upper bound, which rounding can reach, to the lower one."""
    return value.eq(high).where(low, value)
