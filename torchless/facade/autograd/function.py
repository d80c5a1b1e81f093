"""Ops whose backward the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar

from torch.autograd import _function_transforms
from torchless.core.autograd import graph, view_gradients
from torchless.core.autograd.forward import Dual
from torchless.core.autograd.graph import Saved
from torchless.core.dispatch import state
from torchless.core.dispatch.batching import Batch
from torchless.core.lazy.generating import filled
from torchless.core.tensor import Tensor, memory_formats
from torchless.core.tensor.layout import Layout


class FunctionCtx:
    """Passed from `forward` to `backward`. Users add attributes of any name, so the graph's node is another object."""

    needs_input_grad: tuple[bool, ...] = ()
    to_save: tuple[Tensor | None, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    saved_for_forward: tuple[Tensor | None, ...] = ()
    materialize_grads = True
    _node: weakref.ref[_FunctionNode] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.saved_for_forward = tensors

    def mark_dirty(self, *args: Tensor) -> None:
        self.dirty_tensors = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        self.non_differentiable = args

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._node is None:
            return self.to_save
        if (node := self._node()) is None or node.saved is None:
            raise graph.already_freed()
        return tuple(saved and saved.unpack_with_history(node) for saved in node.saved)


def _position(tensor: Tensor, among: Sequence[Any]) -> int | None:
    for position, other in enumerate(among):
        if other is tensor:
            return position
    return None


class _FunctionNode(graph.Node):
    takes_sparse = True

    def __init__(self, function: type[Function], ctx: FunctionCtx, edges: list[Any], outputs: Sequence[Any]) -> None:
        super().__init__(f"{function.__name__}Backward", edges, len(outputs))
        self.function, self.ctx = function, ctx
        self.layouts = [
            memory_formats.like(o._layout, o.dtype, o.device) if isinstance(o, Tensor) else None for o in outputs
        ]
        self.saved: list[Saved | None] | None = []
        ctx._node = weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        """In PyTorch, an output's `grad_fn` is the context itself."""
        return getattr(self.ctx, name)

    def apply(self, gradients: list[Tensor | None]) -> Sequence[Any]:
        if self.ctx.materialize_grads:
            gradients = [
                filled(0, layout) if gradient is None and layout else gradient
                for gradient, layout in zip(gradients, self.layouts)
            ]
        results = self.function.backward(self.ctx, *gradients)
        results = results if isinstance(results, tuple) else (results,)
        expected = len(self.edges)
        if len(results) < expected or any(extra is not None for extra in results[expected:]):
            raise RuntimeError(f"function {self.label} returned {len(results)} gradients, but has {expected} inputs")
        for position, (edge, result) in enumerate(zip(self.edges, results)):
            if edge is not None and result is not None:
                self._check(result, edge.layout, position)
        return results[:expected]

    def _check(self, gradient: Any, layout: Layout, position: int) -> None:
        if not isinstance(gradient, Tensor):
            raise TypeError(f"expected Variable or None (got {type(gradient).__name__})")
        if gradient._layout.shape == layout.shape:
            return
        sizes = zip(reversed(layout.shape), reversed(gradient.shape))
        if gradient.ndim < len(layout.shape) or any(size not in (1, given) for size, given in sizes):
            raise RuntimeError(
                f"Function {self.label} returned an invalid gradient at index {position} - got {list(gradient.shape)} "
                f"but expected shape compatible with {list(layout.shape)}"
            )

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def connect(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Make this node the origin of the outputs, and save what `forward` asked for."""
        ctx = self.ctx
        differentiable = [
            output
            if isinstance(output, Tensor)
            and output.dtype._kind in "fc"
            and _position(output, ctx.non_differentiable) is None
            else None
            for output in outputs
        ]
        if ctx.dirty_tensors and any(_position(tensor, outputs) is None for tensor in ctx.dirty_tensors):
            raise RuntimeError("Some elements marked as dirty during the forward method were not returned as output.")
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in ctx.to_save):
            raise TypeError("save_for_backward can only save variables")
        dirty = ctx.dirty_tensors
        unchanged_inputs = [item for item in inputs if _position(item, dirty) is None] if dirty else inputs
        self.saved = [
            None
            if tensor is None
            else Saved(
                tensor, _position(tensor, differentiable) if _position(tensor, unchanged_inputs) is None else None
            )
            for tensor in ctx.to_save
        ]
        results = [
            self._adopt(output, position, inputs) if differentiable[position] is not None else _untracked(output)
            for position, output in enumerate(outputs)
        ]
        ctx.to_save = ctx.dirty_tensors = ctx.non_differentiable = ()  # the outputs would keep their own node alive
        return results

    def _adopt(self, output: Tensor, position: int, inputs: Sequence[Any]) -> Tensor:
        result = output
        if _position(output, self.ctx.dirty_tensors) is not None:
            view_gradients.require_overwritable(output)
            if output._base is not None:
                graph.set_history(result := graph.alias(output), self, position)
                view_gradients.record_write(output, result)
                return output
        elif any(isinstance(item, Tensor) and item._storage is output._storage for item in inputs):
            result = graph.alias(output)
            self.borrowed_outputs |= {position}
        elif output._base is not None or output._history is not None:
            result = graph.alias(output)
        graph.set_history(result, self, position)
        return result


def _untracked(output: Any) -> Any:
    return graph.alias(output) if isinstance(output, Tensor) and graph.requires_grad(output) else output


def _has_all(forward: Any, args: tuple[Any, ...]) -> bool:
    """Whether these arguments leave no default to fill in, which takes `inspect` longer than a small op."""
    is_plain = type(forward) is FunctionType and not vars(forward) and not forward.__kwdefaults__
    return is_plain and len(args) >= forward.__code__.co_argcount


class Function:
    """Subclass it with static `forward` and `backward` methods, and optionally `setup_context`; then call `apply`."""

    generate_vmap_rule = False
    """Without a `vmap` method, `forward` and `backward` are mapped whatever this says."""
    vmap: ClassVar[Callable[..., Any] | None] = None

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("You must implement the forward function for custom autograd.Function.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("setup_context is not implemented.")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("You must implement the backward function for custom autograd.Function.")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        raise NotImplementedError("A custom autograd.Function needs a jvp method to be used with forward mode AD.")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        ctx, takes_ctx = FunctionCtx(), cls.setup_context is Function.setup_context
        if kwargs or not (takes_ctx or _has_all(cls.forward, args)):
            bound = inspect.signature(cls.forward).bind(*[ctx] * takes_ctx, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[takes_ctx:], bound.kwargs
        return _apply(cls, ctx, args, kwargs)


class InplaceFunction(Function):
    """An older base class, which adds nothing to `apply`."""


def _apply(cls: type[Function], ctx: FunctionCtx, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    level = state.level_of(state.tensors_in(args)) if state.active else None
    if isinstance(level, Dual):
        with state.changed(levels=level.outer):
            return _function_transforms.with_tangents(cls, ctx, level, args, _apply(cls, ctx, args, kwargs))

    def forward() -> Any:
        if cls.setup_context is Function.setup_context:
            return cls.forward(ctx, *args, **kwargs)
        cls.setup_context(ctx, args, result := cls.forward(*args, **kwargs))
        return result

    needed = [isinstance(arg, Tensor) and graph.requires_grad(arg) for arg in args]
    recorded = graph.tracking(*args) and (not isinstance(level, Batch) or level.records)
    edges = [graph.edge_to(arg) if recorded and own else None for arg, own in zip(args, needed)]
    if isinstance(level, Batch):
        ctx.needs_input_grad = tuple(
            any(map(graph.requires_grad, graph.layers(state.tensors_in([arg])))) for arg in args
        )
        result = _function_transforms.mapped(cls, ctx, level, args, forward, _OverBatch)
    else:
        ctx.needs_input_grad = tuple(needed)
        was_enabled = graph.mode.enabled
        try:  # a context manager would take as long as a small op
            graph.mode.enabled = False
            result = forward()
        finally:
            graph.mode.enabled = was_enabled
    ctx.needs_input_grad, outputs = tuple(needed), result if isinstance(result, tuple) else (result,)
    results = (
        _FunctionNode(cls, ctx, edges, outputs).connect(outputs, args) if recorded else list(map(_untracked, outputs))
    )
    return tuple(results) if isinstance(result, tuple) else results[0]


class _OverBatch(_function_transforms.OverBatch, Function):
    pass


def _second_derivative(gradient: Tensor) -> Tensor:
    raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a `backward` that cannot be recorded, so that differentiating its results is an error."""

    @functools.wraps(fn)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with graph.grad_enabled(False):
            results = fn(ctx, *gradients)
        rules = [(gradient, _second_derivative) for gradient in gradients]
        return tuple(
            graph.record(result.detach(), "Error", *rules) if isinstance(result, Tensor) else result
            for result in (results if isinstance(results, tuple) else (results,))
        )

    return backward
