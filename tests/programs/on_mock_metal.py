"""Metal's runtime through tinygrad's own classes, over a mock of Objective-C. `test_gpu_targets` runs these."""

import ctypes
import gc

import mock_metal
import numpy as np
import pytest

import torch
from torchless.core.ops import dlpack
from torchless.engine.backends import discovery

mock_metal.install()


@pytest.mark.parametrize("count", [1, 3, 64, 1000])
def test_a_copy_need_not_fill_its_block(count):
    there = torch.arange(float(count)).to("mps")
    assert there.tolist() == list(range(count)) and there[:1].tolist() == [0]


def test_no_object_is_released_twice_or_left_behind():
    x = torch.ones(4).to("mps")
    x + x
    torch.mps.synchronize()
    before, pool = len(mock_metal.objects), mock_metal.push_pool()
    for _ in range(5):
        x + x
    mock_metal.drain_pool(pool)
    torch.mps.synchronize()
    gc.collect()
    assert mock_metal.messages["commit"] >= 6 and not mock_metal.faults and len(mock_metal.objects) <= before


def test_a_metal_buffer_arrives_by_dlpack():
    """As safetensors sends one: the capsule's data is the buffer object."""
    buffer = discovery.gpus()[0].runtime.sysdevice.newBufferWithLength_options(12, 0)
    ctypes.memmove(buffer.contents(), np.arange(3, dtype=np.float32).tobytes(), 12)
    capsule = np.empty(3, np.float32).__dlpack__()
    head = dlpack._head(capsule)
    head.data, head.kind = buffer.value, 8
    tensor = torch.from_dlpack(capsule)
    assert tensor.is_mps and tensor.tolist() == [0, 1, 2]


def test_float64_is_computed_by_the_cpu():
    values = torch.tensor([1.0, 3.0], dtype=torch.float64)
    with pytest.warns(UserWarning, match="float64 arithmetic"):
        assert (values.to("mps") / 7).cpu().equal(values / 7)
