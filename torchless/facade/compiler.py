"""`torch.compile` and its controls. Nothing is traced, so hints meant for a tracer change nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function")


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
) -> Any:
    """Wrap a function or a module. Its Python runs on every call, so there is no graph to break."""
    from torch._dynamo.eval_frame import CompileContext

    context = CompileContext(backend, mode, options)
    wrap = allow_in_graph if disable else context
    return wrap if model is None else wrap(model)


def allow_in_graph(fn: Function) -> Function:
    return fn


assume_constant_result = allow_in_graph


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    return allow_in_graph if fn is None else fn


def is_compiling() -> bool:
    """Libraries ask this to avoid code that a tracer cannot follow."""
    return False


is_dynamo_compiling = is_exporting = is_compiling


def reset() -> None:
    """Kernels are keyed by all that they depend on, so none can go stale."""


def cudagraph_mark_step_begin() -> None:
    """No later call overwrites a result, so steps need no marks."""


def list_backends(exclude_tags: Any = ("debug", "experimental")) -> list[str]:
    return ["cudagraphs", "inductor", *(() if exclude_tags else ("aot_eager", "eager"))]


class set_stance:
    """A call, a context manager or a decorator. Every stance gives the same results here."""

    def __init__(
        self, stance: str = "default", *, skip_guard_eval_unsafe: bool = False, force_backend: Any = None
    ) -> None:
        self.stance = stance

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None: ...

    __call__ = staticmethod(allow_in_graph)
