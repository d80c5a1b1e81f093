"""Capturing a GPU's launches by hand, to replay them on the same tensors."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import _gpus
from torchless.core.lazy import observing
from torchless.errors import UnsupportedError

if TYPE_CHECKING:
    from torchless.capture.static_graph import Capture, StaticGraph

_pool_ids = itertools.count(1)
_captures: set[Any] = set()  # those under way


def graph_pool_handle() -> tuple[int, int]:
    """All graphs take their large temporaries from the device's one pool, so they always share memory."""
    return 0, next(_pool_ids)


def is_current_stream_capturing() -> bool:
    return observing.current() in _captures


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        if not _gpus.is_available():
            raise RuntimeError("A CUDAGraph needs a GPU, and torchless found none. `torchless doctor` says why")
        self._capture: Capture | None = None
        self._graph: StaticGraph | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """Only the calling thread's work is captured, whatever the `capture_error_mode`."""
        from torchless.capture.static_graph import Capture

        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"capture_error_mode must be global, thread_local or relaxed, not {capture_error_mode}")
        if self._graph is not None:
            raise RuntimeError("This CUDAGraph holds a capture already. Call reset() first, or make another")
        observing.refuse("begins to capture a CUDA graph")
        self._pool, self._capture = pool or graph_pool_handle(), Capture()
        _captures.add(self._capture)

    def capture_end(self) -> None:
        is_current = self._capture is observing.current()
        if (capture := self._capture) is None or not is_current:
            raise RuntimeError("capture_end() must follow capture_begin(), in the same thread")
        self._capture = None
        _captures.remove(capture)
        self._graph = capture.finish()

    def _captured(self, method: str) -> "StaticGraph":
        if self._graph is None:
            raise RuntimeError(f"CUDAGraph.{method}() needs a capture that has succeeded")
        return self._graph

    def instantiate(self) -> None:
        self._captured("instantiate")

    def replay(self) -> None:
        self._captured("replay").replay()

    def reset(self) -> None:
        self._graph = None

    def pool(self) -> Any:
        self._captured("pool")
        return self._pool

    def raw_cuda_graph(self, *path: Any) -> Any:
        raise UnsupportedError("A CUDAGraph is torchless's own list of launches, with no driver's graph to show")

    raw_cuda_graph_exec = enable_debug_mode = debug_dump = raw_cuda_graph


class graph:
    def __init__(
        self, cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, capture_error_mode: str = "global"
    ) -> None:
        self.cuda_graph, self.pool, self.capture_error_mode = cuda_graph, pool, capture_error_mode
        self._selecting = torch.cuda.stream(stream)

    def __enter__(self) -> None:
        _gpus.synchronize()
        self._selecting.__enter__()
        self.cuda_graph.capture_begin(self.pool, self.capture_error_mode)

    def __exit__(self, kind: Any, *exception: object) -> None:
        try:
            self.cuda_graph.capture_end()
        except RuntimeError:
            if kind is None:  # otherwise the first error says more
                raise
        finally:
            self._selecting.__exit__(kind, *exception)


def make_graphed_callables(
    callables: Any, sample_args: Any, num_warmup_iters: int = 3, allow_unused_input: bool = False, pool: Any = None
) -> Any:
    """Each is compiled and warmed up, forward and backward. A module's `forward` is replaced in place."""
    if not isinstance(callables, tuple):
        return make_graphed_callables((callables,), (sample_args,), num_warmup_iters, allow_unused_input, pool)[0]
    warm_up = functools.partial(_warmed_up, count=num_warmup_iters, allow_unused=allow_unused_input)
    return tuple(warm_up(target, args) for target, args in zip(callables, sample_args, strict=True))


def _warmed_up(target: Callable[..., Any], args: Any, count: int, allow_unused: bool) -> Any:
    from torch.utils._pytree import tree_leaves

    is_module, inputs = isinstance(target, torch.nn.Module), tree_leaves(args)
    if not all(isinstance(each, torch.Tensor) for each in inputs):
        raise AssertionError("The sample_args of make_graphed_callables may hold only tensors")
    compiled = torch.compile(target.forward if is_module else target, mode="reduce-overhead")  # type: ignore[attr-defined]
    inputs = [each for each in (*inputs, *(target.parameters() if is_module else ())) if each.requires_grad]  # type: ignore[attr-defined]
    for _ in range(count):
        outputs = [
            each for each in tree_leaves(compiled(*args)) if isinstance(each, torch.Tensor) and each.requires_grad
        ]
        if outputs:
            torch.autograd.grad(outputs, inputs, list(map(torch.zeros_like, outputs)), allow_unused=allow_unused)
    if not is_module:
        return compiled
    target.forward = compiled  # type: ignore[attr-defined]
    return target
