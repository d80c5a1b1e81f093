"""Whether torchless has a name. The facade itself answers, and so the registry that serves the ops."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from enum import Enum
from importlib import import_module
from types import CodeType, FunctionType, ModuleType

from torchless import hook


class Support(Enum):
    SUPPORTED = "supported"
    LEAVES_GPU = "leaves_gpu"
    REFUSING = "refusing"  # it imports, and raises when it is used
    UNSUPPORTED = "unsupported"


_ABSENT = object()


def support_of(name: str) -> Support:
    """`name` is dotted and starts with `torch`. What follows a function or a value in it is not checked."""
    hook.activate()
    from torch._refusal import is_refusing
    from torch._unserved.lookup import serves_nothing

    value: object = import_module("torch")
    for part in name.split(".")[1:]:
        if not isinstance(value, ModuleType | type):
            break
        value = _member(value, part)
        if value is _ABSENT:
            return Support.UNSUPPORTED
        if is_refusing(value):
            return Support.REFUSING
    if isinstance(value, ModuleType) and serves_nothing(value):
        return Support.REFUSING
    return Support.LEAVES_GPU if _may_leave_gpu(value) else Support.SUPPORTED


def _member(owner: ModuleType | type, name: str) -> object:
    with contextlib.suppress(AttributeError, ImportError, NotImplementedError):
        return getattr(owner, name)
    if isinstance(owner, ModuleType):
        with contextlib.suppress(ImportError):
            return import_module(f"{owner.__name__}.{name}")
    return _ABSENT


def _may_leave_gpu(op: object) -> bool:
    """Whether the op's code leads to a kernel whose traits say so."""
    from torchless.core.dispatch.traits import traits_of
    from torchless.core.forms.registry import OPS

    # `norm` leaves only for p="nuc". Following it would blame every op that takes the length of a vector.
    ignored = _own_functions([OPS["torch.norm"], OPS["Tensor.norm"]])
    reached = newest = _own_functions([op]) - ignored
    while newest:
        newest = {callee for function in newest for callee in _callees(function)} - reached - ignored
        reached = reached | newest
    return any(traits_of(function).leaves_gpu for function in reached)


def _own_functions(values: Iterable[object]) -> set[FunctionType]:
    functions = (getattr(value, "implementation", value) for value in values if isinstance(value, FunctionType))
    return {found for found in functions if isinstance(found, FunctionType) and found.__module__.startswith("torch")}


@functools.cache
def _callees(function: FunctionType) -> set[FunctionType]:
    return _own_functions(_mentioned(function, function.__code__))


def _mentioned(function: FunctionType, code: CodeType) -> Iterator[object]:
    """The globals, members of modules, tensor methods, registered ops and enclosed variables that some code names."""
    from torchless.core.forms.registry import OPS

    for name in code.co_names:
        value = function.__globals__.get(name, OPS.get(f"Tensor.{name}"))
        yield from map(vars(value).get, code.co_names) if isinstance(value, ModuleType) else [value]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    for constant in code.co_consts:
        yield from _mentioned(function, constant) if isinstance(constant, CodeType) else [OPS.get(constant)]
