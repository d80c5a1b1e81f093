"""Recurrent layers. Each takes a step at a time, or all steps and both directions where the device has a kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchless.core.autograd import graph
from torchless.core.dispatch.state import active, intercepts, needs_steps
from torchless.core.forms import torch_function
from torchless.core.forms.registry import repeatable
from torchless.core.lazy import fusion
from torchless.core.ops.nn.common import F, differentiable_gradients, ops
from torchless.core.primitives.transfer import from_array
from torchless.core.routes.problems import Recurrence
from torchless.core.routes.selection import cached_route
from torchless.core.tensor import Tensor, dtypes, empty, math_bits, uninitialised
from torchless.core.tensor.layout import packed
from torchless.mappings.kernels.common import rnn_cells
from torchless.mappings.kernels.common.rnn_cells import Activations

State = tuple[Tensor, ...]  # the hidden values, then an LSTM's cell values
_OF_TENSORS = Activations(lambda x: x.sigmoid(), lambda x: x.tanh(), lambda x: x.relu())
_CELL_WORK = 16  # elementwise operations for a unit


class Direction(NamedTuple):
    """One direction of a layer. `rows` is the input's contributions to the gates."""

    rows: Tensor
    weight: Tensor
    bias: Tensor | None
    projection: Tensor | None


def _suits_kernels(tensors: Sequence[Tensor]) -> bool:
    if (active and needs_steps(tensors)) or torch_function.overriders(tensors) or math_bits.found_in(tensors):
        return False
    return len({(tensor._layout.dtype, tensor._layout.device) for tensor in tensors}) == 1


