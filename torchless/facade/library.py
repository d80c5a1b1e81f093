"""Defines operators, which `torch.ops` serves, and registers their kernels and rules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch._library.custom_ops import CustomOpDef, call_or_decorator, casting, custom_op, device_keys
from torch._library.infer_schema import infer_schema
from torch._library.operator import AUTOGRAD, COMPOSITE, DEFAULT, Function, Operator, key_for
from torchless.core.dispatch import operators
from torchless.core.dispatch.operators import OpOverload, OpOverloadPacket
from torchless.core.dispatch.schema import Schema
from torchless.errors import UnsupportedError

__all__ = [
    "CustomOpDef",
    "Library",
    "custom_op",
    "define",
    "fallthrough_kernel",
    "get_ctx",
    "impl",
    "impl_abstract",
    "infer_schema",
    "register_autocast",
    "register_autograd",
    "register_fake",
    "register_kernel",
    "register_torch_dispatch",
    "register_vmap",
]
Named = str | OpOverload | OpOverloadPacket | CustomOpDef
_SYNONYMS = {"": COMPOSITE, "CompositeExplicitAutogradNonFunctional": DEFAULT, "BackendSelect": DEFAULT}
_REACHED = {
    COMPOSITE,
    DEFAULT,
    AUTOGRAD,
    *(kind + key for kind in ("", AUTOGRAD, "Autocast") for key in ("CPU", "CUDA")),
}
_early_kernels: dict[str, dict[str, Function]] = {}  # of operators that are yet to be defined


def fallthrough_kernel() -> None:
    """Registering it says that a key has no kernel of its own."""
    raise NotImplementedError("fallthrough_kernel() only stands for a kernel, and cannot be called")


def _look_up(qualified: str) -> OpOverload | None:
    name, _, overload = qualified.partition(".")
    return getattr(operators.find(name), overload or "default", None)


def _find(op: Named) -> OpOverload:
    if isinstance(op, str):
        if (found := _look_up(op)) is None:
            raise RuntimeError(f"operator {op} does not exist")
        return found
    return op if isinstance(op, OpOverload) else op.default


def _own(op: Named) -> Operator:
    if not isinstance(found := _find(op), Operator):
        raise UnsupportedError(f"torchless cannot change how {found} is computed. Use a TorchDispatchMode instead.")
    return found


class Library:
    """A handle on the operators of one namespace. What it registers stays until `_destroy`."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "FRAGMENT", "IMPL"):
            raise ValueError(f"A library's kind is DEF, FRAGMENT or IMPL, not {kind!r}")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key
        self._undoing: list[Callable[[], Any]] = []

    def __repr__(self) -> str:
        return f"Library(kind={self.kind}, ns={self.ns}, dispatch_key={self.dispatch_key})>"

    def _qualified(self, name: str) -> str:
        return name if "::" in name.partition("(")[0] else f"{self.ns}::{name.lstrip()}"

    def define(self, schema: str, alias_analysis: str = "", *, tags: Any = ()) -> str:
        """Aliases are always taken from the schema."""
        parsed = Schema(self._qualified(schema))
        if self.kind == "IMPL":
            raise RuntimeError(f"A library of kind IMPL cannot define {parsed.name}. Use DEF or FRAGMENT.")
        if hasattr(operators.find(parsed.name), parsed.overload_name or "default"):
            raise RuntimeError(f"Tried to register the operator {parsed} multiple times")
        operator = Operator(parsed, [tags] if isinstance(tags, torch.Tag) else tags)
        operator.kernels = _early_kernels.pop(operator.name(), {})
        self._undoing.append(operator.remove)
        return operator.name().partition("::")[2]

    def impl(
        self,
        op_name: Named,
        fn: Function,
        dispatch_key: str = "",
        *,
        with_keyset: bool = False,
        allow_override: bool = True,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"A kernel must be callable, but is a {type(fn)}")
        if with_keyset:
            raise UnsupportedError("torchless has no sets of dispatch keys to pass to a kernel")
        op, key = self._qualified(op_name) if isinstance(op_name, str) else op_name, dispatch_key or self.dispatch_key
        key = _SYNONYMS.get(key, key)
        if fn is fallthrough_kernel or key not in (*_REACHED, "Meta"):  # no tensor has such a key
            return
        if isinstance(op, str) and _look_up(op) is None:
            kernels = _early_kernels.setdefault(op.removesuffix(".default"), {})
        else:
            kernels = _own(op).kernels
        if (former := kernels.get(key)) and not allow_override:
            raise RuntimeError(f"{op} already has a kernel for {key}")
        kernels[key] = fn
        self._undoing.append(lambda: kernels.update({key: former}) if former else kernels.pop(key, None))

    def _register_fake(self, op_name: str, fn: Function, _stacklevel: int = 1, *, allow_override: bool = True) -> None:
        self.impl(op_name, fn, "Meta", allow_override=allow_override)

    def _destroy(self) -> None:
        while self._undoing:
            self._undoing.pop()()


