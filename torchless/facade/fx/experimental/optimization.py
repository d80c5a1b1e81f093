"""Rewrites for inference."""

import copy
from typing import Any

from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

_FOLDABLE = (
    (nn.Conv1d, nn.BatchNorm1d),
    (nn.Conv2d, nn.BatchNorm2d),
    (nn.Conv3d, nn.BatchNorm3d),
    (nn.Linear, nn.BatchNorm1d),
)


def matches_module_pattern(pattern: Any, node: fx.Node, modules: dict[str, Any]) -> bool:
    """Whether `node` and its first argument call modules of exactly the two types."""
    pair = (*node.args[:1], node)
    calls = all(isinstance(each, fx.Node) and each.op == "call_module" for each in pair)
    return calls and [type(modules.get(each.target)) for each in pair] == list(pattern)


def replace_node_module(node: fx.Node, modules: dict[str, Any], new_module: nn.Module) -> None:
    parent, _, name = node.target.rpartition(".")
    modules[node.target] = new_module
    setattr(modules[parent], name, new_module)


def fuse(model: Any, inplace: bool = False, no_trace: bool = False) -> fx.GraphModule:
    """Fold each batch normalisation into the convolution or linear layer before it."""
    model = model if inplace else copy.deepcopy(model)
    traced = model if no_trace and isinstance(model, fx.GraphModule) else fx.symbolic_trace(model)
    modules, graph = dict(traced.named_modules()), copy.deepcopy(traced.graph)
    for node in graph.nodes:
        if any(matches_module_pattern(pair, node, modules) for pair in _FOLDABLE) and len(node.args[0].users) == 1:
            layer, norm = modules[node.args[0].target], modules[node.target]
            if norm.track_running_stats:
                fold = fuse_linear_bn_eval if isinstance(layer, nn.Linear) else fuse_conv_bn_eval
                replace_node_module(node.args[0], modules, fold(layer, norm))
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
    return fx.GraphModule(traced, graph)
