"""Many rows times a transposed matrix, such as a layer's weight.

Vectors run down the rows of the result, so only the left operand is rearranged. Both operands are float32, or words
that each hold two bfloat16 or four bytes.
"""

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.cpu import register_tiles
from torchless.mappings.kernels.cpu.register_tiles import CACHE_LINE, LINES, STRETCH, Panel, Unit, panel_width
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array

_PER_WORD = {"fma": 1, "bf16 dot": 2, "int8 dot": 4}
SPAN = 96  # columns in a piece of work


@fusable(reads_once=(1,))
@for_any_size
def into_panels(k: CpuKernel, out: Array, left: Array) -> None:
    """From (m, k) to words (panels, steps, width). The last row fills its vector."""
    rows, steps, lanes, width = left.shape[0], out.shape[1], k.lanes, panel_width(k.lanes)
    with k.tiles([(rows + lanes - 1) // lanes, steps], register_tiles.RUN) as ((band,), start, count):
        top, stored = k.settle(band * lanes), left.format.stored
        panel = k.settle(top // width)

        def read(lane: UOp, at: UOp) -> UOp:
            value = left[(top + lane).minimum(rows - 1), start * (4 // stored.itemsize) + at]
            return left.format.encode(value, k.native_half)

        register_tiles.fill(k, out.memory, out.position((panel, start, top - panel * width)), count, stored, read)


@fusable(takes_epilogue=True)
@for_any_size
def by_panels(k: CpuKernel, out: Array, panels: Array, right: Array, *bias: Array, unit: Unit, staged: int) -> None:
    """`right` is (columns, steps). A piece of work is one panel and a span of columns, `staged` steps at once."""
    (rows, columns), steps, width = out.shape, right.shape[1], panel_width(k.lanes)
    with k.parallel([(columns + SPAN - 1) // SPAN, panels.shape[0]]) as (across, panel):
        sums, left_edge, top = k.scratch(dtypes.float32, SPAN * width), k.settle(across * SPAN), k.settle(panel * width)
        count, used = k.settle((columns - left_edge).minimum(SPAN)), k.settle((rows - top).minimum(width))
        with k.tile_registers(unit == "amx"), strips(k, 0, steps, staged) as (start, depth):
            packed = Panel(panels.memory, k.settle(panels.position((panel, start, 0))), depth, used)
            weight = right.memory, right.position((left_edge, start)), right.strides[0], right.strides[1]
            if unit == "amx":
                register_tiles.multiply_tiles(k, sums, packed, weight, count, start > 0, panel.eq(0))
            else:
                following, groups = k.settle(packed.start + packed.steps * width), SPAN // LINES

                def fetch(group: UOp, stretch: UOp) -> None:
                    """The next panel, and this one's results."""
                    share = k.settle(following + (stretch * groups + group) * (STRETCH * width // groups))
                    for at in range(0, STRETCH * width // groups, CACHE_LINE):
                        k.prefetch(panels.memory, share + at, far=True)
                    with k.when(stretch * groups + start * width < width):
                        for at in range(0, SPAN, CACHE_LINE):
                            out.fetch((top + stretch * groups + group, left_edge + at))

                register_tiles.multiply(k, sums, packed, weight, count, start > 0, _PER_WORD[unit], fetch)

        def write(row: UOp, column: UOp, value: UOp) -> None:
            value = value + bias[0][left_edge + column] if bias else value
            out[top + row, left_edge + column] = value.bitcast(dtypes.int32) if unit == "int8 dot" else value

        register_tiles.drain(k, sums, used, count, SPAN, write)
