"""Get and set a model's state under its plain names, whatever wraps the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn


@dataclass
class StateDictOptions:
    full_state_dict: bool = False  # nothing is sharded, so every state dict is full
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False


def _plain_name(model: Any, key: str) -> str:
    """`key` without the steps through DistributedDataParallel and torch.compile."""
    kept = []
    for part in key.split("."):
        if part != "_orig_mod" and not isinstance(model, nn.parallel.DistributedDataParallel):
            kept.append(part)
        model = getattr(model, part, None)
    return ".".join(kept)


def get_model_state_dict(model: nn.Module, *, options: StateDictOptions | None = None) -> dict[str, Any]:
    options = options or StateDictOptions()
    state = model.state_dict()
    if options.ignore_frozen_params:
        frozen = {name for name, param in model.named_parameters(remove_duplicate=False) if not param.requires_grad}
        state = {key: value for key, value in state.items() if key not in frozen}
    if options.cpu_offload:
        if options.full_state_dict and distributed.is_initialized() and distributed.get_rank() != 0:
            return {}
        state = {key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
    return {_plain_name(model, key): value for key, value in state.items()}


def set_model_state_dict(
    model: nn.Module, model_state_dict: dict[str, Any], *, options: StateDictOptions | None = None
) -> Any:
    """Load the state. A model with tensors on `meta` takes the loaded tensors as its own."""
    options = options or StateDictOptions()
    if options.broadcast_from_rank0:
        shared = [model_state_dict]
        distributed.broadcast_object_list(shared, src=0)
        model_state_dict = shared[0]
    current = model.state_dict()
    keys = {_plain_name(model, key): key for key in current}
    state = {keys.get(name, name): value for name, value in model_state_dict.items()}
    devices = {value.device for value in current.values() if isinstance(value, torch.Tensor) and value.ndim}
    physical = devices - {torch.device("meta")}
    assign = physical != devices
    if options.full_state_dict or options.broadcast_from_rank0:
        if len(physical) > 1:
            raise ValueError("Multiple devices found")
        device = physical.pop() if physical else "cpu"
        # What the checkpoint lacks is kept and not reported, so a model can be loaded shard by shard.
        state = current | {
            key: value.to(device) if assign and isinstance(value, torch.Tensor) else value
            for key, value in state.items()
        }
    return model.load_state_dict(state, strict=options.strict, assign=assign)
