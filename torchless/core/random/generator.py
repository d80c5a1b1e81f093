"""`torch.Generator`, and each device's default one."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from torchless.core.lazy import observing
from torchless.core.lazy.observing import observers
from torchless.core.primitives.transfer import from_array, to_array
from torchless.core.random.philox import WORDS_PER_COUNTER, Philox
from torchless.core.random.stream import RecordedStream, Stream
from torchless.core.random.twister import Twister
from torchless.core.tensor import Tensor, devices, dtypes

_SOURCE = os.environ.get("TORCHLESS_RANDOM") or "device"
if _SOURCE not in ("device", "cpu"):
    raise ValueError(f"TORCHLESS_RANDOM must be device or cpu, not {_SOURCE!r}")


def draws_on_cpu(device: devices.device) -> bool:
    return device.type == "cpu" or _SOURCE == "cpu"


def _fresh_seed() -> int:
    return int.from_bytes(os.urandom(8), "little")


def _checked_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise RuntimeError(f"manual_seed expected a long, but got {type(seed).__name__}")
    if not -(1 << 63) <= seed < 1 << 64:
        raise ValueError("Overflow when unpacking long long")
    return seed % (1 << 64)


class Generator:
    """A stream of random numbers for one device. Random ops take it as `generator`."""

    __module__ = "torch._C"
    _state: Stream

    @property
    def _stream(self) -> Stream:
        observing.refuse("reads or sets a random generator's state")
        return self._state

    @_stream.setter
    def _stream(self, stream: Stream) -> None:
        observing.refuse("seeds a random generator")
        self._state = stream

    def __init__(self, device: Any = "cpu") -> None:
        self._device = devices.device("cpu" if device is None else device)
        if self._device.type == "meta":
            raise RuntimeError("META device type not an accelerator.")
        try:
            devices.resolve(self._device)
        except AssertionError as error:
            raise RuntimeError(f"Cannot get a generator for {self._device}. {error}") from None
        self.manual_seed(67280421310721)

    @property
    def device(self) -> devices.device:
        return self._device

    def manual_seed(self, seed: int) -> Generator:
        self._stream = (Twister if draws_on_cpu(self._device) else Philox)(_checked_seed(seed))
        return self

    def seed(self) -> int:
        return self.manual_seed(_fresh_seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._stream.seed

    def get_state(self) -> Tensor:
        if observers and (observer := observing.current()):
            return observer.read_state(self.get_state, self)
        return from_array(np.frombuffer(self._stream.state(), np.uint8))

    def set_state(self, new_state: Tensor) -> Generator:
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8 or new_state.device.type != "cpu":
            raise TypeError("RNG state must be a torch.ByteTensor")
        if observers and (observer := observing.current()):
            observer.restore_state(self.set_state, self, new_state)
        else:
            self._stream.restore(to_array(new_state).tobytes())
        return self

    def clone_state(self) -> Generator:
        return Generator(self._device).set_state(self.get_state())

    def _philox(self) -> Philox:
        if not isinstance(self._stream, Philox):
            raise RuntimeError("CPU Generator does not use offset")
        return self._stream

    def get_offset(self) -> int:
        return self._philox().offset

    def set_offset(self, offset: int) -> Generator:
        if offset % WORDS_PER_COUNTER:
            raise RuntimeError(f"offset must be a multiple of {WORDS_PER_COUNTER}")
        self._philox().offset = offset
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        offset = None if draws_on_cpu(self._device) else self.get_offset()
        return Generator, (self._device,), (self.initial_seed(), offset, self.get_state())

    def __setstate__(self, state: tuple[int, int | None, Tensor]) -> None:
        self.set_state(state[2])


default_generator = Generator().manual_seed(_fresh_seed())
_gpu_generators: dict[int | None, Generator] = {}
_gpu_seed = _fresh_seed()  # for the GPUs that have not drawn yet, so that seeding need not look for them


def default_for(device: devices.device) -> Generator:
    """`device` has its index, as a tensor's does."""
    if device is devices.CPU:
        return default_generator
    if device.index not in _gpu_generators:
        with observing.paused():
            _gpu_generators.setdefault(device.index, Generator(device).manual_seed(_gpu_seed))
    return _gpu_generators[device.index]


def seed_gpus(seed: int | None = None) -> None:
    global _gpu_seed
    observing.refuse("seeds a random generator")
    _gpu_seed = _fresh_seed() if seed is None else _checked_seed(int(seed))
    for generator in list(_gpu_generators.values()):
        generator.manual_seed(_gpu_seed)


def stream_for(device: devices.device, generator: Generator | None) -> Stream:
    """The stream that draws values on `device`, which is not `meta`."""
    if generator is None:
        generator = default_generator if draws_on_cpu(device) else default_for(device)
    elif not isinstance(generator, Generator):
        raise TypeError(f"argument 'generator' must be torch.Generator, not {type(generator).__name__}")
    elif generator.device.type != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{generator.device.type}'")
    if observers and (observer := observing.current()):
        return RecordedStream(observer, generator, functools.partial(stream_for, device, generator))  # type: ignore[return-value]
    if type(generator._state) is Philox:
        generator._state.device = device
    return generator._state
