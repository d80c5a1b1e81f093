"""Memory that others can change, such as a mapped file, has been read by the time an op returns."""

import mmap

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import torch

pytestmark = pytest.mark.usefixtures("two_threads")
SIDE = 1024  # a kernel on SIDE squared values far outlasts the Python that follows it
NBYTES = 4 * SIDE * SIDE


def raw(path):
    np.ones(SIDE * SIDE, np.float32).tofile(path)
    return str(path)


def mapping(path):
    with open(raw(path), "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def from_safetensors(path):
    save_file({"weight": torch.ones(SIDE * SIDE)}, path)
    return load_file(path)["weight"]


def from_checkpoint(path):
    torch.save(torch.ones(SIDE * SIDE), path)
    return torch.load(path, mmap=True)


SOURCES = {
    "safetensors": from_safetensors,
    "torch.load": from_checkpoint,
    "from_file": lambda path: torch.from_file(raw(path), False, SIDE * SIDE),
    "shared": lambda path: torch.from_file(raw(path), True, SIDE * SIDE),
    "storage": lambda path: torch.empty(0).set_(torch.UntypedStorage.from_file(raw(path), False, NBYTES)[:NBYTES]),
    "frombuffer": lambda path: torch.frombuffer(mapping(path), dtype=torch.float32),
    "asarray": lambda path: torch.asarray(mapping(path), dtype=torch.float32),
    "memmap": lambda path: torch.from_numpy(np.memmap(raw(path), np.float32, "c")),
    "dlpack": lambda path: torch.from_dlpack(np.memmap(raw(path), np.float32, "r+")),
}


@pytest.mark.parametrize("source", SOURCES)
def test_results_keep_the_values_that_the_file_had(source, device, tmp_path, expect):
    weight = SOURCES[source](path := tmp_path / "weights").view(SIDE, SIDE)
    target, rows, replayed = torch.empty(SIDE, SIDE), torch.ones(8, SIDE), torch.compile(torch.sum, backend="eager")
    readers = {
        "clone": weight.clone,
        "copy_": lambda: target.copy_(weight),
        "elementwise": lambda: weight * 2 + 1,
        "broadcast": lambda: weight[-32:, None] + torch.zeros(32, SIDE),
        "unpacking": lambda: weight.view(torch.uint8).float(),
        "sum": lambda: weight.sum(1),
        "linear": lambda: torch.nn.functional.linear(rows, weight),
        "upload": lambda: weight.to(device, copy=True, non_blocking=True),
        "replay": lambda: replayed(weight, 1),
    }
    one, three = np.float32(1).tobytes(), np.float32(3).tobytes()
    last, totals = path.read_bytes().rindex(one * 4) + 12, {name: set() for name in readers}
    with open(path, "r+b", buffering=0) as file:
        for name, read in [*readers.items()] * 6:
            result = read()
            file.seek(last), file.write(three)
            totals[name].add(result.flatten()[-4:].sum().item())
            file.seek(last), file.write(one)
    expect({name: sorted(found) for name, found in totals.items()})


def test_clones_can_be_saved_over_their_source(tmp_path, expect):
    for _ in range(5):
        own = from_safetensors(path := tmp_path / "weights").clone()
        with open(path, "wb") as file:
            file.write(own.numpy())
    expect(np.unique(np.fromfile(path, np.float32)).tolist())


def test_from_file(tmp_path, expect):
    np.arange(8, dtype=np.int16).tofile(path := str(tmp_path / "values"))
    for shared in (False, True):
        torch.from_file(path, shared, 3, dtype=torch.int16).add_(10)
        expect(torch.from_file(path, size=5, dtype=torch.int16))
    expect([torch.from_file(path), torch.from_file(path, size=0, requires_grad=True)])
    for options in ({"size": 5}, {"size": -1}, {"size": 2, "device": "meta"}, {"size": 2, "pin_memory": True}):
        expect.raises(lambda options=options: torch.from_file(path, **options))
