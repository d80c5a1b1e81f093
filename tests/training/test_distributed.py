"""Ranks that mpiexec starts on this machine, and what happens without it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch
import torch.distributed as dist
from torchless.errors import UnsupportedError

PROGRAMS = Path(__file__).parents[1] / "programs"
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
LAUNCH = ["-m", "accelerate.commands.launch", "--num_processes", "2"]


def python(*arguments, ranks=None, **environment):
    assert MPIEXEC, "these tests need the `mpi` extra"
    command = [*([MPIEXEC, "-n", str(ranks)] if ranks else []), sys.executable, *map(str, arguments)]
    environment = os.environ | {"TORCHLESS": "1", "TORCHLESS_DEVICE": "none"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def succeeds(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def results_in(folder, ranks):
    return [json.loads((folder / f"{rank}_of_{ranks}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One process's run, which is what `accelerate launch` starts when it finds no GPUs."""
    folder = tmp_path_factory.mktemp("alone")
    messages = succeeds(*LAUNCH, PROGRAMS / "train.py", folder).stderr
    return results_in(folder, 1)[0] | {"messages": messages}


def test_collectives():
    succeeds(PROGRAMS / "collectives.py", ranks=3)


def test_two_ranks_reach_the_weights_of_one(alone, tmp_path):
    succeeds(PROGRAMS / "train.py", tmp_path, ranks=2)
    first, second = results_in(tmp_path, 2)
    assert first["weights"] == second["weights"] == pytest.approx(alone["weights"], abs=1e-6)
    assert [first["prompts"], second["prompts"]] == [["a", "b"], ["c"]]


def test_launch_gives_each_rank_its_own_gpu(alone, tmp_path):
    gpus = {"TORCHLESS_DEVICE": "CPU", "TORCHLESS_DEVICE_COUNT": "2"}
    succeeds(*LAUNCH, "--main_process_port", "0", PROGRAMS / "train.py", tmp_path, **gpus)
    first, second = results_in(tmp_path, 2)
    assert [first["device"], second["device"]] == ["cuda:0", "cuda:1"]
    assert first["weights"] == second["weights"] == pytest.approx(alone["weights"], abs=1e-6)


def test_launch_without_gpus_prints_the_mpiexec_line(alone):
    assert f"mpiexec -n 2 {sys.executable} {PROGRAMS / 'train.py'}" in alone["messages"]


@pytest.mark.parametrize(
    ("ending", "message"), [("1 / 0", "ZeroDivisionError"), ("sys.exit()", "Rank 1 ended"), ("os._exit(3)", "")]
)
def test_job_fails_when_a_rank_ends_early(ending, message):
    program = (
        f"import os, sys, torch.distributed as d; d.init_process_group(); {ending} if d.get_rank() else d.barrier()"
    )
    result = python("-c", program, ranks=2)
    assert result.returncode != 0
    assert message in result.stderr


def test_one_rank_needs_no_mpi_and_more_need_mpiexec():
    with pytest.raises(UnsupportedError, match="mpiexec -n 2"):
        dist.init_process_group("gloo", rank=0, world_size=2)
    dist.init_process_group("gloo", rank=0, world_size=1)
    try:
        model = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)])
        model.forward = model[0].forward
        x = torch.ones(1)
        lenient = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        lenient(x).backward()
        assert (model[0].bias.grad.item(), model[1].bias.grad) == (1, None)
        strict = torch.nn.parallel.DistributedDataParallel(model)
        with pytest.raises(RuntimeError, match="find_unused_parameters"):
            strict(x).backward()
    finally:
        dist.destroy_process_group()


def test_sharding_refuses_when_used():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    assert not isinstance(torch.ones(1), DTensor)
    with pytest.raises(UnsupportedError, match="DistributedDataParallel"):
        FullyShardedDataParallel(torch.nn.Identity())
    with pytest.raises(UnsupportedError):
        DTensor.from_local(torch.ones(1))


def test_set_model_state_dict_fills_a_meta_model(expect):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    source, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta")
    model.bias = torch.nn.Parameter(torch.zeros(2))
    partial = {"weight": source.weight.detach(), "extra": torch.ones(1)}
    report = set_model_state_dict(model, partial, options=StateDictOptions(full_state_dict=True, strict=False))
    expect([model.weight, model.bias, report.missing_keys])
    expect.raises(lambda: set_model_state_dict(model, partial))


def fail_on_second(index):
    if index:
        raise KeyError("second")


def test_start_processes_reports_the_failure():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="KeyError: 'second'"):
        torch.multiprocessing.start_processes(fail_on_second, nprocs=2, start_method="fork")
