"""A state dict as a checkpoint sees it: flat names, and each tensor as boxes at offsets."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import local_runs

Path = tuple[Any, ...]


def _has_parts(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Tensor) or _has_parts(item) for item in value)
    return isinstance(value, Mapping)


def leaves(container: Any, nested: bool = True, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """The path of each value that is stored as one, with its container and its key in that."""
    for key, value in list(container.items() if isinstance(container, Mapping) else enumerate(container)):
        own = (*path, str(key) if isinstance(container, Mapping) else key)
        yield from leaves(value, True, own) if nested and _has_parts(value) else [(own, container, key)]


def flattened(state: Mapping[str, Any], nested: bool) -> dict[str, tuple[Path, Any, Any]]:
    found: dict[str, tuple[Path, Any, Any]] = {}
    for leaf in leaves(state, nested):
        if found.setdefault(name := ".".join(map(str, leaf[0])), leaf) is not leaf:
            raise ValueError(f"Two values of the state dict would both be named {name!r}")
    return found


def put(container: Any, path: Path, value: Any) -> None:
    """With the dicts and lists that are missing on the way."""
    for key, following in zip(path, (*path[1:], None)):
        if isinstance(container, list):
            container += [None] * (key + 1 - len(container))
        if following is None:
            container[key] = value
        elif (container[key] if isinstance(container, list) else container.get(key)) is None:
            container[key] = [] if isinstance(following, int) else {}
        container = container[key]


def boxes(tensor: Tensor) -> Iterator[tuple[torch.Size, Tensor]]:
    """Views of what this rank has, each with its offsets in the whole."""
    if not isinstance(tensor, DTensor) or not tensor.numel():
        whole = tensor.detach() if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        yield torch.Size([0] * tensor.ndim), whole
        return
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("A checkpoint cannot hold partial values. Redistribute the DTensor first")
    runs = local_runs(tuple(tensor.shape), *tensor._spec)
    starts = [itertools.accumulate(map(len, own), initial=0) for own in runs]
    for box in itertools.product(*map(zip, runs, starts)):
        view = tensor._local_tensor.detach()[tuple(slice(start, start + len(run)) for run, start in box)]
        yield torch.Size([run.start for run, _ in box]), view


def overlap(offsets: Any, sizes: Any, other_offsets: Any, other_sizes: Any) -> tuple[Any, Any] | None:
    """What two boxes share, as an index into each."""
    sides = zip(offsets, sizes, other_offsets, other_sizes, strict=True)
    shared = [(max(start, other), min(start + size, other + length)) for start, size, other, length in sides]
    if any(start >= stop for start, stop in shared):
        return None
    first, second = (
        tuple(slice(start - origin, stop - origin) for (start, stop), origin in zip(shared, origins))
        for origins in (offsets, other_offsets)
    )
    return first, second
