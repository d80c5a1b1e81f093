"""Writes the lines that make an op's result again: its tensors, their storages, and their nodes in the graph."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torchless.capture.eager.source import Source, Symbol, decline
from torchless.capture.eager.stand_ins import SINGLETONS, Arguments, Given, state_of
from torchless.core.autograd import graph
from torchless.core.autograd.linear_node import LinearNode
from torchless.core.autograd.nodes import Edge, History, Leaf, sequence_now
from torchless.core.primitives.pointwise import BoundFormula, Formula, Pointwise
from torchless.core.primitives.return_types import Result
from torchless.core.tensor import Tensor, wrap
from torchless.core.tensor.layout import Layout
from torchless.core.tensor.storage import Storage
from torchless.engine.runtime.device import Device

_COPIED = (Tensor, Storage, History, Edge, graph.Saved, graph.Rules, LinearNode)
_ATOMS = (*SINGLETONS, int, float, complex, str, range, Layout, Device, Formula, BoundFormula, Pointwise)
_CACHED = type(functools.cache(len))


def _is_constant(value: Any, seen: set[int]) -> bool:
    """Whether all calls may share it, since it leads to no tensor and no symbol."""
    if isinstance(value, (*_ATOMS, types.BuiltinFunctionType, _CACHED)) or id(value) in seen:
        return True
    seen.add(id(value))
    if isinstance(value, tuple) or (type(value) is list and value):  # a rule may fill an empty one
        parts: Any = value
    elif type(value) is slice:
        parts = value.start, value.stop, value.step
    elif type(value) is types.MethodType:
        parts = (value.__self__,)
    elif type(value) is functools.partial:
        parts = value.func, value.args, *value.keywords.values()
    elif type(value) is types.FunctionType:
        if "primitive" in vars(value) or "op_name" in vars(value):
            return True
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = *cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()
    else:
        return False
    return all(_is_constant(part, seen) for part in parts)


class Objects:
    def __init__(self, source: Source, arguments: Arguments, mark: int, block_name: Callable[[Storage], str]) -> None:
        self._source, self._mark, self._block_name = source, mark, block_name
        self._names = dict(arguments.names)
        self._given = {id(given.tensor): given for given in arguments.given}
        self._kept: list[Any] = []  # so that no identity is used again
        self._nodes: list[tuple[float, str]] = []
        self._lines: list[str] = []
        self.owned: set[str] = set()  # the blocks that some storage holds
        self.saves = False
        self.backends = {given.storage.backend for given in arguments.given}

    def shown(self, tensor: Tensor) -> str:
        """A tensor for Python to read at this point, on a storage that only borrows the block."""
        source, storage = self._source, tensor._storage
        parts = self._block_name(storage), source.constant(tensor._layout), source.text(tensor._offset)
        return f"{source.shared(_borrowing)}({', '.join(parts)})"

    def written(self, result: Any) -> tuple[list[str], str]:
        """The lines that make the result and change the arguments, and the result's text."""
        if not all(each is None or isinstance(each, Tensor) for each in _leaves(result)):
            decline()
        text = self._text(result)
        for given in self._given.values():
            self._update(given)
        return [line for _, line in sorted(self._nodes)] + self._lines, text

    def _update(self, given: Given) -> None:
        source, storage, name, before = self._source, given.storage, given.storage_name, given.storage_state
        changed = _differences(state_of(storage), before)
        if _differences(state_of(given.tensor), given.tensor_state) or changed - {"block", "version", "has_readers"}:
            decline()
        if changed or given.readers.is_used:  # it may have been written
            source.require(f"not {name}.has_readers and type({name}) is {source.shared(Storage)}")
            for other in self._given.values():
                if other is not given:
                    source.require(f"{name} is not {other.storage_name}")
        if "block" in changed:  # the old one may have gone unused, and must still be given back
            self._block_name(types.SimpleNamespace(**before))  # type: ignore[arg-type]
            self._lines.append(f"{name}.block = {self._own(storage)}")
        elif given.is_launched:
            self._own(storage)
        if "version" in changed:
            self._lines.append(f"{name}.version = {source.text(storage.version)}")

    def _own(self, storage: Storage) -> str:
        self.owned.add(name := self._block_name(storage))
        return name

    def _text(self, value: Any) -> str:
        source, kind = self._source, type(value)
        if value is self._mark:
            return str(bool(value))
        if (name := self._names.get(id(value))) is not None:
            return name
        if kind in _COPIED:
            return self._copy(value)
        if kind is Leaf:
            return self._leaf(value)
        if kind is list:
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, Device):
            return source.shared(value)
        if kind is Symbol or _is_constant(value, set()):
            return source.text(value)
        if kind is weakref.ref:
            return source.constant(value) if value() is None else f"{source.shared(kind)}({self._text(value())})"
        if not isinstance(value, tuple):
            decline()
        items = f"({''.join(self._text(item) + ', ' for item in value)})"
        return items if kind is tuple else f"{source.constant(functools.partial(tuple.__new__, kind))}({items})"

    def _name(self, value: Any) -> str:
        self._kept.append(value)
        return self._names.setdefault(id(value), self._source.name("o"))

    def _leaf(self, leaf: Leaf) -> str:
        if (given := self._given.get(id(leaf.variable))) is None:
            decline()
        name, leaf_of = self._name(leaf), self._source.shared(graph.leaf_of)
        self._nodes.append((leaf.sequence, f"{name} = {leaf_of}({given.name}, {given.name}._history)"))
        return name

    def _copy(self, value: Any) -> str:
        source, name, state = self._source, self._name(value), state_of(value)
        creation = f"{name} = new({source.shared(type(value))})"
        self.saves |= type(value) is graph.Saved
        if isinstance(value, graph.Rules):  # nodes are made first, and in their order
            self._nodes.append(
                (state.pop("sequence"), f"{creation}; {name}.sequence = {source.shared(sequence_now)}()")
            )
        else:
            self._lines.append(creation)
        if type(value) is Storage:
            if value.inference is not self._mark or value.pending is not None or value.exposed:
                decline()
            self.backends.add(value.backend)
            state["has_readers"] = 0  # no deferred work is left
        for field, part in state.items():
            if field == "block" and part is not None:
                text = self._own(value)
            elif field == "_base" and (given := self._given.get(id(part))) and not given.storage.tracked:
                text = f"{given.name} if {given.name}._base is None else {given.name}._base"
            else:
                text = self._text(part)
            self._lines.append(f"{name}.{field} = {text}")
        return name


class _Borrowing(Storage):
    __slots__ = ()
    __del__ = tuple


def _borrowing(block: Any, layout: Layout, offset: int) -> Tensor:
    storage = _Borrowing(layout.backend, block.size)
    storage.block = block
    return wrap(storage, layout, offset)


def _leaves(result: Any) -> list[Any]:
    is_several = type(result) in (tuple, list) or isinstance(result, Result)
    return [leaf for item in result for leaf in _leaves(item)] if is_several else [result]


def _differences(now: dict[str, Any], before: dict[str, Any]) -> set[str]:
    return {field for field, value in now.items() if field not in before or value is not before[field]}
