import functools

import pytest

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode


def test_flops_are_counted_for_each_module_forward_and_backward(device, expect):
    images = nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.ConvTranspose2d(4, 2, 2, 2))
    network = nn.Sequential(images, nn.ReLU(), nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 3, False))).to(device)
    with FlopCounterMode(display=False) as counter:
        result = network(torch.ones(3, 2, 6, 6, device=device))
        (result @ result.mT).sum().backward()
    counts = counter.get_flop_counts()
    expect({path: {str(op): count for op, count in found.items()} for path, found in counts.items()})
    expect(counter.get_total_flops())


def test_the_table_of_flops_stops_at_its_depth(capsys):
    with FlopCounterMode(depth=1):
        nn.Sequential(nn.Linear(40, 30))(torch.ones(64, 40))
    table = capsys.readouterr().out
    assert "153.600K" in table and "aten.addmm" in table and "Sequential.0" not in table


@pytest.mark.parametrize("kept", [[], [torch.ops.aten.addmm.default]], ids=["none", "products"])
def test_selective_checkpointing_does_not_repeat_what_it_keeps(kept, device, expect):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op in kept else CheckpointPolicy.PREFER_RECOMPUTE

    block = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 4), nn.Tanh()).to(device)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with FlopCounterMode(display=False) as counter:
        checkpoint(block, torch.randn(3, 4).to(device), use_reentrant=False, context_fn=contexts).sum().backward()
    expect([counter.get_total_flops(), block[0].weight.grad], rtol=1e-4, atol=1e-5)


def test_a_kept_result_must_not_be_written(expect):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    x = torch.randn(2, 2, requires_grad=True)
    expect.raises(
        checkpoint(lambda x: (x @ x).add_(1).sin(), x, use_reentrant=False, context_fn=contexts).sum().backward
    )
