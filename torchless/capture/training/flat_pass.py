"""A backward pass on the CPU as one list of launches, recorded on a copy of its graph that holds zeros."""

import copy
from collections.abc import Sequence
from typing import Any

from torchless.capture import memory_plan
from torchless.capture.recorder import Recorder
from torchless.capture.tape import Hosted, Launched, Slot
from torchless.core.autograd.backward import Pass
from torchless.core.autograd.graph import Saved
from torchless.core.autograd.nodes import Edge, Leaf, Node
from torchless.core.lazy import fusion
from torchless.core.lazy.launch import arguments_of
from torchless.core.primitives import index_errors
from torchless.core.tensor import Tensor, allocated, devices, dtypes, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.core.tensor.storage import Storage
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.runtime.records import PACKERS

_MOST_BYTES = 32 << 20
"""Of the gradients, of the saved tensors and of the temporaries. Beyond it Python takes little of the time, and saved
tensors should be freed one by one.
"""
_ALIGNMENT = 64


class _Refused(Exception):
    pass


def _bytes(count: int) -> Layout:
    return packed((count,), dtypes.uint8, devices.CPU)


class FlatPass:
    """`leaves` are the positions of those that get a gradient, and `released` of the nodes that let go of tensors."""

    def __init__(self, recorder: Recorder, found: dict[int, Tensor], released: list[int]) -> None:
        self.leaves, self.released = list(found), released
        launches = [entry for entry in recorder.entries if type(entry) is Launched]
        uses = [entry.slots for entry in launches]
        used = dict.fromkeys(slot for slots in uses for slot in slots)
        slots = [recorder.slot(gradient._storage) for gradient in found.values()]
        results, sourced = list(dict.fromkeys(slots)), [slot for slot in used if slot.source]
        if recorder.refusal or any(type(entry) is Hosted and entry.slots for entry in recorder.entries):
            raise _Refused("needs Python between its launches")
        if not all(entry.plan in PACKERS for entry in launches) or any(slot.backend is not host for slot in used):
            raise _Refused("leaves the CPU")
        if not all(slot.is_made and slot in used for slot in results) or recorder.written.intersection(recorder.given):
            raise _Refused("hands on or overwrites a tensor that it was given")
        self._views = [(results.index(slot), each._layout, each._offset) for slot, each in zip(slots, found.values())]
        self._views.reverse()
        self._sources = [slot.source for slot in sourced]
        places = {slot: (at, 0) for at, slot in enumerate([*recorder.given, *sourced, *results])}
        buffers, starts, end = memory_plan.planned(uses, used.keys() - places.keys()), {}, 0
        for buffer in dict.fromkeys(buffers.values()):
            starts[buffer], end = (len(places), end), end + buffer.nbytes + -buffer.nbytes % _ALIGNMENT
        if end > _MOST_BYTES:
            raise _Refused("needs too much memory")
        places |= {slot: starts[buffer] for slot, buffer in buffers.items()}
        self._made = [*(_bytes(slot.nbytes) for slot in results), _bytes(end)]
        self._script = host.script([_call(entry, places) for entry in launches])

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """The leaves' gradients, last first. None if a tensor is not stored, or an index is out of range."""
        blocks, addresses = [], []
        for tensor in tensors:
            if (block := tensor._storage.block) is None:
                if (pending := tensor._storage.pending) is None or pending.free or not pending.folded:
                    return None  # the pass itself would fold it into its readers, which may then round differently
                block = fusion.materialise(tensor._storage)
            blocks.append(block)
            addresses.append(block.handle + tensor._offset * tensor._layout.dtype.itemsize)
        for source in self._sources:
            addresses.append(source().block.handle)  # type: ignore[misc, union-attr]
        made = []
        for layout in self._made:
            made.append(storage := allocated(layout)._storage)
            addresses.append(storage.block.handle)  # type: ignore[union-attr]
        faults = index_errors.record_for(devices.CPU)
        try:
            self._script.run(addresses, faults.storage.block.handle)  # type: ignore[union-attr]
        finally:
            has_failed = faults.discard()
        return None if has_failed else [wrap(made[at], layout, offset) for at, layout, offset in self._views]


def _call(entry: Launched, places: dict[Slot, tuple[int, int]]) -> tuple[Any, list[Any], dict[int, int]]:
    values, blanks = arguments_of(entry.operands)
    for at, slot in blanks:
        values[at] = places[slot][1]
    return entry.plan, values, {at: places[slot][0] for at, slot in blanks}


def recorded(running: Pass, roots: Sequence[tuple[Edge, Tensor]], nodes: Sequence[Any]) -> FlatPass | None:
    """Its `run` takes the roots' gradients and then the nodes' saved tensors. None if the pass cannot be replayed."""
    if sum(edge.layout.nbytes for node in nodes for edge in node.edges if edge) > _MOST_BYTES:
        return None
    recorder = Recorder()
    blanks: list[Tensor] = []  # each has a storage of its own, so that it does not matter which tensors share one
    room = _MOST_BYTES

    def blank(layout: Layout) -> Tensor:
        nonlocal room
        if (room := room - layout.nbytes) < 0 or layout.backend is not host:
            raise _Refused("needs too much memory, or leaves the CPU")
        fusion.materialise(storage := Storage(host, layout.nbytes)).array[:] = 0
        recorder.give(storage)
        blanks.append(wrap(storage, layout))
        return blanks[-1]

    copies = {node: Node("input", ()) if type(node) is Leaf else copy.copy(node) for node in nodes}

    def moved(edge: Edge) -> Edge:
        return Edge(copies[edge.node], edge.output, edge.layout)

    try:
        seeds = [(moved(edge), blank(gradient._layout)) for edge, gradient in roots]
        for node, twin in copies.items():
            twin.sequence = node.sequence
            if type(node) is not Leaf:
                twin.edges = [edge and moved(edge) for edge in node.edges]
                twin.saved = [
                    Saved(blank(each.values._layout)) if at in node.held else each for at, each in enumerate(node.saved)
                ]
        asked = {edge.node for edge in running.targets or ()}
        leaves = [at for at, node in enumerate(nodes) if type(node) is Leaf and (node in asked or not asked)]
        if not leaves:
            return None
        leaves.sort(key=lambda at: -nodes[at].sequence)
        inner = Pass(False, [Edge(copies[nodes[at]], 0, blanks[0]._layout) for at in leaves], captures=True)
        with recorder.running():
            inner.run(seeds, create_graph=False)
            found = {at: each for at in leaves if (each := inner.captured[copies[nodes[at]], 0]) is not None}
            for gradient in found.values():
                if type(gradient) is not Tensor:
                    raise _Refused("has a sparse gradient")
                fusion.materialise(gradient._storage)
        released = [at for at, node in enumerate(nodes) if getattr(copies[node], "saved", ()) is None]
        return FlatPass(recorder, found, released)
    except (_Refused, RuntimeError):  # the pass itself will raise a rule's error, unless the zeros were its cause
        return None
