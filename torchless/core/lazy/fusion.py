"""Launches kernels, and defers elementwise work so that it can be folded into the kernel that reads it.

Deferred work cannot be observed: before a storage is written or exposed, whatever still has to read it is computed.
"""

from __future__ import annotations

import collections
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.lazy import observing
from torchless.core.lazy.compiler_trials import make_plan
from torchless.core.lazy.launch import start
from torchless.core.lazy.observing import observers
from torchless.core.lazy.plans import Positions
from torchless.core.tensor import Tensor, allocated, devices, dtypes, uninitialised, wrap
from torchless.core.tensor.layout import Layout, merge_dims, packed, strided
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import Number, Pending, Reordered, Step, Storage, View, conversion_step, with_copies
from torchless.engine import compiled
from torchless.engine.environment import fork_safe_lock
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.memory_pool import Block
from torchless.mappings.kernels.common.copy_loops import store

BULKY = 1 << 26  # bytes, from which a step is computed again rather than stored for a smaller result
_FIRST = operator.itemgetter(0)
_recent: collections.deque[weakref.ref[Storage]] = collections.deque()
lock = fork_safe_lock()  # held from deciding what to fold until the kernel has read it
_plan = shape_cache(make_plan)


def defer(storage: Storage, pending: Pending) -> None:
    with lock:  # or another thread's write could clear `has_readers` before this reader is listed
        for operand in pending.operands:
            if type(operand) is tuple and (source := operand[0]) is not None:
                earlier = source.pending
                # One that is broadcast will be stored and not folded.
                if earlier is not None and (earlier.free or earlier.layout.numel >= operand[1].numel):  # type: ignore[union-attr]
                    if earlier.order and _are_alike(earlier.layout, operand[1], pending.layout):
                        pending.order = earlier.order
                    if pending.steps + earlier.steps > compiled.thread.mode.most_steps:
                        compute(source)
                    else:
                        pending.steps += earlier.steps
                        if earlier.widest > pending.widest:
                            pending.widest = earlier.widest
                source.has_readers += 1
                pending.free = False
        storage.pending = pending
        if not pending.free:
            _recent.append(weakref.ref(storage))
            _close_window()


def _are_alike(*layouts: Any) -> bool:
    return len({(layout.shape, layout.strides) for layout in layouts}) == 1


class _Requeued(weakref.ref):
    """A step that has gone to the back of the window once, since its only reader may yet fold it."""

    __slots__ = ()


def _close_window() -> None:
    """The caller holds the lock."""
    if observers and observing.current() and not observing.is_taping():
        return  # a trace must not hasten the program's own deferred work
    window = compiled.thread.mode.window
    while len(_recent) > window:
        if (storage := (reference := _recent[0])()) is not None and type(storage.pending) is Pending:
            if observing.waiting and observing.is_held(storage):
                return
            if storage.has_readers == 1 and type(reference) is not _Requeued:
                _recent.append(_Requeued(storage))
            else:
                del storage
                _retire(reference)
        if _recent and _recent[0] is reference:  # a finalizer's ops may have come between
            _recent.popleft()


def abandon(is_abandoned: Callable[[Storage], bool]) -> None:
    """Keep the window from computing some deferred work. The caller holds the lock."""
    for reference in list(_recent):
        if (storage := reference()) is not None and is_abandoned(storage):
            _recent.remove(reference)


def _retire(reference: weakref.ref[Storage]) -> None:
    """Compute deferred work. A bulky step waits for its smaller readers, after which nothing may need it any more."""
    while (storage := reference()) is not None and type(storage.pending) is Pending:
        compute(_smallest_reader(storage) if storage.nbytes > BULKY else storage)
        del storage


def _smallest_reader(storage: Storage) -> Storage:
    """Among the storage itself and the deferred work that depends on it."""
    found = {storage: storage.nbytes}
    for reference in list(_recent):
        reader = reference()
        if reader is not None and reader.pending and any(operand[0] in found for operand in reader.pending.operands):
            found[reader] = reader.nbytes
    return min(found, key=found.__getitem__)


