"""Softmax and the statistics of normalisation layers: several passes over a row while it is in the cache."""

import math
from collections.abc import Callable

from tinygrad import UOp

from torchless.mappings.elementwise.elementary import exp, log
from torchless.mappings.language import runs
from torchless.mappings.language.declare import pointwise
from torchless.mappings.language.fusable import by_runs, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Fold, Kernel

_RUN = 4096  # values that are summed before they join the total, which keeps a long sum accurate
ACROSS, _PIXELS = 512, 256  # neighbours that are reduced together, and their `_RUN`


@fusable(reads_once=(1,))
def softmax(k: Kernel, out: Array, source: Array, *, logarithm: bool, masked_rows_are_zero: bool) -> None:
    """Over the last dimension."""
    *rows, width = out.shape
    dtype = out.format.opmath
    # Then `out` can hold the values between passes. A GPU that has wide loads is faster to read them again.
    keeps_values = out.format.stored == dtype and runs.run_length(k, width, (out, -1)) == 1
    with k.blocks(rows) as row:

        def reduced(kind: Fold, term: Callable[[UOp], UOp], *, is_first: bool = False, keeps: bool = True) -> UOp:
            if not keeps_values:
                read_row = source, lambda column: (*row, column)
                return runs.block_reduce(k, kind, dtype, [width], lambda value: term(value.cast(dtype)), read_row)

            def at(column: UOp) -> UOp:
                value = term((source if is_first else out)[*row, column].cast(dtype))
                if keeps:
                    out[*row, column] = value
                return value

            return k.block_reduce(kind, dtype, [width], at)

        def write(change: Callable[[UOp], UOp]) -> None:
            if keeps_values:  # each thread reads what it kept
                with k.block_stride([width]) as (column,):
                    out[*row, column] = change(out[*row, column])
            else:
                runs.block_store(k, out, row, source, lambda value: change(value.cast(dtype)))

        top = reduced("max", lambda value: value, is_first=True)
        if masked_rows_are_zero:
            top = k.settle(top.eq(-float("inf")).where(0, top))
        if logarithm:
            log_total = k.settle(log(reduced("sum", lambda value: exp(value - top), keeps=False)))
            return write(lambda value: (value - top) - log_total)
        total = reduced("sum", lambda value: exp(value - top))
        scale = k.settle(total.eq(0).where(0, 1 / total))
        return write(lambda value: (value if keeps_values else exp(value - top)) * scale)


def softmax_across(k: Kernel, out: Array, source: Array, *, logarithm: bool) -> None:
    """Over the last dimension but one, on the CPU: each pass runs along the last, where values are neighbours."""
    *outer, depth, width = out.shape
    dtype = out.format.opmath
    with k.tiles([*outer, width], ACROSS) as (index, start, count):
        tops, totals = k.scratch(dtype, ACROSS), k.scratch(dtype, ACROSS)
        with k.loop(count) as at:
            tops[at], totals[at] = -math.inf, 0
        with k.loops([depth, count]) as (step, at):
            tops[at] = tops[at].maximum(source[*index, step, start + at])
        with k.loops([depth, count]) as (step, at):
            totals[at] = totals[at] + exp(source[*index, step, start + at] - tops[at])
        with k.loop(count) as at:
            totals[at] = log(totals[at]) if logarithm else 1 / totals[at]
        with k.loops([depth, count]) as (step, at):
            shifted = source[*index, step, start + at] - tops[at]
            out[*index, step, start + at] = shifted - totals[at] if logarithm else exp(shifted) * totals[at]


