import pytest

import torch

INF, NAN = float("inf"), float("nan")
TENSORS = {
    "scalar": lambda: torch.tensor(1.5),
    "whole": lambda: torch.tensor([[1.0, -20], [0, NAN]]),
    "special": lambda: torch.tensor([INF, -INF, 0.25, -0.0]),
    "zeros": lambda: torch.zeros(30),
    "scientific": lambda: torch.tensor([1e-5, 1.0, 0]),
    "wide_whole": lambda: torch.tensor([1.0, 2000]),
    "integers": lambda: torch.arange(-3, 45, dtype=torch.int32),
    "booleans": lambda: torch.tensor([[True, False]]),
    "half": lambda: torch.tensor([0.1] * 16, dtype=torch.bfloat16, requires_grad=True),
    "complex": lambda: torch.tensor([1 + 2.5j, -10 - 1j] * 5),
    "long": lambda: torch.arange(2000),
    "summarised": lambda: torch.arange(1400.0).reshape(7, 2, 100),
    "empty": lambda: torch.empty(0, dtype=torch.int64),
    "empty_rows": lambda: torch.empty(0, 3),
    "meta": lambda: torch.empty(2, 3, dtype=torch.int64, device="meta"),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2, 2)),
    "result": lambda: torch.ones(2, requires_grad=True) * 2,
}


@pytest.mark.parametrize("name", TENSORS)
def test_repr(name, expect):
    expect(repr(TENSORS[name]()))


def test_remarks_wrap_where_pytorchs_do(expect):
    expect([repr(torch.ones(count, dtype=torch.float64, requires_grad=True)) for count in range(6, 20)])


@pytest.mark.parametrize(
    "options",
    [{"precision": 2}, {"sci_mode": True}, {"sci_mode": False}, {"linewidth": 30}, {"threshold": 5, "edgeitems": 1}],
    ids=str,
)
def test_print_options(options, expect):
    torch.set_printoptions(**options)
    try:
        expect([repr(torch.tensor([[1e-5, 1.5, 3, 4]] * 3)), repr(torch.tensor([1.0, 200]))])
    finally:
        torch.set_printoptions(profile="default")


def test_the_device_is_shown(device):
    assert (
        repr(torch.tensor([1], device=device))
        == f"tensor([1]{', device=' + repr('cuda:0') if device == 'cuda' else ''})"
    )
