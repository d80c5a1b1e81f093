"""The checks that take too long for every run: `make check-ranks`. REFERENCE_PYTHON has PyTorch."""

import os

import pytest
from launching import PROGRAMS, free_port, gpus, passes_on, succeeds

import torch

PYTORCH = {"executable": os.environ["REFERENCE_PYTHON"], "TORCHLESS": "0"}


@pytest.mark.parametrize("ranks", [3, 4])
def test_every_op_on_dtensors(ranks):
    passes_on(ranks, "dtensors.py", "--exhaustive", **gpus(4 if ranks == 4 else 1))


def test_sharded_models_on_four_ranks():
    passes_on(4, "sharded.py")


@pytest.mark.parametrize(("ranks", "program"), [(3, "collectives"), (2, "replicas"), (2, "dtensors"), (2, "sharded")])
def test_the_programs_hold_on_pytorch(ranks, program):
    passes_on(ranks, f"{program}.py", **PYTORCH)


@pytest.mark.parametrize(("saver", "loader"), [({}, PYTORCH), (PYTORCH, {})], ids=["to", "from"])
def test_checkpoints_with_pytorch(saver, loader, tmp_path):
    passes_on(2, "checkpoints.py", tmp_path, "saves", **saver)
    passes_on(3, "checkpoints.py", tmp_path, "loads", **loader)


def test_transformers_and_diffusers(tmp_path):
    passes_on(2, "libraries.py", tmp_path, **gpus(2))


@pytest.mark.parametrize("flags", ["", "--fsdp_state_dict_type=FULL_STATE_DICT --fsdp_offload_params=true"])
def test_accelerate_with_fsdp2_resumes_on_other_ranks_and_reaches_pytorchs_weights(flags, tmp_path):
    launch = ["-m", "accelerate.commands.launch", f"--config_file={PROGRAMS / 'fsdp2.yaml'}", *flags.split()]
    for ranks, last_step in ((2, 2), (3, 4)):
        where = [f"--num_processes={ranks}", f"--main_process_port={free_port()}"]
        succeeds(*launch, *where, PROGRAMS / "fine_tune.py", tmp_path / "sharded", last_step, **gpus(ranks))
    succeeds(PROGRAMS / "fine_tune.py", tmp_path / "alone", 4, **PYTORCH)
    weights = [torch.load(tmp_path / name / "weights.pt") for name in ("sharded", "alone")]
    torch.testing.assert_close(*weights, check_device=False)