def materialise(storage: Storage) -> Block:
    """The storage's bytes, computed if they were deferred."""
    if storage.block is None:
        with lock:
            if (pending := storage.pending) is not None:
                if observers and predates_recording(storage):
                    with observing.paused():
                        return materialise(storage)
                # Computed elsewhere and then moved, so that an interruption leaves the work pending.
                result = _stored(storage, pending, pending.layout)
                block = materialise(result._storage)
                if storage.pending is not pending:  # a finalizer or a signal handler came between, and computed it
                    return materialise(storage)
                storage.block, storage.pending, result._storage.block = block, None, None
                if observers:
                    _note_move(result._storage, storage)
            elif storage.block is None:
                storage.block = storage.allocate()
    return storage.block


Storage.materialise = materialise


def _stored(storage: Storage, pending: Pending, layout: Layout) -> Tensor:
    pending.folded = False
    if pending.free and layout is pending.layout and (result := from_numbers(pending)) is not None:
        return result
    result = uninitialised(layout)
    if pending.widest > BULKY and pending.widest > storage.nbytes:
        may_fold_again(storage)
    _launch_folding(store, [result], [wrap(storage, pending.layout)], None, (len(layout.shape), None, ()))
    return result


def from_numbers(pending: Pending) -> Tensor | None:
    """The short way for a step on real numbers and positions alone, as of `zeros` and `arange`."""
    entries, values = [], []
    for first, second, *offset in pending.operands:
        if first is not None if offset else second.is_complex:  # type: ignore[union-attr]
            return None
        entries.append(second)
        values.append(offset[0] if offset else first)
    start(generating_plan(pending.step, pending.layout, *entries), result := allocated(pending.layout), *values)
    return result


@shape_cache
def generating_plan(step: Step, layout: Layout, *entries: Any) -> Launch:
    operands = [Positions(entry) if isinstance(entry, Layout) else entry for entry in entries]
    recipe = layout, *operands, (step, *range(1, len(entries) + 1))
    return make_plan(store, recipe, ((0, None), (len(recipe) - 1, layout.shape)), len(layout.shape), None, ())


def compute(storage: Storage) -> None:
    """Finish a storage's deferred work, in the order in memory that its operands have."""
    with lock:
        if type(pending := storage.pending) is not Pending:
            return
        if pending.order and not (observers and predates_recording(storage)):
            whole = pending.layout
            result = _stored(storage, pending, packed(whole.shape, whole.dtype, whole.device, pending.order))
            if storage.pending is pending:  # see `materialise`
                storage.pending = Reordered(whole, result._storage, result._layout)
        elif observers or not _takes_block(storage, pending):
            materialise(storage)


def _holders(operands: Sequence[Any]) -> tuple[int, int]:
    return sys.getrefcount(operands[0]), sys.getrefcount(operands[0][0])


_ONLY_THE_OPERAND = _holders([(object(),)])


def _takes_block(storage: Storage, pending: Pending) -> bool:
    """On a GPU, a plain copy of a storage to which nothing else leads any more is a move."""
    layout, operands = pending.layout, pending.operands
    if pending.step is not conversion_step(layout.dtype, layout.dtype) or operands[0][1:] != (layout, 0):
        return False
    if layout.device is devices.CPU or _holders(operands) != _ONLY_THE_OPERAND:
        return False
    source = operands[0][0]
    if type(source) is not Storage or source.block is None or source.exposed or source.nbytes != storage.nbytes:
        return False
    storage.block, storage.pending, source.block = source.block, None, None
    return True


def stored(tensor: Tensor) -> Tensor:
    """The same tensor, computed now if it was deferred: for an operand that a kernel reads many times."""
    if tensor._storage.pending is not None:
        materialise(tensor._storage)
    return tensor


def predates_recording(storage: Storage) -> bool:
    """Whether it is an input of the recording: then its deferred work is not recorded, and its memory must stay."""
    return (observer := observing.current()) is not None and not observer.made(storage)


