"""Watches an op run on stand-ins, and writes a line for each launch, allocation and release."""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchless.capture.eager.objects import Objects
from torchless.capture.eager.source import Source, Symbol, decline
from torchless.capture.eager.stand_ins import MOST_BYTES, Arguments
from torchless.core.lazy import fusion, kept_copies, observing
from torchless.core.primitives import index_errors, writing
from torchless.core.random.twister import Twister
from torchless.core.tensor import Tensor, devices, uninitialised
from torchless.core.tensor.storage import Storage
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.memory_pool import Block

_OURS = ("torchless.core.", "torchless.engine.", "torchless.capture.eager.", "contextlib")
_scratch_stream, _NO_BLOCK = Twister(0), Block(None, 0)


class Mark(int):
    """Takes the place of the thread's inference flag, which every new storage copies."""


class _Held(NamedTuple):
    block: Block
    name: str
    give_back: Callable[[], object]  # its own


def _release(name: str) -> str:
    return f"{name}.give_back(); {name} = None"


class Tracer:
    """An `observing.Observer`. Launches that depend on the arguments do not run."""

    writes_tape = False

    def __init__(self, source: Source, arguments: Arguments, mark: Mark) -> None:
        self._source, self._mark, self._frame = source, mark, sys._getframe(1)
        self.objects = Objects(source, arguments, mark, self._block_name)
        self._given = {id(given.block): given for given in arguments.given}
        self._held: dict[int, _Held] = {}
        self._unknown = set(self._given)  # the blocks that do not have their values
        self._constants: dict[Storage, str] = {}
        self._counted: list[str] = []  # the blocks that are lost for good unless they are given back
        self._room = MOST_BYTES
        self.is_void = False

    def is_interrupted(self) -> bool:
        frame: Any = sys._getframe(1)
        while frame is not self._frame and frame.f_globals.get("__name__", "").startswith(_OURS):
            frame = frame.f_back
        self.is_void |= frame is not self._frame
        return frame is not self._frame

    def made(self, storage: Storage) -> bool:
        return storage.inference is self._mark or type(storage.inference) is Symbol

    def _block_name(self, storage: Storage) -> str:
        """It is taken from the pool at its first use."""
        source, block = self._source, storage.block
        if block is None or (backend := storage.backend) is None or not self.made(storage):
            decline()
        if (held := self._held.get(id(block))) is not None:
            return held.name
        name = self._track(block)
        if given := self._given.get(id(block)):
            given.is_launched = True
            source.require(f"({name} := {given.storage_name}.block) is not None")
            return name
        self._room -= block.size
        if self._room < 0 or type(storage.nbytes) is not int:
            decline()
        allocation = f"{name} = {source.constant(Storage(backend, storage.nbytes).allocate)}()"
        if backend is not host:
            self._counted.append(name)
        elif (free_list := host.memory.free_list(block.size)) != ():
            allocation = f"try: {name} = {source.constant(free_list.pop)}()\nexcept IndexError: {allocation}"  # type: ignore[union-attr]
        source.lines.append(allocation)
        return name

    def _track(self, block: Block) -> str:
        """Its release becomes a line. That runs no Python, since a finalizer would swallow Ctrl-C."""
        held = self._held[id(block)] = _Held(block, self._source.name("b"), block.give_back)
        steps: tuple[Any, ...] = (
            functools.partial(self._source.lines.append, _release(held.name)),
            functools.partial(self._held.pop, id(block)),
            functools.partial(self._unknown.discard, id(block)),
            functools.partial(setattr, block, "give_back", held.give_back),
            held.give_back,
        )
        if id(block) not in self._given:  # an argument's goes last, once it has another
            block.give_back = functools.partial(collections.deque, map(operator.call, steps), 0)
        return held.name

    def _handle(self, storage: Storage) -> str:
        if storage is index_errors.record_for(devices.CPU).storage:
            self._source.require(f"(faults := {self._source.shared(index_errors.per_thread)}.record)")
            return "faults.storage.block.handle"
        if not self.made(storage) and index_errors.device_reporting_to(storage):
            return f"{self._source.constant(storage)}.block.handle"
        return f"{self._constants.get(storage) or self._block_name(storage)}.handle"

    def launched(self, plan: Launch, operands: Sequence[Any]) -> bool:
        source, blocks = self._source, []
        values: list[str] = []
        if kept_copies.is_kept(plan):
            decline()
        for operand in operands:
            if isinstance(operand, Tensor):
                values += self._handle(operand._storage), source.text(operand._offset)
                blocks.append(id(operand._storage.block))
            else:
                values.append(source.text(operand))
        source.lines.append(f"{source.constant(plan)}({', '.join(values)})")
        if self._unknown.isdisjoint(blocks):
            return True  # its result may go into a cache
        self._unknown.update(blocks)
        return False

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        with observing.paused():
            values = make()
            fusion.materialise(storage := values._storage)
        self._constants[storage] = f"{self._source.constant(storage)}.block"
        self._room -= values._layout.nbytes * 64  # it is kept for as long as the variant
        fusion.launch(writing.store, [result := uninitialised(values._layout)], values, batch=values.ndim)
        return result

    def draw(self, sample: Callable[..., Tensor], generator: Any) -> Tensor:
        if generator.device is not devices.CPU:
            decline()
        with observing.paused():
            values = sample(_scratch_stream)
            block = fusion.materialise(values._storage)
        source, name = self._source, self._track(block)
        self._unknown.add(id(block))
        source.lines.append(f"{name} = {source.constant(functools.partial(_drawn, sample))}()")
        return values

    def write_on_host(self, write: Callable[[Block, int], None], storage: Storage, start: int) -> None:
        source = self._source
        source.lines.append(f"{source.constant(write)}({self._block_name(storage)}, {source.text(start)})")
        self._unknown.add(id(storage.block))

    def check(self, raise_fault: Callable[[], None], is_immediate: bool) -> None:
        condition = ""
        if is_immediate:
            self._handle(index_errors.record_for(devices.CPU).storage)
            condition = "if faults.flag[0]: "
        self._source.lines.append(f"{condition}{self._source.constant(raise_fault)}()")

    def verify(self, check: Callable[..., None], tensors: Sequence[Tensor], error: type[Exception]) -> None:
        for tensor in tensors:
            fusion.materialise(tensor._storage)
        self._source.lines.append(f"{self._source.constant(check)}({', '.join(map(self.objects.shown, tensors))})")

    def body(self, result: Any) -> list[str]:
        """All the lines of the variant."""
        making, text = self.objects.written(result)
        kept = self.objects.owned
        left = [_release(held.name) for held in self._held.values() if held.name not in kept]
        work = "\n".join(self._source.lines).splitlines()
        if self._counted:
            names = ", ".join(self._counted)
            work = [f"{' = '.join(self._counted)} = None", "try:", *(f" {line}" for line in work)]
            work += "except BaseException:", f" for b in ({names},): b and b.give_back()", " raise"
        return [*work, *making, *left, f"return {text}"]

    def close(self) -> None:
        for held in self._held.values():
            held.block.give_back = held.give_back
        self._held.clear()
        del self._frame, self.objects  # they are in cycles, which would hold memory until the next collection

    def will_write(self, storage: Storage) -> None: ...
    def moved(self, source: Storage, target: Storage) -> None: ...

    refuse = touched_on_host = exposed = carry = compute = read = run_kernel = decline
    read_state = restore_state = before_backward = rerun = decline


def _drawn(sample: Callable[[], Tensor]) -> Block:
    block = fusion.materialise(storage := sample()._storage)
    storage.block = _NO_BLOCK  # without any, freeing it takes longer
    return block
