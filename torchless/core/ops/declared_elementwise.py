"""Serves every elementwise mapping that declares public names, with the mapping's own signature."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import for_operators, op
from torchless.core.primitives import writing
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor
from torchless.mappings import elementwise as families
from torchless.mappings.language.declare import DECLARATIONS, Declaration


def _front(declaration: Declaration) -> Callable[..., Tensor]:
    mapping = declaration.function
    code = inspect.unwrap(mapping).__code__
    function = elementwise(mapping)
    plain: Any = function.for_operands(code.co_argcount)

    @functools.cache
    def arranged(count: int, *names: str) -> tuple[list[Any], list[int], dict[str, int]]:
        """The defaults, and where each operand and each option lies among the arguments and then those."""
        signature = inspect.signature(mapping)
        bound = signature.bind(*range(count), **{name: at for at, name in enumerate(names, count)})
        missing = [each for name, each in signature.parameters.items() if name not in bound.arguments]
        bound.arguments.update({each.name: at for at, each in enumerate(missing, count + len(names))})
        return [each.default for each in missing], list(bound.args), bound.kwargs

    def front(*args: Any, **kwargs: Any) -> Tensor:
        if not kwargs and len(args) == code.co_argcount:
            return plain(*args)
        defaults, operands, options = arranged(len(args), *kwargs)
        given = *args, *kwargs.values(), *defaults
        chosen = elementwise(mapping, **{name: given[at] for name, at in options.items()}) if options else plain
        return chosen(*map(given.__getitem__, operands))

    front.__doc__, is_binary = mapping.__doc__, code.co_argcount == 2
    return autocast(gpu=declaration.gpu_cast)(for_operators(plain)(front) if is_binary else front)


def with_inplace_flag(function: Callable[..., Tensor], arity: int) -> Callable[..., Tensor]:
    """Add `torch.nn.functional`'s `inplace`, which follows the first `arity` parameters."""

    def flagged(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Tensor:
        if not (args or kwargs or inplace):
            return function(input)
        if len(args) == arity:
            args, inplace = args[:-1], args[-1]
        return writing.in_place(function, input, *args, **kwargs) if inplace else function(input, *args, **kwargs)

    return flagged


def _register(declaration: Declaration) -> None:
    front, arity = _front(declaration), inspect.unwrap(declaration.function).__code__.co_argcount
    for name in declaration.names:
        flagged = declaration.inplace_flag and name.startswith("torch.nn.functional.") and not name.endswith("_")
        op(name)(with_inplace_flag(front, arity) if flagged else front)


for _module in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_module.name}")
for _declaration in DECLARATIONS.values():
    if _declaration.names:
        _register(_declaration)
