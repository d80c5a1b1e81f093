"""What a sharding rule says of an op, and the placements that follow from it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor._api import DTensor
from torch.distributed.tensor._utils import REPLICATE, SHARDS, Placements
from torch.distributed.tensor.placement_types import Partial, Placement

Labels = Sequence[Hashable]
"""One for each dimension, as in einsum. Dimensions with one label are cut alike. One with None must be whole."""

SUM = Partial("sum")
LINEAR = (SUM, Partial("avg"))


@dataclasses.dataclass
class Signature:
    operands: Sequence[Labels]
    """For each tensor among the arguments, in their order."""
    results: Sequence[Labels]
    reduction: Placement | None = SUM
    """What a result is when it lacks the label that is cut. With None, such a label cannot be cut."""
    linear: Sequence[Collection[int]] = ()
    """Sets of operands in which the op is linear, so that partial values of theirs give a partial result."""
    moves_values: bool = False
    """Whether that holds for every kind of partial value."""
    added: Collection[int] = ()
    """The operands that are added to the result, which must happen only once."""
    even: Collection[Hashable] = ()
    """The labels that can be cut only into equal shards."""
    local: Callable[..., Any] | None = None
    """Takes the op's place: `local(its local arguments by name, the plan, the result's local shape)`."""
    reads: bool = True
    """False for an op that takes only the shapes of its operands."""


class Choice(NamedTuple):
    """For one dimension of the mesh."""

    operands: list[Any]
    results: list[Any]


class Plan(NamedTuple):
    operands: list[Placements]
    results: list[Placements]


def _cut_along(signature: Signature, label: Hashable, like: Any) -> Choice | None:
    def placed(labels: Labels, otherwise: Any) -> Any:
        return dataclasses.replace(like, dim=labels.index(label)) if label in labels else otherwise

    results = [placed(labels, signature.reduction) for labels in signature.results]
    if None in results:
        return None
    addend = results[0] if isinstance(results[0], Partial) else REPLICATE
    operands = enumerate(signature.operands)
    return Choice([placed(labels, addend if at in signature.added else REPLICATE) for at, labels in operands], results)


def _traffic(source: Any, target: Any) -> float:
    """Roughly, as a share of the tensor."""
    if source == target:
        return 0
    if source == REPLICATE:
        return 1e-9
    if isinstance(source, Partial):
        return 1 if isinstance(target, SHARDS) else 2
    return 0.5 if isinstance(target, SHARDS) else 1


def _choices(signature: Signature, current: list[Any], fits: Callable[[Hashable, Any], bool], writes: bool) -> Any:
    for labels, placement in zip(signature.operands, current):
        label = labels[placement.dim] if isinstance(placement, SHARDS) else None
        if label is not None and fits(label, placement) and (choice := _cut_along(signature, label, placement)):
            yield choice
    for together in signature.linear:
        kind = current[min(together)]
        passes = kind in LINEAR or (signature.moves_values and isinstance(kind, Partial))
        if passes and (writes or all(current[at] == kind for at in together if at not in signature.added)):
            operands = [kind if at in together else REPLICATE for at in range(len(current))]
            yield Choice(operands, [kind] * len(signature.results))
    yield Choice([REPLICATE] * len(current), [REPLICATE] * len(signature.results))


def plan(signature: Signature, operands: list[DTensor], results: list[Tensor], writes: bool) -> Plan:
    """The cheapest way along each dimension of the mesh. If the op `writes` its first operand, that stays if it can."""
    shaped = list(zip([*signature.operands, *signature.results], [*operands, *results]))
    weights = [max(each.numel(), 1) * (math.inf if writes and not at else 1) for at, each in enumerate(operands)]
    chosen: list[Choice] = []
    for mesh_dim, ranks in enumerate(operands[0].device_mesh.shape):
        current = [each.placements[mesh_dim] for each in operands]
        if not signature.reads:
            current = [REPLICATE if isinstance(each, Partial) else each for each in current]

        def fits(label: Hashable, placement: Any, ranks: int = ranks) -> bool:
            if label not in signature.even:
                return True
            parts = ranks * placement.split_factor
            for outer, choice in zip(operands[0].device_mesh.shape, chosen):
                cuts = zip(signature.operands, choice.operands)
                if any(isinstance(cut, SHARDS) and labels[cut.dim] == label for labels, cut in cuts):
                    parts *= outer
            return all(not tensor.shape[labels.index(label)] % parts for labels, tensor in shaped if label in labels)

        def cost(choice: Choice, current: list[Any] = current) -> float:
            return sum(w * _traffic(a, b) for w, a, b in zip(weights, current, choice.operands) if a != b)

        chosen.append(min(_choices(signature, current, fits, writes), key=cost))
    return Plan(list(zip(*[each.operands for each in chosen])), list(zip(*[each.results for each in chosen])))
