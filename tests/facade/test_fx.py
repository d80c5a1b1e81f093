"""`torch.fx` finds PyTorch's graph, and runs it after edits."""

import copy

import torch
import torch.nn.functional as F
from torch import fx, nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.scale = nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x, gain=2.0):
        rows, _ = x.shape
        y = F.relu(self.body(x) * self.scale.exp() + self.shift)
        return {"y": torch.cat([y, 1 - x + torch.ones(4)])[:rows].sum(1) * gain}


def test_the_graph_and_its_results(expect):
    model, x = Model(), torch.randn(3, 4)
    traced = fx.symbolic_trace(model)
    expect([(node.op, node.name) for node in traced.graph.nodes])
    model.scale.data += 1
    expect([traced(x), copy.deepcopy(traced)(x, gain=3.0)])
    expect(torch.autograd.grad(traced(x)["y"].sum(), model.scale))


def test_edits_apply_after_recompile(expect):
    traced, x = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.randn(3, 4)
    _, linear, tanh, _ = traced.graph.nodes
    with traced.graph.inserting_after(tanh):
        sigmoid = traced.graph.call_function(torch.sigmoid, (linear,))
    expect.raises(lambda: traced.graph.erase_node(tanh))
    tanh.replace_all_uses_with(sigmoid)
    traced.graph.erase_node(tanh)
    traced.graph.lint()
    expect(traced(x))
    traced.recompile()
    expect(traced(x))


def test_control_flow_on_a_value_is_refused(expect):
    expect.raises(lambda: fx.symbolic_trace(lambda x: x if x.sum() > 0 else -x))
    expect.raises(lambda: fx.symbolic_trace(lambda x: [size + 1 for size in x.shape]))
    expect(nn.Identity()(1))


fx.wrap("len")


@fx.wrap
def positive_sum(x):
    return x if x.sum() > 0 else -x


def test_a_wrapped_function_is_one_node(expect):
    traced = fx.symbolic_trace(lambda x: positive_sum(x) / len(x))
    expect([[node.name for node in traced.graph.nodes], traced(-torch.ones(2)), "len" in globals()])
