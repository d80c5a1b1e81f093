"""`torch.fx` finds PyTorch's graph, and runs it after edits."""

import copy
import math
import pickle

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.shape_prop import ShapeProp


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


def names(module):
    return [node.name for node in module.graph.nodes]


def test_every_kind_of_parameter(expect):
    def function(x, *rest, double=False, shift=None, **named):
        scaled = x * 2 if double else x
        return scaled[:, : rest[0]] / math.sqrt(x.size(1)) + named["bias"], x.clamp(max=math.inf)

    traced, x = fx.symbolic_trace(function, {"double": True, "shift": None}), torch.randn(2, 3)
    expect(traced(x, True, None, 2, bias=1))
    expect.raises(lambda: traced(x, False, None, 2, bias=1))
    expect.raises(lambda: traced(x, True, 1, 2, bias=1))


def test_a_traced_module_is_pickled_traced_again_and_printed(expect):
    traced, x = fx.symbolic_trace(Model()), torch.randn(3, 4)
    expect([pickle.loads(pickle.dumps(traced))(x), names(fx.symbolic_trace(traced)), list(traced.state_dict())])
    small = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    expect([str(small.graph), small.code.strip()])


def test_a_pattern_is_replaced_wherever_nothing_else_uses_its_insides(expect):
    def function(x, y):
        shared = y + 1
        return torch.relu(torch.relu(x + y) + y) * torch.relu(shared) + shared

    traced = fx.symbolic_trace(function)
    matches = fx.replace_pattern(traced, lambda a, b: torch.relu(a + b), lambda a, b: torch.maximum(a, b).neg())
    expect([len(matches), names(traced), traced(torch.randn(3), torch.randn(3))])


def test_an_interpreter_and_a_transformer(expect):
    class Swap(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return torch.sigmoid(args[0]) * 2 if target is F.relu else super().call_function(target, args, kwargs)

    traced, x = fx.symbolic_trace(Model()), torch.randn(3, 4)
    expect(ShapeProp(traced).propagate(x))
    expect(
        {
            node.name: node.meta["tensor_meta"].shape
            for node in list(traced.graph.nodes)[2:-1]
            if "tensor_meta" in node.meta
        }
    )
    swapped = Swap(traced).transform()
    expect([names(swapped), swapped(x)])


def test_a_graph_is_cut_and_extended_by_hand(expect):
    traced, x = fx.symbolic_trace(Model()), torch.randn(3, 4)
    linear, output = traced.graph.find_nodes(op="call_module")[0], traced.graph.output_node()
    traced.add_submodule("extra.act", nn.Softplus())
    with traced.graph.inserting_before(output):
        output.args = (traced.graph.call_module("extra.act", (torch.cos(fx.Proxy(linear) * 3).node,)),)
    expect(traced.graph.eliminate_dead_code())
    traced.delete_all_unused_submodules()
    traced.recompile()
    expect([names(traced), [path for path, _ in traced.named_modules()], traced(x)])


def test_batch_norm_is_folded(expect):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU())
    model(x := torch.randn(2, 2, 3, 3))
    expect([names(folded := fuse(model.eval())), folded(x)])


def test_a_graph_module_has_a_class_of_its_own_that_programs_can_recognise(expect):
    kind = type(torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU())))
    expect([kind.__name__, kind.__qualname__])


def test_the_shapes_of_parameters_may_count_as_constants(expect):
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight if self.weight.shape[0] > self.bias.dim() else x

    graph = torch.fx.Tracer(param_shapes_constant=True).trace(Branching(3, 3))
    expect([node.op for node in graph.nodes])


def test_an_assertion_about_a_traced_value_is_checked_when_the_graph_runs(expect):
    def checked(x):
        torch._assert(x.shape[0] == 2, "two rows")
        return x + 1

    traced = torch.fx.symbolic_trace(checked)
    expect(traced(torch.ones(2)))
    expect.raises(lambda: traced(torch.ones(3)))


def test_einsum_takes_its_operands_out_of_their_list(expect):
    traced = torch.fx.symbolic_trace(lambda a, b: torch.einsum("i,i", (a, b)))
    expect([len(node.args) for node in traced.graph.nodes])
