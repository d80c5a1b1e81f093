"""Fits the tiled GPU kernels to their operands: products, convolutions and attention. Autograd is not told."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start
from torchless.core.primitives.reducing import reduced
from torchless.core.primitives.scheduled import tinygrad_dtype
from torchless.core.routes import trials
from torchless.core.tensor import Tensor, dtypes, strides, wrap
from torchless.core.tensor.layout import CACHE_ENTRIES, Layout, expanded, packed
from torchless.core.tensor.storage import Storage
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.gpu import gpu_attention, gpu_products
from torchless.mappings.kernels.gpu.gpu_attention import Heads
from torchless.mappings.kernels.gpu.gpu_products import Tiling, Window
from torchless.mappings.kernels.gpu.warps import CHUNK_BYTES, Reading, tile_values

if TYPE_CHECKING:
    from torchless.core.routes.convolutions import Geometry

Route = Callable[..., Tensor]
"""Takes two operands, and a bias if it was made for one. Of these it uses only the storages and offsets."""

LARGE = 1 << 22  # multiplications, from which tiles are faster than a thread for each result
_MANY_SCORES = 1 << 20
_SHORTEST_PART = 256
_WIDEST_HEAD = 256
_CHUNK = CHUNK_BYTES // 2  # half-precision values


def has_cores(operand: Layout) -> bool:
    """Whether tinygrad has tensor cores for this dtype on this device."""
    dtype, backend = operand.dtype, operand.backend
    is_half = dtype.is_floating_point and dtype.itemsize == 2
    return is_half and backend is not None and backend.has_tensor_cores(tinygrad_dtype(dtype))


def _own_cores(operand: Layout) -> str | None:
    return operand.dtype._name if has_cores(operand) and trials.has_sound_fragments(operand.device) else None


def _suits(operand: Layout, is_large: bool) -> bool:
    """Tensor cores that only tinygrad's scheduler can use are left to it."""
    is_ordinary = operand.dtype.is_floating_point and operand.dtype.itemsize > 1
    return bool(_own_cores(operand)) or (is_large and is_ordinary and not has_cores(operand))


def _in_chunks(operand: Layout, dim: int) -> bool:
    steps = zip(operand.shape, operand.strides, strict=True)
    others = [stride for at, (size, stride) in enumerate(steps, -len(operand.shape)) if at != dim and size > 1]
    is_aligned = operand.strides[dim] == 1 and not any(count % _CHUNK for count in (operand.shape[dim], *others))
    return is_aligned and bool(_own_cores(operand))


def _reading(operand: Layout) -> Reading:
    along_depth = operand.strides[-1] <= operand.strides[-2] or operand.shape[-2] == 1
    return Reading(along_depth, _in_chunks(operand, -1 if along_depth else -2))


