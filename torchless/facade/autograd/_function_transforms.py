"""A custom `Function` under `jvp` and `vmap`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchless.core.autograd import graph
from torchless.core.autograd.forward import Dual
from torchless.core.dispatch import state
from torchless.core.dispatch.batching import Batch
from torchless.core.tensor import Tensor


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


def _several(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _holding(ctx: Any, saved: Sequence[Any]) -> Any:
    """A copy of a context, with these as its `saved_tensors`."""
    twin = copy.copy(ctx)
    twin._node, twin.to_save = None, tuple(saved)
    return twin


def with_tangents(cls: Any, ctx: Any, level: Dual, args: Sequence[Any], result: Any) -> Any:
    """Call it with the level out of sight."""

    def tangent_of(arg: Any) -> Tensor | None:
        tangent, is_inexact = level.tangent_of(arg), isinstance(arg, Tensor) and arg.dtype._kind in "fc"
        return arg.new_zeros(arg.shape) if tangent is None and is_inexact and ctx.materialize_grads else tangent

    tangents = _several(cls.jvp(_holding(ctx, ctx.saved_for_forward), *map(tangent_of, args)))
    outputs, inputs = list(_several(result)), state.tensors_in(args)
    if len(tangents) != len(outputs):
        raise RuntimeError(f"{cls.__name__}.jvp returned {len(tangents)} tangents for {len(outputs)} outputs")
    for at, (output, tangent) in enumerate(zip(outputs, tangents)):
        if isinstance(output, Tensor):
            if any(graph.tangents(output) is graph.tangents(input) for input in inputs):  # it handed an input on
                outputs[at] = output = output.view_as(output)
            output._base = None
            level.set_tangent(output, tangent)
    ctx.saved_for_forward = ()
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def by_rule(rule: Callable[..., Any], batch: Batch, args: Sequence[Any], **kwargs: Any) -> Any:
    """Follows a user's `rule(info, in_dims, *wholes)`, which returns the outputs and where their batches are."""
    from torch.utils._pytree import tree_map  # kept out of `import torch`

    def sample(output: Any, dim: int | None) -> Any:
        return output if dim is None or not isinstance(output, Tensor) else batch.sample(output.movedim(dim, 0))

    in_dims = tree_map(lambda arg: 0 if batch.owns(arg) else None, tuple(args))
    with state.changed(levels=batch.outer):
        result, dims = rule(
            VmapInfo(batch.size, batch.randomness), in_dims, *tree_map(batch.whole_or_shared, args), **kwargs
        )
        if not isinstance(result, tuple | list):
            return sample(result, dims)
        return type(result)(map(sample, result, dims if isinstance(dims, tuple | list) else [dims] * len(result)))


class _Call(NamedTuple):
    function: Any
    ctx: Any
    batch: Batch
    forward: Callable[[], Any]
    mapped: list[bool]  # for each argument


def mapped(cls: Any, ctx: Any, batch: Batch, args: Sequence[Any], forward: Callable[[], Any], over_batch: Any) -> Any:
    """The function's samples, with its step in the history of their batch."""
    if cls.vmap is not None:
        result = by_rule(cls.vmap, batch, args)
        with graph.grad_enabled(False):
            cls.setup_context(ctx, args, result)
        return result
    call = _Call(cls, ctx, batch, forward, list(map(batch.owns, args)))
    with state.changed(levels=batch.outer):
        result = batch.samples(over_batch.apply(call, *map(batch.whole_or_shared, args)))
    # The context names the outputs as `forward` made them.
    renewed = dict(zip(map(id, vars(ctx).pop("_outputs")), _several(result)))
    for name in ("to_save", "saved_for_forward", "non_differentiable", "dirty_tensors"):
        setattr(
            ctx,
            name,
            tuple(renewed.get(id(each), each) if _is_new(each, args) else each for each in getattr(ctx, name)),
        )
    return result


def _is_new(tensor: Any, args: Sequence[Any]) -> bool:
    return not any(tensor is arg for arg in args)


def _wholes(batch: Batch, values: Sequence[Any]) -> list[Any]:
    return [batch.whole(value) if isinstance(value, Tensor) else value for value in values]


def _samples(batch: Batch, values: Sequence[Any], are_mapped: Sequence[bool]) -> list[Any]:
    return [batch.sample(value) if own and value is not None else value for value, own in zip(values, are_mapped)]


class OverBatch:
    """The methods of a function on whole batches, which maps another one's."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *wholes: Any) -> Any:
        batch, inner = call.batch, call.ctx
        with state.changed(levels=tuple(level for level in batch.visible if isinstance(level, Batch))):
            inner._outputs = _several(result := call.forward())
        outputs = _wholes(batch, inner._outputs)
        ctx.call, ctx.materialize_grads = call._replace(ctx=copy.copy(inner), forward=None), inner.materialize_grads  # type: ignore[arg-type]
        ctx.are_mapped = list(map(batch.owns, inner.to_save)), list(map(batch.owns, inner.saved_for_forward))
        ctx.save_for_backward(*map(batch.whole_or_shared, inner.to_save))
        ctx.save_for_forward(*map(batch.whole_or_shared, inner.saved_for_forward))
        ctx.mark_dirty(*map(batch.whole_or_shared, inner.dirty_tensors))
        ctx.mark_non_differentiable(
            *[whole for whole, own in zip(outputs, inner._outputs) if not _is_new(own, inner.non_differentiable)]
        )
        ctx.call.ctx.to_save = ctx.call.ctx.saved_for_forward = ctx.call.ctx._outputs = ()
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        with ctx.call.batch as batch:  # again, since the context may hold samples of it
            inner = _holding(ctx.call.ctx, _samples(batch, saved, ctx.are_mapped[0]))
            inner.needs_input_grad = ctx.needs_input_grad[1:]
            found = ctx.call.function.backward(inner, *_samples(batch, gradients, [True] * len(gradients)))
        return None, *_wholes(batch, _several(found))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        with Batch(ctx.call.batch.size, ctx.call.batch.randomness) as batch:
            inner = _holding(ctx.call.ctx, _samples(batch, ctx.saved_tensors, ctx.are_mapped[1]))
            found = ctx.call.function.jvp(inner, *_samples(batch, tangents, ctx.call.mapped))
        return tuple(_wholes(batch, _several(found)))
