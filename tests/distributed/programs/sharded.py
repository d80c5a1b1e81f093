"""One model over the ranks, by `fully_shard`, tensor parallelism and context parallelism. For two ranks or four."""

import copy
import os

import pytest
from cases import CLOSE, DEVICE, IS_PYTORCH, case, network, noise, run_cases

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.experimental import _attention, context_parallel
from torch.testing import assert_close

RANKS = int(os.environ["WORLD_SIZE"])


def line():
    return init_device_mesh(DEVICE, (RANKS,))


def share(batch, mesh):
    return batch if mesh is None else batch.chunk(mesh.size())[mesh.mesh.flatten().tolist().index(dist.get_rank())]


def trained(model, mesh=None, batch=lambda step: noise(8, 8, seed=step), clips=True, syncs=lambda last: None):
    """Two steps of two passes each, and then the whole weights."""
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], 0.1, momentum=0.9)
    for step in range(4):
        syncs(step % 2 == 1)
        loss = model(share(batch(step), mesh)).float().square().mean()
        loss.backward()
        if step % 2:
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: value.cpu() for name, value in state.items()}


def sharded(model, mesh, parts=(0, 3), **options):
    for part in (*(model[at] for at in parts), model):
        fully_shard(part, mesh=mesh, **options)
    return model


@case
def shards_train_as_one():
    expected, mesh = trained(network()), line()
    assert_close(trained(model := sharded(network(), mesh), mesh), expected, **CLOSE)
    assert model[0].weight.to_local().shape == torch.empty(13, 8).chunk(RANKS)[dist.get_rank()].shape
    model = sharded(network(), mesh, reshard_after_forward=False)
    assert_close(trained(model, mesh, syncs=model.set_requires_gradient_sync), expected, **CLOSE)


@case
def wholes_are_freed_and_gradients_leave_during_backward():
    model, seen, events = sharded(network(), line()), [], []
    model[3].register_forward_pre_hook(lambda module, args: seen.append(module.weight))

    def watch(module, args, output):
        output.register_hook(lambda grad: events.append((seen[-1].untyped_storage().nbytes(), seen[-1].grad)))

    model[1].register_forward_hook(watch)
    for _ in range(2):  # the second forward finds the first graph alive
        loss = model(noise(2, 8)).sum()
        assert not isinstance(seen[-1], DTensor) and seen[-1].untyped_storage().nbytes() == 0
        loss.backward()
    assert events == [(0, None)] * 2


@case
def other_layouts():
    expected, mesh = trained(network()), line()
    grid = init_device_mesh(DEVICE, (2, RANKS // 2), mesh_dim_names=("replicate", "shard"))
    model = sharded(network(), grid)
    assert_close(trained(model, grid, syncs=model.set_requires_all_reduce), expected, **CLOSE)
    model = sharded(network(), mesh, shard_placement_fn=lambda param: Shard(1) if param.shape[-1] == 8 else None)
    assert_close(trained(model, mesh), expected, **CLOSE)
    fully_shard([(model := network())[2], model[3]], mesh=mesh)
    assert_close(trained(fully_shard(model, mesh=mesh), mesh), expected, **CLOSE)
    model = sharded(network(), mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_close(trained(model, mesh), expected, **CLOSE)
    assert model[0].weight.device.type == "cpu"


@case
def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, alone = sharded(network(), line(), mp_policy=policy), network().bfloat16()
    result, expected = model(noise(4, 8)), alone(noise(4, 8).bfloat16())
    assert_close(result, expected)
    torch.autograd.backward([result.sum(), expected.sum()])
    assert_close(model[0].weight.grad.full_tensor(), alone[0].weight.grad.float())


@case
def checkpointed_frozen_tied_and_repeated():
    def build():
        torch.manual_seed(0)
        twice = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        model = nn.Sequential(nn.Linear(8, 8), twice, nn.Linear(8, 8), twice, nn.Linear(8, 8)).to(DEVICE)
        model[4].weight = model[0].weight
        model[2].weight.requires_grad_(False)
        return model

    expected, mesh = trained(build()), line()
    for kind in CheckpointImpl:
        model = build()
        model[2] = checkpoint_wrapper(fully_shard(model[2], mesh=mesh), kind)
        assert_close(trained(sharded(model, mesh, [1]), mesh), expected, **CLOSE)


@case
def from_meta_and_with_a_scaler():
    with torch.device("meta"):
        model = sharded(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1)), line(), [0])
    with pytest.raises(RuntimeError, match="meta"):
        model(noise(2, 8))
    with torch.device("meta"):
        model = sharded(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1)), line(), [0])
    for param in model.to_empty(device=DEVICE).parameters():
        nn.init.constant_(param, 0.5)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(DEVICE)
    result = model(torch.ones(1, 8, device=DEVICE))
    assert result.item() == 9.5
    scaler.scale(result).backward()
    model[0].weight.grad.to_local()[: dist.get_rank()] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15 and not optimizer.state


