"""The accuracy of transcendental functions, real and complex."""

import math

import numpy as np
import pytest

import torch

# The largest error allowed, in units in the last place.
ULPS = {"exp": 1.5, "exp2": 1.5, "expm1": 2, "log": 1.5, "log2": 2, "log10": 2.5, "log1p": 2, "sin": 3, "cos": 3}
ULPS |= {"tan": 5, "arcsin": 4, "arccos": 3, "arctan": 2, "sinh": 3, "cosh": 2, "tanh": 3}
ULPS |= {"arcsinh": 3, "arccosh": 3, "arctanh": 3, "arctan2": 3, "hypot": 1.5, "fmod": 0, "pow": 12}
EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0]


def whole_range(dtype, seed):
    """Random bit patterns, ordinary values, rotary angles, and the nearest floats to multiples of pi / 2."""
    random = np.random.default_rng(seed)
    patterns = np.frombuffer(random.bytes(4000 * dtype().itemsize), dtype)
    ordinary = [random.normal(mean, spread, 2000) for mean, spread in ((0, 1), (1, 0.1), (0, 30), (0, 1e5))]
    return np.concatenate([patterns, *ordinary, np.arange(1000) * (math.pi / 2), EDGES], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULPS)
def test_error_over_the_whole_range(name, dtype):
    reference = getattr(np, "power" if name == "pow" else name)
    operands = [whole_range(dtype, seed) for seed in range(reference.nin)]
    found = getattr(torch, name)(*map(torch.from_numpy, operands)).numpy()
    with np.errstate(all="ignore"):
        exact = reference(*(operand.astype(np.longdouble) for operand in operands))
        rounded = exact.astype(dtype)
        error = np.abs(found - exact) / np.spacing(np.abs(rounded))
    ordinary = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary])
    reference_error = np.finfo(np.longdouble).eps == np.finfo(dtype).eps  # long double is only double on some machines
    assert error[ordinary].max() <= ULPS[name] + reference_error


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh", "erf", "atan", "asinh"])
def test_common_functions_on_each_device(name, device, expect):
    x = torch.tensor([1e-6, 0.03, 0.9, 2.0, -7.5, 80.0, 99999.5, -1e4, 1e20, *EDGES], device=device)
    expect(getattr(torch, name)(x), rtol=4e-7, atol=0)


POINTS = [1e-8, 0.01, 0.4, 0.9, 1.3, 1.99, 2.01, 3.7, 7.9, 8.1, 10.6, 25.0, 300.0]
SPECIAL = """erf erfc erfcx log_ndtr gammaln digamma entr sinc i0 i0e i1 i1e modified_bessel_k0 modified_bessel_k1
scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0"""


@pytest.mark.parametrize("name", SPECIAL.split())
def test_special_functions(name, expect):
    x = torch.tensor([*POINTS, *(-point for point in POINTS[:-2]), 0.0, math.nan], dtype=torch.float64)
    expect(getattr(torch.special, name)(x), rtol=1e-12, atol=1e-15 if name == "sinc" else 0)


@pytest.mark.parametrize("name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "airy_ai"])
def test_oscillating_functions(name, expect):
    x = torch.tensor([*POINTS[:-1], *(-point for point in POINTS[:-1])], dtype=torch.float64)
    expect(getattr(torch.special, name)(x), rtol=1e-12, atol=1e-8)  # PyTorch's own error reaches 5e-9


def test_bessel_functions_satisfy_their_wronskian():
    x, special = torch.tensor(POINTS, dtype=torch.float64), torch.special
    wronskian = special.bessel_j1(x) * special.bessel_y0(x) - special.bessel_j0(x) * special.bessel_y1(x)
    torch.testing.assert_close(wronskian, 2 / (math.pi * x), rtol=1e-13, atol=0)


@pytest.mark.parametrize("name", ["erfinv", "ndtri", "logit"])
def test_inverse_functions_out_to_their_tails(name, expect):
    x = torch.tensor([0, 1e-300, 1e-20, 0.01, 0.12, 0.5, 0.74, 0.76, 0.99, 1 - 1e-6, 1, 1.5], dtype=torch.float64)
    expect(getattr(torch.special, name)(x), rtol=1e-11, atol=0)


@pytest.mark.parametrize("name", ["zeta", "gammainc", "gammaincc", "laguerre_polynomial_l", "chebyshev_polynomial_u"])
def test_functions_that_loop(name, device, expect):
    x = torch.tensor([0.0, 0.5, 1.0, 2.0, 7.5, 12.0], device=device)
    expect(getattr(torch.special, name)(x[:, None], x), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_polygamma(n, expect):
    expect(torch.tensor([*POINTS, -0.3, -4.6], dtype=torch.float64).polygamma(n), rtol=1e-8, atol=0)


@pytest.mark.parametrize("name", "exp log log1p sqrt sin tanh asin acosh atan sigmoid abs angle sgn".split())
def test_complex_functions_and_their_gradients(name, expect):
    on_cuts = [complex(real, zero) for real in (-2.0, 2.0) for zero in (0.0, -0.0)]
    expect(getattr(torch, name)(torch.tensor(on_cuts)))
    z = torch.tensor([0.3 + 0.4j, -1.5 + 2j, 4 - 0.1j, -1e-3 - 1e-3j], requires_grad=True)
    result = getattr(torch, name)(z)
    expect([result, torch.autograd.grad((result * (2 - 1j)).real.sum(), z)[0]], rtol=1e-5, atol=1e-6)


def test_rotary_embedding_through_complex_numbers(device, expect):
    angles = torch.arange(6.0, device=device) * 4321.5
    turns = torch.polar(torch.ones_like(angles), angles)
    turned = torch.complex(angles, -angles).conj() * turns
    expect([torch.view_as_real(turns), turned / turns], rtol=1e-5, atol=1e-6)
