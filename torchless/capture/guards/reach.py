"""Builds the guard of all that a trace's lines can reach from a call's arguments and from their own globals.

Containers count as a whole. Of other objects only the attributes count that some line names.
"""

import builtins
import collections
import contextlib
import functools
import gc
import importlib.util
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.capture.guards import checks, interpreter, object_kinds, reflection
from torchless.capture.guards.checks import Guard
from torchless.capture.guards.interpreter import Check, Fetch
from torchless.capture.guards.line_reads import Import, reads_of
from torchless.capture.guards.object_kinds import MISSING, Anatomy, Reader
from torchless.capture.guards.operands import LISTINGS, REGISTRIES
from torchless.capture.guards.trace import HOOKS, Trace
from torchless.capture.reports import Declined, Reason
from torchless.core.autograd import graph
from torchless.core.dispatch.operators import OpOverloadPacket
from torchless.core.tensor import Tensor
from torchless.core.tensor.pinned_memory import is_pinned
from torchless.core.tensor.storage import Storage
from torchless.engine import compiled


def grad_of(tensor: Tensor) -> Tensor | None:
    return tensor._attached.grad if hasattr(tensor, "_attached") else None


def is_plain_leaf(tensor: Tensor) -> bool:
    """Whether a backward pass that reaches it only adds to its `.grad`."""
    if (history := tensor._history) is None or history.node is not None:
        return False
    if history.leaf is not None and (leaf := history.leaf()) is not None and leaf.watchers is not None:
        return False
    return not hasattr(tensor, "_attached") or not (tensor._attached.hooks or tensor._attached.after_accumulation)


def _slot_offsets(cls: Any, *names: str) -> dict[str, int]:
    sample = cls.__new__(cls)
    for name in names:
        setattr(sample, name, object())
    return interpreter.offsets(sample, names)


def _function_offsets() -> dict[str, int]:
    def sample(first: None = None, *, second: None = None) -> Any:
        return sample

    return interpreter.offsets(sample, ("__code__", "__globals__", "__module__", *_FUNCTION_FIELDS[:3]))


Visit = Callable[[int, Any], None]
Source = tuple[str, int] | None  # the file and the line that name a global
_ARRAY_BASE = Reader(vars(np.ndarray)["base"].__get__, ".base")
_GRAD = Reader(grad_of, ".grad")
_TENSOR_FACTS: dict[str, Callable[[Tensor], Any]] = {
    name: vars(Tensor)[name].fget for name in ("_version", "is_leaf", "retains_grad", "output_nr")
}
_TENSOR_FACTS |= {"is_pinned": lambda tensor: is_pinned(tensor._storage), "grad_fn": _TENSOR_FACTS["is_leaf"]}
_TENSOR_FACTS[HOOKS] = is_plain_leaf
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__closure__", "__name__", "__qualname__", "__module__")
_FUNCTION_FIELDS += ("__doc__", "__annotations__")  # type: ignore[assignment]
_BUILTINS_OF = operator.attrgetter("__builtins__")
_NESTING = (tuple, list, dict)
# Attributes that untraced library code reads, so that no traced line names them.
_IMPLIED_NAMES = {"__wrapped__", "__signature__", "__getattr__", "__call__", "implementation"}
_METHODS = (classmethod, staticmethod, property, functools.partial, type(None))
_REFLECTIVE_BUILTINS = {id(getattr(builtins, name)): kind for name, kind in reflection.BUILTINS.items()}
_REFLECTIVE_METHODS = reflection.WHOLE_OBJECT | reflection.BY_NAME | reflection.FORMATTING | {"__get__", "__set__"}
_TOO_MANY = "and so reaches more Python values than can be compared in the time that it takes"
_FIELDS, _DESCRIPTOR_METHODS = (types.MemberDescriptorType, types.GetSetDescriptorType), ("__get__", "__set__")
_OFFSETS = _slot_offsets(Tensor, "_base", "_counts_writes", "_history", "_layout", "_offset", "_storage")
_OFFSETS |= _slot_offsets(Storage, "exposed", "inference", "nbytes") | _function_offsets()
_WRAPPERS = (types.BuiltinFunctionType, types.MethodWrapperType)


