"""Modules that recompute or offload their activations, and keep their names in a state dict."""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

_CHECKPOINT_WRAPPED_MODULE = "_checkpoint_wrapped_module"
_CHECKPOINT_PREFIX = f"{_CHECKPOINT_WRAPPED_MODULE}."


class CheckpointImpl(enum.Enum):
    REENTRANT, NO_REENTRANT = 1, 2


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    state.update({new + key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(old)})


def _hide_wrapper(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix + _CHECKPOINT_PREFIX, prefix)


def _show_wrapper(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, prefix + _CHECKPOINT_PREFIX)


class ActivationWrapper(nn.Module):
    def __init__(self, mod: nn.Module) -> None:
        super().__init__()
        self._checkpoint_wrapped_module = mod
        self.register_state_dict_post_hook(_hide_wrapper)
        self.register_load_state_dict_pre_hook(_show_wrapper)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__(_CHECKPOINT_WRAPPED_MODULE), name)

    def __getitem__(self, key: int) -> Any:
        return self._checkpoint_wrapped_module[key]  # type: ignore[index]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        for name, param in super().named_parameters(*args, **kwargs):
            yield name.replace(_CHECKPOINT_PREFIX, ""), param


class OffloadWrapper(ActivationWrapper):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with save_on_cpu(pin_memory=True):
            return self._checkpoint_wrapped_module(*args, **kwargs)


class CheckpointWrapper(ActivationWrapper):
    def __init__(
        self,
        mod: nn.Module,
        checkpoint_impl: CheckpointImpl = CheckpointImpl.NO_REENTRANT,
        checkpoint_fn: Callable[..., Any] | None = None,
        **checkpoint_fn_kwargs: Any,
    ) -> None:
        super().__init__(mod)
        self.checkpoint_impl = checkpoint_impl
        default = functools.partial(checkpoint, use_reentrant=checkpoint_impl is CheckpointImpl.REENTRANT)
        self.checkpoint_fn = functools.partial(checkpoint_fn or default, **checkpoint_fn_kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.checkpoint_impl is CheckpointImpl.NO_REENTRANT or not kwargs:
            return self.checkpoint_fn(self._checkpoint_wrapped_module, *args, **kwargs)

        def by_position(*values: Any) -> Any:  # the only way for a reentrant checkpoint to see a tensor
            return self._checkpoint_wrapped_module(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))

        return self.checkpoint_fn(by_position, *args, *kwargs.values())


def offload_wrapper(module: nn.Module) -> nn.Module:
    return OffloadWrapper(module)


def checkpoint_wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    return CheckpointWrapper(module, *args, **kwargs)


def apply_activation_checkpointing(
    model: nn.Module,
    checkpoint_wrapper_fn: Callable[[nn.Module], nn.Module] = checkpoint_wrapper,
    check_fn: Callable[[nn.Module], bool] = lambda module: True,
    auto_wrap_policy: Callable[..., bool] | None = None,
) -> None:
    """Wrap the submodules that `auto_wrap_policy` chooses, or else `check_fn`."""
    policy = auto_wrap_policy or (lambda module, recurse, nonwrapped_numel: recurse or check_fn(module))

    def wrap_inside(parent: nn.Module) -> int:
        """Returns how many parameter values are now inside wrappers."""
        wrapped = 0
        for name, child in list(parent.named_children()):
            numel = sum(param.numel() for param in child.parameters())
            if policy(module=child, recurse=True, nonwrapped_numel=numel):
                inside = wrap_inside(child)
                if policy(module=child, recurse=False, nonwrapped_numel=numel - inside):
                    setattr(parent, name, checkpoint_wrapper_fn(child))
                    inside = numel
                wrapped += inside
        return wrapped

    wrap_inside(model)
