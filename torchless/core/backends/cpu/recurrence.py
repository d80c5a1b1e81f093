"""Recurrent layers. Threads that divide the directions and sequences take all steps in one kernel. Threads that divide
the units meet after each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start as start_plan
from torchless.core.primitives.pointwise import copied
from torchless.core.routes.candidate import Direct
from torchless.core.routes.problems import Recurrence
from torchless.core.tensor import Tensor, dtypes, empty, uninitialised, wrap
from torchless.core.tensor.layout import packed
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.common.rnn_cells import WEIGHTS_GATES
from torchless.mappings.kernels.cpu import recurrent_sweeps
from torchless.mappings.kernels.cpu.recurrent_sweeps import MOST_SEQUENCES, panel_vectors

_FEWEST_STEPS, _QUICKLY_PACKED = 4, 1 << 18  # steps that earn back packing a weight of more values than that
_MEETING = 1 << 17  # the multiply-adds that a thread could do while the threads meet
_CACHED_VALUES = 1 << 22  # of weights, which few sequences at a time read from the cache as fast as they multiply
_SEQUENCES_PER_READ = 3  # whose products take as long as reading the weight


class _Division(NamedTuple):
    height: int  # sequences that are multiplied together
    group: int  # sequences in a piece of work
    span: int  # units in one


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _division(problem: Recurrence) -> _Division:
    (_, directions, units), batch, values, threads = problem.out.shape, problem.batch, problem.weight.numel, pool.count
    # Groups of packed sequences differ in length, so small ones even out the threads.
    most = 8 if problem.is_ragged and directions * values <= _CACHED_VALUES else MOST_SEQUENCES
    groups = _rounded_up(-(-batch // most) * directions, threads) // directions
    share = -(-batch // groups)
    group = share if share < 3 else _rounded_up(share, 4)
    apart = -(-directions * -(-batch // group) // threads) * max(group, _SEQUENCES_PER_READ) * values
    together = directions * max(batch, _SEQUENCES_PER_READ) * values // threads + _MEETING
    lanes, height = llvm.vector_lanes(), batch if batch < 3 else 4
    if apart <= together and (directions * values <= _CACHED_VALUES or group > 8):
        return _Division(min(group, 4), group, units)
    span = _rounded_up(-(-units // -(-threads // directions)), panel_vectors(lanes, height) * lanes)
    return _Division(height, MOST_SEQUENCES, span)


def _panels(weights: Sequence[Tensor], height: int) -> Tensor:
    """Each weight is (gate, unit, k)."""
    (gates, units, steps), lanes = weights[0].shape, llvm.vector_lanes()
    vectors = panel_vectors(lanes, height)
    shape = -(-gates * -(-units // lanes) // vectors), steps, vectors * lanes
    panels, each = (
        empty((len(weights), *shape), dtypes.float32, weights[0].device),
        packed(shape, dtypes.float32, weights[0].device),
    )
    for at, weight in enumerate(weights):
        part = wrap(panels._storage, each, at * each.numel)
        fusion.launch(recurrent_sweeps.pack, [part], fusion.stored(weight), vectors=vectors)
    return panels


def _working_copy(state: Tensor, *copies: int) -> Tensor:
    return copied(state.detach(), packed((*copies, *state.shape), state.dtype, state.device))


class _Sweep(Direct[Recurrence]):
    def supports(self, problem: Recurrence) -> bool:
        return problem.weight.dtype is dtypes.float32 and problem.weight.shape[1] >= 2

    def launch(
        self,
        problem: Recurrence,
        division: _Division,
        kernel: Any,
        outputs: Any,
        inputs: Any,
        steps: int,
        **options: Any,
    ) -> None:
        options |= {"mode": problem.mode, "height": division.height}
        work = problem.out.shape[1] * max(problem.batch, 4) * problem.weight.numel // 8
        if division.span >= problem.out.shape[2]:
            run = [fusion.Number(number, dtypes.int64) for number in (0, steps)]
            fusion.launch(kernel, outputs, *inputs, *division[1:], *run, work=work * steps, **options)
            return
        entries = [tensor._layout for tensor in (*outputs, *inputs)]
        plan = fusion.stored_plan(
            kernel, *entries, *division[1:], *[dtypes.int64] * 2, batch=None, work=work, **options
        )
        assert plan is not None
        for output in outputs:
            fusion.writable(output._storage)
        for step in range(steps):
            start_plan(plan, *outputs, *inputs, step, 1)


class Forward(_Sweep):
    name, kind = "recurrent sweep", "recurrence"

    def pays(self, problem: Recurrence) -> bool:
        fewest = 2 if problem.weight.numel <= _QUICKLY_PACKED else _FEWEST_STEPS
        return problem.out.shape[0] >= fewest * problem.batch

    def run(
        self, problem: Recurrence, offsets: Tensor, from_input: Any, weights: Any, bias: Tensor, start: Any
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        out, division, gates = uninitialised(problem.out), _division(problem), WEIGHTS_GATES[problem.mode]
        (rows, directions, units), hidden = out.shape, _working_copy(start[0], 2)
        last = [empty(start[0].shape, out.dtype, out.device), *map(_working_copy, start[1:])]
        counts = (gates + (problem.mode == "GRU"), len(start)) * problem.keeps_gates
        kept = [empty((rows, directions, count, units), out.dtype, out.device) for count in counts]
        panels = _panels([weight.detach().unflatten(0, (gates, units)) for weight in weights], division.height)
        outputs, inputs = [out, hidden, *last, *kept], (*from_input, panels, fusion.stored(bias), offsets)
        self.launch(problem, division, recurrent_sweeps.sweep, outputs, inputs, len(offsets) - 1, keeps=bool(kept))
        return out, last, kept


class Backward(_Sweep):
    name, kind = "recurrent sweep backward", "recurrence backward"

    def run(
        self, problem: Recurrence, offsets: Tensor, of_out: Tensor, of_last: Any, kept: Any, weights: Any
    ) -> tuple[Tensor, list[Tensor]]:
        division, of_gates, carried = _division(problem), uninitialised(kept[0]._layout), [*map(_working_copy, of_last)]
        inputs = of_out, *kept, _panels([weight.t()[None] for weight in weights], division.height), offsets
        self.launch(problem, division, recurrent_sweeps.sweep_back, [of_gates, *carried], inputs, len(offsets))
        return of_gates, carried
