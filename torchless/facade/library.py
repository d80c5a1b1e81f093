"""Custom operators written in Python, which `torch.ops` serves."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._refusal import refusing
from torch.utils._pytree import tree_leaves
from torchless.errors import UnsupportedError

Function = Callable[..., Any]
OPERATORS: dict[str, CustomOpDef] = {}

Library = refusing(__name__, "Library", "there is no dispatcher to extend; use torch.library.custom_op")


def _call_or_decorator(apply: Callable[[Function], Any], function: Function | None) -> Any:
    return apply if function is None else apply(function)


class CustomOpDef:
    """Autograd sees the operator as one step, and never looks inside its kernels."""

    def __init__(self, name: str, function: Function, device_types: str | Iterable[str] | None) -> None:
        functools.update_wrapper(self, function)
        self._name, self._signature = name, inspect.signature(function)
        self._kernels: dict[str | None, Function] = {}
        self._backward: Function | None = None
        self._setup_context: Function | None = None
        self.default = self
        self.register_kernel(device_types, function)

    def register_kernel(self, device_types: str | Iterable[str] | None, fn: Function | None = None, /) -> Any:
        kinds = [device_types] if device_types is None or isinstance(device_types, str) else device_types

        def register(kernel: Function) -> Function:
            self._kernels.update(dict.fromkeys(kinds, kernel))
            return kernel

        return _call_or_decorator(register, fn)

    def register_fake(self, fn: Function, /) -> Any:
        return self.register_kernel("meta", fn)

    def register_autograd(self, backward: Function, /, *, setup_context: Function | None = None) -> None:
        self._backward, self._setup_context = backward, setup_context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        tensors = [leaf for leaf in tree_leaves(bound.args) if isinstance(leaf, torch.Tensor)]
        kind = next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")
        if (kernel := self._kernels.get(kind) or self._kernels.get(None)) is None:
            raise NotImplementedError(f"Could not run '{self._name}' with arguments from the '{kind}' backend")
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            with torch.no_grad():
                return kernel(*bound.args, **bound.kwargs)
        return _Step.apply(*bound.args, (self, kernel, bound.kwargs))


class _Step(torch.autograd.Function):
    """Its last argument is (operator, kernel, keyword-only arguments)."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        inputs, (operator, kernel, keywords) = args[:-1], args[-1]
        ctx._operator, ctx.needs_input_grad = operator, ctx.needs_input_grad[:-1]
        if any(isinstance(item, list | tuple) and any(map(torch.is_tensor, item)) for item in inputs):
            raise UnsupportedError(f"{operator._name} cannot be differentiated: pass tensors singly, not in a list")
        output = kernel(*inputs, **keywords)
        if operator._setup_context is not None:
            operator._setup_context(ctx, inputs, *([keywords] if keywords else ()), output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx._operator._backward is None:
            raise RuntimeError(
                f"Trying to backward through {ctx._operator._name} but no autograd formula was registered"
            )
        found = ctx._operator._backward(ctx, *gradients)
        return *(found if isinstance(found, tuple) else (found,)), None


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
    """`mutates_args`, `schema` and `tags` describe the function to a tracer, and do not change what it computes."""

    def define(function: Function) -> CustomOpDef:
        OPERATORS[name] = CustomOpDef(name, function, device_types)
        return OPERATORS[name]

    return _call_or_decorator(define, fn)


def _operator(op: str | CustomOpDef) -> CustomOpDef:
    if isinstance(op, str) and op not in OPERATORS:
        raise RuntimeError(f"operator {op} does not exist")
    return OPERATORS[op] if isinstance(op, str) else op


def register_kernel(op: str | CustomOpDef, device_types: Any, func: Function | None = None, /) -> Any:
    return _operator(op).register_kernel(device_types, func)


def register_fake(op: str | CustomOpDef, func: Function | None = None, /) -> Any:
    return register_kernel(op, "meta", func)


def register_autograd(op: str | CustomOpDef, backward: Function, /, *, setup_context: Function | None = None) -> None:
    _operator(op).register_autograd(backward, setup_context=setup_context)
