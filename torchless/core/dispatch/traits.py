"""What the public forms must know of an op, primitive or composite. It is stated where the op is defined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Cast = Literal["narrow", "float32", "widest", "unsafe"]
"""To the region's dtype, to float32, to the widest of the operands' dtypes, or an error."""


class Traits(NamedTuple):
    cpu_cast: Cast | None = None
    gpu_cast: Cast | None = None
    casts_on_cpu_if: Callable[..., bool] | None = None
    """Takes the op's arguments. For a composite that PyTorch casts only for some arguments."""
    reads_first: bool = False
    """Whether its in-place form lets an operand overlap the target."""
    exact_out: bool = False
    """Whether its `out=` must have the result's very dtype."""
    leaves_gpu: bool = False
    """Whether it is a kernel that computes on the CPU, wherever its operands are."""
    has_variants: bool = True
    """False for one that never gets any, as one that reads values, so that its calls look for none."""


_NONE = Traits()


def traits_of(function: Any) -> Traits:
    return getattr(function, "traits", _NONE)


def traits(**stated: Any) -> Callable[[Function], Function]:
    def attach(function: Function) -> Function:
        vars(function)["traits"] = traits_of(function)._replace(**stated)
        return function

    return attach


without_variants = traits(has_variants=False)


def autocast(
    everywhere: Cast | None = None, *, cpu: Cast | None = None, gpu: Cast | None = None, cpu_if: Any = None
) -> Callable[[Function], Function]:
    """How `torch.autocast` converts the op's operands."""
    return traits(cpu_cast=cpu or everywhere, gpu_cast=gpu or everywhere, casts_on_cpu_if=cpu_if)
