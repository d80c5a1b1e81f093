"""The gradient and autocast rules that torchvision kept in its binary before 0.27."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torchless.extensions.serving import widened

_POOLS = "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"
_AUTOCAST = {"AutocastCPU": ("nms", "roi_align"), "AutocastCUDA": ("nms", *_POOLS, "deform_conv2d")}
_library = torch.library.Library("torchvision", "IMPL")


def register() -> None:
    for name in (*_POOLS, "deform_conv2d"):
        keep, backward = (_keep_regions, _pool_backward) if name in _POOLS else (_keep_operands, _deform_backward)
        torch.library.register_autograd(f"torchvision::{name}", functools.partial(backward, name), setup_context=keep)
        torch.library.register_autograd(f"torchvision::_{name}_backward", functools.partial(_no_second, name))
    for key, names in _AUTOCAST.items():
        for name in names:
            _library.impl(name, functools.partial(_in_float32, name), key)


def _operator(name: str) -> Callable[..., Any]:
    return getattr(torch.ops.torchvision, name)


def _keep_regions(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """A second result tells where each value came from."""
    ctx.shape, ctx.numbers = inputs[0].shape, inputs[2:]
    sources = output[1:] if isinstance(output, tuple) else ()
    ctx.save_for_backward(inputs[1], *sources)


def _pool_backward(name: str, ctx: Any, grad: Tensor, *of_sources: Any) -> tuple[Tensor | None, ...]:
    at = 3 if name == "roi_align" else len(ctx.numbers)  # where the schema has the picture's shape
    found = _operator(f"_{name}_backward")(grad, *ctx.saved_tensors, *ctx.numbers[:at], *ctx.shape, *ctx.numbers[at:])
    return found, None, *[None] * len(ctx.numbers)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.numbers = inputs[5:]


def _deform_backward(name: str, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_operator(f"_{name}_backward")(grad, *ctx.saved_tensors, *ctx.numbers), *[None] * len(ctx.numbers)


def _no_second(name: str, ctx: Any, *grads: Any) -> NoReturn:
    raise RuntimeError(f"{name} has no second derivative")


def _in_float32(name: str, *arguments: Any) -> Any:
    """The results of all but `nms` take the input's dtype, even those that are positions."""
    result = _operator(name)(
        *(widened(each) if isinstance(each, Tensor) and each.is_floating_point() else each for each in arguments)
    )
    if name == "nms":
        return result
    dtype = arguments[0].dtype
    return tuple(each.to(dtype) for each in result) if isinstance(result, tuple) else result.to(dtype)
