"""An operator that a program defined, with the kernels and rules that it registered."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.amp._policy import follow_switches
from torch.autograd._function_transforms import by_rule
from torch.utils._pytree import tree_flatten
from torchless import extensions
from torchless.core.autograd import graph
from torchless.core.dispatch import operators, state
from torchless.core.dispatch.batching import Batch
from torchless.core.dispatch.operators import OpOverload, OpOverloadPacket
from torchless.core.dispatch.primitive import show
from torchless.core.dispatch.schema import Schema
from torchless.core.lazy import observing
from torchless.core.tensor import math_bits

Function = Callable[..., Any]
DEFAULT, COMPOSITE, AUTOGRAD = "CompositeExplicitAutograd", "CompositeImplicitAutograd", "Autograd"


def key_for(device_type: str | None) -> str:
    """Kernels are registered under PyTorch's dispatch keys."""
    return (
        DEFAULT if device_type in (None, "default") else "Meta" if device_type == "meta" else str(device_type).upper()
    )


class Operator(OpOverload):
    def __init__(self, schema: Schema, tags: Iterable[Any] = (), opaque: bool = False) -> None:
        """Autograd never looks inside the kernels of an `opaque` one, even if it has no formula."""
        packet = operators.find(schema.name) or operators.PACKETS.setdefault(schema.name, OpOverloadPacket(schema.name))
        super().__init__(packet, schema, self._checked, labels=[tag.name for tag in tags])
        self.kernels: dict[str, Function] = {}
        self.handlers: dict[type, Function] = {}  # for modes and subclasses
        self.backward: Function | None = None
        self.setup_context: Function | None = None
        self.batching: Function | None = None
        self._opaque, self._is_functional = opaque, opaque and not schema.is_mutable and not self.is_view
        self._step_class: Any = None
        packet.add(self)

    def remove(self) -> None:
        self.overloadpacket._overloads.pop(self._overloadname, None)
        if not self.overloadpacket._overloads:
            operators.PACKETS.pop(self._schema.name, None)
            vars(getattr(torch.ops, self.namespace)).pop(self._opname, None)

    def _checked(self, /, *args: Any, **kwargs: Any) -> Any:
        if (values := self._schema.values(args, kwargs)) is None:
            raise RuntimeError(f"The arguments do not match the schema {self._schema}")
        return self.evaluate(values)

    def evaluate(self, values: list[Any]) -> Any:
        """Takes a value for each of the schema's arguments."""
        if math_bits.in_use and not self.is_view and math_bits.found_in(values):
            return self._on_resolved(values)
        (args, kwargs), tensors = self._schema.call(values), state.tensors_in(values)
        places = [tensor.device for tensor in tensors] or [value for value in values if isinstance(value, torch.device)]
        kind = max((place.type for place in places), key=("cpu", "cuda", "meta").index, default="cpu")
        key = key_for(kind)
        is_served = self.namespace in extensions.DECLARED_IN_PYTHON and kind != "meta"
        kernel = extensions.kernel_for(self.name(), key, self.kernels) if is_served else self.kernels.get(key)
        kernel = kernel or self.kernels.get(DEFAULT)
        if (casting := self.kernels.get(f"Autocast{key}")) and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return casting(*args, **kwargs)
        follow_switches()  # without a rule of the operator's own, autocast applies to the ops that its kernel calls
        if kernel is None and COMPOSITE in self.kernels:
            return self.kernels[COMPOSITE](*args, **kwargs)
        level, tracked = state.level_of(tensors), graph.tracking(*tensors)
        if isinstance(level, Batch) and not (tracked and level.records):
            return self._mapped(level, values)
        if tracked and (recording := self.kernels.get(AUTOGRAD + key) or self.kernels.get(AUTOGRAD)):
            return recording(*args, **kwargs)
        if (tracked or level) and (self._opaque or self.backward):
            return _step(self, values)
        if not tracked and not level and state.is_watched(tensors):
            return show(self, args, kwargs, tensors, self.handlers)
        if kernel is None:
            raise NotImplementedError(f"Could not run '{self.name()}' with arguments from the '{key}' backend")
        with graph.grad_enabled(graph.mode.enabled and not self._opaque):
            fake = self.kernels.get("Meta") if self._is_functional else None
            if fake is not None and (result := observing.run_kernel(kernel, fake, args, kwargs)) is not NotImplemented:
                return result
            return kernel(*args, **kwargs)

    def _on_resolved(self, values: list[Any]) -> Any:
        """A kernel may read memory itself, so it gets copies of conjugate and negative views. Its writes go back."""
        copies = math_bits.resolved(values)
        result = self.evaluate(copies)
        for argument, given, copies_of in zip(self._schema.arguments, values, copies):
            for tensor, copy in zip(state.tensors_in([given]), state.tensors_in([copies_of])):
                if argument.is_write and copy is not tensor:
                    tensor.copy_(copy)
                    result = tensor if result is copy else result
        return result

    def split(self, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword-only ones, defaults included."""
        pairs = list(zip(self._schema.arguments, values))
        return tuple(value for each, value in pairs if not each.kwarg_only), {
            each.name: value for each, value in pairs if each.kwarg_only
        }

    def _mapped(self, batch: Batch, values: list[Any]) -> Any:
        args, kwargs = self.split(values)
        if self.batching is not None:
            return by_rule(self.batching, batch, args, **kwargs)
        if self._schema.is_mutable:
            raise RuntimeError(f"vmap: {self.name()} writes to its arguments, so it needs a rule from register_vmap")
        with state.changed(levels=batch.outer):
            return batch.samples(batch.one_by_one(self, args, kwargs))


def _step(operator: Operator, values: list[Any]) -> Any:
    """Records one step, whose inputs and outputs may be in lists."""
    args, _ = operator.split(values)
    leaves, structure = tree_flatten(args, lambda value: not (value is args or _holds_tensors(value)))
    if operator._step_class is None:
        name = f"GeneratedBackwardFor_{operator.namespace}_{operator._opname}_{operator._overloadname}"
        operator._step_class = type(name, (_Step,), {})
    returned: list[Any] = []
    outputs = operator._step_class.apply(*leaves, (operator, values, structure, returned))
    return returned[0].unflatten(outputs)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value)


class _Step(torch.autograd.Function):
    """Its last input describes the call. `returned` gets the structure of the outputs."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        operator, values, structure, returned = inputs[-1]
        output, flat = operator.evaluate(values), ctx.needs_input_grad
        if operator.setup_context is not None:
            args, kwargs = operator.split(values)
            ctx.needs_input_grad = structure.unflatten(flat[:-1])
            operator.setup_context(ctx, args, *([kwargs] if kwargs else ()), output)
            ctx.needs_input_grad = flat
        outputs, like_output = tree_flatten(output)
        returned.append(like_output)
        ctx._call = operator, structure, like_output
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        operator, structure, like_output = ctx._call
        if operator.backward is None:
            raise RuntimeError(f"Trying to backward through {operator} but no autograd formula was registered")
        given, flat = like_output.unflatten(gradients), ctx.needs_input_grad
        ctx.needs_input_grad = structure.unflatten(flat[:-1])
        try:
            found = operator.backward(ctx, *(given if isinstance(given, tuple) else (given,)))
        finally:
            ctx.needs_input_grad = flat
        parts = zip(found if isinstance(found, tuple) else (found,), structure.children())
        gathered = [
            each
            for part, like in parts
            for each in ([None] * like.num_leaves if part is None else like.flatten_up_to(part))
        ]
        return (*gathered, *[None] * (len(flat) - len(gathered)))
