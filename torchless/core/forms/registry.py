"""The registry of ops. From one function it derives the function, method, operator, in-place and `out=` forms."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchless.core.dispatch import operators, state
from torchless.core.dispatch.operators import OpOverload
from torchless.core.dispatch.state import active, diverted
from torchless.core.dispatch.traits import traits_of
from torchless.core.forms import aten_forms, torch_function
from torchless.core.forms.call_sites import MISSED, Site, key_of
from torchless.core.lazy.observing import observers
from torchless.core.primitives import writing
from torchless.core.primitives.pointwise import NotAnOperand
from torchless.core.tensor import Tensor, oversized
from torchless.core.tensor.thread_state import overridden

Function = TypeVar("Function", bound=Callable[..., Any])
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets an op's public function and its arguments. Calling that function goes on to the next interceptor, then
the op.
"""

OPS: dict[str, Callable[..., Any]] = {}
"""Every public form by its full name, such as `torch.add` or `Tensor.add_`. Each has that name as `op_name`."""

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
_SPECIAL_KEYWORDS = frozenset(("out", *_NUMPY_KEYWORDS))
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_REFLECTED = {f"__r{name}__" for name in _OPERATORS}
AUGMENTED = {f"__i{name}__" for name in _OPERATORS}
_BINARY = {f"__{name}__" for name in (*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge")} | _REFLECTED | AUGMENTED


class _Thread(threading.local):
    def __init__(self) -> None:
        self.interceptors: list[Interceptor] = []


_thread = _Thread()
fallback_interceptor: Callable[..., Any] | None = None
"""Set by `intercept_always`."""


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Send this thread's ops through `interceptor`. Ops that other ops call are not sent."""
    start_intercepting(interceptor)
    try:
        yield
    finally:
        stop_intercepting(interceptor)


def start_intercepting(interceptor: Interceptor) -> None:
    diverted.append(interceptor)
    _thread.interceptors.append(interceptor)


def stop_intercepting(interceptor: Interceptor) -> None:
    _thread.interceptors.remove(interceptor)
    diverted.remove(interceptor)


def unintercepted() -> contextlib.AbstractContextManager[None]:
    """As inside an op."""
    return overridden(_thread, interceptors=[])


def is_watched() -> bool:
    """Whether an interceptor, a mode or a transform sees this thread's ops on plain tensors. Test `diverted` first."""
    if _thread.interceptors:
        return True
    return bool(active and (state.thread.levels or state.thread.modes or state.thread.in_handler))


def intercept_always(interceptor: Callable[..., Any]) -> None:
    """From now on, in every thread, end with `interceptor(public function, implementation, args, kwargs)`."""
    global fallback_interceptor
    if fallback_interceptor is None:
        diverted.append(interceptor)
    fallback_interceptor = interceptor


def _starts_overriding(rejected: tuple[Any, ...]) -> bool:
    """Objects that are no tensors may have a `__torch_function__` too, which shows when an op first rejects one."""
    if fallback_interceptor is not None or not torch_function.overriders(rejected):
        return False
    intercept_always(torch_function.intercept)
    return True


def _blame_argument(name: str, given: tuple[Any, ...], error: Exception) -> None:
    """Ops do not check that their operands are tensors: they just fail to find a tensor's attribute on one."""
    if not isinstance(error, AttributeError) or isinstance(error.obj, Tensor) or not hasattr(Tensor, error.name or ""):
        return
    if any(argument is error.obj for argument in given):
        raise TypeError(f"{name}(): an argument must be Tensor, not {type(error.obj).__name__}") from None


def _intercept(
    public: Callable[..., Any], run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if interceptors := _thread.interceptors:
        interceptor = interceptors.pop()
        try:
            return interceptor(public, args, kwargs)
        finally:
            interceptors.append(interceptor)
    return run(*args, **kwargs) if fallback_interceptor is None else fallback_interceptor(public, run, args, kwargs)


def op(*names: str) -> Callable[[Function], Function]:
    """Serve a function under full names (`torch.linalg.det`, `Tensor.t`), or short ones: `sin` is both `torch.sin` and
    `Tensor.sin`, and `sin_` is `Tensor.sin_`.

    In-place and reflected forms, such as `sin_`, `__iadd__` and `__radd__`, are derived, unless the function's own name
    ends in an underscore. Functions take `out=`, and all forms take numpy's spellings of keywords.
    """

    def register(function: Function) -> Function:
        for name in names:
            owners = [""] if "." in name else ["Tensor."] if name.endswith("_") else ["torch.", "Tensor."]
            for owner in owners:
                _publish(owner + name, function)
        return function

    return register


def for_operators(plain: Callable[..., Any], reflected: Any = None) -> Callable[[Function], Function]:
    """Gives an op's operators and in-place forms its `Pointwise.of_two`, which is quicker. `reflected` takes the tensor
    first.
    """

    def mark(function: Function) -> Function:
        vars(function)["for_operators"] = plain, reflected
        return function

    return mark


def op_family(*names: str) -> Callable[[Function], Function]:
    """`op` for a function that serves several ops. It takes the bare name first: `tril` for `Tensor.tril_`."""

    def register(function: Function) -> Function:
        for name in names:
            member = functools.partial(function, name.rpartition(".")[2].strip("_"))
            vars(member).update(traits=traits_of(function), __doc__=function.__doc__)
            op(name)(member)
        return function

    return register


def repeatable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives variants to a long composite that is no op. It takes tensors and constants, by position."""
    attempt = Site(function).attempt

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        is_plain = not (observers or (diverted and is_watched()))
        return result if is_plain and (result := attempt(args, None)) is not MISSED else function(*args)

    return call


def namespace(module: str) -> dict[str, Callable[..., Any]]:
    """The ops that belong in a module of the facade."""
    return {form.__name__: form for form in OPS.values() if form.op_name.rpartition(".")[0] == module}  # type: ignore[attr-defined]


class _Form:
    """An op under one name, past the interceptors. Closures for every name would slow the import and the exit."""

    __slots__ = ("derived", "full_name", "function", "name", "takes_out", "traits")

    def __init__(self, full_name: str, function: Callable[..., Any]) -> None:
        owner, _, self.name = full_name.rpartition(".")
        self.full_name, self.function, self.derived = full_name, function, _derive(self.name, function)
        self.takes_out, self.traits = owner != "Tensor", traits_of(function)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Also takes `out=` and numpy's keywords."""
        if kwargs and not _SPECIAL_KEYWORDS.isdisjoint(kwargs):
            code = getattr(inspect.unwrap(getattr(self.function, "func", self.function)), "__code__", None)
            declared = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
            if not kwargs.keys().isdisjoint(_NUMPY_KEYWORDS):
                kwargs = {key if key in declared else _NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kwargs}
            if self.takes_out and "out" in kwargs and "out" not in declared and (out := kwargs.pop("out")) is not None:
                return writing.into_out(out, self.name, self, args, kwargs)
        return self(*args, **kwargs) if active else self.derived(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active and (result := aten_forms.shown_whole(self.full_name, args, kwargs)) is not NotImplemented:
            return result
        return self.derived(*args, **kwargs)


def _storable(result: Any) -> Any:
    """PyTorch would have had to allocate a result, but not the steps that one of our ops takes towards it."""
    caller = sys._getframe(1)
    caller = caller.f_back or caller  # a thread or an exit handler may have called the op itself
    while caller.f_globals is vars(operators) and caller.f_back:
        caller = caller.f_back
    if not caller.f_globals.get("__name__", "").startswith(("torchless.core.", "torchless.extensions.")):
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and weakref.ref(tensor._storage) in oversized and tensor._storage.pending:
                tensor._storage.require_possible()
    return result


def _as_function(derived: Callable[..., Any], run: Callable[..., Any], site: Site | None) -> Callable[..., Any]:
    def public(*args: Any, **kwargs: Any) -> Any:
        try:
            if (  # `site.attempt`, spelled out
                site is not None
                and args
                and not (observers or (diverted and is_watched()))
                and (
                    variant := site.variants.get(
                        first._layout if isinstance(first := args[0], Tensor) else key_of(first), site.first_miss
                    )
                )
                and (result := variant(args, kwargs)) is not MISSED
            ):
                return result
            if diverted and (_thread.interceptors or active or fallback_interceptor):
                result = _intercept(public, run, args, kwargs)
            elif not kwargs:
                result = derived(*args)
            else:
                result = (derived if _SPECIAL_KEYWORDS.isdisjoint(kwargs) else run)(*args, **kwargs)
            return _storable(result) if oversized else result
        except (TypeError, AttributeError) as error:
            if not _starts_overriding(given := (*args, *kwargs.values())):
                _blame_argument(public.__name__, given, error)
                raise
        except MemoryError as error:  # numpy's, where programs catch PyTorch's
            raise RuntimeError(f"DefaultCPUAllocator: can't allocate memory for {public.__name__}: {error}") from None
        return public(*args, **kwargs)

    return public


def _as_operator(derived: Callable[..., Any], run: Callable[..., Any], site: Site | None) -> Callable[..., Any]:
    def operator(self: Tensor, other: Any) -> Any:
        try:
            if (
                site is not None
                and isinstance(self, Tensor)
                and not (observers or (diverted and is_watched()))
                and (variant := site.variants.get(self._layout, site.first_miss))
                and (result := variant((self, other), None)) is not MISSED
            ):
                return result
            if diverted and (_thread.interceptors or active or fallback_interceptor):
                result = _intercept(operator, run, (self, other), {})
            else:
                result = derived(self, other)
            return _storable(result) if oversized else result
        except NotAnOperand:
            return operator(self, other) if _starts_overriding((other,)) else NotImplemented

    return operator


def _publish(full_name: str, function: Callable[..., Any]) -> None:
    if full_name in OPS:
        raise ValueError(f"{full_name} is defined twice")
    owner, _, name = full_name.rpartition(".")
    inner = _Form(full_name, function)
    run = inner.run
    is_ours = getattr(function, "func", function).__module__.startswith("torchless.core.")
    site = Site(run) if is_ours and inner.traits.has_variants else None
    form: Any = (_as_operator if name in _BINARY else _as_function)(inner.derived, run, site)
    form.__name__, form.__doc__, form.op_name, form.implementation = name, function.__doc__, full_name, function
    form.__module__, form.__qualname__ = ("torch", full_name) if owner == "Tensor" else (owner, name)
    form.run, form.__wrapped__ = run, function  # where `inspect` finds its signature
    OPS[full_name] = form
    if owner == "Tensor":
        setattr(Tensor, name, form)


def _run_overload(overload: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (run := overload.implementation) is None:
        aten_forms.load_tables()
        named = operators.implementations.get(overload.__name__) or operators.implementations.get(overload._opname)
        has_out = any(argument.is_out for argument in overload._schema.arguments)
        if (run := getattr(OPS.get(overload.form), "run", None) if has_out or not named else named) is None:
            raise operators.missing(overload)
        overload.implementation = run
    is_diverted = diverted and not state.thread.in_handler
    result = _intercept(overload, run, args, kwargs) if is_diverted else run(*args, **kwargs)
    return _storable(result) if oversized else result


OpOverload.run = _run_overload


def _derive(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(function, "__name__", "").endswith("_"):
        return function
    plain, reflected = getattr(function, "for_operators", (function, None))
    if name in _REFLECTED:
        return reflected or (lambda self, other: plain(other, self))
    if name in _BINARY and name not in AUGMENTED:
        return plain
    if name in AUGMENTED or (name.endswith("_") and not name.endswith("__")):
        return functools.partial(writing.in_place, function)
    return function
