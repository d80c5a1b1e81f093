"""The one function through which every kernel starts, and the only code that knows the order of its arguments."""

from typing import Any

from torchless.core.tensor import Tensor
from torchless.engine.runtime.device import Launch


def start(plan: Launch, *operands: Any) -> None:
    """Run a plan on its tensors and numbers, outputs first. Deferred tensors are computed first.

    The plan has fixed the layouts, so of each tensor only the storage and the offset count.
    """
    values: list[Any] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            storage = operand._storage
            values.append((storage.block or storage.materialise()).handle)
            values.append(operand._offset)
        else:
            values.append(operand)
    plan(*values)
