"""What the built-in optimizers share: each is a rule that updates one parameter from its gradient and its state.

A rule writes each buffer once, from one expression. One that is `_elementwise` is traced once a step for all parameters
that are alike, and runs as one kernel. Options reach kernels as arguments, so a new learning rate compiles nothing.
That makes `foreach` moot, and leaves `fused` one effect: half-precision parameters are stepped in float32.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT
from torchless.core.dispatch.state import active
from torchless.core.forms import torch_function
from torchless.core.lazy import fusion, observing
from torchless.core.primitives import multi_tensor
from torchless.core.tensor import devices
from torchless.core.tensor.layout import packed
from torchless.core.tensor.storage import Storage
from torchless.core.tensor.thread_state import grad_enabled
from torchless.errors import UnsupportedError

State = dict[str, Any]
Options = SimpleNamespace
Rule = Callable[[Any, Any, State, Options], None]

_COUNT, _FLOAT32 = packed((), torch.float32, devices.CPU), struct.Struct("f")
_PLAIN, _AS_THEY_ARE = frozenset([torch.Tensor]), frozenset([bool, int, float, list, type(None)])
_NON_NEGATIVE = (
    "lr",
    "eps",
    "weight_decay",
    "momentum",
    "alpha",
    "lr_decay",
    "initial_accumulator_value",
    "momentum_decay",
)


def _plain(option: Any) -> Any:
    if isinstance(option, tuple):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, torch.Tensor) else option


def _plain_options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in _AS_THEY_ARE else _plain(value) for name, value in group.items()}


def as_real(value: Any) -> Any:
    return torch.view_as_real(value) if isinstance(value, torch.Tensor) and value.is_complex() else value


def host_number(value: float) -> torch.Tensor:
    wide = torch.get_default_dtype() == torch.float64
    return torch.tensor(float(value), dtype=torch.float64 if wide else torch.float32, device="cpu")


def counted_state(param: torch.Tensor, *buffers: str) -> State:
    """A step count, and a zeroed buffer under each name."""
    return {"step": host_number(0)} | {name: torch.zeros_like(param) for name in buffers}


def count_step(state: State) -> Any:
    """A number, or in a CUDA graph a tensor, since each replay must count."""
    if type(state["step"]) is float:  # in a trace, and counted already
        return state["step"]
    if torch.cuda.is_current_stream_capturing():
        with observing.paused():
            state["step"] = state["step"].to(next(each.device for each in state.values() if each.is_cuda))
        return state["step"].add_(1)
    return _counted(state["step"])


def _counted(step: torch.Tensor) -> float:
    storage = step._storage
    if step._layout is not _COUNT or step._offset or type(storage) is not Storage or active or observing.observers:
        count = float(step.item()) + 1  # read first, or it would wait for the kernels before it
        step.add_(1)
        return count
    memory = fusion.writable(storage).array  # two ops would take longer than the update of a small parameter
    count = _FLOAT32.unpack_from(memory)[0] + 1
    _FLOAT32.pack_into(memory, 0, count)
    storage.version += 1
    return count


def scaled(buffer: torch.Tensor, factor: Any) -> torch.Tensor:
    """A term of the one expression that is then copied into `buffer`."""
    return buffer * factor if type(buffer) is multi_tensor.Symbol else fusion.fleeting(buffer * factor)


def average_square_(average: torch.Tensor, value: torch.Tensor, decay: float) -> torch.Tensor:
    return average.copy_(scaled(average, decay).addcmul(value, value, value=1 - decay))


def decayed(param: torch.Tensor, options: Options) -> torch.Tensor:
    """The value that a step starts from: the parameter, shrunk if its weight decay is decoupled."""
    if options.weight_decay and options.decoupled_weight_decay:
        return scaled(param, 1 - options.lr * options.weight_decay)
    return param


def _is_rerun(optimizer: UpdateRule) -> bool:
    """Whether a recording has taken the step. It must be all our own code, which changes nothing else."""
    is_ours = type(optimizer).__module__.startswith("torch.optim.")
    return is_ours and observing.rerun(UpdateRule.step, optimizer, optimizer._all_params())


class UpdateRule(Optimizer):
    _decoupled_weight_decay = False  # for optimizers that have no such option
    _takes_sparse = False  # gradients
    _elementwise = False  # once there is a state, `_apply` uses only what a `multi_tensor.Symbol` has

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in _NON_NEGATIVE:
            value = _plain(defaults.get(name, 0))
            if not all(part is None or part >= 0 for part in (value if isinstance(value, tuple) else [value])):
                raise ValueError(f"Invalid {name} value: {value}")
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())):
            raise ValueError(f"Invalid beta parameters: {defaults['betas']}")
        if defaults.get("fused") and defaults.get("foreach"):
            raise RuntimeError("Choose either fused=True or foreach=True")
        if defaults.get("differentiable"):
            raise UnsupportedError(
                "differentiable=True is not supported, because steps update their buffers in place. "
                "Write the update with out-of-place ops to differentiate through it."
            )
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Older versions of PyTorch saved fewer options, and counted steps in plain numbers.
        for group in self.param_groups:
            group.update(self.defaults | group)
        for entry in self.state.values():
            if isinstance(entry, dict) and isinstance(entry.get("step"), (int, float)):
                entry["step"] = host_number(entry["step"])

    def _apply(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        raise NotImplementedError

    def _is_under_way(self, param: torch.Tensor, state: State, options: Options) -> bool:
        """Whether `_apply` will add nothing to the state."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None and observing.current() and _is_rerun(self):
            return None
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        absent = {"decoupled_weight_decay": self._decoupled_weight_decay, "weight_decay": 0, "maximize": False}
        capturing = torch.cuda.is_current_stream_capturing()
        with grad_enabled(False):
            for group in self.param_groups:
                if group.get("capturable") is False and capturing:
                    raise RuntimeError(f"To capture a step of {type(self).__name__} in a graph, pass capturable=True")
                options = Options(**absent | _plain_options(group))
                params = group["params"]
                if self._elementwise and not (
                    capturing or active or any(map(torch_function.overrides, {*map(type, params)}))
                ):
                    params = self._step_alike(params, options)
                if params:
                    self._step_each(params, options)
        return loss

    def _step_alike(self, params: list[torch.Tensor], options: Options) -> list[torch.Tensor]:
        """Returns those that it could not take."""
        kinds: dict[tuple[Any, ...], list[multi_tensor.Row]] = {}
        others, states = [], self.state
        for param in params:
            if (grad := param.grad) is None:
                continue
            is_new = not (state := states.get(param, {}))
            if type(grad) is not torch.Tensor or (is_new and not multi_tensor.suits((param, grad))):
                others.append(param)
                continue
            is_under_way = self._is_under_way(param, state, options)
            if is_new and state:
                states[param] = state
            buffers = dict(state)
            step, row = buffers.pop("step", None), (param, grad, *buffers.values())
            if is_under_way and _PLAIN.issuperset(map(type, row[2:])) and multi_tensor.suits(row):
                layout, count = param._layout, None if step is None else _counted(step)
                kinds.setdefault((layout.dtype, layout.device, count, *buffers), []).append(row)
            else:
                others.append(param)
        for (dtype, _, count, *names), rows in kinds.items():
            multi_tensor.update(functools.partial(self._trace, self._rule(dtype, options), count, names, options), rows)
        return others

    @staticmethod
    def _trace(rule: Rule, count: float | None, names: list[str], options: Options, *row: Any) -> None:
        rule(row[0], row[1], dict(zip(names, row[2:], strict=True), step=count), options)

    def _step_each(self, params: list[torch.Tensor], options: Options) -> None:
        with torch.autocast("cuda", enabled=False):
            for param in params:
                if param.grad is not None:
                    if param.grad.is_sparse:
                        self._check_sparse(vars(options))
                    self._rule(param.dtype, options)(param, param.grad, state := self.state.get(param, {}), options)
                    if state:
                        self.state[param] = state

    def _rule(self, dtype: torch.dtype, options: Options) -> Rule:
        widens = getattr(options, "fused", False) and dtype in (torch.float16, torch.bfloat16)
        return self._step_in_float32 if widens else self._step_one

    def _check_sparse(self, group: dict[str, Any]) -> None:
        name = type(self).__name__
        if not self._takes_sparse:
            raise RuntimeError(f"{name} does not support sparse gradients. Use SparseAdam, Adagrad or SGD.")
        for option in ("fused", "weight_decay"):
            if group.get(option):
                raise RuntimeError(f"{name}'s {option} option is not compatible with sparse gradients")

    def _step_in_float32(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        """Rounds only what it stores, as PyTorch's fused kernels do. In float16, `eps` and small squares would be 0."""
        wide = {name: value if name == "step" or value is None else value.float() for name, value in state.items()}
        self._step_one(stepped := param.float(), grad.float(), wide, options)
        param.copy_(stepped)
        for name, value in wide.items():
            if name == "step" or value is None:
                state[name] = value
            elif state.get(name) is None:
                state[name] = value.to(param.dtype)
            else:
                state[name].copy_(value)

    def _step_one(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        if options.maximize:
            grad = -grad
        if options.weight_decay and not options.decoupled_weight_decay:
            grad = grad.add(param, alpha=options.weight_decay)
        self._apply(param, grad, state, options)


class AdaptiveRule(UpdateRule):
    """A rule with buffers from its first step on, which treats a complex number as two real ones."""

    def _new_state(self, param: torch.Tensor, options: Options) -> State:
        raise NotImplementedError

    def _update(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        raise NotImplementedError

    def _is_under_way(self, param: torch.Tensor, state: State, options: Options) -> bool:
        if not state:
            state.update(self._new_state(param, options))
        return True

    def _apply(self, param: torch.Tensor, grad: torch.Tensor, state: State, options: Options) -> None:
        self._is_under_way(param, state, options)
        if isinstance(param, torch.Tensor) and param.is_complex():
            param, grad = as_real(param), as_real(grad)
            state = {name: as_real(value) for name, value in state.items()}
        self._update(param, grad, state, options)
