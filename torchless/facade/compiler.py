"""`torch.compile` and its controls. The code that records and replays loads on first use."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torchless.core.lazy import observing
from torchless.engine import compiled as _compiled
from torchless.engine import signals
from torchless.engine.backends.cpu.cpu_device import optimiser as _optimiser
from torchless.engine.runtime import cache as _cache

Function = TypeVar("Function")

_OWN_BACKENDS = ("cudagraphs", "inductor")
_EAGER_BACKENDS = ("aot_eager", "aot_eager_decomp_partition", "eager")
_STANCES = ("default", "force_eager", "eager_on_recompile", "fail_on_recompile", "eager_then_compile")


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    shapes_spec: Any = None,
) -> Any:
    """Wrap a function or a module. Calls that come again are replayed, where that cannot be observed."""
    with signals.held():
        from torch._dynamo.eval_frame import CompileContext

    context = CompileContext("inductor" if backend is None else backend, mode, options, dynamic)
    wrap = allow_in_graph if disable else context
    return wrap if model is None else wrap(model)


def _refuse(reason: str) -> None:
    """The Python has to run. A CUDA graph pays no heed to that."""
    if observing.observers and not torch.cuda.is_current_stream_capturing():
        observing.refuse(reason)


def allow_in_graph(fn: Function) -> Function:
    return fn


assume_constant_result = allow_in_graph


def nested_compile_region(fn: Any = None, **options: Any) -> Any:
    return allow_in_graph if fn is None else fn


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """The function runs as it would outside a compiled call."""
    if fn is None:
        return functools.partial(disable, recursive=recursive)
    if not recursive or not inspect.isroutine(fn) or isinstance(fn, staticmethod | classmethod):
        return fn

    @functools.wraps(fn)
    def eager(*args: Any, **kwargs: Any) -> Any:
        _refuse("calls a function under torch.compiler.disable" + (f": {reason}" if reason else ""))
        return _compiled.call(_compiled.EAGER, _compiled.with_module_caller, (None, fn, args, kwargs), {})

    return eager


def is_compiling() -> bool:
    """True throughout a compiled call. Libraries then take the paths that read nothing back."""
    return _compiled.thread.is_compiling


is_dynamo_compiling = is_compiling


def is_exporting() -> bool:
    return False


def reset() -> None:
    """Forget all recordings. Kernels are keyed by all that they depend on, and stay."""
    from torchless.capture import sites

    sites.reset()


@dataclasses.dataclass
class CacheInfo:
    inductor_artifacts: list[str]  # the names of entries in the kernel cache

    def empty(self) -> bool:
        return not self.inductor_artifacts


def save_cache_artifacts() -> tuple[bytes, CacheInfo] | None:
    """The kernels that this process has used."""
    _optimiser.finish()
    archive, names = _cache.exported()
    return (archive, CacheInfo(names)) if names else None


def load_cache_artifacts(serialized_artifacts: bytes) -> CacheInfo | None:
    """They are machine code, so take them only from a source that you trust."""
    return CacheInfo(_cache.imported(serialized_artifacts))


def cudagraph_mark_step_begin() -> None:
    """No later call overwrites a result, so steps need no marks."""


def list_backends(exclude_tags: Any = ("debug", "experimental")) -> list[str]:
    return sorted(_OWN_BACKENDS + (() if "debug" in (exclude_tags or ()) else _EAGER_BACKENDS))


class set_stance(contextlib.ContextDecorator):
    """A call, a context manager or a decorator."""

    current = "default"

    def __init__(
        self, stance: str = "default", *, skip_guard_eval_unsafe: bool = False, force_backend: Any = None
    ) -> None:
        if stance not in (*_STANCES, "aot_eager_then_compile"):
            raise RuntimeError(f"invalid torch.compile stance '{stance}'")
        self._stance = "force_eager" if force_backend in _EAGER_BACKENDS else stance
        self._outer, set_stance.current = set_stance.current, self._stance

    def __enter__(self) -> None:
        set_stance.current = self._stance

    def __exit__(self, *exception: object) -> None:
        set_stance.current = self._outer

    def __call__(self, function: Any) -> Any:
        self.__exit__()  # a decorator takes effect only in its function
        return super().__call__(function)
