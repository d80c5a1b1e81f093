"""Half-private names that the packages around diffusers use."""

from typing import Optional

import torch
import torch.nn.functional as F
from torch.ao.quantization import QuantStub


def test_assertions_sizes_and_loops(device, expect):
    x = torch.arange(3, device=device)
    expect([torch._shape_as_tensor(x[None]), torch._assert_async(x[1], "fine")])
    expect.raises(lambda: torch._assert_async(x[0], "zero"))
    expect(F._canonical_mask(x > 1, "mask", None, "", torch.half))


def test_torchscripts_isinstance_looks_inside_containers(expect):
    kinds = [list[int], Optional[torch.Tensor], dict[str, float], tuple[int, str], (str, int)]  # noqa: UP045
    values = [[1], [1, "a"], None, {"a": 1.0}, (1, "a"), 3]
    expect([[torch.jit.isinstance(value, kind) for kind in kinds] for value in values])


def test_a_model_that_is_ready_for_quantisation_runs_in_floating_point(expect):
    x, arithmetic = QuantStub()(torch.randn(3)), torch.nn.quantized.FloatFunctional()
    expect([arithmetic.add_relu(x, x), arithmetic.cat([x, arithmetic.mul_scalar(x, 2)])])


def test_xpu_answers_as_a_pytorch_without_it(expect):
    expect([torch.xpu.memory_stats(), torch.xpu.memory_allocated(), torch.xpu.is_bf16_supported()])
    for name in "current_device current_stream get_device_name get_device_properties synchronize Stream".split():
        expect.raises(getattr(torch.xpu, name))
