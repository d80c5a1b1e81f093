"""Decides, for one call, which varying values a replay can carry: into tensors, and into the call's result."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torchless.capture.dataflow.frames import Shadowed
from torchless.capture.dataflow.numbers import Numbers
from torchless.capture.dataflow.shadows import Entries, Items, Source, Varying, current, known, leaves, varies
from torchless.capture.guards import ambient
from torchless.capture.guards.object_kinds import same_value
from torchless.capture.guards.operands import UNKNOWN
from torchless.capture.recorder import Recorder
from torchless.capture.reports import Declined, Reason
from torchless.capture.results import Results
from torchless.core.dispatch.state import intercepts
from torchless.core.forms import registry, torch_function
from torchless.core.forms.registry import OPS
from torchless.core.lazy import observing
from torchless.core.primitives import pointwise
from torchless.core.tensor import Tensor, dtypes, limits
from torchless.core.tensor.pinned_memory import is_pinned
from torchless.core.tensor.storage import Storage
from torchless.core.tensor.thread_state import mode

_ARITHMETIC = re.compile(r"(__[ri]?)?(add|sub|subtract|mul|multiply|div|divide|truediv|true_divide)_*")
_FROM_DATA = {"torch.tensor": 0, "torch.as_tensor": 0, "Tensor.new_tensor": 1}  # with the position of the data
_FILLING = {"torch.scalar_tensor": 0, "torch.full": 1, "torch.full_like": 1, "Tensor.new_full": 2}
_INFALLIBLE = (operator.add, operator.sub, operator.mul, operator.neg, abs, float)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Flow:
    """A `frames.Consumer`. Only the frames that get a varying value, or lead to a read, are followed."""

    def __init__(self, recorder: Recorder, call: Any, free: Sequence[int], readers: set[int]) -> None:
        """`free` has the positions of the numbers that may vary, and `readers` the identities of that code."""
        function, args, kwargs = call
        flat = [*args, *kwargs, *kwargs.values()]
        self.numbers = Numbers([flat[position] for position in free])
        self.results: Results | None = None
        self.refusal: Reason | None = None
        self._recorder, self._readers = recorder, readers
        self._sources = {position: Source() for position in free}
        for index, (position, source) in enumerate(self._sources.items()):
            flat[position] = Varying(flat[position], frozenset([source]), index)
        self._origins = Items(flat[position] for position in free)  # the arguments' shadows, and then the reads'
        self._offered: tuple[str, Sequence[Any], dict[str, Any]] | None = None
        self._is_intercepting = False
        self._root = Shadowed(self, None)
        self._root.stack.append(UNKNOWN)
        self._call = function, flat[: len(args)], dict(zip(kwargs, flat[len(args) + len(kwargs) :]))

    def start(self) -> None:
        self._root.start_call(*self._call)

    def finish(self, shows_variables: bool) -> None:
        """`shows_variables` says that the call can reach `locals`, under whatever name."""
        self._root.settle()
        if shows_variables:
            self.pin(self._origins)

    @property
    def pinned(self) -> set[int]:
        """The positions of the arguments whose values the Python may depend on."""
        return {position for position, source in self._sources.items() if source.is_pinned}

    @property
    def tested(self) -> set[int]:
        return {position for position, source in self._sources.items() if source.is_tested}

    def entered(self, frame: FrameType, tracer: Callable[..., Any], is_outermost: bool) -> Callable[..., Any]:
        """Returns the trace function for a new frame, whose lines go to `tracer`."""
        self.withdraw()
        caller = self._root if is_outermost else frame.f_back and frame.f_back.f_trace
        if frame.f_code.co_flags & _SUSPENDS:
            return tracer
        shadowed = (caller.callee(frame) if type(caller) is Shadowed else None) or Shadowed(self, None)
        return shadowed.follow(frame, tracer) if shadowed.has_varying or id(frame.f_code) in self._readers else tracer

    def pin(self, *shadows: Any) -> None:
        for source in [source for leaf in leaves(Items(shadows)) for source in leaf.sources]:
            source.is_pinned = True
            if source.refusal is not None and self._recorder.refusal is None:
                self.refusal = source.refusal
                self._recorder.refuse(source.refusal.text)

    def derive(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        try:
            value = function(*map(known, operands))
        except (ArithmeticError, ValueError, TypeError):  # as the instruction itself will
            value = None
        if any(leaf.is_read for leaf in leaves(Items(operands))):
            self.pin(*(leaf for leaf in leaves(Items(operands)) if not leaf.is_read))
            is_sound = function in _INFALLIBLE or (function is operator.truediv and not varies(operands[1]))
            value = value if is_sound else None  # a replay could not raise its error in the right place
        found = list(leaves(Items(operands)))
        if type(value) not in (int, float) or not found:
            self.pin(*operands)
            return UNKNOWN
        sources = frozenset().union(*(leaf.sources for leaf in found))
        if not found[0].is_read:
            return Varying(value, sources, self.numbers.add(function, operands, value))
        places = [self._place(known(operand), operand) for operand in operands]
        return Varying(value, sources, self._results.add_call(function, places))

    def require(self, test: Callable[..., Any], operands: Sequence[Any]) -> None:
        sources = [source for leaf in leaves(Items(operands)) for source in leaf.sources]
        if any(source.refusal for source in sources):
            return self.pin(*operands)
        self.numbers.add(test, operands, test(*map(known, operands)), is_test=True)
        for source in sources:
            source.is_tested = True

    # Reads, and the call's result.

    @property
    def _results(self) -> Results:
        assert self.results is not None
        return self.results

    def is_reading(self, frame: FrameType, name: str) -> bool:
        """Whether the frame is followed, and is itself calling the method of this name."""
        return type(frame.f_trace) is Shadowed and frame.f_trace.op_name == name

    def read(self, frame: Any, value: Any, place: int, refusal: Reason) -> None:
        """`refusal` stands if the Python looks at the value."""
        frame.f_trace.stack[-1] = shadow = Varying(value, frozenset([Source(refusal)]), place)
        self._origins.append(shadow)

    def add_result(self, result: Any) -> int:
        return self._place(result, self._root.stack[-1])

    def close(self) -> None:
        """Its frames refer to it, and a cycle would keep the call's objects until the collector runs."""
        vars(self).clear()

    def _place(self, value: Any, shadow: Any) -> int:
        results, numbers = self._results, self.numbers
        if not varies(shadow):
            return results.add(value)
        if type(shadow) is Varying:
            if not same_value(shadow.value, value):
                raise Declined(Reason("returns a number whose origin no trace can follow"))
            index = shadow.place
            return index if shadow.is_read else results.add_call(lambda: numbers.present[index], ())
        keys = value if type(shadow) is Entries else range(len(value))
        return results.add_container(value, [self._place(value[key], shadow[key]) for key in keys])

    # Ops.

    def offer(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._offered = name, args, kwargs
        has_read = any(leaf.is_read for leaf in leaves(Items([*args, *kwargs.values()])))
        if has_read or self._is_intercepting or not _is_unwatched():
            return self._pin_offered()
        registry.start_intercepting(self._intercept)
        self._is_intercepting = True

    def withdraw(self) -> None:
        self._pin_offered()
        if self._intercept in registry._thread.interceptors:  # where it is not while the op runs
            registry.stop_intercepting(self._intercept)
            self._is_intercepting = False

    def _pin_offered(self) -> None:
        if (offered := self._offered) is not None:
            self._offered = None
            self.pin(*offered[1], *offered[2].values())

    def _intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (offered := self._offered) is None or self._recorder.refusal is not None:
            return op(*args, **kwargs)
        self._offered, result = None, None
        try:
            result = self._carried(op, args, kwargs, *offered)
        finally:
            if result is None:
                self.pin(*offered[1], *offered[2].values())
        return op(*args, **kwargs) if result is None else result

    def _carried(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str,
        given: Sequence[Any],
        named: dict[str, Any],
    ) -> Any:
        """The op's result, from a tensor that holds the varying numbers. None if they must be pinned."""
        if op.__name__ not in (name, f"__{name}__", f"__r{name}__", f"__i{name}__") or len(given) > len(args):
            return None
        if intercepts(*args) or any(torch_function.overrides(type(each)) for each in args):
            return None
        given = given[::-1] if op.__name__ == f"__r{name}__" else given
        shadows = [*args[: len(args) - len(given)], *given]  # a method of an unknown tensor has not been given that
        if _ARITHMETIC.fullmatch(op.__name__) and len(args) == 2 and not kwargs:
            scalar = self._scalar(args[0], _completed(shadows[1], args[1]), divides="div" in op.__name__)
            return None if scalar is None else op(args[0], scalar)
        if (position := (_FROM_DATA | _FILLING).get(op.op_name)) is None:
            return None
        keyword, named = "data" if op.op_name in _FROM_DATA else "fill_value", dict(named)
        is_named = position >= len(args)
        data = named.pop(keyword, None) if is_named else shadows.pop(position)
        self.pin(*shadows, *named.values())
        numbers = _completed(data, kwargs.get(keyword) if is_named else args[position])
        return self._constructed(op, args, kwargs, numbers) if varies(numbers) else None

    def _scalar(self, tensor: Any, number: Any, divides: bool) -> Tensor | None:
        """A tensor without dimensions, for which an elementwise op takes the same formula as for the number."""
        if type(number) is not Varying or not isinstance(tensor, Tensor) or type(tensor._storage) is not Storage:
            return None
        if mode.saved_hooks is not None or tensor.is_meta:  # a checkpoint's second run would save other tensors
            return None
        common = OPS["torch.result_type"](tensor, number.value)
        precise = dtypes.opmath(common)
        if not (common.is_floating_point or (common is dtypes.int64 and not divides)):
            return None
        if precise is not common and not (tensor._layout.shape and tensor.is_floating_point()):
            return None
        return self._staged(functools.partial(OPS["torch.full"], (), dtype=precise, device=tensor.device), number, None)

    def _constructed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], numbers: Any) -> Tensor | None:
        if not kwargs.keys().isdisjoint(("out", "layout")):
            return None
        with observing.paused():
            sample = op(*args, **kwargs)  # which has the op's errors, and says what its result is like
        if type(sample) is not Tensor or type(sample._storage) is not Storage or sample.is_meta:
            return None
        if sample.requires_grad or is_pinned(sample._storage):
            return None
        make = functools.partial(_filling, sample._layout) if op.op_name in _FILLING else OPS["torch.tensor"]
        return self._staged(functools.partial(make, dtype=sample.dtype, device=sample.device), numbers, sample._layout)

    def _staged(self, make: Callable[[Any], Tensor], data: Any, layout: Any) -> Tensor | None:
        """A new tensor with the values of `make(data)`, which each replay makes before it starts."""
        with registry.unintercepted():
            try:
                with observing.paused():
                    values, source = self.numbers.add_tensor(make, data)
            except (OverflowError, RuntimeError, ValueError):  # the number is out of the dtype's range
                return None
            self._recorder.declare(values._storage, source)
            return pointwise.copied(values, layout or values._layout)


def _filling(layout: Any, value: float, **options: Any) -> Tensor:
    """One element of a filled tensor. Whether a value is out of range also depends on their number."""
    limits.require_fill(value, layout)
    return OPS["torch.full"]((), value, **options)


def _completed(shadow: Any, data: Any) -> Any:
    """The shadow of nested numbers, with those that it does not know taken from `data`. None for anything else."""
    if type(shadow) is Varying:
        return shadow if same_value(shadow.value, data) else None
    if type(data) not in (list, tuple):
        return data if type(data) in (bool, int, float) else None
    parts = Items(map(_completed, shadow if type(current(shadow)) is Items else data, data))
    return None if any(part is None for part in parts) else parts


def _is_unwatched() -> bool:
    """Whether no torch function mode can see an op's arguments."""
    return all(each.__module__.startswith("torch.amp.") for each in ambient.interceptors())
