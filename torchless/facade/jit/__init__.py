"""TorchScript's ways to run a model in this process. Scripted code runs as the Python that it is, as it does under
`PYTORCH_JIT=0`, and traced code is compiled.
"""

import contextlib
from typing import Any, Final, TypeVar

from torch.compiler import allow_in_graph as _unchanged
from torch.compiler import is_exporting as _never
from torch.jit import annotations
from torch.jit._trace import ScriptFunction, ScriptModule, freeze, optimize_for_inference, trace, trace_module

Value = TypeVar("Value")

is_tracing = is_scripting = _never
export = unused = interface = script_if_tracing = _script_if_tracing = script_method = _unchanged
_overload_method = _overload = _unchanged  # the last definition replaces these


def script(
    obj: Value, optimize: Any = None, _frames_up: int = 0, _rcb: Any = None, example_inputs: Any = None
) -> Value:
    return obj


def ignore(drop: Any = False, **options: Any) -> Any:
    return drop if callable(drop) else _unchanged


def annotate(the_type: Any, the_value: Value) -> Value:
    return the_value


def __getattr__(name: str) -> Any:
    if name != "isinstance":  # which would shadow the builtin in this module
        raise AttributeError(name)
    return annotations._fits


class TracerWarning(Warning):
    """Scripts filter it."""


def optimized_execution(should_optimize: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def enable_onednn_fusion(enabled: bool) -> None:
    """Like `optimized_execution`, it chooses how TorchScript is optimised."""
