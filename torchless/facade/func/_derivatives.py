"""Derivatives of functions of nested tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import _pull_back
from torch.func._vmap import vmap
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only
from torchless.core.autograd import graph
from torchless.core.autograd.forward import Dual
from torchless.core.dispatch import batching
from torchless.core.tensor import thread_state

Function = Callable[..., Any]


def _has_other_leaves(outputs: list[Tensor], own: list[Tensor]) -> bool:
    """Whether a gradient could flow from `outputs` to any tensor but `own`, so that their history must be kept."""
    seen = set()
    waiting: list[Any] = [edge.node for output in graph.layers(outputs) if (edge := graph.edge_to(output))]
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


def _outputs_of(result: Any, has_aux: bool) -> tuple[list[Tensor], TreeSpec, tuple[Any, ...]]:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("With has_aux=True, the function must return a tuple: (output, aux)")
    outputs, structure = tree_flatten(result[0] if has_aux else result)
    if not all(isinstance(output, Tensor) for output in outputs):
        raise RuntimeError("The function must return only tensors, apart from aux")
    return outputs, structure, result[1:] if has_aux else ()


class _Run:
    """One call of a function, recorded so that it can be differentiated by the arguments at `argnums`."""

    def __init__(self, func: Function, args: tuple[Any, ...], kwargs: Any, argnums: Any, has_aux: bool) -> None:
        positions, recording = _chosen(argnums, len(args)), torch.is_grad_enabled()
        leaves, structure = tree_flatten(tuple(args[at] for at in positions))
        with thread_state.transforming():
            batching.record_inside()
            self.points = [graph.differentiable(leaf, keeps_history=recording) for leaf in leaves]
            tracked = dict(zip(positions, structure.unflatten(self.points)))
            result = func(*(tracked.get(at, arg) for at, arg in enumerate(args)), **kwargs)
        self.outputs, self.like_outputs, _ = _outputs_of(result, has_aux)
        self.like_inputs = structure.children()[0] if isinstance(argnums, int) else structure
        self._keeps_history = recording and _has_other_leaves(self.outputs, self.points)
        result = result if self._keeps_history else tree_map_only(Tensor, graph.without_history, result)
        self.value = result[0] if has_aux else result
        self.aux: tuple[Any, ...] = result[1:] if has_aux else ()

    def keeps_history(self, vectors: Sequence[Tensor] = ()) -> bool:
        return torch.is_grad_enabled() and (self._keeps_history or any(map(graph.requires_grad, graph.layers(vectors))))

    def pull_back(self, outputs: list[Tensor], vectors: Sequence[Tensor]) -> tuple[Tensor, ...]:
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
        batching.record_inside()
        return run.like_inputs.unflatten(run.pull_back(run.outputs, run.like_outputs.flatten_up_to(cotangents)))

    return run.value, pull_back, *run.aux


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    (leaves, structure), (vectors, given) = tree_flatten(primals), tree_flatten(tangents)
    if not isinstance(primals, tuple) or structure != given:
        raise RuntimeError("jvp(f, primals, tangents): Expected primals and tangents to be tuples of one structure")
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in (*leaves, *vectors)):
        raise RuntimeError("jvp(f, primals, tangents): Expected primals and tangents to hold tensors, and only those")
    with Dual() as level:
        result = func(*structure.unflatten(map(level.make_dual, leaves, vectors)))
    outputs, like_outputs, aux = _outputs_of(result, has_aux)
    pushed = list(map(level.tangent_of, outputs))
    if strict and any(tangent is None for tangent in pushed):
        raise RuntimeError("jvp(f, primals, tangents, strict=True): an output does not depend on the inputs")
    pushed = [torch.zeros_like(output) if tangent is None else tangent for output, tangent in zip(outputs, pushed)]
    return like_outputs.unflatten(outputs), like_outputs.unflatten(pushed), *aux


def _bases(tensors: Sequence[Tensor], name: str) -> list[Tensor]:
    """A unit vector for each value of each tensor, cut into the tensors' shapes."""
    if any(tensor.is_complex() for tensor in tensors):
        raise RuntimeError(f"{name}: Expected real inputs and outputs")
    counts, start, bases = [tensor.numel() for tensor in tensors], 0, []
    for tensor, count in zip(tensors, counts):
        rows, columns = (
            torch.arange(sum(counts), device=tensor.device),
            torch.arange(start, start := start + count, device=tensor.device),
        )
        bases.append((rows[:, None] == columns).to(tensor.dtype).view(len(rows), *tensor.shape))
    return bases


def jacrev(func: Function, argnums: Any = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        run = _Run(func, args, kwargs, argnums, has_aux)
        bases = _bases(run.outputs, "jacrev")

        def row(vectors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            batching.record_inside()
            return run.pull_back(run.outputs, vectors)

        if chunk_size == 1:  # for a backward that vmap cannot follow
            rows = [torch.stack(parts) for parts in zip(*map(row, zip(*bases)))]
        else:
            rows = vmap(row, chunk_size=chunk_size)(bases)
        blocks = zip(*[whole.split([output.numel() for output in run.outputs]) for whole in rows])
        return run.with_aux(
            run.like_outputs.unflatten(
                run.like_inputs.unflatten(part.reshape(output.shape + part.shape[1:]) for part in parts)
                for output, parts in zip(run.outputs, blocks)
            )
        )

    return differentiated


def jacfwd(func: Function, argnums: Any = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = _chosen(argnums, len(args))
        leaves, structure = tree_flatten(chosen := tuple(args[at] for at in positions))
        like_inputs = structure.children()[0] if isinstance(argnums, int) else structure

        def of_chosen(*points: Any) -> Any:
            given = dict(zip(positions, points))
            return func(*(given.get(at, arg) for at, arg in enumerate(args)), **kwargs)

        def column(vectors: list[Tensor]) -> Any:
            return jvp(of_chosen, chosen, structure.unflatten(vectors), has_aux=has_aux)[1:]

        def blocks(whole: Tensor) -> Any:
            parts = whole.movedim(0, -1).split([leaf.numel() for leaf in leaves], -1)
            return like_inputs.unflatten(
                part.reshape(part.shape[:-1] + leaf.shape) for part, leaf in zip(parts, leaves)
            )

        columns, *aux = vmap(column, randomness=randomness)(_bases(leaves, "jacfwd"))
        jacobian = tree_map_only(Tensor, blocks, columns)
        return (jacobian, tree_map_only(Tensor, lambda same: same[0], aux[0])) if has_aux else jacobian

    return differentiated


def hessian(func: Function, argnums: Any = 0) -> Function:
    return jacfwd(jacrev(func, argnums), argnums)
