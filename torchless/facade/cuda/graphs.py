"""Capturing launches by hand."""

from torch._refusal import refusing

CUDAGraph, graph, graph_pool_handle, make_graphed_callables = (
    refusing("torch.cuda", name, "launches cannot be captured by hand; use torch.compile")
    for name in ("CUDAGraph", "graph", "graph_pool_handle", "make_graphed_callables")
)


def is_current_stream_capturing() -> bool:
    return False