def _tiling(operand: Layout, count: int, rows: int, columns: int, depth: int) -> tuple[Tiling, int]:
    """With the length of the parts into which the depth is cut, where tiles alone would leave the GPU idle."""
    backend, cores, itemsize = operand.backend, _own_cores(operand), dtypes.computed(operand.dtype).itemsize
    assert backend is not None

    def tiles(side: int) -> int:
        return count * -(-rows // side) * -(-columns // side)

    step = 32 if cores else 64 // itemsize
    has_room = backend.renderer.shared_max >= 48 << 10 and itemsize == 4
    if has_room and min(rows, columns) > 64 and tiles(128) * max(depth // 2048, 1) >= backend.units:
        tiling = Tiling(128, step, 4, 2, cores)
    else:
        tiling = Tiling(64, step, 2, 4 if cores else 2, cores)
    parts = max(min(2 * backend.units // tiles(tiling.side), depth // _SHORTEST_PART), 1)
    return tiling, -(-depth // (parts * step)) * step


def _routed(
    kernel: Callable[..., None],
    out: Layout,
    operands: tuple[Layout, Layout],
    bias: Layout | None,
    sizes: tuple[int, int, int, int],
    arranged: Callable[[Layout], Layout],
    readings: tuple[Reading, Reading],
    **options: Any,
) -> Route:
    """`arranged` turns (parts, *out) into the kernel's view, whose batch dimensions the operands have."""
    tiling, span = _tiling(operands[0], *sizes)
    parts = -(-sizes[-1] // span)
    whole = packed((parts, *out.shape), dtypes.computed(out.dtype) if parts > 1 else out.dtype, out.device)
    entries, batch = (arranged(whole), *operands, span, *[bias] * bool(bias)), len(operands[0].shape) - 2

    @functools.cache
    def plan(*is_aligned: bool) -> Launch:
        own = tuple(Reading(along, chunks and aligned) for (along, chunks), aligned in zip(readings, is_aligned))
        return fusion.stored_plan(kernel, *entries, batch=batch, work=None, tiling=tiling, readings=own, **options)  # type: ignore[return-value]

    def run(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        storage, added = Storage(out.backend, whole.nbytes), () if bias is None else (bias,)
        start(plan(not left._offset % _CHUNK, not right._offset % _CHUNK), wrap(storage, whole), left, right, *added)
        return reduced("sum", wrap(storage, whole), (0,), out.dtype, False) if parts > 1 else wrap(storage, out)

    return run


def product(out: Layout, left: Layout, right: Layout, bias: Layout | None = None) -> Route | None:
    *batch, rows, depth = left.shape
    if not _suits(left, out.numel * depth >= LARGE):
        return None
    right, rank = strides.transposed(right, -1, -2), len(batch)
    return _routed(
        gpu_products.tiled_product,
        out,
        (left, right),
        bias and expanded(bias, out.shape),
        (math.prod(batch), rows, out.shape[-1], depth),
        lambda whole: strides.permuted(whole, (*range(1, rank + 1), 0, rank + 1, rank + 2)),
        (_reading(left), _reading(right)),
    )


@functools.lru_cache(CACHE_ENTRIES)
def convolution(out: Layout, weight: Layout, input: Layout, bias: Layout | None, geometry: "Geometry") -> Route | None:
    """For a contiguous result. The route takes the weight first."""
    (images, filters, *sizes), taps, groups = out.shape, weight.shape[2:], geometry.groups
    depth, places = math.prod(weight.shape[1:]), math.prod(sizes)
    is_depthwise = groups > 1 and weight.shape[1] == 1
    if is_depthwise or sum(taps) > gpu_products.MOST_TAPS or not out.numel * input.numel:
        return None
    matrices = strides.reshaped(weight, (groups, filters // groups, depth))
    if matrices is None or not _suits(input, out.numel * depth >= LARGE):
        return None
    is_plain = max(*taps, *geometry.stride, groups) == 1 and not any(geometry.before + geometry.after)
    if is_plain and places >= 128 and (columns := strides.reshaped(input, (images, depth, places))):
        flat = packed((images, filters, places), out.dtype, out.device)
        left = expanded(matrices, (images, filters, depth))
        route = product(flat, left, columns, bias and strides.unsqueezed(bias, 1))
        return route and (lambda *operands: wrap(route(*operands)._storage, out))

    def by_group(layout: Layout, dim: int) -> Layout:
        size, stride = layout.shape[dim] // groups, layout.strides[dim]
        return strides.replaced(layout, dim, 1, (groups, size * stride), (size, stride))

    return _routed(
        gpu_products.tiled_convolution,
        out,
        (matrices, strides.transposed(by_group(input, 1), 0, 1)),
        bias and by_group(bias, 0),
        (groups, filters // groups, images * places, depth),
        lambda whole: strides.permuted(by_group(whole, 2), (2, 0, 3, 1, *range(4, len(sizes) + 4))),
        (_reading(matrices), Reading(along_depth=False, in_chunks=False)),
        window=Window(taps, geometry.stride, geometry.before, geometry.dilation),
    )


@functools.lru_cache(CACHE_ENTRIES)
def heads(query: Layout, key: Layout, value: Layout, is_aligned: bool) -> Heads | None:
    """How one kernel can do this attention, if it should."""
    depth, width = (-(-operand.shape[-1] // 16) * 16 for operand in (key, value))
    scores, cores = math.prod(query.shape[:-1]) * key.shape[-2], _own_cores(query)
    if max(depth, width) > _WIDEST_HEAD or not _suits(query, scores >= _MANY_SCORES):
        return None
    itemsize = (query.dtype if cores else dtypes.computed(query.dtype)).itemsize
    for keys in (64, 32) if cores and width <= 128 else (32, 16):
        values = tile_values(keys, depth, True, itemsize) + tile_values(width, keys, False, itemsize)
        passing = 0 if cores else gpu_attention.QUERIES * (keys + 4) + 4 * gpu_attention.THREADS
        if (values + passing) * itemsize <= query.backend.renderer.shared_max:  # type: ignore[union-attr]
            return Heads(keys, depth, width, cores, is_aligned and _in_chunks(key, -1) and _in_chunks(value, -1))
    return None


def attention(layout: Layout, operands: list[Tensor], causal: bool, scale: float) -> Tensor | None:
    """Of a query, a key, a value and perhaps a mask, which have the same batch dimensions."""
    query, key, value, *mask = operands
    chosen = heads(query._layout, key._layout, value._layout, not (key._offset | value._offset) % _CHUNK)
    if chosen is None:
        return None
    for operand in (query, key, value):
        fusion.readable(operand._storage)
    storage = Storage(layout.backend, layout.nbytes)
    out = wrap(storage, strides.reshaped(layout, (*query._layout.shape[:-1], -1)))  # type: ignore[arg-type]
    number = fusion.Number(scale, dtypes.computed(layout.dtype))
    settings: dict[str, Any] = {"batch": out.ndim - 2, "causal": causal, "heads": chosen}
    fusion.launch(gpu_attention.attend_in_groups, [out], query, key, value, number, *mask, **settings)
    return wrap(storage, layout)
