"""`torch.testing` accepts and rejects what PyTorch's does."""

import numpy as np
import pytest

import torch
from torch.testing import assert_allclose, assert_close, make_tensor

NAN, INF = float("nan"), float("inf")


def t(values, dtype=None, **options):
    return torch.tensor(values, dtype=dtype, **options)


def outcome(function, *args, **options):
    try:
        function(*args, **options)
    except (AssertionError, TypeError, ValueError) as error:
        return type(error).__name__
    return "close"


PAIRS = {
    "within": lambda: (t([1.0, 2.0]), t([1.0, 2.00001])),
    "outside": lambda: (t([1.0, 2.0]), t([1.0, 2.0001])),
    "half": lambda: (t([1.0], torch.half), t([1.001], torch.half)),
    "bfloat16": lambda: (t([1.0], torch.bfloat16), t([1.01], torch.bfloat16)),
    "double": lambda: (t([1.0], torch.double), t([1.000001], torch.double)),
    "large_integers": lambda: (t([2**62]), t([2**62 + 1])),
    "complex": lambda: (t([1 + 1j]), t([1 + 1.001j])),
    "bools": lambda: (t([True]), t([False])),
    "nan": lambda: (t([NAN]), t([NAN])),
    "infinities": lambda: (t([INF, -INF]), t([INF, -INF])),
    "finite_against_infinity": lambda: (t([1.0]), t([INF])),
    "shapes": lambda: (t([1.0]), t([[1.0]])),
    "dtypes": lambda: (t([1.0]), t([1.0005], torch.half)),
    "strides": lambda: (torch.ones(2, 2), torch.ones(2, 2).t()),
    "empty": lambda: (t([]), t([])),
    "meta": lambda: (t([1.0]), torch.empty(1, device="meta")),
    "parameter": lambda: (torch.nn.Parameter(t([1.0])), t([1.0])),
    "arrays": lambda: (np.ones(2), np.ones(2) + 1e-9),
    "array_and_tensor": lambda: (np.ones(2, "f"), torch.ones(2)),
    "tensor_and_number": lambda: (t(1.0), 1.0),
    "numbers": lambda: (1.0, 1.000001),
    "numpy_number": lambda: (np.float32(1), 1.0),
    "int_and_float": lambda: (1, 1.0),
    "booleans": lambda: (True, np.bool_(False)),
    "nones": lambda: (None, None),
    "none_and_tensor": lambda: (None, t(1.0)),
    "strings": lambda: ("a", "a"),
    "nested": lambda: ({"a": [t(1.0), 2]}, {"a": (t(1.0), 2)}),
    "lengths": lambda: ([1], [1, 2]),
    "keys": lambda: ({"a": 1}, {"b": 1}),
}
OPTIONS = [
    {},
    {"equal_nan": True},
    {"check_dtype": False},
    {"check_stride": True},
    {"check_device": False},
    {"allow_subclasses": False},
    {"rtol": 0.5, "atol": 0},
]


@pytest.mark.parametrize("name", PAIRS)
def test_assert_close(name, expect):
    expect([outcome(assert_close, *PAIRS[name](), **options) for options in OPTIONS])


def test_one_tolerance_needs_the_other(expect):
    expect.raises(lambda: assert_close(t(1.0), t(1.0), rtol=0.5))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_assert_allclose(expect):
    expect([outcome(assert_allclose, *PAIRS[name]()) for name in ("outside", "nan", "dtypes", "numbers", "bools")])


@pytest.mark.parametrize("msg", [None, "mine", lambda text: f"<{text}>"], ids=["default", "text", "function"])
def test_message(msg, expect):
    with pytest.raises(AssertionError) as caught:
        assert_close({"x": [t([[1.0, 2.0], [3.0, 4.0]])]}, {"x": [t([[1.0, 1.0], [3.0, 8.0]])]}, msg=msg)
    expect(str(caught.value))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32", "complex64"])
def test_make_tensor(dtype, expect):
    options = {"dtype": getattr(torch, dtype), "device": "cpu"}
    expect(make_tensor(2, 3, **options))
    spaced = make_tensor((2, 3), low=0, high=2, noncontiguous=True, exclude_zero=True, **options)
    expect([spaced, spaced.stride()])
    expect.raises(lambda: make_tensor(1, low=2, high=1, **options))


def test_layouts(expect):
    dense = t([[1.0, 0], [0, 2]])
    with_a_zero = torch.sparse_coo_tensor([[0, 0, 1], [0, 1, 1]], [1.0, 0, 2], (2, 2), check_invariants=True)
    tensors = [dense, dense.to_sparse(), dense.to_sparse_csr(), with_a_zero, dense.flip(1).to_sparse()]
    tensors += [(dense * 2).to_sparse(), (dense * 2).to_sparse_csr(), dense.to_sparse(1)]
    for options in ({}, {"check_layout": False}, {"check_layout": False, "check_stride": True}):
        expect([[outcome(assert_close, a, b, **options) for a in tensors] for b in tensors[:3]])
    jagged = [torch.nested.nested_tensor([dense * scale, dense[:1]], layout=torch.jagged) for scale in (1, 2)]
    expect([outcome(assert_close, jagged[0], other) for other in (jagged[0], jagged[1])])
    expect(outcome(assert_close, t([1], torch.uint16), t([1]), check_dtype=False))
