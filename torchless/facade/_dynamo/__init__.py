"""The names under `torch._dynamo` that libraries use."""

from typing import Any

from torch._dynamo import _recompiles, config
from torch._dynamo.eval_frame import OptimizedModule
from torch.compiler import (
    _refuse,
    allow_in_graph,
    assume_constant_result,
    compile,
    disable,
    is_compiling,
    list_backends,
    nested_compile_region,
    reset,
)


def mark_dynamic(t: Any, index: Any = None, **hints: Any) -> None:
    """Sizes and addresses are always arguments of a kernel, so a mark only spares it `error_on_recompile`."""
    _recompiles.has_marks = True


def mark_static(t: Any, index: Any = None) -> None: ...


def mark_static_address(t: Any, guard: bool = False) -> None: ...


def graph_break(msg: str = "") -> None:
    _refuse("calls graph_break" + (f": {msg}" if msg else ""))


def optimize(backend: Any = "inductor", *, nopython: bool = False, **options: Any) -> Any:
    """`torch.compile`'s older spelling."""
    return compile(backend=backend, fullgraph=nopython, **options)


maybe_mark_dynamic = mark_unbacked = mark_dynamic
dont_skip_tracing = nested_compile_region  # a recording sees every op, however a tracer would have reached it
nonstrict_trace = allow_in_graph
