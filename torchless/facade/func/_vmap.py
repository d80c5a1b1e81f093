"""`vmap`. A function of elementwise ops and indexing, such as an attention mask, runs once on whole batches.

At the first op of any other kind that run is abandoned, and the function is called for each sample instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map
from torchless.core.forms import registry, torch_function
from torchless.core.ops.declared_elementwise import ELEMENTWISE_NAMES
from torchless.core.tensor.layout import packed
from torchless.errors import UnsupportedError

Function = Callable[..., Any]

_BROADCASTING = ELEMENTWISE_NAMES | set(
    "add sub rsub radd mul rmul div truediv rtruediv floordiv rfloordiv floor_divide mod rmod remainder pow rpow neg "
    "square eq where masked_fill clamp clip to clone contiguous bool int long float".split()
)
_FACTORIES = {"new_zeros", "new_ones", "new_full"}
_ALL = slice(None)


class _NeedsLoop(BaseException):
    """Carries the `_Batch` that met an op without a rule. No `except Exception` in the function may stop it."""


class _Sample(Tensor):
    """Looks like one sample, and stands for all of `whole`, along its first dimension. It has no storage."""

    __slots__ = ("batch", "whole")
    __torch_function__ = torch_function.disabled

    def __getattr__(self, name: str) -> Any:
        raise _NeedsLoop(self.batch) if name in Tensor.__slots__ else AttributeError(name)


class _Batch:
    """One call of a mapped function. Its rules call public ops, which an enclosing `vmap` sees in turn."""

    def __init__(self, size: int) -> None:
        self.size = size

    def sample(self, whole: Tensor) -> Tensor:
        sample = object.__new__(_Sample)
        sample.batch, sample.whole, sample._layout = self, whole, packed(whole.shape[1:], whole.dtype, whole.device)
        return sample

    def owns(self, value: Any) -> bool:
        return isinstance(value, _Sample) and value.batch is self

    def whole(self, value: Tensor) -> Tensor:
        return value.whole if self.owns(value) else value.expand(self.size, *value.shape)

    def aligned(self, value: Any, ndim: int) -> Any:
        """In a form that broadcasts as a sample would against `ndim` dimensions."""
        return value.whole[_ALL, *[None] * (ndim - value.ndim)] if self.owns(value) else value

    def __call__(self, op: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.__name__.strip("_")
        writes = op.__name__.endswith("_") and not op.__name__.endswith("__")
        writes |= name == "setitem" or op.__name__ in registry.AUGMENTED or "out" in kwargs or "inplace" in kwargs
        if writes or any(map(self.owns, tree_leaves(kwargs))):  # the loop would repeat a write
            raise _NeedsLoop(self)
        if not any(map(self.owns, tree_leaves(args))):
            return op(*args, **kwargs)
        if name in _BROADCASTING:
            return self.sample(op(*self.broadcast(args), **kwargs))
        if name in _FACTORIES and not any(map(self.owns, args[1:])):
            return self.sample(self.whole(op(args[0].whole, *args[1:], **kwargs)))
        if name == "getitem":
            return self.sample(self.index(*args))
        if name in ("expand", "movedim") and not kwargs and all(type(arg) is int for arg in args[1:]):
            input, *numbers = args
            if name == "expand":
                return self.sample(self.aligned(input, len(numbers)).expand(self.size, *numbers))
            return self.sample(input.whole.movedim(*(dim + (dim >= 0) for dim in numbers)))
        raise _NeedsLoop(self)

    def broadcast(self, args: tuple[Any, ...]) -> list[Any]:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        # A tensor without dimensions has less say in promotion, and would gain some as a batch.
        promotes = len({tensor.dtype for tensor in tensors}) > len({tensor.dtype._kind for tensor in tensors})
        if promotes and any(self.owns(tensor) and not tensor.ndim for tensor in tensors):
            raise _NeedsLoop(self)
        return [self.aligned(arg, max(tensor.ndim for tensor in tensors)) for arg in args]

    def index(self, input: Tensor, index: Any) -> Tensor:
        items = index if isinstance(index, tuple) else (index,)
        tensors = [item for item in items if isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32)]
        if len(tensors) + sum(type(item) is int for item in items) == len(items) and tensors:
            if self.owns(input):
                input, items = input.whole, (self.sample(torch.arange(self.size, device=input.device)), *items)
            return input[*(self.aligned(item, max(tensor.ndim for tensor in tensors)) for item in items)]
        if self.owns(input) and all(item is None or item is ... or type(item) in (int, slice) for item in items):
            return input.whole[_ALL, *items]
        raise _NeedsLoop(self)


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
    return leaf.movedim(dim, 0)


def _tensor(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise ValueError(f"vmap: the function must only return tensors, not {type(output)}")
    return output


def _run(size: int, call: Callable[[Callable[[Tensor], Tensor]], Any]) -> Any:
    """The outputs, batch first. `call` takes the way to get a sample from a whole batch."""
    batch = _Batch(size)
    try:
        with registry.intercepting(batch):
            outputs = call(batch.sample)
        return tree_map(lambda output: batch.whole(_tensor(output)), outputs)
    except _NeedsLoop as stop:
        if stop.args[0] is not batch:
            raise
    if not size:
        raise UnsupportedError("vmap calls this function once for each sample, so the batch must not be empty")
    results = [call(lambda whole, at=at: whole[at]) for at in range(size)]  # type: ignore[misc]
    return tree_map(lambda *outputs: torch.stack(list(map(_tensor, outputs))), *results)


def _random_state(tensors: list[Tensor]) -> list[Any]:
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus))]


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """`chunk_size` changes no result."""
    if randomness != "error":
        raise UnsupportedError(f"vmap with randomness={randomness!r}: draw the numbers first, and map over them too")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        dims = _for_each_leaf(in_dims, structure, "in_dims")
        wholes = {at: _batch_first(leaves[at], dim) for at, dim in enumerate(dims) if dim is not None}
        if len(sizes := {len(whole) for whole in wholes.values()}) != 1:
            raise ValueError(f"vmap: Expected tensors of one size in the mapped dimension, got sizes {sorted(sizes)}")

        def call(pick: Callable[[Tensor], Tensor]) -> Any:
            picked = [pick(wholes[at]) if at in wholes else leaf for at, leaf in enumerate(leaves)]
            return func(*structure.unflatten(picked), **kwargs)

        before = _random_state(list(wholes.values()))
        outputs, shape = tree_flatten(_run(sizes.pop(), call))
        if _random_state(list(wholes.values())) != before:
            raise RuntimeError("vmap: called a random operation. Draw the numbers first, and map over them too")
        places = _for_each_leaf(
            out_dims[0] if shape.is_leaf() and isinstance(out_dims, tuple) else out_dims, shape, "out_dims"
        )
        if None in places:
            raise UnsupportedError("vmap with out_dims=None: compute that output outside vmap")
        return shape.unflatten(output.movedim(0, place) for output, place in zip(outputs, places))

    return mapped
