"""A recurrent layer over a run of steps, and its gradients. A piece of work is one direction, a group of sequences and
a span of units. Unless a span has all the units, a launch takes only one step.

Sequences are packed, longest first: the rows of time `t` begin at `offsets[t]`. Arrays over time are (row, direction,
...), and states are (direction, sequence, unit). The second direction runs backwards.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.common.rnn_cells import WEIGHTS_GATES, advanced, joined_gates, pulled_back
from torchless.mappings.kernels.cpu.register_tiles import CACHE_LINE, transposed
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.kernel import Array, Index, Memory

MOST_SEQUENCES = 32  # in a group
_CHUNK = 12  # vectors of units whose sums are kept together. Every panel's count divides it
_AHEAD = 1024  # values of a panel that are prefetched


def panel_vectors(lanes: int, height: int) -> int:
    """For `height` sequences at a time, enough sums to hide the latency of FMA, and few enough for the registers."""
    return {8: 3 if height == 4 else 6, 16: 4}.get(lanes, 6)


def pack(k: CpuKernel, out: Array, weight: Array, *, vectors: int) -> None:
    """From (gate, unit, k) to (panel, k, value). The gates take turns by vector, and the last unit fills its vector."""
    (gates, units, steps), lanes = weight.shape, k.lanes
    with k.parallel(out.shape[:1]) as (panel,), k.plain_loop(vectors) as vector:
        number = k.settle(panel * vectors + vector)
        gate, first = k.settle(number % gates), k.settle(number // gates * lanes)
        rows = [k.settle((first + lane).minimum(units - 1)) for lane in range(lanes)]
        home, done = k.settle(out.position((panel, 0, vector * lanes))), k.settle(0, k.index_dtype)
        if isinstance(weight.strides[2], int) and weight.strides[2] == 1:
            done = k.settle(done + steps // lanes * lanes)
            with k.plain_loop(steps // lanes) as block:
                square = [k.vector(weight.memory, weight.position((gate, row, block * lanes))) for row in rows]
                for at, values in enumerate(transposed(k, square)):
                    out.memory[home + (block * lanes + at) * (vectors * lanes)] = values
        elif isinstance(weight.strides[1], int) and weight.strides[1] == 1:
            done = k.settle((first + lanes <= units).where(done + steps, 0))
            with k.plain_loop(done) as step:
                values = k.vector(weight.memory, weight.position((gate, first, step)))
                out.memory[home + step * (vectors * lanes)] = values
        with k.plain_loop(-done + steps) as step:
            out.memory[home + (done + step) * (vectors * lanes)] = k.join(
                [weight[gate, row, done + step] for row in rows]
            )


class _Piece(NamedTuple):
    """A piece of work at one step, for one chunk of its units."""

    direction: UOp
    first: UOp  # of its sequences
    group: Index  # how many it has at most
    step: UOp
    start: UOp  # of its units
    units: UOp

    def rows(self, k: CpuKernel, offsets: Array, step: UOp) -> tuple[UOp, UOp]:
        """Its first row at a step, and how many it has there: none if there is no such step."""
        steps = offsets.shape[0] - 1
        time = self.direction.eq(0).where(step, -step + steps - 1)
        begin, end = (k.settle(offsets[at.maximum(0).minimum(steps)], k.index_dtype) for at in (time, time + 1))
        return k.settle(begin + self.first), k.settle((end - begin - self.first).minimum(self.group).maximum(0))


@contextlib.contextmanager
def _pieces(k: CpuKernel, state: Array, group: Index, span: Index, begin: UOp, steps: UOp) -> Iterator[_Piece]:
    (directions, batch, size), chunk = state.shape, _CHUNK * k.lanes
    with k.tiles([(batch + group - 1) // group, directions, size], span) as ((number, direction), start, used):
        chunks = k.settle((used + chunk - 1) // chunk)
        with k.loop(steps) as done, k.loop(chunks) as turn:
            step = k.settle(begin + done)
            # To and fro, so that a step begins with the part of the weight that is still cached.
            skipped = k.settle((step & 1).eq(0).where(turn, chunks - 1 - turn) * chunk)
            count = k.settle((-skipped + used).minimum(chunk))
            yield _Piece(direction, k.settle(number * group), group, step, k.settle(start + skipped), count)


def _multiply(
    k: CpuKernel, panels: Array, piece: _Piece, values: tuple[Memory, Index, Index], rows: UOp, gates: int, height: int
) -> Memory:
    """The sums, as (gate, sequence, unit of the chunk). `values` has their memory, first position and row stride."""
    (memory, corner, stride), lanes, vectors = values, k.lanes, panel_vectors(k.lanes, height)
    chunk, width = _CHUNK * lanes, vectors * lanes
    sums, accumulators = (
        k.scratch(dtypes.float32, gates * MOST_SEQUENCES * chunk),
        k.scratch(dtypes.float32, height * width),
    )
    needed = (piece.units + lanes - 1) // lanes * gates
    with k.loops([(needed + vectors - 1) // vectors, (rows + height - 1) // height]) as (panel, band):
        first = k.settle(panels.position((piece.direction, piece.start // width * gates + panel, 0, 0)))
        starts = [k.settle((band * height + at).minimum(rows - 1) * stride + corner) for at in range(height)]
        for place in range(0, height * width, lanes):
            accumulators[place] = k.join([0.0] * lanes)
        with k.loop(panels.shape[2]) as step:
            for at in range(0, width, CACHE_LINE):
                k.prefetch(panels.memory, first + step * width + at + _AHEAD)
            weights = [k.vector(panels.memory, first + step * width + at) for at in range(0, width, lanes)]
            for line, start in enumerate(starts):
                factor = k.join([k.settle(memory[start + step])] * lanes)
                for at, weight in enumerate(weights):
                    place = line * width + at * lanes
                    accumulators[place] = weight * factor + k.vector(accumulators, place)
        for at in range(vectors):
            number = k.settle(panel * vectors + at, dtypes.uint32)
            home = k.settle((number % gates * MOST_SEQUENCES * _CHUNK + number // gates) * lanes, k.index_dtype)
            for line in range(height):
                sums[home + (band * height + line) * chunk] = k.vector(accumulators, line * width + at * lanes)
    return sums


def _staged(k: CpuKernel, count: UOp, values: Any) -> list[Memory]:
    """`values(unit)` for a chunk, in scratch memory. Writing several places in one array would not vectorise."""
    with k.short_loop(count) as unit:
        found = [k.settle(value, dtypes.float32) for value in values(unit)]
        rooms = [k.scratch(dtypes.float32, _CHUNK * k.lanes) for _ in found]
        for room, value in zip(rooms, found, strict=True):
            room[unit] = value
    return rooms


def _store(k: CpuKernel, piece: _Piece, places: Sequence[tuple[Any, ...]], parts: Sequence[Memory]) -> None:
    """A place is an array, and its indices up to the unit."""
    for (array, *index), part in zip(places, parts, strict=True):
        with k.short_loop(piece.units) as unit:
            array[*index, piece.start + unit] = part[unit]


def sweep(k: CpuKernel, out: Array, hidden: Array, *given: Any, mode: str, keeps: bool, height: int) -> None:
    """`hidden` has the first hidden values twice: the steps take turns to read one copy and write the other.

    `given` has each part of the last state, of which the cell values start as the first. If it `keeps` them, there
    follow the gates and the state before each step. Then come the input's products for each direction, the panels, the
    bias, the offsets, the sizes of a group and a span, the first step and the count of steps.
    """
    parts, gates, chunk = 1 + (mode == "LSTM"), WEIGHTS_GATES[mode], _CHUNK * k.lanes
    last, kept, (*from_input, panels, bias, offsets, group, span, begin, steps) = (
        given[:parts],
        given[parts : parts + 2 * keeps],
        given[parts + 2 * keeps :],
    )
    with _pieces(k, last[0], group, span, begin, steps) as piece:
        (top, rows), direction, size, turn = (
            piece.rows(k, offsets, piece.step),
            piece.direction,
            out.shape[2],
            piece.step & 1,
        )
        earlier = hidden.memory, k.settle(hidden.position((turn, direction, piece.first, 0))), hidden.strides[2]
        sums, outer = (
            _multiply(k, panels, piece, earlier, rows, gates, height),
            k.scratch(dtypes.float32, gates * chunk),
        )
        with k.loop(rows) as number:
            row, place = k.settle(top + number), (direction, k.settle(piece.first + number))
            for at, array in enumerate(from_input):
                with k.when(direction.eq(at)), k.plain_loop(gates) as gate, k.short_loop(piece.units) as unit:
                    outer[gate * chunk + unit] = array[row, gate * size + piece.start + unit]

            def advance(unit: UOp) -> list[UOp]:
                at = piece.start + unit
                inner = [
                    sums[(number + gate * MOST_SEQUENCES) * chunk + unit] + bias[direction, gate * size + at]
                    for gate in range(gates)
                ]
                summed = joined_gates(mode, [outer[gate * chunk + unit] for gate in range(gates)], inner)
                state = [hidden[turn, *place, at], *(cells[*place, at] for cells in last[1:])]
                return [*advanced(mode, summed, state), *(*summed, *state) * keeps]

            results = _staged(k, piece.units, advance)
            places = [(out, row, direction), (hidden, turn ^ 1, *place), *((part, *place) for part in last)]
            for array, count in zip(kept, (gates + (mode == "GRU"), parts)):
                places += [(array, row, direction, at) for at in range(count)]
            _store(k, piece, places, [results[0], results[0], *results])


def sweep_back(k: CpuKernel, of_gates: Array, *given: Any, mode: str, height: int) -> None:
    """`given` has the gradient of each part of the state, which starts as the last one's and ends as the first one's.

    Then come the output's gradient, what `sweep` kept, the transposed weight's panels, and the rest as for `sweep`. A
    step adds the product of the step before, and then takes its own if one is left. So there is one more of them.
    """
    parts, skipped, chunk = 1 + (mode == "LSTM"), int(mode == "GRU"), _CHUNK * k.lanes
    carried, (incoming, gates, before, panels, offsets, group, span, begin, steps) = given[:parts], given[parts:]
    with _pieces(k, carried[0], group, span, begin, steps) as piece:
        step, direction, count = (
            k.settle(-piece.step + offsets.shape[0] - 2),
            piece.direction,
            WEIGHTS_GATES[mode] + skipped,
        )
        top, rows = piece.rows(k, offsets, step + 1)
        later = of_gates.memory, k.settle(of_gates.position((top, direction, skipped, 0))), of_gates.strides[0]
        sums = _multiply(k, panels, piece, later, rows, 1, height)
        with k.loop(rows) as number, k.short_loop(piece.units) as unit:
            index = direction, piece.first + number, piece.start + unit
            carried[0][index] = carried[0][index] + sums[number * chunk + unit]
        top, rows = piece.rows(k, offsets, step)
        with k.loop(rows) as number:
            row, place = k.settle(top + number), (direction, k.settle(piece.first + number))

            def pull_back(unit: UOp) -> list[UOp]:
                at = piece.start + unit
                grads = [part[*place, at] for part in carried]
                grads[0] = grads[0] + incoming[row, direction, at]
                saved = [gates[row, direction, gate, at] for gate in range(count)]
                return pulled_back(mode, saved, [before[row, direction, part, at] for part in range(parts)], grads)

            places = [
                *((of_gates, row, direction, gate) for gate in range(count)),
                *((part, *place) for part in carried),
            ]
            _store(k, piece, places, _staged(k, piece.units, pull_back))
