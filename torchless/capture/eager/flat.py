"""Work on the CPU as one list of launches, recorded on stand-ins for its tensors that hold zeros."""

import array
from collections.abc import Callable, Sequence
from typing import Any

from torchless.capture import memory_plan
from torchless.capture.recorder import Recorder
from torchless.capture.tape import Hosted, Launched, Slot
from torchless.core.lazy import fusion
from torchless.core.lazy.launch import arguments_of
from torchless.core.primitives import index_errors
from torchless.core.tensor import Tensor, allocated, devices, dtypes, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.core.tensor.storage import Storage
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.backends.cpu.native_loop import Call
from torchless.engine.runtime.records import PACKERS

MOST_BYTES = 32 << 20
"""Of the given tensors, and of the temporaries. Beyond it Python takes little of the time, and tensors should be freed
one by one.
"""
_ALIGNMENT = 64


class Refused(RuntimeError):
    """The work cannot be replayed."""


class DryRun(Recorder):
    """The work is done once more than the program asked for, so it must have no effect."""

    def __init__(self) -> None:
        super().__init__()
        self._room = MOST_BYTES
        self.numbers: list[float] = []

    def number(self) -> float:
        """Stands for the next of the given numbers. Launches show it by its identity."""
        self.numbers.append(float(len(self.numbers) + 1))
        return self.numbers[-1]

    def blank(self, layout: Layout) -> Tensor:
        """Stands for the next of the given tensors. It has its own storage, so that theirs may be shared or not."""
        self._room -= layout.nbytes
        if self._room < 0 or layout.backend is not host:
            raise Refused("needs too much memory, or leaves the CPU")
        fusion.materialise(storage := Storage(host, layout.nbytes)).array[:] = 0
        self.give(storage)
        return wrap(storage, layout)

    def refuse(self, reason: str) -> None:
        self.refusal = reason  # it goes on watching, or it would miss a draw

    def _use_generator(self, *_: Any) -> Any:
        raise Refused("uses a random generator")

    draw = read_state = restore_state = _use_generator  # type: ignore[assignment]

    def flattened(self, work: Callable[[], Sequence[Tensor]]) -> "Flat":
        with self.running():
            for result in (results := work()):
                if type(result) is not Tensor:
                    raise Refused("has a sparse result")
                fusion.materialise(result._storage)
        return Flat(self, results)


def _bytes(count: int) -> Layout:
    return packed((count,), dtypes.uint8, devices.CPU)


def _call(entry: Launched, places: dict[Slot, tuple[int, int]], numbers: dict[int, int]) -> Call:
    values, blanks = arguments_of(entry.operands)
    added = {at: numbers[id(value)] for at, value in enumerate(values) if id(value) in numbers}
    for at in added:
        values[at] = 0.0  # to which a run adds the number's bits
    for at, slot in blanks:
        added[at], values[at] = places[slot]
    return entry.plan, values, added


class Flat:
    def __init__(self, recorder: DryRun, found: Sequence[Tensor]) -> None:
        launches = [entry for entry in recorder.entries if type(entry) is Launched]
        uses = [entry.slots for entry in launches]
        used = dict.fromkeys(slot for slots in uses for slot in slots)
        slots = [recorder.slot(result._storage) for result in found]
        results, sourced = list(dict.fromkeys(slots)), [slot for slot in used if slot.source]
        if recorder.refusal or any(type(entry) is Hosted and entry.slots for entry in recorder.entries):
            raise Refused("needs Python between its launches")
        if not all(entry.plan in PACKERS for entry in launches) or any(slot.backend is not host for slot in used):
            raise Refused("leaves the CPU")
        if not all(slot.is_made and slot in used for slot in results) or recorder.written.intersection(recorder.given):
            raise Refused("hands on or overwrites a tensor that it was given")
        self._views = [(results.index(slot), each._layout, each._offset) for slot, each in zip(slots, found)]
        self._sources: list[Any] = [slot.source for slot in sourced]
        # For each slot, the position of an address in `run`'s list, and the bytes from there.
        places = {slot: (at, 0) for at, slot in enumerate([*recorder.given, *sourced, *results])}
        buffers, starts, end = memory_plan.planned(uses, used.keys() - places.keys()), {}, 0
        for buffer in dict.fromkeys(buffers.values()):
            starts[buffer], end = (len(places), end), end + buffer.nbytes + -buffer.nbytes % _ALIGNMENT
        if end > MOST_BYTES:
            raise Refused("needs too much memory")
        places |= {slot: starts[buffer] for slot, buffer in buffers.items()}
        self._made = [*(_bytes(slot.nbytes) for slot in results), _bytes(end)]
        first = len(recorder.given) + len(sourced) + len(self._made)
        numbers = {id(number): at for at, number in enumerate(recorder.numbers, first)}
        self._script = host.script([_call(entry, places, numbers) for entry in launches])

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor] | None:
        """The results. None if a tensor is not stored, or an index is out of range."""
        held: list[Any] = []  # a mapped weight stays where it is while its address is held
        addresses, made = [], []
        for tensor in tensors:
            if (block := tensor._storage.block) is None:
                if (pending := tensor._storage.pending) is None or pending.free or not pending.folded:
                    return None  # the work itself would fold it into its readers, which may then round differently
                block = fusion.materialise(tensor._storage)
            held += block, (address := block.handle)
            addresses.append(address + tensor._offset * tensor._layout.dtype.itemsize)
        for source in self._sources:
            addresses.append(source().block.handle)
        for layout in self._made:
            made.append(storage := allocated(layout)._storage)
            addresses.append(storage.block.handle)  # type: ignore[union-attr]
        if numbers:
            addresses += array.array("q", array.array("d", numbers).tobytes())
        faults = index_errors.record_for(devices.CPU)
        try:
            self._script.run(addresses, faults.storage.block.handle)  # type: ignore[union-attr]
        finally:
            has_failed = faults.discard()
        return None if has_failed else [wrap(made[at], layout, offset) for at, layout, offset in self._views]
