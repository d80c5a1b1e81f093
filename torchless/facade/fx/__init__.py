"""Classes that libraries test with `isinstance` to learn whether they are being traced. They never are."""

from torch._refusal import refusing
from torch._submodules import import_on_access
from torch.compiler import allow_in_graph as wrap

__getattr__ = import_on_access(__name__)

for _name in ("Graph", "GraphModule", "Node", "Proxy", "Tracer", "symbolic_trace"):
    globals()[_name] = refusing(__name__, _name, "torchless makes no FX graphs; use forward hooks to inspect a model")
