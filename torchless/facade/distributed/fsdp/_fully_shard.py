"""`fully_shard`, and the methods that it gives a module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._group import ParameterGroup
from torch.distributed.fsdp._parameter import ShardedParameter
from torch.distributed.fsdp._policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.fsdp._schedule import Schedule
from torch.distributed.tensor import Shard


class UnshardHandle:
    def __init__(self, group: ParameterGroup) -> None:
        self._group = group

    def wait(self) -> None:
        self._group.unshard()


class FSDPModule:
    _fsdp_schedule: Schedule
    _unsharded_class: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Slicing a container calls its class, and the result is not sharded itself."""
        return cls._unsharded_class(*args, **kwargs)

    def _schedules(self: Any, recurse: bool = True) -> list[Schedule]:
        modules = self.modules() if recurse else [self]
        return [module._fsdp_schedule for module in modules if isinstance(module, FSDPModule)]

    def reshard(self) -> None:
        self._fsdp_schedule.group.reshard()

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        group = self._fsdp_schedule.group
        group.prefetch() if async_op else group.unshard()
        return UnshardHandle(group) if async_op else None

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        for schedule in self._schedules(recurse):
            schedule.group.requires_gradient_sync = schedule.group.requires_all_reduce = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        for schedule in self._schedules(recurse):
            schedule.group.requires_all_reduce = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be a bool, not {reshard_after_forward!r}")
        for schedule in self._schedules(recurse):
            schedule.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        for schedule in self._schedules(recurse):
            schedule.reshard_after_backward = reshard_after_backward

    def set_modules_to_forward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        self._fsdp_schedule.forward_prefetch = [module._fsdp_schedule for module in modules]

    def set_modules_to_backward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        self._fsdp_schedule.backward_prefetch = [module._fsdp_schedule for module in modules]

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        self._fsdp_schedule.unshard_in_backward = unshard_in_backward

    def set_gradient_divide_factor(self, factor: float) -> None:
        self._fsdp_schedule.group.divisor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_all_reduce_hook(self, hook: Callable[[Tensor], None], *, stream: Any = None) -> None:
        self._fsdp_schedule.group.all_reduce_hook = hook

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Gradients always travel as sums."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Every backward pass waits for its reductions, as the last one must."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


@functools.cache
def _sharded_class(cls: type) -> type:
    return type(f"FSDP{cls.__name__}", (FSDPModule, cls), {"_unsharded_class": cls})


def _unclaimed(module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
    """The module and those inside it that no earlier call has sharded."""
    if id(module) not in seen and not isinstance(module, FSDPModule):
        seen.add(id(module))
        yield module
        for child in module.children():
            yield from _unclaimed(child, seen)


def _default_mesh() -> DeviceMesh:
    if not distributed.is_initialized():
        distributed.init_process_group()
    return DeviceMesh(torch._C._get_accelerator().type, range(distributed.get_world_size()))


def _owners(modules: Sequence[nn.Module], ignored: Collection[Any], device: torch.device) -> dict[Any, list[Any]]:
    """Where each parameter is registered. The buffers move to the device on the way."""
    owners: dict[Any, list[Any]] = {}
    seen: set[int] = set()
    for part in (part for module in modules for part in _unclaimed(module, seen)):
        for name, param in part._parameters.items():
            if param is not None and param not in ignored:
                owners.setdefault(param, []).append((part, name))
        for buffer in part.buffers(recurse=False):
            if not buffer.is_meta and buffer.device != device:
                buffer.data = buffer.to(device)
    return owners


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Collection[nn.Parameter] | None = None,
) -> Any:
    """Shard a module or a list of them, innermost first. A mesh of two dimensions replicates along its first.

    A number of ranks above 1 for `reshard_after_forward` counts as True, which gives the same results in less memory.
    """
    given = [module] if isinstance(module, nn.Module) else list(module)
    modules = [own for own in given if not any(own is not other and own in other.modules() for other in given)]
    for own in modules:
        if isinstance(own, nn.ModuleList | nn.ModuleDict) and type(own).forward is nn.Module.forward:
            raise ValueError(f"fully_shard needs a module that has a forward, unlike {type(own).__name__}")
        if isinstance(own, FSDPModule):
            raise AssertionError(f"This {type(own).__name__} is sharded already")
    mesh = mesh or _default_mesh()
    if mesh.ndim > 2:
        raise ValueError(f"fully_shard takes a mesh of one or two dimensions, not {mesh}")
    if type(reshard_after_forward) is int:
        if reshard_after_forward < 1 or mesh.shape[-1] % reshard_after_forward:
            raise ValueError(f"reshard_after_forward must divide the {mesh.shape[-1]} shards, or be a bool")
        reshard_after_forward = reshard_after_forward > 1
    home = torch.device("cpu") if isinstance(offload_policy, CPUOffloadPolicy) else mesh._device()
    params = []
    for param, owners in _owners(modules, set(ignored_params or ()), mesh._device()).items():
        placement = (shard_placement_fn and shard_placement_fn(param)) or Shard(0)
        params.append(ShardedParameter(param, owners, mesh, placement.dim, home))
    _install(Schedule(ParameterGroup(params, mesh, mp_policy), modules, reshard_after_forward), modules)  # type: ignore[arg-type]
    return module


def _install(schedule: Schedule, modules: Sequence[Any]) -> None:
    for inner in dict.fromkeys(each for module in modules for each in FSDPModule._schedules(module)):
        inner.root, inner.family = schedule, [inner]
        schedule.family.append(inner)
    for module in modules:
        module.__class__, module._fsdp_schedule = _sharded_class(module.__class__), schedule
        module.register_forward_pre_hook(schedule.before_forward, prepend=True, with_kwargs=True)
        module.register_forward_hook(schedule.after_forward)
    for owner in {owner for param in schedule.group.params for owner, _ in param._owners}:
        owner.register_state_dict_pre_hook(lambda *_: schedule.group.reshard())
        owner.register_load_state_dict_pre_hook(lambda *_: schedule.group.reshard())


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gather the parameters around another method, as around `forward`."""
    if not isinstance(module, FSDPModule):
        return
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}")
    method, schedule = getattr(module, method_name), module._fsdp_schedule

    @functools.wraps(method)
    def gathering(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = schedule.before_forward(module, args, kwargs)
        return schedule.after_forward(module, args, method(*args, **kwargs))

    setattr(module, method_name, gathering)
