"""What the linear algebra ops share: checks of their operands, errors, and gradients of several results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.core.autograd import graph
from torchless.core.dispatch.batching import Batch, all_samples
from torchless.core.dispatch.state import active, intercepts
from torchless.core.host import on_host
from torchless.core.lazy.generating import positions
from torchless.core.primitives.checks import verify
from torchless.core.primitives.pointwise import in_order
from torchless.core.tensor import Tensor, devices, dtypes, viewed
from torchless.core.tensor.layout import Shape, by_columns_layout


class LinAlgError(RuntimeError):
    """A matrix is singular or not positive-definite, or an algorithm did not converge."""

    __module__ = "torch.linalg"


def require_matrices(name: str, A: Tensor, square: bool = False) -> None:
    if len(shape := A._layout.shape) < 2:
        raise RuntimeError(f"{name}: The input tensor A must have at least 2 dimensions.")
    if square and shape[-1] != shape[-2]:
        raise RuntimeError(
            f"{name}: A must be batches of square matrices, but they are {shape[-2]} by {shape[-1]} matrices"
        )


def require_factorable(name: str, A: Tensor, square: bool = False) -> None:
    require_matrices(name, A, square)
    if (dtype := A._layout.dtype)._kind in "bi":
        raise RuntimeError(f"{name}: Expected a floating point or complex tensor as input. Got {dtype._label}")
    if dtypes.opmath(dtype) is not dtype:
        raise NotImplementedError(f"{name}: Low precision dtypes not supported. Got {dtype._label}")


def are_plain(*tensors: Tensor) -> bool:
    """Whether a composite may give them straight to the CPU's kernels, past autograd, transforms and modes."""
    if graph.tracking(*tensors) or (active and intercepts(*tensors)):
        return False
    return all(each._layout.device is devices.CPU and not each._layout.math_bits for each in tensors)


def of_matrices(call: Callable[..., Any], batch: Batch, A: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The batching rule of an op on one batch of matrices."""
    require_matrices(call.__name__, A)
    return call(batch.whole(A), *args, **kwargs)


def by_lapack(
    name: str, routine: Callable[..., Any], inputs: Sequence[Tensor], *results: tuple[Shape, dtypes.dtype]
) -> tuple[Tensor, ...]:
    """Matrices among the results are stored by columns, as PyTorch's are."""
    rank = max(len(inputs[0]._layout.shape), 2)
    are_matrices = [len(shape) >= rank and dtype._kind in "fc" for shape, dtype in results]

    def transposing(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """`on_host` keeps the order of the values, whatever the shape that it gives them."""
        parts = found if isinstance(found := routine(*arrays), tuple) else (found,)
        return tuple([part.swapaxes(-1, -2) if is_matrix else part for part, is_matrix in zip(parts, are_matrices)])

    try:
        stored = on_host(name, transposing, inputs, results)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{name}: The algorithm failed; the input may be ill-conditioned or not finite") from error
    return tuple(
        viewed(part, by_columns_layout(part._layout.shape, part.dtype, part.device)) if is_matrix else part
        for part, is_matrix in zip(stored, are_matrices)
    )


def raise_on_failure(name: str, info: Tensor, problem: str) -> None:
    """`info` is LAPACK's, for each matrix. The first that is not zero fills the gap in `problem`."""
    if not info.is_meta:
        verify(functools.partial(_raise_first, name, problem), LinAlgError, info)


def _raise_first(name: str, problem: str, info: Tensor) -> None:
    info_of_all = all_samples(info)
    codes = info_of_all.reshape(-1).tolist() if info_of_all._layout.numel != 1 else [info_of_all.item()]
    if any(codes):
        at, code = next((at, code) for at, code in enumerate(codes) if code)
        raise LinAlgError(f"{name}: {f'(Batch element {at}): ' if info.ndim else ''}{problem.format(code)}")


def by_columns(matrices: Tensor) -> Tensor:
    """Stored as LAPACK leaves them. A program sees the order when it draws with `randn_like`, or calls `view`."""
    return in_order(matrices, (*range(matrices.ndim - 2), matrices.ndim - 1, matrices.ndim - 2))


def on_diagonal(like: Tensor, rows: int, columns: int) -> Tensor:
    return positions(rows, like.device).unsqueeze(1) == positions(columns, like.device)


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    return on_diagonal(like, rows, columns).to(like.dtype)


def record_factors(
    name: str, A: Tensor, factors: Sequence[Tensor], redo: Callable[[Tensor], Any], *rules: Callable[..., Tensor]
) -> None:
    """Each rule is `rule(gradient of its factor, *factors)`.

    The factors cannot hold each other's histories, so a gradient that is itself differentiated gets them from `redo`.
    """

    def pull_back(gradient: Tensor, rule: Callable[..., Tensor], A: Tensor, *saved: Tensor) -> Tensor:
        return rule(gradient, *(redo(A) if graph.differentiating() else saved))

    if graph.tracking(A):
        saved = [graph.alias(factor) for factor in factors]
        for factor, rule in zip(factors, rules, strict=True):
            graph.record(factor, name, (A, pull_back, rule, A, *saved))
