"""The state of autocast, and the interceptor that casts the arguments of each op as its traits say."""

import functools
import threading
from typing import Any

from torchless.core.dispatch.operators import OpOverload
from torchless.core.dispatch.traits import Traits, traits_of
from torchless.core.forms import registry
from torchless.core.forms.registry import AUGMENTED, OPS
from torchless.core.tensor import Tensor, dtypes


class _State(threading.local):
    def __init__(self) -> None:
        self.enabled: set[str] = set()
        self.dtypes = {"cpu": dtypes.bfloat16, **dict.fromkeys(("cuda", "mps", "xpu"), dtypes.float16)}
        self.outer: list[tuple[dtypes.dtype, bool, bool]] = []  # what each open region replaced
        self.cache_enabled = True
        self.is_intercepting = False  # while any device is enabled


state = _State()


@functools.cache
def _traits(function: Any) -> Traits:
    """Of a public form or an overload in `torch.ops`. Those that write in place are never cast."""
    form = OPS.get(function.form) if isinstance(function, OpOverload) else function
    name = getattr(form, "__name__", "_")
    in_place = name in AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    return traits_of(None if in_place else getattr(form, "implementation", None))


def _is_eligible(value: Any, device_type: str) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype.is_floating_point
        and value.dtype is not dtypes.float64
        and value.device.type == device_type
    )


def cast(value: Any, device_type: str, dtype: dtypes.dtype) -> Any:
    """Converts the eligible tensors in a value, or in its lists, tuples and dictionaries."""
    if type(value) in (list, tuple):
        return type(value)([cast(item, device_type, dtype) for item in value])
    if type(value) is dict:
        return {key: cast(item, device_type, dtype) for key, item in value.items()}
    return value.to(dtype) if _is_eligible(value, device_type) else value


def _dtypes_in(arguments: tuple[Any, ...], device_type: str) -> set[dtypes.dtype]:
    values = [item for each in arguments for item in (each if type(each) in (list, tuple) else [each])]
    return {value.dtype for value in values if _is_eligible(value, device_type)}


def intercept(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stated = _traits(function)
    for device_type in state.enabled:
        policy = stated.cpu_cast if device_type == "cpu" else stated.gpu_cast
        if policy is None or kwargs.get("out") is not None or kwargs.get("dtype") is not None:
            continue
        if device_type == "cpu" and stated.casts_on_cpu_if and not stated.casts_on_cpu_if(*args, **kwargs):
            continue
        present = _dtypes_in((*args, *kwargs.values()), device_type) if policy in ("unsafe", "widest") else ()
        if policy == "unsafe" and present:
            raise RuntimeError(f"{function.op_name} is unsafe to autocast. Use its form that takes logits.")
        wide = policy == "float32" or (policy == "widest" and dtypes.float32 in present)
        dtype = dtypes.float32 if wide else state.dtypes[device_type]
        args, kwargs = cast(args, device_type, dtype), kwargs and cast(kwargs, device_type, dtype)
    # The op may run a program's own kernel or hook, whose regions must not close the interception that it is under.
    outer, state.is_intercepting = state.is_intercepting, False
    try:
        return function(*args, **kwargs)
    finally:
        _stop_intercepting()
        state.is_intercepting = outer


def _stop_intercepting() -> None:
    if state.is_intercepting:
        registry.stop_intercepting(intercept)
        state.is_intercepting = False


def follow_switches() -> None:
    """Intercepts ops if autocast is on for any device, and otherwise not."""
    if not state.enabled:
        _stop_intercepting()
    elif not state.is_intercepting:
        registry.start_intercepting(intercept)
        state.is_intercepting = True