@contextlib.contextmanager
def _scoped_library(*args: Any, **kwargs: Any) -> Iterator[Library]:
    library = Library(*args, **kwargs)
    try:
        yield library
    finally:
        library._destroy()


def define(qualname: str | Library, schema: str, *, lib: Library | None = None, tags: Any = ()) -> Any:
    if isinstance(library := qualname, Library):  # the older form, a decorator
        return lambda function: impl(library, library.define(schema))(function)
    if "::" not in library or not schema.lstrip().startswith("("):
        raise ValueError(f"define takes 'namespace::name' and a schema without a name, not {library!r} and {schema!r}")
    (lib or Library(library.partition("::")[0], "FRAGMENT")).define(library + schema.strip(), tags=tags)
    return None


def _registering(op: Named, keys: Iterable[str], function: Function | None, lib: Library | None) -> Any:
    def register(kernel: Function) -> Function:
        for key in keys:
            (lib or Library("", "IMPL")).impl(op, kernel, key)
        return kernel

    return call_or_decorator(register, function)


def impl(
    qualname: str | Library, types: Any, func: Any = None, *, lib: Library | None = None, dispatch_key: str = ""
) -> Any:
    """`types` are devices or dispatch keys. The older form is a decorator, `impl(library, name, dispatch_key)`."""
    if isinstance(qualname, Library):
        return _registering(types, [func or dispatch_key], None, qualname)
    keys = [key_for(kind) if kind.islower() else kind for kind in ([types] if isinstance(types, str) else types)]
    return _registering(qualname, keys, func, lib)


def register_kernel(
    op: Named, device_types: Any, func: Function | None = None, /, *, lib: Library | None = None
) -> Any:
    return _registering(op, device_keys(device_types), func, lib)


def register_fake(
    op: Named,
    func: Function | None = None,
    /,
    *,
    lib: Library | None = None,
    _stacklevel: int = 1,
    allow_override: bool = True,
) -> Any:
    """It computes the operator on `meta` tensors."""
    if "Meta" in _own(op).kernels and not allow_override:
        raise RuntimeError(f"{op} already has a fake kernel")
    return _registering(op, ["Meta"], func, lib)


impl_abstract = register_fake


def get_ctx() -> NoReturn:
    """A fake kernel asks for this when its result's size depends on values."""
    raise RuntimeError("The size of this operator's result depends on values, which meta tensors do not have")


def register_autocast(op: Named, device_type: str, cast_inputs: torch.dtype, /, *, lib: Library | None = None) -> None:
    _registering(op, [f"Autocast{key_for(device_type)}"], casting(_own(op), device_type, cast_inputs), lib)


def _definition(op: Named, lib: Library | None) -> CustomOpDef:
    """Its methods register rules, which the library's end takes back."""
    operator = _own(op)
    if lib is not None:
        former = {name: getattr(operator, name) for name in ("backward", "setup_context", "batching")}
        former["handlers"] = dict(operator.handlers)
        lib._undoing.append(lambda: vars(operator).update(former))
    return CustomOpDef(operator, operator.evaluate)


def register_autograd(
    op: Named, backward: Function, /, *, setup_context: Function | None = None, lib: Library | None = None
) -> None:
    _definition(op, lib).register_autograd(backward, setup_context=setup_context)


def register_vmap(op: Named, func: Function | None = None, /, *, lib: Library | None = None) -> Any:
    return _definition(op, lib).register_vmap(func)


def register_torch_dispatch(
    op: Named, torch_dispatch_class: type, func: Function | None = None, /, *, lib: Library | None = None
) -> Any:
    return _definition(op, lib).register_torch_dispatch(torch_dispatch_class, func)
