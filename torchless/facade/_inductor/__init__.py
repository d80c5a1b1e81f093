"""The names of PyTorch's compiler that libraries use."""

from typing import Any

from torch._inductor import config
from torch.compiler import cudagraph_mark_step_begin

_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"triton.cudagraphs": True},
    "max-autotune-no-cudagraphs": {"max_autotune": True},
    "max-autotune": {"max_autotune": True, "triton.cudagraphs": True},
}


def list_mode_options(mode: str | None = None, dynamic: bool | None = None) -> dict[str, Any]:
    if mode is not None and mode not in _MODES:
        raise RuntimeError(f"Unrecognized mode={mode}, should be one of: {', '.join(_MODES)}")
    return dict(_MODES if mode is None else _MODES[mode])
