"""The core of torch.fx: trace a module into a graph, edit the graph, and run it. There are no passes and no code."""

from torch._submodules import import_on_access
from torch.fx._symbolic_trace import Tracer, symbolic_trace, wrap
from torch.fx.graph import Graph
from torch.fx.graph_module import GraphModule
from torch.fx.node import Node, map_arg
from torch.fx.proxy import Proxy

__all__ = ["Graph", "GraphModule", "Node", "Proxy", "Tracer", "map_arg", "symbolic_trace", "wrap"]
__getattr__ = import_on_access(__name__)
