"""The older backward hooks, which see the gradients of a module's last step as PyTorch divides its work into steps."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules._gradient_taps import GradientTaps
from torch.nn.modules._hooks import Hook
from torch.overrides import TorchFunctionMode

# The functions that are one step in PyTorch, with the positions of their weight and bias.
_WEIGHTED = {f"conv{kind}{rank}d": (1, 2) for kind in ("", "_transpose") for rank in (1, 2, 3)}
_WEIGHTED |= {"batch_norm": (3, 4), "layer_norm": (2, 3), "group_norm": (2, 3)}
_PLAIN = {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (2, 3)}
_PLAIN |= {"softmax", "log_softmax"}
_PLAIN |= {
    name + ending
    for name in "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh".split()
    for ending in ("", "_")
}


class LastStep(TorchFunctionMode):
    """Puts a tap before each such function, since which of them comes last shows only when the module returns."""

    def __init__(self, module: torch.nn.Module, hooks: list[Hook]) -> None:
        super().__init__()
        self._module, self._hooks = module, hooks
        self._steps: dict[Any, GradientTaps] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if not (args and isinstance(args[0], Tensor) and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if name in _PLAIN and args[0].requires_grad:
            return self._plain_step(lambda input: func(input, *args[1:], **kwargs), args[0])
        if name == "linear":
            return self._linear_step(func, *args, **kwargs)
        if name not in _WEIGHTED:
            return func(*args, **kwargs)
        given = dict(enumerate(args)) | kwargs
        keys = [0, *(at if at in given else key for at, key in zip(_WEIGHTED[name], ("weight", "bias")))]

        def run(*operands: Any) -> Any:
            tapped = given | dict(zip(keys, operands))
            return func(*(tapped[at] for at in range(len(args))), **{key: tapped[key] for key in kwargs})

        return self._step(run, *map(given.get, keys))

    def _step(self, run: Callable[..., Any], *operands: Any) -> Any:
        taps = GradientTaps(self._module, [], [])
        result = run(*taps.tap_inputs(operands))
        if isinstance(result, Tensor) and result.requires_grad:
            result.register_hook(lambda gradient: setattr(taps, "output_gradients", (gradient,)))
            self._steps[result.grad_fn] = taps
        return result

    def _plain_step(self, run: Callable[[Tensor], Any], input: Tensor) -> Any:
        copy: Any = None

        def on_a_copy(tapped: Tensor) -> Any:
            nonlocal copy
            return run(copy := tapped.clone())  # it may work in place, and what has passed a tap may not be written

        if (result := self._step(on_a_copy, input)) is not copy:
            return result
        self._steps[input.copy_(result).grad_fn] = self._steps[result.grad_fn]
        return input

    def _linear_step(self, linear: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if input.dim() != 2:  # PyTorch multiplies a matrix, and its last step gives that the result's shape
            result = linear(input, weight, bias)
            return self._step(lambda rows: rows.clone().view(result.shape), result.reshape(-1, result.shape[-1]))
        if bias is None:
            return self._step(lambda rows, columns: linear(rows, columns.t()), input, weight.t())
        return self._step(lambda bias, rows, columns: linear(rows, columns.t(), bias), bias, input, weight.t())

    def attach(self, result: Any) -> None:
        while not isinstance(result, Tensor):
            result = (
                next(v for v in result.values() if isinstance(v, Tensor)) if isinstance(result, dict) else result[0]
            )
        if result.grad_fn in self._steps:
            self._steps[result.grad_fn].hooks += self._hooks
        elif result.grad_fn is not None:
            if next(self._module.parameters(), None) is not None:
                warnings.warn(
                    "register_backward_hook shows the gradients of a module's last step, whose inputs may not be those "
                    "of PyTorch's last step. grad_output is the same; for grad_input, use register_full_backward_hook.",
                    FutureWarning,
                    stacklevel=2,
                )
            for hook in self._hooks:
                result.grad_fn.register_hook(functools.partial(hook, self._module))
