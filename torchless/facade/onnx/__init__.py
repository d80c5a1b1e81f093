"""Models ask whether they are being exported. They never are."""

from typing import Any

from torch.compiler import is_exporting as is_in_onnx_export


def register_custom_op_symbolic(symbolic_name: str, symbolic_fn: Any, opset_version: int) -> None:
    """Packages do this when they are imported. Only `export` would call the function."""
