"""Samplers that draw until a value is accepted. They take one value at a time, as the stream of PyTorch's CPU does."""

import itertools
import math

from torchless.core.random.twister import Twister


def poisson(stream: Twister, rate: float) -> int:
    """Knuth's product of uniform values, or from a rate of 10 Hörmann's transformed rejection (1993)."""
    if not rate >= 0:
        raise RuntimeError("invalid Poisson rate, expected rate to be non-negative")
    if rate < 10:
        count, product, least = 0, 1.0, math.exp(-rate)
        while rate and (product := product * stream.double()) > least:
            count += 1
        return count
    b = 0.931 + 2.53 * math.sqrt(rate)
    a = -0.059 + 0.02483 * b
    while True:
        u, v = stream.double() - 0.5, stream.double()
        margin = 0.5 - abs(u)
        count = math.floor((2 * a / margin + b) * u + rate + 0.43)
        if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            return count
        if count >= 0 and (margin >= 0.013 or v <= margin):
            height = math.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b))
            if height <= count * math.log(rate) - rate - math.lgamma(count + 1):
                return count


def binomial(stream: Twister, count: float, chance: float) -> float:
    """Sums of geometric gaps, or from a mean of 10 Hörmann's transformed rejection (1993)."""
    if math.isnan(chance) or count <= 0 or chance <= 0:
        return chance if math.isnan(chance) else 0
    if chance > 0.5:
        return count - binomial(stream, count, 1 - chance)
    if count * chance < 10:
        gaps = (math.ceil(math.log(stream.double()) / math.log1p(-chance)) for _ in itertools.count())
        return next(done for done, trials in enumerate(itertools.accumulate(gaps)) if trials > count)
    spread, mode = math.sqrt(count * chance * (1 - chance)), math.floor((count + 1) * chance)
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * chance

    def log_weight(k: int) -> float:
        return k * math.log(chance / (1 - chance)) - math.lgamma(k + 1) - math.lgamma(count - k + 1)

    while True:
        u, v = stream.double() - 0.5, stream.double()
        margin = 0.5 - abs(u)
        if 0 <= (k := math.floor((2 * a / margin + b) * u + count * chance + 0.5)) <= count:
            height = math.log(v * (2.83 + 5.1 / b) * spread / (a / margin**2 + b))
            if (margin >= 0.07 and v <= 0.92 - 4.2 / b) or height <= log_weight(k) - log_weight(mode):
                return k


def gamma(stream: Twister, shape: float) -> float:
    """Marsaglia and Tsang's method (2000)."""
    if not 0 < shape < math.inf:
        return shape if shape >= 0 else math.nan
    if shape < 1:
        return math.pow(1 - stream.double(), 1 / shape) * gamma(stream, shape + 1)
    d = shape - 1 / 3
    while True:
        x = stream.one_normal()
        if (v := (1 + x / math.sqrt(9 * d)) ** 3) > 0:
            u = 1 - stream.double()
            if u < 1 - 0.0331 * x**4 or math.log(u) < x * x / 2 + d * (1 - v + math.log(v)):
                return d * v


def gamma_slope(shape: float, digamma: float, sample: float) -> float:
    """How a sample moves with the shape at a fixed quantile, from the series of the incomplete gamma function."""
    total, term, logarithm = 0.0, 1.0, math.log(sample)
    for step in itertools.count():
        term, digamma = term * sample / (shape + step), digamma + 1 / (shape + step)
        total += term * (digamma - logarithm)
        if not term > 1e-17 * abs(total):
            break
    return total
