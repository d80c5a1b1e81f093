"""The base of every optimizer: parameter groups, state, hooks and state dicts."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _foreach_utils
from torchless.core.autograd.handles import Hook, RemovableHandle, add_hook

ParamsT = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]
StateDict = dict[str, Any]

required = object()  # a default that every parameter group must override

_HOOK_POINTS = (
    "step_pre",
    "step_post",
    "state_dict_pre",
    "state_dict_post",
    "load_state_dict_pre",
    "load_state_dict_post",
)
_global_pre_hooks: OrderedDict[int, Hook] = OrderedDict()
_global_post_hooks: OrderedDict[int, Hook] = OrderedDict()


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    return add_hook(_global_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    return add_hook(_global_post_hooks, hook)


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked_step(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        optimizer._opt_called = True
        for hook in (*_global_pre_hooks.values(), *optimizer._optimizer_hooks["step_pre"].values()):
            if (replaced := hook(optimizer, args, kwargs)) is not None:
                args, kwargs = replaced
        loss = step(*args, **kwargs)
        for hook in (*optimizer._optimizer_hooks["step_post"].values(), *_global_post_hooks.values()):
            hook(optimizer, args, kwargs)
        return loss

    hooked_step.hooked = True  # type: ignore[attr-defined]
    return hooked_step


def _placed_like(param: torch.Tensor, value: Any, key: Any = None) -> Any:
    """Loaded state, moved to the parameter's device and precision. Step counts stay on the CPU."""
    if isinstance(value, torch.Tensor):
        if key == "step":
            return value.cpu()
        return value.to(device=param.device, dtype=param.dtype if param.is_floating_point() else value.dtype)
    if isinstance(value, dict):
        return {name: _placed_like(param, item, name) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_placed_like(param, item) for item in value)
    return value


class Optimizer:
    """The base of the optimizers: groups of parameters with their options, and a state for each parameter."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, torch.Tensor):
            raise TypeError("params must hold tensors or groups: put a single tensor in a list")
        self.defaults = defaults
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        self._opt_called = False
        self._hook_step()
        given: list[Any] = list(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)
        _ = self._optimizer_hooks  # made now, since no guard could cover that in a compiled step

    @functools.cached_property
    def _optimizer_hooks(self) -> dict[str, OrderedDict[int, Hook]]:
        return {point: OrderedDict() for point in _HOOK_POINTS}

    @classmethod
    def _hook_step(cls) -> None:
        if not hasattr(cls.step, "hooked"):
            cls.step = _with_hooks(cls.step)  # type: ignore[method-assign]

    @staticmethod
    def _group_tensors_by_device_and_dtype(tensorlistlist: Any, with_indices: bool = False) -> Any:
        return _foreach_utils._group_tensors_by_device_and_dtype(tensorlistlist, with_indices)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("defaults", "state", "param_groups")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hook_step()

    def __repr__(self) -> str:
        sections = [
            f"\nParameter Group {number}\n"
            + "".join(f"    {key}: {group[key]}\n" for key in sorted(group) if key != "params")
            for number, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} ({''.join(sections)})"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param in self._all_params():
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad.detach_().zero_()

    def _all_params(self) -> list[torch.Tensor]:
        """A guard compares what this returns, and not the groups, whose options may change with each step."""
        params = []
        for group in self.param_groups:
            params += group["params"]
        return params

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("optimizer parameters need to be organized in ordered collections, not in a set")
        entries = [given] if isinstance(given, torch.Tensor) else list(given)
        params = param_group["params"] = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if names := [entry[0] for entry in entries if isinstance(entry, tuple)]:
            param_group["param_names"] = names
        named_before = {"param_names" in group for group in self.param_groups}
        if len(names) not in (0, len(params)) or named_before - {"param_names" in param_group}:
            raise ValueError("all optimizer params should be with/without names")
        self._check_new_params(params)
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"parameter group didn't specify a value of required optimization parameter {name}")
        self.param_groups.append(param_group)

    def _check_new_params(self, params: list[Any]) -> None:
        for param in params:
            if not isinstance(param, torch.Tensor):
                raise TypeError(f"params must hold tensors, not {type(param).__name__}")
            if not (param.is_leaf or param.retains_grad or self.defaults.get("differentiable")):
                raise ValueError("can't optimize a non-leaf Tensor")
        identities = set(map(id, params))
        if len(identities) < len(params):
            warnings.warn("optimizer contains a parameter group with duplicate parameters", stacklevel=4)
        if not identities.isdisjoint(map(id, self._all_params())):
            raise ValueError("some parameters appear in more than one parameter group")

    def state_dict(self) -> StateDict:
        """State and options, with each parameter replaced by its position."""
        for hook in self._optimizer_hooks["state_dict_pre"].values():
            hook(self)
        positions: dict[int, int] = {}
        for position, param in enumerate(self._all_params()):
            positions.setdefault(id(param), position)
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            | {"params": [positions[id(param)] for param in group["params"]]}
            for group in self.param_groups
        ]
        state = {
            positions[id(key)] if isinstance(key, torch.Tensor) else key: value for key, value in self.state.items()
        }
        return self._filter_through("state_dict_post", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: StateDict) -> None:
        state_dict = self._filter_through("load_state_dict_pre", dict(state_dict))
        groups = copy.deepcopy(state_dict["param_groups"])
        if len(groups) != len(self.param_groups):
            raise ValueError("loaded state dict has a different number of parameter groups")
        params: dict[Any, torch.Tensor] = {}
        for loaded, current in zip(groups, self.param_groups, strict=True):
            if len(loaded["params"]) != len(current["params"]):
                raise ValueError(
                    "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
                )
            params.update(zip(loaded["params"], current["params"], strict=True))
            loaded["params"] = current["params"]
            if "param_names" in current:
                loaded.setdefault("param_names", current["param_names"])
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, value in state_dict["state"].items():
            state[params.get(key, key)] = _placed_like(params[key], value) if key in params else value
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._optimizer_hooks["load_state_dict_post"].values():
            hook(self)

    def _filter_through(self, point: str, state_dict: StateDict) -> StateDict:
        for hook in self._optimizer_hooks[point].values():
            if (replaced := hook(self, state_dict)) is not None:
                state_dict = replaced
        return state_dict

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._optimizer_hooks["step_pre"], hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._optimizer_hooks["step_post"], hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return add_hook(self._optimizer_hooks["state_dict_pre"], hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return add_hook(self._optimizer_hooks["state_dict_post"], hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return add_hook(self._optimizer_hooks["load_state_dict_pre"], hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return add_hook(self._optimizer_hooks["load_state_dict_post"], hook, prepend)


def _use_grad_for_differentiable(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the `step` of an optimizer that was written after PyTorch's own."""

    @functools.wraps(func)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            return func(self, *args, **kwargs)

    return step


def _default_to_fused_or_foreach(params: Any, differentiable: bool, use_fused: bool = False) -> tuple[bool, bool]:
    return False, not differentiable and all(param is None or param.is_cuda for param in params)


def _get_capturable_supported_devices(supports_xla: bool = True) -> list[str]:
    return ["cuda"]


def _get_value(x: Any) -> Any:
    return x.item() if isinstance(x, torch.Tensor) else x


def _get_scalar_dtype(is_fused: bool | None = None) -> torch.dtype:
    return torch.float64 if torch.get_default_dtype() == torch.float64 and not is_fused else torch.float32
