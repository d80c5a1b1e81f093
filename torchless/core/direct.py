"""Runs a small elementwise op at once, from its plan. The usual operands get a function without loops."""

from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.fusion import readable
from torchless.core.layout import Layout
from torchless.core.tensor import Tensor, allocated
from torchless.engine.device import Launch

Converter = Callable[[Any], Any]
Recorder = Callable[[Tensor, Sequence[Any]], None]


def function(
    plan: Launch, layout: Layout, numbers: Sequence[Converter | None], record: Recorder
) -> Callable[..., Tensor]:
    """`numbers` has None for each operand that is a tensor. `record` is called when autograd may be concerned."""

    def one_tensor(input: Tensor) -> Tensor:
        result, storage = allocated(layout), input._storage
        plan(result._storage.block.handle, 0, (storage.block or readable(storage)).handle, input._offset)  # type: ignore[union-attr]
        if storage.tracked:
            record(result, (input,))
        return result

    def two_tensors(input: Tensor, other: Tensor) -> Tensor:
        result, first, second = allocated(layout), input._storage, other._storage
        left, right = first.block or readable(first), second.block or readable(second)
        plan(result._storage.block.handle, 0, left.handle, input._offset, right.handle, other._offset)  # type: ignore[union-attr]
        if first.tracked or second.tracked:
            record(result, (input, other))
        return result

    def any_operands(*operands: Any) -> Tensor:
        result, tracked = allocated(layout), False
        values = [result._storage.block.handle, 0]  # type: ignore[union-attr]
        for operand, convert in zip(operands, numbers):
            if convert is None:
                storage = operand._storage
                values += ((storage.block or readable(storage)).handle, operand._offset)
                tracked = tracked or storage.tracked
            else:
                values.append(convert(operand))
                tracked = tracked or isinstance(operand, Tensor)
        plan(*values)
        if tracked:
            record(result, operands)
        return result

    return any_operands if any(numbers) or len(numbers) > 2 else (one_tensor, two_tensors)[len(numbers) - 1]
