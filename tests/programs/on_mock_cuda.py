"""Tests that need the mock of CUDA's driver in their own process. `test_gpu_targets` runs them."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad.runtime.ops_cuda import cuda

import torch
from torchless.engine.backends import discovery
from torchless.engine.runtime.totals import totals


def values_at(address, count):
    """As another library would read them: on the default stream, without a word to torchless."""
    values = np.empty(count, np.float32)
    assert cuda.cuMemcpyDtoH_v2(values.ctypes.data, address, values.nbytes) == 0
    return values.tolist()


def test_the_toolkit_is_named(device):
    assert float(torch.version.cuda) >= 12 and torch.version.hip is None


def test_kernels_do_not_wait_for_uploads_that_they_do_not_read(device):
    x, weights = torch.ones(4).cuda(), torch.ones(1000).pin_memory()
    x + x
    with torch.cuda.stream(torch.cuda.Stream()):
        arriving = weights.cuda(non_blocking=True)
    x + x
    torch.cuda.current_stream().synchronize()
    assert cuda.dll.mock_unfinished(0) == 0 < cuda.dll.mock_unfinished(1)
    assert arriving.sum().item() == 1000


def test_a_copy_between_gpus_does_not_pass_through_the_host(device):
    x, before = torch.ones(4).cuda(), totals.read_backs
    there = x.to("cuda:1")
    assert totals.read_backs == before and there.tolist() == [1] * 4 and torch.cuda.can_device_access_peer(0, 1)


def test_idle_blocks_are_freed_when_the_driver_has_no_room_for_a_kernel(device, monkeypatch):
    load, x, room = cuda.cuModuleLoadData, torch.ones(4).cuda(), 8 << 20

    def load_if_there_is_room(*arguments):
        is_full = torch.cuda.memory_reserved() - torch.cuda.memory_allocated() >= room
        return cuda.CUDA_ERROR_OUT_OF_MEMORY if is_full else load(*arguments)

    torch.ones(room, dtype=torch.uint8).cuda()
    monkeypatch.setattr(cuda, "cuModuleLoadData", load_if_there_is_room)
    assert (-x).tolist() == [-1] * 4
    room = 0
    with pytest.raises(torch.OutOfMemoryError, match="no room to load"):
        x.abs().tolist()


def test_the_cuda_array_interface_gives_the_address_of_computed_values(device):
    x = torch.arange(10000.0).cuda()
    view = (x + x)[2:8].view(2, 3).t()
    interface = view.__cuda_array_interface__
    assert (interface["shape"], interface["strides"], interface["typestr"]) == ((3, 2), (4, 12), "<f4")
    assert interface["data"][0] == view.data_ptr() and values_at(view.data_ptr(), 3) == [4, 6, 8]
    view.add_(1)
    assert values_at(interface["data"][0], 3) == [5, 7, 9]
    assert not hasattr(x.cpu(), "__cuda_array_interface__")
    with pytest.raises(RuntimeError, match="requires grad"):
        _ = x.requires_grad_().__cuda_array_interface__


class Foreign:
    """Another library's array, at an address that is not aligned to a chunk."""

    def __init__(self, values):
        discovery.gpus()[0].synchronize()
        cuda.cuMemAlloc_v2(ctypes.byref(block := cuda.CUdeviceptr()), 1024)
        cuda.cuStreamCreate(ctypes.byref(stream := cuda.CUstream()), 1)
        self.address = block.value + 4
        cuda.cuMemcpyHtoDAsync_v2(self.address, values.ctypes.data, values.nbytes, stream)
        self.__cuda_array_interface__ = {
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (self.address, False),
            "stream": ctypes.cast(stream, ctypes.c_void_p).value,
            "version": 3,
        }


def test_a_foreign_array_is_shared_after_its_stream_and_kept_alive(device):
    foreign = Foreign(np.arange(6, dtype=np.float32).reshape(2, 3))
    shared, copy = torch.as_tensor(foreign), torch.tensor(foreign)
    address, alive = foreign.address, weakref.ref(foreign)
    del foreign
    shared.add_(1)
    assert shared.is_cuda and values_at(address, 6) == [1, 2, 3, 4, 5, 6] and copy.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert alive() is not None
    del shared
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dlpack_shares_both_ways(dtype, device):
    before = torch.cuda.memory_allocated(1)
    x = torch.arange(6.0).to("cuda:1", dtype)
    back = torch.from_dlpack(SimpleNamespace(__dlpack__=x[1:].__dlpack__, __dlpack_device__=x.__dlpack_device__))
    assert x.__dlpack_device__() == (2, 1) and (back.device, back.dtype) == (x.device, dtype)
    back.add_(1)
    assert back.data_ptr() == x[1:].data_ptr() and x.tolist() == [0, 2, 3, 4, 5, 6]
    del x
    assert torch.cuda.memory_allocated(1) > before
    del back
    assert torch.cuda.memory_allocated(1) == before


def test_numpy_takes_a_copy_of_a_gpu_tensor_only_if_it_asks_for_the_cpu(device):
    x = torch.arange(3.0).cuda()
    assert np.from_dlpack(x, device="cpu").tolist() == [0, 1, 2]
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(x)
