"""One step of each kind of recurrent layer, and its gradients.

A gate is the sum of the input's and the hidden values' products, but a GRU's first and last are a candidate from each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinygrad import UOp

from torchless.mappings.elementwise.activations import relu, sigmoid
from torchless.mappings.elementwise.elementary import tanh
from torchless.mappings.language.kernel import Array, Kernel

WEIGHTS_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}
_RUN = 256  # units in a piece of work


class Activations(NamedTuple):
    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    relu: Callable[[Any], Any]


_OF_VALUES = Activations(sigmoid, tanh, relu)


def joined_gates(mode: str, outer: Sequence[UOp], inner: Sequence[UOp]) -> list[UOp]:
    """From the input's products and the hidden values'."""
    gates = [left + right for left, right in zip(outer, inner, strict=True)]
    return [outer[2], *gates[:2], inner[2]] if mode == "GRU" else gates


def advanced(mode: str, gates: Sequence[Any], state: Sequence[Any], f: Activations = _OF_VALUES) -> tuple[Any, ...]:
    """The next hidden values, then an LSTM's cell values. It serves tensors as well as single values."""
    if mode == "LSTM":
        admit, keep, candidate, emit = gates
        cell = f.sigmoid(keep) * state[-1] + f.sigmoid(admit) * f.tanh(candidate)
        return f.sigmoid(emit) * f.tanh(cell), cell
    if mode == "GRU":
        from_input, reset, keep, from_hidden = gates
        candidate = f.tanh(from_input + f.sigmoid(reset) * from_hidden)
        return (candidate + f.sigmoid(keep) * (state[0] - candidate),)
    return (f.tanh(gates[0]) if mode == "RNN_TANH" else f.relu(gates[0]),)


def pulled_back(mode: str, gates: list[UOp], before: list[UOp], grads: list[UOp]) -> list[Any]:
    """The gradients of the gates, then of the earlier state other than through the weight."""
    after = advanced(mode, gates, before)
    if mode == "LSTM":
        admit, keep, candidate, emit = sigmoid(gates[0]), sigmoid(gates[1]), tanh(gates[2]), sigmoid(gates[3])
        shown = tanh(after[1])
        of_cell = grads[1] + grads[0] * emit * (1 - shown * shown)
        of_admit, of_keep = of_cell * candidate * admit * (1 - admit), of_cell * before[-1] * keep * (1 - keep)
        of_candidate, of_emit = of_cell * admit * (1 - candidate * candidate), grads[0] * shown * emit * (1 - emit)
        return [of_admit, of_keep, of_candidate, of_emit, 0.0, of_cell * keep]
    if mode == "GRU":
        reset, keep = sigmoid(gates[1]), sigmoid(gates[2])
        candidate = tanh(gates[0] + reset * gates[3])
        of_sum = grads[0] * (1 - keep) * (1 - candidate * candidate)
        of_reset = of_sum * gates[3] * reset * (1 - reset)
        of_keep = grads[0] * (before[0] - candidate) * keep * (1 - keep)
        return [of_sum, of_reset, of_keep, of_sum * reset, grads[0] * keep]
    is_tanh = mode == "RNN_TANH"
    return [grads[0] * (1 - after[0] * after[0]) if is_tanh else after[0].eq(0).where(0, grads[0]), 0.0]


def _gates_at(mode: str, products: Sequence[Array], size: Any, row: UOp, unit: UOp) -> list[UOp]:
    return joined_gates(
        mode, *([each[row, at * size + unit] for at in range(WEIGHTS_GATES[mode])] for each in products)
    )


def cell(k: Kernel, *arrays: Array, mode: str) -> None:
    """For an LSTM or a GRU: the next state's parts, from both products and the last part of the state. All are 2D."""
    *results, from_input, from_hidden, state = arrays
    with k.elements(state.shape) as (row, unit):
        gates = _gates_at(mode, (from_input, from_hidden), state.shape[1], row, unit)
        values = [k.settle(value) for value in advanced(mode, gates, [state[row, unit]])]
        for result, value in zip(results, values, strict=True):
            result[row, unit] = value


def cell_back(k: Kernel, *arrays: Array, mode: str) -> None:
    """The gradients of `cell`'s three inputs, from those of its results and from the inputs.

    An LSTM's products have the same gradient, which is given once.
    """
    count, gates = 1 + (mode == "GRU"), WEIGHTS_GATES[mode]
    of_products, (of_state, *grads, from_input, from_hidden, state) = arrays[:count], arrays[count:]
    rows, size = state.shape
    with k.tiles([rows, size], _RUN) as ((row,), start, length):
        rooms = [k.scratch(state.format.opmath, 1 if k.on_gpu else _RUN) for _ in range(4)]
        with k.short_loop(length) as step:
            unit = k.settle(start + step)
            summed = _gates_at(mode, (from_input, from_hidden), size, row, unit)
            *found, of_state[row, unit] = pulled_back(
                mode, summed, [state[row, unit]], [each[row, unit] for each in grads]
            )
            for room, value in zip(rooms, found):
                room[step] = value
        # One loop that wrote several places in an array would not vectorise.
        for out, order in zip(of_products, [(1, 2, 0), (1, 2, 3)] if mode == "GRU" else [range(gates)], strict=True):
            for at, gate in enumerate(order):
                with k.short_loop(length) as step:
                    out[row, at * size + start + step] = rooms[gate][step]
