"""Argument checks and precision rules that the composed functions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.autograd import backward, graph
from torchless.core.forms.registry import OPS, Function, op
from torchless.core.lazy import generating
from torchless.core.tensor import Tensor, dtypes, memory_formats

Size = int | Sequence[int]


class _Registered:
    """The ops of one module, looked up when they are used, so that families may load in any order."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        found = vars(self)[name] = OPS[f"{self._module}.{name}"]
        return found


ops, F = _Registered("torch"), _Registered("torch.nn.functional")


def functional(function: Function) -> Function:
    """Serve a function in `torch.nn.functional`, under its own name."""
    return op(f"torch.nn.functional.{function.__name__}")(function)


def spatial_shape(input: Tensor, rank: int, name: str) -> tuple[int, ...]:
    """The last `rank` sizes of an input that has channels, and perhaps a batch, before them."""
    if input.dim() - rank not in (1, 2) or 0 in input.shape[-rank - 1 :]:
        raise RuntimeError(
            f"{name}: Expected {rank + 1}D or {rank + 2}D (batch mode) tensor with possibly 0 batch size and other "
            f"non-zero dimensions for input, but got: {list(input.shape)}"
        )
    return tuple(input.shape[-rank:])


def widened(input: Tensor) -> Tensor:
    """Half-precision values as float32, so that a chain of operations rounds once, at its end."""
    return input.float() if input.dtype in (dtypes.float16, dtypes.bfloat16) else input


def in_format_of(input: Tensor, result: Tensor) -> Tensor:
    """Ops on images keep `channels_last`, and make anything else contiguous."""
    return result.contiguous(memory_formats.suggested(input._layout))


def along(values: Tensor, dim: int) -> Tensor:
    """`values`, shaped so that its last dimension broadcasts along the negative dimension `dim`."""
    return values if dim == -1 else values.reshape(*values.shape, *[1] * (-dim - 1))


def positions(count: int, like: Tensor) -> Tensor:
    return generating.positions(count, like.device)


def differentiable_gradients(
    function: Callable[..., Any], incoming: list[Tensor], wanted: list[bool], operands: Sequence[Tensor]
) -> list[Any]:
    """In place of a kernel's gradients, those of `function`, which gives the same results by ops."""
    again = graph.differentiating()
    with graph.grad_enabled(True):
        # Gradients are taken at views, so that the pass stops there even if one operand was computed from another.
        aliases = [operand.view(operand.shape) for operand in operands]
        results = function(*aliases)
    targets = [operand for operand, is_wanted in zip(aliases, wanted) if is_wanted]
    found = iter(backward.grad(results, targets, incoming, create_graph=again))
    return [next(found) if is_wanted else None for is_wanted in wanted]
