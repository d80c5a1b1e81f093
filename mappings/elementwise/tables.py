"""Small tables, read without an address so that the CPU can do it in vectors."""

from collections.abc import Sequence

from tinygrad import UOp


def looked_up(index: UOp, entries: Sequence[UOp]) -> UOp:
    """Each bit of the index, which must be in range, halves the choice."""
    bit = 1
    while len(entries) > 1:
        is_set, odd = (index & bit).ne(0), [*entries[1::2], entries[-1]]
        entries, bit = [is_set.where(upper, lower) for lower, upper in zip(entries[::2], odd)], bit * 2
    return entries[0]