@by_runs
@fusable(outputs=2, reads_again=(2,), by_blocks=True)
def statistics(k: Kernel, scale: Array, mean: Array, source: Array, eps: UOp, *, dims: int, centred: bool) -> None:
    """The mean (0 unless `centred`) and `1 / sqrt(variance + eps)` over the last `dims` dimensions."""
    rows, (*outer, width) = source.shape[:-dims], source.shape[-dims:]
    dtype = mean.format.opmath

    def average(row: tuple[UOp, ...], term: Callable[[UOp], UOp]) -> UOp:
        def run(*at: UOp) -> UOp:
            start = at[-1] * _RUN
            count = (width - start).minimum(_RUN)
            return k.fold("sum", dtype, [count], lambda step: term(source[*row, *at[:-1], start + step]))

        if k.on_gpu:
            total = runs.block_reduce(k, "sum", dtype, [*outer, width], term, (source, lambda *at: (*row, *at)))
        else:
            total = k.fold("sum", dtype, [*outer, (width + _RUN - 1) // _RUN], run)
        return k.settle(total / k.settle(math.prod([*outer, width]), dtype))

    with k.blocks(rows) as row:
        centre = UOp.const(0, dtype)
        if centred:  # Summed as offsets from the first value, equal values give exactly their mean.
            corner = [size.minimum(1) if isinstance(size, UOp) else min(size, 1) for size in (*outer, width)]
            first = k.fold("sum", dtype, corner, lambda *at: source[*row, *at])
            centre = k.settle(first + average(row, lambda value: value - first))
        variance = average(row, lambda value: (value - centre).square())
        with k.leader():
            mean[row], scale[row] = centre, 1 / (variance + eps).sqrt()


def statistics_across(
    k: Kernel, scale: Array, mean: Array, source: Array, eps: UOp, share: UOp, *, centred: bool
) -> None:
    """The same on the CPU for (images, groups, channels, pixels), where all channels of a pixel are neighbours.

    A piece of work is a `share` of the groups, with at most `ACROSS` channels.
    """
    (images, groups, channels, pixels), dtype = source.shape, mean.format.opmath
    with k.parallel([images, (share + groups - 1) // share]) as (image, part):
        centres, sums, totals = (k.scratch(dtype, ACROSS) for _ in range(3))
        first = k.settle(part * share)
        count = k.settle((groups - first).minimum(share))
        width = k.settle(count * channels)

        def add_up(term: Callable[[UOp], UOp]) -> None:
            with k.loop(width) as at:
                totals[at] = 0
            with strips(k, 0, pixels, _PIXELS) as (start, length):
                with k.loop(width) as at:
                    sums[at] = 0
                with k.loops([length, width]) as (step, at):
                    sums[at] = sums[at] + term(source[image, first, at, start + step] - centres[at])
                with k.loop(width) as at:
                    totals[at] = totals[at] + sums[at]

        def average(group: UOp) -> UOp:
            total = k.fold("sum", dtype, [channels], lambda at: totals[group * channels + at])
            return k.settle(total / k.settle(channels * pixels, dtype))

        with k.loops([count, channels]) as (group, at):
            centres[group * channels + at] = source[image, first + group, 0, 0].cast(dtype) if centred else 0
        if centred:
            add_up(lambda value: value)
            with k.loop(count) as group:
                centre = k.settle(centres[group * channels] + average(group))
                with k.loop(channels) as at:
                    centres[group * channels + at] = centre
        add_up(UOp.square)
        with k.loop(count) as group:
            mean[image, first + group] = centres[group * channels]
            scale[image, first + group] = 1 / (average(group) + eps).sqrt()


@pointwise(kinds="f")
def normalize(input: UOp, mean: UOp | None, scale: UOp, weight: UOp | None, bias: UOp | None) -> UOp:
    value = (input if mean is None else input - mean) * scale
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


@pointwise(kinds="f")
def normalize_backward(
    gradient: UOp, input: UOp, mean: UOp | None, scale: UOp, weight: UOp | None, centre: UOp | None, slope: UOp
) -> UOp:
    """`centre` and `slope` are the means of the weighted gradient, and of its product with the normalised input."""
    value = gradient if weight is None else gradient * weight
    value = value - normalize(input, mean, scale, None, None) * slope
    return (value if centre is None else value - centre) * scale


@pointwise(kinds="f", parameters=("momentum", "kept", "unbiasing"))
def moving_average(average: UOp, latest: UOp, momentum: UOp, kept: UOp, unbiasing: UOp) -> UOp:
    """`kept` is `1 - momentum`, before rounding."""
    return average * kept + latest * unbiasing * momentum
