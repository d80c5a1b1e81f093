"""A checkpoint's small weights move off their file once they are in steady use, and no program can tell."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import torch
from torchless.engine.backends.cpu import mapped_parts

COUNT = 5000


@pytest.fixture
def path(tmp_path):
    save_file({"a": torch.arange(float(COUNT)), "b": torch.ones(COUNT)}, path := tmp_path / "weights")
    return path


def use(tensor):
    for _ in range(50):
        tensor.sum().item()


def has_moved(tensor):
    return type(tensor._storage.block.handle) is int


def test_a_weight_in_steady_use_moves_and_keeps_its_neighbour(path):
    a, b = load_file(path).values()
    a.sum().item()
    assert not has_moved(a)
    b.mul_(2)
    use(a)
    assert has_moved(a) and not has_moved(b)
    assert (a.tolist(), b.tolist()) == (list(range(COUNT)), [2] * COUNT)


@pytest.mark.parametrize("earlier_uses", range(3))
def test_no_write_is_lost_in_the_move(path, earlier_uses):
    b = load_file(path)["b"]
    for _ in range(earlier_uses):
        b.sum()
    for _ in range(40):
        b.addcmul_(b, b, value=0).add_(1)
    assert b.tolist() == [41] * COUNT


def test_an_address_that_was_given_out_holds(path):
    a, b = load_file(path).values()
    array, address = a.numpy(), b.data_ptr()
    use(a), use(b)
    array[0] = 7
    assert (a[0].item(), b.data_ptr()) == (7, address)


@pytest.mark.parametrize("as_array", [False, True])
def test_tensors_on_the_same_bytes_go_on_sharing_them(path, as_array):
    with safe_open(path, "pt") as file:
        first = file.get_tensor("b")
        use(first)
        second = file.get_tensor("b").numpy() if as_array else file.get_tensor("b")
    del file
    use(first)
    first.add_(1)
    assert np.asarray(second).tolist() == [2] * COUNT


def test_copies_keep_within_their_share_of_memory(path, monkeypatch):
    monkeypatch.setattr(mapped_parts, "_SHARE_OF_MEMORY", 0)
    use(a := load_file(path)["a"])
    assert not has_moved(a)
