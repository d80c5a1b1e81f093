"""Runs a small elementwise op at once, from its plan. The usual operands get a function without loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.lazy.launch import start, start_binary, start_unary, start_with_number
from torchless.core.tensor import Tensor, allocated
from torchless.core.tensor.layout import Layout
from torchless.engine.runtime.device import Launch

Converter = Callable[[Any], Any]
Recorder = Callable[[Tensor, Sequence[Any]], None]


def function(
    plan: Launch, layout: Layout, numbers: Sequence[Converter | None], record: Recorder
) -> Callable[..., Tensor]:
    """`numbers` has None for each operand that is a tensor. `record` is called when autograd may be concerned."""

    def one_tensor(input: Tensor) -> Tensor:
        start_unary(plan, result := allocated(layout), input)
        if input._storage.tracked:
            record(result, (input,))
        return result

    def two_tensors(input: Tensor, other: Tensor) -> Tensor:
        start_binary(plan, result := allocated(layout), input, other)
        if input._storage.tracked or other._storage.tracked:
            record(result, (input, other))
        return result

    def tensor_and_number(input: Tensor, other: Any) -> Tensor:
        start_with_number(plan, result := allocated(layout), input, numbers[1](other))  # type: ignore[misc]
        if input._storage.tracked or isinstance(other, Tensor):
            record(result, (input, other))
        return result

    def three_tensors(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        start(plan, result := allocated(layout), first, second, third)
        if first._storage.tracked or second._storage.tracked or third._storage.tracked:
            record(result, (first, second, third))
        return result

    def any_operands(*operands: Any) -> Tensor:
        values, tracked = list(operands), False
        for at, convert in enumerate(numbers):
            if convert is None:
                tracked = tracked or operands[at]._storage.tracked
            else:
                values[at] = convert(operands[at])
                tracked = tracked or isinstance(operands[at], Tensor)
        start(plan, result := allocated(layout), *values)
        if tracked:
            record(result, operands)
        return result

    if len(numbers) == 2 and numbers[1] and not numbers[0]:
        return tensor_and_number
    return (
        any_operands if any(numbers) or len(numbers) > 3 else (one_tensor, two_tensors, three_tensors)[len(numbers) - 1]
    )
