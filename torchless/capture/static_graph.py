"""A CUDA graph in PyTorch's sense: a GPU's work is captured without running, and replays on the same tensors."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torchless.capture.fusing.passes import fused
from torchless.capture.program import Program
from torchless.capture.recorder import Recorder
from torchless.capture.tape import Hosted, Slot
from torchless.core.lazy import observing
from torchless.core.tensor import Tensor, devices
from torchless.core.tensor.storage import Storage
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.memory_pool import Block


class Capture(Recorder):
    """Work on the CPU is done at once, and is no part of the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[Storage] = []
        self._running = contextlib.ExitStack()
        self._running.enter_context(self.running())

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing. The captured code {reason}")

    def touched_on_host(self, block: Block) -> None: ...
    def exposed(self, storage: Storage) -> None: ...

    def _undeclared(self, storage: Storage) -> Slot:
        self._held.append(storage)
        return self.give(storage)

    def launched(self, plan: Launch, operands: Sequence[Any]) -> bool:
        if operands[0]._layout.device is devices.CPU:
            self._about_to_write[:] = [storage for storage in self._about_to_write if storage.backend is not host]
            return True
        return not super().launched(plan, operands)

    def carry(self, copy: Callable[[Storage, Storage], None], source: Storage, target: Storage) -> None:
        if target.backend is host:
            self.refuse("copies values to the CPU")
        if source.backend is host and self.made(source):
            del self._slots[id(source)]  # no replay makes it again
        slots = self.slot(source), self.slot(target)
        self._append(Hosted(copy, slots, slots[1:]))

    def draw(self, sample: Callable[[], Tensor], generator: Any) -> Tensor:
        if generator.device.type == "cpu":
            with observing.paused():
                return sample()
        restore = functools.partial(generator._state.restore, generator._state.state())
        result = super().draw(sample, generator)
        restore()
        return result

    def read_state(self, read: Callable[[], Tensor], generator: Any) -> Tensor:
        self.refuse("reads a random generator's state")

    def restore_state(self, restore: Callable[[Tensor], Any], generator: Any, state: Tensor) -> None:
        self.refuse("sets a random generator's state")

    def check(self, raise_fault: Callable[[], None], is_immediate: bool) -> None:
        if not is_immediate:
            super().check(raise_fault, is_immediate)

    def verify(self, check: Callable[..., None], tensors: Sequence[Tensor], error: type[Exception]) -> None:
        check(*tensors)

    def compute(self, function: Callable[..., Any], tensors: Sequence[Tensor], errors: tuple[type, ...] = ()) -> Any:
        return function(*tensors)

    def finish(self) -> "StaticGraph":
        """What it made and is still in use keeps its memory, which each replay fills."""
        with self._running:
            self.finish_pending()
        if self.refusal is not None:
            raise RuntimeError(f"CUDA error: the capture failed earlier, because the captured code {self.refusal}")
        alive = {slot: storage for slot in self.written if slot.is_made and (storage := slot.storage()) is not None}
        kept = {slot: storage for slot, storage in alive.items() if self.known(storage) is slot}
        program = Program(fused(self.entries, list(kept)), [*self.given, *kept], ())
        return StaticGraph(program, [*self._held, *kept.values()])


class StaticGraph:
    def __init__(self, program: Program, storages: list[Storage]) -> None:
        self._program, self._storages = program, storages
        self._sizes = [storage.nbytes for storage in storages]

    def replay(self) -> None:
        observing.refuse("replays a CUDA graph")
        if any(storage.nbytes < nbytes for storage, nbytes in zip(self._storages, self._sizes)):
            raise RuntimeError("A tensor that this CUDA graph uses has had its storage shrunk since the capture")
        with self._program.lock:
            self._program.run(self._storages)
