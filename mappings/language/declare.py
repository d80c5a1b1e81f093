"""Declares an elementwise op: a function over single tinygrad values, with its promotion rule and its public names.

The engine evaluates what a mapping writes as written, in IEEE arithmetic: `a / b` is a true division, `a.maximum(b)`
keeps NaN, integers wrap, and `a * b + c` may round once. Both sides of a `where` are computed. `a >= b` means
`not a < b`, so it holds for NaN. An integer division by zero, or a shift by the width or more, must be avoided.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from tinygrad import UOp

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declaration:
    """The function's positional parameters are tensors, numbers or None; keyword-only ones are fixed in the kernel."""

    function: Callable[..., Any]
    names: tuple[str, ...] = ()
    """As `core.forms.registry.op` takes them. None for a mapping that an op in `core.ops` wraps."""
    promote: Literal["common", "float"] = "common"
    """The operands' common dtype, or with `float` the default dtype in place of an integer or boolean one."""
    result: str = "same"
    """`same` as the promoted operands, their `real` or `complex` counterpart, or a dtype's name."""
    kinds: str = "bif"
    """The promoted dtypes that it accepts: boolean, integer, floating, complex."""
    masks: tuple[str, ...] = ()
    """Boolean operands, which stay as they are."""
    parameters: tuple[str, ...] = ()
    """Operands, such as a slope, that take the promoted dtype without having a say in it."""
    rounds_numbers: bool | tuple[str, ...] = False
    """Whether a number is rounded to a half-precision operand's dtype first, as in comparisons; or in which places."""
    numbers: Literal["any", "not all", "not first", "none"] = "any"
    """Which of several operands may be numbers in place of tensors."""
    addends: tuple[str, ...] = ()
    """Operands whose gradient is the result's own, and needs no kernel."""
    factors: tuple[str, ...] = ()
    """Operands whose gradient is this same op, of the result's gradient and the other operand."""
    aten: str = ""
    """ATen's name, if it is not the function's. The parameters must have the names of that op's arguments."""
    aten_options: tuple[tuple[str, Any], ...] = ()
    """That op's arguments which this mapping fixes."""
    gpu_cast: Literal["float32", "widest"] | None = None
    """What `torch.autocast` converts its operands to on a GPU."""
    takes_float8: bool = False
    differentiable: bool = True
    inplace_flag: bool = False
    """Whether its `torch.nn.functional` form takes `inplace`, after the other positional parameters."""


DECLARATIONS: dict[Callable[..., Any], Declaration] = {}
COMPLEX_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {}
OWN_GRADIENTS: weakref.WeakKeyDictionary[UOp, tuple[Sequence[UOp], Callable[..., Sequence[UOp | None]]]]
OWN_GRADIENTS = weakref.WeakKeyDictionary()


def everywhere(*names: str) -> list[str]:
    """Each name as a function and a method, and in place as both."""
    return [form for name in names for form in (name, f"{name}_", f"torch.{name}_")]


def operators(name: str) -> list[str]:
    """A binary operator with its reflected and augmented forms."""
    return [f"Tensor.__{prefix}{name}__" for prefix in ("", "r", "i")]


def pointwise(*names: str, **rules: Any) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        DECLARATIONS[function] = Declaration(function, names, **rules)
        return function

    return declare


def complex_form(mapping: Callable[..., Any]) -> Callable[[Function], Function]:
    """Use this function in place of a real `mapping` when the operands promote to a complex dtype."""

    def declare(function: Function) -> Function:
        COMPLEX_FORMS[mapping] = function
        return function

    return declare


def gradient(rule: Callable[..., Any]) -> Callable[[Function], Function]:
    """Give a function over real values its own gradient, wherever it is called, in place of the derived one.

    `rule(gradient, result, *inputs)` returns the input's gradient, or a tuple for several inputs. Backward keeps only
    the tensors that the rule reads. Calls with other arguments, such as complex ones, are differentiated as written.
    """

    def each_gradient(*arguments: UOp) -> Sequence[UOp | None]:
        found = rule(*arguments)
        return found if isinstance(found, tuple) else (found,)

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def marked(*inputs: Any, **options: Any) -> Any:
            result = function(*inputs, **options)
            if isinstance(result, UOp) and all(isinstance(value, UOp) for value in inputs):
                result = result.detach()
                OWN_GRADIENTS[result] = (inputs, each_gradient)
            return result

        return marked

    return decorate
