"""A tensor of any size as a few hundred numbers, to which every element contributes.

The elements are given fixed random signs and summed into buckets. That is linear, so the difference of two fingerprints
is the fingerprint of the difference, and has about its norm. A small tensor has one element in each bucket.
"""

import base64
import math
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from torchless.closeness import dtype_name, to_array

BUCKETS = 251  # a prime, so that rows and channels spread over all of them
_BLOCK = BUCKETS * 1024
_HUGE = 1e30  # masks are filled with such numbers, which would drown all the others


@dataclass(frozen=True)
class Fingerprint:
    dtype: str
    shape: tuple[int, ...]
    sums: np.ndarray
    non_finite: int  # a checksum of where the NaNs and infinities are; 0 for none

    @property
    def terms(self) -> int:
        """How many elements share a bucket."""
        return max(1, math.ceil(math.prod(self.shape) / BUCKETS))

    def to_json(self) -> list[object]:
        sums = base64.b64encode(self.sums.astype(_stored_type(self.dtype)).tobytes()).decode()
        return [self.dtype, self.shape, sums, self.non_finite]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Fingerprint":
        dtype, shape, sums, non_finite = fields
        values = np.frombuffer(base64.b64decode(sums, validate=True), _stored_type(dtype)).astype(np.float64)
        sizes_fit = all(type(size) is int and size >= 0 for size in shape) and math.prod(shape) < 2**63
        if not (sizes_fit and dtype.isidentifier() and values.size <= BUCKETS and np.isfinite(values).all()):
            raise ValueError("no tensor has this fingerprint")
        return cls(dtype, tuple(shape), values, int(non_finite))


def _stored_type(dtype: str) -> str:
    return "<f4" if dtype in ("float16", "bfloat16", "float32", "complex64") else "<f8"


@cache
def _signs() -> np.ndarray:
    return np.random.RandomState(0).randint(0, 2, _BLOCK, dtype=np.uint8) * 2.0 - 1.0


def fingerprint(tensor: Any) -> Fingerprint:
    values = np.empty(0) if tensor.device.type == "meta" else to_array(tensor).ravel()
    values = values.view(values.real.dtype)
    sums, non_finite = np.zeros(BUCKETS), 0
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK].astype(np.float64)
        if not -_HUGE < block.min() <= block.max() < _HUGE:
            kinds = np.select([np.isnan(block), block >= _HUGE, block <= -_HUGE], [1, 2, 3]).astype(np.uint8)
            non_finite = zlib.crc32(kinds.tobytes(), non_finite + start)
            block[kinds > 0] = 0
        block *= _signs()[: block.size]
        rest = block.size % BUCKETS
        sums += block[: block.size - rest].reshape(-1, BUCKETS).sum(0)
        sums[:rest] += block[block.size - rest :]
    return Fingerprint(dtype_name(tensor.dtype), tuple(tensor.shape), sums[: values.size], non_finite)
