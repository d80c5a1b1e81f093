"""Writes a tape while one thread runs."""

import contextlib
import functools
import weakref
from builtins import id
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any

from torchless.capture.tape import Entry, Hosted, Launched, Slot
from torchless.core.forms import registry
from torchless.core.lazy import fusion, observing
from torchless.core.lazy.launch import Place
from torchless.core.primitives import index_errors
from torchless.core.tensor import Tensor, uninitialised, wrap
from torchless.core.tensor.storage import Storage
from torchless.engine.environment import fork_safe_lock
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.memory_pool import Block
from torchless.mappings.kernels.common.copy_loops import store

READS, UNCOVERED = "reads a tensor's values in Python", "uses a tensor that no guard covers"

_lock = fork_safe_lock()
_running: set["Recorder"] = set()
_initialise_storage = Storage.__init__
_recorders: dict[int, Any] = observing.observers
_new_tuple: Any = tuple.__new__  # a named tuple's own constructor is Python, which a trace slows down


def _initialise_watched(storage: Storage, *args: Any) -> None:
    _initialise_storage(storage, *args)
    if (recorder := _recorders.get(get_ident())) is not None:
        recorder._slots[id(storage)] = Slot(storage, True)


def _watch_storages(on: bool) -> None:
    """No op can make a storage unseen, and with nothing recording none pays for that."""
    Storage.__init__ = _initialise_watched if on else _initialise_storage  # type: ignore[method-assign, assignment]


def _store_whole(source: Tensor, target: Storage) -> None:
    fusion.launch(store, [wrap(target, source._layout)], source, batch=len(source._layout.shape))


