"""Sorting, searching and counting, against PyTorch."""

import math

import pytest

import torch

SPECIAL = [3.0, math.nan, -0.0, math.inf, 0.0, -math.nan, -2.0, -math.inf, 3.0]


@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_with_nan_largest(descending, device, expect):
    expect(tuple(torch.tensor(SPECIAL, device=device).sort(descending=descending, stable=True)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_sort_of_each_kind_of_dtype(dtype, expect):
    expect(tuple(torch.randint(-3, 4, (5, 2)).to(dtype).sort(dim=0, stable=True)))


@pytest.mark.parametrize("length", [1, 2, 17, 33, 1000, 4097])
def test_sort_agrees_with_python(length, device):
    rows = torch.randint(-50, 50, (2, length), generator=torch.Generator().manual_seed(length)).float()
    orders = [sorted(range(length), key=row.__getitem__) for row in rows.tolist()]
    assert rows.to(device).argsort(stable=True).tolist() == orders


ORDER_STATISTICS = {
    "topk": lambda x: tuple(x.topk(2, 0)),
    "smallest": lambda x: tuple(x.topk(3, largest=False)),
    "kthvalue": lambda x: tuple(x.kthvalue(2, keepdim=True)),
    "median": lambda x: (x.median(), *x.median(1), *x.where(x < 1, math.nan).median(0)),
    "nanmedian": lambda x: x.where(x < 1, math.nan).nanmedian(1).values,
    "mode": lambda x: x.round().mode().values,
    "quantile": lambda x: (x.quantile(torch.tensor([0.1, 0.5]), 1), x.quantile(0.3, interpolation="nearest")),
    "unique": lambda x: x.round().unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x: (x[:, :2] > 0).long().unique(dim=0, return_counts=True),
    "unique_consecutive": lambda x: (x > 0).unique_consecutive(return_counts=True),
    "isin": lambda x: torch.isin(x.round(), torch.tensor([1.0, math.nan, -1.0])),
    "bincount": lambda x: x[0].abs().long().bincount(x[1], minlength=4),
    "histc": lambda x: x.histc(4, -1, 1),
    "histogram": lambda x: tuple(x.histogram(3, density=True)),
}


@pytest.mark.parametrize("name", ORDER_STATISTICS)
def test_order_statistic(name, expect):
    expect(ORDER_STATISTICS[name](torch.randn(3, 6)))


@pytest.mark.parametrize("right", [False, True])
def test_searchsorted(right, device, expect):
    rows = torch.tensor([[-2.0, 0, 0, 3], [3, 3, 3, math.inf]], device=device)
    expect(torch.searchsorted(rows, torch.tensor([SPECIAL, SPECIAL], device=device), right=right))


@pytest.mark.parametrize("count", [1, 2, 7, 16])
def test_a_few_of_a_long_row(count, expect):
    rows = torch.stack([torch.randn(2500), torch.arange(2500.0), -torch.arange(2500.0)])
    rows[0, 77] = torch.nan
    expect([*rows.topk(count), *rows.topk(count, largest=False), rows.t().kthvalue(count, 0).indices])


@pytest.mark.parametrize("largest", [2**31 - 1, 2**31, 2**63 - 1])
def test_wide_integers_on_both_sides_of_32_bits(largest, expect):
    values = torch.tensor([3, largest, -largest - 1, 3, 0, largest])
    expect([*values.sort(stable=True), *values.sort(stable=True, descending=True), values.unique()])
