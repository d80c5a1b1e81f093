"""Operations on the bits of integers and booleans."""

from tinygrad import UOp, dtypes

from torchless.mappings.language.declare import operators, pointwise


@pointwise("bitwise_not", "bitwise_not_", "Tensor.__invert__", kinds="bi")
def bitwise_not(input: UOp) -> UOp:
    return ~input


@pointwise("bitwise_and", "bitwise_and_", *operators("and"), kinds="bi", numbers="not all")
def bitwise_and(input: UOp, other: UOp) -> UOp:
    return input & other


@pointwise("bitwise_or", "bitwise_or_", *operators("or"), kinds="bi", numbers="not all")
def bitwise_or(input: UOp, other: UOp) -> UOp:
    return input | other


@pointwise("bitwise_xor", "bitwise_xor_", *operators("xor"), kinds="bi", numbers="not all")
def bitwise_xor(input: UOp, other: UOp) -> UOp:
    return input ^ other


def _is_too_far(shift: UOp) -> UOp:
    return (shift & ((shift.dtype.bitsize - 1) ^ (shift.dtype.min + shift.dtype.max))).ne(0)


@pointwise("bitwise_left_shift", "bitwise_left_shift_", *operators("lshift"), kinds="i", numbers="not all")
def bitwise_left_shift(input: UOp, other: UOp) -> UOp:
    return _is_too_far(other).where(0, input << (other & (input.dtype.bitsize - 1)))


@pointwise("bitwise_right_shift", "bitwise_right_shift_", *operators("rshift"), kinds="i", numbers="not all")
def bitwise_right_shift(input: UOp, other: UOp) -> UOp:
    shifted = input >> _is_too_far(other).where(input.dtype.bitsize - 1, other)
    return _is_too_far(other).where(0, shifted) if dtypes.is_unsigned(input.dtype) else shifted
