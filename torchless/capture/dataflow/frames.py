"""Runs a frame's instructions on shadows, each just before Python runs it on the real objects.

The program only ever sees the real ones. An instruction that is not modelled here pins all that it may touch.
"""

import abc
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from torchless.capture.dataflow import shadows
from torchless.capture.dataflow.shadows import Entries, Items, Method, Super, Varying, current, known, varies
from torchless.capture.guards.bytecode import Decoder, Instruction, loads_method, stack_effect
from torchless.capture.guards.operands import UNKNOWN

_NULL: Any = object()
_SUBSCRIPT, _IN_PLACE = 26, 13  # an argument of `BINARY_OP`, and what `+=` adds to that of `+`
_OPERATORS = {0: "add", 2: "floordiv", 5: "mul", 6: "mod", 8: "pow", 10: "sub", 11: "truediv"}
_NUMERIC = {id(each) for each in (abs, float, int, max, min, round, *filter(callable, vars(math).values()))}
_INERT = {"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"}
_MAY_BE_SKIPPED = {*_INERT, "END_FOR", "POP_TOP"}  # without an event. `FOR_ITER` has then emptied the stack
_ONLY_TAKING = ("POP_JUMP", "JUMP_BACKWARD", "JUMP_FORWARD", "STORE_", "DELETE_")
_GIVING_ONE = ("BINARY_", "BUILD_", "COMPARE_OP", "FORMAT_", "UNARY_", "CALL_INTRINSIC", "MAKE_FUNCTION")
_TESTING_TRUTH = ("POP_JUMP", "TO_BOOL", "UNARY_NOT")
_TO_TUPLE = 6  # the argument of `CALL_INTRINSIC_1`
_CONTAINERS = (Items, Entries)