class Reach:
    """`values` are those of the present call. `places` says where each object that is matched by structure is."""

    def __init__(self, trace: Trace, roots: dict[str, Any], most_values: int) -> None:
        self.guard, self.values = Guard(list(roots)), list(roots.values())
        self.places: dict[int, int] = {}
        self.constants: set[int] = set()  # the identities of those that are matched by identity or by value
        self.unplaced: set[int] = set()  # the identities of those that are matched, and not among the guard's values
        self.tensors: list[int] = []
        self.storages: list[int] = []
        self.has_arrays = False
        self.names = trace.names() | _IMPLIED_NAMES
        self.covers_grads = not self.names.isdisjoint(("grad", "_grad"))
        self.strays: list[types.CodeType] = []  # which ran in the trace, and cannot be reached
        self._trace, self._most_values, self._makes_text = trace, most_values, trace.makes_text
        self._registries = {name for name in self.names if name.endswith("_hooks")}.union(*REGISTRIES.values())
        self._sources: dict[int, Source] = {}
        self._separate: list[int] = []
        self._met: set[Any] = set()  # classes, modules and code, which are gone through once
        self._aliases: list[tuple[int, int]] = []
        self._visits: dict[type, Visit] = {}
        self._waiting: collections.deque[tuple[int, Visit | None]] = collections.deque()
        self._named: dict[tuple[Any, ...], tuple[tuple[Any, ...], dict[int, str]]] = {}
        self._postponed: list[int] | None = []  # until the arguments' part is done
        self._classes: list[type] = []
        self._sealed_parts: list[Any] = []  # that are still to be walked
        try:
            self._walk()
        finally:  # they refer to this, and a cycle would keep the call's objects until the collector runs
            self._visits.clear()
            self._met.clear()
            self._waiting.clear()

    def _walk(self) -> None:
        guard = self.guard
        self._visit_from(range(len(self.values)))
        guard.add(checks.distinct(arguments := self._separate))
        entrances, self._postponed, self._separate = self._postponed or [], None, []
        guard.arguments = len(self.values)
        for cls in (*self._classes, contextlib._GeneratorContextManager):  # the core returns instances of the last
            self._members_of(cls)
        self._visit_from(entrances)
        guard.add(checks.distinct(self._separate, arguments))
        if self._aliases:
            guard.add(checks.aliases(*zip(*self._aliases)))
        for place in self.places.values():
            if self._is_identified(type(self.values[place])):
                self._fact(place, id)
        self.strays = [code for key, (code, _) in self._trace.lines.items() if key not in self._met]

    def _is_identified(self, kind: type) -> bool:
        """Whether the call may tell its instances from equal ones."""
        if self._makes_text and object_kinds.shows_address(kind):
            return True
        return bool(self._trace.identified) and issubclass(kind, tuple(self._trace.identified))

    def _visit_from(self, places: Sequence[int]) -> None:
        values, visits, waiting = self.values, self._visits, self._waiting
        waiting += [(place, None) for place in places]
        while waiting:
            place, special = waiting.popleft()
            kind = type(value := values[place])
            if special is not None:
                special(place, value)
            elif kind in object_kinds.SCALARS:
                self._constant(place, value)
            elif self._postponed is not None and not (
                kind in _NESTING or issubclass(kind, Tensor) or object_kinds.is_constant(value)
            ):
                self._postponed.append(place)
            else:
                (visits.get(kind) or visits.setdefault(kind, self._visit_for(kind)))(place, value)
            if len(values) > self._most_values:
                self._refuse(place, _TOO_MANY)

    def _found(self, place: int, value: Any, visit: Visit | None) -> None:
        self.values.append(value)
        self._waiting.append((place, visit))

    def _attribute(self, place: int, name: str, visit: Visit | None = None, label: str | None = None) -> None:
        fetch, operand = (Fetch.SLOT, _OFFSETS[name]) if name in _OFFSETS else (Fetch.ATTRIBUTE, name)
        part = self.guard.read(place, fetch, operand, "." + name if label is None else label)
        self._found(part, getattr(self.values[place], name), visit)

    def _read(self, place: int, reader: Reader, visit: Visit | None = None) -> None:
        if reader.is_many:
            self._read_many(place, reader.function, reader.label)
        else:
            part = self.guard.read(place, Fetch.CALL, reader.function, reader.label)
            self._found(part, reader.function(self.values[place]), visit)

    def _read_many(self, place: int, listing: Callable[[Any], Any] | None, label: str) -> None:
        parts = self.values[place] if listing is None else listing(self.values[place])
        if len(self.values) + operator.length_hint(parts) > self._most_values:
            self._refuse(place, _TOO_MANY)
        parts = list(parts)
        if label == "{}":
            labels: list[Any] = [(key if type(key) is str else ...,) for key in dict.keys(self.values[place])]
        else:
            labels = [label.format(at) for at in range(len(parts))]
        for part, value in zip(self.guard.read_items(place, listing, labels), parts, strict=True):
            self._found(part, value, None)

    def _fact(self, place: int, function: Callable[[Any], Any]) -> None:
        """`==` must compare its results faithfully."""
        self.guard.require_of(place, Fetch.CALL, function, Check.EQUAL, function(self.values[place]))

    def require_slots(self, place: int, *names: str) -> None:
        """Of a tensor or a storage. They must hold constants."""
        for name in names:
            self.guard.require_of(place, Fetch.SLOT, _OFFSETS[name], Check.CONSTANT, getattr(self.values[place], name))

    def _refuse(self, place: int, what: str) -> Declined:
        raise Declined(self.reason(place, "uses {}, " + what))

    def reason(self, place: int, text: str) -> Reason:
        """`text` has a place for the value's name."""
        path = self.guard.path(place)
        names = (step.rpartition(".")[2] for step in reversed(path) if step[:1] not in ("", "[", "'", "("))
        source = self._sources.get(place) or next(filter(None, map(self._trace.line_that_names, names)), ())
        return Reason(text.replace("{}", spelled(path), 1), *source)

    # Objects, by their kind.

    def _visit_for(self, kind: type) -> Visit:
        if issubclass(kind, type):
            return self._class
        if issubclass(kind, types.ModuleType):
            return self._module
        if kind is types.FunctionType:
            return self._function
        if kind in _WRAPPERS:
            return self._builtin
        if kind in object_kinds.SEALED_CLASSES:
            return self._sealed
        if kind is OpOverloadPacket:
            return self._operator
        if kind in (types.WrapperDescriptorType, types.MethodDescriptorType):
            return self._method
        if kind in _FIELDS and not self.names.isdisjoint(_DESCRIPTOR_METHODS):
            return lambda place, _: self._refuse(place, "through which it may reach an attribute that no line names")  # type: ignore[return-value]
        if issubclass(kind, (np.number, np.bool_)) or object_kinds.is_known_by_identity(kind):
            return self._constant
        if kind is type(compiled.thread):
            return self._constant
        if kind is operator.attrgetter:
            return self._getter
        if kind is type(np.sum):
            return self._native
        if (anatomy := object_kinds.anatomy_of(kind)) is None:
            return lambda place, _: self._refuse(place, f"a {kind.__name__}, whose state no guard can see")  # type: ignore[return-value]
        self._members_of(kind)
        return self._instances(kind, anatomy)

    def _is_open(self, kind: type) -> bool:
        return kind in self._trace.opened or object in self._trace.opened

    def _constant(self, place: int, value: Any) -> None:
        self.constants.add(id(value))
        self.guard.require(place, Check.CONSTANT, value)

    def _is_new(self, place: int, value: Any) -> bool:
        self.guard.keep(place)
        if (first := self.places.setdefault(id(value), place)) != place:
            self._aliases.append((place, first))
            return False
        self.guard.require(place, Check.TYPE, type(value))
        return True

    def _instances(self, kind: type, anatomy: Anatomy) -> Visit:
        container, is_plain = anatomy.container, kind in object_kinds.CONTAINERS
        is_open = self._is_open(kind) or (not is_plain and object_kinds.is_read_unseen(kind))
        slots = [slot for slot in anatomy.slots if is_open or slot.__name__ in self.names]
        readers = anatomy.readers + [object_kinds.slot_reader(slot) for slot in slots]
        readers += [
            Reader(method, f".{attribute}[...][{{}}]", is_many=True)
            for method, attribute in LISTINGS.items()
            if method.__name__ in self.names and object_kinds.lists_plainly(kind, method, attribute)
        ]
        has_table = anatomy.attributes is not None and not is_plain
        has_plain_table = has_table and object_kinds.has_plain_dict(kind)
        visit_table = self._all_attributes if is_open else self._attributes

        def visit(place: int, value: Any) -> None:
            if kind in (tuple, slice) and object_kinds.is_constant(value):
                return self._constant(place, value)
            if not self._is_new(place, value):
                return
            if container:
                self._items(place, value, container)
            self._separate.append(place)
            for reader in readers:
                self._read(place, reader)
            if has_plain_table:
                self._attribute(place, "__dict__", visit_table, "")
            elif has_table:
                self._read(place, Reader(anatomy.attributes), visit_table)
            for function in anatomy.contents:
                self._fact(place, function)
            if issubclass(kind, Tensor):
                self._tensor(place, value)
            elif issubclass(kind, np.ndarray):
                self._array(place, value)

        return visit

    def _items(self, place: int, value: Any, container: Any) -> None:
        is_dict, label = issubclass(container, dict), "'s keys" if issubclass(container, dict) else "[{}]"
        if type(value) is not container:
            self._read(place, Reader(container.__iter__, label, True))
            if is_dict:
                self._read(place, Reader(container.values, "{}", True))
        elif not value:
            self.guard.require_of(place, Fetch.SOURCE, None, Check.LENGTH, 0)
        elif container is dict and len(self.values) + len(value) <= self._most_values and _has_names(value):
            entries = dict(value)
            labels = dict(enumerate(zip(entries)))
            for part, item in zip(self.guard.read_entries(place, tuple(entries), labels), entries.values()):
                self._found(part, item, None)
        else:
            self._read_many(place, None, label)
            if is_dict:
                self._read_many(place, container.values, "{}")

    def _attributes(self, place: int, table: dict[str, Any], is_open: bool = False) -> None:
        if not (keys := tuple(dict.keys(table))):
            return self.guard.require(place, Check.EMPTY, type(table))
        if (known := self._named.get((keys, is_open))) is None:
            labels = {at: f".{key}" for at, key in enumerate(keys) if is_open or key in self.names}
            known = self._named[keys, is_open] = keys, labels
        for part, at in zip(self.guard.read_entries(place, *known), known[1]):
            visit = self._registry if keys[at] in self._registries else None
            self._found(part, dict.__getitem__(table, keys[at]), visit)

    def _registry(self, place: int, table: Any) -> None:
        """A module's table of hooks or children. Empty ones are only checked to be empty: a model has thousands."""
        if type(table) in (dict, collections.OrderedDict) and not table:
            self.guard.require(place, Check.EMPTY, type(table))
            self.unplaced.add(id(table))
        else:
            self._waiting.append((place, None))

    def _all_attributes(self, place: int, table: dict[str, Any]) -> None:
        self._attributes(place, table, is_open=True)

    def _tensor(self, place: int, tensor: Tensor) -> None:
        self.tensors.append(place)
        self.require_slots(place, "_layout", "_counts_writes")
        if tensor._base is None and place >= self.guard.arguments > 0:  # as a weight is, which no view replaces
            self.require_slots(place, "_base")
            self.guard.require_of(place, Fetch.SLOT, _OFFSETS["_history"], Check.TYPE, type(tensor._history))
        else:
            self._fact(place, graph.requires_grad)
        if tensor._base is not None and graph.requires_grad(tensor):
            self._fact(place, graph.has_history)
        self._attribute(place, "_storage", self._storage, "")
        for name in self.names.intersection(_TENSOR_FACTS):
            self._fact(place, _TENSOR_FACTS[name])
        if "grad_fn" in self.names and tensor.grad_fn is not None:
            self._refuse(place, "whose grad_fn it may look at")
        if self.covers_grads:
            self._read(place, _GRAD)
        if "_base" in self.names or (graph.requires_grad(tensor) and (graph.mode.enabled or tensor._base is not None)):
            self._attribute(place, "_base")

    def _storage(self, place: int, storage: Any) -> None:
        if self._is_new(place, storage):
            self._separate.append(place)
            self.storages.append(place)
            self.require_slots(place, "exposed", "inference")

    def _array(self, place: int, array: np.ndarray) -> None:
        self.has_arrays = True
        if array.nbytes > object_kinds.LARGEST_ARRAY or array.dtype.kind not in "biufc":
            self._refuse(place, "an array that is too large, or not of numbers")
        if "base" in self.names:
            self._read(place, _ARRAY_BASE)

    def _operator(self, place: int, packet: OpOverloadPacket) -> None:
        """The kernels of one that a program has defined are that program's Python."""
        self._constant(place, packet)
        if not str(packet).startswith("aten."):
            self._look_up(vars(packet), "_overloads", f"torch.ops.{packet}")

    def _getter(self, place: int, getter: Any) -> None:
        paths = [path.split(".") for path in getter.__reduce__()[1]]
        if not all(path[0] in Tensor.__slots__ or self.names.issuperset(path) for path in paths):
            self._refuse(place, "which reads attributes that no line names")
        self._constant(place, getter)

    def _native(self, place: int, function: Any) -> None:
        if not object_kinds.is_pure_native(function):
            self._refuse(place, "which may have effects, or give another result next time")
        self._constant(place, function)

    def _method(self, place: int, method: Any) -> None:
        self._require_unreflective(place, method)
        self._constant(place, method)

    def _require_unreflective(self, place: int, method: Any) -> None:
        """The tracer inspects a reflective method's arguments only where a line calls it by its usual name."""
        if (name := method.__name__) in _REFLECTIVE_METHODS and not self.guard.path(place)[-1].endswith(f".{name}"):
            self._refuse(place, "under a name by which no trace sees its arguments")

    def _builtin(self, place: int, function: Any) -> None:
        if function.__self__ is None or isinstance(function.__self__, types.ModuleType):
            if _REFLECTIVE_BUILTINS.get(id(function), "text") != "text":
                self._refuse(place, "under a name by which no trace sees its arguments")
            self._makes_text |= id(function) in _REFLECTIVE_BUILTINS
            return self._native(place, function)
        self._require_unreflective(place, function)
        self.guard.require(place, Check.TYPE, type(function))
        self.guard.require_of(place, Fetch.ATTRIBUTE, "__qualname__", Check.EQUAL, function.__qualname__)
        self._attribute(place, "__self__", label="")

    def _function(self, place: int, function: types.FunctionType) -> None:
        home = str(function.__globals__.get("__name__"))
        if home == "inspect" or home.partition(".")[0] == "numpy":
            return self._native(place, function)
        if object_kinds.is_trusted_module(home):
            return self._constant(place, function)
        if object_kinds.is_sealed(function):
            return self._sealed(place, function)
        if not self._is_new(place, function):
            return
        self._separate.append(place)
        self._attribute(place, "__code__", self._constant)
        visit = self._all_attributes if self._is_open(types.FunctionType) else self._attributes
        self._attribute(place, "__dict__", visit, "")
        has_run = id(function.__code__) in self._trace.lines
        for position, name in enumerate(_FUNCTION_FIELDS):
            if name in self.names or (has_run and position < 3) or (name == "__qualname__" and self._makes_text):
                self._attribute(place, name)
        if has_run:
            self._attribute(place, "__globals__", self._constant)
            self._code(function.__code__, function.__globals__, _BUILTINS_OF(function))

    # Classes, modules and functions. They are matched by identity, so the guard can hold their dictionaries.

    def _sealed(self, place: int, value: Any) -> None:
        """Guard what sealed code leads to, such as tensors and other functions, without comparing the code itself."""
        self._constant(place, value)
        self._sealed_parts.append(value)
        while self._sealed_parts:
            if (key := (id(part := self._sealed_parts.pop()), "sealed")) not in self._met:
                self._met.add(key)
                self._walk_sealed(part)

    def _walk_sealed(self, part: Any) -> None:
        """`part` is a sealed function or object, or a container that such an object holds."""
        if type(part) is types.FunctionType:
            if id(part.__code__) in self._trace.lines:
                self._code(part.__code__, part.__globals__, _BUILTINS_OF(part), is_sealed=True)
                for cell in part.__closure__ or ():
                    self._held(cell.cell_contents, part.__name__)
            return
        if isinstance(part, _NESTING):
            members = list(part.values() if isinstance(part, dict) else part)
        else:
            members = [member for name, member in vars(part).items() if name in self.names]
        for member in members:
            if isinstance(member, _NESTING):
                self._sealed_parts.append(member)
            else:
                self._held(member, type(part).__name__)

    def _held(self, value: Any, label: str) -> None:
        """Guard the contents of a value that sealed code holds. Its identity cannot change."""
        home = value.__globals__.get("__name__") if type(value) is types.FunctionType else None
        if object_kinds.is_constant(value) or object_kinds.is_trusted_module(home):
            self.constants.add(id(value))
        elif object_kinds.is_sealed(value):
            self._sealed_parts.append(value)
        elif (key := (id(value), "held")) not in self._met:
            self._met.add(key)
            self._look_up({"": value}, "", label)

    def _look_up(self, table: dict[str, Any], name: str, label: str, source: Source = None, visit: Any = None) -> None:
        if (key := (id(table), name, visit)) not in self._met:
            self._met.add(key)
            self._sources[place := self.guard.look_up(table, name, label)] = source
            self._found(place, dict.get(table, name, MISSING), visit)

    def _code(
        self, code: types.CodeType, scope: dict[str, Any], fallback: dict[str, Any], is_sealed: bool = False
    ) -> None:
        if (id(code), id(scope)) in self._met:
            return
        self._met.update((id(code), (id(code), id(scope))))
        for number, line in self._trace.lines_of(code):
            source = code.co_filename, number
            if line.obstacle:
                raise Declined(Reason(line.obstacle, *source))
            for first, *attributes in line.paths:
                if is_sealed and first in scope and type(scope[first]) is not types.ModuleType:
                    self._held(scope[first], first)
                elif first in scope:
                    self._path(scope, first, attributes, first, source)
                else:
                    self._look_up(scope, first, first)
                    is_traced = first in reflection.BUILTINS and id(fallback.get(first)) in _REFLECTIVE_BUILTINS
                    self._look_up(fallback, first, first, source, self._constant if is_traced else None)
            for statement in line.imports:
                self._import(statement, scope, source)
        for inner in reads_of(code).inner:
            if id(inner) in self._trace.lines:
                self._code(inner, scope, fallback, is_sealed)

    def _path(self, table: dict[str, Any], name: str, attributes: Sequence[str], label: str, source: Source) -> None:
        """Guard a dotted name such as `a.b.c`. Of the modules on the way, only the named attribute is guarded."""
        value = table.get(name)
        if attributes and type(value) is types.ModuleType and attributes[0] in vars(value):
            self._look_up(table, name, label, source, self._constant)
            return self._path(vars(value), attributes[0], attributes[1:], f"{label}.{attributes[0]}", source)
        self._look_up(table, name, label, source)

    def _import(self, statement: Import, scope: dict[str, Any], source: Source) -> None:
        name = importlib.util.resolve_name("." * statement.level + statement.module, scope.get("__package__"))
        for member in statement.members:
            self._path(sys.modules, name, [member], name, source)
        for imported in () if statement.members else (name, name.partition(".")[0]):
            self._look_up(sys.modules, imported, imported, source)

    def _module(self, place: int, module: types.ModuleType) -> None:
        self._constant(place, module)
        if id(module) in self._met:
            return
        self._met.add(id(module))
        table = types.ModuleType.__getattribute__(module, "__dict__")
        if self._is_open(types.ModuleType):
            self._refuse(place, "a module, all of whose members it may read")
        self._members_of(type(module))
        self.guard.require_of(place, Fetch.OPERAND, table, Check.LENGTH, len(table))
        if object_kinds.is_trusted_module(type(fallback := table.get("__getattr__")).__module__):
            # The facade's fallback is not followed, but calls the module's own function, which is.
            self._look_up(vars(fallback), "__wrapped__", f"{table.get('__name__')}.__getattr__")
        for name in self.names.intersection(table):
            if name not in ("__spec__", "__loader__", "__builtins__"):
                self._look_up(table, name, f"{table.get('__name__')}.{name}", self._sources.get(place))

    def _class(self, place: int, cls: type) -> None:
        self._makes_text |= cls is str
        self._constant(place, cls)
        for base in cls.__mro__:
            if not object_kinds.is_python_class(base) and not object_kinds.is_harmless_native_class(base):
                self._refuse(place, "a native class, whose instances may have effects")
        self._members_of(cls)

    def _members_of(self, cls: type) -> None:
        if self._postponed is not None:
            return self._classes.append(cls)
        for base in (*cls.__mro__, *type(cls).__mro__):
            if id(base) in self._met:
                continue
            self._met.add(id(base))
            if not object_kinds.is_python_class(base):
                continue
            if base is not Tensor and object_kinds.is_trusted_module(object_kinds.home_of(base)):
                continue
            (members,) = gc.get_referents(vars(base))
            self._look_up({"": base}, "", base.__name__, None, self._class_itself)
            is_open = self._is_open(type(cls))
            for name, member in list(members.items()):
                may_be_read = name in self.names or (is_open and name != "_abc_impl")
                if may_be_read or (name[:2] == "__" and self._may_have_run(member)):
                    self._look_up(members, name, f"{base.__name__}.{name}")

    def _may_have_run(self, member: Any) -> bool:
        """Whether the call may have run a special method, which Python calls without any line naming it."""
        if type(member) is not types.FunctionType:
            return isinstance(member, _METHODS) or callable(member)
        return id(member.__code__) in self._trace.lines or not object_kinds.is_followed(member)

    def _class_itself(self, place: int, cls: type) -> None:
        for name in ("__mro__", "__name__", "__qualname__"):
            self.guard.require_of(place, Fetch.ATTRIBUTE, name, Check.EQUAL, getattr(cls, name))
        (members,) = gc.get_referents(vars(cls))
        self.guard.read_entries(place, tuple(members), {}, members)


def _has_names(table: dict[Any, Any]) -> bool:
    return {*map(type, table)} == {str}


def spelled(path: Sequence[str]) -> str:
    """A path to a value, written as the user's code would write it."""
    text = "".join(path)
    for registry in ("_modules", "_parameters", "_buffers"):
        pieces = text.split(f".{registry}['")
        text = ".".join([pieces[0], *(piece.replace("']", "", 1) for piece in pieces[1:])])
    return text
