"""Derivatives of Python functions, all by reverse mode. Inputs and outputs are tensors, or tuples of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torchless.core.autograd.backward import _as_tuple, grad

Func = Callable[..., Any]


def _shaped_like(model: Any, items: Sequence[Any]) -> Any:
    return items[0] if isinstance(model, Tensor) else tuple(items)


def _returned(model: Any, tensors: Sequence[Tensor], create_graph: bool) -> Any:
    return _shaped_like(model, [tensor if create_graph else tensor.detach() for tensor in tensors])


def _tracked(inputs: Any, create_graph: bool) -> list[Tensor]:
    return [
        x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_() for x in _as_tuple(inputs)
    ]


def _pull_back(
    outputs: Any, inputs: Sequence[Tensor], vectors: Any, create_graph: bool, strict: bool
) -> tuple[Tensor, ...]:
    """Vectors times the Jacobian. What does not depend on an input gives zeros, unless `strict`."""
    outputs = _as_tuple(outputs)
    vectors = [None] * len(outputs) if vectors is None else _as_tuple(vectors)
    if len(vectors) != len(outputs):
        raise RuntimeError(f"v should hold {len(outputs)} tensors, but holds {len(vectors)}")
    live = [pair for pair in zip(outputs, vectors) if strict or pair[0].requires_grad]
    return grad([y for y, _ in live], inputs, [v for _, v in live], True, create_graph, materialize_grads=not strict)


def _gradient_of(func: Func, inputs: Any, strict: bool) -> Func:
    def gradient(*points: Tensor) -> Any:
        value = func(*points)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RuntimeError("The function should return a Tensor with a single element")
        return _shaped_like(inputs, _pull_back(value, points, None, True, strict))

    return gradient


@torch.enable_grad()
def vjp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    outputs = func(*(points := _tracked(inputs, create_graph)))
    products = _pull_back(outputs, points, v, create_graph, strict)
    return _returned(outputs, _as_tuple(outputs), create_graph), _returned(inputs, products, create_graph)


@torch.enable_grad()
def jvp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    outputs = func(*(points := _tracked(inputs, create_graph)))
    # Pulling back is linear in its vectors, so differentiating it by them pushes forward.
    probes = [torch.zeros_like(output, requires_grad=True) for output in _as_tuple(outputs)]
    products = _pull_back(_pull_back(outputs, points, probes, True, strict), probes, v, create_graph, strict)
    return _returned(outputs, _as_tuple(outputs), create_graph), _returned(outputs, products, create_graph)


def _check_strategy(strategy: str, create_graph: bool, strict: bool, vectorize: bool) -> None:
    if strategy not in ("forward-mode", "reverse-mode"):
        raise AssertionError(f"The strategy is 'forward-mode' or 'reverse-mode', not {strategy!r}")
    if strategy == "forward-mode" and create_graph:
        raise NotImplementedError("create_graph=True needs the strategy 'reverse-mode'")
    if strict and (vectorize or strategy == "forward-mode"):
        raise RuntimeError("strict=True cannot be combined with vectorize=True or 'forward-mode'")
    if strategy == "forward-mode" and not vectorize:
        raise NotImplementedError("The strategy 'forward-mode' needs vectorize=True")


def _forward_jacobian(func: Func, inputs: Any) -> Any:
    """It follows a `Function`'s `jvp`, which need not agree with its `backward`."""
    points = _as_tuple(inputs)

    def slopes(position: int, direction: Tensor) -> list[Tensor]:
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(points[position], direction.view_as(points[position]))
            pairs = map(forward_ad.unpack_dual, _as_tuple(func(*points[:position], dual, *points[position + 1 :])))
            return [torch.zeros_like(value) if tangent is None else tangent for value, tangent in pairs]

    outputs, by_input = func(*points), []
    for position, x in enumerate(points):
        columns = zip(*(slopes(position, unit) for unit in torch.eye(x.numel(), dtype=x.dtype, device=x.device)))
        by_input.append([torch.stack(column, -1).view(column[0].shape + x.shape) for column in columns])
    return _shaped_like(outputs, [_shaped_like(inputs, blocks) for blocks in zip(*by_input)])


@torch.enable_grad()
def jacobian(
    func: Func,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """One backward pass for each output value, or one forward pass for each input value, even with `vectorize`."""
    _check_strategy(strategy, create_graph, strict, vectorize)
    if strategy == "forward-mode":
        return _forward_jacobian(func, inputs)
    outputs = func(*(points := _tracked(inputs, create_graph)))
    blocks = []
    for output in _as_tuple(outputs):
        rows = [_pull_back(value, points, None, create_graph, strict) for value in output.reshape(-1)]
        stacked = [torch.stack(column).view(output.shape + x.shape) for x, column in zip(points, zip(*rows))]
        blocks.append(_returned(inputs, stacked, create_graph))
    return _shaped_like(outputs, blocks)


def hessian(
    func: Func,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    _check_strategy(outer_jacobian_strategy, create_graph, strict, vectorize)
    return jacobian(_gradient_of(func, inputs, strict), inputs, create_graph, strict)


def vhp(func: Func, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> tuple[Any, Any]:
    values = []

    def observed(*points: Tensor) -> Tensor:
        values.append(func(*points))
        return values[0]

    products = vjp(_gradient_of(observed, inputs, strict), inputs, v, create_graph, strict)[1]
    return _returned(values[0], values, create_graph), products


hvp = vhp  # the Hessian is symmetric
