"""Special functions that take options, loop at run time or take floats apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchless.core.autograd import graph
from torchless.core.dispatch.batching import over_leading_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled
from torchless.core.ops.elementwise import common_dtype, require_tensors
from torchless.core.primitives import return_types
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor, devices, dtypes, uninitialised
from torchless.core.tensor.layout import broadcast_shapes, packed, result_order
from torchless.mappings.elementwise import gamma, representation
from torchless.mappings.kernels.common import recurrences
from torchless.mappings.language.declare import everywhere

_NARROW = {dtypes.float16: {"unused_bits": 13, "rebias": 112}, dtypes.bfloat16: {"unused_bits": 16}}


def _pair(name: str, kinds: str, *operands: Any, numbers: bool = False) -> list[Tensor]:
    """Promoted and broadcast tensors. Without `i` among the kinds, integers that it accepts become floats."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not (tensors and numbers):
        require_tensors(name, *operands)
    dtype = common_dtype(*operands)
    if dtype._kind not in kinds:
        raise NotImplementedError(f"\"{name}\" not implemented for '{dtype._label}'")
    dtype = dtypes.default if "f" in kinds and not dtype.is_floating_point else dtype
    device = next((tensor.device for tensor in tensors if tensor.device is not devices.CPU), devices.CPU)
    shape, scalar = broadcast_shapes(*(tensor.shape for tensor in tensors)), packed((), dtype, device)
    given = (operand if isinstance(operand, Tensor) else filled(operand, scalar) for operand in operands)
    return [tensor.to(tensor.device if tensor.ndim else device, dtype).expand(shape) for tensor in given]


@primitive(batching=over_leading_dims)
def _looped(kernel: Callable[..., None], first: Tensor, second: Tensor, **options: Any) -> Tensor:
    order = result_order([first._layout, second._layout])
    result = uninitialised(packed(first._layout.shape, first.dtype, first.device, order))
    fusion.launch(kernel, [result], first, second, batch=first.ndim, work=100 * first.numel(), **options)
    return result


def _no_derivative(grad: Tensor) -> Tensor:
    raise NotImplementedError("the derivative by this function's first argument is not implemented")


@op_family(*everywhere("gcd", "lcm"))
def _common_divisor(name: str, input: Tensor, other: Tensor) -> Tensor:
    return _looped(recurrences.common_divisor, *_pair(name, "i", input, other), multiple=name == "lcm")


@op("torch.special.zeta")
def zeta(input: Any, other: Any) -> Tensor:
    return _zeta(*_pair("zeta", "bif", input, other, numbers=True))


@primitive(spelling=lambda s, q: ("special_zeta", (s, q), {}), batching=over_leading_dims)
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    return _looped(gamma.zeta, s, q)


@_zeta.backward
def _record_zeta(result: Tensor, s: Tensor, q: Tensor) -> None:
    graph.record(result, "SpecialZeta", (s, _no_derivative), (q, lambda grad, s, q: grad * -s * zeta(s + 1, q), s, q))


@primitive(spelling=lambda a, x, upper: ("igammac" if upper else "igamma", (a, x), {}), batching=over_leading_dims)
def _regularised_gamma(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    return _looped(gamma.incomplete_gamma, a, x, upper=upper)


@_regularised_gamma.backward
def _record_regularised_gamma(result: Tensor, a: Tensor, x: Tensor, upper: bool) -> None:
    def by_limit(grad: Tensor, a: Tensor, x: Tensor) -> Tensor:
        return (-grad if upper else grad) * ((a - 1) * x.log() - x - a.lgamma()).exp()

    graph.record(result, "Igammac" if upper else "Igamma", (a, _no_derivative), (x, by_limit, a, x))


@op_family("igamma", "igamma_", "igammac", "igammac_", "torch.special.gammainc", "torch.special.gammaincc")
def _incomplete_gamma(name: str, input: Tensor, other: Tensor) -> Tensor:
    return _regularised_gamma(*_pair("igamma", "f", input, other), name in ("igammac", "gammaincc"))


@op_family(*(f"torch.special.{name}" for name in recurrences.POLYNOMIALS))
@op_family(*(f"torch.special.shifted_{name}" for name in recurrences.POLYNOMIALS if "chebyshev" in name))
def _polynomial(family: str, x: Any, n: Any) -> Tensor:
    return _looped(recurrences.orthogonal_polynomial, *_pair(family, "bif", x, n, numbers=True), family=family)


@op("torch.polygamma", "torch.special.polygamma")
def polygamma(n: int, input: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    return elementwise(gamma.polygamma, n=n)(input)


op("Tensor.polygamma", "polygamma_")(lambda input, n: polygamma(n, input))


@op("mvlgamma", "mvlgamma_", "torch.special.multigammaln")
def mvlgamma(input: Tensor, p: int) -> Tensor:
    if input.dtype is dtypes.bool:
        raise RuntimeError("The input tensor may not be a boolean tensor.")
    if p < 1:
        raise RuntimeError("p has to be greater than or equal to 1")
    terms = [(input.contiguous() - k / 2).lgamma() for k in range(p)]
    total: Any = sum(term.to(dtypes.opmath(term.dtype)) for term in terms)
    return total.to(terms[0].dtype) + p * (p - 1) * math.log(math.pi) / 4


@op(*everywhere("ldexp"))
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    require_tensors("ldexp", input, other)
    if other.dtype._kind in "bi" and not input.dtype.is_complex:
        return elementwise(representation.ldexp)(input, other)
    return input * 2.0**other


@op("frexp")
def frexp(input: Tensor) -> tuple[Tensor, Tensor]:
    mantissa, exponent = map(elementwise, (representation.frexp_mantissa, representation.frexp_exponent))
    return return_types.frexp((mantissa(input), exponent(input)))


@op("nextafter", "nextafter_")
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    require_tensors("nextafter", input, other)
    dtype = common_dtype(input, other)
    return elementwise(representation.nextafter, **_NARROW.get(dtype, {}))(input.to(dtype), other.to(dtype))
