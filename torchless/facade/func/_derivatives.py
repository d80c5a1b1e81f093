"""Derivatives of functions of nested tensors. All come from backward passes, as there is no forward mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import _pull_back, _tracked
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

Function = Callable[..., Any]


def _has_other_leaves(outputs: list[Tensor], own: list[Tensor]) -> bool:
    """Whether a gradient could flow from `outputs` to any tensor but `own`, so that their history must be kept."""
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and not any(node.variable is tensor for tensor in own):
                return True
            waiting += [following for following, _ in node.next_functions]
    return False


def _chosen(argnums: Any, count: int) -> list[int]:
    given = [argnums] if isinstance(argnums, int) else argnums
    positions = [at % count for at in given if -count <= at < count]
    if not given or len(set(positions)) < len(given):
        raise RuntimeError(f"argnums={argnums} must name different ones of the {count} positional inputs")
    return positions


class _Run:
    """One call of a function, recorded so that it can be differentiated by the arguments at `argnums`."""

    def __init__(self, func: Function, args: tuple[Any, ...], kwargs: Any, argnums: Any, has_aux: bool) -> None:
        positions, recording = _chosen(argnums, len(args)), torch.is_grad_enabled()
        leaves, structure = tree_flatten(tuple(args[at] for at in positions))
        with torch.enable_grad():
            self.points = _tracked(leaves, create_graph=recording)
            tracked = dict(zip(positions, structure.unflatten(self.points)))
            result = func(*(tracked.get(at, arg) for at, arg in enumerate(args)), **kwargs)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError("With has_aux=True, the function must return a tuple: (output, aux)")
        self.outputs, self.like_outputs = tree_flatten(result[0] if has_aux else result)
        if not all(isinstance(output, Tensor) for output in self.outputs):
            raise RuntimeError("The function must return only tensors, apart from aux")
        self.like_inputs = structure.children()[0] if isinstance(argnums, int) else structure
        self._keeps_history = recording and _has_other_leaves(self.outputs, self.points)
        result = result if self._keeps_history else tree_map_only(Tensor, torch.detach, result)
        self.value = result[0] if has_aux else result
        self.aux: tuple[Any, ...] = result[1:] if has_aux else ()

    def keeps_history(self, vectors: Sequence[Tensor] = ()) -> bool:
        return torch.is_grad_enabled() and (self._keeps_history or any(vector.requires_grad for vector in vectors))

    def pull_back(self, outputs: list[Tensor], vectors: list[Tensor]) -> tuple[Tensor, ...]:
        return _pull_back(outputs, self.points, vectors, self.keeps_history(vectors), strict=False)

    def with_aux(self, derivative: Any) -> Any:
        return (derivative, *self.aux) if self.aux else derivative


def grad_and_value(func: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        run = _Run(func, args, kwargs, argnums, has_aux)
        if not isinstance(run.value, Tensor) or run.value.ndim:
            raise RuntimeError("grad_and_value(f)(*args): Expected f(*args) to return a scalar Tensor")
        gradients = run.pull_back(run.outputs, [torch.ones_like(run.value)])
        return run.like_inputs.unflatten(gradients), run.with_aux(run.value)

    return differentiated


def grad(func: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradients, result = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return differentiated


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    run = _Run(func, primals, {}, range(len(primals)), has_aux)

    def pull_back(cotangents: Any) -> Any:
        return run.like_inputs.unflatten(run.pull_back(run.outputs, run.like_outputs.flatten_up_to(cotangents)))

    return run.value, pull_back, *run.aux


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    if not isinstance(primals, tuple) or tree_flatten(primals)[1] != tree_flatten(tangents)[1]:
        raise RuntimeError("jvp(f, primals, tangents): Expected primals and tangents to be tuples of one structure")
    run, vectors = _Run(func, primals, {}, range(len(primals)), has_aux), tree_leaves(tangents)
    with torch.enable_grad():  # pulling back is linear in its vectors, so differentiating by them pushes forward
        probes = [torch.zeros_like(output, requires_grad=True) for output in run.outputs]
        pulled = _pull_back(run.outputs, run.points, probes, True, strict)
    pushed = _pull_back(pulled, probes, vectors, run.keeps_history(vectors), strict)
    return run.value, run.like_outputs.unflatten(pushed), *run.aux


def jacrev(func: Function, argnums: Any = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """One backward pass for each value of the output. `chunk_size` changes no result."""

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        run = _Run(func, args, kwargs, argnums, has_aux)

        def blocks(output: Tensor) -> Any:
            basis = torch.eye(output.numel(), dtype=output.dtype, device=output.device)
            rows = [run.pull_back([output], [unit.view(output.shape)]) for unit in basis]
            return run.like_inputs.unflatten(
                torch.stack(parts).view(output.shape + parts[0].shape) for parts in zip(*rows)
            )

        return run.with_aux(run.like_outputs.unflatten(map(blocks, run.outputs)))

    return differentiated


def jacfwd(func: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    return jacrev(func, argnums, has_aux=has_aux)


def hessian(func: Function, argnums: Any = 0) -> Function:
    return jacrev(jacrev(func, argnums), argnums)
