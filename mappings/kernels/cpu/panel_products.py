"""Many rows times a transposed matrix, such as a layer's weight, which is read where it lies and never copied.

Vectors run down the rows of the result, so only the left operand is rearranged. Both operands are float32, or words
that each hold two bfloat16.
"""

from collections.abc import Sequence

from tinygrad import UOp, dtypes

from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.kernel import Array, Kernel

WIDTHS = {4: 6, 5: 5, 3: 8}
"""For the vectors in a panel, the columns whose sums fit in 32 registers beside them. The best come first."""
_STEPS = 512  # of the sum at a time, so that a panel stays in the second cache


def _transposed(k: Kernel, vectors: Sequence[UOp]) -> list[UOp]:
    return [k.join(values) for values in zip(*map(k.split, vectors), strict=True)]


def into_panels(k: Kernel, out: Array, left: Array) -> None:
    """From (rows, steps) to (panels, steps, vectors, lanes). The last row fills the last panel."""
    (rows, steps), (panels, _, vectors, _), lanes = left.shape, out.shape, k.lanes
    with k.parallel([panels, vectors]) as (panel, vector):
        first = (panel * vectors + vector) * lanes
        starts = [k.settle(left.position(((first + at).minimum(rows - 1), 0)), k.index_dtype) for at in range(lanes)]
        with k.loop((steps + lanes - 1) // lanes) as block:
            step = k.settle((block * lanes).minimum(steps - lanes))
            for at, values in enumerate(_transposed(k, [k.vector(left.memory, start + step) for start in starts])):
                out.memory[out.position((panel, step + at, vector, 0))] = values


@fusable(finishes=True)
def by_panels(k: Kernel, out: Array, panels: Array, right: Array, *, vectors: int, paired: bool) -> None:
    """`right` is (columns, steps). A piece of work is one panel and a span of columns."""
    (rows, columns), steps, lanes, width = out.shape, right.shape[1], k.lanes, WIDTHS[vectors]
    height, span = vectors * lanes, 80 if width == 5 else 96
    places = range(0, width * height, lanes)
    with k.parallel([(columns + span - 1) // span, panels.shape[0]]) as (across, panel):
        sums, running = k.scratch(dtypes.float32, span * height), k.scratch(dtypes.float32, width * height)
        left_edge = k.settle(across * span)
        count = k.settle((columns - left_edge).minimum(span))
        with k.loop(span * vectors) as cleared:
            sums[cleared * lanes] = k.join([0.0] * lanes)
        with k.loop((steps + _STEPS - 1) // _STEPS) as stage, k.loop((count + width - 1) // width) as group:
            start, column = k.settle(stage * _STEPS), k.settle(left_edge + group * width)
            lines = [k.settle(right.position(((column + at).minimum(columns - 1), start))) for at in range(width)]
            first, kept = k.settle(panels.position((panel, start, 0, 0))), k.settle(group * (width * height))
            for place in places:
                running[place] = k.vector(sums, kept + place)
            with k.loop((steps - start).minimum(_STEPS)) as step:
                k.prefetch(right.memory, lines[0] + ((step & 7) + width) * right.strides[0] + step)
                values = [k.vector(panels.memory, first + step * height + at * lanes) for at in range(vectors)]
                for at, line in enumerate(lines):
                    weight = k.join([k.settle(right.memory[line + step])] * lanes)
                    for place, value in zip(places[at * vectors :], values):
                        total = k.vector(running, place)
                        running[place] = k.add_pairs(total, value, weight) if paired else value * weight + total
            for place in places:
                sums[kept + place] = k.vector(running, place)
        turned = k.scratch(dtypes.float32, lanes * span)
        with k.loop(vectors) as vector:
            with k.loop(span // lanes) as block:
                square = [k.vector(sums, (block * lanes + at) * height + vector * lanes) for at in range(lanes)]
                for at, across_columns in enumerate(_transposed(k, square)):
                    turned[at * span + block * lanes] = across_columns
            top = k.settle(panel * height + vector * lanes)
            with k.loop((rows - top).minimum(lanes)) as row, k.loop(count) as column:
                out[top + row, left_edge + column] = turned[row * span + column]
