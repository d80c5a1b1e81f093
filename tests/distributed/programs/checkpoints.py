"""`checkpoints.py FOLDER saves` writes what `checkpoints.py FOLDER loads` reads, on any other number of ranks."""

import os
import sys
from pathlib import Path

import pytest
from cases import CLOSE, DEVICE, IS_PYTORCH, case, network, noise, run_cases

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

FOLDER = Path(sys.argv[1])
WHOLE = StateDictOptions(full_state_dict=True)


class Training:
    def __init__(self, sharded=True, options=None):
        self.model, self.options, self.steps = network(), options, 0
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)

    def step(self):
        self.model(noise(4, 8, seed=self.steps)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.optimizer.param_groups[0]["lr"] /= 2
        self.steps += 1
        return self

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optimizer": optimizer, "steps": self.steps}

    def load_state_dict(self, state):
        set_model_state_dict(self.model, state["model"], options=self.options)
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=self.options)
        self.steps = state["steps"]

    def weights(self):
        return get_state_dict(self.model, self.optimizer, options=WHOLE)[0]


def table(dim, whole):
    return {"table": distribute_tensor(whole, init_device_mesh(DEVICE, (dist.get_world_size(),)), [Shard(dim)])}


@case
def saves():
    dcp.save({"run": Training().step()}, checkpoint_id=FOLDER / "nested")
    flat = Training(options=StateDictOptions(flatten_optimizer_state_dict=True)).step()
    group = dist.new_group() if IS_PYTORCH else None  # whose saving thread would share a group with the next step
    saving = dcp.async_save({"run": flat}, checkpoint_id=FOLDER / "flat", process_group=group)
    flat.step()
    saving.result()
    if not IS_PYTORCH:  # whose overlapping saves write to the same files
        earlier = [dcp.async_save(table(0, noise(500, 300, seed=n)), checkpoint_id=FOLDER / "busy") for n in (1, 2)]
        dcp.save(table(0, noise(500, 300)), checkpoint_id=FOLDER / "busy")
        for each in earlier:
            each.result()
        dcp.load(state := table(1, torch.zeros(500, 300)), checkpoint_id=FOLDER / "busy")
        assert_close(state["table"].full_tensor(), noise(500, 300))
    writer = dcp.HuggingFaceStorageWriter(str(FOLDER / "safetensors"), save_distributed=True, enable_consolidation=True)
    dcp.save(table(0, noise(5, 3).bfloat16()), storage_writer=writer)
    whole = Training(options=StateDictOptions(full_state_dict=True, cpu_offload=True)).step().state_dict()
    assert bool(whole["model"]) == bool(whole["optimizer"]) == (dist.get_rank() == 0)
    if dist.get_rank() == 0:
        torch.save(whole, FOLDER / "whole.pt")


@case
def fails_to_save_over():
    if IS_PYTORCH:  # which loses the earlier checkpoint
        return

    class Unwritable:
        def __reduce__(self):
            raise OSError("No space left")

    state = {"run": Training().step().step(), f"last {dist.get_rank()}": Unwritable() if dist.get_rank() else 0}
    with pytest.raises(dcp.CheckpointException, match="rank 1: OSError: No space left"):
        dcp.save(state, checkpoint_id=FOLDER / "nested")


@case
def loads():
    expected = Training(sharded=False).step().step().weights()
    for name, options in (("nested", None), ("flat", StateDictOptions(flatten_optimizer_state_dict=True))):
        dcp.load({"run": (run := Training(options=options))}, checkpoint_id=FOLDER / name)
        assert_close(run.step().weights(), expected, **CLOSE)
    run = Training(options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    run.load_state_dict(
        {"model": {}, "optimizer": {}, "steps": 1} if dist.get_rank() else torch.load(FOLDER / "whole.pt")
    )
    assert_close(run.step().weights(), expected, **CLOSE)
    for folder in ("safetensors", "safetensors/sharded"):
        state = table(1, torch.zeros(5, 3, dtype=torch.bfloat16))
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(os.fspath(FOLDER / folder)))
        assert_close(state["table"].full_tensor(), noise(5, 3).bfloat16())


run_cases()
