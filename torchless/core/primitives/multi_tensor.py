"""The same elementwise work on many tensors, as optimizers and clipping need it.

The work is traced once for all of them, and becomes one kernel that rounds each step as the separate ops would. A *row*
has the tensors that it works on together, such as a parameter, its gradient and its moments. A GPU takes several rows
in a launch. Numbers are arguments of the launch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start, start_each
from torchless.core.lazy.observing import observers
from torchless.core.lazy.plans import computes, evaluated
from torchless.core.primitives.pointwise import Pointwise, conversion, elementwise
from torchless.core.primitives.reducing import reduced
from torchless.core.tensor import Tensor, devices, dtypes, empty, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import Storage
from torchless.mappings.elementwise import arithmetic, choosing, powers
from torchless.mappings.kernels.common import multi_tensor_loops

Row = Sequence[Tensor]
_MOST_BUFFERS, _MOST_SLOTS = 24, 16  # of a launch. Metal has room for 31 buffers
_LARGEST_IN_COMPANY = 1 << 20  # values. A larger tensor's kernel hides the time of its launch
_MOST_PARTS = 1024
_FLOATS = dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.float64


def _traced(mapping: Any) -> Callable[..., Symbol]:
    """Of an elementwise mapping, or of the conversion to a dtype."""
    op: Any = mapping if isinstance(mapping, dtypes.dtype) else elementwise(mapping)

    def traced(self: Symbol, *others: Any) -> Symbol:
        trace = self.trace
        node: tuple[Any, ...] = op, self.node
        for operand in others:
            if type(operand) is Symbol:
                node += (operand.node,)
            else:
                node += (type(operand),)
                trace.numbers.append(operand)
        trace.nodes.append(node)
        return Symbol(trace, len(trace.nodes) - 1)

    return traced


class Symbol:
    """Stands for a tensor of every row. It has the methods of a tensor that optimizers use."""

    __slots__ = ("node", "trace")
    is_sparse = False

    def __init__(self, trace: _Trace, node: int) -> None:
        self.trace, self.node = trace, node

    __add__, __sub__, __neg__ = map(_traced, (arithmetic.add, arithmetic.sub, arithmetic.neg))
    __mul__ = mul = _traced(arithmetic.mul)
    __truediv__ = div = _traced(arithmetic.true_divide)
    abs, sqrt, maximum, lerp = map(_traced, (arithmetic.absolute, powers.sqrt, choosing.maximum, arithmetic.lerp))
    _add_scaled, _addcmul, _addcdiv = map(_traced, (arithmetic.add_scaled, arithmetic.addcmul, arithmetic.addcdiv))
    _reciprocal, _clamp_max = map(_traced, (arithmetic.reciprocal, choosing.clamp_max))
    float = _traced(dtypes.float32)

    def __rtruediv__(self, other: Any) -> Symbol:
        return self._reciprocal() * other

    def add(self, other: Any, *, alpha: Any = 1) -> Symbol:
        return self + other if type(alpha) is int and alpha == 1 else self._add_scaled(other, alpha)

    def sub(self, other: Any, *, alpha: Any = 1) -> Symbol:
        return self - other if type(alpha) is int and alpha == 1 else self._add_scaled(other, -alpha)

    def addcmul(self, tensor1: Symbol, tensor2: Symbol, *, value: Any = 1) -> Symbol:
        return self._addcmul(tensor1, tensor2, value)

    def addcdiv(self, tensor1: Symbol, tensor2: Symbol, *, value: Any = 1) -> Symbol:
        return self._addcdiv(tensor1, tensor2, value)

    def clamp(self, *, max: Any) -> Symbol:
        return self._clamp_max(max)

    def copy_(self, source: Symbol) -> Symbol:
        """Of values that have the same dtype, unless nothing reads them again."""
        self.node = source.node
        return self

    def add_(self, other: Any, *, alpha: Any = 1) -> Symbol:
        return self.copy_(self.add(other, alpha=alpha))

    def lerp_(self, end: Symbol, weight: Any) -> Symbol:
        return self.copy_(self.lerp(end, weight))

    def addcmul_(self, tensor1: Symbol, tensor2: Symbol, *, value: Any = 1) -> Symbol:
        return self.copy_(self._addcmul(tensor1, tensor2, value))

    def addcdiv_(self, tensor1: Symbol, tensor2: Symbol, *, value: Any = 1) -> Symbol:
        return self.copy_(self._addcdiv(tensor1, tensor2, value))


class _Trace:
    """Its nodes are the inputs' dtypes, and then `(op, *operands)`. An operand is a position or a number's type."""

    def __init__(self, inputs: Sequence[dtypes.dtype]) -> None:
        self.nodes: list[Any] = list(inputs)
        self.numbers: list[Any] = []


@functools.cache
class _Program:
    """A trace as the kernel takes it. `finals` has the node that each column ends as."""

    def __init__(self, nodes: tuple[Any, ...], finals: tuple[int, ...], shared: int) -> None:
        self.columns, self.shared = len(finals), shared
        self.written = {column: node for column, node in enumerate(finals) if node != column}
        self.steps: list[tuple[Any, list[int | None]]] = []
        self.number_dtypes: list[dtypes.dtype] = []
        shapes = [(2,)] * self.columns + [()] * shared
        layouts: list[Layout] = [packed(shape, dtype, devices.CPU) for shape, dtype in zip(shapes, nodes, strict=False)]
        for op, *operands in nodes[len(layouts) :]:
            signatures = [layouts[operand] if type(operand) is int else operand for operand in operands]
            formula = (
                op.bound(*signatures).formula if isinstance(op, Pointwise) else conversion(signatures[0].dtype, op)
            )
            self.number_dtypes += [
                dtype for dtype, operand in zip(formula.operand_dtypes, operands) if type(operand) is not int
            ]
            self.steps.append((formula.step, [operand if type(operand) is int else None for operand in operands]))
            layouts.append(packed((2,), formula.step.dtype, devices.CPU))

    def __repr__(self) -> str:
        """Part of the kernel's key."""
        return f"{self.columns} {self.shared} {self.written} {[(step.key, nodes) for step, nodes in self.steps]}"

    def evaluate(self, k: Any, values: list[Any], numbers: Sequence[Any]) -> dict[int, Any]:
        unused = iter(numbers)
        for step, nodes in self.steps:
            values.append(evaluated(k, step, [next(unused) if node is None else values[node] for node in nodes]))
        return {column: values[node] for column, node in self.written.items()}


