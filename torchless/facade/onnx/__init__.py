"""Models ask whether they are being exported. They never are."""

from typing import Any

from torch._refusal import refusing
from torch._submodules import import_on_access
from torch.compiler import is_exporting as is_in_onnx_export

export = refusing(__name__, "export", "exporting needs PyTorch's tracer; run this step under PyTorch")


def register_custom_op_symbolic(symbolic_name: str, symbolic_fn: Any, opset_version: int) -> None:
    """Packages do this when they are imported. Only `export` would call the function."""


__getattr__ = import_on_access(__name__)
