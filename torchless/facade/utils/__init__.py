"""Utilities, each imported on first use."""

import weakref

from torchless.core.autograd import graph
from torchless.core.tensor import Tensor


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange the contents, attributes and classes of two tensors, so that references to one see the other."""
    if weakref.getweakrefs(t1) or weakref.getweakrefs(t2):
        raise RuntimeError("Cannot swap a tensor that has a weakref associated with it")
    for tensor in (t1, t2):
        graph.attached(tensor)
        if tensor._history and tensor._history.leaf and tensor._history.leaf():
            raise RuntimeError("Cannot swap a tensor that a graph still waiting for backward has used")
    for name in ("__class__", *(slot for slot in Tensor.__slots__ if slot != "__weakref__")):
        first, second = getattr(t1, name, 0), getattr(t2, name, 0)  # only a view has `_viewed_at`
        setattr(t1, name, second)
        setattr(t2, name, first)
