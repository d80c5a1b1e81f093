"""The step that ends every normalisation, with a gradient that covers its statistics too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchless.core.autograd.graph import differentiating, record_jointly, tracking
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.state import active, needs_steps
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Shape
from torchless.mappings.kernels.common import row_statistics

normalize, _to_input = elementwise(row_statistics.normalize), elementwise(row_statistics.normalize_backward)


class Method(NamedTuple):
    name: str
    statistics: Callable[..., Any]
    """Gives the mean, if it is subtracted, the reciprocal of the deviation, and any others, in the input's rank."""
    arguments: tuple[Any, ...]
    """What that takes after the input."""
    groups: int = 0
    """How many groups of neighbouring channels share their statistics, or 0."""


def standardized(input: Tensor, weight: Tensor | None, bias: Tensor | None, method: Method) -> tuple[Any, ...]:
    """The result and the statistics, which should not be differentiated. `weight` and `bias` broadcast."""
    if not tracking(input) or (active and needs_steps(input, weight, bias)):
        found = method.statistics(input, *method.arguments)
        return normalize(input, found[0], found[1], weight, bias).to(input.dtype), *found
    found = method.statistics(input.detach(), *method.arguments)
    return _with_statistics(input, weight, bias, found[0], found[1], method), *found


@primitive()
def _with_statistics(input: Tensor, weight: Any, bias: Any, mean: Any, scale: Tensor, method: Method) -> Tensor:
    return normalize(input, mean, scale, weight, bias).to(input.dtype)


@_with_statistics.backward
def _record(result: Tensor, input: Tensor, weight: Any, bias: Any, mean: Any, scale: Tensor, method: Method) -> None:
    shapes = None if weight is None else weight._layout.shape, None if bias is None else bias._layout.shape
    record_jointly(result, method.name, (input, weight, bias), _pull_back, method, shapes, input, weight, mean, scale)


def _pull_back(
    gradient: Tensor, wanted: Any, method: Method, shapes: Any, input: Tensor, weight: Any, *saved: Any
) -> Any:
    mean, scale = (
        method.statistics(input, *method.arguments)[:2] if differentiating() else saved
    )  # these have no history
    return gradients(gradient, input, mean, scale, weight, shapes, wanted, method.groups)


def gradients(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    weight: Tensor | None,
    shapes: Sequence[Shape | None],
    wanted: Any,
    groups: int = 0,
) -> list[Tensor | None]:
    """Of the input, and of the weight and bias, which have `shapes`. Nothing of the input's size is stored."""
    over = tuple(dim for dim, size in enumerate(scale.shape) if size != input.shape[dim])
    varying = next((shape for shape in shapes if shape is not None), ())
    # Along these, neither the statistics nor the parameters change, so all four sums can share a first stage.
    plain = [dim for dim in over if dim < input.ndim - len(varying) or varying[dim - input.ndim] == 1]
    kept: dict[bool, Tensor] = {}

    def terms(with_normal: bool) -> Tensor:
        """The values to sum. They are deferred anew for each sum, which fuses them instead of storing them."""
        if with_normal in kept:
            return kept[with_normal]
        values = normalize(input, mean, scale, gradient, None) if with_normal else gradient.to(scale.dtype)
        return kept.setdefault(with_normal, values.sum(plain, True)) if plain else values

    def average(with_normal: bool) -> Tensor:
        values = terms(with_normal) if weight is None else terms(with_normal) * weight
        values = values.sum(over, True) if len(over) > len(plain) else values
        count = math.prod(input.shape[dim] for dim in over)
        if not groups or groups == input.shape[1]:
            return values / count
        grouped = values.unflatten(1, (groups, input.shape[1] // groups))
        return (grouped.mean(2, True).expand_as(grouped) / count).flatten(1, 2)

    found: list[Tensor | None] = [None] * 3
    if wanted[0]:
        centre = None if mean is None else average(False)
        found[0] = _to_input(gradient, input, mean, scale, weight, centre, average(True)).to(input.dtype)
    for position, shape in enumerate(shapes, 1):
        if wanted[position]:
            found[position] = terms(position == 1).sum_to_size(shape)
    return found
