"""Products of float8, int8 and int4 matrices, and of weights that elementwise ops unpack."""

import pytest

import torch
from torch.nn import functional


def test_scaled_products_of_float8(device, expect):
    x, weight = (torch.randn(rows, 32).to(device).to(torch.float8_e4m3fn) for rows in (16, 48))
    single, by_row, by_column = (torch.rand(shape).to(device) for shape in ((), (16, 1), (1, 48)))
    expect(torch._scaled_mm(x, weight.t(), single, single, out_dtype=torch.float32))
    expect(torch._scaled_mm(x, weight.t(), by_row, by_column, by_column[0].bfloat16(), out_dtype=torch.bfloat16))
    whole = functional.ScalingType.TensorWise
    expect(functional.scaled_mm(x, weight.t(), single, whole, single, whole))
    expect.raises(lambda: torch._scaled_mm(x, weight, single, single))


def test_a_long_product_of_int8_is_exact(device, expect):
    x, weight = (torch.randint(100, 128, shape, dtype=torch.int8).to(device) for shape in ((3, 2500), (2500, 8)))
    expect(torch._int_mm(x, weight))
    expect.raises(lambda: torch._int_mm(x.float(), weight))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(1, 3), (64, 2052), (83, 131)])
def test_bytes_in_panels(rows, depth, dtype, expect):
    x = torch.randint(-128, 128, (rows, depth + 1), dtype=torch.int8).to(dtype)[:, 1:]
    weight = torch.randint(-128, 128, (101 * depth + 1,), dtype=torch.int8)[1:]
    for matrix in (weight.view(101, depth).t(), weight.view(depth, 101)):
        result = torch._int_mm(x.contiguous(), matrix)
        expect([result.sum(0), result.sum(1), result[-1]])


def test_products_with_int8_weights(device, expect):
    x, weight = torch.randn(3, 64).to(device), torch.randint(-128, 128, (8, 64), dtype=torch.int8).to(device)
    expect(torch._weight_int8pack_mm(x, weight, torch.rand(8).to(device) / 100))
    expect.raises(lambda: torch._weight_int8pack_mm(x, weight, x[0]))


def test_products_with_int4_weights(device, expect):
    """The packed layouts differ between devices, and between CPUs."""
    x, codes, affine = torch.randn(2, 128), torch.randint(16, (80, 128), dtype=torch.int32), torch.randn(4, 80, 2) / 9
    if device == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 2)
        expect(torch._weight_int4pack_mm_for_cpu(x, packed, 32, affine))
    else:
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().to(device), 4)
        expect(torch._weight_int4pack_mm(x.to(device), packed, 32, affine.to(device)))


def four_bit_weight(device):
    """Unpacks as no library does: by a table, with a scale for each block of 32."""
    pairs, scales, table = torch.randint(256, (200, 384), dtype=torch.uint8), torch.rand(200, 24, 1), torch.randn(16)
    pairs, scales, table, shifts = (each.to(device) for each in (pairs, scales, table, torch.tensor([0, 4]).byte()))

    def unpacked():
        codes = (pairs.view(-1, 1, 16) >> shifts.view(1, 2, 1)) & 15
        values = torch.gather(table.view(1, 1, 16).expand(len(codes), 2, 16), 2, codes.long())
        return (values.view(200, 24, 32) * scales).view(200, 768)

    return unpacked


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_weight_that_is_unpacked_on_the_way(rows, device, expect):
    unpacked, x = four_bit_weight(device), (torch.randn(rows, 768) / 30).to(device)
    expect(functional.linear(x, unpacked())[:, ::7])
    expect((x[:, :200] @ unpacked())[:, ::31])


@pytest.mark.parametrize("rows", [1, 9])
def test_such_a_weight_is_never_stored_whole(rows, device):
    if device == "cpu":
        pytest.skip("only a GPU counts its memory")
    codes, scales = torch.ones(1024, 1024, dtype=torch.int8).to(device), torch.ones(1024, 1).to(device)
    x = torch.ones(rows, 1024).to(device)
    for _ in range(2):  # the first call may launch a trial
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert functional.linear(x, codes.float() * scales).cpu().eq(1024).all()
    assert torch.cuda.max_memory_allocated() - before < codes.numel()


def test_a_write_to_the_packed_bytes_comes_after_the_product_that_was_asked_before(device, expect):
    codes = torch.randint(-9, 9, (300, 256), dtype=torch.int8).to(device)
    weight = codes.float() * 0.5
    codes.zero_()
    expect(functional.linear(torch.ones(1, 256).to(device), weight)[:, :9])


def affine_weight(dtype, scale):
    """Five bits in two planes. Rounding to half precision follows both the product and the difference."""
    low, high = torch.randint(256, (2, 128, 8, 1, 32), dtype=torch.uint8)
    scales, minima = (torch.randn(2, 128, 8, 2, 1) * scale).to(dtype)
    shifts = torch.tensor([0, 4], dtype=torch.uint8).view(2, 1)
    return lambda: (scales * (((low >> shifts) & 15) | (((high >> shifts) & 1) << 4)) - minima).view(128, 512)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e-6, 1e-2, 3, 1e3, 1e36], ids=["subnormal", "usual", "large", "near inf", "huge"])
def test_each_step_of_unpacking_rounds_as_if_it_were_stored(dtype, scale, expect):
    unpacked = affine_weight(dtype, scale)
    columns = [functional.linear(torch.eye(512)[at : at + 1], unpacked().float()) for at in (0, 45, 511)]
    expect(torch.cat(columns), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_unpacked_values_beside_a_power_of_two_round_to_it(dtype, expect):
    codes, ones = torch.ones(256, 8, 32, dtype=torch.int8), torch.ones(256, 8, 1).to(dtype)
    minima = (torch.arange(-128, 128) * 2.0**-24).to(dtype).view(256, 1, 1).repeat(1, 8, 1)
    expect(functional.linear(torch.eye(1, 256), (codes * ones - minima).view(256, 256).float()), rtol=0, atol=0)


def test_an_infinite_weight_that_a_later_step_limits(expect):
    codes, scales = torch.randint(1, 9, (256, 8, 32), dtype=torch.int8), torch.full((256, 8, 1), torch.inf).bfloat16()
    expect(functional.linear(torch.ones(1, 256), (codes * scales).nan_to_num(0, 2).view(256, 256).float())[:, :4])


def test_any_steps_may_unpack_a_weight(expect):
    codes, scales = torch.randint(-99, 99, (256, 8, 32), dtype=torch.int8), torch.rand(256, 8, 1)
    weight = torch.where(codes > 3, (codes.abs() * scales).sqrt(), (codes // 7 + torch.arange(32)).sin())
    expect(functional.linear(torch.randn(7, 256) / 16, weight.view(256, 256))[:, ::16])


def test_any_steps_may_unpack_signed_halves_of_bytes(expect):
    packed, scales = torch.randint(256, (259, 5, 1, 32), dtype=torch.uint8), torch.rand(259, 5, 2, 1)
    codes = ((packed >> torch.tensor([[0], [4]], dtype=torch.uint8)) & 15).to(torch.int8) - 8
    weight = torch.where(torch.rand(32) > 0.7, scales, codes * scales + torch.rand(32)).view(259, 320)
    expect(functional.linear(torch.randn(2, 320) / 16, weight)[:, ::16])


def test_a_deferred_weight_times_itself(expect):
    weight = torch.randint(-9, 9, (8192, 8), dtype=torch.int8).t() * 0.5
    expect(weight @ weight.t())
    expect((weight := torch.randint(-9, 9, (8, 8192), dtype=torch.int8) * 0.5) @ weight.t())