class Consumer(Protocol):
    def pin(self, *shadows: Any) -> None: ...
    def derive(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """The shadow of a pure function's result."""

    def require(self, test: Callable[..., Any], operands: Sequence[Any]) -> None:
        """The Python learns no more of these numbers than the test tells."""

    def offer(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """The next instruction may hand these to the op of this name. If it does not, they are pinned."""

    def withdraw(self) -> None:
        """That instruction is over."""


class Shadowed:
    """A frame's trace function. Below the bottom of its stack, nothing varies and nothing is known."""

    def __init__(self, consumer: Consumer, caller: "Shadowed | None") -> None:
        """`caller` is given if the result goes straight to its stack."""
        self.stack: list[Any] = []
        self.op_name: str | None = None  # of the op or the unknown method that the present instruction calls
        self._consumer, self._caller = consumer, caller
        self._variables: dict[str, Any] = {}
        self._call: tuple[CodeType, Sequence[Any], dict[str, Any]] | None = None  # whose frame has not started yet
        self._keywords: Sequence[str] = ()

    def callee(self, frame: FrameType) -> "Shadowed | None":
        """The shadow of a new frame, if it is the one that the present instruction calls."""
        if self._call is None or self._call[0] is not frame.f_code:
            return None
        (code, args, kwargs), self._call = self._call, None
        inner = Shadowed(self._consumer, self)
        for name, shadow in shadows.bound(code, args, kwargs).items():
            inner._store(name, shadow, code)
        return inner

    def _store(self, variable: str, shadow: Any, code: CodeType) -> None:
        if variable in code.co_cellvars or "vars" in code.co_names:  # it can then be read without being named
            self._consumer.pin(shadow)
        if varies(shadow):
            self._variables[variable] = shadow
        else:
            self._variables.pop(variable, None)

    @property
    def has_varying(self) -> bool:
        return bool(self._variables)

    def follow(self, frame: FrameType, tracer: Callable[..., Any]) -> "Shadowed":
        steps = list(Decoder(frame.f_code).instructions(0, len(frame.f_code.co_code)))
        self._tracer, self._steps, self._at = tracer, steps, {step.offset: at for at, step in enumerate(steps)}
        self._next: Iterable[int] | None = [0]  # where the last instruction may lead. None after an exception
        self._has_returned = self._is_prefixed = False
        frame.f_trace = self  # which Python 3.13 needs first
        frame.f_trace_opcodes = True
        return self

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "Shadowed":
        self.settle()
        if event == "opcode":
            self._advance(frame)
            return self
        if event == "exception":
            self._forget_stack()
            self._next = None
        elif event == "return" and not self._has_returned:  # it raises, yields, or Python has withheld events
            self._forget_all()
        self._tracer = self._tracer(frame, event, argument)
        return self

    def settle(self) -> None:
        """The present instruction is over."""
        if self._call is not None:
            self._consumer.pin(*self._call[1], *self._call[2].values())
        self._call = self.op_name = None
        self._consumer.withdraw()

    def _advance(self, frame: FrameType) -> None:
        steps, at = self._steps, self._at[frame.f_lasti]
        # An instruction runs at its prefix's event, since only some versions give it one of its own.
        was_prefixed, self._is_prefixed = self._is_prefixed, steps[at].name == "EXTENDED_ARG"
        if was_prefixed and steps[at - 1].name == "EXTENDED_ARG":
            return
        if self._next is not None and not any(
            start <= at and all(step.name in _MAY_BE_SKIPPED for step in steps[start:at]) for start in self._next
        ):
            self._forget_all()
        while steps[at].name == "EXTENDED_ARG":
            at += 1
        step = steps[at]
        is_jump = "JUMP" in step.name or step.name in ("FOR_ITER", "SEND")
        self._next = [at + 1, self._at[step.value]] if is_jump else [at + 1]
        if step.name not in _INERT:
            self._run(step, frame)

    def _forget_stack(self) -> None:
        self._consumer.pin(*self.stack)
        self.stack.clear()

    def _forget_all(self) -> None:
        self._forget_stack()
        self._consumer.pin(*self._variables.values())

    def _pop(self, count: int) -> list[Any]:
        kept = max(len(self.stack) - count, 0)
        taken, self.stack[kept:] = self.stack[kept:], []
        return [UNKNOWN] * (count - len(taken)) + taken

    def _run(self, step: Instruction, frame: FrameType) -> None:
        _, name, argument, value = step
        stack, pin = self.stack, self._consumer.pin
        if name.startswith(("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_DEREF")):
            self._access(name, value, frame)
        elif name in ("LOAD_CONST", "PUSH_NULL"):
            stack.append(_NULL if name == "PUSH_NULL" else value)
        elif name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            loaded = self._load(name, value, frame)
            stack += [_NULL] * loads_method(step) + [loaded]
        elif name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            self._call_from_stack(step, frame)
        elif name == "KW_NAMES":
            self._keywords = frame.f_code.co_consts[argument]
        elif name in ("RETURN_VALUE", "RETURN_CONST"):
            self._return(self._pop(1)[0] if name == "RETURN_VALUE" else UNKNOWN)
        elif name == "POP_TOP" or (name.startswith("POP_JUMP") and name.endswith("NONE")):
            self._pop(1)
        elif name in ("COPY", "SWAP"):
            taken = self._pop(argument)
            stack += [*taken, taken[0]] if name == "COPY" else [taken[-1], *taken[1:-1], taken[0]]
        elif name == "IS_OP":
            left, right = self._pop(2)
            if left is not None and right is not None:
                pin(left, right)
            stack.append(UNKNOWN)
        elif name == "BINARY_OP" and (method := _OPERATORS.get(argument % _IN_PLACE)) and argument != _SUBSCRIPT:
            stack.append(self._arithmetic(method, self._pop(2)))
        elif name == "UNARY_NEGATIVE" and stack and type(stack[-1]) is Varying:
            stack.append(self._consumer.derive(operator.neg, self._pop(1)))
        elif name == "COMPARE_OP" and _are_changing_numbers(stack[-2:], 2):
            self._consumer.require(_order, self._pop(2))
            stack.append(UNKNOWN)
        elif name.startswith(_TESTING_TRUTH) and _are_changing_numbers(stack[-1:], 1):
            self._consumer.require(bool, self._pop(1))
            stack += [UNKNOWN] * (1 + stack_effect(step))
        elif not self._on_containers(step):
            if name.startswith((*_ONLY_TAKING, *_GIVING_ONE, "CONTAINS_OP", "TO_BOOL")):
                given = int(not name.startswith(_ONLY_TAKING))
                pin(*self._pop(given - stack_effect(step)))
                stack += [UNKNOWN] * given
            else:
                self._forget_stack()

    def _access(self, name: str, variables: Sequence[str], frame: FrameType) -> None:
        stored = {variable: self._pop(1)[0] for variable in variables[: name.count("STORE")]}
        for variable, shadow in stored.items():
            self._store(variable, shadow, frame.f_code)
        for variable in variables[name.count("STORE") :] if "LOAD" in name else ():
            shadow = self._variables.get(variable)
            is_current = variable not in stored
            self.stack.append(shadow if varies(shadow) else frame.f_locals.get(variable) if is_current else UNKNOWN)
        if name in ("DELETE_FAST", "LOAD_FAST_AND_CLEAR"):
            self._variables.pop(variables[0], None)

    def _load(self, instruction: str, name: str, frame: FrameType) -> Any:
        if instruction == "LOAD_GLOBAL":
            return frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN))
        if instruction == "LOAD_SUPER_ATTR":
            function, *operands = self._pop(3)
            self._consumer.pin(*operands)
            return shadows.member(Super(*operands) if function is super else UNKNOWN, name)
        (holder,) = self._pop(1)
        if type(holder) is Entries and name in ("get", "pop") and varies(holder):
            return Method(holder, name)
        self._consumer.pin(holder)
        return shadows.member(holder, name)

    def _return(self, shadow: Any) -> None:
        self._has_returned = True
        if self._caller is None:
            self._consumer.pin(shadow)
        elif varies(shadow):
            self._caller.stack[-1:] = [shadow]

    def _arithmetic(self, method: str, operands: Sequence[Any]) -> Any:
        if any(map(varies, operands)):
            if _are_numbers(operands):
                return self._consumer.derive(getattr(operator, method), operands)
            self._consumer.offer(method, operands, {})
        return UNKNOWN

    # Tuples, lists and dictionaries.

    def _on_containers(self, step: Instruction) -> bool:
        """Returns whether the instruction was of this kind, and could be followed."""
        _, name, argument, _ = step
        stack = self.stack
        top, below = (stack[-at] if len(stack) >= at else UNKNOWN for at in (1, 2))
        if name in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append(Items(self._pop(argument)))
        elif name == "BUILD_MAP" and len(stack) >= 2 * argument and _are_keys(stack[len(stack) - 2 * argument :: 2]):
            parts = self._pop(2 * argument)
            stack.append(Entries(zip(parts[::2], parts[1::2])))
        elif name == "BUILD_CONST_KEY_MAP" and type(top) is tuple:
            stack.append(Entries(zip(top, self._pop(argument + 1))))
        elif name == "LIST_APPEND" and argument == 1 and type(below) is Items:
            below.append(stack.pop())
        elif name == "LIST_EXTEND" and argument == 1 and type(below) is Items and type(top) in (Items, tuple):
            below += stack.pop()
        elif name in ("DICT_MERGE", "DICT_UPDATE") and argument == 1 and type(below) is Entries and _is_table(top):
            below.update(stack.pop())
        elif name == "LIST_TO_TUPLE" or (name == "CALL_INTRINSIC_1" and argument == _TO_TUPLE):
            pass
        elif type(top) in _CONTAINERS and varies(top):
            return self._on_varying_container(step, top, below)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and argument == _SUBSCRIPT):
            if type(below) not in _CONTAINERS or not varies(below) or not _are_keys([top]):
                return False
            stack[-2:] = [_item(below, top)]
        elif name == "STORE_SUBSCR" and type(below) is Entries and varies(below) and _are_keys([top]):
            stored = self._pop(3)[0]
            if type(stored) in _CONTAINERS:  # which might then hold itself
                self._consumer.pin(stored)
            below[top] = UNKNOWN if type(stored) in _CONTAINERS else stored
        else:
            return False
        return True

    def _on_varying_container(self, step: Instruction, top: Any, below: Any) -> bool:
        if step.name == "UNPACK_SEQUENCE" and type(top) is Items and len(top) == step.argument:
            self.stack[-1:] = map(current, top[::-1])
        elif step.name == "TO_BOOL":
            self.stack[-1] = UNKNOWN
        elif step.name.startswith("POP_JUMP"):
            self.stack.pop()
        elif step.name == "CONTAINS_OP" and type(top) is Entries and _are_keys([below]):
            self.stack[-2:] = [UNKNOWN]
        else:
            return False
        return True

    # Calls.

    def _call_from_stack(self, step: Instruction, frame: FrameType) -> None:
        if step.name == "CALL_FUNCTION_EX":
            first, second, args, *rest = self._pop(1 - stack_effect(step))
            kwargs = rest[0] if rest and rest[0] is not _NULL else {}
            is_known = type(args) in (Items, tuple, list) and _is_table(kwargs)
        else:
            names, self._keywords = self._pop(1)[0] if step.name == "CALL_KW" else self._keywords, ()
            first, second, *args = self._pop(2 + step.argument)
            is_known, kwargs = type(names) is tuple, {}
            if is_known and names:
                args, kwargs = args[: -len(names)], Entries(zip(names, args[-len(names) :]))
            args = Items(args)
        self.stack.append(UNKNOWN)
        if not is_known or (first is _NULL) == (second is _NULL):
            return self._consumer.pin(first, second, args, kwargs)
        if (callee := first if second is _NULL else second) is super and not args and frame.f_code.co_argcount:
            variables = frame.f_locals
            self.stack[-1] = Super(variables.get("__class__"), variables.get(frame.f_code.co_varnames[0]))
        else:
            self.start_call(callee, list(args), dict(kwargs))

    def start_call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """The result's shadow is to replace the top of the stack."""
        consumer = self._consumer
        callee, args, kwargs = shadows.resolved(callee, args, kwargs)
        is_varying = any(map(varies, (*args, *kwargs.values())))
        if type(callee) is Method and type(table := callee.holder) is Entries:
            if kwargs or len(args) not in (1, 2) or not _are_keys(args[:1]):
                return consumer.pin(table, *args, *kwargs.values())
            self.stack[-1:] = [current(getattr(table, callee.name)(args[0], args[1] if len(args) == 2 else None))]
        elif type(callee) is Method or (type(callee) is FunctionType and "op_name" in vars(callee)):
            self.op_name = name = callee.__name__ if type(callee) is FunctionType else callee.name
            if is_varying:
                consumer.offer(name, args, kwargs)
        elif type(callee) is FunctionType:
            self._call = callee.__code__, args, kwargs
        elif is_varying and not kwargs and id(callee) in _NUMERIC and _are_numbers(args):
            self.stack[-1:] = [consumer.derive(callee, args)]
        elif kwargs or not _sees_no_value(callee, args):
            consumer.pin(callee, *args, *kwargs.values())


