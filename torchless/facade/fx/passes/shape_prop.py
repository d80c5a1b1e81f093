"""Notes the shape and dtype of each node's value, by running the graph."""

from typing import Any, NamedTuple

import torch
from torch.fx.interpreter import Interpreter
from torch.fx.node import Node, map_aggregate


class TensorMetadata(NamedTuple):
    shape: torch.Size
    dtype: Any
    requires_grad: bool
    stride: tuple[int, ...]
    memory_format: Any
    is_quantized: bool
    qparams: dict[str, Any]


def _extract_tensor_metadata(result: torch.Tensor) -> TensorMetadata:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    order = next((each for each in formats if result.is_contiguous(memory_format=each)), None)
    return TensorMetadata(result.shape, result.dtype, result.requires_grad, result.stride(), order, False, {})


class ShapeProp(Interpreter):
    def run_node(self, n: Node) -> Any:
        result, leaves = super().run_node(n), list[Any]()
        map_aggregate(result, leaves.append)
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            n.meta["tensor_meta"] = map_aggregate(
                result, lambda leaf: _extract_tensor_metadata(leaf) if isinstance(leaf, torch.Tensor) else leaf
            )
        n.meta["type"] = type(result)
        return result

    def propagate(self, *args: Any) -> Any:
        return self.run(*args)
