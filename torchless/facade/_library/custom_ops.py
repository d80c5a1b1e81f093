"""`custom_op`: an operator made from one annotated function."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._library.infer_schema import infer_schema
from torch._library.operator import Function, Operator, key_for
from torchless.core.dispatch.schema import Schema


def call_or_decorator(apply: Callable[[Function], Any], function: Function | None) -> Any:
    return apply if function is None else apply(function)


def device_keys(device_types: str | Iterable[str] | None) -> list[str]:
    return list(map(key_for, [device_types] if device_types is None or isinstance(device_types, str) else device_types))


def casting(operator: Operator, device_type: str, dtype: torch.dtype) -> Function:
    """An autocast kernel."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = torch.amp.autocast_mode._cast((args, kwargs), device_type, dtype)
        return operator(*args, **kwargs)

    return kernel


class CustomOpDef:
    """Autograd sees the operator as one step, and never looks inside its kernels."""

    def __init__(self, operator: Operator, function: Function) -> None:
        functools.update_wrapper(self, function)
        self._opoverload = self.default = operator
        self._init_fn = function
        self._name, self._signature = operator._schema.name, inspect.signature(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self._opoverload.evaluate(list(bound.arguments.values()))

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._name})>"

    def register_kernel(self, device_types: str | Iterable[str] | None, fn: Function | None = None, /) -> Any:
        def register(kernel: Function) -> Function:
            self._opoverload.kernels.update(dict.fromkeys(device_keys(device_types), kernel))
            return kernel

        return call_or_decorator(register, fn)

    def register_fake(self, fn: Function, /) -> Any:
        return self.register_kernel("meta", fn)

    def register_autograd(self, backward: Function, /, *, setup_context: Function | None = None) -> None:
        if self._opoverload._schema.is_mutable:
            raise RuntimeError(f"{self._name} writes to its arguments, so it cannot have an autograd formula")
        self._opoverload.backward, self._opoverload.setup_context = backward, setup_context

    def register_vmap(self, func: Function | None = None) -> Any:
        def register(rule: Function) -> Function:
            self._opoverload.batching = rule
            return rule

        return call_or_decorator(register, func)

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> None:
        self._opoverload.kernels[f"Autocast{key_for(device_type)}"] = casting(
            self._opoverload, device_type, cast_inputs
        )

    def register_torch_dispatch(self, torch_dispatch_class: type, fn: Function | None = None, /) -> Any:
        def register(handler: Function) -> Function:
            self._opoverload.handlers[torch_dispatch_class] = handler
            return handler

        return call_or_decorator(register, fn)

    @contextlib.contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        """Inside, a disabled kernel's device takes the default one."""
        kernels, key = self._opoverload.kernels, key_for(device_type)
        source, target = (f"disabled {key}", key) if enabled else (key, f"disabled {key}")
        if moves := source in kernels:
            kernels[target] = kernels.pop(source)
        try:
            yield
        finally:
            if moves:
                kernels[source] = kernels.pop(target)


def custom_op(
    name: str,
    fn: Function | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: str | Iterable[str] | None = None,
    schema: str | None = None,
    tags: Any = None,
) -> Any:
    def define(function: Function) -> CustomOpDef:
        parsed = Schema(name + (schema or infer_schema(function, mutates_args=mutates_args)))
        operator = Operator(parsed, [tags] if isinstance(tags, torch.Tag) else tags or (), opaque=True)
        definition = CustomOpDef(operator, function)
        definition.register_kernel(device_types, function)
        return definition

    return call_or_decorator(define, fn)
