"""New tensors whose values follow from numbers and positions alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start
from torchless.core.lazy.observing import is_taping, observers
from torchless.core.tensor import Tensor, allocated, deferred, devices, dtypes
from torchless.core.tensor.layout import Layout, packed
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import Number, Pending, Step, conversion_step
from torchless.engine.runtime.device import Launch

_FILLED_AT_ONCE = 1 << 12  # values


def _integer(number: Any) -> int:
    """As a signed 64-bit argument, which also carries the upper half of uint64."""
    whole = int(number)
    if -(1 << 63) <= whole < 1 << 63:
        return whole
    if not 0 <= whole < 1 << 64:
        raise OverflowError("int too big to convert")
    return whole - (1 << 64)


NUMBER_TYPES: dict[str, Callable[[Any], Any]] = {"b": bool, "i": _integer, "f": float, "c": complex}


def number_for(value: Any, dtype: dtypes.dtype) -> Number:
    """As a kernel takes it, to store it in that dtype."""
    carrier = dtypes.opmath(dtype)
    value = value.real if isinstance(value, complex) and not carrier.is_complex else value
    return tuple.__new__(Number, (NUMBER_TYPES[carrier._kind](value), carrier))


def filled(value: Any, layout: Layout) -> Tensor:
    """A new dense tensor that holds one number. Unless it is small, it takes no memory until it is written or read
    whole.
    """
    step, plan, convert = filling(layout)
    if plan is None or (observers and is_taping()) or isinstance(value, complex):
        return generated(layout, step, number_for(value, layout.dtype))
    start(plan, result := allocated(layout), convert(value))
    return result


@shape_cache
def filling(layout: Layout) -> tuple[Step, Launch | None, Callable[[Any], Any]]:
    """The step, a plan if running it at once costs less than deferring it, and what converts that plan's number."""
    carrier = dtypes.opmath(layout.dtype)
    step = conversion_step(carrier, layout.dtype)
    is_small = _is_small(layout) and not carrier.is_complex
    return step, fusion.generating_plan(step, layout, carrier) if is_small else None, NUMBER_TYPES[carrier._kind]


def positions(count: int, device: devices.device) -> Tensor:
    """0, 1, 2 ... as int64. Like `filled`, it costs nothing inside another kernel."""
    layout = packed((count,), dtypes.int64, device)
    return generated(layout, conversion_step(dtypes.int64, dtypes.int64), (None, layout, 0))


def generated(layout: Layout, step: Step, *sources: Any) -> Tensor:
    """A new tensor whose `step` is pending, unless computing it at once costs the CPU less."""
    pending = Pending(step, layout, [*sources])
    if _is_small(layout) and not (observers and is_taping()) and (result := fusion.from_numbers(pending)) is not None:
        return result
    result = deferred(layout)
    if layout.backend is not None and layout.numel:
        fusion.defer(result._storage, pending)
    return result


def _is_small(layout: Layout) -> bool:
    return layout.device is devices.CPU and 0 < layout.numel <= _FILLED_AT_ONCE