def _note_move(source: Storage, target: Storage) -> None:
    for observer in list(observers.values()):  # one thread may finish what another has deferred
        if observer.made(target):
            observer.moved(source, target)


def writable(storage: Storage, spare: Storage | None = None) -> Block:
    """The storage's bytes, once no deferred work (but `spare`) still needs their present values."""
    if storage.has_readers:
        _release_readers(storage, spare)
    if observers and (observer := observing.current()):
        observer.will_write(storage)
    return storage.block or materialise(storage)


def _release_readers(storage: Storage, spare: Storage | None) -> None:
    with lock:
        for reference in list(_recent) if storage.has_readers else ():
            if (reader := reference()) is None or reader is spare or (pending := reader.pending) is None:
                continue
            if not pending.fleeting and storage in map(_FIRST, pending.operands):
                del reader, pending
                _retire(reference)
        if with_copies:
            storage.copies = {}
        storage.has_readers = 0


def fleeting(tensor: Tensor) -> Tensor:
    """Mark a deferred result that is only used to overwrite its own operand. That write need not store it first."""
    if (pending := tensor._storage.pending) is not None:
        pending.fleeting = True
    return tensor


def take_over(storage: Storage, source: Storage) -> None:
    """Exchange all of a storage's contents with those of a temporary one, without copying."""
    with lock:
        if (pending := source.pending) is None:
            if storage.has_readers:
                _release_readers(storage, source)
            if observers:
                _note_move(source, storage)
            storage.block, storage.pending, source.block = source.block, None, storage.block
            return
        # The source's deferred work may still read the old contents, which the source holds from here on.
        operands: Any = list(pending.operands)
        reads = 0
        for at, operand in enumerate(operands):
            if operand[0] is storage:
                operands[at] = source, operand[1], operand[2]
                reads += 1
        if storage.has_readers > reads:
            _release_readers(storage, source)
        former = storage.pending
        if is_new := type(former) is not Pending or former.free:
            _recent.append(weakref.ref(storage))
        if observers:
            _note_move(storage, source)
        source.block, source.pending, source.has_readers, pending.operands = storage.block, former, reads, operands
        storage.block, storage.pending, storage.has_readers = None, pending, 0
        if is_new:
            _close_window()


def expose(storage: Storage) -> Block:
    """Fix the storage's address for good, and stop deferring work that reads it."""
    storage.lend()
    block = writable(storage)
    if observers and (observer := observing.current()):
        observer.exposed(storage)
    block.share()
    if not storage.exposed and storage.backend is not None:
        if storage.backend.is_host:  # arrays may outlive the storage. Whoever shares a GPU's keeps it alive
            storage.backend.memory.disown(block)
        storage.exposed = True
    return block


def resize(storage: Storage, nbytes: int, device: devices.device) -> None:
    """Keep the leading bytes. Size 0 frees the memory, and growing moves it, so earlier addresses no longer hold."""
    if nbytes == storage.nbytes:
        return
    observing.refuse("resizes a storage")
    if storage.is_fixed:
        raise RuntimeError("Trying to resize storage that is not resizable")
    resized = Storage(storage.backend, max(nbytes, storage.reach))
    with lock:
        if storage.backend is not None and not 0 < nbytes < storage.nbytes:
            _release_readers(storage, None)
            if nbytes and storage.nbytes:
                kept = packed((storage.nbytes,), dtypes.uint8, device)
                launch(store, [wrap(resized, kept)], wrap(storage, kept), batch=1)
            elif storage.block is not None and storage.backend.is_host:
                storage.backend.memory.disown(storage.block)  # to the system, and not to the pool
            storage.block, resized.block, storage.pending, storage.exposed = resized.block, storage.block, None, False
        elif storage.backend is not None:
            materialise(storage)
        storage.set_size(nbytes)


def may_fold_again(storage: Storage) -> None:
    """For an op that reads its input a piece at a time, and so computes no value twice by folding it into each
    piece.
    """
    if (pending := storage.pending) is not None:
        pending.folded = False
        for operand in pending.operands:
            if isinstance(operand[0], Storage):
                may_fold_again(operand[0])