def _are_numbers(operands: Iterable[Any]) -> bool:
    return all(type(known(each)) in (int, float) for each in operands)


def _are_changing_numbers(operands: Sequence[Any], count: int) -> bool:
    return len(operands) == count and any(map(varies, operands)) and _are_numbers(operands)


def _order(left: float, right: float) -> tuple[bool, bool, bool]:
    """Which decides every comparison, whatever argument this version of Python gives its instruction."""
    return left < right, left == right, left > right


def _are_keys(keys: Iterable[Any]) -> bool:
    return all(type(key) in (str, int) for key in keys)


def _is_table(shadow: Any) -> bool:
    return type(shadow) is Entries or (type(shadow) is dict and _are_keys(shadow))


def _item(container: Any, key: Any) -> Any:
    try:
        return current(container[key])
    except (LookupError, TypeError):  # as the instruction itself will
        return UNKNOWN


def _sees_no_value(callee: Any, args: Sequence[Any]) -> bool:
    """Whether a built-in looks only at its first argument's class or length."""
    if callee is isinstance and len(args) == 2:
        classes = args[1] if type(args[1]) in (Items, tuple) else [args[1]]
        return all(_tests_by_class(type(cls)) for cls in classes)
    is_lookup = callee is hasattr and len(args) == 2 and type(args[0]) is Varying and not args[0].is_read
    return (is_lookup and type(args[1]) is str) or (len(args) == 1 and (callee is type or callee is len))


def _tests_by_class(metaclass: type) -> bool:
    test = next((vars(cls)["__instancecheck__"] for cls in metaclass.__mro__ if "__instancecheck__" in vars(cls)), None)
    return test is vars(type)["__instancecheck__"] or test is vars(abc.ABCMeta)["__instancecheck__"]


def ask_for_instruction_events() -> None:
    """Python 3.12 reports instructions only if some frame asked for that before the trace function was set."""
    if sys.version_info[:2] == (3, 12):
        sys._getframe().f_trace_opcodes = True