def transformer():
    torch.manual_seed(0)
    layers = [nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Linear(8, 12)]
    return nn.Sequential(*layers).to(DEVICE)


def tokens(step):
    return (noise(4, 4, seed=step) * 100).long() % 11


def cut(model, mesh):
    plan = {
        "0": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": parallel.SequenceParallel(),
        "2": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "4": parallel.RowwiseParallel(),
        "[5]": parallel.ColwiseParallel(output_layouts=Replicate()),
    }
    return parallel.parallelize_module(model, mesh, plan)


@case
def tensor_parallel():
    expected = trained(transformer(), batch=tokens)
    assert_close(trained(model := cut(transformer(), line()), batch=tokens), expected, **CLOSE)
    assert model[4].weight.to_local().shape == (8, 16 // RANKS)


@case
def tensor_parallel_and_sharded():
    mesh = init_device_mesh(DEVICE, (2, RANKS // 2), mesh_dim_names=("a", "b"))
    model = transformer()
    parallel.parallelize_module(model, mesh["b"], {"2": parallel.ColwiseParallel(), "4": parallel.RowwiseParallel()})
    expected = trained(transformer(), batch=tokens, clips=False)
    assert_close(trained(sharded(model, mesh["a"], [2, 4]), mesh["a"], tokens, clips=False), expected, **CLOSE)


@case
def loss_on_sharded_classes():
    whole, target = noise(4, 7).requires_grad_(), torch.tensor([6, -100, 0, 3], device=DEVICE)
    logits = distribute_tensor(whole.detach(), line(), [Shard(1)]).requires_grad_()
    (expected := F.cross_entropy(whole, target)).backward()
    with parallel.loss_parallel():
        (loss := F.cross_entropy(logits, target)).backward()
    assert_close([loss.to_local(), logits.grad.full_tensor()], [expected, whole.grad], **CLOSE)


@case
def ring_attention():
    if IS_PYTORCH and DEVICE == "cpu":  # which has it only for GPUs
        return
    for method, causal, key_heads in (("allgather", True, 4), ("alltoall", True, 2), ("alltoall", False, 4)):
        _attention.set_rotate_method(method)
        wholes = [noise(1, heads, 16, 4, seed=at) for at, heads in enumerate((4, key_heads, key_heads, 4))]

        def attended(query, key, value, weights, causal=causal):
            inputs = [each.clone().requires_grad_() for each in (query, key, value)]
            result = F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)
            return [result, *torch.autograd.grad((result * weights).sum(), inputs)]

        expected, parts = attended(*wholes), copy.deepcopy(wholes)
        with context_parallel(line(), buffers=parts, buffer_seq_dims=[2] * 4):
            assert parts[0].shape[2] == 16 // RANKS
            assert_close(_attention.context_parallel_unshard(line(), attended(*parts), [2] * 4), expected, **CLOSE)
        assert_close(parts, wholes)


run_cases()
