"""The stream of a GPU: a seed and an offset, from which kernels compute the values that PyTorch gives on that card."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

from torchless.core.forms.registry import OPS
from torchless.core.lazy import fusion
from torchless.core.lazy.fusion import stored
from torchless.core.lazy.generating import positions
from torchless.core.primitives.pointwise import elementwise
from torchless.core.random.stream import Stream, rounded
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.core.tensor.dtypes import dtype as DType
from torchless.mappings.elementwise import philox_rounds
from torchless.mappings.elementwise.philox_rounds import Grid
from torchless.mappings.kernels.common.tie_shuffle import shuffle_ties

_STATE = struct.Struct("=QQ")
WORDS_PER_COUNTER = 4
_MULTINOMIAL_BLOCK, _MULTINOMIAL_ROWS = 128, 65535  # PyTorch's block size, and CUDA's limit on grid.y
_UNBOUNDED = 1 << 40  # threads, for the kernels that have one for each piece of work
_MOST_BYTES = (1 << 31) - 1  # that one of PyTorch's distribution kernels can address

Sampler = Callable[[Tensor, int, int], Tensor]
"""Takes positions, a seed and a counter."""


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _scaled(values: Tensor, scale: float, shift: float) -> Tensor:
    return values if (scale, shift) == (1, 0) else elementwise(philox_rounds.affine)(values, scale, shift)


def _unroll(dtype: DType) -> int:
    """How many values come from four words."""
    return 2 if dtype is dtypes.float64 else 4


class Philox(Stream):
    """A sample is stored at once, by one kernel. Left deferred, each of its steps could come to take memory."""

    def __init__(self, seed: int) -> None:
        self.seed, self.offset = seed, 0
        self.device = devices.device("cuda")  # a generator may serve any GPU, so each use sets it

    def state(self) -> bytes:
        return _STATE.pack(self.seed, self.offset)

    def restore(self, state: bytes) -> None:
        if len(state) != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self.seed, self.offset = _STATE.unpack(state)

    def _grid(self) -> Grid:
        """PyTorch launches as many threads as the card can hold at once."""
        backend = devices.backend(self.device)
        assert backend is not None
        return Grid(backend.resident_threads, rocrand=backend.has_rocrand)

    def _reserve(self, words: int) -> tuple[int, int]:
        """Advance by that many words of each subsequence. Returns the seed and the counter from which they come."""
        words += -words % WORDS_PER_COUNTER
        offset, self.offset = self.offset, (self.offset + words) % (1 << 64)
        return _signed(self.seed), offset // WORDS_PER_COUNTER

    def _reserve_for(self, count: int, unroll: int) -> tuple[int, int]:
        return self._reserve(-(-count // (self._grid().threads * unroll)) * WORDS_PER_COUNTER)

    def _mapping(self, mapping: Callable[..., Any], **options: Any) -> Callable[..., Tensor]:
        return elementwise(mapping, grid=self._grid(), **options)

    def _draw(self, count: int, target: DType, unroll: int, sampler: Sampler) -> Tensor:
        """PyTorch fills a tensor of over 2 GiB half by half, and skips the words that it reserved for the whole."""

        def pieces(count: int) -> Iterator[tuple[int, int, int]]:
            seed, counter = self._reserve_for(count, unroll)
            if (count - 1) * target.itemsize < _MOST_BYTES:
                yield count, seed, counter
            else:
                yield from pieces(count // 2)
                yield from pieces(count - count // 2)

        found, start = list(pieces(count)), 0
        if len(found) == 1:
            return sampler(positions(count, self.device), *found[0][1:])
        result = empty((count,), sampler(positions(0, self.device), 0, 0).dtype, self.device)
        for size, seed, counter in found:
            result[start : start + size] = sampler(positions(size, self.device), seed, counter)
            start += size
        return result

    def _units(self, dtype: DType) -> Sampler:
        return self._mapping(philox_rounds.double_uniform if dtype is dtypes.float64 else philox_rounds.single_uniform)

    def uniform(self, count: int, dtype: DType, low: float = 0.0, high: float = 1.0) -> Tensor:
        units, low, high = self._units(dtype), rounded(low, dtype), rounded(high, dtype)

        def sample(*place: Any) -> Tensor:
            values = _scaled(units(*place), rounded(high - low, dtype), low)
            return elementwise(philox_rounds.half_open)(values.to(dtype), low, high)

        return stored(self._draw(count, dtype, _unroll(dtype), sample))

    def fine_uniform(self, count: int, target: DType) -> Tensor:
        return self._draw(count, target, _unroll(target), self._units(target))

    def normal(self, count: int, dtype: DType, mean: float, std: float, in_blocks: bool) -> Tensor:
        normal = self._mapping(philox_rounds.double_normal if dtype is dtypes.float64 else philox_rounds.single_normal)
        return stored(self._draw(count, dtype, _unroll(dtype), lambda *at: _scaled(normal(*at), std, mean).to(dtype)))

    def integers(self, count: int, dtype: DType, low: int, span: int, wide: bool) -> Tensor:
        def sample(*place: Any) -> Tensor:
            if span == 1 << 64:
                return self._mapping(philox_rounds.bits)(*place).to(dtype)
            return self._mapping(philox_rounds.integer, wide=wide)(*place, low, _signed(span)).to(dtype)

        return stored(self._draw(count, dtype, 2 if wide else 4, sample))

    def dropout_mask(self, count: int, dtype: DType, keep: float, vector: int) -> Tensor:
        """Of PyTorch's fused kernel, for an input of `dtype` that it loads `vector` values at a time."""
        uniform = elementwise(philox_rounds.single_uniform, grid=self._grid()._replace(vector=vector))
        units = uniform(positions(count, self.device), *self._reserve_for(count, 4))
        return stored((units.to(dtype) if dtype is dtypes.float64 else units) < keep)

    def bernoulli_units(self, count: int) -> Tensor:
        """What PyTorch compares a tensor of probabilities with."""
        uniform = elementwise(philox_rounds.single_uniform, grid=self._grid()._replace(threads=_UNBOUNDED, vector=4))
        return uniform(positions(count, self.device), *self._reserve(10))

    def host_seed(self, words: int) -> int:
        """For a sampler that runs on the CPU. The offset advances by the `words` that PyTorch's kernel reserves."""
        draw = self._mapping(philox_rounds.integer, wide=False)
        return int(draw(positions(1, self.device), *self._reserve(words), 0, 1 << 32))

    def permutation(self, count: int) -> Tensor:
        """Sorts random keys, of just enough bits to be all different nine times in ten, and then shuffles the ties."""
        bits = min(64, math.ceil(math.log2(count - (6 * count**2 + 1) / (12 * math.log(0.9)))))
        dtype = dtypes.int32 if bits <= 32 else dtypes.int64
        width = 8 * dtype.itemsize
        keys = self.integers(count, dtype, -(1 << width - 1), (1 << width) - 1, True)
        keys, order = (keys & (1 << bits) - 1 if bits < width else keys).sort(stable=True)
        search = OPS["torch.searchsorted"]
        firsts = search(keys, keys)
        lengths = (search(keys, keys, right=True) - firsts).where(firsts == positions(count, self.device), 1)
        fusion.launch(shuffle_ties, [order], lengths, *(fusion.Number(n, dtypes.int64) for n in self._reserve(count)))
        return order

    def categories(self, weights: Tensor, count: int) -> Tensor:
        """A thread for each sample, in blocks that stay within a row. It uses one word in four."""
        rows = positions(len(weights), self.device).unsqueeze(1)
        threads = rows % _MULTINOMIAL_ROWS * (count + -count % _MULTINOMIAL_BLOCK) + positions(count, self.device)
        places = threads + rows // _MULTINOMIAL_ROWS * (WORDS_PER_COUNTER * _UNBOUNDED)
        uniform = elementwise(philox_rounds.single_uniform, grid=self._grid()._replace(threads=_UNBOUNDED))
        units = uniform(places, *self._reserve(-(-len(weights) // _MULTINOMIAL_ROWS) * WORDS_PER_COUNTER))
        chosen = OPS["torch.searchsorted"]((weights / weights.sum(1, keepdim=True)).cumsum(1), units.to(weights.dtype))
        last_possible = positions(weights.shape[1], self.device).where(weights > 0, 0).amax(1, keepdim=True)
        return chosen.minimum(last_possible).view(-1)  # rounding may have left the last sum under 1
