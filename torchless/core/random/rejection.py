"""Samplers that draw until a value is accepted. Each takes flat arrays of floats, and gives one of float64."""

from __future__ import annotations

import math

import numpy as np

from torchless.core.lazy import fusion
from torchless.core.primitives.transfer import as_array, from_array, to_array
from torchless.core.random.twister import Twister
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.mappings.kernels.cpu import rejection_steps
from torchless.mappings.kernels.cpu.rejection_steps import DONE, SLOTS, SPARE, USED

_LONGEST_TAPE = 1 << 16  # uniform values
_USUAL_DRAWS = {"poisson": 6, "binomial": 6, "gamma": 3}  # for a sample. What is left of a tape is wasted


def _sample_into(out: np.ndarray, drawn: np.ndarray, stream: Twister, law: str, *parameters: np.ndarray) -> None:
    chosen = ... if drawn.all() else drawn
    operands = [from_array(each[chosen]) for each in parameters]
    result, state = empty(operands[0].shape, dtypes.float64, devices.CPU), from_array(np.zeros(len(SLOTS)))
    as_array(state)[SPARE] = math.nan if stream.spare_normal is None else stream.spare_normal

    def consume(tape: Tensor) -> int:
        fusion.launch(rejection_steps.sample, [result, state], tape, *operands, law=law)
        return int(as_array(state)[USED])

    while left := len(result) - int(as_array(state)[DONE]):
        stream.lend_doubles(min(_USUAL_DRAWS[law] * left + 16, _LONGEST_TAPE), consume)
    stream.spare_normal = None if math.isnan(spare := float(as_array(state)[SPARE])) else spare
    out[chosen] = as_array(result)


def poisson(stream: Twister, rate: np.ndarray) -> np.ndarray:
    if not (rate >= 0).all():
        raise RuntimeError("invalid Poisson rate, expected rate to be non-negative")
    result = np.zeros(len(rate))
    _sample_into(result, rate > 0, stream, "poisson", rate)
    return result


def binomial(stream: Twister, count: np.ndarray, chance: np.ndarray) -> np.ndarray:
    count, chance = count.astype(np.float64), chance.astype(np.float64)
    rarer = np.minimum(chance, 1 - chance)
    drawn, is_undefined = (count > 0) & (rarer > 0), np.isnan(count * rarer) & ~(count <= 0) & ~(rarer <= 0)
    hits = np.where(is_undefined, math.nan, 0)
    _sample_into(hits, drawn, stream, "binomial", count, rarer)
    return np.where((chance > 0.5) & ~(count <= 0), count - hits, hits)


def gamma(stream: Twister, shape: np.ndarray) -> np.ndarray:
    result = np.where(shape >= 0, shape.astype(np.float64), math.nan)
    _sample_into(result, (shape > 0) & (shape < math.inf), stream, "gamma", shape)
    return result


def gamma_slope(shape: np.ndarray, sample: np.ndarray) -> np.ndarray:
    operands = [from_array(each.ravel()) for each in (shape, sample)]
    result = empty(operands[0].shape, operands[0].dtype, devices.CPU)
    fusion.launch(rejection_steps.gamma_slope, [result], *operands, work=64 * shape.size)
    return to_array(result)
