"""The source of a variant, and the symbols that stand in it for what differs from call to call."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torchless.core.forms.call_sites import Link

_MOST_CONSTANTS = 512  # a longer variant takes megabytes to compile
_GLOBALS: dict[str, Any] = {"__name__": __name__, "new": object.__new__}


class Declined(BaseException):
    """The call gets no variant. It is no `Exception`, so that no op can take it for an error of its own."""


def decline(*_: Any) -> NoReturn:
    raise Declined


class Source:
    """Every value goes in as a constant, and none as text. So variants of one form share their code."""

    def __init__(self) -> None:
        self.conditions: dict[str, None] = {}  # in order, since one may bind a name for later ones
        self.lines: list[str] = []
        self._constants: list[Any] = []
        self._names = 0

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool or (type(value) is int and not value):
            return str(value)
        if len(self._constants) >= _MOST_CONSTANTS:
            decline()
        self._constants.append(value)
        return f"k{len(self._constants) - 1}"

    def shared(self, value: Any) -> str:
        """For one of the few objects that many variants use, and that last. A constant costs each call a little."""
        _GLOBALS[name := f"g{id(value)}"] = value
        return name

    def name(self, kind: str) -> str:
        self._names += 1
        return f"{kind}{self._names}"

    def require(self, condition: str, holds: bool = True) -> bool:
        self.conditions[condition if holds else f"not ({condition})"] = None
        return holds

    def text(self, value: Any) -> str:
        return value.text if type(value) is Symbol else self.constant(value)

    def link(self) -> Link:
        parameters = "".join(f"k{at}, " for at in range(len(self._constants)))
        body = "\n".join(self.lines).replace("\n", "\n   ")
        return functools.partial(_compiled(parameters, " and ".join(self.conditions), body), *self._constants)


@functools.lru_cache(1024)
def _compiled(parameters: str, conditions: str, body: str) -> Any:
    text = f"""
def link({parameters}following):
 def variant(args, kwargs):
  if {conditions}:
   {body}
  return following(args, kwargs)
 return variant"""
    names: dict[str, Any] = {}
    exec(compile(text, "<torchless variant>", "exec"), _GLOBALS, names)
    return names["link"]


def _arithmetic(sign: str, function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | Symbol):
            decline()
        if sign == "+" and type(other) is int and not other:
            return self
        left, right = (other, self) if is_reflected else (self, other)
        text = f"({self.source.text(left)} {sign} {self.source.text(right)})"
        return Symbol(self.source, text, function(_value(left), _value(right)), (self, other))

    return method


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: bool(_arithmetic(sign, function)(self, other))


def _value(number: Any) -> Any:
    return number.value if type(number) is Symbol else number


class Symbol:
    """An integer or a flag of an argument. An op may compute with it and test it, and each test becomes a condition."""

    def __init__(self, source: Source, text: str, value: int, operands: tuple[Any, ...] = ()) -> None:
        self.source, self.text, self.value, self.is_used = source, text, value, False
        for operand in operands:
            if type(operand) is Symbol:
                operand.is_used = True

    def __bool__(self) -> bool:
        self.is_used = True
        return self.source.require(self.text, bool(self.value))

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__, __mod__ = _arithmetic("//", operator.floordiv), _arithmetic("%", operator.mod)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __hash__ = object.__hash__  # so a cache finds nothing that an earlier trace left there
    __index__ = __int__ = __float__ = __repr__ = __format__ = decline
