"""Poses convolutions and their two gradients, over any number of dimensions. Autograd is not told.

Results may be in the opmath dtype and in any memory order. The deferred step that adds the bias puts that right.
"""

from __future__ import annotations

from torchless.core.lazy.generating import filled
from torchless.core.lazy.reordering import as_stored
from torchless.core.primitives.settings import as_convolution, route_cache
from torchless.core.routes.problems import Convolution, Geometry, Route
from torchless.core.routes.selection import select
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.layout import Layout, Shape, packed


def _route(problem: Convolution) -> Route | None:
    if problem.out.backend is not None and problem.input.numel * problem.weight.numel * problem.output.numel:
        return select(problem)
    return None if problem.bias else lambda *operands: filled(0, problem.out)


def _precise(shape: Shape, operand: Layout) -> Layout:
    return packed(shape, dtypes.opmath(operand.dtype), operand.device)


@route_cache
def _fprop(input: Layout, weight: Layout, bias: Layout | None, geometry: Geometry, rounds: bool) -> Route | None:
    shape = input.shape[0], weight.shape[0], *geometry.output_shape(input.shape[2:], weight.shape[2:])
    output = packed(shape, input.dtype, input.device) if rounds else _precise(shape, input)
    return _route(Convolution("fprop", input, weight, output, geometry, bias))


@route_cache
def _gradient(kind: str, first: Layout, second: Layout, shape: Shape, geometry: Geometry) -> Route:
    out = _precise(shape, first)
    found = _route(Convolution(kind, *((out, second, first) if kind == "dgrad" else (first, out, second)), geometry))
    assert found is not None
    return found


@as_convolution
def with_epilogue(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor | None:
    """`fprop` by a kernel that adds any bias and may round its result. None if there is no such kernel."""
    input = as_stored(input)
    route = _fprop(input._layout, weight._layout, None if bias is None else bias._layout, geometry, True)
    return route and route(input.detach(), weight.detach(), *(() if bias is None else (bias,))).detach()


@as_convolution
def fprop(input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    route = _fprop(input._layout, weight._layout, None, geometry, False)
    assert route is not None
    return route(input, weight)


@as_convolution
def dgrad(gradient: Tensor, weight: Tensor, geometry: Geometry, sizes: Shape) -> Tensor:
    """The gradient of an input that has spatial `sizes`: a transposed convolution."""
    shape = len(gradient), weight.shape[1] * geometry.groups, *sizes
    return _gradient("dgrad", gradient._layout, weight._layout, shape, geometry)(gradient, weight)


@as_convolution
def wgrad(input: Tensor, gradient: Tensor, geometry: Geometry, taps: Shape) -> Tensor:
    shape = gradient.shape[1], input.shape[1] // geometry.groups, *taps
    return _gradient("wgrad", input._layout, gradient._layout, shape, geometry)(input, gradient)
