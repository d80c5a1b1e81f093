"""Builds the guard of all that a survey's lines can reach from a call's arguments and from their own globals.

Containers count as a whole. Of other objects only the attributes count that some line names.
"""

import bisect
import builtins
import collections
import contextlib
import functools
import gc
import importlib.util
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from torchless.capture.guards import checks, object_kinds
from torchless.capture.guards.checks import Guard, Origin
from torchless.capture.guards.line_reads import Import, reads_of
from torchless.capture.guards.object_kinds import MISSING, Anatomy, Reader
from torchless.capture.guards.survey import WATCHED_BUILTINS, Survey
from torchless.capture.reports import Declined, Reason
from torchless.core.autograd import graph
from torchless.core.dispatch.operators import OpOverloadPacket
from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import pinned
from torchless.engine import compiled

MOST_VALUES = 400_000
"""A model of 2,000 modules takes about 50,000."""

Source = tuple[str, int] | None  # the file and the line that name a global
_LAYOUT = operator.attrgetter("_layout", "_counts_writes", "_storage.exposed", "_storage.inference")
_STORAGE, _BASE = (Reader(operator.attrgetter(name), label) for name, label in (("_storage", ""), ("_base", "._base")))
_GRAD = Reader(lambda tensor: tensor._attached.grad if hasattr(tensor, "_attached") else None, ".grad", is_stored=False)
_TENSOR_FACTS: dict[str, Callable[[Tensor], Any]] = {
    name: vars(Tensor)[name].fget for name in ("_version", "is_leaf", "retains_grad", "output_nr")
}
_TENSOR_FACTS |= {"is_pinned": lambda tensor: tensor._storage in pinned, "grad_fn": _TENSOR_FACTS["is_leaf"]}
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__closure__", "__name__", "__qualname__", "__module__")
_FUNCTION_FIELDS += ("__doc__", "__annotations__")  # type: ignore[assignment]
_FUNCTION_PARTS = {name: Reader(operator.attrgetter(name), f".{name}") for name in _FUNCTION_FIELDS}
_CODE, _OWNER = Reader(operator.attrgetter("__code__"), ".__code__"), Reader(operator.attrgetter("__self__"))
_FUNCTION_ATTRIBUTES, _NAME = operator.attrgetter("__dict__"), operator.attrgetter("__qualname__")
_BUILTINS_OF = operator.attrgetter("__builtins__")
_GLOBALS_IDENTITY = Reader(operator.attrgetter("__globals__"), ".__globals__")
_NESTING = (tuple, list, dict)
_CLASS_FACTS = operator.attrgetter("__mro__", "__name__")
# Trusted code asks for these.
_IMPLIED_NAMES = {"__wrapped__", "__signature__", "__getattr__", "__call__", "implementation"}
_METHODS = (classmethod, staticmethod, property, functools.partial, type(None))
_WRAPPERS = (types.BuiltinFunctionType, types.MethodWrapperType)