def step(mode: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """The next state, given the input's and the hidden values' contributions to the gates."""
    operands, (gates, last) = (from_input, from_hidden, state[-1]), (from_input._layout, state[-1]._layout)
    # PyTorch rounds narrower floats after each op.
    is_wide = gates.dtype is dtypes.float32 or gates.dtype is dtypes.float64
    fits = len(last.shape) == 2 and gates.shape == from_hidden._layout.shape == (
        last.shape[0],
        last.shape[1] * rnn_cells.WEIGHTS_GATES[mode],
    )
    if mode.startswith("RNN") or not (is_wide and fits and _suits_kernels(operands)):
        return _step_by_ops(mode, *operands)
    layout = packed(last.shape, last.dtype, last.device)
    results = [uninitialised(layout) for _ in state]
    fusion.launch(rnn_cells.cell, results, *operands, work=last.numel * _CELL_WORK, mode=mode)
    graph.record_together(results, "RecurrentCell", operands, _cell_gradients, mode, *operands)
    return tuple(results)


def _step_by_ops(mode: str, from_input: Tensor, from_hidden: Tensor, last: Tensor) -> State:
    """`last` is the last part of the state."""
    if mode == "GRU":
        width = 2 * last.shape[-1]
        sums = (from_input[..., :width] + from_hidden[..., :width]).chunk(2, -1)
        gates = [from_input[..., width:], *sums, from_hidden[..., width:]]
    else:
        gates = (from_input + from_hidden).chunk(4, -1) if mode == "LSTM" else [from_input + from_hidden]
    return rnn_cells.advanced(mode, gates, [last], _OF_TENSORS)


def _cell_gradients(incoming: list[Any], wanted: list[bool], mode: str, *operands: Tensor) -> list[Any]:
    last = operands[-1]
    incoming = [last.new_zeros(last.shape) if each is None else each for each in incoming]
    if (active and intercepts(incoming, operands)) or graph.differentiating():
        return differentiable_gradients(functools.partial(_step_by_ops, mode), incoming, wanted, operands)
    results = [empty(each.shape, last.dtype, last.device) for each in operands[mode == "LSTM" :]]
    fusion.launch(rnn_cells.cell_back, results, *incoming, *operands, work=last.numel() * _CELL_WORK, mode=mode)
    return [results[0], *results[-2:]]


def stacked(
    sweep_layer: Callable[[int, Tensor, State], tuple[Tensor, State]],
    rows: Tensor,
    state: State,
    layers: int,
    dropout: float,
    training: bool,
) -> tuple[Tensor, State]:
    """Every layer in turn. `sweep_layer` gets the layer's number, its input and its directions' first states."""
    finals: list[State] = []
    for layer, start in enumerate(zip(*(part.chunk(layers) for part in state)) if layers > 1 else [state]):
        rows, final = sweep_layer(layer, F.dropout(rows, dropout, training) if layer else rows, start)
        finals.append(final)
    return rows, tuple(map(ops.cat, zip(*finals))) if layers > 1 else finals[0]


@repeatable
def run_layers(rows: Tensor, mode: str, sizes: tuple[int, ...], layers: int, dropout: float, *tensors: Any) -> State:
    """The outputs, and the last state. `tensors` has the first state, and then five for each direction of each layer:
    the weight and bias for the input, the same for the hidden values, and the projection.
    """
    parts = 1 + (mode == "LSTM")
    each = (len(tensors) - parts) // layers

    def sweep_layer(layer: int, rows: Tensor, start: State) -> tuple[Tensor, State]:
        first = parts + layer * each
        groups = [tensors[at : at + 5] for at in range(first, first + each, 5)]
        return sweep(mode, [*sizes], [Direction(F.linear(rows, *group[:2]), *group[2:]) for group in groups], start)

    out, state = stacked(sweep_layer, rows, tensors[:parts], layers, dropout, training=True)
    return out, *state


def sweep(mode: str, sizes: list[int], directions: Sequence[Direction], start: State) -> tuple[Tensor, State]:
    """The outputs and the last state, for `sizes[t]` sequences at each time t. The second direction runs backwards."""
    rows, weights, biases, projections = zip(*directions, strict=True)
    given = [tensor for tensor in (*rows, *weights, *biases, *start) if tensor is not None]
    if (
        projections[0] is None
        and _suits_kernels(given)
        and (problem := _problem(mode, sizes, directions, start, given))
    ):
        missing = weights[0].new_zeros(len(weights[0])) if any(bias is None for bias in biases) else None
        bias = ops.stack([missing if bias is None else bias for bias in biases])
        offsets = from_array(np.fromiter(itertools.accumulate(sizes, initial=0), np.int64))
        out, last, kept = _solved(problem, offsets, rows, weights, bias, start)
        out._layout = packed((len(out), out.shape[1] * out.shape[2]), out.dtype, out.device)
        operands = *rows, *weights, bias, *start
        graph.record_together(
            [out, *last], "Recurrent", operands, _gradients, problem, sizes, offsets, *kept, *operands
        )
        return out, tuple(last)
    return _sweep_by_steps(mode, sizes, directions, start)


def _sweep_by_steps(mode: str, sizes: list[int], directions: Sequence[Direction], start: State) -> tuple[Tensor, State]:
    def advance(at: int, from_input: Tensor, state: State) -> State:
        _, weight, bias, projection = directions[at]
        state = step(mode, from_input, F.linear(state[0], weight, bias), state)
        return state if projection is None else (F.linear(state[0], projection), state[1])

    return stepwise(advance, sizes, [direction.rows for direction in directions], start)


def stepwise(
    advance: Callable[[int, Tensor, State], State], sizes: list[int], rows: Sequence[Tensor], start: State
) -> tuple[Tensor, State]:
    """`advance` gets the number of a direction, that direction's rows for one time, and the state."""
    outputs, finals = [], []
    for at, each in enumerate(rows):
        order, hidden, state = slice(None, None, -1 if at else 1), [], tuple(part[at] for part in start)
        for from_input in [each] if sizes == [len(each)] else each.split(sizes)[order]:
            if (count := len(from_input)) == sizes[0]:
                running = state = advance(at, from_input, state)
            else:
                running = advance(at, from_input, tuple(part[:count] for part in state))
                state = tuple(ops.cat([new, old[count:]]) for new, old in zip(running, state))
            hidden.append(running[0])
        outputs.append(ops.cat(hidden[order]))
        finals.append(state)
    return ops.cat(outputs, 1) if len(rows) > 1 else outputs[0], tuple(map(ops.stack, zip(*finals)))


def _problem(
    mode: str, sizes: list[int], directions: Sequence[Direction], start: State, given: list[Tensor]
) -> Recurrence | None:
    """None unless a kernel takes the whole sequence. It trusts the sizes, so wrong ones are left to the ops."""
    rows, weight, units = directions[0].rows._layout, directions[0].weight._layout, start[0]._layout.shape[-1]
    gates, count = rnn_cells.WEIGHTS_GATES[mode] * units, len(directions)
    shapes: list[Any] = [(sum(sizes), gates)] * count + [(gates, units)] * count
    shapes += [(gates,) for each in directions if each.bias is not None]
    shapes += [(count, sizes[0], units)] * (1 + (mode == "LSTM"))
    if [tensor._layout.shape for tensor in given] != shapes or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0:
        return None
    out = packed((rows.shape[0], len(directions), weight.shape[1]), weight.dtype, weight.device)
    problem = Recurrence("recurrence", out, weight, mode, sizes[0], sizes[0] != sizes[-1], graph.tracking(*given))
    return problem if cached_route(problem) else None


def _solved(problem: Recurrence, *operands: Any) -> Any:
    route = cached_route(problem)
    assert route is not None
    return route(*operands)


def _gradients(
    incoming: list[Any], wanted: list[bool], problem: Recurrence, sizes: list[int], offsets: Tensor, *saved: Tensor
) -> list[Any]:
    (rows, count, units), mode, (gates, before, *operands) = problem.out.shape, problem.mode, saved
    shapes = (rows, count * units), *[operands[-1].shape] * 2
    incoming = [gates.new_zeros(shape) if each is None else each for each, shape in zip(incoming, shapes)]
    if (active and intercepts(incoming, operands)) or graph.differentiating():

        def again(*given: Tensor) -> State:
            directions = [Direction(given[at], given[count + at], given[2 * count][at], None) for at in range(count)]
            out, last = _sweep_by_steps(mode, sizes, directions, given[2 * count + 1 :])
            return out, *last

        return differentiable_gradients(again, incoming, wanted, operands)
    of_out, weights = incoming[0].unflatten(1, (count, units)), operands[count : 2 * count]
    problem = problem._replace(kind="recurrence backward")
    of_gates, of_start = _solved(problem, offsets, of_out, incoming[1:], (gates, before), weights)
    of_input = of_hidden = of_gates.flatten(2)
    if mode == "GRU":
        of_input, of_hidden = ops.cat([of_gates[:, :, 1:3], of_gates[:, :, :1]], 2).flatten(2), of_hidden[..., units:]
    of_weights = [of_hidden[:, at].t() @ before[:, at, 0] if wanted[count + at] else None for at in range(count)]
    return [*of_input.unbind(1), *of_weights, of_hidden.sum(0) if wanted[2 * count] else None, *of_start]
