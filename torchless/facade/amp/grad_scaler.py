"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

import enum
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

__all__ = ["GradScaler", "OptState"]
_RULES = ("growth_factor", "backoff_factor", "growth_interval")
ByDevice = dict[torch.device, Tensor]


class OptState(enum.Enum):
    READY = 0
    UNSCALED = 1
    STEPPED = 2


def _refresh_per_optimizer_state() -> dict[str, Any]:
    return {"stage": OptState.READY, "found_inf_per_device": {}}


class _MultiDeviceReplicator:
    """Gives one copy of a tensor for each device."""

    def __init__(self, master_tensor: Tensor) -> None:
        self.master = master_tensor
        self._per_device_tensors: ByDevice = {}

    def get(self, device: torch.device) -> Tensor:
        if device not in self._per_device_tensors:
            self._per_device_tensors[device] = self.master.to(device, copy=True)
        return self._per_device_tensors[device]


class GradScaler:
    """Skips any step whose gradients overflowed and lowers the scale; raises it after a run of good steps.

    Trainers override and read its private members, so they have PyTorch's names and meanings.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and device == "cuda" and not torch.cuda.is_available():
            warnings.warn("GradScaler is enabled, but CUDA is not available. Disabling.", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError("The growth factor must be > 1.0 and the backoff factor < 1.0.")
        self._device, self._enabled = device, enabled
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._init_scale, self._init_growth_tracker, self._growth_interval = init_scale, 0, growth_interval
        self._scale: Any = None  # both become tensors at the first `scale`, on its device
        self._growth_tracker: Any = None
        self._per_optimizer_states: dict[int, dict[str, Any]] = defaultdict(_refresh_per_optimizer_state)

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        self._scale = torch.tensor(self._init_scale, dtype=torch.float32, device=dev)
        self._growth_tracker = torch.tensor(self._init_growth_tracker, dtype=torch.int32, device=dev)

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[Tensor, Tensor]:
        if self._scale is None:
            raise AssertionError(f"{funcname}() was called before any loss had gone through scale().")
        return self._scale, self._growth_tracker

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            if self._scale is None:
                self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale.to(outputs.device)
        if not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, (list, tuple)) else scaled

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> ByDevice:
        grads = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        if not allow_fp16 and any(grad.dtype == torch.float16 for grad in grads):
            raise ValueError("Attempting to unscale FP16 gradients.")
        factors, flags = _MultiDeviceReplicator(inv_scale), _MultiDeviceReplicator(found_inf)
        with torch.no_grad():
            for device in dict.fromkeys(grad.device for grad in grads):
                here = [grad._values() if grad.is_sparse else grad for grad in grads if grad.device == device]
                torch._amp_foreach_non_finite_check_and_unscale_(here, flags.get(device), factors.get(device))
        return flags._per_device_tensors

    def _look_for_overflow(self, optimizer: Any, inv_scale: Tensor, allow_fp16: bool) -> ByDevice:
        found = self._unscale_grads_(optimizer, inv_scale, torch.zeros_like(inv_scale), allow_fp16)
        self._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = found
        return found

    def _check_inf_per_device(self, optimizer: Any) -> ByDevice:
        scale, _ = self._check_scale_growth_tracker("_check_inf_per_device")
        return self._look_for_overflow(optimizer, torch.ones_like(scale), True)

    def _found_inf_per_device(self, optimizer: Any) -> Any:
        return self._per_optimizer_states[id(optimizer)]["found_inf_per_device"]

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("unscale_")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("unscale_() is being called after step().")
        if state["stage"] is OptState.UNSCALED:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update().")
        self._look_for_overflow(optimizer, scale.reciprocal(), False)
        state["stage"] = OptState.UNSCALED

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return None if any(optimizer_state["found_inf_per_device"].values()) else optimizer.step(*args, **kwargs)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        if not state["found_inf_per_device"]:
            raise AssertionError("No inf checks were recorded for this optimizer.")
        result = self._maybe_opt_step(optimizer, state, *args, **kwargs)
        state["stage"] = OptState.STEPPED
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled:
            return
        scale, tracker = self._check_scale_growth_tracker("update")
        states = self._per_optimizer_states.values()
        flags = [flag.to(scale.device) for state in states for flag in state["found_inf_per_device"].values()]
        if new_scale is not None:
            scale.fill_(float(new_scale))
        elif not flags:
            raise AssertionError("No inf checks were recorded prior to update.")
        else:
            rules = self._growth_factor, self._backoff_factor, self._growth_interval
            torch._amp_update_scale_(scale, tracker, sum(flags[1:], flags[0]), *rules)
        self._per_optimizer_states = defaultdict(_refresh_per_optimizer_state)

    def is_enabled(self) -> bool:
        return self._enabled

    def _get_scale_async(self) -> Any:
        return self._scale

    def get_scale(self) -> float:
        if not self._enabled:
            return 1.0
        return self._init_scale if self._scale is None else float(self._scale)

    def _get_growth_tracker(self) -> int:
        return self._init_growth_tracker if self._growth_tracker is None else int(self._growth_tracker)

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        rules = {key: getattr(self, f"_{key}") for key in _RULES}
        return (
            {"scale": self.get_scale(), **rules, "_growth_tracker": self._get_growth_tracker()} if self._enabled else {}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError(
                "The source state dict is empty, possibly because it was saved from a disabled GradScaler."
            )
        vars(self).update({f"_{key}": state_dict[key] for key in _RULES})
        self._init_scale, self._init_growth_tracker = state_dict["scale"], state_dict["_growth_tracker"]
        if self._scale is not None:
            self._scale.fill_(self._init_scale)
            self._growth_tracker.fill_(self._init_growth_tracker)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._scale, float):  # pickled when these were plain numbers
            self._init_scale, self._init_growth_tracker = self._scale, self._growth_tracker
            self._scale = self._growth_tracker = None
            self._per_optimizer_states = defaultdict(_refresh_per_optimizer_state)
