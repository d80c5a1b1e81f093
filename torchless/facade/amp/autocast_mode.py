"""Regions in which each op runs in the precision that suits it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.amp._policy import cast as _cast
from torch.amp._policy import follow_switches, state


def is_autocast_available(device_type: str) -> bool:
    return torch.device(device_type).type in state.dtypes


def _checked(device_type: str) -> str:
    if device_type in state.dtypes:
        return device_type
    if not is_autocast_available(device_type):
        raise RuntimeError(f"User specified an unsupported autocast device_type '{device_type}'")
    return torch.device(device_type).type


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _checked(device_type) in state.enabled


def set_autocast_enabled(device_type: str, enabled: bool) -> None:
    (state.enabled.add if enabled else state.enabled.discard)(_checked(device_type))
    follow_switches()


def get_autocast_dtype(device_type: str) -> torch.dtype:
    return state.dtypes[_checked(device_type)]


def get_autocast_gpu_dtype() -> torch.dtype:
    return get_autocast_dtype("cuda")


def get_autocast_cpu_dtype() -> torch.dtype:
    return get_autocast_dtype("cpu")


def is_autocast_cpu_enabled() -> bool:
    return is_autocast_enabled("cpu")


def is_autocast_cache_enabled() -> bool:
    """Programs pass the answer on to `autocast`, which keeps no casts either way."""
    return state.cache_enabled


def clear_autocast_cache() -> None:
    """`autocast` keeps no casts."""


def set_autocast_dtype(device_type: str, dtype: torch.dtype) -> None:
    state.dtypes[_checked(device_type)] = dtype


class autocast:
    """A context manager and decorator. Weights are cast at each use, so `cache_enabled` has nothing to keep."""

    def __init__(
        self,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"Expected `device_type` of type `str`, got: `{type(device_type)}`")
        self.device = _checked(device_type)
        self.fast_dtype = get_autocast_dtype(device_type) if dtype is None else dtype
        if enabled and self.device == "cuda" and not torch.cuda.is_available():
            warnings.warn("CUDA is not available. Disabling autocast.", stacklevel=2)
            enabled = False
        elif enabled and self.device != "cuda" and self.fast_dtype not in (torch.float16, torch.bfloat16):
            warnings.warn(
                f"In {self.device} autocast, the target dtype is not supported. Disabling autocast.", stacklevel=2
            )
            enabled = False
        self._enabled = enabled
        self._cache_enabled = state.cache_enabled if cache_enabled is None else cache_enabled

    def _switch(self, dtype: torch.dtype, enabled: bool, cache_enabled: bool) -> None:
        state.cache_enabled = cache_enabled
        set_autocast_dtype(self.device, dtype)
        set_autocast_enabled(self.device, enabled)

    def __enter__(self) -> autocast:
        state.outer.append((get_autocast_dtype(self.device), is_autocast_enabled(self.device), state.cache_enabled))
        self._switch(self.fast_dtype, self._enabled, self._cache_enabled)
        return self

    def __exit__(self, *exception: object) -> None:
        self._switch(*state.outer.pop())

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def in_region(*args: Any, **kwargs: Any) -> Any:
            with self:
                return func(*args, **kwargs)

        return in_region


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: torch.dtype | None = None
) -> Any:
    """Decorates `Function.forward`. With `cast_inputs`, it runs in that dtype and outside autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        ctx._dtype, ctx._fwd_used_autocast = get_autocast_dtype(device_type), enabled and cast_inputs is None
        if not enabled or cast_inputs is None:
            return fwd(ctx, *args, **kwargs)
        with autocast(device_type, enabled=False):
            args, kwargs = _cast((args, kwargs), device_type, cast_inputs)
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates `Function.backward`, so that it runs under the autocast state of its forward."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *args, **kwargs)

    return backward