@shape_cache
def _takes(layout: Layout) -> bool:
    is_plain = layout.dense and layout.numel > 0 and not layout.math_bits and layout.dtype in _FLOATS
    return is_plain and layout.backend is not None and computes(layout.backend, layout.dtype)


def suits(row: Row) -> bool:
    """Whether these are dense floats with one layout, in ordinary storages of their own.

    The caller sees to it that nothing, such as autograd, a mode or a subclass, wants to see the ops.
    """
    layout, storages = row[0]._layout, []
    for tensor in row:
        storage = tensor._storage
        if tensor._layout is not layout or type(storage) is not Storage or storage.inference or storage in storages:
            return False
        storages.append(storage)
    return _takes(layout)


def _launches(rows: Sequence[Row]) -> Iterable[tuple[int, Sequence[Row]]]:
    """The rows in order, a launch's at a time, with the kernel's count of slots. A CPU's launches cost little."""
    return zip(itertools.repeat(1), zip(rows)) if rows[0][0]._layout.device is devices.CPU else _in_company(rows)


def _in_company(rows: Sequence[Row]) -> Iterator[tuple[int, Sequence[Row]]]:
    slots = min(_MOST_BUFFERS // len(rows[0]), _MOST_SLOTS)
    company: list[Row] = []
    used: set[Storage] = set()
    for row in rows:
        # A size of 1 is compiled in, so it would make a kernel for each slot that it is in.
        is_alone, storages = not 1 < row[0]._layout.numel <= _LARGEST_IN_COMPANY, [each._storage for each in row]
        if company and (is_alone or len(company) == slots or not used.isdisjoint(storages)):
            yield slots, company
            company, used = [], set()
        if is_alone:
            yield 1, (row,)
        else:
            company.append(row)
            used.update(storages)
    if company:
        yield slots, company


def _flat(layouts: Sequence[Layout], slots: int) -> list[Layout]:
    counts = [layout.numel for layout in layouts] + [0] * (slots - len(layouts))
    return [packed((count,), layouts[0].dtype, layouts[0].device) for count in counts]


@shape_cache
def _update_plan(program: Any, slots: int, shared: tuple[Layout, ...], *layouts: Layout) -> Any:
    entries = [flat for flat in _flat(layouts, slots) for _ in range(program.columns)]
    work = sum(layout.numel for layout in layouts) * (1 + len(program.steps) // 4)
    settings: dict[str, Any] = {"batch": None, "work": work, "program": program, "slots": slots}
    return fusion.stored_plan(multi_tensor_loops.update, *entries, *shared, *program.number_dtypes, **settings)


def update(function: Callable[..., Any], rows: Sequence[Row], *shared: Tensor) -> None:
    """Do to each row what `function(*row, *shared)` does to its first arguments, in place.

    Each row `suits`, and all have one dtype and device. `shared` has tensors without dimensions, on that device.
    """
    trace = _Trace([tensor._layout.dtype for tensor in (*rows[0], *shared)])
    symbols = [Symbol(trace, node) for node in range(len(trace.nodes))]
    function(*symbols)
    program = _Program(tuple(trace.nodes), tuple([symbol.node for symbol in symbols[: len(rows[0])]]), len(shared))
    layouts = tuple([tensor._layout for tensor in shared])
    start_each(_updates(program, rows, layouts), shared, *map(float, trace.numbers))


def _updates(program: Any, rows: Sequence[Row], shared: tuple[Layout, ...]) -> Iterator[tuple[Any, Row]]:
    """Each launch's plan and tensors, once those may be written."""
    for slots, some in _launches(rows):
        for row in some:
            for column in program.written:
                storage = row[column]._storage
                if storage.has_readers or observers:
                    fusion.writable(storage)
                storage.version += row[column]._counts_writes
        if slots == 1:
            yield _update_plan(program, 1, shared, row[0]._layout), row
        else:
            filled = [*some, *[some[0]] * (slots - len(some))]
            yield _update_plan(program, slots, shared, *[row[0]._layout for row in some]), [*itertools.chain(*filled)]


@shape_cache
def _sums_plan(parts: int, slots: int, *layouts: Layout) -> tuple[Layout, Any]:
    out = packed((len(layouts), parts), dtypes.opmath(layouts[0].dtype), layouts[0].device)
    work = sum(layout.numel for layout in layouts)
    return out, fusion.stored_plan(multi_tensor_loops.square_sums, out, *_flat(layouts, slots), batch=None, work=work)


def _square_sums(tensors: Sequence[Tensor]) -> Tensor:
    """One for each tensor, or where some are long, a row of partial sums."""
    dtype, largest = tensors[0]._layout.dtype, max([tensor._layout.numel for tensor in tensors])
    parts, done = min(-(-largest // (4 * multi_tensor_loops.SHORTEST_PART)), _MOST_PARTS), 0
    sums = empty((len(tensors), parts) if parts > 1 else (len(tensors),), dtypes.opmath(dtype), tensors[0].device)
    fusion.writable(sums._storage)
    for slots, some in _launches(list(zip(tensors))):
        if slots == 1:
            out, plan = _sums_plan(parts, 1, some[0][0]._layout)
            start(plan, wrap(sums._storage, out, done), *some[0])
        else:
            out, plan = _sums_plan(parts, slots, *[tensor._layout for (tensor,) in some])
            start(plan, wrap(sums._storage, out, done), *itertools.chain(*some, *[some[0]] * (slots - len(some))))
        done += out.numel
    return sums


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """A vector of their Euclidean norms. Each `suits`, and all have one dtype and device."""
    sums = _square_sums(tensors)
    return (sums.sum(1) if sums.ndim > 1 else sums).sqrt().to(tensors[0].dtype)


def joint_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of their `norms`. In half precision each of those is rounded first, as in PyTorch."""
    dtype = tensors[0].dtype
    squares = _square_sums(tensors) if dtypes.opmath(dtype) is dtype else norms(tensors).float().square()
    return reduced("sum", squares, tuple(range(squares.ndim)), squares.dtype, keepdim=False).sqrt().to(dtype)


def are_alike(rows: Sequence[Row]) -> bool:
    """Whether `update` or `norms` can take them all."""
    first = rows[0][0]._layout
    for row in rows:
        if not suits(row) or row[0]._layout.dtype is not first.dtype or row[0]._layout.device is not first.device:
            return False
    return True
