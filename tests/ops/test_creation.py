import numpy as np
import pytest

import torch

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=str)
def test_ranges_equal_pytorchs_bit_for_bit(dtype, expect):
    expect(torch.linspace(0.00085**0.5, 99.012**0.5, 101, dtype=dtype), rtol=0, atol=0)
    expect(torch.linspace(999, -3.3, 38, dtype=dtype), rtol=0, atol=0)
    expect(torch.arange(0.1, 97.7, 1.37, dtype=dtype), rtol=0, atol=0)


def test_factories(device, expect):
    like = torch.ones(2, 3, dtype=torch.int32, device=device).t()
    made = [
        torch.arange(7, 0, -2, device=device),
        torch.linspace(0, 1, 5, device=device),
        torch.eye(2, 3, device=device),
    ]
    made += [torch.zeros_like(like), like.new_full((2,), 7.5), like.new_tensor([1]), like.new([3, 4])]
    expect([(tensor, tensor.stride(), tensor.device.type == device) for tensor in made])


DATA = {
    "mixed": [[1, 2.5], [True, 3]],
    "numpy_scalars": [np.float64(1), 2],
    "arrays": [np.ones(2, np.int16), np.zeros(2, np.int16)],
    "range": range(3),
    "nothing": [[], []],
    "complex": [1, 1j],
}


@pytest.mark.parametrize("name", DATA)
def test_dtype_is_inferred_from_data(name, expect):
    expect(torch.tensor(DATA[name]))


MISTAKES = {
    "ragged": lambda: torch.tensor([[1], [2, 3]]),
    "text": lambda: torch.tensor("ab"),
    "none": lambda: torch.tensor([None]),
    "long_tensors": lambda: torch.tensor([torch.ones(2)]),
    "overflow": lambda: torch.full((2,), -1e9, dtype=torch.float16),
    "integer_overflow": lambda: torch.tensor([300], dtype=torch.uint8),
    "negative_size": lambda: torch.zeros(-1),
    "float_size": lambda: torch.zeros(2.0),
    "no_step": lambda: torch.arange(0, 1, 0),
    "integer_gradient": lambda: torch.zeros(1, dtype=torch.int64, requires_grad=True),
    "reversed_array": lambda: torch.from_numpy(np.ones(3)[::-1]),
    "ambiguous": lambda: bool(torch.ones(2)),
    "meta_item": lambda: torch.empty((), device="meta").item(),
    "bfloat16_array": lambda: torch.ones(1, dtype=torch.bfloat16).numpy(),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name, expect):
    expect.raises(MISTAKES[name])


def test_defaults(expect):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            expect([torch.tensor([1.0]), torch.ones(2), torch.get_default_device(), torch.Tensor([1])])
    finally:
        torch.set_default_dtype(torch.float32)


def test_out_decides_the_dtype(expect):
    expect(torch.ones(2, out=torch.empty(0, dtype=torch.int32)))


def test_limits(expect):
    expect([repr(torch.finfo(dtype)) for dtype in (*FLOATS, torch.float8_e4m3fn, torch.complex64)])
    expect([(torch.iinfo(dtype).min, torch.iinfo(dtype).max) for dtype in (torch.uint8, torch.int64)])


def test_legacy_types(expect):
    x = torch.LongTensor([1.5, 2])
    expect([x, x.type(), x.type(torch.FloatTensor), x.type("torch.BoolTensor"), torch.Tensor(2, 0), torch.Tensor()])
    expect([isinstance(x, kind) for kind in (torch.LongTensor, torch.FloatTensor, torch.cuda.LongTensor)])


def test_version_compares_as_a_version(expect):
    expect([torch.__version__ > "2.9", torch.__version__ >= (2, 13), torch.__version__ < "2.14.0.dev1"])


def test_the_default_tensor_type_also_places_the_legacy_constructor(device, expect):
    torch.set_default_tensor_type(torch.cuda.FloatTensor if device == "cuda" else torch.FloatTensor)
    try:
        made = [torch.Tensor(2).fill_(3), torch.Tensor([1, 2]), torch.ones(2)]
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    expect(made)
