"""Replace a module's tensor with a function of other tensors, computed whenever it is read."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

_cache_enabled = 0
_cache: dict[tuple[int, str], Tensor] = {}


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Compute each parametrized tensor at most once within the block."""
    global _cache_enabled
    _cache_enabled += 1
    try:
        yield
    finally:
        _cache_enabled -= 1
        if not _cache_enabled:
            _cache.clear()


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _require_alike(result: Any, expected: Tensor) -> None:
    if not isinstance(result, Tensor):
        raise ValueError(f"A parametrization must return a tensor. Got {type(result).__name__}.")
    for aspect in ("dtype", "shape"):
        if (before := getattr(expected, aspect)) != (after := getattr(result, aspect)):
            raise ValueError(
                f"Registering a parametrization may not change the {aspect} of the tensor, unless `unsafe` flag is "
                f"enabled. It changed from {before} to {after}."
            )


class ParametrizationList(ModuleList):
    """A chain of parametrizations, holding its inputs as `original`, or as `original0`, `original1` and so on."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList requires one or more modules.")
        super().__init__(modules)
        self.unsafe, expected = unsafe, original.detach()
        inputs: Any = original
        with torch.no_grad():
            for module in reversed(modules):
                with contextlib.suppress(NotImplementedError):
                    inputs = module.right_inverse(inputs) if hasattr(module, "right_inverse") else inputs
        self.is_tensor = isinstance(inputs, Tensor)
        self.ntensors = 1 if self.is_tensor else len(inputs)
        if self.is_tensor:
            _register(self, "original", original)  # the same object, so that optimizers keep training it
            self._store(inputs)
        else:
            for name, tensor in zip(self._names, inputs):
                tensor = Parameter(tensor, False) if isinstance(original, Parameter) else tensor
                _register(self, name, tensor.requires_grad_(original.requires_grad))
        if not unsafe:
            _require_alike(self(), expected)

    @property
    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _store(self, inputs: Any) -> None:
        tensors = [inputs] if self.is_tensor else inputs
        if len(tensors) != self.ntensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise ValueError(f"'right_inverse' must return {self.ntensors} tensor(s).")
        for name, tensor in zip(self._names, tensors):
            original = getattr(self, name)
            if tensor.dtype != original.dtype:
                raise ValueError(f"'right_inverse' may not change the dtype from {original.dtype} to {tensor.dtype}.")
            original.data = tensor.detach()

    def right_inverse(self, value: Any) -> None:
        with torch.no_grad():
            for module in reversed(self):
                if not hasattr(module, "right_inverse"):
                    raise RuntimeError(f"parametrization {type(module).__name__} does not implement right_inverse.")
                value = module.right_inverse(value)
        self._store(value)

    def forward(self) -> Tensor:
        first, *rest = self
        value = first(*(getattr(self, name) for name in self._names))
        for module in rest:
            value = module(value)
        return value


def _refuse_pickling(module: Module) -> None:
    raise RuntimeError("Serialization of parametrized modules is only supported through state_dict().")


def _copy_by_attributes(module: Module, memo: dict[int, Any]) -> Module:
    # The copy gets a class of its own, so that removing a parametrization from one leaves the other whole.
    kind = type(module)
    replica: Module = object.__new__(type(kind.__name__, kind.__bases__, dict(vars(kind))))
    memo[id(module)] = replica
    replica.__dict__.update(copy.deepcopy(module.__dict__, memo))
    return replica


def _computed_property(name: str) -> property:
    def read(module: Module) -> Tensor:
        if not _cache_enabled:
            return module.parametrizations[name]()
        if (key := (id(module), name)) not in _cache:
            _cache[key] = module.parametrizations[name]()
        return _cache[key]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            current = getattr(module, tensor_name)
            _require_alike(parametrization(current), current)
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    if tensor_name not in module._parameters and tensor_name not in module._buffers:
        raise ValueError(f"Module '{module}' does not have a parameter or a buffer with name '{tensor_name}'")
    chain = ParametrizationList([parametrization], getattr(module, tensor_name), unsafe)
    delattr(module, tensor_name)
    if not is_parametrized(module):  # properties live on classes, so the module needs one to itself
        base = type(module)
        copier = getattr(base, "__deepcopy__", _copy_by_attributes)
        methods = {"__getstate__": _refuse_pickling, "__deepcopy__": copier}
        module.__class__ = type(f"Parametrized{base.__name__}", (base,), methods)
        module.parametrizations = ModuleDict()
    setattr(type(module), tensor_name, _computed_property(tensor_name))
    module.parametrizations[tensor_name] = chain
    return module


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    chains = getattr(module, "parametrizations", None)
    return isinstance(chains, ModuleDict) and (len(chains) > 0 if tensor_name is None else tensor_name in chains)


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Module:
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"Module {module} does not have a parametrization on {tensor_name}")
    chain = module.parametrizations[tensor_name]
    if chain.is_tensor:
        tensor = chain.original
        if leave_parametrized:
            tensor.data = getattr(module, tensor_name).detach()
    elif leave_parametrized:
        tensor = getattr(module, tensor_name)
        tensor = Parameter(tensor) if tensor.requires_grad else tensor
    else:
        raise ValueError("This tensor has several originals, so it needs leave_parametrized=True.")
    base = type_before_parametrizations(module)
    delattr(type(module), tensor_name)
    del module.parametrizations[tensor_name]
    _register(module, tensor_name, tensor)
    if not is_parametrized(module):
        del module.parametrizations
        module.__class__ = base
    return module


def type_before_parametrizations(module: Module) -> type:
    return type(module).__bases__[0] if is_parametrized(module) else type(module)
