"""Get and set a model's and its optimizers' state under the parameters' plain names, whatever wraps or shards them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import _CHECKPOINT_WRAPPED_MODULE
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

State = dict[str, Any]
Optimizers = Optimizer | Iterable[Optimizer]


@dataclass
class StateDictOptions:
    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False


def _plain_name(model: Any, key: str) -> str:
    """`key` without the steps through DistributedDataParallel, torch.compile and activation checkpoints."""
    kept = []
    for part in key.split("."):
        is_replica = part == "module" and isinstance(model, nn.parallel.DistributedDataParallel)
        if part not in ("_orig_mod", _CHECKPOINT_WRAPPED_MODULE) and not is_replica:
            kept.append(part)
        model = getattr(model, part, None)
    return ".".join(kept)


def _names(model: nn.Module) -> dict[Any, str]:
    """Of the parameters. A tied one goes by its first name."""
    model.state_dict()  # a sharded module puts its shards back in place for this
    return {param: _plain_name(model, key) for key, param in model.named_parameters()}


def _delivered(state: State, options: StateDictOptions) -> State:
    keeps = not (
        options.full_state_dict and options.cpu_offload and distributed.is_initialized() and distributed.get_rank()
    )

    def deliver(value: Any) -> Any:
        if options.full_state_dict and isinstance(value, DTensor):
            value = value.full_tensor()
        return None if not keeps else value.cpu() if options.cpu_offload and isinstance(value, Tensor) else value

    state = tree_map(deliver, state) if options.full_state_dict or options.cpu_offload else state
    return state if keeps else {}


def _received(state: State | None, options: StateDictOptions) -> tuple[State, Callable[[Any, Any], Any]]:
    """The state, and `place(value, like)`, which cuts a whole tensor of it as `like` is cut.

    If rank 0 alone has the state, the others get an outline of it, and each tensor's values only when it is placed.
    """
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 needs full_state_dict=True")
    spreads = options.broadcast_from_rank0 and distributed.is_initialized()
    if spreads:
        outline = [tree_map(lambda value: value.to("meta") if isinstance(value, Tensor) else value, state)]
        distributed.broadcast_object_list(outline, src=0)
        state = outline[0] if distributed.get_rank() else state

    def place(value: Any, like: Any) -> Any:
        if not options.full_state_dict or not isinstance(value, Tensor) or isinstance(value, DTensor):
            return value
        if spreads:
            distributed.broadcast(value := torch.empty_like(value, device="cpu") if value.is_meta else value, src=0)
        if not isinstance(like, DTensor) or value.shape != like.shape:
            return value
        return distribute_tensor(value.detach(), *like._spec, src_data_rank=None).to(
            value.device if like.is_meta else like.device
        )

    return state or {}, place


def get_model_state_dict(
    model: nn.Module, *, submodules: Collection[nn.Module] | None = None, options: StateDictOptions | None = None
) -> State:
    options = options or StateDictOptions()
    state = {_plain_name(model, key): value for key, value in model.state_dict().items()}
    for key, param in model.named_parameters(remove_duplicate=False) if options.ignore_frozen_params else ():
        if not param.requires_grad:
            state.pop(_plain_name(model, key), None)
    if submodules:
        prefixes = [f"{_plain_name(model, key)}." for key, module in model.named_modules() if module in submodules]
        state = {
            name if options.keep_submodule_prefixes else name.removeprefix(prefix): value
            for name, value in state.items()
            for prefix in prefixes
            if name.startswith(prefix)
        }
    return _delivered(state, options)


def set_model_state_dict(model: nn.Module, model_state_dict: State, *, options: StateDictOptions | None = None) -> Any:
    """A model with tensors on `meta` takes the loaded tensors as its own."""
    options, current = options or StateDictOptions(), model.state_dict()
    given, place = _received(model_state_dict, options)
    keys = {_plain_name(model, key): key for key in current}
    state = {keys.get(name, name): place(value, current.get(keys.get(name, name))) for name, value in given.items()}
    devices = {value.device for value in current.values() if isinstance(value, Tensor) and value.ndim}
    physical = devices - {torch.device("meta")}
    assign = physical != devices
    if options.full_state_dict and assign:
        if len(physical) > 1:
            raise ValueError("Multiple devices found")
        for key, value in state.items():
            home = value.device_mesh.device_type if isinstance(value, DTensor) else "cpu"
            state[key] = value.to(next(iter(physical), home)) if isinstance(value, Tensor) else value
    if options.full_state_dict:  # what the checkpoint lacks is kept and not reported, so it can come file by file
        state = current | state
    return model.load_state_dict(state, strict=options.strict, assign=assign)


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _parameters(optimizer: Optimizer) -> Iterator[Any]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _make_state(optimizer: Optimizer) -> None:
    """A checkpoint is loaded into existing tensors, and an optimizer makes those in its first step."""
    if optimizer.state or any(param.grad is not None for param in _parameters(optimizer)):
        return
    rates = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group]
    for param in _parameters(optimizer):
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    try:
        for group, rate in rates:
            group["lr"] = rate * 0
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate
        optimizer.zero_grad()


def get_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    options: StateDictOptions | None = None,
) -> State:
    options, names = options or StateDictOptions(), _names(model)
    states: State = {}
    groups: list[State] = []
    for optimizer in _listed(optimizers):
        _make_state(optimizer)
        own, listed = optimizer.state_dict(), [names[param] for param in _parameters(optimizer)]
        states |= {listed[at]: dict(state) for at, state in own["state"].items()}
        groups += [group | {"params": [listed[at] for at in group["params"]]} for group in own["param_groups"]]
    if not options.flatten_optimizer_state_dict:
        return _delivered({"state": states, "param_groups": groups}, options)
    flat = {f"state.{name}.{key}": value for name, state in states.items() for key, value in state.items()}
    for group in groups:
        flat |= {
            f"param_groups.{name}.{key}": group[key] for name in group["params"] for key in group if key != "params"
        }
    return _delivered(flat, options)


def _unflattened(flat: State) -> State:
    parts: dict[str, State] = {"state": {}, "param_groups": {}}
    for path, value in flat.items():
        part, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        parts[part].setdefault(name, {})[key] = value
    return parts | {"param_groups": [group | {"params": [name]} for name, group in parts["param_groups"].items()]}


def set_optimizer_state_dict(
    model: nn.Module, optimizers: Optimizers, optim_state_dict: State | None, *, options: StateDictOptions | None = None
) -> None:
    options, names = options or StateDictOptions(), _names(model)
    given, place = _received(optim_state_dict, options)
    given = given if "param_groups" in given else _unflattened(given)
    group_of = {name: group for group in given["param_groups"] for name in group["params"]}
    for optimizer in _listed(optimizers):
        states, groups = {}, []
        for group in optimizer.param_groups:
            own = [names[param] for param in group["params"]]
            if own and options.strict and group_of.keys().isdisjoint(own):
                raise RuntimeError(f"The state dict has no parameter group for {own[0]!r}")
            groups.append(next((group_of[name] for name in own if name in group_of), group) | {"params": own})
            for name, param in zip(own, group["params"]):
                if name in given.get("state", ()):
                    states[name] = {key: place(value, param) for key, value in given["state"][name].items()}
                elif options.strict and optimizer.state.get(param):
                    raise RuntimeError(f"The state dict has no optimizer state for {name!r}")
        optimizer.load_state_dict({"state": states, "param_groups": groups})


def get_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: Collection[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> tuple[State, State]:
    of_model = get_model_state_dict(model, submodules=submodules, options=options)
    return of_model, get_optimizer_state_dict(model, optimizers, options=options)


def set_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    model_state_dict: State,
    optim_state_dict: State,
    options: StateDictOptions | None = None,
) -> Any:
    set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return set_model_state_dict(model, model_state_dict, options=options)
