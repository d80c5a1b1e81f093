"""How attention's kernels turn the product of a query and a key into a score, and which keys a query sees."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from torchless.mappings.elementwise.elementary import tanh
from torchless.mappings.language.kernel import Index, Kernel

Terms = dict[str, UOp]
"""What scoring needs to know of one query."""


class Variant(NamedTuple):
    """What is compiled into a kernel. From `softcap` on, each adds an argument: see `problems.Attention`."""

    causal: bool
    packed: bool
    softcap: bool
    mask: bool
    spans: bool
    slopes: bool

    @property
    def only_scales(self) -> bool:
        return not (self.softcap or self.mask or self.slopes)


def additive(entry: UOp, dtype: DType) -> UOp:
    """A mask is added to the scores, or says which to keep."""
    return entry.where(0, -math.inf).cast(dtype) if entry.dtype == dtypes.bool else entry


class Scoring:
    def __init__(self, k: Kernel, variant: Variant, queries: Index, keys: Index, scale: UOp, *arguments: Any) -> None:
        self._k, self._causal, self._queries, self._keys, self.scale = k, variant.causal, queries, keys, scale
        given = iter(arguments)
        optional: list[Any] = [next(given) if has else None for has in variant[2:]]
        self._cap, self.mask, self.spans, self._slopes = optional
        self.only_scales, self._packed = variant.only_scales, variant.packed

    def _bound(self, batch: Sequence[UOp], query: UOp, which: int) -> UOp:
        return self.spans[*batch, query.minimum(self._queries - 1), which]

    @contextlib.contextmanager
    def each_sequence(self, batch: Sequence[UOp], first: UOp, count: Any) -> Iterator[tuple[UOp, Any]]:
        """The first and the count of these queries in each packed sequence, or all of them if there is no packing.

        A tile must not mix sequences: a weight of 0 does not hide a value that is infinite or NaN.
        """
        if not self._packed:
            yield first, count
            return
        k, end = self._k, self._k.settle((first + count).minimum(self._queries))
        numbers = [self._bound(batch, query, 3).cast(k.index_dtype) for query in (first, (end - 1).maximum(0))]
        following = k.scratch(k.index_dtype)
        following[0] = first
        with k.loop((first < end).where(numbers[1] - numbers[0] + 1, 0)):
            start = following[0]
            following[0] = stop = k.settle(self._bound(batch, start, 4).cast(k.index_dtype).minimum(end))
            yield start, k.settle(stop - start)

    def key_range(self, batch: Sequence[UOp], first: UOp, last: UOp) -> tuple[UOp, UOp]:
        """From the first key that the query `first` sees, to after the last that `last` sees."""
        begin, end = (self._k.settle(bound, self._k.index_dtype) for bound in (0, self._keys))
        if self.spans:
            begin = self._bound(batch, first, 0).cast(begin.dtype).maximum(0)
            end = self._bound(batch, last, 1).cast(end.dtype).minimum(end)
        return self._k.settle(begin), self._k.settle(end.minimum(last + 1) if self._causal else end)

    def query_range(self, batch: Sequence[UOp], first: UOp, last: UOp) -> tuple[UOp, UOp]:
        """The queries that see some of the keys from `first` to `last`."""
        k, queries = self._k, self._k.settle(self._queries, self._k.index_dtype)
        if not self.spans:
            return first if self._causal else k.settle(0, k.index_dtype), queries

        def count_up_to(which: int, key: UOp) -> UOp:
            """By bisection, the number of queries whose bound is at most `key`."""
            bounds = k.scratch(k.index_dtype, 2)
            bounds[0], bounds[1] = 0, queries
            with k.plain_loop(queries.minimum(31)), k.when(bounds[0] < bounds[1]):
                low, high = bounds[0], bounds[1]
                middle = k.settle((low + high) >> 1)
                is_below = self._bound(batch, middle, which).cast(k.index_dtype) <= key
                bounds[0], bounds[1] = is_below.where(middle + 1, low), is_below.where(high, middle)
            return bounds[0]

        return count_up_to(1, first), count_up_to(0, last)

    def terms(self, batch: Sequence[UOp], query: UOp) -> Terms:
        """A query beyond the last is allowed."""
        names = ("begin", "end", "diagonal")[: 3 if self._slopes else 2 if self.spans else 0]
        terms = {name: self._bound(batch, query, which) for which, name in enumerate(names)}
        if self._causal:
            terms["end"] = self._k.settle(query + 1, dtypes.int32)
        if self._slopes:
            terms["slope"] = self._slopes[*batch, query.minimum(self._queries - 1), 0]
        return terms

    def scaled(self, product: UOp) -> tuple[UOp, UOp]:
        """With any soft cap, and its derivative in the product."""
        if self._cap is None:
            return self._k.settle(product * self.scale), self.scale
        squashed = self._k.settle(tanh(product * (self.scale / self._cap)))
        return self._k.settle(squashed * self._cap), (1 - squashed * squashed) * self.scale

    def biased(self, score: UOp, terms: Terms, key: UOp, entry: UOp | None) -> UOp:
        """By ALiBi, and by an entry of the mask."""
        if self._slopes:
            distance = (terms["diagonal"] - key.cast(dtypes.int32)).cast(score.dtype)
            score = score - terms["slope"] * distance.maximum(-distance)
        return score if entry is None else score + additive(entry, score.dtype)

    def in_span(self, score: UOp, terms: Terms, key: UOp) -> UOp:
        if "end" in terms:
            score = (key.cast(dtypes.int32) < terms["end"]).where(score, -math.inf)
        return (key.cast(dtypes.int32) < terms["begin"]).where(-math.inf, score) if "begin" in terms else score

    def score(self, product: UOp, terms: Terms, key: UOp, entry: UOp | None) -> UOp:
        return self.in_span(self.biased(self.scaled(product)[0], terms, key, entry), terms, key)

    def entry(self, *index: Index) -> UOp | None:
        return self.mask[index] if self.mask else None
