"""Gather a module tree's state dict, and load one into it."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

if TYPE_CHECKING:
    from torch.nn.modules.module import Module

_EXTRA_STATE_KEY_SUFFIX = "_extra_state"


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and persistent buffers of `module` itself."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def gather(module: Module, destination: Any, prefix: str, keep_vars: bool) -> Any:
    if destination is None:
        destination = OrderedDict()
        destination._metadata = OrderedDict()
    metadata = {"version": module._version}
    if hasattr(destination, "_metadata"):
        destination._metadata[prefix[:-1]] = metadata
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, keep_vars)
    module._save_to_state_dict(destination, prefix, keep_vars)
    for name, child in module._modules.items():
        if child is not None:
            child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    for hook in module._state_dict_hooks.values():
        if (replacement := hook(module, destination, prefix, metadata)) is not None:
            if getattr(hook, "_from_public_api", False):
                raise RuntimeError("state_dict post-hook must return None")
            destination = replacement
    return destination


def load_tensor(module: Module, name: str, key: str, saved: Any, assign: bool) -> str | None:
    """Copy or assign `saved` to the module's tensor `name`. Returns what went wrong, if anything did."""
    current = module._parameters[name] if name in module._parameters else module._buffers[name]
    assert current is not None
    if not isinstance(saved, Tensor):
        return f'While copying the parameter named "{key}", expected torch.Tensor but received {type(saved)}'
    if not is_lazy(current):
        if current.dim() == 0 and saved.shape == (1,):  # how old files hold scalars
            saved = saved[0]
        if saved.shape != current.shape:
            return (
                f"size mismatch for {key}: copying a param with shape {saved.shape} from checkpoint, "
                f"the shape in current model is {current.shape}."
            )
    if current.is_meta and not saved.is_meta and not assign:
        warnings.warn(f"for {key}: copying to a meta parameter is a no-op. Pass `assign=True` instead.", stacklevel=2)
    try:
        with torch.no_grad():
            if not assign:
                current.copy_(saved)
            elif not isinstance(current, Parameter):
                setattr(module, name, saved)
            elif isinstance(saved, Parameter):
                setattr(module, name, saved.requires_grad_(current.requires_grad))
            else:
                setattr(module, name, Parameter(saved, current.requires_grad))
    except Exception as error:
        return f'While copying the parameter named "{key}", an exception occurred : {error.args}.'
    return None


def load(root: Module, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> _IncompatibleKeys:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected state_dict to be dict-like, got {type(state_dict)}.")
    metadata = getattr(state_dict, "_metadata", None) or {}
    report = _IncompatibleKeys([], [])
    errors: list[str] = []

    def visit(module: Module, entries: dict[str, Any], prefix: str) -> None:
        local = dict(metadata.get(prefix[:-1], {}))
        if assign:
            local["assign_to_params_buffers"] = True
        module._load_from_state_dict(entries, prefix, local, True, *report, errors)
        for name, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                visit(child, {key: value for key, value in entries.items() if key.startswith(inner)}, inner)
        for hook in module._load_state_dict_post_hooks.values():
            if hook(module, report) is not None:
                raise AssertionError("A load_state_dict post-hook must change the keys in place and return None.")

    visit(root, OrderedDict(state_dict), "")
    if strict:
        for kind, keys in (("Unexpected", report.unexpected_keys), ("Missing", report.missing_keys)):
            if keys:
                listed = ", ".join(f'"{key}"' for key in keys)
                errors.insert(0, f"{kind} key(s) in state_dict: {listed}. ")
    if errors:
        raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(root).__name__}:", *errors]))
    return report
