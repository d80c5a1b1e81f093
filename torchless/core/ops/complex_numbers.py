"""Making and conjugating complex tensors. A conjugate is computed at once, so no tensor is ever a lazy one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op
from torchless.core.ops.elementwise import require_tensors
from torchless.core.primitives import writing
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor, dtypes
from torchless.mappings.elementwise import complex_functions
from torchless.mappings.language.declare import everywhere


def _from_reals(mapping: Callable[..., Any], first: Tensor, second: Tensor, out: Tensor | None) -> Tensor:
    require_tensors(mapping.__name__, first, second)
    if not {first.dtype, second.dtype} <= {dtypes.float16, dtypes.float32, dtypes.float64}:
        raise RuntimeError(
            f"The two parts must be float16, float32 or float64, not {first.dtype._label} and {second.dtype._label}"
        )
    if first.dtype is not second.dtype:
        raise RuntimeError(
            f"Expected object of scalar type {first.dtype._label} but got scalar type {second.dtype._label} "
            "for second argument"
        )
    if out is None:
        return elementwise(mapping)(first, second)
    if out.dtype is not (wanted := first.dtype.to_complex()):
        raise RuntimeError(f"Expected object of scalar type {wanted._label} but got {out.dtype._label} for 'out'")
    return writing.into_out(out, mapping.__name__, elementwise(mapping), (first, second), {})


@op("torch.complex")
def complex(real: Tensor, imag: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _from_reals(complex_functions.complex, real, imag, out)


@op("torch.polar")
@autocast(cpu="float32")
def polar(abs: Tensor, angle: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _from_reals(complex_functions.polar, abs, angle, out)


@op("conj", *everywhere("conj_physical"))
def conj(input: Tensor) -> Tensor:
    return elementwise(complex_functions.conjugate)(input) if input._layout.dtype.is_complex else input


op("is_conj", "is_neg")(lambda input: False)
op("resolve_conj", "resolve_neg")(lambda input: input)
