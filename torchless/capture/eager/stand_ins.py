"""A call's arguments as a trace sees them. Each thing that an op can learn of them becomes a condition or a symbol."""

import functools
import math
from types import EllipsisType, NoneType
from typing import Any

from torchless.capture.eager.source import Source, Symbol, decline
from torchless.core.autograd.nodes import History, Node
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats, wrap
from torchless.core.tensor.layout import Size
from torchless.core.tensor.storage import Storage
from torchless.engine.runtime.memory_pool import Block

SINGLETONS = (
    *(NoneType, bool, EllipsisType, type),
    *(dtypes.dtype, devices.device, memory_formats.memory_format, memory_formats.layout),
)
_MOST_ITEMS, _LONGEST_LIST = 48, 8  # tensors and numbers in one call, and numbers in one list
MOST_BYTES = 4 << 20  # that a variant allocates. Beyond it Python takes little of the time
_SYMBOLIC = ("nbytes", "version", "exposed", "inference")


class _Opaque:
    __getattr__ = decline


class _NoMemory(Block):
    __slots__ = ()
    array = owner = size = property(decline)

    def __init__(self) -> None:
        self.handle, self.give_back = None, tuple


@functools.cache
def _slots(cls: Any) -> list[str]:
    return [name for base in cls.__mro__ for name in vars(base).get("__slots__", ()) if not name.startswith("__")]


def state_of(value: Any) -> dict[str, Any]:
    """Its attributes that are set."""
    cls: Any = type(value)
    state = {name: part for name in _slots(cls) if (part := getattr(value, name, _Opaque)) is not _Opaque}
    return state | getattr(value, "__dict__", {})


class Given:
    """A tensor among the arguments. The stand-in has a storage of its own, whichever arguments share theirs."""

    def __init__(self, source: Source, names: dict[int, str], text: str, real: Tensor, is_key: bool) -> None:
        cls, layout = type(real), real._layout
        if cls is not Tensor and (cls.__module__, cls.__name__) != ("torch.nn.parameter", "Parameter"):
            decline()
        if layout.nbytes > MOST_BYTES and layout.device.type == "cuda":
            decline()  # even a trace's results would change how the pool is cut up
        self._source, self._names = source, names
        self.name, self.storage_name = name, storage_name = source.name("t"), source.name("s")
        source.require(f"type({name} := {text}) is {source.shared(cls)}")
        if not is_key:
            source.require(f"{name}._layout is {source.constant(layout)}")

        self.storage = storage = Storage(layout.backend, 0)
        self.block = storage.block = _NoMemory()
        self.is_launched = False
        storage.tracked = source.require(f"({storage_name} := {name}._storage).tracked", real._storage.tracked)
        for field in _SYMBOLIC:
            setattr(storage, field, Symbol(source, f"{storage_name}.{field}", getattr(real._storage, field)))
        self.readers = storage.has_readers = Symbol(source, f"{storage_name}.has_readers", 0)  # type: ignore[assignment]

        self.tensor = tensor = wrap(storage, layout, Symbol(source, f"{name}._offset", real._offset), cls)  # type: ignore[arg-type]
        tensor._counts_writes = Symbol(source, f"{name}._counts_writes", real._counts_writes)  # type: ignore[assignment]
        tensor._attached = _Opaque()  # type: ignore[assignment]
        names |= {id(tensor): name, id(storage): storage_name}
        if storage.tracked:
            self._mirror_history(real)
        self.tensor_state, self.storage_state = state_of(tensor), state_of(storage)

    def _mirror_history(self, real: Tensor) -> None:
        source, tensor, name = self._source, self.tensor, self.name
        if self.storage.inference:
            decline()
        history = tensor._history = self._history(name, real._history)
        if source.require(f"{name}._base is None", real._base is None):
            return
        base = tensor._base = object.__new__(Tensor)  # an op that asks it for more than its history fails
        base._history = self._history(f"{name}._base", real._base._history)  # type: ignore[union-attr]
        self._names[id(base)] = f"{name}._base"
        if base._history is None:
            return
        if source.require(f"{name}._viewed_at is None", real._viewed_at is None):
            tensor._viewed_at = None
        elif history is None:
            decline()
        else:
            tensor._viewed_at = Symbol(source, f"{name}._viewed_at", real._viewed_at)  # type: ignore[assignment, arg-type]
        if history is not None:  # and no write has outdated it
            source.require(f"{name}._history.base_node is {name}._base._history.node")
            history.base_node = base._history.node

    def _history(self, owner: str, real: History | None) -> History | None:
        source, name = self._source, self._source.name("h")
        if source.require(f"({name} := {owner}._history) is None", real is None) or real is None:
            return None
        history = History(None, Symbol(source, f"{name}.output", real.output), real.layout)  # type: ignore[arg-type]
        self._names[id(history)] = name
        if not source.require(f"{name}.node is None", real.node is None):
            history.node = Node("", ())
            self._names[id(history.node)] = f"{name}.node"
            if owner == self.name:
                source.require(f"{name}.layout is {source.constant(real.layout)}")
        return history


class Arguments:
    """Numbers are checked before tensors, since they are what most often tells a key's variants apart."""

    def __init__(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
        self.names: dict[int, str] = {}  # of the stand-ins and their parts, by identity
        self.has_numbers = False
        self._source, self._room = source, _MOST_ITEMS
        self._tensors: list[tuple[str, Tensor]] = []
        kwargs = kwargs or {}
        source.require(f"len(args) == {len(args)}")
        source.require(f"kwargs and len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs")
        for at, value in enumerate(args):
            self._check(f"args[{at}]", value)
        for keyword, value in kwargs.items():
            self._check(f"kwargs.get({source.constant(keyword)}, kwargs)", value)
        self.given = [Given(source, self.names, text, real, text == "args[0]") for text, real in self._tensors]
        self._unused = iter(self.given)
        self.args = self._mirror(args)
        self.kwargs = {keyword: self._mirror(value) for keyword, value in kwargs.items()}

    def _check(self, text: str, value: Any) -> None:
        source, kind = self._source, type(value)
        self._room -= 1
        if self._room < 0:
            decline()
        if isinstance(value, Tensor):
            return self._tensors.append((text, value))
        if isinstance(value, SINGLETONS):
            source.require(f"{text} is {source.constant(value)}")
            return
        name = source.name("a")
        source.require(f"type({name} := {text}) is {source.shared(kind)}")
        if kind in (int, float, str):
            self.has_numbers = True
            source.require(f"{name} == {source.constant(value)}")
            if kind is float and not value:  # 0.0 equals -0.0
                source.require(f"{source.shared(math.copysign)}(1, {name}) == {math.copysign(1, value)}")
        elif kind is slice:
            for part in ("start", "stop", "step"):
                self._check(f"{name}.{part}", getattr(value, part))
        elif kind in (tuple, list, Size):
            if len(value) > _LONGEST_LIST and not isinstance(value[0], Tensor):
                decline()
            source.require(f"len({name}) == {len(value)}")
            if kind is Size:
                self.has_numbers = source.require(f"{name} == {source.constant(value)}")
            for at, item in enumerate(() if kind is Size else value):
                self._check(f"{name}[{at}]", item)
        else:
            decline()

    def _mirror(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(self._unused).tensor
        if type(value) is slice:
            return slice(*map(self._mirror, (value.start, value.stop, value.step)))
        return type(value)(map(self._mirror, value)) if type(value) in (tuple, list) else value
