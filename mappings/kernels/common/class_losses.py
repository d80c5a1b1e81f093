"""The negative log likelihood of one class in each row, and its gradient."""

from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import exp
from torchless.mappings.language.kernel import Array, Kernel


def nll(
    k: Kernel, out: Array, divisor: Array, fault: Array, log_probs: Array, target: Array, ignored: UOp, *, mean: bool
) -> None:
    """The sum or the `mean` over the rows that count. A stray class goes into `fault`, as in `gather_scatter`."""
    (rows, classes), dtype = log_probs.shape, out.format.opmath
    with k.blocks([1]):

        def loss(row: UOp) -> UOp:
            label, limit = k.settle(target[row]), k.settle(classes, dtypes.int64)
            is_inside = k.settle((label > -1) & (label < limit))
            with k.when(is_inside.logical_not() & label.ne(ignored)), k.when(fault.memory[0].eq(0)):
                fault.memory[0], fault.memory[1], fault.memory[2] = 1, label, limit
            return label.ne(ignored).where(-log_probs[row, k.settle(is_inside.where(label, 0), k.index_dtype)], 0)

        wide = dtype if k.on_gpu else dtypes.float64  # one long sum would be noisy enough to mislead a line search
        total = k.block_reduce("sum", wide, [rows], lambda row: loss(row).cast(wide)).cast(dtype)
        count = k.block_reduce("sum", dtype, [rows], lambda row: target[row].ne(ignored).cast(dtype)) if mean else 1.0
        with k.leader():
            out[()], divisor[()] = total / count, k.settle(count, dtype)


def nll_gradient(
    k: Kernel, out: Array, gradient: Array, divisor: Array, target: Array, ignored: UOp, *log_probs: Array
) -> None:
    """By the log probabilities, or if those are given, by the logits that they came from."""
    with k.elements(out.shape) as (row, column):
        label = k.settle(target[row])
        rounded: Any = out.format.round(gradient[()] / divisor[()], k.native_half)
        share = label.ne(ignored).where(rounded, 0)
        direct = label.eq(column.cast(dtypes.int64)).where(-share, 0)
        out[row, column] = exp(log_probs[0][row, column]) * share + direct if log_probs else direct