class Reach:
    """`values` are those of the present call. `places` says where each object that is matched by structure is."""

    def __init__(self, survey: Survey, roots: dict[str, Any]) -> None:
        self.guard, self.values = Guard(), list(roots.values())
        self.places: dict[int, int] = {}
        self.constants: set[int] = set()  # the identities of those that are matched by identity or by value
        self.tensors: list[int] = []
        self.storages: list[int] = []
        self.has_arrays = False
        self.names = survey.names() | _IMPLIED_NAMES
        self._survey = survey
        self._sources: dict[int, Source] = {}
        self._separate: list[int] = []
        self._met: set[Any] = set()  # classes, modules and code, which are gone through once
        self._visits: dict[type, Callable[[int, Any], None]] = {}
        self._named: dict[tuple[Any, ...], tuple[str, ...]] = {}
        self._postponed: list[int] | None = []  # until the arguments' part is done
        self._classes: list[type] = []
        self._start_round()
        labels = list(roots)
        self.guard.origins.append(Origin(0, lambda at: (None, labels[at])))
        try:
            self._walk()
        finally:  # they refer to this, and a cycle would keep the call's objects until the collector runs
            self._visits.clear()
            self._met.clear()
            self._start_round()

    def _start_round(self) -> None:
        self._constants: list[int] = []
        self._typed: list[int] = []
        self._aliases: list[tuple[int, int]] = []
        self._facts: dict[Callable[[Any], Any], list[int]] = collections.defaultdict(list)
        self._reads: dict[tuple[Reader, Any], list[int]] = collections.defaultdict(list)
        self._attribute_reads: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
        self._lookups: list[tuple[dict[str, Any], str, str, Source, Any]] = []

    def _walk_from(self, runs: list[tuple[Sequence[int], Any]]) -> None:
        while runs:
            for places, visit in runs:
                self._visit_all(places, visit)
            runs = self._finish_round()
            if len(self.values) > MOST_VALUES:
                raise Declined(Reason(f"can reach over {MOST_VALUES:,} Python values, too many to compare each time"))

    def _walk(self) -> None:
        guard = self.guard
        self._walk_from([(range(len(self.values)), None)])
        guard.add(checks.distinct(self._separate[:]))
        guard.argument_objects, guard.entrances, self._postponed = self._separate[:], self._postponed or [], None
        guard.end_arguments(len(self.values))
        for cls in (*self._classes, contextlib._GeneratorContextManager):  # the core returns instances of the last
            self._members_of(cls)
        self._walk_from([(guard.entrances[:], None)])
        guard.add(checks.distinct(self._separate))
        if kinds := tuple(self._survey.identified):
            named = [place for place in self.places.values() if issubclass(type(self.values[place]), kinds)]
            guard.add(checks.facts(id, named, self.values))
            guard.entrances += [place for place in named if place < guard.arguments]
        for key, (code, _) in self._survey.lines.items():
            if key not in self._met:
                text = f"calls {code.co_qualname}, which it finds where no guard looks"
                raise Declined(Reason(text, code.co_filename, code.co_firstlineno))

    def _visit_all(self, places: Sequence[int], special: Any) -> None:
        values, visits, scalars, constants = self.values, self._visits, object_kinds.SCALARS, self._constants
        for place in places:
            kind = type(value := values[place])
            if special is not None:
                special(place, value)
            elif kind in scalars:
                constants.append(place)
            elif self._postponed is not None and not (
                kind in _NESTING or issubclass(kind, Tensor) or object_kinds.is_constant(value)
            ):
                self._postponed.append(place)
            else:
                (visits.get(kind) or visits.setdefault(kind, self._visit_for(kind)))(place, value)

    def _finish_round(self) -> list[Any]:
        """Check what this round has met, and read the parts of that. Returns their places, with any special visit."""
        guard, values, runs = self.guard, self.values, []
        if self._typed:
            guard.add(checks.facts(type, self._typed, values))
        if self._constants:
            guard.add(checks.constants(self._constants, values))
            self.constants.update(map(id, map(values.__getitem__, self._constants)))
        if self._aliases:
            guard.add(checks.aliases(*zip(*self._aliases)))
        for function, places in self._facts.items():
            guard.add(checks.facts(function, places, values))
        if self._postponed is None:
            self._note_for_watch()
        for (reader, visit), places in self._reads.items():
            runs.append((self._read(reader, places), visit))
        runs += [(self._read_attributes(names, places), None) for names, places in self._attribute_reads.items()]
        if self._lookups:
            runs += self._look_up_all(self._lookups)
        self._start_round()
        return runs

    def _note_for_watch(self) -> None:
        guard = self.guard
        guard.objects += self._typed + self._facts.get(tuple, [])
        guard.constants += self._constants
        guard.entrances += [first for _, first in self._aliases if first < guard.arguments]
        guard.unstored_facts += [each for each in self._facts.items() if each[0] not in _STORED_FACTS]
        for (reader, _), places in self._reads.items():
            if not reader.is_stored:
                guard.unstored_parts.append((reader.function if reader.is_many else _alone(reader.function), places))
        guard.lookups += [each[:2] for each in self._lookups]
        guard.tables |= {id(each[0]): each[0] for each in self._lookups}

    def _extend(self, found: Iterable[Any], describe: Callable[[int], tuple[int | None, str]]) -> range:
        start = len(self.values)
        self.guard.origins.append(Origin(start, describe))
        self.values += found
        return range(start, len(self.values))

    def _read(self, reader: Reader, places: list[int]) -> range:
        found, label = list(map(reader.function, map(self.values.__getitem__, places))), reader.label
        if not reader.is_many:
            self.guard.add(checks.read(reader.function, places))
            return self._extend(found, lambda at: (places[at], label))
        found = list(map(tuple, found))
        starts = [0, *itertools.accumulate(map(len, found))]
        keys = (
            [[key if type(key) is str else ... for key in dict.keys(self.values[at])] for at in places]
            if label == "{}"
            else None
        )

        def describe(at: int) -> tuple[int, str]:
            holder = bisect.bisect_right(starts, at) - 1
            item = at - starts[holder]
            return places[holder], f"[{keys[holder][item]!r}]" if keys else label.format(item)

        if reader.label not in ("{}", "[{}]", "'s keys"):  # a container's length is checked already
            self.guard.add(checks.facts(lambda holder: len(reader.function(holder)), places, self.values))
        self.guard.add(checks.read_many(reader.function, places, len(self.values) + starts[-1]))
        return self._extend(itertools.chain.from_iterable(found), describe)

    def _read_attributes(self, names: tuple[str, ...], places: list[int]) -> range:
        function = operator.itemgetter(*names)
        if len(names) == 1:
            return self._read(Reader(function, f".{names[0]}"), places)
        self.guard.add(checks.read_many(function, places, len(self.values) + len(names) * len(places)))
        found = itertools.chain.from_iterable([function(self.values[place]) for place in places])
        return self._extend(found, lambda at: (places[at // len(names)], f".{names[at % len(names)]}"))

    def _look_up_all(self, lookups: list[Any]) -> list[tuple[range, Any]]:
        tables, names, labels, sources, visits = zip(*lookups)
        self.guard.add(checks.look_up(tables, names, MISSING))
        places = self._extend(map(dict.get, tables, names, itertools.repeat(MISSING)), lambda at: (None, labels[at]))
        self._sources.update(zip(places, sources))
        return [(range(place, place + 1), visit) for place, visit in zip(places, visits)]

    def _refuse(self, place: int, what: str) -> Declined:
        raise Declined(self.reason(place, "uses {}, " + what))

    def reason(self, place: int, text: str) -> Reason:
        """`text` has a place for the value's name."""
        path = self.guard.path(place)
        names = (step.rpartition(".")[2] for step in reversed(path) if step[:1] not in ("", "[", "'", "("))
        source = self._sources.get(place) or next(filter(None, map(self._survey.line_that_names, names)), ())
        return Reason(text.replace("{}", spelled(path), 1), *source)

    # Objects, by their kind.

    def _visit_for(self, kind: type) -> Callable[[int, Any], None]:
        if issubclass(kind, type):
            return self._class
        if issubclass(kind, types.ModuleType):
            return self._module
        if kind is types.FunctionType:
            return self._function
        if kind in _WRAPPERS:
            return self._builtin
        if kind is OpOverloadPacket:
            return self._operator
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

    def _constant(self, place: int, value: Any) -> None:
        self._constants.append(place)

    def _is_new(self, place: int, value: Any) -> bool:
        if (first := self.places.setdefault(id(value), place)) != place:
            self._aliases.append((place, first))
            return False
        self._typed.append(place)
        return True

    def _instances(self, kind: type, anatomy: Anatomy) -> Callable[[int, Any], None]:
        container = anatomy.container
        readers: list[tuple[Reader, Any]] = [(reader, None) for reader in anatomy.readers]
        is_plain = kind in object_kinds.CONTAINERS
        if anatomy.attributes and not is_plain:
            is_open = kind in self._survey.opened or object_kinds.is_read_unseen(kind)
            is_stored = not (kind.__itemsize__ or issubclass(kind, threading.local))
            readers.append(
                (Reader(anatomy.attributes, is_stored=is_stored), self._all_attributes if is_open else self._attributes)
            )
        items = [(reader, None) for reader in _items_of(kind, container)]
        length = container and container.__len__
        may_be_constant, is_tensor, is_array = (
            kind in (tuple, slice),
            issubclass(kind, Tensor),
            issubclass(kind, np.ndarray),
        )

        def visit(place: int, value: Any) -> None:
            if may_be_constant and object_kinds.is_constant(value):
                return self._constants.append(place)
            if not self._is_new(place, value):
                return
            if container:
                self._facts[length].append(place)
                if length(value):
                    for reader in items:
                        self._reads[reader].append(place)
                elif kind is collections.OrderedDict:  # such as a module's hooks, which are too many to tell apart
                    return
            self._separate.append(place)
            for reader in readers:
                self._reads[reader].append(place)
            for function in anatomy.contents:
                self._facts[function].append(place)
            if is_tensor:
                self._tensor(place, value)
            elif is_array:
                self._array(place, value)

        return visit

    def _attributes(self, place: int, table: dict[str, Any]) -> None:
        if (names := self._named.get(keys := tuple(table))) is None:
            names = self._named[keys] = tuple(filter(self.names.__contains__, keys))
        self._facts[tuple].append(place)
        if names:
            self._attribute_reads[names].append(place)

    def _all_attributes(self, place: int, table: dict[str, Any]) -> None:
        self._facts[tuple].append(place)
        if table:
            self._attribute_reads[tuple(table)].append(place)

    def _tensor(self, place: int, tensor: Tensor) -> None:
        self.tensors.append(place)
        self._facts[_LAYOUT].append(place)
        self._facts[graph.requires_grad].append(place)
        if tensor._base is not None and graph.requires_grad(tensor):
            self._facts[graph.has_history].append(place)
        self._reads[_STORAGE, self._storage].append(place)
        for name in self.names.intersection(_TENSOR_FACTS):
            self._facts[_TENSOR_FACTS[name]].append(place)
        if "grad_fn" in self.names and tensor.grad_fn is not None:
            self._refuse(place, "whose grad_fn it may look at")
        if "grad" in self.names or "_grad" in self.names:
            self._reads[_GRAD, None].append(place)
        if "_base" in self.names or (graph.requires_grad(tensor) and (graph.mode.enabled or tensor._base is not None)):
            self._reads[_BASE, None].append(place)

    def _storage(self, place: int, storage: Any) -> None:
        if self._is_new(place, storage):
            self._separate.append(place)
            self.storages.append(place)

    def _array(self, place: int, array: np.ndarray) -> None:
        self.has_arrays = True
        if array.nbytes > object_kinds.LARGEST_ARRAY or array.dtype.kind not in "biufc":
            self._refuse(place, "an array that is too large, or not of numbers")

    def _operator(self, place: int, packet: OpOverloadPacket) -> None:
        """The kernels of one that a program has defined are that program's Python."""
        self._constants.append(place)
        if not str(packet).startswith("aten."):
            self._look_up(vars(packet), "_overloads", f"torch.ops.{packet}")

    def _getter(self, place: int, getter: Any) -> None:
        paths = [path.split(".") for path in getter.__reduce__()[1]]
        if not all(path[0] in Tensor.__slots__ or self.names.issuperset(path) for path in paths):
            self._refuse(place, "which reads attributes that no line names")
        self._constants.append(place)

    def _native(self, place: int, function: Any) -> None:
        if not object_kinds.is_pure_native(function):
            self._refuse(place, "which may have effects, or give another result next time")
        self._constants.append(place)

    def _builtin(self, place: int, function: Any) -> None:
        if function.__self__ is None or isinstance(function.__self__, types.ModuleType):
            if function in WATCHED_BUILTINS.values():
                self._refuse(place, "under a name by which no survey sees its arguments")
            return self._native(place, function)
        self._typed.append(place)
        self._facts[_NAME].append(place)
        self._reads[_OWNER, None].append(place)

    def _function(self, place: int, function: types.FunctionType) -> None:
        home = str(function.__globals__.get("__name__"))
        if home == "inspect" or home.partition(".")[0] == "numpy":
            return self._native(place, function)
        if object_kinds.is_trusted_module(home):
            return self._constant(place, function)
        if not self._is_new(place, function):
            return
        self._separate.append(place)
        self._reads[_CODE, None].append(place)
        self._reads[Reader(_FUNCTION_ATTRIBUTES), self._attributes].append(place)
        has_run = id(function.__code__) in self._survey.lines
        for position, (name, reader) in enumerate(_FUNCTION_PARTS.items()):
            if name in self.names or (has_run and position < 3):
                self._reads[reader, None].append(place)
        if has_run:
            self._reads[_GLOBALS_IDENTITY, self._constant].append(place)
            self._code(function.__code__, function.__globals__, _BUILTINS_OF(function))

    # What is matched by identity, and whose parts are therefore in tables that are known now.

    def _look_up(self, table: dict[str, Any], name: str, label: str, source: Source = None, visit: Any = None) -> None:
        if (key := (id(table), name, visit)) not in self._met:
            self._met.add(key)
            self._lookups.append((table, name, label, source, visit))

    def _code(self, code: types.CodeType, scope: dict[str, Any], fallback: dict[str, Any]) -> None:
        if (id(code), id(scope)) in self._met:
            return
        self._met.update((id(code), (id(code), id(scope))))
        for number, line in self._survey.lines_of(code):
            source = code.co_filename, number
            if line.obstacle:
                raise Declined(Reason(line.obstacle, *source))
            for first, *attributes in line.paths:
                if first in scope:
                    self._path(scope, first, attributes, first, source)
                    continue
                self._look_up(scope, first, first)
                if first not in WATCHED_BUILTINS or fallback is not vars(builtins):
                    self._look_up(fallback, first, first, source)
            for statement in line.imports:
                self._import(statement, scope, source)
        for inner in reads_of(code).inner:
            if id(inner) in self._survey.lines:
                self._code(inner, scope, fallback)

    def _path(self, table: dict[str, Any], name: str, attributes: Sequence[str], label: str, source: Source) -> None:
        """Of a module that is only passed through, no other attribute counts."""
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
        self._constants.append(place)
        if id(module) in self._met:
            return
        self._met.add(id(module))
        table = types.ModuleType.__getattribute__(module, "__dict__")
        if not self._survey.opened.isdisjoint((types.ModuleType, type(module))):
            self._refuse(place, "a module, all of whose members it may read")
        self._members_of(type(module))
        self._facts[_module_size].append(place)
        for name in self.names.intersection(table):
            if name not in ("__spec__", "__loader__", "__builtins__"):
                self._look_up(table, name, f"{table.get('__name__')}.{name}", self._sources.get(place))

    def _class(self, place: int, cls: type) -> None:
        self._constants.append(place)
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
            is_open = type(cls) in self._survey.opened
            for name, member in list(members.items()):
                if (
                    name in self.names
                    or (is_open and name != "_abc_impl")
                    or (name[:2] == "__" and self._may_have_run(member))
                ):
                    self._look_up(members, name, f"{base.__name__}.{name}")
            self.guard.tables[id(members)] = members

    def _may_have_run(self, member: Any) -> bool:
        """Of a special method, which Python calls without any line naming it."""
        if type(member) is not types.FunctionType:
            return isinstance(member, _METHODS) or callable(member)
        return id(member.__code__) in self._survey.lines or not object_kinds.is_followed(member)

    def _class_itself(self, place: int, cls: type) -> None:
        self._facts[_CLASS_FACTS].append(place)
        self._facts[_member_names].append(place)


def spelled(path: Sequence[str]) -> str:
    """As the user's code would have it."""
    text = "".join(path)
    for registry in ("_modules", "_parameters", "_buffers"):
        pieces = text.split(f".{registry}['")
        text = ".".join([pieces[0], *(piece.replace("']", "", 1) for piece in pieces[1:])])
    return text


def _member_names(cls: type) -> tuple[str, ...]:
    return tuple(vars(cls))


def _module_size(module: types.ModuleType) -> int:
    return len(types.ModuleType.__getattribute__(module, "__dict__"))


def _alone(function: Callable[[Any], Any]) -> Callable[[Any], Iterable[Any]]:
    return lambda holder: (function(holder),)


_STORED_FACTS = {tuple, _LAYOUT, graph.requires_grad, _NAME, _member_names, list.__len__, tuple.__len__, dict.__len__}


def _items_of(kind: type, container: Any) -> list[Reader]:
    if container is None:
        return []
    if issubclass(container, dict):
        return [Reader(container.keys, "'s keys", True), Reader(container.values, "{}", True)]
    return [Reader(iter if kind is container else container.__iter__, "[{}]", True, container in (list, tuple))]