class Recorder:
    """An `observing.Observer`. After a refusal the call goes on as if nothing were recording."""

    writes_tape = True

    def __init__(self, on_refusal: Callable[[str], None] = lambda reason: None) -> None:
        self.entries: list[Entry] = []
        self.given: list[Slot] = []
        self.written: set[Slot] = set()
        self.steps: Any = None  # a `training.steps.Steps`, which an attempt to record a call has
        self.refusal: str | None = None
        self._on_refusal, self._thread = on_refusal, get_ident()
        self._slots: dict[int, Slot] = {}
        self._about_to_write: list[Storage] = []
        self._published: set[Slot] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with _lock:
                _running.add(self)
                _watch_storages(True)
            with observing.observed_by(self):
                yield
        finally:
            with _lock:
                _running.discard(self)
                _watch_storages(bool(_running))

    def is_interrupted(self) -> bool:
        return False

    def refuse(self, reason: str) -> None:
        if self.refusal is None:
            self.refusal = reason
            observing.observers.pop(self._thread, None)
            self._on_refusal(reason)

    def write_on_host(self, write: Callable[[Block, int], None], storage: Storage, start: int) -> None:
        write(fusion.materialise(storage), start)

    def touched_on_host(self, block: Block) -> None:
        self.refuse(READS)

    def exposed(self, storage: Storage) -> None:
        self.refuse("shares a tensor's memory with outside code")

    # Storages.

    def known(self, storage: Storage) -> Slot | None:
        slot = self._slots.get(id(storage))
        return slot if slot is not None and slot.storage() is storage else None

    def made(self, storage: Storage) -> bool:
        return (slot := self.known(storage)) is not None and slot.is_made and slot not in self._published

    def publish(self, storage: Storage) -> None:
        """From here on a replay has shown it to Python, so it is written in place, as an input is."""
        self._published.add(self.slot(storage))

    def finish_pending(self) -> None:
        for slot in reversed(list(self._slots.values())):
            if slot.is_made and (storage := slot.storage()) is not None and storage.pending is not None:
                fusion.materialise(storage)

    def give(self, storage: Storage) -> Slot:
        """Declare an input."""
        if (slot := self.known(storage)) is None:
            slot = self._slots[id(storage)] = Slot(storage, is_made=False)
            self.given.append(slot)
        return slot

    def declare(self, storage: Storage, source: Callable[[], Storage]) -> None:
        """In a replay, `source` gives the storage that takes its place."""
        self._slots[id(storage)] = Slot(storage, False, source)

    def slot(self, storage: Storage) -> Slot:
        slot = self._slots.get(id(storage))
        if slot is None or slot.storage() is not storage:
            if (device := index_errors.device_reporting_to(storage)) is None:
                return self._undeclared(storage)
            slot = self._slots[id(storage)] = Slot(storage, False, lambda: index_errors.record_for(device).storage)
        elif storage.exposed and slot.is_made:
            self.exposed(storage)
        return slot

    def _undeclared(self, storage: Storage) -> Slot:
        self.refuse(UNCOVERED)
        return Slot(storage, is_made=False)

    def will_write(self, storage: Storage) -> None:
        self._about_to_write.append(storage)

    def moved(self, source: Storage, target: Storage) -> None:
        if get_ident() != self._thread or not self.made(source):
            return self.refuse("had deferred work that another thread finished")
        slot = self._slots[id(target)] = self._slots[id(source)]
        slot.storage, self._slots[id(source)] = weakref.ref(target), Slot(source, is_made=True)

    # Steps.

    def launched(self, plan: Launch, operands: Sequence[Any]) -> bool:
        places, slots, written, announced = list(operands), [], [], self._about_to_write
        for at, operand in enumerate(operands):
            if isinstance(operand, Tensor):
                slots.append(slot := self.slot(storage := operand._storage))
                places[at] = _new_tuple(Place, (slot, operand._offset))
                slot.itemsizes |= operand._layout.dtype.itemsize
                if not at or storage in announced or (slot.is_made and slot not in self.written):
                    written.append(slot)
        if announced:  # the launches that compute a kernel's deferred inputs come between, and leave these waiting
            announced[:] = [storage for storage in announced if self.known(storage) not in written]
        self.entries.append(_new_tuple(Launched, (plan, places, slots, written)))
        self.written.update(written)
        return True

    def _append(self, entry: Hosted, errors: tuple[type, ...] | None = ()) -> None:
        """`errors` are those of its own, besides a lack of memory or a bad index. With None, it raises none."""
        if errors is not None and self.steps is not None:
            self.steps.before_fallible_step(*errors)
        self.entries.append(entry)
        self.written.update(entry.written)

    def before_backward(self, roots: Sequence[Any], accumulates: bool) -> None:
        if self.steps is not None:
            self.steps.before_backward(roots, accumulates)

    def read(self, read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        return NotImplemented if self.steps is None else self.steps.read(read, tensor)

    def rerun(self, method: Callable[[Any], Any], owner: Any, written: list[Tensor] | None) -> bool:
        return self.steps is not None and self.steps.rerun(method, owner, written)

    def carry(self, copy: Callable[[Storage, Storage], None], source: Storage, target: Storage) -> None:
        with observing.paused():
            copy(source, target)
        slots = self.slot(source), self.slot(target)
        self._append(Hosted(copy, slots, slots[1:]))

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        with observing.paused():
            values = make()
            if values._layout.backend is not None:
                fusion.materialise(storage := values._storage)
        result = uninitialised(values._layout)
        if values._layout.backend is not None:
            self.declare(storage, lambda: storage)
            _store_whole(values, result._storage)
        return result

    def draw(self, sample: Callable[[], Tensor], generator: Any) -> Tensor:
        return self._fresh(sample, ("draws", generator))

    def read_state(self, read: Callable[[], Tensor], generator: Any) -> Tensor:
        return self._fresh(read, ("reads", generator))

    def restore_state(self, restore: Callable[[Tensor], Any], generator: Any, state: Tensor) -> None:
        step = self._called_with_values(restore, [state], RuntimeError)
        self._append(step._replace(written=step.slots, random=("restores", generator)))  # which counts as an effect

    def _fresh(self, sample: Callable[[], Tensor], random: tuple[str, Any]) -> Tensor:
        with observing.paused():
            values = sample()
        result = uninitialised(values._layout)
        with observing.paused():
            _store_whole(values, result._storage)
        slots = [self.slot(result._storage)]
        self._append(Hosted(functools.partial(_draw_into, sample), slots, slots, random, random[0] == "reads"))
        return result

    def check(self, raise_fault: Callable[[], None], is_immediate: bool) -> None:
        self._append(Hosted(raise_fault, (), ()), () if is_immediate else None)

    def verify(self, check: Callable[..., None], tensors: Sequence[Tensor], error: type[Exception]) -> None:
        self._append(self._called_with_values(check, tensors, error), (error,))

    def _called_with_values(self, function: Callable[..., Any], tensors: Sequence[Tensor], error: Any) -> Hosted:
        slots, views = self._shown_to_python(tensors)
        try:
            with observing.paused():
                function(*tensors)
        except error:
            self.refuse("meets a value that is out of range")
            raise
        return Hosted(functools.partial(_on_views, function, views), slots, ())

    def run_kernel(self, kernel: Callable[..., Any], fake: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return NotImplemented if self.steps is None else self.steps.run_kernel(kernel, fake, args, kwargs)

    def compute(self, function: Callable[..., Any], tensors: Sequence[Tensor], errors: tuple[type, ...] = ()) -> Any:
        slots, views = self._shown_to_python(tensors)
        with observing.paused():
            values = function(*[wrap(tensor._storage, *view) for tensor, view in zip(tensors, views)])
        results = tuple(uninitialised(part._layout) for part in _parts(values))
        with observing.paused():
            _store_parts(values, results)
        views = [*((result._layout, 0) for result in results), *views]
        step = functools.partial(_on_views, functools.partial(_compute_into, function, len(results)), views)
        written = [self.slot(result._storage) for result in results]
        self._append(Hosted(step, [*written, *slots], written, is_repeatable=True), errors)
        return results if type(values) is tuple else results[0]

    def _shown_to_python(self, tensors: Sequence[Tensor]) -> tuple[list[Slot], list[tuple[Any, int]]]:
        for tensor in tensors:
            fusion.materialise(tensor._storage)
        slots = [self.slot(tensor._storage) for tensor in tensors]
        for slot in slots:
            slot.itemsizes = -1
        return slots, [(tensor._layout, tensor._offset) for tensor in tensors]


def _parts(result: Any) -> Sequence[Tensor]:
    return result if type(result) is tuple else (result,)


def _store_parts(result: Any, targets: Sequence[Tensor]) -> None:
    for part, target in zip(_parts(result), targets, strict=True):
        if part._layout is not target._layout:
            raise RuntimeError(f"An op's result has the layout {part._layout}, where {target._layout} was expected")
        _store_whole(part, target._storage)


def _compute_into(function: Callable[..., Any], count: int, *tensors: Tensor) -> None:
    """The first `count` tensors are the targets."""
    with registry.unintercepted():
        result = function(*tensors[count:])
    _store_parts(result, tensors[:count])


def _on_views(function: Callable[..., Any], views: Sequence[tuple[Any, int]], *storages: Storage) -> None:
    function(*[wrap(storage, *view) for storage, view in zip(storages, views)])


def _draw_into(sample: Callable[[], Tensor], target: Storage) -> None:
    _store_whole(sample(), target)


class Rehearsal(Recorder):
    """Keeps no launches: it only finds out whether a recording would be refused."""

    def launched(self, plan: Launch, operands: Sequence[Any]) -> bool:
        self._about_to_write.clear()
        return True

    def _undeclared(self, storage: Storage) -> Slot:
        return self.give(storage)
