"""Trades time for memory: a function's intermediate tensors are dropped, and computed again during backward."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils._selective_checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    create_selective_checkpoint_contexts,
)
from torchless.core.autograd.graph import Saved
from torchless.core.autograd.nodes import Node
from torchless.core.autograd.versions import version_of
from torchless.core.dispatch import batching
from torchless.core.dispatch.state import changed, thread
from torchless.core.tensor import thread_state

__all__ = [
    "CheckpointError",
    "CheckpointPolicy",
    "SelectiveCheckpointContext",
    "checkpoint",
    "checkpoint_sequential",
    "create_selective_checkpoint_contexts",
]


class CheckpointError(RuntimeError):
    """The function did something else when it ran again."""


def _gpus_of(arguments: Any) -> list[int]:
    return sorted(
        {leaf.device.index or 0 for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.is_cuda}
    )


def get_device_states(*args: Any) -> tuple[list[int], list[Tensor]]:
    """The GPUs that some tensors are on, and their random states."""
    gpus = _gpus_of(args)
    return gpus, [torch.cuda.get_rng_state(gpu) for gpu in gpus]


def set_device_states(devices: Sequence[int], states: Sequence[Tensor], *, device_type: str | None = None) -> None:
    for gpu, state in zip(devices, states) if device_type != "meta" else ():
        getattr(torch, device_type or "cuda").set_rng_state(state, gpu)


class _Circumstances:
    """The random state, autocast and dispatch modes of a first run."""

    def __init__(self, arguments: Any, preserve_rng_state: bool) -> None:
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]
        gpus = _gpus_of(arguments)
        generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
        self._random = [(generator, generator.get_state()) for generator in generators if preserve_rng_state]
        self._had_modes = len(thread.modes) > thread.late_modes

    def again(self, function: Callable[..., Any], *args: Any) -> Any:
        states = [generator.get_state() for generator, _ in self._random]
        # Under a mode, layers save the tensors that ATen's backward ops take, and otherwise those that ours do.
        late_modes = changed(late_modes=0 if self._had_modes else len(thread.modes))
        any_mode = BaseTorchDispatchMode() if self._had_modes and not thread.modes else contextlib.nullcontext()
        try:
            for generator, state in self._random:
                generator.set_state(state)
            on_cpu, on_gpu = self._autocast
            with torch.autocast(*on_cpu), torch.autocast(*on_gpu), late_modes, any_mode, torch.enable_grad():
                return function(*args)
        finally:
            for (generator, _), state in zip(self._random, states):
                generator.set_state(state)


def detach_variable(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs)


def check_backward_validity(inputs: Iterable[Any]) -> None:
    if not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        warnings.warn("None of the inputs have requires_grad=True. Gradients will be None", stacklevel=7)


class CheckpointFunction(torch.autograd.Function):
    """The reentrant kind: one node, whose backward runs the function and then a backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, run_function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        check_backward_validity(args)
        ctx.run_function, ctx.circumstances = run_function, _Circumstances(args, preserve_rng_state)
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        return run_function(*args)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if thread_state.mode.passes[-1].targets is not None:
            raise RuntimeError(
                "A reentrant checkpoint cannot give the gradients of chosen inputs, as grad() and "
                "backward(inputs=...) ask. Use use_reentrant=False."
            )
        inputs = detach_variable(
            [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others)]
        )
        outputs = ctx.circumstances.again(ctx.run_function, *inputs)
        pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), gradients)
        live = [(output, gradient) for output, gradient in pairs if isinstance(output, Tensor) and output.requires_grad]
        if not live:
            raise RuntimeError("No output of the checkpointed function requires a gradient: call it directly")
        torch.autograd.backward(*zip(*live))
        return None, None, *(x.grad if isinstance(x, Tensor) else None for x in inputs)


