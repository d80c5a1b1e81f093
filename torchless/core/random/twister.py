"""PyTorch's CPU stream: the Mersenne Twister's words, turned into values as its samplers do."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from torchless.core.lazy import fusion
from torchless.core.lazy.generating import positions
from torchless.core.lazy.launch import start as start_plan
from torchless.core.primitives.transfer import as_array, from_array, from_numbers, to_array
from torchless.core.random.stream import Stream, as_stored
from torchless.core.tensor import Tensor, allocated, devices, dtypes, empty, wrap
from torchless.core.tensor.dtypes import dtype as DType
from torchless.core.tensor.layout import packed
from torchless.core.tensor.storage import borrow
from torchless.engine import signals
from torchless.engine.environment import fork_safe_lock
from torchless.mappings.kernels.cpu.box_muller import BLOCK, normal_blocks
from torchless.mappings.kernels.cpu.mersenne import WORDS, spread, twist
from torchless.mappings.kernels.cpu.shuffle import shuffle

_CHUNK = 1 << 15  # values drawn at once: the temporaries stay in the cache
_FEW = 16  # values, which Python makes sooner than numpy does
_MOST_LISTED, _FEWEST_BY_KERNEL, _KERNEL_CHUNK = 64, 1 << 12, 1 << 17  # values
# Seed, words left, seeded, position, the words, and the cached normal value with its flag.
_STATE = struct.Struct(f"=QiiQ{WORDS * 8}s8xd8xi12x")
_ENGINE, _float32 = packed((WORDS + 1,), dtypes.uint32, devices.CPU), ctypes.c_float
_LOW_24, _UNIT_24 = np.array(0xFFFFFF, np.uint64), np.array(2**-24, np.float32)  # numpy is slower with scalars
_drawing = fork_safe_lock()  # or values that one thread has drawn could be drawn again when another steps back


def _vectorised(count: int, dtype: DType, draw: Callable[[int], np.ndarray]) -> Tensor:
    """`draw` returns values as they are stored."""
    result = allocated(packed((count,), dtype, devices.CPU))
    target = as_array(result)
    for start in range(0, len(target), _CHUNK):
        target[start : start + _CHUNK] = draw(min(_CHUNK, len(target) - start))
    return result


class _Unseeded:
    """Spares numpy the hashing of a seed that is replaced at once, which is most of a new generator's cost."""

    def generate_state(self, count: int, dtype: Any) -> list[int]:
        return [0] * count


@functools.cache
def _numpy_random() -> Any:
    (module := signals.import_whole("numpy.random")).bit_generator.ISeedSequence.register(_Unseeded)
    return module


