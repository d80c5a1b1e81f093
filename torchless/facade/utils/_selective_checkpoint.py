"""Lets a checkpoint keep the results of some ops, such as products, and compute only the others again."""

import collections
import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torchless.core.autograd import graph


class CheckpointPolicy(enum.Enum):
    MUST_SAVE = 0
    PREFER_SAVE = 1
    MUST_RECOMPUTE = 2
    PREFER_RECOMPUTE = 3
    MUST_CPU_OFFLOAD = 4  # as in eager PyTorch, these two recompute
    PREFER_CPU_OFFLOAD = 5


class SelectiveCheckpointContext:
    """A policy's first argument."""

    def __init__(self, *, is_recompute: bool, op_output: Any = None) -> None:
        self.is_recompute, self.op_output = is_recompute, op_output


Kept = dict[Any, collections.deque[Any]]
"""For each op, an item for each of its calls: the result with its tensors' versions, or None to compute it again."""


def _versions(result: Any) -> list[int]:
    return [leaf._storage.version for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class _Keeping(TorchDispatchMode):
    def __init__(self, policy: Callable[..., Any], kept: Kept) -> None:
        self._policy, self._kept = policy, kept

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs)
        if func is not torch.ops.aten.detach.default:  # saving a tensor calls it, which the two runs do differently
            choice = self._policy(
                SelectiveCheckpointContext(is_recompute=False, op_output=result), func, *args, **kwargs
            )
            is_kept = choice is True or choice in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
            self._kept[func].append(
                (tree_map_only(torch.Tensor, graph.alias, result), _versions(result)) if is_kept else None
            )
        return result


class _Reusing(TorchDispatchMode):
    def __init__(self, kept: Kept, allows_writes: bool) -> None:
        self._kept, self._allows_writes = kept, allows_writes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.detach.default:
            return func(*args, **kwargs)
        if not self._kept[func]:
            raise RuntimeError(
                f"Selective checkpointing met {func} more often than in the first run. Such a region may run backward "
                "only once, and must do the same each time."
            )
        if (entry := self._kept[func].popleft()) is None:
            return func(*args, **kwargs)
        if not self._allows_writes and _versions(entry[0]) != entry[1]:
            raise RuntimeError("A tensor that selective checkpointing had cached has been mutated since")
        return entry[0]


def create_selective_checkpoint_contexts(
    policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False
) -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """A `context_fn` for `checkpoint`. It takes the ops to keep, or `policy(context, op, *args, **kwargs)`."""
    policy = policy_fn_or_list
    if isinstance(policy, list):
        if not all(isinstance(op, torch._ops.OpOverload) for op in policy):
            raise ValueError("The list must hold overloads, such as torch.ops.aten.mm.default")
        policy = lambda context, op, *args, **kwargs: op in policy_fn_or_list  # noqa: E731
    elif not callable(policy):
        raise TypeError("policy_fn_or_list must be a function or a list of ops")
    kept: Kept = collections.defaultdict(collections.deque)
    return _Keeping(policy, kept), _Reusing(kept, allow_cache_entry_mutation)