class _Slot:
    """Stands in the graph for one saved tensor, and holds it between the second run and its use."""

    def __init__(self, tensor: Tensor) -> None:
        self.description = _describe(tensor)
        self.tensor: Tensor | None = None
        self.version: int | None = 0


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _hooks(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> Any:
    return thread_state.changed(saved_hooks=thread_state.CheckpointHooks((pack, unpack)))


class _Filled(Exception):
    """Ends a second run once it has made the last tensor that backward needs."""


class _Recomputation:
    """The other kind: the graph is recorded as usual, but with empty slots in place of its saved tensors."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        context: Any,
        preserve_rng_state: bool,
        early_stop: bool,
        compares: bool,
    ) -> None:
        self._compares, self._early_stop = compares, early_stop
        self._circumstances = _Circumstances(args, preserve_rng_state)
        # All that is the program's own. A replay makes this again, and copies the rest.
        self._call = function, [None if isinstance(arg, Tensor) else arg for arg in args], kwargs, context
        with changed(levels=(), modes=()):  # as saved tensors, so that outer hooks and the version check apply
            self._inputs = [Saved(arg) if isinstance(arg, Tensor) else None for arg in args]
        self._slots: list[weakref.ref[_Slot]] = []

    def pack(self, tensor: Tensor) -> _Slot:
        self._slots.append(weakref.ref(slot := _Slot(tensor)))
        return slot

    def unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._run_again()
        tensor, slot.tensor = slot.tensor, None
        if tensor is None:
            raise CheckpointError("torch.utils.checkpoint: fewer tensors were saved during recomputation than at first")
        if version_of(tensor) != slot.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        return tensor

    def _run_again(self) -> None:
        remaining = self._slots[::-1]

        def fill(tensor: Tensor) -> Tensor:
            if not remaining:
                raise CheckpointError(
                    "torch.utils.checkpoint: more tensors were saved during recomputation than at first"
                )
            if (slot := remaining.pop()()) is not None:
                if self._compares and _describe(tensor) != slot.description:
                    raise CheckpointError(
                        f"torch.utils.checkpoint: {slot.description} was recomputed as {_describe(tensor)}"
                    )
                slot.tensor, slot.version = tensor, version_of(tensor)
            if self._early_stop and not remaining:
                raise _Filled
            return tensor

        function, others, kwargs, context = self._call
        owner = Node("CheckpointBackward", ())
        args = [
            other if saved is None else saved.unpack_with_history(owner) for saved, other in zip(self._inputs, others)
        ]

        def run() -> None:
            with context, _hooks(fill, lambda tensor: tensor):
                function(*args, **kwargs)

        try:  # noqa: SIM105  (a replay can tell which errors a handler catches, and not which `suppress` does)
            self._circumstances.again(run)
        except _Filled:
            pass


def noop_context_fn() -> tuple[Any, Any]:
    return contextlib.nullcontext(), contextlib.nullcontext()


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], tuple[Any, Any]] = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`debug` adds no trace of ops to the error for two runs that differ."""
    if use_reentrant is None:
        warnings.warn("torch.utils.checkpoint: the use_reentrant parameter should be passed explicitly.", stacklevel=2)
    if use_reentrant is None or use_reentrant:
        if kwargs or debug or context_fn is not noop_context_fn:
            raise ValueError("Keyword arguments, context_fn and debug are only supported when use_reentrant=False.")
        return CheckpointFunction.apply(function, preserve_rng_state, *args)
    if debug and context_fn is not noop_context_fn:
        raise ValueError("debug=True cannot be combined with a context_fn")
    if determinism_check not in ("default", "none"):
        raise ValueError(f"determinism_check should be 'default' or 'none', not {determinism_check!r}")
    if batching.open_batches():  # samples mean nothing once vmap has returned, so backward could not run them again
        return function(*args, **kwargs)
    first_context, second_context = context_fn()
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    compares = determinism_check == "default"
    recomputation = _Recomputation(function, args, kwargs, second_context, preserve_rng_state, early_stop, compares)
    with _hooks(recomputation.pack, recomputation.unpack), first_context:
        return function(*args, **kwargs)


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Runs the functions one after another, with a checkpoint around every segment but the last."""
    if unknown := kwargs.keys() - {"preserve_rng_state"}:
        raise ValueError(f"Unexpected keyword arguments: {', '.join(sorted(unknown))}")
    functions = list(functions)
    length = len(functions) // segments

    def run(start: int, end: int | None, value: Any) -> Any:
        for function in functions[start:end]:
            value = function(value)
        return value

    for start in range(0, length * (segments - 1), length):
        input = checkpoint(run, start, start + length, input, use_reentrant=use_reentrant, **kwargs)
    return run(length * (segments - 1), None, input)
