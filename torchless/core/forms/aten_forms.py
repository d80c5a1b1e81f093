"""Shows a public form to modes and subclasses as ATen's one op, even if here it is made of several primitives.

That takes a call of which no derivative is wanted. Otherwise they see the primitives, which have the rules.
"""

from __future__ import annotations

import functools
from typing import Any

from torchless.core.dispatch import batching, operators, state
from torchless.core.dispatch.operators import COMPOSITE, OpOverload
from torchless.core.dispatch.primitive import show
from torchless.core.tensor import devices, math_bits, tracking

_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_OPERATORS |= {name: name for name in "add sub mul pow neg abs eq ne lt le gt ge".split()}
_SPECIAL_METHODS = {f"__{name}__": aten for name, aten in _OPERATORS.items()}
_SPECIAL_METHODS |= {f"__i{name}__": f"{aten}_" for name, aten in _OPERATORS.items()}
_SPECIAL_METHODS |= {"__radd__": "add", "__rmul__": "mul", "__rsub__": "rsub"}


@functools.cache
def _overloads(form: str) -> list[OpOverload]:
    owner, _, name = form.rpartition(".")
    prefix = f"{owner[6:]}_" if owner in ("torch.linalg", "torch.fft", "torch.special") else ""
    return [
        overload
        for overload in operators.aten_overloads(prefix + _SPECIAL_METHODS.get(name, name))
        if COMPOSITE not in overload.labels
        and not overload.is_view
        and overload.form != "-"
        and (overload._schema.arguments[0].name == "self" if owner == "Tensor" else overload.form == form)
    ]


def shown_whole(form: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The handler's result, or NotImplemented if the form's own code should run."""
    tensors = state.tensors_in((*args, *kwargs.values()))
    if not state.is_watched(tensors) or not (overloads := _overloads(form)):
        return NotImplemented
    if state.level_of(tensors) or batching.open_batches() or math_bits.found_in(tensors):
        return NotImplemented
    is_factory, named = any(each.name == "pin_memory" for each in overloads[0]._schema.arguments), dict(kwargs)
    if not is_factory and tracking(*tensors):
        return NotImplemented
    requires_grad = is_factory and named.pop("requires_grad", False)
    if is_factory:
        named.setdefault("pin_memory", False)
        if not tensors or named.get("device") is not None:
            named["device"] = devices.resolve(named.get("device"))
    if (found := operators.choose(overloads, args, named)) is None:
        return NotImplemented
    result = show(found[0], *found[1], tensors)
    return result.requires_grad_() if requires_grad else result
