"""Pruning: a parameter `name` becomes the product of `name_orig` and the buffer `name_mask` before each call."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def _count(amount: float, total: int) -> int:
    """An integer is a number of units, and a float a fraction of them."""
    if not isinstance(amount, numbers.Real):
        raise TypeError(f"Invalid type for amount: {amount}. Must be int or float.")
    is_count = isinstance(amount, numbers.Integral)
    if not 0 <= amount <= (total if is_count else 1):
        raise ValueError(f"amount={amount} should be a fraction from 0 to 1, or a number of units up to {total}")
    return int(amount) if is_count else round(amount * total)


def _hook_for(module: Module, name: str) -> tuple[int, BasePruningMethod] | None:
    hooks = module._forward_pre_hooks.items()
    return next(
        ((key, hook) for key, hook in hooks if isinstance(hook, BasePruningMethod) and hook._tensor_name == name), None
    )


class BasePruningMethod(ABC):
    """A forward pre-hook. `PRUNING_TYPE` says what a later pruning chooses from: values, slices or everything."""

    PRUNING_TYPE: str
    _tensor_name: str

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor: ...

    def apply_mask(self, module: Module) -> Tensor:
        original = getattr(module, f"{self._tensor_name}_orig")
        return getattr(module, f"{self._tensor_name}_mask").to(original.dtype) * original

    @classmethod
    def apply(cls, module: Module, name: str, *args: Any, importance_scores: Any = None, **kwargs: Any) -> Any:
        method, values, earlier = cls(*args, **kwargs), getattr(module, name), _hook_for(module, name)
        method._tensor_name = name
        if earlier is not None:
            method = PruningContainer(
                *(earlier[1] if isinstance(earlier[1], PruningContainer) else earlier[1:]), method
            )
        old_mask = torch.ones_like(values) if earlier is None else getattr(module, f"{name}_mask").detach().clone()
        mask = method.compute_mask(_scores(values, importance_scores), old_mask)
        if earlier is None:
            module.register_parameter(f"{name}_orig", module._parameters.pop(name))
        else:
            del module._forward_pre_hooks[earlier[0]]
        module.register_buffer(f"{name}_mask", mask)
        module.register_forward_pre_hook(method)
        method(module, ())
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        mask = torch.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores(t, importance_scores), mask)

    def remove(self, module: Module) -> None:
        name, pruned = self._tensor_name, self.apply_mask(module)
        parameter = getattr(module, f"{name}_orig")
        parameter.data = pruned.data
        for attribute in (name, f"{name}_orig", f"{name}_mask"):
            delattr(module, attribute)
        setattr(module, name, parameter)


def _scores(values: Tensor, given: Tensor | None) -> Tensor:
    if given is not None and given.shape != values.shape:
        raise AssertionError(f"importance_scores should have the shape {values.shape}, not {given.shape}")
    return values if given is None else given


class PruningContainer(BasePruningMethod):
    """Successive prunings of one tensor. Each chooses among what the earlier ones left."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods, self._tensor_name = args, args[0]._tensor_name

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return _narrowed_mask(self[-1], t, default_mask)


def _narrowed_mask(method: Any, scores: Tensor, mask: Tensor) -> Tensor:
    mask = mask.to(scores.dtype)
    if method.PRUNING_TYPE == "unstructured":
        left: Any = mask == 1
    elif method.PRUNING_TYPE == "structured":
        dim = method.dim % mask.ndim
        left = (*[slice(None)] * dim, mask.movedim(dim, 0).flatten(1).any(1))
    elif method.PRUNING_TYPE == "global":
        left = ...
    else:
        raise ValueError(f"Unrecognized PRUNING_TYPE {method.PRUNING_TYPE}")
    mask[left] = method.compute_mask(scores[left], mask[left]).to(mask.dtype)
    return mask


class Identity(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class _Unstructured(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        self.amount = amount

    @abstractmethod
    def _choose(self, t: Tensor, count: int) -> Tensor:
        """The flat positions to prune."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        mask = default_mask.clone(memory_format=torch.contiguous_format)
        if count := _count(self.amount, t.numel()):
            mask.view(-1)[self._choose(t, count)] = 0
        return mask


class RandomUnstructured(_Unstructured):
    def _choose(self, t: Tensor, count: int) -> Tensor:
        return torch.rand_like(t).flatten().topk(count).indices


class L1Unstructured(_Unstructured):
    def _choose(self, t: Tensor, count: int) -> Tensor:
        return t.abs().flatten().topk(count, largest=False).indices


class _Structured(BasePruningMethod):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        self.amount, self.dim = amount, dim

    @abstractmethod
    def _choose(self, slices: Tensor, count: int) -> Tensor:
        """The rows to prune."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if t.ndim < 2:
            raise ValueError(f"Structured pruning needs several dimensions, but found a tensor of shape {t.shape}")
        if not (count := _count(self.amount, t.size(self.dim))):
            return default_mask
        return default_mask.index_fill(self.dim, self._choose(t.movedim(self.dim, 0).flatten(1), count), 0)


class RandomStructured(_Structured):
    def _choose(self, slices: Tensor, count: int) -> Tensor:
        return torch.rand(len(slices), device="cpu").topk(count, largest=False).indices.to(slices.device)


class LnStructured(_Structured):
    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount, dim)
        self.n = n

    def _choose(self, slices: Tensor, count: int) -> Tensor:
        return slices.norm(self.n, 1).topk(count, largest=False).indices


class CustomFromMask(BasePruningMethod):
    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if default_mask.shape != self.mask.shape:
            raise AssertionError(f"the mask should have the shape {default_mask.shape}, not {self.mask.shape}")
        return default_mask * self.mask.to(default_mask.dtype)


def _function(method: type[BasePruningMethod]) -> Any:
    def prune(module: Module, name: str, *args: Any, **kwargs: Any) -> Module:
        method.apply(module, name, *args, **kwargs)
        return module

    return prune


identity, custom_from_mask = _function(Identity), _function(CustomFromMask)
random_unstructured, l1_unstructured = _function(RandomUnstructured), _function(L1Unstructured)
random_structured, ln_structured = _function(RandomStructured), _function(LnStructured)


def global_unstructured(
    parameters: Iterable[tuple[Module, str]], pruning_method: Any, importance_scores: Any = None, **kwargs: Any
) -> None:
    """Prune the named tensors as if they were one."""
    method, given, places = pruning_method(**kwargs), importance_scores or {}, list(parameters)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"Only unstructured methods can prune globally, and {pruning_method.__name__} is not one")
    scores = [given.get(place, getattr(*place)) for place in places]
    masks = [getattr(module, f"{name}_mask", torch.ones_like(getattr(module, name))) for module, name in places]
    joined = _narrowed_mask(method, *(torch.cat([part.flatten() for part in parts]) for parts in (scores, masks)))
    for (module, name), mask, old in zip(places, joined.split([mask.numel() for mask in masks]), masks, strict=True):
        custom_from_mask(module, name, mask.view(old.shape))


def remove(module: Module, name: str) -> Module:
    """Make the pruning permanent."""
    if (found := _hook_for(module, name)) is None:
        raise ValueError(f"Parameter '{name}' of module {module} has to be pruned before pruning can be removed")
    module._forward_pre_hooks.pop(found[0]).remove(module)
    return module


def is_pruned(module: Module) -> bool:
    hooks = (hook for part in module.modules() for hook in part._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
