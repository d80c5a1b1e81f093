"""`vmap`: the function runs once, and each primitive in it takes the whole batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten
from torchless.core.dispatch.batching import Batch

Function = Callable[..., Any]


def _for_each_leaf(dims: Any, structure: TreeSpec, name: str) -> list[int | None]:
    """`dims` may stop short of the leaves, and then holds for all below."""
    if dims is None or isinstance(dims, int):
        return [dims] * structure.num_leaves
    children = [dims[key] for key in structure.context] if isinstance(dims, dict) else dims
    if not isinstance(children, list | tuple) or len(children) != structure.num_children:
        raise ValueError(f"vmap: {name}={dims} is not compatible with the structure of the values")
    return [dim for pair in zip(children, structure.children()) for dim in _for_each_leaf(*pair, name)]


def _batch_first(leaf: Any, dim: int) -> Tensor:
    if not isinstance(leaf, Tensor) or not -leaf.ndim <= dim < leaf.ndim:
        raise ValueError(f"vmap: in_dim={dim} needs a tensor that has such a dimension; pass None for other inputs")
    return leaf.movedim(dim, 0) if dim else leaf


def _whole(batch: Batch, output: Any, dim: int | None) -> Any:
    if dim is None:
        if batch.owns(output):
            raise ValueError("vmap: an output with out_dims=None must be the same for all samples")
        return output
    if not isinstance(output, Tensor):
        raise ValueError(f"vmap: the function must only return tensors, not {type(output)}")
    return batch.whole(output).movedim(0, dim) if dim else batch.whole(output)


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(f"vmap: randomness must be 'error', 'different' or 'same', not {randomness!r}")
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"vmap: chunk_size must be None or positive, not {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        dims = _for_each_leaf(in_dims, structure, "in_dims")
        wholes = {at: _batch_first(leaves[at], dim) for at, dim in enumerate(dims) if dim is not None}
        if len(sizes := {len(whole) for whole in wholes.values()}) != 1:
            raise ValueError(f"vmap: Expected tensors of one size in the mapped dimension, got sizes {sorted(sizes)}")

        def run(size: int, parts: dict[int, Tensor]) -> tuple[list[Any], list[int | None], TreeSpec]:
            with Batch(size, randomness) as batch:
                samples = [batch.sample(parts[at]) if at in parts else leaf for at, leaf in enumerate(leaves)]
                outputs, shape = tree_flatten(func(*structure.unflatten(samples), **kwargs))
            given = out_dims[0] if shape.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1 else out_dims
            places = _for_each_leaf(given, shape, "out_dims")
            return [_whole(batch, output, place) for output, place in zip(outputs, places)], places, shape

        size = sizes.pop()
        if chunk_size is None or chunk_size >= size:
            outputs, _, shape = run(size, wholes)
            return shape.unflatten(outputs)
        chunks, gpus = [], {whole.device.index for whole in wholes.values() if whole.is_cuda}
        for start in range(0, size, chunk_size):
            # All chunks but the last leave the random state as they found it, so that all draw the same.
            with torch.random.fork_rng(list(gpus), enabled=randomness == "same" and start + chunk_size < size):
                parts = {at: whole[start : start + chunk_size] for at, whole in wholes.items()}
                outputs, places, shape = run(min(chunk_size, size - start), parts)
            chunks.append(outputs)
        return shape.unflatten(
            parts[0] if dim is None else torch.cat(parts, dim) for parts, dim in zip(zip(*chunks), places)
        )

    return mapped
