"""`torchless.register_op`: a missing op, added from the user's own code."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from torchless import hook

Function = TypeVar("Function", bound=Callable[..., Any])
_CONSTANTS = (bool, int, float, str, slice, type(None))
_KEPT_GRAPHS = 256
_registered: set[str] = set()


def register_op(*names: str) -> Callable[[Function], Function]:
    """Serve a function of tinygrad tensors as a PyTorch op, on every device and with its gradient.

    A short name such as `"softclip"` gives `torch.softclip`, `Tensor.softclip` and `Tensor.softclip_`. A full one such
    as `"torch.nn.functional.softclip"` gives just that. The function returns one tinygrad tensor. It is compiled for
    each combination of its tensors' shapes and the other values that it reads, and its result is contiguous.
    """
    if not hook.is_active():
        raise RuntimeError("register_op needs torchless to be on: call torchless.activate() first")
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('register_op needs the op\'s name, as in @torchless.register_op("softclip")')
    from torch._refusal import is_refusing
    from torchless.core.forms import registry

    owners = {}
    for name in names:
        for form in [name] if "." in name else [f"torch.{name}", f"Tensor.{name}", f"Tensor.{name}_"]:
            form = form.replace("torch.Tensor.", "Tensor.")
            place, _, attribute = form.rpartition(".")
            if place != "Tensor" and place.partition(".")[0] != "torch":
                raise ValueError(f"an op's full name starts with torch or Tensor, unlike {form}")
            owners[form] = owner = pkgutil.resolve_name("torch.Tensor" if place == "Tensor" else place)
            if hasattr(owner, attribute) and form not in _registered and not is_refusing(getattr(owner, attribute)):
                raise ValueError(f"torchless already has {form}")

    def register(function: Function) -> Function:
        implementation = _over_tensors(function)
        for form, owner in owners.items():
            registry.OPS.pop(form, None)  # a notebook's cell may run again
            registry.op(form)(implementation)
            setattr(owner, form.rpartition(".")[2], registry.OPS[form])
        _registered.update(owners)
        return function

    return register


def _over_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch.utils._pytree import tree_flatten, tree_unflatten
    from torchless.core.primitives.scheduled import Graph, tinygrad_dtype
    from torchless.core.tensor import Tensor
    from torchless.core.tensor.dtypes import dtype
    from torchless.engine.runtime.scheduler import Expression

    graph_of = functools.lru_cache(_KEPT_GRAPHS)(Graph)

    def constant(value: object) -> object:
        if not isinstance(value, (*_CONSTANTS, dtype)):
            raise TypeError(f"{function.__name__}() takes tensors, numbers, strings and dtypes, not {type(value)}")
        return tinygrad_dtype(value) if isinstance(value, dtype) else value

    def bound(structure: Any, constants: dict[int, object], *operands: Any) -> Any:
        remaining, count = iter(operands), len(constants) + len(operands)
        leaves = [constants[at] if at in constants else next(remaining) for at in range(count)]
        args, kwargs = tree_unflatten(leaves, structure)
        return function(*args, **kwargs)

    def implementation(*args: Any, **kwargs: Any) -> Tensor:
        leaves, structure = tree_flatten((args, kwargs))
        constants = {at: constant(leaf) for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        if len(constants) == len(leaves):
            raise TypeError(f"{function.__name__}() needs a tensor, which tells it the device")
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        operands = [(tuple(tensor.shape), tinygrad_dtype(tensor.dtype)) for tensor in tensors]
        # The function runs on every call, since it may read a global or an attribute that has changed.
        return graph_of(Expression.of(functools.partial(bound, structure, constants), operands))(*tensors)

    implementation.__doc__ = function.__doc__
    return implementation
