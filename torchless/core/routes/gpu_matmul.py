"""Chooses how to multiply matrices on a GPU: by our tiled kernel, or by one that tinygrad schedules for the sizes."""

import math
import time

from torchless.core.primitives.scheduled import Graph
from torchless.core.routes import tiling
from torchless.core.routes.tiling import Route
from torchless.core.tensor import Tensor, dtypes, wrap
from torchless.core.tensor.layout import Layout, Shape
from torchless.engine import compiled
from torchless.engine.runtime import cache, scheduler
from torchless.mappings.kernels.common import matmul_loops

_FEW = 3
_CORE_TILE = 16
_EXACT_PER_OCTAVE = 3
_TIMED_RUNS = 10

_ON_TENSOR_CORES, _IN_FULL_PRECISION = (
    Graph(mapping, mapping.__name__) for mapping in (matmul_loops.on_tensor_cores, matmul_loops.in_full_precision)
)
_compiled: dict[Shape, list[Shape]] = {}


def streams(left: Layout, right: Layout) -> bool:
    """Whether the cost is that of reading one operand, and a team for each result would read it in order."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    in_order = right.strides[-2] == 1 if rows <= columns else left.strides[-1] == 1
    return min(rows, columns) <= _FEW and depth >= 128 and in_order


def _is_for_teams(left: Layout, right: Layout) -> bool:
    return streams(left, right) and not (min(left.shape[-2], right.shape[-1]) > 1 and tiling.has_cores(left))


def with_bias(out: Layout, left: Layout, right: Layout, bias: Layout) -> Route | None:
    return None if _is_for_teams(left, right) else tiling.product(out, left, right, bias)


def route(out: Layout, left: Layout, right: Layout) -> Route | None:
    """None where one sum for each result is best."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    if _is_for_teams(left, right):
        return None
    tiled = tiling.product(out, left, right)
    if min(rows, columns, depth) <= _FEW:
        return tiled
    if tiled is None:
        return _scheduled(out, left, right) if tiling.has_cores(left) else None
    return _searchable(tiled, out, left, right) if out.numel * depth >= tiling.LARGE else tiled


def _searchable(tiled: Route, out: Layout, first: Layout, second: Layout) -> Route:
    """Under a search, the faster of the tiled kernel and the best that tinygrad finds."""
    backend, fastest = out.backend, None
    assert backend is not None

    def seconds(candidate: Route, left: Tensor, right: Tensor) -> float:
        candidate(left, right).sum()  # which compiles it, and leaves nothing deferred
        backend.synchronize()
        began = time.perf_counter()
        for _ in range(_TIMED_RUNS):
            candidate(left, right).sum()
        backend.synchronize()
        return time.perf_counter() - began

    def run(left: Tensor, right: Tensor) -> Tensor:
        nonlocal fastest
        if not compiled.thread.mode.searches or not scheduler.may_search(backend):
            return tiled(left, right)
        if fastest is None:
            candidates = tiled, _scheduled(out, first, second)

            def race() -> bytes:
                return bytes([min((0, 1), key=lambda at: seconds(candidates[at], left, right))])

            key = [(layout.shape, layout.strides, layout.dtype) for layout in (out, first, second)]
            fastest = candidates[cache.cached(f"{backend.identity} {cache.code_version()} race {key}", race)[0]]
        return fastest(left, right)

    return run


def _compiled_sizes(sizes: Shape, multiple: int) -> Shape:
    """The (batch, rows, depth, columns) to pad to. Sizes that keep changing share a kernel for each power of two."""
    exact = (sizes[0], *(-(-size // multiple) * multiple for size in sizes[1:]))
    octaves = tuple(1 << (size - 1).bit_length() for size in exact)
    earlier = _compiled.setdefault(octaves, [])
    if exact not in earlier and len(earlier) < _EXACT_PER_OCTAVE:
        earlier.append(exact)
    if exact in earlier:
        return exact
    return tuple(size if all(other[at] == size for other in earlier) else octaves[at] for at, size in enumerate(exact))


def _scheduled(out: Layout, first: Layout, second: Layout) -> Route:
    has_cores, wanted = tiling.has_cores(first), (math.prod(out.shape[:-2]), *out.shape[-2:])
    sizes = (*wanted[:2], first.shape[-1], wanted[2])
    count, rows, depth, columns = _compiled_sizes(sizes, _CORE_TILE if has_cores else 4)
    multiply = _ON_TENSOR_CORES if has_cores else _IN_FULL_PRECISION

    def fitted(tensor: Tensor, layout: Layout, shape: Shape) -> Tensor:
        operand = wrap(tensor._storage, layout, tensor._offset)
        operand = operand.to(operand.dtype if has_cores else dtypes.computed(operand.dtype))
        operand = operand.reshape(-1, *operand.shape[-2:])
        if operand.shape == shape:
            return operand
        larger = operand.new_zeros(shape)
        larger[tuple(map(slice, operand.shape))] = operand
        return larger

    def run(left: Tensor, right: Tensor) -> Tensor:
        result = multiply(fitted(left, first, (count, rows, depth)), fitted(right, second, (count, depth, columns)))
        return result[tuple(map(slice, wanted))].to(out.dtype).contiguous().view(out.shape).detach()

    return run
