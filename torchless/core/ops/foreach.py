"""`torch._foreach_*`: an op applied along lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.dispatch import op
from torchless.core.tensor import Tensor

_WITH_IN_PLACE_FORM = ["add", "sub", "mul", "div", "neg", "abs", "sqrt", "pow", "lerp", "clamp_min", "clamp_max"]


def _along_lists(method: str) -> Callable[..., tuple[Tensor, ...] | None]:
    # The underscore tells the registry that there is no in-place form to derive.
    def apply_(tensors: Sequence[Tensor], *operands: Any, **options: Any) -> tuple[Tensor, ...] | None:
        columns = [operand if isinstance(operand, list | tuple) else [operand] * len(tensors) for operand in operands]
        if not tensors or any(len(column) != len(tensors) for column in columns):
            raise RuntimeError("Tensor lists must have the same number of tensors, and at least one.")
        results = tuple(getattr(tensor, method)(*row, **options) for tensor, *row in zip(tensors, *columns))
        return None if method.endswith("_") else results

    return apply_


for _method in (*_WITH_IN_PLACE_FORM, *(f"{name}_" for name in _WITH_IN_PLACE_FORM), "norm", "copy_", "zero_"):
    op(f"torch._foreach_{_method}")(_along_lists(_method))
