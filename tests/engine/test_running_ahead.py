"""A CPU launch may return before its kernel has run. Only a clock can tell."""

import gc
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from environments import run_python
from systems import needs_fork

import torch
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.backends.cpu.kernel_queue import CELLS

pytestmark = pytest.mark.usefixtures("two_threads")
SIDE, ROUNDS = 1024, 300  # a kernel on SIDE squared values far outlasts the Python that follows it


def promised():
    return pool._cells[CELLS["deferred_end"]]


def mapped(folder, value):
    np.full(SIDE * SIDE + 16, value, np.float32).tofile(path := folder / "weights")
    return torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)


def square(storage, start=0):
    return torch.empty(0).set_(storage[start * 4 : (start + SIDE * SIDE) * 4]).view(SIDE, SIDE)


def test_short_and_long_kernels_keep_their_order():
    large, small, before = torch.zeros(SIDE, SIDE), torch.zeros(4), promised()
    for _ in range(4 * ROUNDS):  # several times round the ring
        large[-16:].add_(1)
        large.add_(1)
        small.add_(large[-1, -4:])
    assert promised() > before
    assert small.tolist() == [4 * ROUNDS * (4 * ROUNDS + 1)] * 4


def test_a_short_kernel_on_other_memory_passes_the_queue():
    large, small, passed = torch.ones(SIDE, SIDE).sin_(), torch.ones(4).sin_(), 0
    for _ in range(ROUNDS):
        large.sin_()
        before = promised()
        small.add_(1)
        passed += promised() == before and pool._cells[CELLS["done"]] < before
        pool.finish()
    assert passed


def test_a_short_kernel_does_not_overwrite_what_a_queued_one_will_read():
    large, row = torch.zeros(SIDE, SIDE), torch.zeros(SIDE)
    for _ in range(ROUNDS):
        row[-4:].add_(1)
        large[1:].add_(row)
    assert large[-1, -1].item() == ROUNDS * (ROUNDS + 1) // 2


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, lambda last: last.clone().numpy()[()]])
def test_reads_wait(read):
    values = torch.zeros(SIDE, SIDE)
    assert [read(values.add_(1)[-1, -1]) for _ in range(ROUNDS)] == list(range(1, ROUNDS + 1))


def test_arrays_see_writes_at_once():
    values = torch.zeros(SIDE, SIDE)
    for _ in range(ROUNDS):
        values.add_(1)
    array = values.numpy()
    for count in range(ROUNDS, 2 * ROUNDS):
        assert array[-1, -1] == count
        values.add_(1)


def test_kernels_read_arrays_before_they_change():
    array = np.zeros((SIDE, SIDE), np.float32)
    source, totals = torch.from_numpy(array), []
    for count in range(ROUNDS):
        array[-1, -1] = count
        totals.append(source.sum(1))
    assert [total[-1].item() for total in totals] == list(range(ROUNDS))


def test_a_replay_notices_that_its_input_has_been_shared():
    values, bump = torch.zeros(SIDE, SIDE), torch.compile(lambda x: x.add_(1))
    for count in range(1, 12):
        bump(values)
        assert count < 3 or values.numpy()[-1, -1] == count


def test_memory_outlasts_its_kernels():
    totals, before = [], promised()
    for _ in range(ROUNDS):
        values = torch.empty(SIDE, SIDE).copy_(torch.ones(SIDE))
        totals.append(values.sum(1))
        values.untyped_storage().resize_(0)
    assert promised() > before
    assert all(total[-1].item() == SIDE for total in totals)


def test_memory_that_was_in_a_dead_cycle_outlasts_its_kernels_too():
    for _ in range(10):
        cycle = [torch.empty(10 * SIDE, SIDE).copy_(torch.ones(SIDE))]
        cycle.append(cycle)
        del cycle
        gc.collect()
        values = torch.empty(10 * SIDE, SIDE).copy_(torch.ones(SIDE))
        pool.finish()
        totals = values.sum(1)
        values.untyped_storage().resize_(0)
        assert totals[-1].item() == SIDE


@pytest.mark.parametrize("start", [0, 16], ids=["the same", "overlapping"])
def test_parts_of_a_file_see_each_other(start, tmp_path):
    storage = mapped(tmp_path, 0)
    first, second = square(storage), square(storage, start)
    assert [(first.add_(1), second[-1, 0].item())[1] for _ in range(ROUNDS)] == list(range(1, ROUNDS + 1))


def test_sharing_a_file_shares_its_parts(tmp_path):
    storage = mapped(tmp_path, 0)
    part, whole = square(storage), torch.empty(0).set_(storage).numpy()
    assert [(part.add_(1), whole[SIDE * SIDE - 1])[1] for _ in range(ROUNDS)] == list(range(1, ROUNDS + 1))


def test_another_thread_sees_finished_values():
    values = torch.zeros(SIDE, SIDE)
    with ThreadPoolExecutor(1) as other:
        for count in range(1, 2 * ROUNDS):
            values.add_(1)
            assert count % 100 or other.submit(lambda: (values[-1, -2:] + 0).tolist()).result() == [count] * 2


PREAMBLE = f"""
import os, threading, torch
torch.set_num_threads(2)
values = torch.zeros({SIDE}, {SIDE})
def bump(count={ROUNDS}):
    for _ in range(count):
        values.add_(1)
bump()
"""


def run(program, **variables):
    result = run_python("-c", PREAMBLE + textwrap.dedent(program), TORCHLESS="1", **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


@needs_fork
def test_a_forked_child_has_every_result():
    program = """
        bump(7)
        if not os.fork():
            bump(3)
            print(int(values.min()), int(values.max()), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(program, PYTHONWARNINGS="ignore") == [str(ROUNDS + 10)] * 2


def test_the_process_ends_cleanly_with_kernels_waiting():
    assert run("threading.Thread(target=bump, args=(1 << 40,), daemon=True).start(); bump(); print('done')") == ["done"]


def test_it_can_be_turned_off():
    program = f"""
        from torchless.engine.backends.cpu.cpu_device import pool
        print(pool._cells[{CELLS["deferred_end"]}], int(values[-1, -1]))
    """
    assert run(program, TORCHLESS_RUN_AHEAD="0") == ["0", str(ROUNDS)]
