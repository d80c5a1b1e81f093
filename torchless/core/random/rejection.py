"""Samplers that draw until a value is accepted. Each takes and gives flat arrays of float64."""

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


def _sampled(stream: Twister, law: str, *parameters: np.ndarray) -> np.ndarray:
    operands = [from_array(each) for each in parameters]
    result, state = empty(parameters[0].shape, dtypes.float64, devices.CPU), from_array(np.zeros(len(SLOTS)))
    as_array(state)[SPARE] = math.nan if stream.spare_normal is None else stream.spare_normal

    def consume(tape: Tensor) -> int:
        fusion.launch(rejection_steps.sample, [result, state], tape, *operands, law=law)
        return int(as_array(state)[USED])

    while left := len(result) - int(as_array(state)[DONE]):
        stream.lend_doubles(min(8 * left + 8, _LONGEST_TAPE), consume)
    stream.spare_normal = None if math.isnan(spare := float(as_array(state)[SPARE])) else spare
    return to_array(result)


def poisson(stream: Twister, rate: np.ndarray) -> np.ndarray:
    if not (rate >= 0).all():
        raise RuntimeError("invalid Poisson rate, expected rate to be non-negative")
    result, drawn = np.zeros_like(rate), rate > 0
    result[drawn] = _sampled(stream, "poisson", rate[drawn])
    return result


def binomial(stream: Twister, count: np.ndarray, chance: np.ndarray) -> np.ndarray:
    rarer = np.minimum(chance, 1 - chance)
    drawn, is_undefined = (count > 0) & (rarer > 0), np.isnan(count * rarer) & ~(count <= 0) & ~(rarer <= 0)
    hits = np.where(is_undefined, math.nan, 0)
    hits[drawn] = _sampled(stream, "binomial", count[drawn], rarer[drawn])
    return np.where((chance > 0.5) & ~(count <= 0), count - hits, hits)


def gamma(stream: Twister, shape: np.ndarray) -> np.ndarray:
    result, drawn = np.where(shape >= 0, shape, math.nan), (shape > 0) & (shape < math.inf)
    result[drawn] = _sampled(stream, "gamma", shape[drawn])
    return result


def gamma_slope(*shape_digamma_and_sample: np.ndarray) -> np.ndarray:
    operands = [from_array(each.ravel(), dtypes.float64) for each in shape_digamma_and_sample]
    result = empty(operands[0].shape, dtypes.float64, devices.CPU)
    fusion.launch(rejection_steps.gamma_slope, [result], *operands)
    return to_array(result)
