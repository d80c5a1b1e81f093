"""Replacing each occurrence of one small graph by another."""

from operator import attrgetter
from typing import Any, NamedTuple

from torch.fx._symbolic_trace import symbolic_trace
from torch.fx.graph_module import GraphModule, _copy_attr
from torch.fx.node import Node
from torchless.errors import UnsupportedError


class Match(NamedTuple):
    anchor: Node  # the pattern's last node
    nodes_map: dict[Node, Any]  # from the pattern's nodes to the graph's


def _fits(wanted: Any, found: Any, pairs: dict[Node, Any]) -> bool:
    if isinstance(wanted, Node):
        if wanted in pairs:
            return bool(pairs[wanted] == found)
        pairs[wanted] = found
        if wanted.op == "placeholder":
            return True
        if not isinstance(found, Node) or wanted.op != found.op:
            return False
        if wanted.op == "get_attr":
            ours, theirs = (attrgetter(node.target)(node.graph.owning_module) for node in (wanted, found))
            return type(ours) is type(theirs)
        return wanted.target == found.target and _fits((wanted.args, wanted.kwargs), (found.args, found.kwargs), pairs)
    if isinstance(wanted, dict):
        return (
            isinstance(found, dict)
            and wanted.keys() == found.keys()
            and all(_fits(wanted[key], found[key], pairs) for key in wanted)
        )
    if isinstance(wanted, tuple | list):
        return (
            isinstance(found, tuple | list)
            and len(wanted) == len(found)
            and all(_fits(*pair, pairs) for pair in zip(wanted, found))
        )
    return type(wanted) is type(found) and bool(wanted == found)


def _inner(match: Match) -> list[Node]:
    return [found for wanted, found in match.nodes_map.items() if wanted.op != "placeholder"]


def _matches(last: Node, nodes: list[Node]) -> list[Match]:
    """Those that overlap no earlier one, and whose inner values nothing else uses."""
    matches: list[Match] = []
    taken: set[Node] = set()
    for node in nodes:
        if _fits(last, node, (match := Match(last, {})).nodes_map):
            inner = set(_inner(match))
            contained = all(inner >= each.users.keys() for each in inner - {node} if each.op != "get_attr")
            if contained and len(inner) == len(_inner(match)) and taken.isdisjoint(inner):
                taken |= inner
                matches.append(match)
    return matches


def replace_pattern(gm: GraphModule, pattern: Any, replacement: Any) -> list[Match]:
    old, new = (each if isinstance(each, GraphModule) else symbolic_trace(each) for each in (pattern, replacement))
    if not isinstance(last := old.graph.output_node().args[0], Node):
        raise UnsupportedError("replace_pattern takes a pattern that returns one value; edit the graph's nodes instead")
    inputs = [module.graph.find_nodes(op="placeholder") for module in (old, new)]
    if len(inputs[0]) != len(inputs[1]):
        raise AssertionError("the pattern and its replacement must take the same number of inputs")
    matches = _matches(last, list(gm.graph.nodes))
    replaced: dict[Node, Node] = {}
    for match in matches:
        given = (match.nodes_map[node] for node in inputs[0])
        values = {
            node: replaced.get(each, each) if isinstance(each, Node) else each for node, each in zip(inputs[1], given)
        }
        end = match.nodes_map[last]
        with gm.graph.inserting_before(next((node for node in gm.graph.nodes if node in end.users), end)):
            replaced[end] = gm.graph.graph_copy(new.graph, values)
        end.replace_all_uses_with(replaced[end])
        for node in reversed(old.graph.nodes):
            if node.op != "placeholder" and node in match.nodes_map and not match.nodes_map[node].users:
                gm.graph.erase_node(match.nodes_map[node])
    for node in new.graph.nodes if matches else ():
        if node.op in ("get_attr", "call_module"):
            try:
                attrgetter(node.target)(gm)  # as in PyTorch, the module's own member of that name comes first
            except AttributeError:
                _copy_attr(new, gm, node.target)
    gm.recompile()
    return matches