class Twister(Stream):
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.spare_normal: float | None = None

    @functools.cached_property
    def _source(self) -> np.random.MT19937:
        source = _numpy_random().MT19937(_Unseeded())
        np.random.RandomState(source).seed(self.seed & 0xFFFFFFFF)
        return source

    @functools.cached_property
    def _engine(self) -> Tensor:
        """numpy's `mt19937_state`, in place: the words, then how many are used. A launch on such memory waits."""
        memory = (ctypes.c_uint8 * _ENGINE.nbytes).from_address(self._source.ctypes.state_address)
        return wrap(borrow(np.frombuffer(memoryview(memory), np.uint8)), _ENGINE)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def state(self) -> bytes:
        engine, spare = self._source.state["state"], self.spare_normal
        key = engine["key"].astype(np.uint64)
        position = 0 if engine["pos"] == WORDS and key[0] == self.seed & 0xFFFFFFFF else engine["pos"]
        left = WORDS + 1 - engine["pos"]
        return _STATE.pack(self.seed, left, 1, position, key.tobytes(), spare or 0.0, spare is not None)

    def restore(self, state: bytes) -> None:
        if len(state) != _STATE.size:
            raise RuntimeError(f"Expected a CPU generator's state of size {_STATE.size}, but its size is {len(state)}")
        seed, left, seeded, position, key, spare, has_spare = _STATE.unpack(state)
        if not seeded or not 0 < left <= WORDS or position > WORDS:
            raise RuntimeError("Invalid mt19937 state")
        words = np.frombuffer(key, np.uint64).astype(np.uint32)
        self._source.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": WORDS + 1 - left}}
        self.seed, self.spare_normal = seed, spare if has_spare else None

    def _words(self, count: int) -> np.ndarray:
        with _drawing:
            return self._source.random_raw(count)

    def _twisted(self, count: int) -> Tensor:
        """The same as `_words`, and where there are many, by a kernel that is ten times as fast."""
        if count < _FEWEST_BY_KERNEL:
            return from_array(self._words(count).astype(np.uint32))
        words = empty((count,), dtypes.uint32, devices.CPU)
        plan = fusion.stored_plan(twist, words._layout, _ENGINE, batch=None, work=1)
        assert plan is not None
        with _drawing:
            start_plan(plan, words, self._engine)
        return words

    def _pairs(self, count: int) -> np.ndarray:
        words = self._words(2 * count)
        return words[::2] << 32 | words[1::2]

    def singles(self, count: int) -> np.ndarray:
        """Uniform in [0, 1), as are `doubles`."""
        return (self._words(count) & _LOW_24).astype(np.float32) * _UNIT_24

    def doubles(self, count: int) -> np.ndarray:
        if count <= _FEW:
            return np.array(self._few_doubles(count))
        return (self._pairs(count).view(np.int64) & (1 << 53) - 1) * 2.0**-53

    def lend_doubles(self, count: int, consume: Callable[[Tensor], int]) -> None:
        """`consume` says how many it took. The others are drawn again later."""
        with _drawing:
            before = self._source.state
            if (used := consume(self.uniform(count, dtypes.float64))) < count:
                self._source.state = before
                self._twisted(2 * used)

    def _few_doubles(self, count: int) -> list[float]:
        words = iter(self._words(2 * count).tolist())
        return [((high & 0x1FFFFF) << 32 | low) * 2.0**-53 for high, low in zip(words, words)]

    def _few_normals(self, count: int) -> list[float]:
        """Each pair of uniform values gives two, and one that is left over is kept for the next call."""
        values = [] if self.spare_normal is None else [self.spare_normal]
        units = iter(self._few_doubles((count - len(values) + 1) // 2 * 2))
        for turn, unit in zip(units, units):
            angle, radius = turn * math.tau, math.sqrt(-2 * math.log1p(-unit))
            values += radius * math.cos(angle), radius * math.sin(angle)
        self.spare_normal = values.pop() if len(values) > count else None
        return values

    def normals(self, count: int) -> np.ndarray:
        """The same values as `_few_normals`."""
        if count < BLOCK:
            return np.array(self._few_normals(count))
        kept = [] if self.spare_normal is None else [self.spare_normal]
        turns, radii = self.doubles((count - len(kept) + 1) // 2 * 2).reshape(-1, 2).T
        turns, radii = turns * math.tau, np.sqrt(-2 * np.log1p(-radii))
        values = np.concatenate([kept, np.stack([radii * np.cos(turns), radii * np.sin(turns)], 1).ravel()])
        self.spare_normal = float(values[count]) if len(values) > count else None
        return values[:count]

    def uniform(self, count: int, dtype: DType, low: float = 0.0, high: float = 1.0) -> Tensor:
        if count <= _FEW and dtype is dtypes.float64 and (low, high) == (0, 1):
            return from_numbers(self._few_doubles(count), (count,), dtype)
        if count <= _FEW and dtype is dtypes.float32 and (low, high) == (0, 1):
            singles = [(word & 0xFFFFFF) * 2.0**-24 for word in self._words(count).tolist()]
            return from_numbers(singles, (count,), dtype)
        units, real = (self.doubles, np.float64) if dtype is dtypes.float64 else (self.singles, np.float32)
        if count < _FEWEST_BY_KERNEL and (low, high) == (0, 1) and dtype.itemsize >= 4:
            return from_array(units(count))
        start, width = np.float64(real(low)), np.float64(real(high) - real(low))
        if count >= _FEWEST_BY_KERNEL:
            result = empty((count,), dtype, devices.CPU)
            numbers = [fusion.Number(float(number), dtypes.float64) for number in (start, width, high)]
            for part in result.split(_KERNEL_CHUNK) if count > _KERNEL_CHUNK else [result]:
                fusion.launch(spread, [part], self._twisted(len(part) * (1 + (real is np.float64))), *numbers)
            return result
        stored_low, stored_high = as_stored(low, dtype), as_stored(high, dtype)

        def draw(count: int) -> np.ndarray:
            drawn = units(count)
            values = as_stored(drawn if (low, high) == (0, 1) else drawn.astype(np.float64) * width + start, dtype)
            values[values == stored_high] = stored_low
            return values

        return _vectorised(count, dtype, draw)

    def one_uniform(self, low: float, high: float) -> float:
        """What `uniform` gives for a single float32."""
        with _drawing:
            unit = (self._source.random_raw() & 0xFFFFFF) * 2.0**-24
        if (low, high) == (0, 1):
            return unit
        low, high = _float32(low).value, _float32(high).value
        value = _float32(unit * _float32(high - low).value + low).value
        return low if value == high else value

    def one_integer(self, low: int, span: int) -> int:
        """What `integers` gives for a single one that is not wide."""
        with _drawing:
            return low + int(self._source.random_raw() % span)

    def fine_uniform(self, count: int, target: DType) -> Tensor:
        return self.uniform(count, dtypes.float64)

    def normal(self, count: int, dtype: DType, mean: float, std: float, in_blocks: bool) -> Tensor:
        if count < BLOCK and dtype.itemsize >= 4 and max(abs(mean), std) < 1e30:  # no rounding can overflow
            return from_numbers([value * std + mean for value in self._few_normals(count)], (count,), dtype)
        if count < BLOCK or not in_blocks:
            return _vectorised(count, dtype, lambda count: as_stored(self.normals(count) * std + mean, dtype))
        units = self.doubles if dtype is dtypes.float64 else self.singles
        result, rest = allocated(packed((count,), dtype, devices.CPU)), count % BLOCK
        numbers = [fusion.Number(number, dtypes.opmath(dtype)) for number in (mean, std)]

        def draw(start: int, end: int) -> None:
            drawn = self.uniform(end - start, dtypes.opmath(dtype))
            part = wrap(result._storage, packed((end - start,), dtype, devices.CPU), start)
            fusion.launch(normal_blocks, [part], drawn, *numbers, work=8 * (end - start))

        for start in range(0, count - rest, _KERNEL_CHUNK):
            draw(start, min(start + _KERNEL_CHUNK, count - rest))
        if rest:
            units(rest if dtype.itemsize >= 4 else 0)  # PyTorch draws these and then overwrites them
            draw(count - BLOCK, count)
        return result

    def integers(self, count: int, dtype: DType, low: int, span: int, wide: bool) -> Tensor:
        if count <= _FEW and dtype is dtypes.int64 and not wide:
            return from_numbers([low + word % span for word in self._words(count).tolist()], (count,), dtype)

        def draw(count: int) -> np.ndarray:
            bits = self._pairs(count) if wide else self._words(count)
            return as_stored((bits % np.uint64(span) if span < 1 << 64 else bits).view(np.int64) + low, dtype)

        return _vectorised(count, dtype, draw)

    def permutation(self, count: int) -> Tensor:
        if count <= _MOST_LISTED:
            listed = list(range(count))
            for at, word in enumerate(self._words(count - 1).tolist()):
                other = at + word % (count - at)
                listed[at], listed[other] = listed[other], listed[at]
            return from_numbers(listed, (count,), dtypes.int64)
        order = positions(count, devices.CPU)
        for start in range(0, count - 1, _KERNEL_CHUNK):
            fusion.launch(shuffle, [order[start:]], self._twisted(min(count - 1 - start, _KERNEL_CHUNK)))
        return order

    def categories(self, weights: Tensor, count: int) -> Tensor:
        rows = to_array(weights.to(dtypes.opmath(weights.dtype))).cumsum(1)
        chosen = [np.searchsorted(row / row[-1], self.doubles(count)) for row in rows]
        return from_array(np.array(chosen, np.int64).ravel())