def finish_deferred() -> None:
    observing.refuse("waits for a device, or asks about its memory")
    for takes_steps in (False, True):  # a result drops the steps that only it needed
        for reference in reversed(list(_recent)):
            if (storage := reference()) is not None and (takes_steps or not storage.has_readers):
                compute(storage)


@shape_cache
def seen_through(view: Layout, offset: int, whole: Layout, operand: Layout) -> tuple[Layout, int] | None:
    """The view of `operand` whose elements make the given view of the result `whole`, if strides can express it."""
    if view.dtype is not whole.dtype or not view.numel:
        return None
    sizes, (steps, operand_steps) = merge_dims(whole.shape, [whole.strides, operand.strides], whole.order())
    reach = [offset // step % size for size, step in zip(sizes, steps, strict=True)]
    first = sum(at * step for at, step in zip(reach, operand_steps, strict=True))
    strides = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        dim = next((dim for dim, step in enumerate(steps) if step <= stride), None) if size > 1 else None
        if dim is None:
            strides.append(0)
            continue
        reach[dim] += stride // steps[dim] * (size - 1)
        if stride % steps[dim] or reach[dim] >= sizes[dim]:
            return None
        strides.append(stride // steps[dim] * operand_steps[dim])
    return strided(view.shape, tuple(strides), operand.dtype, operand.device), first


def folded_operands(pending: Pending, layout: Layout, offset: int) -> Sequence[View | Number] | None:
    """The pending step's operands as the reader of this view needs them, or None if it should be stored first."""
    if pending.folded and not pending.free:
        return None
    if layout is pending.layout:
        return pending.operands
    if layout.dtype is not pending.layout.dtype or (layout.numel > pending.layout.numel and not pending.free):
        return None
    operands: list[View | Number] = []
    for operand in pending.operands:
        if isinstance(operand, Number):
            operands.append(operand)
        elif seen := seen_through(layout, offset, pending.layout, operand[1]):
            operands.append((operand[0], seen[0], operand[2] + seen[1]))
        else:
            return None
    return operands


class _Recipe:
    """Gathers `plans.Recipe` entries, and the values that go with them in this launch."""

    __slots__ = ("entries", "folds", "is_elementwise", "positions", "values", "written")

    def __init__(self, is_elementwise: bool) -> None:
        self.is_elementwise = is_elementwise
        self.entries: list[Any] = []
        self.values: list[Any] = []
        self.positions: dict[View, int] = {}
        self.written: list[Storage] = []
        self.folds = False

    def _reordered(self, storage: Storage, pending: Pending) -> Pending | None:
        """What to fold. Only `store` suits its threads to its operands' order, so other kernels get a copy."""
        if self.is_elementwise and pending.folded:
            compute(storage)
        return storage.pending if self.is_elementwise else None

    def add(self, operand: Any) -> int:
        if type(operand) is Number:
            value, dtype = operand
            self.values += (value.real, value.imag) if dtype.is_complex else (value,)
            self.entries.append(dtype)
            return len(self.entries) - 1
        if (known := self.positions.get(operand)) is not None:
            return known
        storage, layout, offset = operand
        entry: Any = layout
        if storage is None:
            entry = Positions(layout)
            self.values.append(offset)
        elif (
            (pending := storage.pending) is not None
            and not (observers and predates_recording(storage))
            and (not pending.order or (pending := self._reordered(storage, pending)) is not None)
            and (operands := folded_operands(pending, layout, offset)) is not None
        ):
            entry = (pending.step, *map(self.add, operands))
            pending.folded = self.folds = True
        elif storage in self.written:
            self.positions[operand] = position = self.add(_snapshot(storage, layout, offset))
            return position
        else:
            if storage.block is None:
                materialise(storage)
            self.values.append(wrap(storage, layout, offset))
        self.positions[operand] = len(self.entries)
        self.entries.append(entry)
        return len(self.entries) - 1


def _snapshot(storage: Storage, layout: Layout, offset: int) -> View:
    copy = uninitialised(packed(layout.shape, layout.dtype, layout.device))
    launch(store, [copy], wrap(storage, layout, offset), batch=len(layout.shape))
    return copy._storage, copy._layout, 0


def launch(
    kernel: Callable[..., None],
    outputs: Sequence[Tensor],
    *inputs: Tensor | Number | int,
    batch: int | None = None,
    work: int | None = None,
    spare: Storage | None = None,
    **options: Any,
) -> None:
    """Run `kernel(k, *outputs, *inputs, **options)`, a mapping that writes its own loops. Autograd is not told.

    Tensors arrive as arrays, with deferred inputs folded in; call `stored` first on one that the kernel reads many
    times. An `int` arrives as a size, which is not negative. `options` are compiled in. The first `batch` dimensions of
    all tensors have the same sizes, and may be reordered and merged into one or more. `work` estimates the cost, in
    elementwise operations, where the largest tensor's size does not. Nothing runs on `meta`, or if the first output
    is empty.
    """
    target, last = outputs[0]._storage, outputs[-1]._storage
    if len(outputs) <= (1 if observers else 2) and not target.has_readers and not last.has_readers:
        # The short way, when nothing is deferred and the outputs overlap no input.
        entries: list[Any] = [output._layout for output in outputs] if len(outputs) > 1 else [outputs[0]._layout]
        values: list[Any] = [*outputs]
        for item in inputs:
            if type(item) is int:
                entries.append(item)
            elif type(item) is Number and not item.dtype.is_complex:
                entries.append(item.dtype)
                values.append(item.value)
            elif isinstance(item, Tensor) and (source := item._storage).block and target is not source is not last:
                entries.append(item._layout)
                values.append(item)
            else:
                break
        else:
            if plan := stored_plan(kernel, *entries, batch=batch, work=work, **options):
                start(plan, *values)
            return
    if _runs([tensor._layout for tensor in (outputs[0], *inputs) if isinstance(tensor, Tensor)]):
        _launch_folding(kernel, outputs, inputs, spare, (batch, work, tuple(options.items())))


def _runs(layouts: Sequence[Layout]) -> bool:
    for layout in layouts:
        if layout.device is not layouts[0].device:
            raise devices.mismatch(layouts[0].device, layout.device)
    return layouts[0].backend is not None and layouts[0].numel > 0


@shape_cache
def stored_plan(
    kernel: Callable[..., None], *entries: Any, batch: int | None, work: int | None, **options: Any
) -> Launch | None:
    """The plan for a recipe without steps, or None if there is nothing to run. For ops that gather their own values."""
    if not _runs([entry for entry in entries if isinstance(entry, Layout)]):
        return None
    arguments = tuple((at, None) for at in range(len(entries)))
    return make_plan(kernel, entries, arguments, batch, work, tuple(options.items()))


def _launch_folding(
    kernel: Callable[..., None],
    outputs: Sequence[Tensor],
    inputs: Sequence[Any],
    spare: Storage | None,
    settings: tuple[Any, ...],
) -> None:
    recipe = _Recipe(kernel is store)
    arguments: list[tuple[int, Any]] = []
    with lock:
        for tensor in outputs:
            storage = tensor._storage
            arguments.append((len(recipe.entries), None))
            if kernel is store:  # it reads each element just before it writes it
                recipe.positions[storage, tensor._layout, tensor._offset] = 0
            writable(storage, spare)
            recipe.values.append(tensor)
            recipe.entries.append(tensor._layout)
            recipe.written.append(storage)
        for item in inputs:
            if isinstance(item, Tensor):
                arguments.append((recipe.add((item._storage, item._layout, item._offset)), item._layout.shape))
            elif isinstance(item, Number):
                arguments.append((recipe.add(item), None))
            else:
                arguments.append((len(recipe.entries), None))
                recipe.entries.append(item)
        plan = _plan(kernel, tuple(recipe.entries), tuple(arguments), *settings)
        if recipe.folds:
            return start(plan, *recipe.values)
    return start(plan, *recipe.values)
