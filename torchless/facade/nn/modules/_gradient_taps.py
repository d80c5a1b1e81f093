"""Full backward hooks: identity operations around a module, whose backward steps show its gradients to the hooks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules._hooks import Hook

Gradients = tuple[Tensor | None, ...]


class BackwardHookFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[Gradients], Gradients], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        return None, *ctx.on_backward(gradients)


def _tap(values: tuple[Any, ...], observe: Callable[[Gradients], Gradients]) -> tuple[Any, ...] | None:
    """`values` with gradients routed through `observe`, which sees one per value. None if no gradient can flow."""
    places = [i for i, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad]
    if not places or not torch.is_grad_enabled():
        return None
    count = len(values)

    def on_backward(gradients: Gradients) -> Gradients:
        by_place = dict(zip(places, gradients, strict=True))
        observed = observe(tuple(by_place.get(i) for i in range(count)))
        return tuple(observed[i] for i in places)

    tapped = dict(zip(places, BackwardHookFunction.apply(on_backward, *(values[i] for i in places)), strict=True))
    return tuple(tapped.get(i, value) for i, value in enumerate(values))


class GradientTaps:
    """The backward hooks of one call of a module."""

    def __init__(self, module: torch.nn.Module, pre_hooks: list[Hook], hooks: list[Hook]) -> None:
        self.module, self.pre_hooks, self.hooks = module, pre_hooks, hooks
        self.output_gradients: Gradients | None = None
        self.untapped_inputs: Gradients | None = None

    def tap_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tap(args, self._on_input_gradients)
        if tapped is None:
            self.untapped_inputs = (None,) * len(args)
        return tapped or args

    def tap_outputs(self, result: Any) -> Any:
        if not isinstance(result, Tensor | tuple):
            warnings.warn(
                f"Backward hooks need a Tensor or a tuple of them as output, got {type(result)}", stacklevel=4
            )
            return result
        tapped = _tap(result if isinstance(result, tuple) else (result,), self._on_output_gradients)
        if tapped is None:
            return result
        if isinstance(result, Tensor):
            return tapped[0]
        return tapped if type(result) is tuple else type(result)(*tapped)

    def _on_output_gradients(self, gradients: Gradients) -> Gradients:
        self.output_gradients = gradients = self._run(self.pre_hooks, gradients)
        if self.untapped_inputs is not None:  # no later step will reach the hooks
            self._on_input_gradients(self.untapped_inputs)
        return gradients

    def _on_input_gradients(self, gradients: Gradients) -> Gradients:
        output_gradients, self.output_gradients = self.output_gradients, None
        return gradients if output_gradients is None else self._run(self.hooks, gradients, output_gradients)

    def _run(self, hooks: list[Hook], gradients: Gradients, *extra: Gradients) -> Gradients:
        for hook in hooks:
            if (replacement := hook(self.module, gradients, *extra)) is None:
                continue
            if len(replacement) != len(gradients):
                raise RuntimeError(f"Backward hook returned {len(replacement)} gradients, expected {len(gradients)}")
            gradients = tuple(replacement)
        return gradients
