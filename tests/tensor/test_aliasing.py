"""Writes are seen through every view and by no earlier result, whether or not work is deferred."""

from pathlib import Path

import numpy as np
import pytest
from environments import run_python

import torch

LARGE = 1 << 14  # results of this size are deferred


@pytest.mark.parametrize("fuse_from", ["0", "1000000"], ids=["deferred", "immediate"])
def test_random_programs_agree_with_numpy(device, fuse_from):
    count = 8 if device == "cpu" else 1
    script = Path(__file__).parents[1] / "programs/views_and_writes.py"
    result = run_python(script, device, 0, count, TORCHLESS="1", TORCHLESS_FUSE_FROM=fuse_from)
    assert result.stdout == f"{count} programs agree\n", result.stderr


def earlier_result_survives_a_write(a):
    b, copy, cast = a * 10, a.clone(), a.double()
    a.add_(1)
    return a, b, copy, cast


def earlier_result_survives_setitem(a):
    b = a * 10
    a[0] = 5
    return a, b


def equal_expressions_stay_apart(a):
    b, c = a + 1, a + 1
    b.add_(1)
    return b, c


def write_through_a_view_of_a_fresh_result(a):
    b = a * 2
    b[:1].add_(5)
    return (b,)


def contiguous_slice_is_a_view(a):
    b = a[:-1].contiguous()
    a.add_(1)
    return (b,)


def swap(a):
    b = a * 3
    spare = a + 0
    a.copy_(b)
    b.copy_(spare)
    return a, b


def unaligned_slice(a):
    return (a[1:].contiguous() + 1,)


def long_chain(a):
    b = a
    for _ in range(300):
        b = b * -1 + a
    a.zero_()
    return (b + 1,)


def copy_of_an_array(a):
    array = np.ones(LARGE, np.float32)
    b = torch.tensor(array, device=a.device) + a
    array[:] = 7
    return (b,)


@pytest.mark.parametrize(
    "program",
    [
        earlier_result_survives_a_write,
        earlier_result_survives_setitem,
        equal_expressions_stay_apart,
        write_through_a_view_of_a_fresh_result,
        contiguous_slice_is_a_view,
        swap,
        unaligned_slice,
        long_chain,
        copy_of_an_array,
    ],
)
def test_results_are_eager(program, device, expect):
    results = program(torch.from_numpy(np.arange(LARGE, dtype=np.float32)).to(device, copy=True))
    expect([result.cpu()[[0, 1, -1]] for result in results], device="cpu")


REFUSED = {
    "transposed": lambda x: x.add_(x.t()),
    "own_row": lambda x: x.sub_(x[0]),
    "own_element": lambda x: x.div_(x[1, 1]),
    "shifted": lambda x: x.__setitem__(slice(1, None), x[:-1]),
    "shifted_out": lambda x: torch.add(x[1:], 1, out=x[:-1]),
    "expanded": lambda x: x[:1].expand(3, 3).add_(1),
    "index_put": lambda x: x.__setitem__([0, 1], x[1:]),
    "index_add": lambda x: x.index_add_(0, torch.arange(3), x),
}
ALLOWED = {
    "itself": lambda x: x.mul_(x),
    "other_row": lambda x: x[0].add_(x[1]),
    "other_column": lambda x: x.__setitem__((slice(None), 0), x[:, 1]),
    "broadcast_row": lambda x: x.__setitem__(slice(None), x[0]),
    "fill": lambda x: x.fill_(x[1, 1]),
    "masked_fill": lambda x: x.masked_fill_(x > 3, x[0, 1]),
    "shifted_left": lambda x: x[:, :-1].copy_(x[:, 1:]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_overlap_is_refused(name, expect):
    expect.raises(lambda: REFUSED[name](torch.arange(9.0).view(3, 3)))


@pytest.mark.parametrize("name", ALLOWED)
def test_overlap_is_allowed(name, expect):
    x = torch.arange(9.0).view(3, 3)
    ALLOWED[name](x)
    expect(x)


def test_ops_that_change_nothing_copy_or_not_as_in_pytorch(expect):
    x = torch.ones(2, 2, dtype=torch.complex64)
    results = [x.sum_to_size(2, 2), x.to("cpu:0"), torch.fft.fftn(x, dim=()), torch.nested.as_nested_tensor(x)[0]]
    expect([(result is x, result.data_ptr() == x.data_ptr()) for result in results])


LAID_OUT = {
    "rfft2": lambda x: torch.fft.rfft2(x),
    "fft_outer": lambda x: torch.fft.fft(x, dim=0),
    "irfftn": lambda x: torch.fft.irfftn(x.permute(2, 0, 1), dim=(0, 2)),
    "ihfft2": lambda x: torch.fft.ihfft2(x),
    "fft_padded": lambda x: torch.fft.fft(x.mT, 8, 0),
    "cholesky": lambda x: torch.linalg.cholesky(x @ x.mT + torch.eye(4), upper=True),
    "cholesky_inverse": lambda x: torch.cholesky_inverse(x.tril() + torch.eye(4)),
    "householder_product": lambda x: torch.linalg.householder_product(x, x[:, 0]),
    "lstsq": lambda x: torch.linalg.lstsq(x, x).solution,
    "gammainc": lambda x: torch.special.gammainc(x.mT, x.mT),
}


@pytest.mark.parametrize("name", LAID_OUT)
def test_noise_like_a_result_follows_its_order_in_memory(name, expect):
    expect(torch.rand_like(LAID_OUT[name](torch.rand(3, 4, 4))))
