"""A tensor's autograd attributes."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

from torchless.core.autograd import backward, graph, versions
from torchless.core.autograd.handles import Hook, RemovableHandle, add_hook
from torchless.core.dispatch.traits import without_variants
from torchless.core.forms.registry import op
from torchless.core.tensor import Tensor


@op("Tensor.requires_grad_")
@without_variants
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    if not isinstance(requires_grad, bool):
        raise TypeError(f"requires_grad must be a bool, not {type(requires_grad).__name__}")
    if _grad_fn(input) is not None:
        if not requires_grad:
            raise RuntimeError("you can only change requires_grad flags of leaf variables.")
    elif not requires_grad:
        input._history = None
    elif input.dtype._kind not in "fc":
        raise RuntimeError("a tensor must have a floating point or complex dtype to require gradients")
    elif input._storage.inference and not graph.mode.inference and not graph.mode.transforming:
        raise RuntimeError("An inference tensor cannot require a gradient outside inference mode. Clone it first.")
    elif input._history is None:
        input._base = None
        graph.set_history(input, None)
    return input


def _set_requires_grad(tensor: Tensor, requires_grad: bool) -> None:
    if _grad_fn(tensor) is not None:
        raise RuntimeError("you can only change requires_grad flags of leaf variables.")
    requires_grad_(tensor, requires_grad)


@op("torch.detach_", "Tensor.detach_")
def detach_(input: Tensor) -> Tensor:
    if input._base is not None and graph.requires_grad(input):
        raise RuntimeError("Can't detach views in-place. Use detach() instead.")
    input._history = None
    return input


@op("is_inference")
def is_inference(input: Tensor) -> bool:
    return input._storage.inference


def _version(tensor: Tensor) -> int:
    if (version := versions.version_of(tensor)) is None:
        raise RuntimeError("Inference tensors do not track version counter.")
    return version


def _grad_fn(tensor: Tensor) -> graph.Node | None:
    history = graph.history_of(tensor)
    return None if history is None else history.node


def _grad(tensor: Tensor) -> Tensor | None:
    grad = tensor._attached.grad if hasattr(tensor, "_attached") else None
    if grad is None and tensor._storage.tracked and _grad_fn(tensor) is not None and not graph.retains_grad(tensor):
        warnings.warn(
            "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed. Backward fills it only after "
            "a call of .retain_grad().",
            stacklevel=2,
        )
    return grad


def _set_grad(tensor: Tensor, grad: Tensor | None = None) -> None:
    if grad is not None:
        if not isinstance(grad, Tensor):
            raise TypeError(f".grad can be set to a Tensor or None, not to {type(grad).__name__}")
        if grad is tensor:
            raise RuntimeError("can't assign Variable as its own grad")
        if (grad.shape, grad.dtype, grad.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise RuntimeError(
                f"attempting to assign a gradient of {grad.dtype} {list(grad.shape)} on {grad.device} "
                f"to a tensor of {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
    graph.attached(tensor).grad = grad


def _tracked(tensor: Tensor, action: str) -> graph.History:
    if not graph.requires_grad(tensor):
        raise RuntimeError(f"cannot {action} on a tensor that doesn't require gradient")
    return graph.history_of(tensor) or graph.History(None, 0, tensor._layout)  # a view that no gradient reaches


def _retain_grad(tensor: Tensor) -> None:
    """Keep its `.grad` although it is not a leaf."""
    history = _tracked(tensor, "retain_grad")
    if history.node is not None:
        graph.attached(tensor).retains_grad = True
        history.node.watched().retaining[history.output] = weakref.ref(tensor)


def _register_hook(tensor: Tensor, hook: Hook) -> RemovableHandle:
    """Call `hook(gradient)` during backward. It may return a replacement."""
    history = _tracked(tensor, "register a hook")
    node = history.node
    return add_hook(graph.attached(tensor).hooks if node is None else node.watched().tensor_hooks[history.output], hook)


def _register_post_accumulate_grad_hook(tensor: Tensor, hook: Hook) -> RemovableHandle:
    if _tracked(tensor, "register a hook").node is not None:
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    return add_hook(graph.attached(tensor).after_accumulation, hook)


def _backward(
    tensor: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add its gradient with respect to each leaf to that leaf's `.grad`."""
    backward.backward(tensor, gradient, retain_graph, create_graph, inputs)


Tensor.requires_grad = property(graph.requires_grad, _set_requires_grad)
Tensor.grad_fn = property(lambda tensor: (node := _grad_fn(tensor)) and node.shown())
Tensor.is_leaf = property(lambda tensor: _grad_fn(tensor) is None)
Tensor.grad = Tensor._grad = property(_grad, _set_grad, _set_grad)
Tensor.retains_grad = property(graph.retains_grad)
Tensor.output_nr = property(lambda tensor: tensor._history.output if tensor._history else 0)
Tensor._version = property(_version)
Tensor.retain_grad = _retain_grad
Tensor.register_hook = _register_hook
Tensor.register_post_accumulate_grad_hook = _register_post_accumulate_grad_hook
Tensor.backward = _backward
