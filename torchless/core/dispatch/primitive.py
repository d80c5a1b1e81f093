"""The record of a primitive, and its way to a kernel: transforms, then autograd, then modes and subclasses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchless.core.dispatch import operators, state
from torchless.core.dispatch.operators import OpOverload, OpOverloadPacket
from torchless.core.dispatch.schema import Arguments, Schema
from torchless.core.dispatch.state import WrapperStorage, active, intercepts, tensors_in, thread
from torchless.core.tensor import Tensor, math_bits, requires_grad, tracking, wrap
from torchless.core.tensor.storage import Storage
from torchless.core.tensor.thread_state import mode

Function = Callable[..., Any]


@dataclass(eq=False)
class Primitive:
    """All that is known of an op that is not made of others."""

    call: Function
    """The op itself. Rules, modes and subclasses go on by calling it again."""
    names: tuple[str, ...] = ()
    """ATen's, such as `sum` or `sum.default`. The first whose schema fits is shown. Without one it is `torchless.*`."""
    backward: Function | None = None
    """`backward(result, *args)` records the result's gradient rules. Without one, the op is not differentiable."""
    forward: Function | None = None
    """`forward(call, tangent_of, result, *args)` gives the result's tangent. By default `backward` is transposed."""
    batching: Function | None = None
    """`batching(call, batch, *args)` gives the result with the batch first. By default it is called for each sample."""
    decomposition: Function | None = None
    """The op in terms of other primitives, which takes the place of any rule that is missing."""
    spelling: Callable[..., tuple[str, tuple[Any, ...], dict[str, Any]] | None] | None = None
    """For an op whose arguments are not ATen's: the ATen name and call that `spelling(*args)` shows in their place."""
    aliases: bool = False
    """Whether the result is a view of the first argument, or the argument itself. `backward` is then always called."""
    applies_bits: bool = False
    """Whether it applies its operands' conjugate and negative bits itself. Otherwise it gets them resolved."""
    saves_first: bool = False
    """Whether `backward` can do without the result, so that a checkpoint's second run may stop before the kernel."""
    random: bool = False
    shown: bool = True
    """False for one that modes and subclasses see decomposed, as in PyTorch."""
    tags: tuple[str, ...] = ()
    """For its `torchless.*` operator, such as `pointwise`."""
    overload: OpOverload | None = None
    """That operator, once it has been shown."""

    def records_backward(self, rule: Function) -> Function:
        """A decorator, for a rule that stands after its op."""
        self.backward = rule
        return rule

    def needs_resolved(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        has_bits = math_bits.found_in(args) or math_bits.found_in(kwargs.values())
        return has_bits and not self.aliases and not self.applies_bits

    def as_aten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[OpOverload, Arguments] | None:
        names = self.names
        if self.spelling is not None and (spelled := self.spelling(*args, **kwargs)) is not None:
            names, args, kwargs = (spelled[0],), spelled[1], spelled[2]
        return operators.choose(operators.aten_overloads(*names), args, kwargs)

    def own_overload(self) -> OpOverload:
        if self.overload is None:
            name = f"torchless::{getattr(self.call, '__name__', type(self.call).__name__).strip('_').lower()}"
            packet, schema = OpOverloadPacket(name), Schema(f"{name}(Any[] arguments) -> Any")
            self.overload = packet.add(OpOverload(packet, schema, self.call, labels=self.tags))
        return self.overload


_signature = functools.cache(inspect.signature)


@functools.cache
def _keyword_only(function: Function) -> set[str]:
    return {name for name, each in _signature(function).parameters.items() if each.kind is each.KEYWORD_ONLY}


def primitive(*names: str, composed: bool = False, **rules: Any) -> Callable[[Function], Any]:
    """Declare a function to be a primitive's kernel. It gets plain tensors, and autograd does not look inside it.

    A `composed` one is written in other primitives, and so is its own decomposition. The record is the result's
    `primitive`, and the decorator for its backward rule is `backward`.
    """

    def declare(kernel: Function) -> Any:
        def by_position(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            """Rules name their parameters as they like."""
            if not kwargs or kwargs.keys() <= _keyword_only(kernel):
                return args, kwargs
            bound = _signature(kernel).bind(*args, **kwargs)
            return bound.args, bound.kwargs

        @functools.wraps(kernel)
        def call(*args: Any, **kwargs: Any) -> Any:
            if math_bits.in_use and record.needs_resolved(args, kwargs):
                args, kwargs = _resolved(args, kwargs)
            if active and (intercepts(*args, *kwargs.values()) or (record.random and _level_for_random())):
                return dispatch(record, *by_position(args, kwargs))
            for operand in (*args, *kwargs.values()) if kwargs else args:  # `tracking`, spelled out
                if isinstance(operand, Tensor) and operand._storage.tracked and requires_grad(operand):
                    break
            else:
                return kernel(*args, **kwargs) if kwargs else kernel(*args)
            if not mode.enabled or (composed and record.backward is None):
                return kernel(*args, **kwargs)
            blank = None
            if record.saves_first and mode.saved_hooks:
                blank = recorded(record, wrap(Storage(None, 0), operand._layout), *by_position(args, kwargs))
            mode.enabled = False
            try:
                result = kernel(*args, **kwargs)
            finally:
                mode.enabled = True
            if blank is not None:
                result._base, result._history, result._storage.tracked = None, blank._history, True
                result._history.layout = result._layout
                return result
            return (
                recorded(record, result, *by_position(args, kwargs))
                if kwargs
                else recorded(record, result, args, kwargs)
            )

        record = inline_primitive(*names, decomposition=kernel if composed else None, **rules)(call).primitive
        return call

    return declare


def inline_primitive(*names: str, **rules: Any) -> Callable[[Function], Any]:
    """For a hot op that spares itself the wrapper: it resolves its operands, and calls `dispatch` and its rule."""

    def declare(function: Function) -> Any:
        record = Primitive(function, names, **rules)
        vars(function).update(primitive=record, backward=record.records_backward)
        return operators.implements(*names)(function)

    return declare


def _resolved(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return math_bits.resolved(args), {name: math_bits.resolved(value) for name, value in kwargs.items()}


def recorded(record: Primitive, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if record.backward is not None:
        for tensor in () if record.aliases else (result,) if type(result) is Tensor else tensors_in((result,)):
            tensor._base = None  # a write to it concerns no temporary that it may be a view of
        record.backward(result, *args, **kwargs)
    return result


def _level_for_random() -> state.Level | None:
    return next((level for level in reversed(thread.levels) if level.takes_random_ops), None)


def dispatch(record: Primitive, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a primitive that `state.intercepts`."""
    if math_bits.in_use and record.needs_resolved(args, kwargs):
        args, kwargs = _resolved(args, kwargs)
    tensors, levels = tensors_in((*args, *kwargs.values()) if kwargs else args), thread.levels
    for level in reversed(levels):
        if any(map(level.owns, tensors)) or (record.random and level.takes_random_ops):
            thread.levels = level.visible
            try:
                return level.process(record, args, kwargs)
            finally:
                thread.levels = levels
    tracked = tracking(*tensors)
    found = record.as_aten(args, kwargs) if record.shown else None
    if tracked and found and (result := show_tracked(*found, tensors)) is not NotImplemented:
        return result
    if record.decomposition is not None and (
        not record.shown or (tracked and record.backward is None) or (record.names and found is None)
    ):
        return record.decomposition(*args, **kwargs)
    overload, call = found or (record.own_overload(), (args, kwargs))
    result = show(overload, *call, tensors)
    if record.aliases or tracked:
        return recorded(record, result if record.aliases else fresh(result, tensors), args, kwargs)
    return result


def show_tracked(overload: OpOverload, call: Arguments, tensors: list[Tensor]) -> Any:
    derivative = operators.derivatives.get(overload.__name__)
    return NotImplemented if derivative is None else derivative(overload, call, tensors)


def fresh(result: Any, operands: list[Tensor]) -> Any:
    """A handler may return a tensor that has a history already, which must keep it."""
    if isinstance(result, tuple | list):
        return type(result)([fresh(item, operands) for item in result])
    if isinstance(result, Tensor) and (result._history is not None or any(result is each for each in operands)):
        return result.detach()
    return result


def _handler(owner: Any, handlers: Mapping[type, Function]) -> Function:
    registered = handlers.get(owner if isinstance(owner, type) else type(owner))
    return functools.partial(registered, owner) if registered else owner.__torch_dispatch__


def show(
    overload: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    handlers: Mapping[type, Function] = {},
) -> Any:
    """Hand an op to the innermost mode, or to its operands' classes. They work below autograd and the transforms.

    `handlers` take the place of some classes' `__torch_dispatch__`.
    """
    types: list[type] = []
    for cls in dict.fromkeys(map(type, tensors)):
        if cls in state.subclasses:  # a subclass comes before its bases
            types.insert(next((at for at, other in enumerate(types) if issubclass(cls, other)), len(types)), cls)
    before = thread.modes, thread.levels, thread.in_handler, mode.enabled
    result = NotImplemented
    try:
        thread.modes, thread.levels, thread.in_handler, mode.enabled = thread.modes[:-1], (), True, False
        if before[0]:
            result = _handler(before[0][-1], handlers)(overload, tuple(types), args, kwargs)
            thread.modes = before[0]
        for cls in types:
            if result is NotImplemented:
                result = _handler(cls, handlers)(overload, tuple(types), args, kwargs)
    finally:
        thread.modes, thread.levels, thread.in_handler, mode.enabled = before
    if result is NotImplemented:
        raise TypeError(f"Multiple dispatch failed for 'torch.ops.{overload}': every handler returned NotImplemented")
    schema = overload._schema
    if schema.is_mutable and schema.arguments[0].is_write and isinstance(target := args[0], Tensor):
        target._storage.version += isinstance(target._storage, WrapperStorage) and target._counts_writes
        return target if len(schema.returns) == 1 else result
    return result
