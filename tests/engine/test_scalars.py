"""A kernel's values take a shorter way through tinygrad's operators."""

import itertools
import operator

from torchless.engine.tinygrad_compat import Scalar, UOp, dtypes

OPERATORS = [getattr(operator, name) for name in "add sub mul truediv floordiv mod lt ge and_ xor".split()]
OPERATORS += [lambda a, b: a.minimum(b) if isinstance(a, UOp) else b.maximum(a).ne(a)]
DTYPES = dtypes.bool, dtypes.uint8, dtypes.int32, dtypes.int64, dtypes.float32


def outline(node):
    return node.op, node.dtype, repr(node.arg), [*map(outline, node.src)]


def test_scalars_give_tinygrads_nodes():
    def results(kind, tag):
        values = [kind(each.op, each.dtype, each.src, each.arg, tag) for each in plain]
        others = [*values, 3, -1, True, 0.5, UOp.const(2), UOp.const(2.0), values[0].where(1, 2)]
        for function, first, second in itertools.product(OPERATORS, values, others):
            yield outline(function(first, second)), outline(function(second, first))

    plain = [UOp.const(1).cast(dtype) for dtype in DTYPES]
    assert [*results(Scalar, "short")] == [*results(UOp, "long")]
